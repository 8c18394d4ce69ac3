"""Items come in from writers."""

from __future__ import annotations

from replaymesh.engine import rate_limiter
from replaymesh.engine.apply import changes_shard, changes_table
from replaymesh.engine.entries.counting import count_outcome, read_outcome, uncount
from replaymesh.engine.entry import Durable, Entry, Outcome
from replaymesh.engine.ledger import Ledger
from replaymesh.engine.part import TablePart
from replaymesh.engine.state import ShardState
from replaymesh.model.errors import ProtocolError
from replaymesh.protocol.messages import (
    NO_LIMIT,
    Count,
    Origin,
    Payload,
    Written,
)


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


@changes_table(Wrote)
def _wrote(state: ShardState, part: TablePart, entry: Wrote, batch: Payload, now: float) -> bool:
    """False if the write continues a block that has been closed. Then nothing has changed."""
    store, place = part.store, (entry.lane, entry.skip, entry.count, entry.closes, now)
    provenance, clock = entry.provenance, now + state.clock_offset
    if (outcome := entry.outcome) is not None:
        added = (outcome.added, outcome.default_priority)
        store.replay_insert(batch, *place, *added, provenance, entry.first_arrival, clock)
        store.replay_removal(outcome.removed)
    else:
        may_evict = part.settings.when_full == "evict"
        max_spilled = NO_LIMIT if entry.max_spilled_bytes is None else entry.max_spilled_bytes
        written = store.write(
            batch, *place, provenance, clock, entry.max_bytes, may_evict, max_spilled
        )
        if written is None:
            return False
        entry.count, entry.first_arrival, reported = written
        entry.outcome = read_outcome(part, reported)
    _account_for_write(state, part, entry)
    part.open_lanes.pop(entry.lane, None)
    if not entry.closes:
        part.open_lanes[entry.lane] = now
    return True


def _account_for_write(state: ShardState, part: TablePart, entry: Wrote) -> None:
    """All that a write changes outside the store."""
    ledger, count, outcome = part.ledger, entry.count, entry.outcome
    if outcome is None:
        raise ProtocolError("a logged write lacks its outcome")
    peak_size = max(ledger.peak_size, outcome.size)
    if entry.origin == "move":
        ledger.moved_in += count
        # Passing these on too could go round in circles, between shards that all shed.
        if ledger.shed_to is not None:
            ledger.shed_to = min(part.capacity, ledger.shed_to + count)
    elif entry.origin == "return":
        uncount(part, count)
    else:
        ledger.inserted += count
        if entry.origin == "writer" and part.settings.samples_per_insert:
            ledger.debt += rate_limiter.debt_for(part, count, peak_size)
    ledger.peak_size = peak_size
    ledger.arrived += count
    count_outcome(part, outcome)
    answer = Written(count, entry.reason, outcome.evicted_for_lag)
    state.receipts.note_write(entry.lane, entry.number, answer)


class SkippedWrite(Entry):
    """A logged write whose items cannot be restored. Its receipt and its counts still stand."""

    table: str
    wrote: Wrote


@changes_table(SkippedWrite)
def _skipped_write(state: ShardState, part: TablePart, entry: SkippedWrite, *_: object) -> None:
    _account_for_write(state, part, entry.wrote)


class TurnedAway(Durable, tag=13):
    """A write's items will be sent again, so a late copy of it must not be stored."""

    lane: Count
    number: Count
    reason: str = ""


@changes_shard(TurnedAway)
def _turned_away(state: ShardState, entry: TurnedAway, _: Payload) -> None:
    state.receipts.note_write(entry.lane, entry.number, Written(0, entry.reason))


class TookBack(Durable, tag=14):
    """Stands in the journal for a Wrote that could not be flushed. Its evictions remain."""

    table: str
    lane: Count
    number: Count
    reason: str
    ledger: Ledger
    #: The write's items and those that it evicted, as packed ID_RUNs.
    removed: bytes


@changes_table(TookBack)
def _took_back(state: ShardState, part: TablePart, entry: TookBack, *_: object) -> None:
    part.store.replay_removal(entry.removed)
    part.store.close_lane(entry.lane)
    part.ledger = entry.ledger
    state.receipts.note_write(entry.lane, entry.number, Written(0, entry.reason))


class ClosedBlocks(Entry):
    """One lane's open blocks, or all, can no longer be continued."""

    table: str
    lane: int | None = None


@changes_table(ClosedBlocks)
def _closed_blocks(_: ShardState, part: TablePart, entry: ClosedBlocks, *__: object) -> None:
    if part.table is None:
        return
    if entry.lane is None:
        part.table.close_blocks()
        part.open_lanes.clear()
    else:
        part.table.close_lane(entry.lane)
        part.open_lanes.pop(entry.lane, None)
