"""Steps and episodes as nested dicts and tuples of arrays."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import replaymesh as rm
from replaymesh.model.arrays import as_array


def map_leaves(function: Callable[..., Any], *values: Any) -> Any:
    """Apply the function to the leaves at each place in values that are nested alike."""
    first = values[0]
    if isinstance(first, Mapping):
        for value in values:
            if not isinstance(value, Mapping) or value.keys() != first.keys():
                raise rm.InvalidInput(f"every step needs the keys {list(first)}, got {value!r}")
        return {key: map_leaves(function, *(value[key] for value in values)) for key in first}
    if isinstance(first, tuple):
        return tuple(map_leaves(function, *items) for items in zip(*values, strict=True))
    return function(*values)


def snapshot(value: Any) -> Any:
    """A copy as arrays, typed as a table would, since environments reuse their own."""

    def copied(leaf: Any) -> np.ndarray:
        if isinstance(leaf, str | bytes):
            return np.array(leaf, object)
        return np.array(leaf, np.float32) if type(leaf) is float else as_array(leaf).copy()

    return map_leaves(copied, value)


def stacked(values: list[Any]) -> Any:
    return map_leaves(lambda *leaves: np.stack(leaves), *values)


def concatenated(values: list[Any]) -> Any:
    return map_leaves(lambda *leaves: np.concatenate(leaves), *values)


def rows(value: Any, index: Any) -> Any:
    return map_leaves(lambda leaf: leaf[index], value)
