"""Whether the unfinished items of a load or an import have room to pass their stages.

A blocking table keeps half of its memory for finished items, by making writers wait. A load cannot
wait for that, since no worker may run before it ends, as with initFrom. So it checks afterwards.
"""

from __future__ import annotations

from replaymesh.model.budget import RESERVED_SHARE, Budget
from replaymesh.model.report import ShardReport
from replaymesh.protocol import messages as m
from replaymesh.protocol.shortage import quantity
from replaymesh.session.table_handle import TableHandle

#: Writers also end a little above the half, and an archive of such a table deserves no warning.
_TOLERATED_SHARE = 0.55
_ADVISED_SHARE = 0.45


class RoomToGrow:
    """Make one before the first item is sent. All methods need the session's lock."""

    def __init__(self, table: TableHandle, timeout: float | None) -> None:
        self._table, self._timeout = table, timeout
        #: The shards' reports have no bytes by stage, so this takes all items to be of one size.
        self._finished_before = 0
        for report in self._reports():
            part = report.tables[table.name]
            finished = part.size - sum(stage.waiting + stage.claimed for stage in part.stages)
            self._finished_before += part.bytes * finished // max(1, part.size)

    def _reports(self) -> list[ShardReport]:
        """None are asked for if the table has no such rule."""
        table, session = self._table, self._table.session
        if not table.settings.stages or table.settings.when_full != "block":
            return []
        calls = session.ask_reachable(m.Inspect(), session.begin_wait(self._timeout)).values()
        return [call.answer.report for call in calls if table.name in call.answer.report.tables]

    def warnings(self, finished_bytes: int = 0) -> list[str]:
        """`finished_bytes` are those of the new items that are through all stages."""
        name, reports = self._table.name, self._reports()
        parts = [report.tables[name] for report in reports]
        if not any(stage.waiting or stage.claimed for part in parts for stage in part.stages):
            return []
        own = sum(part.bytes for part in parts)
        unfinished = own - self._finished_before - finished_bytes
        others = sum(report.bytes for report in reports) - own
        room = sum(report.budget_bytes for report in reports) - others
        if unfinished <= _TOLERATED_SHARE * room:
            return []
        tables = len(reports[0].tables)
        unreserved = 1 - RESERVED_SHARE * (tables - 1) / tables
        needed = (unfinished / _ADVISED_SHARE + others) / unreserved / len(reports)
        return [
            f"unfinished items take {unfinished / max(room, unfinished):.0%} of the memory of table"
            f" {name!r}, and writers may give them only half. Its stages can stall before a batch"
            f" is finished: it needs memory: {quantity(Budget.memory_for(needed))} on each shard,"
            " or more shards"
        ]
