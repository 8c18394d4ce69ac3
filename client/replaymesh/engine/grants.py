"""Room for large messages on their way in.

All writers share one pool, because their private limits would add up to more than a shard has.
"""

from __future__ import annotations

from collections import OrderedDict

_GRANT_SECONDS = 10.0


class Grants:
    def __init__(self, max_bytes: int) -> None:
        self._free_bytes = max_bytes
        #: By lane, oldest first: the bytes reserved, and until when.
        self._by_lane: OrderedDict[int, tuple[int, float]] = OrderedDict()

    def reserve(self, lane: int, size_bytes: int, now: float) -> bool:
        self.withdraw(lane)
        if size_bytes > self._free_bytes:
            return False
        self._by_lane[lane] = (size_bytes, now + _GRANT_SECONDS)
        self._free_bytes -= size_bytes
        return True

    def withdraw(self, lane: int) -> None:
        if self._by_lane:
            self._free_bytes += self._by_lane.pop(lane, (0, 0.0))[0]

    def expire(self, now: float) -> None:
        while self._by_lane:
            lane, (_, until) = next(iter(self._by_lane.items()))
            if until >= now:
                return
            self.withdraw(lane)
