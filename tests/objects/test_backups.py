"""The program of the operator's pods, with a bucket, and a buffer larger than its own memory."""

import contextlib
import signal
import time

import numpy as np
import pytest

import replaymesh as rm
from tests.backups import program
from tests.backups.program import rows
from tests.failures.support import eventually, memory_bytes
from tests.pipelines.weights import MIB

TABLE = rm.Table(capacity=1000, max_policy_lag=1)
#: The program starts with 50 MiB, so holding all items, or the value, would pass the bound.
ITEMS, TOPIC_MEBIBYTES, BOUND = 144, 144, 194 * MIB
TAKE = ("take", "--name=pong", "--keep=1")
OLD = "pong-20000101T000000Z.archive"


def weights():
    """Random, since SeaweedFS takes long to compress anything else."""
    return np.random.default_rng(7).integers(2**63, size=TOPIC_MEBIBYTES * MIB // 8)


@pytest.fixture(scope="module")
def source():
    with rm.serve(TABLE, shards=2) as server:
        with server.connect() as buffer:
            buffer.publish("policy", weights(), version=7)
            noise = np.random.default_rng(0)
            for x in range(ITEMS):
                buffer.add({"x": x, "policy_version": 7, "noise": noise.bytes(MIB)}, priority=x + 1)
        yield server


def finished(report, *arguments):
    """The report, and the process's peak memory."""
    with program.started(report, *arguments) as process:
        while process.poll() is None:
            with contextlib.suppress(StopIteration):  # It has just ended.
                peak = memory_bytes(process.pid, "VmHWM")
            time.sleep(0.02)
    print(f"{arguments[1]} took {peak >> 20} MiB")
    return program.read_report(report, process.returncode), peak


def test_a_backup_and_its_restore_stream(s3, source, folder, prefix, tmp_path):
    rm.Buffer(TABLE).save(f"{folder}/{OLD}")
    others = [f"{prefix}/{name}" for name in ("notes", f"older/{OLD}")]
    for key in others:
        s3.store().copy(f"{prefix}/{OLD}", key)
    taken, peak = finished(tmp_path / "report", source, *TAKE, folder)
    key = taken["location"].removeprefix(f"s3://{s3.bucket}/")
    assert s3.keys(prefix) == [*others, key]
    assert taken["bytes"] == s3.store().head(key)["size"] > (ITEMS + TOPIC_MEBIBYTES) * MIB
    assert (taken["items"], taken["topics"], taken["warning"]) == (ITEMS, 1, "")
    assert peak < BOUND

    # Its one shard would take the value whole.
    with rm.serve(TABLE, memory="4Gi") as clone, clone.connect() as buffer:
        restored, peak = finished(tmp_path / "report", clone, "restore", folder)
        assert restored == taken and peak < BOUND
        assert rows(buffer) == [(x, x + 1) for x in range(ITEMS)]
        message = buffer.fetch("policy")
        assert message.version == 7 and np.array_equal(message.value, weights())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["term", "kill"])
def test_a_backup_that_is_ended_shows_nothing_and_prunes_nothing(
    s3, source, folder, prefix, tmp_path, number
):
    rm.Buffer(TABLE).save(f"{folder}/{OLD}")
    before = s3.unfinished_uploads()
    with program.started(tmp_path / "report", source, *TAKE, folder) as process:
        eventually(lambda: s3.unfinished_uploads() > before, 60)
        process.send_signal(number)
        code = process.wait(20)
    assert s3.keys(prefix) == [f"{prefix}/{OLD}"]
    if number == signal.SIGTERM:
        assert "signal" in program.read_report(tmp_path / "report", code)["error"]
        assert s3.unfinished_uploads() == before


def test_what_is_not_there_is_named(source, folder, tmp_path):
    def error(*arguments):
        return program.run(tmp_path / "report", source, *arguments)["error"]

    assert "no backup" in error("restore", f"{folder}/")
    assert "no archive" in error("restore", f"{folder}/{OLD}")
    assert "no such bucket" in error("restore", "s3://absent/pong")
    assert "no such bucket" in error(*TAKE, "s3://absent/pong")
