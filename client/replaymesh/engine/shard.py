"""All that a shard process does between its sockets and its files.

The process brings requests, a clock, an Outlet for replies, a Channel to the other shards and a
Journal. The simulation brings its own of each, and runs this same code.
"""

from __future__ import annotations

import functools
import logging
import random
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from replaymesh.engine.copies import Copies
from replaymesh.engine.credits import Credits
from replaymesh.engine.enclosures import Enclosures, RelayedClient, owner
from replaymesh.engine.engine import Engine
from replaymesh.engine.peers import Peers
from replaymesh.engine.relay import Relay, grant_key
from replaymesh.engine.reply_gate import Outlet, ReplyGate, Ticket
from replaymesh.engine.reply_room import ReplyRoom
from replaymesh.engine.requests import Trait, requests_that_are
from replaymesh.engine.state import ShardState
from replaymesh.engine.status import restoring_report, shard_report
from replaymesh.engine.uploads import Meter, Uploads
from replaymesh.engine.volume_reads import VolumeReads
from replaymesh.model.errors import ProtocolError
from replaymesh.protocol import envelopes, wire
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Call
from replaymesh.protocol.channel import Channel
from replaymesh.protocol.connections import REPLACED
from replaymesh.protocol.reasons import Reason

log = logging.getLogger("replaymesh")

_BULKY = requests_that_are(Trait.BULKY)
_OF_THE_WAY = requests_that_are(Trait.OF_THE_WAY)
_NOT_FOR_ENGINE = requests_that_are(Trait.NOT_FOR_ENGINE) | {m.Failure}


class Incoming(msgspec.Struct):
    ticket: Ticket
    #: A Failure if the host has turned the message away.
    request: m.Request | m.Failure
    payload: m.Payload
    is_admin: bool
    #: For an Announce.
    meter: Meter | None = None


def _table_of(incoming: Incoming) -> str:
    return getattr(incoming.request, "table", "")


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
        self._engine = Engine(state, incarnation)
        self._room = ReplyRoom(outlet, state.budget.transit_bytes)
        self._enclosures = Enclosures(outlet, self._room)
        self._gate = ReplyGate(self._enclosures.send, state.journal)
        self._credits = Credits(self._engine.grants)
        self._uploads = Uploads(self._engine.grants, self._reply)
        self._volume_reads = VolumeReads(self._engine, self._room, self._notify)
        #: Reads that wait for earlier replies to leave, with when their clients were last told.
        self._deferred: deque[tuple[Incoming, float]] = deque()
        self._surveys: list[_Survey] = []

    def answer_while_restoring(self, incoming: Incoming, fraction: float) -> None:
        request = incoming.request
        answer: m.Answer = m.Failure("unavailable", f"is restoring ({fraction:.0%} done)")
        if isinstance(request, m.Announce):
            return
        if isinstance(request, m.Failure):
            answer = request
        elif isinstance(request, m.Forward) and request.shard != self.state.ordinal:
            answer = m.Failure("unavailable", "has a relay that is restoring")
        elif isinstance(request, m.Inspect) or (
            isinstance(request, m.Configure) and request.replaces is None
        ):
            answer = m.Report(restoring_report(self.state, fraction))
        self._reply(incoming.ticket, answer)

    def start(self, channel: Channel, unique: random.Random) -> None:
        """Call once the state is restored, before `receive` and `tick`."""
        self._peers = Peers(self.state, channel, unique, self._engine.incarnation)
        connections, grants = self._peers.connections, self._engine.grants
        self._relay = Relay(connections, grants, self._room, self._reply)
        self._copies = Copies(self.state.topics, connections, grants, self._handle, self._reply)

    def close(self) -> None:
        self._peers.connections.channel.close()

    def receive(self, incoming: Incoming, now: float) -> None:
        """An envelope for this shard is opened in place, so the host sees what it held."""
        if self._uploads.by_client:
            self._uploads.by_client.pop(incoming.ticket.client, None)
        if self._peers.is_replaced:
            # It must not exit: a restart would give it an incarnation that no config names.
            self._reply(incoming.ticket, m.Failure("elsewhere", f"the shard here {REPLACED}"))
        else:
            self._dispatch(incoming, now)

    def _dispatch(self, incoming: Incoming, now: float) -> None:
        ticket = incoming.ticket
        if ticket.operation in _NOT_FOR_ENGINE:
            self._handle_here(incoming, now)
        elif ticket.operation in _BULKY and (self._deferred or not self._has_room(incoming)):
            self._defer(incoming, now)
        else:
            self._handle(ticket, incoming.request, incoming.payload, now, incoming.is_admin)

    def _handle_here(self, incoming: Incoming, now: float) -> None:
        ticket = incoming.ticket
        match request := incoming.request:
            case m.Forward() | m.Forwarded():
                self._open_envelope(incoming, request, now)
            case m.Rest():
                self._reply(ticket, *self._enclosures.piece(ticket.client, request))
            case m.Announce() if incoming.meter:
                grant = grant_key(request.lane, request.shard, self.state.ordinal)
                self._uploads.watch(ticket.client, incoming.meter, grant, now)
            case m.Credit():
                given = self._credits.give(owner(ticket.client), request, now)
                self._reply(ticket, m.Credited(given))
            case m.Copy():
                self.do_chore(
                    "copying a topic", lambda _: self._copies.begin(ticket, request, now), now
                )
            case m.Survey():
                self._begin_survey(ticket, now)
            case m.Failure():
                self._reply(ticket, request)

    def _open_envelope(
        self, incoming: Incoming, envelope: m.Forward | m.Forwarded, now: float
    ) -> None:
        ticket, client = incoming.ticket, incoming.ticket.client
        request: m.Request | m.Failure
        try:
            if type(request := wire.decode_request(envelope.request)) in _OF_THE_WAY:
                raise ProtocolError(f"{type(request).__name__} cannot be passed on")
        except ProtocolError as error:
            request = m.Failure("protocol", str(error))
        if isinstance(envelope, m.Forwarded):
            # The relay's own token lends its clients no rights.
            client = RelayedClient(client, envelope.client, envelope.first_bytes)
            incoming.is_admin = False
        elif envelope.shard != self.state.ordinal and not isinstance(request, m.Failure):
            self._peers.connections.adopt(self.state.config)
            if isinstance(request, m.Credit):  # the client needs the room here too
                request = m.Credit(request.bytes, self._credits.give(client, request, now))
                envelope = envelopes.wrap(envelope.shard, request)
            forward = functools.partial(self._relay.forward, ticket, envelope, request)
            self.do_chore("relaying", functools.partial(forward, incoming.payload), now)
            return
        incoming.ticket, incoming.request = Ticket(client, ticket.call, type(request)), request
        self._dispatch(incoming, now)

    def awaits_peers(self) -> bool:
        """Whether clients wait for other shards' answers, so that `hear_peers` is urgent."""
        return bool(self._relay.forwards or self._copies.under_way)

    def hear_peers(self, now: float) -> None:
        """Call when the channel has news. It is a small part of `tick`."""
        self.do_chore("relaying", self._exchange, now)

    def awaits_volume(self) -> bool:
        return bool(self._volume_reads.pending)

    def hear_volume(self, now: float) -> None:
        """Call when a reading may be done. It is a small part of `tick`."""
        self.do_chore("reading the volume", self._volume_reads.advance, now)
        self._send_replies(now)
        if self._deferred:
            self.do_chore("resuming reads", self._resume_deferred, now)

    def _exchange(self, now: float) -> None:
        self._peers.connections.exchange()
        if self._copies.under_way:
            self._copies.advance(now)

    def tick(self, now: float) -> bool:
        """Call every few tens of milliseconds. Returns whether the next call should come sooner."""
        is_busy = self.do_chore("following the other shards", self._peers.advance, now)
        is_busy |= self.do_chore("relaying", self._relay.advance, now)
        self.do_chore("copying a topic", self._copies.advance, now)
        self.do_chore("watching uploads", self._uploads.report, now)
        self._enclosures.expire(now)
        self.state.chore_failures.expire(now)
        self.do_chore("ending waits", self._engine.tick, now)
        self.hear_volume(now)
        self.do_chore("surveying the shards", self._end_surveys, now)
        return is_busy or bool(self._deferred or self._surveys)

    def do_chore(self, name: str, chore: Callable[[float], bool | None], now: float) -> bool:
        """Run background work. A failure is only reported, as an exit could cost all its data."""
        try:
            return bool(chore(now))
        except Exception as error:
            self.state.chore_failures.note(name, error, now)
            return False

    def _handle(
        self,
        ticket: Ticket | None,
        request: object,
        payload: m.Payload,
        now: float,
        is_admin: bool = False,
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
        if self._engine.unread:
            self._volume_reads.begin_new(now)
        replies, self._engine.replies = self._engine.replies, []
        self._gate.send(replies, now)

    def _reply(self, ticket: Ticket, answer: m.Answer, payload: m.Payload = b"") -> None:
        epoch = 0 if isinstance(answer, m.Failure) else self.state.config.epoch
        self._enclosures.send(ticket, m.Reply(epoch, self._engine.incarnation, answer), payload)

    def _notify(self, ticket: Ticket) -> None:
        notice = m.Reply(self.state.config.epoch, self._engine.incarnation, m.Progress(0))
        self._enclosures.notify(ticket, notice)

    # --- Reads that wait for room ---

    def _has_room(self, incoming: Incoming) -> bool:
        if self._volume_reads.pending and self._waits_for_volume(incoming):
            return False
        return self._room.is_spacious() or self._room.fits_reply(owner(incoming.ticket.client))

    def _waits_for_volume(self, incoming: Incoming) -> bool:
        """Whether its table spills, and earlier reads take up the room for that."""
        part = self.state.parts.get(_table_of(incoming))
        return bool(part and part.settings.spill) and not self._volume_reads.has_room()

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
            if self._has_room(incoming):
                self._handle(incoming.ticket, incoming.request, incoming.payload, now)
            elif now <= since + m.PARK_SECONDS:
                self._deferred.append(entry)
            elif self._waits_for_volume(incoming) and not self.state.read_problem(
                _table_of(incoming)
            ):
                # Refused, it would lose its place, and its learner the other shards' rows.
                self._notify(incoming.ticket)
                self._deferred.append((incoming, now))
            else:
                self._reply(incoming.ticket, m.Refused(Reason.BUSY))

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
