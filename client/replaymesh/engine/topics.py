"""The latest value under each topic, and the older ones that are still being read."""

from __future__ import annotations

import math
from typing import NamedTuple

from replaymesh.protocol.messages import Fetch, Payload, TopicIs

_BYTES_PER_TOPIC = 600
_LARGE_VALUE_BYTES = 1 << 20


class Topic(NamedTuple):
    #: Orders publishes, whatever their versions.
    stamp: int
    version: int
    #: A version below this one is a roll-back.
    highest_version: int
    value: Payload

    def describe(self) -> TopicIs:
        return TopicIs(self.stamp, self.version, self.highest_version, len(self.value))


_UNPUBLISHED = Topic(0, 0, -(2**62), b"")


class Topics:
    """Part of the shard's state."""

    def __init__(self) -> None:
        self.latest: dict[str, Topic] = {}
        self.bytes = 0
        #: Rises with every new value.
        self.changes = 0

    def __getitem__(self, name: str) -> Topic:
        return self.latest.get(name, _UNPUBLISHED)

    def growth(self, name: str, value: Payload) -> int:
        """How many more bytes all topics would take with this value."""
        return len(value) - (len(self[name].value) if name in self.latest else -_BYTES_PER_TOPIC)

    def put(self, name: str, topic: Topic) -> None:
        """Keep `topic` if it is the later one."""
        if topic.stamp <= self[name].stamp:
            return
        # A small value is a view of a larger receive buffer, which it would keep alive.
        value = bytes(topic.value) if len(topic.value) < _LARGE_VALUE_BYTES else topic.value
        highest = max(topic.version, topic.highest_version, self[name].highest_version)
        self.bytes += self.growth(name, value)
        self.latest[name] = Topic(topic.stamp, topic.version, highest, value)
        self.changes += 1


class Downloads:
    """Values that are being read in ranges.

    They outlive their replacement, or a slow reader of a busy topic would never finish.
    """

    def __init__(self, topics: Topics, max_replaced_bytes: int) -> None:
        self._topics, self._max_replaced_bytes = topics, max_replaced_bytes
        #: By name and stamp: the value, and when it was last read.
        self._open: dict[tuple[str, int], tuple[Topic, float]] = {}

    def read(self, fetch: Fetch, now: float) -> tuple[TopicIs, Payload]:
        topic, offset = self._topics[fetch.topic], 0
        if download := self._open.get((fetch.topic, fetch.stamp)):
            topic = download[0]
        if topic.stamp == fetch.stamp:
            offset = fetch.offset
        if topic.stamp <= fetch.after or not fetch.max_bytes:
            return topic.describe(), b""
        if offset + fetch.max_bytes < len(topic.value):
            self._open[fetch.topic, topic.stamp] = (topic, now)
        return topic.describe(), memoryview(topic.value)[offset : offset + fetch.max_bytes]

    def forget_replaced(self, unless_read_since: float = -math.inf) -> None:
        room = self._max_replaced_bytes
        for key, (topic, read_at) in list(self._open.items()):
            size = 0 if topic is self._topics[key[0]] else len(topic.value)
            if read_at < unless_read_since or size > room:
                del self._open[key]
            else:
                room -= size
