"""A topic's value, or a collector's, as bytes: a JSON outline, then its arrays.

Nothing is ever evaluated.
"""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from replaymesh.model.arrays import describe, dtype_named, to_host
from replaymesh.model.batch import Ragged
from replaymesh.model.containers import as_columns, as_mapping, named_tuple, plain_number, unwrapped
from replaymesh.model.errors import InvalidInput, ProtocolError
from replaymesh.model.schema import MAX_DEPTH
from replaymesh.model.settings.table import DTYPES

_OUTLINE_BYTES = struct.Struct("<I")
#: The type's name and fields of each named tuple, by its place among all tuples of the outline.
_TupleNames = dict[int, tuple[str, tuple[str, ...]]]


def encode_value(value: Any) -> bytes:
    writer = _Writer()
    outline = msgspec.json.encode(writer.outline(value, ()))
    # Last, where release 0.1.0 does not look, so that it still reads these as tuples.
    names = msgspec.json.encode(writer.tuple_names) if writer.tuple_names else b""
    return b"".join([_OUTLINE_BYTES.pack(len(outline)), outline, *writer.buffers, names])


class _Writer:
    def __init__(self) -> None:
        self.buffers: list[Any] = []
        self.tuple_names: _TupleNames = {}
        self._tuple_count = 0

    def outline(self, value: Any, path: tuple[Any, ...]) -> Any:
        if len(path) > MAX_DEPTH:
            raise InvalidInput(f"a value may be nested at most {MAX_DEPTH} deep")
        if value is None or type(value) is bool:
            return value
        if type(value) is float:
            return ["float", value.hex()]
        if type(value) is int:
            return ["int", hex(value)]
        if isinstance(value, str | bytes | bytearray):
            data = str.encode(value, errors="surrogatepass") if isinstance(value, str) else value
            self.buffers.append(data)
            return ["str" if isinstance(value, str) else "bytes", len(data)]
        if isinstance(value, list | tuple):
            return self._sequence(value, path)
        if isinstance(value, Ragged):
            return ["ragged", *(self.outline(part, path) for part in (value.values, value.lengths))]
        if isinstance(value, np.ndarray) and value.dtype.kind in "OSUT":
            return ["objects", value.shape, self.outline(value.ravel().tolist(), path)]
        if (parts := as_mapping(value)) is not None:
            return self._mapping(parts, path)
        try:
            return self._array(value)
        except InvalidInput as error:
            for other in (as_columns(value), unwrapped(value)):
                if isinstance(other, dict | list):
                    return self.outline(other, path)
            cure = ": pass its state_dict()" if hasattr(value, "state_dict") else ""
            raise InvalidInput(f"the value{_at(path)} cannot be sent: {error}{cure}") from None

    def _sequence(self, value: list[Any] | tuple[Any, ...], path: tuple[Any, ...]) -> Any:
        if isinstance(value, tuple):
            if (parts := as_mapping(value)) is not None:
                self.tuple_names[self._tuple_count] = (type(value).__name__, tuple(parts))
            self._tuple_count += 1
        kind = "list" if isinstance(value, list) else "tuple"
        return [kind, *(self.outline(part, (*path, n)) for n, part in enumerate(value))]

    def _mapping(self, parts: dict[Any, Any], path: tuple[Any, ...]) -> Any:
        outline = ["dict"]
        for key, part in parts.items():
            key = plain_number(key)
            if not isinstance(key, str | int):
                raise InvalidInput(f"the keys{_at(path)} must be str or int, got {describe(key)}")
            key = key if isinstance(key, str | bool) else int(key)
            outline += [self.outline(each, (*path, key)) for each in (key, part)]
        return outline

    def _array(self, value: Any) -> Any:
        if getattr(value, "is_nested", None) is True:
            raise InvalidInput("its rows may differ in length")
        array = to_host(value)
        if array.dtype.name not in DTYPES:
            raise InvalidInput(f"the type {array.dtype.name} cannot be stored")
        native = np.asarray(array, dtype_named(array.dtype.name), order="C")
        self.buffers.append(native.reshape(-1).view(np.uint8))
        kind = "scalar" if isinstance(value, np.generic) else "array"
        return [kind, array.dtype.name, array.shape]


def _at(path: tuple[Any, ...]) -> str:
    return f" at {'.'.join(map(str, path))!r}" if path else ""


def decode_value(payload: bytes | memoryview) -> Any:
    """The result shares no memory with `payload`."""
    reader = _Reader(payload)
    try:
        (outline_bytes,) = _OUTLINE_BYTES.unpack(reader.take(_OUTLINE_BYTES.size))
        value = reader.build(msgspec.json.decode(reader.take(outline_bytes)))
        if not (names := reader.take_rest()):
            return value
        return _named(value, msgspec.json.decode(names, type=_TupleNames), itertools.count())
    except (ValueError, TypeError, OverflowError, RecursionError, msgspec.DecodeError) as error:
        raise ProtocolError(f"a value cannot be read: {error}") from None


def _named(value: Any, names: _TupleNames, numbers: Iterator[int]) -> Any:
    """Gives tuples their names, counting them in the order of the outline."""
    if isinstance(value, tuple):
        spec = names.get(next(numbers))
        parts = tuple(_named(part, names, numbers) for part in value)
        return parts if spec is None else named_tuple(*spec, parts)
    if isinstance(value, dict):
        return {key: _named(part, names, numbers) for key, part in value.items()}
    if isinstance(value, list):
        return [_named(part, names, numbers) for part in value]
    if isinstance(value, np.ndarray) and value.dtype == object:
        parts = tuple(_named(part, names, numbers) for part in value.flat)
        return np.fromiter(parts, object, len(parts)).reshape(value.shape)
    return value


class _Reader:
    """Not closures: a recursive one is a cycle, which keeps the payload until a collection."""

    def __init__(self, payload: bytes | memoryview) -> None:
        self._rest = memoryview(payload)

    def take(self, count: int) -> memoryview:
        if not 0 <= count <= len(self._rest):
            raise ValueError("it is shorter than it claims")
        taken, self._rest = self._rest[:count], self._rest[count:]
        return taken

    def take_rest(self) -> memoryview:
        return self.take(len(self._rest))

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
