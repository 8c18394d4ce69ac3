"""What a session needs of the world: a clock, and a way to reach shards that may fail."""

from __future__ import annotations

import math
from typing import NamedTuple, Protocol

from replaymesh.model.config import BufferConfig
from replaymesh.protocol.messages import FREE_MESSAGE_BYTES, Payload, Reply, Request

#: Shard, call number, reply and payload. A reply of None means that the connection was lost.
Arrival = tuple[int, int, Reply | None, Payload]


class Counters(NamedTuple):
    """What the kernel knows of one connection. What it does not tell is 0."""

    #: With the parts of unfinished messages.
    received_bytes: int = 0
    #: Packets with data: those that have come, and those that the other end has acknowledged.
    arrived: int = 0
    delivered: int = 0
    #: Packets that were sent again, and had not arrived the first time.
    resent: int = 0
    #: Packets that came while an earlier one was missing.
    out_of_order: int = 0
    #: The smoothed round trip between the two kernels, and the shortest.
    round_trip_seconds: float = 0.0
    shortest_seconds: float = 0.0


class Traffic:
    """What large messages have taken of one link. Threads may race, which does no harm."""

    def __init__(self) -> None:
        self.seconds, self.bytes, self.moved_at = 0.0, 0, -math.inf

    def add(self, seconds: float, count: int, now: float) -> None:
        self.seconds, self.bytes, self.moved_at = self.seconds + seconds, self.bytes + count, now


class Channel(Protocol):
    """Only `block` and `wake` may be called without the session's lock."""

    # The defaults are those of a network.

    #: A message of up to this many bytes needs no reservation.
    free_bytes: int = FREE_MESSAGE_BYTES
    #: Whether a shard can fall silent, or restart without what it held.
    can_fail: bool = True
    #: Whether `send` returns with the answer ready, unless the request waits on the shard.
    answers_at_once: bool = False
    #: Whether any shard may be at the far end of a connection, so that requests go in envelopes.
    #: Only `route` changes it.
    is_relayed: bool = False
    #: As measured before the channel was opened.
    round_trip_seconds: float = 0.0
    #: Set if other channels of this process may cross the same link.
    traffic: Traffic | None = None

    def now(self) -> float:
        """Seconds on a monotonic clock."""

    def route(self, config: BufferConfig) -> None:
        """Take note of who the members are."""

    def reconsider(self) -> None:
        """A shard was not found where it was looked for, so another route may be better."""
        return

    def has_new_route(self) -> bool:
        """Whether `route` is due, though the members are the same."""
        return False

    def describe_way(self, endpoint: str) -> str:
        return f"at {endpoint}"

    def send(self, shard: int, call: int, request: Request, payload: Payload) -> bool:
        """Never waits. False means that there is no connection yet, and that nothing was sent."""

    def obstacle(self, shard: int) -> str | None:
        """Why the last `send` found no connection, if the cause lies in this process."""
        return None

    def receive(self) -> list[Arrival]:
        """Never waits."""

    def counters(self, shard: int) -> Counters:
        """Of the present connection."""
        return Counters()

    def block(self, seconds: float) -> None:
        """Wait until `receive` or `send` may get further, or `wake` is called."""

    def wake(self) -> None: ...

    def fileno(self) -> int | None:
        """For a host with a loop of its own: when this is readable, call `block(0)`."""
        return None

    def may_sleep(self) -> bool:
        """Whether `fileno` will show all that `receive` has yet to bring."""
        return True

    def reset(self, shard: int) -> None:
        """Drop the connection and whatever is queued on it. The next looks the address up anew."""

    def close(self) -> None: ...
