"""Answers requests. It has no socket and no clock: its host brings both, one request at a time."""

from __future__ import annotations

from collections import deque
from typing import Any

from replaymesh.engine import journal as j
from replaymesh.engine.intake import Intake
from replaymesh.engine.part import TablePart, Waiter
from replaymesh.engine.state import ShardState
from replaymesh.engine.table_requests import HANDLERS, Outcome, expire_leases
from replaymesh.model.config import BufferConfig
from replaymesh.model.errors import InvalidInput, ProtocolError, Unauthorized
from replaymesh.protocol import messages as m

MAX_WAITERS = 16_384
_EXPIRY_SECONDS = 0.1
_READING_SECONDS = 2.0
_DONE = m.Done()


class Engine:
    def __init__(self, state: ShardState, incarnation: int) -> None:
        self.state = state
        self.incarnation = incarnation
        #: (ticket, reply, payload), for the host to send once the journal is flushed.
        self.replies: list[tuple[Any, m.Reply, m.Payload]] = []
        self._intake = Intake(state)
        self._now = self._expire_at = 0.0
        self._waiting_publishers: deque[Waiter] = deque()
        self._waiting_readers: list[Waiter] = []
        self._waiter_count = 0

    def handle(
        self, ticket: Any, request: Any, payload: m.Payload, now: float, is_admin: bool = False
    ) -> None:
        """`ticket` comes back with the reply, which may take up to PARK_SECONDS and a `tick`."""
        self._now = now
        part = None
        outcome: Any
        try:
            if (table := getattr(request, "table", None)) is not None:
                part = self.state.part(table)
            if part is not None and (handler := HANDLERS.get(type(request))):
                outcome = handler(self.state, part, request, payload, now)
            else:
                outcome = self._dispatch(part, request, payload, is_admin)
        except InvalidInput as error:
            outcome = m.Failure("input", str(error))
        except ProtocolError as error:
            outcome = m.Failure("protocol", str(error))
        except Unauthorized as error:
            outcome = m.Failure("token", str(error))

        if type(outcome) is tuple:
            self._answer(ticket, part, *outcome)
        elif type(outcome) is str:
            self._park(Waiter(ticket, request, now, outcome), part)
        else:
            self._answer(ticket, part, outcome)
        if self._waiter_count:
            self._wake()

    def tick(self, now: float) -> None:
        """Call every few tens of milliseconds, and after changing `state` directly."""
        self._now = now
        if now >= self._expire_at:
            self._expire_at = now + _EXPIRY_SECONDS
            self._intake.expire(now)
            self.state.topics.forget_replaced(unless_read_since=now - _READING_SECONDS)
            for part in self.state.parts.values():
                expire_leases(part, now)
        if self._waiter_count:
            self._wake()

    @property
    def has_waiters(self) -> bool:
        return self._waiter_count > 0

    def _dispatch(
        self, part: TablePart | None, request: m.Request, payload: m.Payload, is_admin: bool
    ) -> Outcome:
        state = self.state
        if state.config.managed and not is_admin and (action := _operator_action(request)):
            raise Unauthorized(f"only the operator may {action}")
        match request:
            case m.Write() if part is not None:
                return self._intake.write(part, request, payload, self._now)
            case m.Reserve():
                return self._reserve(part, request)
            case m.Fetch():
                is_news = state.topics[request.topic].stamp > request.after
                if request.waits and not is_news:
                    return "topic"
                return state.topics.read(request, self._now)
            case m.Publish():
                answer = self._intake.publish(request, payload)
                self.wake_readers(request.topic)
                return answer
            case m.Recall():
                return self._intake.recall(request)
            case m.Hello():
                return m.Welcome(state.ordinal, state.config.to_json(), state.budget.transit_bytes)
            case m.Inspect():
                return m.Report(state.report())
            case m.Configure():
                state.configure(BufferConfig.from_json(request.config))
                return m.Report(state.report())
            case m.Summarize():
                topics = state.topics.latest.items()
                return m.Summary(state.schemas(), {n: (t.stamp, len(t.value)) for n, t in topics})
            case m.Retire():
                state.inherit(request.key, payload)
                state.log(j.Inherited(request.key), payload)
                return _DONE
        raise ProtocolError(f"this shard cannot answer {type(request).__name__}")

    def _reserve(self, part: TablePart | None, request: m.Reserve) -> Outcome:
        self._intake.prepare(part, request)
        queue = self._waiting_publishers if part is None else part.waiting_writers
        if queue and request.waits:
            return queue[0].reason
        answer = self._intake.try_to_reserve(part, request, self._now)
        if request.waits and isinstance(answer, m.Refused) and _is_worth_waiting(answer):
            return answer.reason
        return answer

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
        elif isinstance(waiter.request, m.GetStatus):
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
            self._release(reader, None, *self.state.topics.read(reader.request, self._now))

    def _wake_writers(self, part: TablePart | None, queue: deque[Waiter], before: float) -> None:
        while queue:
            waiter = queue[0]
            answer = self._intake.try_to_reserve(part, waiter.request, self._now)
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

    def wake_readers(self, topic: str) -> None:
        stamp = self.state.topics[topic].stamp
        readers, self._waiting_readers = self._waiting_readers, []
        for reader in readers:
            if reader.request.topic == topic and reader.request.after < stamp:
                self._release(reader, None, *self.state.topics.read(reader.request, self._now))
            else:
                self._waiting_readers.append(reader)


def _operator_action(request: m.Request) -> str | None:
    if isinstance(request, m.Configure):
        return "change this buffer's settings: edit its ReplayBuffer"
    is_move = isinstance(request, m.Write) and request.origin == "move"
    return "hand a shard's items over" if is_move or isinstance(request, m.Retire) else None


def _is_worth_waiting(refusal: m.Refused) -> bool:
    return refusal.reason not in ("leaving", "spill")
