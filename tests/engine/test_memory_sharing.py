"""A table that lacks memory gets it as the other tables of its shard free some."""

import contextlib
import itertools
import os
import threading

import numpy as np
import pytest

import replaymesh as rm
from replaymesh.model.budget import Budget
from tests.failures.support import Loop, eventually

pytestmark = pytest.mark.filterwarnings("ignore::replaymesh.DataWarning")
QUEUE = {"capacity": 10**6, "sampler": "fifo", "max_times_sampled": 1, "when_full": "block"}
BLOB = np.frombuffer(os.urandom(300_000), np.uint8)


def fill(buffer, stop):
    """Keep the table as full as the shard allows."""
    writer, numbers = buffer.writer(timeout=0.2), itertools.count()
    number = next(numbers)
    while not stop.is_set():
        try:
            writer.add({"number": number, "blob": BLOB})
            number = next(numbers)
        except rm.Timeout:
            pass


@pytest.mark.parametrize(
    ("memory", "batch_size"),
    [("1Gi", 128), ("320Mi", 230)],
    ids=["just over its reserve", "over an equal share"],
)
def test_the_last_of_four_blocking_tables_gets_what_the_first_frees(memory, batch_size):
    tables = [rm.Table(name=name, **QUEUE) for name in ("first", "b", "c", "last")]
    budget = Budget.for_memory({"1Gi": 1024, "320Mi": 320}[memory] << 20).store_bytes
    with rm.serve(tables, memory=memory) as server:
        producer, source, sink, learner = map(server.connect, ["first", "first", "last", "last"])
        filler = threading.Thread(target=fill, args=(producer, stop := threading.Event()))
        filler.start()
        try:
            eventually(lambda: source.stats().bytes > 0.75 * budget, seconds=60)

            def forward():
                if len(sink) < batch_size and not stop.is_set():
                    sink.extend(source.sample(1).data)
                    sink.flush(timeout=30)

            with Loop(forward, pause=0):
                numbers = learner.sample(batch_size, fields=["number"], timeout=60)["number"]
                stop.set()
        finally:
            stop.set()
            filler.join()
        assert numbers.tolist() == list(range(batch_size))
        assert source.stats().evicted == sink.stats().evicted == 0
        assert source.stats().bytes + sink.stats().bytes <= budget
        with contextlib.suppress(rm.Timeout):
            producer.close(timeout=0)


def test_an_evicting_table_gives_way_to_one_whose_sampler_starves():
    tables = [rm.Table(name="large", capacity=10**6), rm.Table(name="late", **QUEUE)]
    with rm.serve(tables, memory="256Mi") as server:
        large, late, learner = map(server.connect, ["large", "late", "late"])
        while not large.stats().evicted:
            large.extend({"blob": np.tile(BLOB, (10, 1))})
        writer = late.writer()
        writer.extend({"number": np.arange(90), "blob": np.tile(BLOB, (90, 1))})
        with Loop(lambda: large.add({"blob": BLOB})):
            numbers = learner.sample(90, fields=["number"], timeout=60)["number"]
        large.close()
        assert numbers.tolist() == list(range(90))


@pytest.mark.parametrize("store_bytes", [1, 50 << 20, 3 << 30, 5 << 30, 6 << 30, 400 << 30])
def test_the_memory_for_a_budget_gives_that_budget(store_bytes):
    memory = Budget.memory_for(store_bytes)
    assert store_bytes <= Budget.for_memory(memory).store_bytes <= store_bytes + 100
