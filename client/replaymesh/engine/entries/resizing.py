"""Items are handed over to other shards, and a drained shard retires."""

from __future__ import annotations

from replaymesh.engine.apply import changes_shard, changes_table
from replaymesh.engine.entries.counting import count_outcome, read_outcome
from replaymesh.engine.entry import Durable, Entry, Outcome
from replaymesh.engine.ledger import INHERITED_COUNTS, read_accounts
from replaymesh.engine.part import TablePart
from replaymesh.engine.state import Departure, ShardState
from replaymesh.model.errors import ProtocolError
from replaymesh.protocol.messages import (
    Count,
    Payload,
)


class Departed(Durable, tag=18):
    """Items leave their table, to be handed over. The payload is their write batch."""

    table: str
    count: Count
    #: Dropped once there is an outcome.
    ids: bytes = b""
    outcome: Outcome | None = None
    provenance: bytes = b""


@changes_table(Departed)
def _departed(
    state: ShardState, part: TablePart, entry: Departed, batch: Payload, _: float
) -> None:
    if entry.outcome is not None:
        part.store.replay_removal(entry.outcome.removed)
    else:
        part.store.erase(entry.ids)
        entry.ids, entry.outcome = b"", read_outcome(part, part.store.take_outcome())
    count_outcome(part, entry.outcome)
    part.ledger.moved_out += entry.count
    part.ledger.peak_size = max(0, part.ledger.peak_size - entry.count)
    state.departure = Departure(part.name, bytes(batch), entry.count, provenance=entry.provenance)


class StillDeparting(Durable, tag=19):
    """Repeats a hand-over that is under way, for a new segment. The payload is its write batch."""

    table: str
    count: Count
    delivered: Count
    write: tuple[Count, Count, Count] | None
    provenance: bytes = b""


@changes_shard(StillDeparting)
def _still_departing(state: ShardState, entry: StillDeparting, batch: Payload) -> None:
    table = state.part(entry.table).name
    state.departure = Departure(
        table, bytes(batch), entry.count, entry.delivered, entry.write, entry.provenance
    )


class Progressed(Durable, tag=10):
    """How many of the departed items have arrived, and the write that is under way, if any."""

    delivered: Count
    #: Shard, lane and number.
    write: tuple[Count, Count, Count] | None


@changes_shard(Progressed)
def _progressed(state: ShardState, entry: Progressed, _: Payload) -> None:
    if state.departure is None:
        raise ProtocolError("the log has the progress of a hand-over, but not its items")
    departure = state.departure._replace(delivered=entry.delivered, write=entry.write)
    state.departure = departure if departure.delivered < departure.items else None


class Inherited(Durable, tag=11):
    """The payload is a retiring shard's Accounts."""

    key: Count


@changes_shard(Inherited)
def _inherited(state: ShardState, entry: Inherited, accounts: Payload) -> None:
    """The receipts may grow between repeats, but the counters are added only once."""
    theirs, is_repeat = read_accounts(accounts), state.receipts.has_finished(entry.key)
    state.receipts.inherit(theirs.lanes, [*theirs.finished, entry.key])
    if is_repeat:
        return
    for name in theirs.ledgers.keys() & state.parts.keys():
        mine, other = state.parts[name].ledger, theirs.ledgers[name]
        for counter in (*INHERITED_COUNTS, "debt"):
            setattr(mine, counter, getattr(mine, counter) + getattr(other, counter))
        mine.proven_size = max(mine.proven_size, other.proven_size)


class Retired(Entry):
    """Shard 0 has taken over this drained shard's accounts, under the config of this epoch."""

    epoch: int


@changes_shard(Retired)
def _retired(state: ShardState, entry: Retired, _: Payload) -> None:
    state.retired_at = entry.epoch
