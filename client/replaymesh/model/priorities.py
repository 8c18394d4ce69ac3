"""The priorities that `update_priorities` was given: one for each item, or for each step."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaymesh.model.arrays import cast, to_host
from replaymesh.model.errors import InvalidInput
from replaymesh.model.settings.table import Table, has_any_length

_Priorities = NDArray[np.float64]


def read_priorities(priorities: Any) -> _Priorities:
    try:
        return cast(to_host(priorities), np.dtype(np.float64))
    except InvalidInput as error:
        raise InvalidInput(f"priorities: {error}") from None


def one_for_each(ids: Any, count: int, values: _Priorities) -> _Priorities:
    """`ids` are as they were given, and `count` of them."""
    if values.ndim == 0:
        return np.full(count, values)
    if values.size != count:
        raise InvalidInput(f"{count} ids need as many priorities, got {list(values.shape)}")
    # Transposed, they would have the right count and the wrong order.
    shape = values.squeeze().shape
    if len(shape) > 1 and len(of_ids := to_host(ids).squeeze().shape) > 1 and of_ids != shape:
        raise InvalidInput(
            f"ids of the shape {list(of_ids)} need priorities of that shape, got {list(shape)}"
        )
    return values.reshape(-1)


def are_for_steps(table: Table, count: int, values: _Priorities) -> bool:
    return table.item != "step" and values.ndim > 0 and values.size != count


def reduced(table: Table, values: _Priorities, lengths: NDArray[np.int64]) -> _Priorities:
    """Mixes the steps of each item as a writer does. A length is 0 if the item has left."""
    count, given = len(lengths), list(values.shape)
    if values.ndim > 1 and values.shape[-1] == 1:
        values = values[..., 0]
    is_flat = values.ndim == 1 and has_any_length(table)
    if is_flat and not lengths.all():
        raise InvalidInput(
            f"the episode at position {lengths.argmin()} is out of reach, so priorities that lie"
            " end to end cannot be told apart: pass [batch, length], as batch.padded() has them"
        )
    width = table.length or max(lengths.max(initial=0), 0 if is_flat else values.shape[-1])
    if values.shape != ((lengths.sum(),) if is_flat else (count, width)):
        raise InvalidInput(
            f"{count} ids need as many priorities, or [{count}, {width}] with one for each step,"
            f" got {given}"
        )
    mask, sizes = np.arange(width) < lengths[:, None], np.zeros((count, width))
    sizes[mask] = np.abs(values if is_flat else values[mask])
    mixed: _Priorities = 0.9 * sizes.max(1, initial=0) + 0.1 * sizes.sum(1) / np.maximum(lengths, 1)
    return mixed
