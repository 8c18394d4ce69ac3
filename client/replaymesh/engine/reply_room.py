"""Room for large replies on their way out: this shard's own, and those that it passes on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

from replaymesh.engine.reply_gate import Outlet


class _Tally:
    def __init__(self) -> None:
        self.total = 0
        self.by_client: Counter[Hashable] = Counter()

    def add(self, client: Hashable, size_bytes: int) -> None:
        self.total += size_bytes
        self.by_client[client] += size_bytes
        if not self.by_client[client]:
            del self.by_client[client]


class ReplyRoom:
    def __init__(self, outlet: Outlet, max_bytes: int) -> None:
        self.max_bytes, self._outlet = max_bytes, outlet
        #: What is guessed is part of what is promised.
        self._kept, self._promised, self._guessed = _Tally(), _Tally(), _Tally()
        #: Each counts bytes for a client, or with a negative number stops counting them: replies
        #: that a relay has yet to pull from here, and pieces that this shard has asked another for.
        self.keep, self.promise = self._kept.add, self._promised.add

    def guess(self, client: Hashable, size_bytes: int) -> None:
        """`promise`, for the first piece of a reply that its shard may not have made yet."""
        self._promised.add(client, size_bytes)
        self._guessed.add(client, size_bytes)

    def _used(self, client: Hashable, unless_below: int) -> tuple[int, int]:
        """All bytes, and the client's. If there are surely few, both are only upper bounds."""
        held = self._kept.total + self._promised.total
        if (at_most := held + self._outlet.unsent_bytes()) < unless_below:
            return at_most, at_most
        unsent = self._outlet.unsent_by_client()
        own = unsent[client] + self._kept.by_client[client] + self._promised.by_client[client]
        return held + unsent.total(), own

    def is_spacious(self) -> bool:
        """Whether a reply surely fits, for whomever it is."""
        held = self._kept.total + self._promised.total
        return held + self._outlet.unsent_bytes() < self.max_bytes // 2

    def fits_reply(self, client: Hashable) -> bool:
        """Whether to make a large reply for this client now. One that reads slowly waits first."""
        total, own = self._used(client, self.max_bytes // 2)
        return total < self.max_bytes // (2 if own else 1)

    def fits_guess(self, client: Hashable, window_bytes: int) -> bool:
        """Whether to set room aside for a reply to pass on, which may turn out to be small."""
        total, own = self._used(client, window_bytes)
        return own < window_bytes and total < self.max_bytes // 4

    def piece_bytes(self, client: Hashable, usual_bytes: int, window_bytes: int) -> int:
        """How much of a reply to pull for this client now.

        Slow readers hold what they get, so they are kept from the room that the others need.
        """
        total, own = self._used(client, window_bytes)
        # Two shards that are full of replies for each other must still be able to pull them.
        # And a guessed reply may be waiting for the very room that this one holds on its shard.
        moving = total - self._kept.total - self._guessed.total
        has_room = total < self.max_bytes // 2 or moving < window_bytes
        is_idle = own == self._guessed.by_client[client]
        if has_room and (own < window_bytes or is_idle):
            return usual_bytes
        return usual_bytes // 8 if is_idle and total < self.max_bytes * 3 // 4 else 0
