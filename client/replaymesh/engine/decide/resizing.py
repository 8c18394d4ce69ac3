"""Which items leave a shard after a resize, and how a drained shard passes its accounts on."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from replaymesh.engine import journal as j
from replaymesh.engine.decide.removals import drop_damaged
from replaymesh.engine.decide.settings import enforce
from replaymesh.engine.ledger import INHERITED_COUNTS, Bequest
from replaymesh.engine.machine import Decision
from replaymesh.engine.part import TablePart
from replaymesh.engine.state import ShardState
from replaymesh.engine.volume import Reading, fill_from, holes_in
from replaymesh.model import _store
from replaymesh.model.settings.table import is_queue_in_order
from replaymesh.protocol import messages as m

_BATCH_BYTES = 1 << 20
#: A stripe is this many times as long as the steps that are repeated at each of its ends.
_STRIPE_ROWS_PER_REPEATED_ROW = 64
#: About the most stripes of a large table, whose list must be made without a pause.
_STRIPES = 4096


def excess(part: TablePart) -> int:
    return part.size - (part.ledger.shed_to or 0)


def stripes_of(part: TablePart) -> bytes:
    """The order in which the table's items leave."""
    if part.layout is None:
        return b""
    settings = part.settings
    if is_queue_in_order(settings):
        return _store.ALL_STREAMS
    least = _STRIPE_ROWS_PER_REPEATED_ROW * part.layout.store.repeated_rows
    rows = max(16, least, min(settings.capacity, 8 * part.size) * settings.stride // _STRIPES)
    # Lengths are powers of two, so that long stripes end where shorter ones do.
    return part.store.stripes(1 << (rows - 1).bit_length())


class Leaving(NamedTuple):
    """Items that stay in their table until their spilled values have been read."""

    ids: bytes
    reading: Reading


def depart(
    state: ShardState, part: TablePart, stripes: bytes, max_items: int
) -> Decision[tuple[bytes, Leaving | None]]:
    """Take the first items in `stripes` out of the table, and return what is left of those.

    If they have spilled values, those must be read first, and `depart_read` then takes them out.
    """
    max_bytes, holes = state.budget.transit_bytes // 4, part.new_holes()
    count, wanted_bytes = min(excess(part), max_items), _BATCH_BYTES * (1 if holes is None else 4)
    batch, provenance, ids, rest = part.store.export_streams(
        stripes, count, wanted_bytes, max_bytes, skip_leased=True, holes=holes
    )
    if holes is not None and (packed := holes.take()):
        return rest, Leaving(ids, Reading(part.name, batch, holes_in(packed)))
    if ids and not (yield from _take_out(state, part, ids, batch, provenance)):
        return stripes, None
    return rest, None


def _take_out(
    state: ShardState, part: TablePart, ids: bytes, batch: m.Payload, provenance: bytes
) -> Decision[bool]:
    """False if they must stay for now, as more of their steps' overwrites are to be saved first."""
    if _store.unsaved_overwrites(part.store):
        limit = state.budget.transit_bytes
        saved, is_all = _store.take_overwrites_cut_by(part.store, batch, provenance, limit)
        if saved:
            yield j.SavedOverwrites(part.name), saved
        if not is_all:
            return False
    yield j.Departed(part.name, len(ids) // 8, ids, provenance=provenance), batch
    return True


def depart_read(state: ShardState, part: TablePart, leaving: Leaving) -> Decision[None]:
    """Meanwhile items may have left, been leased or changed, so they are exported again."""
    if leaving.reading.damaged:
        yield from drop_damaged(part, leaving.reading.damaged)
    present = np.frombuffer(part.store.states_of(leaving.ids), "<u8")[::4]
    leased = np.frombuffer(b"".join([lease.ids for lease in part.leases.values()]), "<u8")
    leased = np.append(leased, np.frombuffer(_store.leases_of(part.store, leaving.ids), "<u8")[::3])
    ids = present[~np.isin(present, leased)][: max(0, excess(part))].tobytes()
    if not ids or leaving.reading.error:
        return
    holes = _store.Holes()
    batch, provenance, ids, _ = part.store.export_items(ids, m.NO_LIMIT, holes)
    if fill_from(leaving.reading, batch, holes_in(holes.take())):
        yield from _take_out(state, part, ids, batch, provenance)


def finish_if_done(state: ShardState, part: TablePart) -> Decision[None]:
    if part.ledger.shed_to is not None and part.is_member and is_queue_in_order(part.settings):
        # Its items would be delivered out of order from two shards, and it drains by itself.
        kept = part.size if part.settings.when_full == "block" else part.capacity
        if kept > part.ledger.shed_to:
            yield j.Changed(part.name, replace(part.ledger, shed_to=kept))
    if excess(part) <= 0:
        if part.layout is not None:
            yield j.Trimmed(part.name, 0)
        yield from enforce(state, part)


def progress(delivered: int, write: tuple[int, int, int] | None) -> Decision[None]:
    yield j.Progressed(delivered, write)


def stop_shedding(part: TablePart) -> Decision[None]:
    """The others are full, so this shard keeps as much as its own capacity allows."""
    if part.ledger.shed_to is not None:
        yield j.Changed(part.name, replace(part.ledger, shed_to=part.capacity))


def inherit(_: ShardState, request: m.Retire, accounts: m.Payload, __: float) -> Decision[m.Answer]:
    yield j.Inherited(request.key), accounts
    return m.Done()


def bequeath(state: ShardState, key: int) -> Decision[None]:
    """Note what shard 0 is to get. The offer stands until it is taken, whatever the config does."""
    for part in state.parts.values():
        ledger = part.ledger
        counts = {name: getattr(ledger, name) for name in INHERITED_COUNTS}
        yield j.Changed(part.name, replace(ledger, bequest=Bequest(key, counts, ledger.debt)))


def offer(state: ShardState) -> tuple[m.Retire, bytes] | None:
    """The request that brings shard 0 what has been bequeathed, if anything."""
    key, ledgers = 0, {}
    for name, part in state.parts.items():
        if bequest := part.ledger.bequest:
            key, ledger = bequest.key, j.Ledger(debt=bequest.debt)
            counts = {name: bequest.counts.get(name, 0) for name in INHERITED_COUNTS}
            ledgers[name] = replace(ledger, proven_size=part.ledger.proven_size, **counts)
    return (m.Retire(key), state.accounts(ledgers)) if ledgers else None


def deduct_bequests(state: ShardState) -> Decision[None]:
    """Shard 0 has added them. A shard that was taken back meanwhile keeps its later counts."""
    for part in state.parts.values():
        ledger = part.ledger
        if bequest := ledger.bequest:
            left = {
                name: max(0, getattr(ledger, name) - bequest.counts.get(name, 0))
                for name in INHERITED_COUNTS
            }
            debt = ledger.debt - bequest.debt
            yield j.Changed(part.name, replace(ledger, bequest=None, debt=debt, **left))


def retire(state: ShardState, epoch: int) -> Decision[None]:
    """If the shard is taken back, its parts begin like new ones."""
    for part in state.parts.values():
        old = part.ledger
        kept = j.Ledger(clears=old.clears, size=old.size, arrived=old.arrived)
        yield j.Changed(part.name, kept)
    yield j.Retired(epoch)
