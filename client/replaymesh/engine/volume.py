"""Where tables that spill keep their large values, and the way of those values there and back.

A table holds a stub for each: a file, an offset and a checksum. The host owns the files.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest as checksum

from replaymesh.engine.part import TablePart
from replaymesh.model import _store
from replaymesh.protocol.messages import Answer, Payload

#: A place in a message where a value belongs, and the value's stub.
HOLE = np.dtype(
    [("at", "<u8"), ("size", "<u8"), ("file", "<u4"), ("offset", "<u4"), ("checksum", "<u8")]
)
#: An address is a file's number times this, plus an offset.
FILE_ADDRESSES = 1 << 32

SLOW_DISK = "the disk is slower than the writers"

Holes = NDArray[Any]
#: Addresses from the first up to the second.
AddressRange = tuple[int, int]


@dataclasses.dataclass(slots=True, eq=False)
class Reading:
    """A message whose holes are being filled. Until `is_done`, only the volume may touch it."""

    table: str
    message: memoryview
    holes: Holes
    is_done: bool = False
    #: Values that are missing, or whose checksums are wrong. Sorted and disjoint.
    damaged: list[AddressRange] = dataclasses.field(default_factory=list)
    #: Why the volume could not be read. The values may still be there.
    error: str = ""


class Volume(Protocol):
    @property
    def size_bytes(self) -> int:
        """What the shard's files may take together, as far as is known now."""

    @property
    def index_bytes(self) -> int:
        """The memory that it takes to find values."""

    @property
    def write_problem(self) -> str | None:
        """Why writers to tables that spill should wait."""

    def read_problem(self, table: str) -> str | None:
        """Why the table's reads have lately failed, or why reads do not end."""

    def append(self, table: str, values: Sequence[Payload]) -> int | None:
        """Write them end to end into one file, and return the address of the first.

        They then survive the process being killed. After None there is a `write_problem`.
        """

    def read(self, reading: Reading) -> None:
        """Fill its holes in the background, and call `find_damage`. Never waits."""


@dataclasses.dataclass(slots=True, eq=False)
class Unread:
    """An answer whose payload has holes, and must not leave until they are filled."""

    answer: Answer
    reading: Reading


def unread(
    part: TablePart, answer: Answer, message: memoryview, holes: _store.Holes | None
) -> tuple[Answer, memoryview] | Unread:
    if holes is None or not (packed := holes.take()):
        return answer, message
    return Unread(answer, Reading(part.name, message, holes_in(packed)))


def holes_in(packed: bytes) -> Holes:
    return np.frombuffer(packed, HOLE)


def addresses_of(holes: Holes) -> NDArray[np.uint64]:
    addresses: NDArray[np.uint64] = holes["file"] * np.uint64(FILE_ADDRESSES) + holes["offset"]
    return addresses


def _values_at(message: Payload, holes: Holes) -> list[memoryview]:
    view, places = (
        memoryview(message),
        zip(holes["at"].tolist(), holes["size"].tolist(), strict=True),
    )
    return [view[at : at + size] for at, size in places]


def spill(volume: Volume, part: TablePart, batch: Payload, provenance: bytes) -> Payload | None:
    """Put a write batch's large values on the volume, and return the lean batch. None on failure.

    A value that a neighbouring block has, or that comes twice, is not written again.
    """
    assert part.layout is not None
    layout = part.layout.store
    holes = holes_in(_store.large_values(layout, batch)).copy()
    near = holes_in(_store.values_near(part.store, layout, batch, provenance))
    values = _values_at(batch, holes)
    holes["checksum"] = checksums = [checksum(value) for value in values]
    #: By checksum and size: the address, or for a new value -1 less its offset among the new ones.
    places = dict(
        zip(near[["checksum", "size"]].tolist(), addresses_of(near).tolist(), strict=True)
    )
    new, new_bytes, found = [], 0, []
    for each, value in zip(checksums, values, strict=True):
        if (key := (each, len(value))) not in places:
            places[key] = -1 - new_bytes
            new.append(value)
            new_bytes += len(value)
        found.append(places[key])
    start = volume.append(part.name, new) if new else 0
    if start is None:
        return None
    addresses = np.array([place if place >= 0 else start - 1 - place for place in found], np.uint64)
    holes["file"], holes["offset"] = np.divmod(addresses, np.uint64(FILE_ADDRESSES))
    return _store.make_lean(layout, batch, holes.tobytes())


def find_damage(reading: Reading) -> list[AddressRange]:
    """Of the values that have been read into its holes, those whose checksums are wrong."""
    holes = reading.holes
    found = np.array([checksum(each) for each in _values_at(reading.message, holes)], np.uint64)
    wrong = holes[found != holes["checksum"]]
    starts = addresses_of(wrong)
    return joined(list(zip(starts.tolist(), (starts + wrong["size"]).tolist(), strict=True)))


def joined(ranges: list[AddressRange]) -> list[AddressRange]:
    """The same addresses, sorted and disjoint."""
    result: list[AddressRange] = []
    for begin, end in sorted(ranges):
        if result and begin <= result[-1][1]:
            begin, end = result[-1][0], max(end, result.pop()[1])
        result.append((begin, end))
    return result


def fill_from(reading: Reading, message: memoryview, holes: Holes) -> bool:
    """Fill another message's holes with values that have been read. False if one is not there."""
    read = _values_at(reading.message, reading.holes)
    by_address = dict(zip(addresses_of(reading.holes).tolist(), read, strict=True))
    for address, hole in zip(addresses_of(holes).tolist(), _values_at(message, holes), strict=True):
        if address not in by_address:
            return False
        hole[:] = by_address[address]
    return True
