"""Tells a link that loses packets, or is about to, from a busy machine.

Both make answers late. But a kernel acknowledges packets at once however busy its processes are, so
only a link leaves traces in the kernel's counters.
"""

from __future__ import annotations

import math

from replaymesh.protocol.channel import Counters

#: A round trip that is this much over the shortest has met a queue. Delayed ACKs explain 40 ms.
_QUEUE_SECONDS = 0.06
#: Until a connection has delivered this many packets, its shortest round trip may include one.
_SETTLING_PACKETS = 100
#: Below this share of lost packets, losing one three times over is rarer than one in a million.
_CONGESTED_SHARE = 0.01
#: The share is a mean over about this many readings, so that one loss alone is not enough.
_READINGS = 64
#: A queue fills and drains, and losses come in bursts.
_MEMORY_SECONDS = 10.0
#: What the kernel's smoothed round trip keeps of its old value at each acknowledgement.
_SMOOTHING = 7 / 8


class Congestion:
    def __init__(self) -> None:
        self._share, self._seen_at = 0.0, -math.inf
        self._packets = self._mishaps = 0

    def add(self, earlier: Counters, later: Counters) -> None:
        """Two successive readings of a connection on which something has arrived in between."""
        if later.received_bytes < earlier.received_bytes:  # the channel has connected anew
            earlier = Counters()
        shortest = later.shortest_seconds if later.delivered >= _SETTLING_PACKETS else 0.0
        self._packets += later.arrived - earlier.arrived + later.delivered - earlier.delivered
        # One loss puts a whole window out of order, so each sign counts once.
        self._mishaps += (
            (later.resent > earlier.resent)
            + (later.out_of_order > earlier.out_of_order)
            + (_round_trip_between(earlier, later) > shortest + _QUEUE_SECONDS)
        )

    def end_reading(self, now: float) -> None:
        """All connections count together: a queue that this client fills fast is no congestion."""
        if self._packets > 0:
            self._share += (min(self._mishaps / self._packets, 0.5) - self._share) / _READINGS
            if self._share >= _CONGESTED_SHARE:
                self._seen_at = now
        self._packets = self._mishaps = 0

    def was_seen_around(self, time: float) -> bool:
        """Shortly before that time, or since."""
        return self._seen_at > time - _MEMORY_SECONDS


def _round_trip_between(earlier: Counters, later: Counters) -> float:
    """Without the smoothing, by which a few small calls would not show a queue that is new."""
    if not earlier.delivered:
        return later.round_trip_seconds
    if later.delivered <= earlier.delivered:
        return 0.0
    kept = _SMOOTHING ** (later.delivered - earlier.delivered)
    return (later.round_trip_seconds - kept * earlier.round_trip_seconds) / (1 - kept)
