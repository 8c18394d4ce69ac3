"""Stable-Baselines3's DQN on its bit-flipping task: with its hindsight buffer, ours, and neither.

Run by `make her-comparison`. Exits with 1 unless ours solve the task on every seed, on average
within 0.05 of the library's own, and the plain buffer fails.
"""

import math
import sys
from typing import NamedTuple

import numpy as np
import torch
from stable_baselines3 import DQN, her
from stable_baselines3.common.envs import BitFlippingEnv

import replaymesh as rm
from replaymesh.integrations.sb3 import HerReplayBuffer

SEEDS = (0, 1, 2)
BITS, STEPS = 15, 15_000
TEST_EPISODES = 200
FUTURE = {"obs.achieved_goal": {"future": True}}


class Result(NamedTuple):
    #: The share of test episodes, which are the same for every run.
    solved: float
    #: Until 90 of 100 training episodes in a row were solved.
    steps: float


def steps_to_learn(monitor):
    lengths = np.array(monitor.get_episode_lengths())
    # Every step costs 1, except one that reaches the goal.
    is_solved = np.array(monitor.get_episode_rewards()) > -lengths
    (starts,) = (np.convolve(is_solved, np.ones(100), "valid") >= 90).nonzero()
    return int(lengths[: starts[0] + 100].sum()) if len(starts) else math.inf


def train(seed, bits=BITS, steps=STEPS, **buffer_options):
    torch.set_num_threads(1)
    model = DQN(
        "MultiInputPolicy",
        BitFlippingEnv(bits, max_steps=bits),
        learning_rate=2e-3,
        buffer_size=steps,
        batch_size=128,
        gamma=0.9,
        learning_starts=200,
        target_update_interval=200,
        exploration_final_eps=0.1,
        policy_kwargs={"net_arch": [256]},
        seed=seed,
        **buffer_options,
    ).learn(steps)
    env, solved = BitFlippingEnv(bits, max_steps=bits), 0
    for episode in range(TEST_EPISODES):
        obs, _ = env.reset(seed=10_000 + episode)
        terminated = truncated = False
        while not (terminated or truncated):
            action, _ = model.predict(obs, deterministic=True)
            obs, _, terminated, truncated, info = env.step(action)
        solved += info["is_success"]
    return Result(solved / TEST_EPISODES, steps_to_learn(model.get_env().envs[0]))


def with_its_own(seed, **task):
    return train(seed, **task, replay_buffer_class=her.HerReplayBuffer)


def in_process(seed, **task):
    return train(seed, **task, replay_buffer_class=HerReplayBuffer)


def on_shards(seed, **task):
    table = rm.Table(capacity=STEPS, sampler="uniform", fields=FUTURE)
    with rm.serve([table], shards=2) as server, server.connect(seed=seed) as buffer:
        options = {"replay_buffer_kwargs": {"buffer": buffer}}
        return train(seed, **task, replay_buffer_class=HerReplayBuffer, **options)


def main():
    ways = {
        "its own hindsight buffer": with_its_own,
        "ours, in-process": in_process,
        "ours, two shards": on_shards,
        "its plain buffer": train,
    }
    shares = []
    for name, way in ways.items():
        solved, steps = zip(*map(way, SEEDS), strict=True)
        shares.append(solved)
        print(f"{name}: solved {solved}, steps to learn {steps}", flush=True)
    own, *ours, plain = np.array(shares)
    is_as_good = all(each.min() >= 0.9 and each.mean() >= own.mean() - 0.05 for each in ours)
    return is_as_good and plain.max() < 0.2


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
