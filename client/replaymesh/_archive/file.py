"""An archive's bytes.

After the magic and the version come records: two lengths, a JSON head, a payload, and the CRC-32
of the whole file so far. Each table has a record with its settings and schema, then one for each
write batch of items. A closing record tells a whole archive from one that was cut short.
"""

from __future__ import annotations

import os
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import msgspec

from replaymesh.model.errors import InvalidInput, ProtocolError
from replaymesh.protocol import messages as m

#: In version 1, write batches stand alone and have no provenance.
VERSION = 2
_MAGIC = b"ReplayMesh archive\n"
_VERSION = _CHECKSUM = struct.Struct("<I")
_LENGTHS = struct.Struct("<IQ")

#: Called with the items done and the items in all.
Progress = Callable[[int, int], None]


class TableHead(msgspec.Struct, tag="table"):
    settings: dict[str, Any]
    schema: str | None


class Items(msgspec.Struct, tag="items"):
    """The payload is a write batch, which may continue the one before, and then its provenance."""

    count: m.Count
    provenance_bytes: m.Count = 0


class End(msgspec.Struct, tag="end"):
    pass


Head = TableHead | Items | End


class RecordWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._checksum = file, 0
        self._put(_MAGIC, _VERSION.pack(VERSION))

    def add(self, head: Head, *payload: m.Payload) -> None:
        encoded = msgspec.json.encode(head)
        self._put(_LENGTHS.pack(len(encoded), sum(map(len, payload))), encoded, *payload)
        self._file.write(_CHECKSUM.pack(self._checksum))

    def _put(self, *pieces: m.Payload) -> None:
        for piece in pieces:
            self._file.write(piece)
            self._checksum = zlib.crc32(piece, self._checksum)


def records(file: BinaryIO) -> Iterator[tuple[Head, bytes]]:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    start = file.read(len(_MAGIC) + _VERSION.size)
    if not start.startswith(_MAGIC) or len(start) < len(_MAGIC) + _VERSION.size:
        raise InvalidInput("it is not a ReplayMesh archive")
    if (version := _VERSION.unpack_from(start, len(_MAGIC))[0]) not in range(1, VERSION + 1):
        raise InvalidInput(
            f"it has format version {version}, and this release reads up to {VERSION}"
        )
    checksum = zlib.crc32(start)

    def take(count: int) -> bytes:
        if count > size - file.tell():
            raise ProtocolError(f"it ends too soon, after {size} bytes")
        return file.read(count)

    while True:
        lengths = take(_LENGTHS.size)
        encoded, payload = map(take, _LENGTHS.unpack(lengths))
        checksum = zlib.crc32(payload, zlib.crc32(lengths + encoded, checksum))
        if take(_CHECKSUM.size) != _CHECKSUM.pack(checksum):
            raise ProtocolError(f"the checksum before byte {file.tell()} is wrong")
        try:
            head: Head = msgspec.json.decode(encoded, type=Head)
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise ProtocolError(f"a record cannot be read: {error}") from None
        if isinstance(head, End):
            if file.tell() != size:
                raise ProtocolError("something follows its end")
            return
        yield head, payload
