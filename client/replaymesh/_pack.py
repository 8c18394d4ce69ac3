"""Deals rows of different lengths to ranks and microbatches."""

from __future__ import annotations

import bisect
import heapq
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaymesh.model.arrays import describe, to_host, whole_number
from replaymesh.model.batch import Ragged
from replaymesh.model.errors import InvalidInput

MAX_RANKS = 65_536
_MAX_LENGTH = 2**40
_MAX_SWAPS, _PARTNERS = 4096, 16
_Rows = list[int]


def pack(lengths: Any, ranks: int = 1, budget: int | None = None) -> list[list[NDArray[np.int64]]]:
    """`plan[rank][microbatch]` is an array of rows, whose lengths add up to at most `budget`.

    Every row is used once, every rank has the same number of microbatches, and the ranks' totals
    are balanced. A microbatch is empty only if its rank has too few rows for one in each.
    """
    ranks = whole_number("ranks", ranks, 1, MAX_RANKS)
    if isinstance(lengths, Ragged):
        raise InvalidInput("lengths: got a Ragged: pass its .lengths")
    try:
        given = to_host(lengths)
    except InvalidInput as error:
        raise InvalidInput(f"lengths: {error}") from None
    is_whole = given.dtype.kind in "iu" or given.size == 0
    if given.ndim != 1 or not is_whole or (given < 0).any() or (given > _MAX_LENGTH).any():
        raise InvalidInput(
            f"lengths must be a flat list of whole numbers from 0 to 2**40, got {describe(lengths)}"
        )
    sizes: list[int] = given.tolist()
    limit = max(1, sum(sizes)) if budget is None else whole_number("budget", budget, 1, 2**62)
    if sizes and max(sizes) > limit:
        raise InvalidInput(
            f"row {given.argmax()} has the length {max(sizes)}, above the budget of {limit}"
        )
    longest_first = sorted(range(len(sizes)), key=lambda row: -sizes[row])
    shares = _even_out(_deal(longest_first, sizes, ranks), sizes)
    tight = [_best_fit(rows, sizes, limit) for rows in shares]
    count = max(map(len, tight))
    plan = []
    for rows, microbatches in zip(shares, tight, strict=True):
        even = _deal(rows, sizes, count)
        if any(_total(each, sizes) > limit for each in even):
            even = _split(microbatches, count)
        plan.append([np.array(sorted(each), np.int64) for each in even])
    return plan


def _total(rows: _Rows, sizes: list[int]) -> int:
    return sum(sizes[row] for row in rows)


def _deal(longest_first: _Rows, sizes: list[int], count: int) -> list[_Rows]:
    """Each row goes to the lightest pile."""
    piles: list[_Rows] = [[] for _ in range(count)]
    lightest = [(0, 0, number) for number in range(count)]
    for row in longest_first:
        total, rows, number = lightest[0]
        piles[number].append(row)
        heapq.heapreplace(lightest, (total + sizes[row], rows + 1, number))
    return piles


def _even_out(piles: list[_Rows], sizes: list[int]) -> list[_Rows]:
    """Swap rows between the heaviest pile and a light one, while that brings them closer."""
    lengths, totals = np.array(sizes), np.array([_total(pile, sizes) for pile in piles])

    def swap(high: int, low: int) -> bool:
        heavy, light, gap = piles[high], piles[low], totals[high] - totals[low]
        light.sort(key=sizes.__getitem__)
        given, taken = lengths[heavy], lengths[light]
        # For each heavy row, the two light ones on either side of its ideal partner.
        partners = (taken.searchsorted(given - gap / 2) - [[0], [1]]).clip(0, len(light) - 1)
        moved = given - taken[partners]
        side, one = np.unravel_index(np.abs(gap - 2 * moved).argmin(), moved.shape)
        if not 0 < moved[side, one] < gap:
            return False
        other = partners[side, one]
        heavy[one], light[other] = light[other], heavy[one]
        totals[[high, low]] += [-moved[side, one], moved[side, one]]
        return True

    for _ in range(min(4 * len(piles), _MAX_SWAPS) if len(sizes) > len(piles) else 0):
        order = totals.argsort().tolist()
        if not any(swap(order[-1], low) for low in order[:_PARTNERS]):
            break
    return [sorted(pile, key=lambda row: -sizes[row]) for pile in piles]


def _best_fit(longest_first: _Rows, sizes: list[int], limit: int) -> list[_Rows]:
    """Each row goes to the fullest pile that has room for it."""
    piles: list[_Rows] = []
    rooms: list[tuple[int, int]] = []
    for row in longest_first:
        if (place := bisect.bisect_left(rooms, (sizes[row], 0))) == len(rooms):
            rooms.append((limit, len(piles)))
            piles.append([])
        room, number = rooms.pop(place)
        piles[number].append(row)
        bisect.insort(rooms, (room - sizes[row], number))
    return piles


def _split(piles: list[_Rows], count: int) -> list[_Rows]:
    while len(piles) < count:
        largest = max(piles, key=len)
        piles.append(largest[1::2])
        del largest[1::2]
    return piles
