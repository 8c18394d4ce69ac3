"""Changing the number of shard processes, with their items in them."""

import os
import signal
import threading
import time

import numpy as np
import pytest

import replaymesh as rm
from tests.failures.support import Traffic, assert_each_number_once, numbered

CAPACITY = 100_000
FILLED = CAPACITY * 9 // 10


def sizes(buffer):
    return [part.size for part in buffer.stats().per_shard.values()]


@pytest.mark.load
def test_a_nearly_full_table_loses_nothing_from_2_to_4_to_1_shards_under_traffic():
    with rm.serve(rm.Table(capacity=CAPACITY), shards=2) as server, server.connect() as buffer:
        buffer.extend(numbered(0, FILLED))
        buffer.flush()
        with Traffic(server.address, FILLED, CAPACITY * 94 // 100, steps_at_once=2) as traffic:
            server.scale(4, timeout=60)
            spread = sizes(buffer)
            assert len(spread) == 4 and min(spread) > CAPACITY // 5, spread
            server.scale(1, timeout=60)
        assert traffic.written > FILLED + 20
        assert len(server.pids) == 1
        assert_each_number_once(buffer, traffic.written)
        assert buffer.stats().inserted == traffic.written


@pytest.mark.load
def test_a_directory_restarts_with_other_shard_counts_and_survives_a_kill_meanwhile(tmp_path):
    table = rm.Table(capacity=CAPACITY)
    priorities = np.arange(FILLED) % 13 + 1.0

    def check(buffer):
        assert_each_number_once(buffer, FILLED)
        for batch in buffer.scan(8192):
            np.testing.assert_array_equal(batch.priorities, priorities[batch["number"]])
        assert buffer.fetch("policy").value == "weights"

    with rm.serve(table, directory=tmp_path) as server, server.connect() as buffer:
        buffer.extend(numbered(0, FILLED), priorities)
        buffer.publish("policy", "weights")
    with rm.serve(table, shards=3, directory=tmp_path) as server, server.connect() as buffer:
        assert min(sizes(buffer)) > CAPACITY // 4
        check(buffer)
        leaving, size = server.pids[2], sizes(buffer)[2]
        scaling = threading.Thread(target=server.scale, args=(2, 60))
        scaling.start()
        while sizes(buffer)[2:] == [size]:
            pass
        if leaving in server.pids:
            os.kill(leaving, signal.SIGKILL)
        scaling.join()
        assert len(server.pids) == 2
    with rm.serve(table, shards=1, directory=tmp_path) as server, server.connect() as buffer:
        check(buffer)
    assert [path.name for path in tmp_path.glob("shard-*")] == ["shard-0"]


def test_a_full_queue_scales_down_though_nobody_samples_and_a_writer_waits():
    table = rm.Table(capacity=1000, sampler="fifo", max_times_sampled=1, when_full="block")
    with rm.serve(table, shards=2) as server, server.connect() as buffer:
        with server.connect() as actor:
            actor.extend(numbered(0, 1000))
            actor.flush()
            actor.extend(numbered(1000, 1000))
            server.scale(1, timeout=20)
            taken = np.concatenate([buffer.sample(100)["number"] for _ in range(20)])
        np.testing.assert_array_equal(np.sort(taken), np.arange(2000))


@pytest.mark.load
def test_a_shard_that_was_removed_is_no_cause_for_a_warning_and_one_that_died_is(caplog):
    def warnings_after_use():
        for _ in range(10):
            len(buffer), time.sleep(0.03)
        return [each.getMessage() for each in caplog.records if each.levelname == "WARNING"]

    with rm.serve(rm.Table(capacity=100), shards=3) as server, server.connect() as buffer:
        assert len(buffer) == 0
        server.scale(2, timeout=60)
        assert warnings_after_use() == []
        os.kill(server.pids[1], signal.SIGKILL)
        assert "shard 1 has closed the connection" in warnings_after_use()
