"""Sums up two readings of the shards' reports: the rates, and what holds the run up.

The Summary classes are the format of `replaymesh status --json`: fields may only be added.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator

import msgspec

from replaymesh.model.config import BufferConfig
from replaymesh.model.report import (
    EVICTION_CAUSES,
    SPILL_EVICTION_CAUSES,
    STAGE_EVICTION_CAUSES,
    WAIT_REASONS,
    ShardReport,
    TableReport,
)
from replaymesh.model.settings.table import Table, draws_distinct

_NO_ROOM_FOR_STAGE = "memory has no room for what it adds: raise memory or shards"


@dataclasses.dataclass(frozen=True)
class Reading:
    at: float
    config: BufferConfig
    #: By ordinal, of the shards that answered.
    reports: dict[int, ShardReport]


class ShardSummary(msgspec.Struct):
    ordinal: int
    endpoint: str
    #: ready, unreachable, restoring, moving or leaving.
    state: str
    items: int | None = None
    bytes: int | None = None
    budget_bytes: int | None = None
    problem: str | None = None
    #: Both only if a table spills.
    spilled_bytes: int | None = None
    spill_budget_bytes: int | None = None
    #: Of `bytes`, this shard's part of the topic values that are spread over the shards.
    spread_topic_bytes: int = 0


class StageSummary(msgspec.Struct):
    name: str
    waiting: int
    claimed: int
    #: Clients that wait to claim.
    workers_waiting: int
    #: Whether some shard gives no items, as it has no room for what the stage adds.
    lacks_memory: bool


class TableSummary(msgspec.Struct, kw_only=True):
    name: str
    size: int
    capacity: int
    bytes: int
    inserted: int
    sampled: int
    inserts_per_second: float
    samples_per_second: float
    #: Between the two readings; None if nothing was inserted.
    replay_ratio: float | None
    samples_per_insert: float | None
    #: The mean over the rows drawn between the two readings.
    sampled_age_seconds: float | None
    evicted: dict[str, int]
    stale_updates: int
    #: Items that shards once had, and lacked when they started.
    lost: int
    waiting: dict[str, int]
    #: Sentences for people, whose wording may change.
    notes: list[str]
    spilled_bytes: int = 0
    stages: list[StageSummary] = []
    #: Items that were sampled with a lease, and wait for their `ack`.
    leased: int = 0

    @property
    def unfinished(self) -> int:
        return sum(stage.waiting + stage.claimed for stage in self.stages)


class Summary(msgspec.Struct):
    shards: list[ShardSummary]
    tables: list[TableSummary]
    topics: dict[str, int]


def summarize(before: Reading, after: Reading) -> Summary:
    topics: dict[str, int] = {}
    for report in after.reports.values():
        topics = report.topics | topics
    return Summary(
        [_shard(ordinal, after) for ordinal in range(len(after.config.endpoints))],
        [_table(table, before, after) for table in after.config.tables],
        topics,
    )


def standstills(before: Reading, after: Reading) -> list[str]:
    """A sentence for each table on which clients wait, and in which nothing has moved."""
    sentences = []
    for table in after.config.tables:
        summary, earlier = _table(table, before, after), _table(table, after, before)
        waits = _all_waits(table, summary, _parts(table.name, after).values())
        has_moved = summary.inserts_per_second or summary.samples_per_second
        if waits and not has_moved and _places(summary) == _places(earlier):
            sentences.append(f"{table.name}: {'; '.join(waits)}")
    return sentences


def _places(summary: TableSummary) -> list[object]:
    stages = [(stage.waiting, stage.claimed) for stage in summary.stages]
    return [summary.size, summary.leased, stages]


def _shard(ordinal: int, reading: Reading) -> ShardSummary:
    endpoint, report = reading.config.endpoints[ordinal], reading.reports.get(ordinal)
    if report is None:
        return ShardSummary(ordinal, endpoint, "unreachable")
    state = "moving" if report.moving else "ready"
    problem = report.storage_problem or report.volume_problem or report.background_problem
    if report.restoring is not None:
        state, problem = "restoring", f"has read {report.restoring:.0%} of its log"
    elif ordinal >= reading.config.shards:
        state = "leaving"
    items = sum(part.size for part in report.tables.values())
    summary = ShardSummary(
        ordinal, endpoint, state, items, report.bytes, report.budget_bytes, problem
    )
    summary.spread_topic_bytes = report.chunk_bytes
    if report.spill_budget_bytes is not None:
        summary.spilled_bytes = sum(part.spilled_bytes for part in report.tables.values())
        summary.spill_budget_bytes = report.spill_budget_bytes
    return summary


def _parts(name: str, reading: Reading) -> dict[int, TableReport]:
    return {
        ordinal: report.tables[name]
        for ordinal, report in reading.reports.items()
        if name in report.tables and report.restoring is None
    }


def _table(table: Table, before: Reading, after: Reading) -> TableSummary:
    old, new = _parts(table.name, before), _parts(table.name, after)
    parts, seconds = new.values(), after.at - before.at

    def growth(counter: Callable[[TableReport], float]) -> float:
        # A shard that restarted counts from 0 again, and one that was away has no rate.
        return sum(max(0, counter(new[n]) - counter(old[n])) for n in old.keys() & new.keys())

    def waiting_for(reason: str) -> int:
        counts = [part.waiting[reason] for part in parts]
        # A sampler waits on every shard at once, and a writer on one.
        now = max(counts, default=0) if reason.startswith("sampler") else sum(counts)
        # A reading can fall between two of a client's requests.
        return now or int(growth(lambda part: part.waited_seconds[reason]) > seconds / 10)

    inserted, sampled = growth(lambda part: part.inserted), growth(lambda part: part.sampled)
    drawn = growth(lambda part: part.drawn)
    causes = EVICTION_CAUSES + (SPILL_EVICTION_CAUSES if table.spill else ())
    causes += STAGE_EVICTION_CAUSES if table.stages else ()
    summary = TableSummary(
        name=table.name,
        size=sum(part.size for part in parts),
        capacity=table.capacity,
        bytes=sum(part.bytes for part in parts),
        inserted=sum(part.inserted for part in parts),
        sampled=sum(part.sampled for part in parts),
        inserts_per_second=inserted / seconds,
        samples_per_second=sampled / seconds,
        replay_ratio=sampled / inserted if inserted else None,
        samples_per_insert=table.samples_per_insert,
        sampled_age_seconds=growth(lambda part: part.drawn_age_seconds) / drawn if drawn else None,
        evicted={cause: sum(part.evicted[cause] for part in parts) for cause in causes},
        stale_updates=sum(part.stale_updates for part in parts),
        lost=sum(part.lost for part in parts),
        waiting={reason: waiting_for(reason) for reason in WAIT_REASONS},
        notes=[],
        spilled_bytes=sum(part.spilled_bytes for part in parts),
        stages=[_stage(name, parts) for name in table.stages or ()],
        leased=sum(part.leased for part in parts),
    )
    summary.notes += [
        f"shard {ordinal} has lost {part.lost:,} items: it started without them"
        for ordinal, part in new.items()
        if part.lost
    ]
    summary.notes += _all_waits(table, summary, parts)
    if exhausted := summary.evicted.get("attempts"):
        summary.notes.append(
            f"{exhausted:,} items were dropped for maxAttempts: see why their workers failed"
        )
    if table.spill and growth(lambda part: part.evicted["volume"]):
        summary.notes.append("items leave for lack of volume: raise storage.size or shards")
    if damaged := summary.evicted.get("damage"):
        summary.notes.append(f"{damaged:,} items were dropped for damaged values: check the disks")
    if growth(lambda part: part.evicted["memory"]):
        summary.notes.append("items leave for lack of memory: raise memory or shards")
    if growth(lambda part: part.evicted["policy_lag"]):
        summary.notes.append(f"items leave for maxPolicyLag, behind topic {table.policy_topic!r}")
    is_in_use = summary.leased or any(stage.claimed for stage in summary.stages)
    if not (summary.notes or inserted or sampled or is_in_use):
        summary.notes.append(f"idle: nobody writes, draws or waits{_holdup(summary.stages)}")
    return summary


def _stage(name: str, parts: Iterable[TableReport]) -> StageSummary:
    own = [stage for part in parts for stage in part.stages if stage.name == name]
    return StageSummary(
        name,
        sum(stage.waiting for stage in own),
        sum(stage.claimed for stage in own),
        # A worker waits on every shard at once.
        max((stage.workers_waiting for stage in own), default=0),
        any(stage.lacks_memory for stage in own),
    )


def _holdup(stages: list[StageSummary]) -> str:
    """The end of a sentence. It names the same stage as a client's timeout does."""
    latest_first = [stage for stage in reversed(stages) if stage.waiting or stage.claimed]
    if not latest_first:
        return ""
    if any(stage.lacks_memory for stage in stages):
        stage = latest_first[0]  # The earlier ones wait for it to make room.
    else:
        stage = max(latest_first, key=lambda stage: stage.waiting + stage.claimed)
    text = (
        f"; stage {stage.name!r} holds it up, with {stage.waiting:,} items waiting and"
        f" {stage.claimed:,} claimed"
    )
    if stage.lacks_memory:
        return f"{text}, as {_NO_ROOM_FOR_STAGE}"
    return text if stage.claimed else f"{text}: no worker is at it"


def _all_waits(table: Table, summary: TableSummary, parts: Collection[TableReport]) -> list[str]:
    is_volume_bound = any(part.is_volume_bound for part in parts)
    waits = _waits(table, summary, sum(part.mass for part in parts), is_volume_bound)
    return [*waits, *_waits_of_workers(summary.stages)]


def _waits_of_workers(stages: list[StageSummary]) -> Iterator[str]:
    for number, stage in enumerate(stages):
        if count := stage.workers_waiting:
            is_short = stage.lacks_memory and stage.waiting
            why = f", as {_NO_ROOM_FOR_STAGE}" if is_short else _holdup(stages[:number])
            yield f"{_who(count, 'worker')} for items at stage {stage.name!r}{why}"


def _who(count: int, noun: str) -> str:
    return f"{count} {noun}{' waits' if count == 1 else 's wait'}"


def _waits(table: Table, summary: TableSummary, mass: float, is_volume_bound: bool) -> list[str]:
    ratio = f"samplesPerInsert {table.samples_per_insert or 0:g}"
    no_writes = "" if summary.inserts_per_second else "; nothing is being written"
    no_draws = "" if summary.samples_per_second else "; nothing is being drawn"
    short, setting = ("volume", "storage.size") if is_volume_bound else ("memory", "memory")
    holdup = _holdup(summary.stages)
    # If most items are finished, writers wait for the samplers and not for a stage.
    no_room = holdup if 2 * summary.unfinished > summary.size else no_draws
    if summary.leased:
        no_room += f"; {summary.leased:,} leased items wait for their ack"
    causes = {
        "writer_ratio": f"for samplers to catch up with {ratio}{no_draws}",
        "writer_full": f"for room: the table is full and whenFull is block{no_room}",
        "writer_memory": f"for {short}: raise {setting} or shards{holdup}",
        "sampler_ratio": f"for writers to catch up with {ratio}{no_writes}",
        "sampler_items": f"for items: {_lack_of_items(table, summary, mass)}{holdup or no_writes}",
    }
    return [
        f"{_who(count, reason.split('_')[0])} {causes[reason]}"
        for reason, count in summary.waiting.items()
        if count
    ]


def _lack_of_items(table: Table, summary: TableSummary, mass: float) -> str:
    size = summary.size
    if summary.evicted["policy_lag"] and size == 0:
        return f"none is left, and maxPolicyLag has removed {summary.evicted['policy_lag']:,}"
    # minSize counts only until it is first reached, and use-limited items leave after that.
    has_been_reached = draws_distinct(table) and summary.inserted >= table.min_size
    if size < table.min_size > 1 and not has_been_reached:
        return f"the table holds {size:,} of the {table.min_size:,} that minSize asks for"
    if size == 0:
        return "the table is empty"
    if summary.unfinished or summary.leased:
        leased = f", and {summary.leased:,} wait for their ack" if summary.leased else ""
        free = size - summary.unfinished - summary.leased
        if not free or mass or table.sampler != "prioritized":
            return f"{free:,} of the table's {size:,} can be drawn{leased}"
    if mass == 0 and table.sampler == "prioritized":
        return "every item has mass 0"
    return f"the table's {size:,} are too few for a batch"
