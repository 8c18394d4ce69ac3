"""Items leave, or are found to have left, and memory is freed."""

from __future__ import annotations

from replaymesh.engine.apply import changes_table
from replaymesh.engine.entries.counting import count_outcome, read_outcome
from replaymesh.engine.entry import Durable, Entry, Outcome
from replaymesh.engine.part import TablePart
from replaymesh.engine.state import ShardState
from replaymesh.protocol.messages import (
    NO_LIMIT,
    Count,
    Written,
)

_ALL_VERSIONS = (-(2**63), 2**63 - 1)


class Enforced(Durable, tag=15):
    """The table is brought within its settings, its topic's version, and these sizes."""

    table: str
    max_bytes: Count
    outcome: Outcome | None = None
    max_spilled_bytes: Count = NO_LIMIT


@changes_table(Enforced)
def _enforced(state: ShardState, part: TablePart, entry: Enforced, *_: object) -> None:
    store, settings = part.store, part.settings
    if entry.outcome is not None:
        part.store.replay_removal(entry.outcome.removed)
    else:
        # The store gets its limits only here. On restore it has none, and so evicts nothing itself.
        mass_rule = (settings.alpha, settings.epsilon, settings.priority_decay)
        store.configure(_item_limit(part), *mass_rule, *_allowed_versions(state, part))
        if store.measure()[3] > entry.max_bytes or part.spilled_bytes > entry.max_spilled_bytes:
            store.shrink_to(entry.max_bytes, settings.when_full == "evict", entry.max_spilled_bytes)
        entry.outcome = read_outcome(part, part.store.take_outcome())
    count_outcome(part, entry.outcome)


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


class Deleted(Durable, tag=17):
    table: str
    #: Dropped once there is an outcome.
    ids: bytes = b""
    outcome: Outcome | None = None
    #: How many of them leave because a spilled value is damaged.
    damaged: Count = 0
    #: How many have had all their attempts at a stage.
    exhausted: Count = 0
    #: Of a client's request, if it has a number.
    lane: Count = 0
    number: Count = 0
    #: Filled in with the outcome: how many were there.
    count: Count = 0


@changes_table(Deleted)
def _deleted(state: ShardState, part: TablePart, entry: Deleted, *_: object) -> None:
    if entry.outcome is not None:
        part.store.replay_removal(entry.outcome.removed)
    else:
        part.store.erase(entry.ids)
        entry.ids, entry.outcome = b"", read_outcome(part, part.store.take_outcome())
        entry.count = part.size - entry.outcome.size
        part.damaged += entry.damaged
        part.exhausted += entry.exhausted
    count_outcome(part, entry.outcome)
    part.ledger.dropped_for_damage += entry.damaged
    part.ledger.dropped_for_attempts += entry.exhausted
    if entry.number:
        state.receipts.note_write(entry.lane, entry.number, Written(entry.count))


class Trimmed(Entry):
    """Memory that no item needs is freed, down to these limits if there is that much."""

    table: str
    max_bytes: int
    max_spilled_bytes: int = NO_LIMIT

    # A blocked writer's every try trims. Waking samplers for that would have both spin.
    wakes_samplers = False


@changes_table(Trimmed)
def _trimmed(_: ShardState, part: TablePart, entry: Trimmed, *__: object) -> None:
    part.store.shrink_to(entry.max_bytes, False, entry.max_spilled_bytes)


class FoundMissing(Entry):
    """The shard has started without this many of the items that it once had."""

    table: str
    count: int


@changes_table(FoundMissing)
def _found_missing(_: ShardState, part: TablePart, entry: FoundMissing, *__: object) -> None:
    part.lost, part.ledger.size = entry.count, part.size
