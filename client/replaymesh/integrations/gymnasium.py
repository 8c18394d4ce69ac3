"""Gymnasium wrappers that write every step to a buffer, whatever the autoreset mode.

A step has `obs`, `action`, `reward`, `next_obs`, `terminated` and `truncated`. Its `next_obs` is
never the observation of a reset.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import replaymesh as rm
from replaymesh.model.arrays import describe
from replaymesh.model.extras import needs_extra

with needs_extra("gymnasium"):
    import gymnasium as gym
    from gymnasium.vector import AutoresetMode

    from replaymesh.integrations._autoreset import conventions_of, reset_mask
    from replaymesh.integrations._recorder import Recorder

__all__ = ["RecordSteps", "RecordVectorSteps"]

_OF_A_VECTOR = ("num_envs", "single_observation_space", "single_action_space", "reset", "step")


class RecordSteps(gym.Wrapper[Any, Any, Any, Any]):
    """Records one environment. Closing it flushes the steps and leaves the buffer open.

    It records what it sees, so put it outside `TimeLimit` and whatever changes observations.

    Args:
        info_keys: Entries of each step's `info` to store, under the field `info`. A step that
            lacks one stores zeros.
        timeout: How long `step` may wait for a buffer that makes writers wait.
        autoreset_mode: How the environment resets itself, if it does not say, or says it wrongly.
    """

    def __init__(
        self,
        env: gym.Env[Any, Any],
        buffer: rm.Buffer,
        *,
        info_keys: Sequence[str] = (),
        timeout: float | None = None,
        autoreset_mode: AutoresetMode | str | None = None,
    ) -> None:
        if not isinstance(env, gym.Env):
            cure = ": use RecordVectorSteps" if hasattr(env, "num_envs") else ""
            raise rm.InvalidInput(f"RecordSteps wraps a gymnasium.Env, got {describe(env)}{cure}")
        super().__init__(env)
        self._recorder = Recorder(
            buffer,
            getattr(env, "observation_space", None),
            getattr(env, "action_space", None),
            conventions_of(env, autoreset_mode, is_vector=False),
            info_keys,
            None,
            timeout,
        )

    def annotate(self, **fields: Any) -> None:
        """Store more fields with the next step, such as a log-probability."""
        self._recorder.annotate(fields)

    def flush(self, timeout: float | None = 60) -> None:
        """Wait until the buffer holds every complete item."""
        self._recorder.flush(timeout)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        mask = np.ones(1, bool)
        return self._recorder.reset(lambda: self.env.reset(seed=seed, options=options), mask)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        return self._recorder.step(self.env.step, action)

    def close(self) -> None:
        try:
            self._recorder.close()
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
        autoreset_mode: AutoresetMode | str | None = None,
    ) -> None:
        conventions = conventions_of(env, autoreset_mode, is_vector=True)
        vector = env if isinstance(env, gym.vector.VectorEnv) else _AsVectorEnv(env)
        super().__init__(vector)
        self._recorder = Recorder(
            buffer,
            _of_a_vector(vector, "single_observation_space"),
            _of_a_vector(vector, "single_action_space"),
            conventions,
            info_keys,
            _of_a_vector(vector, "num_envs"),
            timeout,
        )

    def annotate(self, **fields: Any) -> None:
        """Store more fields with the next step, such as log-probabilities."""
        self._recorder.annotate(fields)

    def flush(self, timeout: float | None = 60) -> None:
        """Wait until the buffer holds every complete item."""
        self._recorder.flush(timeout)

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        # Read first, because Gymnasium takes it out of the options.
        mask = reset_mask(options, self.num_envs)
        return self._recorder.reset(lambda: self.env.reset(seed=seed, options=options), mask)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        return self._recorder.step(self.env.step, actions)

    def close(self, **kwargs: Any) -> None:
        try:
            self._recorder.close()
        finally:
            self.env.close(**kwargs)


class _AsVectorEnv(gym.vector.VectorEnv):
    """Simulators on a GPU often have a vector's interface without its base class."""

    def __init__(self, env: Any) -> None:
        self._env = env
        for name in _OF_A_VECTOR:
            setattr(self, name, _of_a_vector(env, name))
        for name in (
            "observation_space",
            "action_space",
            "metadata",
            "render_mode",
            "render",
            "close",
        ):
            if hasattr(env, name):
                setattr(self, name, getattr(env, name))

    @property
    def unwrapped(self) -> Any:
        return getattr(self._env, "unwrapped", self._env)


def _of_a_vector(env: Any, name: str) -> Any:
    # The wrappers of a gymnasium.Env hide the attributes of what is inside them.
    if isinstance(env, gym.Wrapper) and env.has_wrapper_attr(name):
        return env.get_wrapper_attr(name)
    if not hasattr(env, name):
        if hasattr(env, "env_method"):
            raise rm.InvalidInput(
                "a VecEnv of Stable-Baselines3 is not Gymnasium's: give it environments that are"
                " each wrapped in RecordSteps, or use replaymesh.integrations.sb3"
            )
        raise rm.InvalidInput(
            f"RecordVectorSteps needs a vector environment with {name}, which {type(env).__name__}"
            " lacks: set it, or for one environment use RecordSteps"
        )
    return getattr(env, name)
