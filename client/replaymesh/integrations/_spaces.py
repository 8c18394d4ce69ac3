"""Copies of values in Gymnasium's spaces, as columns with a row for each environment.

A column is an array, or a list of `str`, or a list of arrays of varying length. Columns are nested
in dicts and tuples as the space is.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from replaymesh._recording.cautions import Cautions
from replaymesh._recording.results import numbers
from replaymesh.model.arrays import cast, describe
from replaymesh.model.errors import InvalidInput

Space = spaces.Space[Any]
_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_LINKS = spaces.Box(0, 2**31 - 1, (2,), np.int64)


def _parts(space: Space) -> Mapping[Any, Space]:
    if isinstance(space, spaces.Dict):
        return space.spaces
    if isinstance(space, spaces.Graph):
        parts = {"nodes": space.node_space, "edges": space.edge_space, "edge_links": _LINKS}
        return {name: part for name, part in parts.items() if part is not None}
    return dict(enumerate(space.spaces)) if isinstance(space, spaces.Tuple | spaces.OneOf) else {}


def ragged_paths(space: Space, path: str, is_ragged: bool = False) -> Iterator[str]:
    """The fields whose length varies. Refuses a space that cannot be stored."""
    name = type(space).__name__
    if isinstance(space, _ARRAYS):
        yield from [path] * is_ragged
    elif is_ragged and isinstance(space, spaces.Text | spaces.Sequence | spaces.Graph):
        raise InvalidInput(
            f"cannot record {path}, a {name} space inside a Sequence or a Graph: only one axis of"
            " a field may vary, so pad or join the inner values with a wrapper"
        )
    elif isinstance(space, spaces.Sequence):
        yield from ragged_paths(space.feature_space, path, True)
    elif isinstance(space, spaces.OneOf):
        yield from [f"{path}.index"] * is_ragged
        for key, part in _parts(space).items():
            yield from ragged_paths(part, f"{path}.values.{key}", is_ragged)
    elif isinstance(space, spaces.Dict | spaces.Tuple | spaces.Graph):
        for key, part in _parts(space).items():
            yield from ragged_paths(
                part, f"{path}.{key}", is_ragged or isinstance(space, spaces.Graph)
            )
    elif not isinstance(space, spaces.Text):
        raise InvalidInput(
            f"cannot record {path}, a {name} space: describe it with Gymnasium's own spaces"
        )


def map_columns(function: Callable[..., Any], *values: Any) -> Any:
    """Apply the function to the columns at each place in values of one space."""
    first = values[0]
    if isinstance(first, dict):
        return {key: map_columns(function, *(value[key] for value in values)) for key in first}
    if isinstance(first, tuple):
        return tuple(map_columns(function, *parts) for parts in zip(*values, strict=True))
    return function(*values)


def rows_at(columns: Any, indices: Sequence[int]) -> Any:
    def rows(column: Any) -> Any:
        return [column[i] for i in indices] if isinstance(column, list) else column[indices]

    return map_columns(rows, columns)


def with_rows(columns: Any, indices: Sequence[int], rows: Any) -> Any:
    """A copy, with these rows in place of its own."""

    def replaced(column: Any, new: Any) -> Any:
        column = column.copy()
        if isinstance(column, list):
            for index, row in zip(indices, new, strict=True):
                column[index] = row
        elif new[0].squeeze().shape == column[0].squeeze().shape:
            column[indices] = new.reshape(-1, *column.shape[1:])
        else:
            raise InvalidInput(
                f"the final observation in info has the shape {list(new.shape[1:])}, and the others"
                f" {list(column.shape[1:])}: a wrapper that changes observations must change it too"
            )
        return column

    return map_columns(replaced, columns, rows)


def equal_rows(first: Any, second: Any) -> np.ndarray:
    """For two columns, which rows are equal. NaN equals itself."""
    if isinstance(first, list) or first.shape != second.shape:
        return np.array([np.array_equal(a, b) for a, b in zip(first, second, strict=True)], bool)
    equal = (first == second) | ((first != first) & (second != second))
    return np.asarray(equal.all(axis=tuple(range(1, equal.ndim))))


def flattened(columns: Any) -> list[Any]:
    found: list[Any] = []
    map_columns(found.append, columns)
    return found


class SpaceReader:
    def __init__(self, cautions: Cautions) -> None:
        self._cautions = cautions

    def is_by_row(self, space: Space, value: Any, path: str, count: int | None) -> bool:
        """Whether a batch has an entry for each environment, and not for each part of the space."""
        if isinstance(value, np.ndarray):
            return bool(value.dtype == object and value.ndim)
        if not isinstance(value, list | tuple):
            return False
        if not isinstance(space, spaces.Tuple):
            return not (isinstance(space, spaces.Dict) and hasattr(value, "_fields"))
        if len(value) != len(space) or any(entry is None for entry in value):
            return True
        is_listed = isinstance(value, list) and all(isinstance(entry, tuple) for entry in value)
        if not is_listed or count != len(value):
            return False
        if any(len({(type(x), getattr(x, "shape", ())) for x in entry}) > 1 for entry in value):
            return True
        self._cautions.add(
            f"order of {path}",
            f"{path} is a list of {count} tuples, for as many environments and parts of its space,"
            " and is read as a tuple for each part: pass a tuple of arrays, one for each part",
        )
        return False

    def from_batch(self, space: Space, value: Any, path: str, count: int | None) -> Any:
        """From a value as a vector environment batches it, for `count` rows if that is known."""
        columns: Any
        if isinstance(space, _ARRAYS):
            columns = _typed(space, value, path)
            length = len(columns) if columns.ndim else -1
        elif self.is_by_row(space, value, path, count):
            columns, length = self.from_rows(space, list(value), path), len(value)
        elif isinstance(space, spaces.Dict | spaces.Tuple):
            parts = self._split(space, value, path)
            columns = {
                key: self.from_batch(part, parts[key], f"{path}.{key}", count)
                for key, part in _parts(space).items()
            }
            return columns if isinstance(space, spaces.Dict) else tuple(columns.values())
        elif isinstance(space, spaces.Text | spaces.Sequence) and _has_axes(value):
            columns, length = self.from_rows(space, list(value), path), len(value)
        else:
            columns, length = None, -1
        if length < 0 or count not in (None, length):
            rows = "rows" if count is None else f"a row for each of {count} environments"
            raise InvalidInput(f"{path} needs {rows}, got {describe(value)}")
        return columns

    def from_rows(self, space: Space, rows: list[Any], path: str) -> Any:
        """From one value for each environment."""
        if isinstance(space, _ARRAYS):
            return (
                _typed(space, rows, path)
                if rows
                else np.zeros((0, *(space.shape or ())), space.dtype)
            )
        if isinstance(space, spaces.Text):
            for row in rows:
                _expect(isinstance(row, str), "a str", space, row, path)
            return rows
        if isinstance(space, spaces.Sequence):
            return self._ragged(space.feature_space, rows, path, space.stack)
        if isinstance(space, spaces.OneOf):
            return self._one_of(space, rows, path)
        split = [self._split(space, row, path) for row in rows]
        columns = {}
        for key, part in _parts(space).items():
            values, inner = [row[key] for row in split], f"{path}.{key}"
            if isinstance(space, spaces.Graph):
                columns[key] = self._ragged(part, values, inner, True)
            else:
                columns[key] = self.from_rows(part, values, inner)
        return tuple(columns.values()) if isinstance(space, spaces.Tuple) else columns

    def _ragged(self, element: Space, rows: list[Any], path: str, is_stacked: bool) -> Any:
        each = []
        for row in rows:
            is_empty = row is None or (isinstance(row, list | tuple) and not row)
            if is_empty or getattr(row, "shape", None) == (0,):
                each.append(self.from_rows(element, [], path))
            elif not is_stacked and isinstance(row, list | tuple):
                each.append(self.from_rows(element, list(row), path))
            else:
                each.append(self.from_batch(element, row, path, None))
        return map_columns(lambda *arrays: list(arrays), *each)

    def _one_of(self, space: spaces.OneOf[Any], rows: list[Any], path: str) -> Any:
        for row in rows:
            is_pair = isinstance(row, tuple | list) and len(row) == 2
            _expect(is_pair, "(index, value)", space, row, path)
        index = self.from_rows(
            spaces.Discrete(len(space)), [row[0] for row in rows], f"{path}.index"
        )
        for number, row in zip(index, rows, strict=True):
            is_known = number.ndim == 0 and 0 <= number < len(space)
            _expect(is_known, f"an index below {len(space)}", space, row, path)
        values = []
        for key, part in _parts(space).items():
            blank = _blank(part)
            chosen = [row[1] if n == key else blank for n, row in zip(index, rows, strict=True)]
            values.append(self.from_rows(part, chosen, f"{path}.values.{key}"))
        return {"index": index, "values": tuple(values)}

    def _split(self, space: Space, value: Any, path: str) -> Mapping[Any, Any]:
        """The value of each part of a Dict, a Tuple or a Graph."""
        keys = _parts(space).keys()
        is_graph = isinstance(space, spaces.Graph)
        if is_graph and isinstance(value, tuple) and len(value) == 3:
            value = dict(zip(spaces.GraphInstance._fields, value, strict=True))
        if isinstance(space, spaces.Tuple):
            has_length = isinstance(value, list | tuple) or _has_axes(value)
            _expect(
                has_length and len(value) == len(keys), f"{len(keys)} values", space, value, path
            )
            return dict(enumerate(value))
        if not hasattr(value, "keys"):
            value = _by_name(value)
        for key in keys:
            _expect(key in value, f"the key {key!r}", space, value, path)
        if len(value) != len(keys) or not isinstance(value, dict):
            for key, part in value.items():
                if key not in keys and part is not None and not str(key).startswith("_"):
                    self._cautions.add(
                        f"{path}.{key}",
                        f"{path} has the key {key!r}, which its space lacks, so it is not stored:"
                        " add it to the space",
                    )
        return value  # type: ignore[no-any-return]


def _has_axes(value: Any) -> bool:
    return bool(getattr(value, "shape", ()))


def _by_name(value: Any) -> dict[str, Any]:
    """The parts of a structured array, a namedtuple, a dataclass or another plain object."""
    if names := getattr(getattr(value, "dtype", None), "names", None):
        return {name: value[name] for name in names}
    names = getattr(value, "_fields", None) or getattr(value, "__dataclass_fields__", None)
    return {name: getattr(value, name) for name in names or ()}


def _expect(holds: bool, what: str, space: Space, value: Any, path: str) -> None:
    if not holds:
        raise InvalidInput(
            f"{path} needs {what}, as its space is a {type(space).__name__}, got {describe(value)}"
        )


def _typed(space: Space, value: Any, path: str) -> np.ndarray:
    """Shapes are not compared with the space's, which wrappers often leave out of date."""
    array = numbers(path, value)
    try:
        typed = cast(array, np.dtype(space.dtype))
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error} the type of its space, {space}") from None
    return typed if isinstance(value, list) else typed.copy()  # A list's array is new already.


def _blank(space: Space) -> Any:
    if isinstance(space, _ARRAYS):
        return np.zeros(space.shape, space.dtype)
    if isinstance(space, spaces.Text | spaces.Sequence):
        return "" if isinstance(space, spaces.Text) else ()
    if isinstance(space, spaces.OneOf):
        return 0, _blank(space.spaces[0])
    if isinstance(space, spaces.Graph):
        return None, None, None
    parts = {key: _blank(part) for key, part in _parts(space).items()}
    return parts if isinstance(space, spaces.Dict) else tuple(parts.values())
