"""Asynchronous group-relative policy optimisation (GRPO) of a tiny token model, in NumPy.

    python examples/async_grpo.py                    # everything, on this machine
    python examples/async_grpo.py --role generator   # in a pod: see examples/kubernetes/grpo

The model is to repeat a prompt backwards. One table carries each prompt from the driver through
the generators and the scorer to the trainer. Any of them may be killed and started again.
The exit code is 0 only if the reward reached GOAL.
"""

import os

# The matrices are small, so more threads would only take cores from the other processes.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import argparse
import asyncio
import itertools
import multiprocessing
import pickle
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import replaymesh as rm

GROUP_SIZE, GROUPS_PER_BATCH = 8, 16
TABLE = rm.Table(
    name="rollouts",
    item="group",
    # It counts prompts at every stage, so it keeps generation about 3 updates ahead of training.
    capacity=4 * GROUPS_PER_BATCH,
    sampler="fifo",
    max_times_sampled=1,
    when_full="block",
    stages=["generate", "score"],
    fields={
        "number": rm.Field(dtype="int64", shared=True),
        "prompt": rm.Field(dtype="int32", ragged=True, shared=True),
        "tokens": rm.Field(dtype="int32", ragged=True, stage="generate"),
        "log_probs": rm.Field(dtype="float32", ragged=True, stage="generate"),
        "policy_version": rm.Field(dtype="int64", stage="generate"),
        "reward": rm.Field(dtype="float32", stage="score"),
    },
)
LEASE = 2  # Seconds until a dead worker's groups go to another. A real model needs minutes.
GOAL = 0.9  # The mean reward to reach. The maximum is 1.
LETTERS, MAX_PROMPT, MAX_COMPLETION = 6, 4, 5
END = LETTERS  # The token that ends a completion. It also fills the rest of a short prompt.
TOKENS = LETTERS + 1
HIDDEN, LEARNING_RATE, CLIP, ENTROPY_BONUS, MICROBATCH_TOKENS = 64, 1e-2, 0.2, 0.05, 384


# --- The pipeline ---


def drive(buffer, seed):
    """Write one group for each prompt. After a restart, up to one batch of them comes twice."""
    for first in itertools.count(buffer.version("position") or 0, GROUPS_PER_BATCH):
        prompts = make_prompts(GROUPS_PER_BATCH, np.random.default_rng([seed, first]))
        for number, prompt in enumerate(prompts, first):
            buffer.extend({"number": number, "prompt": prompt, "row": np.arange(GROUP_SIZE)})
        buffer.flush(timeout=None)  # Waits here while the table is full.
        buffer.publish("position", b"", version=first + GROUPS_PER_BATCH)


async def generate(buffer):
    policy = await buffer.aio.fetch("policy", timeout=None)

    async def follow_the_trainer():
        nonlocal policy
        while True:
            policy = await buffer.aio.fetch("policy", after=policy, timeout=None)

    async def answer_prompts():
        rng = np.random.default_rng()
        while True:
            work = await buffer.aio.claim("generate", 8, lease=LEASE, timeout=None)
            network, version = policy.value, policy.version
            # The thread stands for a request to an inference server.
            rows = await asyncio.to_thread(complete, network, prompt_of_each_row(work), rng)
            rows["policy_version"] = np.full(len(rows["tokens"]), version)
            await buffer.aio.update(work.ids, rows)

    await asyncio.gather(follow_the_trainer(), answer_prompts(), answer_prompts())


def score(buffer):
    while True:
        work = buffer.claim("score", 32, lease=LEASE, fields=["prompt", "tokens"], timeout=None)
        reward = rewards(prompt_of_each_row(work), work["tokens"]).reshape(-1, GROUP_SIZE)
        # Where all rewards are equal, no completion has an advantage to learn from.
        useful = reward.min(1) < reward.max(1)
        buffer.delete(work.ids[~useful])
        buffer.update(work.ids[useful], {"reward": reward[useful].ravel()})


def train(buffer, seed, max_updates, checkpoint):
    state = pickle.loads(checkpoint.read_bytes()) if checkpoint.exists() else first_state(seed)
    lags, started = [], time.monotonic()
    buffer.publish("policy", state["network"], version=state["updates"])
    # The last trainer may have died between its checkpoint and its ack. If not, this does nothing.
    buffer.ack(state["ids"])

    while state["updates"] < max_updates:
        batch = buffer.sample(GROUPS_PER_BATCH, lease=LEASE, timeout=300)
        lags.append(state["updates"] - batch["policy_version"].mean())
        state = learn(state, batch) | {"ids": batch.ids}
        save(state, checkpoint)
        buffer.publish("policy", state["network"], version=state["updates"])
        buffer.ack(batch.ids)  # Until now, a kill would have returned the groups to the table.

        if state["updates"] == 1 or state["updates"] % 10 == 0:
            reward = evaluate(state["network"], np.random.default_rng())
            print(
                f"seconds {time.monotonic() - started:5.1f} | updates {state['updates']:4} | "
                f"mean-lag {np.mean(lags):.1f} | reward {reward:.3f}",
                flush=True,
            )
            if reward >= GOAL:
                print(f"Learnt: the mean reward on new prompts is {reward:.3f}.")
                return True
    print(f"The mean reward did not reach {GOAL} in {max_updates} updates.")
    return False


def save(state, checkpoint):
    """A kill leaves the old checkpoint or the new one, never a part."""
    with open(checkpoint.with_suffix(".partial"), "wb") as file:
        pickle.dump(state, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, checkpoint)


def prompt_of_each_row(batch):
    """A shared field comes once for each group, and the others once for each completion."""
    return batch["prompt"][np.arange(len(batch)).repeat(batch.lengths)]


# --- The task and the model, which yours replace ---


def make_prompts(count, rng):
    lengths = rng.integers(1, MAX_PROMPT + 1, count)
    return rm.Ragged(rng.integers(LETTERS, size=lengths.sum(), dtype=np.int32), lengths)


def backwards(prompts):
    """The right completions, padded with END."""
    places = prompts.lengths[:, None] - 1 - np.arange(MAX_COMPLETION)
    letters = prompts.values[prompts.offsets[:-1, None] + places.clip(0)]
    return np.where(places >= 0, letters, END)


def rewards(prompts, tokens):
    """Each completion's share of correct tokens."""
    written = tokens.padded(-1)
    correct = (written == backwards(prompts)[:, : written.shape[1]]).cumsum(1)
    within = np.minimum(prompts.lengths, tokens.lengths - 1)
    longer = np.maximum(prompts.lengths + 1, tokens.lengths)
    return (correct[np.arange(len(tokens)), within] / longer).astype(np.float32)


def padded(prompts):
    rows = np.full((len(prompts), MAX_PROMPT), END)
    rows[np.arange(MAX_PROMPT) >= MAX_PROMPT - prompts.lengths[:, None]] = prompts.values
    return rows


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


def complete(network, prompts, rng):
    """Sample one completion for each prompt."""
    count, prompts = len(prompts), padded(prompts)
    tokens = np.zeros((count, MAX_COMPLETION), np.int32)
    log_probs = np.zeros(tokens.shape, np.float32)
    token = np.full(count, END)
    for position in range(MAX_COMPLETION):
        scores = np.log(model(network, prompts, np.full(count, position), token)[0] + 1e-30)
        token = (scores + rng.gumbel(size=scores.shape)).argmax(1)
        tokens[:, position], log_probs[:, position] = token, scores[np.arange(count), token]
    lengths = np.where((tokens == END).any(1), (tokens == END).argmax(1) + 1, MAX_COMPLETION)
    written = np.arange(MAX_COMPLETION) < lengths[:, None]
    return {
        "tokens": rm.Ragged(tokens[written], lengths),
        "log_probs": rm.Ragged(log_probs[written], lengths),
    }


def evaluate(network, rng):
    """On new prompts, since the trainer's batches lack the groups that were all correct."""
    prompts = make_prompts(1280, rng)
    return rewards(prompts, complete(network, prompts, rng)["tokens"]).mean()


def gradients(network, prompts, tokens, old_log_probs, advantage):
    """Of the clipped objective, summed over these completions' tokens."""
    # From here on there is one row for each token. Nothing was padded to a common length.
    positions = np.arange(len(tokens.values)) - tokens.offsets[:-1].repeat(tokens.lengths)
    prompts, advantage = padded(prompts).repeat(tokens.lengths, 0), advantage.repeat(tokens.lengths)
    tokens = tokens.values
    previous = np.where(positions == 0, END, np.roll(tokens, 1))
    probabilities, x, hidden = model(network, prompts, positions, previous)

    # The ratio corrects for the weights having moved on since the tokens were sampled.
    log_probs = np.log(probabilities + 1e-30)
    ratio = np.exp(log_probs[np.arange(len(tokens)), tokens] - old_log_probs.values)
    clipped = np.where(advantage > 0, ratio > 1 + CLIP, ratio < 1 - CLIP)
    slope = (~clipped * ratio * advantage)[:, None] * (probabilities - np.eye(TOKENS)[tokens])
    entropy = -(probabilities * log_probs).sum(1, keepdims=True)
    slope = (slope + ENTROPY_BONUS * probabilities * (log_probs + entropy)).astype(np.float32)
    inner = (slope @ network["head"].T) * (1 - hidden**2)
    return {"embed": x.T @ inner, "head": hidden.T @ slope}


def first_state(seed):
    rng = np.random.default_rng(seed)
    inputs = MAX_COMPLETION * (MAX_PROMPT + 1) * TOKENS
    shapes = {"embed": (inputs, HIDDEN), "head": (HIDDEN, TOKENS)}
    network = {k: rng.normal(0, 0.05, shape).astype(np.float32) for k, shape in shapes.items()}
    return {"updates": 0, "network": network, "moments": dict.fromkeys(shapes, (0, 0)), "ids": []}


def learn(state, batch):
    """One step of Adam, in which a completion counts by how it compares with its group."""
    reward = batch["reward"].reshape(-1, GROUP_SIZE)
    advantage = (reward - reward.mean(1, keepdims=True)) / reward.std(1, keepdims=True)
    columns = prompt_of_each_row(batch), batch["tokens"], batch["log_probs"], advantage.ravel()
    (microbatches,) = rm.pack(batch["tokens"].lengths, ranks=1, budget=MICROBATCH_TOKENS)
    parts = [gradients(state["network"], *(c[rows] for c in columns)) for rows in microbatches]

    updates, network, moments = state["updates"] + 1, {}, {}
    rate = LEARNING_RATE * (1 - 0.999**updates) ** 0.5 / (1 - 0.9**updates)
    for name, (mean, square) in state["moments"].items():
        gradient = sum(part[name] for part in parts) / len(batch["tokens"].values)
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        moments[name] = mean, square
        network[name] = state["network"][name] - rate * mean / (np.sqrt(square) + 1e-8)
    return {"updates": updates, "network": network, "moments": moments}


# --- Starting it ---


def run(role, args, address=None):
    # A container's first process ignores SIGTERM unless it says otherwise.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(128 + signal.SIGTERM))
    with rm.connect(address, TABLE.name) as buffer:
        match role:
            case "driver":
                drive(buffer, args.seed)
            case "generator":
                asyncio.run(generate(buffer))
            case "scorer":
                score(buffer)
            case "trainer":
                return train(buffer, args.seed, args.max_updates, args.checkpoint)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--role", choices=["driver", "generator", "scorer", "trainer"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--max-updates", type=int, default=3_000)
    parser.add_argument("--checkpoint", type=Path, help="the file from which a trainer resumes")
    args = parser.parse_args()
    if args.role == "trainer" and not args.checkpoint:
        parser.error("--role trainer needs --checkpoint")
    if args.role:
        return run(args.role, args)

    with tempfile.TemporaryDirectory() as folder, rm.serve([TABLE], shards=2) as server:
        spawn = multiprocessing.get_context("spawn")
        workers = [
            spawn.Process(target=run, args=(role, args, server.address), daemon=True)
            for role in ("driver", "generator", "generator", "scorer")
        ]
        for worker in workers:
            worker.start()
        try:
            with server.connect() as buffer:
                checkpoint = args.checkpoint or Path(folder, "checkpoint")
                return train(buffer, args.seed, args.max_updates, checkpoint)
        finally:
            for worker in workers:
                worker.terminate()
                worker.join()


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
