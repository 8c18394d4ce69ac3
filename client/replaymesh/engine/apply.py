"""The only code that changes a shard's state. It runs the same way live and on restore.

A new kind of change needs an entry in `journal`, a function here, and a decision that yields it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from replaymesh.engine import journal as j
from replaymesh.engine import rate_limiter
from replaymesh.engine.part import Lease, StageCount, TablePart
from replaymesh.engine.state import Departure, ShardState, read_accounts
from replaymesh.engine.topics import Topic
from replaymesh.model import _store
from replaymesh.model.config import BufferConfig
from replaymesh.model.errors import ProtocolError
from replaymesh.model.layout import TableLayout
from replaymesh.model.schema import Schema
from replaymesh.model.settings.table import MAX_STAGES, draws_distinct, fixed_differences
from replaymesh.protocol.messages import NO_LIMIT, Payload, Written
from replaymesh.protocol.reasons import Reason

LEASE_SECONDS = 10.0
_ALL_VERSIONS = (-(2**63), 2**63 - 1)
_UPDATE_BYTES = 16
_KEPT_OVERWRITE_ANSWERS = 4096
#: What a retiring shard's ledger adds to shard 0's.
_INHERITED_COUNTERS = (
    *("inserted", "sampled", "stale_updates", "debt"),
    *("evicted_for_capacity", "evicted_for_memory", "evicted_for_lag"),
    *("evicted_for_volume", "dropped_for_damage", "dropped_for_attempts"),
)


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
        # A blocked writer's every try trims. Waking samplers for that would have both spin.
        part.changes += kind is not j.Trimmed
        # The most frequent entry of all changes none of the figures, and so spares the call.
        if (store := part.table) is not None and (kind is not j.Drew or part.draws_change_items):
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


# --- Outcomes ---


def _outcome(
    part: TablePart, reported: tuple[int, int, int, int, bytes, bytes, float, int]
) -> j.Outcome:
    outcome = j.Outcome(*reported)
    part.evicted_for_room += outcome.evicted_for_memory + outcome.evicted_for_volume
    return outcome


def _count(part: TablePart, outcome: j.Outcome) -> None:
    ledger = part.ledger
    ledger.size = outcome.size
    ledger.evicted_for_capacity += outcome.evicted_for_capacity
    ledger.evicted_for_memory += outcome.evicted_for_memory
    ledger.evicted_for_lag += outcome.evicted_for_lag
    ledger.evicted_for_volume += outcome.evicted_for_volume


# --- Items come ---


def _wrote(state: ShardState, part: TablePart, entry: j.Wrote, batch: Payload, now: float) -> bool:
    """False if the write continues a block that has been closed. Then nothing has changed."""
    store, place = part.store, (entry.lane, entry.skip, entry.count, entry.closes, now)
    provenance, clock = entry.provenance, now + state.clock_offset
    if (outcome := entry.outcome) is not None:
        added = (outcome.added, outcome.default_priority)
        store.replay_insert(batch, *place, *added, provenance, entry.first_arrival, clock)
        store.replay_removal(outcome.removed)
    else:
        may_evict = part.settings.when_full == "evict"
        max_spilled = NO_LIMIT if entry.max_spilled_bytes is None else entry.max_spilled_bytes
        written = store.write(
            batch, *place, provenance, clock, entry.max_bytes, may_evict, max_spilled
        )
        if written is None:
            return False
        entry.count, entry.first_arrival, reported = written
        entry.outcome = _outcome(part, reported)
    account_for_write(state, part, entry)
    part.open_lanes.pop(entry.lane, None)
    if not entry.closes:
        part.open_lanes[entry.lane] = now
    return True


def account_for_write(state: ShardState, part: TablePart, entry: j.Wrote) -> None:
    """All that a write changes outside the store."""
    ledger, count, outcome = part.ledger, entry.count, entry.outcome
    if outcome is None:
        raise ProtocolError("a logged write lacks its outcome")
    peak_size = max(ledger.peak_size, outcome.size)
    if entry.origin == "move":
        ledger.moved_in += count
        # Passing these on too could go round in circles, between shards that all shed.
        if ledger.shed_to is not None:
            ledger.shed_to = min(part.capacity, ledger.shed_to + count)
    elif entry.origin == "return":
        _uncount(part, count)
    else:
        ledger.inserted += count
        if entry.origin == "writer" and part.settings.samples_per_insert:
            ledger.debt += rate_limiter.debt_for(part, count, peak_size)
    ledger.peak_size = peak_size
    ledger.arrived += count
    _count(part, outcome)
    answer = Written(count, entry.reason, outcome.evicted_for_lag)
    state.receipts.note_write(entry.lane, entry.number, answer)


def _turned_away(state: ShardState, entry: j.TurnedAway, _: Payload) -> None:
    state.receipts.note_write(entry.lane, entry.number, Written(0, entry.reason))


def _took_back(state: ShardState, part: TablePart, entry: j.TookBack, *_: object) -> None:
    part.store.replay_removal(entry.removed)
    part.store.close_lane(entry.lane)
    part.ledger = entry.ledger
    state.receipts.note_write(entry.lane, entry.number, Written(0, entry.reason))


def _copied(
    state: ShardState, part: TablePart, entry: j.Copied, batch: Payload, now: float
) -> None:
    part.store.replay_export(batch, now, entry.provenance, now + state.clock_offset)


# --- Items go ---


def _enforced(state: ShardState, part: TablePart, entry: j.Enforced, *_: object) -> None:
    store, settings = part.store, part.settings
    if entry.outcome is not None:
        part.store.replay_removal(entry.outcome.removed)
    else:
        # The store gets its limits only here. On restore it has none, and so evicts nothing itself.
        mass_rule = (settings.alpha, settings.epsilon, settings.priority_decay)
        store.configure(_item_limit(part), *mass_rule, *_allowed_versions(state, part))
        if store.measure()[3] > entry.max_bytes or part.spilled_bytes > entry.max_spilled_bytes:
            store.shrink_to(entry.max_bytes, settings.when_full == "evict", entry.max_spilled_bytes)
        entry.outcome = _outcome(part, part.store.take_outcome())
    _count(part, entry.outcome)


def _item_limit(part: TablePart) -> int:
    if part.settings.when_full == "block" or not part.is_member:
        return NO_LIMIT
    is_shedding = part.ledger.shed_to is not None
    return max(part.capacity, part.ledger.limit_while_shedding * is_shedding)


def _allowed_versions(state: ShardState, part: TablePart) -> tuple[int, int]:
    lag, policy = part.settings.max_policy_lag, state.topics[part.settings.policy_topic]
    if lag is None or policy.stamp == 0:
        return _ALL_VERSIONS
    loaded = part.ledger.highest_version
    highest = policy.highest_version if loaded is None else max(loaded, policy.highest_version)
    # Without a roll-back, an item is ahead only because its writer heard of a version first.
    return policy.version - lag, policy.version if policy.version < highest else _ALL_VERSIONS[1]


def _deleted(state: ShardState, part: TablePart, entry: j.Deleted, *_: object) -> None:
    if entry.outcome is not None:
        part.store.replay_removal(entry.outcome.removed)
    else:
        part.store.erase(entry.ids)
        entry.ids, entry.outcome = b"", _outcome(part, part.store.take_outcome())
        part.damaged += entry.damaged
        part.exhausted += entry.exhausted
    _count(part, entry.outcome)
    part.ledger.dropped_for_damage += entry.damaged
    part.ledger.dropped_for_attempts += entry.exhausted


def _cleared(state: ShardState, part: TablePart, entry: j.Cleared, *_: object) -> None:
    part.ledger = entry.ledger
    _replace_store(state, part)


def _departed(
    state: ShardState, part: TablePart, entry: j.Departed, batch: Payload, _: float
) -> None:
    if entry.outcome is not None:
        part.store.replay_removal(entry.outcome.removed)
    else:
        part.store.erase(entry.ids)
        entry.ids, entry.outcome = b"", _outcome(part, part.store.take_outcome())
    _count(part, entry.outcome)
    part.ledger.moved_out += entry.count
    part.ledger.peak_size = max(0, part.ledger.peak_size - entry.count)
    state.departure = Departure(part.name, bytes(batch), entry.count, provenance=entry.provenance)


def _still_departing(state: ShardState, entry: j.StillDeparting, batch: Payload) -> None:
    table = state.part(entry.table).name
    state.departure = Departure(
        table, bytes(batch), entry.count, entry.delivered, entry.write, entry.provenance
    )


def _progressed(state: ShardState, entry: j.Progressed, _: Payload) -> None:
    if state.departure is None:
        raise ProtocolError("the log has the progress of a hand-over, but not its items")
    departure = state.departure._replace(delivered=entry.delivered, write=entry.write)
    state.departure = departure if departure.delivered < departure.items else None


# --- Learners ---


def _updated(_: ShardState, part: TablePart, entry: j.Updated, updates: Payload, __: float) -> None:
    if part.table is None:
        part.ledger.stale_updates += len(updates) // _UPDATE_BYTES
    else:
        part.ledger.stale_updates += part.table.update(updates)


def _overwrote(
    state: ShardState, part: TablePart, entry: j.Overwrote, values: Payload, now: float
) -> int:
    count = _store.overwrite(part.store, values, now + state.clock_offset)
    part.overwritten[entry.lane] = count
    if len(part.overwritten) > _KEPT_OVERWRITE_ANSWERS:
        part.overwritten.popitem(last=False)
    return count


def _saved_overwrites(
    _: ShardState, part: TablePart, entry: j.SavedOverwrites, saved: Payload, __: float
) -> None:
    _store.replay_overwrites(part.store, saved)


def _drew(state: ShardState, part: TablePart, entry: j.Drew, _: Payload, now: float) -> Any:
    store, draw, ids, sidecar = part.store, entry.draw, b"", b""
    count = draw.count
    rows: memoryview | _store.BatchJob | None
    if entry.into is not None:
        rows, age_seconds = _store.draw_batch(store, entry.into, count, draw.seed, now)
    else:
        how = (draw.seed, draw.columns, entry.max_bytes, now, entry.is_whole, entry.narrows)
        if entry.part is None:
            rows, ids, age_seconds, sidecar = store.draw(count, *how, entry.holes)
        else:
            most_rows, *limits = entry.part
            stage = MAX_STAGES if draw.stage is None else draw.stage
            rows, ids, age_seconds, sidecar = store.draw_part(
                most_rows, *how, entry.holes, limits[0], limits[1], draw.excluded, stage
            )
            count = len(ids) // 8
    if rows is None:
        return None
    if draw.stage is not None:
        part.leases[draw.lease] = Lease(ids, now + LEASE_SECONDS)
        return rows, sidecar, ids
    part.drawn += count
    part.drawn_age_seconds += age_seconds
    part.ledger.debt -= draw.charge
    if ids and part.settings.max_times_sampled:
        part.leases[draw.lease] = Lease(ids, now + LEASE_SECONDS)
    else:
        part.ledger.sampled += count
    return rows, sidecar, ids


def _delivered(state: ShardState, part: TablePart, entry: j.Delivered, *_: object) -> None:
    store = part.store
    if entry.outcome is not None:
        store.replay_states(entry.states)
        part.store.replay_removal(entry.outcome.removed)
    elif lease := part.leases.pop(entry.lease, None):
        store.end_lease(lease.ids, True)
        entry.outcome = _outcome(part, part.store.take_outcome())
        entry.states = b"" if state.journal is None else store.states_of(lease.ids)
    else:
        raise ProtocolError("a delivery names no lease")
    _count(part, entry.outcome)
    part.ledger.sampled += entry.count
    part.ledger.debt = entry.debt
    state.receipts.note_finished(entry.lease)


def _uncounted(
    state: ShardState, part: TablePart, entry: j.Uncounted, states: Payload, _: float
) -> None:
    part.store.replay_states(states)
    _uncount(part, entry.count)
    state.receipts.note_finished(entry.key)


def _uncount(part: TablePart, count: int) -> None:
    part.ledger.sampled -= min(count, part.ledger.sampled)
    if part.settings.samples_per_insert is not None:
        part.ledger.debt += count


def _refunded(_: ShardState, part: TablePart, entry: j.Refunded, *__: object) -> None:
    part.ledger.sampled -= min(entry.count, part.ledger.sampled)
    if lease := part.leases.pop(entry.lease, None):
        part.store.end_lease(lease.ids, False)


def _renewed(_: ShardState, part: TablePart, entry: j.Renewed, __: Payload, now: float) -> None:
    part.leases[entry.lease] = part.leases.pop(entry.lease)._replace(expires_at=now + LEASE_SECONDS)


def _debt_changed(_: ShardState, part: TablePart, entry: j.DebtChanged, *__: object) -> None:
    part.ledger.debt += entry.amount


def _size_proven(_: ShardState, part: TablePart, entry: j.SizeProven, *__: object) -> None:
    part.ledger.proven_size = entry.size


def _changed(
    state: ShardState, part: TablePart, entry: j.Changed, states: Payload, _: float
) -> None:
    if entry.removed or states:
        part.store.replay_states(states)
        part.store.replay_removal(entry.removed)
    part.ledger = entry.ledger
    if entry.key:
        state.receipts.note_finished(entry.key)


# --- Stages, and users' leases ---


def _leased(_: ShardState, part: TablePart, entry: j.Leased, leases: Payload, __: float) -> None:
    _store.grant(part.store, leases, entry.are_attempts)
    part.has_leases = True
    _take_from_draws(part, memoryview(leases).cast("Q")[::3].tobytes())


def _take_from_draws(part: TablePart, ids: bytes) -> None:
    """The end of a draw that had these items must not undo what has happened to them since."""
    taken = set(memoryview(ids).cast("Q")) if part.leases else set()
    for key, lease in list(part.leases.items()):
        if not taken.isdisjoint(drawn := memoryview(lease.ids).cast("Q")):
            if left := [id for id in drawn if id not in taken]:
                part.leases[key] = Lease(np.array(left, "<u8").tobytes(), lease.expires_at, False)
            else:
                del part.leases[key]


def _leases_ended(
    state: ShardState, part: TablePart, entry: j.LeasesEnded, _: Payload, now: float
) -> bytes:
    max_attempts = part.settings.max_attempts or 2**32 - 1
    return _store.expire_leases(part.store, now + state.clock_offset, max_attempts)


def _advanced(
    state: ShardState, part: TablePart, entry: j.Advanced, payload: Payload, now: float
) -> Written:
    store, view, at = part.store, memoryview(payload), 8 * entry.items
    assert part.layout is not None
    max_item_bytes = NO_LIMIT if entry.outcome else state.budget.transit_bytes * 3 // 4
    given = (part.layout.of_stage(entry.stage).store, entry.stage, view[:at], view[at:])
    ids, too_early = _store.advance(store, *given, max_item_bytes, now, now + state.clock_offset)
    if entry.outcome is not None:
        store.replay_removal(entry.outcome.removed)
    else:
        _take_from_draws(part, ids)
        store.shrink_to(entry.max_bytes, part.settings.when_full == "evict")
        entry.count, entry.outcome = len(ids) // 8, _outcome(part, store.take_outcome())
    _count(part, entry.outcome)
    answer = Written(entry.count, Reason.EARLY * bool(too_early), entry.outcome.evicted_for_lag)
    state.receipts.note_write(entry.lane, entry.number, answer)
    return answer


def _acknowledged(state: ShardState, part: TablePart, entry: j.Acknowledged, *_: object) -> None:
    store = part.store
    if entry.outcome is not None:
        _store.replay_acknowledgement(store, entry.states)
        store.replay_removal(entry.outcome.removed)
    else:
        ids = _store.acknowledge(store, entry.ids)
        _take_from_draws(part, ids)
        entry.ids, entry.count, entry.states = b"", len(ids) // 8, store.states_of(ids)
        entry.outcome = _outcome(part, store.take_outcome())
    _count(part, entry.outcome)
    part.ledger.sampled += entry.count
    state.receipts.note_write(entry.lane, entry.number, Written(entry.count))


def _still_acknowledged(
    _: ShardState, part: TablePart, entry: j.StillAcknowledged, states: Payload, __: float
) -> None:
    _store.replay_acknowledgement(part.store, states)


# --- Memory ---


def _trimmed(_: ShardState, part: TablePart, entry: j.Trimmed, *__: object) -> None:
    part.store.shrink_to(entry.max_bytes, False, entry.max_spilled_bytes)


def _closed_blocks(_: ShardState, part: TablePart, entry: j.ClosedBlocks, *__: object) -> None:
    if part.table is None:
        return
    if entry.lane is None:
        part.table.close_blocks()
        part.open_lanes.clear()
    else:
        part.table.close_lane(entry.lane)
        part.open_lanes.pop(entry.lane, None)


def _found_missing(_: ShardState, part: TablePart, entry: j.FoundMissing, *__: object) -> None:
    part.lost, part.ledger.size = entry.count, part.size


# --- Config, schemas and topics ---


def _configured(state: ShardState, entry: j.Configured, _: Payload) -> None:
    config = BufferConfig.from_json(entry.config)
    _drop_removed_tables(state, config)
    names = {table.name for table in config.tables}
    # After damage to the log, a later config may have been taken ahead of its turn.
    if all(name in names for name, part in state.parts.items() if part.layout):
        adopt_config(state, config)
    for table, ledger in entry.ledgers.items():
        state.part(table).ledger = ledger


def _drop_removed_tables(state: ShardState, config: BufferConfig) -> None:
    removed = config.removed_since(state.config.epoch)
    for name in removed & state.parts.keys():
        del state.parts[name]
    if state.departure is not None and state.departure.table in removed:
        state.departure = None


def adopt_config(state: ShardState, config: BufferConfig) -> None:
    tables = {table.name: table for table in config.tables}
    for name, part in state.parts.items():
        if part.layout and fixed_differences(part.settings, tables[name]):
            raise ProtocolError(f"the log changes the fixed settings of table {name!r}")
    if config.shards > state.config.shards:
        state.grown_at = config.epoch
    state.config = config
    # On restore, the tables so far are the boot config's, and may differ in any way.
    state.parts = {name: state.parts.get(name) or TablePart(tables[name]) for name in tables}
    for name, part in state.parts.items():
        part.settings = settings = tables[name]
        part.shards, part.capacity = config.shards, config.capacity_part(settings, state.ordinal)
        part.draws_distinct = draws_distinct(settings)
        part.draws_change_items = part.draws_distinct or settings.priority_decay != 1
        part.draws_change_items |= bool(settings.stages)
        part.is_member = state.ordinal < config.shards
        part.changes += 1


def _schema_fixed(state: ShardState, part: TablePart, entry: j.SchemaFixed, *_: object) -> None:
    if part.layout is None:
        part.layout = TableLayout(part.settings, Schema.from_json(entry.schema))
        part.fingerprint = part.layout.fingerprint
        _replace_store(state, part)


def _replace_store(state: ShardState, part: TablePart) -> None:
    if part.layout is None:
        return
    settings = part.settings
    selection = (settings.sampler, settings.remover, settings.max_times_sampled or 0)
    part.table = _store.Table(
        part.layout.store, *selection, state.ids, state.seed, bool(settings.spill)
    )
    if state.journal is not None:
        part.table.record_changes()
    part.leases.clear()
    part.open_lanes.clear()


def _published(state: ShardState, entry: j.Published, value: Payload) -> None:
    state.topics.put(entry.topic, Topic(entry.stamp, entry.version, entry.highest_version, value))


def _reserved_chunks(state: ShardState, entry: j.ReservedChunks, _: Payload) -> None:
    state.chunks.reserve((entry.topic, entry.stamp), entry.bytes)


def _stored_chunk(state: ShardState, entry: j.StoredChunk, chunk: Payload) -> None:
    state.chunks.put((entry.topic, entry.stamp), entry.index, chunk)


def _dropped_chunks(state: ShardState, entry: j.DroppedChunks, _: Payload) -> None:
    state.chunks.drop((entry.topic, entry.stamp))


def _began(state: ShardState, entry: j.Began, accounts: Payload) -> None:
    """With no payload, only what later entries cannot be read without."""
    _configured(state, j.Configured(entry.config, {}), b"")
    for table, schema in entry.schemas.items():
        apply(state, j.SchemaFixed(table, schema), b"", 0.0)
    for table in state.parts:
        apply(state, j.ClosedBlocks(table), b"", 0.0)
    state.ids.next = max(state.ids.next, entry.next_id)
    if accounts:
        saved = read_accounts(accounts)
        state.receipts.merge(saved.lanes, saved.finished)
        for table, ledger in saved.ledgers.items():
            state.part(table).ledger = ledger


# --- Leaving ---


def _inherited(state: ShardState, entry: j.Inherited, accounts: Payload) -> None:
    """The receipts may grow between repeats, but the counters are added only once."""
    theirs = read_accounts(accounts)
    state.receipts.merge(theirs.lanes, theirs.finished)
    if state.receipts.has_finished(entry.key):
        return
    state.receipts.note_finished(entry.key)
    for name in theirs.ledgers.keys() & state.parts.keys():
        mine, other = state.parts[name].ledger, theirs.ledgers[name]
        for counter in _INHERITED_COUNTERS:
            setattr(mine, counter, getattr(mine, counter) + getattr(other, counter))
        mine.proven_size = max(mine.proven_size, other.proven_size)


def _retired(state: ShardState, entry: j.Retired, _: Payload) -> None:
    state.retired_at = entry.epoch


_TABLE_CHANGES: dict[type, Callable[..., Any]] = {
    j.Wrote: _wrote,
    j.TookBack: _took_back,
    j.Copied: _copied,
    j.Enforced: _enforced,
    j.Deleted: _deleted,
    j.Cleared: _cleared,
    j.Departed: _departed,
    j.Updated: _updated,
    j.Overwrote: _overwrote,
    j.SavedOverwrites: _saved_overwrites,
    j.Drew: _drew,
    j.Delivered: _delivered,
    j.Uncounted: _uncounted,
    j.Refunded: _refunded,
    j.Renewed: _renewed,
    j.Leased: _leased,
    j.LeasesEnded: _leases_ended,
    j.Advanced: _advanced,
    j.Acknowledged: _acknowledged,
    j.StillAcknowledged: _still_acknowledged,
    j.DebtChanged: _debt_changed,
    j.SizeProven: _size_proven,
    j.Changed: _changed,
    j.Trimmed: _trimmed,
    j.ClosedBlocks: _closed_blocks,
    j.FoundMissing: _found_missing,
    j.SchemaFixed: _schema_fixed,
}
_SHARD_CHANGES: dict[type, Callable[..., None]] = {
    j.Began: _began,
    j.Configured: _configured,
    j.TurnedAway: _turned_away,
    j.StillDeparting: _still_departing,
    j.Progressed: _progressed,
    j.Published: _published,
    j.ReservedChunks: _reserved_chunks,
    j.StoredChunk: _stored_chunk,
    j.DroppedChunks: _dropped_chunks,
    j.Inherited: _inherited,
    j.Retired: _retired,
}
