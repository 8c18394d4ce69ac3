"""What a shard says of itself: a table's status with each reply, its report, and its inventory."""

from __future__ import annotations

from msgspec.structs import replace

from replaymesh.engine import memory, rate_limiter
from replaymesh.engine.part import TablePart
from replaymesh.engine.state import ShardState
from replaymesh.engine.volume import SLOW_DISK
from replaymesh.model.inventory import Inventory, TableInventory
from replaymesh.model.report import ShardReport, StageReport, TableReport
from replaymesh.protocol.messages import TableStatus

MAX_BLOCK_BYTES = 1 << 20


def changes(part: TablePart) -> int:
    return part.changes + part.waiters.changes


def why_undeliverable(state: ShardState, part: TablePart) -> str:
    """A table gives nothing while its values cannot be read, or a use could not be logged."""
    journal = state.journal
    if part.settings.spill and (problem := state.read_problem(part.name)):
        return problem
    is_logged = part.settings.max_times_sampled is not None or part.settings.stages
    if journal is None or not is_logged or not journal.is_failing:
        return ""
    return journal.problem or ""


def table_status(state: ShardState, part: TablePart) -> TableStatus:
    ledger, waiters, allowed_bytes = part.ledger, part.waiters, memory.allowance(state, part)
    # Open blocks are on average half full, and as much again is pinned while they are evicted.
    block_bytes = allowed_bytes // (16 * part.open_blocks + 64)
    has_headroom = memory.has_headroom(part.bytes, allowed_bytes)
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
    evicted, refused = part.evicted_for_room, waiters.refused_bytes
    if evicted or refused:
        is_full = not has_headroom or part.bytes + refused > allowed_bytes
        status.evicted_for_room = evicted
        status.is_out_of_room = part.size < part.capacity and is_full
        status.needed_memory_bytes = memory.needed_for_capacity(state, part)
    if part.settings.stages:
        _add_stages(status, state, part)
    if spills := part.settings.spill:
        _add_volume(status, state, part)
    if (part.draws_change_items or spills) and (problem := why_undeliverable(state, part)):
        status.candidates, status.mass, status.storage_problem = 0, 0.0, problem
    return status


def _add_stages(status: TableStatus, state: ShardState, part: TablePart) -> None:
    status.exhausted, status.stages = (
        part.exhausted,
        tuple(
            StageReport(
                name,
                count.candidates,
                count.items - count.candidates,
                count.items > 0 and not memory.claimable(state, part, number, 1),
            )
            for number, (name, count) in enumerate(
                zip(part.settings.stages or (), part.stages, strict=False)
            )
        ),
    )
    takes_writes = memory.fits_stage(state, part, 0, part.waiters.refused_bytes)
    status.has_room = status.has_room and takes_writes
    if part.waiters.refused_bytes or any(stage.lacks_memory for stage in status.stages):
        status.is_out_of_room |= part.size < part.capacity and not takes_writes
        status.needed_memory_bytes = memory.needed_for_capacity(state, part)


def _add_volume(status: TableStatus, state: ShardState, part: TablePart) -> None:
    allowed_bytes, refused = memory.spill_allowance(state, part), part.waiters.refused_bytes
    has_headroom = memory.has_headroom(part.spilled_bytes, allowed_bytes)
    status.has_room, status.damaged = status.has_room and has_headroom, part.damaged
    if not (part.evicted_for_room or refused):
        return
    # Whichever is fuller has been short.
    if part.spilled_bytes * memory.allowance(state, part) >= part.bytes * allowed_bytes:
        is_full = not has_headroom or part.spilled_bytes + refused > allowed_bytes
        status.is_out_of_room = part.size < part.capacity and is_full
        status.needed_volume_bytes = memory.needed_volume(state, part)


def shard_report(state: ShardState) -> ShardReport:
    is_moving, has_retired = state.is_moving(), state.retired_at == state.config.epoch
    spills = any(part.settings.spill for part in state.parts.values())
    return ShardReport(
        ordinal=state.ordinal,
        epoch=state.config.epoch,
        bytes=memory.held_bytes(state),
        budget_bytes=state.budget.store_bytes,
        tables={name: _table_report(state, part) for name, part in state.parts.items()},
        topics={name: topic.version for name, topic in state.topics.latest.items()},
        moving=is_moving,
        drained=state.is_leaving() and has_retired and not is_moving,
        storage_problem=state.storage_problem(),
        spill_budget_bytes=memory.spill_budget(state) if spills else None,
        volume_problem=_volume_problem(state),
        background_problem=state.chore_failures.problem(),
        chunk_bytes=state.chunks.bytes,
        volume_id=state.volume_id,
    )


def _volume_problem(state: ShardState) -> str | None:
    """A volume that is merely slower than the writers has none."""
    for name, part in state.parts.items():
        if part.settings.spill and (problem := state.read_problem(name)):
            return problem
    problem = None if state.volume is None else state.volume.write_problem
    return None if problem == SLOW_DISK else problem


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


def _table_report(state: ShardState, part: TablePart) -> TableReport:
    ledger, status = part.ledger, table_status(state, part)
    of_spilling = {"volume": ledger.evicted_for_volume, "damage": ledger.dropped_for_damage}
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
        }
        | (of_spilling if part.settings.spill else {})
        | ({"attempts": ledger.dropped_for_attempts} if part.settings.stages else {}),
        stale_updates=ledger.stale_updates,
        balance=rate_limiter.balance(part),
        drawn_age_seconds=part.drawn_age_seconds,
        drawn=part.drawn,
        waiting=dict(part.waiters.counts),
        waited_seconds=dict(part.waiters.seconds),
        moved_out=ledger.moved_out,
        moved_in=ledger.moved_in,
        lost=part.lost,
        spilled_bytes=part.spilled_bytes,
        is_volume_bound=status.is_out_of_room and status.needed_volume_bytes > 0,
        stages=tuple(
            replace(stage, workers_waiting=part.waiters.claimers[number])
            for number, stage in enumerate(status.stages)
        ),
        leased=part.stages[-1].leased,
    )


def inventory(state: ShardState, *, is_final: bool = False) -> Inventory:
    """A loss is reported again after a crash, which may have come before anyone saw the report."""
    tables = {
        name: TableInventory(
            size=part.size,
            bytes=part.bytes,
            arrived=part.ledger.arrived,
            lost=0 if is_final else part.lost,
            spilled_bytes=part.spilled_bytes,
        )
        for name, part in state.parts.items()
    }
    return Inventory(
        ordinal=state.ordinal,
        config=state.config.to_json(),
        bytes=memory.held_bytes(state),
        budget_bytes=state.budget.store_bytes,
        chunk_bytes=state.chunks.bytes,
        tables=tables,
    )
