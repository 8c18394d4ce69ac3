"""A disk that answers with I/O errors, to more calls than writes and syncs."""

import errno
import io
import os
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest

from replaymesh.engine.volume import HOLE
from replaymesh_shard.storage import value_files, values
from replaymesh_shard.storage.value_writer import ValueWriter
from tests.storage.shards import numbers_in, segments, steps
from tests.storage.test_damage import records_of


def fail(*_):
    raise OSError(errno.EIO, os.strerror(errno.EIO))


def write(shard, numbers, padding_bytes=100):
    with shard.buffer.writer() as writer:
        writer.extend(steps(numbers, padding_bytes))


def test_a_write_is_taken_back_although_the_disk_cannot_tell_its_space(new_shard, monkeypatch):
    shard = new_shard()
    write(shard, range(10))
    storage, problems = shard.storage, []
    with monkeypatch.context() as broken:

        def retract(retract=storage.retract):
            retract()
            problems.append(storage.problem)
            broken.undo()

        broken.setattr(os, "writev", fail)
        broken.setattr(os, "fstatvfs", fail)
        broken.setattr(storage, "retract", retract)
        write(shard, range(10, 20))
    assert len(problems) == 1 and "cannot be written: Input/output error" in problems[0]
    shard = shard.after_kill()
    assert numbers_in(shard.buffer) == list(range(20))
    shard.kill()


def test_a_value_file_outlives_a_rewrite_that_fails_with_the_whole_disk(new_shard, monkeypatch):
    shard = new_shard(spill=True)
    write(shard, range(10), 1000)
    volume, job = shard.storage.values, Future()
    (file,) = volume._files.values()
    job.set_exception(OSError(errno.EIO, os.strerror(errno.EIO)))
    volume._plan_rewrite(file)
    volume._rewrite = volume._rewrite._replace(job=job)
    with monkeypatch.context() as broken:
        broken.setattr(os, "lstat", fail)
        volume._follow_rewrite(0.0)
    shard.storage._log.sync()
    shard.maintain()
    shard.storage.close()
    shard = shard.start_again()
    assert (len(shard.buffer), shard.state.parts["replay"].lost) == (10, 0)
    shard.kill()


def test_a_rewrite_whose_name_cannot_be_synced_leaves_no_file(tmp_path, monkeypatch):
    file = value_files.new_file(tmp_path, 1)
    Path(file.path).write_bytes(bytes(1000))
    monkeypatch.setattr(values, "sync_path", fail)
    with pytest.raises(OSError, match="Input/output error"):
        values._rewrite_durably(file, np.array([(0, 300, 1, 0, 0)], HOLE))
    assert list(tmp_path.iterdir()) == [Path(file.path)]


def test_each_value_file_is_synced_although_another_fails(tmp_path, monkeypatch):
    writer, tried = ValueWriter(tmp_path, 1), []
    for table in "abc":
        writer.file_for(table, 1000)
        writer.append(table, [b"value"])
    descriptors = [each.descriptor for each in writer.open.values()]
    monkeypatch.setattr(os, "fsync", lambda descriptor: tried.append(descriptor) or fail())
    writer.close()
    assert set(descriptors) <= set(tried) and writer.sync_error.errno == errno.EIO


def test_a_value_file_that_cannot_be_examined_is_finished(new_shard, monkeypatch):
    shard = new_shard(spill=True)
    write(shard, range(10), 1000)
    volume = shard.storage.values
    with monkeypatch.context() as broken:
        broken.setattr(os, "fstat", fail)
        volume._review(0.0)
    assert not volume._writer.open and len(volume._files) == 1
    shard.kill()


@pytest.mark.filterwarnings("ignore:shard 0 .* items")
@pytest.mark.parametrize("fault", ["passing", "middle", "growing", "end", "rest"])
def test_a_bad_sector_costs_only_its_records(new_shard, tmp_path, monkeypatch, caplog, fault):
    shard = new_shard()
    for start in range(0, 100, 10):
        write(shard, range(start, start + 10), 2000)
    shard.kill()
    (path,) = segments(tmp_path)
    size, open_path = path.stat().st_size, Path.open
    writes = [record.offset for record in records_of(path) if len(record.payload) > 2000]
    begin = (writes[3] + 8192) // 4096 * 4096
    bad, left = {
        "passing": (range(begin, begin + 4096), range(100)),
        "middle": (range(begin, begin + 4096), [*range(30), *range(40, 100)]),
        "growing": (range(begin, begin + 4096), [*range(30), *range(40, 100)]),
        "end": (range(writes[9], size), range(90)),
        "rest": (range(begin, size), range(30)),
    }[fault]
    failures = []

    class Disk(io.FileIO):
        def readinto(self, buffer):
            start = writes[2] if fault == "growing" and failures else bad.start
            if self.tell() < start:
                return super().readinto(memoryview(buffer)[: start - self.tell()])
            if self.tell() < bad.stop and not (fault == "passing" and failures):
                failures.append(self.tell())
                fail()
            return super().readinto(buffer)

    def open_on_disk(self, *args, **options):
        if self == path:
            return io.BufferedReader(Disk(self), 8192)
        return open_path(self, *args, **options)

    with monkeypatch.context() as broken:
        broken.setattr(Path, "open", open_on_disk)
        shard = shard.start_again()
    assert path.stat().st_size == size and 0 < len(failures) < 20
    assert ("is damaged" in caplog.text) == (fault != "passing")
    assert numbers_in(shard.buffer) == list(left)
    if fault in ("middle", "growing"):
        assert shard.state.parts["replay"].lost == 10
    shard.kill()
