"""An object as a file to write, which appears only once it is whole."""

from __future__ import annotations

import contextlib
import io
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, BinaryIO, cast

from replaymesh._objects.calls import StoreError
from replaymesh._objects.store import MAX_PARTS, PART_BYTES, Store
from replaymesh._objects.url import Url

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_PIECE_BYTES, _QUEUED_PIECES = 1 << 20, 4
#: How long a failed upload waits for the store to drop its parts.
_ABORT_SECONDS = 5.0


@contextlib.contextmanager
def uploading(store: Store, url: Url) -> Iterator[BinaryIO]:
    upload = _Upload(store, url)
    try:
        yield cast(BinaryIO, upload)
        upload.finish()
    finally:
        upload.abandon()


class _Upload(io.RawIOBase):
    """obstore's own file object cannot abort, so this one feeds an iterator to `put`."""

    def __init__(self, store: Store, url: Url) -> None:
        self._size, self._piece = 0, bytearray()
        #: An empty piece ends the object.
        self._queue: deque[bytes] = deque()
        self._is_abandoned = False
        self._call = store.write(url, iter(self._next_piece, b""))
        self._call.start()

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, data: ReadableBuffer) -> int:
        view = memoryview(data).cast("B")
        self._size += len(view)
        if self._size > PART_BYTES * MAX_PARTS:
            raise StoreError(
                f"an object may have at most {PART_BYTES * MAX_PARTS >> 30} GiB: use a file"
            )
        for begin in range(0, len(view), _PIECE_BYTES):
            self._piece += view[begin : begin + _PIECE_BYTES]
            if len(self._piece) >= _PIECE_BYTES:
                self._send_piece()
        return len(view)

    def _send_piece(self) -> None:
        self._call.wait(lambda: len(self._queue) < _QUEUED_PIECES)
        if self._call.has_ended:
            self._call.result()
        with self._call.changed:
            self._queue.append(bytes(self._piece))
            self._piece.clear()
            self._call.changed.notify_all()

    def _next_piece(self) -> bytes:
        """On the call's thread."""
        with self._call.changed:
            self._call.changed.wait_for(lambda: self._queue or self._is_abandoned)
            if self._is_abandoned:
                raise StoreError("the upload was given up")
            self._call.changed.notify_all()
            return self._queue.popleft()

    def finish(self) -> None:
        if self._piece:
            self._send_piece()
        self._send_piece()
        self._call.result()

    def abandon(self) -> None:
        """Does nothing once it has finished."""
        with self._call.changed:
            self._is_abandoned = True
            self._call.changed.notify_all()
        self._call.wait(seconds=_ABORT_SECONDS)
