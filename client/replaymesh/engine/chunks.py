"""This shard's chunks of the topic values that are spread over the shards.

Such a topic's own value is a manifest, and its chunks have the same stamp. So chunks with a later
stamp are on their way in, and those with an earlier one have been replaced.
"""

from __future__ import annotations

import dataclasses
import math

from replaymesh.protocol.messages import Payload

#: A topic, and a stamp.
Key = tuple[str, int]


@dataclasses.dataclass(slots=True)
class ChunkSet:
    chunks: dict[int, Payload] = dataclasses.field(default_factory=dict)
    stored_bytes: int = 0
    #: What its publisher has asked room for.
    reserved_bytes: int = 0

    # Requests in progress, which are no part of the state. The engine keeps them.
    #: By reader: until when it is taken to be reading.
    pins: dict[int, float] = dataclasses.field(default_factory=dict)
    #: When its publisher was last heard from.
    written_at: float = -math.inf
    #: When it was last found to be the latest, or on its way in.
    wanted_at: float = -math.inf
    #: Until then it takes no new readers, since a publisher needs its room.
    closed_until: float = -math.inf

    @property
    def bytes(self) -> int:
        return max(self.stored_bytes, self.reserved_bytes)

    def is_pinned(self, now: float) -> bool:
        return any(until > now for until in self.pins.values())


class Chunks:
    """Part of the shard's state."""

    def __init__(self) -> None:
        self.sets: dict[Key, ChunkSet] = {}
        self.bytes = 0
        #: What tables must leave free: also room for each topic's next value.
        self.wanted_bytes = 0

    def reserve(self, key: Key, size: int) -> None:
        self.sets.setdefault(key, ChunkSet()).reserved_bytes = size
        self._count()

    def put(self, key: Key, index: int, chunk: Payload) -> None:
        own = self.sets.setdefault(key, ChunkSet())
        own.stored_bytes += len(chunk) - len(own.chunks.get(index, b""))
        own.chunks[index] = chunk
        self._count()

    def drop(self, key: Key) -> None:
        self.sets.pop(key, None)
        self._count()

    def _count(self) -> None:
        largest: dict[str, int] = {}
        for (topic, _), each in self.sets.items():
            largest[topic] = max(largest.get(topic, 0), each.bytes)
        self.bytes = sum(each.bytes for each in self.sets.values())
        self.wanted_bytes = max(self.bytes, 2 * sum(largest.values()))
