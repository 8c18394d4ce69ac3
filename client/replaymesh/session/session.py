"""Who drives the calls to the shards, and how a caller waits for them.

Threads share a session under its lock. Whichever of them waits also drives the channel, for
itself and for the others, so an answer needs no hand-over between threads.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Protocol

from replaymesh.model.config import BufferConfig
from replaymesh.model.errors import Closed
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Call, Wait, Why
from replaymesh.protocol.channel import Channel
from replaymesh.protocol.connections import CHECK_SECONDS, Connections

#: However short a timeout is, an exchange that is under way gets this long to finish.
EXCHANGE_GRACE_SECONDS = 0.5
_RETURN_SECONDS = 0.1


class Task(Protocol):
    def advance(self) -> bool:
        """Do what can be done without waiting, and return whether anything is left."""


class Session(Connections):
    def __init__(self, channel: Channel, config: BufferConfig, max_message_bytes: int) -> None:
        #: Called when tasks may be left with no driver.
        self.on_work: Callable[[], None] | None = None
        #: The thread that is closing the session.
        self.closer: int | None = None
        self._tasks: dict[Task, None] = {}
        self._is_advancing = False
        self.renew_lock()
        super().__init__(channel, config, max_message_bytes)

    def renew_lock(self) -> None:
        """Also for the child of a fork, where the threads that held it are gone."""
        self.lock = threading.RLock()
        self._changed = threading.Condition(self.lock)
        self._is_polling = False
        self._followers = 0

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
                self.exchange()
                for task in list(self._tasks):
                    if not task.advance():
                        del self._tasks[task]
            finally:
                self._is_advancing = False

    # --- Waiting. The caller holds the lock, exactly once. ---

    def begin_wait(self, timeout: float | None, why: Why | None = None) -> Wait:
        if self.is_closed or self.closer is not None:
            raise Closed("the buffer is closed")
        return Wait.begin(self.now(), timeout, why or self.describe_trouble)

    def wait(
        self, is_done: Callable[[], object], wait: Wait, grace: float = 0.0, why: Why | None = None
    ) -> None:
        has_slept = False
        try:
            while not is_done():
                self.advance()
                if is_done():
                    return
                has_slept = True
                self._sleep(min(CHECK_SECONDS, self.time_left(wait, grace, why)))
        finally:
            if has_slept and self._tasks and self.on_work is not None:
                self.on_work()

    def pause(self, seconds: float, wait: Wait, why: Why) -> None:
        until = self.now() + seconds
        self.wait(lambda: self.now() >= until, wait, why=why)

    def time_left(self, wait: Wait, grace: float = 0.0, why: Why | None = None) -> float:
        """Raises if there is none."""
        if self.is_closed or self.closer not in (None, threading.get_ident()):
            raise Closed("the buffer was closed")
        return wait.time_left(self.now(), grace, why)

    def _sleep(self, seconds: float) -> None:
        if self._is_polling:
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

    def have_ended(self, calls: Iterable[Call]) -> bool:
        """Whether each call is answered, lost, or overdue while other shards are answering."""
        for call in calls:
            if call.answer is None and not (call.is_overdue and self.reachable):
                return False
        return True

    def await_answers(self, calls: Iterable[Call], wait: Wait) -> None:
        """Also waits for a later config, if an answer has told of one."""

        def is_done() -> bool:
            asking = self._config_call
            return self.have_ended(calls) and (not asking or self.have_ended([asking]))

        self.wait(is_done, wait, EXCHANGE_GRACE_SECONDS)

    def await_returning_shards(self, wait: Wait) -> None:
        """A session that has been idle gives the shards that were down a moment to answer."""
        if len(self.reachable) < len(self.config.endpoints) and self._has_been_away(self.now()):
            until = min(self.now() + _RETURN_SECONDS, wait.deadline)
            self.wait(
                lambda: len(self.reachable) == len(self.config.endpoints) or self.now() >= until,
                wait,
                1,
            )

    def ask_reachable(self, request: m.Request, wait: Wait) -> dict[int, Call]:
        """Ask the shards that answer, waiting until at least one does."""
        while True:
            self.wait(lambda: self.reachable, wait)
            members = self.config.endpoints
            calls = [self.post(shard, request) for shard in self.reachable]
            self.await_answers(calls, wait)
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
            members = (shard for shard in requests if shard < len(self.config.endpoints))
            return [shard for shard in members if not is_answered(calls.get(shard))]

        def ask_again() -> bool:
            for shard in lacking():
                is_under_way = shard in calls and calls[shard].answer is None
                if shard in self.reachable and not is_under_way:
                    calls[shard] = self.post(shard, *requests[shard])
            return not lacking()

        self.wait(ask_again, wait, EXCHANGE_GRACE_SECONDS, lambda: self.describe_trouble(lacking()))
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
