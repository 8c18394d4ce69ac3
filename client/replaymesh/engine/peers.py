"""A shard's calls to the others, by which it catches up on what it missed and hands items over.

Every second it asks the next shard for a summary, and takes a later config, a schema that it lacks
and newer topic values. That is how a shard that restarts with no storage learns them again.
"""

from __future__ import annotations

import logging
import random

from replaymesh.engine.decide import settings
from replaymesh.engine.handover import Handover
from replaymesh.engine.machine import Decision, run
from replaymesh.engine.state import ShardState
from replaymesh.engine.topics import Topic
from replaymesh.model.errors import Error
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Call
from replaymesh.protocol.channel import Channel
from replaymesh.protocol.connections import Connections

log = logging.getLogger("replaymesh")

_SUMMARY_SECONDS = 1.0
#: At the start several are asked at once, since some may be starting too.
_FIRST_PEERS = 3
_FETCH_BYTES_AT_ONCE = 8 << 20


class Peers:
    def __init__(
        self, state: ShardState, channel: Channel, unique: random.Random, incarnation: int
    ) -> None:
        #: Whether a config has named this process as replaced. It stays so until it is ended.
        self.is_replaced = False
        self._state, self._incarnation = state, incarnation
        self.connections = Connections(
            channel, self._state.config, self._state.budget.transit_bytes
        )
        self.connections.is_between_shards = True
        self._handover = Handover(self._state, self.connections, unique)
        self._last_peer = self._state.ordinal
        self._summary_at = 0.0
        self._calls: list[Call] = []
        #: Topics of which a peer had a later value: the peer, the stamp and the size.
        self._wanted: dict[str, tuple[int, int, int]] = {}
        self._wanted_last_time: dict[str, int] = {}

    def advance(self, now: float) -> bool:
        """Never waits. Returns whether it should be called again very soon."""
        connections, state = self.connections, self._state
        connections.adopt(state.config)
        if not self.is_replaced:
            connections.exchange()
        if not self.is_replaced and self._incarnation in connections.config.replaced:
            log.error("this process has been replaced by another, and does nothing more")
            self.is_replaced = True
        if self.is_replaced:
            return False
        self._run(settings.adopt(state, connections.config))
        self._catch_up()
        return self._handover.advance(now) or bool(self._wanted)

    def _run(self, decision: Decision[None]) -> None:
        """What a peer offers may not suit this shard, which must not stop the rest of the work."""
        try:
            run(self._state, decision, self.connections.now())
        except Error as error:
            log.error("cannot follow the other shards: %s", error)

    def _catch_up(self) -> None:
        connections = self.connections
        answered = [call for call in self._calls if call.answer is not None]
        self._calls = [call for call in self._calls if call.answer is None]
        for call in answered:
            if isinstance(call.answer, m.Summary):
                self._compare(call.shard, call.answer)
            elif (
                isinstance(call.answer, m.TopicIs)
                and isinstance(call.request, m.Fetch)
                and call.reply_payload
            ):
                self._take_topic(call.request.topic, call.answer, call.reply_payload)
        self._fetch_wanted()

        others = [shard for shard in connections.reachable if shard != self._state.ordinal]
        if others and connections.now() >= self._summary_at:
            in_turn = sorted(others, key=lambda shard: (shard <= self._last_peer, shard))
            asked = in_turn[: 1 if self._summary_at else _FIRST_PEERS]
            self._calls += [connections.post(peer, m.Summarize()) for peer in asked]
            self._last_peer = asked[-1]
            self._summary_at = connections.now() + _SUMMARY_SECONDS

    def _compare(self, peer: int, summary: m.Summary) -> None:
        state = self._state
        removed = state.config.removed_since(summary.epoch)
        for table in summary.schemas.keys() & state.parts.keys() - removed:
            self._run(settings.fix_schema(state, state.parts[table], summary.schemas[table]))
        behind = {
            name: each
            for name, each in summary.topics.items()
            if each[0] > state.topics[name].stamp
        }
        for name, (stamp, size) in behind.items():
            # A large value is most likely on its way from its publisher, so it is given a round.
            was_behind = self._wanted_last_time.get(name, m.NO_LIMIT) <= stamp
            if size <= _FETCH_BYTES_AT_ONCE or was_behind or state.topics[name].stamp == 0:
                self._wanted[name] = (peer, stamp, size)
        self._wanted_last_time = {name: stamp for name, (stamp, _) in behind.items()}

    def _fetch_wanted(self) -> None:
        if any(isinstance(call.request, m.Fetch) and not call.is_overdue for call in self._calls):
            return
        room = _FETCH_BYTES_AT_ONCE
        while self._wanted and room > 0:
            name, (peer, stamp, size) = self._wanted.popitem()
            if (held := self._state.topics[name].stamp) < stamp:
                self._calls.append(
                    self.connections.post(peer, m.Fetch(name, held, m.NO_LIMIT), b"", size)
                )
                room -= size + m.FREE_MESSAGE_BYTES

    def _take_topic(self, name: str, about: m.TopicIs, value: m.Payload) -> None:
        topic = Topic(about.stamp, about.version, about.highest_version, value)
        self._run(settings.take_topic(self._state, name, topic))
