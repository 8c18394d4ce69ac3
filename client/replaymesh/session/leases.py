"""Turns leased rows into deliveries.

Each shard commits its own rows, so a batch can end up committed only in part. Those rows are used
up and must not be lost: they are kept as spares, and go into this client's next batch.
"""

from __future__ import annotations

import dataclasses
import random

import numpy as np

from replaymesh.model import _store
from replaymesh.model.layout import Projection
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Call
from replaymesh.protocol.outbox import keeper_of, may_be_new
from replaymesh.session.table_handle import TableHandle


@dataclasses.dataclass(slots=True, eq=False)
class Rows:
    """One shard's answer to a draw."""

    shard: int
    lease: int
    excerpt: m.Payload
    count: int
    #: Turns an item's weight into its probability.
    scale: float
    used: int = 0


@dataclasses.dataclass(slots=True)
class _Commit:
    rows: Rows
    columns: bytes
    epoch: int
    call: Call


class Leases:
    """All methods need the session's lock."""

    def __init__(self, table: TableHandle) -> None:
        #: Committed rows, with the columns that they have.
        self.spare: list[tuple[bytes, Rows]] = []
        self._table, self._session = table, table.session
        self._committing: list[_Commit] = []

    def spare_rows(self, projection: Projection) -> int:
        return sum(r.count - r.used for columns, r in self.spare if columns == projection.columns)

    def commit(
        self, leased: list[Rows], projection: Projection, size: int, draws: random.Random
    ) -> _store.Replies | None:
        """Commit these rows, and return a batch if there are then enough."""
        session = self._session
        calls = []
        for rows in leased:
            calls.append(call := self._post(rows, rows.shard))
            self._committing.append(_Commit(rows, projection.columns, session.config.epoch, call))
        session.schedule(self)
        # No timeout: a sample that times out must use up nothing.
        session.wait(
            lambda: all(call.answer is not None or call.is_overdue for call in calls),
            session.begin_wait(None),
        )
        self.advance()
        return self._take(projection, size, draws) if self.spare_rows(projection) >= size else None

    def _post(self, rows: Rows, shard: int) -> Call:
        return self._session.post(shard, m.Commit(self._table.name, rows.lease))

    def advance(self) -> bool:
        self._committing = [commit for commit in self._committing if self._pursue(commit)]
        return bool(self._committing)

    def _pursue(self, commit: _Commit) -> bool:
        """Returns whether it is still unknown what became of the commit."""
        session, call = self._session, commit.call
        if isinstance(call.answer, m.Done):
            self.spare.append((commit.columns, commit.rows))
            return False
        if isinstance(call.answer, m.Refused) and may_be_new(session, call.shard, commit.epoch):
            commit.call = self._post(commit.rows, 0)
        elif call.is_lost():
            if (keeper := keeper_of(session, call.shard)) in session.reachable:
                commit.call = self._post(commit.rows, keeper)
        elif call.answer is not None:
            return False
        return True

    def _take(self, projection: Projection, size: int, draws: random.Random) -> _store.Replies:
        parts, skipped = [], []
        taken: list[int] = []
        for columns, rows in self.spare:
            count = min(size - sum(taken), rows.count - rows.used)
            if count and columns == projection.columns:
                parts.append(rows)
                skipped.append(rows.used)
                taken.append(count)
                rows.used += count
        self.spare = [entry for entry in self.spare if entry[1].used < entry[1].count]

        owners = b""
        if len(parts) > 1:
            places = np.arange(len(parts), dtype=np.uint8)
            mixed = np.random.default_rng(draws.getrandbits(62)).permutation(places.repeat(taken))
            owners = places.repeat(skipped).tobytes() + mixed.tobytes()
        excerpts, scales = [rows.excerpt for rows in parts], [rows.scale for rows in parts]
        replies = _store.Replies(projection.store, excerpts, scales, owners)
        if any(skipped):
            replies.next_batch(sum(skipped))
        return replies
