"""The slow path of `add`: steps whose structure or types are not exactly the schema's.

The C++ reader calls these only when it must. They convert what can be, and explain what cannot.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaymesh.model import _store
from replaymesh.model.arrays import cast, describe, dtype_named, to_dtype, to_host
from replaymesh.model.batch import Ragged
from replaymesh.model.errors import InvalidInput
from replaymesh.model.schema import TEXT_TYPES, FieldSpec, Schema, dotted, walk
from replaymesh.model.settings.declaration import suggestion

#: Values of varying size, end to end, and where each one starts in bytes, with the last one's end.
_Packed = tuple[NDArray[Any], NDArray[np.int64]]
_to_utf8 = operator.methodcaller("encode", "utf-8", "surrogatepass")


def step_reader(schema: Schema) -> _store.StepReader:
    leaves = [
        None if field.dtype in TEXT_TYPES else (dtype_named(field.dtype), field.shape, field.ragged)
        for field in schema.fields
    ]
    columns = {field.path: column for column, field in enumerate(schema.fields)}
    paths = [*columns, *(path for path, _ in schema.empty)]
    parents = {path[:depth] for path in paths for depth in range(1, len(path))}
    parents |= {path for path, _ in schema.empty}

    def flatten(step: Any) -> list[Any]:
        values: list[Any] = [None] * len(columns)
        for path, value in walk(step):
            is_nothing = value is None or isinstance(value, Mapping | tuple)
            if path in columns:
                values[columns[path]] = value
            elif not (is_nothing and path in parents):
                raise InvalidInput(_explain_stranger(schema, path, value, path in parents))
        for field, value in zip(schema.fields, values, strict=True):
            if value is None and not field.optional:
                raise InvalidInput(
                    f"field {dotted(field.path)!r} is missing: expected {field.describe()}."
                    " A table can declare it with optional: true"
                )
        return values

    return _store.StepReader(schema.tree(), leaves, flatten, functools.partial(_convert, schema))


def _explain_stranger(schema: Schema, path: tuple[Any, ...], value: Any, is_parent: bool) -> str:
    if is_parent:
        return f"field {dotted(path)!r}: expected nested fields, got {describe(value)}"
    for field in schema.fields:
        if path[: len(field.path)] == field.path:
            return f"field {dotted(field.path)!r}: expected {field.describe()}, got nested fields"
    known = suggestion(dotted(path), (dotted(field.path) for field in schema.fields))
    return f"field {dotted(path)!r} is not in the table, whose first step set its fields: {known}"


def _convert(schema: Schema, column: int, value: Any, leading: tuple[int, ...]) -> Any:
    field = schema.fields[column]
    try:
        if field.dtype in TEXT_TYPES:
            return _pack_text(field, _one_per_step(value, leading))
        if field.ragged:
            return _pack_ragged(field, value, leading)
        array = to_dtype(value, dtype_named(field.dtype))
        if array.shape != leading + field.shape:
            value = array if isinstance(value, list) else value
            raise InvalidInput("the shapes differ")
        return array
    except InvalidInput as error:
        raise InvalidInput(
            f"field {dotted(field.path)!r}: expected {field.describe(leading)},"
            f" got {describe(value)}: {error}{_cure(field, value, leading)}"
        ) from None


def _cure(field: FieldSpec, value: Any, leading: tuple[int, ...]) -> str:
    """Advice for the two usual ways in which a first step misleads."""
    try:
        array = to_host(value)
    except InvalidInput:
        return ""
    if field.varies or field.path[0] in ("terminated", "truncated"):
        return ""
    if array.shape == leading + field.shape:
        return f". If {field.dtype} is not what you meant, declare the field's dtype"
    other_axes = array.shape[: len(leading)] + array.shape[len(leading) + 1 :]
    if array.ndim == len(leading + field.shape) and other_axes == leading + field.shape[1:]:
        return ". If its first axis varies, declare it with ragged: true"
    return ""


def _one_per_step(value: Any, leading: tuple[int, ...]) -> list[Any]:
    values = [value]
    for length in leading:
        kinds = set(map(type, values))
        if not kinds <= {list, np.ndarray, Ragged} or not all(map(np.iterable, values)):
            raise InvalidInput("give a list with a value for each step")
        if set(map(len, values)) - {length}:
            raise InvalidInput("the numbers of steps differ")
        values = list(itertools.chain.from_iterable(values))
    return values


def _offsets(sizes: Any) -> NDArray[np.int64]:
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets


def _pack_text(field: FieldSpec, values: list[Any]) -> _Packed:
    expected = str if field.dtype == "str" else bytes
    if not all(issubclass(kind, expected) for kind in set(map(type, values))):
        raise InvalidInput(f"every value must be a {field.dtype}")
    if expected is str:
        values = list(map(_to_utf8, values))
    sizes = np.fromiter(map(len, values), np.int64, len(values))
    return np.frombuffer(b"".join(values), np.uint8), _offsets(sizes)


def _pack_ragged(field: FieldSpec, value: Any, leading: tuple[int, ...]) -> _Packed:
    dtype = dtype_named(field.dtype)
    step_count = math.prod(leading)
    if isinstance(value, Ragged):
        if len(value) != step_count:
            raise InvalidInput(f"a Ragged needs one row for each of the {step_count} steps")
        rows, lengths = to_host(value.values), value.lengths
    elif leading and (isinstance(value, list) or getattr(value, "dtype", None) == np.dtype(object)):
        rows, lengths = _join_rows(field, _one_per_step(value, leading))
    else:
        array = to_dtype(value, dtype)
        if array.ndim <= len(leading) or array.shape[: len(leading)] != leading:
            raise InvalidInput("the shapes differ")
        length = array.shape[len(leading)]
        row_shape = array.shape[len(leading) + 1 :] if length else field.shape
        rows, lengths = array.reshape(step_count * length, *row_shape), np.full(step_count, length)
    if rows.shape[1:] != field.shape:
        raise InvalidInput("the shapes differ")
    return cast(rows, dtype), _offsets(lengths * field.bytes)


def _join_rows(field: FieldSpec, values: list[Any]) -> tuple[NDArray[Any], NDArray[np.int64]]:
    dtype = dtype_named(field.dtype)
    try:
        lengths = np.fromiter(map(len, values), np.int64, len(values))
        filled = list(itertools.compress(values, lengths))
        if not filled:
            return np.empty((0, *field.shape), dtype), lengths
        if set(map(type, filled)) == {np.ndarray} and len(set(map(_dtype_of, filled))) == 1:
            return to_host(np.concatenate(filled)), lengths
        # Joining rows of mixed types first could round them.
        return np.concatenate([to_dtype(row, dtype) for row in filled]), lengths
    except InvalidInput:
        raise
    except (TypeError, ValueError):
        raise InvalidInput("the steps' values are not arrays with the same further axes") from None


_dtype_of = operator.attrgetter("dtype")


def time_length(steps: Any, num_envs: int | None) -> int:
    """The length of the first axis of `extend`'s values."""
    first = next(iter(steps.values()), None) if type(steps) is dict else None
    if type(first) is np.ndarray and first.ndim:
        return len(first)  # the usual case, without the cost of walking the step
    if isinstance(steps, list):
        raise InvalidInput(
            "extend takes one dict whose values are [time, ...], got a list:"
            " for a list of steps, call add with each"
        )
    for path, value in walk(steps):
        if value is None or isinstance(value, Mapping | tuple):
            continue
        if isinstance(value, Ragged):
            return len(value) // (num_envs or 1)
        if isinstance(value, str | bytes) or not (isinstance(value, Sized) and np.iterable(value)):
            raise InvalidInput(
                f"field {dotted(path)!r}: extend takes a time axis first, got {describe(value)}"
            )
        return len(value)
    raise InvalidInput("a step needs at least one field")
