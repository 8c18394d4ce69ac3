"""The latest value under each topic."""

from __future__ import annotations

import math
from typing import NamedTuple

from replaymesh.model.errors import InvalidInput
from replaymesh.protocol.messages import Fetch, Payload, TopicIs

MAX_TOPICS = 16_384
_BYTES_PER_TOPIC = 600


class Topic(NamedTuple):
    #: Orders publishes, whatever their versions.
    stamp: int
    version: int
    #: A version below this one is a roll-back.
    highest_version: int
    value: Payload

    def describe(self) -> TopicIs:
        return TopicIs(self.stamp, self.version, self.highest_version, len(self.value))


UNPUBLISHED = Topic(0, 0, -(2**62), b"")


class Topics:
    def __init__(self, max_bytes: int, max_replaced_bytes: int) -> None:
        self.latest: dict[str, Topic] = {}
        self.bytes = 0
        self._max_bytes, self._max_replaced_bytes = max_bytes, max_replaced_bytes
        #: By name and stamp: values that are being read in ranges, and when each last was.
        #: They outlive their replacement, or a slow reader of a busy topic would never finish.
        self._in_reading: dict[tuple[str, int], tuple[Topic, float]] = {}

    def __getitem__(self, name: str) -> Topic:
        return self.latest.get(name, UNPUBLISHED)

    def read(self, fetch: Fetch, now: float) -> tuple[TopicIs, Payload]:
        topic, offset = self[fetch.topic], 0
        if reading := self._in_reading.get((fetch.topic, fetch.stamp)):
            topic = reading[0]
        if topic.stamp == fetch.stamp:
            offset = fetch.offset
        if topic.stamp <= fetch.after or not fetch.max_bytes:
            return topic.describe(), b""
        if offset + fetch.max_bytes < len(topic.value):
            self._in_reading[fetch.topic, topic.stamp] = (topic, now)
        return topic.describe(), memoryview(topic.value)[offset : offset + fetch.max_bytes]

    def forget_replaced(self, unless_read_since: float = -math.inf) -> None:
        room = self._max_replaced_bytes
        for key, (topic, read_at) in list(self._in_reading.items()):
            size = 0 if topic is self[key[0]] else len(topic.value)
            if read_at < unless_read_since or size > room:
                del self._in_reading[key]
            else:
                room -= size

    def _growth(self, name: str, value: Payload) -> int:
        return len(value) - (len(self[name].value) if name in self.latest else -_BYTES_PER_TOPIC)

    def check_room(self, name: str, value: Payload) -> None:
        if name not in self.latest and len(self.latest) >= MAX_TOPICS:
            raise InvalidInput(f"a buffer has at most {MAX_TOPICS} topics")
        if self.bytes + self._growth(name, value) > self._max_bytes:
            raise InvalidInput(
                f"topic {name!r}: with its {len(value)} bytes, all topics would pass their limit"
                f" of {self._max_bytes}, which follows from a shard's memory"
            )

    def put(self, name: str, topic: Topic) -> bool:
        """Keep `topic` if it is the later one, and say whether it was."""
        if topic.stamp <= self[name].stamp:
            return False
        # A small value is a view of a larger receive buffer, which it would keep alive.
        value = bytes(topic.value) if len(topic.value) < 1 << 20 else topic.value
        highest = max(topic.version, topic.highest_version, self[name].highest_version)
        self.bytes += self._growth(name, value)
        self.latest[name] = Topic(topic.stamp, topic.version, highest, value)
        self.forget_replaced()
        return True
