"""How the tables of a shard share the memory that its topics leave, and its volume.

Each table can count on a reserve, and may use whatever the others do not. So that one table cannot
take every byte as it is freed, it also leaves a margin for the tables that have a better claim.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection

from replaymesh.engine.part import TablePart
from replaymesh.engine.state import ShardState
from replaymesh.model import volume_budget
from replaymesh.model.budget import NO_LIMIT, RESERVED_SHARE, Budget

#: With less free memory than this, about two writes, a table counts as full.
_HEADROOM_BYTES = 8 << 20
#: For the headroom, and for the error in scaling a table's present size up to its capacity.
_ESTIMATE_MARGIN = 1.15
_MEMORY, _SPILLED = operator.attrgetter("bytes"), operator.attrgetter("spilled_bytes")


def allowance(state: ShardState, part: TablePart) -> int:
    """The memory that this table may use now."""
    available = state.budget.store_bytes - state.topics.bytes
    if state.chunks.bytes:
        available -= min(
            state.chunks.wanted_bytes,
            max(state.chunks.bytes, topic_room(state) - state.topics.bytes),
        )
    if state.volume is not None:
        available -= state.volume.index_bytes
    if len(state.parts) == 1:
        return available
    return _share(available, part, state.parts.values(), _MEMORY)


def topic_room(state: ShardState) -> int:
    """What all values of all topics may take, with their chunks."""
    return int(state.budget.store_bytes * (1 - RESERVED_SHARE))


def spill_allowance(state: ShardState, part: TablePart) -> int:
    """The bytes that this table may keep on the volume now."""
    if not part.settings.spill:
        return NO_LIMIT
    spilling = [each for each in state.parts.values() if each.settings.spill]
    return _share(spill_budget(state), part, spilling, _SPILLED)


def spill_budget(state: ShardState) -> int:
    return volume_budget.room_for_values(volume_bytes(state), state.budget, held_bytes(state))


def volume_bytes(state: ShardState) -> int:
    """The declared size, or less if that is all that the file system has."""
    found = 0 if state.volume is None else state.volume.size_bytes
    return min(found, state.config.volume_bytes or NO_LIMIT)


def held_bytes(state: ShardState) -> int:
    return (
        state.topics.bytes + state.chunks.bytes + sum([part.bytes for part in state.parts.values()])
    )


def _share(
    available: int, part: TablePart, parts: Collection[TablePart], used: Callable[[TablePart], int]
) -> int:
    reserve = int(available * RESERVED_SHARE) // len(parts)
    for other in parts:
        if other is not part:
            claim = used(other)
            if other.size and _gives_way(part, other, is_smaller=claim < used(part)):
                room = claim * max(0, other.capacity - other.size) // other.size
                claim += min(room, reserve // 2)
            available -= max(reserve, claim)
    return max(reserve, available)


def _gives_way(part: TablePart, other: TablePart, is_smaller: bool) -> bool:
    if part.settings.when_full == "evict":
        # Giving way costs it items, so it does that only down to an equal share.
        return is_smaller and other.waiters.lacks_items()
    return not part.waiters.lacks_items() and (is_smaller or other.waiters.lacks_items())


def has_headroom(used_bytes: int, allowed_bytes: int) -> bool:
    return used_bytes < allowed_bytes - min(allowed_bytes // 10, _HEADROOM_BYTES)


def fits_stage(
    state: ShardState, part: TablePart, stage: int, size_bytes: int, is_new: bool = True
) -> bool:
    """Whether a blocking table has room for so much more at this stage, or past its last one.

    Items grow, and leave only once they are finished. So unfinished ones get half of the memory,
    new ones half of that, and a stage that has none may always take some. Then the items of the
    last stage that has any can move on, until the finished ones take half of the memory.
    """
    *unfinished, finished = counts = part.stages
    # Items from another shard may be at any stage.
    is_empty = not any(count.items for count in ([counts[stage]] if is_new else unfinished))
    if part.settings.when_full != "block" or is_empty:
        return True
    allowed = allowance(state, part) - size_bytes
    if part.bytes > allowed:
        return False
    if stage == len(unfinished):
        return True
    if stage == 0 and is_new and len(unfinished) > 1 and counts[0].bytes > allowed // 4:
        return False
    # The index counts too, or it would take from the finished items' half.
    used = max(sum([count.bytes for count in unfinished]), part.bytes - finished.bytes)
    return used + size_bytes // 2 <= allowed // 2


def claimable(state: ShardState, part: TablePart, stage: int, count: int) -> int:
    """So many, or fewer if their updates would probably wait while their leases ran out."""
    own, following = part.stages[stage : stage + 2]
    claimed, item_bytes = own.items - own.candidates, following.bytes // max(1, following.items)
    while count and not fits_stage(state, part, stage + 1, (claimed + 2 * count) * item_bytes):
        count //= 2
    return count


def needed_for_capacity(state: ShardState, part: TablePart) -> int:
    """The `memory` with which this table could hold its capacity, at its present item size."""
    if not part.size:
        return 0
    tables = len(state.parts)
    own = part.bytes * max(part.capacity, part.size) / part.size
    if part.settings.stages:
        # All of them may be unfinished, and nearly as large as the largest.
        own = 2 * part.capacity * max(each.bytes / max(1, each.items) for each in part.stages)
    others = sum([other.bytes for other in state.parts.values()]) - part.bytes
    unreserved = 1 - RESERVED_SHARE * (tables - 1) / tables
    store_bytes = (
        (own * _ESTIMATE_MARGIN + others) / unreserved
        + state.topics.bytes
        + state.chunks.wanted_bytes
    )
    return Budget.memory_for(store_bytes)


def needed_volume(state: ShardState, part: TablePart) -> int:
    """The volume with which a table that spills could hold its capacity."""
    growth = max(part.capacity, part.size) / max(1, part.size)
    spilling = [each.spilled_bytes for each in state.parts.values() if each.settings.spill]
    unreserved = 1 - RESERVED_SHARE * (len(spilling) - 1) / len(spilling)
    spilled = sum(spilling) + part.spilled_bytes * (growth * _ESTIMATE_MARGIN - 1)
    held = held_bytes(state) + int(part.bytes * (growth - 1))
    return min(NO_LIMIT, volume_budget.volume_for(max(1, spilled / unreserved), state.budget, held))
