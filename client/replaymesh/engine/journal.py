"""Every change that a shard's state can undergo, and the journal that keeps the durable ones.

`decide` makes entries and `apply` carries them out, both live and on restore. Where the store has
a choice, such as which items to evict, a new entry has no `outcome`: applying it lets the store
choose and fills the outcome in. A logged entry has one, and applying it repeats that choice.

The encoding follows the rule in `messages`: fields may be added at the end, with defaults.
"""

from __future__ import annotations

import struct
from typing import Protocol

import msgspec

from replaymesh.model import _store
from replaymesh.protocol.messages import NO_LIMIT, Count, Draw, Origin, Payload, Stage, Version

#: Consecutive ids: the first, and how many.
ID_RUN = struct.Struct("<QQ")
#: Starts a run of items that were dropped on arrival, and so have no ids.
NO_ID = 2**63


class Record(msgspec.Struct, array_like=True, gc=False):
    pass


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


class Accounts(Record):
    """What outlives a shard's items. It is stored, and sent to shard 0, as JSON."""

    #: Each lane with the number of its last write, and how many of that write's items were taken.
    lanes: list[tuple[Count, Count, Count]]
    #: The keys of other requests that must count only once.
    finished: list[Count]
    ledgers: dict[str, Ledger]


class Outcome(Record):
    """What the store made of an entry."""

    #: The table's size afterwards.
    size: Count
    evicted_for_capacity: Count = 0
    evicted_for_memory: Count = 0
    evicted_for_lag: Count = 0
    #: Both are packed ID_RUNs, and are empty on a shard that has no journal.
    added: bytes = b""
    removed: bytes = b""
    default_priority: float = 1.0
    evicted_for_volume: Count = 0


# --- Durable entries. Tags 4 and 9 belong to `log_format_1`. ---


class Durable(Record):
    pass


class Began(Durable, tag=1):
    """Opens a segment, which needs no earlier one except for older items and topics.

    The payload is the Accounts.
    """

    config: str
    schemas: dict[str, str]
    next_id: Count


class Configured(Durable, tag=2):
    config: str
    ledgers: dict[str, Ledger]


class SchemaFixed(Durable, tag=3):
    table: str
    schema: str


class Wrote(Durable, tag=12):
    """The payload is the write batch as it arrived, or if the table spills, its lean form."""

    table: str
    lane: Count
    number: Count
    origin: Origin
    #: Which of the batch's items are stored: at most `count`, after the first `skip`.
    skip: Count
    count: Count
    closes: bool
    #: The table's share of the memory.
    max_bytes: Count
    #: Why the rest of the items are not stored.
    reason: str = ""
    outcome: Outcome | None = None
    provenance: bytes = b""
    #: Filled in with the outcome: that of the first item, unless the provenance has arrivals.
    first_arrival: Count = 0
    #: The table's share of the volume, if it spills.
    max_spilled_bytes: Count | None = None


class TurnedAway(Durable, tag=13):
    """A write's items will be sent again, so a late copy of it must not be stored."""

    lane: Count
    number: Count
    reason: str = ""


class TookBack(Durable, tag=14):
    """Stands in the journal for a Wrote that could not be flushed. Its evictions remain."""

    table: str
    lane: Count
    number: Count
    reason: str
    ledger: Ledger
    #: The write's items and those that it evicted, as packed ID_RUNs.
    removed: bytes


class Enforced(Durable, tag=15):
    """The table is brought within its settings, its topic's version, and these sizes."""

    table: str
    max_bytes: Count
    outcome: Outcome | None = None
    max_spilled_bytes: Count = NO_LIMIT


class Delivered(Durable, tag=16):
    """A lease's items count as sampled."""

    table: str
    lease: Count
    count: Count
    debt: float
    outcome: Outcome | None = None
    #: The new states of the items that stay. They are filled in with the outcome.
    states: bytes = b""


class Uncounted(Durable, tag=20):
    """A delivery is undone for items that it did not use up. The payload is their new states."""

    table: str
    key: Count
    count: Count


class Deleted(Durable, tag=17):
    table: str
    #: Dropped once there is an outcome.
    ids: bytes = b""
    outcome: Outcome | None = None
    #: How many of them leave because a spilled value is damaged.
    damaged: Count = 0
    #: How many have had all their attempts at a stage.
    exhausted: Count = 0


class Leased(Durable, tag=22):
    """The payload is the leases that users now have. One that has been given back ends at 0."""

    table: str
    are_attempts: bool = False


class Advanced(Durable, tag=23):
    """Items finish a stage. The payload is the Advance's."""

    table: str
    lane: Count
    number: Count
    stage: Stage
    items: Count
    #: The table's share of the memory.
    max_bytes: Count
    outcome: Outcome | None = None
    #: Filled in with the outcome: how many of them were at that stage.
    count: Count = 0


class Acknowledged(Durable, tag=24):
    table: str
    lane: Count
    number: Count
    #: Dropped once there is an outcome.
    ids: bytes
    outcome: Outcome | None = None
    #: Filled in with the outcome: how many count, and the new states of those that stay.
    count: Count = 0
    states: bytes = b""


class StillAcknowledged(Durable, tag=27):
    """The payload is the states of copied items for which another ack must not count."""

    table: str


class Changed(Durable, tag=6):
    """A new ledger. The payload is items' new states, if any."""

    table: str
    ledger: Ledger
    #: Only format 1 removes items this way.
    removed: bytes = b""
    #: A request that must count only once, or 0.
    key: Count = 0


class SavedOverwrites(Durable, tag=21):
    """The payload is values of mutable fields, with their steps' places and their stamps."""

    table: str


class Cleared(Durable, tag=7):
    table: str
    ledger: Ledger


class Copied(Durable, tag=5):
    """Live items written again, so that an old segment can go. The payload is a write batch."""

    table: str
    #: With the copies before it, it has every live item with an id in [begin, end).
    begin: Count
    end: Count
    provenance: bytes = b""
    #: The segment that has the first of those copies, or 0 for its own.
    first_segment: Count = 0
    #: If not, more copies of this range are to come, and the earlier ones are still needed.
    is_last: bool = True


class Published(Durable, tag=8):
    """The payload is the value."""

    topic: str
    stamp: Count
    version: Version
    highest_version: Version


class StoredChunk(Durable, tag=25):
    """The payload is the chunk."""

    topic: str
    stamp: Count
    index: Count


class DroppedChunks(Durable, tag=26):
    topic: str
    stamp: Count


class Departed(Durable, tag=18):
    """Items leave their table, to be handed over. The payload is their write batch."""

    table: str
    count: Count
    #: Dropped once there is an outcome.
    ids: bytes = b""
    outcome: Outcome | None = None
    provenance: bytes = b""


class StillDeparting(Durable, tag=19):
    """Repeats a hand-over that is under way, for a new segment. The payload is its write batch."""

    table: str
    count: Count
    delivered: Count
    write: tuple[Count, Count, Count] | None
    provenance: bytes = b""


class Progressed(Durable, tag=10):
    """How many of the departed items have arrived, and the write that is under way, if any."""

    delivered: Count
    #: Shard, lane and number.
    write: tuple[Count, Count, Count] | None


class Inherited(Durable, tag=11):
    """The payload is a retiring shard's Accounts."""

    key: Count


DurableEntry = (
    Began | Configured | SchemaFixed | Wrote | TurnedAway | TookBack | Enforced | Delivered
    | Uncounted | Deleted | Changed | Cleared | Copied | Published | Departed | StillDeparting
    | Progressed | Inherited | SavedOverwrites | Leased | Advanced | Acknowledged
    | StillAcknowledged | StoredChunk | DroppedChunks
)  # fmt: skip


# --- Volatile entries. They are too frequent to log: checkpoints save what matters of them. ---


class Updated(Record):
    """The payload is priority updates."""

    table: str


class Overwrote(Record):
    """The payload is an Overwrite's. Applying it returns how many of its items were there."""

    table: str
    lane: int


class Drew(Record):
    """Applying it returns the rows, their sidecar and ids, or None beyond `max_bytes`.

    The rows are an excerpt, or with `into` a batch. Only a part or a lease has ids.
    """

    table: str
    draw: Draw
    max_bytes: int
    is_whole: bool = False
    into: _store.Projection | None = None
    narrows: bool = False
    holes: _store.Holes | None = None
    #: To draw only a part: the most rows, and the limits that cpp/store/parts.hpp describes.
    part: tuple[int, int, int] | None = None


class Refunded(Record):
    """Rows that nobody will see are uncounted, and their lease ends."""

    table: str
    count: int
    lease: int


class Renewed(Record):
    table: str
    lease: int


class LeasesEnded(Record):
    """Users' leases that are due end. Applying it returns the ids that have had all attempts."""

    table: str


class DebtChanged(Record):
    table: str
    amount: float


class SizeProven(Record):
    """The whole buffer is known to have held this many items."""

    table: str
    size: int


class Trimmed(Record):
    """Memory that no item needs is freed, down to these limits if there is that much."""

    table: str
    max_bytes: int
    max_spilled_bytes: int = NO_LIMIT


class ClosedBlocks(Record):
    """One lane's open blocks, or all, can no longer be continued."""

    table: str
    lane: int | None = None


class FoundMissing(Record):
    """The shard has started without this many of the items that it once had."""

    table: str
    count: int


class ReservedChunks(Record):
    topic: str
    stamp: int
    bytes: int


class Retired(Record):
    """Shard 0 has taken over this drained shard's accounts, under the config of this epoch."""

    epoch: int


Entry = (
    DurableEntry | Updated | Drew | Refunded | DebtChanged | SizeProven | Trimmed | ClosedBlocks
    | FoundMissing | Retired | Renewed | Overwrote | LeasesEnded | ReservedChunks
)  # fmt: skip


class Journal(Protocol):
    @property
    def problem(self) -> str | None:
        """Why writers should wait, such as a disk that is nearly full."""

    @property
    def is_failing(self) -> bool:
        """Whether the last flush failed. Then there is also a `problem`."""

    def append(self, entry: DurableEntry, payload: Payload = b"") -> None:
        """Never fails: an entry that cannot be written yet is kept."""

    def flush(self) -> bool:
        """Whether every entry would now survive the process being killed."""

    def retract(self) -> None:
        """Drop the last entry, right after a flush has failed. No restore will ever see it."""
