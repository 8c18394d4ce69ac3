"""After a resize: moves a shard's excess items to the others, one write batch at a time.

A batch leaves its table and enters the journal in one entry, and is then written to another shard
like any writer's items. Each write is logged before it is sent, so whoever crashes, it counts once.
"""

from __future__ import annotations

import hashlib
import logging
import random

from replaymesh.engine import journal as j
from replaymesh.engine.part import TablePart
from replaymesh.engine.state import Departure, ShardState
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Call
from replaymesh.protocol.connections import Connections
from replaymesh.protocol.outbox import Outbox, PackedItems, WriteInFlight
from replaymesh.protocol.remote_table import RemoteTable
from replaymesh.protocol.shard_chooser import ShardChooser

log = logging.getLogger("replaymesh")

_BATCH_BYTES = 1 << 20
_RETRY_SECONDS = 1.0


class _Takers(ShardChooser):
    """Nothing is evicted for a hand-over until every member has said that it is full.

    Those that are down are waited for. A member's last resort is to take the items back itself.
    """

    def __init__(self, table: RemoteTable, ordinal: int) -> None:
        super().__init__(table)
        self.has_taken_back = False
        self._ordinal = ordinal
        self._full: set[int] = set()
        self._epoch = table.connections.config.epoch

    def _with_room(self) -> set[int]:
        config = self._connections.config
        if config.epoch != self._epoch:
            self._epoch, self._full = config.epoch, set()
        return set(range(config.shards)) - self._full

    def open_shards(self) -> list[int]:
        shards, with_room = super().open_shards(), self._with_room()
        if with_room == {self._ordinal} or self._connections.config.shards == 1:
            return [shard for shard in shards if shard in with_room or not with_room]
        return [shard for shard in shards if shard != self._ordinal]

    def terms(self, shards: list[int]) -> tuple[bool, bool]:
        # Waiting is in line with the table's writers, who may be waiting for ever.
        return self.reason == "busy", bool(self._with_room())

    def note_taken(self, shard: int, count: int) -> None:
        super().note_taken(shard, count)
        self.has_taken_back = shard == self._ordinal

    def note_refusal(self, shard: int, reason: str, has_waited: bool) -> None:
        super().note_refusal(shard, reason, has_waited)
        if reason in ("spill", "full", "memory"):
            self._full.add(shard)


class Handover:
    def __init__(self, state: ShardState, connections: Connections, unique: random.Random) -> None:
        self._state, self._connections, self._unique = state, connections, unique
        self._tables: dict[str, RemoteTable] = {}
        self._delivery: tuple[Outbox, PackedItems, _Takers] | None = None
        self._bequest: _Bequest | None = None
        self._retry_at = 0.0

    def advance(self) -> bool:
        """Returns whether a hand-over is under way."""
        state = self._state
        if self._connections.now() < self._retry_at:
            return False
        for part in state.parts.values():
            if part.is_moving and state.departure is None:
                self._depart(part)
        if state.departure is not None:
            self._deliver(state.departure)
        if state.is_moving():
            return True
        if not state.is_leaving() or state.bequeathed_at == state.config.epoch:
            return False
        if self._bequest is None or self._bequest.epoch != state.config.epoch:
            self._bequest = _Bequest(state, self._connections)
        self._bequest.advance()
        return True

    def _depart(self, part: TablePart) -> None:
        state = self._state
        excess = part.size - (part.ledger.shed_to or 0)
        # Items stay here, where they can be drawn, while there is nobody to take them.
        takers = [
            s for s in self._connections.reachable if s < state.config.shards and s != state.ordinal
        ]
        if excess > 0 and takers and not (state.journal and state.journal.problem):
            # Small enough that the shards which take them fill evenly.
            count = min(excess, 1 + part.settings.capacity // (32 * state.config.shards))
            max_bytes = min(_BATCH_BYTES, state.budget.transit_bytes // 4)
            batch, ids = part.export(0, 2**63, count, max_bytes, skip_leased=True)
            if count := part.store.erase(ids):
                part.ledger.moved_out += count
                part.ledger.peak_size = max(0, part.ledger.peak_size - count)
                part.measure()
                state.departure = Departure(part.name, batch, count)
                state.log(j.Departed(part.name, count, part.take_removed()), batch)
        if part.size <= (part.ledger.shed_to or 0):
            part.enforce_settings()
            state.log(j.Changed(part.name, part.current_ledger(), part.take_removed()))

    def _deliver(self, departure: Departure) -> None:
        if self._delivery is None:
            self._delivery = self._open(departure)
        outbox, batch, takers = self._delivery
        outbox.advance()
        if batch.delivered == departure.count:
            self._state.log(j.Progressed(batch.delivered, None))
            self._state.departure = self._delivery = None
            if takers.has_taken_back:
                self._stop_shedding(self._state.parts[departure.table])
        elif outbox.error is not None:
            log.error("cannot hand over items of table %r: %s", departure.table, outbox.error)
            self._delivery, self._retry_at = None, self._connections.now() + _RETRY_SECONDS

    def _stop_shedding(self, part: TablePart) -> None:
        """The others are full, so this shard keeps as much as its own capacity allows."""
        if part.ledger.shed_to is not None:
            part.ledger.shed_to = part.capacity

    def _open(self, departure: Departure) -> tuple[Outbox, PackedItems, _Takers]:
        state, name = self._state, departure.table
        batch = PackedItems(departure.batch, departure.count, delivered=departure.delivered)

        def log_first(write: WriteInFlight) -> bool:
            if state.journal is not None and state.journal.problem:
                return False
            departure.delivered, departure.write = batch.delivered, write[:3]
            state.log(j.Progressed(departure.delivered, departure.write))
            return state.journal is None or state.journal.flush()

        if name not in self._tables:
            self._tables[name] = RemoteTable(self._connections, name, self._unique)
        layout = state.parts[name].layout
        assert layout is not None
        outbox = Outbox(
            self._tables[name],
            layout,
            batch,
            origin="move",
            chooser=(takers := _Takers(self._tables[name], state.ordinal)),
            in_doubt=departure.write and WriteInFlight(*departure.write, batch.held()[0]),
            before_write=log_first,
        )
        return outbox, batch, takers


class _Bequest:
    """What a shard that has handed its items over still owes to shard 0, under one config.

    Writers in doubt will ask shard 0 once this shard is gone, so it gets the receipts. And a
    topic's latest value may have reached only this shard, so shard 0 must first have caught up.
    """

    def __init__(self, state: ShardState, connections: Connections) -> None:
        self.epoch = state.config.epoch
        self._state, self._connections = state, connections
        self._stamps = {name: topic.stamp for name, topic in state.topics.latest.items()}
        self._call: Call | None = None
        self._retry_at = 0.0

    def advance(self) -> None:
        state, connections, call = self._state, self._connections, self._call
        if call is None:
            if 0 in connections.reachable and connections.now() >= self._retry_at:
                self._call = connections.post(0, m.Summarize())
        elif isinstance(call.answer, m.Summary) and self._has_caught_up(call.answer):
            name = hashlib.sha256(f"{state.ordinal} {self.epoch}".encode()).digest()[:7]
            self._call = connections.post(0, m.Retire(int.from_bytes(name)), state.legacy())
        elif isinstance(call.answer, m.Done):
            state.forget_bequeathed(self.epoch)
        elif call.answer is not None:
            if error := call.error():
                log.error("shard 0 does not take over from this shard: %s", error)
            self._call, self._retry_at = None, connections.now() + _RETRY_SECONDS

    def _has_caught_up(self, summary: m.Summary) -> bool:
        theirs = summary.topics
        return all(theirs.get(name, (0, 0))[0] >= stamp for name, stamp in self._stamps.items())
