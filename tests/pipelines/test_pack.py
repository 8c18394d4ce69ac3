"""`rm.pack`, and taking rows from a Ragged."""

import numpy as np
import pytest

import replaymesh as rm


def check(lengths, ranks, budget):
    plan = rm.pack(lengths, ranks=ranks, budget=budget)
    microbatches = [rows for rank in plan for rows in rank]
    assert len(plan) == ranks and len({len(rank) for rank in plan}) == 1
    assert sorted(row for rows in microbatches for row in rows) == list(range(len(lengths)))
    assert all(rows.dtype == np.int64 and lengths[rows].sum() <= budget for rows in microbatches)
    for rank in plan:
        assert all(map(len, rank)) or sum(map(len, rank)) < len(rank)
    return np.array([sum(lengths[rows].sum() for rows in rank) for rank in plan]), len(plan[0])


@pytest.mark.parametrize("seed", range(20))
def test_the_promises_hold_for_any_lengths(seed):
    random = np.random.default_rng(seed)
    for _ in range(20):
        longest = random.choice([1, 10, 8192])
        lengths = random.integers(0, longest + 1, random.choice([0, 1, 5, 40, 300]))
        totals, _ = check(lengths, random.integers(1, 9), random.integers(longest, 4 * longest))
        assert np.ptp(totals) <= longest


@pytest.mark.parametrize("ranks", [2, 8, 64])
def test_a_batch_of_completions_is_balanced_and_tight(ranks):
    lengths = np.random.default_rng(0).integers(256, 8193, 1024)
    totals, count = check(lengths, ranks, 32_768)
    assert np.ptp(totals) < 0.002 * totals.mean()
    assert count <= np.ceil(1.02 * totals.max() / 32_768)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (([3, 9], 2, 8), "row 1 has the length 9, above the budget of 8"),
        (([1.5], 1, 8), "whole numbers"),
        (([-1], 1, 8), "whole numbers"),
        (([[1]], 1, 8), "flat list"),
        (([1], 0, 8), "ranks"),
        (([1], 1, 0), "budget"),
    ],
)
def test_bad_arguments_are_refused(arguments, cause):
    with pytest.raises(rm.InvalidInput, match=cause):
        rm.pack(*arguments)


def test_a_ragged_takes_a_microbatchs_rows_and_has_offsets():
    ragged = rm.Ragged(np.arange(6), [1, 0, 3, 2])
    assert ragged.offsets.tolist() == [0, 1, 1, 4, 6]
    chosen = ragged[np.array([3, 0, 3])]
    assert (chosen.values.tolist(), chosen.offsets.tolist()) == ([4, 5, 0, 4, 5], [0, 2, 3, 5])
    assert ragged[1:3].values.tolist() == [1, 2, 3]
    assert ragged[np.array([], np.int64)].offsets.tolist() == [0]
