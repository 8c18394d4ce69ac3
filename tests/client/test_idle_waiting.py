"""A client that waits sleeps: hundreds of them may be waiting for one shard."""

import time

import pytest

import replaymesh as rm
from replaymesh.transport.zeromq import ZmqChannel


def cpu_share(wait):
    started, cpu_before = time.monotonic(), time.thread_time()
    with pytest.raises(rm.Timeout):
        wait()
    return (time.thread_time() - cpu_before) / (time.monotonic() - started)


def test_waiting_for_items_takes_next_to_no_cpu(new_buffer):
    buffer = new_buffer(capacity=10)
    assert cpu_share(lambda: buffer.sample(1, timeout=0.7)) < 0.2


def test_waiting_for_a_shard_that_is_gone_takes_next_to_no_cpu():
    with rm.serve([rm.Table(capacity=10)]) as server:
        buffer = server.connect()
    with buffer:
        assert cpu_share(lambda: buffer.writer(timeout=0.5).add({"x": 1})) < 0.2
        assert cpu_share(lambda: buffer.sample(1, timeout=0.5)) < 0.2


def test_no_call_sleeps_through_the_signal_that_it_waits_for(monkeypatch):
    with rm.serve([rm.Table(capacity=10)], shards=2) as server:
        # A missed signal usually costs only a short sleep. Here it would cost a long one.
        block = ZmqChannel.block
        monkeypatch.setattr(ZmqChannel, "block", lambda channel, _: block(channel, 20))
        started = time.monotonic()
        for _ in range(10):
            with rm.connect(server.address) as buffer:
                buffer.add({"x": 1})
                assert len(buffer.sample(1)) == 1
            assert time.monotonic() - started < 20
