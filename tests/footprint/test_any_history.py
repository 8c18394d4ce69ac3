"""Memory and archives stay near the size of the steps, whatever has happened to a table."""

import io
import os
import random

import numpy as np
import pytest

import replaymesh as rm
from replaymesh import _archive
from tests.footprint.simulated import Shards
from tests.footprint.streams import FACTOR, INDEX_BYTES, Streams

pytestmark = pytest.mark.load

SEEDS = range(int(os.environ.get("FOOTPRINT_SEEDS", "12")))
STEP_BYTES = (100, 1000, 10_000, 300, 100_000, 3000, 100, 30_000, 2100, 1_000_000, 200, 5000)
#: A shard leaves this much waste alone.
SLACK_BYTES = 128 << 10
MAX_SHARDS = 4


class History:
    def __init__(self, seed):
        self.random = draws = random.Random(seed)
        obs_bytes = STEP_BYTES[seed % len(STEP_BYTES)] - 8
        most_steps = min(30_000, max(120, 12_000_000 // obs_bytes))
        while True:
            length = draws.choice([1, 1, 2, 8, 20, 65])
            stride = draws.choice([1, 1, max(1, length // 2), length])
            stack, has_next = draws.choice([1, 1, 2, 4]), draws.random() < 0.5
            self.streams = streams = Streams(obs_bytes, stack, has_next, length, stride)
            self.envs, self.writer_count = draws.choice([1, 1, 2, 5]), draws.choice([1, 1, 2])
            # Any shard with part of a stream holds an item's worth of steps, so streams are longer.
            if most_steps >= 60 * streams.reach * self.envs * self.writer_count:
                break
        self.remover = draws.choice(["fifo", "fifo", "fifo", "lowest", "uniform"])
        self.table = rm.Table(
            capacity=most_steps // stride, remover=self.remover, **streams.settings()
        )
        memory = draws.choice([192 << 20, 1 << 30]) if obs_bytes < 500_000 else 1 << 30
        self.shards = Shards(self.table, draws.randint(1, 3), memory, seed=seed)
        self.shards.world.tell(f"{streams}, {self.envs} x {self.writer_count}, {self.remover}")
        self.written = 0

    def run(self, buffer):
        self.buffer = buffer
        self.writers = [self.buffer.writer(num_envs=self.envs) for _ in range(self.writer_count)]
        self.write(self.random.choice([0.9, 1.3]))
        tags = self.check()
        actions = [self.resize] * 4 + [self.compact_and_restart, self.save_and_load, self.write]
        for action in self.random.choices(actions, k=6):
            self.shards.world.tell(action.__name__)
            action()
            before, tags = tags, self.check()
            assert action == self.write or np.array_equal(tags, before)
        self.streams.check_items(self.buffer)

    def write(self, share=0.4):
        times = share * self.table.capacity * self.streams.stride / self.envs / len(self.writers)
        priorities = np.random.default_rng(self.written)
        for _ in range(10):
            begin, self.written = self.written, self.written + 1 + int(times / 10)
            for number, writer in enumerate(self.writers):
                streams = number * self.envs + np.arange(self.envs)
                steps = self.streams.steps(streams, begin, self.written)
                writer.extend(steps, priorities.random(steps["tag"].shape))
                writer.flush()

    def resize(self):
        present = self.shards.cluster.config.shards
        self.shards.scale(self.random.choice([n for n in range(1, MAX_SHARDS + 1) if n != present]))

    def compact_and_restart(self):
        self.shards.restart(compacts=self.random.random() < 0.7)

    def save_and_load(self):
        file, tags = io.BytesIO(), self.streams.first_tags(self.buffer)
        assert _archive.write(file, [self.buffer._table], 60) == {}
        self.check_size(file.tell(), tags, 4096)
        loaded = _archive.read(file, [self.buffer._table], False, 60)
        assert loaded == {"replay": (rm.LoadResult(len(tags), {}), [])}

    def check(self):
        tags = np.sort(self.streams.first_tags(self.buffer))
        stats = self.buffer.stats()
        assert len(np.unique(tags)) == len(tags) == stats.size
        self.check_size(stats.bytes, tags, SLACK_BYTES * stats.shards)
        return tags

    def check_size(self, size, tags, slack):
        index = len(tags) * INDEX_BYTES.get(self.remover, INDEX_BYTES["other"])
        assert size <= FACTOR * self.streams.needed_bytes(tags) + index + slack


@pytest.mark.parametrize("seed", SEEDS)
def test_a_table_stays_near_the_size_of_its_steps(seed):
    history = History(seed)
    history.shards.run(history.run)
