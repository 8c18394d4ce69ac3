"""Which stage of a table a wait is for, in the user's terms."""

from __future__ import annotations

from collections.abc import Collection

from replaymesh.model.settings.table import Table
from replaymesh.protocol.messages import TableStatus
from replaymesh.protocol.shortage import cure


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
