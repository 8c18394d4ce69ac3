"""samplesPerInsert holds over the whole buffer, and never has both sides waiting."""

import contextlib
import itertools
import threading

import numpy as np
import pytest

import replaymesh as rm
from tests.contract.helpers import assert_times_out, fill, in_thread, still_waiting


def assert_draws_left(buffer, count):
    for _ in range(count):
        buffer.sample(1, timeout=30)
    assert_times_out("samplesPerInsert", buffer.sample, 1)


def test_samplers_wait_once_they_are_ahead_by_the_tolerance(new_buffer):
    buffer = new_buffer(capacity=100, min_size=10, samples_per_insert=2, tolerance=20)
    fill(buffer, [1] * 10)
    assert_draws_left(buffer, 21)

    waiting = in_thread(buffer.sample, 1)
    assert still_waiting(waiting)
    fill(buffer, [1] * 5)
    waiting.result(30)
    assert_draws_left(buffer, 9)


def test_writers_wait_once_they_are_ahead_by_the_tolerance(new_buffer):
    buffer = new_buffer(capacity=100, min_size=10, samples_per_insert=2, tolerance=20)
    writer = buffer.writer()
    for _ in range(10 + 11):
        writer.add({"x": 0})
        writer.flush(timeout=30)
    writer.add({"x": 0})
    assert_times_out("samplesPerInsert", writer.flush)
    buffer.sample(2)
    writer.flush()
    assert len(buffer) == 22


def test_loading_adds_no_debt(new_buffer, tmp_path):
    source = rm.Buffer(capacity=1000)
    fill(source, [1] * 1000)
    source.save(tmp_path / "archive")
    buffer = new_buffer(capacity=2000, samples_per_insert=2, tolerance=5)
    buffer.load(tmp_path / "archive")
    assert len(buffer) == 1000
    assert_draws_left(buffer, 6)


def test_taking_the_ratio_away_frees_whoever_waits(any_buffer):
    buffer = any_buffer(capacity=100, samples_per_insert=1, tolerance=0)
    fill(buffer, [1])
    buffer.sample(8)
    with contextlib.suppress(rm.Timeout):
        for _ in range(10):  # each shard may overshoot by a batch
            buffer.sample(8, timeout=0.3)
    assert_times_out("samplesPerInsert", buffer.sample, 8)
    waiting = in_thread(buffer.sample, 8)
    assert still_waiting(waiting)
    buffer.configure(samples_per_insert=None, tolerance=None)
    assert len(waiting.result(30)) == 8


def keep_writing(buffer, steps_of, stop, shard=None, priority=None):
    """Until `stop` is set and the buffer is closed."""
    writer = buffer.writer(shard=shard)
    try:
        while not stop.is_set():
            writer.extend(steps_of(), priority)
    except rm.Closed:
        assert stop.is_set()


@pytest.mark.parametrize(
    ("shards", "pinned", "settings"),
    [
        (0, None, {}),
        (4, None, {}),
        (4, 2, {}),
        (4, None, {"min_size": 100}),
        (4, 2, {"min_size": 100}),
        (4, None, {"tolerance": 0}),
        (4, None, {"sampler": "fifo", "max_times_sampled": 1}),
        (4, None, {"capacity": 40, "max_times_sampled": 2, "when_full": "block"}),
        (0, None, {"capacity": 40, "max_times_sampled": 2, "when_full": "block"}),
    ],
    ids=str,
)
def test_batches_far_above_the_tolerance_keep_both_sides_going(
    buffer_on, topic, shards, pinned, settings
):
    rules = {"capacity": 1000, "samples_per_insert": 1, "tolerance": 4, "max_policy_lag": 1}
    buffer = buffer_on(shards, policy_topic=topic, **rules | settings)
    stop, version = threading.Event(), [buffer.publish(topic, b"")]

    def steps():
        return {"policy_version": np.full(32, version[0])}

    writing = in_thread(keep_writing, buffer, steps, stop, pinned)
    for _ in range(3):
        for _ in range(25):
            assert (buffer.sample(32, timeout=30)["policy_version"] >= version[0] - 1).all()
        version[0] = buffer.publish(topic, b"", version=version[0] + 10)
    stop.set()
    while still_waiting(writing, 0.01):
        buffer.configure(samples_per_insert=None, tolerance=None)
        buffer.clear()
    writing.result()


def test_one_thread_can_be_both_actor_and_learner(any_buffer):
    buffer = any_buffer(capacity=1000, samples_per_insert=1, tolerance=4)
    for _ in range(30):
        buffer.extend({"x": np.arange(32)})
        assert len(buffer.sample(32, timeout=30)) == 32


def test_the_ratio_holds_though_one_shard_has_most_of_the_mass(buffer_on):
    buffer = buffer_on(4, capacity=8000, min_size=400, samples_per_insert=8, tolerance=512)
    clients = [buffer.table(buffer.settings.name) for _ in range(5)]
    stop = threading.Event()

    def learn(own):
        batches = itertools.islice(own.batches(256, timeout=60), 500)
        return np.mean([batch["is_heavy"].mean() for batch in batches])

    def write(own, shard, priority):
        keep_writing(own, lambda: {"is_heavy": np.full(16, priority > 1)}, stop, shard, priority)

    roles = zip(clients, [0, None, None], [10_000, 1, 1], strict=False)
    writing = [in_thread(write, *role) for role in roles]
    learning = [in_thread(learn, own) for own in clients[3:]]
    heavy_shares = [future.result(100) for future in learning]
    stats = buffer.stats()
    stop.set()
    buffer.configure(samples_per_insert=None, tolerance=None)
    for future in writing:
        future.result(30)
    for client in clients:
        client.close()

    assert min(heavy_shares) > 0.8
    assert 2 * 500 * 256 / (stats.inserted - 400) == pytest.approx(8, rel=0.02)
