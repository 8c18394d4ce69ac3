"""How the tables of a shard share the memory that its topics leave.

Each table can count on a reserve, and may use whatever the others do not. So that one table cannot
take every byte as it is freed, it also leaves a margin for the tables that have a better claim.
"""

from __future__ import annotations

from replaymesh.engine.part import TablePart
from replaymesh.engine.state import ShardState
from replaymesh.model.budget import RESERVED_SHARE, Budget

#: With less free memory than this, about two writes, a table counts as full.
_HEADROOM_BYTES = 8 << 20
#: For the headroom, and for the error in scaling a table's present size up to its capacity.
_ESTIMATE_MARGIN = 1.15


def allowance(state: ShardState, part: TablePart) -> int:
    """The bytes that this table may use now."""
    available = state.budget.store_bytes - state.topics.bytes
    if len(state.parts) == 1:
        return available
    reserve = int(available * RESERVED_SHARE) // len(state.parts)
    for other in state.parts.values():
        if other is not part:
            claim = other.bytes
            if other.size and _gives_way(part, other):
                room = other.bytes * max(0, other.capacity - other.size) // other.size
                claim += min(room, reserve // 2)
            available -= max(reserve, claim)
    return max(reserve, available)


def _gives_way(part: TablePart, other: TablePart) -> bool:
    is_smaller = other.bytes < part.bytes
    if part.settings.when_full == "evict":
        # Giving way costs it items, so it does that only down to an equal share.
        return is_smaller and other.waiters.lacks_items()
    return not part.waiters.lacks_items() and (is_smaller or other.waiters.lacks_items())


def has_headroom(part: TablePart, allowed_bytes: int) -> bool:
    return part.bytes < allowed_bytes - min(allowed_bytes // 10, _HEADROOM_BYTES)


def needed_for_capacity(state: ShardState, part: TablePart) -> int:
    """The `memory` with which this table could hold its capacity, at its present item size."""
    if not part.size:
        return 0
    tables = len(state.parts)
    own = part.bytes * max(part.capacity, part.size) / part.size
    others = sum([other.bytes for other in state.parts.values()]) - part.bytes
    unreserved = 1 - RESERVED_SHARE * (tables - 1) / tables
    store_bytes = (own * _ESTIMATE_MARGIN + others) / unreserved + state.topics.bytes
    return Budget.memory_for(store_bytes)
