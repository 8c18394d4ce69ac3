"""Removing items at a client's request, or because their values are damaged."""

from __future__ import annotations

import logging

from msgspec.structs import replace

from replaymesh.engine import journal as j
from replaymesh.engine.decide.settings import enforce
from replaymesh.engine.machine import Decision
from replaymesh.engine.part import TablePart
from replaymesh.engine.state import ShardState
from replaymesh.engine.volume import FILE_ADDRESSES, AddressRange
from replaymesh.model import _store
from replaymesh.protocol import messages as m

log = logging.getLogger("replaymesh")


def delete(
    state: ShardState, part: TablePart, request: m.Delete, ids: m.Payload, _: float
) -> Decision[m.Answer]:
    if request.number and (earlier := state.receipts.earlier_answer(request.lane, request.number)):
        return earlier
    if part.layout is None:
        return m.Written(0)
    yield (entry := j.Deleted(part.name, bytes(ids), lane=request.lane, number=request.number))
    return m.Written(entry.count)


def drop_damaged(part: TablePart, damaged: list[AddressRange]) -> Decision[None]:
    """Remove the items that need these spilled values."""
    if ids := _store.ids_needing(part.store, damaged):
        files = sorted({begin // FILE_ADDRESSES for begin, _ in damaged})
        log.error(
            "table %r drops %d items, as their values are damaged or missing in the value files %s",
            *(part.name, len(ids) // 8, files[:16]),
        )
        yield j.Deleted(part.name, ids, damaged=len(ids) // 8)


def clear(state: ShardState, part: TablePart, request: m.Clear, *_: object) -> Decision[m.Answer]:
    if request.clears not in (None, part.ledger.clears):
        return m.Done()
    ledger = replace(part.ledger, clears=part.ledger.clears + 1, size=0, highest_version=None)
    yield j.Cleared(part.name, replace(ledger, debt=0.0, peak_size=0, proven_size=0))
    yield from enforce(state, part)
    return m.Done()
