"""Room for large messages on their way in.

All writers share one pool, because their private limits would add up to more than a shard has.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable

_GRANT_SECONDS = 10.0


class Grants:
    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = self._free_bytes = max_bytes
        #: Ids, updates and writes on credit come without a grant, and may find the pool used up.
        self._overdraft_bytes = max_bytes // 4
        #: Oldest first: the bytes reserved, and until when. A write's key is its lane.
        self.by_key: OrderedDict[Hashable, tuple[int, float]] = OrderedDict()

    def reserve(self, key: Hashable, size_bytes: int, now: float) -> bool:
        self.withdraw(key)
        if size_bytes > self._free_bytes:
            return False
        self.by_key[key] = (size_bytes, now + _GRANT_SECONDS)
        self._free_bytes -= size_bytes
        return True

    def is_busy(self) -> bool:
        return self._free_bytes < self.max_bytes // 2

    def renew(self, key: Hashable, now: float) -> None:
        if grant := self.by_key.pop(key, None):
            self.by_key[key] = (grant[0], now + _GRANT_SECONDS)

    def withdraw(self, key: Hashable) -> None:
        if self.by_key:
            self._free_bytes += self.by_key.pop(key, (0, 0.0))[0]

    def expire(self, now: float) -> None:
        while self.by_key:
            key, (_, until) = next(iter(self.by_key.items()))
            if until >= now:
                return
            self.withdraw(key)

    def hold(self, size_bytes: int) -> bool:
        """Count a message that has arrived and must stay, until `release`. False if it cannot."""
        if size_bytes > self._free_bytes + self._overdraft_bytes:
            return False
        self._free_bytes -= size_bytes
        return True

    def release(self, size_bytes: int) -> None:
        self._free_bytes += size_bytes
