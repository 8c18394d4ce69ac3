"""Passes clients' requests on to the shards that they cannot reach, and the replies back.

Everything stays encoded, and nothing is repeated or remembered. So a relay adds no case to the
protocol: to a client, whatever goes wrong here is a lost call.

What it holds counts against the shard's room for messages. A large request needs a grant from the
relay as well as from its shard. A large reply stays with its shard, and is pulled piece by piece,
as fast as the client takes it.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import deque
from collections.abc import Callable, Hashable

from msgspec.structs import replace

from replaymesh.engine.grants import Grants
from replaymesh.engine.reply_gate import Ticket
from replaymesh.engine.reply_room import ReplyRoom
from replaymesh.engine.requests import Trait, requests_that_are
from replaymesh.model.errors import ProtocolError
from replaymesh.protocol import messages as m
from replaymesh.protocol import wire
from replaymesh.protocol.calls import Call, FailureKind, unavailable
from replaymesh.protocol.connections import Connections
from replaymesh.protocol.reasons import Reason

MAX_FORWARDS = 16_384
MAX_PIECE_BYTES = 2 << 20
#: For one client and shard: enough to fill 400 Mbit/s with 150 ms of delay.
PIECES_AT_ONCE = 4
#: A call that takes longer than any wait on a shard gets notices, so that the client stays patient.
_NOTICE_SECONDS = m.PARK_SECONDS + 0.1
#: A shard that was silent may be back, so it is asked anyway, but not waited for.
_TROUBLED_SECONDS = 0.25
_KEEPALIVE_SECONDS = 1.0
_REVIEW_SECONDS = 0.05
_BULKY = requests_that_are(Trait.BULKY)

Reply = Callable[[Ticket, m.Answer, m.Payload], None]


@dataclasses.dataclass(slots=True, eq=False)
class _Forward:
    ticket: Ticket
    shard: int
    #: The forwarded request, and later the last Rest.
    call: Call
    number: int
    notice_at: float
    reserve: m.Reserve | None
    #: Room that is held for the request's payload, and for the piece that has been asked for.
    request_bytes: int
    promised_bytes: int
    #: Of the reply's payload: its size, and how much has been passed on.
    size_bytes: int = 0
    offset: int = 0
    #: Whether its shard was being skipped when last looked at.
    was_troubled: bool = False


class Relay:
    def __init__(
        self, connections: Connections, grants: Grants, room: ReplyRoom, reply: Reply
    ) -> None:
        #: The calls that are being passed on. Anyone may ask whether there are any.
        self.forwards: dict[_Forward, None] = {}
        self._connections, self._grants, self._room, self._reply = connections, grants, room, reply
        self._piece_bytes = min(MAX_PIECE_BYTES, room.max_bytes // (8 * PIECES_AT_ONCE))
        self._window_bytes = PIECES_AT_ONCE * self._piece_bytes
        #: Replies that wait for room for their next piece, and grants that wait for room here.
        self._pulling: deque[_Forward] = deque()
        self._granted: deque[tuple[_Forward, float]] = deque()
        self._pulled_at = self._review_at = 0.0

    def forward(
        self,
        ticket: Ticket,
        envelope: m.Forward,
        request: m.Request,
        payload: m.Payload,
        now: float,
    ) -> None:
        shard, size = envelope.shard, len(payload)
        if (lane := getattr(request, "lane", None)) is not None:
            self._grants.withdraw((lane, shard))
            if type(request) is m.Reserve and not (request.bytes or request.waits):
                self._ask_no_room(lane, shard)
        held = size if size > m.FREE_MESSAGE_BYTES else 0
        if shard >= len(self._connections.config.endpoints):
            return self._reply(ticket, unavailable("is not known to its relay"), b"")
        if len(self.forwards) >= MAX_FORWARDS or (held and not self._grants.hold(held)):
            return self._reply(ticket, unavailable("has a relay with too much to pass on"), b"")
        promised = 0
        if _may_bring_much(request) and self._room.fits_guess(ticket.client, self._window_bytes):
            self._room.guess(ticket.client, promised := self._piece_bytes)
        first_bytes = promised or m.FREE_MESSAGE_BYTES
        forwarded = m.Forwarded(hash(ticket.client) % m.NO_LIMIT, first_bytes, envelope.request)
        call = self._connections.post(shard, forwarded, payload)
        reserve = request if type(request) is m.Reserve else None
        is_troubled = bool(self._connections.trouble(shard))
        wait = _TROUBLED_SECONDS if is_troubled else _NOTICE_SECONDS
        forward = _Forward(ticket, shard, call, call.number, now + wait, reserve, held, promised)
        forward.was_troubled, self.forwards[forward] = is_troubled, None
        return self._connections.when_ended(call, functools.partial(self._take_reply, forward))

    def _ask_no_room(self, lane: int, shard: int) -> None:
        """The client has given up its request for room, whose grant may be on its way here."""
        for forward in self.forwards:
            if forward.reserve and (forward.reserve.lane, forward.shard) == (lane, shard):
                forward.reserve = replace(forward.reserve, bytes=0)

    def advance(self, now: float) -> bool:
        """Returns whether it should be called again very soon."""
        for _ in range(len(self._granted)):
            self._pass_grant(*self._granted.popleft())
        for _ in range(len(self._pulling)):
            self._pull(self._pulling.popleft())
        if now >= self._review_at:
            self._review_at = now + _REVIEW_SECONDS
            self._send_notices(now)
        # Nothing signals that a piece has left. Behind a slow link, the usual ticks are enough.
        return bool(self._pulling) and now < self._pulled_at + _REVIEW_SECONDS

    def _send_notices(self, now: float) -> None:
        for forward in self.forwards:
            trouble = self._connections.trouble(forward.shard)
            # At once, since the client has already waited as long as this shard has.
            is_news, forward.was_troubled = trouble and not forward.was_troubled, bool(trouble)
            if now < forward.notice_at and not is_news:
                continue
            forward.notice_at, ticket = now + m.PARK_SECONDS, forward.ticket
            if trouble:
                notice = Ticket(ticket.client, m.NOTICE, ticket.operation)
                self._reply(notice, unavailable(trouble), b"")
            else:
                self._reply(ticket, m.Progress(0), b"")

    # --- Answers ---

    def _release(self, forward: _Forward) -> None:
        if forward.request_bytes:
            self._grants.release(forward.request_bytes)
        if forward.promised_bytes:
            count = self._room.promise if forward.size_bytes else self._room.guess
            count(forward.ticket.client, -forward.promised_bytes)
        forward.request_bytes = forward.promised_bytes = 0

    def _end(self, forward: _Forward, answer: m.Answer, payload: m.Payload = b"") -> None:
        del self.forwards[forward]
        self._reply(forward.ticket, answer, payload)

    def _take_reply(self, forward: _Forward, call: Call) -> None:
        self._release(forward)
        answer, payload = call.answer, call.reply_payload
        if type(answer) is not m.Enclosed:
            self._end(forward, _as_loss(call))
        elif forward.reserve is not None:
            self._pass_grant(forward, self._connections.now() + m.PARK_SECONDS / 2)
        elif len(payload) >= answer.payload_bytes:
            self._end(forward, answer, payload)
        else:
            forward.size_bytes, forward.offset = answer.payload_bytes, len(payload)
            self._reply(forward.ticket, answer, payload)
            call.reply_payload = b""
            self._pull(forward)

    def _pass_grant(self, forward: _Forward, until: float) -> None:
        reserve, answer, now = forward.reserve, forward.call.answer, self._connections.now()
        assert reserve is not None
        try:
            reply = wire.decode_enclosed(answer.reply)
        except ProtocolError:  # the client finds that out too, and says so
            return self._end(forward, answer)
        needs_room = type(reply.answer) is m.Grant and reserve.bytes > m.FREE_MESSAGE_BYTES
        if not needs_room or self._grants.reserve(
            (reserve.lane, forward.shard), reserve.bytes, now
        ):
            return self._end(forward, answer)
        if now < until:
            return self._granted.append((forward, until))
        # A lane has one grant, so this gives the shard its room back.
        self._connections.post(forward.shard, m.Reserve(None, reserve.lane, 0, waits=False))
        reply.answer = m.Refused(Reason.BUSY)
        return self._end(forward, m.Enclosed(wire.encode_message(reply), 0))

    def _pull(self, forward: _Forward) -> None:
        client, now = forward.ticket.client, self._connections.now()
        if size := self._room.piece_bytes(client, self._piece_bytes, self._window_bytes):
            size, self._pulled_at = min(size, forward.size_bytes - forward.offset), now
            self._room.promise(client, size)
        elif now < forward.call.posted_at + _KEEPALIVE_SECONDS:
            return self._pulling.append(forward)
        rest = m.Rest(forward.number, forward.offset, size)
        forward.promised_bytes, forward.call = size, self._connections.post(forward.shard, rest)
        return self._connections.when_ended(
            forward.call, functools.partial(self._take_piece, forward)
        )

    def _take_piece(self, forward: _Forward, call: Call) -> None:
        self._release(forward)
        answer, piece, call.reply_payload = call.answer, call.reply_payload, b""
        if type(answer) is not m.Piece or answer.offset != forward.offset:
            return self._end(forward, _as_loss(call))
        forward.offset += len(piece)
        if forward.offset >= forward.size_bytes:
            return self._end(forward, answer, piece)
        if piece:
            self._reply(forward.ticket, answer, piece)
        return self._pull(forward)


def _may_bring_much(request: m.Request) -> bool:
    """Room is not set aside for a request that waits, since thousands may."""
    if type(request) is m.Fetch:
        return not request.waits and request.max_bytes > 0
    return type(request) in _BULKY


def _as_loss(call: Call) -> m.Failure:
    answer = call.answer
    if type(answer) is not m.Failure:
        return unavailable("has dropped a reply that its relay was passing on")
    if answer.kind == FailureKind.PROTOCOL.value:
        return unavailable("takes no requests from a relay: it may still be of release 0.1.0")
    return answer if call.is_lost() else unavailable(f"refuses its relay: {answer.message}")


def grant_key(lane: int, shard: int, own_ordinal: int) -> Hashable:
    """Under which a shard keeps the room for a request of that lane to that shard."""
    return lane if shard == own_ordinal else (lane, shard)
