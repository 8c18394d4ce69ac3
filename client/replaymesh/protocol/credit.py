"""A client's standing room on one connection. It covers one large request at a time."""

from __future__ import annotations

import math

from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Call

_RETRY_SECONDS = 1.0


class Credit:
    def __init__(self) -> None:
        self.was_asked_for = False
        self._bytes, self._ends_at, self._retry_at = 0, -math.inf, -math.inf
        self._user: Call | None = None

    def free_bytes(self, now: float) -> int:
        is_in_use = self._user is not None and self._user.answer is None
        return 0 if is_in_use or now >= self._ends_at else self._bytes

    def use(self, call: Call) -> None:
        self._user = call

    def request_for(self, size_bytes: int, now: float) -> m.Credit | None:
        """What to ask for, if anything, as a request of this size is sent."""
        if size_bytes <= m.FREE_MESSAGE_BYTES:
            if self.was_asked_for:
                return None
            self.was_asked_for = True
            return m.Credit(0, m.MAX_CREDIT_BYTES)  # in case a large one follows
        lasts = size_bytes <= self._bytes and now < self._ends_at - m.CREDIT_SECONDS / 2
        if lasts or size_bytes > m.MAX_CREDIT_BYTES or now < self._retry_at:
            return None
        self.was_asked_for, self._retry_at = True, now + _RETRY_SECONDS
        return m.Credit(min(2 * size_bytes, m.MAX_CREDIT_BYTES), m.MAX_CREDIT_BYTES)

    def take_answer(self, call: Call) -> None:
        if type(call.answer) is m.Credited and call.answer.bytes:
            self._bytes, self._ends_at = call.answer.bytes, call.posted_at + m.CREDIT_SECONDS
