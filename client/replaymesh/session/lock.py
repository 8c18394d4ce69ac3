"""The session's lock, which also keeps signal handlers out.

Python runs a handler between any two bytecodes of the main thread. A re-entrant lock would let it
into a session whose state is half changed, and its exception could lose a shard's answer. So a
handler that arrives while the main thread holds a session's lock is deferred. It runs where another
thread could take the lock: when the call ends, or between two sleeps of a wait.
"""

from __future__ import annotations

import _thread
import threading
import weakref
from collections.abc import Callable

_locks: set[weakref.ref[SessionLock]] = set()
#: Threads that have released a lock only to sleep, and are still in the middle of a wait.
_sleepers: set[int] = set()
#: By signal, so that repeats merge, as they do in Python itself.
deferred_handlers: dict[int, Callable[[], object]] = {}


class SessionLock(_thread.RLock):  # type: ignore[misc]  # the stubs call it final
    """Taking it costs what an RLock costs."""

    # RLock has these for `threading.Condition`. The state is the count and the owner.
    _is_owned: Callable[[], bool]
    _release_save: Callable[[], tuple[int, int]]
    _acquire_restore: Callable[[tuple[int, int]], None]

    def __init__(self) -> None:
        _locks.add(weakref.ref(self, _locks.discard))

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.release()
        if deferred_handlers:
            _run_deferred()

    def sleep(self, block: Callable[[float], object], seconds: float) -> None:
        """Call `block` without the lock. Handlers stay deferred, so keep `seconds` short."""
        _sleepers.add(thread := threading.get_ident())
        state = self._release_save()
        try:
            block(seconds)
        finally:
            self._acquire_restore(state)
            _sleepers.discard(thread)

    def suspend(self, call: Callable[..., object], *arguments: object) -> None:
        """Like `sleep`, but this thread runs the user's other code meanwhile, handlers included."""
        state = self._release_save()
        try:
            call(*arguments)
        finally:
            self._acquire_restore(state)

    def run_deferred_handlers(self) -> None:
        """For the holder, at a point where other threads could come in."""
        if deferred_handlers and _is_main_thread():
            self.run_unlocked(_run_deferred)

    def run_unlocked(self, users_code: Callable[[], object]) -> None:
        """Run code that may raise, or call the buffer. Does nothing if the lock is held twice."""
        _sleepers.add(thread := threading.get_ident())
        state = self._release_save()
        try:
            if state[0] == 1:
                _sleepers.discard(thread)
                users_code()
        finally:
            # Unlike `acquire`, this runs no handlers, whose exceptions would leave it unlocked.
            self._acquire_restore(state)
            _sleepers.discard(thread)


def run_or_defer(signal_number: int, handler: Callable[[], object]) -> None:
    """Run `handler` on the main thread, as soon as that is outside every session."""
    deferred_handlers[signal_number] = handler
    if threading.get_ident() not in _sleepers:
        _run_deferred()


def forget_parent() -> None:
    """For the child of a fork, whose sessions get new locks."""
    # The frames of the parent's other threads can keep an old lock alive, held for ever.
    _locks.difference_update(_held_locks())
    deferred_handlers.clear()
    _sleepers.clear()


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _held_locks() -> list[weakref.ref[SessionLock]]:
    """By this thread."""
    return [each for each in tuple(_locks) if (lock := each()) is not None and lock._is_owned()]


def _run_deferred() -> None:
    if not _is_main_thread() or _held_locks():
        return
    try:
        for signal_number in sorted(deferred_handlers):
            if handler := deferred_handlers.pop(signal_number, None):
                handler()
    except BaseException:
        _run_deferred()  # one handler's exception must not keep the others from running
        raise
