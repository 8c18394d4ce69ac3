"""Answers requests. It has no socket and no clock: its host brings both, one request at a time."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from replaymesh.core import messages as m
from replaymesh.core.config import BufferConfig
from replaymesh.core.errors import InvalidInput, ProtocolError, Unauthorized
from replaymesh.core.shard import journal as j
from replaymesh.core.shard.part import Lease, TablePart, Waiter
from replaymesh.core.shard.state import ShardState
from replaymesh.core.shard.topics import Topic

LEASE_SECONDS = 10.0
MAX_WAITERS = 16_384
#: A writer that has been silent this long has its blocks closed, and its reserved room withdrawn.
_OPEN_BLOCK_SECONDS = 30.0
_GRANT_SECONDS = 10.0
_EXPORT_BYTES = 4 << 20
_FAILURE_KINDS = {InvalidInput: "input", ProtocolError: "protocol", Unauthorized: "token"}
_DONE = m.Done()

#: An answer, one with a payload, or a reason to wait.
_Outcome = m.Answer | tuple[m.Answer, m.Payload] | str


class Engine:
    def __init__(self, state: ShardState, incarnation: int) -> None:
        self.state = state
        self.incarnation = incarnation
        #: (ticket, reply, payload). The host takes them, and sends them once the journal is flushed.
        self.replies: list[tuple[Any, m.Reply, m.Payload]] = []
        self._now = 0.0
        self._next_upkeep = 0.0
        self._is_admin = False
        #: By lane: the bytes reserved, and until when.
        self._grants: dict[int, tuple[int, float]] = {}
        self._granted_bytes = 0
        self._waiting_publishers: deque[Waiter] = deque()
        self._waiting_readers: list[Waiter] = []
        self._waiter_count = 0
        self._on_table: dict[type, Callable[[TablePart, Any, m.Payload], _Outcome]] = {
            m.Settle: self._settle,
            m.Write: self._write,
            m.Borrow: self._borrow,
            m.Look: self._look,
            m.Draw: self._draw,
            m.Commit: self._commit,
            m.Refund: self._refund,
            m.Update: self._update,
            m.Get: self._get,
            m.Scan: self._scan,
            m.Delete: self._delete,
            m.Clear: self._clear,
        }

    def handle(
        self,
        ticket: Any,
        request: m.Request,
        payload: m.Payload,
        now: float,
        is_admin: bool = False,
    ) -> None:
        """`ticket` comes back with the reply, which may take up to PARK_SECONDS and a `tick`."""
        self._now, self._is_admin = now, is_admin
        part = None
        try:
            on_table = self._on_table.get(type(request))
            if on_table is not None:
                part = self.state.part(request.table)  # type: ignore[union-attr,arg-type]
                outcome = on_table(part, request, payload)
            elif isinstance(request, m.Reserve):
                part = None if request.table is None else self.state.part(request.table)
                outcome = self._reserve(part, request)
            else:
                outcome = self._on_shard(request, payload)
        except (InvalidInput, ProtocolError, Unauthorized) as error:
            outcome = m.Failure(_FAILURE_KINDS[type(error)], str(error))  # type: ignore[arg-type]

        if type(outcome) is tuple:
            self._answer(ticket, part, *outcome)
        elif isinstance(outcome, str):
            self._park(Waiter(ticket, request, now, outcome), part)
        else:
            self._answer(ticket, part, outcome)  # type: ignore[arg-type]
        if self._waiter_count:
            self._wake()

    def tick(self, now: float) -> None:
        """Call every few tens of milliseconds, and after changing `state` directly."""
        self._now = now
        if now >= self._next_upkeep:
            self._next_upkeep = now + 0.1
            self._expire()
        if self._waiter_count:
            self._wake()

    def _answer(
        self, ticket: Any, part: TablePart | None, answer: m.Answer, payload: m.Payload = b""
    ) -> None:
        status = None if part is None else part.status()
        reply = m.Reply(self.state.config.epoch, self.incarnation, answer, status)
        self.replies.append((ticket, reply, payload))

    # --- Waiting ---

    def _park(self, waiter: Waiter, part: TablePart | None) -> None:
        if self._waiter_count >= MAX_WAITERS:
            self._answer(waiter.ticket, part, m.Failure("unavailable", "too many clients wait"))
            return
        self._waiter_count += 1
        if isinstance(waiter.request, m.Fetch):
            self._waiting_readers.append(waiter)
        elif part is None:
            self._waiting_publishers.append(waiter)
        elif isinstance(waiter.request, m.Look):
            part.waiting_samplers.append(waiter)
        else:
            part.waiting_writers.append(waiter)
            part.changes += waiter.reason in ("full", "memory")

    def _release(self, waiter: Waiter, part: TablePart | None, *outcome: Any) -> None:
        self._waiter_count -= 1
        if part is not None:
            part.waited_seconds[part.wait_reason(waiter)] += self._now - waiter.since
        self._answer(waiter.ticket, part, *outcome)

    def _wake(self) -> None:
        parked_before = self._now - m.PARK_SECONDS
        self._wake_writers(None, self._waiting_publishers, parked_before)
        for part in self.state.parts.values():
            self._wake_writers(part, part.waiting_writers, parked_before)
            # All wait on the same count of changes, or they would have been answered.
            samplers = part.waiting_samplers
            while samplers and (
                samplers[0].request.unless_changes != part.changes
                or samplers[0].since <= parked_before
            ):
                self._release(samplers.pop(0), part, _DONE)
        readers = self._waiting_readers
        while readers and readers[0].since <= parked_before:
            reader = readers.pop(0)
            self._release(reader, None, *self._read_topic(reader.request))

    def _wake_writers(self, part: TablePart | None, queue: deque[Waiter], before: float) -> None:
        while queue:
            waiter = queue[0]
            answer = self._try_to_reserve(part, waiter.request)
            if (
                isinstance(answer, m.Refused)
                and _is_worth_waiting(answer)
                and waiter.since > before
            ):
                waiter.reason = answer.reason
                return
            self._release(queue.popleft(), part, answer)
            # One write may close the gate again, and its arrival wakes the next writer.
            if isinstance(answer, m.Grant) and waiter.reason in ("ratio", "full", "memory"):
                return

    def _expire(self) -> None:
        now = self._now
        for lane in [lane for lane, (_, until) in self._grants.items() if until < now]:
            self._withdraw_grant(lane)
        for part in self.state.parts.values():
            for lease in [key for key, lease in part.leases.items() if lease.expires_at < now]:
                self._return_lease(part, lease)
            silent_since = now - _OPEN_BLOCK_SECONDS
            for lane in [lane for lane, at in part.open_lanes.items() if at < silent_since]:
                del part.open_lanes[lane]
                part.store.close_lane(lane)
                part.measure()

    # --- The shard as a whole ---

    def _on_shard(self, request: m.Request, payload: m.Payload) -> _Outcome:
        state = self.state
        match request:
            case m.Hello():
                return m.Welcome(state.ordinal, state.config.to_json(), state.budget.transit_bytes)
            case m.Inspect():
                return m.Report(state.report())
            case m.Configure():
                self._require_admin("change this buffer's settings: edit its ReplayBuffer")
                state.configure(BufferConfig.from_json(request.config))
                return m.Report(state.report())
            case m.Summarize():
                topics = state.topics.latest.items()
                return m.Summary(state.schemas(), {n: (t.stamp, len(t.value)) for n, t in topics})
            case m.Bequeath():
                self._require_admin("hand a shard over")
                self._withdraw_grant(request.bequest)
                state.inherit(request.bequest, payload)
                state.log(j.Inherited(request.bequest), payload)
                return _DONE
            case m.Recall():
                earlier = state.receipts.earlier_answer(request.lane, request.number)
                return earlier or self._turn_away(request, "recalled")
            case m.Publish():
                return self._publish(request, payload)
            case m.Fetch():
                is_news = state.topics[request.topic].stamp > request.after
                return self._read_topic(request) if is_news or not request.waits else "topic"
        raise ProtocolError(f"this shard cannot answer {type(request).__name__}")

    def _require_admin(self, action: str) -> None:
        if self.state.config.managed and not self._is_admin:
            raise Unauthorized(f"only the operator may {action}")

    def _storage_problem(self) -> str | None:
        journal = self.state.journal
        return f"storage: {journal.problem}" if journal is not None and journal.problem else None

    def _publish(self, request: m.Publish, value: m.Payload) -> _Outcome:
        self._withdraw_grant(request.lane)
        if problem := self._storage_problem():
            return m.Refused(problem)
        topic = Topic(request.stamp, request.version, request.highest_version, value)
        self.state.publish(request.topic, topic)
        self.wake_readers(request.topic)
        return _DONE

    def wake_readers(self, topic: str) -> None:
        stamp, readers, self._waiting_readers = (
            self.state.topics[topic].stamp,
            self._waiting_readers,
            [],
        )
        for reader in readers:
            if reader.request.topic == topic and reader.request.after < stamp:
                self._release(reader, None, *self._read_topic(reader.request))
            else:
                self._waiting_readers.append(reader)

    def _read_topic(self, request: m.Fetch) -> tuple[m.Answer, m.Payload]:
        topic = self.state.topics[request.topic]
        is_wanted = topic.stamp > request.after and len(topic.value) <= request.max_bytes
        return topic.describe(), topic.value if is_wanted else b""

    # --- Writing ---

    def _settle(self, part: TablePart, request: m.Settle, _: m.Payload) -> _Outcome:
        if request.schema is not None:
            self.state.settle(part, request.schema)
        return m.SchemaIs(part.layout and part.layout.schema.to_json())

    def _reserve(self, part: TablePart | None, request: m.Reserve) -> _Outcome:
        limit = self.state.budget.transit_bytes
        if request.bytes > limit:
            raise InvalidInput(
                f"a message of {request.bytes} bytes is above the limit of {limit},"
                " which follows from a shard's memory"
            )
        self._withdraw_grant(request.lane)
        if part is not None:
            part.ledger.debt -= request.rebate
        queue = self._waiting_publishers if part is None else part.waiting_writers
        if queue and request.waits:
            return queue[0].reason
        answer = self._try_to_reserve(part, request)
        if request.waits and isinstance(answer, m.Refused) and _is_worth_waiting(answer):
            return answer.reason
        return answer

    def _try_to_reserve(self, part: TablePart | None, request: m.Reserve) -> m.Grant | m.Refused:
        items, reason = self._room(part, request.bytes, request.origin, request.spills)
        if items == 0:
            return m.Refused(reason)
        if request.bytes > m.FREE_MESSAGE_BYTES:
            self._withdraw_grant(request.lane)
            if self._granted_bytes + request.bytes > self.state.budget.transit_bytes:
                return m.Refused("busy")
            self._grants[request.lane] = (request.bytes, self._now + _GRANT_SECONDS)
            self._granted_bytes += request.bytes
        return m.Grant(items)

    def _withdraw_grant(self, lane: int) -> None:
        self._granted_bytes -= self._grants.pop(lane, (0, 0.0))[0]

    def _room(
        self, part: TablePart | None, size_bytes: int, origin: m.Origin, spills: bool
    ) -> tuple[int, str]:
        if problem := self._storage_problem():
            return 0, problem
        return (1, "") if part is None else part.room_for(size_bytes, origin, spills)

    def _turn_away(self, request: m.Write | m.Recall, reason: str) -> m.Written:
        """The items will be sent again, so a late copy of this write must not be stored."""
        answer = m.Written(0, reason)
        self._withdraw_grant(request.lane)
        self.state.receipts.note_write(request.lane, request.number, answer)
        if not self._storage_problem():
            self.state.log(j.Wrote("", request.lane, request.number))
        return answer

    def _write(self, part: TablePart, write: m.Write, parcel: m.Payload) -> _Outcome:
        state, lane = self.state, write.lane
        if earlier := state.receipts.earlier_answer(lane, write.number):
            return earlier
        self._withdraw_grant(lane)
        if write.origin == "move":
            self._require_admin("hand a shard over")
        if part.layout is None:
            return self._turn_away(write, "schema")
        if write.schema != part.fingerprint:
            raise InvalidInput(f"table {part.name!r} has been created anew, with other fields")
        if write.origin == "move" and write.epoch > state.config.epoch:
            return self._turn_away(write, "epoch")
        room, reason = self._room(part, len(parcel), write.origin, write.spills)
        if room == 0:
            return self._turn_away(write, reason)
        most = min(room, write.count)
        count = part.store.insert(parcel, lane, write.skip, most, write.closes, self._now)
        if count is None:
            return self._turn_away(write, "closed")

        if write.closes:
            part.open_lanes.pop(lane, None)
        else:
            part.open_lanes[lane] = self._now
        part.measure()
        part.count_arrivals(count, write.origin)
        if part.bytes > part.allowance:
            part.store.shrink_to(part.allowance, part.settings.when_full == "evict")
            part.measure()
        if len(state.parts) > 1:
            state.share_memory()
        answer = m.Written(count, reason)
        state.receipts.note_write(lane, write.number, answer)
        if state.journal is not None:
            head = (part.name, lane, write.number, count, write.origin, write.skip, write.closes)
            state.journal.append(j.Wrote(*head, *part.store.take_changes()), parcel)
        return answer

    def _borrow(self, part: TablePart, request: m.Borrow, _: m.Payload) -> _Outcome:
        amount = max(0.0, min(request.amount, part.tolerance() - part.balance()))
        part.ledger.debt += amount
        part.changes += 1
        return m.Lent(amount)

    # --- Reading ---

    def _look(self, part: TablePart, request: m.Look, _: m.Payload) -> _Outcome:
        if request.unless_changes != part.changes:
            return _DONE
        return "items" if request.lacks_items else "ratio"

    def _update(self, part: TablePart, _: object, updates: m.Payload) -> _Outcome:
        if part.layout is None:
            part.ledger.stale_updates += len(updates) // 16
        else:
            part.store.update(updates)
            part.measure()
        return _DONE

    def _draw(self, part: TablePart, draw: m.Draw, updates: m.Payload) -> _Outcome:
        if updates:
            self._update(part, draw, updates)
        if not (draw.count or draw.charge):
            return _DONE
        if reason := part.refusal_of(draw):
            return m.Refused(reason)
        if draw.lease in part.leases or self.state.receipts.has_finished(draw.lease):
            return m.Refused("repeated")
        limit, mass = self.state.budget.transit_bytes, part.mass
        excerpt, leased = part.store.draw(draw.count, draw.seed, draw.columns, limit, self._now)
        if excerpt is None:
            raise InvalidInput(self._too_large(draw.count))
        if draw.charge:
            part.ledger.debt -= draw.charge
        if leased:
            part.leases[draw.lease] = Lease(leased, self._now + LEASE_SECONDS)
        else:
            part.ledger.sampled += draw.count
        if leased or part.settings.priority_decay != 1:
            part.measure()
        return m.Drawn(mass), excerpt

    def _too_large(self, count: int) -> str:
        return (
            f"{count} items from one shard take more than {self.state.budget.transit_bytes} bytes,"
            " the limit that follows from its memory: ask for fewer items or fields"
        )

    def _commit(self, part: TablePart, request: m.Commit, _: m.Payload) -> _Outcome:
        lease = part.leases.pop(request.lease, None)
        if lease is None:
            return (
                _DONE if self.state.receipts.has_finished(request.lease) else m.Refused("expired")
            )
        part.store.end_lease(lease.ids, True)
        part.ledger.sampled += len(lease.ids) // 8
        part.measure()
        self.state.receipts.note_finished(request.lease)
        if self.state.journal is not None:
            entry = j.Changed(part.name, part.current_ledger(), part.take_removed(), request.lease)
            self.state.log(entry, part.store.states_of(lease.ids))
        return _DONE

    def _return_lease(self, part: TablePart, key: int) -> None:
        if lease := part.leases.pop(key, None):
            part.store.end_lease(lease.ids, False)
        part.measure()

    def _refund(self, part: TablePart, request: m.Refund, _: m.Payload) -> _Outcome:
        part.ledger.debt += request.charge
        if part.settings.max_times_sampled is None:
            part.ledger.sampled -= min(request.count, part.ledger.sampled)
        self._return_lease(part, request.lease)
        return _DONE

    # --- Upkeep ---

    def _get(self, part: TablePart, request: m.Get, ids: m.Payload) -> _Outcome:
        missing = part.store.first_missing(ids) if request.schema == part.fingerprint else 0
        if missing is not None:
            return m.Missing(missing)
        excerpt = part.store.get(ids, request.columns, self.state.budget.transit_bytes)
        if excerpt is None:
            raise InvalidInput(self._too_large(len(ids) // 8))
        return _DONE, excerpt

    def _scan(self, part: TablePart, scan: m.Scan, _: m.Payload) -> _Outcome:
        if part.layout is None:
            return m.Scanned(0, 0, 0)
        if scan.schema != part.fingerprint:
            raise InvalidInput(f"table {part.name!r} has been created anew, with other fields")
        end, limit = scan.end or part.store.next_id(), self.state.budget.transit_bytes
        data: memoryview | None
        if scan.columns is None:
            data, ids = part.export(scan.begin, end, scan.count, min(_EXPORT_BYTES, limit // 4))
        else:
            ids = part.store.ids_in_order(scan.begin, end, scan.count)
            while (data := part.store.get(ids, scan.columns, limit)) is None and len(ids) > 8:
                ids = ids[: len(ids) // 16 * 8]
        if data is None:
            raise InvalidInput(self._too_large(1))
        rest = int(np.frombuffer(ids, "<i8")[-1]) + 1 if ids else end
        return m.Scanned(len(ids) // 8, rest, end), data

    def _delete(self, part: TablePart, _: m.Delete, ids: m.Payload) -> _Outcome:
        count = 0 if part.layout is None else part.store.erase(ids)
        part.measure()
        self.state.log_removals(part)
        return m.Written(count)

    def _clear(self, part: TablePart, _: m.Clear, __: m.Payload) -> _Outcome:
        part.clear()
        self.state.share_memory()
        self.state.log(j.Cleared(part.name, part.current_ledger()))
        return _DONE


def _is_worth_waiting(refusal: m.Refused) -> bool:
    return refusal.reason not in ("leaving", "spill")
