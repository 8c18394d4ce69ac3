"""A shard's journal on disk, and the maintenance that it gets between requests."""

from __future__ import annotations

import errno
import logging
import time
from collections.abc import Iterator
from pathlib import Path

from replaymesh.engine import restore
from replaymesh.engine.checkpoints import Checkpoints
from replaymesh.engine.entry import Durable
from replaymesh.engine.state import ShardState
from replaymesh.engine.volume import SLOW_DISK
from replaymesh.model.budget import Budget
from replaymesh.model.config import BufferConfig
from replaymesh.model.inventory import Inventory
from replaymesh.model.volume_budget import segment_bytes
from replaymesh.protocol.messages import NO_LIMIT, Payload
from replaymesh_shard.storage.compaction import Compactor
from replaymesh_shard.storage.directory import Directory
from replaymesh_shard.storage.log import Log
from replaymesh_shard.storage.records import Header
from replaymesh_shard.storage.replay import Replay, explaining_failures
from replaymesh_shard.storage.segment_index import SegmentIndex
from replaymesh_shard.storage.values import Values

_MAX_RESERVE_BYTES = _MAX_PROBE_BYTES = 4 << 20
#: Appends are written at once past this, so that a full disk is noticed before many more come.
_MAX_GROUP_BYTES = 256 << 10
_MIN_UNSYNCED_LIMIT_BYTES = 32 << 20
_SPACE_CHECK_SECONDS = 0.1
_IDLE_SECONDS = 0.02
_SWEEP_SECONDS = 2.0
_SWEEP_SLOTS = 4096
_SLICE_SECONDS = 0.0002
#: A learner can overwrite values far faster than a disk takes them.
_OVERWRITE_BYTES_PER_SECOND = 16 << 20
_OVERWRITE_SLICE_BYTES = 1 << 20
_logger = logging.getLogger("replaymesh.storage")


class Storage:
    """Implements Journal. Use it from one thread, and run `restore` to its end first."""

    def __init__(
        self,
        directory: Path,
        uid: str,
        ordinal: int,
        budget: Budget,
        volume_bytes: int | None = None,
    ) -> None:
        #: Why writers should wait.
        self.problem: str | None = None
        self._directory = Directory(directory, Header(uid, ordinal))
        disk_bytes = min(self._directory.space()[0] or NO_LIMIT, volume_bytes or NO_LIMIT)
        self.segment_bytes = segment_bytes(disk_bytes, budget)
        # Pages that have yet to reach the disk count against a container's memory.
        self._max_unsynced_bytes = max(_MIN_UNSYNCED_LIMIT_BYTES, budget.transit_bytes)
        self.values = Values(directory / "values", self._max_unsynced_bytes)
        self._index = SegmentIndex()
        self._log = Log(self._directory, [])
        self._state: ShardState | None = None
        self._compactor: Compactor | None = None
        self._is_closed = False

        self._roll_at_bytes = 0
        self._free_bytes = NO_LIMIT
        self._is_full = False
        #: Why the last write was retracted, and its size. Smaller records may still succeed.
        self._refusal: tuple[OSError, int] | None = None
        self._largest_payload_bytes = 0
        self._space_checked_at_position = 0
        self._check_space_at = self._compact_at = 0.0
        #: The bytes logged, less copies, and the items held, at the last rewrite for lack of room.
        self._at_last_squeeze: tuple[int, int] | None = None
        self._sweep_began_at = 0.0
        self._unswept: list[str] = []
        self._save_overwrites_at = 0.0

    @property
    def bytes(self) -> int:
        """The size of the log."""
        return self._log.bytes

    @property
    def is_failing(self) -> bool:
        return self._log.write_error is not None

    def restore(
        self, state: ShardState, boot_config: BufferConfig, last: Inventory | None = None
    ) -> Iterator[float]:
        """Rebuild `state`, which must be new. Yields the fraction done about every 20 ms."""
        with explaining_failures(self._directory.path):
            replay = Replay(self._directory, state, self._index)
            yield from replay.run()
            restore.check_boot_config(state, boot_config)
            replay.drop_torn_tail()
            lacking = self.values.open(state)
            state.volume_id = self._directory.identify(is_new=not replay.segments)
        restore.count_losses(state, last)
        self._log = Log(self._directory, replay.segments)
        self._state, self._checkpoints = state, Checkpoints(state, self)
        self._compactor = Compactor(
            state, self._checkpoints, self._log, self._index, self.segment_bytes
        )
        state.volume = self.values
        self.values.start(self._log)
        self._roll()
        restore.drop_valueless(state, lacking, time.monotonic())
        restore.finish(state, boot_config, time.monotonic())
        self.flush()
        self._check_space()
        yield 1.0

    def append(self, entry: Durable, payload: Payload = b"") -> None:
        log = self._log
        log.append(entry, payload)
        self._index.note(entry, log.segments[-1].number)
        if log.appended - log.written > _MAX_GROUP_BYTES and log.write_error is None:
            self._largest_payload_bytes = max(self._largest_payload_bytes, len(payload))
            self.flush()

    def flush(self) -> bool:
        """Whether every entry would now survive the process being killed."""
        log = self._log
        if log.written == log.appended:
            return True
        if log.write_error is not None:
            return False  # `maintain` tries again.
        if (
            not log.write()
            or log.written - self._space_checked_at_position > self.segment_bytes // 8
        ):
            self._check_space()
        elif log.written - log.synced > self._max_unsynced_bytes:
            self._find_problem()
        return log.write_error is None

    def retract(self) -> None:
        error = self._log.write_error
        assert error is not None
        self._refusal = (error, min(self._log.retract(), _MAX_PROBE_BYTES))

    def maintain(self, now: float) -> bool:
        """Do a short slice of maintenance. Returns whether more is due at once."""
        state, compactor, log = self._state, self._compactor, self._log
        if state is None or compactor is None:
            return False
        had_sync_error = log.sync_error is not None
        log.sync_in_background(now)
        if had_sync_error and log.sync_error is None:
            # The kernel may have dropped the pages that it could not write.
            self._rewrite_log(compactor)
        if log.keeps_retired and log.sync_error is None:
            if self._free_bytes < 2 * self._headroom_bytes():
                log.release_retired(0)  # The rewrite cannot end without their room.
            elif log.segments[0].number > compactor.rewrite_through:
                log.release_retired(log.appended)
        if now >= self._check_space_at:
            self._check_space_at = now + _SPACE_CHECK_SECONDS
            self._probe()
            self._check_space()
            self._squeeze(state, compactor)
        elif self.problem:
            self._find_problem()
        self.values.maintain(now)
        if log.write_error is not None:
            return False
        if log.segments[-1].bytes >= self._roll_at_bytes:
            self._roll()
        has_more = self._save_priorities(state, now)
        if now >= self._save_overwrites_at:
            self._save_overwrites(state, now)
        if now >= self._compact_at:
            # Set first, so that a step that raises is not tried again after every request.
            self._compact_at = now + _IDLE_SECONDS
            if compactor.step(self._room_for_copies()):
                has_more, self._compact_at = True, 0.0
        return self.flush() and has_more

    def close(self) -> None:
        """Save all priorities and overwrites, sync, and give up the directory."""
        if self._is_closed:
            return
        self._is_closed = True
        if state := self._state:
            self.values.close()
            # Twice, as the first may only finish a sweep that was under way.
            for part in [*state.parts.values()] * 2:
                while self.flush() and not self._checkpoints.save_priorities(
                    part, 16 * _SWEEP_SLOTS
                ):
                    pass
            self._save_all_overwrites(state)
        self._state = None
        self._log.close()
        self._directory.release_reserve()
        self._directory.close()

    def _roll(self) -> None:
        self._log.begin_segment()
        self._checkpoints.begin_segment()
        # What opens a segment may be large, and must not be all that it holds.
        self._roll_at_bytes = max(self.segment_bytes, 4 * self._log.segments[-1].bytes)
        self._compact_at = 0.0

    def _save_priorities(self, state: ShardState, now: float) -> bool:
        if not self._unswept:
            if now < self._sweep_began_at + _SWEEP_SECONDS:
                return False
            self._sweep_began_at, self._unswept = now, list(state.parts)
        if self._free_bytes < self.segment_bytes:
            return False  # The last room is for compaction and for deliveries.
        # The later a sweep is, the longer its slices, so that a busy shard also finishes in time.
        lateness = (now - self._sweep_began_at) / _SWEEP_SECONDS
        until = time.perf_counter() + _SLICE_SECONDS * (1 + 100 * min(1.0, lateness) ** 2)
        while self._unswept and time.perf_counter() < until:
            part = state.parts.get(self._unswept[-1])  # None once it has been removed.
            if part is None or self._checkpoints.save_priorities(part, _SWEEP_SLOTS):
                self._unswept.pop()
        return bool(self._unswept)

    def _save_overwrites(self, state: ShardState, now: float) -> None:
        """Writers come first, so this stops well before they would have to wait."""
        log, saved = self._log, 0
        is_disk_busy = log.written - log.synced > self._max_unsynced_bytes // 2
        if self.problem or is_disk_busy or self._free_bytes < 2 * self._headroom_bytes():
            return
        for part in state.parts.values():
            if part.has_unsaved_overwrites:
                saved += self._checkpoints.save_overwrites(part, _OVERWRITE_SLICE_BYTES)
        self._save_overwrites_at = now + max(_IDLE_SECONDS, saved / _OVERWRITE_BYTES_PER_SECOND)

    def _save_all_overwrites(self, state: ShardState) -> None:
        log = self._log
        for part in state.parts.values():
            while part.has_unsaved_overwrites and self.flush() and not self._is_full:
                if log.segments[-1].bytes >= self._roll_at_bytes:
                    self._roll()
                self._checkpoints.save_overwrites(part, _OVERWRITE_SLICE_BYTES)
                if log.written - log.synced > self._max_unsynced_bytes:
                    log.sync()
            if part.has_unsaved_overwrites:
                _logger.error(
                    "table %r will start with older values of its mutable fields: %s",
                    *(part.name, self.problem),
                )

    # --- Room on the disk ---

    def _headroom_bytes(self) -> int:
        """Writers stop short of a full disk, by one more write and the copies that free a segment.

        A segment may hold the start of a span that ends in the next, so that takes up to two
        segments of copies. They can be larger than what they replace, by their items' states.
        """
        return 4 * self.segment_bytes + self._largest_payload_bytes

    def _room_for_copies(self) -> int:
        log = self._log
        if log.sync_error or log.written - log.synced > self._max_unsynced_bytes:
            return 0
        written_since = log.appended - self._space_checked_at_position
        return (self._free_bytes - written_since) // 2

    def _probe(self) -> None:
        """Writers are let in again only once a write like the retracted one would succeed."""
        # On a full disk, the probe itself would take the room that deliveries need.
        if self._refusal is not None and not self._is_full:
            size_bytes = self._refusal[1]
            error = self._log.probe(size_bytes)
            self._refusal = (error, size_bytes) if error else None

    def _check_space(self) -> None:
        log, directory = self._log, self._directory
        if log.write_error is not None:
            directory.release_reserve()
            log.write()
        disk_bytes, free_bytes = directory.space()
        self._free_bytes = free_bytes if disk_bytes else NO_LIMIT
        self.values.note_space(self._free_bytes + log.bytes)
        self._space_checked_at_position = log.written
        self._is_full = self._free_bytes < self._headroom_bytes()
        reserve_bytes = min(self.segment_bytes, _MAX_RESERVE_BYTES)
        # It is given up only when a write fails, or whoever is filling the disk would take it.
        if self._free_bytes > self._headroom_bytes() + reserve_bytes and not log.write_error:
            directory.hold_reserve(reserve_bytes)
        self._find_problem()

    def _find_problem(self) -> None:
        log, path = self._log, self._directory.path
        error = log.write_error or log.sync_error or (self._refusal and self._refusal[0])
        problem = None
        if self._is_full or (error and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)):
            problem = f"the disk of {path} is full: enlarge it, or lower the tables' capacity"
        elif error:
            problem = f"the log in {path} cannot be written: {error.strerror}"
        if problem != self.problem and not (problem is None and self.problem == SLOW_DISK):
            _logger.warning("%s", f"writers wait: {problem}" if problem else "writers may go on")
        if problem is None and log.written - log.synced > self._max_unsynced_bytes:
            problem = SLOW_DISK
        self.problem = problem

    def _squeeze(self, state: ShardState, compactor: Compactor) -> None:
        """Rewrite the log when the disk is nearly full, unless that has been tried in vain."""
        log = self._log
        if self._free_bytes > 2 * self._headroom_bytes() or log.write_error or log.is_deleting:
            return
        has_garbage = log.needed_bytes > 1.25 * compactor.live_bytes()
        if log.segments[0].number <= compactor.rewrite_through or not (
            self._is_full or has_garbage
        ):
            return
        logged = log.appended - compactor.copied_bytes
        items = sum(part.size for part in state.parts.values())
        if self._at_last_squeeze is not None:
            logged_then, items_then = self._at_last_squeeze
            if logged - logged_then < self.segment_bytes // 2 and items >= 0.95 * items_then:
                return
        if self._room_for_copies() > self.segment_bytes // 4:
            self._at_last_squeeze = (logged, items)
            self._rewrite_log(compactor)

    def _rewrite_log(self, compactor: Compactor) -> None:
        compactor.rewrite_through = self._log.segments[-1].number
        self._roll()
