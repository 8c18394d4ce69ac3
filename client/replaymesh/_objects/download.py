"""An object as a file to read, which shows one version of it or fails."""

from __future__ import annotations

import io
import os
from typing import TYPE_CHECKING

from replaymesh._objects.calls import Call, StoreError
from replaymesh._objects.store import Store, Version
from replaymesh._objects.url import Url

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

#: A range doubles, up to the larger size, while the reader goes straight on.
_FIRST_BYTES, _MOST_BYTES = 256 << 10, 8 << 20


class Download(io.RawIOBase):
    def __init__(self, store: Store, url: Url) -> None:
        self._store, self._url = store, url
        self.version = store.version(url)
        self._position = self._begin = 0
        self._held = memoryview(b"")
        #: For the range after the one that is held.
        self._ahead: Call[tuple[Version, memoryview]] | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.version.size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: WriteableBuffer) -> int:
        """Fills it, unless the object ends first."""
        target = memoryview(buffer).cast("B")[: max(0, self.version.size - self._position)]
        done = 0
        while done < len(target):
            if not 0 <= self._position - self._begin < len(self._held):
                self._fetch(len(target) - done)
            piece = self._held[self._position - self._begin :][: len(target) - done]
            target[done : done + len(piece)] = piece
            done, self._position = done + len(piece), self._position + len(piece)
        return done

    def _fetch(self, wanted: int) -> None:
        goes_on = self._position == self._begin + len(self._held)
        size = min(_MOST_BYTES, max(_FIRST_BYTES, wanted, 2 * len(self._held) * goes_on))
        call = self._ahead if goes_on and self._ahead else self._ask(self._position, size)
        self._held, self._ahead = memoryview(b""), None
        version, held = call.result()
        if version != self.version or not held:
            raise StoreError("it was replaced while it was read")
        self._begin, self._held = self._position, held
        if goes_on and size == _MOST_BYTES and self._begin + len(held) < version.size:
            self._ahead = self._ask(self._begin + len(held), size)

    def _ask(self, begin: int, size: int) -> Call[tuple[Version, memoryview]]:
        return self._store.read(self._url, begin, min(begin + size, self.version.size))

    def close(self) -> None:
        self._held, self._ahead = memoryview(b""), None
        super().close()
