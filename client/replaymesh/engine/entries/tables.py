"""Tables are declared, get their fields, and are emptied."""

from __future__ import annotations

from replaymesh.engine.apply import changes_shard, changes_table
from replaymesh.engine.entry import Durable, Entry
from replaymesh.engine.ledger import Ledger
from replaymesh.engine.part import TablePart
from replaymesh.engine.state import ShardState
from replaymesh.model import _store
from replaymesh.model.config import BufferConfig
from replaymesh.model.errors import ProtocolError
from replaymesh.model.layout import TableLayout
from replaymesh.model.schema import Schema
from replaymesh.model.settings.table import draws_distinct, fixed_differences
from replaymesh.protocol.messages import (
    Payload,
)


class Booted(Entry):
    """A new state gets the tables of the config that it was made with."""


@changes_shard(Booted)
def _booted(state: ShardState, entry: Booted, _: Payload) -> None:
    _adopt_config(state, state.config)


class Configured(Durable, tag=2):
    config: str
    ledgers: dict[str, Ledger]


@changes_shard(Configured)
def _configured(state: ShardState, entry: Configured, _: Payload) -> None:
    config = BufferConfig.from_json(entry.config)
    _drop_removed_tables(state, config)
    names = {table.name for table in config.tables}
    # After damage to the log, a later config may have been taken ahead of its turn.
    if all(name in names for name, part in state.parts.items() if part.layout):
        _adopt_config(state, config)
    for table, ledger in entry.ledgers.items():
        state.part(table).ledger = ledger


def _drop_removed_tables(state: ShardState, config: BufferConfig) -> None:
    removed = config.removed_since(state.config.epoch)
    for name in removed & state.parts.keys():
        del state.parts[name]
    if state.departure is not None and state.departure.table in removed:
        state.departure = None


def _adopt_config(state: ShardState, config: BufferConfig) -> None:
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


class SchemaFixed(Durable, tag=3):
    table: str
    schema: str


@changes_table(SchemaFixed)
def _schema_fixed(state: ShardState, part: TablePart, entry: SchemaFixed, *_: object) -> None:
    if part.layout is None:
        part.layout = TableLayout(part.settings, Schema.from_json(entry.schema))
        part.fingerprint = part.layout.fingerprint
        _replace_store(state, part)


class Cleared(Durable, tag=7):
    table: str
    ledger: Ledger


@changes_table(Cleared)
def _cleared(state: ShardState, part: TablePart, entry: Cleared, *_: object) -> None:
    part.ledger = entry.ledger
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
