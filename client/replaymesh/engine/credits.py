"""Standing room for clients' large requests, so that these need no Reserve and its round trip.

A credit may lie unused, so it is not taken from the pool of `Grants`, where it would keep the
largest messages out. All credits together are a quarter of that pool.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable

from replaymesh.engine.grants import Grants
from replaymesh.protocol import messages as m

#: Longer than a client counts on it, since its last request may take long to arrive.
_KEPT_SECONDS = 2 * m.CREDIT_SECONDS


class Credits:
    def __init__(self, grants: Grants) -> None:
        self._grants = grants
        self._max_bytes = self._free_bytes = grants.max_bytes // 4
        #: Oldest first: the bytes, and until when.
        self._by_client: OrderedDict[Hashable, tuple[int, float]] = OrderedDict()

    def give(self, client: Hashable, request: m.Credit, now: float) -> int:
        """Returns the bytes, or 0. What the client has already stands in either case."""
        while self._by_client and next(iter(self._by_client.values()))[1] < now:
            self._free_bytes += self._by_client.popitem(last=False)[1][0]
        held = self._by_client.get(client, (0, 0.0))[0]
        room, most = self._free_bytes + held, min(request.most_bytes, m.MAX_CREDIT_BYTES)
        # Half is kept for those who have shown that they need it.
        size = most if room - most >= self._max_bytes // 2 else min(request.bytes, most)
        if not size or size > room or self._grants.is_busy():
            return 0
        self._by_client.pop(client, None)
        self._by_client[client] = (max(size, held), now + _KEPT_SECONDS)
        self._free_bytes = room - max(size, held)
        return size
