"""A reason why a buffer does not match its spec, as a status condition reports it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable


@dataclasses.dataclass(frozen=True)
class Problem:
    reason: str
    #: What is wrong, and what to do about it.
    message: str
    #: Whether it should end by itself. It is then polled often, and its Event is not a warning.
    passing: bool = False


def worst(problems: Iterable[Problem | None]) -> Problem | None:
    """The first problem that needs a person, or else the first."""
    return min(filter(None, problems), key=lambda problem: problem.passing, default=None)


def size_text(count: float) -> str:
    return f"{count / 2**30:.1f}Gi" if count >= 2**30 else f"{count / 2**20:.0f}Mi"
