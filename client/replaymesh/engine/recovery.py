"""Rebuilding a shard's state from its journal, and what keeps that journal short and current.

A host restores with `replay` for each entry and then `finish_restore`. From then on it calls
`begin_stretch` at the start of each log segment, `save_priorities` every so often, and
`copy_forward` and `ShardState.log_topic` for whatever is live in a segment that it wants to drop.
"""

from __future__ import annotations

import contextlib
import dataclasses
from typing import NamedTuple

import msgspec
import numpy as np

from replaymesh.engine import journal as j
from replaymesh.engine.part import TablePart
from replaymesh.engine.state import Departure, ShardState, read_legacy
from replaymesh.engine.topics import Topic
from replaymesh.model.config import MAX_TABLES, BufferConfig
from replaymesh.model.errors import InvalidInput, ProtocolError
from replaymesh.model.schema import Schema
from replaymesh.model.settings.table import fixed_differences
from replaymesh.protocol.messages import NO_LIMIT, Payload, Written


def begin_stretch(state: ShardState) -> None:
    """Log all that later entries rely on. Writers' blocks are closed, so none spans two."""
    _close_blocks(state)
    state.log(j.Began(state.config.to_json(), state.schemas(), state.ids.next), state.legacy())
    if departure := state.departure:
        state.log(j.Departed(departure.table, departure.count), departure.batch)
        state.log(j.Progressed(departure.delivered, departure.write))


def save_priorities(state: ShardState, part: TablePart, slot_count: int) -> bool:
    """Log the changes among the next `slot_count` slots. Returns whether a sweep has ended."""
    states, has_ended = part.store.take_unsaved(slot_count) if part.layout else (b"", True)
    if states or (has_ended and part.current_ledger() != part.saved_ledger):
        state.log(j.Changed(part.name, part.current_ledger()), states)
        part.saved_ledger = msgspec.structs.replace(part.ledger)
    return has_ended


class Copy(NamedTuple):
    items: int
    bytes: int
    #: Runs of neighbouring steps. Items share steps only within one.
    runs: int


def copy_forward(state: ShardState, table: str, begin: int, end: int, max_bytes: int) -> Copy:
    """Log the oldest live items with ids in [begin, end)."""
    batch, packed_ids = state.parts[table].export(begin, end, NO_LIMIT, max_bytes)
    ids = np.frombuffer(packed_ids, "<i8")
    if len(ids):
        state.log(j.Copied(table, begin, int(ids[-1]) + 1), batch)
    return Copy(len(ids), len(batch), runs=int.from_bytes(batch[:4], "little"))


def replay(state: ShardState, entry: j.Entry, payload: Payload, now: float) -> None:
    """Repeat one logged change. Raises an Error if the entry makes no sense here."""
    match entry:
        case j.Began():
            replay_tables(state, entry)
            legacy = read_legacy(payload)
            state.receipts.merge(legacy.lanes, legacy.finished)
            _replay_ledgers(state, legacy.ledgers)
        case j.Configured():
            _replay_config(state, entry.config)
            _replay_ledgers(state, entry.ledgers)
        case j.SchemaFixed():
            _replay_schema(state.part(entry.table), entry.schema)
        case j.Wrote():
            _replay_write(state, entry, payload, now)
        case j.Copied():
            state.part(entry.table).store.replay_export(payload, now)
        case j.Changed():
            part = state.part(entry.table)
            if entry.removed or payload:
                part.store.replay_removal(entry.removed)
                part.store.replay_states(payload)
            part.ledger = entry.ledger
            if entry.lease:
                state.receipts.note_finished(entry.lease)
        case j.Cleared():
            state.part(entry.table).replace_store()
            state.part(entry.table).ledger = entry.ledger
        case j.Published():
            topic = Topic(entry.stamp, entry.version, entry.highest_version, bytes(payload))
            state.topics.put(entry.topic, topic)
        case j.Departed():
            state.part(entry.table).store.replay_removal(entry.removed)
            # A repeat at the start of a stretch: the Progressed after it may have been torn off.
            if entry.removed or state.departure is None:
                state.departure = Departure(entry.table, bytes(payload), entry.count)
        case j.Progressed():
            if state.departure is None:
                raise ProtocolError("the log has the progress of a hand-over, but not its items")
            state.departure.delivered, state.departure.write = entry.delivered, entry.write
            if entry.delivered >= state.departure.count:
                state.departure = None
        case j.Inherited():
            state.inherit(entry.bequest, payload)
    for part in state.parts.values():
        part.take_removed()


def replay_tables(state: ShardState, began: j.Began) -> None:
    """The part of a Began that later entries cannot be read without."""
    _replay_config(state, began.config)
    for table, schema in began.schemas.items():
        _replay_schema(state.part(table), schema)
    _close_blocks(state)
    state.ids.next = max(state.ids.next, began.next_id)


def skip(state: ShardState, entry: j.Entry | None) -> None:
    """Make the best of an entry that cannot be replayed, or with None of some that are lost.

    Blocks that it may have begun anew are closed, so that no later write continues a wrong one.
    """
    with contextlib.suppress(InvalidInput, ProtocolError):
        match entry:
            case None:
                _close_blocks(state)
            case j.Began():
                replay_tables(state, entry)
            case j.Wrote():
                state.receipts.note_write(entry.lane, entry.number, Written(entry.count))
                state.part(entry.table).store.close_lane(entry.lane)
                state.part(entry.table).store.replay_removal(entry.removed)
            case j.Changed():
                replay(state, entry, b"", 0.0)
            case j.Departed():
                state.departure = None if entry.removed else state.departure


def check_boot_config(state: ShardState, boot_config: BufferConfig) -> None:
    """Raise InvalidInput if it contradicts what was replayed. An older one may lack tables."""
    if boot_config.epoch <= state.config.epoch:
        names = {table.name for table in boot_config.tables}
        later = [table for table in state.config.tables if table.name not in names]
        tables = (*boot_config.tables, *later)[-MAX_TABLES:]
        boot_config = dataclasses.replace(boot_config, tables=tables, shards=1)
    state.check_successor(boot_config)


def finish_restore(state: ShardState, boot_config: BufferConfig) -> None:
    """Call after `begin_stretch`, as this may log. The config with the higher epoch stands."""
    for part in state.parts.values():
        part.measure()
    state.configure(boot_config)
    state.enforce_settings()


def _close_blocks(state: ShardState) -> None:
    for part in state.parts.values():
        if part.layout is not None:
            part.store.close_blocks()
            part.open_lanes.clear()
            part.measure()


def _replay_config(state: ShardState, text: str) -> None:
    config = BufferConfig.from_json(text)
    names = {table.name for table in config.tables}
    if any(part.layout and name not in names for name, part in state.parts.items()):
        return  # After damage, a later config has been taken ahead of its turn.
    for table in config.tables:
        part = state.parts.get(table.name)
        if part and part.layout and fixed_differences(part.settings, table):
            raise ProtocolError(f"the log changes the fixed settings of table {table.name!r}")
    # The tables so far may be from the shard's own config, which can differ in any way.
    for name in [name for name, part in state.parts.items() if part.layout is None]:
        del state.parts[name]
    state.join(config)


def _replay_ledgers(state: ShardState, ledgers: dict[str, j.Ledger]) -> None:
    for table, ledger in ledgers.items():
        state.part(table).ledger = ledger


def _replay_schema(part: TablePart, schema: str) -> None:
    if part.layout is None:
        part.adopt(Schema.from_json(schema))


def _replay_write(state: ShardState, entry: j.Wrote, batch: Payload, now: float) -> None:
    state.receipts.note_write(entry.lane, entry.number, Written(entry.count))
    if not batch:
        return
    if len(entry.removed) % j.ID_RUN.size:
        raise ProtocolError("a logged write's removals end in the middle of a run")
    part = state.part(entry.table)
    place = (entry.lane, entry.skip, entry.count, entry.closes, now)
    part.store.replay_insert(batch, *place, entry.added, entry.default_priority)
    part.store.replay_removal(entry.removed)
    part.measure()
    part.count_arrivals(entry.count, entry.origin)
    _count_evictions(part, entry)


def _count_evictions(part: TablePart, entry: j.Wrote) -> None:
    """A write does not log why items left, but only a table that is still full lacked capacity."""
    ledger = part.ledger
    for first, count in j.ID_RUN.iter_unpack(entry.added):
        ledger.evicted_for_lag += count if first == j.NO_ID else 0
    evicted = sum(count for _, count in j.ID_RUN.iter_unpack(entry.removed))
    if part.size >= part.capacity:
        ledger.evicted_for_capacity += evicted
    else:
        ledger.evicted_for_memory += evicted
