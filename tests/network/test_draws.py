"""Draws keep their distribution while publishing and prefetching fill the link."""

import contextlib
import itertools
import multiprocessing
import time

import numpy as np
import pytest

from tests.contract.helpers import assert_frequencies, in_thread
from tests.network import data
from tests.network.checks import assert_crossed_once, no_shard_skipped
from tests.network.rig import Link, Route

COUNTS = [40, 80, 120]
SHARDS = np.repeat(range(3), COUNTS)
#: Unequal within each shard, and the smallest shard has the largest items.
PRIORITIES = (1.0 + np.arange(sum(COUNTS)) % 4) * np.array([2.5, 1, 1])[SHARDS]
LARGE_ROWS, LARGE_BATCHES, PREFETCH, PUBLISHES = 32, 2, 2, 3
SMALL_ROWS, FEWEST_SMALL_BATCHES = 1000, 6
#: A row's number, id, priority and so on.
SMALL_ROW_BYTES = 100


class Load:
    """Large batches down the link, and large values up it."""

    def __init__(self, link):
        # On the slower links, each takes longer than a silent shard is waited for.
        self.size = min(link.bytes_in(1.6), 20_000_000)
        self.frame_bytes = self.size // LARGE_ROWS
        self.may_start = multiprocessing.Event()

    def run(self, buffer):
        """Returns what `summary` says of each batch."""
        assert self.may_start.wait(60)
        batches = buffer.batches(LARGE_ROWS, prefetch=PREFETCH, timeout=60)
        with no_shard_skipped(), contextlib.closing(batches):
            publishing = in_thread(self._publish, buffer)
            taken = list(itertools.islice(batches, LARGE_BATCHES))
            publishing.result()
        for batch in taken:
            data.numbers_in(batch)
        return [summary(batch) for batch in taken]

    def _publish(self, buffer):
        for version in range(1, 1 + PUBLISHES):
            data.publish(buffer, version, self.size)


def summary(batch):
    expected = PRIORITIES[batch["number"]] / PRIORITIES.sum()
    np.testing.assert_allclose(batch.probabilities, expected, rtol=1e-4)
    assert batch.missing_shards == ()
    return batch["number"]


def case(link, route):
    marks = [pytest.mark.load] if link.mbit == 1000 else []
    return pytest.param(link, route, id=f"{link}-{route}", marks=marks)


@pytest.mark.parametrize("source", ["same-buffer", "other-process"])
@pytest.mark.parametrize(
    ("link", "route"),
    [
        case(Link(4), Route.DIRECT),
        case(Link(4), Route.ONE_ADDRESS),
        case(Link(4), Route.FORWARDER),
        case(Link(100), Route.DIRECT),
        case(Link(100, delay_ms=150), Route.DIRECT),
        case(Link(100, delay_ms=150), Route.ONE_ADDRESS),
        case(Link(1000), Route.DIRECT),
        case(Link(1000), Route.FORWARDER),
    ],
)
def test_draws_match_the_priorities_on_a_full_link(new_rig, link, route, source):
    rig, load = new_rig(link, route, alpha=1, epsilon=0), Load(link)
    rig.beside_shards(data.fill, COUNTS, load.frame_bytes, PRIORITIES)
    other = rig.start_beside_client(load.run) if source == "other-process" else None
    with no_shard_skipped(), rig.connect() as buffer:
        loading, small = other or in_thread(load.run, buffer), []
        load.may_start.set()
        while not loading.done() or len(small) < FEWEST_SMALL_BATCHES:
            small.append(summary(buffer.sample(SMALL_ROWS, fields=["number"])))
            time.sleep(0.05)
        large = loading.result()
        crossed = rig.network.bytes_once_quiet()

    numbers = np.concatenate(small + large)
    assert_frequencies(np.bincount(SHARDS[numbers]), np.bincount(SHARDS, PRIORITIES))
    assert_frequencies(np.bincount(numbers, minlength=len(SHARDS)), PRIORITIES)
    down = (LARGE_BATCHES + PREFETCH) * load.size + len(small) * SMALL_ROWS * SMALL_ROW_BYTES
    up = PUBLISHES * load.size
    assert_crossed_once(crossed.down, down, up)
    assert_crossed_once(crossed.up, up, down)
