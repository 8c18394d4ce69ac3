"""Turns leased rows into deliveries.

Each shard commits its own rows, so a batch can end up committed only in part. Those rows are used
up and must not be lost. They are kept as spares for this client's next batch, and are written back
to the table if none comes.
"""

from __future__ import annotations

import dataclasses
import math
import random
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from replaymesh.model import _store
from replaymesh.model.layout import Projection
from replaymesh.model.settings.table import is_ordered
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Call, Wait
from replaymesh.protocol.outbox import Outbox, keeper_of, may_be_new
from replaymesh.protocol.shard_chooser import ShardChooser
from replaymesh.protocol.sources import PackedItems
from replaymesh.session import arrival_order
from replaymesh.session.table_handle import TableHandle

#: Spare rows wait this long for a batch.
SPARE_SECONDS = 2.0
#: How often the leases of rows that are still on their way are renewed.
_RENEW_SECONDS = 2.5
#: A draw of some fields brings the others too, so that it can be written back, up to this size.
MAX_WHOLE_BYTES = 1 << 20


class Rows(Struct, eq=False):
    """One shard's answer to a draw."""

    shard: int
    lease: int
    excerpt: m.Payload
    count: int
    #: Turns an item's weight into its probability.
    scale: float
    #: What writing the items back takes, besides the excerpt. Empty if they cannot be.
    sidecar: bytes
    #: For `fifo` on several shards: about when each item came.
    arrivals: NDArray[np.uint64] | None = None
    used: int = 0
    #: When they were found to be committed.
    committed_at: float = 0.0


class Taken(NamedTuple):
    """A batch's rows, and where they were among the spare ones."""

    replies: _store.Replies
    columns: bytes
    ranges: list[tuple[Rows, range]]


@dataclasses.dataclass(slots=True, eq=False)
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
        #: The draws of each round that has not arrived whole, whether more will follow, and when to
        #: renew their leases.
        self._arriving: list[tuple[list[Call], Callable[[], bool], float]] = []
        self._committing: list[_Commit] = []
        self._returning: list[Outbox] = []
        #: Calls that undo a delivery, each with its items' ids.
        self._uncounting: list[tuple[Call, bytes]] = []
        self._lost_rows = 0
        # Undoing one of several uses fails once the item has left, so that is a last resort.
        self._spare_seconds = SPARE_SECONDS if table.settings.max_times_sampled == 1 else math.inf

    def whole_bytes(self, projection: Projection) -> int:
        """For a Draw."""
        layout = self._table.layout
        if layout is None:
            return 0
        has_all_fields = projection.columns == layout.project(None).columns
        return m.NO_LIMIT if has_all_fields else MAX_WHOLE_BYTES

    def spare_rows(self, projection: Projection) -> int:
        return sum(r.count - r.used for columns, r in self.spare if columns == projection.columns)

    def keep_alive(self, draws: list[Call], has_more: Callable[[], bool] = bool) -> None:
        """Renew these draws' leases until all are answered, which on a slow link takes long."""
        if self._session.channel.can_fail:
            self._arriving.append((draws, has_more, self._session.now() + _RENEW_SECONDS))
            self._session.schedule(self)

    def _renew(self) -> None:
        now, rounds, self._arriving = self._session.now(), self._arriving, []
        for draws, has_more, due_at in rounds:
            if not has_more() and all(call.answer is not None or call.is_overdue for call in draws):
                continue
            self._arriving.append(
                (draws, has_more, due_at if now < due_at else now + _RENEW_SECONDS)
            )
            for call in draws if now >= due_at else ():
                if isinstance(call.request, m.Draw) and self._session.revision(call.shard):
                    self._session.post(call.shard, m.Renew(self._table.name, call.request.lease))

    def commit(
        self, leased: list[Rows], projection: Projection, size: int, draws: random.Random
    ) -> Taken | None:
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
        self._follow_commits()
        # A handler that saves or raises now finds the rows still spare.
        session.lock.run_deferred_handlers()
        session.check_open()
        return self._take(projection, size, draws) if self.spare_rows(projection) >= size else None

    def _post(self, rows: Rows, shard: int) -> Call:
        return self._session.post(shard, m.Commit(self._table.name, rows.lease))

    def advance(self) -> bool:
        if self._arriving:
            self._renew()
        self._follow_commits()
        if self.spare:
            self._write_back(committed_by=self._session.now() - self._spare_seconds)
        if self._returning:
            self._returning = [each for each in self._returning if each.advance() or each.error]
        if self._uncounting:
            self._follow_uncounts()
        has_rows = self._committing or self.spare or self._returning or self._lost_rows
        return bool(has_rows or self._arriving or self._uncounting)

    def _follow_commits(self) -> None:
        self._committing = [commit for commit in self._committing if self._pursue(commit)]

    def _pursue(self, commit: _Commit) -> bool:
        """Returns whether it is still unknown what became of the commit."""
        session, call = self._session, commit.call
        if isinstance(call.answer, m.Done):
            commit.rows.committed_at = session.now()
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

    def _take(self, projection: Projection, size: int, draws: random.Random) -> Taken:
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
            places = np.arange(len(parts), dtype=np.uint32)
            mixed = np.random.default_rng(draws.getrandbits(62)).permutation(places.repeat(taken))
            shards = [rows.shard for rows in parts]
            spans = zip(parts, skipped, strict=True)
            ages = [r.arrivals[start : r.used] for r, start in spans if r.arrivals is not None]
            if len(ages) == len(parts):
                mixed = arrival_order.merged(ages)
            elif len(set(shards)) < len(shards) and is_ordered(self._table.settings):
                # One shard's rows stay in their order.
                by_shard = np.argsort(np.take(shards, mixed), kind="stable")
                mixed[by_shard] = mixed[np.lexsort((mixed, np.take(shards, mixed)))]
            owners = places.repeat(skipped).tobytes() + mixed.tobytes()
        excerpts, scales = [rows.excerpt for rows in parts], [rows.scale for rows in parts]
        replies = _store.Replies(projection.store, excerpts, scales, owners, bool(owners))
        if any(skipped):
            replies.next_batch(sum(skipped))
        ranges = [
            (rows, range(start, rows.used)) for rows, start in zip(parts, skipped, strict=True)
        ]
        return Taken(replies, projection.columns, ranges)

    # --- Giving back ---

    def put_back(self, taken: Taken) -> None:
        """An exception has kept this batch from the learner, so its rows are spare again."""
        for rows, used in reversed(taken.ranges):
            entry = (taken.columns, rows)
            if used.stop == rows.count:
                self.spare.insert(0, entry)
            if entry in self.spare and rows.used == used.stop:
                rows.used = used.start
            else:  # the rows after them have been used or written back meanwhile
                self._lost_rows += len(used)
        self._session.schedule(self)

    def give_back(self, wait: Wait) -> None:
        """Return once the rows that are spare, or are being committed, are in the table again."""
        session, in_doubt = self._session, list(self._committing)
        session.wait(lambda: not any(each in self._committing for each in in_doubt), wait)
        self._write_back(committed_by=session.now())
        session.wait(lambda: not self._is_giving_back(), wait, why=self.why_held)

    def _write_back(self, committed_by: float) -> None:
        table, layout = self._table, self._table.layout
        for entry in list(self.spare):
            rows = entry[1]
            if layout is None or not rows.sidecar or rows.committed_at > committed_by:
                continue
            limit = table.settings.max_times_sampled or 0
            batch, provenance, count, still_there = _store.batch_from_excerpt(
                layout.store, rows.excerpt, rows.sidecar, rows.used, limit
            )
            self.spare.remove(entry)
            if count:
                items = PackedItems(batch, count, provenance)
                chooser = ShardChooser(table)
                chooser.preferred = rows.shard  # it has their place in the order, and their count
                outbox = Outbox(table, layout, items, origin="return", chooser=chooser)
                self._returning.append(outbox)
            if still_there:
                request = m.Uncount(table.name, table.new_key())
                call = self._session.post(rows.shard, request, still_there)
                self._uncounting.append((call, still_there))

    def _follow_uncounts(self) -> None:
        session, left = self._session, []
        for call, ids in self._uncounting:
            if call.is_lost() and call.shard < len(session.config.endpoints):
                is_back = call.shard in session.reachable
                left.append((session.post(call.shard, call.request, ids) if is_back else call, ids))
            elif call.answer is None:
                left.append((call, ids))
            else:
                undone = call.answer.count if isinstance(call.answer, m.Written) else 0
                self._lost_rows += len(ids) // 8 - undone
        self._uncounting = left

    def begin_ending(self) -> None:
        """No batch will follow, so spare rows go back at once."""
        self._spare_seconds = 0.0

    def has_ended(self) -> bool:
        """Whether all that can be given back has been."""
        is_due = any(rows.sidecar for _, rows in self.spare)
        return not (self._committing or is_due or self._is_giving_back())

    def _is_giving_back(self) -> bool:
        return any(outbox.error is None for outbox in self._returning) or bool(self._uncounting)

    def held_items(self) -> int:
        """Those that are, or may be, used up without having been handed over."""
        spare = self._lost_rows + sum(rows.count - rows.used for _, rows in self.spare)
        in_doubt = sum(commit.rows.count for commit in self._committing)
        still_counted = sum(len(ids) // 8 for _, ids in self._uncounting)
        return spare + in_doubt + still_counted + sum(o.held_items() for o in self._returning)

    def why_held(self) -> str:
        if self._returning:
            return self._returning[0].why_waiting()
        if self._committing:
            return self._session.describe_trouble([each.call.shard for each in self._committing])
        if not self.spare:
            return "they have since moved or left, or their shard did not answer"
        return "they were drawn with too few of their fields, or from a shard of release 0.1.0"
