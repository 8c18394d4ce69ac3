"""The changes to a table's counters that entries of several subjects make."""

from __future__ import annotations

from replaymesh.engine.entry import Outcome
from replaymesh.engine.part import TablePart


def read_outcome(
    part: TablePart, reported: tuple[int, int, int, int, bytes, bytes, float, int]
) -> Outcome:
    outcome = Outcome(*reported)
    part.evicted_for_room += outcome.evicted_for_memory + outcome.evicted_for_volume
    return outcome


def count_outcome(part: TablePart, outcome: Outcome) -> None:
    ledger = part.ledger
    ledger.size = outcome.size
    ledger.evicted_for_capacity += outcome.evicted_for_capacity
    ledger.evicted_for_memory += outcome.evicted_for_memory
    ledger.evicted_for_lag += outcome.evicted_for_lag
    ledger.evicted_for_volume += outcome.evicted_for_volume


def uncount(part: TablePart, count: int) -> None:
    part.ledger.sampled -= min(count, part.ledger.sampled)
    if part.settings.samples_per_insert is not None:
        part.ledger.debt += count
