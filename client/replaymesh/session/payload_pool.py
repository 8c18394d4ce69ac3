"""Memory for large payloads that is used again, since fresh pages cost more than filling them."""

from __future__ import annotations

import weakref

import numpy as np
from numpy.typing import NDArray

from replaymesh.protocol.messages import Payload

_MIN_BYTES = 128 << 10
#: The pool has at most so many buffers of this size, of which only the touched pages are resident.
_BUFFER_BYTES, _MAX_BUFFERS = 9 << 20, 3
_Bytes = NDArray[np.uint8]


class PayloadPool:
    """It needs the session's lock."""

    def __init__(self) -> None:
        #: Each buffer, and the view of it that lives as long as anything can read its payload.
        self._buffers: list[tuple[_Bytes, weakref.ref[_Bytes]]] = []

    def join(self, head: bytes, rest: Payload) -> Payload:
        size = len(head) + len(rest)
        place = next(
            (n for n, (_, lent) in enumerate(self._buffers) if lent() is None), len(self._buffers)
        )
        if not _MIN_BYTES <= size <= _BUFFER_BYTES or place == _MAX_BUFFERS:
            return head + rest
        is_new = place == len(self._buffers)
        buffer = np.empty(_BUFFER_BYTES, np.uint8) if is_new else self._buffers[place][0]
        view = buffer[:size]
        self._buffers[place : place + 1] = [(buffer, weakref.ref(view))]
        payload = view.data
        payload[: len(head)], payload[len(head) :] = head, rest
        return payload
