"""Asynchronous group-relative policy optimisation (GRPO) of a tiny token model, in NumPy.

    python examples/async_grpo.py

The model is to repeat a prompt backwards. Generator processes write one item for each prompt: a
group of completions, of any lengths. The learner takes each group once from a queue, which drops
those made by weights that have grown too old. The exit code is 0 only if the reward reached GOAL.
"""

import os

# The matrices are small, so more threads would only take cores from the other processes.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import argparse
import collections
import itertools
import multiprocessing
import sys
import time

import numpy as np

import replaymesh as rm

QUEUE = rm.Table(
    name="rollouts",
    capacity=64,
    sampler="fifo",
    max_times_sampled=1,
    when_full="block",
    max_policy_lag=4,
    fields={name: rm.Field(ragged=True) for name in ("prompt", "tokens", "log_probs")},
)
GOAL = 0.9  # The mean reward to reach. The maximum is 1.
LETTERS, MAX_PROMPT, MAX_COMPLETION = 6, 4, 5
END = LETTERS  # The token that ends a completion. It also fills the rest of a short prompt.
TOKENS = LETTERS + 1
GROUP_SIZE, GROUPS_PER_BATCH = 8, 16
HIDDEN, LEARNING_RATE, CLIP, ENTROPY_BONUS = 64, 1e-2, 0.2, 0.05


def model(network, prompts, positions, previous):
    """The next token's probabilities, for each row's padded prompt, position and last token."""
    context = np.column_stack([prompts, previous])
    letters = np.eye(TOKENS, dtype=np.float32)[context].reshape(len(prompts), -1)
    # Each position reads the context through its own weights.
    place = np.eye(MAX_COMPLETION, dtype=np.float32)[positions]
    x = (place[:, :, None] * letters[:, None, :]).reshape(len(prompts), -1)
    hidden = np.tanh(x @ network["embed"])
    logits = hidden @ network["head"]
    probabilities = np.exp(logits - logits.max(1, keepdims=True))
    return probabilities / probabilities.sum(1, keepdims=True), x, hidden


def padded(prompt):
    return np.concatenate([np.full(MAX_PROMPT - len(prompt), END), prompt])


def complete(network, prompt, rng):
    """Sample and score a group of completions, which are laid end to end."""
    rows, prompts = np.arange(GROUP_SIZE), np.tile(padded(prompt), (GROUP_SIZE, 1))
    tokens = np.zeros((GROUP_SIZE, MAX_COMPLETION), np.int32)
    log_probs = np.zeros(tokens.shape, np.float32)
    token = np.full(GROUP_SIZE, END)
    for position in range(MAX_COMPLETION):
        scores = np.log(model(network, prompts, np.full(GROUP_SIZE, position), token)[0] + 1e-30)
        token = (scores + rng.gumbel(size=scores.shape)).argmax(1)
        tokens[:, position], log_probs[:, position] = token, scores[rows, token]
    lengths = np.where((tokens == END).any(1), (tokens == END).argmax(1) + 1, MAX_COMPLETION)
    written = np.arange(MAX_COMPLETION) < lengths[:, None]

    wanted = np.append(prompt[::-1], END)
    correct = (written[:, : len(wanted)] & (tokens[:, : len(wanted)] == wanted)).sum(1)
    return {
        "prompt": prompt,
        "tokens": tokens[written],
        "log_probs": log_probs[written],
        "completion_lengths": lengths,
        "reward": correct / np.maximum(lengths, len(wanted)),
    }


def generate(queue, seed):
    rng = np.random.default_rng(seed)
    policy = queue.fetch("policy", timeout=None)
    with queue.writer() as writer:
        while True:
            for _ in range(GROUPS_PER_BATCH // 2):
                prompt = rng.integers(LETTERS, size=rng.integers(1, MAX_PROMPT + 1))
                group = complete(policy.value, prompt, rng)
                writer.add({**group, "policy_version": policy.version})
            writer.flush(timeout=None)  # Waits here while the queue is full.
            policy = queue.poll("policy", after=policy) or policy


def gradients(network, batch):
    """Of the clipped objective, in which a completion counts by how it compares with its group."""
    reward, lengths = batch["reward"], batch["completion_lengths"].ravel()
    advantage = (reward - reward.mean(1, keepdims=True)) / (reward.std(1, keepdims=True) + 1e-6)
    # From here on there is one row for each token. Nothing was padded to a common length.
    advantage = np.repeat(advantage.ravel(), lengths)
    tokens = batch["tokens"].values
    positions = np.arange(len(tokens)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    prompts = np.stack([padded(batch["prompt"][i]) for i in range(len(reward))])
    prompts = prompts.repeat(batch["tokens"].lengths, axis=0)
    previous = np.where(positions == 0, END, np.roll(tokens, 1))
    probabilities, x, hidden = model(network, prompts, positions, previous)

    # The ratio corrects for the weights having moved on since the tokens were sampled.
    log_probs = np.log(probabilities + 1e-30)
    ratio = np.exp(log_probs[np.arange(len(tokens)), tokens] - batch["log_probs"].values)
    clipped = np.where(advantage > 0, ratio > 1 + CLIP, ratio < 1 - CLIP)
    slope = (~clipped * ratio * advantage)[:, None] * (probabilities - np.eye(TOKENS)[tokens])
    entropy = -(probabilities * log_probs).sum(1, keepdims=True)
    slope += ENTROPY_BONUS * probabilities * (log_probs + entropy)
    slope = (slope / len(tokens)).astype(np.float32)
    inner = (slope @ network["head"].T) * (1 - hidden**2)
    return {"embed": x.T @ inner, "head": hidden.T @ slope}


def learn(queue, seed, max_updates):
    rng = np.random.default_rng(seed)
    inputs = MAX_COMPLETION * (MAX_PROMPT + 1) * TOKENS
    shapes = {"embed": (inputs, HIDDEN), "head": (HIDDEN, TOKENS)}
    network = {k: rng.normal(0, 0.05, shape).astype(np.float32) for k, shape in shapes.items()}
    moments, rewards, lags = {}, collections.deque(maxlen=10), []
    version = queue.publish("policy", network)
    started = time.monotonic()

    batches = queue.batches(GROUPS_PER_BATCH, timeout=300)
    for update, batch in enumerate(itertools.islice(batches, max_updates), 1):
        rewards.append(batch["reward"].mean())
        lags.append(version - batch["policy_version"].min())
        rate = LEARNING_RATE * (1 - 0.999**update) ** 0.5 / (1 - 0.9**update)
        for name, gradient in gradients(network, batch).items():
            mean, square = moments.get(name, (0, 0))  # Adam.
            mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
            moments[name] = mean, square
            network[name] = network[name] - rate * mean / (np.sqrt(square) + 1e-8)
        version = queue.publish("policy", network)

        if update == 1 or update % 10 == 0:
            print(
                f"seconds {time.monotonic() - started:5.1f} | updates {update:4} | "
                f"largest-lag {max(lags)} | dropped {queue.stats().evicted:5} | "
                f"reward {np.mean(rewards):.3f}",
                flush=True,
            )
            if np.mean(rewards) >= GOAL:
                print(f"Learnt: the mean reward of the last 10 batches is {np.mean(rewards):.3f}.")
                return True
    print(f"The mean reward did not reach {GOAL} in {max_updates} updates.")
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--max-updates", type=int, default=3_000)
    args = parser.parse_args()

    learner_seed, *seeds = np.random.SeedSequence(args.seed).spawn(3)
    with rm.serve([QUEUE], shards=2) as server, rm.connect(server.address) as queue:
        spawn = multiprocessing.get_context("spawn")
        generators = [spawn.Process(target=generate, args=(queue, s), daemon=True) for s in seeds]
        for generator in generators:
            generator.start()
        try:
            return learn(queue, learner_seed, args.max_updates)
        finally:
            for generator in generators:
                generator.terminate()
                generator.join()


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
