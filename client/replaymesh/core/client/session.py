"""Calls to shards: matching answers to requests, noticing silence, and following the membership.

Threads share a session under its lock. Whichever of them waits also drives the channel, for
itself and for the others, so an answer needs no hand-over between threads.
"""

from __future__ import annotations

import dataclasses
import itertools
import logging
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

from replaymesh.core import messages as m
from replaymesh.core.client.calls import Call, Wait, check_timeout
from replaymesh.core.client.channel import Channel
from replaymesh.core.config import BufferConfig
from replaymesh.core.errors import Closed, Timeout

log = logging.getLogger("replaymesh")

#: A shard that leaves a call unanswered this long is skipped until it answers again.
PATIENCE_SECONDS = 1.25
#: Large messages are given this much longer; ten times more before they are given up for lost.
_SECONDS_PER_BYTE = 1e-8
_GIVE_UP_SECONDS = 5.0
_PROBE_SECONDS = 0.25
_RETURN_SECONDS = 0.1
_NEWS_SECONDS = 1.0
_CHECK_SECONDS = 0.05
#: However short a timeout is, an exchange that is under way gets this long to finish.
EXCHANGE_GRACE_SECONDS = 0.5
_FIRST_LOG_SECONDS, _LOG_SECONDS = 10.0, 60.0


class Task(Protocol):
    def advance(self) -> bool:
        """Do what can be done without waiting, and return whether anything is left."""


@dataclasses.dataclass(slots=True, eq=False)
class _Link:
    #: Why the shard is being skipped, or None.
    trouble: str | None = None
    calls: dict[int, Call] = dataclasses.field(default_factory=dict)
    has_backlog: bool = False
    incarnation: int | None = None
    heard_at: float = -math.inf
    probe_at: float = 0.0


class Session:
    def __init__(self, channel: Channel, config: BufferConfig, max_message_bytes: int) -> None:
        self.channel = channel
        self.now = channel.now
        self.config = config
        self.max_message_bytes = max_message_bytes
        self.is_closed = False
        self.logs_trouble = True
        #: Entered round each stretch that must not be left half done.
        self.atomically: AbstractContextManager[None] = nullcontext()
        #: The shards that are answering, those that are leaving included.
        self.reachable: list[int] = []
        #: By table and shard: the latest status, and a time no later than when it was true.
        self.statuses: defaultdict[str, dict[int, m.TableStatus]] = defaultdict(dict)
        self.status_times: defaultdict[str, dict[int, float]] = defaultdict(dict)
        #: Hooks: tasks may be left with no driver; the config has changed; a shard has restarted.
        self.on_work: Callable[[], None] | None = None
        self.on_config: list[Callable[[], None]] = []
        self.on_restart: list[Callable[[int], None]] = []

        self._links: list[_Link] = []
        self._tasks: dict[Task, None] = {}
        self._call_numbers = itertools.count(1)
        self._config_call: Call | None = None
        self._received_at = self._checked_at = self.now()
        self._is_advancing = False
        #: The thread that is closing the session.
        self.closer: int | None = None
        self.renew_lock()
        self._route()

    def renew_lock(self) -> None:
        """Also for the child of a fork, where the threads that held it are gone."""
        self.lock = threading.RLock()
        self._changed = threading.Condition(self.lock)
        self._is_polling = False
        self._followers = 0

    # --- Membership ---

    def adopt(self, config: BufferConfig) -> None:
        if config.epoch <= self.config.epoch:
            return
        self.config = config
        self._route()
        self.statuses.clear()
        self.status_times.clear()
        for hook in self.on_config:
            hook()

    def _route(self) -> None:
        count = len(self.config.endpoints)
        for shard in range(count, len(self._links)):
            self._lose(shard, "has been removed")
        self._links = self._links[:count] + [_Link() for _ in range(len(self._links), count)]
        self.channel.route(self.config)
        self._list_reachable()

    def _list_reachable(self) -> None:
        self.reachable = [shard for shard, link in enumerate(self._links) if not link.trouble]

    def describe_trouble(self, shards: Iterable[int] | None = None) -> str:
        """Which of these shards, or of all, are not answering."""
        members = range(len(self._links))
        shards = [shard for shard in (members if shards is None else shards) if shard in members]
        troubled = [shard for shard in shards if self._links[shard].trouble]
        return "; ".join(
            f"shard {shard} at {self.config.endpoints[shard]} "
            + (self._links[shard].trouble or "has not answered yet")
            for shard in (troubled or shards)[:4]
        )

    def _compare_epochs(self, shard: int, epoch: int) -> None:
        pending = self._config_call
        if pending is not None and pending.answer is None and not pending.is_overdue:
            return
        if epoch > self.config.epoch:
            self._config_call = self.post(shard, m.Hello())
        elif not self.config.managed and (pending is None or pending.error() is None):
            # With no operator, a shard that missed a `configure` hears of it from whoever knows.
            self._config_call = self.post(shard, m.Configure(self.config.to_json()))

    # --- Calls ---

    def post(
        self, shard: int, request: m.Request, payload: m.Payload = b"", reply_bytes: int = 0
    ) -> Call:
        """Send a request without waiting for its answer."""
        extra_seconds = (len(payload) + reply_bytes) * _SECONDS_PER_BYTE
        due_at = self.now() + PATIENCE_SECONDS + extra_seconds
        call = Call(shard, request, payload, extra_seconds, due_at)
        if shard >= len(self._links) or self.is_closed:
            call.answer = m.Failure("unavailable", "has been removed")
            return call
        link, number = self._links[shard], next(self._call_numbers)
        with self.atomically:
            link.calls[number] = call
            if not link.has_backlog:
                self._send(link, number, call)
            # Sending can swallow the signal that another thread is waiting for.
            if self.channel.is_local or self._is_polling:
                self._receive()
        return call

    def _send(self, link: _Link, number: int, call: Call) -> None:
        call.was_sent = self.channel.send(call.shard, number, call.request, call.payload)
        link.has_backlog = not call.was_sent
        if call.was_sent:
            call.payload = b""

    def withdraw(self, call: Call) -> None:
        """Make sure that a call which has not been sent never is."""
        if not call.was_sent and call.answer is None:
            calls = self._links[call.shard].calls
            del calls[next(number for number, other in calls.items() if other is call)]
            self._finish(call, m.Failure("unavailable", "was not reached"), b"")

    def _finish(self, call: Call, answer: m.Answer, payload: m.Payload) -> None:
        call.payload, call.answer = payload, answer
        if call.then is not None:
            call.then(call)

    def _receive(self) -> None:
        arrivals = self.channel.receive()
        previous_receive, self._received_at = self._received_at, self.now()
        for shard, number, reply, payload in arrivals:
            if shard >= len(self._links):
                continue
            if reply is None:
                self._lose(shard, "has closed the connection")
            else:
                self._accept(shard, number, reply, payload, previous_receive)
        if arrivals:
            self.notify()

    def _accept(
        self, shard: int, number: int, reply: m.Reply, payload: m.Payload, not_before: float
    ) -> None:
        link, answer = self._links[shard], reply.answer
        if type(answer) is m.Failure and answer.kind == "elsewhere":
            return self._lose(shard, f"is not there: {answer.message}")
        call = link.calls.pop(number, None)
        link.heard_at = self._received_at
        if type(answer) is m.Failure and answer.kind == "unavailable":
            self._set_trouble(shard, answer.message)
        elif link.trouble:
            self._set_trouble(shard, None)
        if type(answer) is m.Welcome:
            self.max_message_bytes = answer.max_message_bytes
            if reply.epoch > self.config.epoch:
                self.adopt(BufferConfig.from_json(answer.config))
        if call is not None:
            if reply.status is not None and shard < len(self._links):
                table = call.request.table  # type: ignore[union-attr]
                asked_at = call.due_at - PATIENCE_SECONDS - call.extra_seconds
                call.status = self.statuses[table][shard] = reply.status  # type: ignore[index]
                self.status_times[table][shard] = max(asked_at, not_before)  # type: ignore[index]
            self._finish(call, answer, payload)
        if type(answer) is m.Failure:
            return None
        if reply.epoch != self.config.epoch:
            self._compare_epochs(shard, reply.epoch)
        if reply.incarnation != link.incarnation:
            has_restarted, link.incarnation = link.incarnation is not None, reply.incarnation
            for hook in self.on_restart if has_restarted else ():
                hook(shard)
        return None

    # --- Silence ---

    def _set_trouble(self, shard: int, trouble: str | None) -> None:
        link = self._links[shard]
        if self.logs_trouble and bool(trouble) != bool(link.trouble):
            level = logging.WARNING if trouble and shard < self.config.shards else logging.INFO
            log.log(level, "shard %d %s", shard, trouble or "is back")
        link.trouble = trouble
        self._list_reachable()
        self.notify()

    def _lose(self, shard: int, trouble: str) -> None:
        link = self._links[shard]
        self._set_trouble(shard, trouble)
        self.channel.reset(shard)
        calls, link.calls, link.has_backlog = link.calls, {}, False
        for call in calls.values():
            self._finish(call, m.Failure("unavailable", trouble), b"")

    def _has_been_away(self, now: float) -> bool:
        return now - self._checked_at > PATIENCE_SECONDS / 2

    def _check_links(self, now: float) -> None:
        # After a pause of this process, answers may still be on their way up from the kernel.
        has_been_away = self._has_been_away(now)
        self._checked_at = now
        for shard, link in enumerate(self._links):
            overdue = [call for call in link.calls.values() if call.due_at < now]
            if overdue and not has_been_away and not self.channel.is_local:
                self._handle_overdue(shard, link, overdue, now)
            if link.trouble and now >= link.probe_at and not link.calls:
                link.probe_at = now + _PROBE_SECONDS
                self.post(shard, m.Hello())
        if len(self.reachable) < len(self._links):
            self._ask_about_members(now)

    def _ask_about_members(self, now: float) -> None:
        """A silent shard may have been removed, which only another one can tell."""
        links = [self._links[shard] for shard in self.reachable]
        if links and all(not link.calls and link.heard_at < now - _NEWS_SECONDS for link in links):
            self.post(self.reachable[0], m.Hello())

    def _handle_overdue(self, shard: int, link: _Link, overdue: list[Call], now: float) -> None:
        oldest = overdue[0]
        patience = _GIVE_UP_SECONDS + 10 * max(call.extra_seconds for call in overdue)
        # A shard answers everything within PARK_SECONDS of reading it. So if it has long been
        # answering other calls but not this one, then this one was lost on the way.
        was_passed_over = link.heard_at > oldest.due_at + PATIENCE_SECONDS + patience / 5
        if not oldest.was_sent:
            self._lose(shard, "cannot be reached")
        elif now > oldest.due_at + patience or was_passed_over:
            self._lose(shard, "does not answer")
        elif not all(call.is_overdue for call in overdue):
            for call in overdue:
                call.is_overdue = True
            self._set_trouble(shard, link.trouble or "does not answer")

    # --- Making progress ---

    def schedule(self, task: Task) -> None:
        """Have `task` advanced, by whichever thread drives the session, until it has finished."""
        if task not in self._tasks:
            self._tasks[task] = None
            if self.on_work is not None:
                self.on_work()
            self.notify()

    def tasks(self) -> list[Task]:
        return list(self._tasks)

    def has_work(self) -> bool:
        return bool(self._tasks) and not self.is_closed

    def has_waiters(self) -> bool:
        return self._followers > 0 or self._is_polling

    def is_mid_exchange(self) -> bool:
        """Whether a write is held up by a connection or a grant that is about to come."""
        calls = (call for link in self._links if not link.trouble for call in link.calls.values())
        return any(
            not call.was_sent or (isinstance(call.request, m.Reserve) and not call.request.waits)
            for call in calls
        )

    def has_calls(self) -> bool:
        """Whether anything but a wait on the shard's side is unsent or unanswered."""
        calls = (call for link in self._links if not link.trouble for call in link.calls.values())
        return any(not isinstance(call.request, m.Look | m.Fetch | m.Reserve) for call in calls)

    def notify(self) -> None:
        """Have the waiting threads look again."""
        if self._followers:
            self._changed.notify_all()
        if self._is_polling:
            self.channel.wake()

    def advance(self) -> None:
        """Do whatever can be done without waiting."""
        if self.is_closed or self._is_advancing:
            return
        with self.atomically:
            self._is_advancing = True
            try:
                self._advance()
            finally:
                self._is_advancing = False

    def _advance(self) -> None:
        self._receive()
        if self._received_at - self._checked_at >= _CHECK_SECONDS:
            self._check_links(self._received_at)
        for link in self._links:
            if link.has_backlog:
                self._send_backlog(link)
        for task in list(self._tasks):
            if not task.advance():
                del self._tasks[task]

    def _send_backlog(self, link: _Link) -> None:
        link.has_backlog = False
        for number, call in link.calls.items():
            if not call.was_sent and not link.has_backlog:
                self._send(link, number, call)

    # --- Waiting. The caller holds the lock, exactly once. ---

    def begin_wait(self, timeout: float | None, why: Callable[[], str] | None = None) -> Wait:
        if self.is_closed or self.closer is not None:
            raise Closed("the buffer is closed")
        now = self.now()
        seconds = math.inf if timeout is None else check_timeout(timeout)
        return Wait(now + seconds, now + _FIRST_LOG_SECONDS, why or self.describe_trouble)

    def wait(self, is_done: Callable[[], object], wait: Wait, grace: float = 0.0) -> None:
        has_slept = False
        try:
            while not is_done():
                self.advance()
                if is_done():
                    return
                has_slept = True
                self._sleep(min(_CHECK_SECONDS, self.time_left(wait, grace)))
        finally:
            if has_slept and self._tasks and self.on_work is not None:
                self.on_work()

    def time_left(self, wait: Wait, grace: float = 0.0) -> float:
        """Raises if there is none."""
        if self.is_closed or self.closer not in (None, threading.get_ident()):
            raise Closed("the buffer was closed")
        now = self.now()
        if now >= wait.deadline + grace:
            raise Timeout(wait.why())
        if now >= wait.log_at:
            wait.log_at = now + _LOG_SECONDS
            log.warning("waiting: %s", wait.why())
        return wait.deadline + grace - now

    def _sleep(self, seconds: float) -> None:
        if self._is_polling or self.channel.is_local:
            self._followers += 1
            try:
                self._changed.wait(seconds)
            finally:
                self._followers -= 1
            return
        self._is_polling = True
        try:
            self.lock.release()
            self.channel.block(seconds)
        finally:
            self.lock.acquire()
            self._is_polling = False
            if self.is_closed:
                self.channel.close()
            self.notify()

    def has_settled(self, calls: Iterable[Call]) -> bool:
        """Whether each call is answered, lost, or overdue while other shards are answering."""
        for call in calls:
            if call.answer is None and not (call.is_overdue and self.reachable):
                return False
        return True

    def settle(self, calls: Iterable[Call], wait: Wait) -> None:
        """Also waits for a later config, if an answer has told of one."""

        def is_done() -> bool:
            asking = self._config_call
            return self.has_settled(calls) and (not asking or self.has_settled([asking]))

        self.wait(is_done, wait, EXCHANGE_GRACE_SECONDS)

    def look_for_returns(self, wait: Wait) -> None:
        """A session that has been idle gives the shards that were down a moment to answer."""
        if len(self.reachable) < len(self._links) and self._has_been_away(self.now()):
            until = min(self.now() + _RETURN_SECONDS, wait.deadline)
            self.wait(
                lambda: len(self.reachable) == len(self._links) or self.now() >= until, wait, 1
            )

    def ask_reachable(self, request: m.Request, wait: Wait) -> dict[int, Call]:
        """Ask the shards that answer, waiting until at least one does."""
        while True:
            self.wait(lambda: self.reachable, wait)
            members = self.config.endpoints
            calls = [self.post(shard, request) for shard in self.reachable]
            self.settle(calls, wait)
            answered = {call.shard: call for call in calls if call.succeeded()}
            if answered and self.config.endpoints == members:
                return answered

    def ask_each(
        self, requests: Mapping[int, tuple[m.Request, m.Payload]], wait: Wait
    ) -> dict[int, Call]:
        """Ask these very shards, repeating lost and refused calls. A removed one is left out."""
        calls: dict[int, Call] = {}

        def is_answered(call: Call | None) -> bool:
            return call is not None and call.succeeded() and type(call.answer) is not m.Refused

        def lacking() -> list[int]:
            members = (shard for shard in requests if shard < len(self._links))
            return [shard for shard in members if not is_answered(calls.get(shard))]

        def ask_again() -> bool:
            for shard in lacking():
                is_under_way = shard in calls and calls[shard].answer is None
                if shard in self.reachable and not is_under_way:
                    calls[shard] = self.post(shard, *requests[shard])
            return not lacking()

        patient = dataclasses.replace(wait, why=lambda: self.describe_trouble(lacking()))
        self.wait(ask_again, patient, EXCHANGE_GRACE_SECONDS)
        return {shard: call for shard, call in calls.items() if is_answered(call)}

    def end_other_waits(self) -> None:
        """From now on only this thread may wait, to deliver what is left before it closes."""
        self.closer = threading.get_ident()
        self.notify()

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self.notify()
            if not self._is_polling:
                self.channel.close()
