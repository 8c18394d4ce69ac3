"""All that a shard process does between its sockets and its files.

The process brings requests, a clock, an Outlet for replies, a Channel to the other shards and a
Journal. The simulation brings its own of each, and runs this same code.
"""

from __future__ import annotations

import logging
import random
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from replaymesh.engine.engine import Engine
from replaymesh.engine.peers import Peers
from replaymesh.engine.reply_gate import Outlet, ReplyGate, Ticket
from replaymesh.engine.state import ShardState
from replaymesh.engine.status import restoring_report, shard_report
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Call
from replaymesh.protocol.channel import Channel
from replaymesh.protocol.reasons import Reason

log = logging.getLogger("replaymesh")

#: Their replies may be large.
_BULKY = (m.Draw, m.Get, m.Scan)
_COMPLAINT_SECONDS = 10.0


class Incoming(msgspec.Struct):
    ticket: Ticket
    #: A Failure if the host has turned the message away.
    request: m.Request | m.Failure
    payload: m.Payload
    is_admin: bool


class _Survey(NamedTuple):
    ticket: Ticket
    calls: list[Call]
    until: float


class Shard:
    def __init__(
        self,
        state: ShardState,
        outlet: Outlet,
        incarnation: int,
        on_config: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_config` is called after each change of the config, before any reply tells of it."""
        self.state = state
        self._on_config, self._config = on_config, state.config
        self._outlet = outlet
        self._engine = Engine(state, incarnation)
        self._gate = ReplyGate(outlet, state.journal, state.budget.transit_bytes)
        #: Reads that wait for earlier replies to leave, with when they came.
        self._deferred: deque[tuple[Incoming, float]] = deque()
        self._surveys: list[_Survey] = []
        #: By chore: when its failure was last logged.
        self._complained_at: dict[str, float] = {}

    def answer_while_restoring(self, incoming: Incoming, fraction: float) -> None:
        request = incoming.request
        answer: m.Answer = m.Failure("unavailable", f"is restoring ({fraction:.0%} done)")
        if isinstance(request, m.Failure):
            answer = request
        elif isinstance(request, m.Inspect) or (
            isinstance(request, m.Configure) and request.replaces is None
        ):
            answer = m.Report(restoring_report(self.state, fraction))
        self._reply(incoming.ticket, answer)

    def start(self, channel: Channel, unique: random.Random) -> None:
        """Call once the state is restored, before `receive` and `tick`."""
        self._peers = Peers(self.state, channel, unique)

    def close(self) -> None:
        self._peers.connections.channel.close()

    def receive(self, incoming: Incoming, now: float) -> None:
        ticket, request = incoming.ticket, incoming.request
        if isinstance(request, m.Failure):
            self._reply(ticket, request)
        elif isinstance(request, m.Survey):
            self._begin_survey(ticket, now)
        elif ticket.operation in _BULKY and not self._gate.has_room_for(ticket.client):
            self._defer(incoming, now)
        else:
            self._handle(ticket, request, incoming.payload, now, incoming.is_admin)

    def tick(self, now: float) -> bool:
        """Call every few tens of milliseconds. Returns whether the next call should come sooner."""
        is_busy = self.do_chore("following the other shards", self._peers.advance, now)
        self.do_chore("ending waits", self._engine.tick, now)
        self._send_replies(now)
        self.do_chore("resuming reads", self._resume_deferred, now)
        self.do_chore("surveying the shards", self._end_surveys, now)
        return is_busy or bool(self._deferred or self._surveys)

    def do_chore(self, name: str, chore: Callable[[float], bool | None], now: float) -> bool:
        """Run background work. A failure is logged: ending the process could cost all its data."""
        try:
            return bool(chore(now))
        except Exception:
            if now >= self._complained_at.get(name, now - _COMPLAINT_SECONDS) + _COMPLAINT_SECONDS:
                self._complained_at[name] = now
                log.exception("%s failed", name)
            return False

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
            log.exception("%s failed", type(request).__name__)
            is_answered = any(to is ticket for to, _, _ in self._engine.replies)
            if ticket is not None and not is_answered:
                self._reply(ticket, m.Failure("internal", "the shard failed: see its log"))
        self._send_replies(now)

    def _send_replies(self, now: float) -> None:
        if self._config is not self.state.config:
            self._config = self.state.config
            self._on_config()
        replies, self._engine.replies = self._engine.replies, []
        self._gate.send(replies, now)

    def _reply(self, ticket: Ticket, answer: m.Answer, payload: m.Payload = b"") -> None:
        epoch = 0 if isinstance(answer, m.Failure) else self.state.config.epoch
        self._outlet.send(ticket, m.Reply(epoch, self._engine.incarnation, answer), payload)

    # --- Reads that wait for room ---

    def _defer(self, incoming: Incoming, now: float) -> None:
        # Priority updates that ride with a draw must count even if the draw is refused.
        if isinstance(incoming.request, m.Draw) and incoming.payload:
            self._handle(None, m.Update(incoming.request.table), incoming.payload, now, False)
            incoming = msgspec.structs.replace(incoming, payload=b"")
        self._deferred.append((incoming, now))
        self._resume_deferred(now)

    def _resume_deferred(self, now: float) -> None:
        for _ in range(len(self._deferred)):
            incoming, since = entry = self._deferred.popleft()
            if self._gate.has_room_for(incoming.ticket.client):
                self.receive(incoming, now)
            elif now > since + m.PARK_SECONDS:
                self._reply(incoming.ticket, m.Refused(Reason.BUSY))
            else:
                self._deferred.append(entry)

    # --- Asking the other shards for their reports, on a client's behalf ---

    def _begin_survey(self, ticket: Ticket, now: float) -> None:
        connections = self._peers.connections
        others = [shard for shard in connections.reachable if shard != self.state.ordinal]
        calls = [connections.post(shard, m.Inspect()) for shard in others]
        self._surveys.append(_Survey(ticket, calls, now + m.PARK_SECONDS))

    def _end_surveys(self, now: float) -> None:
        surveys, self._surveys = self._surveys, []
        for survey in surveys:
            if now < survey.until and any(call.answer is None for call in survey.calls):
                self._surveys.append(survey)
                continue
            answers = {call.shard: call.answer for call in survey.calls}
            reports = {s: each.report for s, each in answers.items() if isinstance(each, m.Report)}
            reports[self.state.ordinal] = shard_report(self.state)
            listed = [reports.get(shard) for shard in range(len(self.state.config.endpoints))]
            self._reply(survey.ticket, m.Done(), msgspec.json.encode(listed))
