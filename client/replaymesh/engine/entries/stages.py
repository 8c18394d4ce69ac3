"""Users lease items, move them on through their stages, and acknowledge them."""

from __future__ import annotations

import numpy as np

from replaymesh.engine.apply import changes_table
from replaymesh.engine.entries.counting import count_outcome, read_outcome
from replaymesh.engine.entry import Durable, Entry, Outcome
from replaymesh.engine.part import Lease, TablePart
from replaymesh.engine.state import ShardState
from replaymesh.model import _store
from replaymesh.protocol.messages import (
    NO_LIMIT,
    Count,
    Payload,
    Stage,
    Written,
)
from replaymesh.protocol.reasons import Reason


class Leased(Durable, tag=22):
    """The payload is the leases that users now have. One that has been given back ends at 0."""

    table: str
    are_attempts: bool = False
    #: Of a client's request, if it has a number.
    lane: Count = 0
    number: Count = 0


@changes_table(Leased)
def _leased(state: ShardState, part: TablePart, entry: Leased, leases: Payload, _: float) -> None:
    _store.grant(part.store, leases, entry.are_attempts)
    part.has_leases = True
    ids = memoryview(leases).cast("Q")[::3]
    _take_from_draws(part, ids.tobytes())
    if entry.number:
        state.receipts.note_write(entry.lane, entry.number, Written(len(ids)))


def _take_from_draws(part: TablePart, ids: bytes) -> None:
    """The end of a draw that had these items must not undo what has happened to them since."""
    taken = set(memoryview(ids).cast("Q")) if part.leases else set()
    for key, lease in list(part.leases.items()):
        if not taken.isdisjoint(drawn := memoryview(lease.ids).cast("Q")):
            if left := [id for id in drawn if id not in taken]:
                part.leases[key] = Lease(np.array(left, "<u8").tobytes(), lease.expires_at, False)
            else:
                del part.leases[key]


class LeasesEnded(Entry):
    """Users' leases that are due end. Applying it returns the ids that have had all attempts."""

    table: str


@changes_table(LeasesEnded)
def _leases_ended(
    state: ShardState, part: TablePart, entry: LeasesEnded, _: Payload, now: float
) -> bytes:
    max_attempts = part.settings.max_attempts or 2**32 - 1
    return _store.expire_leases(part.store, now + state.clock_offset, max_attempts)


class Advanced(Durable, tag=23):
    """Items finish a stage. The payload is the Advance's."""

    table: str
    lane: Count
    number: Count
    stage: Stage
    items: Count
    #: The table's share of the memory.
    max_bytes: Count
    outcome: Outcome | None = None
    #: Filled in with the outcome: how many of them were at that stage.
    count: Count = 0


@changes_table(Advanced)
def _advanced(
    state: ShardState, part: TablePart, entry: Advanced, payload: Payload, now: float
) -> Written:
    store, view, at = part.store, memoryview(payload), 8 * entry.items
    assert part.layout is not None
    max_item_bytes = NO_LIMIT if entry.outcome else state.budget.transit_bytes * 3 // 4
    given = (part.layout.of_stage(entry.stage).store, entry.stage, view[:at], view[at:])
    ids, too_early = _store.advance(store, *given, max_item_bytes, now, now + state.clock_offset)
    if entry.outcome is not None:
        store.replay_removal(entry.outcome.removed)
    else:
        _take_from_draws(part, ids)
        store.shrink_to(entry.max_bytes, part.settings.when_full == "evict")
        entry.count, entry.outcome = len(ids) // 8, read_outcome(part, store.take_outcome())
    count_outcome(part, entry.outcome)
    answer = Written(entry.count, Reason.EARLY * bool(too_early), entry.outcome.evicted_for_lag)
    state.receipts.note_write(entry.lane, entry.number, answer)
    return answer


class Acknowledged(Durable, tag=24):
    table: str
    lane: Count
    number: Count
    #: Dropped once there is an outcome.
    ids: bytes
    outcome: Outcome | None = None
    #: Filled in with the outcome: how many count, and the new states of those that stay.
    count: Count = 0
    states: bytes = b""


@changes_table(Acknowledged)
def _acknowledged(state: ShardState, part: TablePart, entry: Acknowledged, *_: object) -> None:
    store = part.store
    if entry.outcome is not None:
        _store.replay_acknowledgement(store, entry.states)
        store.replay_removal(entry.outcome.removed)
    else:
        ids = _store.acknowledge(store, entry.ids)
        _take_from_draws(part, ids)
        entry.ids, entry.count, entry.states = b"", len(ids) // 8, store.states_of(ids)
        entry.outcome = read_outcome(part, store.take_outcome())
    count_outcome(part, entry.outcome)
    part.ledger.sampled += entry.count
    state.receipts.note_write(entry.lane, entry.number, Written(entry.count))


class StillAcknowledged(Durable, tag=27):
    """The payload is the states of copied items for which another ack must not count."""

    table: str


@changes_table(StillAcknowledged)
def _still_acknowledged(
    _: ShardState, part: TablePart, entry: StillAcknowledged, states: Payload, __: float
) -> None:
    _store.replay_acknowledgement(part.store, states)
