"""A topic's value, or a collector's, as bytes: a JSON outline, then its arrays.

Nothing is ever evaluated.
"""

from __future__ import annotations

import bisect
import contextlib
import itertools
import math
import struct
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Protocol

import msgspec
import numpy as np

from replaymesh.model.arrays import describe, dtype_named
from replaymesh.model.batch import Ragged
from replaymesh.model.containers import as_columns, as_mapping, named_tuple, plain_number, unwrapped
from replaymesh.model.errors import InvalidInput, ProtocolError
from replaymesh.model.schema import MAX_DEPTH
from replaymesh.model.tensors import ITEM_BYTES, bytes_of

OUTLINE_BYTES = struct.Struct("<I")
#: A value of this size repeats its texts at its end, so that a reader can know the keys first.
_INDEXED_BYTES = 2 << 20
#: Unless they are more than one part in so many.
_MOST_TEXT_SHARE = 32
TEXTS_FOLLOW = b"T"
#: The type's name and fields of each named tuple, by its place among all tuples of the outline.
_TupleNames = dict[int, tuple[str, tuple[str, ...]]]


class Manifest(msgspec.Struct, array_like=True, tag="spread"):
    """Stands in for a value whose chunks were dealt to these shards in turn."""

    bytes: Annotated[int, msgspec.Meta(gt=0, le=2**50)]
    chunk_bytes: Annotated[int, msgspec.Meta(gt=0)]
    shards: Annotated[list[int], msgspec.Meta(min_length=1)]


def encode_manifest(manifest: Manifest) -> bytes:
    outline = msgspec.json.encode(manifest)
    return OUTLINE_BYTES.pack(len(outline)) + outline


def manifest_in(payload: bytes | memoryview) -> Manifest | None:
    outline = memoryview(payload)[OUTLINE_BYTES.size :]
    if bytes(outline[:9]) != b'["spread"':
        return None
    with reading():
        return msgspec.json.decode(outline, type=Manifest)


class ValueBytes(Protocol):
    """An encoded value, which need not be in memory."""

    def __len__(self) -> int: ...

    def read(self, begin: int, end: int) -> bytes | memoryview: ...


class EncodedValue:
    """It refers to the value's arrays, and copies only the ranges that are read."""

    def __init__(self, value: Any) -> None:
        writer = _Writer()
        outline = msgspec.json.encode(writer.outline(value, ()))
        self._parts = [OUTLINE_BYTES.pack(len(outline)), outline, *writer.buffers]
        # The rest is last, where release 0.1.0 does not look.
        size, text_bytes = sum(map(len, writer.buffers)), sum(map(len, writer.texts))
        if size >= _INDEXED_BYTES and text_bytes <= size // _MOST_TEXT_SHARE:
            self._parts += [TEXTS_FOLLOW, b"".join(writer.texts)]
        if writer.tuple_names:
            self._parts.append(msgspec.json.encode(writer.tuple_names))
        self._ends = list(itertools.accumulate(map(len, self._parts)))

    def __len__(self) -> int:
        return self._ends[-1]

    def read(self, begin: int, end: int) -> bytes:
        pieces = []
        for number in range(bisect.bisect_right(self._ends, begin), len(self._parts)):
            if (start := self._ends[number] - len(part := self._parts[number])) >= end:
                break
            pieces.append(part[max(0, begin - start) : end - start])
        return b"".join(pieces)


def encode_value(value: Any) -> bytes:
    return (encoded := EncodedValue(value)).read(0, len(encoded))


class _Writer:
    def __init__(self) -> None:
        self.buffers: list[Any] = []
        self.texts: list[bytes | bytearray] = []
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
            self.texts.append(data)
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
        name, shape, data = bytes_of(value)
        self.buffers.append(data)
        return ["scalar" if isinstance(value, np.generic) else "array", name, shape]


def _at(path: tuple[Any, ...]) -> str:
    return f" at {'.'.join(map(str, path))!r}" if path else ""


def decode_value(payload: bytes | memoryview) -> Any:
    """The result shares no memory with `payload`."""
    reader = Reader(payload)
    with reading():
        (outline_bytes,) = OUTLINE_BYTES.unpack(reader.take(OUTLINE_BYTES.size))
        outline = msgspec.json.decode(reader.take(outline_bytes))
    return reader.value(outline, reader.take_names)


@contextlib.contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except (
        ValueError,
        TypeError,
        OverflowError,
        RecursionError,
        struct.error,
        msgspec.DecodeError,
    ) as error:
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


class Reader:
    """Not closures: a recursive one is a cycle, which keeps the payload until a collection."""

    def __init__(self, payload: bytes | memoryview, arrays: Iterator[Any] | None = None) -> None:
        """With `arrays`, which have been read already, the payload has only the texts."""
        self._rest, self._arrays = memoryview(payload), arrays
        self._text_bytes = 0

    def value(self, outline: Any, find_names: Callable[[], bytes | memoryview]) -> Any:
        with reading():
            value = self.build(outline)
            if not (names := find_names()):
                return value
            return _named(value, msgspec.json.decode(names, type=_TupleNames), itertools.count())

    def take(self, count: int) -> memoryview:
        if not 0 <= count <= len(self._rest):
            raise ValueError("it is shorter than it claims")
        taken, self._rest = self._rest[:count], self._rest[count:]
        return taken

    def _take_text(self, count: int) -> memoryview:
        self._text_bytes += count
        return self.take(count)

    def take_names(self) -> memoryview:
        if self._rest[:1] == TEXTS_FOLLOW:
            self.take(1 + self._text_bytes)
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
                return str(self._take_text(size), "utf-8", "surrogatepass")
            case ["bytes", int(size)]:
                return bytes(self._take_text(size))
            case ["dict", *parts]:
                built = list(map(self.build, parts))
                return dict(zip(built[::2], built[1::2], strict=True))
            case ["list" | "tuple" as kind, *parts]:
                return (list if kind == "list" else tuple)(map(self.build, parts))
            case ["ragged", values, lengths]:
                return Ragged(self.build(values), self.build(lengths))
            case ["objects", list(shape), ["list", *parts]]:
                return np.fromiter(map(self.build, parts), object, len(parts)).reshape(shape)
            case ["array" | "scalar" as kind, str(name), list(shape)] if name in ITEM_BYTES:
                if self._arrays is not None:
                    array = next(self._arrays)
                else:
                    data = self.take(math.prod(map(int, shape)) * ITEM_BYTES[name])
                    array = (
                        np.frombuffer(data, np.uint8).copy().view(dtype_named(name)).reshape(shape)
                    )
                return array[()] if kind == "scalar" else array
        raise ValueError("its outline is not valid")
