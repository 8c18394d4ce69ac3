"""Overwriting mutable fields."""

from __future__ import annotations

from replaymesh.engine import journal as j
from replaymesh.engine import memory
from replaymesh.engine.machine import Decision
from replaymesh.engine.part import TablePart
from replaymesh.engine.state import ShardState
from replaymesh.protocol import messages as m


def overwrite(
    state: ShardState, part: TablePart, request: m.Overwrite, values: m.Payload, _: float
) -> Decision[m.Answer]:
    # A late repeat would undo the overwrites that have come since.
    if (count := part.overwritten.get(request.lane)) is not None:
        return m.Written(count)
    if part.layout is None:
        return m.Written(0)
    part.require_schema(request.schema)
    count = yield j.Overwrote(part.name, request.lane), values
    # The list of what is unsaved takes memory.
    if part.bytes > (allowed := memory.allowance(state, part)):
        yield j.Enforced(part.name, allowed)
    return m.Written(count)
