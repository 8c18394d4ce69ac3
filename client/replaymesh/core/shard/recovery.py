"""Rebuilding a shard's state from its journal, and what keeps that journal short and current.

A host restores with `replay` for each entry and then `finish_restore`. From then on it calls
`begin_stretch` at the start of each log segment, `save_priorities` every so often, and
`copy_forward` and `ShardState.log_topic` for whatever is live in a segment that it wants to drop.
"""

from __future__ import annotations

import numpy as np

from replaymesh.core.config import BufferConfig
from replaymesh.core.errors import ProtocolError
from replaymesh.core.messages import NO_LIMIT, Payload, Written
from replaymesh.core.schema import Schema
from replaymesh.core.shard import journal as j
from replaymesh.core.shard.part import TablePart
from replaymesh.core.shard.state import Departure, ShardState, read_legacy
from replaymesh.core.shard.topics import Topic


def begin_stretch(state: ShardState) -> None:
    """Log all that later entries rely on. Writers' blocks are closed, so none spans two."""
    for part in state.parts.values():
        if part.layout is not None:
            part.store.close_blocks()
            part.open_lanes.clear()
            part.measure()
    state.log(j.Began(state.config.to_json(), state.schemas(), state.ids.next), state.legacy())
    if departure := state.departure:
        state.log(j.Departed(departure.table, departure.count), departure.parcel)
        state.log(j.Progressed(departure.delivered, departure.write))


def save_priorities(state: ShardState, part: TablePart, slot_count: int) -> bool:
    """Log the changes among the next `slot_count` slots. Returns whether a sweep has ended."""
    states, has_ended = part.store.take_unsaved(slot_count) if part.layout else (b"", True)
    if states or (has_ended and part.current_ledger() != part.saved_ledger):
        state.log(j.Changed(part.name, part.current_ledger()), states)
        part.saved_ledger = part.ledger.__copy__()
    return has_ended


def copy_forward(state: ShardState, table: str, begin: int, end: int, max_bytes: int) -> int:
    """Log the oldest live items with ids in [begin, end). Returns where the rest begin."""
    parcel, packed_ids = state.parts[table].export(begin, end, NO_LIMIT, max_bytes)
    ids = np.frombuffer(packed_ids, "<i8")
    if not len(ids):
        return end
    state.log(j.Copied(table, int(ids[0]), int(ids[-1]) + 1), parcel)
    return int(ids[-1]) + 1


def replay(state: ShardState, entry: j.Entry, payload: Payload, now: float) -> None:
    """Repeat one logged change. Raises an Error if the entry makes no sense here."""
    match entry:
        case j.Began():
            _replay_config(state, entry.config)
            for table, schema in entry.schemas.items():
                _replay_schema(state.part(table), schema)
                state.part(table).store.close_blocks()
            legacy = read_legacy(payload)
            state.receipts.merge(legacy.lanes, legacy.finished)
            _replay_ledgers(state, legacy.ledgers)
            state.ids.next = max(state.ids.next, entry.next_id)
        case j.Configured():
            _replay_config(state, entry.config)
            _replay_ledgers(state, entry.ledgers)
        case j.Settled():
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


def finish_restore(state: ShardState, boot_config: BufferConfig) -> None:
    """Call after `begin_stretch`, as this may log. The config with the higher epoch stands."""
    for part in state.parts.values():
        part.measure()
    state.configure(boot_config)
    state.enforce_settings()


def _replay_config(state: ShardState, text: str) -> None:
    config = BufferConfig.from_json(text)
    # The tables so far come from the shard's own config, which may have gained some since.
    names = {table.name for table in config.tables}
    for name in [name for name, part in state.parts.items() if part.layout is None]:
        del state.parts[name]
    if not state.parts.keys() <= names:
        raise ProtocolError("the log has a config that lacks one of its tables")
    state.join(config)


def _replay_ledgers(state: ShardState, ledgers: dict[str, j.Ledger]) -> None:
    for table, ledger in ledgers.items():
        state.part(table).ledger = ledger


def _replay_schema(part: TablePart, schema: str) -> None:
    if part.layout is None:
        part.adopt(Schema.from_json(schema))


def _replay_write(state: ShardState, entry: j.Wrote, parcel: Payload, now: float) -> None:
    state.receipts.note_write(entry.lane, entry.number, Written(entry.count))
    if not parcel:
        return
    part = state.part(entry.table)
    place = (entry.lane, entry.skip, entry.count, entry.closes, now)
    part.store.replay_insert(parcel, *place, entry.added, entry.default_priority)
    part.store.replay_removal(entry.removed)
    part.measure()
    part.count_arrivals(entry.count, entry.origin)
