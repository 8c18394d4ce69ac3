"""The causes for a `DataWarning` that shards report in their statuses."""

from __future__ import annotations

from collections.abc import Collection

from replaymesh.model.settings.table import Table
from replaymesh.protocol.connections import Connections
from replaymesh.protocol.messages import TableStatus
from replaymesh.protocol.shortage import cure, scarce
from replaymesh.session.notices import Cause, Notices


def proven_size(statuses: Collection[TableStatus]) -> int:
    """The most that the whole buffer is known to have held, which is what minSize asks about."""
    peaks = proven = 0
    for status in statuses:
        peaks += status.peak_size
        proven = status.proven_size if status.proven_size > proven else proven
    return max(peaks, proven)


def items_that_fit(connections: Connections, table: str) -> int | None:
    """What the table holds, if a lack of room keeps every shard from holding more."""
    known = connections.statuses[table]
    members = [known.get(shard) for shard in range(connections.config.shards)]
    if all(status is not None and status.is_out_of_room for status in members):
        return sum(status.size for status in known.values())
    return None


def check_status(notices: Notices, connections: Connections, table: Table, shard: int) -> None:
    name, known = table.name, connections.statuses[table.name]
    status, statuses = known[shard], known.values()

    def add_shortage(cause: Cause, effect: str) -> None:
        if notices.is_new(cause, name):
            notices.add(cause, name, f"table {name!r} {effect}: {cure(table, statuses)}")

    if status.lost:
        notices.add(
            Cause.SHARD_LOST_ITEMS,
            name,
            f"shard {shard} started without {status.lost} items of table {name!r} that it once had:"
            " its log says why, and an archive from save can be loaded to replace them",
        )
    if status.damaged:
        notices.add(
            Cause.VALUES_DAMAGED,
            name,
            f"shard {shard} has dropped {status.damaged} items of table {name!r}, as their values"
            " on its volume were damaged or missing: its log names the files, and the disk may be"
            " failing",
        )
    if status.exhausted:
        notices.add(
            Cause.OUT_OF_ATTEMPTS,
            name,
            f"shard {shard} has dropped {status.exhausted} items of table {name!r}, as maxAttempts"
            " claims of each at one stage ended with no update: look at its workers, or give them"
            " a longer lease",
        )
    if status.storage_problem and table.spill:
        notices.add(
            Cause.VALUES_UNREADABLE,
            name,
            f"draws from table {name!r} leave out the items that shard {shard} cannot give:"
            f" {status.storage_problem}. Mend its volume, or delete a file that cannot be read to"
            " drop its items",
        )
    # The count of evictions outlasts a restart with more memory, but the shortage does not.
    what, needs = scarce([status]), status.needed_memory_bytes or status.needed_volume_bytes
    if status.evicted_for_room and (status.is_out_of_room or needs):
        add_shortage(
            Cause.EVICTED_FOR_MEMORY,
            f"evicts items early, as the {what} of shard {shard} is full at {status.size} items",
        )
    if not status.is_out_of_room:
        return
    if proven_size(statuses) < table.min_size:
        if (fitting := items_that_fit(connections, name)) is not None:
            add_shortage(
                Cause.MIN_SIZE_BEYOND_MEMORY,
                f"cannot reach its minSize of {table.min_size}, so samplers wait for ever,"
                f" as the shards' {what} is full at {fitting} items",
            )
    elif table.when_full == "block":
        add_shortage(
            Cause.WRITERS_BLOCKED_FOR_MEMORY,
            f"blocks writers early, as the {what} of shard {shard} is full at {status.size} items",
        )
