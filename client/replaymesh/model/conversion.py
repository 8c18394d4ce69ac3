"""Turns one field's value, as it was given, into what the write queue reads. Or says why not."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaymesh.model import jpeg, texts
from replaymesh.model.arrays import cast, describe, dtype_named, to_dtype, to_host
from replaymesh.model.batch import Ragged
from replaymesh.model.containers import listed_values, map_listed, unwrapped
from replaymesh.model.errors import InvalidInput
from replaymesh.model.schema import TEXT_TYPES, FieldSpec

#: float32 is off by more than MAX_ROUNDING only from this size on.
ROUNDED_FROM, MAX_ROUNDING = 2.0**18, 0.01

#: Values of varying size, end to end, and where each one starts in bytes, with the last one's end.
Packed = tuple[NDArray[Any], NDArray[np.int64]]
_dtype_of = operator.attrgetter("dtype")


class Converter:
    def __init__(
        self, field: FieldSpec, name: str, on_rounding: Callable[[str, float], None] | None
    ) -> None:
        """`on_rounding` gets the name, and a number that float32 changes by much."""
        self._field, self._name, self.on_rounding = field, name, on_rounding
        self._dtype = dtype_named("uint8" if field.dtype in TEXT_TYPES else field.dtype)

    def convert(self, given: Any, leading: tuple[int, ...]) -> NDArray[Any] | tuple[Any, Any]:
        """An array, with which steps have it if some may not. Or if its size varies, `Packed`."""
        field, value, listed = self._field, given, None
        try:
            if field.dtype == "json":
                return pack_bytes(list(map(texts.encode_json, _one_per_step(given, leading))))
            value = unwrapped(given)
            if field.optional and leading and isinstance(value, list):
                listed, value = value, map_listed(self._or_blank, value, len(leading))
            if field.dtype in TEXT_TYPES:
                is_flat = isinstance(value, Ragged)
                steps = _one_per_step(value, (math.prod(leading),) if is_flat else leading)
                return self._pack_text(steps)
            if field.ragged:
                return self._pack_ragged(value, leading)
            array = self._to_dtype(value)
            if array.shape != leading + field.shape:
                given = array if isinstance(value, list) else given
                raise InvalidInput("the shapes differ")
            return array if listed is None else (array, _presence(listed, leading))
        except InvalidInput as error:
            raise self._refusal(given, leading, f"{error}{self._cure(value, leading)}") from None

    def _refusal(self, given: Any, leading: tuple[int, ...], why: str) -> InvalidInput:
        expected = self._field.describe(leading)
        return InvalidInput(
            f"field {self._name!r}: expected {expected}, got {describe(given)}: {why}"
        )

    def frames(self, given: Any, leading: tuple[int, ...]) -> list[NDArray[Any] | bytes | None]:
        """For compress: jpeg. Each step's contiguous image, its unchecked JPEG, or None."""
        is_exact = type(given) is np.ndarray and given.dtype is self._dtype
        if is_exact and not leading and given.shape == self._field.shape:
            return [np.ascontiguousarray(given)]
        if given is None:
            return [None] * math.prod(leading)
        value = unwrapped(given)
        if isinstance(value, np.ndarray) and value.dtype.kind == "S":
            value = value.tolist()
        if leading and isinstance(value, (list, *jpeg.ENCODED_TYPES)):
            try:
                values = _one_per_step(value, leading)
            except InvalidInput as error:
                raise self._refusal(given, leading, str(error)) from None
            return [self._one_frame(each) for each in values]
        if isinstance(value, jpeg.ENCODED_TYPES):
            return [bytes(value)]
        return list(self._images(value, leading).reshape(-1, *self._field.shape))

    def _one_frame(self, value: Any) -> NDArray[Any] | bytes | None:
        if (value := unwrapped(value)) is None and not self._field.optional:
            raise self._refusal(None, (), f"it is missing{self._cure(None, ())}")
        return self.frames(value, ())[0]

    def _images(self, value: Any, leading: tuple[int, ...]) -> NDArray[Any]:
        try:
            if isinstance(value, str):
                jpeg.check_dtype("str")
            array = to_host(value)
            if isinstance(value, list) and array.dtype.kind in "iu":
                array = cast(array, self._dtype)
            jpeg.check_dtype(array.dtype.name if array.dtype != self._dtype else "uint8")
        except InvalidInput as error:
            raise self._refusal(value, leading, str(error)) from None
        if array.shape != leading + self._field.shape:
            cure = self._cure(array, leading) or jpeg.cure_for_shape(array.shape[len(leading) :])
            raise self._refusal(array, leading, f"the shapes differ{cure}")
        return np.ascontiguousarray(array)

    def _or_blank(self, value: Any) -> Any:
        field = self._field
        if (value := unwrapped(value)) is not None:
            return value
        if field.is_text_list:
            return []
        if field.dtype in TEXT_TYPES:
            return "" if field.dtype == "str" else b""
        return np.zeros((0, *field.shape) if field.ragged else field.shape, self._dtype)

    def _to_dtype(self, value: Any) -> NDArray[Any]:
        if self.on_rounding is None:
            return to_dtype(value, self._dtype)
        exact = to_host(value)
        array = cast(exact, self._dtype)
        if exact.dtype != self._dtype and (is_large := np.abs(array) >= ROUNDED_FROM).any():
            large = exact[is_large & np.isfinite(array)].astype(np.float64)
            changed = large[np.abs(large.astype(np.float32) - large) > MAX_ROUNDING]
            # A round number, such as -1e20, only stands for "very large".
            numbers = (n for n in np.unique(changed).tolist() if float(f"{n:.2e}") != n)
            if (number := next(numbers, None)) is not None:
                self.on_rounding(self._name, number)
        return array

    def _cure(self, value: Any, leading: tuple[int, ...]) -> str:
        """Advice for the usual slips, and for the ways in which a first step misleads."""
        field = self._field
        if field.dtype == "json":
            return ""
        try:
            if any(each is None for each in listed_values(value, len(leading))):
                return ". To store zeros for None, a table can declare it with optional: true"
            shape = to_host(value).shape
        except InvalidInput:
            return ""
        axes, expected = len(leading), leading + field.shape
        if field.varies:
            return ""
        if shape == expected:
            is_flag = self._name in ("terminated", "truncated")
            return f". If {field.dtype} is not what you meant, declare the field's dtype" * (
                not is_flag
            )
        if len(shape) == len(expected) + 1 and shape[axes + 1 :] == field.shape and axes < 2:
            return (
                f". For steps of {shape[axes]} environments use buffer.writer(num_envs="
                f"{shape[axes]}), and for several steps of each use extend"
            )
        if axes and shape == field.shape and shape[:axes] != leading:
            return ". Give a value for each environment and time in the call, even if all are equal"
        if len(shape) != len(expected):
            return ""
        if shape[axes:] == field.shape:
            return ". All fields of a call need the same leading axes: time, then environment"
        if shape[:axes] + shape[axes + 1 :] == leading + field.shape[1:] and not field.is_jpeg:
            return ". If its first axis varies, declare it with ragged: true"
        return ""

    def _pack_text(self, values: list[Any]) -> Packed:
        expected = str if self._field.dtype == "str" else bytes
        if self._field.ragged:
            return pack_bytes([texts.encode_list(value, expected) for value in values])
        if not all(issubclass(kind, expected) for kind in set(map(type, values))):
            raise InvalidInput(f"every value must be a {self._field.dtype}")
        if expected is str:
            values = list(map(texts.to_utf8, values))
        return pack_bytes(values)

    def _pack_ragged(self, value: Any, leading: tuple[int, ...]) -> Packed:
        field, step_count = self._field, math.prod(leading)
        if isinstance(value, Ragged):
            if len(value) != step_count:
                raise InvalidInput(f"a Ragged needs one row for each of the {step_count} steps")
            value._row_ends()  # One that has come through JAX has not been checked.
            rows, lengths = self._to_dtype(value.values), np.asarray(value.lengths, np.int64)
            if (lengths < 0).any() or lengths.sum() != len(rows):
                raise InvalidInput(f"its lengths do not add up to its {len(rows)} values")
        elif leading and isinstance(value, list):
            rows, lengths = self._join_rows(_one_per_step(value, leading))
        else:
            array = self._to_dtype(value)
            if array.ndim <= len(leading) or array.shape[: len(leading)] != leading:
                raise InvalidInput("the shapes differ")
            length = array.shape[len(leading)]
            row_shape = array.shape[len(leading) + 1 :] if length else field.shape
            rows = array.reshape(step_count * length, *row_shape)
            lengths = np.full(step_count, length)
        if rows.shape[1:] != field.shape:
            raise InvalidInput("the shapes differ")
        return rows, _offsets(lengths * field.bytes)

    def _join_rows(self, values: list[Any]) -> tuple[NDArray[Any], NDArray[np.int64]]:
        try:
            lengths = np.fromiter(map(len, values), np.int64, len(values))
            filled = list(itertools.compress(values, lengths))
            if not filled:
                return np.empty((0, *self._field.shape), self._dtype), lengths
            if set(map(type, filled)) == {np.ndarray} and len(set(map(_dtype_of, filled))) == 1:
                return self._to_dtype(np.concatenate(filled)), lengths
            # Joining rows of mixed types first could round them.
            return np.concatenate([self._to_dtype(row) for row in filled]), lengths
        except InvalidInput:
            raise
        except (TypeError, ValueError):
            raise InvalidInput(
                "the steps' values are not arrays with the same further axes"
            ) from None


def pack_bytes(values: list[bytes]) -> Packed:
    if len(values) == 1:  # as in each `add`, where this is several times as fast
        return np.frombuffer(values[0], np.uint8), np.array((0, len(values[0])), np.int64)
    sizes = np.fromiter(map(len, values), np.int64, len(values))
    return np.frombuffer(b"".join(values), np.uint8), _offsets(sizes)


def _presence(value: Any, leading: tuple[int, ...]) -> NDArray[np.bool_]:
    if leading and isinstance(rows := unwrapped(value), list):
        if len(leading) == 1:
            return np.array([unwrapped(row) is not None for row in rows], bool)
        return np.array([_presence(row, leading[1:]) for row in rows], bool)
    return np.full(leading, value is not None)


def _one_per_step(value: Any, leading: tuple[int, ...]) -> list[Any]:
    values = [value]
    for length in leading:
        values = list(map(unwrapped, values))
        if any(isinstance(each, str | bytes | dict) or not _has_rows(each) for each in values):
            raise InvalidInput("give a list with a value for each step")
        if lengths := set(map(len, values)) - {length}:
            raise InvalidInput(f"it has {lengths.pop()} values on an axis of {length}")
        values = list(itertools.chain.from_iterable(values))
    return values


def _has_rows(value: Any) -> bool:
    return isinstance(value, list | Ragged) or bool(getattr(value, "ndim", 0))


def _offsets(sizes: Any) -> NDArray[np.int64]:
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.add.accumulate(sizes, out=offsets[1:])  # np.cumsum takes several times as long
    return offsets
