"""Buffers and writers that nobody uses any more cost nothing, with no help from the collector."""

import contextlib
import gc
import os
import pickle
import sys
import threading
import weakref

import numpy as np
import pytest

import replaymesh as rm
from tests.contract.helpers import column, eventually, in_thread

QUEUE = {"sampler": "fifo", "max_times_sampled": 1, "when_full": "block"}


@pytest.fixture
def no_collector():
    gc.freeze()  # A test's own collection then looks only at what that test has made.
    gc.disable()
    yield
    gc.enable()
    gc.unfreeze()


def leave_items_queued(buffer):
    buffer.writer().extend({"x": np.arange(3)})


def learn(buffer):
    for prefetch in (0, 2):
        batch = next(buffer.batches(2, prefetch=prefetch))
        buffer.update_priorities(batch.ids, [1, 2])
    buffer.add({"x": 1})


def fail(buffer):
    calls = [
        lambda: buffer.add({"y": 1}),
        lambda: buffer.get([12345]),
        lambda: buffer.fetch("nothing", timeout=0.01),
        lambda: buffer.sample(100, timeout=0.01),
        lambda: (buffer.extend({"x": np.arange(150)}), buffer.flush(timeout=0.01)),
    ]
    for call in calls:
        with contextlib.suppress(rm.Error):
            call()


def administer(buffer):
    buffer.publish("policy", 1)
    buffer.configure(capacity=90)
    assert len(pickle.loads(pickle.dumps(buffer))) == len(next(buffer.scan()))
    in_thread(buffer.add, {"x": 1}).result(30)


@pytest.mark.parametrize("settings", [{}, QUEUE], ids=["replay", "queue"])
@pytest.mark.parametrize("use", [leave_items_queued, learn, fail, administer, rm.Buffer.close])
def test_a_dropped_in_process_buffer_is_freed_at_once(no_collector, use, settings):
    buffer = rm.Buffer(capacity=100, **settings)
    buffer.extend({"x": np.arange(10)})
    use(buffer)
    parts = [buffer, buffer._session, buffer._local._engine, buffer._local._engine.state]
    references = [weakref.ref(part) for part in parts]
    del buffer, parts
    eventually(lambda: not any(reference() for reference in references), seconds=2)

    gc.set_debug(gc.DEBUG_SAVEALL)
    gc.collect()
    gc.set_debug(0)
    kinds = {type(each) for each in gc.garbage}
    gc.garbage.clear()
    assert not [kind for kind in kinds if kind.__module__.startswith("replaymesh")]


def test_a_writer_and_a_scan_outlive_their_in_process_buffer(no_collector):
    buffer = rm.Buffer(capacity=100)
    buffer.add({"x": 1})
    writer, scan, session = buffer.writer(), buffer.scan(), weakref.ref(buffer._session)
    del buffer
    writer.add({"x": 2})
    writer.flush(timeout=5)
    writer.add({"x": 3})
    assert [batch["x"].tolist() for batch in scan] == [[1]]
    del writer, scan
    assert session() is None


def test_a_dropped_connection_delivers_and_then_releases_its_sockets(buffer_on, no_collector):
    reader = buffer_on(1, capacity=100)
    assert len(reader) == 0
    descriptors = len(os.listdir("/dev/fd"))
    buffer = rm.connect(reader.address, reader.settings.name)
    buffer.extend({"x": np.arange(10)})
    learn(buffer)
    channel = weakref.ref(buffer._session.channel)
    del buffer
    eventually(lambda: channel() is None and len(os.listdir("/dev/fd")) <= descriptors)
    assert len(reader) == 11


def count_calls(action):
    """Of Python functions and built-ins, on a new thread."""
    events = []

    def run():
        sys.setprofile(lambda *_: events.append(1))
        action()
        sys.setprofile(None)

    in_thread(run).result(30)
    return len(events)


def test_a_threads_first_add_and_flush_do_not_depend_on_the_number_of_threads():
    buffer, end = rm.Buffer(capacity=1000), threading.Event()

    def first_add():
        buffer.add({"x": 1})
        buffer.flush()

    count_calls(first_add)
    alone = count_calls(first_add)
    others = [in_thread(lambda: (buffer.add({"x": 1}), end.wait(60))) for _ in range(300)]
    eventually(lambda: len(buffer) == 302)
    crowded = count_calls(first_add)
    end.set()
    assert all(other.result(30)[1] for other in others)
    assert crowded < alone + 150


def test_the_open_episode_of_a_thread_that_has_ended_is_closed_by_the_next(new_buffer):
    buffer = new_buffer(capacity=100, item="sequence", length=3, boundary="pad")
    thread = threading.Thread(target=buffer.add, args=({"x": 1},))
    thread.start()
    thread.join()
    buffer.add({"x": 2})
    buffer.flush()
    assert column(buffer, "x") == [[1, 0, 0]]
