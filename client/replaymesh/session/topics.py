"""Publishing to every shard, and reading from one, so that readers spread out."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from replaymesh.model.errors import InvalidInput, ProtocolError
from replaymesh.model.values import decode_value
from replaymesh.protocol import messages as m
from replaymesh.protocol import reasons
from replaymesh.protocol.calls import Call, Wait, Why
from replaymesh.protocol.reasons import Reason
from replaymesh.session.session import EXCHANGE_GRACE_SECONDS, Session

Download = tuple[m.TopicIs, m.Payload]

_RANGE_BYTES = 2 << 20
#: A shard that knows nothing of a topic may have just restarted, so this many are asked.
_SHARDS_ASKED = 3


@dataclasses.dataclass(frozen=True, eq=False)
class Message:
    """A value that was published under a topic."""

    version: int
    value: Any = dataclasses.field(repr=False)
    _stamp: int = dataclasses.field(default=0, repr=False)


def message_in(download: Download) -> Message:
    about, value = download
    return Message(about.version, decode_value(value), about.stamp)


def check_topic(topic: object) -> None:
    if not isinstance(topic, str) or not 0 < len(topic) <= 256 or not topic.isprintable():
        raise InvalidInput(f"a topic is named by 1 to 256 printable characters, got {topic!r}")


def stamp_of(after: Message | None) -> int:
    if after is not None and not isinstance(after, Message):
        raise InvalidInput(f"after must be None or a message from fetch or poll, got {after!r}")
    return 0 if after is None else after._stamp


def _is_worth_repeating(refusal: str, is_taken_elsewhere: bool) -> bool:
    reason = reasons.parse(refusal)[0]
    return reason is Reason.BUSY or (reason is not Reason.LEAVING and not is_taken_elsewhere)


@dataclasses.dataclass
class _Publishing:
    """One thread's `publish`, and those of the signal handlers that interrupt it."""

    thread: int
    requests: list[m.Publish] = dataclasses.field(default_factory=list)


class TopicClient:
    """All methods need the session's lock."""

    def __init__(
        self, session: Session, new_key: Callable[[], int], unix_time: Callable[[], float]
    ):
        self._session, self._new_key, self._unix_time = session, new_key, unix_time
        self._home = new_key()
        self._publishing: dict[str, _Publishing] = {}
        #: What this client published last, for a lone shard that restarts with no storage.
        self._published: dict[str, tuple[m.Publish, bytes]] = {}
        session.on_restart(self._publish_again)

    def publish(self, topic: str, value: bytes, version: int | None, wait: Wait) -> int:
        # One thread at a time, so that two never count the same version. A signal handler cannot
        # wait for the call that it has interrupted, so those two take account of each other.
        mine = _Publishing(threading.get_ident())
        self._session.wait(lambda: self._publishing.get(topic, mine).thread == mine.thread, wait)
        publishing = self._publishing.setdefault(topic, mine)
        try:
            request = self._next_publish(topic, version, wait)
            publishing.requests.append(request)
            while not self._deliver(request, value, wait):
                self._session.time_left(wait)
        finally:
            if publishing is mine:
                del self._publishing[topic]
                self._session.notify()
        may_be_forgotten = (
            len(self._session.config.endpoints) == 1 and self._session.channel.can_fail
        )
        if may_be_forgotten and request is publishing.requests[-1]:
            self._published[topic] = (request, value)
        return request.version

    def _next_publish(self, topic: str, version: int | None, wait: Wait) -> m.Publish:
        calls = self._session.ask_reachable(m.Fetch(topic, m.NO_LIMIT, 0), wait).values()
        known = [call.answer for call in calls] + self._publishing[topic].requests
        if topic in self._published:
            known.append(self._published[topic][0])
        last = max(known, key=lambda each: each.stamp)
        if version is None:
            version = last.version + 1
        # The clock keeps stamps rising even if every shard has forgotten the last one.
        # The low bits tell apart publishers that are at work at the same moment.
        moment = max(last.stamp >> 8, int(self._unix_time() * 1e6)) + 1
        stamp = moment << 8 | self._new_key() & 0xFF
        return m.Publish(topic, stamp, version, max(version, last.highest_version), self._new_key())

    def _deliver(self, request: m.Publish, value: bytes, wait: Wait) -> bool:
        """Whether any shard took it. Those that are down get it from the others later."""
        session = self._session
        session.wait(lambda: any(s < session.config.shards for s in session.reachable), wait)
        shards, refusal, is_taken = session.reachable, "", False
        while shards:
            calls: list[Call] = []
            ready = shards
            if len(value) > m.FREE_MESSAGE_BYTES or refusal:
                calls = [session.post(s, m.Reserve(None, request.lane, len(value))) for s in shards]
                session.await_answers(calls, wait)
                ready = [c.shard for c in calls if c.succeeded() and isinstance(c.answer, m.Grant)]
            # The copies share this machine's link, so each may take as long as all of them.
            calls += [session.post(s, request, value, len(value) * (len(ready) - 1)) for s in ready]
            session.await_answers(calls, wait)
            answers = {call.shard: call.answer for call in calls if call.succeeded()}
            is_taken = is_taken or m.Done() in answers.values()
            refused = {s: a.reason for s, a in answers.items() if isinstance(a, m.Refused)}
            shards = [
                shard for shard, text in refused.items() if _is_worth_repeating(text, is_taken)
            ]
            if shards:
                refusal = f"shard {shards[0]} cannot take the value yet ({refused[shards[0]]})"
                wait.why = refusal.__str__
                session.time_left(wait)
        return is_taken

    def _publish_again(self, shard: int) -> None:
        for request, value in self._published.values():
            self._session.post(shard, request, value)

    def read(self, topic: str, after: int, waits: bool, wait: Wait) -> Download | None:
        """Ask once."""
        session = self._session
        session.advance()
        for attempt in range(min(_SHARDS_ASKED, len(session.config.endpoints))):
            if not session.reachable:
                return None
            shard = session.reachable[self._home % len(session.reachable)]
            first = m.Fetch(topic, after, _RANGE_BYTES, waits and attempt == 0)
            call = self._ask(shard, first, wait)
            if call.succeeded() and call.answer.stamp > after:
                if download := self._download(call, first, wait):
                    return download
            elif call.succeeded() and call.answer.stamp == after > 0:
                return None
            self._home += 1
        return None

    def _download(self, call: Call, first: m.Fetch, wait: Wait) -> Download | None:
        """In ranges, each of which shows that the shard is alive however many others read too."""
        about, received = call.answer, 0
        if len(call.reply_payload) == about.bytes:
            return about, call.reply_payload
        if about.bytes > self._session.max_message_bytes:
            raise ProtocolError(f"topic {first.topic!r} is said to have {about.bytes} bytes")
        value = np.empty(about.bytes, np.uint8).data

        def why() -> str:
            return f"{received} of the {about.bytes} bytes of topic {first.topic!r} have arrived"

        while (
            call.succeeded()
            and call.answer == about
            and 0 < len(call.reply_payload) <= about.bytes - received
        ):
            value[received : received + len(call.reply_payload)] = call.reply_payload
            received += len(call.reply_payload)
            if received == about.bytes:
                return about, value
            rest = m.Fetch(first.topic, first.after, _RANGE_BYTES, False, about.stamp, received)
            call = self._ask(call.shard, rest, wait, why)
        return None

    def _ask(self, shard: int, fetch: m.Fetch, wait: Wait, why: Why | None = None) -> Call:
        session = self._session
        call = session.post(shard, fetch, b"", _RANGE_BYTES)
        # A frozen shard must not hold up an actor that only polls, even if there is no other.
        session.wait(
            lambda: session.have_ended([call]) or (call.is_overdue and not fetch.offset),
            wait,
            grace=0.0 if fetch.waits else EXCHANGE_GRACE_SECONDS,
            why=why,
        )
        return call

    def fetch(self, topic: str, after: int, wait: Wait) -> Download:
        session = self._session

        def why() -> str:
            if not session.reachable:
                return session.describe_trouble()
            return f"nothing {'new ' if after else ''}has been published under topic {topic!r}"

        wait.why = why
        # However short the timeout, ask once without waiting.
        waits = wait.deadline > session.now() + EXCHANGE_GRACE_SECONDS
        while (download := self.read(topic, after, waits, wait)) is None:
            session.time_left(wait)
            session.wait(lambda: session.reachable, wait)
            waits = True
        return download
