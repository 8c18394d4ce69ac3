"""Learners draw items, update their priorities, and give them back."""

from __future__ import annotations

from typing import Any

from replaymesh.engine.apply import LEASE_SECONDS, changes_table
from replaymesh.engine.entries.counting import count_outcome, read_outcome, uncount
from replaymesh.engine.entry import Durable, Entry, Outcome
from replaymesh.engine.part import Lease, TablePart
from replaymesh.engine.state import ShardState
from replaymesh.model import _store
from replaymesh.model.errors import ProtocolError
from replaymesh.model.settings.table import MAX_STAGES
from replaymesh.protocol.messages import (
    Count,
    Draw,
    Payload,
)

_UPDATE_BYTES = 16


class Updated(Entry):
    """The payload is priority updates."""

    table: str


@changes_table(Updated)
def _updated(_: ShardState, part: TablePart, entry: Updated, updates: Payload, __: float) -> None:
    if part.table is None:
        part.ledger.stale_updates += len(updates) // _UPDATE_BYTES
    else:
        part.ledger.stale_updates += part.table.update(updates)


class Drew(Entry):
    """Applying it returns the rows, their sidecar and ids, or None beyond `max_bytes`.

    The rows are an excerpt, or with `into` a batch. Only a part or a lease has ids.
    """

    table: str
    draw: Draw
    max_bytes: int
    is_whole: bool = False
    into: _store.Projection | None = None
    narrows: bool = False
    holes: _store.Holes | None = None
    #: To draw only a part: the most rows, and the limits that cpp/store/parts.hpp describes.
    part: tuple[int, int, int] | None = None

    is_draw = True


@changes_table(Drew)
def _drew(state: ShardState, part: TablePart, entry: Drew, _: Payload, now: float) -> Any:
    store, draw, ids, sidecar = part.store, entry.draw, b"", b""
    count = draw.count
    rows: memoryview | _store.BatchJob | None
    if entry.into is not None:
        rows, age_seconds = _store.draw_batch(store, entry.into, count, draw.seed, now)
    else:
        how = (draw.seed, draw.columns, entry.max_bytes, now, entry.is_whole, entry.narrows)
        if entry.part is None:
            rows, ids, age_seconds, sidecar = store.draw(count, *how, entry.holes)
        else:
            most_rows, *limits = entry.part
            stage = MAX_STAGES if draw.stage is None else draw.stage
            rows, ids, age_seconds, sidecar = store.draw_part(
                most_rows, *how, entry.holes, limits[0], limits[1], draw.excluded, stage
            )
            count = len(ids) // 8
    if rows is None:
        return None
    if draw.stage is not None:
        part.leases[draw.lease] = Lease(ids, now + LEASE_SECONDS)
        return rows, sidecar, ids
    part.drawn += count
    part.drawn_age_seconds += age_seconds
    part.ledger.debt -= draw.charge
    if ids and part.settings.max_times_sampled:
        part.leases[draw.lease] = Lease(ids, now + LEASE_SECONDS)
    else:
        part.ledger.sampled += count
    return rows, sidecar, ids


class Delivered(Durable, tag=16):
    """A lease's items count as sampled."""

    table: str
    lease: Count
    count: Count
    debt: float
    outcome: Outcome | None = None
    #: The new states of the items that stay. They are filled in with the outcome.
    states: bytes = b""


@changes_table(Delivered)
def _delivered(state: ShardState, part: TablePart, entry: Delivered, *_: object) -> None:
    store = part.store
    if entry.outcome is not None:
        store.replay_states(entry.states)
        part.store.replay_removal(entry.outcome.removed)
    elif lease := part.leases.pop(entry.lease, None):
        store.end_lease(lease.ids, True)
        entry.outcome = read_outcome(part, part.store.take_outcome())
        entry.states = b"" if state.journal is None else store.states_of(lease.ids)
    else:
        raise ProtocolError("a delivery names no lease")
    count_outcome(part, entry.outcome)
    part.ledger.sampled += entry.count
    part.ledger.debt = entry.debt
    state.receipts.note_finished(entry.lease)


class Uncounted(Durable, tag=20):
    """A delivery is undone for items that it did not use up. The payload is their new states."""

    table: str
    key: Count
    count: Count


@changes_table(Uncounted)
def _uncounted(
    state: ShardState, part: TablePart, entry: Uncounted, states: Payload, _: float
) -> None:
    part.store.replay_states(states)
    uncount(part, entry.count)
    state.receipts.note_finished(entry.key)


class Refunded(Entry):
    """Rows that nobody will see are uncounted, and their lease ends."""

    table: str
    count: int
    lease: int


@changes_table(Refunded)
def _refunded(_: ShardState, part: TablePart, entry: Refunded, *__: object) -> None:
    part.ledger.sampled -= min(entry.count, part.ledger.sampled)
    if lease := part.leases.pop(entry.lease, None):
        part.store.end_lease(lease.ids, False)


class Renewed(Entry):
    table: str
    lease: int


@changes_table(Renewed)
def _renewed(_: ShardState, part: TablePart, entry: Renewed, __: Payload, now: float) -> None:
    part.leases[entry.lease] = part.leases.pop(entry.lease)._replace(expires_at=now + LEASE_SECONDS)


class DebtChanged(Entry):
    table: str
    amount: float


@changes_table(DebtChanged)
def _debt_changed(_: ShardState, part: TablePart, entry: DebtChanged, *__: object) -> None:
    part.ledger.debt += entry.amount


class SizeProven(Entry):
    """The whole buffer is known to have held this many items."""

    table: str
    size: int


@changes_table(SizeProven)
def _size_proven(_: ShardState, part: TablePart, entry: SizeProven, *__: object) -> None:
    part.ledger.proven_size = entry.size
