"""What to tell the user when memory or the volume, and not the capacity, limits a table."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from replaymesh.model.settings.table import Table
from replaymesh.protocol.messages import TableStatus

_MIB, _GIB = 1 << 20, 1 << 30


def scarce(statuses: Iterable[TableStatus]) -> str:
    """What the shards are short of."""
    return "volume" if any(status.needed_volume_bytes for status in statuses) else "memory"


def cure(table: Table, statuses: Collection[TableStatus]) -> str:
    if volume := max((status.needed_volume_bytes for status in statuses), default=0):
        return (
            f"its capacity of {table.capacity} needs {quantity(volume)} of storage for each shard"
        )
    needed = max((status.needed_memory_bytes for status in statuses), default=0)
    if not needed:
        return "give the shards more memory, or add shards"
    return (
        f"its capacity of {table.capacity} needs memory: {quantity(needed)} on each shard,"
        " or more shards"
    )


def quantity(size: int) -> str:
    """Rounded up, by at most a quarter."""
    if size > 4 * _GIB:
        return f"{-(-size // _GIB)}Gi"
    step = 256 if size > _GIB else 32
    mebibytes = -(-size // (step * _MIB)) * step
    return f"{mebibytes}Mi" if mebibytes % 1024 else f"{mebibytes // 1024}Gi"
