"""Gets a topic's value in ranges, several at a time, so that delay does not leave the link idle.

A range that has arrived is never asked for again: a download can go on at another shard, or in a
later call.
"""

from __future__ import annotations

from collections import deque

import numpy as np

from replaymesh.model.errors import ProtocolError
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Call
from replaymesh.session.session import Session

_RANGE_BYTES = 2 << 20
_RANGES_AT_ONCE = 4


class Download:
    """All methods need the session's lock."""

    def __init__(self, session: Session, topic: str, after: int, only_start: bool = False) -> None:
        """With `only_start`, the first range completes it."""
        self.topic, self.after, self.only_start = topic, after, only_start
        #: The value that is being read, which is later than `after`.
        self.about: m.TopicIs | None = None
        self.value: m.Payload = b""
        #: The stamp in the shard's last answer, if it had no later value.
        self.nothing_after: int | None = None
        self.shard = 0
        self._session = session
        self._calls: deque[Call] = deque()
        self._received = self._asked = self._wanted_bytes = 0
        #: After a pause: asks whether the value is still the latest.
        self._check: Call | None = None
        self._is_paused = False

    def is_complete(self) -> bool:
        return self.about is not None and self._received == self._wanted_bytes and not self._check

    def is_under_way(self) -> bool:
        return bool(self._calls)

    def is_worth_resuming(self) -> bool:
        return self.about is not None or (bool(self._calls) and self._session.is_link_slow())

    def pause(self) -> None:
        """The caller has given up, and the next may come at any time."""
        self._is_paused = True

    def describe(self) -> str | None:
        """How far it has got, if it has begun."""
        if self.about is not None:
            part = f"{self._received} of the {self.about.bytes} bytes"
            return f"{part} of topic {self.topic!r} have arrived"
        if self._session.is_link_slow():
            return f"the answer about topic {self.topic!r} has not arrived"
        return None

    def ask(self, shard: int, waits: bool) -> None:
        """Start, or go on."""
        self.nothing_after = None
        if shard != self.shard or not self._calls:
            self.shard, self._asked = shard, self._received
            self._calls.clear()
            if self.about is None or self._received < self._wanted_bytes:
                self._ask_for_range(waits and self.about is None)
        if self._is_paused:
            self._check = self._session.post(shard, m.Fetch(self.topic, m.NO_LIMIT, 0))

    def _ask_for_range(self, waits: bool = False) -> None:
        stamp = self.about.stamp if self.about else 0
        fetch = m.Fetch(self.topic, self.after, _RANGE_BYTES, waits, stamp, self._asked)
        self._calls.append(self._session.post(self.shard, fetch, b"", _RANGE_BYTES))
        self._asked += _RANGE_BYTES

    def has_stopped(self) -> bool:
        """Take what has arrived. Returns whether it is complete, or this shard gives no more."""
        while call := self._calls[0] if self._calls else self._check:
            if call.answer is None:
                # A frozen shard must not hold up an actor that only polls, even with no other.
                return call.is_overdue and (bool(self._session.reachable) or self.about is None)
            if call is self._check:
                self._take_check(call)
            elif not self._take_range(self._calls.popleft()):
                self._calls.clear()
        return True

    def _take_check(self, call: Call) -> None:
        self._check = None
        known = self.about.stamp if self.about else self.after
        if call.succeeded() and call.answer.stamp <= known:
            self._is_paused = False
        elif call.succeeded() or self.is_complete():
            self.about, self._received, self._is_paused = None, 0, False
            if call.succeeded():
                self.ask(self.shard, waits=False)

    def _take_range(self, call: Call) -> bool:
        """Returns whether the ranges that were asked for after it are still wanted."""
        if not call.succeeded():
            return False
        about, piece = call.answer, call.reply_payload
        if about.stamp <= self.after:
            self.nothing_after = about.stamp
            return False
        if self.about is None or about.stamp != self.about.stamp:
            self._begin(about, piece)  # the shard has answered with the start of its latest
        elif about.bytes != self.about.bytes:
            raise ProtocolError(f"two shards differ on the size of topic {self.topic!r}")
        if not 0 < len(piece) <= about.bytes - self._received:
            return False
        if len(piece) == self._wanted_bytes:
            self.value = piece
        else:
            assert isinstance(self.value, memoryview)
            self.value[self._received : self._received + len(piece)] = piece
        self._received += len(piece)
        if len(piece) < _RANGE_BYTES:
            return False
        while self._asked < self._wanted_bytes and len(self._calls) < _RANGES_AT_ONCE:
            self._ask_for_range()
        return True

    def _begin(self, about: m.TopicIs, piece: m.Payload) -> None:
        if about.bytes > self._session.max_message_bytes:
            raise ProtocolError(f"topic {self.topic!r} is said to have {about.bytes} bytes")
        size = self._wanted_bytes = (
            min(about.bytes, _RANGE_BYTES) if self.only_start else about.bytes
        )
        self.value = piece if len(piece) == size else np.empty(size, np.uint8).data
        self.about, self._received, self._asked = about, 0, _RANGE_BYTES
        self._calls.clear()
