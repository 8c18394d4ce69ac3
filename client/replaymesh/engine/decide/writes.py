"""Whether a write is let in, and how much of it. Each write is stored at most once."""

from __future__ import annotations

from msgspec.structs import replace

from replaymesh.engine import journal as j
from replaymesh.engine import memory, rate_limiter
from replaymesh.engine.decide.settings import check_same_table, enforce
from replaymesh.engine.machine import Decision
from replaymesh.engine.part import TablePart
from replaymesh.engine.state import ShardState
from replaymesh.engine.volume import spill
from replaymesh.model.config import refuse_spilling
from replaymesh.protocol import messages as m
from replaymesh.protocol.reasons import Reason

#: A writer that has been silent this long has its blocks closed.
_OPEN_BLOCK_SECONDS = 30.0


def room(
    state: ShardState, part: TablePart | None, size_bytes: int, origin: m.Origin, only_if_room: bool
) -> Decision[tuple[int, str]]:
    """How many items a write may bring, and why no more. With no table, it is for a publish."""
    if state.journal is not None and (problem := state.journal.problem):
        return 0, Reason.STORAGE.because(problem)
    if part is None:
        return 1, Reason.NONE
    if not part.is_member:
        return 0, Reason.LEAVING
    if part.settings.spill:
        if state.volume is None:
            refuse_spilling([part.settings], "this shard has none")
        elif problem := state.volume.write_problem:
            return 0, Reason.STORAGE.because(problem)
    if (
        part.settings.samples_per_insert
        and origin == "writer"
        and not rate_limiter.may_insert(part)
    ):
        return 0, Reason.RATIO
    blocks = part.settings.when_full == "block"
    if not (blocks or only_if_room):
        return m.NO_LIMIT, Reason.NONE
    max_bytes = max(0, memory.allowance(state, part) - size_bytes)
    # On a volume that is small beside the write, waiting for that much room could last for ever.
    max_spilled = memory.spill_allowance(state, part)
    max_spilled -= min(size_bytes, max_spilled // 4)
    if part.size and (part.bytes > max_bytes or part.spilled_bytes > max_spilled):
        yield j.Trimmed(part.name, max_bytes, max_spilled)
        if part.bytes > max_bytes or part.spilled_bytes > max_spilled:
            return 0, Reason.MEMORY if blocks else Reason.WOULD_EVICT
    may_grow = part.settings.stages and origin in ("writer", "move")
    if may_grow and not memory.fits_stage(state, part, 0, size_bytes, is_new=origin == "writer"):
        return 0, Reason.MEMORY
    # Writers may have taken the room meant for these items, and they must not wait for it.
    if origin in ("move", "return") and not only_if_room:
        return m.NO_LIMIT, Reason.NONE
    return max(0, part.capacity - part.size), Reason.FULL if blocks else Reason.WOULD_EVICT


def _may_move(state: ShardState, epoch: int) -> bool:
    """A sender with an older config may be a replaced process, whose successor has its items."""
    return epoch == state.config.epoch or (epoch < state.config.epoch and not state.config.replaced)


def write(
    state: ShardState, part: TablePart, request: m.Write, batch: m.Payload, _: float
) -> Decision[m.Answer]:
    lane, number, origin = request.lane, request.number, request.origin
    if earlier := state.receipts.earlier_answer(lane, number):
        return earlier
    if state.config.removed:
        check_same_table(state, part, request.epoch)
    if request.updates:
        yield j.Updated(part.name), request.updates
    if part.layout is None:
        return (yield from _turn_away(request, Reason.SCHEMA))
    if request.schema != part.fingerprint:
        part.require_schema(request.schema)
    if origin == "move" and not _may_move(state, request.epoch):
        return (yield from _turn_away(request, Reason.EPOCH))
    # A writer that has not heard of a resize cannot know that no other shard has room.
    is_behind = request.epoch < state.grown_at and origin in ("writer", "load")
    items, reason = yield from room(
        state, part, len(batch), origin, request.only_if_room or is_behind
    )
    if items == 0:
        return (yield from _turn_away(request, reason))
    if request.highest_version is not None:
        yield from _note_version(state, part, request.highest_version)

    journal = state.journal
    before = None if journal is None else replace(part.ledger)
    count, max_bytes = min(items, request.count), memory.allowance(state, part)
    entry = j.Wrote(
        part.name, lane, number, origin, request.skip, count, request.closes, max_bytes, reason,
        None, request.provenance,
    )  # fmt: skip
    if part.settings.spill and state.volume is not None:
        # If other programs fill the disk, the table gives way no faster than it is written.
        least = part.spilled_bytes - len(batch)
        entry.max_spilled_bytes = max(least, memory.spill_allowance(state, part))
        if (lean := spill(state.volume, part, batch, request.provenance)) is None:
            reason = Reason.STORAGE.because(state.volume.write_problem or "")
            return (yield from _turn_away(request, reason))
        batch = lean
    if not (yield entry, batch):
        return (yield from _turn_away(request, Reason.CLOSED))
    if journal is not None and before is not None and not journal.flush():
        # Left in doubt, the write would hold its writer up until the disk recovers.
        journal.retract()
        reason = Reason.STORAGE.because(journal.problem or "")
        yield _take_back(part, entry, before, reason)
        return m.Written(0, reason)
    assert entry.outcome is not None
    return m.Written(entry.count, reason, entry.outcome.evicted_for_lag)


def _note_version(state: ShardState, part: TablePart, version: int) -> Decision[None]:
    """A topic that is behind a version which has existed counts as rolled back."""
    known = part.ledger.highest_version
    if known is None or version > known:
        yield j.Changed(part.name, replace(part.ledger, highest_version=version))
        yield from enforce(state, part)


def _take_back(part: TablePart, entry: j.Wrote, before: j.Ledger, reason: str) -> j.TookBack:
    outcome = entry.outcome
    assert outcome is not None
    runs = [run for run in j.ID_RUN.iter_unpack(outcome.added) if run[0] != j.NO_ID]
    kept = sum(len(part.store.ids_in_order(first, first + n, n)) // 8 for first, n in runs)
    ledger = replace(before, size=outcome.size - kept)
    if outcome.evicted_for_memory:
        ledger.evicted_for_memory += before.size - ledger.size
    elif outcome.evicted_for_volume:
        ledger.evicted_for_volume += before.size - ledger.size
    else:
        ledger.evicted_for_capacity += before.size - ledger.size
    removed = b"".join([j.ID_RUN.pack(*run) for run in runs]) + outcome.removed
    return j.TookBack(part.name, entry.lane, entry.number, reason, ledger, removed)


def recall(state: ShardState, request: m.Recall, *_: object) -> Decision[m.Answer]:
    earlier = state.receipts.earlier_answer(request.lane, request.number)
    return earlier or (yield from _turn_away(request, Reason.RECALLED))


def _turn_away(request: m.Write | m.Recall, reason: str) -> Decision[m.Answer]:
    yield j.TurnedAway(request.lane, request.number, reason)
    return m.Written(0, reason)


def rebate(part: TablePart, amount: float) -> Decision[None]:
    """Another shard has taken over this much of the replay debt."""
    yield j.DebtChanged(part.name, -amount)


def borrow(_: ShardState, part: TablePart, request: m.Borrow, *__: object) -> Decision[m.Answer]:
    slack = rate_limiter.tolerance(part) - rate_limiter.balance(part)
    amount = max(0.0, min(request.amount, slack))
    yield j.DebtChanged(part.name, amount)
    return m.Lent(amount)


def close_idle_lanes(part: TablePart, now: float) -> Decision[None]:
    while part.open_lanes:
        lane, wrote_at = next(iter(part.open_lanes.items()))
        if wrote_at >= now - _OPEN_BLOCK_SECONDS:
            return
        yield j.ClosedBlocks(part.name, lane)
