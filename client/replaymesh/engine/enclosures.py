"""Replies to requests that a relay has passed on. Each is enclosed, and a large one goes in pieces.

The relay asks for each piece when it has room. Until then the payload is kept here, and counts as
unsent, just as if the client were reading it slowly on a connection of its own.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple

from replaymesh.engine.reply_gate import Outlet, Ticket
from replaymesh.engine.reply_room import ReplyRoom
from replaymesh.protocol import messages as m
from replaymesh.protocol import wire
from replaymesh.protocol.reasons import Reason

#: A relay that has no room still asks every second.
_KEEP_SECONDS = 5.0


class RelayedClient(NamedTuple):
    """Stands for the client in the ticket of a forwarded request."""

    relay: Hashable
    key: int
    first_bytes: int


def owner(client: Hashable) -> Hashable:
    """Whom a reply to a ticket's client counts against."""
    return client[:2] if type(client) is RelayedClient else client


@dataclasses.dataclass(slots=True)
class _Kept:
    client: Hashable
    payload: memoryview
    #: 0 for a topic's value, which is held anyway.
    counted_bytes: int
    is_wanted: bool = True


class Enclosures:
    """All of a shard's replies leave through it."""

    def __init__(self, outlet: Outlet, room: ReplyRoom) -> None:
        self._outlet, self._room = outlet, room
        #: By relay and call.
        self._kept: dict[tuple[Hashable, int], _Kept] = {}
        self._sweep_at = 0.0

    def send(self, ticket: Ticket, reply: m.Reply, payload: m.Payload) -> None:
        reply.revision, client = m.REVISION, ticket.client
        if type(client) is not RelayedClient:
            return self._outlet.send(ticket, reply, payload)
        enclosed = m.Enclosed(wire.encode_message(reply), len(payload))
        if len(payload) > client.first_bytes:
            self._drop((client.relay, ticket.call))
            size = 0 if ticket.operation is m.Fetch else len(payload)
            whole = payload if isinstance(payload, memoryview) else memoryview(payload)
            self._kept[client.relay, ticket.call] = _Kept(owner(client), whole, size)
            self._room.keep(owner(client), size)
            payload = whole[: client.first_bytes]
        outer = m.Reply(reply.epoch, reply.incarnation, enclosed, None, m.REVISION)
        return self._outlet.send(Ticket(client.relay, ticket.call, m.Forwarded), outer, payload)

    def notify(self, ticket: Ticket, notice: m.Reply) -> None:
        """Say that a call is still being worked on. A relay tells its client so itself."""
        notice.revision, client = m.REVISION, ticket.client
        to = client.relay if type(client) is RelayedClient else client
        self._outlet.send(Ticket(to, ticket.call, ticket.operation), notice, b"")

    def piece(self, relay: Hashable, rest: m.Rest) -> tuple[m.Answer, m.Payload]:
        if (kept := self._kept.get((relay, rest.call))) is None:
            return m.Refused(Reason.EXPIRED), b""
        kept.is_wanted, end = True, rest.offset + rest.max_bytes
        if end >= len(kept.payload):
            self._drop((relay, rest.call))
        return m.Piece(rest.offset), kept.payload[rest.offset : end]

    def expire(self, now: float) -> None:
        if now >= self._sweep_at:
            self._sweep_at = now + _KEEP_SECONDS
            for key, kept in list(self._kept.items()):
                if not kept.is_wanted:
                    self._drop(key)
                kept.is_wanted = False

    def _drop(self, key: tuple[Hashable, int]) -> None:
        if kept := self._kept.pop(key, None):
            self._room.keep(kept.client, -kept.counted_bytes)
