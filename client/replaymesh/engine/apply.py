"""The only way to change a shard's state. It runs the same way live and on restore.

Each kind of entry has a function beside it in `entries`, which is registered here.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from replaymesh.engine.entry import Durable, Entry
from replaymesh.engine.part import StageCount, TablePart
from replaymesh.engine.state import ShardState
from replaymesh.model import _store
from replaymesh.protocol.messages import Payload

#: How long applying a draw, or its renewal, keeps its items for the client.
LEASE_SECONDS = 10.0

_Kind = TypeVar("_Kind", bound=Entry)
_TableChange = Callable[[ShardState, TablePart, _Kind, Payload, float], Any]
_ShardChange = Callable[[ShardState, _Kind, Payload], None]
_TABLE_CHANGES: dict[type[Entry], _TableChange[Any]] = {}
_SHARD_CHANGES: dict[type[Entry], _ShardChange[Any]] = {}


def changes_table(kind: type[_Kind]) -> Callable[[_TableChange[_Kind]], None]:
    """Decorates the function for an entry with a `table`. Only `apply` can call it afterwards."""
    return lambda change: _TABLE_CHANGES.update({kind: change})


def changes_shard(kind: type[_Kind]) -> Callable[[_ShardChange[_Kind]], None]:
    """The same for an entry that changes no one table's items."""
    return lambda change: _SHARD_CHANGES.update({kind: change})


def durable_kinds() -> list[type[Durable]]:
    return [kind for kind in (*_TABLE_CHANGES, *_SHARD_CHANGES) if issubclass(kind, Durable)]


def apply(state: ShardState, entry: Any, payload: Payload, now: float) -> Any:
    """Raises an Error, and changes nothing, if the entry or its payload makes no sense here.

    Returns what the entry's own function does. False means no effect, and nothing to log.
    """
    kind = type(entry)
    if (change := _TABLE_CHANGES.get(kind)) is None:
        return _SHARD_CHANGES[kind](state, entry, payload)
    part = state.parts.get(entry.table) or state.part(entry.table)
    try:
        return change(state, part, entry, payload, now)
    finally:
        part.changes += entry.wakes_samplers
        if (store := part.table) is not None and (not entry.is_draw or part.draws_change_items):
            (
                part.size,
                part.candidates,
                part.mass,
                part.bytes,
                part.open_blocks,
                part.oldest_arrival,
                part.spilled_bytes,
            ) = store.measure()
            if part.has_leases:
                counts, part.lease_ends_at = _store.stage_counts(store)
                part.stages = list(map(StageCount._make, counts))
