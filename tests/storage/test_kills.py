"""Shard processes with storage, killed at any moment."""

import contextlib
import itertools
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import replaymesh as rm
from tests.storage.shards import contents, numbers_in, steps

KILLS = 50
SHARDS = 5


def kill(server, shard=0):
    """Returns once the next process has been started, which is well before it answers."""
    pid = server.pids[shard]
    os.kill(pid, signal.SIGKILL)
    while server.pids[shard] == pid:
        time.sleep(0.005)


class Load:
    """On each shard: numbered items into a table and a queue, and weights that force compaction."""

    def __init__(self, server):
        self._server = server
        self.is_over = threading.Event()
        self.acknowledged = [0] * SHARDS
        self.delivered = []

    def write(self, shard):
        draws, written = random.Random(shard), []
        numbers = itertools.count(shard, SHARDS)
        with contextlib.ExitStack() as stack:
            buffers = [
                stack.enter_context(self._server.connect(name)) for name in ("kept", "queue")
            ]
            writers = [stack.enter_context(buffer.writer(shard=shard)) for buffer in buffers]
            while not self.is_over.is_set():
                batch = list(itertools.islice(numbers, draws.choice([1, 10, 200])))
                for writer in writers:
                    writer.extend(steps(batch))
                for writer in writers:
                    writer.flush()
                written += batch
                self.acknowledged[shard] += 1
        return written

    def publish(self):
        with self._server.connect("kept") as buffer:
            while not self.is_over.wait(0.02):
                buffer.publish("policy", bytes(2 << 20))

    def consume(self):
        with self._server.connect("queue") as queue:
            while not self.is_over.is_set():
                self.delivered += queue.sample(32, timeout=None)["number"].tolist()


@pytest.mark.load
def test_fifty_kills_under_load_lose_nothing_and_repeat_nothing(tmp_path, capfd):
    tables = [
        rm.Table(name="kept", capacity=10**7),
        rm.Table(name="queue", capacity=10**7, sampler="fifo", max_times_sampled=1),
    ]
    with rm.serve(tables, SHARDS, "256Mi", tmp_path) as server, ThreadPoolExecutor(16) as threads:
        load = Load(server)
        writers = [threads.submit(load.write, shard) for shard in range(SHARDS)]
        others = [threads.submit(load.publish), threads.submit(load.consume)]

        def keep_killing(shard):
            draws = random.Random(shard)
            for number in range(KILLS // SHARDS):
                # Most strike a shard that is taking writes, and some one that is still starting.
                seen = load.acknowledged[shard]
                while number % 4 < 3 and load.acknowledged[shard] < seen + 2:
                    assert not writers[shard].done(), writers[shard].exception()
                    time.sleep(0.002)
                time.sleep(draws.uniform(0, 0.1 if number % 4 < 3 else 0.4))
                kill(server, shard)

        try:
            list(threads.map(keep_killing, range(SHARDS)))
            # However fast the kills went, the queue has been read and a log compacted.
            first_segment = tmp_path / "shard-0" / "000000000001.log"
            while len(load.delivered) < 1000 or first_segment.exists():
                assert not any(thread.done() for thread in others)
                time.sleep(0.05)
        finally:
            load.is_over.set()
        written = sorted(number for writer in writers for number in writer.result())
        others[0].result()
        with server.connect("kept") as kept, server.connect("queue") as queue:
            while not others[1].done():
                queue.extend(steps([-1] * 32))
                time.sleep(0.05)
            others[1].result()
            assert numbers_in(kept) == written
            assert kept.stats().inserted == len(written)
            assert sorted(n for n in load.delivered + numbers_in(queue) if n >= 0) == written
    assert "damaged" not in capfd.readouterr().err


def test_priorities_topics_counters_and_settings_outlive_a_kill_and_a_stop(tmp_path):
    def snapshot(buffer):
        stats, message = buffer.stats(), buffer.fetch("policy")
        counters = (stats.capacity, stats.inserted, stats.sampled, stats.evicted)
        return contents(buffer), counters, message.version, message.value

    with rm.serve([rm.Table(capacity=100)], directory=tmp_path) as server:
        with server.connect() as buffer:
            buffer.extend(steps(range(120)))
            buffer.configure(capacity=50, alpha=1)
            buffer.publish("policy", "weights", version=7)
            buffer.update_priorities(buffer.sample(30).ids, np.arange(30))
            buffer.flush()
            before = snapshot(buffer)
        assert before[1] == (50, 120, 30, 70)
        time.sleep(3)
        kill(server)
        with server.connect() as buffer:
            assert snapshot(buffer) == before
            assert buffer.settings.alpha == 1
            buffer.update_priorities(buffer.sample(30).ids, np.arange(30) + 100)
            buffer.flush()
            before = snapshot(buffer)
    with (
        rm.serve([rm.Table(capacity=50)], directory=tmp_path) as server,
        server.connect() as buffer,
    ):
        assert snapshot(buffer) == before
    with pytest.raises(rm.InvalidInput, match="sampler cannot change"):
        rm.serve([rm.Table(capacity=50, sampler="uniform")], directory=tmp_path)


@pytest.mark.parametrize("has_storage", [True, False], ids=["storage", "memory only"])
def test_a_late_update_names_no_item_after_a_restart(tmp_path, has_storage):
    directory = tmp_path if has_storage else None
    with (
        rm.serve([rm.Table(capacity=2)], directory=directory) as server,
        server.connect() as buffer,
    ):
        buffer.extend(steps([0]), [1.0])
        late = buffer.sample(1).ids
        kill(server)
        buffer.extend(steps([1, 2]), [1.0, 1.0])
        buffer.flush()
        buffer.update_priorities(late, [1000.0])
        buffer.flush()
        assert sorted(contents(buffer).values()) == [(1, 1.0), (2, 1.0)]
        assert buffer.stats().stale_updates == 1
