"""The latest value under each topic."""

from __future__ import annotations

from typing import NamedTuple

from replaymesh.protocol.messages import Payload, TopicIs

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
