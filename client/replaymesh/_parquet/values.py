"""From a column of Arrow to what a writer takes for a field."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from replaymesh._parquet.format import WIDER, axes_of
from replaymesh._parquet.source import TEXTS, Column
from replaymesh.model.batch import Ragged
from replaymesh.model.errors import InvalidInput
from replaymesh.model.jpeg import Format, explain_bad_bytes
from replaymesh.model.schema import TEXT_TYPES, FieldSpec


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def check_type(kind: pa.DataType) -> None:
    """Refuse a column that no field could hold."""
    element, is_a = kind, pa.types
    while is_list(element):
        element = element.value_type
    tests = (is_a.is_integer, is_a.is_floating, is_a.is_boolean, is_a.is_decimal, is_a.is_null)
    if kind not in TEXTS and not any(test(element) for test in tests):
        raise InvalidInput(
            f"it is {kind}, and a field holds numbers, lists of numbers, text or bytes. Convert it,"
            " or leave it out with --skip"
        )


def example_of(array: pa.Array, column: Column) -> Any:
    """One step's value, which shows the type and shape. None if no row here does."""
    array = array.drop_null()
    if is_list(array.type):
        array = array.filter(pc.greater(pc.list_value_length(array), 0))
    if len(array) == 0:
        return None
    return array[0].as_py() if array.type in TEXTS else _dense(array[:1], column)[0]


def to_values(array: pa.Array, column: Column, field: FieldSpec, was_jpeg: bool) -> Any:
    """With `was_jpeg`, bytes are an image. The writer converts between types of numbers."""
    if array.null_count:
        if not field.optional:
            raise InvalidInput(
                "it has nulls. Fill them, or to store zeros for them, declare the field with"
                " optional: true"
            )
        present = array.drop_null()
        given = iter(to_values(present, column, field, was_jpeg) if len(present) else ())
        return [next(given) if is_valid else None for is_valid in array.is_valid().to_pylist()]

    text = TEXTS.get(array.type)
    if text == "bytes" and was_jpeg and not (field.is_jpeg or field.varies):
        return _decoded(array.to_pylist(), field)
    if text == field.dtype or (text == "bytes" and field.is_jpeg):
        try:
            return array.to_pylist()
        except UnicodeError:
            raise InvalidInput("its text is not valid UTF-8") from None
    if text or field.dtype in TEXT_TYPES or (field.ragged and not is_list(array.type)):
        raise InvalidInput(f"it is {text or array.type}, and the field is {field.describe()}")
    if field.ragged and column.tensor is None:
        lengths = pc.list_value_length(array).to_numpy()
        return Ragged(_fitted(_dense(array.flatten(), column), field), lengths)
    values = _dense(array, column)
    return values if field.ragged else _fitted(values, field)


def _dense(array: pa.Array, column: Column) -> NDArray[Any]:
    shape = [len(array)]
    while is_list(array.type) and not array.null_count:
        lengths = pc.min_max(pc.list_value_length(array)).as_py()
        if lengths["min"] != lengths["max"]:
            raise InvalidInput(
                f"its lists have from {lengths['min']} to {lengths['max']} elements. If only the"
                " outermost vary, declare the field with ragged: true"
            )
        shape.append(lengths["max"] or 0)
        array = array.flatten()
    if array.null_count:
        raise InvalidInput("it has nulls inside its lists: fill them")
    if pa.types.is_decimal(array.type) or pa.types.is_null(array.type):
        array = array.cast(pa.float64())
    values: NDArray[Any] = array.to_numpy(zero_copy_only=False)
    if (tensor := column.tensor) is None:
        return values.reshape(shape)
    order = tensor.permutation or range(len(tensor.shape))
    return values.reshape(shape[0], *tensor.shape).transpose(0, *(axis + 1 for axis in order))


def _fitted(values: NDArray[Any], field: FieldSpec) -> NDArray[Any]:
    count, shape, axes = len(values), values.shape[1:], axes_of(field)
    # Inside an empty list there are no lengths to compare.
    known = 0 if count == 0 else shape.index(0) + 1 if 0 in shape else None
    if known is not None and shape[:known] == axes[:known]:
        return np.zeros((count, *field.shape), np.uint8)
    if "complex" in field.dtype and shape == axes:
        pairs = np.ascontiguousarray(values, np.result_type(values, WIDER[field.dtype]))
        return pairs.view(np.result_type(pairs, np.complex64))[..., 0]
    if shape != field.shape:
        found = f"lists of {list(shape)}" if shape else "single numbers"
        cure = ""
        if len(shape) == len(field.shape) and shape[1:] == field.shape[1:] and not field.ragged:
            cure = ". If their length varies, declare it with ragged: true"
        raise InvalidInput(f"it has {found}, and the field is {field.describe()}{cure}")
    return values


def _decoded(frames: list[bytes], field: FieldSpec) -> NDArray[np.uint8]:
    format = Format(field.shape)
    images = np.empty((len(frames), math.prod(field.shape)), np.uint8)
    try:
        for frame, image in zip(frames, images, strict=True):
            format.decode(frame, image)
    except ValueError as error:
        raise InvalidInput(explain_bad_bytes(error)) from None
    if format.is_planar:
        return images.reshape(-1, *format.image).transpose(0, 3, 1, 2)
    return images.reshape(-1, *field.shape)
