"""A sampler's side of the replay ratio: each batch is charged to one shard's balance."""

from __future__ import annotations

from replaymesh.model.settings.table import ratio_tolerance
from replaymesh.protocol.messages import TableStatus
from replaymesh.session.table_handle import TableHandle


class Charges:
    """All methods need the session's lock."""

    def __init__(self, table: TableHandle) -> None:
        self._table = table
        #: By shard: a status, and the rows charged since, which its balance does not yet show.
        self._charged: dict[int, tuple[TableStatus, int]] = {}

    def creditor(self, statuses: dict[int, TableStatus]) -> int | None:
        """The shard whose replay debt a batch pays off: the one that has most."""
        lowest = -ratio_tolerance(self._table.settings) / self._table.session.config.shards
        willing = []
        for shard, status in statuses.items():
            balance = status.balance - self._charged_since(shard, status)
            if status.schema and (balance >= lowest or status.blocks_writers):
                willing.append((balance, shard))
        return max(willing)[1] if willing else None

    def note(self, shard: int, status: TableStatus, rows: int) -> None:
        self._charged[shard] = (status, self._charged_since(shard, status) + rows)

    def _charged_since(self, shard: int, status: TableStatus) -> int:
        since, rows = self._charged.get(shard, (None, 0))
        return rows if since is status else 0
