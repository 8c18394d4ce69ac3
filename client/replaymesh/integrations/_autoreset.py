"""How an environment gets from one episode to the next, as far as it says so."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from numpy.typing import NDArray

from replaymesh._recording.results import flags, numbers
from replaymesh.model.arrays import describe
from replaymesh.model.errors import InvalidInput

_MODES = {mode.value.lower(): mode for mode in AutoresetMode}


@dataclasses.dataclass(frozen=True)
class Conventions:
    #: None if nothing says.
    mode: AutoresetMode | None
    #: Whether the user gave the mode, so that it is not questioned.
    is_certain: bool
    #: Whether a partial reset is known to leave the other environments alone.
    honours_masks: bool = False
    #: Whether only the environments themselves add to `info`.
    is_bare: bool = False
    changes_rewards: bool = False
    changes_observations: bool = False
    #: The keys of `info` under which wrappers put episode statistics.
    statistics: tuple[str, ...] = ()


def conventions_of(env: Any, given: Any, is_vector: bool) -> Conventions:
    chain = list(_chain(env))
    statistics = tuple(key for each in chain if (key := getattr(each, "_stats_key", None)))
    mode: AutoresetMode | None
    if given is not None:
        mode = _parsed(given)
    elif is_vector:
        mode = next(
            (_parsed(found) for each in chain if (found := _own_mode(each)) is not None), None
        )
    else:
        is_wrapped = any(isinstance(each, gym.wrappers.Autoreset) for each in chain)
        mode = AutoresetMode.NEXT_STEP if is_wrapped else None
    return Conventions(
        mode,
        is_certain=given is not None,
        honours_masks=isinstance(chain[-1], SyncVectorEnv | AsyncVectorEnv),
        is_bare=type(env) in (SyncVectorEnv, AsyncVectorEnv),
        changes_rewards=any(
            isinstance(each, gym.RewardWrapper | gym.vector.VectorRewardWrapper) for each in chain
        ),
        changes_observations=any(
            isinstance(each, gym.vector.VectorObservationWrapper) for each in chain
        ),
        statistics=statistics,
    )


def _chain(env: Any) -> Iterator[Any]:
    yield env
    if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        yield from _chain(env.env)


def _own_mode(env: Any) -> Any:
    """The attribute first: in some releases, all instances of a class share one `metadata`."""
    if (mode := getattr(env, "autoreset_mode", None)) is not None:
        return mode
    if isinstance(env, gym.vector.VectorWrapper):
        own = getattr(env, "_metadata", None) or type(env).metadata
        # A wrapper that only hands on the metadata says nothing of its own.
        metadata = own if isinstance(own, Mapping) and own is not env.env.metadata else None
    else:
        metadata = getattr(env, "metadata", None)
    return metadata.get("autoreset_mode") if isinstance(metadata, Mapping) else None


def _parsed(mode: Any) -> AutoresetMode:
    name = str(getattr(mode, "name", mode)).rpartition(".")[2]
    found = _MODES.get("".join(filter(str.isalpha, name)).lower())
    if found is None:
        raise InvalidInput(
            f"the autoreset mode {mode!r} is unknown: pass autoreset_mode as one of"
            f" {[each.value for each in AutoresetMode]}"
        )
    return found


def reset_mask(options: Any, count: int) -> NDArray[np.bool_]:
    """The environments that `reset` is asked for: Gymnasium takes a mask, simulators indices."""
    if not isinstance(options, Mapping):
        return np.ones(count, bool)
    if options.get("reset_mask") is not None:
        return flags("reset_mask", options["reset_mask"], count).ravel()
    for key in ("env_idx", "env_ids"):
        if options.get(key) is not None:
            indices = numbers(key, options[key])
            if indices.dtype == bool:
                return flags(key, indices, count).ravel()
            if not np.isin(indices, np.arange(count)).all():
                raise InvalidInput(
                    f"{key} must be indices below {count}, got {describe(options[key])}"
                )
            return np.isin(np.arange(count), indices)
    return np.ones(count, bool)
