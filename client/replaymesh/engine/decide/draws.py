"""Whether a draw is served, and what becomes of its lease."""

from __future__ import annotations

from typing import Any

import numpy as np
from msgspec.structs import replace

from replaymesh.engine import journal as j
from replaymesh.engine import memory, rate_limiter
from replaymesh.engine.machine import Decision
from replaymesh.engine.part import TablePart
from replaymesh.engine.state import ShardState
from replaymesh.engine.status import why_undeliverable
from replaymesh.engine.volume import Unread, unread
from replaymesh.model import _store
from replaymesh.model.budget import UNLIMITED
from replaymesh.model.errors import InvalidInput, ProtocolError
from replaymesh.protocol import messages as m
from replaymesh.protocol.reasons import Reason

#: A draw is refused if the mass by which its batch was split is off by more than this factor.
_MASS_SLACK = 1.1
_SCRATCH_BYTES_PER_ROW = 80
_PART_BYTES = 4 << 20
#: Their sidecar must fit into a message.
MAX_WHOLE_ROWS = 200_000
#: An item's state, as in docs/formats.md.
ITEM_STATE = np.dtype(
    [("id", "<u8"), ("priority_and_decay", "<f8", 2), ("times", "<u4"), ("is_explicit", "<u4")]
)
_DONE = m.Done()


def update(
    _: ShardState, part: TablePart, request: m.Update, updates: m.Payload, __: float
) -> Decision[m.Answer]:
    yield j.Updated(part.name), updates
    return _DONE


def draw(
    state: ShardState,
    part: TablePart,
    request: m.Draw,
    updates: m.Payload,
    _: float,
    into: _store.Projection | None = None,
) -> Decision[m.Answer | tuple[m.Answer, Any] | Unread]:
    """The rows come as an excerpt, or with `into` as a batch."""
    if updates:
        yield j.Updated(part.name), updates
    if request.follows and not state.receipts.has_stored(*request.follows):
        return m.Refused(Reason.EARLY)
    if not (request.count or request.charge):
        return _DONE
    ledger = part.ledger
    if request.schema != part.fingerprint or request.clears != ledger.clears:
        return m.Refused(Reason.CHANGED)
    if request.stage is not None:
        return (yield from _claim(state, part, request, request.stage))
    if ledger.peak_size > ledger.proven_size or request.proven_size > ledger.proven_size:
        yield j.SizeProven(part.name, max(ledger.peak_size, request.proven_size))
    if reason := _refusal(state, part, request):
        return m.Refused(reason)
    mass, limit, drawn = part.mass, state.budget.transit_bytes, None
    if into is not None:
        return _DONE, (yield j.Drew(part.name, request, limit, False, into))[0]
    count, narrows = request.count, request.narrows and has_wire(state)
    holes = _store.Holes() if part.settings.spill else None
    may_cut = request.in_parts and has_wire(state) and count > 0
    if may_cut:
        limit = max(part_limits(state, part))
    # Measuring rows takes time, which is spared where they will probably fit.
    looks_large = count * (part.bytes + part.spilled_bytes) > part.size * limit // 2
    is_cut = may_cut and (looks_large or request.excluded)
    if count * _SCRATCH_BYTES_PER_ROW <= state.budget.transit_bytes and not request.excluded:
        whole_bytes = request.whole_bytes * (count <= MAX_WHOLE_ROWS)
        if whole_bytes and not (is_cut and whole_bytes >= limit):
            drawn = yield j.Drew(part.name, request, min(limit, whole_bytes), True, holes=holes)
        if not (drawn or is_cut or (may_cut and whole_bytes >= limit)):
            drawn = yield j.Drew(part.name, request, limit, False, None, narrows, holes)
    if drawn is None and may_cut:
        drawn = yield from _draw_part(state, part, request, holes)
    if drawn is None:
        raise too_large(state, 1 if may_cut else count)
    rows, sidecar, ids = drawn
    answer = m.Drawn(mass, sidecar)
    if 0 < len(ids) // 8 < count:
        is_excluded = part.draws_distinct and not part.settings.max_times_sampled
        answer.count, answer.ids = len(ids) // 8, ids * is_excluded
    return (answer, rows) if holes is None else unread(part, answer, rows, holes)


def _claim(
    state: ShardState, part: TablePart, request: m.Draw, stage: int
) -> Decision[m.Answer | tuple[m.Answer, Any]]:
    if stage + 1 >= len(part.stages):
        raise ProtocolError(f"table {part.name!r} has no such stage")
    if request.lease in part.leases:
        return m.Refused(Reason.REPEATED)
    if problem := why_undeliverable(state, part):
        return m.Refused(Reason.STORAGE.because(problem))
    count = memory.claimable(state, part, stage, min(request.count, part.stages[stage].candidates))
    if not count:
        return m.Refused(Reason.ITEMS)
    if (drawn := (yield from _draw_part(state, part, replace(request, count=count), None))) is None:
        raise too_large(state, 1)
    return m.Drawn(0.0, count=len(drawn[2]) // 8), drawn[0]


def part_limits(state: ShardState, part: TablePart, is_draw: bool = True) -> tuple[int, int]:
    """The size of a part, and that up to which rows stay together in one message.

    Small parts are faster, as they need no fresh pages. But a draw that changes its items or orders
    them is one act as long as it can be.
    """
    limit = state.budget.transit_bytes
    if is_draw and not part.draws_change_items:
        # The volume's quarter of the room then has two, so one is read while the other is sent.
        return min(_PART_BYTES, limit // (5 if part.settings.spill else 4)), 0
    return limit // 4, limit // 2 if part.settings.spill else limit


def _draw_part(
    state: ShardState, part: TablePart, request: m.Draw, holes: _store.Holes | None
) -> Decision[Any]:
    limit, count = state.budget.transit_bytes, min(request.count, most_rows(state))
    is_whole = request.whole_bytes >= limit
    if is_whole:
        count = min(count, MAX_WHOLE_ROWS)
    while count:
        limits = (count, *part_limits(state, part))
        entry = j.Drew(part.name, request, limit, is_whole, None, request.narrows, holes, limits)
        if drawn := (yield entry):
            return drawn
        count //= 2  # the item that ends a part may be nearly as large as a message
    return None


def _refusal(state: ShardState, part: TablePart, request: m.Draw) -> str | None:
    settings, assumed = part.settings, request.assumed_mass
    needed = (
        request.count + len(request.excluded) // 8 if part.draws_distinct else request.count > 0
    )
    if part.ledger.proven_size < settings.min_size or part.candidates < needed:
        return Reason.ITEMS
    if assumed and not assumed / _MASS_SLACK <= part.mass <= assumed * _MASS_SLACK:
        return Reason.MASS
    if request.charge and not rate_limiter.may_sample(part):
        return Reason.RATIO
    if settings.max_times_sampled is None and not settings.spill:
        return None
    is_known = request.lease in part.leases or state.receipts.has_finished(request.lease)
    if settings.max_times_sampled and is_known:
        return Reason.REPEATED
    if request.count and (problem := why_undeliverable(state, part)):
        return Reason.STORAGE.because(problem)
    return None


def has_wire(state: ShardState) -> bool:
    """Only an in-process shard has no budget. Its excerpts go nowhere, so they are not narrowed."""
    return state.budget is not UNLIMITED


def most_rows(state: ShardState) -> int:
    """A row takes memory to gather before its size is known."""
    return state.budget.transit_bytes // _SCRATCH_BYTES_PER_ROW


def too_large(state: ShardState, count: int) -> InvalidInput:
    return InvalidInput(
        f"{count} items from one shard take more than {state.budget.transit_bytes} bytes,"
        " the limit that follows from its memory: ask for fewer items or fields"
    )


def commit(state: ShardState, part: TablePart, request: m.Commit, *_: object) -> Decision[m.Answer]:
    lease = part.leases.get(request.lease)
    if lease is None:
        return _DONE if state.receipts.has_finished(request.lease) else m.Refused(Reason.EXPIRED)
    if not lease.is_whole:
        yield j.Refunded(part.name, 0, request.lease)
        return m.Refused(Reason.EXPIRED)
    if problem := why_undeliverable(state, part):
        yield j.Refunded(part.name, 0, request.lease)
        return m.Refused(Reason.STORAGE.because(problem))
    yield j.Delivered(part.name, request.lease, len(lease.ids) // 8, part.ledger.debt)
    return _DONE


def renew(_: ShardState, part: TablePart, request: m.Renew, *__: object) -> Decision[m.Answer]:
    if request.lease in part.leases:
        yield j.Renewed(part.name, request.lease)
    return _DONE


def refund(_: ShardState, part: TablePart, request: m.Refund, *__: object) -> Decision[m.Answer]:
    if request.charge:
        yield j.DebtChanged(part.name, request.charge)
    # Leased rows are counted only when they are committed.
    is_counted = part.settings.max_times_sampled is None
    yield j.Refunded(part.name, request.count * is_counted, request.lease)
    return _DONE


def uncount(
    state: ShardState, part: TablePart, request: m.Uncount, ids: m.Payload, _: float
) -> Decision[m.Answer]:
    if part.layout is None or state.receipts.has_finished(request.key):
        return m.Written(0)
    states = np.frombuffer(part.store.states_of(ids), ITEM_STATE)
    # A leaseholder has been told an item's count. If that made this its last use and it stayed
    # after all, giving it back would store it twice.
    leased = np.frombuffer(b"".join([lease.ids for lease in part.leases.values()]), "<u8")
    states = states[(states["times"] > 0) & ~np.isin(states["id"], leased)]
    states["times"] -= 1
    yield j.Uncounted(part.name, request.key, len(states)), states.tobytes()
    return m.Written(len(states))


def expire_leases(part: TablePart, now: float) -> Decision[None]:
    while part.leases:
        key, lease = next(iter(part.leases.items()))
        if lease.expires_at >= now:
            return
        yield j.Refunded(part.name, 0, key)
