"""`fifo` over all shards, and pacing by capacity."""

import itertools
import pickle
import threading
import time

import numpy as np
import pytest

from tests.contract.helpers import fill, in_thread
from tests.pipelines.support import ROLLOUTS, checked, generated, prompt, scored


@pytest.mark.parametrize("how", ["plain", "prefetched", "leased"])
def test_a_queue_gives_its_oldest_items_whichever_shards_have_them(buffer_on, how):
    buffer = buffer_on(3, capacity=900, sampler="fifo", max_times_sampled=1)
    random, count = np.random.default_rng(0), 0
    while count < 200:
        fill(buffer, [1] * (size := random.integers(1, 12)), random.integers(3), count)
        count += size
    options = {"prefetch": 3} if how == "prefetched" else {"lease": 600} if how == "leased" else {}
    batches = itertools.islice(buffer.batches(20, **options), 10)
    assert np.concatenate([batch["x"] for batch in batches]).tolist() == list(range(200))


def test_without_a_limit_on_uses_the_oldest_come_again(buffer_on):
    buffer = buffer_on(3, capacity=90, sampler="fifo")
    for x in range(9):
        fill(buffer, [1], [2, 2, 0, 1][x % 4], x)
    assert [buffer.sample(5)["x"].tolist() for _ in range(2)] == [[0, 1, 2, 3, 4]] * 2


@pytest.mark.parametrize("writers", [1, 4])
@pytest.mark.parametrize("shards", [1, 2, 4])
@pytest.mark.load
def test_a_queue_of_four_batches_drops_nothing_at_a_lag_of_four(buffer_on, topic, shards, writers):
    queue = {"capacity": 64, "sampler": "fifo", "max_times_sampled": 1, "when_full": "block"}
    buffer = buffer_on(shards, **queue, max_policy_lag=4, policy_topic=topic)
    buffer.publish(topic, b"", version=0)
    numbers, total = itertools.count(), 16 * 25
    # Writers that refilled the queue between a draw and its version would be five behind.
    training = threading.Lock()

    def write():
        with pickle.loads(pickle.dumps(buffer)) as own:
            while (number := next(numbers)) < total:
                with training:
                    version = own.version(topic)
                own.add({"x": number, "policy_version": version})
                own.flush()

    writing, trained = [in_thread(write) for _ in range(writers)], []
    for version in range(1, total // 16 + 1):
        # The trainer is the slower side.
        while len(buffer) < min(64, total - len(trained)):
            assert buffer.stats().evicted == 0
            time.sleep(0.002)
        with training:
            trained += buffer.sample(16)["x"].tolist()
            buffer.publish(topic, b"", version=version)
    assert [each.result() for each in writing] and buffer.stats().evicted == 0
    assert sorted(trained) == list(range(total))


@pytest.mark.parametrize("shards", [0, 1, 4])
def test_no_more_prompts_are_under_way_than_the_capacity(buffer_on, shards):
    buffer, total = buffer_on(shards, **ROLLOUTS | {"capacity": 24}), 240
    started, trained, lock, most = set(), [], threading.Lock(), 0

    def drive():
        for number in range(total):
            buffer.extend(prompt(number))
        buffer.flush()

    def work(stage, make):
        nonlocal most
        done = 0
        while done < total:
            batch = buffer.claim(stage, 3)
            with lock:
                started.update(checked(batch))
                most = max(most, len(started) - len(trained))
            done += buffer.update(batch.ids, make(batch))

    threads = [
        in_thread(drive),
        in_thread(work, "generate", generated),
        in_thread(work, "score", scored),
    ]
    while len(trained) < total:
        batch = buffer.sample(8, lease=600)
        time.sleep(0.02)
        with lock:
            assert buffer.ack(batch.ids) == 8
            trained += checked(batch)
    assert [each.result() for each in threads] and sorted(trained) == list(range(total))
    assert 16 <= most <= 24
