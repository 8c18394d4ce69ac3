"""Failures of a shard's background work, for its log and its report."""

from __future__ import annotations

import logging
import math

log = logging.getLogger("replaymesh")

#: One success shows little, as most runs of a chore find nothing to do. This also outlasts the
#: operator's polls.
REPORTED_SECONDS = 30.0
_COMPLAINT_SECONDS = 10.0
_MAX_ERROR_LENGTH = 200


class ChoreFailures:
    def __init__(self) -> None:
        #: By chore: its last error, and when that was.
        self._latest: dict[str, tuple[str, float]] = {}
        self._complained_at: dict[str, float] = {}

    def note(self, chore: str, error: Exception, now: float) -> None:
        self._latest[chore] = (repr(error)[:_MAX_ERROR_LENGTH], now)
        if now >= self._complained_at.get(chore, -math.inf) + _COMPLAINT_SECONDS:
            self._complained_at[chore] = now
            log.error("%s failed", chore, exc_info=error)

    def expire(self, now: float) -> None:
        for chore, (_, failed_at) in list(self._latest.items()):
            if now >= failed_at + REPORTED_SECONDS:
                del self._latest[chore]

    def problem(self) -> str | None:
        failures = (f"{chore} failed: {error}" for chore, (error, _) in self._latest.items())
        return "; ".join(failures) or None
