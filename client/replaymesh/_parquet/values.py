"""From a column of Arrow to what a writer takes for a field."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from replaymesh._parquet import images
from replaymesh._parquet.format import WIDER, axes_of
from replaymesh._parquet.source import TEXTS, Column, plain_type
from replaymesh.model.arrays import cast
from replaymesh.model.batch import Ragged
from replaymesh.model.errors import InvalidInput
from replaymesh.model.schema import TEXT_TYPES, FieldSpec
from replaymesh.model.settings.field import Field
from replaymesh.model.texts import object_array


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _listed_text(kind: pa.DataType) -> str | None:
    """str or bytes, for a flat list of those."""
    return TEXTS.get(plain_type(kind.value_type)) if is_list(kind) else None


def _is_like_json(kind: pa.DataType) -> bool:
    kind, is_a = plain_type(kind), pa.types
    if is_list(kind) or is_a.is_struct(kind):
        return all(_is_like_json(kind.field(n).type) for n in range(kind.num_fields))
    tests = (is_a.is_integer, is_a.is_floating, is_a.is_boolean, is_a.is_null, is_a.is_large_string)
    return any(test(kind) for test in tests)


def check_type(kind: pa.DataType, is_json: bool) -> None:
    """Refuse a column that no field could hold."""
    if is_json and _is_like_json(kind):
        return
    if is_json:
        raise InvalidInput(f"it is {kind}, which JSON cannot hold")
    element, is_a = kind, pa.types
    while is_list(element):
        element = element.value_type
    tests = (is_a.is_integer, is_a.is_floating, is_a.is_boolean, is_a.is_decimal, is_a.is_null)
    if not (kind in TEXTS or _listed_text(kind) or any(test(element) for test in tests)):
        cure = "Declare it with dtype: json" if _is_like_json(kind) else "Convert it"
        raise InvalidInput(
            f"it is {kind}, and a field holds numbers, text, bytes or lists of them. {cure}, or"
            " leave it out with --skip"
        )


def example_of(array: pa.Array, column: Column, given: Field) -> Any:
    """One step's value, which shows the type and shape. None if no row here does."""
    if given.dtype == "json":
        return ""
    if text := _listed_text(array.type):
        return [""] if text == "str" else [b""]
    array = array.drop_null()
    if is_list(array.type):
        array = array.filter(pc.greater(pc.list_value_length(array), 0))
    if len(array) == 0:
        return None
    if array.type not in TEXTS:
        return _dense(array[:1], column)[0]
    if TEXTS[array.type] == "str":
        return ""
    is_image = given.dtype not in (None, *TEXT_TYPES)
    return images.decoded(array[0].as_py(), given.shape) if is_image else b""


def to_values(array: pa.Array, column: Column, field: FieldSpec) -> Any:
    """For a field of images, bytes are a file. The writer converts between types of numbers."""
    if array.null_count:
        if not field.optional:
            raise InvalidInput(
                "it has nulls. Fill them, or to store zeros for them, declare the field with"
                " optional: true"
            )
        present = array.drop_null()
        given = iter(to_values(present, column, field) if len(present) else ())
        return [next(given) if is_valid else None for is_valid in array.is_valid().to_pylist()]

    text = TEXTS.get(array.type)
    if field.dtype == "json":
        return list(map(_parsed, _objects(array))) if text else _objects(array)
    if field.is_text_list and is_list(array.type):
        return _text_lists(array, field)
    if text == "bytes" and field.is_jpeg:
        files = array.to_pylist()
        return [
            each if images.is_jpeg(each) else images.decoded(each, field.shape) for each in files
        ]
    if text == "bytes" and len(field.shape) in (2, 3) and not field.varies:
        return np.stack([images.decoded(each, field.shape) for each in array.to_pylist()])
    if text == field.dtype and not field.ragged:
        return _objects(array)
    if (
        text
        or _listed_text(array.type)
        or field.dtype in TEXT_TYPES
        or (field.ragged and not is_list(array.type))
    ):
        raise InvalidInput(f"it is {text or array.type}, and the field is {field.describe()}")
    if field.ragged and column.tensor is None:
        lengths = pc.list_value_length(array).to_numpy()
        return Ragged(_fitted(_dense(array.flatten(), column), field), lengths)
    values = _dense(array, column)
    if field.is_jpeg and values.dtype.kind in "iu":  # as Python's lists give int64
        values = cast(values, np.dtype(np.uint8))
    return values if field.ragged else _fitted(values, field)


def _objects(array: pa.Array) -> list[Any]:
    try:
        return list(array.to_pylist())
    except UnicodeError:
        raise InvalidInput("its text is not valid UTF-8") from None


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(
            f"the field has dtype: json, and its text is not JSON: {error}"
        ) from None


def _text_lists(array: pa.Array, field: FieldSpec) -> Ragged:
    elements = array.flatten()
    if elements.null_count:
        raise InvalidInput("it has nulls inside its lists: fill them")
    if len(elements) and _listed_text(array.type) != field.dtype:
        raise InvalidInput(f"it is {array.type}, and the field is {field.describe()}")
    return Ragged(object_array(_objects(elements)), pc.list_value_length(array).to_numpy())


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
        is_whole = pa.types.is_decimal(array.type) and not array.type.scale
        try:
            array = array.cast(pa.int64() if is_whole else pa.float64())
        except pa.ArrowInvalid as error:
            raise InvalidInput(str(error)) from None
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
