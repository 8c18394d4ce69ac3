"""Every sampler and remover, and tables whose items are used up."""

import collections
import itertools
import subprocess
import sys

import numpy as np
import pytest

import replaymesh as rm
from tests.contract.helpers import (
    assert_frequencies,
    assert_times_out,
    column,
    eventually,
    fill,
    ids_by,
    in_thread,
    still_waiting,
)
from tests.contract.servers import PLAIN

QUEUE = {"sampler": "fifo", "max_times_sampled": 1, "when_full": "block"}
PRIORITIES = [2, -9, 5, 0, 3]


@pytest.mark.parametrize(
    ("sampler", "order"),
    [("fifo", [0, 1, 2]), ("lifo", [4, 3, 2]), ("highest", [2, 4, 0]), ("lowest", [1, 3, 0])],
)
def test_an_ordered_sampler_gives_distinct_items_with_weights_of_one(new_buffer, sampler, order):
    buffer = new_buffer(capacity=10, sampler=sampler, **PLAIN)
    fill(buffer, PRIORITIES)
    for _ in range(2):
        batch = buffer.sample(3)
        assert (batch["x"].tolist(), batch.weights.tolist()) == (order, [1, 1, 1])
    assert_times_out("5 of the 6", buffer.sample, 6)
    with pytest.raises(rm.InvalidInput, match="capacity"):
        buffer.sample(11)


@pytest.mark.parametrize(
    ("remover", "kept"),
    [("fifo", [2, 3, 4]), ("lifo", [0, 1, 2]), ("highest", [0, 1, 3]), ("lowest", [0, 2, 4])],
)
def test_an_ordered_remover_decides_who_leaves(new_buffer, remover, kept):
    buffer = new_buffer(capacity=3, remover=remover)
    fill(buffer, PRIORITIES)
    assert column(buffer, "x") == kept
    assert buffer.stats().evicted == 2


@pytest.mark.parametrize(
    ("remover", "chances"), [("uniform", [1, 1, 1]), ("prioritized", [1, 3, 6])]
)
def test_a_random_remover_evicts_by_its_chances(remover, chances):
    buffer, left = rm.Buffer(capacity=2, remover=remover, seed=0, **PLAIN), []
    for _ in range(600):
        buffer.extend({"x": [0, 1, 2]}, [1, 3, 6])
        kept = ids_by(buffer)
        left.append(3 - sum(kept))
        buffer.delete(list(kept.values()))
    assert_frequencies(np.bincount(left, minlength=3), chances)


def test_a_prioritized_remover_makes_room_when_every_mass_is_zero(new_buffer):
    buffer = new_buffer(capacity=2, remover="prioritized", **PLAIN)
    fill(buffer, [0] * 5)
    assert len(buffer) == 2


@pytest.mark.parametrize("sampler", ["prioritized", "uniform", "fifo", "highest"])
def test_an_item_leaves_after_its_last_delivery(any_buffer, sampler):
    buffer = any_buffer(capacity=60, sampler=sampler, max_times_sampled=3)
    fill(buffer, np.arange(12) + 1.0)
    deliveries = collections.Counter()
    while size := min(5, len(buffer)):
        drawn = buffer.sample(size)["x"].tolist()
        assert len(set(drawn)) == size
        deliveries.update(drawn)
    assert deliveries == dict.fromkeys(range(12), 3)
    assert buffer.stats().sampled == 36


def test_looking_at_items_uses_none_up(any_buffer, tmp_path):
    buffer = any_buffer(capacity=30, **QUEUE)
    fill(buffer, [1] * 4)
    buffer.get(list(ids_by(buffer).values()))
    buffer.save(tmp_path / "archive")
    assert (len(buffer), buffer.stats().sampled) == (4, 0)


def test_a_sample_that_times_out_uses_up_nothing(any_buffer):
    buffer = any_buffer(capacity=30, **QUEUE)
    fill(buffer, [1] * 7)
    assert_times_out("7 of the 8", buffer.sample, 8)
    fill(buffer, [1], first=7)
    assert sorted(buffer.sample(8, timeout=30)["x"]) == list(range(8))


def test_a_full_queue_makes_the_writer_wait_and_keeps_its_order(new_buffer):
    buffer = new_buffer(capacity=4, **QUEUE)
    writer = buffer.writer()
    writer.extend({"x": np.arange(10)})
    assert_times_out("is full", writer.flush)
    assert len(buffer) == 4

    flushing = in_thread(writer.flush)
    assert still_waiting(flushing)
    assert [buffer.sample(2)["x"].tolist() for _ in range(5)] == np.arange(10).reshape(
        5, 2
    ).tolist()
    flushing.result(30)
    assert buffer.stats().evicted == 0


def test_what_a_blocked_writer_holds_back_is_bounded(new_buffer):
    buffer = new_buffer(capacity=4, **QUEUE)
    writer, taken = buffer.writer(timeout=1), 0
    with pytest.raises(rm.Timeout, match="is full"):
        while taken < 10_000:
            writer.add({"x": taken})
            taken += 1
    assert [buffer.sample(1)["x"][0] for _ in range(taken)] == list(range(taken))
    with pytest.raises(rm.Timeout):
        buffer.sample(1, timeout=0.05)


def test_one_thread_can_overfill_a_queue_and_then_drain_it(any_buffer):
    buffer = any_buffer(capacity=6, **QUEUE)
    buffer.extend({"x": np.arange(30)})
    drawn = [buffer.sample(6, timeout=30)["x"] for _ in range(5)]
    assert sorted(np.concatenate(drawn)) == list(range(30))


def test_a_queue_is_not_prefetched_unless_asked(any_buffer):
    buffer = any_buffer(capacity=30, **QUEUE)
    fill(buffer, [1] * 9)
    batches = buffer.batches(3)
    first = next(batches)["x"]
    assert sorted([*first, *buffer.sample(6, timeout=30)["x"]]) == list(range(9))


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_prefetched_items_go_back_when_the_iterator_ends(any_buffer, ending):
    buffer = any_buffer(capacity=90, **QUEUE)
    fill(buffer, [1] * 30)
    batches = buffer.batches(3, prefetch=4)
    drawn = [*next(batches)["x"], *next(batches)["x"]]
    if ending == "close":
        batches.close()
    del batches
    assert sorted([*drawn, *buffer.sample(24, timeout=30)["x"]]) == list(range(30))


@pytest.mark.load
def test_items_that_a_dead_learner_had_prefetched_are_delivered_to_another(buffer_on):
    buffer = buffer_on(1, capacity=100, **QUEUE)
    fill(buffer, [1] * 20)
    learner = (
        "import os, sys, replaymesh as rm\n"
        "buffer = rm.connect(*sys.argv[1:])\n"
        "batches = buffer.batches(2, prefetch=4)\n"
        "next(batches), len(buffer), os._exit(0)"
    )
    subprocess.run(
        [sys.executable, "-c", learner, buffer.address, buffer.settings.name], check=True
    )
    assert buffer.sample(18, timeout=60)["x"].tolist() == list(range(2, 20))


@pytest.mark.parametrize("shards", [0, 3])
@pytest.mark.load
def test_four_learners_get_each_of_100_000_items_exactly_once(buffer_on, shards):
    buffer = buffer_on(shards, capacity=6000, **QUEUE)
    learners = [buffer.table(buffer.settings.name) if shards else buffer for _ in range(4)]

    def learn(own, prefetch):
        batches = own.batches(250, prefetch=prefetch, timeout=60)
        return [batch["x"] for batch in itertools.islice(batches, 100)]

    learning = [in_thread(learn, *each) for each in zip(learners, [None, 0, 1, 3], strict=True)]
    with buffer.writer(timeout=60) as writer:
        for start in range(0, 100_000, 500):
            writer.extend({"x": start + np.arange(500)})
    drawn = np.concatenate([rows for future in learning for rows in future.result(100)])
    assert (np.sort(drawn) == np.arange(100_000)).all()
    eventually(lambda: len(buffer) == 0)
    for learner in learners:
        learner.close()
