"""A call to a shard, and a user's wait for such calls."""

from __future__ import annotations

import enum
import logging
import math
import numbers
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from replaymesh.model.errors import Error, InvalidInput, ProtocolError, Timeout, Unauthorized
from replaymesh.protocol import messages as m
from replaymesh.protocol.envelopes import Assembly

log = logging.getLogger("replaymesh")


class FailureKind(enum.StrEnum):
    """The values of `Failure.kind`."""

    INPUT = "input"
    PROTOCOL = "protocol"
    TOKEN = "token"
    #: The request was meant for another shard.
    ELSEWHERE = "elsewhere"
    #: The shard cannot answer now, or the call was lost.
    UNAVAILABLE = "unavailable"
    #: The shard's own mistake. The request may have taken effect.
    INTERNAL = "internal"


_ERRORS: dict[str, type[Error]] = {
    FailureKind.INPUT: InvalidInput,
    FailureKind.PROTOCOL: ProtocolError,
    FailureKind.TOKEN: Unauthorized,
}
_FIRST_LOG_SECONDS, _LOG_SECONDS = 10.0, 60.0

#: Says what is being waited for.
Why = Callable[[], str]


def unavailable(why: str) -> m.Failure:
    return m.Failure(FailureKind.UNAVAILABLE.value, why)


class Call(Struct, eq=False):
    """Only `Connections` changes a call."""

    shard: int
    request: m.Request
    #: Released once it has been sent.
    request_payload: m.Payload
    #: How much longer than usual the shard may work on it, because of its size.
    extra_seconds: float
    posted_at: float
    number: int = 0
    #: An `unavailable` Failure if the call was lost.
    answer: Any = None
    reply_payload: m.Payload = b""
    status: m.TableStatus | None = None
    was_sent: bool = False
    #: Whether its shard is being skipped. The answer may still come.
    is_overdue: bool = False
    #: When a later call was first seen to have been answered.
    passed_at: float | None = None
    assembly: Assembly | None = None
    on_end: Callable[[Call], None] | None = None

    def is_restoring(self) -> bool:
        """Whether its shard reports only its progress, which must not pass for empty tables."""
        return type(self.answer) is m.Report and self.answer.report.restoring is not None

    def is_lost(self) -> bool:
        return type(self.answer) is m.Failure and self.answer.kind == FailureKind.UNAVAILABLE.value

    def error(self) -> Error | None:
        return self._new_error() if type(self.answer) is m.Failure and not self.is_lost() else None

    def succeeded(self) -> bool:
        """False if there is no answer; raises if the answer is an error."""
        if type(self.answer) is not m.Failure:
            return self.answer is not None
        if self.is_lost():
            return False
        # Not through a variable: the traceback would hold this frame, and the frame the error.
        raise self._new_error()

    def _new_error(self) -> Error:
        return _ERRORS.get(self.answer.kind, Error)(self.answer.message)


class Wait(Struct):
    """One of the user's calls: until when it may wait, and what to say about why."""

    deadline: float
    log_at: float
    why: Why
    #: Whether the call issues DataWarnings. They may be raised, so only while that loses nothing.
    warns: bool = False

    @staticmethod
    def begin(now: float, timeout: float | None, why: Why, warns: bool = False) -> Wait:
        if timeout is None:
            timeout = math.inf
        elif type(timeout) is not int or not 0 <= timeout <= 1_000_000_000:
            timeout = check_timeout(timeout)
        return Wait(now + timeout, now + _FIRST_LOG_SECONDS, why, warns)

    def time_left(
        self,
        now: float,
        grace: float = 0.0,
        why: Why | None = None,
        amend: Callable[[str], str] = str,
    ) -> float:
        """Raises if there is none, and logs the reason now and then: `why`, or its own."""
        if now >= self.deadline + grace:
            raise Timeout(amend((why or self.why)()))
        if now >= self.log_at:
            self.log_at = now + _LOG_SECONDS
            log.warning("waiting: %s", amend((why or self.why)()))
        return self.deadline + grace - now


def check_timeout(timeout: Any) -> float:
    is_number = type(timeout) in (int, float) or isinstance(timeout, numbers.Real)
    if not is_number or not timeout >= 0:
        raise InvalidInput(f"timeout must be None or a number of seconds from 0, got {timeout!r}")
    try:
        return float(timeout)
    except OverflowError:
        raise InvalidInput("timeout is too large for a float: pass None to wait for ever") from None
