"""Room for the chunks of large topic values, who may read them, and when they go."""

from __future__ import annotations

import numpy as np

from replaymesh.engine import journal as j
from replaymesh.engine import memory
from replaymesh.engine.chunks import ChunkSet, Key
from replaymesh.engine.decide.settings import fit_memory
from replaymesh.engine.machine import Decision
from replaymesh.engine.state import ShardState
from replaymesh.model.budget import RESERVED_SHARE, Budget
from replaymesh.model.errors import InvalidInput
from replaymesh.protocol import messages as m
from replaymesh.protocol.reasons import Reason
from replaymesh.protocol.shortage import quantity

#: A reader or a publisher that has been silent for this long has given up.
_SILENT_SECONDS = 10.0
#: Chunks whose manifest has never come. Until then this shard may merely have missed it.
_ORPHAN_SECONDS = 600.0
#: Readers that have just been given a manifest get this long to pin its chunks.
_PINNING_SECONDS = 1.0
_MAX_SETS = 4096
_DONE = m.Done()


def hold(state: ShardState, request: m.HoldChunks, _: m.Payload, now: float) -> Decision[m.Answer]:
    key, size, sets = (request.topic, request.stamp), request.bytes, state.chunks.sets
    latest = state.topics[request.topic].stamp
    if request.stamp <= latest:
        return m.Refused(Reason.SUPERSEDED)
    if not size:
        if key in sets:
            yield j.DroppedChunks(*key)
        return m.Written(0)
    if key in sets and sets[key].reserved_bytes:
        sets[key].written_at = now
        return m.Written(len(sets[key].chunks))
    if state.is_leaving():
        return m.Refused(Reason.LEAVING)

    present = sets.get((request.topic, max(latest, request.replaces)))
    others = sum(
        s.bytes for (t, stamp), s in sets.items() if t != key[0] and stamp == state.topics[t].stamp
    )
    room = memory.topic_room(state) - state.topics.bytes
    needed = quantity(
        Budget.memory_for((2 * size + others + state.topics.bytes) / (1 - RESERVED_SHARE))
    )
    cure = f"it needs memory: {needed} on each shard, or more shards"
    if size + others > room:
        raise InvalidInput(
            f"topic {request.topic!r}: a shard would get {size} bytes of the value, and has room"
            f" for {max(0, room - others)}: {cure}"
        )
    is_tight = present is not None and present.bytes + size + others > room
    if request.only_checks:
        return m.Written(0, Reason.MEMORY.because(cure) * is_tight)

    if present is not None and is_tight and now >= present.written_at + _PINNING_SECONDS:
        present.closed_until = now + 4 * m.PARK_SECONDS
    for each, chunk_set in list(sets.items()):
        if chunk_set is present:
            is_unwanted = now < present.closed_until and not present.is_pinned(now)
        else:
            patience = _SILENT_SECONDS if each[0] == key[0] else _ORPHAN_SECONDS
            is_unwanted = each != key and _is_unwanted(state, each, chunk_set, now, patience)
        if is_unwanted:
            yield j.DroppedChunks(*each)
    if state.chunks.bytes + size > room or len(sets) >= _MAX_SETS:
        return m.Refused(Reason.BUSY)
    blocking = sum(p.bytes for p in state.parts.values() if p.settings.when_full == "block")
    if blocking + state.topics.bytes + state.chunks.bytes + size > state.budget.store_bytes:
        return m.Refused(Reason.MEMORY)
    yield j.ReservedChunks(*key, size)
    sets[key].written_at = sets[key].wanted_at = now
    yield from fit_memory(state)
    return m.Written(len(sets[key].chunks))


def _is_unwanted(
    state: ShardState, key: Key, chunks: ChunkSet, now: float, patience: float
) -> bool:
    latest = state.topics[key[0]].stamp
    if key[1] >= latest:
        chunks.wanted_at = now
        chunks.written_at = now if chunks.written_at == -np.inf else chunks.written_at
        return key[1] > latest and now > chunks.written_at + patience
    return now > chunks.wanted_at + _PINNING_SECONDS and not chunks.is_pinned(now)


def drop_replaced(state: ShardState, now: float) -> Decision[None]:
    """Call several times a second."""
    for key, chunks in list(state.chunks.sets.items()):
        chunks.pins = {reader: until for reader, until in chunks.pins.items() if until > now}
        if _is_unwanted(state, key, chunks, now, np.inf):
            yield j.DroppedChunks(*key)


def put(state: ShardState, request: m.PutChunk, chunk: m.Payload, now: float) -> Decision[m.Answer]:
    key = (request.topic, request.stamp)
    own = state.chunks.sets.get(key)
    if request.stamp < state.topics[request.topic].stamp or (own and request.index in own.chunks):
        return _DONE
    if state.is_leaving():
        return m.Refused(Reason.LEAVING)
    if problem := state.storage_problem():
        return m.Refused(Reason.STORAGE.because(problem))
    if request.is_moved:
        is_full = state.topics.bytes + state.chunks.bytes + len(chunk) > memory.topic_room(state)
        if is_full or (own is None and len(state.chunks.sets) >= _MAX_SETS):
            return m.Refused(Reason.MEMORY)
    elif own is None or own.stored_bytes + len(chunk) > own.reserved_bytes:
        return m.Refused(Reason.CHANGED)
    yield j.StoredChunk(*key, request.index), chunk
    state.chunks.sets[key].written_at = now
    if request.is_moved:
        yield from fit_memory(state)
    return _DONE


def pin(
    state: ShardState, request: m.PinChunks, _: m.Payload, now: float
) -> tuple[m.Answer, bytes]:
    own = state.chunks.sets.get((request.topic, request.stamp))
    if own is None:
        return _DONE, b""
    if request.is_done:
        own.pins.pop(request.reader, None)
        return _DONE, b""
    if now < own.closed_until and request.reader not in own.pins:
        return m.Refused(Reason.SUPERSEDED), b""
    own.pins[request.reader] = now + _SILENT_SECONDS
    return _DONE, np.fromiter(own.chunks, "<u4", len(own.chunks)).tobytes()


def read(state: ShardState, request: m.ReadChunk, *_: object) -> tuple[m.Answer, m.Payload]:
    own = state.chunks.sets.get((request.topic, request.stamp))
    if own is None or (chunk := own.chunks.get(request.index)) is None:
        return m.Refused(Reason.CHANGED), b""
    return _DONE, memoryview(chunk)[request.offset : request.offset + request.bytes]
