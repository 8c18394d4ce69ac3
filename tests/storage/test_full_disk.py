"""Shard processes on a disk that really is full: a small tmpfs, in a mount namespace of its own."""

import errno
import itertools
import os
import resource
import subprocess
from pathlib import Path

import numpy as np
import pytest

import replaymesh as rm
from tests.storage.shards import numbers_in, steps
from tests.storage.test_kills import kill

DISK_BYTES = 16 << 20
QUEUE = rm.Table(name="queue", capacity=10**6, sampler="fifo", max_times_sampled=1)


@pytest.fixture
def small_disk(tmp_path):
    script = f'mount -t tmpfs -o size={DISK_BYTES} none "$0" && echo mounted && read _'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"mounted\n", "this test needs user namespaces"
        yield Path(f"/proc/{holder.pid}/root{tmp_path}")


def write_until_refused(writer, first=0):
    """Returns how many are written, with the last 100 still waiting."""
    for start in itertools.count(first, 100):
        writer.extend(steps(range(start, start + 100), 1000))
        while True:
            try:
                writer.flush(timeout=0.7)
                break
            except rm.Timeout as timeout:
                if "is full: enlarge it" in str(timeout):
                    return start + 100
                assert "storage" not in str(timeout)


def fill(path):
    with pytest.raises(OSError) as refusal, path.open("ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    assert refusal.value.errno == errno.ENOSPC


def test_writers_wait_for_room_that_samplers_make(small_disk):
    with rm.serve([QUEUE], directory=small_disk) as server, server.connect() as buffer:
        writer = buffer.writer()
        written = write_until_refused(writer)
        assert written * 1000 > 0.7 * DISK_BYTES
        kill(server)
        with server.connect() as learner:
            delivered = [learner.sample(1000)["number"] for _ in range(5)]
        writer.flush()
        kill(server)
        assert [*np.concatenate(delivered), *numbers_in(buffer)] == list(range(written))


def test_a_disk_that_another_program_fills(small_disk):
    with rm.serve([QUEUE], directory=small_disk) as server, server.connect() as buffer:
        writer = buffer.writer()
        writer.extend(steps(range(1000), 1000))
        writer.flush()
        fill(small_disk / "other")
        written = write_until_refused(writer, 1000)
        with server.connect() as learner:
            delivered = [learner.sample(10)["number"] for _ in range(50)]
            # The shard now starts with not one byte to spare.
            fill(small_disk / "other")
            kill(server)
            assert numbers_in(learner)[:500] == list(range(500, 1000))
        os.unlink(small_disk / "other")
        writer.flush()
        kill(server)
        assert [*np.concatenate(delivered), *numbers_in(buffer)] == list(range(written))


def test_a_disk_that_is_under_twice_the_live_data_is_enough(small_disk):
    table = rm.Table(capacity=9000, remover="lowest")
    with rm.serve([table], directory=small_disk) as server, server.connect() as buffer:
        for start in range(0, 30_000, 200):
            numbers = np.arange(start, start + 200)
            buffer.extend(steps(numbers, 1000), 1e6 - numbers)
            buffer.flush()
        kill(server)
        assert numbers_in(buffer) == list(range(9000))


def test_a_write_that_fails_half_way_is_finished_later(tmp_path):
    table = rm.Table(capacity=10**6)
    with rm.serve([table], directory=tmp_path) as server, server.connect() as buffer:
        before = resource.prlimit(server.pids[0], resource.RLIMIT_FSIZE)
        resource.prlimit(server.pids[0], resource.RLIMIT_FSIZE, (250_000, before[1]))
        writer = buffer.writer()
        written = write_until_refused(writer)
        with server.connect() as learner:
            assert len(learner.sample(10).ids) == 10
        resource.prlimit(server.pids[0], resource.RLIMIT_FSIZE, before)
        writer.flush()
        kill(server)
        assert numbers_in(buffer) == list(range(written))
