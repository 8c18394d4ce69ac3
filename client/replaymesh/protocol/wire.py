"""Messages as bytes: a fixed header, the message in MessagePack, and its payload.

They make one ZeroMQ frame, or two if the payload is too large to be worth copying. The first four
bytes keep their meaning in every release, so that two that cannot talk can still say so.
On a socket, `cpp/sockets` frames messages and opens the usual ones. The rest come here.
"""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Sequence

import msgspec

from replaymesh.model.errors import ProtocolError
from replaymesh.protocol.messages import Payload, Reply, Request

VERSION = 1
ANY_SHARD = 0xFFFF
MAX_MESSAGE_BYTES = 16 << 20  # without its payload
SEPARATE_PAYLOAD_BYTES = 32 << 10

_MAGIC = b"RM"
#: Magic, version, the message's length, the call's number; then, in a request, the addressee.
_HEADER = struct.Struct("<2sHIQ")
_ADDRESSEE = struct.Struct("<H8s16s")
encode_message = msgspec.msgpack.Encoder().encode
#: These raise msgspec's own errors.
read_request = msgspec.msgpack.Decoder(Request).decode
read_reply = msgspec.msgpack.Decoder(Reply).decode


class IncompatibleVersion(ProtocolError):
    pass


class Received(msgspec.Struct):
    call: int
    ordinal: int
    uid_digest: bytes
    token_digest: bytes
    #: Still encoded, so that nothing is parsed before the token has been checked.
    message: memoryview
    payload: Payload


def uid_digest(uid: str) -> bytes:
    return hashlib.sha256(uid.encode()).digest()[:8]


def token_digest(token: str | None) -> bytes:
    return hashlib.sha256((token or "").encode(errors="surrogatepass")).digest()[:16]


def addressee(ordinal: int, uid: str, token: str | None) -> bytes:
    """The part of a request that is the same for a whole connection."""
    return _ADDRESSEE.pack(ordinal, uid_digest(uid), token_digest(token))


def _frames(call: int, to: bytes, message: bytes, payload: Payload) -> list[Payload]:
    header = _HEADER.pack(_MAGIC, VERSION, len(message), call)
    if len(payload) >= SEPARATE_PAYLOAD_BYTES:
        return [b"".join((header, to, message)), payload]
    return [b"".join((header, to, message, payload))]


def encode_request(call: int, to: bytes, request: Request, payload: Payload) -> list[Payload]:
    return _frames(call, to, encode_message(request), payload)


def encode_reply(call: int, reply: Reply, payload: Payload) -> list[Payload]:
    return _frames(call, b"", encode_message(reply), payload)


def _split(frames: Sequence[Payload], gap: int) -> tuple[int, memoryview, Payload]:
    first = memoryview(frames[0]) if frames else memoryview(b"")
    if len(first) < _HEADER.size or first[:2] != _MAGIC:
        raise ProtocolError("this is not a ReplayMesh message")
    _, version, length, call = _HEADER.unpack_from(first)
    if version != VERSION:
        raise IncompatibleVersion(
            f"the other side speaks version {version} of the ReplayMesh protocol and this side"
            f" version {VERSION}: install the same release on both"
        )
    start = _HEADER.size + gap
    end = start + length
    has_two_frames = len(frames) == 2 and end == len(first)
    if length > MAX_MESSAGE_BYTES or not (
        has_two_frames or (len(frames) == 1 and end <= len(first))
    ):
        raise ProtocolError("a message's length is wrong")
    return call, first[start:end], frames[1] if has_two_frames else first[end:]


def open_request(frames: Sequence[Payload]) -> Received:
    call, message, payload = _split(frames, _ADDRESSEE.size)
    ordinal, uid, token = _ADDRESSEE.unpack_from(frames[0], _HEADER.size)
    return Received(call, ordinal, uid, token, message, payload)


def decode_request(message: Payload) -> Request:
    try:
        request: Request = read_request(message)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise ProtocolError(f"a request cannot be read: {error}") from None
    return request


def decode_reply(frames: Sequence[Payload]) -> tuple[int, Reply, Payload]:
    call, message, payload = _split(frames, 0)
    return call, decode_enclosed(message), payload


def decode_enclosed(message: Payload) -> Reply:
    try:
        return read_reply(message)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise ProtocolError(f"a reply cannot be read: {error}") from None
