"""Several shards are drawn from as one table, however unevenly they are filled."""

import numpy as np
import pytest

from tests.contract.helpers import assert_frequencies, column, draw_counts, fill, ids_by
from tests.contract.servers import PLAIN


def test_weights_over_two_equal_shards(buffer_on):
    buffer = buffer_on(2, capacity=10, alpha=0.6, epsilon=0.01)
    for shard in (0, 1):
        fill(buffer, [1, 1, 1, 0.3, 0.3], shard)
    batch = buffer.sample(200, beta=0.4)
    assert set(batch["x"]) == set(range(5))
    assert batch.weights == pytest.approx(np.where(batch["x"] < 3, 0.75316421, 1))


def test_weights_compare_items_of_different_shards(buffer_on):
    buffer = buffer_on(2, capacity=10, **PLAIN)
    fill(buffer, [10], shard=0)
    fill(buffer, [1], shard=1, first=1)
    batch = buffer.sample(110, beta=0.4)
    assert set(batch["x"]) == {0, 1}
    assert batch.weights == pytest.approx(np.where(batch["x"] == 0, 10**-0.4, 1))


def test_a_shard_is_drawn_from_by_its_mass_and_not_its_size(buffer_on):
    buffer = buffer_on(2, capacity=10, **PLAIN)
    fill(buffer, [9], shard=0)
    fill(buffer, [1, 1, 1], shard=1, first=1)
    assert_frequencies(draw_counts(buffer, 4, 100_000), [9, 1, 1, 1])
    batch = buffer.sample(100, beta=1)
    assert batch.table_size == 4
    assert batch.probabilities == pytest.approx(np.where(batch["x"] == 0, 0.75, 1 / 12))
    assert batch.weights == pytest.approx(np.where(batch["x"] == 0, 1 / 9, 1))


def fill_unevenly(buffer):
    priorities = np.random.default_rng(0).uniform(0.1, 2, 345) * np.repeat(
        [20, 1, 0.3], [5, 40, 300]
    )
    for shard, (first, end) in enumerate([(0, 5), (5, 45), (45, 345)]):
        fill(buffer, priorities[first:end], shard, first)
    return priorities


def test_a_million_draws_over_three_uneven_shards(buffer_on):
    buffer = buffer_on(3, capacity=1000, alpha=0.6, epsilon=0.01)
    masses = (fill_unevenly(buffer) + 0.01) ** 0.6
    assert_frequencies(draw_counts(buffer, 345, 1_000_000), masses)
    batch = buffer.sample(1000)
    assert batch.probabilities == pytest.approx(masses[batch["x"]] / masses.sum())


def test_uniform_draws_ignore_priorities_and_how_full_a_shard_is(buffer_on):
    buffer = buffer_on(3, capacity=1000, sampler="uniform")
    fill_unevenly(buffer)
    assert_frequencies(draw_counts(buffer, 345, 200_000), np.ones(345))
    assert buffer.sample(100).weights == pytest.approx(1)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_every_row_of_a_small_batch_has_the_same_distribution(buffer_on, batch_size):
    buffer = buffer_on(3, capacity=30, **PLAIN)
    for shard, priority in enumerate([1, 2, 12]):
        fill(buffer, [priority], shard, first=shard)
    batches = buffer.batches(batch_size, prefetch=64)
    rows = np.array([next(batches)["x"] for _ in range(3000)])
    for place in range(batch_size):
        assert_frequencies(np.bincount(rows[:, place], minlength=3), [1, 2, 12])


def test_an_empty_shard_is_passed_over_and_noticed_once_it_fills(buffer_on):
    buffer = buffer_on(3, capacity=30, **PLAIN)
    fill(buffer, [1], shard=1)
    assert set(buffer.sample(50)["x"]) == {0}
    with buffer.table(buffer.settings.name) as other:
        fill(other, [3], shard=2, first=1)
    assert_frequencies(draw_counts(buffer, 2, 20_000), [1, 3])


def test_draws_follow_an_update_that_moves_the_mass_to_another_shard(buffer_on):
    buffer = buffer_on(3, capacity=30, **PLAIN)
    for shard in range(3):
        fill(buffer, [1], shard, first=shard)
    ids = ids_by(buffer)
    buffer.sample(10)
    buffer.update_priorities([ids[0], ids[1]], [0, 9])
    assert_frequencies(draw_counts(buffer, 3, 20_000), [0, 9, 1])


def test_each_shard_holds_an_equal_part_and_one_writer_fills_them_all(buffer_on):
    buffer = buffer_on(3, capacity=1000)
    for start in range(0, 5000, 50):
        buffer.extend({"x": start + np.arange(50)})
    stats = buffer.stats()
    assert (stats.size, stats.capacity, stats.shards) == (1000, 1000, 3)
    assert sorted(part.size for part in stats.per_shard.values()) == [333, 333, 334]
    assert min(column(buffer, "x")) >= 3000


@pytest.mark.parametrize("per_call", [1, 7, 100])
def test_nothing_is_evicted_while_the_table_has_room(buffer_on, per_call):
    buffer = buffer_on(3, capacity=100)
    for start in range(0, 100, per_call):
        buffer.extend({"x": np.arange(start, min(100, start + per_call))})
        buffer.flush()
    assert sorted(column(buffer, "x")) == list(range(100))


def test_a_pinned_writer_has_only_its_shards_part(buffer_on):
    buffer = buffer_on(3, capacity=30)
    fill(buffer, np.ones(25), shard=2)
    assert column(buffer, "x") == list(range(15, 25))
    assert buffer.stats().per_shard[2].size == 10
