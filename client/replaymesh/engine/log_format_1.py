"""The entries of log format 1 that later formats have replaced, and what they mean today."""

from __future__ import annotations

from replaymesh.engine import journal as j
from replaymesh.engine.entry import Record
from replaymesh.engine.state import ShardState
from replaymesh.model.errors import ProtocolError
from replaymesh.protocol.messages import NO_LIMIT, Count, Origin


class Wrote(Record, tag=4):
    """A write that was turned away has no table."""

    table: str
    lane: Count
    number: Count
    count: Count = 0
    origin: Origin = "writer"
    skip: Count = 0
    closes: bool = False
    added: bytes = b""
    removed: bytes = b""
    default_priority: float = 1.0


class Departed(Record, tag=9):
    """With no removals, it repeats a hand-over for a new segment, and a Progressed follows."""

    table: str
    count: Count
    removed: bytes = b""


Entry = Wrote | Departed


def upgrade(state: ShardState, entry: Entry) -> j.Durable:
    """The entry as it would be logged today, given the state that it applies to."""
    if isinstance(entry, Departed):
        return _departed(state, entry)
    if not entry.table:
        return j.TurnedAway(entry.lane, entry.number)
    part = state.part(entry.table)
    dropped = sum(count for first, count in _runs(entry.added) if first == j.NO_ID)
    evicted = sum(count for _, count in _runs(entry.removed))
    size = max(0, part.size + entry.count - dropped - evicted)
    # This format does not say why items left, but only a table that is still full lacked capacity.
    causes = (evicted, 0) if size >= part.capacity else (0, evicted)
    outcome = j.Outcome(size, *causes, dropped, entry.added, entry.removed, entry.default_priority)
    place = (entry.skip, entry.count, entry.closes)
    return j.Wrote(
        entry.table, entry.lane, entry.number, entry.origin, *place, NO_LIMIT, "", outcome
    )


def _departed(state: ShardState, entry: Departed) -> j.Durable:
    if entry.removed:
        size = max(0, state.part(entry.table).size - entry.count)
        return j.Departed(entry.table, entry.count, b"", j.Outcome(size, removed=entry.removed))
    # The Progressed after it may have been torn off, so what is known of the progress stays.
    known = state.departure
    progress = (known.delivered, known.write) if known else (0, None)
    return j.StillDeparting(entry.table, entry.count, *progress)


def _runs(packed: bytes) -> list[tuple[int, int]]:
    if len(packed) % j.ID_RUN.size:
        raise ProtocolError("a logged write's ids end in the middle of a run")
    return list(j.ID_RUN.iter_unpack(packed))
