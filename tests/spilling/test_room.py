"""What bounds a table that spills: the volume, and not the memory."""

import dataclasses
import re
import time

import numpy as np
import pytest

import replaymesh as rm
from replaymesh.model import volume_budget
from replaymesh.model.budget import Budget
from replaymesh.model.settings.resource import parse_bytes
from tests.failures.support import MIB, eventually, memory_bytes
from tests.spilling.support import (
    checked,
    disk_bytes,
    kill,
    numbers_in,
    report_of,
    serve,
    steps,
    value_files,
    write,
)
from tests.storage.embedded import config_of
from tests.storage.shards import Shard
from tests.storage.test_full_disk import DISK_BYTES, fill, small_disk  # noqa: F401


def bytes_read(pid):
    with open(f"/proc/{pid}/io") as counters:
        return int(next(line.split()[1] for line in counters if line.startswith("rchar")))


def await_steady_size(directory):
    """After its last write, a table may still give way to the log, and free files."""
    size = None
    while size != (size := disk_bytes(directory)):
        time.sleep(1.2)


@pytest.mark.load
def test_a_table_far_beyond_memory_is_restored_without_reading_its_values(tmp_path):
    with serve(tmp_path) as server, server.connect() as buffer:
        write(buffer, 0, 8000, size=50_000)
        stats = buffer.stats()
        assert (stats.size, stats.evicted) == (8000, 0)
        assert stats.bytes < 2 * MIB and 400e6 < stats.spilled_bytes < 420e6
        assert disk_bytes(tmp_path) < 1.03 * 400e6
        assert len(checked(buffer.sample(2000))) == 2000
        assert memory_bytes(server.pids[0], "VmHWM") < 192 * MIB
        kill(server)
        assert bytes_read(server.pids[0]) < 40e6
        assert numbers_in(buffer) == list(range(8000))


@pytest.mark.load
@pytest.mark.parametrize("remover", ["fifo", "uniform"])
def test_a_full_volume_evicts_says_so_and_is_never_exceeded(tmp_path, remover):
    with serve(tmp_path, size="64Mi", capacity=10_000, remover=remover) as server:
        with server.connect() as buffer, pytest.warns(rm.DataWarning) as warned:
            for start in range(0, 24_000, 500):
                write(buffer, start, 500)
                assert disk_bytes(tmp_path) < 64 * MIB
                checked(buffer.sample(50))
        assert "evicts items early, as the volume of shard 0 is full" in str(warned[0].message)
        cure = re.search(r"capacity of 10000 needs (\w+) of storage", str(warned[0].message))[1]
        held = report_of(server).tables["replay"]
        assert held.evicted["volume"] == 24_000 - held.size and not held.evicted["memory"]
        assert 0.5 * 64 * MIB < held.spilled_bytes < 0.6 * 64 * MIB
        with server.connect() as buffer, pytest.warns(rm.DataWarning):
            before = numbers_in(buffer)
            kill(server)
            assert numbers_in(buffer) == before
            buffer.sample(1)
            write(buffer, 24_000, 100)
        assert any("-0." not in path.name for path in value_files(tmp_path)) == (remover != "fifo")
    if remover == "fifo":
        assert before == list(range(24_000 - len(before), 24_000))
        with serve(tmp_path, size=cure, capacity=10_000) as server, server.connect() as buffer:
            write(buffer, 30_000, 10_000)
            assert len(buffer) == 10_000


def test_writes_that_come_faster_than_the_files_are_reviewed_stay_within_the_volume(tmp_path):
    table, now = rm.Table(capacity=100_000, spill=True), time.monotonic()
    config = dataclasses.replace(config_of(table), volume_bytes=16 * MIB)
    shard = Shard(tmp_path, config, Budget.for_memory(192 * MIB))
    shard.maintain = lambda: shard.storage.maintain(now)
    with pytest.warns(rm.DataWarning, match="evicts items early"):
        for start in range(0, 3000, 25):
            # Time passes only while writers must wait.
            while shard.storage.values.write_problem:
                now += 0.01
                shard.maintain(), time.sleep(0.001)
            write(shard.buffer, start, 25)
            assert disk_bytes(tmp_path) < 16 * MIB
    shard.kill()


def test_a_full_volume_blocks_and_says_so(tmp_path):
    queue = {"sampler": "fifo", "max_times_sampled": 1, "when_full": "block"}
    with serve(tmp_path, size="16Mi", **queue) as server, server.connect() as buffer:
        writer = buffer.writer()
        writer.extend(steps(0, 1500))
        with (
            pytest.warns(rm.DataWarning, match="blocks writers early, as the volume of shard 0"),
            pytest.raises(rm.Timeout, match=r"has filled the volume of shard 0.* of storage"),
        ):
            writer.flush(timeout=1.5)
        assert report_of(server).tables["replay"].is_volume_bound
        delivered = [number for _ in range(15) for number in checked(buffer.sample(100))]
        assert delivered == list(range(1500))
        writer.close()
        eventually(lambda: disk_bytes(tmp_path / "shard-0" / "values") < 5 * MIB)


@pytest.mark.filterwarnings("ignore:.*evicts items early")
@pytest.mark.load
def test_a_real_disk_bounds_it_and_another_program_cannot_empty_it(small_disk):  # noqa: F811
    with serve(small_disk) as server, server.connect() as buffer:
        write(buffer, 0, 4000)
        await_steady_size(small_disk)
        held = numbers_in(buffer)
        assert held == list(range(4000 - len(held), 4000))
        assert 0.4 * DISK_BYTES < len(held) * 10_000 < 0.75 * DISK_BYTES
        eventually(lambda: disk_bytes(small_disk) < 1.2 * len(held) * 10_000 + MIB)
        fill(small_disk / "other")
        writer = buffer.writer()
        writer.extend(steps(4000, 100))
        with pytest.raises(rm.Timeout, match=r"cannot write to its storage: .* is full"):
            writer.flush(timeout=1.5)
        assert numbers_in(buffer) == held
        (small_disk / "other").unlink()
        writer.close(timeout=30)
        assert numbers_in(buffer)[-100:] == list(range(4000, 4100))


@pytest.mark.filterwarnings("ignore:.*evicts items early")
def test_an_idle_table_gives_way_to_the_log_of_another(small_disk):  # noqa: F811
    with (
        serve(small_disk, rm.Table(name="plain", capacity=300)) as server,
        server.connect() as buffer,
        server.connect("plain") as plain,
    ):
        write(buffer, 0, 1500)
        before = len(buffer)
        write(plain, 0, 1500)
        assert numbers_in(plain) == list(range(1200, 1500))
        assert numbers_in(buffer)[-1] == 1499 and 0.3 * before < len(buffer) < 0.7 * before
        assert report_of(server).tables["replay"].evicted["volume"] == 1500 - len(buffer)


def test_room_comes_back_after_evictions_and_clear(tmp_path):
    with serve(tmp_path, size="256Mi", capacity=500) as server, server.connect() as buffer:
        write(buffer, 0, 4000)
        eventually(lambda: disk_bytes(tmp_path / "shard-0" / "values") < 500 * 10_000 + 6 * MIB)
        buffer.clear()
        eventually(lambda: not value_files(tmp_path))


@pytest.mark.load
def test_resizes_and_archives_neither_lose_nor_repeat_values(tmp_path):
    sequences = {"item": "sequence", "length": 8, "boundary": "drop"}
    with serve(tmp_path / "a", size="1Gi", **sequences) as server, server.connect() as buffer:
        write(buffer, 0, 3000)
        items = numbers_in(buffer)
        for shards in (3, 2, 4, 1):
            server.scale(shards)
            assert len(buffer.stats().per_shard) == shards and numbers_in(buffer) == items
            assert buffer.stats().spilled_bytes < 1.15 * 3000 * 10_000
        buffer.save(tmp_path / "archive")
        kill(server)
        assert numbers_in(buffer) == items
    with rm.Buffer(capacity=10_000, **sequences) as plain:
        plain.load(tmp_path / "archive")
        assert numbers_in(plain) == items
        plain.save(tmp_path / "archive")
    with serve(tmp_path / "b", shards=2, **sequences) as server, server.connect() as buffer:
        assert buffer.load(tmp_path / "archive").dropped == {}
        assert numbers_in(buffer) == items
        assert disk_bytes(tmp_path / "b") < 1.15 * 3000 * 10_000 + 10 * MIB


def test_data_that_would_not_fit_is_neither_scaled_down_nor_served(tmp_path):
    with serve(tmp_path, size="16Mi", shards=2) as server, server.connect() as buffer:
        for shard in range(2):
            write(buffer, 600 * shard, 600, shard=shard)
        with pytest.raises(rm.InvalidInput, match=r"would not fit into 1 shards' storage\.size"):
            server.scale(1)
    with pytest.raises(rm.InvalidInput, match=r"has spilled would not fit into storage\.size"):
        serve(tmp_path, size="8Mi", shards=2)
    with serve(tmp_path, size="16Mi", shards=2) as server, server.connect() as buffer:
        assert numbers_in(buffer) == list(range(1200))


def test_spilling_needs_storage():
    with pytest.raises(rm.InvalidInput, match=r"spill needs storage: use rm\.serve"):
        rm.Buffer(capacity=10, spill=True)
    with pytest.raises(rm.InvalidInput, match="spill needs storage: give serve a directory"):
        rm.serve(rm.Table(capacity=10, spill=True))


@pytest.mark.parametrize("memory", ["192Mi", "1Gi", "64Gi"])
def test_the_volume_for_some_values_is_the_least_that_holds_them(memory):
    budget = Budget.for_memory(parse_bytes(memory))
    for spilled in np.geomspace(1, 1e15, 16):
        size = volume_budget.volume_for(spilled, budget, 1 << 20)
        assert volume_budget.room_for_values(size, budget, 1 << 20) >= spilled
        assert volume_budget.room_for_values(int(0.99 * size), budget, 1 << 20) < spilled
