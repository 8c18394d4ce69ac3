"""Masses, weights, default priorities and updates."""

import numpy as np
import pytest

import replaymesh as rm
from tests.contract.helpers import (
    assert_frequencies,
    assert_times_out,
    column,
    draw_counts,
    fill,
    ids_by,
    only_batch,
    priorities_by,
)
from tests.contract.servers import PLAIN


def test_only_items_that_were_written_are_drawn(new_buffer):
    buffer = new_buffer(capacity=500, **PLAIN)
    buffer.extend({"x": np.arange(100) + 1})
    assert_frequencies(draw_counts(buffer, 101, 1_000_000), [0] + [1] * 100)


def test_items_of_mass_zero_are_never_drawn(new_buffer):
    buffer = new_buffer(capacity=10, **PLAIN)
    fill(buffer, [0, 1, 0, 1])
    assert_frequencies(draw_counts(buffer, 4, 100_000), [0, 1, 0, 1])

    buffer.update_priorities(only_batch(buffer).ids, np.zeros(4))
    assert_times_out("mass is 0", buffer.sample, 1)


def test_alpha_is_applied_once_to_a_default_priority(new_buffer):
    buffer = new_buffer(capacity=10, alpha=0.5, epsilon=0)
    buffer.add({"x": 0}, priority=16)
    buffer.add({"x": 1})
    assert priorities_by(buffer) == {0: 16, 1: 16}
    assert_frequencies(draw_counts(buffer, 2, 100_000), [1, 1])


def test_the_default_is_the_highest_priority_that_is_set_now(new_buffer):
    buffer = new_buffer(capacity=10)
    buffer.add({"x": 0})
    buffer.add({"x": 1}, priority=50)
    buffer.add({"x": 2}, priority=0.25)
    buffer.add({"x": 3})
    assert priorities_by(buffer) == {0: 1, 1: 50, 2: 0.25, 3: 50}

    buffer.update_priorities([ids_by(buffer)[1]], [0.5])
    buffer.add({"x": 4})
    assert priorities_by(buffer)[4] == 0.5

    buffer.delete([ids_by(buffer)[x] for x in (1, 2)])
    buffer.add({"x": 5})
    assert priorities_by(buffer)[5] == 1


def test_negative_updates_count_by_their_size(new_buffer):
    buffer = new_buffer(capacity=10, alpha=0.5, epsilon=0)
    buffer.extend({"x": np.arange(3)})
    buffer.update_priorities(only_batch(buffer).ids, np.array([-9, 4, -1], np.float32))
    batch = buffer.sample(200)
    assert batch.probabilities == pytest.approx(np.array([3, 2, 1])[batch["x"]] / 6)
    assert_frequencies(draw_counts(buffer, 3, 100_000), [3, 2, 1])


def test_items_updated_to_zero_have_the_largest_weight(new_buffer):
    buffer = new_buffer(capacity=10, alpha=0.5)
    buffer.extend({"x": np.arange(4)})
    buffer.update_priorities(only_batch(buffer).ids, [0, 0, 1, 1])
    batch = buffer.sample(50_000)
    assert set(batch.weights[batch["x"] < 2]) == {1}
    assert batch.weights[batch["x"] >= 2] == pytest.approx(1000**-0.4)


@pytest.mark.parametrize("beta", [0, 0.4, 1])
def test_weights_follow_from_the_probabilities(new_buffer, beta):
    buffer = new_buffer(capacity=100, alpha=0.7, epsilon=0.1)
    priorities = np.random.default_rng(0).normal(size=50)
    fill(buffer, priorities)
    masses = (abs(priorities) + 0.1) ** 0.7

    batch = buffer.sample(64, beta=beta)
    weights = (50 * batch.probabilities) ** -beta
    assert batch.table_size == 50
    assert batch.priorities == pytest.approx(priorities[batch["x"]])
    assert batch.probabilities == pytest.approx(masses[batch["x"]] / masses.sum())
    assert batch.weights == pytest.approx(weights / weights.max())


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_priority_that_is_no_number_refuses_the_whole_call(new_buffer, bad):
    buffer = new_buffer(capacity=10)
    fill(buffer, [5, 6, 7])
    with pytest.raises(rm.InvalidInput, match="position 1"):
        buffer.update_priorities(only_batch(buffer).ids, [1, bad, 2])
    with pytest.raises(rm.InvalidInput, match="position 2"):
        buffer.extend({"x": [3, 4, 5]}, [1, 2, bad])
    with pytest.raises(rm.InvalidInput, match=r"NaN|infinite"):
        buffer.add({"x": 3}, bad)
    buffer.flush()
    assert priorities_by(buffer) == {0: 5, 1: 6, 2: 7}


@pytest.mark.parametrize(
    ("ids", "priorities", "cause"),
    [
        ([1, 2], [1, 2, 3], "2 ids"),
        ([1.5], [1], "integers"),
        ([1, -1], [1, 1], "position 1"),
        (np.array([1, -1]), np.ones(2), "position 1"),
        ([1], ["high"], "priorities"),
        (None, [1], "ids"),
    ],
)
def test_a_bad_update_names_its_cause(ids, priorities, cause):
    with pytest.raises(rm.InvalidInput, match=cause):
        rm.Buffer(capacity=1).update_priorities(ids, priorities)


def test_updates_take_a_column_of_errors_and_strided_arrays(new_buffer):
    buffer = new_buffer(capacity=10)
    fill(buffer, [1] * 4)
    ids = only_batch(buffer).ids
    buffer.update_priorities(ids[::2], np.array([[2], [3]], np.float32))
    buffer.update_priorities(ids[::-2], np.arange(8.0)[4::2])
    assert priorities_by(buffer) == {0: 2, 1: 6, 2: 3, 3: 4}


def test_the_last_of_two_updates_to_one_item_wins(any_buffer):
    buffer = any_buffer(capacity=30)
    fill(buffer, [1, 1])
    ids = ids_by(buffer)
    buffer.update_priorities([ids[0], ids[1], ids[0]], [9, 5, 2])
    assert priorities_by(buffer) == {0: 2, 1: 5}


def test_an_update_for_an_item_that_has_left_changes_nothing(new_buffer):
    buffer = new_buffer(capacity=2, **PLAIN)
    buffer.add({"x": 0})
    drawn = buffer.sample(1)
    buffer.extend({"x": [1, 2]})
    buffer.update_priorities(drawn.ids, [1000])
    buffer.add({"x": 3})
    buffer.flush()
    assert buffer.stats().stale_updates == 1
    assert priorities_by(buffer) == {2: 1, 3: 1}


def test_ids_are_never_used_again(any_buffer):
    buffer = any_buffer(capacity=6)
    owners = {}
    for x in range(60):
        buffer.add({"x": x})
        if x % 20 == 19:
            buffer.clear()
        for key, id in ids_by(buffer).items():
            assert owners.setdefault(id, key) == key
    assert min(owners) >= 0
    assert len(owners) == 57


def test_each_draw_decays_the_mass_until_the_priority_is_set(new_buffer):
    buffer = new_buffer(capacity=10, priority_decay=0.5, **PLAIN)
    fill(buffer, [4, 4])
    masses = np.array([4.0, 4.0])
    for _ in range(5):
        batch = buffer.sample(1)
        assert batch.probabilities[0] == pytest.approx(masses[batch["x"][0]] / masses.sum())
        masses[batch["x"][0]] /= 2

    buffer.update_priorities([ids_by(buffer)[0]], [4])
    masses[0] = 4
    batch = buffer.sample(1)
    assert batch.probabilities[0] == pytest.approx(masses[batch["x"][0]] / masses.sum())


def test_huge_and_tiny_priorities_leave_no_trace_in_the_sums(new_buffer):
    buffer = new_buffer(capacity=10, **PLAIN)
    fill(buffer, [1e-30, 3e-30, 1])
    big = [ids_by(buffer)[2]]
    for priority in (1e38, 7.7e20, 0):
        buffer.update_priorities(big, [priority])
        buffer.sample(1)
    assert_frequencies(draw_counts(buffer, 3, 100_000), [1, 3, 0])
    assert column(buffer, "x") == [0, 1, 2]
