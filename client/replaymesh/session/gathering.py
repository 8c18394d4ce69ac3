"""Reads a large value straight into its arrays: one that is spread, or any for `into`."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from replaymesh.model.errors import ProtocolError
from replaymesh.model.unpacking import Unpacking, outline_end
from replaymesh.model.values import Manifest
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Call, Wait
from replaymesh.protocol.reasons import Reason
from replaymesh.session.session import EXCHANGE_GRACE_SECONDS, Session
from replaymesh.session.spreading import KEEP_ALIVE_SECONDS

RANGE_BYTES = 2 << 20
_RANGES_AT_ONCE = 6
_STREAMED_BYTES = 8 << 20


class Unavailable(Exception):
    """The value cannot be read to its end. With no message, it has been replaced."""


@dataclasses.dataclass(slots=True)
class _Range:
    offset: int
    size: int
    call: Call


class Gathering:
    """One value of a topic. All methods need the session's lock."""

    def __init__(
        self, session: Session, topic: str, about: m.TopicIs, source: Manifest | int, reader: int
    ) -> None:
        """`source` is a shard if that has the whole value."""
        #: Whether `into` has been changed.
        self.has_written = False
        self._session, self._topic, self._about, self._source = session, topic, about, source
        self._size = source.bytes if isinstance(source, Manifest) else about.bytes
        self._pin = m.PinChunks(topic, about.stamp, reader)
        self._pinned: list[int] = []
        self._pinned_at = session.now()
        #: By chunk.
        self._shards: dict[int, int] = {}
        self._received = 0

    def run(self, start: m.Payload, into: Any, wait: Wait) -> Unpacking | m.Payload:
        """`start` has the first bytes, or none. Gives all the bytes if they lack an index."""
        try:
            if isinstance(self._source, Manifest):
                self._find_chunks(self._source, wait)
            start = start or self._bytes(0, min(self._size, RANGE_BYTES), wait)
            if (end := outline_end(start)) > len(start):
                start = self._bytes(0, min(self._size, end), wait)
            unpacking = Unpacking(start, self._size)
            if not unpacking.can_begin(
                trailer := self._bytes(unpacking.body_end, self._size, wait)
            ):
                return self._bytes(0, self._size, wait)
            unpacking.begin(trailer, into)
            self.has_written = into is not None
            unpacking.write(0, start)
            self._read(len(start), unpacking.body_end, unpacking.write, wait)
            return unpacking
        finally:
            self._unpin()

    def stream(
        self, start: m.Payload, write: Callable[[m.Payload], None], new_wait: Callable[[], Wait]
    ) -> None:
        """Pass on the bytes in order. The chunks stay pinned while `write` has the lock free."""
        try:
            if isinstance(self._source, Manifest):
                self._find_chunks(self._source, new_wait())
                self._session.schedule(self)
            if start:
                write(start)
            for begin in range(len(start), self._size, _STREAMED_BYTES):
                write(self._bytes(begin, min(self._size, begin + _STREAMED_BYTES), new_wait()))
        finally:
            self._unpin()

    def advance(self) -> bool:
        """Keep the chunks pinned. Returns whether any are."""
        if self._session.now() >= self._pinned_at + KEEP_ALIVE_SECONDS:
            self._pinned_at = self._session.now()
            for shard in self._pinned:
                self._session.post(shard, self._pin)
        return bool(self._pinned)

    def _unpin(self) -> None:
        pinned, self._pinned = self._pinned, []
        for shard in pinned:
            self._session.post(
                shard, m.PinChunks(self._topic, self._pin.stamp, self._pin.reader, True)
            )

    def _find_chunks(self, manifest: Manifest, wait: Wait) -> None:
        session = self._session
        self._pinned = list(session.reachable)
        calls = [session.post(shard, self._pin) for shard in self._pinned]
        session.await_answers(calls, wait)
        answered = [call for call in calls if call.succeeded()]
        if any(isinstance(call.answer, m.Refused) for call in answered):
            raise Unavailable
        # A leaving shard has handed its chunks to a lower one, which then stands.
        for call in reversed(answered):
            indices = np.frombuffer(call.reply_payload, "<u4").tolist()
            self._shards |= dict.fromkeys(indices, call.shard)
        count = -(-manifest.bytes // manifest.chunk_bytes)
        lacking = next((index for index in range(count) if index not in self._shards), None)
        if lacking is None:
            return
        silent = set(range(len(session.config.endpoints))).difference(c.shard for c in answered)
        if silent:
            raise self._missing(sorted(silent))
        raise Unavailable(
            f"shard {manifest.shards[lacking % len(manifest.shards)]} no longer has its part of"
            f" {self._describe()}, as it has restarted without storage or has made room for a value"
            " that is not yet complete: publish again"
        )

    def _describe(self) -> str:
        return f"version {self._about.version} of topic {self._topic!r}"

    def _missing(self, shards: list[int]) -> Unavailable:
        if not isinstance(self._source, Manifest):
            return Unavailable()  # another shard has it too
        trouble = self._session.describe_trouble(shards)
        return Unavailable(f"{self._describe()} is spread over the shards, and {trouble}")

    def _bytes(self, begin: int, end: int, wait: Wait) -> memoryview:
        data = np.empty(end - begin, np.uint8).data

        def write(offset: int, piece: m.Payload) -> None:
            data[offset - begin : offset - begin + len(piece)] = piece

        self._read(begin, end, write, wait)
        return data

    def _ranges(self, begin: int, end: int) -> Iterator[tuple[int, int]]:
        chunk_bytes = self._source.chunk_bytes if isinstance(self._source, Manifest) else self._size
        while begin < end:
            size = min(RANGE_BYTES, end - begin, chunk_bytes - begin % chunk_bytes)
            yield begin, size
            begin += size

    def _ask(self, offset: int, size: int) -> _Range:
        stamp = self._about.stamp
        if isinstance(self._source, Manifest):
            index, within = divmod(offset, self._source.chunk_bytes)
            call = self._session.post(
                self._shards[index], m.ReadChunk(self._topic, stamp, index, within, size), b"", size
            )
        else:
            request = m.Fetch(self._topic, stamp - 1, size, False, stamp, offset)
            call = self._session.post(self._source, request, b"", size)
        return _Range(offset, size, call)

    def _read(
        self, begin: int, end: int, write: Callable[[int, m.Payload], None], wait: Wait
    ) -> None:
        session, ranges = self._session, self._ranges(begin, end)
        asked: deque[_Range] = deque()

        def has_news() -> bool:
            self.advance()
            return asked[0].call.answer is not None or asked[0].call.is_overdue

        def why() -> str:
            return f"{self._received} of the {self._size} bytes of {self._describe()} have arrived"

        while True:
            while len(asked) < _RANGES_AT_ONCE and (place := next(ranges, None)):
                asked.append(self._ask(*place))
            if not asked:
                return
            session.time_left(wait, EXCHANGE_GRACE_SECONDS, why)
            session.wait(has_news, wait, EXCHANGE_GRACE_SECONDS, why)
            each = asked.popleft()
            if (piece := self._piece_of(each)) is None:
                asked.append(self._ask(each.offset, each.size))
                continue
            write(each.offset, piece)
            self._received += len(piece)

    def _piece_of(self, each: _Range) -> m.Payload | None:
        """None if the shard had no room to send it."""
        call, answer = each.call, each.call.answer
        if not call.succeeded():
            raise self._missing([call.shard])
        is_other = isinstance(answer, m.TopicIs) and answer.stamp != self._about.stamp
        if is_other or answer == m.Refused(Reason.CHANGED):
            raise Unavailable
        if call.reply_payload and len(call.reply_payload) != each.size:
            raise ProtocolError(f"a shard has sent a wrong part of {self._describe()}")
        return call.reply_payload or None
