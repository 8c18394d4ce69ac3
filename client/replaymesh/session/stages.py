"""What a user does with leased items: finish their stage, acknowledge, renew or release them.

All functions need the session's lock.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from replaymesh.model import _store
from replaymesh.model.errors import InvalidInput, Timeout
from replaymesh.model.jpeg_encoding import EncodedFrames
from replaymesh.model.layout import TableLayout
from replaymesh.model.stage_values import StageValues
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Wait
from replaymesh.protocol.reasons import Reason
from replaymesh.session.doubts import Doubts
from replaymesh.session.holdings import stages_in
from replaymesh.session.ids import by_shard, shards_of
from replaymesh.session.notices import Cause
from replaymesh.session.payload_pool import PayloadPool
from replaymesh.session.table_handle import TableHandle
from replaymesh.session.uploads import Piece, piece_bytes, upload

_Ids = NDArray[np.int64]


class StageWriter:
    def __init__(self, table: TableHandle) -> None:
        self._table = table
        self._queues: dict[TableLayout, tuple[_store.WriteQueue, Doubts]] = {}
        self._payloads = PayloadPool()

    def update(self, layout: TableLayout, ids: _Ids, values: Any, wait: Wait) -> int:
        """Everything is checked and encoded before anything is sent."""
        table, given = self._table, StageValues(layout, values)
        entries, rows = table.holdings.entries_of(ids), table.holdings.rows_of(ids)
        if (unknown := rows == 0).any():
            rows[unknown] = table.step_counts.of(ids[unknown], wait, skips_shards=False)
        if len(ids) and not rows.any():
            _doubt_count(table, "update", ids, 0, wait)
            table.session.issue_warnings()
            return 0
        rows = given.count_rows(rows)
        owners = shards_of(ids)
        request = m.Advance(table.name, 0, 0, layout.fingerprint, given.stage, 0)
        pieces = {}
        for shard in sorted(set(owners.tolist())):
            places = np.flatnonzero(owners == shard)
            pieces[shard] = self._encode(given, ids[places], places, rows, request)
        table.session.issue_warnings()

        def of_all(count: int) -> str:
            return f"{count} of the {len(ids)} items have moved on"

        count, reasons = upload(table, pieces, wait, of_all)
        if count < len(ids) and Reason.EARLY not in reasons:
            _doubt_count(table, "update", ids, count, wait)
        table.holdings.end(ids, entries, given.stage)
        if Reason.EARLY in reasons:
            stage = (table.settings.stages or ())[given.stage]
            table.session.notices.add(
                Cause.UPDATE_TOO_EARLY,
                table.name,
                f"an update for stage {stage!r} of table {table.name!r} has changed nothing in"
                " items that have not reached that stage: update those that claim gave for it",
            )
        if count < len(ids):
            table.session.issue_warnings()
        return count

    def _encode(
        self, given: StageValues, ids: _Ids, places: _Ids, rows: _Ids, request: m.Advance
    ) -> list[Piece]:
        """`places` says where in the call these items are, and `rows` how many all have."""
        table, pieces = self._table, list[Piece]()
        queue, doubts = self._queue_for(given.layout)
        try:
            # Neighbours are queued together.
            is_one_run = places[-1] - places[0] == len(places) - 1
            gaps = () if is_one_run else np.flatnonzero(np.diff(places) != 1) + 1
            for run in np.split(places, gaps) if len(gaps) else [places]:
                steps, ends = given.of_items(run[0], run[-1] + 1, rows)
                while queue.add_groups(steps, ends) == _store.IN_DOUBT:
                    doubts.review(queue)
            while len(ids):
                queue.forget_blocks()
                batch, count, _ = queue.pack(m.MAX_ROWS // 128, piece_bytes(table), 1, 1)
                queue.acknowledge(count)
                payload = self._payloads.join(ids[:count].tobytes(), batch)
                del batch  # so that the next one can have its pages
                pieces.append((replace(request, count=count), payload))
                ids = ids[count:]
        finally:
            queue.acknowledge(m.NO_LIMIT)
        return pieces

    def _queue_for(self, layout: TableLayout) -> tuple[_store.WriteQueue, Doubts]:
        if layout not in self._queues:
            table, session = self._table, self._table.session
            doubts = Doubts(layout, session.notices, EncodedFrames(1))
            limits = (None, session.max_message_bytes * 3 // 4, 0)
            is_group = table.settings.item == "group"
            queue = _store.WriteQueue(
                layout.store, doubts.reader.store, *limits, doubts.noted, is_group
            )
            self._queues[layout] = queue, doubts
        return self._queues[layout]


def acknowledge(table: TableHandle, ids: _Ids, wait: Wait) -> int:
    require_use_limit(table, "ack")
    finished = len(table.settings.stages or ())
    if finished and any(0 <= s < finished for s in stages_in(table.holdings.last_entries_of(ids))):
        table.session.notices.add(
            Cause.ACK_OF_A_CLAIM,
            table.name,
            f"ack got items of table {table.name!r} that this client has claimed and not sampled."
            " Those that are finished count as delivered, and no sampler gets them. A worker ends"
            " its claim with update alone",
        )
        table.session.issue_warnings()
    request, entries = m.Acknowledge(table.name, 0, 0), table.holdings.entries_of(ids)
    pieces = {s: [(request, piece) for piece in each] for s, each in by_shard(ids).items()}
    count, _ = upload(
        table, pieces, wait, lambda n: f"{n} of the {len(ids)} items are acknowledged"
    )
    if count < len(ids):
        _doubt_count(table, "ack", ids, count, wait)
    table.holdings.end(ids, entries, finished)
    if count < len(ids):
        table.session.issue_warnings()
    return count


def _doubt_count(table: TableHandle, call: str, ids: _Ids, count: int, wait: Wait) -> None:
    """The first to arrive counts, unless the item has a new id. Then no shard knows of it."""
    due = np.unique(table.holdings.without_ended(ids))
    if count >= len(due):
        return
    # The answers may have been the first news of the resize. The call itself is done by now.
    with contextlib.suppress(Timeout):
        table.session.await_answers((), replace(wait, warns=False))
    if table.holdings.may_have_moved(due):
        table.session.notices.add(
            Cause.MOVED_AFTER_LEASE,
            table.name,
            f"{call} did not count for {len(due) - count} items of table {table.name!r}, and the"
            " buffer has been resized since they were given out. A resize moves an item whose"
            " lease has ended and gives it a new id, so it is given out again. Take longer"
            " leases, or renew them",
        )


def set_leases(table: TableHandle, ids: _Ids, seconds: float, wait: Wait) -> int:
    """With 0 seconds they are given back."""
    ids = table.holdings.without_ended(ids)
    stages = np.array(stages_in(entries := table.holdings.entries_of(ids)), np.int64)
    pieces: dict[int, list[Piece]] = defaultdict(list)
    for stage in np.unique(stages).tolist():
        request = m.Lease(table.name, None if stage < 0 else stage, table.holdings.holder, seconds)
        for shard, each in by_shard(ids[stages == stage]).items():
            pieces[shard] += [(request, piece) for piece in each]
    done = "renewed" if seconds else "released"
    count, _ = upload(table, pieces, wait, lambda n: f"{n} of the {len(ids)} leases are {done}")
    if not seconds:
        table.holdings.end(ids, entries)
    return count


def require_use_limit(table: TableHandle, what: str) -> None:
    if table.settings.max_times_sampled is None:
        raise InvalidInput(
            f"{what} is for counting deliveries, and table {table.name!r} has no maxTimesSampled"
        )
