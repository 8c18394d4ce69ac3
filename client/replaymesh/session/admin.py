"""Admin calls on a table: counting, getting, deleting, clearing. All need the session's lock."""

from __future__ import annotations

import dataclasses
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaymesh.model import _store
from replaymesh.model.errors import InvalidInput
from replaymesh.model.layout import Projection
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Wait
from replaymesh.session.ids import by_shard, shards_of
from replaymesh.session.leases import Leases
from replaymesh.session.sampler import Fields
from replaymesh.session.table_handle import TableHandle
from replaymesh.session.uploads import upload


class StageStats(NamedTuple):
    """The items at one stage."""

    waiting: int
    claimed: int


@dataclasses.dataclass(frozen=True)
class Stats:
    """A table's numbers, over the shards that answered."""

    size: int
    capacity: int
    bytes: int
    inserted: int
    sampled: int
    evicted: int
    stale_updates: int
    #: How many shards answered.
    shards: int
    #: The same numbers for each of those, by ordinal.
    per_shard: dict[int, Stats] = dataclasses.field(default_factory=dict, repr=False)
    #: What a table that spills keeps on the volumes. `bytes` is its memory.
    spilled_bytes: int = 0
    #: Items that were sampled with a lease, and wait for their `ack`.
    leased: int = 0
    #: By name, in their order.
    stages: dict[str, StageStats] = dataclasses.field(default_factory=dict)
    #: `evicted`, by cause.
    evictions: dict[str, int] = dataclasses.field(default_factory=dict, repr=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle of an earlier release lacks the later attributes.
        self.__dict__.update({"stages": {}, "evictions": {}} | state)


def size(table: TableHandle, wait: Wait) -> int:
    calls = table.session.ask_reachable(m.GetStatus(table.name), wait).values()
    return sum(call.status.size for call in calls if call.status)


def stats(table: TableHandle, wait: Wait) -> Stats:
    table.send_updates()
    per_shard = {}
    for shard, call in table.session.ask_reachable(m.Inspect(), wait).items():
        if part := call.answer.report.tables.get(table.name):
            counters = (part.inserted, part.sampled, sum(part.evicted.values()), part.stale_updates)
            stages = {each.name: StageStats(each.waiting, each.claimed) for each in part.stages}
            later = (part.spilled_bytes, part.leased, stages, part.evicted)
            per_shard[shard] = Stats(part.size, part.capacity, part.bytes, *counters, 1, {}, *later)
    parts, evictions = per_shard.values(), Counter[str]()
    for each in parts:
        evictions.update(each.evictions)
    stages = {
        name: StageStats(*map(sum, zip((0, 0), *(p.stages[name] for p in parts), strict=True)))
        for name in table.settings.stages or ()
    }
    summed = [field.name for field in dataclasses.fields(Stats) if field.type == "int"]
    totals = {name: sum(getattr(part, name) for part in parts) for name in summed}
    return Stats(**totals, per_shard=per_shard, stages=stages, evictions=dict(evictions))


def get(
    table: TableHandle, ids: NDArray[np.int64], fields: Fields, wait: Wait
) -> tuple[Projection, _store.Replies, int]:
    def refuse(position: Any) -> InvalidInput:
        return InvalidInput(f"the id at position {position} names no item in table {table.name!r}")

    session = table.session
    table.send_updates()
    layout = table.layout or table.find_layout(wait)
    if layout is None:
        raise refuse(0) if len(ids) else InvalidInput(f"table {table.name!r} has no fields yet")
    projection = layout.project(fields)
    shards, places = np.unique(shards_of(ids), return_inverse=True)
    request = m.Get(table.name, layout.fingerprint, projection.columns, narrows=True, in_parts=True)
    #: By shard: the positions of the ids whose items have not come.
    left = {int(shard): np.flatnonzero(places == place) for place, shard in enumerate(shards)}
    excerpts: list[m.Payload] = []
    owners = np.empty(len(ids), np.uint32)
    while left:
        calls = session.ask_each({s: (request, ids[at].tobytes()) for s, at in left.items()}, wait)
        for shard, positions in list(left.items()):
            answer = calls[shard].answer if shard in calls else m.Missing(0)
            if isinstance(answer, m.Missing):
                raise refuse(positions[answer.position])
            count = answer.count if isinstance(answer, m.Drawn) else len(positions)
            owners[positions[:count]], left[shard] = len(excerpts), positions[count:]
            excerpts.append(calls[shard].reply_payload)
        left = {shard: positions for shard, positions in left.items() if len(positions)}
    table_size, scale = size_and_scale(table, wait)
    scales = [scale] * len(excerpts)
    replies = _store.Replies(projection.store, excerpts, scales, owners.tobytes(), True)
    return projection, replies, table_size


def size_and_scale(table: TableHandle, wait: Wait) -> tuple[int, float]:
    """The table's size, and what turns an item's mass into the chance that a draw would give it."""
    calls = table.session.ask_reachable(m.GetStatus(table.name), wait).values()
    statuses = [call.status for call in calls if call.status]
    mass = sum(status.mass for status in statuses)
    return sum(status.size for status in statuses), 1 / mass if mass else 0.0


def delete(table: TableHandle, ids: NDArray[np.int64], wait: Wait) -> int:
    table.send_updates()
    request = m.Delete(table.name)
    pieces = {s: [(request, piece) for piece in each] for s, each in by_shard(ids).items()}
    return upload(table, pieces, wait, lambda n: f"{n} of the {len(ids)} items are deleted")[0]


def await_steady(table: TableHandle, wait: Wait) -> dict[int, m.TableStatus]:
    """Wait until every shard answers, and no items are between shards or spare in this client."""
    session = table.session
    table.send_updates()
    for task in session.tasks():
        if isinstance(task, Leases):
            task.give_back(wait)
    while True:
        epoch = session.config.epoch
        session.ask_reachable(m.Hello(), wait)
        calls = session.ask_all(m.GetStatus(table.name), wait)
        statuses = {shard: call.status for shard, call in calls.items() if call.status}
        if epoch == session.config.epoch and not any(s.is_moving for s in statuses.values()):
            return statuses
        session.pause(0.1, wait, lambda: "the shards are handing items over")


def clear(table: TableHandle, wait: Wait) -> None:
    session, epoch = table.session, None
    # A resize may have moved items from a shard that was not yet cleared to one that was.
    while epoch != session.config.epoch:
        statuses, epoch = await_steady(table, wait).items(), session.config.epoch
        if table.is_removed():  # a later table may have its name
            raise InvalidInput(f"table {table.name!r} has been removed")
        asked = {shard: (m.Clear(table.name, status.clears), b"") for shard, status in statuses}
        session.ask_each(asked, wait)
