"""Which shards belong to a buffer, and the steps by which that changes.

The shards move the items. Whoever runs them, the operator or `serve`, takes one step at a time and
records it before acting on it, so that it can be killed at any point.

    up:    start shards -> they answer -> shards = members = wanted
    down:  it fits -> shards = wanted -> the rest are drained -> members = shards -> remove them
"""

from __future__ import annotations

import dataclasses
import enum
from collections import Counter
from collections.abc import Collection, Mapping, Set

from replaymesh.model.budget import RESERVED_SHARE, Budget
from replaymesh.model.inventory import Inventory
from replaymesh.model.report import ShardReport
from replaymesh.model.settings.resource import BufferSpec, parse_bytes
from replaymesh.model.volume_budget import room_for_values

#: Shards fill unevenly, and evict at their budget, so a scale-down leaves this much spare.
SCALE_DOWN_MARGIN = 0.1

#: What a running shard holds, or a stopped one.
Holding = ShardReport | Inventory


@dataclasses.dataclass(frozen=True, kw_only=True)
class Membership:
    """The operator keeps this in `status.membership`. `serve` reads it from the config."""

    #: What the data is stamped with.
    uid: str
    #: Ordinals below this take writes.
    shards: int
    #: Ordinals below this may hold items.
    members: int
    #: Ordinals from `members` up to this are drained, and their processes and storage are to go.
    retired: int = 0
    #: Of the config that has these members.
    epoch: int = 0
    #: Of that config's content, for an owner that builds the config afresh at each step.
    digest: str = ""


class Awaiting(enum.Enum):
    """What a resize waits for. Each of these ends by itself."""

    NEW_SHARDS = enum.auto()
    HANDOVER = enum.auto()
    REMOVAL = enum.auto()


@dataclasses.dataclass(frozen=True)
class Silent:
    """A scale-down waits for this shard, which may hold items and is not serving."""

    ordinal: int


@dataclasses.dataclass(frozen=True)
class Misfit:
    """The items need more room than there would be."""

    #: What is too small: "memory" or "storage.size".
    setting: str
    held_bytes: int
    room_bytes: int

    def explain(self, spec: BufferSpec) -> str:
        return (
            f"the {self.held_bytes:,} bytes held would not fit into {spec.shards} shards'"
            f" {self.setting}, which has room for {self.room_bytes:,}, so nothing was changed"
        )


Obstacle = Awaiting | Silent | Misfit


def next_step(
    now: Membership,
    spec: BufferSpec,
    reports: Mapping[int, ShardReport],
    vacant: Set[int],
    existing: Set[int],
) -> tuple[Membership, Obstacle | None]:
    """One step towards `spec.shards`, and what is still in the way after it.

    `vacant` are the members known to hold nothing, and `existing` the ordinals that have a process
    or storage.
    """
    serving = {o: report for o, report in reports.items() if report.restoring is None}
    wanted = spec.shards
    if now.retired:
        if existing.isdisjoint(range(now.members, now.retired)):
            return next_step(dataclasses.replace(now, retired=0), spec, reports, vacant, existing)
        return now, Awaiting.REMOVAL
    if spec.suspend:
        return now, None
    if now.shards < min(wanted, now.members):  # A scale-down is called off, or made smaller.
        return dataclasses.replace(now, shards=min(wanted, now.members)), Awaiting.HANDOVER
    if wanted > now.members:
        if all(ordinal in serving for ordinal in range(now.members, wanted)):
            return dataclasses.replace(now, shards=wanted, members=wanted), None
        return now, Awaiting.NEW_SHARDS
    if wanted == now.members:
        return now, None

    holders = [ordinal for ordinal in range(now.members) if ordinal not in vacant]
    if silent := [ordinal for ordinal in holders if ordinal not in serving]:
        return now, Silent(silent[0])
    misfit = None
    if wanted < now.shards:
        holdings = [serving[ordinal] for ordinal in holders]
        running_budget = min((h.budget_bytes for h in holdings), default=0)
        misfit = find_misfit(spec, holdings, min(running_budget, budget_of(spec)))
        if misfit is None:
            return dataclasses.replace(now, shards=wanted), Awaiting.HANDOVER
    # A shard with an older config could still send items to one that is leaving.
    agreed = all(serving[ordinal].epoch == now.epoch for ordinal in holders)
    drained = all(serving[ordinal].drained for ordinal in holders if ordinal >= now.shards)
    if now.shards < now.members and agreed and drained:
        return dataclasses.replace(now, members=now.shards, retired=now.members), Awaiting.REMOVAL
    return now, misfit or Awaiting.HANDOVER


def replicas(membership: Membership, spec: BufferSpec) -> int:
    """How many shard processes should run now."""
    if spec.suspend:
        return 0
    # A retired ordinal is used again only once its old storage is gone.
    return membership.members if membership.retired else max(membership.members, spec.shards)


def budget_of(spec: BufferSpec) -> int:
    return Budget.for_memory(parse_bytes(spec.memory)).store_bytes


def find_restart_misfit(spec: BufferSpec, holding: Holding) -> Misfit | None:
    """Whether one shard would evict if it started again with `spec.memory`."""
    alone = dataclasses.replace(spec, shards=1, storage=None)
    return find_misfit(alone, [holding], budget_of(spec), margin=0)


def find_misfit(
    spec: BufferSpec,
    holdings: Collection[Holding],
    budget_bytes: int,
    margin: float = SCALE_DOWN_MARGIN,
) -> Misfit | None:
    """Whether these shards' data is too much for `spec.shards` shards with this budget each."""
    table_bytes = Counter({table.name: 0 for table in spec.tables})
    topic_bytes = 0  # Every shard has its own copy of the topics.
    for holding in holdings:
        own = {name: table.bytes for name, table in holding.tables.items()}
        table_bytes.update(own)
        topic_bytes = max(topic_bytes, holding.bytes - holding.chunk_bytes - sum(own.values()))
    held = table_bytes.total() + sum(holding.chunk_bytes for holding in holdings)
    reserve = spec.shards * (budget_bytes - topic_bytes) * RESERVED_SHARE / len(table_bytes)
    unused_reserves = sum(max(0.0, reserve - each) for each in table_bytes.values())
    rooms = {"memory": spec.shards * (budget_bytes - topic_bytes) - unused_reserves}
    if spec.storage:
        rooms["storage.size"] = spec.shards * (parse_bytes(spec.storage.size) - topic_bytes)
    for setting, room in rooms.items():
        if held > room * (1 - margin):
            return Misfit(setting, held, max(0, int(room * (1 - margin))))
    return find_spill_misfit(spec, holdings, margin)


def find_spill_misfit(
    spec: BufferSpec, holdings: Collection[Holding], margin: float
) -> Misfit | None:
    """Whether these shards' spilled values are too much for `spec.shards` volumes."""
    if spec.volume_bytes is None:
        return None
    spilled = Counter({table.name: 0 for table in spec.tables if table.spill})
    for holding in holdings:
        spilled.update({n: t.spilled_bytes for n, t in holding.tables.items() if n in spilled})
    budget = Budget.for_memory(parse_bytes(spec.memory))
    held_by_each = sum(holding.bytes for holding in holdings) // spec.shards
    room = spec.shards * room_for_values(spec.volume_bytes, budget, held_by_each)
    reserve = room * RESERVED_SHARE / len(spilled)
    room = int((room - sum(max(0.0, reserve - each) for each in spilled.values())) * (1 - margin))
    return Misfit("storage.size", spilled.total(), room) if spilled.total() > room else None
