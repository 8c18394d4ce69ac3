"""Appends records to segment files, and has a second thread sync and delete them."""

from __future__ import annotations

import dataclasses
import logging
import math
import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

from replaymesh.engine.entry import Durable
from replaymesh.protocol.messages import Payload
from replaymesh_shard.storage.directory import Directory
from replaymesh_shard.storage.records import encode_header, encode_record

SYNC_SECONDS = 0.5
#: So that the disk works while more is being written.
SYNC_BYTES = 8 << 20
_MAX_BUFFERS = 1024
_logger = logging.getLogger("replaymesh.storage")


def write_some(descriptor: int, buffers: list[Payload]) -> int:
    """Takes what it has written off the front of `buffers`, and returns its size."""
    written = count = os.writev(descriptor, buffers[:_MAX_BUFFERS])
    whole = 0
    while whole < len(buffers) and count >= len(buffers[whole]):
        count -= len(buffers[whole])
        whole += 1
    del buffers[:whole]
    if count:
        buffers[0] = memoryview(buffers[0])[count:]
    return written


@dataclasses.dataclass
class Segment:
    number: int
    #: With what has yet to be written.
    bytes: int = 0
    is_damaged: bool = False
    descriptor: int | None = None
    unwritten: list[Payload] = dataclasses.field(default_factory=list)


class Log:
    """Positions count the bytes appended by this process, over all segments."""

    def __init__(self, directory: Directory, segments: list[Segment]) -> None:
        #: Those that are still needed, oldest first. Records go to the last.
        self.segments = deque(segments)
        self.needed_bytes = sum(segment.bytes for segment in segments)
        self.appended = self.written = self.synced = 0
        self.write_error: OSError | None = None
        self.sync_error: OSError | None = None
        self._directory = directory
        self._unwritten: deque[Segment] = deque()
        self._descriptors: list[int] = []
        self._has_new_file = False
        #: The process that wrote these may have been killed before it synced them.
        self._inherited = [segment.number for segment in segments]
        #: Segments to delete, each once the log is durable up to a position.
        self._retired: deque[tuple[int, Segment]] = deque()
        #: None is deleted before the log is durable up to here. Infinite after a failed sync,
        #: which may have lost the copies that made them needless.
        self._keep_retired_until: float = 0
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="replaymesh-sync")
        self._sync: Future[None] | None = None
        self._sync_at = 0.0
        self._last_record_bytes = 0
        #: A file's descriptor, and the length to cut it back to before anything more is written.
        self._cut: tuple[int, int] | None = None

    @property
    def bytes(self) -> int:
        # Copied in one step, as the other thread takes from it.
        return self.needed_bytes + sum(segment.bytes for _, segment in self._retired.copy())

    @property
    def is_deleting(self) -> bool:
        return bool(self._retired)

    def begin_segment(self) -> None:
        segment = Segment(self.segments[-1].number + 1 if self.segments else 1)
        self.segments.append(segment)
        self._add(segment, encode_header(self._directory.owner), b"")

    def append(self, entry: Durable, payload: Payload) -> None:
        segment = self.segments[-1]
        self._add(segment, encode_record(segment.bytes, entry, payload), payload)

    def _add(self, segment: Segment, head: Payload, payload: Payload) -> None:
        if not segment.unwritten:
            self._unwritten.append(segment)
        segment.unwritten += (head, payload) if payload else (head,)
        size = self._last_record_bytes = len(head) + len(payload)
        segment.bytes += size
        self.needed_bytes += size
        self.appended += size

    def retract(self) -> int:
        """Drop the last record, which `write` has failed to finish. Returns its size."""
        segment, size = self.segments[-1], self._last_record_bytes
        unwritten = left = min(size, self.appended - self.written)
        while left > 0:
            left -= len(segment.unwritten.pop())
        if not segment.unwritten:
            self._unwritten.pop()
        segment.bytes -= size
        self.needed_bytes -= size
        self.appended -= unwritten
        # Until it is cut off, what was written of the record is a torn tail, which restores skip.
        if unwritten < size and segment.descriptor is not None:
            self._cut = (segment.descriptor, segment.bytes)
        return size

    def probe(self, size_bytes: int) -> OSError | None:
        """What keeps the log from taking a record of this size, if anything."""
        segment = self.segments[-1]
        if not self.write() or segment.descriptor is None:
            return self.write_error
        # Restores take zeros for a torn tail.
        self._cut, zeros = (segment.descriptor, segment.bytes), memoryview(bytes(size_bytes))
        try:
            while zeros:
                zeros = zeros[os.write(segment.descriptor, zeros) :]
        except OSError as error:
            return error
        finally:
            self.write()
        return None

    def write(self) -> bool:
        """Hand everything to the kernel. After a failure, a later call goes on from that byte."""
        try:
            if self._cut is not None:
                os.ftruncate(*self._cut)
                os.lseek(*self._cut, os.SEEK_SET)
                self._cut = None
            while self._unwritten:
                self._write_segment(self._unwritten[0])
                self._unwritten.popleft()
        except OSError as error:
            self.write_error = error
            return False
        self.write_error = None
        return True

    def _write_segment(self, segment: Segment) -> None:
        if segment.descriptor is None:
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            segment.descriptor = os.open(self._directory.segment(segment.number), flags, 0o660)
            self._descriptors.append(segment.descriptor)
            self._has_new_file = True
        while segment.unwritten:
            self.written += write_some(segment.descriptor, segment.unwritten)

    def retire_oldest(self) -> None:
        """The oldest segment holds nothing that the others, as appended so far, do not."""
        segment = self.segments.popleft()
        self.needed_bytes -= segment.bytes
        self._retired.append((self.appended, segment))

    @property
    def keeps_retired(self) -> bool:
        """Whether retired segments stay until `release_retired`."""
        return self._keep_retired_until == math.inf

    def release_retired(self, position: int) -> None:
        """They may go once the log is durable up to this position."""
        self._keep_retired_until = position

    def _can_delete(self, position: int) -> bool:
        return bool(self._retired) and position >= max(
            self._retired[0][0], self._keep_retired_until
        )

    def sync_soon(self) -> None:
        if self.sync_error is None:
            self._sync_at = 0.0

    def sync_in_background(self, now: float) -> None:
        """Take note of a sync that has ended, or start one if it is due."""
        if self._sync is not None:
            if self._sync.done():
                self._finish_sync()
            return
        unsynced = self.written - self.synced
        can_delete = self._can_delete(self.written)
        is_urgent = (unsynced >= SYNC_BYTES or can_delete) and self.sync_error is None
        if is_urgent or (now >= self._sync_at and (unsynced or can_delete or self.sync_error)):
            self._sync_at = now + SYNC_SECONDS
            self._start_sync()

    def sync(self) -> None:
        """Waits."""
        self.write()
        self._finish_sync()
        self._start_sync()
        self._finish_sync()

    def close(self) -> None:
        self.sync()
        self._thread.shutdown()
        for descriptor in self._descriptors:
            os.close(descriptor)

    def _start_sync(self) -> None:
        # Only the latest file can still be written to, so the sync closes the others.
        descriptors, self._descriptors = self._descriptors, self._descriptors[-1:]
        has_new_file, self._has_new_file = self._has_new_file, False
        self._sync = self._thread.submit(
            self._make_durable, self.written, descriptors, has_new_file
        )

    def _finish_sync(self) -> None:
        sync, self._sync = self._sync, None
        if sync is None:
            return
        try:
            sync.result()
        except OSError as error:
            if self.sync_error is None:
                _logger.error("the log in %s cannot be synced: %s", self._directory.path, error)
            self.sync_error, self._has_new_file = error, True
            self._keep_retired_until = math.inf
        else:
            self.sync_error = None

    def _make_durable(self, position: int, descriptors: list[int], has_new_file: bool) -> None:
        """Runs on the second thread."""
        try:
            for descriptor in descriptors:
                os.fsync(descriptor)
        finally:
            for descriptor in descriptors[:-1]:
                os.close(descriptor)
        while self._inherited:
            self._directory.sync(self._inherited.pop())
        if has_new_file:
            self._directory.sync()
        self.synced = position
        while self._can_delete(position):
            segment = self._retired[0][1]
            if segment.is_damaged:
                self._directory.set_aside(segment.number)
            else:
                self._directory.segment(segment.number).unlink(missing_ok=True)
            self._retired.popleft()
            # One by one: an old segment that outlived a later one would bring removed items back.
            self._directory.sync()
