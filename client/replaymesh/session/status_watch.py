"""Waits until a table changes on any shard."""

from __future__ import annotations

from collections.abc import Callable

from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Call
from replaymesh.session.table_handle import TableHandle


class StatusWatch:
    """Callers that wait at the same time share one request to each shard. It needs the lock."""

    def __init__(self, table: TableHandle, stage: int | None = None) -> None:
        self._table, self._stage = table, stage
        self._calls: dict[int, Call] = {}

    def begin(self, lacks_items: bool) -> Callable[[], bool]:
        """Returns what says whether there is news since the statuses that are known now."""
        session, name = self._table.session, self._table.name
        members, asked = session.reachable, []
        for shard in members:
            call, status = self._calls.get(shard), session.statuses[name].get(shard)
            request = m.GetStatus(
                name, status.changes if status else None, lacks_items, 0, self._stage
            )
            if call is None or call.answer is not None or call.request != request:
                call = self._calls[shard] = session.post(shard, request)
            asked.append(call)
        return lambda: session.reachable is not members or any(call.succeeded() for call in asked)
