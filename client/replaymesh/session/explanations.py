"""Why a sampler is waiting, in the user's terms."""

from __future__ import annotations

import enum

from replaymesh.model.settings.table import draws_distinct, has_future, ratio_tolerance
from replaymesh.protocol.holdups import describe_holdup
from replaymesh.protocol.messages import TableStatus
from replaymesh.protocol.shortage import cure, scarce
from replaymesh.session.notices import Cause
from replaymesh.session.status_notices import items_that_fit
from replaymesh.session.table_handle import TableHandle


class Obstacle(enum.Enum):
    """What keeps a sampler from asking for a batch."""

    NO_SHARD = enum.auto()
    MIN_SIZE = enum.auto()
    TOO_FEW_ITEMS = enum.auto()
    RATIO = enum.auto()


def check_batch_fits(handle: TableHandle, size: int) -> None:
    """Add a notice if memory holds fewer items than a batch of distinct ones needs."""
    session, settings = handle.session, handle.settings
    fitting = (
        _finished_that_fit(handle) if settings.stages else items_that_fit(session, handle.name)
    )
    if fitting is not None and fitting < size and draws_distinct(settings):
        statuses = session.statuses[handle.name].values()
        session.notices.add(
            Cause.BATCH_BEYOND_MEMORY,
            handle.name,
            f"table {handle.name!r} cannot give a batch of {size} distinct items, as the shards'"
            f" {scarce(statuses)} is full at {fitting}: {cure(settings, statuses)}",
        )


def _finished_that_fit(handle: TableHandle) -> int | None:
    """How many are finished, if memory keeps every shard from finishing more."""
    known = handle.session.statuses[handle.name]
    members = [known.get(shard) for shard in range(handle.session.config.shards)]
    if all(each and each.stages and each.stages[-1].lacks_memory for each in members):
        return sum(map(_finished, known.values()))
    return None


def _finished(status: TableStatus) -> int:
    return status.size - sum(stage.waiting + stage.claimed for stage in status.stages)


def explain_claim(handle: TableHandle, stage: int) -> str:
    session, settings = handle.session, handle.settings
    known = session.statuses[settings.name]
    statuses = [known[shard] for shard in session.reachable if shard in known]
    if not statuses:
        return session.describe_trouble()
    own = [status.stages[stage] for status in statuses if status.stages]
    at = f"at stage {(settings.stages or ())[stage]!r} of table {settings.name!r}"
    if any(each.lacks_memory and each.waiting for each in own):
        why = (
            f"memory has no room for what is added {at}, so it waits for its later stages or a"
            f" sampler to make room; {cure(settings, statuses)}"
        )
    else:
        why = f"no item waits {at}"
        if claimed := sum(each.claimed for each in own):
            why += f" ({claimed} are claimed)"
        why += describe_holdup(settings, statuses, before=stage)
    return why + _about_shards(handle)


def _about_shards(handle: TableHandle) -> str:
    """The end of a sentence, about those that give no items."""
    session, known, why = handle.session, handle.session.statuses[handle.name], ""
    for shard in session.reachable:
        if shard in known and (problem := known[shard].storage_problem):
            use = "use" if handle.settings.spill else "write to"
            why += f"; shard {shard} gives no items, as it cannot {use} its storage: {problem}"
            break
    if len(session.reachable) < len(session.config.endpoints):
        why += f"; {session.describe_trouble()}"
    return why


def explain_wait(handle: TableHandle, obstacle: Obstacle, size: int) -> str:
    session, settings = handle.session, handle.settings
    known = session.statuses[settings.name]
    statuses = [known[shard] for shard in session.reachable if shard in known]
    if not statuses:
        return session.describe_trouble()
    held, candidates = sum(s.size for s in statuses), sum(s.candidates for s in statuses)
    finished = sum(map(_finished, statuses))
    table = f"table {settings.name!r}"
    if obstacle is Obstacle.RATIO:
        why = (
            f"samplers of {table} are ahead of the writers by more than the tolerance of"
            f" {ratio_tolerance(settings):g} that samplesPerInsert allows"
        )
    elif obstacle is Obstacle.MIN_SIZE and settings.min_size > 1:
        why = f"{table} holds {held} of the {settings.min_size} items that minSize asks for"
    elif not held:
        why = f"{table} is empty"
    elif not finished:
        why = f"none of the {held} items of {table} is through all stages"
    elif not (candidates or settings.max_times_sampled or any(s.storage_problem for s in statuses)):
        why = f"all {finished} items of {table} have priority 0 or have decayed, so their mass is 0"
    else:
        why = f"{table} can give {candidates} of the {size} distinct items asked for"
        if candidates < finished:
            why += f" ({finished - candidates} more have mass 0 or are leased to a sampler)"
    if obstacle is Obstacle.TOO_FEW_ITEMS:
        why += describe_holdup(settings, statuses)
    if not held and settings.item == "episode":
        why += "; an item is an episode that has ended (terminated, truncated or done)"
    elif not held and has_future(settings):
        why += "; with future, an item needs its episode's end (terminated, truncated or done)"
    elif not held and (span := settings.length or settings.n_step or 1) > 1:
        why += f"; an item needs {span} steps"
        why += ", or its episode's end" if settings.boundary in ("pad", "overhang") else ""
    lacks_items = obstacle is Obstacle.MIN_SIZE or (draws_distinct(settings) and held < size)
    if lacks_items and any(status.is_out_of_room for status in statuses):
        why += f"; {scarce(statuses)} keeps it from holding more: {cure(settings, statuses)}"
    if dropped := sum(status.evicted_for_lag for status in statuses):
        why += (
            f"; maxPolicyLag has dropped {dropped} items whose policy_version was too far from"
            f" the version of topic {settings.policy_topic!r}"
        )
    return why + _about_shards(handle)
