"""What to tell the user when memory, and not the capacity, limits a table."""

from __future__ import annotations

from collections.abc import Iterable

from replaymesh.model.settings.table import Table
from replaymesh.protocol.messages import TableStatus

_MIB, _GIB = 1 << 20, 1 << 30


def memory_cure(table: Table, statuses: Iterable[TableStatus]) -> str:
    needed = max((status.needed_memory_bytes for status in statuses), default=0)
    if not needed:
        return "give the shards more memory, or add shards"
    return (
        f"its capacity of {table.capacity} needs memory: {_quantity(needed)} on each shard,"
        " or more shards"
    )


def _quantity(size: int) -> str:
    """Rounded up, by at most a quarter."""
    if size > 4 * _GIB:
        return f"{-(-size // _GIB)}Gi"
    step = 256 if size > _GIB else 32
    mebibytes = -(-size // (step * _MIB)) * step
    return f"{mebibytes}Mi" if mebibytes % 1024 else f"{mebibytes // 1024}Gi"
