"""What `reset` and `step` return, checked. `count` is the size of a vector, or None for one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaymesh.model.arrays import cast, describe, to_host
from replaymesh.model.errors import InvalidInput

#: The fields that come from the environment, whose names nothing else in a step may take.
OWN_FIELDS = frozenset({"obs", "action", "reward", "next_obs", "terminated", "truncated", "info"})
#: Where an environment that resets itself in an episode's last step leaves that step's observation.
FINAL_OBS_KEYS = ("final_obs", "final_observation", "terminal_observation")
_OLD_GYM = "for an environment of the old Gym, use shimmy's GymV21CompatibilityV0"


def reset_result(result: Any) -> tuple[Any, Any]:
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if not is_pair or isinstance(result[1], int | float | np.number):
        raise InvalidInput(f"reset must return (obs, info), got {describe(result)}: {_OLD_GYM}")
    return result[0], result[1]


def step_result(result: Any) -> tuple[Any, ...]:
    is_sequence = isinstance(result, tuple | list)
    if not is_sequence or len(result) != 5:
        got = f"{len(result)} values" if is_sequence else describe(result)
        raise InvalidInput(
            f"step must return (obs, reward, terminated, truncated, info), got {got}: {_OLD_GYM}"
        )
    return tuple(result)


def numbers(name: str, value: Any) -> NDArray[Any]:
    """An array on the host, which may share the value's memory."""
    if isinstance(value, tuple) or (isinstance(value, np.ndarray) and value.dtype == object):
        value = list(value) if isinstance(value, tuple) else value.tolist()
    try:
        return to_host(value)
    except InvalidInput as error:
        raise InvalidInput(f"{name}: {error}") from None


def rewards(value: Any, count: int | None) -> NDArray[np.float32]:
    """A copy, in the shape given: a reward may be a vector."""
    if count is None and isinstance(value, float | int) and abs(value) < 1e38:
        return np.array(value, np.float32)  # The usual case, without the cost of checking it.
    array = numbers("reward", _of_one_agent("reward", value))
    if count is not None and array.shape[:1] != (count,):
        raise InvalidInput(
            f"reward needs a row for each of {count} environments, got {describe(value)}"
        )
    try:
        return np.array(cast(array, np.dtype(np.float32)))
    except InvalidInput as error:
        raise InvalidInput(f"reward is stored as float32: {error}") from None


def flags(name: str, value: Any, count: int | None) -> NDArray[np.bool_]:
    """A copy, with any axes of length 1 that were given. None is false, and one serves for all."""
    if count is None and isinstance(value, bool | np.bool_):
        return np.array(value)
    array = numbers(name, False if value is None else _of_one_agent(name, value))
    if array.dtype.kind not in "biu" and (array != np.round(array.astype(np.float32))).any():
        raise InvalidInput(f"{name} must be true or false, got {describe(value)}")
    if count is None:
        if array.size != 1:
            raise InvalidInput(
                f"{name} must be one flag, got {describe(value)}: RecordSteps and each of a"
                " collector's workers take one environment, and RecordVectorSteps a vector of them"
            )
    elif array.ndim == 0:
        array = np.full(count, array)
    elif len(array) != count or array.size != count:
        raise InvalidInput(
            f"{name} needs one flag for each of {count} environments, got {describe(value)}"
        )
    return array.astype(bool)


def _of_one_agent(name: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        raise InvalidInput(
            f"{name} is a dict, as for several agents: write such steps with buffer.add"
        )
    return value


def final_obs_in(info: Any) -> Any:
    """From one environment's info, or None."""
    if not isinstance(info, Mapping):
        return None
    return next((info[key] for key in FINAL_OBS_KEYS if info.get(key) is not None), None)
