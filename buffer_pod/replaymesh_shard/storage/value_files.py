"""The files of spilled values: their names and bytes, reading them, and rewriting one.

A value keeps its address for ever. A file that is rewritten without its dead values gets a list of
extents, which leads from the old offsets to the new ones. So the log never has to be told.
"""

from __future__ import annotations

import dataclasses
import os
import re
import struct
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest as checksum

from replaymesh.engine.volume import (
    FILE_ADDRESSES,
    AddressRange,
    Holes,
    Reading,
    find_damage,
    joined,
)
from replaymesh.model import _store

_NAME = re.compile(r"([0-9]{10})-([0-9]{1,9})\.values")
UNFINISHED = "rewriting.tmp"
#: Of a rewritten file: magic, the number of extents, and their checksum. Then come their old
#: offsets, their sizes, and their bytes.
_HEADER = struct.Struct("<8sIQ")
_MAGIC = b"RMESHVAL"
_COPY_BYTES = 1 << 20
#: Pages that have yet to reach the disk count against a container's memory.
_SYNC_BYTES = 8 << 20

_Offsets = NDArray[np.uint32]


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class ValueFile:
    number: int
    #: How often it has been rewritten.
    generation: int
    path: str
    #: Once rewritten: the extents' old offsets, and their new ones followed by the end.
    old_offsets: _Offsets | None = None
    new_offsets: _Offsets | None = None

    @property
    def index_bytes(self) -> int:
        """Of its list of extents, on disk and about in memory."""
        return 0 if self.old_offsets is None else _HEADER.size + 2 * self.old_offsets.nbytes

    def locate(self, offsets: _Offsets) -> NDArray[np.int64]:
        """Where the values that were written at these offsets are now. -1 for one that is gone."""
        if self.old_offsets is None or self.new_offsets is None:
            return offsets.astype(np.int64)
        extents = np.searchsorted(self.old_offsets, offsets, "right") - 1
        found = offsets.astype(np.int64) - self.old_offsets[extents] + self.new_offsets[extents]
        return np.where((extents >= 0) & (found < self.new_offsets[extents + 1]), found, -1)

    def lacking(self, size_bytes: int) -> AddressRange:
        """The addresses that are past the end of a file of this size."""
        first = size_bytes
        if self.old_offsets is not None and self.new_offsets is not None:
            extent = max(0, int(np.searchsorted(self.new_offsets[:-1], size_bytes, "right")) - 1)
            end = min(size_bytes, int(self.new_offsets[extent + 1]))
            first = int(self.old_offsets[extent]) + max(0, end - int(self.new_offsets[extent]))
        return self.number * FILE_ADDRESSES + first, whole_file(self.number)[1]


def whole_file(number: int) -> AddressRange:
    return number * FILE_ADDRESSES, (number + 1) * FILE_ADDRESSES


def new_file(folder: Path, number: int, generation: int = 0) -> ValueFile:
    return ValueFile(number, generation, os.fspath(folder / f"{number:010}-{generation}.values"))


def list_files(folder: Path) -> list[ValueFile]:
    """In order of number and generation. Their extents are not read."""
    try:
        matches = map(_NAME.fullmatch, os.listdir(folder))
    except FileNotFoundError:  # From Python 3.14 on, `exists` would hide a failing disk too.
        return []
    found = sorted((int(match[1]), int(match[2])) for match in matches if match)
    return [new_file(folder, *each) for each in found]


def _with_extents(file: ValueFile, old_offsets: _Offsets, sizes: _Offsets) -> ValueFile:
    first = _HEADER.size + old_offsets.nbytes + sizes.nbytes
    new_offsets = np.cumsum([first, *sizes.tolist()]).astype(np.uint32)
    return dataclasses.replace(file, old_offsets=old_offsets, new_offsets=new_offsets)


def read_extents(file: ValueFile) -> ValueFile | None:
    """None if the list is damaged."""
    if file.generation == 0:
        return file
    with open(file.path, "rb") as source:
        magic, count, check = _HEADER.unpack(source.read(_HEADER.size).ljust(_HEADER.size))
        if magic != _MAGIC or not 0 < 8 * count <= os.fstat(source.fileno()).st_size:
            return None
        extents = source.read(8 * count)
    if checksum(extents) != check:
        return None
    old_offsets, sizes = np.frombuffer(extents, "<u4").reshape(2, count)
    return _with_extents(file, old_offsets.copy(), sizes)


def fill(reading: Reading, files: dict[int, ValueFile], bypasses_cache: bool) -> None:
    """Read its values, and note what is wrong with them."""
    holes = reading.holes
    numbers, places = np.unique(holes["file"], return_inverse=True)
    found = [files.get(number) for number in numbers.tolist()]
    offsets = holes["offset"].astype(np.int64)
    for place, file in enumerate(found):
        if file is not None and file.generation:
            offsets[places == place] = file.locate(holes["offset"][places == place])
    # One that is gone is read from anywhere, and fails its checksum.
    ranges = np.stack([holes["at"], holes["size"], places, offsets.clip(0)], 1, dtype=np.int64)
    paths = [os.fsencode(file.path if file else "") for file in found]
    errors = _store.read_ranges(paths, ranges.tobytes(), reading.message, bypasses_cache)
    absent = []
    for number, path, code in zip(numbers.tolist(), paths, errors, strict=True):
        if code and not isinstance(error := OSError(code, os.strerror(code)), FileNotFoundError):
            reading.error = f"{os.fsdecode(path)} cannot be read: {error.strerror}"
            return
        if code:
            absent.append(whole_file(number))
    reading.damaged = joined(absent + find_damage(reading))


def rewrite(file: ValueFile, live: Holes) -> tuple[ValueFile, int] | None:
    """Write its next generation, with only these values, which are in order. Also returns its size.

    None if it has none of them.
    """
    sources = file.locate(live["offset"])
    live, sources = live[sources >= 0], sources[sources >= 0]
    if not len(live):
        return None
    offsets, ends = (
        live["offset"].astype(np.int64),
        (live["offset"] + live["size"]).astype(np.int64),
    )
    firsts = np.flatnonzero(np.r_[True, offsets[1:] != ends[:-1]])
    old_offsets = offsets[firsts].astype("<u4")
    sizes = (ends[np.r_[firsts[1:], len(live)] - 1] - offsets[firsts]).astype("<u4")
    extents = old_offsets.tobytes() + sizes.tobytes()

    folder = Path(file.path).parent
    try:
        with open(file.path, "rb") as source, open(folder / UNFINISHED, "wb") as target:
            target.write(_HEADER.pack(_MAGIC, len(sizes), checksum(extents)) + extents)
            synced = 0
            for start, size in zip(sources[firsts].tolist(), sizes.tolist(), strict=True):
                source.seek(start)
                for left in range(size, 0, -_COPY_BYTES):
                    # What a short file lacks fails its checksum later, as it would have here.
                    count = min(left, _COPY_BYTES)
                    target.write(source.read(count).ljust(count, b"\0"))
                    if target.tell() > synced + _SYNC_BYTES:
                        synced = target.tell()
                        os.fsync(target.fileno())
            target.flush()
            os.fsync(target.fileno())
            size_bytes = target.tell()
        successor = new_file(folder, file.number, file.generation + 1)
        os.rename(folder / UNFINISHED, successor.path)
    except BaseException:
        (folder / UNFINISHED).unlink(missing_ok=True)
        raise
    return _with_extents(successor, old_offsets, sizes), size_bytes
