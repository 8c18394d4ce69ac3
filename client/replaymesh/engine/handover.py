"""After a resize: sends a shard's excess items to the others, one write batch at a time.

A batch leaves its table and enters the journal in one entry, and is then written to another shard
like any writer's items. Each write is logged before it is sent, so whoever crashes, it counts once.
"""

from __future__ import annotations

import logging
import random

from replaymesh.engine.decide import resizing
from replaymesh.engine.machine import run
from replaymesh.engine.part import TablePart
from replaymesh.engine.retirement import Retirement
from replaymesh.engine.state import Departure, ShardState
from replaymesh.model.settings.table import is_queue_in_order
from replaymesh.protocol import messages as m
from replaymesh.protocol.connections import Connections
from replaymesh.protocol.outbox import Outbox, PackedItems, WriteInFlight
from replaymesh.protocol.outbox_states import InDoubt
from replaymesh.protocol.reasons import Reason
from replaymesh.protocol.remote_table import RemoteTable
from replaymesh.protocol.shard_chooser import ShardChooser

log = logging.getLogger("replaymesh")

_RETRY_SECONDS = 1.0
#: A table leaves in at least this many batches, since items on their way cannot be drawn.
_BATCHES = 16


class _Takers(ShardChooser):
    """Nothing is evicted for a hand-over until every member has said that it is full.

    Those that are down are waited for. A member's last resort is to take the items back itself.
    """

    def __init__(self, table: RemoteTable, ordinal: int, preferred: int | None) -> None:
        super().__init__(table)
        self.preferred = preferred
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
        return self.reason == Reason.BUSY, bool(self._with_room())

    def note_taken(self, shard: int, count: int) -> None:
        super().note_taken(shard, count)
        self.has_taken_back = shard == self._ordinal

    def note_refusal(self, shard: int, reason: str, has_waited: bool) -> None:
        super().note_refusal(shard, reason, has_waited)
        if reason in (Reason.WOULD_EVICT, Reason.FULL, Reason.MEMORY):
            self._full.add(shard)


class _Shedding:
    """One table's hand-over under one config: what leaves next, and who took the last items.

    A change of taker may cut a stream, and so repeat steps. It comes only when one has its share.
    """

    def __init__(self, connections: Connections, part: TablePart, ordinal: int) -> None:
        self.epoch = connections.config.epoch
        self.taker: int | None = None
        self._connections, self._part = connections, part
        self._ordinal, config = ordinal, connections.config
        self._others = [shard for shard in range(config.shards) if shard != ordinal]
        self._calls = [
            connections.post(shard, m.GetStatus(part.name))
            for shard in connections.reachable
            if shard != ordinal
        ]
        self._size_at_start = part.size
        self._stripes = b""
        self._leaving: resizing.Leaving | None = None

    def depart(self, state: ShardState, now: float) -> None:
        part, reachable = self._part, self._connections.reachable
        # Items stay here, where they can be drawn, while there is nobody to take them.
        if state.storage_problem() or not any(shard in reachable for shard in self._others):
            return
        if (leaving := self._leaving) is not None:
            if leaving.reading.is_done:
                self._leaving = None
                if leaving.reading.error and is_queue_in_order(part.settings):
                    self._stripes = b""  # later items must not go first
                run(state, resizing.depart_read(state, part, leaving), now)
            return
        if part.settings.spill and state.read_problem(part.name):
            return
        if any(call.answer is None and not call.is_overdue for call in self._calls):
            return
        sizes = self._sizes()
        level = self._level(sizes)
        if self.taker not in sizes or sizes[self.taker] >= level:
            # Shards that shed at the same time begin with different takers.
            wanting = sorted(shard for shard, size in sizes.items() if size < level)
            self.taker = wanting[self._ordinal % len(wanting)] if wanting else None
        count = 4 + self._size_at_start // _BATCHES
        if self.taker is not None:
            count = min(count, level - sizes[self.taker])
        stripes = self._stripes or resizing.stripes_of(part)
        self._stripes, self._leaving = run(state, resizing.depart(state, part, stripes, count), now)
        if self._leaving is not None and state.volume is not None:
            state.volume.read(self._leaving.reading)

    def _sizes(self) -> dict[int, int]:
        """Of the members that are known to be ready for items."""
        connections = self._connections
        return {
            shard: status.size
            for shard, status in connections.statuses[self._part.name].items()
            if shard in self._others and shard in connections.reachable
            if status.has_room and not status.is_moving
        }

    def _level(self, sizes: dict[int, int]) -> int:
        """The size up to which a taker is filled."""
        part, excess = self._part, resizing.excess(self._part)
        if is_queue_in_order(part.settings):
            return m.NO_LIMIT
        total = self._size_at_start + sum(call.status.size for call in self._calls if call.status)
        share = max(-(-total // part.shards), part.ledger.shed_to or 0)
        # Writers may have filled the takers beyond that. Then the emptiest are made even.
        level = filled = excess
        for count, size in enumerate(sorted(sizes.values()), 1):
            if count > 1 and size >= level:
                break
            filled += size
            level = -(-filled // count)
        level = max(level, share)
        # A few items more are better than another shard that repeats their steps.
        repeated = part.layout.store.repeated_rows // part.settings.stride if part.layout else 0
        if self.taker in sizes and sizes[self.taker] + excess <= level + min(repeated, level // 16):
            return m.NO_LIMIT
        return level


class Handover:
    def __init__(self, state: ShardState, connections: Connections, unique: random.Random) -> None:
        self._state, self._connections, self._unique = state, connections, unique
        self._delivery: tuple[Outbox, PackedItems, _Takers] | None = None
        self._sheddings: dict[str, _Shedding] = {}
        self._retirement = Retirement(state, connections, unique)
        self._retry_at = 0.0
        self._epoch = state.config.epoch

    def advance(self, now: float) -> bool:
        """Returns whether a hand-over is under way."""
        state = self._state
        if self._epoch != state.config.epoch:
            self._forget_removed_tables()
        if now < self._retry_at:
            return False
        for part in state.parts.values():
            if part.is_moving and state.departure is None:
                self._shed(part, now)
        if state.departure is not None:
            self._deliver(state.departure, now)
        return state.is_moving() or self._retirement.advance(now)

    def _forget_removed_tables(self) -> None:
        state = self._state
        for name in state.config.removed_since(self._epoch):
            self._sheddings.pop(name, None)
        if state.departure is None:
            self._delivery = None
        self._epoch = state.config.epoch

    def _shed(self, part: TablePart, now: float) -> None:
        state, epoch = self._state, self._connections.config.epoch
        run(state, resizing.finish_if_done(state, part), now)
        if not part.is_moving:
            return
        shedding = self._sheddings.get(part.name)
        if shedding is None or shedding.epoch != epoch:
            shedding = _Shedding(self._connections, part, state.ordinal)
            self._sheddings[part.name] = shedding
        shedding.depart(state, now)
        run(state, resizing.finish_if_done(state, part), now)

    def _deliver(self, departure: Departure, now: float) -> None:
        state = self._state
        if self._delivery is None:
            self._delivery = self._open(departure)
        outbox, items, takers = self._delivery
        outbox.advance()
        if items.delivered == departure.items:
            self._delivery = None
            if shedding := self._sheddings.get(departure.table):
                shedding.taker = takers.shard
            run(state, resizing.progress(items.delivered, None), now)
            if takers.has_taken_back:
                run(state, resizing.stop_shedding(state.parts[departure.table]), now)
        elif outbox.error is not None:
            log.error("cannot hand over items of table %r: %s", departure.table, outbox.error)
            self._delivery, self._retry_at = None, now + _RETRY_SECONDS

    def _open(self, departure: Departure) -> tuple[Outbox, PackedItems, _Takers]:
        state, part = self._state, self._state.parts[departure.table]
        items = PackedItems(
            departure.batch,
            departure.items,
            departure.provenance,
            delivered=departure.delivered,
            highest_version=part.ledger.highest_version,
        )

        def log_first(write: WriteInFlight) -> bool:
            if state.storage_problem():
                return False
            place = (write.shard, write.lane, write.number)
            run(state, resizing.progress(items.delivered, place), self._connections.now())
            return state.journal is None or state.journal.flush()

        table = RemoteTable(self._connections, part.name, self._unique)
        shedding = self._sheddings.get(part.name)
        takers = _Takers(table, state.ordinal, shedding.taker if shedding else None)
        assert part.layout is not None
        outbox = Outbox(
            table,
            part.layout,
            items,
            origin="move",
            chooser=takers,
            in_doubt=departure.write and InDoubt(WriteInFlight(*departure.write, items.held()[0])),
            before_write=log_first,
        )
        return outbox, items, takers
