"""A shard's counters and receipts, in the form in which they are logged and passed on."""

from __future__ import annotations

import msgspec

from replaymesh.engine.entry import Record
from replaymesh.model.errors import ProtocolError
from replaymesh.protocol.messages import Count, Payload, Version

#: What a retiring shard's ledger adds to shard 0's, beside its debt.
INHERITED_COUNTS = (
    *("inserted", "sampled", "stale_updates"),
    *("evicted_for_capacity", "evicted_for_memory", "evicted_for_lag"),
    *("evicted_for_volume", "dropped_for_damage", "dropped_for_attempts"),
)


class Bequest(Record):
    """A part of a ledger that has been offered to shard 0, which may or may not have added it."""

    #: Makes a repeat count once.
    key: Count
    counts: dict[str, Count]
    debt: float


class Ledger(Record):
    """The numbers of one shard's part of a table that do not follow from its items."""

    inserted: Count = 0
    sampled: Count = 0
    evicted_for_capacity: Count = 0
    evicted_for_memory: Count = 0
    evicted_for_lag: Count = 0
    stale_updates: Count = 0
    moved_out: Count = 0
    moved_in: Count = 0
    debt: float = 0.0
    peak_size: Count = 0
    proven_size: Count = 0
    clears: Count = 0
    #: After a resize: the size to get down to by handing items over, and the limit until then.
    shed_to: Count | None = None
    limit_while_shedding: Count = 0
    #: How many items there should be. A restore that finds fewer has lost the rest.
    size: Count = 0
    #: Items that have ever entered this very part. Unlike `inserted`, it never changes shards.
    arrived: Count = 0
    #: A policy version that loaded items show to have existed.
    highest_version: Version | None = None
    evicted_for_volume: Count = 0
    dropped_for_damage: Count = 0
    dropped_for_attempts: Count = 0
    bequest: Bequest | None = None


class Accounts(Record):
    """What outlives a shard's items. It is stored, and sent to shard 0, as JSON."""

    #: Each lane with the number of its last write, and how many of that write's items were taken.
    lanes: list[tuple[Count, Count, Count]]
    #: The keys of other requests that must count only once.
    finished: list[Count]
    ledgers: dict[str, Ledger]


def read_accounts(payload: Payload) -> Accounts:
    try:
        return msgspec.json.decode(payload, type=Accounts)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise ProtocolError(f"a shard's accounts cannot be read: {error}") from None
