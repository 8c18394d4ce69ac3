"""When a reply may leave: not before the journal has what it promises."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Hashable
from typing import Protocol

import msgspec

from replaymesh.engine.entry import Journal
from replaymesh.engine.requests import Trait, requests_that_are
from replaymesh.protocol import messages as m

_DURABLE = requests_that_are(Trait.DURABLE)


class Ticket(msgspec.Struct, frozen=True):
    """Where a reply goes."""

    client: Hashable
    call: int
    operation: type


class Outlet(Protocol):
    """The host's way of sending replies."""

    def send(self, ticket: Ticket, reply: m.Reply, payload: m.Payload) -> None:
        """Never waits."""

    def unsent_bytes(self) -> int:
        """At least the bytes that have been handed to `send` and have not left. It is cheap."""

    def unsent_by_client(self) -> Counter[Hashable]:
        """The same, up to date and for each client."""


class ReplyGate:
    def __init__(
        self, send: Callable[[Ticket, m.Reply, m.Payload], None], journal: Journal | None
    ) -> None:
        self._send, self._journal = send, journal
        #: Replies that wait for the journal, oldest first, with when each was made.
        self._held: deque[tuple[Ticket, m.Reply, m.Payload, float]] = deque()

    def send(self, replies: list[tuple[Ticket | None, m.Reply, m.Payload]], now: float) -> None:
        """Flush the journal, and send whatever may leave: these replies, and held ones."""
        journal, send = self._journal, self._send
        is_flushed = journal is None or journal.flush()
        while self._held and (is_flushed or now >= self._held[0][3] + m.PARK_SECONDS):
            ticket, reply, payload, _ = self._held.popleft()
            if not is_flushed:
                # Silence would look like a dead shard. The client asks again, and can say why.
                why = f"cannot write to its storage: {journal and journal.problem}"
                reply, payload = m.Reply(0, reply.incarnation, m.Failure("unavailable", why)), b""
            send(ticket, reply, payload)
        for to, reply, payload in replies:
            if to is None:
                continue
            if is_flushed or not _promises_a_change(to, reply):
                send(to, reply, payload)
            else:
                self._held.append((to, reply, payload, now))


def _promises_a_change(ticket: Ticket, reply: m.Reply) -> bool:
    return ticket.operation in _DURABLE and not isinstance(reply.answer, m.Refused | m.Failure)
