"""Reads spilled values on other threads, and notices when that fails or stalls."""

from __future__ import annotations

import logging
import queue
import threading
import time
from collections.abc import Callable

from replaymesh.engine.volume import Reading
from replaymesh_shard.storage.value_files import ValueFile, fill

#: Each asks for all of a message's values at once, so a few keep any disk busy.
_THREADS = 4
#: A read has stalled once it has taken this long, and as long as its bytes take at the lowest rate.
_STALL_SECONDS, _LOWEST_BYTES_PER_SECOND = 10.0, 2e6
#: After a read has failed, its table gives no items for this long.
_ERROR_SECONDS = 1.0
_COMPLAINT_SECONDS = 10.0
_logger = logging.getLogger("replaymesh.storage")


class ValueReader:
    def __init__(self) -> None:
        #: Called on another thread when a reading is done.
        self.on_done: Callable[[], None] = lambda: None
        #: How many readings have been begun.
        self.begun = 0
        #: By number: those that have not ended, with when they count as stalled.
        self._deadlines: dict[int, float] = {}
        self._queue: queue.SimpleQueue[tuple[int, Reading, dict[int, ValueFile], bool]]
        self._queue = queue.SimpleQueue()
        #: By table: the last error, and until when it stands.
        self._errors: dict[str, tuple[str, float]] = {}
        self._complain_at = 0.0

    def problem(self, table: str) -> str | None:
        now, (error, until) = time.monotonic(), self._errors.get(table, ("", 0.0))
        if now < until:
            return error
        if self._deadlines and now > min(self._deadlines.copy().values(), default=now):
            return f"a read from its volume has taken more than {_STALL_SECONDS:g} s"
        return None

    def have_ended(self, count: int) -> bool:
        """Whether the first `count` readings have."""
        return min(self._deadlines.copy(), default=count) >= count

    def read(self, reading: Reading, files: dict[int, ValueFile], bypasses_cache: bool) -> None:
        if not self.begun:
            # Daemons, since one may wait for a dead disk for ever.
            for _ in range(_THREADS):
                threading.Thread(target=self._work, name="replaymesh-read", daemon=True).start()
        self._deadlines[self.begun] = float("inf")
        self._queue.put((self.begun, reading, files, bypasses_cache))
        self.begun += 1

    def _work(self) -> None:
        while True:
            self._read(*self._queue.get())
            self.on_done()

    def _read(
        self, number: int, reading: Reading, files: dict[int, ValueFile], bypasses_cache: bool
    ) -> None:
        seconds = _STALL_SECONDS + len(reading.message) / _LOWEST_BYTES_PER_SECOND
        self._deadlines[number] = time.monotonic() + seconds
        try:
            fill(reading, files, bypasses_cache)
        except Exception as error:
            reading.error = f"reading its volume failed: {error!r}"
        if reading.error:
            now = time.monotonic()
            self._errors[reading.table] = (reading.error, now + _ERROR_SECONDS)
            if now >= self._complain_at:
                self._complain_at = now + _COMPLAINT_SECONDS
                _logger.error("%s", reading.error)
        del self._deadlines[number]
        reading.is_done = True
