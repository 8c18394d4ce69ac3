"""Topics get new values, and large values come and go in chunks."""

from __future__ import annotations

from replaymesh.engine.apply import changes_shard
from replaymesh.engine.entry import Durable, Entry
from replaymesh.engine.state import ShardState
from replaymesh.engine.topics import Topic
from replaymesh.protocol.messages import (
    Count,
    Payload,
    Version,
)


class Published(Durable, tag=8):
    """The payload is the value."""

    topic: str
    stamp: Count
    version: Version
    highest_version: Version

    keeps_payload = True


@changes_shard(Published)
def _published(state: ShardState, entry: Published, value: Payload) -> None:
    state.topics.put(entry.topic, Topic(entry.stamp, entry.version, entry.highest_version, value))


class ReservedChunks(Entry):
    topic: str
    stamp: int
    bytes: int


@changes_shard(ReservedChunks)
def _reserved_chunks(state: ShardState, entry: ReservedChunks, _: Payload) -> None:
    state.chunks.reserve((entry.topic, entry.stamp), entry.bytes)


class StoredChunk(Durable, tag=25):
    """The payload is the chunk."""

    topic: str
    stamp: Count
    index: Count

    keeps_payload = True


@changes_shard(StoredChunk)
def _stored_chunk(state: ShardState, entry: StoredChunk, chunk: Payload) -> None:
    state.chunks.put((entry.topic, entry.stamp), entry.index, chunk)


class DroppedChunks(Durable, tag=26):
    topic: str
    stamp: Count


@changes_shard(DroppedChunks)
def _dropped_chunks(state: ShardState, entry: DroppedChunks, _: Payload) -> None:
    state.chunks.drop((entry.topic, entry.stamp))
