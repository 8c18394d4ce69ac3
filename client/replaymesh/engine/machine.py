"""Joins the two halves of the state machine: decisions yield entries, and `run` applies them."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any, TypeVar

from replaymesh.engine import journal as j
from replaymesh.engine.apply import apply
from replaymesh.engine.entry import Journal
from replaymesh.engine.state import ShardState
from replaymesh.model.budget import Budget
from replaymesh.model.config import BufferConfig
from replaymesh.protocol.messages import Payload

_Result = TypeVar("_Result")

#: Reads the state and changes nothing itself. It yields entries, each with its payload if it has
#: one, and is sent what applying that entry returned.
Decision = Generator[j.Entry | tuple[j.Entry, Payload], Any, _Result]


def new_state(
    config: BufferConfig,
    ordinal: int,
    budget: Budget,
    *,
    unix_time: float,
    seed: int,
    journal: Journal | None = None,
    now: float = 0.0,
) -> ShardState:
    """`now` is the host's clock at `unix_time`."""
    state = ShardState(
        config, ordinal, budget, unix_time=unix_time, seed=seed, journal=journal, now=now
    )
    apply(state, j.Booted(), b"", now)
    return state


def run(state: ShardState, decision: Decision[_Result], now: float) -> _Result:
    """Apply and journal each of the decision's entries, and return its result."""
    journal, applied = state.journal, None
    while True:
        try:
            change = decision.send(applied)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        entry, payload = change if isinstance(change, tuple) else (change, b"")
        applied = apply(state, entry, payload, now)
        if journal is not None and applied is not False and isinstance(entry, j.Durable):
            journal.append(entry, payload)
