"""After a resize: moves a shard's excess items to the others, one parcel at a time.

A parcel leaves its table and enters the journal in one entry, and is then written to another shard
like any writer's items. Each write is logged before it is sent, so whoever crashes, it counts once.
"""

from __future__ import annotations

import hashlib
import logging
import random

from replaymesh.core import messages as m
from replaymesh.core.client.calls import Call
from replaymesh.core.client.outbox import Outbox, Parcel, WriteInFlight
from replaymesh.core.client.session import Session
from replaymesh.core.client.table_handle import TableHandle
from replaymesh.core.shard import journal as j
from replaymesh.core.shard.part import TablePart
from replaymesh.core.shard.state import Departure, ShardState

log = logging.getLogger("replaymesh")

_PARCEL_BYTES = 1 << 20
_RETRY_SECONDS = 1.0


class Handover:
    def __init__(self, state: ShardState, session: Session, unique: random.Random) -> None:
        self._state, self._session, self._unique = state, session, unique
        self._tables: dict[str, TableHandle] = {}
        self._delivery: tuple[Outbox, Parcel] | None = None
        self._bequest: tuple[Call, int] | None = None
        self._retry_at = 0.0

    def advance(self) -> bool:
        """Returns whether a hand-over is under way."""
        state = self._state
        if self._session.now() < self._retry_at:
            return False
        if state.departure is None and (moving := [p for p in state.parts.values() if p.is_moving]):
            for part in moving:
                if state.departure is None:
                    self._depart(part)
        if state.departure is not None:
            self._deliver(state.departure)
        elif state.is_leaving() and not state.is_moving():
            return self._bequeath()
        return state.is_moving()

    def _depart(self, part: TablePart) -> None:
        state = self._state
        excess = part.size - (part.ledger.shed_to or 0)
        # Items stay here, where they can be drawn, while there is nobody to take them.
        takers = [
            s for s in self._session.reachable if s < state.config.shards and s != state.ordinal
        ]
        if excess > 0 and takers and not (state.journal and state.journal.problem):
            # Small enough that the shards which take them fill evenly.
            count = min(excess, 1 + part.settings.capacity // (32 * state.config.shards))
            max_bytes = min(_PARCEL_BYTES, state.budget.transit_bytes // 4)
            parcel, ids = part.export(0, 2**63, count, max_bytes, skip_leased=True)
            if count := part.store.erase(ids):
                part.ledger.moved_out += count
                part.ledger.peak_size = max(0, part.ledger.peak_size - count)
                part.measure()
                state.departure = Departure(part.name, parcel, count)
                state.log(j.Departed(part.name, count, part.take_removed()), parcel)
        if part.size <= (part.ledger.shed_to or 0):
            part.enforce_settings()
            state.log(j.Changed(part.name, part.current_ledger(), part.take_removed()))

    def _deliver(self, departure: Departure) -> None:
        if self._delivery is None:
            self._delivery = self._open(departure)
        outbox, parcel = self._delivery
        outbox.advance()
        if parcel.delivered == departure.count:
            self._state.log(j.Progressed(parcel.delivered, None))
            self._state.departure = self._delivery = None
        elif outbox.error is not None:
            log.error("cannot hand over items of table %r: %s", departure.table, outbox.error)
            self._delivery, self._retry_at = None, self._session.now() + _RETRY_SECONDS

    def _open(self, departure: Departure) -> tuple[Outbox, Parcel]:
        state, name = self._state, departure.table
        parcel = Parcel(departure.parcel, departure.count, departure.delivered)

        def log_first(write: WriteInFlight) -> bool:
            if state.journal is not None and state.journal.problem:
                return False
            departure.delivered, departure.write = parcel.delivered, write[:3]
            state.log(j.Progressed(departure.delivered, departure.write))
            return state.journal is None or state.journal.flush()

        if name not in self._tables:
            self._tables[name] = TableHandle(self._session, name, self._unique)
        layout = state.parts[name].layout
        assert layout is not None
        in_doubt = departure.write and WriteInFlight(*departure.write, parcel.held()[0])
        # If the resize is taken back, this shard may be the only one left to take the items.
        avoided = state.ordinal if state.ordinal > 0 else None
        outbox = Outbox(
            self._tables[name],
            layout,
            parcel,
            origin="move",
            avoided=avoided,
            in_doubt=in_doubt,
            before_write=log_first,
        )
        return outbox, parcel

    def _bequeath(self) -> bool:
        """Writers in doubt will ask shard 0 once this shard is gone, so it gets the receipts."""
        state, epoch = self._state, self._state.config.epoch
        if self._bequest is not None:
            call, asked_at_epoch = self._bequest
            if call.answer is None:
                return True
            self._bequest = None
            if isinstance(call.answer, m.Done):
                state.forget_bequeathed(asked_at_epoch)
            elif error := call.error():
                log.error("shard 0 does not take over from this shard: %s", error)
                self._retry_at = self._session.now() + _RETRY_SECONDS
        elif state.bequeathed_at != epoch and 0 in self._session.reachable:
            key = int.from_bytes(hashlib.sha256(f"{state.ordinal} {epoch}".encode()).digest()[:7])
            self._bequest = (self._session.post(0, m.Bequeath(key), state.legacy()), epoch)
        return self._bequest is not None
