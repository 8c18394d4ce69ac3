"""Reads every item of a table once, for `scan`, `steps` and `save`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from replaymesh.model import _store
from replaymesh.model.batch import Batch
from replaymesh.model.errors import Error
from replaymesh.model.layout import TableLayout
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Call, Wait
from replaymesh.session.admin import await_steady, size_and_scale
from replaymesh.session.sampler import Fields
from replaymesh.session.table_handle import TableHandle

_MIN_PIECES = 64
_RESIZED = "the buffer was resized meanwhile, so items could be missed: start again"


class Piece(NamedTuple):
    """A write batch that stands alone."""

    batch: m.Payload
    provenance: bytes
    items: int


class Scanner:
    """Goes through the items that exist when it starts, as batches or as pieces."""

    def __init__(self, table: TableHandle, wait: Wait) -> None:
        self._table, self._session = table, table.session
        self._sizes = {s: status.size for s, status in await_steady(table, wait).items()}
        self._shard_count, self._epoch = self._session.config.shards, self._session.config.epoch
        self._moves = self._count_moves(wait)
        self.layout: TableLayout | None = table.find_layout(wait)
        self.table_size, self._scale = size_and_scale(table, wait)
        self._seen = dict.fromkeys(self._sizes, 0)
        #: By shard: the ages, and for pieces the stream places, that are left.
        self._ranges: dict[int, tuple[int, int]] = {}
        self._streams: dict[int, bytes] = {}
        calls = self._session.ask_all(counting_scan(table, 0, 0), wait) if self.layout else {}
        if self._was_resized(wait):
            raise Error(_RESIZED)
        for shard, call in calls.items():
            if call.answer.count:
                self._ranges[shard] = (0, call.answer.end)
            if call.answer.held is not None:
                self._sizes[shard], self._streams[shard] = call.answer.held, _store.ALL_STREAMS
        #: How many there are. Fewer come if some leave meanwhile.
        self.total = sum(self._sizes.values())

    def extend(self, wait: Wait) -> None:
        """Before anything is read: also take in the items that have come since the start."""
        if self.layout is None:
            self.layout = self._table.find_layout(wait)
        if self.layout is None:
            return
        scans = {
            shard: (counting_scan(self._table, self._ranges.get(shard, (0, 0))[1], 0), b"")
            for shard in self._sizes
        }
        for shard, call in self._session.ask_each(scans, wait).items():
            if call.answer.held:
                self._ranges[shard], self._streams[shard] = (0, call.answer.end), _store.ALL_STREAMS
                self._sizes[shard] += call.answer.held
                self.total += call.answer.held

    def batches(
        self, size: int, fields: Fields, timeout: float | None, decodes: bool = True
    ) -> Iterator[Batch]:
        """Oldest first within each shard. It takes the session's lock itself, for each batch."""
        if self.layout is None:
            return iter(())
        projection = self.layout.project(fields, decodes)

        def next_batch() -> Batch | None:
            with self._session.lock:
                found = self._next_by_age(
                    projection.columns, size, self._session.begin_wait(timeout)
                )
            self._session.notices.issue()  # such as of items that were dropped as damaged
            if found is None:
                return None
            replies = _store.Replies(projection.store, [found[0]], [self._scale], b"")
            return projection.finish(replies.next_batch(found[1]), 0.0, self.table_size)

        return iter(next_batch, None)

    def streaming_shards(self) -> list[int]:
        """Those that can give their items stream by stream: all but shards of release 0.1.0."""
        return list(self._streams)

    def next_piece_of(self, shard: int, wait: Wait) -> Piece | None:
        """In order of stream and position, from one of `streaming_shards`."""
        while (streams := self._streams.get(shard)) and shard in self._ranges:
            call = self._scan(shard, None, m.MAX_ROWS, streams, wait)
            if call.answer.streams is None:
                raise Error("a shard has lost its items or was downgraded meanwhile: start again")
            self._streams[shard] = call.answer.streams
            if call.answer.count:
                return Piece(call.reply_payload, call.answer.provenance, call.answer.count)
        self._streams.pop(shard, None)
        self._ranges.pop(shard, None)
        return None

    def next_piece(self, wait: Wait) -> Piece | None:
        """Shard by shard and stream by stream, so that a piece continues the one before."""
        for shard in self.streaming_shards():
            if (piece := self.next_piece_of(shard, wait)) is not None:
                return piece
        # Shards of release 0.1.0 give no arrivals, so the order of their pieces must tell of age.
        count = 1 + self.total // _MIN_PIECES if len(self._ranges) > 1 else m.MAX_ROWS
        found = self._next_by_age(None, min(count, m.MAX_ROWS), wait)
        return None if found is None else Piece(found[0], b"", found[1])

    def _next_by_age(
        self, columns: bytes | None, count: int, wait: Wait
    ) -> tuple[m.Payload, int] | None:
        """An excerpt, or for no columns a write batch, and its item count. None at the end."""
        while self._ranges:
            # The shard that is least far along, so that the order is roughly that of age.
            shard = min(self._ranges, key=lambda s: self._seen[s] / max(1, self._sizes[s]))
            call = self._scan(shard, columns, count, b"", wait)
            if not call.answer.count:
                del self._ranges[shard]
                continue
            self._ranges[shard] = (call.answer.begin, call.answer.end)
            self._seen[shard] += call.answer.count
            return call.reply_payload, call.answer.count
        return None

    def _scan(
        self, shard: int, columns: bytes | None, count: int, streams: bytes, wait: Wait
    ) -> Call:
        assert self.layout is not None
        table, ages = self._table.name, self._ranges[shard]
        scan = m.Scan(table, self.layout.fingerprint, columns, *ages, count, streams, narrows=True)
        call = self._session.ask_each({shard: (scan, b"")}, wait).get(shard)
        is_disturbed = call is None or call.status is None or call.status.is_moving
        if is_disturbed or call is None or self._was_resized(wait):
            raise Error(_RESIZED)
        return call

    def _was_resized(self, wait: Wait) -> bool:
        """After a resize there and back, only the counts of moved items show it."""
        config = self._session.config
        if config.shards != self._shard_count:
            return True
        if config.epoch != self._epoch and self._count_moves(wait) != self._moves:
            return True
        self._epoch = config.epoch
        return False

    def _count_moves(self, wait: Wait) -> dict[int, tuple[int, int]]:
        calls = self._session.ask_all(m.Inspect(), wait).items()
        parts = {shard: call.answer.report.tables.get(self._table.name) for shard, call in calls}
        return {
            shard: (part.moved_in, part.moved_out)
            for shard, part in parts.items()
            if part and (part.moved_in or part.moved_out)
        }


def counting_scan(table: TableHandle, begin: int, end: int) -> m.Scan:
    """Its answer has `held`, unless the shard is of release 0.1.0. The layout must be known."""
    assert table.layout is not None
    return m.Scan(table.name, table.layout.fingerprint, b"", begin, end, 1, counts=True)
