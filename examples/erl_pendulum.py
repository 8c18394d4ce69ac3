"""Evolutionary RL on Pendulum, in NumPy: a population and DDPG share one buffer.

    python examples/erl_pendulum.py

Each generation, every member plays with its own weights on the collector, and all steps are
stored. Evolution keeps the fittest, DDPG learns from everybody's steps, and now and then its
actor joins the population. That actor is never selected, only trained, so its return shows what
replay did. The exit code is 0 only if it reached GOAL.
"""

import os

# The matrices are small, so more threads would only take cores from the other processes.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import argparse
import itertools
import sys
import time

import gymnasium as gym
import numpy as np

import replaymesh as rm
from replaymesh.collect import Collector

GOAL = -250  # A pendulum left hanging scores about -1200, and a perfect policy about -150.
POPULATION, ELITES = 5, 1
UPDATES_PER_GENERATION, JOIN_EVERY = 600, 3
BATCH_SIZE, GAMMA, LEARNING_RATE, TARGET_RATE = 128, 0.98, 1e-3, 0.02
OBS_SCALE = np.array([1, 1, 0.25], np.float32)
MAX_TORQUE = 2


# A network is one flat vector, which suits evolution and Adam alike.
ACTOR, CRITIC = (3, 64, 64, 1), (4, 64, 64, 1)


def layers_of(network, sizes):
    """Views of each layer's weights and biases."""
    start = 0
    for inputs, outputs in itertools.pairwise(sizes):
        layer = network[start : start + (inputs + 1) * outputs].reshape(inputs + 1, outputs)
        start += layer.size
        yield layer[:-1], layer[-1]


def new_network(sizes, rng):
    shapes = [(inputs + 1, outputs) for inputs, outputs in itertools.pairwise(sizes)]
    parts = [rng.uniform(-1, 1, shape).ravel() / shape[0] ** 0.5 for shape in shapes]
    return np.concatenate(parts, dtype=np.float32)


def forward(network, sizes, x):
    """The output, and each layer's input."""
    inputs = []
    for weights, biases in layers_of(network, sizes):
        inputs.append(np.maximum(x, 0) if inputs else x)
        x = inputs[-1] @ weights + biases
    return x, inputs


def backward(network, sizes, inputs, slope):
    """From the loss's derivative by the output, those by the network and by the input."""
    parts = []
    for (weights, _), x in zip([*layers_of(network, sizes)][::-1], inputs[::-1], strict=True):
        parts[:0] = (x.T @ slope).ravel(), slope.sum(0)
        slope = slope @ weights.T
        if x is not inputs[0]:
            slope *= x > 0
    return np.concatenate(parts), slope


class Trained:
    """A network with its Adam state and its slowly following target."""

    def __init__(self, sizes, rng):
        self.network = new_network(sizes, rng)
        self.target = self.network.copy()
        self.mean = self.square = self.updates = 0

    def descend(self, gradient):
        self.updates += 1
        self.mean = 0.9 * self.mean + 0.1 * gradient
        self.square = 0.999 * self.square + 0.001 * gradient**2
        rate = LEARNING_RATE * (1 - 0.999**self.updates) ** 0.5 / (1 - 0.9**self.updates)
        self.network -= rate * self.mean / (np.sqrt(self.square) + 1e-8)
        self.target += TARGET_RATE * (self.network - self.target)


def ddpg_update(actor, critic, batch):
    obs, next_obs = batch["obs"] * OBS_SCALE, batch["next_obs"] * OBS_SCALE
    next_action = np.tanh(forward(actor.target, ACTOR, next_obs)[0])
    future, _ = forward(critic.target, CRITIC, np.hstack([next_obs, next_action]))
    # Pendulum's episodes only ever run out of time, so the future always counts.
    wanted = 0.1 * batch["reward"][:, None] + GAMMA * future
    q, inputs = forward(critic.network, CRITIC, np.hstack([obs, batch["action"] / MAX_TORQUE]))
    critic.descend(backward(critic.network, CRITIC, inputs, (q - wanted) / BATCH_SIZE)[0])

    raw, actor_inputs = forward(actor.network, ACTOR, obs)
    action = np.tanh(raw)
    q, inputs = forward(critic.network, CRITIC, np.hstack([obs, action]))
    _, slope = backward(critic.network, CRITIC, inputs, -np.ones_like(q))
    # The small pull towards 0 keeps tanh from saturating, where it would stop learning.
    slope = (slope[:, -1:] * (1 - action**2) + 1e-3 * raw) / BATCH_SIZE
    actor.descend(backward(actor.network, ACTOR, actor_inputs, slope)[0])


def evolve(population, fitness, rng):
    """Keep the elites, and replace the others by tournament, crossover and mutation."""
    ranked = [population[i] for i in np.argsort(-fitness)]
    children = []
    for _ in range(POPULATION - ELITES):
        mother, father = (ranked[rng.integers(POPULATION, size=3).min()] for _ in range(2))
        child = np.where(np.arange(mother.size) < rng.integers(mother.size), mother, father)
        mutated = rng.random(child.size) < 0.1
        child[mutated] += rng.normal(0, 0.1, mutated.sum())
        children.append(child)
    return ranked[:ELITES] + children


# What runs in each of the collector's workers.
class Policy:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def set_parameters(self, parameters):
        self.network, self.noise = parameters["network"], parameters["noise"]

    def act(self, obs):
        action = np.tanh(forward(self.network, ACTOR, obs * OBS_SCALE)[0])
        action += self.rng.normal(0, self.noise)
        return MAX_TORQUE * action.clip(-1, 1)


def make_worker(seed):
    return gym.make("Pendulum-v1"), Policy(seed)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--max-generations", type=int, default=60)
    args = parser.parse_args()

    rng = np.random.default_rng(args.seed)
    population = [new_network(ACTOR, rng) for _ in range(POPULATION)]
    actor, critic = Trained(ACTOR, rng), Trained(CRITIC, rng)
    buffer = rm.Buffer(capacity=200_000, sampler="uniform", seed=args.seed)
    started = time.monotonic()

    # One worker for each member, and one in which the DDPG actor explores.
    with Collector(
        make_worker, workers=POPULATION + 1, max_episode_steps=200, seed=args.seed, buffer=buffer
    ) as collector:
        for generation in range(1, args.max_generations + 1):
            members = [{"network": network, "noise": 0.0} for network in population]
            collector.set_parameters_each([*members, {"network": actor.network, "noise": 0.2}])
            fitness = collector.collect_episodes(1).returns[:POPULATION]

            for _ in range(UPDATES_PER_GENERATION):
                ddpg_update(actor, critic, buffer.sample(BATCH_SIZE))

            population = evolve(population, fitness, rng)
            if generation % JOIN_EVERY == 0:
                population[-1] = actor.network.copy()  # In the place that the worst member left.

            collector.set_parameters({"network": actor.network, "noise": 0.0})
            score = collector.collect_episodes(4, store=False).returns.mean()
            print(
                f"seconds {time.monotonic() - started:5.1f} | generation {generation:2} | "
                f"steps {len(buffer):6} | population {fitness.mean():7.1f} | ddpg {score:7.1f}",
                flush=True,
            )
            # The best of many scores flatters a policy, so fresh episodes have the last word.
            if score >= GOAL:
                score = collector.collect_episodes(10, store=False).returns.mean()
            if score >= GOAL:
                print(f"Learnt: the DDPG actor's mean return over 60 new episodes is {score:.1f}.")
                return True
    print(f"The DDPG actor did not reach {GOAL} in {args.max_generations} generations.")
    return False


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
