"""Keeps the log short: empties its oldest segment, a slice at a time, and retires it.

Only the oldest may go, because a segment's removals concern the items of those before it.
"""

from __future__ import annotations

import dataclasses
import weakref

from replaymesh.engine.checkpoints import Checkpoints, CopyPass, ValueKey
from replaymesh.engine.part import TablePart
from replaymesh.engine.state import ShardState
from replaymesh_shard.storage.log import Log
from replaymesh_shard.storage.segment_index import SegmentIndex, Span

#: Copying starts when the log is this many times its live data. Everything may have to be copied
#: before a byte is freed, and at this pace the log grows by a quarter of the live data meanwhile.
_GROWTH = 1.75
_BYTES_COPIED_PER_BYTE_LOGGED = 4
_SLICE_BYTES = 128 << 10
#: Every start adds a segment, so even empty ones must count for something.
_BYTES_PER_SEGMENT = 16 << 10


@dataclasses.dataclass
class _CopyCost:
    """What a table's recent copies took. Each repeats steps, so it can be more than in memory."""

    bytes: float = 0.0
    #: Of the same items. A cost for each item would be far off once the items' size has changed.
    bytes_in_memory: float = 0.0


class Compactor:
    def __init__(
        self,
        state: ShardState,
        checkpoints: Checkpoints,
        log: Log,
        index: SegmentIndex,
        segment_bytes: int,
    ) -> None:
        #: Segments up to this number are emptied however little that frees.
        self.rewrite_through = max((s.number for s in log.segments if s.is_damaged), default=0)
        self.copied_bytes = 0
        self._state = state
        self._checkpoints = checkpoints
        self._log = log
        self._index = index
        self._segment_bytes = segment_bytes
        self._max_slice_bytes = max(_SLICE_BYTES, min(segment_bytes, state.budget.transit_bytes))
        self._costs: weakref.WeakKeyDictionary[TablePart, _CopyCost] = weakref.WeakKeyDictionary()
        self._pass: CopyPass | None = None
        self._seen_position = 0

    def live_bytes(self) -> float:
        """About what the log would take if it were written anew."""
        total = float(self._state.topics.bytes + self._state.chunks.bytes)
        for part in self._state.parts.values():
            cost = self._costs.get(part)
            factor = cost.bytes / cost.bytes_in_memory if cost and cost.bytes_in_memory else 1.0
            total += part.bytes * max(1.0, factor) if part.size else 0
        return total

    def step(self, room_bytes: int) -> bool:
        """Do one slice that writes about `room_bytes` at most. Returns whether it did anything."""
        log = self._log
        logged, self._seen_position = log.appended - self._seen_position, log.appended
        if len(log.segments) < 2:
            return False
        oldest = log.segments[0]
        if found := self._index.first_span(oldest.number):
            table, span = found
            if not self._has_live_items(table, span):
                self._index.forget(table, span)
                return True
            if room_bytes < _SLICE_BYTES or not self._is_due():
                return False
            self._copy(table, span, logged * _BYTES_COPIED_PER_BYTE_LOGGED, room_bytes)
        elif names := self._index.topics_in(oldest.number):
            sizes = [len(self._checkpoints.value_of(name)) for name in names]
            if room_bytes < sizes[0] or not (sum(sizes) < oldest.bytes // 8 or self._is_due()):
                return False
            self._copy_topics(names)
        else:
            log.retire_oldest()
        self.copied_bytes += log.appended - self._seen_position
        self._seen_position = log.appended
        return True

    def _is_due(self) -> bool:
        log = self._log
        size = log.needed_bytes + _BYTES_PER_SEGMENT * len(log.segments)
        return (
            log.segments[0].number <= self.rewrite_through
            or size > _GROWTH * self.live_bytes() + 1.25 * self._segment_bytes
        )

    def _has_live_items(self, table: str, span: Span) -> bool:
        part = self._state.parts.get(table)
        return bool(part and part.layout and part.store.has_any(span.begin, span.end))

    def _copy(self, table: str, span: Span, wanted_bytes: int, room_bytes: int) -> None:
        copy = self._pass
        if copy is None or (copy.table, copy.begin, copy.end) != (table, span.begin, span.end):
            copy = CopyPass(table, span.begin, span.end, self._log.segments[-1].number)
        max_bytes = min(self._max_slice_bytes, room_bytes)
        items, size = self._checkpoints.copy_items(copy, max(_SLICE_BYTES, wanted_bytes), max_bytes)
        self._pass = copy if copy.streams else None
        part = self._state.parts[table]
        cost = self._costs.setdefault(part, _CopyCost())
        cost.bytes = 0.98 * cost.bytes + size
        cost.bytes_in_memory = 0.98 * cost.bytes_in_memory + items * part.bytes / max(1, part.size)

    def _copy_topics(self, names: list[ValueKey]) -> None:
        until = self._log.appended + _SLICE_BYTES
        for name in names[:64]:
            self._checkpoints.copy_topic(name)
            if self._log.appended >= until:
                return
