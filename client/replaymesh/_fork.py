"""Tells buffers when the process forks. The child has their memory, but not their threads."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from typing import Protocol


class _Forkable(Protocol):
    def _before_fork(self) -> Callable[[], None] | None:
        """Returns what the parent must call afterwards, if anything."""

    def _after_fork(self) -> None:
        """Called in the child."""


_watched: weakref.WeakSet[_Forkable] = weakref.WeakSet()
_to_undo: list[Callable[[], None]] = []
#: Held during a fork, since several threads may fork, or make buffers, at once.
_lock = threading.RLock()


def watch(buffer: _Forkable) -> None:
    with _lock:
        _watched.add(buffer)


def _before() -> None:
    _lock.acquire()
    _to_undo.extend(filter(None, (buffer._before_fork() for buffer in list(_watched))))


def _in_parent() -> None:
    # Releasing a session runs the signal handlers that it has deferred, which may raise.
    with contextlib.ExitStack() as stack:
        while _to_undo:
            stack.callback(_to_undo.pop())
        _lock.release()


def _in_child() -> None:
    global _lock
    _lock = threading.RLock()
    _to_undo.clear()
    for buffer in list(_watched):
        buffer._after_fork()


os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
