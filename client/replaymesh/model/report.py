"""A shard's account of itself: the source of `stats()`, the metrics and the resource's status."""

from __future__ import annotations

import msgspec

EVICTION_CAUSES = ("capacity", "memory", "policy_lag")
#: Only a table that spills has these too.
SPILL_EVICTION_CAUSES = ("volume", "damage")
#: Only a table with stages has this.
STAGE_EVICTION_CAUSES = ("attempts",)
#: Writers wait for `ratio`, `full` or `memory`; samplers for `ratio` or `items`.
WAIT_REASONS = ("writer_ratio", "writer_full", "writer_memory", "sampler_ratio", "sampler_items")


class StageReport(msgspec.Struct, frozen=True):
    """One shard's items at one stage."""

    name: str
    waiting: int
    claimed: int
    #: Whether it gives no items, as memory has no room for what it would add to them.
    lacks_memory: bool = False
    #: Clients that wait for an item. Only a TableReport has them.
    workers_waiting: int = 0


class TableReport(msgspec.Struct, kw_only=True):
    """One shard's part of one table."""

    size: int
    capacity: int
    bytes: int
    #: Of `bytes`, roughly those of steps that no item needs but whose block is still in use.
    pinned_bytes: int
    mass: float
    inserted: int
    sampled: int
    #: By cause, as in EVICTION_CAUSES.
    evicted: dict[str, int]
    stale_updates: int
    #: This shard's part of the replay ratio's debt.
    balance: float
    #: The sum, over all rows drawn, of the item's age in seconds; and the number of those rows.
    drawn_age_seconds: float
    drawn: int
    #: Clients waiting now, and the seconds that they have waited so far, by WAIT_REASONS.
    waiting: dict[str, int]
    waited_seconds: dict[str, float]
    #: Items handed to and taken from other shards.
    moved_out: int
    moved_in: int
    #: Items that the shard once had, and lacked when it started.
    lost: int = 0
    #: Of the values that it keeps on the volume.
    spilled_bytes: int = 0
    #: Whether the volume, and not the capacity or the memory, keeps it from holding more.
    is_volume_bound: bool = False
    stages: tuple[StageReport, ...] = ()
    #: Items that a sampler has on lease, and has not acknowledged.
    leased: int = 0


class ShardReport(msgspec.Struct, kw_only=True):
    ordinal: int
    #: The epoch of the config that the shard has applied.
    epoch: int
    bytes: int
    budget_bytes: int
    tables: dict[str, TableReport]
    #: Each topic's version.
    topics: dict[str, int]
    #: While the log is being read back: the fraction done. The shard serves no data meanwhile.
    restoring: float | None = None
    #: Whether the shard still has items to hand over, after a change of the shard count.
    moving: bool = False
    #: Whether this is a leaving shard that has handed everything over, and may be removed.
    drained: bool = False
    #: Why the log takes no writes, such as a full disk.
    storage_problem: str | None = None
    #: What the spilled values of all tables may take, if any table spills.
    spill_budget_bytes: int | None = None
    #: Why spilled values cannot be written or read.
    volume_problem: str | None = None
    #: What background work, such as compacting the log, has lately failed. Nobody waits for this.
    background_problem: str | None = None
    #: Of `bytes`, those of topic values that are spread over the shards.
    chunk_bytes: int = 0
    #: Stays for as long as the shard's log does. Empty without storage, None from release 0.1.0.
    volume_id: str | None = None
    #: The process's, as every reply has it. Whoever asks fills it in.
    incarnation: int = 0
