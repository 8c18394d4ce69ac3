"""Topic values that this shard fetches from another, so that their publisher sends them once."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from replaymesh.engine.grants import Grants
from replaymesh.engine.reply_gate import Ticket
from replaymesh.engine.topics import Topics
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Call
from replaymesh.protocol.connections import Connections
from replaymesh.protocol.reasons import Reason


@dataclasses.dataclass(slots=True)
class _Copy:
    request: m.Copy
    #: Those who wait for it, and until when.
    tickets: list[tuple[Ticket, float]]
    #: None until there is room for the value.
    call: Call | None = None


class Copies:
    def __init__(
        self,
        topics: Topics,
        connections: Connections,
        grants: Grants,
        publish: Callable[[Ticket | None, m.Publish, m.Payload, float], None],
        reply: Callable[[Ticket, m.Answer], None],
    ) -> None:
        #: By topic and stamp. Anyone may ask whether there are any.
        self.under_way: dict[tuple[str, int], _Copy] = {}
        self._topics, self._connections, self._grants = topics, connections, grants
        self._publish, self._reply = publish, reply

    def begin(self, ticket: Ticket, request: m.Copy, now: float) -> None:
        copy = self.under_way.setdefault((request.topic, request.stamp), _Copy(request, []))
        copy.tickets.append((ticket, now + m.PARK_SECONDS))
        self.advance(now)

    def advance(self, now: float) -> None:
        for key, copy in list(self.under_way.items()):
            if self._has_ended(copy, now):
                del self.under_way[key]
                self._grants.withdraw(key)
                continue
            while copy.tickets and copy.tickets[0][1] <= now:
                self._reply(copy.tickets.pop(0)[0], m.Refused(Reason.BUSY))

    def _has_ended(self, copy: _Copy, now: float) -> bool:
        request, call = copy.request, copy.call
        key, tickets = (request.topic, request.stamp), [ticket for ticket, _ in copy.tickets]
        value: m.Payload = b""
        if call is None and self._topics[request.topic].stamp >= request.stamp:
            publish = m.Publish(request.topic, request.stamp, 0, 0)  # it replaces nothing
        elif call is None and request.bytes <= self._grants.max_bytes:
            if self._grants.reserve(key, request.bytes, now):
                fetch = m.Fetch(request.topic, request.stamp - 1, request.bytes)
                copy.call = self._connections.post(request.source, fetch, b"", request.bytes)
            return copy.call is None and not tickets
        elif call and call.answer is None and not call.is_overdue:
            self._grants.renew(key, now)
            return False
        elif call and _is_whole(about := call.answer, value := call.reply_payload, request):
            publish = m.Publish(request.topic, about.stamp, about.version, about.highest_version)
        else:
            for ticket in tickets:
                self._reply(ticket, m.Refused(Reason.CHANGED))
            return True
        if not tickets:
            self._publish(None, publish, value, now)
        for ticket in tickets:
            self._publish(ticket, publish, value, now)
        return True


def _is_whole(about: object, value: m.Payload, request: m.Copy) -> bool:
    """Whether the source has given that value, or all of a later one."""
    return type(about) is m.TopicIs and about.stamp >= request.stamp and about.bytes == len(value)
