"""Stable-Baselines3's SAC on Pendulum, with its own buffer and with ReplayMesh.

Run by `make sac-comparison`. Exits with 1 unless ReplayMesh's mean return over the seeds is
above -250 and within 50 of the other's.
"""

import sys

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import SAC

import replaymesh as rm
from replaymesh.integrations.sb3 import ReplayBuffer

SEEDS = (0, 1, 2)
STEPS = 4_000


def sac_return(seed, **buffer_options):
    """Train, and return the mean over 30 test episodes that are the same for every run."""
    torch.set_num_threads(1)
    model = SAC(
        "MlpPolicy",
        "Pendulum-v1",
        learning_rate=2e-3,
        batch_size=128,
        gamma=0.98,
        tau=0.02,
        policy_kwargs={"net_arch": [64, 64]},
        seed=seed,
        **buffer_options,
    ).learn(STEPS)
    envs = gym.make_vec("Pendulum-v1", 30)
    obs, _ = envs.reset(seed=10_000)
    returns = 0
    for _ in range(200):
        obs, reward, *_ = envs.step(model.predict(obs, deterministic=True)[0])
        returns += reward
    return float(np.mean(returns))


def sac_return_on_shards(seed):
    table = rm.Table(capacity=1_000_000, sampler="uniform")
    with rm.serve([table], shards=2) as server, rm.connect(server.address, seed=seed) as buffer:
        options = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": {"buffer": buffer}}
        return sac_return(seed, **options)


def main():
    means = []
    for name, train in (("its own buffer", sac_return), ("two shards", sac_return_on_shards)):
        returns = [train(seed) for seed in SEEDS]
        means.append(np.mean(returns))
        print(f"{name}: mean {means[-1]:.1f}, by seed {np.round(returns, 1)}", flush=True)
    own, ours = means
    return ours > -250 and abs(ours - own) < 50


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
