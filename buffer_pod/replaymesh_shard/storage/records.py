"""The bytes of a log segment: a header, then records. See docs/formats.md."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from io import BufferedIOBase
from typing import NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest as checksum

from replaymesh.engine.entry import Durable
from replaymesh.engine.restore import LoggedEntry
from replaymesh.protocol.messages import Payload

FORMAT_VERSION = 2

#: Magic, version, ordinal, the uid's length; then the uid and a checksum. This layout is the same
#: in every version, so that a later one is never taken for damage.
_HEADER = struct.Struct("<8sIHH")
_MAGIC = b"RMESHLOG"
_CHECK = struct.Struct("<I")
_CHECK_MASK = 0xFFFF_FFFF
#: Marker, the entry's length and checksum, the payload's length and checksum; then a checksum.
_HEAD = struct.Struct("<4sIIQQ")
_HEAD_BYTES = _HEAD.size + _CHECK.size
_MARKER = b"\xf7RM\xe9"
_SEARCH_BYTES = 1 << 20

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(LoggedEntry).decode


class Header(NamedTuple):
    uid: str
    ordinal: int
    version: int = FORMAT_VERSION


class Record(NamedTuple):
    offset: int
    entry: LoggedEntry
    #: Valid until the next record is read. None if it is damaged.
    payload: memoryview | None


class Gap(NamedTuple):
    """Bytes in which no record can be read."""

    offset: int
    length: int
    #: Whether it ends the file and looks like an append that was cut short.
    is_torn: bool = False


def encode_header(header: Header) -> bytes:
    uid = header.uid.encode()
    data = _HEADER.pack(_MAGIC, header.version, header.ordinal, len(uid)) + uid
    return data + _CHECK.pack(checksum(data) & _CHECK_MASK)


def encode_record(offset: int, entry: Durable, payload: Payload) -> bytes:
    """What goes before the payload.

    Its checksum depends on `offset`, so a record inside some user's data is not taken for one.
    """
    encoded = _encode(entry)
    entry_check = checksum(encoded) & _CHECK_MASK
    head = _HEAD.pack(_MARKER, len(encoded), entry_check, len(payload), checksum(payload))
    return b"".join((head, _CHECK.pack(checksum(head, offset) & _CHECK_MASK), encoded))


class SegmentReader:
    """Reads whatever can be read of a file. It allocates no more than the file has."""

    def __init__(self, file: BufferedIOBase) -> None:
        self._file = file
        self.size = file.seek(0, os.SEEK_END)
        self._first_record = 0
        self._buffer = memoryview(bytearray())
        #: None if it is damaged or incomplete.
        self.header = self._read_header()

    def __iter__(self) -> Iterator[Record | Gap]:
        offset = self._first_record
        while offset < self.size:
            head = self._head_at(offset)
            if head is None:
                following = self._next_head(offset + 1)
                yield Gap(offset, following - offset, following == self.size and self._ends(offset))
                offset = following
                continue
            _, entry_bytes, entry_check, payload_bytes, payload_check = head
            length = _HEAD_BYTES + entry_bytes + payload_bytes
            if offset + length > self.size:
                yield Gap(offset, self.size - offset, is_torn=True)
                return
            entry = _read_entry(self._file.read(entry_bytes), entry_check)
            payload = self._read_payload(payload_bytes)
            if entry is None:
                yield Gap(offset, length)
            else:
                yield Record(offset, entry, payload if checksum(payload) == payload_check else None)
            offset += length

    def _read_payload(self, length: int) -> memoryview:
        """Into one buffer, as fresh memory for each would cost more than the reading."""
        if length > len(self._buffer):
            self._buffer = memoryview(bytearray(length))
        return self._buffer[: self._file.readinto(self._buffer[:length])]

    def _read_at(self, offset: int, length: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(length)

    def _read_header(self) -> Header | None:
        fixed = self._read_at(0, _HEADER.size)
        if len(fixed) < _HEADER.size:
            return None
        magic, version, ordinal, uid_bytes = _HEADER.unpack(fixed)
        uid, check = self._file.read(uid_bytes), self._file.read(_CHECK.size)
        if magic != _MAGIC or check != _CHECK.pack(checksum(fixed + uid) & _CHECK_MASK):
            return None
        self._first_record = self._file.tell()
        return Header(uid.decode(errors="replace"), ordinal, version)

    def _head_at(self, offset: int) -> tuple[bytes, int, int, int, int] | None:
        data = self._read_at(offset, _HEAD_BYTES)
        head = data[: _HEAD.size]
        if data[_HEAD.size :] != _CHECK.pack(checksum(head, offset) & _CHECK_MASK):
            return None
        return _HEAD.unpack(head)

    def _next_head(self, offset: int) -> int:
        for start in range(offset, self.size, _SEARCH_BYTES):
            window = self._read_at(start, _SEARCH_BYTES + len(_MARKER) - 1)
            found = -1
            while (found := window.find(_MARKER, found + 1)) >= 0:
                if self._head_at(start + found):
                    return start + found
        return self.size

    def _ends(self, offset: int) -> bool:
        """Whether what follows is half a head, or the zeros that a power cut may leave."""
        if offset == 0 and self._is_half_a_header():
            return True
        starts = range(offset, self.size, _SEARCH_BYTES)
        return self.size - offset < _HEAD_BYTES or not any(
            self._read_at(start, _SEARCH_BYTES).strip(b"\0") for start in starts
        )

    def _is_half_a_header(self) -> bool:
        fixed = self._read_at(0, _HEADER.size).ljust(_HEADER.size, b"\0")
        magic, _, _, uid_bytes = _HEADER.unpack(fixed)
        return bool(magic == _MAGIC and self.size < _HEADER.size + uid_bytes + _CHECK.size)


def _read_entry(encoded: bytes, check: int) -> LoggedEntry | None:
    if checksum(encoded) & _CHECK_MASK != check:
        return None
    try:
        entry: LoggedEntry = _decode(encoded)
    except (ValueError, RecursionError, msgspec.DecodeError):
        return None
    return entry
