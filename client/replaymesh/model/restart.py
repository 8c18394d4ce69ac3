"""How to start shards on stored data so that none of it is lost.

A shard applies its config and its budget as soon as it has read its log, and evicts for good. So
this is decided from the shards' inventories, before any of them starts.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping

from replaymesh.model.config import BufferConfig
from replaymesh.model.errors import InvalidInput
from replaymesh.model.inventory import Inventory
from replaymesh.model.membership import (
    budget_of,
    find_misfit,
    find_restart_misfit,
    find_spill_misfit,
)
from replaymesh.model.settings.resource import BufferSpec
from replaymesh.model.settings.table import Table, fixed_differences

#: 0.1.0 did not record its budget, and a full shard may be a little larger once it is restored.
#: Up to this much over the budget, its memory is taken to be unchanged.
_UNKNOWN_BUDGET_SLACK = 0.1


@dataclasses.dataclass(frozen=True)
class Stored:
    """What a directory holds."""

    #: The latest that any shard had.
    config: BufferConfig
    #: By ordinal, for the shards that have a log.
    inventories: Mapping[int, Inventory]

    @property
    def members(self) -> int:
        """How many shards may hold items."""
        return max([len(self.config.endpoints), *(ordinal + 1 for ordinal in self.inventories)])

    def sizes(self, table: str) -> dict[int, int]:
        inventories = self.inventories.items()
        return {o: each.tables[table].size for o, each in inventories if table in each.tables}


def is_at_risk(stored: Stored, declared: BufferSpec, shards: int | None) -> bool:
    """Whether this start could evict items or be refused, so that it needs exact inventories."""
    budget = budget_of(declared)
    tables = {table.name: table for table in declared.tables}
    if tables.keys() != {table.name for table in stored.config.tables}:
        return True
    pairs = [(old, tables[old.name]) for old in stored.config.tables]
    return (
        (shards is not None and shards < stored.config.shards)
        or any(not 0 < each.budget_bytes <= budget for each in stored.inventories.values())
        or any(new.capacity < old.capacity or _tightens_lag(old, new) for old, new in pairs)
        or any(fixed_differences(old, new) for old, new in pairs)
    )


def plan_restart(
    stored: Stored, declared: BufferSpec, shards: int | None
) -> tuple[BufferSpec, list[str]]:
    """The spec to start with, and what to warn of. Raises if the data does not fit.

    With None for `shards`, the stored count stays, and a resize that was cut short goes on.
    """
    warnings: list[str] = []
    is_resize = shards not in (None, stored.config.shards)
    before = {table.name: table for table in stored.config.tables}
    removed = before.keys() - {table.name for table in declared.tables}
    if removed and stored.inventories:
        raise InvalidInput(
            f"table {min(removed)!r} exists, and cannot be removed: declare it, or use another"
            " directory"
        )
    tables = tuple(
        _without_evictions(stored, before[t.name], t, is_resize, warnings)
        if t.name in before
        else t
        for t in declared.tables
    )
    if shards is None:
        shards = min(stored.config.shards, *(table.capacity for table in tables))
    spec = dataclasses.replace(declared, shards=shards, tables=tables)
    _check_each_shard(stored, spec, warnings)
    _check_count(stored, spec)
    return spec, warnings


def _without_evictions(
    stored: Stored, old: Table, new: Table, is_resize: bool, warnings: list[str]
) -> Table:
    """`new`, but with the stored value of each setting whose declared one would evict items."""
    sizes = stored.sizes(old.name)
    held = sum(sizes.values())
    # Only a change of the count has a shard hand its excess over. Otherwise it evicts it.
    staying = () if is_resize else range(stored.config.shards)
    overflows = held > new.capacity or any(
        sizes.get(ordinal, 0) > stored.config.capacity_part(new, ordinal) for ordinal in staying
    )
    if overflows and new.capacity < old.capacity and new.when_full == "evict":
        warnings.append(
            f"table {old.name!r} keeps its stored capacity of {old.capacity:,}, as the declared"
            f" {new.capacity:,} would evict some of its {held:,} items. Declare the stored value,"
            f" or call configure(capacity={new.capacity}) to shrink the table"
        )
        new = dataclasses.replace(new, capacity=old.capacity)
    if held and _tightens_lag(old, new):
        warnings.append(
            f"table {old.name!r} keeps its stored {_lag_arguments(old)}, as the declared values"
            f" could evict some of its {held:,} items. Declare the stored values, or call"
            f" configure({_lag_arguments(new)})"
        )
        new = dataclasses.replace(
            new, max_policy_lag=old.max_policy_lag, policy_topic=old.policy_topic
        )
    return new


def _tightens_lag(old: Table, new: Table) -> bool:
    return new.max_policy_lag is not None and (
        old.max_policy_lag is None
        or new.max_policy_lag < old.max_policy_lag
        or new.policy_topic != old.policy_topic
    )


def _lag_arguments(table: Table) -> str:
    return f"max_policy_lag={table.max_policy_lag}, policy_topic={table.policy_topic!r}"


def _check_each_shard(stored: Stored, spec: BufferSpec, warnings: list[str]) -> None:
    """A shard must hold all of its own log before it can hand anything over."""
    budget = budget_of(spec)
    has_new_tables = len(spec.tables) > len(stored.config.tables)
    excess = 0
    for ordinal, inventory in sorted(stored.inventories.items()):
        if (spec.volume_bytes or math.inf) < (stored.config.volume_bytes or math.inf) and (
            misfit := find_spill_misfit(dataclasses.replace(spec, shards=1), [inventory], 0)
        ):
            raise InvalidInput(
                f"the {misfit.held_bytes:,} bytes that shard {ordinal} has spilled would not fit"
                f" into storage.size, which has room for {misfit.room_bytes:,}. Nothing was"
                " changed. Serve with the earlier size, and first add shards or lower a capacity"
            )
        if not (misfit := find_restart_misfit(spec, inventory)):
            continue
        is_unknown = not inventory.budget_bytes
        if budget < inventory.budget_bytes or (
            is_unknown and inventory.bytes > budget * (1 + _UNKNOWN_BUDGET_SLACK)
        ):
            raise InvalidInput(
                f"the {misfit.held_bytes:,} bytes that shard {ordinal} holds would not fit into"
                f" memory {spec.memory}, which has room for {misfit.room_bytes:,}. Nothing was"
                " changed. Serve with the earlier memory, and first add shards or lower a capacity"
            )
        if is_unknown or has_new_tables:
            excess += misfit.held_bytes - misfit.room_bytes
    if excess:
        cause = ", as each new table has a reserve of its own" if has_new_tables else ""
        warnings.append(
            f"the stored items need {excess:,} bytes more than memory {spec.memory} has room"
            f" for{cause}, so tables that evict will lose that much. Raise memory to keep them"
        )


def _check_count(stored: Stored, spec: BufferSpec) -> None:
    budget, inventories = budget_of(spec), stored.inventories.values()
    has_less_memory = any(budget < inventory.budget_bytes for inventory in inventories)
    # A scale-down that was cut short has passed this check, with the memory that it had then.
    unchecked = stored.members if has_less_memory else stored.config.shards
    if spec.shards < unchecked and (misfit := find_misfit(spec, inventories, budget)):
        raise InvalidInput(
            f"{misfit.explain(spec)}. Serve the directory with shards={unchecked}, or raise"
            f" {misfit.setting}"
        )
