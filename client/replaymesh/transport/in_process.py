"""The channel of an in-process buffer: it calls an engine directly, with nothing encoded."""

from __future__ import annotations

import threading
import time

from replaymesh.engine.engine import Engine
from replaymesh.engine.machine import new_state
from replaymesh.model import _store
from replaymesh.model.budget import NO_LIMIT, UNLIMITED
from replaymesh.model.config import BufferConfig
from replaymesh.model.layout import Projection
from replaymesh.model.settings.table import draws_distinct
from replaymesh.protocol.channel import Arrival, Channel
from replaymesh.protocol.messages import Draw, Payload, Request
from replaymesh.session.dealing import seed_for
from replaymesh.session.sampler import Fields, Sampler


class LocalChannel(Channel):
    free_bytes, can_fail, answers_at_once = NO_LIMIT, False, True
    now = staticmethod(time.monotonic)

    def __init__(self, config: BufferConfig, seed: int) -> None:
        state = new_state(config, 0, UNLIMITED, unix_time=time.time(), seed=seed)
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

    def draw_at_once(
        self, sampler: Sampler, size: int, fields: Fields
    ) -> tuple[Projection, _store.BatchJob, int] | None:
        """What `sampler.draw_one` would give, for a table with no rule to apply to this draw.

        With no message and no round, a small batch takes half the time.
        """
        table = sampler.table
        part, settings, layout = self._engine.state.parts[table.name], table.settings, table.layout
        if layout is None or self._engine.has_waiters or part.ledger.peak_size < settings.min_size:
            return None
        if draws_distinct(settings) or settings.samples_per_insert or settings.priority_decay != 1:
            return None
        projection, seed = layout.project(fields), seed_for(0, sampler.draws.getrandbits(62))
        head = (table.name, layout.fingerprint, size, seed, b"")
        draw = Draw(*head, 0.0, 0, 0, part.ledger.clears, 0)
        drawn = self._engine.draw_in_place(draw, table.updates, projection.store, time.monotonic())
        return drawn and (projection, *drawn)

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
