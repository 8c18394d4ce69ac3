"""Removing items at a client's request."""

from __future__ import annotations

from msgspec.structs import replace

from replaymesh.engine import journal as j
from replaymesh.engine.decide.settings import enforce
from replaymesh.engine.machine import Decision
from replaymesh.engine.part import TablePart
from replaymesh.engine.state import ShardState
from replaymesh.protocol import messages as m


def delete(
    _: ShardState, part: TablePart, request: m.Delete, ids: m.Payload, __: float
) -> Decision[m.Answer]:
    before = part.size
    if part.layout is not None:
        yield j.Deleted(part.name, bytes(ids))
    return m.Written(before - part.size)


def clear(state: ShardState, part: TablePart, request: m.Clear, *_: object) -> Decision[m.Answer]:
    if request.clears not in (None, part.ledger.clears):
        return m.Done()
    ledger = replace(part.ledger, clears=part.ledger.clears + 1, size=0, highest_version=None)
    yield j.Cleared(part.name, replace(ledger, debt=0.0, peak_size=0, proven_size=0))
    yield from enforce(state, part)
    return m.Done()
