"""Reading a segment past the parts of it that the disk cannot give."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from typing import Any, cast

from replaymesh_shard.storage.records import Gap, Record, SegmentReader

_PAGE_BYTES = 4096
#: A disk may take many seconds to give up on each.
_MAX_UNREADABLE_PAGES = 16


def read_segment(file: io.BufferedReader) -> Iterator[Record | Gap]:
    """Takes unreadable pages for damage. Raises OSError if there are too many."""
    last_offset = -1
    try:
        for found in SegmentReader(file):
            last_offset = found.offset
            yield found
    except OSError:
        pages = _Pages(cast(io.RawIOBase, file.raw))
        for found in SegmentReader(io.BufferedReader(pages)):
            # A page that was read before may fail now, so a gap may begin at a known record.
            if isinstance(found, Gap) and found.offset + found.length > last_offset:
                # Zeros for unreadable pages are no torn tail.
                yield found._replace(is_torn=found.is_torn and not pages.unreadable)
            elif found.offset > last_offset:
                yield found


class _Pages(io.RawIOBase):
    """Reads a page at a time, and gives zeros for one that fails."""

    def __init__(self, file: io.RawIOBase) -> None:
        self.unreadable: set[int] = set()
        self._file = file

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int | None:
        page, skipped = divmod(position := self._file.tell(), _PAGE_BYTES)
        view = memoryview(buffer)[: _PAGE_BYTES - skipped]
        if page not in self.unreadable:
            try:
                return self._file.readinto(view)
            except OSError:
                if len(self.unreadable) == _MAX_UNREADABLE_PAGES:
                    raise
                self.unreadable.add(page)
        view[:] = bytes(len(view))
        self._file.seek(position + len(view))
        return len(view)
