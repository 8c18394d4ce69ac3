"""The containers in which programs hold steps, values and settings.

Other libraries' types are known by their attributes, so that none has to be imported.
"""

from __future__ import annotations

import array
import collections
import dataclasses
import functools
import types
from collections.abc import Mapping, MappingView, Sequence
from typing import Any

import numpy as np

from replaymesh.model.errors import InvalidInput

_PLAIN_TYPES = frozenset({list, bool, int, float, str, bytes, type(None)})
_TEXT_AND_BUFFERS = (str, bytes, bytearray, memoryview, array.array)


def as_mapping(value: Any) -> dict[Any, Any] | None:
    """The named parts of a mapping, a named tuple or a record. None for anything else."""
    if type(value) is dict:
        return value
    if type(value) in _PLAIN_TYPES or isinstance(value, np.ndarray | np.generic | type):
        return None
    if isinstance(value, tuple):
        names = getattr(value, "_fields", None)
        return None if names is None else dict(zip(names, value, strict=True))
    if isinstance(value, Mapping):
        return _by_keys(value)
    if _is_arrow(value) and str(value.type).startswith("struct<"):
        return dict(zip((field.name for field in value.type), value.flatten(), strict=True))
    # Tianshou's Batch and a tensorclass can also be made into arrays, but are records.
    is_keyed = hasattr(type(value), "__getitem__") and callable(getattr(value, "keys", None))
    is_indexed = hasattr(type(value), "__len__") and hasattr(type(value), "__getitem__")
    is_array = is_indexed or hasattr(type(value), "__array__")
    if hasattr(type(value), "iloc") or (is_array and not is_keyed):
        return None
    if isinstance(value, types.SimpleNamespace) or type(value).__name__ == "Namespace":
        return dict(vars(value))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if attributes := getattr(type(value), "__attrs_attrs__", None):
        return {attribute.name: getattr(value, attribute.name) for attribute in attributes}
    return _by_keys(value) if is_keyed else None


def as_columns(value: Any) -> dict[Any, Any] | None:
    """`as_mapping`, or the columns of a table or a row. Inside a step, those count as one array."""
    if (names := getattr(getattr(value, "dtype", None), "names", None)) is not None:
        return {name: value[name] for name in names}
    if hasattr(type(value), "column_names"):
        return _by_keys(value, value.column_names)
    if hasattr(type(value), "get_columns"):
        return _by_keys(value, value.columns)
    if hasattr(type(value), "iloc"):
        return _by_keys(value)
    return as_mapping(value)


def _by_keys(value: Any, keys: Any = None) -> dict[Any, Any]:
    # By `keys`, since a TensorDict iterates over its rows.
    try:
        keys = list(value.keys() if keys is None else keys)
        parts = {key: _part(value, key) for key in keys}
    except Exception as error:  # such as an OmegaConf value that is missing
        raise InvalidInput(f"a {type(value).__name__} cannot be read: {error}") from None
    rows = (
        value.tensordicts
        if hasattr(type(value), "lazy_stack") and hasattr(value, "tensordicts")
        else ()
    )
    if others := [key for row in rows for key in row.keys() if key not in parts]:  # noqa: SIM118
        raise InvalidInput(
            f"only some rows of a lazy stack have {others[0]!r}: add them one by one, to a table"
            " that declares it with optional: true"
        )
    if len(parts) < len(keys):
        repeated = collections.Counter(keys).most_common(1)[0][0]
        raise InvalidInput(f"a {type(value).__name__} has the name {repeated!r} twice")
    return parts


def _part(container: Any, key: Any) -> Any:
    if hasattr(type(container), "get_non_tensor"):
        # A TensorDict holds text once for all its rows, and shows it so.
        entry = container.get(key)
        return entry.tolist() if type(entry).__name__.startswith("NonTensor") else entry
    return container[key]


def unwrapped(value: Any) -> Any:
    """A sequence of separate values as a list, with None where one is missing.

    A column of numbers becomes an array, and anything else stays as it is.
    """
    if type(value) in _PLAIN_TYPES:
        return value
    if isinstance(value, np.ndarray):
        if value.dtype != object:
            return value
        return list(value) if value.ndim else value.item()
    if isinstance(value, Mapping):
        return value
    if hasattr(type(value), "as_py"):  # one of Arrow's scalars, which may be a list
        items = getattr(value, "values", None)
        return value.as_py() if items is None else unwrapped(items)
    is_sequence = isinstance(value, Sequence | MappingView) and not isinstance(
        value, _TEXT_AND_BUFFERS
    )
    if is_sequence and not hasattr(type(value), "__array__"):
        try:
            return list(value)
        except Exception as error:
            raise InvalidInput(f"a {type(value).__name__} cannot be read: {error}") from None
    if getattr(value, "is_nested", None) is True:
        return list(value.unbind())
    # NumPy would make NaN of what Arrow, Polars and pandas mark as missing.
    if hasattr(getattr(value, "dtype", None), "pyarrow_dtype"):
        value = getattr(value, "array", value).__arrow_array__()
    if _is_arrow(value):
        if hasattr(value.type, "permutation") and not value.null_count:  # a column of tensors
            whole = value.combine_chunks() if hasattr(value, "chunks") else value
            return whole.to_numpy_ndarray()
        return list(map(unwrapped, value)) if _has_nulls(value) else unwrapped(np.asarray(value))
    if hasattr(type(value), "to_list") and hasattr(type(value), "null_count"):
        if value.null_count() or value.dtype.is_nested():
            return list(map(unwrapped, value))
        return unwrapped(np.asarray(value))
    if hasattr(type(value), "isna") and value.ndim == 1:
        if isinstance(value.dtype, np.dtype) or not value.isna().any():
            return unwrapped(np.asarray(value))
        return [None if is_na else each for each, is_na in zip(value, value.isna(), strict=True)]
    dtype = getattr(value, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.kind == "O":  # such as text in an HDF5 file
        return unwrapped(np.asarray(value))
    return value


def plain_number(value: Any) -> Any:
    """A scalar of NumPy, torch or JAX as Python's. Anything else stays as it is."""
    try:
        return value.item() if value.shape == () else value
    except (AttributeError, TypeError, RuntimeError):
        return value


def has_missing_cells(table: Any) -> bool:
    """Of a table of Arrow or Polars. In one of pandas, NaN is itself the mark."""
    if hasattr(type(table), "column_names"):
        return any(column.null_count for column in table.columns)
    return hasattr(type(table), "get_columns") and any(c.null_count() for c in table.get_columns())


def _is_arrow(value: Any) -> bool:
    return hasattr(type(value), "to_pylist") and hasattr(type(value), "null_count")


def _has_nulls(column: Any) -> bool:
    chunks = getattr(column, "chunks", [column])
    inner = [chunk.values for chunk in chunks if hasattr(chunk, "value_lengths")]
    return bool(column.null_count) or any(map(_has_nulls, inner))


def listed_values(value: Any, axes: int) -> list[Any]:
    """What is inside up to `axes` levels of lists."""
    values = [unwrapped(value)]
    for _ in range(axes):
        nested = (each if isinstance(each, list) else [each] for each in values)
        values = [unwrapped(each) for row in nested for each in row]
    return values


def map_listed(function: Any, value: Any, axes: int) -> Any:
    """The same lists, with `function` applied to what is inside them."""
    if axes and isinstance(rows := unwrapped(value), list):
        return [map_listed(function, row, axes - 1) for row in rows]
    return function(value)


def parts_of(value: Any) -> dict[Any, Any] | None:
    """`as_mapping`, or a plain tuple's parts by position."""
    parts = as_mapping(value)
    return dict(enumerate(value)) if parts is None and isinstance(value, tuple) else parts


def transposed(value: Any, axes: int, tuples_too: bool) -> dict[Any, Any] | None:
    """Lists of dicts as a dict of lists, with None where one lacks a key. Otherwise None."""
    if not axes or not isinstance(rows := unwrapped(value), list):
        return None

    def parts(each: Any) -> dict[Any, Any] | None:
        is_row = axes > 1 and isinstance(each, list)
        if each is None or (is_row and all(inner is None for inner in each)):
            return {}
        if isinstance(each, tuple) and not tuples_too:
            return None
        inner = transposed(each, axes - 1, tuples_too)
        return parts_of(each) if inner is None else inner

    records = []
    for row in rows:
        if (record := parts(row)) is None:
            return None
        records.append(record)
    if all(each is None for each in listed_values(rows, axes)):
        return None
    keys = dict.fromkeys(key for record in records for key in record)
    blanks = [map_listed(lambda _: None, row, axes - 1) for row in rows]
    pairs = list(zip(records, blanks, strict=True))
    return {key: [record.get(key, blank) for record, blank in pairs] for key in keys}


@functools.lru_cache(1024)
def named_tuple_type(name: str, fields: tuple[str, ...]) -> Any:
    """Stands in for the writer's class, which a reader need not have. Raises ValueError."""

    def getitem(self: Any, key: Any) -> Any:
        if isinstance(key, str):
            return self._asdict()[key]
        return tuple.__getitem__(self, key)

    def reduce(self: Any) -> Any:
        return named_tuple, (name, fields, tuple(self))

    base = collections.namedtuple("Record", fields, rename=True)  # type: ignore[misc]
    return type(name, (base,), {"__slots__": (), "__getitem__": getitem, "__reduce__": reduce})


def named_tuple(name: str, fields: tuple[str, ...], values: Any) -> Any:
    """Pickles name this function, so its name, place and arguments must stay."""
    return named_tuple_type(name, fields)(*values)
