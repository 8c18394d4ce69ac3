"""Answers requests: it finds the decision for each, runs it, and keeps those that must wait.

It has no socket and no clock. Its host brings both, one request at a time.
"""

from __future__ import annotations

from collections import deque
from types import GeneratorType
from typing import Any

from replaymesh.engine.decide import chunks, draws, stages, writes
from replaymesh.engine.decide.spilling import VolumeShares
from replaymesh.engine.downloads import Downloads
from replaymesh.engine.grants import Grants
from replaymesh.engine.machine import run
from replaymesh.engine.part import TablePart
from replaymesh.engine.requests import REQUESTS, Trait, requests_that_are
from replaymesh.engine.state import ShardState
from replaymesh.engine.status import changes, shard_report, table_status
from replaymesh.engine.volume import Unread
from replaymesh.engine.waiters import TableWaiters, Waiter
from replaymesh.model import _store
from replaymesh.model.errors import InvalidInput, ProtocolError, Unauthorized
from replaymesh.protocol import messages as m
from replaymesh.protocol.reasons import Reason

MAX_WAITERS = 16_384
_EXPIRY_SECONDS = 0.1
_DONE = m.Done()
_GRANTED = requests_that_are(Trait.GRANTED)
_DECISIONS = {kind: row[0] for kind, row in REQUESTS.items()}


class Engine:
    def __init__(self, state: ShardState, incarnation: int) -> None:
        self.state = state
        self.incarnation = incarnation
        #: (ticket, reply, payload), for the host to take.
        self.replies: list[tuple[Any, m.Reply, m.Payload]] = []
        #: (ticket, request, its payload, answer), for a host with a volume to take and finish.
        self.unread: list[tuple[Any, Any, m.Payload, Unread]] = []
        self.grants = Grants(state.budget.transit_bytes)
        self._downloads = Downloads(state.topics, state.budget.transit_bytes)
        self._volume_shares = VolumeShares()
        self._publishers = TableWaiters()
        self._readers: deque[Waiter] = deque()
        self._waiter_count = 0
        #: By id: the parts at which clients have waited. The state forgets one that is removed.
        self._awaited: dict[int, TablePart] = {}
        self._topic_changes = state.topics.changes
        self._now = self._expire_at = 0.0

    def handle(
        self, ticket: Any, request: Any, payload: m.Payload, now: float, is_admin: bool = False
    ) -> None:
        """`ticket` comes back with the reply, which may take up to PARK_SECONDS and a `tick`."""
        self._now, state, part = now, self.state, None
        try:
            if (table := getattr(request, "table", None)) is not None:
                part = state.parts.get(table) or state.part(table)
                if part.has_leases:
                    self._end_leases(part)
            if state.config.managed and not is_admin:
                _check_rights(request)
            if (kind := type(request)) in _GRANTED and self.grants.by_key:
                self.grants.withdraw(request.lane)
            if (decide := _DECISIONS.get(kind)) is None:
                result = self._decide(part, request)
            elif part is None:
                result = decide(state, request, payload, now)
            else:
                result = decide(state, part, request, payload, now)
            if type(result) is GeneratorType:
                result = run(state, result, now)
        except InvalidInput as error:
            result = m.Failure("input", str(error))
        except ProtocolError as error:
            result = m.Failure("protocol", str(error))
        except Unauthorized as error:
            result = m.Failure("token", str(error))

        if type(result) is tuple:
            self.answer(ticket, part, *result)
        elif isinstance(result, str):
            self._park(Waiter(ticket, request, now, result), part)
        elif type(result) is Unread:
            self.unread.append((ticket, request, payload, result))
        else:
            self.answer(ticket, part, result)
        if self._waiter_count or self._topic_changes != state.topics.changes:
            self._wake()

    def draw_in_place(
        self, draw: m.Draw, updates: _store.UpdateQueue, projection: _store.Projection, now: float
    ) -> tuple[_store.BatchJob, int] | None:
        """A Draw whose rows go straight into a batch, with the table's size. None if it is refused.

        For a table without leases, on a shard in the caller's own process.
        """
        state = self.state
        part = state.parts[draw.table]
        result = run(state, draws.draw(state, part, draw, updates.take(0), now, projection), now)
        if self._waiter_count:
            self._now = now
            self._wake()
        return (result[1], part.size) if type(result) is tuple else None

    def tick(self, now: float) -> None:
        """Call every few tens of milliseconds, and after running a decision on `state`."""
        self._now, state = now, self.state
        if now >= self._expire_at:
            self._expire_at = now + _EXPIRY_SECONDS
            self.grants.expire(now)
            self._downloads.forget_replaced(now)
            self._dismiss_waiters_of_removed_tables()
            for part in state.parts.values():
                run(state, writes.close_idle_lanes(part, now), now)
                run(state, draws.expire_leases(part, now), now)
                self._end_leases(part)
            if state.chunks.sets:
                run(state, chunks.drop_replaced(state, now), now)
            if state.volume is not None:
                run(state, self._volume_shares.enforce(state), now)
        if self._waiter_count or self._topic_changes != state.topics.changes:
            self._wake()

    def _end_leases(self, part: TablePart) -> None:
        if part.lease_ends_at <= self._now + self.state.clock_offset:
            run(self.state, stages.end_leases(part), self._now)

    def _decide(self, part: TablePart | None, request: Any) -> Any:
        """For the requests that need more than the state."""
        state = self.state
        match request:
            case m.Reserve():
                return self._reserve(part, request)
            case m.Fetch():
                if request.waits and state.topics[request.topic].stamp <= request.after:
                    return Reason.NONE
                return self._downloads.read(request, self._now)
            case m.Inspect():
                for each in state.parts.values():
                    self._end_leases(each)
                return m.Report(shard_report(state))
        raise ProtocolError(f"this shard cannot answer {type(request).__name__}")

    def answer(
        self, ticket: Any, part: TablePart | None, answer: m.Answer, payload: m.Payload = b""
    ) -> None:
        """Add a reply to `replies`, with the table's status as it is now."""
        state = self.state
        status = None if part is None else table_status(state, part)
        reply = m.Reply(state.config.epoch, self.incarnation, answer, status)
        self.replies.append((ticket, reply, payload))

    # --- Reserving room ---

    def _reserve(self, part: TablePart | None, request: m.Reserve) -> m.Answer | str:
        limit = self.state.budget.transit_bytes
        if request.bytes > limit:
            raise InvalidInput(
                f"a message of {request.bytes} bytes is above the limit of {limit},"
                " which follows from a shard's memory"
            )
        self.grants.withdraw(request.lane)
        if part is not None and request.rebate:
            run(self.state, writes.rebate(part, request.rebate), self._now)
        waiters = self._publishers if part is None else part.waiters
        if not (request.bytes or request.waits):
            waiters.ask_no_room(request.lane)
        queue = waiters.writers
        if request.stage is not None:
            return self._try_to_reserve(part, request)
        if queue and request.waits:
            return queue[0].reason
        answer = self._try_to_reserve(part, request)
        if request.waits and isinstance(answer, m.Refused) and _is_worth_waiting(answer):
            return answer.reason
        return answer

    def _try_to_reserve(self, part: TablePart | None, request: m.Reserve) -> m.Grant | m.Refused:
        state, size = self.state, request.bytes
        items, reason = 1, ""
        if part is not None and request.stage is not None:
            reason = stages.why_refused(state, part, request.stage, size)
            items = 0 if reason else 1
        elif request.is_logged:
            decision = writes.room(state, part, size, request.origin, request.only_if_room)
            items, reason = run(state, decision, self._now)
        if items == 0:
            if part is not None and reason == Reason.MEMORY:
                part.waiters.refused_bytes = max(1, size)
            return m.Refused(reason)
        if size > m.FREE_MESSAGE_BYTES and not self.grants.reserve(request.lane, size, self._now):
            return m.Refused(Reason.BUSY)
        return m.Grant(items)

    # --- Waiting ---

    def _park(self, waiter: Waiter, part: TablePart | None) -> None:
        if self._waiter_count >= MAX_WAITERS:
            self.answer(waiter.ticket, part, m.Failure("unavailable", "too many clients wait"))
            return
        self._waiter_count += 1
        if isinstance(waiter.request, m.Fetch):
            self._readers.append(waiter)
        elif part is None:
            self._publishers.add(waiter)
        else:
            part.waiters.add(waiter)
            self._awaited[id(part)] = part

    def _release(self, waiter: Waiter, part: TablePart | None, *outcome: Any) -> None:
        self._waiter_count -= 1
        self.answer(waiter.ticket, part, *outcome)

    def _dismiss_waiters_of_removed_tables(self) -> None:
        for key, part in list(self._awaited.items()):
            if self.state.parts.get(part.name) is not part:
                del self._awaited[key]
                for queue in (part.waiters.writers, part.waiters.samplers):
                    while queue:
                        self._release(queue.popleft(), None, table_removed(part.name))

    def _wake(self) -> None:
        now = self._now
        parked_before = now - m.PARK_SECONDS
        self._wake_writers(None, self._publishers, parked_before)
        for part in self.state.parts.values():
            waiters = part.waiters
            self._wake_writers(part, waiters, parked_before)
            # All wait on the same count of changes, or they would have been answered.
            while waiters.samplers and (
                waiters.samplers[0].request.unless_changes != changes(part)
                or waiters.samplers[0].since <= parked_before
            ):
                self._release(waiters.pop(waiters.samplers, now), part, _DONE)
        self._wake_readers(parked_before)

    def _wake_writers(self, part: TablePart | None, waiters: TableWaiters, before: float) -> None:
        while waiters.writers:
            waiter = waiters.writers[0]
            answer = self._try_to_reserve(part, waiter.request)
            if (
                isinstance(answer, m.Refused)
                and _is_worth_waiting(answer)
                and waiter.since > before
            ):
                waiters.change_reason(waiter, answer.reason)
                return
            self._release(waiters.pop(waiters.writers, self._now), part, answer)
            # One write may use the room up again, and its arrival wakes the next writer.
            is_for_table = waiter.reason in (Reason.RATIO, Reason.FULL, Reason.MEMORY)
            if isinstance(answer, m.Grant) and is_for_table:
                return

    def _wake_readers(self, parked_before: float) -> None:
        topics, readers = self.state.topics, self._readers
        due = []
        if self._topic_changes != topics.changes:
            self._topic_changes = topics.changes
            self._downloads.forget_replaced(self._now)
            for _ in range(len(readers)):
                fetch = readers[0].request
                if fetch.after < topics[fetch.topic].stamp:
                    due.append(readers.popleft())
                else:
                    readers.rotate(-1)
        while readers and readers[0].since <= parked_before:
            due.append(readers.popleft())
        for reader in due:
            self._release(reader, None, *self._downloads.read(reader.request, self._now))


def table_removed(name: str) -> m.Failure:
    return m.Failure("input", f"table {name!r} has been removed")


def _check_rights(request: m.Request) -> None:
    """Of a client of a buffer that an operator runs."""
    if isinstance(request, m.Configure):
        raise Unauthorized(
            "only the operator may change this buffer's settings: edit its ReplayBuffer"
        )
    if isinstance(request, m.Retire) or (isinstance(request, m.Write) and request.origin == "move"):
        raise Unauthorized("only the operator may hand a shard's items over")


def _is_worth_waiting(refusal: m.Refused) -> bool:
    return refusal.reason not in (Reason.LEAVING, Reason.WOULD_EVICT)
