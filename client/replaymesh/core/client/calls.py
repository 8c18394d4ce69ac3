"""A call to a shard, and a user's wait for such calls."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any

from replaymesh.core import messages as m
from replaymesh.core.errors import Error, InvalidInput, ProtocolError, Unauthorized

_ERRORS = {"input": InvalidInput, "protocol": ProtocolError, "token": Unauthorized}


@dataclasses.dataclass(slots=True, eq=False)
class Call:
    shard: int
    request: m.Request
    #: The request's payload until it is sent; the answer's once there is one.
    payload: m.Payload
    extra_seconds: float
    due_at: float
    #: An `unavailable` Failure if the call was lost.
    answer: Any = None
    status: m.TableStatus | None = None
    was_sent: bool = False
    is_overdue: bool = False
    then: Callable[[Call], None] | None = None

    def is_lost(self) -> bool:
        return type(self.answer) is m.Failure and self.answer.kind == "unavailable"

    def error(self) -> Error | None:
        if type(self.answer) is not m.Failure or self.is_lost():
            return None
        return _ERRORS.get(self.answer.kind, Error)(self.answer.message)

    def succeeded(self) -> bool:
        """False if there is no answer; raises if the answer is an error."""
        if type(self.answer) is not m.Failure:
            return self.answer is not None
        if error := self.error():
            raise error
        return False


@dataclasses.dataclass(slots=True)
class Wait:
    """One of the user's calls: until when it may wait, and what to say about why."""

    deadline: float
    log_at: float
    why: Callable[[], str]


def check_timeout(timeout: Any) -> float:
    is_number = type(timeout) in (int, float) or isinstance(timeout, numbers.Real)
    if not is_number or not timeout >= 0:
        raise InvalidInput(f"timeout must be None or a number of seconds from 0, got {timeout!r}")
    return float(timeout)
