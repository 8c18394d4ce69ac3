"""Turns what a session learns, on whichever thread, into a `DataWarning` in the user's own call.

To add a cause: name it in `Cause`, and call `session.notices.add` where it is noticed. The next
call that writes or samples issues it, at a point where an exception loses nothing.
"""

from __future__ import annotations

import enum
import sys
import warnings
from collections import deque
from contextvars import ContextVar
from types import FrameType
from typing import Any

from replaymesh.model.errors import DataWarning

#: A file, a line's number, and its module's globals.
Line = tuple[str, int, dict[str, Any]]
#: Set within a call of `buffer.aio`, whose stack does not lead back to the user's code.
awaited_from: ContextVar[Line | None] = ContextVar("awaited_from", default=None)


class Cause(enum.Enum):
    EVICTED_FOR_MEMORY = enum.auto()
    WRITERS_BLOCKED_FOR_MEMORY = enum.auto()
    MIN_SIZE_BEYOND_MEMORY = enum.auto()
    BATCH_BEYOND_MEMORY = enum.auto()
    SHARD_LOST_ITEMS = enum.auto()
    VALUES_DAMAGED = enum.auto()
    VALUES_UNREADABLE = enum.auto()
    OUT_OF_ATTEMPTS = enum.auto()
    ACK_OF_A_CLAIM = enum.auto()
    UPDATE_TOO_EARLY = enum.auto()
    MOVED_AFTER_LEASE = enum.auto()
    UNFINISHED_STEPS = enum.auto()
    TOPIC_REPLACED_IN_PLACE = enum.auto()
    TOPIC_UNREADABLE = enum.auto()
    UPDATES_DROPPED = enum.auto()
    OUT_OF_DESCRIPTORS = enum.auto()
    LEFT_DURING_SAVE = enum.auto()
    UNPLACED_STEPS = enum.auto()
    OPEN_EPISODES_DROPPED = enum.auto()
    UNSEEN_END = enum.auto()
    UNSEEN_NEXT = enum.auto()
    SAME_AS_NEXT = enum.auto()
    OTHER_KIND_OF_END = enum.auto()
    STALE_MASK = enum.auto()
    MIXED_STREAMS = enum.auto()
    TUPLE_AS_FIELDS = enum.auto()
    ROUNDED = enum.auto()
    NOT_IDS = enum.auto()


class Notices:
    def __init__(self) -> None:
        #: Messages that have not been issued.
        self.pending: deque[str] = deque()
        self._seen: set[tuple[Cause, str]] = set()

    def is_new(self, cause: Cause, table: str) -> bool:
        """For causes that recur often, to spare building the message."""
        return (cause, table) not in self._seen

    def add(self, cause: Cause, table: str, message: str) -> None:
        """Needs the session's lock. Only the first for each cause and table counts."""
        if self.is_new(cause, table):
            self._seen.add((cause, table))
            self.pending.append(message)

    def issue(self) -> None:
        """Call without the lock. If one is raised as an error, the others wait for a later call."""
        while True:
            try:
                message = self.pending.popleft()
            except IndexError:
                return
            warn(message)


def warn(message: str) -> None:
    """Issue a `DataWarning` that points at the line which called the library."""
    file, line, names = awaited_from.get() or calling_line()
    registry, module = names.setdefault("__warningregistry__", {}), names.get("__name__", file)
    warnings.warn_explicit(message, DataWarning, file, line, module, registry)


def calling_line() -> Line:
    frame = sys._getframe(1)
    while frame.f_back is not None and _is_ours(frame):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno, frame.f_globals


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in ("replaymesh", "contextlib")
