"""Reads every item of a table once, for `scan` and `save`."""

from __future__ import annotations

from collections.abc import Iterator

from replaymesh.model import _store
from replaymesh.model.batch import Batch
from replaymesh.model.errors import Error
from replaymesh.model.layout import TableLayout
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Wait
from replaymesh.session.admin import ask_all, await_steady, size_and_scale
from replaymesh.session.sampler import Fields
from replaymesh.session.table_handle import TableHandle


class Scanner:
    """Goes through the items that exist when it starts, oldest first within each shard."""

    def __init__(self, table: TableHandle, wait: Wait) -> None:
        self._table, self._session = table, table.session
        self._sizes = {s: status.size for s, status in await_steady(table, wait).items()}
        self._shard_count = self._session.config.shards
        self.layout: TableLayout | None = table.find_layout(wait)
        self.table_size, self._scale = size_and_scale(table, wait)
        self._seen = dict.fromkeys(self._sizes, 0)
        self._ranges: dict[int, tuple[int, int]] = {}
        if self.layout is not None:
            first = m.Scan(table.name, self.layout.fingerprint, b"", 0, 0, 1)
            calls = ask_all(table, first, wait)
            self._ranges = {
                s: (0, call.answer.end) for s, call in calls.items() if call.answer.count
            }

    def batches(self, size: int, fields: Fields, timeout: float | None) -> Iterator[Batch]:
        """This one takes the session's lock itself, for each batch."""
        if self.layout is None:
            return iter(())
        projection = self.layout.project(fields)

        def next_batch() -> Batch | None:
            with self._session.lock:
                found = self.next(projection.columns, size, self._session.begin_wait(timeout))
            if found is None:
                return None
            replies = _store.Replies(projection.store, [found[0]], [self._scale], b"")
            return projection.finish(replies.next_batch(found[1]), 0.0, self.table_size)

        return iter(next_batch, None)

    def next(self, columns: bytes | None, count: int, wait: Wait) -> tuple[m.Payload, int] | None:
        """An excerpt, or for no columns a write batch, and its item count. None at the end."""
        while self._ranges and self.layout is not None:
            # The shard that is least far along, so that the order is roughly that of age.
            shard = min(self._ranges, key=lambda s: self._seen[s] / max(1, self._sizes[s]))
            scan = m.Scan(
                self._table.name, self.layout.fingerprint, columns, *self._ranges[shard], count
            )
            call = self._session.ask_each({shard: (scan, b"")}, wait).get(shard)
            is_disturbed = call is None or call.status is None or call.status.is_moving
            if is_disturbed or call is None or self._session.config.shards != self._shard_count:
                raise Error(
                    "the buffer was resized meanwhile, so items could be missed: start again"
                )
            if not call.answer.count:
                del self._ranges[shard]
                continue
            self._ranges[shard] = (call.answer.begin, call.answer.end)
            self._seen[shard] += call.answer.count
            return call.reply_payload, call.answer.count
        return None
