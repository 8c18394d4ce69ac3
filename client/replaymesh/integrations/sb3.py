"""A `replay_buffer_class` for Stable-Baselines3's off-policy algorithms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import replaymesh as rm
from replaymesh.integrations._extras import needs_extra

with needs_extra("sb3"):
    import torch
    from gymnasium import spaces
    from stable_baselines3.common import buffers, type_aliases
    from stable_baselines3.common.vec_env import VecNormalize

__all__ = ["ReplayBuffer"]


class ReplayBuffer(buffers.ReplayBuffer):  # type: ignore[misc]
    """Keeps the transitions in a ReplayMesh table, with the fields that `RecordSteps` writes.

    The algorithm passes the arguments up to `optimize_memory_usage`, which changes nothing here:
    `next_obs` takes no room anyway. The others come from its `replay_buffer_kwargs`.

    Args:
        handle_timeout_termination: Whether to bootstrap where a time limit ended the episode.
        buffer: An in-process or a connected buffer, or a function that returns one, such as
            `rm.connect`. Its table decides the capacity and `nStep`. Default: a new in-process
            buffer of `buffer_size` transitions, drawn uniformly.
        n_steps, gamma: For n-step returns from that default buffer.
        timeout: How long a call may wait for the buffer.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        buffer: rm.Buffer | Callable[[], rm.Buffer] | None = None,
        n_steps: int = 1,
        gamma: float = 0.99,
        timeout: float | None = 60,
    ) -> None:
        if buffer is None:
            buffer = rm.Buffer(
                capacity=buffer_size,
                sampler="uniform",
                n_step=None if n_steps == 1 else n_steps,
                gamma=gamma,
                # The algorithm's `seed` has seeded NumPy by now.
                seed=int(np.random.randint(2**31)),
            )
        elif n_steps != 1:
            raise rm.InvalidInput("with a buffer of your own, set nStep on its table, not n_steps")
        #: The ReplayMesh buffer.
        self.buffer = buffer() if callable(buffer) else buffer
        table = self.buffer.settings
        if table.item != "step" or any(field.stack for field in table.fields.values()):
            raise rm.InvalidInput(
                f"table {table.name!r} must have item: step and no stack: Stable-Baselines3 trains"
                " on single transitions, and its VecFrameStack stacks frames itself"
            )
        # Not the parent's __init__, which would allocate the arrays that this class replaces.
        buffers.BaseBuffer.__init__(
            self, table.capacity, observation_space, action_space, device, n_envs
        )
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination
        self._timeout = timeout
        self._writer: rm.Writer | None = None
        self._unflushed = False
        self._last_next_obs: dict[str, np.ndarray] | None = None

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        if self._writer is None:
            self._writer = self.buffer.writer(num_envs=self.n_envs, timeout=self._timeout)
        obs, next_obs = (
            _typed(self.observation_space, obs),
            _typed(self.observation_space, next_obs),
        )
        done = np.asarray(done, bool).reshape(self.n_envs)
        timed_out = np.array([info.get("TimeLimit.truncated", False) for info in infos], bool)
        timed_out &= done & self.handle_timeout_termination
        if self.buffer.settings.n_step is not None:
            self._end_abandoned_episodes(self._writer, obs, next_obs)
        shape = (self.n_envs, *(self.action_space.shape or ()))
        self._writer.add(
            {
                "obs": obs,
                "action": _typed(self.action_space, np.reshape(action, shape)),
                "reward": np.asarray(reward, np.float32).reshape(self.n_envs),
                "next_obs": next_obs,
                "terminated": done & ~timed_out,
                "truncated": timed_out,
            }
        )
        self._unflushed = True

    def _end_abandoned_episodes(self, writer: rm.Writer, obs: Any, next_obs: Any) -> None:
        """A new `learn` resets the environments unannounced. No return may reach across that."""
        if not isinstance(obs, dict):
            obs, next_obs = {"": obs}, {"": next_obs}
        if self._last_next_obs is not None:
            jumped = np.zeros(self.n_envs, bool)
            for key, last in self._last_next_obs.items():
                jumped |= (obs[key] != last).reshape(self.n_envs, -1).any(axis=1)
            if jumped.any():
                writer.end_episode(mask=jumped)
        self._last_next_obs = next_obs

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        self.flush()
        batch = self.buffer.sample(batch_size, timeout=self._timeout)

        def column(values: np.ndarray) -> np.ndarray:
            return values.astype(np.float32, copy=False).reshape(-1, 1)

        action = batch["action"].reshape(batch_size, self.action_dim)
        samples = {
            "observations": self._observations(batch["obs"], batch_size, env),
            "actions": self._tensor(
                action.astype(self._maybe_cast_dtype(action.dtype), copy=False)
            ),
            "next_observations": self._observations(batch["next_obs"], batch_size, env),
            "dones": self._tensor(column(batch["terminated"])),
            "rewards": self._tensor(self._normalize_reward(column(batch["reward"]), env)),
        }
        if self.buffer.settings.n_step is not None:
            samples["discounts"] = self._tensor(column(batch["discount"]))
        if isinstance(self.observation_space, spaces.Dict):
            return type_aliases.DictReplayBufferSamples(**samples)
        return type_aliases.ReplayBufferSamples(**samples)

    def _observations(self, obs: Any, rows: int, env: VecNormalize | None) -> Any:
        if isinstance(obs, dict):
            obs = {key: obs[key].reshape(rows, *shape) for key, shape in self.obs_shape.items()}
            return {key: self._tensor(part) for key, part in self._normalize_obs(obs, env).items()}
        return self._tensor(self._normalize_obs(obs.reshape(rows, *self.obs_shape), env))

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return self.to_torch(array, copy=False)

    def flush(self) -> None:
        """Wait until the buffer holds every complete transition. `sample` does this first."""
        if self._writer is not None and self._unflushed:
            self._writer.flush(timeout=self._timeout)
            self._unflushed = False

    def size(self) -> int:
        """The transitions in the table for each environment, as Stable-Baselines3 counts them."""
        self.flush()
        return int(len(self.buffer) // self.n_envs)

    def reset(self) -> None:
        """Empty the table, also of what others wrote."""
        if self._writer is not None:
            self._writer.close()
        self._writer = self._last_next_obs = None
        self.buffer.clear()

    def __getstate__(self) -> dict[str, Any]:
        self.flush()
        return {**vars(self), "_writer": None, "_last_next_obs": None}


def _typed(space: spaces.Space[Any], value: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _typed(part, value[key]) for key, part in space.spaces.items()}
    return np.array(value, space.dtype)
