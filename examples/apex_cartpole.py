"""Ape-X DQN on CartPole, in NumPy: actor processes and a learner joined by a sharded buffer.

    python examples/apex_cartpole.py                  # two shards and two actors on this machine
    python examples/apex_cartpole.py --role actor     # in a pod: see examples/kubernetes
    python examples/apex_cartpole.py --role learner

With a role, the buffer comes from REPLAYMESH_ADDRESS and REPLAYMESH_TOKEN, and its table has
the settings of TABLE below. The exit code is 0 only if the greedy policy reached GOAL.
"""

import os

# The matrices are small, so more threads would only take cores from the other processes.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import argparse
import itertools
import multiprocessing
import signal
import sys
import time

import gymnasium as gym
import numpy as np

import replaymesh as rm

TABLE = rm.Table(
    name="replay",
    capacity=20_000,  # Small, because early steps hold back a policy that improves this fast.
    n_step=5,
    gamma=0.99,
    min_size=2_000,
    # Whichever side is ahead waits for the other, so a busy machine learns the same, only later.
    samples_per_insert=8,
    tolerance=4_096,
)
GOAL = 400  # The mean return to reach. CartPole's episodes are cut at 500.
ENVS_PER_ACTOR = 16
BATCH_SIZE = 128
LEARNING_RATE = 1e-3
PUBLISH_EVERY, TARGET_EVERY, EVALUATE_EVERY = 25, 100, 250  # In updates.
OBS_SCALE = np.array([1, 1, 10, 1], np.float32)  # The pole's angle stays within 0.21.


# The Q-network is a dict of arrays, which is just what `publish` takes.
def new_network(rng):
    network = {}
    for layer, (inputs, outputs) in enumerate(itertools.pairwise([4, 64, 64, 2])):
        network[f"w{layer}"] = rng.normal(0, inputs**-0.5, (inputs, outputs)).astype(np.float32)
        network[f"b{layer}"] = np.zeros(outputs, np.float32)
    return network


def activations(network, obs):
    layers = [obs * OBS_SCALE]
    for layer in range(3):
        x = layers[-1] @ network[f"w{layer}"] + network[f"b{layer}"]
        layers.append(np.maximum(x, 0) if layer < 2 else x)
    return layers


def q_values(network, obs):
    return activations(network, obs)[-1]


def gradients(network, layers, slope):
    """Backpropagate `slope`, the loss's derivative by the Q-values."""
    found = {}
    for layer in (2, 1, 0):
        found[f"w{layer}"], found[f"b{layer}"] = layers[layer].T @ slope, slope.sum(0)
        slope = (slope @ network[f"w{layer}"].T) * (layers[layer] > 0)
    return found


def adam(network, moments, found, update):
    rate = LEARNING_RATE * (1 - 0.999**update) ** 0.5 / (1 - 0.9**update)
    for name, gradient in found.items():
        mean, square = moments.get(name, (0, 0))
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        moments[name] = mean, square
        network[name] = network[name] - rate * mean / (np.sqrt(square) + 1e-8)


def act(buffer, seed):
    """Play for ever with the latest weights, and write every step with its TD error."""
    rng = np.random.default_rng(seed)
    envs = gym.make_vec("CartPole-v1", ENVS_PER_ACTOR)
    epsilons = 0.5 ** np.linspace(1, 6, ENVS_PER_ACTOR)  # Each environment explores differently.
    rows = np.arange(ENVS_PER_ACTOR)
    obs, _ = envs.reset(seed=int(rng.integers(2**31)))
    ended = np.zeros(ENVS_PER_ACTOR, bool)
    policy = buffer.fetch("policy", timeout=None)

    with buffer.writer(num_envs=ENVS_PER_ACTOR) as writer:
        while True:
            for _ in range(16):
                q = q_values(policy.value, obs)
                explore = rng.random(ENVS_PER_ACTOR) < epsilons
                action = np.where(explore, rng.integers(2, size=ENVS_PER_ACTOR), q.argmax(1))
                next_obs, reward, terminated, truncated, _ = envs.step(action)
                future = TABLE.gamma * ~terminated * q_values(policy.value, next_obs).max(1)
                step = {
                    "obs": obs,
                    "action": action,
                    "reward": reward,
                    "next_obs": next_obs,
                    "terminated": terminated,
                    "truncated": truncated,
                }
                # After an episode's end, Gymnasium spends one step on the reset: leave it out.
                writer.add(step, priority=reward + future - q[rows, action], mask=~ended)
                obs, ended = next_obs, terminated | truncated
            writer.flush(timeout=None)  # Waits here while the actors are ahead of the learner.
            policy = buffer.poll("policy", after=policy) or policy


def evaluate(network, rng, episodes):
    """The greedy policy's mean return."""
    envs = gym.make_vec("CartPole-v1", episodes)
    obs, _ = envs.reset(seed=int(rng.integers(2**31)))
    returns, playing = np.zeros(episodes), np.ones(episodes, bool)
    while playing.any():
        obs, reward, terminated, truncated, _ = envs.step(q_values(network, obs).argmax(1))
        returns += reward * playing
        playing &= ~(terminated | truncated)
    return returns.mean()


def learn(buffer, seed, max_updates):
    """Train by double Q-learning, and return whether the policy reached the goal."""
    rng = np.random.default_rng(seed)
    network, moments = new_network(rng), {}
    target = dict(network)
    rows = np.arange(BATCH_SIZE)
    started = time.monotonic()
    live = sys.stdout.isatty()
    buffer.publish("policy", network)

    batches = buffer.batches(BATCH_SIZE, beta=0.4, timeout=300)
    for update, batch in enumerate(itertools.islice(batches, max_updates), 1):
        # The table has already summed five rewards, and found the observation after them.
        best = q_values(network, batch["next_obs"]).argmax(1)
        future = batch["discount"] * q_values(target, batch["next_obs"])[rows, best]
        layers = activations(network, batch["obs"])
        errors = layers[-1][rows, batch["action"]] - (batch["reward"] + future)
        buffer.update_priorities(batch.ids, errors)

        slope = np.zeros_like(layers[-1])
        slope[rows, batch["action"]] = batch.weights * errors / BATCH_SIZE
        adam(network, moments, gradients(network, layers, slope), update)

        if update % TARGET_EVERY == 0:
            target = dict(network)
        if update % PUBLISH_EVERY == 0:
            buffer.publish("policy", network)
        if update % EVALUATE_EVERY == 0:
            score, stats = evaluate(network, rng, 20), buffer.stats()
            print(
                f"seconds {time.monotonic() - started:5.1f} | updates {update:5} | "
                f"steps {stats.inserted:6} | replayed {stats.sampled:7} | return {score:5.1f}",
                end="\r" if live else "\n",
                flush=True,
            )
            # The best of many scores flatters a policy, so fresh episodes have the last word.
            if score >= GOAL and (score := evaluate(network, rng, 100)) >= GOAL:
                print(f"\nLearnt: the greedy mean return over 100 new episodes is {score:.1f}.")
                return True
    print(f"\nThe greedy mean return did not reach {GOAL} in {max_updates} updates.")
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--role", choices=["actor", "learner"], help="default: everything, here")
    parser.add_argument("--seed", type=int, help="default: a new one, so that actor pods differ")
    parser.add_argument("--max-updates", type=int, default=60_000)
    args = parser.parse_args()

    if args.role == "actor":
        # A container's first process ignores SIGTERM unless it says otherwise.
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
        act(rm.connect(table=TABLE.name), args.seed)
    if args.role == "learner":
        with rm.connect(table=TABLE.name) as buffer:
            return learn(buffer, args.seed, args.max_updates)

    learner_seed, *actor_seeds = np.random.SeedSequence(args.seed).spawn(3)
    with rm.serve([TABLE], shards=2) as server, rm.connect(server.address) as buffer:
        # Each process that is handed a connected buffer gets a connection of its own.
        spawn = multiprocessing.get_context("spawn")
        actors = [spawn.Process(target=act, args=(buffer, s), daemon=True) for s in actor_seeds]
        for actor in actors:
            actor.start()
        try:
            return learn(buffer, learner_seed, args.max_updates)
        finally:
            for actor in actors:
                actor.terminate()
                actor.join()


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
