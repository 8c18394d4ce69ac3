"""What `update` was given, checked and packed as cpp/store/overwrites.hpp describes."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaymesh.model.arrays import describe, dtype_named, to_dtype
from replaymesh.model.batch import Ragged
from replaymesh.model.containers import unwrapped
from replaymesh.model.errors import InvalidInput
from replaymesh.model.layout import TableLayout
from replaymesh.model.schema import FieldSpec
from replaymesh.model.settings.table import has_any_length
from replaymesh.model.steps import Flattener

_HEAD = struct.Struct("<III")
#: Items of this size are packed one by one, which spares a copy.
_LARGE_BYTES = 16 << 10
_Counts = NDArray[np.int64]


class _Column(NamedTuple):
    number: int
    #: [items, steps, ...], or a row of steps for each item.
    values: NDArray[Any] | Ragged
    counts: _Counts
    step_bytes: int


class Overwrite:
    """Raises InvalidInput unless all of it can be applied."""

    def __init__(
        self,
        layout: TableLayout,
        ids: NDArray[np.int64],
        values: Any,
        start: int,
        lengths: Callable[[], _Counts],
    ) -> None:
        """`lengths` gives each item's steps, or 0 if it has left. Only episodes need it."""
        self.ids, self._start, self._lengths = ids, start, lengths
        self._table, schema = layout.roles.table, layout.schema
        given = Flattener(schema).find(values, 1)
        if not given:
            raise InvalidInput("an update needs at least one field")
        self._columns = []
        for number, value in given.items():
            field = schema.fields[number]
            try:
                if field.path not in layout.mutable_paths:
                    raise InvalidInput(
                        "it is not mutable. Leave it out, or declare it with mutable: true in a new"
                        " table"
                    )
                self._columns.append(self._column(number, field, value))
            except InvalidInput as error:
                raise InvalidInput(f"field {schema.name_of(field.path)!r}: {error}") from None
        #: What each item adds to a message.
        self.sizes = 8 + np.sum([4 + each.counts * each.step_bytes for each in self._columns], 0)

    def _column(self, number: int, field: FieldSpec, given: Any) -> _Column:
        values = self._by_item(field, _converted(given, field, has_any_length(self._table)))
        if values is None:
            raise InvalidInput(f"expected {self._expected(field)}, got {describe(given)}")
        is_ragged = isinstance(values, Ragged)
        counts = values.lengths if is_ragged else np.full(len(values), values.shape[1])  # type: ignore[union-attr]
        self._check_ends(self._start + counts)
        return _Column(number, values, counts, field.bytes)

    def _by_item(
        self, field: FieldSpec, values: NDArray[Any] | Ragged
    ) -> NDArray[Any] | Ragged | None:
        count, item = len(self.ids), self._table.item
        if isinstance(values, Ragged):
            return (
                values if (len(values), values.values.shape[1:]) == (count, field.shape) else None
            )
        if values.ndim == len(field.shape) + 2:
            return values if (len(values), values.shape[2:]) == (count, field.shape) else None
        if values.ndim == 0 or values.shape[1:] != field.shape:
            return None
        if not has_any_length(self._table):
            shows_one_step = item == "step" or field.first_only
            return values[:, None] if shows_one_step and len(values) == count else None
        if not (lengths := self._lengths()).all():
            raise InvalidInput(
                f"the episode at position {lengths.argmin()} has left the table, so steps that lie"
                " end to end cannot be told apart: pass rm.Ragged(values, batch.lengths)"
            )
        counts = np.maximum(lengths - self._start, 0)
        return Ragged(values, counts) if counts.sum() == len(values) else None

    def _expected(self, field: FieldSpec) -> str:
        count, axes = len(self.ids), "".join(f", {length}" for length in field.shape)
        one, several = f"[{count}{axes}]", f"[{count}, steps{axes}]"
        if has_any_length(self._table):
            return f"{field.dtype}{several}, or the episodes' steps end to end, as a batch has them"
        if self._table.item == "step":
            return field.dtype + one
        return field.dtype + (f"{one} or {several}" if field.first_only else several)

    def _check_ends(self, ends: _Counts) -> None:
        table = self._table
        lengths = self._lengths() if has_any_length(table) else table.length or 1
        if not (is_beyond := (ends > lengths) & (lengths > 0)).any():
            return
        at = int(is_beyond.argmax())
        steps = f"its steps {self._start} to {ends[at] - 1}"
        if isinstance(lengths, int):
            raise InvalidInput(f"{steps} go beyond the items, whose last step is {lengths - 1}")
        raise InvalidInput(
            f"{steps} go beyond the episode at position {at}, which has {lengths[at]}. Of padded"
            " episodes, pass values[batch.mask]"
        )

    def pack(self, places: NDArray[np.int64]) -> bytes:
        """For the items at these places among the ids."""
        head = _HEAD.pack(len(places), len(self._columns), self._start)
        parts: list[Any] = [head, self.ids[places]]
        parts.append(np.array([column.number for column in self._columns], "<u4"))
        for column in self._columns:
            parts.append(counts := column.counts[places].astype("<u4"))
            if counts.mean() * column.step_bytes >= _LARGE_BYTES:
                parts += [_bytes_of(column.values[place]) for place in places.tolist()]
            else:
                chosen = column.values[places]
                parts.append(_bytes_of(chosen.values if isinstance(chosen, Ragged) else chosen))
        return b"".join(parts)


def _converted(given: Any, field: FieldSpec, may_be_listed: bool) -> NDArray[Any] | Ragged:
    dtype, value = dtype_named(field.dtype), unwrapped(given)
    if isinstance(value, Ragged):
        return Ragged(to_dtype(value.values, dtype), value.lengths)
    if type(value) is np.ndarray and value.dtype == dtype:
        return value  # a slice of a batch need not be made contiguous as a whole
    if may_be_listed and isinstance(value, list) and value:
        rows = [to_dtype(each, dtype) for each in value]
        if all(row.ndim > 0 and row.shape[1:] == field.shape for row in rows):
            return Ragged(np.concatenate(rows), [len(row) for row in rows])
    return to_dtype(value, dtype)


def _bytes_of(array: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
