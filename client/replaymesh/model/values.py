"""A topic's value, or a collector's, as bytes: a JSON outline, then its arrays.

Nothing is ever evaluated.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from replaymesh.model.arrays import describe, dtype_named, to_host
from replaymesh.model.batch import Ragged
from replaymesh.model.errors import InvalidInput, ProtocolError
from replaymesh.model.schema import MAX_DEPTH
from replaymesh.model.settings.table import DTYPES

_OUTLINE_BYTES = struct.Struct("<I")


def encode_value(value: Any) -> bytes:
    buffers: list[Any] = []
    outline = msgspec.json.encode(_outline(value, buffers, ()))
    return b"".join([_OUTLINE_BYTES.pack(len(outline)), outline, *buffers])


def _outline(value: Any, buffers: list[Any], path: tuple[Any, ...]) -> Any:
    where = f" at {'.'.join(map(str, path))!r}" if path else ""
    if len(path) > MAX_DEPTH:
        raise InvalidInput(f"a value may be nested at most {MAX_DEPTH} deep")
    if value is None or type(value) is bool:
        return value
    if type(value) is float:
        return ["float", value.hex()]
    if type(value) is int:
        return ["int", hex(value)]
    if isinstance(value, str | bytes | bytearray):
        is_text = isinstance(value, str)
        buffers.append(value.encode(errors="surrogatepass") if isinstance(value, str) else value)
        return ["str" if is_text else "bytes", len(buffers[-1])]
    if isinstance(value, Mapping):
        if strange := [key for key in value if not isinstance(key, str | int)]:
            raise InvalidInput(f"the keys{where} must be str or int, got {describe(strange[0])}")
        outline = ["dict"]
        for key, part in value.items():
            outline += [_outline(each, buffers, (*path, key)) for each in (key, part)]
        return outline
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return [kind, *(_outline(part, buffers, (*path, n)) for n, part in enumerate(value))]
    if isinstance(value, Ragged):
        return [
            "ragged",
            *(_outline(part, buffers, path) for part in (value.values, value.lengths)),
        ]
    if isinstance(value, np.ndarray) and value.dtype.kind in "OSUT":
        return ["objects", value.shape, _outline(value.ravel().tolist(), buffers, path)]
    try:
        array = to_host(value)
        if array.dtype.name not in DTYPES:
            raise InvalidInput(f"the type {array.dtype.name} cannot be stored")
    except InvalidInput as error:
        raise InvalidInput(f"the value{where} cannot be sent: {error}") from None
    native = np.asarray(array, dtype_named(array.dtype.name), order="C")
    buffers.append(native.reshape(-1).view(np.uint8))
    return ["scalar" if isinstance(value, np.generic) else "array", array.dtype.name, array.shape]


def decode_value(payload: bytes | memoryview) -> Any:
    """The result shares no memory with `payload`."""
    reader = _Reader(payload)
    try:
        (outline_bytes,) = _OUTLINE_BYTES.unpack(reader.take(_OUTLINE_BYTES.size))
        return reader.build(msgspec.json.decode(reader.take(outline_bytes)))
    except (ValueError, TypeError, OverflowError, RecursionError, msgspec.DecodeError) as error:
        raise ProtocolError(f"a value cannot be read: {error}") from None


class _Reader:
    """Not closures: a recursive one is a cycle, which keeps the payload until a collection."""

    def __init__(self, payload: bytes | memoryview) -> None:
        self._rest = memoryview(payload)

    def take(self, count: int) -> memoryview:
        if not 0 <= count <= len(self._rest):
            raise ValueError("it is shorter than it claims")
        taken, self._rest = self._rest[:count], self._rest[count:]
        return taken

    def build(self, outline: Any) -> Any:
        match outline:
            case None | bool():
                return outline
            case ["float", str(digits)]:
                return float.fromhex(digits)
            case ["int", str(digits)]:
                return int(digits, 16)
            case ["str", int(size)]:
                return str(self.take(size), "utf-8", "surrogatepass")
            case ["bytes", int(size)]:
                return bytes(self.take(size))
            case ["dict", *parts]:
                built = list(map(self.build, parts))
                return dict(zip(built[::2], built[1::2], strict=True))
            case ["list" | "tuple" as kind, *parts]:
                return (list if kind == "list" else tuple)(map(self.build, parts))
            case ["ragged", values, lengths]:
                return Ragged(self.build(values), self.build(lengths))
            case ["objects", list(shape), ["list", *parts]]:
                return np.fromiter(map(self.build, parts), object, len(parts)).reshape(shape)
            case ["array" | "scalar" as kind, str(name), list(shape)] if name in DTYPES[:-2]:
                dtype = dtype_named(name)
                data = self.take(math.prod(map(int, shape)) * dtype.itemsize)
                array = np.frombuffer(data, np.uint8).copy().view(dtype).reshape(shape)
                return array[()] if kind == "scalar" else array
        raise ValueError("its outline is not valid")
