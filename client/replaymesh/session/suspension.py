"""Lets a call that waits be suspended instead, so that an event loop can run others meanwhile."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from contextvars import ContextVar

#: Returns once the predicate holds, or after so many seconds, or for no reason. It is called
#: without the session's lock, and must call the predicate only with it.
Suspend = Callable[[Callable[[], object], float], None]
#: Set within a call of `buffer.aio`.
current: ContextVar[Suspend | None] = ContextVar("suspend", default=None)


class Turn:
    """A predicate that says when it comes to hold, so a thousand calls can wait at no cost."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self._has_come = False
        self.on_coming: Callable[[], object] | None = None

    def __call__(self) -> bool:
        return self._has_come

    def come(self) -> None:
        if not self._has_come:
            self._has_come = True
            if self.on_coming is not None:
                self.on_coming()


def holds_up_any(threads: Iterable[int]) -> bool:
    """Whether a call that is under way on one of these threads stands still until this one returns.

    Then this one must not wait for it. That is so for a signal handler's call, and for a blocking
    call on an event loop's thread.
    """
    return current.get() is None and threading.get_ident() in threads
