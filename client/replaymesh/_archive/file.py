"""An archive's bytes.

After the magic and the version come records: two lengths, a JSON head, a payload, and the CRC-32
of the whole file so far. Each topic has a record with its version, then one for each piece of its
value. Each table has one with its settings and schema, then one for each write batch of items. A
closing record tells a whole archive from one that was cut short.
"""

from __future__ import annotations

import array
import os
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import Annotated, Any, BinaryIO, NamedTuple

import msgspec

from replaymesh.model.errors import Error, InvalidInput, ProtocolError
from replaymesh.protocol import messages as m

#: In version 1, write batches stand alone and have no provenance.
VERSION = 2
_MAGIC = b"ReplayMesh archive\n"
_VERSION = _CHECKSUM = struct.Struct("<I")
_LENGTHS = struct.Struct("<IQ")
START_BYTES = len(_MAGIC) + _VERSION.size
#: A record that claims more is checked before it is held.
_TRUSTED_BYTES = 32 << 20

#: Called with the items done and the items in all.
Progress = Callable[[int, int], None]


class Changed(Error):
    """What is read again differs from what was checked."""


class TopicHead(msgspec.Struct, tag="topic"):
    """It takes the place of an unfinished value of the same topic just before it."""

    name: m.TopicName
    version: m.Version
    bytes: Annotated[int, msgspec.Meta(gt=0, le=2**50)]


class ValuePiece(msgspec.Struct, tag="value"):
    """The payload is the next piece of the last topic's value."""


class TableHead(msgspec.Struct, tag="table"):
    settings: dict[str, Any]
    schema: str | None


class Items(msgspec.Struct, tag="items"):
    """The payload is a write batch, which may continue the one before, and then its provenance."""

    count: m.Count
    provenance_bytes: m.Count = 0


class End(msgspec.Struct, tag="end"):
    pass


Head = TopicHead | ValuePiece | TableHead | Items | End


class RecordWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._checksum = file, 0
        self.bytes = 0
        self._put(_MAGIC, _VERSION.pack(VERSION))

    def add(self, head: Head, *payload: m.Payload) -> None:
        encoded = msgspec.json.encode(head)
        self._put(_LENGTHS.pack(len(encoded), sum(map(len, payload))), encoded, *payload)
        self._file.write(_CHECKSUM.pack(self._checksum))
        self.bytes += _CHECKSUM.size

    def _put(self, *pieces: m.Payload) -> None:
        for piece in pieces:
            self._file.write(piece)
            self.bytes += len(piece)
            self._checksum = zlib.crc32(piece, self._checksum)


class Mark(NamedTuple):
    """Which record it is, and where."""

    number: int
    offset: int


class RecordReader:
    """It may be gone through again, and then gives the very same records or fails."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._size = file, file.seek(0, os.SEEK_END)
        file.seek(0)
        check_start(start := file.read(START_BYTES))
        #: Before the first record, and after each that has been read.
        self._checksums = array.array("I", [zlib.crc32(start)])

    def records(self, first: Mark | None = None) -> Iterator[tuple[Head, bytes, Mark]]:
        number, offset = (0, START_BYTES) if first is None else (first.number, first.offset)
        while True:
            encoded, payload = self._record(mark := Mark(number, offset))
            number, offset = number + 1, self._file.tell()
            try:
                head: Head = msgspec.json.decode(encoded, type=Head)
            except (ValueError, RecursionError, msgspec.DecodeError) as error:
                raise ProtocolError(f"a record cannot be read: {error}") from None
            if isinstance(head, End):
                if offset != self._size:
                    raise ProtocolError("something follows its end")
                return
            yield head, payload, mark
            del payload

    def payload_at(self, mark: Mark) -> bytes:
        return self._record(mark)[1]

    def _record(self, mark: Mark) -> tuple[bytes, bytes]:
        before, *known = self._checksums[mark.number : mark.number + 2]
        self._file.seek(mark.offset)
        try:
            lengths = self._take(_LENGTHS.size)
            sizes, checksum = _LENGTHS.unpack(lengths), zlib.crc32(lengths, before)
            if sum(sizes) > _TRUSTED_BYTES:
                self._check_in_pieces(sum(sizes), checksum)
            encoded, payload = map(self._take, sizes)
            self._check(checksum := zlib.crc32(payload, zlib.crc32(encoded, checksum)))
            if known and known != [checksum]:
                raise ProtocolError("it is another archive")
        except ProtocolError:
            if not known:
                raise
            raise Changed("it has changed since it was checked") from None
        if not known:
            self._checksums.append(checksum)
        return encoded, payload

    def _check_in_pieces(self, count: int, checksum: int) -> None:
        """A damaged length must not make the reader hold the rest of the archive."""
        begin = self._file.tell()
        self._need(count)
        for done in range(0, count, 1 << 20):
            checksum = zlib.crc32(self._take(min(1 << 20, count - done)), checksum)
        self._check(checksum)
        self._file.seek(begin)

    def _need(self, count: int) -> None:
        if count > self._size - self._file.tell():
            raise ProtocolError(f"it ends too soon, after {self._size} bytes")

    def _take(self, count: int) -> bytes:
        self._need(count)
        if len(data := self._file.read(count)) < count:
            raise ProtocolError("it was cut short while it was read")
        return data

    def _check(self, checksum: int) -> None:
        if self._take(_CHECKSUM.size) != _CHECKSUM.pack(checksum):
            raise ProtocolError(f"the checksum before byte {self._file.tell()} is wrong")


def check_start(start: bytes) -> None:
    """Of the first START_BYTES."""
    if not start.startswith(_MAGIC) or len(start) < START_BYTES:
        raise InvalidInput("it is not a ReplayMesh archive")
    if (version := _VERSION.unpack_from(start, len(_MAGIC))[0]) not in range(1, VERSION + 1):
        raise InvalidInput(
            f"it has format version {version}, and this release reads up to {VERSION}"
        )


def has_both_ends(file: BinaryIO) -> bool:
    """Whether it starts and ends like an archive. The rest is not read."""
    head = msgspec.json.encode(End())
    last = _LENGTHS.pack(len(head), 0) + head
    if file.read(len(_MAGIC)) != _MAGIC:
        return False
    file.seek(max(0, file.seek(0, os.SEEK_END) - len(last) - _CHECKSUM.size))
    return file.read(len(last)) == last
