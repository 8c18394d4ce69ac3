"""Claims the oldest items that wait at a stage. A claim is a round of draws that may come short."""

from __future__ import annotations

from collections import deque

import numpy as np

from replaymesh.model import _store
from replaymesh.model.errors import InvalidInput
from replaymesh.model.layout import Projection
from replaymesh.model.settings.declaration import suggestion
from replaymesh.model.settings.table import Table
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Wait
from replaymesh.session import arrival_order
from replaymesh.session.arrival_order import Arrivals
from replaymesh.session.explanations import explain_claim
from replaymesh.session.leases import Leases
from replaymesh.session.round import Drawn, Round
from replaymesh.session.sampler import Fields
from replaymesh.session.session import EXCHANGE_GRACE_SECONDS
from replaymesh.session.status_watch import StatusWatch
from replaymesh.session.suspension import Turn, holds_up_any
from replaymesh.session.table_handle import TableHandle


def stage_number(table: Table, name: object) -> int:
    stages = table.stages or ()
    if not isinstance(name, str) or name not in stages:
        cure = suggestion(name, stages) if stages else "it declares no stages"
        raise InvalidInput(f"table {table.name!r} has no stage {name!r}: {cure}")
    return stages.index(name)


class Claimer:
    """All methods need the session's lock."""

    def __init__(self, table: TableHandle, leases: Leases) -> None:
        self._table, self._session, self._leases = table, table.session, leases
        stages = range(len(self._table.settings.stages or ()))
        self._watches = [StatusWatch(self._table, stage) for stage in stages]
        self._lines: list[deque[Turn]] = [deque() for _ in stages]

    def claim(self, stage: int, size: int, fields: Fields, wait: Wait) -> Drawn:
        """Callers take turns, since at the same time they would all choose the same items."""
        wait.why = lambda: explain_claim(self._table, stage)
        line, turn = self._lines[stage], Turn()
        if line and holds_up_any(earlier.thread for earlier in line):
            return self._claim(stage, size, fields, wait)
        try:
            line.append(turn)
            line[0].come()
            self._session.wait(turn, wait, EXCHANGE_GRACE_SECONDS)
            return self._claim(stage, size, fields, wait)
        finally:
            line.remove(turn)
            if line and turn():
                line[0].come()
                self._session.notify()

    def _claim(self, stage: int, size: int, fields: Fields, wait: Wait) -> Drawn:
        table, session = self._table, self._session
        while True:
            known = session.statuses[table.name]
            arrivals: Arrivals = {}
            if len(session.config.endpoints) == 1 and known and known[0].schema:
                counts = dict.fromkeys(session.reachable, size)
            else:
                arrivals = arrival_order.ask_arrivals(table, size, stage, wait)
                arrivals = {s: each for s, each in arrivals.items() if self._offers(s, stage)}
                arrivals = arrival_order.oldest(arrivals, size)
                counts = {shard: len(each) for shard, each in arrivals.items()}
            projection = self._project(counts, stage, fields, wait) if counts else None
            if projection and (drawn := self._draw(counts, arrivals, stage, projection, wait)):
                return drawn
            # Another worker may have taken the items that this one had chosen.
            if any(self._offers(shard, stage) for shard in session.reachable):
                session.time_left(wait, grace=1.0)
                continue
            has_news = self._watches[stage].begin(lacks_items=True)
            session.issue_warnings()
            session.time_left(wait)
            session.wait(has_news, wait)

    def _offers(self, shard: int, stage: int) -> bool:
        status = self._session.statuses[self._table.name].get(shard)
        if status is None or not status.stages or status.storage_problem:
            return False
        return status.stages[stage].waiting > 0 and not status.stages[stage].lacks_memory

    def _project(
        self, counts: dict[int, int], stage: int, fields: Fields, wait: Wait
    ) -> Projection | None:
        table, layout = self._table, self._table.layout
        status = self._session.statuses[table.name].get(next(iter(counts)))
        if layout is None or (status and status.schema != layout.fingerprint):
            layout = table.find_layout(wait)
        return None if layout is None else layout.project(fields, stage=stage)

    def _draw(
        self,
        counts: dict[int, int],
        arrivals: Arrivals,
        stage: int,
        projection: Projection,
        wait: Wait,
    ) -> Drawn | None:
        table, session, known = self._table, self._session, self._session.statuses[self._table.name]
        members = len(session.config.endpoints)
        round = Round(projection, 1, [], [], b"", {}, members)
        round.table_size = sum(known[shard].size for shard in session.reachable if shard in known)
        round.missing_shards = tuple(s for s in range(members) if s not in session.reachable)
        try:
            for shard, count in counts.items():
                clears = known[shard].clears if shard in known else 0
                how = (projection.columns, 0.0, 0, 0, clears, table.new_key())
                draw = m.Draw(table.name, projection.fingerprint, count, 0, *how, stage=stage)
                round.calls.append(session.post(shard, draw))
            self._leases.keep_alive(round.calls)
            session.await_answers(round.calls, wait)
            given = [c for c in round.calls if c.succeeded() and type(c.answer) is m.Drawn]
            session.issue_warnings()
        except BaseException:
            round.undo(session)
            raise
        # The answers of shards that are overdue may still come.
        if others := [call for call in round.calls if call not in given]:
            Round(projection, 1, others, [], b"", {}, members).undo(session)
        if not given:
            return None
        round.calls, round.is_for_user = given, True
        lists = [arrivals.get(c.shard, np.zeros(c.answer.count, np.uint64)) for c in given]
        owners = arrival_order.merged(
            [e[: c.answer.count] for e, c in zip(lists, given, strict=True)]
        )
        excerpts = [call.reply_payload for call in given]
        replies = _store.Replies(
            projection.store, excerpts, [0.0] * len(given), owners.tobytes(), True
        )
        return round.drawn(replies.next_batch(len(owners)))
