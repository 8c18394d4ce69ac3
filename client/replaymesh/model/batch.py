"""What a learner gets back."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, ItemsView, Iterator, KeysView, ValuesView
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from replaymesh.model.arrays import describe, to_host
from replaymesh.model.errors import InvalidInput


class _NoSuchField(InvalidInput, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])  # a KeyError would put it in quotes


class Ragged:
    """Rows of different lengths, stored end to end in `values`."""

    __slots__ = ("_ends", "lengths", "values")

    def __init__(self, values: ArrayLike, lengths: ArrayLike) -> None:
        try:
            self.values: NDArray[Any] = values if type(values) is np.ndarray else _flat(values)
            given = lengths if type(lengths) is np.ndarray else to_host(lengths)
        except InvalidInput as error:
            raise InvalidInput(
                f"a Ragged takes its values end to end, and lengths: {error}"
            ) from None
        is_whole = given.dtype.kind in "iu" or given.size == 0
        if self.values.ndim == 0 or given.ndim != 1 or not is_whole or (given < 0).any():
            raise InvalidInput("a Ragged takes an array of values and a flat list of row lengths")
        self.lengths: NDArray[np.int64] = given.astype(np.int64, copy=False)
        self._ends: NDArray[np.int64] | None = None
        self._row_ends()

    @classmethod
    def _unchecked(cls, values: Any, lengths: Any) -> Ragged:
        """Of arrays that may be on a device, or only stand for arrays, as in `jax.jit`."""
        ragged = cls.__new__(cls)
        ragged.values, ragged.lengths, ragged._ends = values, lengths, None
        return ragged

    def _row_ends(self) -> NDArray[np.int64]:
        if self._ends is None:
            ends = np.cumsum(np.asarray(self.lengths), dtype=np.int64)
            if (total := ends[-1] if len(ends) else 0) != len(self.values):
                raise InvalidInput(f"the lengths add up to {total}, for {len(self.values)} values")
            self._ends = ends
        return self._ends

    def _view(self, begin: int, end: int) -> Ragged:
        """At least one row, with no copy of the values."""
        ends = self._row_ends()
        start = ends[begin - 1] if begin else 0
        lengths = np.asarray(self.lengths)[begin:end]
        view = Ragged._unchecked(self.values[start : ends[end - 1]], lengths)
        view._ends = ends[begin:end] - start
        return view

    @property
    def offsets(self) -> NDArray[np.int64]:
        """Where each row begins in `values`, and then where the last one ends."""
        return np.concatenate([[0], self._row_ends()])

    def __len__(self) -> int:
        return len(self.lengths)

    @overload
    def __getitem__(self, rows: int | np.integer[Any]) -> NDArray[Any]: ...
    @overload
    def __getitem__(self, rows: slice | list[int] | NDArray[Any]) -> Ragged: ...
    def __getitem__(self, rows: Any) -> NDArray[Any] | Ragged:
        """One row, or for a slice, a list of rows or a mask, a Ragged of those."""
        if getattr(rows, "ndim", 0) and type(rows) is not np.ndarray:
            rows = to_host(rows)  # NumPy would take a tensor of one row for that row's number
        ends, lengths = self._row_ends()[rows], np.asarray(self.lengths)[rows]
        if ends.ndim == 0:
            return self.values[ends - lengths : ends]
        if ends.ndim > 1:
            raise IndexError(f"a Ragged takes a flat list of rows, got {describe(rows)}")
        if type(rows) is slice and rows.step is None and len(ends):
            return Ragged(self.values[ends[0] - lengths[0] : ends[-1]].copy(), lengths)
        shifts = np.repeat(ends - np.cumsum(lengths), lengths)
        return Ragged(self.values[shifts + np.arange(len(shifts))], lengths)

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return (self[row] for row in range(len(self)))

    def padded(self, fill: Any = 0) -> NDArray[Any]:
        """An array of [rows, longest, ...], with `fill` after each row's end, or empty text."""
        self._row_ends()
        if self.values.dtype == object and type(fill) is int and fill == 0:
            fill = blank_for(self.values)
        return _pad(self.values, self.lengths, fill)

    def __repr__(self) -> str:
        return f"Ragged({len(self)} rows, {len(self.values)} values of {self.values.dtype})"


def _flat(values: Any) -> NDArray[Any]:
    if isinstance(values, list | tuple) and values and isinstance(values[0], str | bytes):
        return np.fromiter(values, object, len(values))
    return to_host(values)


def _places(lengths: NDArray[np.int64]) -> NDArray[np.bool_]:
    return np.arange(lengths.max(initial=0)) < lengths[:, None]


def _pad(values: NDArray[Any], lengths: NDArray[np.int64], fill: Any) -> NDArray[Any]:
    places = _places(lengths)
    padded = np.full(places.shape + values.shape[1:], fill, values.dtype)
    padded[places] = values
    return padded


def map_leaves(function: Callable[[Any], Any], tree: Any, leaf: type | tuple[()] = ()) -> Any:
    """Apply `function` to everything inside nested dicts and tuples. A `leaf` is not entered."""
    if isinstance(tree, dict):
        return {key: map_leaves(function, value, leaf) for key, value in tree.items()}
    if isinstance(tree, tuple) and not isinstance(tree, leaf):
        values = [map_leaves(function, value, leaf) for value in tree]
        return type(tree)(*values) if hasattr(tree, "_fields") else tuple(values)
    return function(tree)


class _Fields:
    """A read-only mapping of the fields in `data`."""

    __slots__ = ()
    data: dict[Any, Any]

    def __getitem__(self, field: str | int) -> Any:
        try:
            return self.data[field]
        except KeyError:
            raise _NoSuchField(
                f"the batch has no field {field!r} at its top level, which has {list(self.data)}"
            ) from None

    def get(self, field: str | int, default: Any = None) -> Any:
        return self.data.get(field, default)

    def __contains__(self, field: object) -> bool:
        return field in self.data

    def __iter__(self) -> Iterator[str]:
        return iter(self.data)

    def keys(self) -> KeysView[str]:
        return self.data.keys()

    def values(self) -> ValuesView[Any]:
        return self.data.values()

    def items(self) -> ItemsView[str, Any]:
        return self.data.items()


class _ByField(_Fields):
    """What batches of arrays and of tensors share: a mapping of fields, as long as its items."""

    __slots__ = ()
    ids: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self)} items: {', '.join(map(str, self.data))})"


@dataclasses.dataclass(slots=True, eq=False, repr=False)
class Batch(_ByField):
    """Items, one in each row. The arrays are the caller's to keep and to change."""

    #: The fields, nested as they were written.
    data: dict[Any, Any]
    ids: NDArray[np.int64]
    #: Importance weights, of which the largest is 1.
    weights: NDArray[np.float32]
    #: Each row's chance of being drawn.
    probabilities: NDArray[np.float64]
    priorities: NDArray[np.float64]
    #: The items on all reachable shards.
    table_size: int
    #: For sequences: [batch, length], false on padding.
    mask: NDArray[np.bool_] | None = None
    #: For sequences, episodes and groups: each one's number of steps.
    lengths: NDArray[np.int64] | None = None
    #: The shards that this draw had to leave out, by ordinal.
    missing_shards: tuple[int, ...] = ()
    #: From a `Mix`: each item's table, as its place in the mix.
    sources: NDArray[np.int64] | None = None
    #: With stages: how many each item has finished. The fields of the others are zeros or empty.
    stages: NDArray[np.int64] | None = None
    #: Nested as `data` is: whether each field has one row for each group.
    _shared: Any = None

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        # A pickle of an earlier release lacks the later attributes, which all have defaults.
        for field in dataclasses.fields(self):
            setattr(self, field.name, state[1].get(field.name, field.default))

    def padded(self) -> Batch:
        """Episodes or groups as sequences: [batch, time], padded with zeros, and a `mask`."""
        lengths = self.lengths
        if lengths is None or self.mask is not None:
            return self

        def pad(leaf: Any) -> Any:
            if isinstance(leaf, Ragged):
                return Ragged(leaf.values, _pad(leaf.lengths, lengths, 0).ravel())
            return _pad(leaf, lengths, blank_for(leaf))

        data = unless_shared(pad, self.data, self._shared)
        return dataclasses.replace(self, data=data, mask=_places(lengths))


def blank_for(values: NDArray[Any]) -> Any:
    """What pads them: 0, empty text, or for other objects None."""
    if values.dtype != object:
        return 0
    kinds = {str if isinstance(each, str) else type(each) for each in values.flat}
    return kinds.pop()() if kinds in ({str}, {bytes}) else None


def unless_shared(
    function: Callable[[Any], Any], tree: Any, shared: Any, leaf: type | tuple[()] = ()
) -> Any:
    """`map_leaves`, but for the fields that have one row for each group."""
    if isinstance(tree, dict) and isinstance(shared, dict):
        return {key: unless_shared(function, tree[key], shared.get(key), leaf) for key in tree}
    if isinstance(tree, tuple) and isinstance(shared, tuple):
        parts = [unless_shared(function, *pair, leaf) for pair in zip(tree, shared, strict=True)]
        return type(tree)(*parts) if hasattr(tree, "_fields") else tuple(parts)
    return tree if shared is True else map_leaves(function, tree, leaf)


@dataclasses.dataclass(slots=True, eq=False, repr=False)
class StepBatch(_Fields):
    """Steps as they were written, one in each row. An episode's steps are together and in order."""

    #: The fields, nested as they were written.
    data: dict[Any, Any]
    #: Equal for the steps of one episode, and otherwise without meaning.
    episodes: NDArray[np.int64]
    #: Each step's place in its episode, from 0, whichever other steps have left the table.
    indices: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.indices)

    def __repr__(self) -> str:
        return f"StepBatch({len(self)} steps: {', '.join(map(str, self.data))})"
