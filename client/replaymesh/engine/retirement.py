"""The last duties of a shard that leaves, once it has handed its items over.

First the members get its chunks of large values. A topic's latest value may have reached only this
shard, so shard 0 must then have caught up. Last, shard 0 gets the counters, and the receipts, since
writers in doubt will ask it once this shard is gone.
"""

from __future__ import annotations

import logging
import random

from replaymesh.engine.decide import resizing
from replaymesh.engine.machine import run
from replaymesh.engine.state import ShardState
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Call
from replaymesh.protocol.connections import Connections

log = logging.getLogger("replaymesh")

_RETRY_SECONDS = 1.0


class _TopicHandover:
    """Under one config: what the members must have of this shard's topics."""

    def __init__(self, state: ShardState, connections: Connections) -> None:
        self.epoch = state.config.epoch
        self._state, self._connections = state, connections
        self._stamps = {name: topic.stamp for name, topic in state.topics.latest.items()}
        self._chunks = [(key, i) for key, each in state.chunks.sets.items() for i in each.chunks]
        self._refusals = 0
        self._call: Call | None = None
        self._retry_at = 0.0

    def advance(self, now: float) -> bool:
        """Returns whether it is done."""
        connections, call = self._connections, self._call
        if self._chunks:
            self._hand_chunks_over(now)
        elif call is None:
            if 0 in connections.reachable and now >= self._retry_at:
                self._call = connections.post(0, m.Summarize())
        elif isinstance(call.answer, m.Summary) and self._has_caught_up(call.answer):
            return True
        elif call.answer is not None:
            _log_error(call)
            self._call, self._retry_at = None, now + _RETRY_SECONDS
        return False

    def _hand_chunks_over(self, now: float) -> None:
        state, call = self._state, self._call
        if call is not None and call.answer is None and not call.is_overdue:
            return
        self._call = None
        if call is not None and isinstance(call.answer, m.Done):
            self._chunks.pop()
        elif call is not None:
            self._refusals, self._retry_at = self._refusals + 1, now + _RETRY_SECONDS / 10
        while self._chunks and now >= self._retry_at:
            key, index = self._chunks[-1]
            if key in state.chunks.sets and key[1] >= state.topics[key[0]].stamp:
                taker = (len(self._chunks) + self._refusals) % state.config.shards
                put = m.PutChunk(*key, index, 0, is_moved=True)
                self._call = self._connections.post(
                    taker, put, state.chunks.sets[key].chunks[index]
                )
                return
            self._chunks.pop()

    def _has_caught_up(self, summary: m.Summary) -> bool:
        theirs = summary.topics
        return all(theirs.get(name, (0, 0))[0] >= stamp for name, stamp in self._stamps.items())


class Retirement:
    def __init__(self, state: ShardState, connections: Connections, unique: random.Random) -> None:
        self._state, self._connections, self._unique = state, connections, unique
        self._topics: _TopicHandover | None = None
        #: The epoch under which this process has made its last bequest.
        self._bequeathed_at: int | None = None
        self._offer: Call | None = None
        self._retry_at = 0.0

    def advance(self, now: float) -> bool:
        """Call while no items are moving. Returns whether anything is left to do."""
        state, epoch = self._state, self._state.config.epoch
        # Also on a shard that has been taken back, or both it and shard 0 might keep the counts.
        if self._offer or any(part.ledger.bequest for part in state.parts.values()):
            self._offer_bequests(now)
            return True
        if not state.is_leaving() or state.retired_at == epoch:
            return False
        if self._bequeathed_at == epoch:
            run(state, resizing.retire(state, epoch), now)
            return True
        if self._topics is None or self._topics.epoch != epoch:
            self._topics = _TopicHandover(state, self._connections)
        if self._topics.advance(now):
            run(state, resizing.bequeath(state, self._unique.getrandbits(56)), now)
            self._bequeathed_at = epoch
        return True

    def _offer_bequests(self, now: float) -> None:
        state, connections, call = self._state, self._connections, self._offer
        if call is None:
            is_due = 0 in connections.reachable and now >= self._retry_at
            if is_due and (offer := resizing.offer(state)):
                # It goes on after a failure, as a shard with a broken disk must be able to leave.
                if state.journal is not None:
                    state.journal.flush()
                self._offer = connections.post(0, *offer)
        elif isinstance(call.answer, m.Done):
            self._offer = None
            run(state, resizing.deduct_bequests(state), now)
        elif call.answer is not None:
            _log_error(call)
            self._offer, self._retry_at = None, now + _RETRY_SECONDS


def _log_error(call: Call) -> None:
    if error := call.error():
        log.error("shard 0 does not take over from this shard: %s", error)
