"""The channel of an in-process buffer: it calls an engine directly, with nothing encoded."""

from __future__ import annotations

import threading
import time

from replaymesh.engine.engine import Engine
from replaymesh.engine.machine import new_state
from replaymesh.model import _store
from replaymesh.model.budget import NO_LIMIT, UNLIMITED
from replaymesh.model.config import BufferConfig
from replaymesh.protocol.channel import Arrival, Channel
from replaymesh.protocol.messages import Draw, Payload, Request


class LocalChannel(Channel):
    free_bytes, can_fail, answers_at_once = NO_LIMIT, False, True
    now = staticmethod(time.monotonic)

    def __init__(self, config: BufferConfig, seed: int) -> None:
        state = new_state(config, 0, UNLIMITED, unix_time=time.time(), now=self.now(), seed=seed)
        self._engine = Engine(state, incarnation=0)
        self._tick_at = 0.0
        self._woken = threading.Event()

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

    def draw_in_place(
        self, draw: Draw, updates: _store.UpdateQueue, projection: _store.Projection
    ) -> tuple[_store.BatchJob, int] | None:
        """The answer to a Draw with no excerpt between: a batch and the table's size, or None."""
        drawn = self._engine.draw_in_place(draw, updates, projection, time.monotonic())
        if self._engine.replies:
            self.wake()  # the draw has released a request that was waiting
        return drawn

    def close(self) -> None:
        self._engine.state.parts.clear()
        self._engine.state.topics.latest.clear()

    def block(self, seconds: float) -> None:
        self._woken.wait(seconds)
        self._woken.clear()

    def wake(self) -> None:
        self._woken.set()

    # There is no connection to route or reset.

    def route(self, config: BufferConfig) -> None:
        pass

    def reset(self, shard: int) -> None:
        pass
