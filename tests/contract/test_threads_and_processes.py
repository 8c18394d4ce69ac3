"""Buffers that are shared by threads, pickled, forked or sent to a spawned process."""

import copy
import itertools
import pickle
import subprocess
import sys

import numpy as np
import pytest

import replaymesh as rm
from tests.contract.children import append, in_process
from tests.contract.helpers import column, eventually, fill, in_thread, only_batch, priorities_by

# Forking with threads running is the very thing under test.
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")


def test_each_thread_has_its_own_stream_and_sees_its_own_writes(any_buffer):
    buffer = any_buffer(capacity=30_000, fields={"x": {"stack": 2}})

    def act(first):
        for x in range(first, first + 500):
            buffer.add({"x": x})
        assert [first + 498, first + 499] in column(buffer, "x")

    def learn():
        for batch in itertools.islice(buffer.batches(16, timeout=30), 100):
            assert set(np.diff(batch["x"]).flat) <= {0, 1}
            buffer.update_priorities(batch.ids, batch["x"][:, 1])

    threads = [in_thread(learn), in_thread(learn), *(in_thread(act, n * 1000) for n in range(4))]
    for thread in threads:
        thread.result(60)
    expected = [[n * 1000 + max(0, x - 1), n * 1000 + x] for n in range(4) for x in range(500)]
    assert sorted(column(buffer, "x")) == expected


def test_threads_that_share_a_writer_lose_nothing(any_buffer):
    buffer = any_buffer(capacity=30_000)
    with buffer.writer() as writer:

        def write(first):
            for x in range(first, first + 300):
                writer.add({"x": x, "large": np.zeros(10_000)})

        for thread in [in_thread(write, first) for first in (0, 300, 600)]:
            thread.result(60)
    assert sorted(column(buffer, "x")) == list(range(900))


def test_steps_of_a_thread_that_has_ended_arrive(any_buffer):
    buffer = any_buffer(capacity=30)
    in_thread(buffer.add, {"x": 1}).result(30)
    eventually(lambda: len(buffer) == 1)


@pytest.mark.parametrize("duplicate", [lambda b: pickle.loads(pickle.dumps(b)), copy.deepcopy])
def test_pickling_an_in_process_buffer_copies_it(duplicate):
    buffer = rm.Buffer(capacity=4, fields={"obs": {"stack": 2}})
    buffer.extend({"x": np.arange(6), "obs": np.arange(6)}, np.arange(6) - 3.0)
    buffer.configure(alpha=0.25)
    twin = duplicate(buffer)
    buffer.clear()
    assert (len(twin), twin.settings) == (4, buffer.settings)
    assert column(twin, "obs") == [[1, 2], [2, 3], [3, 4], [4, 5]]
    assert priorities_by(twin) == {2: -1, 3: 0, 4: 1, 5: 2}
    twin.add({"x": 6, "obs": 6})
    assert (priorities_by(twin)[6], len(buffer)) == (2, 0)


def test_an_empty_buffer_a_batch_and_a_message_can_be_pickled():
    buffer = pickle.loads(pickle.dumps(rm.Buffer(capacity=4, fields={"t": {"ragged": True}})))
    buffer.add({"t": [1, 2]})
    buffer.publish("policy", "weights")
    batch, message = pickle.loads(pickle.dumps((buffer.sample(2), buffer.fetch("policy"))))
    assert batch["t"][1].tolist() == [1, 2]
    assert buffer.poll("policy", after=message) is None


def test_ids_of_a_buffer_do_not_name_other_items_in_its_copy():
    buffer = rm.Buffer(capacity=2)
    fill(buffer, [1] * 5)
    ids, twin = only_batch(buffer).ids, pickle.loads(pickle.dumps(buffer))
    twin.update_priorities(ids, [3, 4])
    assert priorities_by(twin) in ({3: 1, 4: 1}, {3: 3, 4: 4})


def test_writing_to_a_forked_in_process_buffer_points_to_serve():
    buffer = rm.Buffer(capacity=10)
    writer = buffer.writer()
    writer.add({"x": 1})
    buffer.add({"x": 2})
    ids = only_batch(buffer).ids
    changes = [
        lambda: buffer.add({"x": 3}),
        lambda: writer.add({"x": 3}),
        lambda: buffer.update_priorities(ids, [5, 5]),
        lambda: buffer.publish("policy", 1),
        buffer.clear,
    ]
    for change in changes:
        assert "rm.serve" in str(in_process("fork", change)())
    assert sorted(in_process("fork", column, buffer, "x")()) == [1, 2]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_two_processes_append_while_a_third_learns(buffer_on, method):
    buffer = buffer_on(2, capacity=2000)
    buffer.add({"x": 400})
    actors = [in_process(method, append, buffer, first) for first in (0, 200)]
    batches = buffer.batches(8)

    def learn_from_a_full_table():
        batch = next(batches)
        buffer.update_priorities(batch.ids, batch["x"] + 1)
        return batch.table_size == 401

    eventually(learn_from_a_full_table, seconds=100)
    assert [result() for result in actors] == [None, None]
    assert sorted(column(buffer, "x")) == list(range(401))


def test_a_copy_of_a_connection_has_its_own_streams_and_randomness(buffer_on):
    buffer = buffer_on(1, capacity=2000, seed=1, fields={"x": {"stack": 2}})
    buffer.extend({"x": np.arange(1000)})
    buffer.flush()

    def draw_and_write(own):
        drawn = tuple(own.sample(20).ids)
        own.add({"x": 5000})
        own.flush()
        return drawn

    with pickle.loads(pickle.dumps(buffer)) as twin:
        draws = [in_process("fork", draw_and_write, buffer)() for _ in range(2)]
        draws += [draw_and_write(twin), draw_and_write(buffer)]
    assert len(set(draws)) == 4
    assert column(buffer, "x")[1000:] == [[5000, 5000]] * 3 + [[999, 5000]]


@pytest.mark.parametrize("ending", ["", "del buffer"])
def test_a_script_that_never_closes_its_buffer_exits_and_loses_nothing(buffer_on, ending):
    buffer = buffer_on(1, capacity=100)
    script = (
        "import sys, replaymesh as rm\n"
        "buffer = rm.connect(*sys.argv[1:])\n"
        f"for x in range(50): buffer.add(dict(x=x))\n{ending}"
    )
    command = [sys.executable, "-c", script, buffer.address, buffer.settings.name]
    ended = subprocess.run(command, capture_output=True, timeout=60)
    assert (ended.returncode, ended.stderr) == (0, b"")
    assert column(buffer, "x") == list(range(50))
