"""What the main loop shares with the HTTP threads, which must never touch the engine themselves."""

from __future__ import annotations

import bisect
import threading
import time
from collections import defaultdict
from typing import NamedTuple

from replaymesh.model.report import ShardReport

LATENCY_BUCKETS = (25e-6, 1e-4, 25e-5, 1e-3, 25e-4, 0.01, 0.025, 0.1, 0.25, 1.0)
#: Generous: a restart may cost the shard's data, and a new `alpha` over a huge table takes seconds.
_STUCK_SECONDS = 60.0
#: Dashboards depend on these labels, so they do not follow the requests' names.
_LABELS = {"GetStatus": "look", "ProposeSchema": "settle", "Retire": "bequeath"}


def _label(operation: type) -> str:
    return _LABELS.get(operation.__name__, operation.__name__.lower())


class Snapshot(NamedTuple):
    report: ShardReport
    log_bytes: int
    #: By operation: the count in each bucket, then above the last, then the sum of the seconds.
    latencies: dict[str, list[float]]


class Vitals:
    def __init__(self) -> None:
        self.is_ready = False
        self.looped_at = time.monotonic()
        self.is_wanted = False
        self._latencies: dict[type, list[float]] = defaultdict(
            lambda: [0.0] * (len(LATENCY_BUCKETS) + 2)
        )
        self._snapshot: Snapshot | None = None
        self._published = threading.Condition()

    def observe(self, operation: type, seconds: float) -> None:
        counts = self._latencies[operation]
        counts[bisect.bisect_left(LATENCY_BUCKETS, seconds)] += 1
        counts[-1] += seconds

    def publish(self, report: ShardReport, log_bytes: int) -> None:
        latencies = {_label(kind): list(row) for kind, row in self._latencies.items()}
        with self._published:
            self._snapshot, self.is_wanted = Snapshot(report, log_bytes, latencies), False
            self._published.notify_all()

    # --- For other threads ---

    def is_alive(self) -> bool:
        return time.monotonic() - self.looped_at < _STUCK_SECONDS

    def snapshot(self) -> Snapshot | None:
        """A fresh one, or the last if the main loop is busy."""
        with self._published:
            self.is_wanted = True
            self._published.wait(timeout=0.5)
            return self._snapshot
