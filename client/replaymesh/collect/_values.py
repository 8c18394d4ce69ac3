"""Nested values: as bytes that hold data only, and as arrays with a leading axis."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np

import replaymesh as rm

MAX_DEPTH = 32


class _Kind(enum.IntEnum):
    TUPLE = 1
    ARRAY = 2
    NUMPY_SCALAR = 3
    OBJECT_ARRAY = 4


def encode(value: Any) -> bytes:
    """Dicts, lists, tuples, arrays, tensors, numbers, text, bytes and None. Never pickle."""
    try:
        return msgspec.msgpack.encode(_packed(value, 0))
    except (TypeError, OverflowError, UnicodeError) as error:
        raise rm.InvalidInput(f"cannot send this value: {error}") from None


def decode(data: bytes | memoryview) -> Any:
    return msgspec.msgpack.decode(data, ext_hook=_unpacked)


def _packed(value: Any, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise TypeError(f"it is nested more than {MAX_DEPTH} deep")
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    if isinstance(value, Mapping):
        if any(type(key) not in (str, int) for key in value):
            raise TypeError(f"a dict's keys must be str or int, got {list(value)!r}")
        return {key: _packed(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_packed(item, depth + 1) for item in value]
        return items if isinstance(value, list) else _extension(_Kind.TUPLE, items)
    if not hasattr(value, "__array__"):
        raise TypeError(f"a {type(value).__name__} is not an array, a number, text or a container")
    array = _on_host(value)
    if array.dtype == object:
        return _extension(_Kind.OBJECT_ARRAY, [array.shape, _packed(list(array.flat), depth + 1)])
    if array.dtype.kind == "V" and array.dtype.name != "bfloat16":
        raise TypeError(f"arrays of {array.dtype} are not supported")
    dtype = "bfloat16" if array.dtype.kind == "V" else array.dtype.str
    kind = _Kind.NUMPY_SCALAR if isinstance(value, np.generic) else _Kind.ARRAY
    return _extension(kind, [dtype, array.shape, array.tobytes()])


def _extension(kind: _Kind, content: list[Any]) -> msgspec.msgpack.Ext:
    return msgspec.msgpack.Ext(int(kind), msgspec.msgpack.encode(content))


def _unpacked(kind: int, data: memoryview) -> Any:
    content = decode(data)
    if kind == _Kind.TUPLE:
        return tuple(content)
    if kind == _Kind.OBJECT_ARRAY:
        shape, items = content
        return np.fromiter(items, object, len(items)).reshape(shape)
    dtype, shape, raw = content
    array = np.frombuffer(raw, _bfloat16() if dtype == "bfloat16" else dtype).reshape(shape).copy()
    return array[()] if kind == _Kind.NUMPY_SCALAR else array


def _bfloat16() -> Any:
    try:
        import ml_dtypes
    except ImportError:
        raise rm.InvalidInput("bfloat16 needs an extra: pip install ml_dtypes") from None
    return ml_dtypes.bfloat16


def _on_host(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):  # A torch tensor, told apart without importing torch.
        value = value.detach().cpu()
        if str(value.dtype) == "torch.bfloat16":  # NumPy cannot take these as they are.
            return np.asarray(value.float()).astype(_bfloat16())
    return np.asarray(value)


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
        return np.array(leaf, np.float32) if type(leaf) is float else _on_host(leaf).copy()

    return map_leaves(copied, value)


def stacked(values: list[Any]) -> Any:
    return map_leaves(lambda *leaves: np.stack(leaves), *values)


def concatenated(values: list[Any]) -> Any:
    return map_leaves(lambda *leaves: np.concatenate(leaves), *values)


def rows(value: Any, index: Any) -> Any:
    return map_leaves(lambda leaf: leaf[index], value)
