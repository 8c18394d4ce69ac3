"""A shard's spilled values on disk: which files there are, and when one is deleted or rewritten.

A value's room is given up only once the log has durably recorded that its items have left, and
once every read that began before has ended.
"""

from __future__ import annotations

import errno
import functools
import logging
import math
import os
import time
from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from replaymesh.engine import memory
from replaymesh.engine.state import ShardState
from replaymesh.engine.volume import SLOW_DISK, AddressRange, Holes, Reading, holes_in
from replaymesh.model import _store, volume_budget
from replaymesh.protocol.messages import NO_LIMIT, Payload
from replaymesh_shard.storage import value_files
from replaymesh_shard.storage.directory import sync_path
from replaymesh_shard.storage.log import Log
from replaymesh_shard.storage.value_files import ValueFile
from replaymesh_shard.storage.value_reader import ValueReader
from replaymesh_shard.storage.value_writer import ValueWriter

#: Beyond this share of their room, files are rewritten even if that frees only a little.
_CROWDED_SHARE = 0.85
#: The least share of a file that must be dead for a rewrite: when crowded, and otherwise.
_DEAD_IF_CROWDED, _DEAD_OTHERWISE = 0.05, 0.5
#: Reviews take a twentieth of the shard's time at most.
_REVIEW_SECONDS, _URGENT_REVIEW_SECONDS, _PAUSES_PER_REVIEW = 0.1, 0.005, 20
_RETRY_SECONDS = 1.0
#: With files of this many times the shard's memory, a cache would cost more than its few hits save.
_CACHED_MULTIPLE = 4
#: More than the unsynced bytes can fill.
_UNSYNCED_FILES = 128
_logger = logging.getLogger("replaymesh.storage")


class _Doomed(NamedTuple):
    """A file to delete, once the log is durable up to a position and so many reads have ended."""

    path: str
    bytes: int
    position: int
    reads: int


class _Rewrite(NamedTuple):
    file: ValueFile
    live: Holes
    #: Of the log, when `live` was listed.
    position: int
    job: Future[tuple[ValueFile, int] | None] | None = None


class Values:
    """Implements Volume. Use it from one thread, and call `open` and `start` first."""

    def __init__(self, folder: Path, max_unsynced_bytes: int) -> None:
        self.size_bytes = NO_LIMIT
        self.index_bytes = 0
        self.write_problem: str | None = None
        #: Of all files, those that are about to be deleted too.
        self.bytes = 0
        self.reader = ValueReader()
        self._folder, self._max_unsynced_bytes = folder, max_unsynced_bytes
        #: Replaced and never changed, since readers hold on to it.
        self._files: dict[int, ValueFile] = {}
        self._sizes: Counter[int] = Counter()
        self._doomed: deque[_Doomed] = deque()
        self._deleting: deque[tuple[Future[None], int]] = deque()
        self._rewrite: _Rewrite | None = None
        self._threads = ThreadPoolExecutor(2, thread_name_prefix="replaymesh-free")
        self._room_bytes, self._can_free = NO_LIMIT, False
        self._write_error: OSError | None = None
        self._reviewed_at, self._review_seconds, self._retry_at = -math.inf, 0.0, 0.0
        #: By file: why its rewrite failed, and when to try again.
        self._unrewritten: dict[int, tuple[OSError, float]] = {}
        self._written_at_review = 0

    def read_problem(self, table: str) -> str | None:
        return self.reader.problem(table)

    def open(self, state: ShardState) -> list[AddressRange]:
        """Find the files of a replayed state. Returns the addresses that they lack."""
        self._state, wanted = state, self._live_bytes(state)
        listed = value_files.list_files(self._folder)
        last = max([*wanted, *(file.number for file in listed)], default=0)
        self._writer = ValueWriter(self._folder, last + 1)
        (self._folder / value_files.UNFINISHED).unlink(missing_ok=True)
        # The latest generation comes first. An earlier one is what a kill has left behind.
        for found in reversed(listed):
            size_bytes = os.stat(found.path).st_size
            self.bytes += size_bytes
            if found.number not in self._files and (file := value_files.read_extents(found)):
                self._files[file.number], self._sizes[file.number] = file, size_bytes
                self.index_bytes += file.index_bytes
            else:
                self._doomed.append(_Doomed(found.path, size_bytes, 1, 0))
        return [
            file.lacking(self._sizes[number])
            if (file := self._files.get(number))
            else value_files.whole_file(number)
            for number in sorted(wanted)
        ]

    def start(self, log: Log) -> None:
        self._log = log
        # The process that wrote them may have been killed before it synced the last ones.
        for number in sorted(self._files)[-2 * len(self._state.parts) - _UNSYNCED_FILES :]:
            self._threads.submit(sync_path, Path(self._files[number].path))

    def close(self) -> None:
        self._writer.close()
        self._threads.shutdown()

    # --- For the engine ---

    def append(self, table: str, values: Sequence[Payload]) -> int | None:
        writer = self._writer
        try:
            file = writer.file_for(table, volume_budget.value_file_bytes(self._limit_bytes()))
            if file.number not in self._files:
                self._files = self._files | {file.number: file}
            address: int | None = writer.append(table, values)
            self.bytes += writer.open[table].bytes - self._sizes[file.number]
            self._sizes[file.number] = writer.open[table].bytes
        except OSError as error:
            self._write_error, self._retry_at = error, time.monotonic() + _RETRY_SECONDS
            address = None
        self._find_problem()
        return address

    def read(self, reading: Reading) -> None:
        is_beyond_cache = self.bytes > _CACHED_MULTIPLE * self._state.budget.comfortable_bytes
        self.reader.read(reading, self._files, is_beyond_cache)

    # --- Maintenance ---

    def note_space(self, unused_bytes: int) -> None:
        """What the shard's files could take together, less the value files as they are."""
        self.size_bytes = min(NO_LIMIT, unused_bytes + self.bytes)

    def _limit_bytes(self) -> int:
        return memory.volume_bytes(self._state)

    def maintain(self, now: float) -> None:
        if not (self._files or self.bytes or self.write_problem):
            return
        self._writer.sync_in_background(now)
        if now >= self._retry_at:
            self._write_error = None
        self._follow_rewrite(now)
        self._delete_doomed()
        pause = _URGENT_REVIEW_SECONDS if self._is_crowded(self.bytes) else _REVIEW_SECONDS
        if now >= self._reviewed_at + max(pause, _PAUSES_PER_REVIEW * self._review_seconds):
            began_at = time.perf_counter()
            self._review(now)
            self._reviewed_at, self._review_seconds = now, time.perf_counter() - began_at
        self._find_problem()

    def _is_crowded(self, size_bytes: int) -> bool:
        return size_bytes > _CROWDED_SHARE * self._room_bytes

    def _find_problem(self) -> None:
        writer, problem = self._writer, None
        error = self._write_error or writer.sync_error
        if self._unrewritten and self.bytes > self._room_bytes and not self._can_free:
            error = error or next(iter(self._unrewritten.values()))[0]
        if error:
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            cause = "the disk is full" if is_full else error.strerror
            problem = f"the values in {self._folder} cannot be written: {cause}"
        if problem and problem != self.write_problem:
            _logger.warning("writers to tables that spill wait: %s", problem)
        # With nothing to free, a write goes ahead and evicts. Only a review can tell that.
        may_free = self._can_free or writer.written > self._written_at_review
        is_behind = self.bytes > self._room_bytes and may_free
        if is_behind or writer.written - writer.synced > self._max_unsynced_bytes:
            problem = problem or SLOW_DISK
        self.write_problem = problem

    @staticmethod
    def _live_bytes(state: ShardState) -> dict[int, int]:
        """By file. A value that several blocks hold counts several times."""
        live: dict[int, int] = {}
        for part in state.parts.values():
            if part.spilled_bytes:
                live |= _store.spilled_by_file(part.store)
        return live

    def _review(self, now: float) -> None:
        state, writer, live = self._state, self._writer, self._live_bytes(self._state)
        held = memory.held_bytes(state)
        self._room_bytes = volume_budget.room_for_files(self._limit_bytes(), state.budget, held)
        is_idle, self._written_at_review = writer.written == self._written_at_review, writer.written
        for table, target in list(writer.open.items()):
            if (is_idle and target.file.number not in live) or not target.is_intact():
                writer.finish(table)
        in_use = {target.file.number for target in writer.open.values()}
        in_use |= {self._rewrite.file.number} if self._rewrite else set()
        self._retire([n for n in self._files if n not in live and n not in in_use])

        self._unrewritten = {n: each for n, each in self._unrewritten.items() if now < each[1]}
        kept = self._sizes.total()
        is_crowded = self._is_crowded(kept)
        least_dead = _DEAD_IF_CROWDED if is_crowded else _DEAD_OTHERWISE
        shares = {
            number: (live[number] + file.index_bytes) / max(1, self._sizes[number])
            for number, file in self._files.items()
            if number not in in_use and number not in self._unrewritten
        }
        sparsest = min(shares, key=shares.__getitem__, default=None)
        can_rewrite = sparsest is not None and shares[sparsest] <= 1 - least_dead
        slack = 2 * volume_budget.value_file_bytes(self._limit_bytes())
        is_due = is_crowded or kept > 2 * sum(live.values()) + slack
        if can_rewrite and is_due and not self._rewrite:
            assert sparsest is not None
            self._plan_rewrite(self._files[sparsest])
        self._can_free = bool(self._rewrite or self._doomed or self._deleting)

    def _retire(self, numbers: list[int], successor: ValueFile | None = None) -> None:
        if not numbers:
            return
        files = dict(self._files)
        for number in numbers:
            file = files.pop(number)
            self.index_bytes -= file.index_bytes
            # A successor was begun only once the log had what it leaves out.
            position = 0 if successor else self._log.appended
            size_bytes = self._sizes.pop(number, 0)
            self._doomed.append(_Doomed(file.path, size_bytes, position, self.reader.begun))
        if successor:
            files[successor.number] = successor
            self.index_bytes += successor.index_bytes
        self._files = files

    def _is_durable(self, position: int) -> bool:
        if self._log.synced < position and self._is_crowded(self.bytes):
            self._log.sync_soon()
        return self._log.synced >= position

    def _delete_doomed(self) -> None:
        while self._deleting and self._deleting[0][0].done():
            job, size_bytes = self._deleting.popleft()
            self.bytes -= size_bytes
            if error := job.exception():
                _logger.error("a file of values that no item needs cannot be deleted: %s", error)
        while self._doomed:
            path, size_bytes, position, reads = self._doomed[0]
            if not (self._is_durable(position) and self.reader.have_ended(reads)):
                return
            self._doomed.popleft()
            delete = functools.partial(Path(path).unlink, missing_ok=True)
            self._deleting.append((self._threads.submit(delete), size_bytes))

    def _plan_rewrite(self, file: ValueFile) -> None:
        stores = [part.store for part in self._state.parts.values() if part.spilled_bytes]
        # One table's values are in a file.
        packed = b"".join([_store.values_in_file(store, file.number) for store in stores])
        self._rewrite = _Rewrite(file, holes_in(packed), self._log.appended)

    def _follow_rewrite(self, now: float) -> None:
        if self._rewrite is None:
            return
        file, live, position, job = self._rewrite
        if job is None:
            if self._is_durable(position):
                job = self._threads.submit(_rewrite_durably, file, live)
                self._rewrite = self._rewrite._replace(job=job)
            return
        if not job.done():
            return
        self._rewrite, self._reviewed_at = None, -math.inf
        try:
            rewritten = job.result()
        except OSError as error:
            # Reads will find out that it is gone, and drop its items. On a failing disk, `lexists`
            # alone would deny a file that is there.
            if isinstance(error, FileNotFoundError) and not os.path.lexists(file.path):
                self._retire([file.number])
                return
            self._unrewritten[file.number] = (error, now + 10 * _RETRY_SECONDS)
            _logger.error("%s cannot be rewritten without its dead values: %s", file.path, error)
            return
        self._retire([file.number], rewritten[0] if rewritten else None)
        if rewritten:
            self._sizes[file.number] = rewritten[1]
            self.bytes += rewritten[1]


def _rewrite_durably(file: ValueFile, live: Holes) -> tuple[ValueFile, int] | None:
    rewritten = value_files.rewrite(file, live)
    try:
        sync_path(Path(file.path).parent)
    except OSError:
        if rewritten:  # The old file stays in use, so nothing else would count or delete this one.
            os.unlink(rewritten[0].path)
        raise
    return rewritten
