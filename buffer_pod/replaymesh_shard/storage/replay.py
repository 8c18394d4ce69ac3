"""Replays a directory's segments, and makes the best of those that are damaged."""

from __future__ import annotations

import contextlib
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from replaymesh.engine import journal as j
from replaymesh.engine import restore, status
from replaymesh.engine.machine import new_state
from replaymesh.engine.state import ShardState
from replaymesh.model import _store
from replaymesh.model.budget import UNLIMITED
from replaymesh.model.config import BufferConfig
from replaymesh.model.errors import InvalidInput, ProtocolError
from replaymesh.model.inventory import Inventory
from replaymesh_shard.storage.bad_sectors import read_segment
from replaymesh_shard.storage.directory import Directory, UnusableDirectory
from replaymesh_shard.storage.log import Segment
from replaymesh_shard.storage.records import Gap, Header, Record, SegmentReader
from replaymesh_shard.storage.segment_index import SegmentIndex

_YIELD_SECONDS = 0.02
_logger = logging.getLogger("replaymesh.storage")


def read_inventory(path: Path, boot_config: BufferConfig, ordinal: int) -> Inventory:
    """What a shard would start with, were its memory unlimited. No file is changed."""
    state = new_state(boot_config, ordinal, UNLIMITED, unix_time=time.time(), seed=0)
    directory = Directory(path, Header(boot_config.uid, ordinal), only_reads=True)
    with contextlib.closing(directory), explaining_failures(path):
        for _ in Replay(directory, state, SegmentIndex()).run():
            pass
        restore.check_boot_config(state, boot_config)
    return msgspec.structs.replace(status.inventory(state), budget_bytes=0)


@contextlib.contextmanager
def explaining_failures(path: Path) -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        raise UnusableDirectory(
            f"{path} holds data that does not suit these tables: {error}"
        ) from None
    except OSError as error:
        raise UnusableDirectory(f"{path} cannot be restored: {error}") from None


class Replay:
    def __init__(self, directory: Directory, state: ShardState, index: SegmentIndex) -> None:
        self.segments = [
            Segment(number, directory.segment(number).stat().st_size)
            for number in directory.segments()
        ]
        self._directory = directory
        self._state = state
        self._index = index
        self._torn_at: int | None = None
        self._has_borrowed_schemas = False
        #: The config that came with borrowed schemas, and the epoch that the replay has reached.
        self._later_config: BufferConfig | None = None
        self._epoch = 0

    def run(self) -> Iterator[float]:
        """Yields the fraction that is done, every so often. It changes no file."""
        total, done = max(1, sum(segment.bytes for segment in self.segments)), 0
        yield_at = 0.0
        for index, segment in enumerate(self.segments):
            if index and segment.number != self.segments[index - 1].number + 1:
                _logger.error(
                    "the log lacks the segment before %s: its items and removals are lost",
                    self._directory.segment(segment.number),
                )
            for offset in self._replay_segment(segment):
                if time.monotonic() >= yield_at:
                    yield (done + offset) / total
                    yield_at = time.monotonic() + _YIELD_SECONDS
            done += segment.bytes

    def drop_torn_tail(self) -> None:
        """Nothing in it was acknowledged, unless the whole machine went down."""
        if not self.segments or self.segments[-1].is_damaged:
            return
        last = self.segments[-1]
        path = self._directory.segment(last.number)
        if self._torn_at is not None:
            _logger.info("%s ends in a torn record of %d bytes", path, last.bytes - self._torn_at)
            os.truncate(path, self._torn_at)
            last.bytes = self._torn_at

    def _replay_segment(self, segment: Segment) -> Iterator[int]:
        path = self._directory.segment(segment.number)
        faults, first_fault = 0, ""
        with path.open("rb") as file:
            try:
                for found in read_segment(file):
                    if fault := self._replay(segment, found):
                        faults += 1
                        first_fault = first_fault or f"at byte {found.offset}, {fault}"
                    yield found.offset
            except OSError as error:
                faults, first_fault = faults + 1, f"the rest cannot be read: {error}"
        if faults:
            segment.is_damaged = True
            _logger.error(
                "%s is damaged (%s), and %d of its records are skipped. It will be set aside",
                *(path, first_fault, faults),
            )

    def _replay(self, segment: Segment, found: Record | Gap) -> str | None:
        """Returns what is wrong, if anything."""
        if isinstance(found, Gap):
            if found.is_torn and segment is self.segments[-1]:
                self._torn_at = found.offset
                return None
            self._borrow_schemas()
            restore.skip(self._state, None)
            return f"{found.length} bytes make no record"
        if self._is_of_removed_table(found):
            return None
        try:
            if type(found.entry) is j.Began:
                self._check_owner(found.entry)
            if isinstance(found.entry, j.Began | j.Configured):
                self._epoch = BufferConfig.from_json(found.entry.config).epoch
            if found.payload is None:
                raise ProtocolError("a checksum is wrong")
            entry = restore.upgrade(self._state, found.entry)
            restore.replay(self._state, entry, found.payload, time.monotonic())
        except (InvalidInput, ProtocolError) as error:
            restore.skip(self._state, found.entry)
            return str(error)
        self._index.note(entry, segment.number)
        return None

    def _is_of_removed_table(self, record: Record) -> bool:
        """A later table of its name would take its items, and read them by its own fields."""
        removed = self._later_config.removed_since(self._epoch) if self._later_config else ()
        return getattr(record.entry, "table", None) in removed

    def _check_owner(self, began: j.Began) -> None:
        """A file whose header is damaged has not been checked yet."""
        uid = BufferConfig.from_json(began.config).uid
        self._directory.check_owner(Header(uid, began.next_id >> _store.ID_COUNTER_BITS))

    def _borrow_schemas(self) -> None:
        """A lost record may have brought a table or a schema, which later segments repeat."""
        if self._has_borrowed_schemas:
            return
        self._has_borrowed_schemas = True
        for segment in reversed(self.segments):
            with (
                contextlib.suppress(OSError, InvalidInput, ProtocolError),
                self._directory.segment(segment.number).open("rb") as file,
            ):
                first = next(iter(SegmentReader(file)), None)
                if isinstance(first, Record) and isinstance(first.entry, j.Began):
                    self._check_owner(first.entry)
                    restore.replay(self._state, first.entry, b"", 0.0)
                    self._later_config = BufferConfig.from_json(first.entry.config)
                    return
