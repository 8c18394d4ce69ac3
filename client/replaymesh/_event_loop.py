"""Runs a session's blocking calls on an asyncio event loop.

Each call runs in a greenlet, which is suspended wherever a thread would sleep. So the awaitable
calls are the same code as the others, and a cancellation is an exception like Ctrl-C.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import os
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from replaymesh.model.errors import Error
from replaymesh.model.extras import how_to_install
from replaymesh.protocol.connections import CHECK_SECONDS
from replaymesh.session import notices, suspension
from replaymesh.session.session import Session

_Result = TypeVar("_Result")
#: A suspended call looks about at least this often.
_SUSPENDED_SECONDS, _IN_LINE_SECONDS = 1.0, 60.0


def require_greenlet() -> None:
    """Not on import, since annotations name the classes of `buffer.aio` without using it."""
    try:
        import greenlet  # noqa: F401
    except ModuleNotFoundError:
        raise Error(f"buffer.aio needs greenlet: {how_to_install('aio')}") from None


def run(session: Session, call: Callable[[], _Result]) -> Coroutine[Any, Any, _Result]:
    # Now, since `gather` and `wait_for` run the coroutine as a task of its own.
    return _run(session, call, notices.calling_line())


async def _run(session: Session, call: Callable[[], _Result], line: notices.Line) -> _Result:
    import greenlet

    # A call that never has to wait must still let other tasks run.
    await asyncio.sleep(0)
    loop, parent = asyncio.get_running_loop(), greenlet.getcurrent()

    def suspend(is_done: Callable[[], object], seconds: float) -> None:
        woken = loop.create_future()
        with session.lock:
            if isinstance(is_done, suspension.Turn):
                _wake_in_turn(woken, is_done, min(seconds, _IN_LINE_SECONDS))
            else:
                driver = session.listeners.get(loop) or _Driver(session, loop)
                assert isinstance(driver, _Driver)
                driver.add(woken, is_done, min(seconds, _SUSPENDED_SECONDS))
        parent.switch(woken)

    def begin() -> _Result:
        suspension.current.set(suspend)
        notices.awaited_from.set(line)
        return call()

    child = greenlet.greenlet(begin)
    # The task's variables are for its `beta` function, and its filters of logs and warnings.
    child.gr_context = contextvars.copy_context()
    outcome: Any = child.switch()
    while not child.dead:
        try:
            await outcome
        except BaseException as error:
            outcome.cancel()
            outcome = child.throw(error)
        else:
            outcome = child.switch()
    result: _Result = outcome
    return result


def _wake_in_turn(woken: asyncio.Future[None], turn: suspension.Turn, seconds: float) -> None:
    loop = woken.get_loop()

    def wake() -> None:
        if not woken.done():
            woken.set_result(None)

    def wake_from_any_thread() -> None:
        with contextlib.suppress(RuntimeError):  # the loop has been closed
            loop.call_soon_threadsafe(wake)

    timer = loop.call_later(0 if turn() else seconds, wake)
    woken.add_done_callback(lambda _: timer.cancel())
    turn.on_coming = wake_from_any_thread


class _Driver:
    """Moves a session along while calls on one loop wait, and resumes only those that can go on."""

    def __init__(self, session: Session, loop: asyncio.AbstractEventLoop) -> None:
        self._session, self._loop = session, loop
        self._waiting: dict[asyncio.Future[None], tuple[Callable[[], object], float]] = {}
        self._is_due = False
        self._timer = loop.call_later(CHECK_SECONDS, self._tick)
        # A copy, so that the loop never watches a number that has been closed and used again.
        descriptor = session.channel.fileno()
        self._descriptor = None if descriptor is None else os.dup(descriptor)
        if self._descriptor is not None:
            loop.add_reader(self._descriptor, self._poll)
        session.listeners[loop] = self

    def add(
        self, woken: asyncio.Future[None], is_done: Callable[[], object], seconds: float
    ) -> None:
        self._waiting[woken] = (is_done, self._session.now() + seconds)
        if seconds < CHECK_SECONDS:
            self._loop.call_later(seconds, self)
        # Another thread may have taken the answer while the lock was free.
        if not self._session.channel.may_sleep() or _holds(is_done):
            self()

    def __call__(self) -> None:
        """There is news. Any thread may say so."""
        if not self._is_due:
            self._is_due = True
            try:
                self._loop.call_soon_threadsafe(self._poll)
            except RuntimeError:  # the loop has been closed
                self._stop()

    def _tick(self) -> None:
        self._timer = self._loop.call_later(CHECK_SECONDS, self._tick)
        self._poll()

    def _poll(self) -> None:
        session = self._session
        with session.lock:
            if session.listeners.get(self._loop) is not self:
                return
            if not self._waiting:
                return self._stop()
            self._is_due = True
            # After a failure all resume, and each then meets it in its own call.
            is_sound = not session.is_closed and session.poll() and not session.notices.pending
            self._is_due, now = False, session.now()
            for woken, (is_done, until) in list(self._waiting.items()):
                if woken.done() or now >= until or not is_sound or _holds(is_done):
                    del self._waiting[woken]
                    if not woken.done():
                        woken.set_result(None)
            if not self._waiting:
                self._stop()
            elif not session.channel.may_sleep():
                self()

    def _stop(self) -> None:
        self._session.listeners.pop(self._loop, None)
        self._timer.cancel()
        if (descriptor := self._descriptor) is not None:
            self._descriptor = None
            with contextlib.suppress(RuntimeError):
                self._loop.remove_reader(descriptor)
            os.close(descriptor)


def _holds(is_done: Callable[[], object]) -> bool:
    try:
        return bool(is_done())
    except Exception:
        return True  # its own call raises it again
