"""Who drives the calls to the shards, and how a caller waits for them.

Threads share a session under its lock. Whichever of them waits also drives the channel, for
itself and for the others, so an answer needs no hand-over between threads.
"""

from __future__ import annotations

import logging
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Protocol

from replaymesh.model.config import BufferConfig
from replaymesh.model.errors import Closed
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Call, Wait, Why
from replaymesh.protocol.channel import Channel
from replaymesh.protocol.connections import CHECK_SECONDS, Connections
from replaymesh.protocol.reasons import Reason
from replaymesh.session import suspension
from replaymesh.session.lock import SessionLock, deferred_handlers
from replaymesh.session.notices import Cause, Notices
from replaymesh.session.status_notices import check_status

log = logging.getLogger("replaymesh")

#: However short a timeout is, an exchange that is under way gets this long to finish.
EXCHANGE_GRACE_SECONDS = 0.5
_RETURN_SECONDS = 0.1
_SHARED_LOG_SECONDS = 10.0
_NO_THREAD = -1


class Task(Protocol):
    def advance(self) -> bool:
        """Do what can be done without waiting, and return whether anything is left."""


class Session(Connections):
    def __init__(self, channel: Channel, config: BufferConfig, max_message_bytes: int) -> None:
        #: Has a loss reported once its owner is freed or the program exits, unless called off.
        self.report_at_end: (
            Callable[[object, Callable[[], str | None]], Callable[[], object]] | None
        ) = None
        #: Called when tasks may be left with no driver.
        self.on_work: Callable[[], None] | None = None
        #: The thread that is closing the session.
        self.closer: int | None = None
        #: Whether the program has a subscription, which is the sign of a loop that cannot wait.
        self.serves_control_loop = False
        self.notices = Notices()
        self._tasks: MutableMapping[Task, None] = {}
        self._logged_errors: set[type[Exception]] = set()
        self._is_advancing = self._has_new_obstacle = False
        self.renew_lock()
        super().__init__(channel, config, max_message_bytes)

    def renew_lock(self) -> None:
        """Also for the child of a fork, where the threads that held it are gone."""
        self.lock = SessionLock()
        #: A held lock for each thread that sleeps while another polls. Releasing it wakes that one.
        self._followers: set[threading.Lock] = set()
        self._is_polling = False
        self._task_logs_at = 0.0
        self.listeners = {}

    # --- Making progress ---

    def schedule(self, task: Task) -> None:
        """Have `task` advanced, by whichever thread drives the session, until it has finished."""
        if task not in self._tasks and not self.is_closed:
            self._tasks[task] = None
            if self.on_work is not None:
                self.on_work()
            if self._is_polling or self._followers or self.listeners:
                self.notify()

    def tasks(self) -> list[Task]:
        return list(self._tasks)

    def drop_tasks(self) -> None:
        self._tasks.clear()

    def hold_tasks_weakly(self) -> None:
        """For when nobody can read what they deliver. Tasks refer to the session: a cycle."""
        self._tasks = weakref.WeakKeyDictionary(self._tasks)

    def has_work(self) -> bool:
        return bool(self._tasks) and not self.is_closed

    def is_idle(self) -> bool:
        """Whether it is open, and a call has nothing to deliver or to warn of first."""
        return not (self._tasks or self.notices.pending or self.is_closed)

    def has_waiters(self) -> bool:
        return bool(self._followers) or self._is_polling

    def notify(self) -> None:
        """Have the waiting threads check again."""
        while self._followers:
            self._followers.pop().release()
        if self._is_polling:
            self.channel.wake()
        for listener in list(self.listeners.values()) if self.listeners else ():
            listener()

    def poll(self) -> bool:
        """`try_to_advance`, for a listener that has found the channel's descriptor readable."""
        if not self._is_polling:
            self.channel.block(0)
        return self.try_to_advance()

    def advance(self) -> None:
        """Do whatever can be done without waiting."""
        if self.is_closed or self._is_advancing:
            return
        self._is_advancing = True
        try:
            self.exchange()
            for task in list(self._tasks):
                try:
                    is_busy = task.advance()
                except Exception:
                    # To the back, so that a task which keeps failing does not stop the others.
                    self._tasks[task] = self._tasks.pop(task)
                    raise
                if not is_busy:
                    del self._tasks[task]
        finally:
            self._is_advancing = False

    def try_to_advance(self) -> bool:
        """For callers that cannot raise. An error that persists is raised by the next wait."""
        try:
            self.advance()
        except Exception as error:
            if type(error) not in self._logged_errors:
                self._logged_errors.add(type(error))
                log.exception("sending to the shards failed, and will be tried again")
            return False
        return True

    # --- Warnings ---

    def note_shortfall(self, table: str, shard: int) -> None:
        for settings in self.config.tables:
            if settings.name == table:
                check_status(self.notices, self, settings, shard)

    def note_obstacle(self, shard: int, trouble: str) -> None:
        if self.notices.is_new(Cause.OUT_OF_DESCRIPTORS, ""):
            self._has_new_obstacle = True
            message = f"shard {shard} is left out of writes, draws and counts while it {trouble}"
            self.notices.add(Cause.OUT_OF_DESCRIPTORS, "", message)

    def warn_of_obstacle(self) -> None:
        """For calls that issue no warnings otherwise, but whose answer lacks the skipped shards."""
        if self._has_new_obstacle:
            self._has_new_obstacle = False
            self.issue_warnings()

    def issue_warnings(self) -> None:
        """Like a wait, this lets other threads in, and may raise."""
        if self.notices.pending:
            self.lock.run_unlocked(self.notices.issue)

    # --- Waiting. The caller holds the lock, exactly once. ---

    def begin_wait(
        self, timeout: float | None, why: Why | None = None, warns: bool = False
    ) -> Wait:
        if warns and self.notices.pending:
            self.issue_warnings()
        if self.is_closed or self.closer is not None:
            raise Closed("the buffer is closed")
        return Wait.begin(self.now(), timeout, why or self.describe_trouble, warns)

    def wait(
        self, is_done: Callable[[], object], wait: Wait, grace: float = 0.0, why: Why | None = None
    ) -> None:
        has_slept = has_polled = False
        try:
            while has_polled or not is_done():
                self.advance()
                if is_done():
                    return
                if wait.warns and self.notices.pending:
                    self.issue_warnings()
                    if is_done():
                        return
                has_slept = True
                seconds = self.time_left(wait, grace, why)
                if (suspend := suspension.current.get()) is None:
                    has_polled = self._sleep(min(CHECK_SECONDS, seconds))
                else:
                    self.lock.suspend(suspend, is_done, seconds)
                if deferred_handlers:
                    self.lock.run_deferred_handlers()
        finally:
            if has_slept and self._tasks and self.on_work is not None:
                self.on_work()

    def pause(self, seconds: float, wait: Wait, why: Why) -> None:
        until = self.now() + seconds
        self.wait(lambda: self.now() >= until, wait, why=why)

    def time_left(self, wait: Wait, grace: float = 0.0, why: Why | None = None) -> float:
        """Raises if there is none."""
        if self.is_closed or self.closer is not None:
            self.check_open()
        if (now := self.now()) >= wait.log_at and suspension.current.get() is not None:
            # A thousand tasks may wait for the same reason, so they log in turn.
            if now < self._task_logs_at:
                wait.log_at = self._task_logs_at
            else:
                self._task_logs_at = now + _SHARED_LOG_SECONDS
        return wait.time_left(now, grace, why, self.blame_link)

    def check_open(self) -> None:
        if self.is_closed or self.closer not in (None, threading.get_ident()):
            raise Closed("the buffer was closed")

    def _sleep(self, seconds: float) -> bool:
        """Returns whether this thread has polled, so that taking the news is up to it."""
        if self._is_polling:
            follower = threading.Lock()
            follower.acquire()
            self._followers.add(follower)
            self.lock.sleep(lambda timeout: follower.acquire(timeout=timeout), seconds)
            self._followers.discard(follower)
            return False
        self._is_polling = True
        try:
            self.lock.sleep(self.channel.block, seconds)
        finally:
            self._is_polling = False
            if self.is_closed:
                self.channel.close()
            if self._followers or self.listeners:
                self.notify()
        return True

    def have_ended(self, calls: Iterable[Call]) -> bool:
        """Whether each call is answered, lost, or overdue while other shards are answering."""
        for call in calls:
            if call.answer is None and not (call.is_overdue and self.reachable):
                return False
        return True

    def await_answers(self, calls: Iterable[Call], wait: Wait) -> None:
        """Also waits for a later config, if an answer has told of one."""
        self.wait(
            lambda: self.have_ended(calls) and not self.awaits_config(),
            wait,
            EXCHANGE_GRACE_SECONDS,
        )

    def awaits_config(self) -> bool:
        asking = self._config_call
        return asking is not None and asking.answer is None and not self.have_ended([asking])

    def await_returning_shards(self, wait: Wait) -> None:
        """A session that has been idle gives the shards that were down a moment to answer."""
        if len(self.reachable) < len(self.config.endpoints) and self.watchdog.has_been_away(
            self.now()
        ):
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
            self.warn_of_obstacle()
            answered = {c.shard: c for c in calls if c.succeeded() and not c.is_restoring()}
            if not answered and any(call.is_restoring() for call in calls):
                self.pause(CHECK_SECONDS, wait, lambda: "the shards are restoring their items")
            # A call can be lost with its relay, while nothing is wrong with its shard.
            is_whole = not any(call.is_lost() and call.shard in self.reachable for call in calls)
            is_busy = any(call.answer == m.Refused(Reason.BUSY) for call in calls)
            if answered and is_whole and not is_busy and self.config.endpoints == members:
                return answered

    def ask_all(self, request: m.Request, wait: Wait) -> dict[int, Call]:
        """Ask every member, waiting for those that are down."""
        members = range(len(self.config.endpoints))
        return self.ask_each(dict.fromkeys(members, (request, b"")), wait)

    def ask_each(
        self, requests: Mapping[int, tuple[m.Request, m.Payload]], wait: Wait
    ) -> dict[int, Call]:
        """Ask these very shards, repeating lost and refused calls. A removed one is left out.

        Also waits for a later config, if an answer has told of one.
        """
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
            return not lacking() and not self.awaits_config()

        def why() -> str:
            # With none lacking, it is the config that has not come.
            return self.describe_trouble(lacking() or None)

        self.wait(ask_again, wait, EXCHANGE_GRACE_SECONDS, why)
        return {shard: call for shard, call in calls.items() if is_answered(call)}

    def end_other_waits(self) -> None:
        """From now on only this thread may wait, to deliver what is left before it closes."""
        self.closer = threading.get_ident()
        self.notify()

    def abort(self) -> None:
        """Have every wait raise Closed. It needs no lock, and leaves `close` to the waiter."""
        self.closer = _NO_THREAD
        self.channel.wake()

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self.drop_tasks()
            self.notify()
            if not self._is_polling:
                self.channel.close()
