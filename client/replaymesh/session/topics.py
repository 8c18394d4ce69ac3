"""Publishing to every shard, and reading from one, so that readers spread out.

A large value is sent to one shard, and the others copy it from there. One that is too large for
that is spread over them in chunks, and its manifest is then published like a small value.
"""

from __future__ import annotations

import dataclasses
import math
import threading
from collections.abc import Callable
from typing import Any

from replaymesh.model.errors import InvalidInput, Timeout
from replaymesh.model.unpacking import Unpacking
from replaymesh.model.values import ValueBytes, decode_value, encode_manifest, manifest_in
from replaymesh.protocol import messages as m
from replaymesh.protocol import reasons
from replaymesh.protocol.calls import Call, Wait
from replaymesh.protocol.reasons import Reason
from replaymesh.session import suspension
from replaymesh.session.download import Download
from replaymesh.session.gathering import Gathering, Unavailable
from replaymesh.session.notices import Cause
from replaymesh.session.session import EXCHANGE_GRACE_SECONDS, Session
from replaymesh.session.spreading import CHUNK_BYTES, Spreading

Encoded = tuple[m.TopicIs, m.Payload | Unpacking]

_COPIED_BYTES = 128 << 10
#: A larger value from an archive is spread even if a shard would take it whole, to bound memory.
RESTORED_WHOLE_BYTES = 64 << 20
_RETRY_SECONDS, _UNREADABLE_RETRY_SECONDS = 0.05, 0.25
_UNREADABLE_LOG_SECONDS = 10.0
#: At most. A pause ends only at one of the session's checks, so this spans several.
_BACKOFF_SECONDS = 0.2
#: A shard that knows nothing of a topic may have just restarted, so this many are asked.
_SHARDS_ASKED = 3


@dataclasses.dataclass(frozen=True, eq=False)
class Message:
    """A value that was published under a topic."""

    version: int
    value: Any = dataclasses.field(repr=False)
    _stamp: int = dataclasses.field(default=0, repr=False)


def message_in(encoded: Encoded, into: Any = None) -> Message:
    about, value = encoded
    if into is not None and not isinstance(value, Unpacking):
        value = Unpacking.of_whole(value, into)
    built = value.finish() if isinstance(value, Unpacking) else decode_value(value)
    return Message(about.version, built, about.stamp)


def check_topic(topic: object) -> None:
    if not isinstance(topic, str) or not 0 < len(topic) <= 256 or not topic.isprintable():
        raise InvalidInput(f"a topic is named by 1 to 256 printable characters, got {topic!r}")


def stamp_of(after: Message | None) -> int:
    if after is not None and not isinstance(after, Message):
        raise InvalidInput(f"after must be None or a message from fetch or poll, got {after!r}")
    return 0 if after is None else after._stamp


def _refusals(calls: list[Call]) -> dict[int, str]:
    """By shard. Raises if an answer is an error."""
    return {
        c.shard: c.answer.reason for c in calls if c.succeeded() and type(c.answer) is m.Refused
    }


def _is_worth_repeating(refusal: str, is_taken_elsewhere: bool) -> bool:
    reason = reasons.parse(refusal)[0]
    return reason is Reason.BUSY or (reason is not Reason.LEAVING and not is_taken_elsewhere)


@dataclasses.dataclass
class _Publishing:
    """One `publish`, and those that cannot wait for it."""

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
        self._published: dict[str, tuple[m.Publish, m.Payload]] = {}
        #: By topic: a download that ran out of time or of shards, for the next read to finish.
        self._unfinished: dict[str, Download] = {}
        #: By topic: why its latest value could not be gathered at the last try.
        self._unreadable: dict[str, str] = {}
        session.on_restart(self._publish_again)

    def publish(self, topic: str, encoded: ValueBytes, version: int | None, wait: Wait) -> int:
        request, value, is_latest = self._publish_in_turn(
            topic, wait, lambda: self._publish(topic, encoded, version, wait)
        )
        may_be_forgotten = (
            len(self._session.config.endpoints) == 1 and self._session.channel.can_fail
        )
        if may_be_forgotten and is_latest:
            self._published[topic] = (request, value)
        elif is_latest:
            self._published.pop(topic, None)
        return request.version

    def restore(self, topic: str, encoded: ValueBytes, version: int, timeout: float | None) -> None:
        """As `publish`, in bounded memory. `timeout` is for each chunk."""
        wait, limits = self._session.begin_wait(timeout), (RESTORED_WHOLE_BYTES, timeout or 0.0)
        self._publish_in_turn(
            topic, wait, lambda: self._publish(topic, encoded, version, wait, *limits)
        )

    def check_room(self, topic: str, encoded: ValueBytes, wait: Wait) -> None:
        """Raises if the value is too large for the shards. It changes nothing."""
        session = self._session
        if len(encoded) <= min(CHUNK_BYTES, session.max_message_bytes):
            return
        last = self._latest(topic, wait).stamp
        if self._can_spread():
            request = m.Publish(topic, m.NO_LIMIT, 0, 0)
            Spreading(session, request, last, encoded, self._new_key).check_room(wait)
        elif len(encoded) > session.max_message_bytes:
            raise InvalidInput(
                f"topic {topic!r} has {len(encoded)} bytes, and shards of release 0.1.0 with this"
                f" memory take at most {session.max_message_bytes}"
            )

    def _can_spread(self) -> bool:
        """Unless a shard has answered as release 0.1.0. A lost connection also has no revision."""
        links = [self._session.links[shard] for shard in self._session.reachable]
        return all(link.revision or link.answerer is None for link in links)

    def _publish_in_turn(
        self, topic: str, wait: Wait, send: Callable[[], tuple[m.Publish, m.Payload]]
    ) -> tuple[m.Publish, m.Payload, bool]:
        """With whether no later publish of this client's has begun."""
        # One at a time, so that two never count the same version. A call that holds up the earlier
        # one cannot wait for it, so those two take account of each other.
        mine, earlier = _Publishing(threading.get_ident()), self._publishing.get(topic)
        if earlier and not suspension.holds_up_any([earlier.thread]):
            self._session.wait(
                lambda: topic not in self._publishing,
                wait,
                why=lambda: f"this client is still publishing an earlier value of topic {topic!r}",
            )
        publishing = self._publishing.setdefault(topic, mine)
        try:
            request, value = send()
        finally:
            if publishing is mine:
                del self._publishing[topic]
                self._session.notify()
        return request, value, request is publishing.requests[-1]

    def _publish(
        self,
        topic: str,
        encoded: ValueBytes,
        version: int | None,
        wait: Wait,
        whole_bytes: int = m.NO_LIMIT,
        chunk_seconds: float = 0.0,
    ) -> tuple[m.Publish, m.Payload]:
        session = self._session
        request, replaces = self._next_publish(topic, version, wait)
        can_spread = self._can_spread()
        if len(encoded) <= min(whole_bytes, session.max_message_bytes) or not can_spread:
            try:
                return self._publish_whole(request, encoded.read(0, len(encoded)), wait)
            except InvalidInput:
                if len(encoded) < _COPIED_BYTES or not can_spread:
                    raise
            request, replaces = self._next_publish(topic, request.version, wait)
        while not (
            manifest := Spreading(
                session, request, replaces, encoded, self._new_key, chunk_seconds
            ).run(wait)
        ):
            session.time_left(wait)
            session.pause(_UNREADABLE_RETRY_SECONDS, wait, wait.why)
            request, replaces = self._next_publish(topic, request.version, wait)
        return self._publish_whole(request, encode_manifest(manifest), wait)

    def _publish_whole(
        self, request: m.Publish, value: m.Payload, wait: Wait
    ) -> tuple[m.Publish, m.Payload]:
        while not self._deliver(request, value, wait):
            self._session.time_left(wait)
        return request, value

    def _next_publish(self, topic: str, version: int | None, wait: Wait) -> tuple[m.Publish, int]:
        """With the latest stamp that the shards have."""
        calls = self._session.ask_reachable(m.Fetch(topic, m.NO_LIMIT, 0), wait).values()
        known = [call.answer for call in calls] + self._publishing[topic].requests
        if topic in self._published:
            known.append(self._published[topic][0])
        last = max(known, key=lambda each: each.stamp)
        if version is None:
            version = last.version + 1
        if version > m.MAX_VERSION:
            raise InvalidInput(
                f"topic {topic!r} has the highest version there is: give a lower one"
            )
        # The clock keeps stamps rising even if every shard has forgotten the last one.
        # The low bits tell apart publishers that are at work at the same moment.
        moment = max(last.stamp >> 8, int(self._unix_time() * 1e6)) + 1
        stamp = moment << 8 | self._new_key() & 0xFF
        request = m.Publish(
            topic, stamp, version, max(version, last.highest_version), self._new_key()
        )
        self._publishing[topic].requests.append(request)
        return request, max(call.answer.stamp for call in calls)

    def _deliver(self, request: m.Publish, value: m.Payload, wait: Wait) -> bool:
        """Whether any shard took it. Those that are down get it from the others later."""
        session = self._session
        session.wait(lambda: any(s < session.config.shards for s in session.reachable), wait)

        def why() -> str:
            if session.is_link_slow():
                return f"the {len(value)} bytes of topic {request.topic!r} are still on their way"
            return session.describe_trouble()

        wait.why = why
        shards = session.reachable
        able = [s for s in shards if s < session.config.shards and session.revision(s)]
        if len(value) >= _COPIED_BYTES and able and len(shards) > 1:
            source = able[self._home % len(able)]
            shards = [shard for shard in shards if shard != source]
            if self._upload([source], request, value, wait, may_skip=True):
                copy = m.Copy(request.topic, request.stamp, len(value), source)
                self._upload(self._copy(shards, copy, wait), request, value, wait, may_skip=True)
                return True
            self._home += 1
            shards = session.reachable
        return self._upload(shards, request, value, wait, may_skip=False)

    def _copy(self, shards: list[int], copy: m.Copy, wait: Wait) -> list[int]:
        """Have these shards fetch the value from another. Returns those that cannot."""
        session = self._session
        unable = [shard for shard in shards if not session.revision(shard)]
        shards = [shard for shard in shards if shard not in unable]
        while shards:
            calls = [session.post(shard, copy, b"", copy.bytes) for shard in shards]
            session.await_answers(calls, wait)
            refused = _refusals(calls)
            unable += [shard for shard, text in refused.items() if text == Reason.CHANGED]
            if shards := [shard for shard, text in refused.items() if text == Reason.BUSY]:
                session.time_left(wait)
        return [shard for shard in unable if shard in session.reachable]

    def _upload(
        self, shards: list[int], request: m.Publish, value: m.Payload, wait: Wait, may_skip: bool
    ) -> bool:
        """Whether any took it. With `may_skip`, one that cannot log it is not waited for."""
        session, refusal, is_taken = self._session, "", False
        while shards:
            calls: list[Call] = []
            # Two shards that relay for each other can each hold the room that the other needs,
            # so those that have refused are asked in turn.
            ready, later = (shards[:1], shards[1:]) if refusal else (shards, [])
            if len(value) > m.FREE_MESSAGE_BYTES or refusal:
                calls = [session.post(s, m.Reserve(None, request.lane, len(value))) for s in ready]
                session.await_answers(calls, wait)
                ready = [c.shard for c in calls if c.succeeded() and isinstance(c.answer, m.Grant)]
            # The copies share this machine's link, so each may take as long as all of them.
            calls += [session.post(s, request, value, len(value) * (len(ready) - 1)) for s in ready]
            session.await_answers(calls, wait)
            refused = _refusals(calls)
            is_taken = is_taken or any(call.answer == m.Done() for call in calls)
            shards = [
                s for s, text in refused.items() if _is_worth_repeating(text, is_taken or may_skip)
            ]
            if shards:
                refusal = f"shard {shards[0]} cannot take the value yet ({refused[shards[0]]})"
                wait.why = refusal.__str__
                session.time_left(wait)
                # At random, or two publishers that hold each other's room stay in step.
                session.pause(_BACKOFF_SECONDS * (self._new_key() & 0xFF) / 0xFF, wait, wait.why)
            shards = later + shards
        return is_taken

    def _publish_again(self, shard: int) -> None:
        for request, value in self._published.values():
            self._session.post(shard, request, value)

    def _latest(self, topic: str, wait: Wait) -> m.TopicIs:
        calls = self._session.ask_reachable(m.Fetch(topic, m.NO_LIMIT, 0), wait).values()
        last: m.TopicIs = max((call.answer for call in calls), key=lambda about: about.stamp)
        return last

    def version(self, topic: str, wait: Wait) -> int | None:
        last = self._latest(topic, wait)
        return last.version if last.stamp else None

    def poll(self, topic: str, after: int, wait: Wait) -> Encoded | None:
        encoded = self._try(topic, after, False, wait, None, [])
        if why := self._unreadable.get(topic):
            self._session.notices.add(
                Cause.TOPIC_UNREADABLE, topic, f"poll gives nothing, as {why}"
            )
            self._session.issue_warnings()
        return encoded

    def _try(
        self, topic: str, after: int, waits: bool, wait: Wait, into: Any, mixed: list[int]
    ) -> Encoded | None:
        """Ask once. `mixed` gains the version of which `into` has been given only a part."""
        self._session.advance()
        self._unreadable.pop(topic, None)
        download = self._unfinished.pop(topic, None)
        if download is None or (download.after, download.only_start) != (after, into is not None):
            download = Download(self._session, topic, after, only_start=into is not None)
        try:
            found = self._read(download, waits, wait)
        finally:
            if download.is_worth_resuming() and not download.is_complete():
                download.pause()
                self._unfinished[topic] = download
        if found is None:
            return None
        about, start = found
        manifest = manifest_in(start)
        if manifest is None and len(start) == about.bytes:
            return found
        gathering = Gathering(
            self._session, topic, about, manifest or download.shard, self._new_key()
        )
        try:
            return about, gathering.run(b"" if manifest else start, into, wait)
        except Unavailable as error:
            self._unreadable[topic] = str(error)
        finally:
            mixed += [about.version] * gathering.has_written
        # A shard that has a later value has dropped its chunks of this one.
        if self._is_replaced(topic, about, wait):
            self._unreadable[topic] = ""
            self._home += 1
        return None

    def _is_replaced(self, topic: str, about: m.TopicIs, wait: Wait) -> bool:
        """It waits for no shard to return, since `poll` has no timeout."""
        session, request = self._session, m.Fetch(topic, m.NO_LIMIT, 0)
        calls = [session.post(shard, request) for shard in session.reachable]
        session.await_answers(calls, wait)
        return any(call.succeeded() and call.answer.stamp > about.stamp for call in calls)

    def _read(
        self, download: Download, waits: bool, wait: Wait
    ) -> tuple[m.TopicIs, m.Payload] | None:
        session = self._session

        def why() -> str:
            return download.describe() or wait.why()

        for attempt in range(min(_SHARDS_ASKED, len(session.config.endpoints))):
            if not session.reachable:
                return None
            shard = session.reachable[self._home % len(session.reachable)]
            if attempt == 0 and download.is_under_way() and download.shard in session.reachable:
                shard = download.shard
            download.ask(shard, waits and attempt == 0)
            if waits and attempt == 0:  # a wait on the shard is no exchange, and gets no grace
                session.wait(lambda: download.has_stopped() or download.about, wait, why=why)
            session.wait(download.has_stopped, wait, EXCHANGE_GRACE_SECONDS, why)
            if download.about is not None and download.is_complete():
                return download.about, download.value
            if download.nothing_after == download.after > 0:
                return None
            self._home += 1
        return None

    def fetch(self, topic: str, after: int, wait: Wait, into: Any = None) -> Encoded:
        mixed: list[int] = []
        try:
            about, value = self._fetch(topic, after, wait, into, mixed)
            if mixed and not isinstance(value, Unpacking):  # here, so that an error gets the note
                value = Unpacking.of_whole(value, into)
            return about, value
        except BaseException as error:
            if mixed:
                note = f"into holds a part of version {mixed[-1]}, so fetch again before it is used"
                if isinstance(error, Timeout):
                    raise Timeout(f"{error}. Now {note}") from None
                error.add_note(note)
            raise

    def _fetch(self, topic: str, after: int, wait: Wait, into: Any, mixed: list[int]) -> Encoded:
        session, unreadable = self._session, ""

        def why() -> str:
            if not session.reachable:
                return session.describe_trouble()
            if unreadable:
                return unreadable
            if topic in self._unfinished and (progress := self._unfinished[topic].describe()):
                return progress
            return f"nothing {'new ' if after else ''}has been published under topic {topic!r}"

        wait.why = why
        # However short the timeout, ask once without waiting.
        waits = wait.deadline > session.now() + EXCHANGE_GRACE_SECONDS
        while (encoded := self._try(topic, after, waits, wait, into, mixed)) is None:
            if (cause := self._unreadable.get(topic)) is not None:
                unreadable = cause or f"topic {topic!r} was replaced while it was read"
            if cause and wait.log_at == math.inf:  # a subscription must not keep this to itself
                wait.log_at = session.now() + _UNREADABLE_LOG_SECONDS
            session.time_left(wait)
            if cause:
                session.pause(_UNREADABLE_RETRY_SECONDS, wait, why)
            elif cause is not None or topic in self._unfinished:
                session.pause(_RETRY_SECONDS, wait, why)
            session.wait(lambda: session.reachable, wait)
            waits = True
        return encoded
