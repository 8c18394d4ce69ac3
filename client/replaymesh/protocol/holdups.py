"""Why a write waits, and which stage of a table a wait is for, in the user's terms."""

from __future__ import annotations

from collections.abc import Collection

from replaymesh.model.settings.table import Table, ratio_tolerance
from replaymesh.protocol.messages import TableStatus
from replaymesh.protocol.reasons import Reason
from replaymesh.protocol.shortage import cure, scarce


def describe_refusal(
    table: Table, statuses: Collection[TableStatus], shard: int, reason: str
) -> str | None:
    """None unless the table's rules, or the shard's lack of room, keep the write out."""
    name = f"table {table.name!r}"
    match reason:
        case Reason.RATIO:
            return (
                f"writers to {name} are ahead of the samplers by more than the tolerance of"
                f" {ratio_tolerance(table):g} that samplesPerInsert allows"
            )
        case Reason.FULL:
            finished = sum(status.candidates for status in statuses)
            is_for_stage = 2 * finished < sum(status.size for status in statuses)
            holdup = describe_holdup(table, statuses) if is_for_stage else ""
            return f"{name} is full, and whenFull: block waits for a sampler to make room{holdup}"
        case Reason.MEMORY:
            return (
                f"{name} has filled the {scarce(statuses)} of shard {shard}, and whenFull: block"
                f" waits for a sampler to make room; {cure(table, statuses)}"
                + describe_holdup(table, statuses)
            )
        case Reason.BUSY:
            return f"shard {shard} has no room for more writes on their way"
    return None


def describe_storage_problem(shard: int, details: str) -> str:
    return f"shard {shard} cannot write to its storage: {details}"


def describe_holdup(
    table: Table, statuses: Collection[TableStatus], before: int | None = None
) -> str:
    """The end of a sentence, about the stage with most items among those `before` this one."""
    totals = []
    for number, name in enumerate((table.stages or ())[:before]):
        parts = [status.stages[number] for status in statuses if status.stages]
        waiting, claimed = sum(p.waiting for p in parts), sum(p.claimed for p in parts)
        totals.append(
            (waiting + claimed, number, name, waiting, any(p.lacks_memory for p in parts))
        )
    if not totals or not max(totals)[0]:
        return ""
    # A stage that lacks memory waits for the later ones, so the last of those is the cause.
    held_up = [total for total in totals if total[4]]
    later = [total for total in totals if total[0] and held_up and total[1] >= held_up[-1][1]]
    items, _, name, waiting, lacks_memory = later[-1] if later else max(totals)
    text = (
        f"; stage {name!r} holds it up, with {waiting} items waiting and {items - waiting} claimed"
    )
    if lacks_memory:
        return f"{text}, as memory has no room for what it adds: {cure(table, statuses)}"
    return text if items > waiting else f"{text}: no worker is at it"
