"""Reads a value's arrays straight into their places, from ranges of its bytes in any order."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np

from replaymesh.model.arrays import describe, dtype_named
from replaymesh.model.containers import as_mapping
from replaymesh.model.errors import InvalidInput
from replaymesh.model.schema import MAX_DEPTH
from replaymesh.model.tensors import ITEM_BYTES, Bytes, Target, is_tensor, type_name
from replaymesh.model.values import OUTLINE_BYTES, TEXTS_FOLLOW, Reader, reading

_Path = tuple[Any, ...]
_Payload = bytes | memoryview
#: At once. A comparison takes as much memory again.
_COMPARED_BYTES = 256 << 10


class _Leaf(NamedTuple):
    #: Of an array that the caller may have a place for. Otherwise None.
    path: _Path | None
    #: Empty for text.
    dtype: str
    shape: tuple[int, ...]
    size: int


def _leaves(outline: Any, path: _Path | None, texts: Reader | None) -> Iterator[_Leaf]:
    """In the order of their bytes. Without `texts` the paths mean nothing."""
    match outline:
        case ["str" | "bytes", int(size)] if size >= 0:
            if texts is not None:
                texts.take(size)
            yield _Leaf(None, "", (), size)
        case ["array" | "scalar" as kind, str(name), list(shape)] if name in ITEM_BYTES:
            if not all(type(length) is int and length >= 0 for length in shape):
                raise ValueError("an array's shape is not valid")
            size = math.prod(map(int, shape)) * ITEM_BYTES[name]
            yield _Leaf(path if kind == "array" else None, name, tuple(shape), size)
        case ["dict", *parts]:
            for key, part in zip(parts[::2], parts[1::2], strict=True):
                yield from _leaves(key, None, None)
                built = None if texts is None else texts.build(key)
                yield from _leaves(part, None if path is None else (*path, built), texts)
        case ["list" | "tuple", *parts]:
            for place, part in enumerate(parts):
                yield from _leaves(part, None if path is None else (*path, place), texts)
        case ["ragged", *parts] | ["objects", _, ["list", *parts]]:
            for part in parts:
                yield from _leaves(part, None, texts)


def outline_end(start: _Payload) -> int:
    with reading():
        return OUTLINE_BYTES.size + int(OUTLINE_BYTES.unpack_from(start)[0])


class _Tie:
    """Arrays that go to one place of the caller's, and so must be equal."""

    def __init__(self) -> None:
        self.paths: dict[int, _Path] = {}
        self.differs = False
        self._written: list[tuple[int, int]] = []

    def compare(self, start: int, old: Bytes, new: Bytes) -> None:
        """Call before `new` replaces `old`, which is at `start` in the place."""
        for begin, end in self._written:
            stop = min(end - start, len(new))
            for low in range(max(begin - start, 0), stop, _COMPARED_BYTES):
                part = slice(low, min(low + _COMPARED_BYTES, stop))
                self.differs = self.differs or not np.array_equal(old[part], new[part])
        self._written.append((start, start + len(new)))


class Unpacking:
    """Call `begin` with the bytes from `body_end` on, `write` with all others, then `finish`."""

    def __init__(self, start: _Payload, size: int) -> None:
        """`start` goes at least to `outline_end`."""
        self.body_begin = outline_end(start)
        with reading():
            self._outline = msgspec.json.decode(start[OUTLINE_BYTES.size : self.body_begin])
            leaves = list(_leaves(self._outline, None, None))
            self.body_end = self.body_begin + sum(leaf.size for leaf in leaves)
            if self.body_end > size:
                raise ValueError("it is shorter than it claims")
        self._text_bytes = sum(leaf.size for leaf in leaves if not leaf.dtype)
        self._offsets: list[int] = []
        self._places: list[Bytes] = []
        self._arrays: list[Any] = []
        self._targets: list[Target] = []
        #: By the number of each array that shares its place.
        self._ties: dict[int, _Tie] = {}

    def can_begin(self, trailer: _Payload) -> bool:
        """If not, the keys are only among the arrays, and `of_whole` must be used."""
        return not self._text_bytes or trailer[:1] == TEXTS_FOLLOW

    @staticmethod
    def of_whole(payload: _Payload, into: Any) -> Unpacking:
        unpacking, view = Unpacking(payload, len(payload)), memoryview(payload)
        trailer, offset, texts = bytes(view[unpacking.body_end :]), unpacking.body_begin, []
        if not unpacking.can_begin(trailer):
            for leaf in _leaves(unpacking._outline, None, None):
                texts.append(view[offset : offset + leaf.size * (not leaf.dtype)])
                offset += leaf.size
            trailer = b"".join([TEXTS_FOLLOW, *texts, trailer])
        unpacking.begin(trailer, into)
        unpacking.write(0, view)
        return unpacking

    def begin(self, trailer: _Payload, into: Any) -> None:
        """Raises, and writes nothing, unless `into` has a place for just these arrays."""
        texts_end = (1 + self._text_bytes) * (trailer[:1] == TEXTS_FOLLOW)
        self._texts, self._names = bytes(trailer[1:texts_end]), bytes(trailer[texts_end:])
        given, offset = {} if into is None else dict(_arrays_in(into, ())), self.body_begin
        with reading():
            leaves = list(_leaves(self._outline, (), Reader(self._texts)))
        by_place: dict[tuple[int, int], _Tie] = {}
        for leaf in leaves:
            if leaf.dtype:
                self._offsets.append(offset)
                if into is None or leaf.path is None:
                    self._arrays.append(array := np.empty(leaf.shape, dtype_named(leaf.dtype)))
                    self._places.append(array.reshape(-1).view(np.uint8))
                else:
                    self._targets.append(target := _target_for(leaf, given.pop(leaf.path, None)))
                    tie = by_place.setdefault((target.bytes.ctypes.data, leaf.size), _Tie())
                    tie.paths[len(self._places)] = leaf.path
                    self._arrays.append(target.given)
                    self._places.append(target.bytes)
            offset += leaf.size
        self._ties = {n: tie for tie in by_place.values() if len(tie.paths) > 1 for n in tie.paths}
        for path in given:
            raise InvalidInput(f"into has {_name(path)}, and the value has no array there")

    def write(self, offset: int, piece: _Payload) -> None:
        data, end = np.frombuffer(piece, np.uint8), offset + len(piece)
        first = max(0, bisect.bisect_right(self._offsets, offset) - 1)
        for number in range(first, bisect.bisect_left(self._offsets, end)):
            begin, place = self._offsets[number], self._places[number]
            low, high = max(begin, offset), min(begin + len(place), end)
            if low < high:
                old, new = place[low - begin : high - begin], data[low - offset : high - offset]
                if number in self._ties:
                    self._ties[number].compare(low - begin, old, new)
                old[:] = new

    def finish(self) -> Any:
        for tie in self._ties.values():
            if tie.differs:
                names = " and ".join(map(_name, tie.paths.values()))
                raise InvalidInput(
                    f"{names} are tied in into and differ in the value, so into is now wrong"
                )
        for target in self._targets:
            target.finish()
        return Reader(self._texts, iter(self._arrays)).value(self._outline, lambda: self._names)


def _arrays_in(into: Any, path: _Path) -> Iterator[tuple[_Path, Any]]:
    if len(path) > MAX_DEPTH:
        raise InvalidInput(f"into may be nested at most {MAX_DEPTH} deep")
    if is_tensor(into) or (isinstance(into, np.ndarray) and into.dtype.kind not in "OSUT"):
        yield path, into
    elif isinstance(into, list | tuple):
        for place, part in enumerate(into):
            yield from _arrays_in(part, (*path, place))
    elif (parts := as_mapping(into)) is not None:
        for key, part in parts.items():
            yield from _arrays_in(part, (*path, key))
    elif not path:
        cure = ": pass its state_dict()" if hasattr(into, "state_dict") else ""
        raise InvalidInput(f"into takes arrays or CPU tensors, got {describe(into)}{cure}")


def _target_for(leaf: _Leaf, given: Any) -> Target:
    name = _name(leaf.path or ())
    if given is None:
        raise InvalidInput(f"the value has {name}, and into has no NumPy array or tensor there")
    if (type_name(given), tuple(given.shape)) != (leaf.dtype, leaf.shape):
        raise InvalidInput(
            f"{name} is {leaf.dtype}{list(leaf.shape)} in the value, and"
            f" {type_name(given)}{list(given.shape)} in into"
        )
    try:
        return Target(given)
    except InvalidInput as error:
        raise InvalidInput(f"{name} in into cannot be written: {error}") from None


def _name(path: _Path) -> str:
    return repr(".".join(map(str, path))) if path else "an array at its top"
