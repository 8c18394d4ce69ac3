"""Every wait has a timeout that says why, and ends on close() or Ctrl-C."""

import logging
import signal
import socket
import threading
import time

import numpy as np
import pytest

import replaymesh as rm
from replaymesh.protocol import calls
from tests.contract.helpers import assert_times_out, eventually, fill, in_thread, still_waiting

QUEUE = {"capacity": 3, "sampler": "fifo", "max_times_sampled": 1, "when_full": "block"}
#: The promise is a second. The rest is for a busy machine.
PROMPTLY_SECONDS = 5


def add_for_ever(buffer, _):
    writer = buffer.writer()
    while True:
        writer.add({"x": 0})


def flush_too_much(buffer, _):
    writer = buffer.writer()
    writer.extend({"x": np.arange(10)})
    writer.flush(timeout=None)


WAITS = {
    "sample": lambda buffer, _: buffer.sample(1, timeout=None),
    "batches": lambda buffer, _: next(buffer.batches(1, prefetch=2)),
    "fetch": lambda buffer, topic: buffer.fetch(topic, timeout=None),
    "add": add_for_ever,
    "flush": flush_too_much,
}


def test_a_timeout_says_how_far_the_table_is_from_min_size(any_buffer):
    buffer = any_buffer(capacity=300, min_size=100)
    fill(buffer, [1] * 7)
    began = time.monotonic()
    with pytest.raises(rm.Timeout):
        buffer.sample(5, timeout=0.2)
    assert 0.2 <= time.monotonic() - began < PROMPTLY_SECONDS
    name = buffer.settings.name
    cause = f"table {name!r} holds 7 of the 100 items that minSize asks for"
    assert_times_out(cause, buffer.sample, 5)

    fill(buffer, [1] * 93)
    assert [len(buffer.sample(size)) for size in (3, 4)] == [3, 4]
    assert buffer.stats().sampled == 7


def test_a_timeout_of_zero_takes_what_is_there(any_buffer):
    buffer = any_buffer(capacity=3)
    with pytest.raises(rm.Timeout, match=buffer.settings.name):
        buffer.sample(1, timeout=0)
    fill(buffer, [1])
    assert len(buffer.sample(1, timeout=0)) == 1


def test_an_iterator_times_out_for_each_batch(any_buffer):
    buffer = any_buffer(capacity=3)
    assert_times_out("is empty", lambda timeout: next(buffer.batches(1, timeout=timeout)))


def test_a_waiting_sampler_wakes_when_an_item_arrives(any_buffer):
    buffer = any_buffer(capacity=3)
    waiting = in_thread(buffer.sample, 1)
    assert still_waiting(waiting)
    buffer.writer().add({"x": 5})
    assert waiting.result(PROMPTLY_SECONDS)["x"] == 5


@pytest.mark.parametrize("wait", WAITS)
def test_close_ends_a_wait(any_buffer, topic, wait):
    buffer = any_buffer(**QUEUE)
    waiting = in_thread(WAITS[wait], buffer, topic)
    assert still_waiting(waiting)
    closing = in_thread(buffer.close, timeout=0.1)
    assert isinstance(waiting.exception(PROMPTLY_SECONDS), rm.Closed)
    assert isinstance(closing.exception(PROMPTLY_SECONDS), rm.Timeout | None)


def test_closing_a_writer_ends_its_wait_in_add(any_buffer):
    buffer = any_buffer(**QUEUE)
    writer = buffer.writer()
    waiting = in_thread(lambda: [writer.add({"x": 0}) for _ in range(10_000)])
    eventually(lambda: len(buffer) == 3)
    assert still_waiting(waiting)
    with pytest.raises(rm.Timeout):
        writer.close(timeout=0.05)
    assert isinstance(waiting.exception(PROMPTLY_SECONDS), rm.Closed)


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_a_wait_and_the_buffer_goes_on(any_buffer, topic, wait):
    buffer = any_buffer(**QUEUE)
    earlier_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    began = time.monotonic()
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
            WAITS[wait](buffer, topic)
    finally:
        signal.signal(signal.SIGINT, earlier_handler)
    assert time.monotonic() - began < PROMPTLY_SECONDS
    buffer.add({"x": 0})
    assert len(buffer.sample(1, timeout=30)) == 1


def test_a_long_wait_logs_its_reason(caplog, monkeypatch):
    monkeypatch.setattr(calls, "_FIRST_LOG_SECONDS", 0.05)
    buffer = rm.Buffer(capacity=9, min_size=5)
    with caplog.at_level(logging.INFO, "replaymesh"):
        waiting = in_thread(buffer.sample, 1, timeout=None)
        eventually(lambda: "holds 0 of the 5" in caplog.text)
    buffer.close()
    assert isinstance(waiting.exception(PROMPTLY_SECONDS), rm.Closed)


def test_a_long_connect_logs_its_reason(caplog, monkeypatch):
    monkeypatch.setattr(calls, "_FIRST_LOG_SECONDS", 0.05)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(rm.Timeout):
            rm.connect(f"127.0.0.1:{unused.getsockname()[1]}", timeout=2.5)
    assert caplog.text.count("waiting: no ReplayMesh buffer answers") == 1


def test_a_wait_with_several_reasons_logs_once_a_minute(caplog):
    wait = calls.Wait.begin(0, None, lambda: "its own")
    for now in range(140):
        wait.time_left(now, why=lambda: "another")
    assert caplog.messages == ["waiting: another"] * 3


def test_items_leave_in_the_background_though_no_call_follows(buffer_on):
    learner = buffer_on(3, capacity=300, sampler="fifo", max_times_sampled=1)
    delays = []
    with learner.table(learner.settings.name) as actor:
        writer = actor.writer()
        for x in range(9):
            writer.add({"x": x})
            began = time.monotonic()
            assert learner.sample(1, timeout=PROMPTLY_SECONDS)["x"] == x
            delays.append(time.monotonic() - began)
    assert min(delays) < 0.05
    assert np.median(delays) < 0.25


def test_updates_leave_in_the_background_though_no_call_follows(buffer_on):
    buffer = buffer_on(3, capacity=30)
    fill(buffer, [1])
    with buffer.table(buffer.settings.name) as learner:
        ids = learner.sample(1).ids
        learner.update_priorities(ids, [5])
        eventually(lambda: buffer.get(ids).priorities == 5, PROMPTLY_SECONDS)


def test_a_dead_address_is_named():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(rm.Timeout, match=f"{address}.*nothing listens"):
            rm.connect(address, timeout=0.1)


def test_a_timeout_that_no_float_holds_is_refused(new_buffer):
    buffer = new_buffer(capacity=1)
    buffer.add({"x": 1})
    for call in (
        buffer.flush,
        buffer.stats,
        buffer.writer,
        buffer.close,
        lambda timeout: buffer.sample(1, timeout=timeout),
        lambda timeout: buffer.batches(1, timeout=timeout),
        lambda timeout: buffer.fetch("topic", timeout=timeout),
    ):
        with pytest.raises(rm.InvalidInput, match="too large for a float"):
            call(timeout=10**400)
    assert len(buffer.sample(1, timeout=10**300)) == 1
