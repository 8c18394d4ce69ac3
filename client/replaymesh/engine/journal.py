"""What an engine records so that it can be rebuilt. The shard process keeps it in a log.

Each entry is one atomic change. The encoding follows the rule in `messages`: fields may be added
at the end, with defaults.
"""

from __future__ import annotations

import struct
from typing import Protocol

import msgspec

from replaymesh.protocol.messages import Count, Origin, Payload, Version

#: Consecutive ids: the first, and how many.
ID_RUN = struct.Struct("<QQ")
#: Starts a run of items that were dropped on arrival, and so have no ids.
NO_ID = 2**63


class _Entry(msgspec.Struct, array_like=True):
    pass


class Ledger(_Entry):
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


class Legacy(_Entry):
    """What outlives a shard's items. It is stored as JSON."""

    #: Each lane with the number of its last write, and how many of that write's items were taken.
    lanes: list[tuple[Count, Count, Count]]
    #: Leases that were committed, and bequests that were accepted.
    finished: list[Count]
    ledgers: dict[str, Ledger]


class Began(_Entry, tag=1):
    """Opens a stretch that needs no earlier one, except for older items and topics.

    The payload is a Legacy.
    """

    config: str
    schemas: dict[str, str]
    next_id: Count


class Configured(_Entry, tag=2):
    config: str
    ledgers: dict[str, Ledger]


class SchemaFixed(_Entry, tag=3):
    table: str
    schema: str


class Wrote(_Entry, tag=4):
    """The payload is the write batch as it arrived, or nothing for a write that was turned away."""

    table: str
    lane: Count
    number: Count
    count: Count = 0
    origin: Origin = "writer"
    skip: Count = 0
    closes: bool = False
    #: Both are packed ID_RUNs.
    added: bytes = b""
    removed: bytes = b""
    default_priority: float = 1.0


class Copied(_Entry, tag=5):
    """Live items written again, so that an old stretch can go. The payload is a write batch."""

    table: str
    #: It has every item that was live with an id in [begin, end).
    begin: Count
    end: Count


class Changed(_Entry, tag=6):
    """Removals, counters and a committed lease, if any. The payload is items' new states."""

    table: str
    ledger: Ledger
    removed: bytes = b""
    lease: Count = 0


class Cleared(_Entry, tag=7):
    table: str
    ledger: Ledger


class Published(_Entry, tag=8):
    """The payload is the value."""

    topic: str
    stamp: Count
    version: Version
    highest_version: Version


class Departed(_Entry, tag=9):
    """Items were taken out to be handed over. The payload is their write batch."""

    table: str
    count: Count
    removed: bytes = b""


class Progressed(_Entry, tag=10):
    """How many of the departed items have arrived, and the write that is under way, if any."""

    delivered: Count
    #: Shard, lane and number.
    write: tuple[Count, Count, Count] | None


class Inherited(_Entry, tag=11):
    """The payload is a leaving shard's Legacy."""

    bequest: Count


Entry = (
    Began | Configured | SchemaFixed | Wrote | Copied | Changed | Cleared
    | Published | Departed | Progressed | Inherited
)  # fmt: skip


class Journal(Protocol):
    """No reply may leave until every entry appended before it has been flushed."""

    @property
    def problem(self) -> str | None:
        """Why writers should wait, such as a full disk."""

    def append(self, entry: Entry, payload: Payload = b"") -> None:
        """Must not fail: keep the entry if it cannot be written yet."""

    def flush(self) -> bool:
        """Whether every entry would now survive the process being killed."""
