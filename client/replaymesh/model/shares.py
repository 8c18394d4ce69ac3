"""How many of a batch's rows each table of a mix gives."""

from __future__ import annotations

import math
import random
from collections.abc import Mapping, Sequence, Set
from fractions import Fraction
from typing import Any

import numpy as np

from replaymesh.model.arrays import describe, to_host
from replaymesh.model.errors import InvalidInput

#: Shares are read as fractions up to this denominator, so that a tenth of 10 rows is exactly 1.
_FINEST = 10**9


def read_shares(shares: Any, tables: int) -> tuple[float, ...]:
    """Check a `shares=` argument, and scale it to add up to 1."""
    if shares is None:
        return (1 / tables,) * tables
    wanted = f"shares must be a list of {tables} numbers from 0, one for each table"
    if isinstance(shares, str | bytes | Mapping | Set) or not np.iterable(shares):
        raise InvalidInput(f"{wanted}, got {describe(shares)}")
    try:
        values = to_host([float(each) if type(each) is Fraction else each for each in shares])
    except InvalidInput as error:
        raise InvalidInput(f"{wanted}: {error}") from None
    if values.shape != (tables,) or values.dtype.kind in "bc":
        raise InvalidInput(f"{wanted}, got {describe(shares)}")
    numbers: list[float] = values.astype(np.float64).tolist()
    if not all(0 <= number < math.inf for number in numbers):
        raise InvalidInput(f"{wanted}, got {numbers}")
    if not any(numbers):
        raise InvalidInput("at least one of the shares must be above 0")
    total = sum(map(Fraction, numbers))
    return tuple(float(Fraction(number) / total) for number in numbers)


class Shares:
    """Rounds each table's part of a batch up or down, and carries the rest to later batches."""

    def __init__(self, shares: Sequence[float]) -> None:
        fractions = [Fraction(share).limit_denominator(_FINEST) for share in shares]
        scale = math.lcm(*(each.denominator for each in fractions))
        # Whole numbers, of which `_row` make one row, so that no error builds up.
        self._parts = [int(each * scale) for each in fractions]
        self._row = sum(self._parts)
        self._owed = [0] * len(shares)

    def chances(self, size: int) -> list[dict[int, float]]:
        """For each table: the numbers of rows that it can be asked for, and how often it is."""
        splits = [divmod(size * part, self._row) for part in self._parts]
        return [
            {rows: 1 - rest / self._row, rows + 1: rest / self._row} if rest else {rows: 1.0}
            for rows, rest in splits
        ]

    def take(self, size: int, draws: random.Random) -> list[int]:
        splits = [divmod(size * part, self._row) for part in self._parts]
        counts, rests = [rows for rows, _ in splits], [rest for _, rest in splits]
        if left := size - sum(counts):
            for table in self._most_urgent(rests, left) or self._at_random(rests, draws):
                counts[table] += 1
            self._book(counts, 1)
        return counts

    def put_back(self, counts: list[int]) -> None:
        """For a batch that was not delivered."""
        self._book(counts, -1)

    def _book(self, counts: list[int], sign: int) -> None:
        size = sum(counts)
        for table, (part, count) in enumerate(zip(self._parts, counts, strict=True)):
            self._owed[table] += sign * (size * part - count * self._row)

    def _most_urgent(self, rests: list[int], count: int) -> list[int]:
        """The tables that would soonest be a whole row behind. None while nothing is owed."""

        def slack(table: int) -> tuple[bool, float]:
            owed, rest = self._owed[table], rests[table]
            return owed + rest <= 0, (self._row - owed) / rest

        tables = [table for table, rest in enumerate(rests) if rest]
        return sorted(tables, key=slack)[:count] if any(self._owed) else []

    def _at_random(self, rests: list[int], draws: random.Random) -> list[int]:
        """Systematic rounding, so that mixes which give one batch each are right on average."""
        reached, tables = draws.randrange(self._row), []
        for table, rest in enumerate(rests):
            passes, reached = divmod(reached + rest, self._row)
            tables += [table] * passes
        return tables
