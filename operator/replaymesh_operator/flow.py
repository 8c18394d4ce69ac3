"""The tables' rates, and whether clients wait while nothing moves."""

from __future__ import annotations

import dataclasses

from replaymesh.model.summary import Reading, standstills, summarize
from replaymesh_operator.problem import Problem

#: Readings are compared across at least this time.
WINDOW_SECONDS = 10


@dataclasses.dataclass(frozen=True)
class Flow:
    #: By table: the items inserted and sampled in a second.
    rates: dict[str, tuple[float, float]] = dataclasses.field(default_factory=dict)
    problem: Problem | None = None


class FlowMeter:
    def __init__(self) -> None:
        self._last: Reading | None = None
        self._flow: Flow | None = None

    def measure(self, reading: Reading) -> Flow | None:
        """None until there is a window to judge by."""
        if not reading.reports:
            self._last, self._flow = None, Flow()
        elif self._last is None:
            self._last = reading
        elif reading.at - self._last.at >= WINDOW_SECONDS:
            self._last, self._flow = reading, _between(self._last, reading)
        return self._flow


def _between(before: Reading, after: Reading) -> Flow:
    rates = {
        table.name: (round(table.inserts_per_second, 1), round(table.samples_per_second, 1))
        for table in summarize(before, after).tables
    }
    sentences = standstills(before, after)
    return Flow(rates, Problem("ClientsWaiting", ". ".join(sentences)) if sentences else None)
