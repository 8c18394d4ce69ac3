"""Users' leases, and the updates and acknowledgements that end them. `draws` has the claims."""

from __future__ import annotations

import logging

import numpy as np

from replaymesh.engine import journal as j
from replaymesh.engine import memory
from replaymesh.engine.decide.draws import ITEM_STATE
from replaymesh.engine.machine import Decision
from replaymesh.engine.part import TablePart
from replaymesh.engine.state import ShardState
from replaymesh.model import _store
from replaymesh.model.errors import InvalidInput, ProtocolError
from replaymesh.protocol import messages as m
from replaymesh.protocol.reasons import Reason

log = logging.getLogger("replaymesh")

_LEASE_BYTES = 24


def lease(
    state: ShardState, part: TablePart, request: m.Lease, ids: m.Payload, now: float
) -> Decision[m.Answer]:
    if request.number and (earlier := state.receipts.earlier_answer(request.lane, request.number)):
        return earlier
    is_for_sampler = request.stage == len(part.stages) - 1
    if part.layout is None or (is_for_sampler and part.settings.max_times_sampled is None):
        return m.Written(0)
    until = request.seconds and now + state.clock_offset + request.seconds
    is_taking = request.is_new and bool(until)
    leases = _store.grantable(part.store, ids, request.stage, request.holder, until, is_taking)
    if leases and request.is_new and not (until or is_for_sampler):
        yield from _undo_attempts(part, leases, request.holder)
    if leases:
        yield j.Leased(part.name, is_taking, request.lane, request.number), leases
    if leases and not until:
        yield from end_leases(part)
    return m.Written(len(leases) // _LEASE_BYTES)


def _undo_attempts(part: TablePart, leases: bytes, holder: int) -> Decision[None]:
    """The claim was cancelled before its worker had the items."""
    ids = memoryview(leases).cast("Q")[:: _LEASE_BYTES // 8].tobytes()
    states = np.frombuffer(part.store.states_of(ids), ITEM_STATE)
    # An unfinished item's count of uses is that of its attempts.
    states = states[states["times"] > 0]
    states["times"] -= 1
    yield j.Uncounted(part.name, holder, 0), states.tobytes()


def end_leases(part: TablePart) -> Decision[None]:
    if ids := (yield j.LeasesEnded(part.name)):
        log.warning(
            "table %r drops %d items, as %d claims of each at one stage have ended with no update",
            *(part.name, len(ids) // 8, part.settings.max_attempts),
        )
        yield j.Deleted(part.name, ids, exhausted=len(ids) // 8)


def why_refused(state: ShardState, part: TablePart, stage: int, size_bytes: int) -> str:
    """Why an Advance of this size must wait, if it must."""
    if stage + 1 >= len(part.stages):
        raise ProtocolError(f"table {part.name!r} has no such stage")
    if problem := state.storage_problem():
        return Reason.STORAGE.because(problem)
    # With no item at the stage it comes too late, and adds nothing.
    fits = not part.stages[stage].items or memory.fits_stage(state, part, stage + 1, size_bytes)
    return Reason.NONE if fits else Reason.MEMORY


def advance(
    state: ShardState, part: TablePart, request: m.Advance, payload: m.Payload, _: float
) -> Decision[m.Answer]:
    if earlier := state.receipts.earlier_answer(request.lane, request.number):
        return earlier
    if part.layout is None:
        return m.Written(0)
    part.require_schema(request.schema)
    if reason := why_refused(state, part, request.stage, len(payload)):
        return m.Refused(reason)
    place = (request.lane, request.number, request.stage, request.count)
    answer: m.Written = yield j.Advanced(part.name, *place, memory.allowance(state, part)), payload
    return answer


def acknowledge(
    state: ShardState, part: TablePart, request: m.Acknowledge, ids: m.Payload, _: float
) -> Decision[m.Answer]:
    if part.settings.max_times_sampled is None:
        raise InvalidInput(f"table {part.name!r} has no maxTimesSampled, so it counts no ack")
    if earlier := state.receipts.earlier_answer(request.lane, request.number):
        return earlier
    if part.layout is None:
        return m.Written(0)
    yield (entry := j.Acknowledged(part.name, request.lane, request.number, bytes(ids)))
    return m.Written(entry.count)
