"""Which items leave a shard after a resize, and how a drained shard passes its accounts on."""

from __future__ import annotations

from msgspec.structs import replace

from replaymesh.engine import journal as j
from replaymesh.engine.decide.reads import export
from replaymesh.engine.decide.settings import enforce
from replaymesh.engine.machine import Decision
from replaymesh.engine.part import TablePart
from replaymesh.engine.state import ShardState
from replaymesh.protocol import messages as m

_BATCH_BYTES = 1 << 20


def depart(state: ShardState, part: TablePart, has_takers: bool) -> Decision[None]:
    excess = part.size - (part.ledger.shed_to or 0)
    # Items stay here, where they can be drawn, while there is nobody to take them.
    if excess > 0 and has_takers and not state.storage_problem():
        # Small enough that the shards which take them fill evenly.
        count = min(excess, 1 + part.settings.capacity // (32 * state.config.shards))
        max_bytes = min(_BATCH_BYTES, state.budget.transit_bytes // 4)
        batch, ids = export(state, part, 0, j.NO_ID, count, max_bytes, skip_leased=True)
        if ids:
            yield j.Departed(part.name, len(ids) // 8, ids), batch
    if part.size <= (part.ledger.shed_to or 0):
        yield from enforce(state, part)


def progress(delivered: int, write: tuple[int, int, int] | None) -> Decision[None]:
    yield j.Progressed(delivered, write)


def stop_shedding(part: TablePart) -> Decision[None]:
    """The others are full, so this shard keeps as much as its own capacity allows."""
    if part.ledger.shed_to is not None:
        yield j.Changed(part.name, replace(part.ledger, shed_to=part.capacity))


def inherit(request: m.Retire, accounts: m.Payload) -> Decision[m.Answer]:
    yield j.Inherited(request.key), accounts
    return m.Done()


def retire(state: ShardState, epoch: int) -> Decision[None]:
    """Shard 0 has the counters now, also if this shard is taken back."""
    for part in state.parts.values():
        old = part.ledger
        kept = j.Ledger(clears=old.clears, size=old.size, arrived=old.arrived)
        yield j.Changed(part.name, kept)
    yield j.Retired(epoch)
