"""Replies that wait for their spilled values to be read. The shard goes on with other requests."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from replaymesh.engine.decide import draws, removals
from replaymesh.engine.enclosures import owner
from replaymesh.engine.engine import Engine, table_removed
from replaymesh.engine.machine import run
from replaymesh.engine.part import TablePart
from replaymesh.engine.reply_gate import Ticket
from replaymesh.engine.reply_room import ReplyRoom
from replaymesh.engine.volume import Unread
from replaymesh.protocol import messages as m
from replaymesh.protocol.reasons import Reason


@dataclasses.dataclass(slots=True, eq=False)
class _Pending:
    ticket: Ticket
    part: TablePart
    request: m.Draw | m.Get | m.Scan
    request_payload: m.Payload
    unread: Unread
    notice_at: float
    #: A read that has stalled cannot be called off, so its room stays taken.
    is_answered: bool = False


class VolumeReads:
    def __init__(self, engine: Engine, room: ReplyRoom, notify: Callable[[Ticket], None]) -> None:
        """`notify` tells a client that its call is still being worked on."""
        #: Anyone may ask whether there are any.
        self.pending: list[_Pending] = []
        self._engine, self._state, self._room, self._notify = engine, engine.state, room, notify
        self._bytes = 0

    def has_room(self) -> bool:
        """A slow disk must not take up the room that other tables need for their replies."""
        return self._bytes < self._room.max_bytes // 4

    def begin_new(self, now: float) -> None:
        """Take over the replies that the engine has made with holes."""
        volume = self._state.volume
        assert volume is not None
        while self._engine.unread:
            ticket, request, payload, unread = self._engine.unread.pop()
            part, notice_at = self._state.parts[request.table], now + m.PARK_SECONDS
            self.pending.append(_Pending(ticket, part, request, payload, unread, notice_at))
            self._count(self.pending[-1], len(unread.reading.message))
            volume.read(unread.reading)

    def _count(self, pending: _Pending, size_bytes: int) -> None:
        self._bytes += size_bytes
        self._room.keep(owner(pending.ticket.client), size_bytes)

    def advance(self, now: float) -> None:
        """Leaves the replies that are ready with the engine."""
        for pending in list(self.pending):
            reading = pending.unread.reading
            if not pending.is_answered and not self._has_table(pending):
                pending.is_answered = True
                self._engine.answer(pending.ticket, None, table_removed(reading.table))
            if reading.is_done:
                self.pending.remove(pending)
                self._count(pending, -len(reading.message))
                if self._has_table(pending):
                    self._finish(pending, now)
            elif now >= pending.notice_at and not pending.is_answered:
                pending.notice_at = now + m.PARK_SECONDS
                if problem := self._state.read_problem(reading.table):
                    self._fail(pending, problem, now)
                else:
                    self._notify(pending.ticket)

    def _has_table(self, pending: _Pending) -> bool:
        return self._state.parts.get(pending.request.table) is pending.part

    def _finish(self, pending: _Pending, now: float) -> None:
        ticket, request, reading = pending.ticket, pending.request, pending.unread.reading
        part = pending.part
        if reading.damaged:
            run(self._state, removals.drop_damaged(part, reading.damaged), now)
        if pending.is_answered:
            return
        if reading.error:
            self._fail(pending, reading.error, now)
        elif not reading.damaged:
            self._engine.answer(ticket, part, pending.unread.answer, reading.message)
        elif isinstance(request, m.Draw):
            self._refuse(pending, request, Reason.CHANGED, now)
        else:
            self._engine.handle(ticket, request, pending.request_payload, now)

    def _fail(self, pending: _Pending, problem: str, now: float) -> None:
        pending.is_answered, request = True, pending.request
        if isinstance(request, m.Draw):
            self._refuse(pending, request, Reason.STORAGE.because(problem), now)
        else:
            failure = m.Failure(
                "internal", f"shard {self._state.ordinal} gives no items: {problem}"
            )
            self._engine.answer(pending.ticket, None, failure)

    def _refuse(self, pending: _Pending, draw: m.Draw, reason: str, now: float) -> None:
        state, answer = self._state, pending.unread.answer
        assert isinstance(answer, m.Drawn)
        part = pending.part
        refund = m.Refund(draw.table, answer.count or draw.count, draw.charge, draw.lease)
        run(state, draws.refund(state, part, refund), now)
        self._engine.answer(pending.ticket, part, m.Refused(reason))
