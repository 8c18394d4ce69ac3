"""A shard with a failing disk, or a failing chore, holds nobody else up and loses nothing."""

import resource
import sys

import numpy as np
import pytest

import replaymesh as rm
from tests.failures.support import (
    Shard,
    assert_each_number_once,
    config_for,
    eventually,
    free_port,
    numbered,
    numbers_in,
)
from tests.storage.test_kills import kill


def limit_file_size(pid, size):
    """Returns what lifts the limit again."""
    before = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, before[1]))
    return lambda: resource.prlimit(pid, resource.RLIMIT_FSIZE, before)


def sizes(buffer):
    return [part.size for _, part in sorted(buffer.stats().per_shard.items())]


@pytest.mark.parametrize("limit", [0, 50_000], ids=["at once", "within a record"])
@pytest.mark.parametrize("is_killed", [False, True], ids=["mended", "killed"])
@pytest.mark.load
def test_writers_go_on_with_the_other_shards_after_a_write_error(tmp_path, limit, is_killed):
    with rm.serve(rm.Table(capacity=10**6), 3, directory=tmp_path) as server:
        buffer, written = server.connect(), 0

        def write(rounds):
            nonlocal written
            for _ in range(rounds):
                buffer.extend(numbered(written, 500))
                written += 500
                buffer.flush(timeout=10)

        with buffer:
            write(1)
            lift = limit_file_size(server.pids[1], limit)
            write(40)
            held = sizes(buffer)
            assert held[1] < 1000 and min(held[0], held[2]) > 5000
            assert_each_number_once(buffer, written)
            kill(server, 1) if is_killed else lift()
            eventually(lambda: write(2) or sizes(buffer)[1:2] > [held[1] + 500])
            kill(server, 1)
            assert_each_number_once(buffer, written)
    assert not list(tmp_path.rglob("*.damaged-*"))


def test_a_queue_is_read_from_the_other_shards_after_a_write_error(tmp_path):
    table = rm.Table(capacity=10**6, sampler="fifo", max_times_sampled=1)
    with rm.serve(table, 3, directory=tmp_path) as server, server.connect() as buffer:
        for shard in range(3):
            with buffer.writer(shard=shard) as writer:
                writer.extend(numbered(100 * shard, 100))
        lift = limit_file_size(server.pids[1], 0)
        delivered = [numbers_in(buffer.sample(10, timeout=10)) for _ in range(20)]
        with pytest.raises(rm.Timeout):
            buffer.sample(50, timeout=1)
        lift()
        delivered += [numbers_in(buffer.sample(10, timeout=20)) for _ in range(10)]
        assert sorted(np.concatenate(delivered)) == list(range(300))


#: Runs the shard's module with one method of each chore failing on its first calls.
_SABOTAGE = """
import itertools, pkgutil, runpy, sys
def sabotage(owner, name):
    owner = pkgutil.resolve_name(owner)
    method, calls = getattr(owner, name), itertools.count()
    def failing(*arguments):
        if next(calls) < 5:
            raise KeyError("a bug")
        return method(*arguments)
    setattr(owner, name, failing)
sabotage("replaymesh.engine.engine:Engine", "tick")
sabotage("replaymesh.engine.handover:Handover", "advance")
sabotage("replaymesh_shard.storage:Storage", "maintain")
sabotage("replaymesh_shard.server:Server", "_keep_house")
del sys.argv[:3]
runpy.run_module(sys.argv[0], run_name="__main__")
"""


def test_a_shard_outlives_exceptions_between_requests(tmp_path):
    address = f"127.0.0.1:{free_port()}"
    launcher = (sys.executable, "-c", _SABOTAGE)
    config, data = config_for([address]), tmp_path / "data"
    with Shard(tmp_path, config, launcher=launcher, directory=data) as shard:
        eventually(lambda: "a bug" in shard.log_path.read_text())
        with rm.connect(address) as buffer:
            buffer.extend(numbered(0, 10))
            with pytest.raises(rm.Timeout, match="nothing has been published"):
                buffer.fetch("policy", timeout=1)
            assert_each_number_once(buffer, 10)
        text = shard.log_path.read_text()
        chores = ("ending waits", "following the other shards", "the log", "housekeeping")
        assert [text.count(f"{chore} failed") for chore in chores] == [1] * 4
        assert text.count(" failed") == 4
