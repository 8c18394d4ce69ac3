"""The requests about one table, except for writes. Each is a function of the shard's state."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from replaymesh.engine import journal as j
from replaymesh.engine.part import Lease, TablePart
from replaymesh.engine.state import ShardState
from replaymesh.model.errors import InvalidInput
from replaymesh.protocol import messages as m

LEASE_SECONDS = 10.0
_EXPORT_BYTES = 4 << 20
_SCRATCH_BYTES_PER_ROW = 80
_DONE = m.Done()

#: An answer, one with a payload, or a reason to wait.
Outcome = m.Answer | tuple[m.Answer, m.Payload] | str
Handler = Callable[[ShardState, TablePart, Any, m.Payload, float], Outcome]


def _settle(
    state: ShardState, part: TablePart, request: m.ProposeSchema, payload: m.Payload, now: float
) -> Outcome:
    if request.schema is not None:
        state.settle(part, request.schema)
    return m.SchemaIs(part.layout.schema.to_json() if part.layout else None)


def _borrow(
    state: ShardState, part: TablePart, request: m.Borrow, payload: m.Payload, now: float
) -> Outcome:
    amount = max(0.0, min(request.amount, part.tolerance() - part.balance()))
    part.ledger.debt += amount
    part.changes += 1
    return m.Lent(amount)


def _look(
    state: ShardState, part: TablePart, request: m.GetStatus, payload: m.Payload, now: float
) -> Outcome:
    if request.unless_changes != part.changes:
        return _DONE
    return "items" if request.lacks_items else "ratio"


def _update(
    state: ShardState, part: TablePart, request: object, updates: m.Payload, now: float
) -> Outcome:
    if part.layout is None:
        part.ledger.stale_updates += len(updates) // 16
    else:
        part.store.update(updates)
        part.measure()
    return _DONE


def _draw(
    state: ShardState, part: TablePart, draw: m.Draw, updates: m.Payload, now: float
) -> Outcome:
    if updates:
        _update(state, part, draw, updates, now)
    if not (draw.count or draw.charge):
        return _DONE
    if reason := part.refusal_of(draw):
        return m.Refused(reason)
    if draw.lease in part.leases or state.receipts.has_finished(draw.lease):
        return m.Refused("repeated")
    _check_row_count(state, draw.count)
    limit, mass = state.budget.transit_bytes, part.mass
    excerpt, leased = part.store.draw(draw.count, draw.seed, draw.columns, limit, now)
    if excerpt is None:
        raise InvalidInput(_too_large(state, draw.count))
    if draw.charge:
        part.ledger.debt -= draw.charge
    if leased:
        part.leases[draw.lease] = Lease(leased, now + LEASE_SECONDS)
    else:
        part.ledger.sampled += draw.count
    if leased or part.settings.priority_decay != 1:
        part.measure()
    return m.Drawn(mass), excerpt


def _most_rows(state: ShardState) -> int:
    """A row takes memory to gather before its size is known."""
    return state.budget.transit_bytes // _SCRATCH_BYTES_PER_ROW


def _check_row_count(state: ShardState, count: int) -> None:
    if count > _most_rows(state):
        raise InvalidInput(_too_large(state, count))


def _too_large(state: ShardState, count: int) -> str:
    return (
        f"{count} items from one shard take more than {state.budget.transit_bytes} bytes,"
        " the limit that follows from its memory: ask for fewer items or fields"
    )


def _commit(
    state: ShardState, part: TablePart, request: m.Commit, payload: m.Payload, now: float
) -> Outcome:
    lease = part.leases.pop(request.lease, None)
    if lease is None:
        return _DONE if state.receipts.has_finished(request.lease) else m.Refused("expired")
    part.store.end_lease(lease.ids, True)
    part.ledger.sampled += len(lease.ids) // 8
    part.measure()
    state.receipts.note_finished(request.lease)
    if state.journal is not None:
        entry = j.Changed(part.name, part.current_ledger(), part.take_removed(), request.lease)
        state.log(entry, part.store.states_of(lease.ids))
    return _DONE


def _return_lease(part: TablePart, key: int) -> None:
    if lease := part.leases.pop(key, None):
        part.store.end_lease(lease.ids, False)
    part.measure()


def _refund(
    state: ShardState, part: TablePart, request: m.Refund, payload: m.Payload, now: float
) -> Outcome:
    part.ledger.debt += request.charge
    if part.settings.max_times_sampled is None:
        part.ledger.sampled -= min(request.count, part.ledger.sampled)
    _return_lease(part, request.lease)
    return _DONE


def _get(state: ShardState, part: TablePart, request: m.Get, ids: m.Payload, now: float) -> Outcome:
    _check_row_count(state, len(ids) // 8)
    missing = part.store.first_missing(ids) if request.schema == part.fingerprint else 0
    if missing is not None:
        return m.Missing(missing)
    excerpt = part.store.get(ids, request.columns, state.budget.transit_bytes)
    if excerpt is None:
        raise InvalidInput(_too_large(state, len(ids) // 8))
    return _DONE, excerpt


def _scan(
    state: ShardState, part: TablePart, scan: m.Scan, payload: m.Payload, now: float
) -> Outcome:
    if part.layout is None:
        return m.Scanned(0, 0, 0)
    part.require_schema(scan.schema)
    end, limit = scan.end or part.store.next_id(), state.budget.transit_bytes
    data: memoryview | None
    if scan.columns is None:
        data, ids = part.export(scan.begin, end, scan.count, min(_EXPORT_BYTES, limit // 4))
    else:
        ids = part.store.ids_in_order(scan.begin, end, min(scan.count, _most_rows(state)))
        while (data := part.store.get(ids, scan.columns, limit)) is None and len(ids) > 8:
            ids = ids[: len(ids) // 16 * 8]
    if data is None:
        raise InvalidInput(_too_large(state, 1))
    rest = int(np.frombuffer(ids, "<i8")[-1]) + 1 if ids else end
    return m.Scanned(len(ids) // 8, rest, end), data


def _delete(
    state: ShardState, part: TablePart, request: m.Delete, ids: m.Payload, now: float
) -> Outcome:
    count = 0 if part.layout is None else part.store.erase(ids)
    part.measure()
    state.log_removals(part)
    return m.Written(count)


def _clear(
    state: ShardState, part: TablePart, request: m.Clear, payload: m.Payload, now: float
) -> Outcome:
    part.clear()
    state.share_memory()
    state.log(j.Cleared(part.name, part.current_ledger()))
    return _DONE


def expire_leases(part: TablePart, now: float) -> None:
    for key in [key for key, lease in part.leases.items() if lease.expires_at < now]:
        _return_lease(part, key)


HANDLERS: dict[type, Handler] = {
    m.ProposeSchema: _settle,
    m.Borrow: _borrow,
    m.GetStatus: _look,
    m.Update: _update,
    m.Draw: _draw,
    m.Commit: _commit,
    m.Refund: _refund,
    m.Get: _get,
    m.Scan: _scan,
    m.Delete: _delete,
    m.Clear: _clear,
}
