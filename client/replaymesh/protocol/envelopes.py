"""A client's end of a relay: it wraps requests, and puts replies together from their pieces."""

from __future__ import annotations

import numpy as np

from replaymesh.model.errors import ProtocolError
from replaymesh.protocol import messages as m
from replaymesh.protocol import wire


def wrap(shard: int, request: m.Request) -> m.Forward:
    return m.Forward(shard, wire.encode_message(request))


class Assembly:
    """A reply whose payload comes in pieces, in order."""

    def __init__(self, reply: m.Reply, size_bytes: int, max_bytes: int) -> None:
        if size_bytes > max_bytes:
            raise ProtocolError(f"a reply is said to have {size_bytes} bytes")
        self.reply = reply
        self.payload = np.empty(size_bytes, np.uint8).data
        self._received = 0

    def add(self, offset: int, piece: m.Payload) -> bool:
        """Returns whether the payload is complete. A repeat is ignored, and a gap raises."""
        end = offset + len(piece)
        if offset > self._received or end > len(self.payload):
            raise ProtocolError("a piece of a reply is missing")
        if offset == self._received:
            self.payload[offset:end], self._received = piece, end
        return self._received == len(self.payload)
