"""The shard's one loop: take a request, let the engine answer, flush the log, reply."""

from __future__ import annotations

import logging
import os
import random
import time
from collections import deque
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from replaymesh.engine.engine import Engine
from replaymesh.engine.peers import Peers
from replaymesh.engine.state import ShardState
from replaymesh.model.budget import Budget
from replaymesh.model.config import BufferConfig
from replaymesh.model.report import ShardReport
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Call
from replaymesh.transport.zeromq import ZmqChannel
from replaymesh_shard import allocator
from replaymesh_shard.listener import Incoming, Listener, Ticket
from replaymesh_shard.vitals import Vitals

if TYPE_CHECKING:
    from replaymesh_shard.storage import Storage

log = logging.getLogger("replaymesh")

_TICK_SECONDS = 0.025
_BUSY_TICK_SECONDS = 0.001
_TRIM_SECONDS = 1.0
#: Their answers promise that something is in the log.
_DURABLE = (m.Write, m.Recall, m.Commit, m.Publish, m.Delete, m.Clear, m.Retire)
_BULKY = (m.Draw, m.Get, m.Scan)
_MAX_HELD_REPLIES = 16_384

_Reply = tuple[Ticket, m.Reply, m.Payload]


class _Survey(NamedTuple):
    ticket: Ticket
    calls: list[Call]
    until: float


class Server:
    def __init__(
        self,
        config: BufferConfig,
        ordinal: int,
        budget: Budget,
        listener: Listener,
        storage: Storage | None,
        parent: int | None,
    ) -> None:
        self.vitals = Vitals()
        self._listener, self._storage, self._parent = listener, storage, parent
        self._state = ShardState(
            config, ordinal, budget, unix_time=time.time(), seed=ordinal, journal=storage
        )
        self._engine = Engine(self._state, incarnation=random.getrandbits(62))
        self._is_stopping = False
        #: Reads that wait for earlier replies to leave, with when they came.
        self._deferred: deque[tuple[Incoming, float]] = deque()
        #: Replies that wait for the log.
        self._held: deque[_Reply] = deque(maxlen=_MAX_HELD_REPLIES)
        self._surveys: list[_Survey] = []
        self._trim_at = 0.0

    def stop(self) -> None:
        self._is_stopping = True

    def run(self) -> None:
        allocator.keep_freed_memory(self._state.budget.transit_bytes)
        if self._restore():
            self._peers = Peers(
                self._engine, ZmqChannel(self._listener.credentials), random.Random()
            )
            self.vitals.is_ready = True
            log.info("ready")
            self._serve()
            self.vitals.is_ready = False
            self._peers.connections.channel.close()
        if self._storage is not None:
            self._storage.close()
        self._listener.close()
        log.info("stopped")

    # --- Starting ---

    def _restore(self) -> bool:
        """Read the log back, saying so to whoever asks. False if told to stop meanwhile."""
        state, logged_at = self._state, time.monotonic()
        for fraction in self._storage.restore(state, state.config) if self._storage else ():
            report = ShardReport(
                ordinal=state.ordinal,
                epoch=0,
                bytes=0,
                budget_bytes=state.budget.store_bytes,
                tables={},
                topics={},
                restoring=fraction,
            )
            self._listener.wait(0)
            while incoming := self._listener.receive():
                answer: m.Answer = m.Failure("unavailable", f"is restoring ({fraction:.0%} done)")
                if isinstance(incoming.request, m.Failure):
                    answer = incoming.request
                elif isinstance(incoming.request, m.Inspect | m.Configure):
                    answer = m.Report(report)
                self._reply(incoming.ticket, answer)
            self._show_life(time.monotonic(), report)
            if time.monotonic() > logged_at + 5:
                logged_at = time.monotonic()
                log.info("restoring: %.0f%% done", 100 * fraction)
            if self._is_stopping:
                return False
        return True

    # --- Serving ---

    def _serve(self) -> None:
        listener, storage, clock = self._listener, self._storage, time.monotonic
        tick_at = 0.0
        while not self._is_stopping:
            incoming = listener.receive()
            now = clock()
            if incoming is not None:
                self._answer(incoming, now)
                self.vitals.observe(incoming.ticket.operation, clock() - now)
            if now >= tick_at:
                tick_at = now + (_BUSY_TICK_SECONDS if self._tick(now) else _TICK_SECONDS)
            has_chores = storage is not None and storage.maintain(now)
            if incoming is None and not has_chores:
                listener.wait(max(_BUSY_TICK_SECONDS, tick_at - now))

    def _answer(self, incoming: Incoming, now: float) -> None:
        ticket, request, payload, is_admin = incoming
        if isinstance(request, m.Failure):
            self._reply(ticket, request)
        elif isinstance(request, m.Survey):
            self._begin_survey(ticket, now)
        elif ticket.operation in _BULKY and not self._listener.has_room_for(ticket.client):
            self._defer(incoming, now)
        else:
            self._handle(ticket, request, payload, now, is_admin)

    def _handle(
        self,
        ticket: Ticket | None,
        request: m.Request,
        payload: m.Payload,
        now: float,
        is_admin: bool,
    ) -> None:
        try:
            self._engine.handle(ticket, request, payload, now, is_admin)
        except Exception:
            # One request must never cost the shard's data.
            log.exception("%s failed", type(request).__name__)
            if ticket is not None:
                self._reply(ticket, m.Failure("internal", "the shard failed: see its log"))
        self._send_replies()

    def _reply(self, ticket: Ticket, answer: m.Answer, payload: m.Payload = b"") -> None:
        epoch = 0 if isinstance(answer, m.Failure) else self._state.config.epoch
        self._listener.send(ticket, m.Reply(epoch, self._engine.incarnation, answer), payload)

    def _send_replies(self) -> None:
        replies, self._engine.replies = self._engine.replies, []
        is_logged = self._storage is None or self._storage.flush()
        while is_logged and self._held:
            self._listener.send(*self._held.popleft())
        for ticket, reply, payload in replies:
            if ticket is None:
                continue
            if is_logged or ticket.operation not in _DURABLE or isinstance(reply.answer, m.Refused):
                self._listener.send(ticket, reply, payload)
            elif ticket.operation in (m.Write, m.Recall):
                # Silence would look like a dead shard. The writer asks again, and can say why.
                problem = self._storage and self._storage.problem
                self._reply(ticket, m.Refused(f"storage: {problem}"))
            else:
                self._held.append((ticket, reply, payload))

    def _defer(self, incoming: Incoming, now: float) -> None:
        if isinstance(incoming.request, m.Draw) and incoming.payload:
            self._handle(None, m.Update(incoming.request.table), incoming.payload, now, False)
            incoming = incoming._replace(payload=b"")
        self._deferred.append((incoming, now))
        self._resume_deferred(now)

    def _resume_deferred(self, now: float) -> None:
        for _ in range(len(self._deferred)):
            incoming, since = entry = self._deferred.popleft()
            if self._listener.has_room_for(incoming.ticket.client):
                self._answer(incoming, now)
            elif now > since + m.PARK_SECONDS:
                self._reply(incoming.ticket, m.Refused("busy"))
            else:
                self._deferred.append(entry)

    # --- Between requests ---

    def _tick(self, now: float) -> bool:
        """Returns whether the next tick should come soon."""
        self._listener.wait(0)  # a busy shard must still check new clients' keys
        is_busy = self._peers.advance()
        self._engine.tick(now)
        self._send_replies()
        self._resume_deferred(now)
        self._surveys = [survey for survey in self._surveys if not self._end_survey(survey, now)]
        self._show_life(now, None)
        if now >= self._trim_at:
            self._trim_at = now + _TRIM_SECONDS
            allocator.trim_if_above(self._state.budget.comfortable_bytes)
        return is_busy or bool(self._deferred or self._surveys)

    def _show_life(self, now: float, report: ShardReport | None) -> None:
        self.vitals.looped_at = now
        if self.vitals.is_wanted:
            self.vitals.publish(
                report or self._state.report(), self._storage.bytes if self._storage else 0
            )
        if self._parent is not None and os.getppid() != self._parent:
            self.stop()

    def _begin_survey(self, ticket: Ticket, now: float) -> None:
        session = self._peers.connections
        others = [shard for shard in session.reachable if shard != self._state.ordinal]
        calls = [session.post(shard, m.Inspect()) for shard in others]
        self._surveys.append(_Survey(ticket, calls, now + m.PARK_SECONDS))

    def _end_survey(self, survey: _Survey, now: float) -> bool:
        if now < survey.until and any(call.answer is None for call in survey.calls):
            return False
        reports = {c.shard: c.answer.report for c in survey.calls if isinstance(c.answer, m.Report)}
        reports[self._state.ordinal] = self._state.report()
        listed = [reports.get(shard) for shard in range(len(self._state.config.endpoints))]
        self._reply(survey.ticket, m.Done(), msgspec.json.encode(listed))
        return True
