"""What a shard says of itself: a table's status with each reply, its report, and its inventory."""

from __future__ import annotations

from replaymesh.engine import memory, rate_limiter
from replaymesh.engine.part import TablePart
from replaymesh.engine.state import ShardState
from replaymesh.model.inventory import Inventory, TableInventory
from replaymesh.model.report import ShardReport, TableReport
from replaymesh.protocol.messages import TableStatus

MAX_BLOCK_BYTES = 1 << 20


def changes(part: TablePart) -> int:
    return part.changes + part.waiters.changes


def why_undeliverable(state: ShardState, part: TablePart) -> str:
    """A use-limited table gives nothing while the shard could not log the delivery."""
    journal = state.journal
    if journal is None or part.settings.max_times_sampled is None or not journal.is_failing:
        return ""
    return journal.problem or ""


def table_status(state: ShardState, part: TablePart) -> TableStatus:
    ledger, waiters, allowed_bytes = part.ledger, part.waiters, memory.allowance(state, part)
    # Open blocks are on average half full, and as much again is pinned while they are evicted.
    block_bytes = allowed_bytes // (16 * part.open_blocks + 64)
    has_headroom = memory.has_headroom(part, allowed_bytes)
    status = TableStatus(
        part.fingerprint,
        part.changes + waiters.changes,
        part.size,
        part.candidates,
        part.mass,
        part.capacity,
        has_headroom and part.size < part.capacity,
        ledger.peak_size,
        ledger.proven_size,
        ledger.clears,
        rate_limiter.balance(part) if part.settings.samples_per_insert else 0.0,
        waiters.blocks_writers() if waiters.writers else False,
        part.is_moving or (state.departure is not None and state.departure.table == part.name),
        block_bytes if block_bytes < MAX_BLOCK_BYTES else MAX_BLOCK_BYTES,
        ledger.evicted_for_lag,
    )
    status.lost, status.oldest_arrival = part.lost, part.oldest_arrival
    evicted, refused = part.evicted_for_memory_since_start, waiters.refused_bytes
    if evicted or refused:
        is_full = not has_headroom or part.bytes + refused > allowed_bytes
        status.evicted_for_memory = evicted
        status.is_memory_bound = part.size < part.capacity and is_full
        status.needed_memory_bytes = memory.needed_for_capacity(state, part)
    if part.draws_distinct and (problem := why_undeliverable(state, part)):
        status.candidates, status.mass, status.storage_problem = 0, 0.0, problem
    return status


def shard_report(state: ShardState) -> ShardReport:
    is_moving, has_retired = state.is_moving(), state.retired_at == state.config.epoch
    return ShardReport(
        ordinal=state.ordinal,
        epoch=state.config.epoch,
        bytes=_used_bytes(state),
        budget_bytes=state.budget.store_bytes,
        tables={name: _table_report(part) for name, part in state.parts.items()},
        topics={name: topic.version for name, topic in state.topics.latest.items()},
        moving=is_moving,
        drained=state.is_leaving() and has_retired and not is_moving,
        storage_problem=state.storage_problem(),
    )


def restoring_report(state: ShardState, fraction: float) -> ShardReport:
    return ShardReport(
        ordinal=state.ordinal,
        epoch=0,
        bytes=0,
        budget_bytes=state.budget.store_bytes,
        tables={},
        topics={},
        restoring=fraction,
    )


def _table_report(part: TablePart) -> TableReport:
    ledger = part.ledger
    return TableReport(
        size=part.size,
        capacity=part.capacity,
        bytes=part.bytes,
        pinned_bytes=0 if part.table is None else part.table.pinned_bytes(),
        mass=part.mass,
        inserted=ledger.inserted,
        sampled=ledger.sampled,
        evicted={
            "capacity": ledger.evicted_for_capacity,
            "memory": ledger.evicted_for_memory,
            "policy_lag": ledger.evicted_for_lag,
        },
        stale_updates=ledger.stale_updates,
        balance=rate_limiter.balance(part),
        drawn_age_seconds=part.drawn_age_seconds,
        drawn=part.drawn,
        waiting=dict(part.waiters.counts),
        waited_seconds=dict(part.waiters.seconds),
        moved_out=ledger.moved_out,
        moved_in=ledger.moved_in,
        lost=part.lost,
    )


def inventory(state: ShardState, *, is_final: bool = False) -> Inventory:
    """A loss is reported again after a crash, which may have come before anyone saw the report."""
    tables = {
        name: TableInventory(
            size=part.size,
            bytes=part.bytes,
            arrived=part.ledger.arrived,
            lost=0 if is_final else part.lost,
        )
        for name, part in state.parts.items()
    }
    return Inventory(
        ordinal=state.ordinal,
        config=state.config.to_json(),
        bytes=_used_bytes(state),
        budget_bytes=state.budget.store_bytes,
        tables=tables,
    )


def _used_bytes(state: ShardState) -> int:
    return state.topics.bytes + sum(part.bytes for part in state.parts.values())
