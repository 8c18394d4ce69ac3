"""Environments whose every step can be told from its observation, and vectors with quirks."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

LENGTHS = (2, 3, 5)


class Walker(gym.Env):
    """Shows 1000 * its number + 10 * episode + step. Odd episodes are truncated."""

    observation_space = spaces.Box(0, 1e4, (2,))
    action_space = spaces.Discrete(3)

    def __init__(self, length=3, info=None, reset_info=None):
        self.count, self.length, self.seen = 1000 * length, length, []
        self.info, self.reset_info = info or (lambda count, ended: {}), reset_info or {}

    def observe(self):
        return np.full(2, self.count, np.float32)

    def reset(self, *, seed=None, options=None):
        self.count += 10 - self.count % 10
        return self.observe(), dict(self.reset_info)

    def step(self, action):
        self.count += 1
        ended = self.count % 10 == self.length
        terminated = ended and self.count // 10 % 2 == 0
        truncated = ended and not terminated
        self.seen.append((self.count - 1, self.count, self.count % 10, terminated, truncated))
        return self.observe(), self.count % 10, terminated, truncated, self.info(self.count, ended)


def walkers(mode, lengths=LENGTHS, kind=Walker, **options):
    makers = [lambda length=length: kind(length, **options) for length in lengths]
    return gym.vector.SyncVectorEnv(makers, autoreset_mode=mode)


class Quirky(gym.vector.VectorEnv):
    """A vector that declares no mode, and whose results pass through `change`."""

    single_observation_space, single_action_space = Walker.observation_space, Walker.action_space

    def __init__(self, inner, change=lambda *result: result, metadata=None):
        self.inner, self.change, self.num_envs = inner, change, inner.num_envs
        self.metadata = metadata or {}

    def reset(self, *, seed=None, options=None):
        return self.inner.reset(options=options)

    def step(self, actions):
        return self.change(*self.inner.step(np.zeros(self.num_envs, int)))


def run(envs, steps=14, action=None):
    """Steps and closes a recording vector."""
    envs.reset()
    for _ in range(steps):
        envs.step(np.zeros(envs.num_envs, int) if action is None else action)
    envs.close()


def seen_by(vector):
    return sorted(step for env in vector.envs for step in env.seen)


def everything(buffer):
    """All steps as one batch, in the order of their observations."""
    ids = np.concatenate([batch.ids for batch in buffer.scan()])
    obs = buffer.get(ids)["obs"]
    return buffer.get(ids[np.argsort((obs["count"] if isinstance(obs, dict) else obs)[:, 0])])


def stored_in(buffer):
    batch = everything(buffer)
    columns = [batch["obs"][:, 0], batch["next_obs"][:, 0]]
    columns += [batch[name].ravel() for name in ("reward", "terminated", "truncated")]
    return list(zip(*(column.tolist() for column in columns), strict=True))
