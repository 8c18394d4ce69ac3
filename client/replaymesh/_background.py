"""Moves a session's writes and updates along while none of the user's threads does, and at exit."""

from __future__ import annotations

import atexit
import math
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from multiprocessing.util import Finalize

from replaymesh.protocol.calls import Wait
from replaymesh.session.closing import Ending
from replaymesh.session.session import Session
from replaymesh.session.writer import Delivery

_THREAD_NAME = "replaymesh-io"
_TICK_SECONDS = 0.015
#: Steps that keep coming are gathered this long, since a shard's work is mostly for each message.
#: With an actor that never lets go of the GIL, it takes up to 15 ms more to send them.
_GATHER_SECONDS = 0.035
#: After gathering has brought nothing, it is left out for up to so many ticks.
_MAX_TICKS_UNGATHERED = 64
_QUICK_TICK_SECONDS = 0.003
_RETRY_SECONDS = 0.25
_IDLE_SECONDS = 1.0
#: Exit waits for the thread, so an idle one looks this often whether the program is ending.
_ENDING_CHECK_SECONDS = 0.05
#: At exit, what is still on its way gets this long.
EXIT_SECONDS = 5.0


class Background:
    """A thread that exists only while there is work, and keeps the session alive for that long.

    It is no daemon, so that exit waits for it. That also holds in a child of `multiprocessing`,
    which runs no `atexit` functions.
    """

    def __init__(self, session: Session) -> None:
        self._session = weakref.ref(session)
        self._process = os.getpid()
        self._is_running = self._is_finishing = False
        #: Clear while there is no work, or a waiting thread of the user's drives the session.
        self._is_needed = threading.Event()
        self._tick_began_at = 0.0
        self._ticks_ungathered = self._next_ticks_ungathered = 4
        session.on_work, session.report_at_end = self._start, _report_at_end
        _exit.backgrounds.add(self)

    def _start(self) -> None:
        if not self._is_needed.is_set():
            self._tick_began_at = time.monotonic()
            self._is_needed.set()
        if self._is_running or self._is_finishing or (session := self._session()) is None:
            return
        if _exit.has_run and threading.current_thread() is threading.main_thread():
            # An `atexit` function that runs after ours. Nothing later could deliver this.
            return self._finish(session, time.monotonic() + EXIT_SECONDS)
        _exit.threadless.add(session)
        if not _is_program_ending():
            try:
                threading.Thread(
                    target=self._run, args=(session,), name=_THREAD_NAME, daemon=False
                ).start()
            except RuntimeError:
                return  # out of threads, or the interpreter is shutting down
            self._is_running = True
            _exit.threadless.discard(session)

    def _run(self, session: Session) -> None:
        worked_at, pause = time.monotonic(), _TICK_SECONDS
        while True:
            self._is_needed.wait(_ENDING_CHECK_SECONDS)
            self._sleep_until(pause)
            if pause == _TICK_SECONDS:
                self._gather(session)
            now, is_ending = time.monotonic(), _is_program_ending()
            with session.lock:
                self._tick_began_at = now
                if session.has_work() and not is_ending:
                    worked_at, pause = now, self._advance(session)
                elif is_ending or session.is_closed or now > worked_at + _IDLE_SECONDS:
                    self._is_running = False
                    if is_ending:
                        self._finish(session, now + EXIT_SECONDS)
                    return
                else:
                    self._is_needed.clear()

    def _sleep_until(self, seconds_into_tick: float) -> None:
        time.sleep(max(0.0, self._tick_began_at + seconds_into_tick - time.monotonic()))

    def _gather(self, session: Session) -> None:
        if self._ticks_ungathered:
            self._ticks_ungathered -= 1
            return
        with session.lock:
            before = _unsent_items(session)
        if before:
            self._sleep_until(_GATHER_SECONDS)
            # An actor that adds nothing more may be waiting for what its steps bring about.
            with session.lock:
                has_paid = _unsent_items(session) != before
            self._ticks_ungathered = 0 if has_paid else self._next_ticks_ungathered
            self._next_ticks_ungathered = min(2 * self._ticks_ungathered + 1, _MAX_TICKS_UNGATHERED)

    def _advance(self, session: Session) -> float:
        """Returns how long to pause."""
        if session.has_waiters():
            self._is_needed.clear()
            return _TICK_SECONDS
        unsent, session.is_in_background = _unsent_items(session), True
        has_advanced, session.is_in_background = session.try_to_advance(), False
        if not has_advanced:
            return _RETRY_SECONDS
        if not session.has_work():
            self._is_needed.clear()
        # A write ends with its shard's turn, and the rest must not be gathered a second time.
        is_split = 0 < _unsent_items(session) < unsent
        return _QUICK_TICK_SECONDS if is_split or session.is_mid_exchange() else _TICK_SECONDS

    def _finish(self, session: Session, deadline: float) -> None:
        """Deliver what the program leaves behind, and report the rest. Needs the lock."""
        if session.is_closed:
            return
        self._is_finishing, ending = True, Ending(session)
        try:
            if session.has_work():
                ending.deliver(Wait(deadline, math.inf, session.describe_trouble))
        finally:
            self._is_finishing = False
            messages, loss = session.notices.pending, ending.conclude()
            session.drop_tasks()
            if loss is not None:
                messages.append(f"the program's exit {loss.message}")
            while messages:
                _report(messages.popleft())

    def finish_at_exit(self, deadline: float) -> None:
        # The child of a fork must not send what its parent holds.
        if (session := self._session()) is not None and self._process == os.getpid():
            with session.lock:
                # The thread is still at it only if Ctrl-C has ended Python's wait for it.
                self._finish(session, 0.0 if self._is_finishing else deadline)


def _unsent_items(session: Session) -> int:
    return sum(t.outbox.unsent_items() for t in session.tasks() if isinstance(t, Delivery))


class _Exit:
    """For work that comes after Python has waited for its threads, as from `atexit` functions."""

    def __init__(self) -> None:
        self.backgrounds: weakref.WeakSet[Background] = weakref.WeakSet()
        #: Sessions with work and no thread, which nothing else may keep alive.
        self.threadless: set[Session] = set()
        self.has_run = False
        atexit.register(self._run)

    def _run(self) -> None:
        self.has_run = True
        deadline = time.monotonic() + EXIT_SECONDS
        for background in list(self.backgrounds):
            try:
                background.finish_at_exit(deadline)
            except KeyboardInterrupt:
                deadline = 0.0  # the other sessions still report what they drop


_exit = _Exit()


def _report(message: str) -> None:
    # No call of the user's is left to warn in, and logging may go elsewhere or have ended.
    print(f"replaymesh: {message}", file=sys.stderr, flush=True)


def _report_unclosed(describe_loss: Callable[[], str | None]) -> None:
    if loss := describe_loss():
        _report(f"a writer that was never closed {loss}")


def report_if_outlived(
    buffer: weakref.ref[object], writer: object, describe_loss: Callable[[], str | None]
) -> Callable[[], object]:
    """For an in-process buffer. Steps are not missed by a table that ends with their writer."""
    finalizer = weakref.finalize(
        writer, lambda: None if buffer() is None else _report_unclosed(describe_loss)
    )
    finalizer.atexit = False
    return finalizer.detach


def _report_at_end(writer: object, describe_loss: Callable[[], str | None]) -> Callable[[], object]:
    # Unlike `weakref.finalize`, this runs at the exit of a child of `multiprocessing` too, and
    # not in a forked child for what its parent holds.
    return Finalize(writer, _report_unclosed, (describe_loss,), exitpriority=0).cancel


def _is_program_ending() -> bool:
    return not threading.main_thread().is_alive() and not any(
        thread.is_alive() and not thread.daemon and thread.name != _THREAD_NAME
        for thread in threading.enumerate()
    )
