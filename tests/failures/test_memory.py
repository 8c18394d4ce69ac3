"""Neither a shard nor a writer outgrows its memory, whatever is offered or asked for."""

import os

import numpy as np
import pytest

import replaymesh as rm
from replaymesh.protocol import messages as m
from tests.failures import crowd
from tests.failures.support import MIB, ask, eventually, frozen, memory_bytes

pytestmark = pytest.mark.filterwarnings("ignore:.*evicts items early")


def test_a_writer_waits_for_a_paused_shard_in_bounded_memory():
    step = {"number": 0, "blob": np.frombuffer(os.urandom(MIB), np.uint8)}
    with rm.serve(rm.Table(capacity=1000)) as server, server.connect() as buffer:
        writer = buffer.writer(timeout=0.3)
        writer.add(step)
        writer.flush()
        before, taken = memory_bytes(os.getpid(), "VmRSS"), 1
        with frozen(*server.pids):
            with pytest.raises(rm.Timeout, match="shard 0 at"):
                while taken <= 1000:
                    writer.add(step | {"number": taken})
                    taken += 1
            assert memory_bytes(os.getpid(), "VmRSS") - before < 100 * MIB
        assert taken < 50
        writer.flush()
        held = np.concatenate([batch["number"] for batch in buffer.scan(fields=["number"])])
        assert held.tolist() == list(range(taken))


@pytest.mark.timeout(400)
@pytest.mark.load
def test_resident_memory_levels_off_over_20_turnovers_of_mixed_sizes():
    with rm.serve(crowd.table(), memory="192Mi") as server, server.connect() as buffer:
        (pid,), resident = server.pids, []
        with crowd.Crowd(server, 2) as writers:
            writers.offer(128 * MIB)
            turnover = buffer.stats().bytes
            for _ in range(20):
                writers.offer(turnover)
                crowd.check(buffer.sample(2))
                resident.append(memory_bytes(pid, "VmRSS") // MIB)
        assert buffer.stats().evicted > 10 * len(buffer)
        assert max(resident[10:]) <= 1.1 * max(resident[:10]), resident
        assert memory_bytes(pid, "VmHWM") < 192 * MIB


@pytest.mark.timeout(400)
@pytest.mark.load
def test_a_shard_offered_ten_times_its_memory_by_200_writers_stays_within_it():
    with rm.serve(crowd.table(), memory="256Mi") as server, server.connect() as buffer:
        (pid,) = server.pids
        with crowd.Crowd(server, 200) as writers:
            writers.offer(2560 * MIB)
        stats = buffer.stats()
        assert stats.inserted == writers.steps == stats.size + stats.evicted
        assert stats.bytes > 80 * MIB, "the shard leaves most of its memory unused"
        crowd.check(buffer.sample(8))
        assert memory_bytes(pid, "VmHWM") < 256 * MIB


@pytest.mark.load
def test_replies_that_learners_do_not_read_cannot_fill_a_shard(raw_client):
    table = rm.Table(capacity=64)
    with rm.serve(table, memory="256Mi") as server, server.connect() as buffer:
        buffer.extend({"blob": np.frombuffer(os.urandom(64 * 100_000), np.uint8).reshape(64, -1)})
        buffer.sample(1)
        (pid,), draw = server.pids, raw_client.draw_for(buffer)
        before = memory_bytes(pid, "VmRSS")
        # Replies of 100 kB and of 1 MB, which leave by different ways: 400 MB in all.
        for client, (count, requests) in enumerate([(1, 200)] * 10 + [(10, 20)] * 10):
            stuck = raw_client(server.address, rcvhwm=1, rcvbuf=4096)
            for _ in range(requests):
                stuck.send(draw(count))
            stuck.send(m.Publish(f"last of {client}", 1, 1, 1), b"!")
        eventually(lambda: len(ask(server.address, m.Summarize()).topics) == 20, seconds=60)
        assert len(buffer) == 64
        assert memory_bytes(pid, "VmHWM") - before < 64 * MIB
