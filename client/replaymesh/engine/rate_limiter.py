"""The replay ratio, as two predicates over one shard's counters.

Each insert adds `samplesPerInsert` to the shard's debt, and each sampled row takes 1 off. Writers
wait while the balance is above the tolerance, and samplers while it is below the negative of it.
"""

from __future__ import annotations

from replaymesh.engine.part import TablePart
from replaymesh.model.settings.table import ratio_tolerance


def may_insert(part: TablePart) -> bool:
    if part.settings.samples_per_insert is None:
        return True
    # A sampler that lacks items could never pay the debt off.
    return balance(part) <= tolerance(part) or part.waiters.lacks_items()


def may_sample(part: TablePart) -> bool:
    # Blocked writers could never add to the debt.
    return balance(part) >= -tolerance(part) or part.waiters.blocks_writers()


def balance(part: TablePart) -> float:
    ratio = part.settings.samples_per_insert
    if ratio is None:
        return 0.0
    # A shard that is behind offsets the debt that the others ran up before minSize was reached.
    return part.ledger.debt - ratio * _unfilled(part, part.ledger.peak_size)


def tolerance(part: TablePart) -> float:
    return ratio_tolerance(part.settings) / part.shards


def debt_for(part: TablePart, count: int, new_peak_size: int) -> float:
    """What inserting `count` items adds. Those that go towards minSize add nothing."""
    ratio = part.settings.samples_per_insert
    if ratio is None:
        return 0.0
    filled = _unfilled(part, part.ledger.peak_size) - _unfilled(part, new_peak_size)
    return ratio * (count - filled)


def _unfilled(part: TablePart, peak_size: int) -> float:
    """What this shard lacks of its part of minSize."""
    share = part.settings.min_size / part.shards if part.is_member else 0.0
    return max(0.0, share - peak_size)
