"""The channel of an in-process buffer: it calls an engine directly, with nothing encoded."""

from __future__ import annotations

import time

from replaymesh.core.client.channel import Arrival
from replaymesh.core.config import BufferConfig
from replaymesh.core.messages import Payload, Request
from replaymesh.core.shard.budget import UNLIMITED
from replaymesh.core.shard.engine import Engine
from replaymesh.core.shard.state import ShardState


class LocalChannel:
    is_local = True
    now = staticmethod(time.monotonic)

    def __init__(self, config: BufferConfig, seed: int) -> None:
        state = ShardState(config, 0, UNLIMITED, unix_time=time.time(), seed=seed)
        self._engine = Engine(state, incarnation=0)
        self._tick_at = 0.0

    def send(self, shard: int, call: int, request: Request, payload: Payload) -> bool:
        self._engine.handle(call, request, payload, time.monotonic())
        return True

    def receive(self) -> list[Arrival]:
        engine = self._engine
        if not engine.replies and (now := time.monotonic()) >= self._tick_at:
            self._tick_at = now + 0.02
            engine.tick(now)
        replies, engine.replies = engine.replies, []
        return [(0, call, reply, payload) for call, reply, payload in replies]

    def close(self) -> None:
        self._engine.state.parts.clear()
        self._engine.state.topics.latest.clear()

    # There is no connection to route, wait for or reset.

    def route(self, config: BufferConfig) -> None:
        pass

    def block(self, seconds: float) -> None:
        pass

    def wake(self) -> None:
        pass

    def reset(self, shard: int) -> None:
        pass
