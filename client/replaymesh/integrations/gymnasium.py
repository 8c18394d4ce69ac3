"""Gymnasium wrappers that write every step to a buffer, whatever the autoreset mode.

A step has `obs`, `action`, `reward`, `next_obs`, `terminated` and `truncated`. Its `next_obs` is
always the observation that followed it, never that of a reset.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import replaymesh as rm
from replaymesh.integrations._extras import needs_extra

with needs_extra("gymnasium"):
    import gymnasium as gym
    from gymnasium import spaces
    from gymnasium.vector import AutoresetMode

__all__ = ["RecordSteps", "RecordVectorSteps"]

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_OWN_FIELDS = {"obs", "action", "reward", "next_obs", "terminated", "truncated", "info"}
_NO_RESET = "call reset() before step(): the first observation has not been recorded"


class _Recorder:
    """What the two wrappers share. Nothing here knows of episodes."""

    def __init__(
        self,
        buffer: rm.Buffer,
        observation_space: gym.Space[Any],
        action_space: gym.Space[Any],
        info_keys: Sequence[str],
        **writer_options: Any,
    ) -> None:
        _check_space(observation_space, "obs")
        _check_space(action_space, "action")
        if isinstance(info_keys, str):
            raise rm.InvalidInput(f"info_keys must be a list of str, got {info_keys!r}")
        self.info_keys = tuple(info_keys)
        self.writer = buffer.writer(**writer_options)
        self._extras: dict[str, Any] = {}

    def annotate(self, fields: dict[str, Any]) -> None:
        if taken := _OWN_FIELDS.intersection(fields):
            raise rm.InvalidInput(f"the wrapper writes {sorted(taken)} itself")
        self._extras.update(fields)

    def write(self, step: dict[str, Any], **options: Any) -> None:
        extras, self._extras = self._extras, {}
        self.writer.add({**step, **extras}, **options)


class RecordSteps(gym.Wrapper[Any, Any, Any, Any]):
    """Records one environment. Closing it flushes the steps and leaves the buffer open.

    It records what it sees, so put it outside `TimeLimit` and whatever changes observations.

    Args:
        info_keys: Entries of each step's `info` to store, under the field `info`.
        timeout: How long `step` may wait for a buffer that makes writers wait.
    """

    def __init__(
        self,
        env: gym.Env[Any, Any],
        buffer: rm.Buffer,
        *,
        info_keys: Sequence[str] = (),
        timeout: float | None = None,
    ) -> None:
        super().__init__(env)
        self._recorder = _Recorder(
            buffer, env.observation_space, env.action_space, info_keys, timeout=timeout
        )
        self._autoresets = _has_autoreset(env)
        self._obs: Any = None
        self._ended = False

    def annotate(self, **fields: Any) -> None:
        """Store more fields with the next step, such as a log-probability."""
        self._recorder.annotate(fields)

    def flush(self, timeout: float | None = 60) -> None:
        """Wait until the buffer holds every complete item."""
        self._recorder.writer.flush(timeout=timeout)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        self._recorder.writer.end_episode()
        self._obs, self._ended = _copied(self.observation_space, obs), False
        return obs, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if self._obs is None:
            raise rm.InvalidInput(_NO_RESET)
        taken = _copied(self.action_space, action)  # First, as an environment may clip in place.
        result = next_obs, reward, terminated, truncated, info = self.env.step(action)
        obs, self._obs = self._obs, _copied(self.observation_space, next_obs)
        was_reset, self._ended = self._ended and self._autoresets, terminated or truncated
        if not was_reset:
            step = _step(obs, taken, reward, self._obs, terminated, truncated)
            if keys := self._recorder.info_keys:
                step["info"] = {key: info[key] for key in keys if key in info}
            self._recorder.write(step)
        return result

    def close(self) -> None:
        try:
            self._recorder.writer.close()
        finally:
            self.env.close()


class RecordVectorSteps(gym.vector.VectorWrapper):
    """Records a vector environment, each of whose environments is a stream of its own.

    It takes the arguments of `RecordSteps`, and its values are `[env, ...]`.
    """

    def __init__(
        self,
        env: gym.vector.VectorEnv,
        buffer: rm.Buffer,
        *,
        info_keys: Sequence[str] = (),
        timeout: float | None = None,
    ) -> None:
        super().__init__(env)
        # The attribute first: in some releases, all instances of a class share one `metadata`.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        self._recorder = _Recorder(
            buffer,
            env.single_observation_space,
            env.single_action_space,
            info_keys,
            num_envs=env.num_envs,
            timeout=timeout,
        )
        self._obs: Any = None
        self._ended = np.zeros(env.num_envs, bool)

    def annotate(self, **fields: Any) -> None:
        """Store more fields with the next step, such as log-probabilities."""
        self._recorder.annotate(fields)

    def flush(self, timeout: float | None = 60) -> None:
        """Wait until the buffer holds every complete item."""
        self._recorder.writer.flush(timeout=timeout)

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        # Read first, because Gymnasium takes it out of the options.
        mask = (options or {}).get("reset_mask", np.ones(self.num_envs, bool))
        obs, info = self.env.reset(seed=seed, options=options)
        self._recorder.writer.end_episode(mask=mask)
        self._obs = _copied(self.single_observation_space, obs)
        self._ended &= ~mask
        return obs, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if self._obs is None:
            raise rm.InvalidInput(_NO_RESET)
        space = self.single_observation_space
        taken = _copied(self.single_action_space, actions)
        result = shown, reward, terminated, truncated, info = self.env.step(actions)
        obs, self._obs = self._obs, _copied(space, shown)
        # In next-step mode, the step after an episode's end is only its reset.
        stored = ~self._ended | (self._mode != AutoresetMode.NEXT_STEP)
        self._ended = np.logical_or(terminated, truncated)

        # In same-step mode, what is shown at an episode's end already belongs to the next.
        restarted = self._ended & (self._mode == AutoresetMode.SAME_STEP)
        next_obs = _copied(space, shown) if restarted.any() else self._obs
        for index in np.flatnonzero(restarted).tolist():
            _set_row(next_obs, index, info["final_obs"][index])

        step = _step(obs, taken, reward, next_obs, terminated, truncated)
        if keys := self._recorder.info_keys:
            step["info"] = _vector_info(keys, info, restarted)
        self._recorder.write(step, mask=stored)
        return result

    def close(self, **kwargs: Any) -> None:
        try:
            self._recorder.writer.close()
        finally:
            self.env.close(**kwargs)


def _step(
    obs: Any, action: Any, reward: Any, next_obs: Any, terminated: Any, truncated: Any
) -> dict[str, Any]:
    return {
        "obs": obs,
        "action": action,
        "reward": np.asarray(reward, np.float32),
        "next_obs": next_obs,
        "terminated": np.asarray(terminated, bool),
        "truncated": np.asarray(truncated, bool),
    }


def _vector_info(
    keys: Sequence[str], info: Mapping[str, Any], restarted: np.ndarray
) -> dict[str, Any]:
    """The steps' own entries, with zeros for environments that gave none, as Gymnasium has."""
    final = info.get("final_info", {})
    found: dict[str, Any] = {}
    for key in keys:
        like = info.get(key, final.get(key))
        if isinstance(like, Mapping):
            inner = {**info.get(key, {}), "final_info": final.get(key, {})}
            names = [name for name in {**like, **final.get(key, {})} if not name.startswith("_")]
            found[key] = _vector_info(names, inner, restarted)
        elif like is not None:
            found[key] = np.array(info[key]) if key in info else np.zeros_like(like)
            found[key][restarted] = final[key][restarted] if key in final else 0
    return found


def _check_space(space: gym.Space[Any], path: str) -> None:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, part in parts:
            _check_space(part, f"{path}.{key}")
    elif not isinstance(space, _ARRAY_SPACES):
        raise rm.InvalidInput(
            f"cannot record {path}, a {type(space).__name__} space: only Box, Discrete,"
            " MultiDiscrete and MultiBinary, and Dict and Tuple spaces of those"
        )


def _copied(space: gym.Space[Any], value: Any) -> Any:
    """A copy as arrays of the space's types. Environments and agents reuse their own arrays."""
    if isinstance(space, spaces.Dict):
        return {key: _copied(part, value[key]) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_copied(part, item) for part, item in zip(space.spaces, value, strict=True))
    array = np.asarray(value)
    typed = array.astype(space.dtype)
    if array.dtype != typed.dtype and typed.dtype.kind != "f" and not np.array_equal(array, typed):
        raise rm.InvalidInput(f"{value!r} does not fit the type of its space, {space}")
    return typed


def _set_row(batch: Any, index: int, value: Any) -> None:
    if isinstance(batch, np.ndarray):
        batch[index] = value
    else:
        for key in batch if isinstance(batch, dict) else range(len(batch)):
            _set_row(batch[key], index, value[key])


def _has_autoreset(env: gym.Env[Any, Any]) -> bool:
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.wrappers.Autoreset):
            return True
        env = env.env
    return False
