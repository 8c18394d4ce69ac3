"""Warnings about one environment or model, as `session.notices` has them about a table."""

from __future__ import annotations

from collections import deque

from replaymesh.session.notices import warn


class Cautions:
    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._pending: deque[str] = deque()

    def add(self, cause: str, message: str) -> None:
        """Only the first for each cause counts."""
        if cause not in self._seen:
            self._seen.add(cause)
            self._pending.append(message)

    def issue(self) -> None:
        """Call where an exception loses nothing, since warnings may be errors."""
        while self._pending:
            warn(self._pending.popleft())
