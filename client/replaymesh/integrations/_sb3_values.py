"""Arrays on their way between Stable-Baselines3 and a table, which others may write to as well."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from gymnasium import spaces

import replaymesh as rm
from replaymesh._recording.cautions import Cautions
from replaymesh._recording.destination import found_at
from replaymesh._recording.results import numbers
from replaymesh.model.arrays import describe


def shaped(value: Any, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Rows may be flat, and axes of length 1 come and go. Other changes would scramble values."""
    if isinstance(value, np.ndarray) and value.size == math.prod(shape):
        is_flat = min(value.ndim, len(shape)) <= 2 and value.shape[:1] == shape[:1]
        if is_flat or value.squeeze().shape == tuple(n for n in shape if n != 1):
            return value.reshape(shape)
    hint = ", with an image's channels first" if len(shape) > 3 else ""
    raise rm.InvalidInput(
        f"the model needs {name} in the shape {list(shape)}, got {describe(value)}: every writer"
        f" of the table must use the model's spaces{hint}"
    )


def typed(space: spaces.Space[Any], value: Any, name: str, count: int) -> Any:
    """A copy in the space's types, with a row for each environment."""
    if isinstance(space, spaces.Dict):
        return {
            key: typed(part, found_at(value, key), f"{name}.{key}", count)
            for key, part in space.spaces.items()
        }
    return shaped(numbers(name, value), name, (count, *(space.shape or ()))).astype(space.dtype)


def normalized(returns: np.ndarray, table: rm.Table, env: Any, cautions: Cautions) -> np.ndarray:
    """As the `VecNormalize` has rewards, if there is one."""
    steps = table.n_step or 1
    if env is None or not env.norm_reward or steps == 1:
        return returns if env is None else np.asarray(env.normalize_reward(returns), np.float32)
    # The library clips each reward, so a sum of several may exceed the limit for one.
    scaled = returns / np.sqrt(env.ret_rms.var + env.epsilon)
    limit = env.clip_reward * np.sum(table.gamma ** np.arange(steps))
    if np.abs(scaled).max() > env.clip_reward:
        cautions.add(
            "clip_reward",
            "an n-step return is above VecNormalize's clip_reward, and only the sum can be clipped"
            " here, not each reward: raise clip_reward, or clip the rewards in the environment",
        )
    return np.asarray(np.clip(scaled, -limit, limit), np.float32)


def question_priorities(batch: rm.Batch, table: rm.Table, cautions: Cautions) -> None:
    is_weighted = table.sampler == "prioritized" and table.alpha > 0
    if is_weighted and (table.priority_decay < 1 or np.ptp(batch.priorities)):
        cautions.add(
            "priorities",
            f"table {table.name!r} is drawn by unequal priorities, which Stable-Baselines3 neither"
            " updates nor corrects for: give it sampler: uniform",
        )


def question_actions(actions: np.ndarray, table: rm.Table, cautions: Cautions) -> None:
    if (largest := np.abs(actions).max()) > 1.001:
        cautions.add(
            "actions",
            f"table {table.name!r} has an action of size {largest:.3g}, and the model reads actions"
            " as scaled to [-1, 1]: have the other writers scale theirs, as"
            " model.policy.scale_action does",
        )
