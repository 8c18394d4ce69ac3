"""Sends a value that is too large for one shard to all of them, each its own chunks."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable

from replaymesh.model.errors import InvalidInput
from replaymesh.model.values import Manifest, ValueBytes
from replaymesh.protocol import messages as m
from replaymesh.protocol import reasons
from replaymesh.protocol.calls import Call, Wait
from replaymesh.protocol.reasons import Reason
from replaymesh.session.notices import Cause
from replaymesh.session.session import EXCHANGE_GRACE_SECONDS, Session

CHUNK_BYTES = 4 << 20
_CHUNKS_AT_ONCE = 8
_RETRY_SECONDS = 0.05
#: How often a shard hears that its room is still wanted.
KEEP_ALIVE_SECONDS = 2.5


class _Restart(Exception):
    """A shard has gone, or has lost what it was given."""


@dataclasses.dataclass(slots=True)
class _Sending:
    index: int
    chunk: m.Payload
    call: Call
    retry_at: float = 0.0


class Spreading:
    """One try, under one stamp. All methods need the session's lock."""

    def __init__(
        self,
        session: Session,
        request: m.Publish,
        replaces: int,
        value: ValueBytes,
        new_key: Callable[[], int],
        chunk_seconds: float = 0.0,
    ) -> None:
        """Each chunk that is stored starts the wait again, if `chunk_seconds` is given."""
        self._chunk_seconds = chunk_seconds
        self._session, self._request, self._value = session, request, value
        self._replaces, self._new_key = replaces, new_key
        self._chunk_bytes = min(CHUNK_BYTES, session.max_message_bytes // 4)
        self._count = -(-len(value) // self._chunk_bytes)
        self._shards = [shard for shard in session.reachable if shard < session.config.shards]
        self._held: list[int] = []
        self._sending: list[_Sending] = []
        self._begun = self._stored = 0
        self._held_at = session.now()
        self._trouble = ""

    def run(self, wait: Wait) -> Manifest | None:
        """None if it must be tried again."""
        wait.why = self._why
        try:
            if not (self._shards and self._fits(wait)):
                return None
            # In order, so that two publishers never each hold what the other waits for.
            for shard in self._shards:
                self._hold(shard, wait)
            self._send(wait)
            for shard, answer in self._ask(self._shards, wait).items():
                if answer not in (
                    m.Written(len(self._indices(shard))),
                    m.Refused(Reason.SUPERSEDED),
                ):
                    return None
            self._held = []
            return Manifest(len(self._value), self._chunk_bytes, self._shards)
        except _Restart:
            return None
        finally:
            for call in (sending.call for sending in self._sending):
                if isinstance(call.request, m.Reserve):  # no chunk will use the room
                    self._session.post(
                        call.shard, m.Reserve(None, call.request.lane, 0, waits=False)
                    )
            for shard in self._held:
                self._session.post(shard, m.HoldChunks(self._request.topic, self._request.stamp, 0))

    def check_room(self, wait: Wait) -> None:
        """Raises if it can never fit. It changes nothing."""
        if len(self._shards) == self._session.config.shards:
            with contextlib.suppress(_Restart):
                self._ask(self._shards, wait, only_checks=True)

    def _send(self, wait: Wait) -> None:
        def is_sent() -> bool:
            stored, has_finished = self._stored, self._advance()
            if self._chunk_seconds and self._stored > stored:
                wait.deadline = self._session.now() + self._chunk_seconds
            return has_finished

        self._session.wait(is_sent, wait, EXCHANGE_GRACE_SECONDS)

    def _why(self) -> str:
        sent = min(self._stored * self._chunk_bytes, len(self._value))
        progress = (
            f"{sent} of the {len(self._value)} bytes of topic {self._request.topic!r} are stored"
        )
        return f"{progress}: {self._trouble}" if self._trouble else progress

    def _indices(self, shard: int) -> range:
        return range(self._shards.index(shard), self._count, len(self._shards))

    def _hold_request(self, shard: int, only_checks: bool = False) -> m.HoldChunks:
        size = max(1, len(self._indices(shard)) * self._chunk_bytes)
        return m.HoldChunks(
            self._request.topic, self._request.stamp, size, self._replaces, only_checks
        )

    def _ask(self, shards: list[int], wait: Wait, only_checks: bool = False) -> dict[int, m.Answer]:
        calls = [self._session.post(s, self._hold_request(s, only_checks)) for s in shards]
        self._session.await_answers(calls, wait)
        return {call.shard: self._answer_of(call) for call in calls}

    def _answer_of(self, call: Call) -> m.Answer:
        answer = call.answer
        is_gone = isinstance(answer, m.Refused) and answer.reason in (
            Reason.LEAVING,
            Reason.CHANGED,
        )
        if is_gone or not call.succeeded():
            self._trouble = self._session.describe_trouble([call.shard])
            raise _Restart
        return answer  # type: ignore[no-any-return]

    def _fits(self, wait: Wait) -> bool:
        session, topic = self._session, self._request.topic
        try:
            answers = self._ask(self._shards, wait, only_checks=True).values()
        except InvalidInput:
            if len(self._shards) == session.config.shards:
                raise
            self._trouble = f"it needs all the shards, and {session.describe_trouble()}"
            return False
        for answer in answers:
            if isinstance(answer, m.Written) and answer.reason:
                session.notices.add(
                    Cause.TOPIC_REPLACED_IN_PLACE,
                    topic,
                    f"the shards have no room for two values of topic {topic!r}, so each publish"
                    " drops the last one first, and readers wait meanwhile. For both,"
                    f" {reasons.parse(answer.reason)[1]}",
                )
        session.issue_warnings()
        return True

    def _hold(self, shard: int, wait: Wait) -> None:
        self._held.append(shard)
        while isinstance(answer := self._ask([shard], wait)[shard], m.Refused):
            if answer.reason == Reason.SUPERSEDED:
                break
            self._trouble = f"shard {shard} has no room yet, as " + (
                "tables with whenFull: block fill its memory"
                if answer.reason == Reason.MEMORY
                else "earlier values are still being read or sent: more memory would hold them too"
            )
            self._session.time_left(wait)
            self._session.pause(_RETRY_SECONDS, wait, self._why)
            self._keep_alive()
        self._trouble = ""

    def _keep_alive(self) -> None:
        if self._session.now() >= self._held_at + KEEP_ALIVE_SECONDS:
            self._held_at = self._session.now()
            for shard in self._held:
                self._session.post(shard, self._hold_request(shard))

    def _advance(self) -> bool:
        self._keep_alive()
        for sending in list(self._sending):
            self._follow(sending)
        while len(self._sending) < _CHUNKS_AT_ONCE and self._begun < self._count:
            shard = self._shards[self._begun % len(self._shards)]
            # Read here, and so in order, since the value may come from an archive at a URL.
            begin = self._begun * self._chunk_bytes
            chunk = self._value.read(begin, begin + self._chunk_bytes)
            call = self._reserve(shard, self._new_key())
            self._sending.append(_Sending(self._begun, chunk, call))
            self._begun += 1
        return not self._sending

    def _reserve(self, shard: int, lane: int) -> Call:
        return self._session.post(shard, m.Reserve(None, lane, self._chunk_bytes))

    def _follow(self, sending: _Sending) -> None:
        session, call = self._session, sending.call
        if call.answer is None and not call.is_overdue:
            return
        answer = self._answer_of(call)
        assert isinstance(call.request, m.Reserve | m.PutChunk)
        lane = call.request.lane
        if isinstance(answer, m.Grant):
            put = m.PutChunk(self._request.topic, self._request.stamp, sending.index, lane)
            chunk = sending.chunk
            # The chunks share this machine's link, so each may take as long as all of them.
            sending.call = session.post(call.shard, put, chunk, len(chunk) * (_CHUNKS_AT_ONCE - 1))
        elif not isinstance(answer, m.Refused):
            self._sending.remove(sending)
            self._stored, self._trouble = self._stored + 1, ""
        elif session.now() >= sending.retry_at:
            self._trouble = f"shard {call.shard} cannot take more yet ({answer.reason})"
            sending.call, sending.retry_at = (
                self._reserve(call.shard, lane),
                session.now() + _RETRY_SECONDS,
            )
