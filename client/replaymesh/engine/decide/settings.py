"""Configs, schemas and topics, and the evictions that follow from a change in them."""

from __future__ import annotations

import dataclasses
import math

from msgspec.structs import replace

from replaymesh.engine import journal as j
from replaymesh.engine import memory
from replaymesh.engine.machine import Decision
from replaymesh.engine.part import TablePart
from replaymesh.engine.state import ShardState
from replaymesh.engine.status import shard_report
from replaymesh.engine.topics import Topic
from replaymesh.model.config import BufferConfig
from replaymesh.model.errors import InvalidInput
from replaymesh.model.settings.table import fixed_differences
from replaymesh.protocol import messages as m
from replaymesh.protocol.reasons import Reason

MAX_TOPICS = 16_384


# --- Limits ---


def enforce(state: ShardState, part: TablePart) -> Decision[None]:
    """Bring a table within its settings. Its memory is left to `fit_memory`."""
    if part.ledger.shed_to is not None and part.size <= part.ledger.shed_to:
        yield j.Changed(part.name, replace(part.ledger, shed_to=None))
    if part.layout is not None:
        yield j.Enforced(part.name, m.NO_LIMIT)


def enforce_all(state: ShardState) -> Decision[None]:
    for part in state.parts.values():
        yield from enforce(state, part)
    yield from fit_memory(state)


def fit_memory(state: ShardState) -> Decision[None]:
    """Make room for a new table or a larger topic, at the cost of the largest table."""
    for part in sorted(state.parts.values(), key=lambda part: -part.bytes):
        if part.layout is not None and part.bytes > (allowed := memory.allowance(state, part)):
            yield j.Enforced(part.name, allowed)


# --- The config ---


def configure(state: ShardState, request: m.Configure, *_: object) -> Decision[m.Answer]:
    config, present = BufferConfig.from_json(request.config), state.config
    if config.default_table is None and not present.managed:
        # A client of 0.1.0 drops the key. With no operator, only a new start changes it.
        config = _keeping_default_table(present, config)
    is_next = request.replaces == present.epoch < config.epoch
    if request.replaces is not None and not is_next and config != present:
        return m.Refused(Reason.EPOCH)
    yield from adopt(state, config)
    return m.Report(shard_report(state))


def _keeping_default_table(present: BufferConfig, config: BufferConfig) -> BufferConfig:
    if all(table.name != present.default_table for table in config.tables):
        return config
    return dataclasses.replace(config, default_table=present.default_table)


def adopt(state: ShardState, config: BufferConfig) -> Decision[None]:
    """Move on to `config`, if it is later than the present one."""
    if config.epoch <= state.config.epoch:
        return
    check_successor(state.config, config)
    removed = config.removed_since(state.config.epoch)
    kept = (part for name, part in state.parts.items() if name not in removed)
    ledgers = {part.name: _ledger_under(config, state.ordinal, part) for part in kept}
    yield j.Configured(config.to_json(), ledgers)
    yield from enforce_all(state)


def check_successor(present: BufferConfig, config: BufferConfig) -> None:
    if config.uid != present.uid:
        raise InvalidInput(f"this is buffer {present.uid!r}, not {config.uid!r}")
    tables = {table.name: table for table in config.tables}
    removed = config.removed_since(present.epoch)
    for old in present.tables:
        if old.name in removed:
            continue
        if old.name not in tables:
            raise InvalidInput(f"table {old.name!r} exists, and cannot be removed")
        if changed := fixed_differences(old, tables[old.name]):
            raise InvalidInput(
                f"table {old.name!r} exists, so its {', '.join(changed)} cannot change"
            )


def check_same_table(state: ShardState, part: TablePart, epoch: int) -> None:
    """Refuse a sender who means an earlier table of this name. An epoch of 0 does not tell."""
    if epoch and part.name in state.config.removed_since(epoch):
        raise InvalidInput(f"table {part.name!r} has been removed and made anew: connect again")


def _ledger_under(config: BufferConfig, ordinal: int, part: TablePart) -> j.Ledger:
    ledger, settings = replace(part.ledger), config.table(part.name)
    capacity = config.capacity_part(settings, ordinal)
    if settings.samples_per_insert != part.settings.samples_per_insert:
        ledger.debt = 0.0
    if config.shards != part.shards:
        was_shedding = ledger.shed_to is not None
        old_limit = max(part.capacity, part.size, ledger.limit_while_shedding * was_shedding)
        even_share = min(capacity, math.ceil(part.size * part.shards / config.shards))
        ledger.shed_to = even_share if part.size > even_share else None
        ledger.limit_while_shedding = old_limit
    elif ledger.shed_to is not None:
        ledger.shed_to = min(ledger.shed_to, capacity)
    return ledger


# --- Schemas ---


def propose_schema(
    state: ShardState, part: TablePart, request: m.ProposeSchema, *_: object
) -> Decision[m.Answer]:
    check_same_table(state, part, request.epoch)
    if request.schema is not None:
        yield from fix_schema(state, part, request.schema)
    return m.SchemaIs(part.layout.schema.to_json() if part.layout else None)


def fix_schema(state: ShardState, part: TablePart, schema: str) -> Decision[None]:
    """The first schema that a table is offered stays."""
    if part.layout is None:
        yield j.SchemaFixed(part.name, schema)
        yield from enforce(state, part)


# --- Topics ---


def publish(
    state: ShardState, request: m.Publish, value: m.Payload, _: float
) -> Decision[m.Answer]:
    if problem := state.storage_problem():
        return m.Refused(Reason.STORAGE.because(problem))
    topic = Topic(request.stamp, request.version, request.highest_version, value)
    yield from take_topic(state, request.topic, topic)
    # A leaving shard serves the value to its readers, but may be gone before it passes it on.
    return m.Refused(Reason.LEAVING) if state.is_leaving() else m.Done()


def take_topic(state: ShardState, name: str, topic: Topic) -> Decision[None]:
    topics, max_bytes = state.topics, state.budget.store_bytes // 2
    if len(topic.value) > m.FREE_MESSAGE_BYTES:  # a manifest must always fit beside its chunks
        max_bytes = min(max_bytes, memory.topic_room(state) - state.chunks.bytes)
    if name not in topics.latest and len(topics.latest) >= MAX_TOPICS:
        raise InvalidInput(f"a buffer has at most {MAX_TOPICS} topics")
    if topics.bytes + topics.growth(name, topic.value) > max_bytes:
        raise InvalidInput(
            f"topic {name!r}: with its {len(topic.value)} bytes, all topics would pass their limit"
            f" of {max_bytes}, which follows from a shard's memory"
        )
    if topic.stamp <= topics[name].stamp:
        return
    highest = max(topic.version, topic.highest_version, topics[name].highest_version)
    yield j.Published(name, topic.stamp, topic.version, highest), topic.value
    for part in state.parts.values():
        if part.settings.max_policy_lag is not None and part.settings.policy_topic == name:
            yield from enforce(state, part)
    yield from fit_memory(state)
