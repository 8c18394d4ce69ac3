"""`save`, `load`, `export` and `import` with a bucket."""

import asyncio
import io
import itertools
import os
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import replaymesh as rm
from replaymesh._archive.file import RecordWriter
from replaymesh._archive.loading import Load
from replaymesh._objects import upload
from tests.backups.program import rows
from tests.cli.command import output_of, refusal_of
from tests.failures.support import free_port, frozen


def holding(*numbers, item_bytes=1):
    buffer, noise = rm.Buffer(capacity=1000), np.random.default_rng(0)
    for number in numbers:
        buffer.add({"x": number, "noise": noise.bytes(item_bytes)}, priority=1)
    return buffer


def loaded(url, **options):
    buffer = holding()
    buffer.load(url, **options)
    return [x for x, _ in rows(buffer)]


def test_a_key_is_taken_as_written(s3, folder, prefix):
    holding(1, 2).save(f"{folder}/a b%20?#é@")
    assert s3.keys(prefix) == [f"{prefix}/a b%20?#é@"]
    assert loaded(f"{folder}/a b%20?#é@") == [1, 2]


def test_the_four_commands(s3, folder, prefix):
    with rm.serve(rm.Table(capacity=100)) as server, server.connect() as buffer:
        buffer.extend({"x": [1, 2]}, [3, 4])
        buffer.flush()
        assert f"2 items to {folder}/a (" in output_of("save", server.address, f"{folder}/a")
        output_of("export", server.address, f"{folder}/b")
        output_of("load", server.address, f"{folder}/a", "--append")
        assert rows(buffer) == [(1, 3), (1, 3), (2, 4), (2, 4)]
        buffer.clear()
        output_of("import", server.address, f"{folder}/b")
        assert [x for x, _ in rows(buffer)] == [1, 2]

        buffer.clear()
        for x, name in enumerate(["episode=7/part-2", "episode=7/part-10", "episode=8/a", "_b/a"]):
            pq.write_table(pa.table({"x": [x]}), file := io.BytesIO())
            s3.store().put(f"{prefix}/set/{name}.parquet", file.getvalue())
        s3.store().put(f"{prefix}/settle/a.parquet", b"in another folder")
        assert "3 steps of 2 episodes" in output_of("import", server.address, f"{folder}/set")
        assert next(buffer.scan())["x"].tolist() == [0, 1, 2]
        assert "no such object" in refusal_of("import", server.address, f"{folder}/se")


@pytest.mark.parametrize("failure", [KeyboardInterrupt, rm.Timeout, "too large"])
def test_a_failed_upload_is_aborted_and_leaves_the_earlier_object(s3, folder, monkeypatch, failure):
    holding(1).save(f"{folder}/a")
    add, under_way = RecordWriter.add, []

    def fail_late(records, *record):
        if records.bytes > 24 << 20:
            under_way.append(s3.unfinished_uploads())
            if failure != "too large":
                raise failure
        add(records, *record)

    before = s3.unfinished_uploads()
    monkeypatch.setattr(RecordWriter, "add", fail_late)
    monkeypatch.setattr(upload, "MAX_PARTS", 3)
    with pytest.raises(rm.Error if failure == "too large" else failure):
        holding(*range(50), item_bytes=1 << 20).save(f"{folder}/a")
    assert (under_way[0], s3.unfinished_uploads()) == (before + 1, before)
    assert loaded(f"{folder}/a") == [1]


@pytest.mark.parametrize("size", [1 << 20, 1], ids=["as large", "smaller"])
def test_an_object_that_is_replaced_after_its_check_is_not_loaded(folder, monkeypatch, size):
    def save(x, size):
        saved = holding(x, item_bytes=size)
        saved.publish("policy", bytes(size))
        saved.save(f"{folder}/a", topics=True)

    save(1, 1 << 20)
    run = Load.run

    def replace_first(load):
        save(2, size)
        return run(load)

    monkeypatch.setattr(Load, "run", replace_first)
    buffer = holding(3)
    with pytest.raises(rm.Error, match="replaced while it was read"):
        buffer.load(f"{folder}/a", topics=True)
    assert (rows(buffer), buffer.version("policy")) == ([(3, 1)], None)


def test_a_missing_object_and_a_folder_are_named(folder):
    with pytest.raises(rm.InvalidInput, match=f"cannot load {folder}/a: there is no such object"):
        loaded(f"{folder}/a")
    for use in (holding(1).save, loaded):
        with pytest.raises(rm.InvalidInput, match="it is a folder"):
            use(f"{folder}/")
    with pytest.raises(rm.Error, match="no such bucket"):
        loaded("s3://absent/a")
    with pytest.raises(rm.Error, match=r"no such bucket|access is refused"):
        holding(1).save("s3://absent/a")


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("AWS_ACCESS_KEY_ID", "hunter2hunter2", r"access is refused.*InvalidAccessKeyId"),
        ("AWS_SECRET_ACCESS_KEY", "hunter2hunter2", r"access is refused.*SignatureDoesNotMatch"),
        ("AWS_ACCESS_KEY_ID", "hunter2hunter2\n", "line break"),
        ("AWS_ENDPOINT_URL", "http://ada:hunter2@127.0.0.1:{}", "reached .Connection refused"),
    ],
)
def test_errors_name_the_cause_and_no_credential(s3, folder, monkeypatch, name, value, cause):
    monkeypatch.setenv(name, value.format(free_port()))
    for use in (holding(1).save, loaded):
        with pytest.raises(rm.Error, match=cause) as caught:
            use(f"{folder}/a", timeout=0.4 if "ENDPOINT" in name else 60)
        for secret in ("hunter2", s3.access_key, s3.secret_key):
            assert secret not in str(caught.value)


def test_a_silent_store_is_named_in_time_and_does_not_hold_up_other_tasks(s3, folder):
    async def count_ticks():
        save = asyncio.ensure_future(holding(1).aio.save(f"{folder}/a", timeout=1))
        for ticks in itertools.count():
            if (await asyncio.wait([save], timeout=0.01))[0]:
                return ticks, save.exception()

    with frozen(s3.process.pid):
        began = time.monotonic()
        ticks, error = asyncio.run(count_ticks())
        assert time.monotonic() - began < 2 + 2
    assert "did not answer in time" in str(error) and ticks > 5


def test_topics_go_there_and_back_in_awaited_calls(folder):
    async def copy(saved, clone):
        await saved.aio.save(f"{folder}/a", topics=True)
        return await asyncio.gather(
            clone.aio.load(f"{folder}/a", topics=True), clone.aio.fetch("policy")
        )

    saved, value = holding(1), np.arange(3_000_000, dtype=np.uint32)
    saved.publish("policy", value, version=3)
    result, message = asyncio.run(copy(saved, holding()))
    assert result == rm.LoadResult(1, {}, {"policy": 3}) and np.array_equal(message.value, value)


def test_the_child_of_a_fork_is_told_and_does_not_hang(folder):
    holding(1).save(f"{folder}/a")
    if (child := os.fork()) == 0:
        try:
            loaded(f"{folder}/a")
        except rm.Error as error:
            os._exit("spawn" not in str(error))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_a_web_server_gives_a_file_and_takes_none(s3, folder, prefix):
    holding(1).save(f"{folder}/a b")
    url = f"{s3.filer}/buckets/{s3.bucket}/{prefix}/a%20b"
    assert loaded(url) == [1]
    with pytest.raises(rm.InvalidInput, match="use s3://"):
        holding(2).save(url)
