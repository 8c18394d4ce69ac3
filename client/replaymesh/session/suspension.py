"""Lets a call that waits be suspended instead, so that an event loop can run others meanwhile."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from contextvars import ContextVar

#: Returns once the predicate holds, or after so many seconds, or for no reason. It is called
#: without the session's lock, and must call the predicate only with it.
Suspend = Callable[[Callable[[], object], float], None]
#: Set within a call of `buffer.aio`.
current: ContextVar[Suspend | None] = ContextVar("suspend", default=None)


class Turn:
    """A predicate that says when it comes to hold, so a thousand calls can wait at no cost."""

    def __init__(self) -> None:
        self._has_come = False
        self.on_coming: Callable[[], object] | None = None

    def __call__(self) -> bool:
        return self._has_come

    def come(self) -> None:
        if not self._has_come:
            self._has_come = True
            if self.on_coming is not None:
                self.on_coming()


def caller() -> Hashable:
    """Tells apart calls that can be under way at once."""
    return current.get() or threading.get_ident()
