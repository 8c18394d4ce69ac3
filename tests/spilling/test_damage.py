"""Value files that are damaged, missing, unreadable or slow."""

import os
import re
import threading
import time

import numpy as np
import pytest

import replaymesh as rm
from replaymesh.engine.volume import FILE_ADDRESSES, HOLE, Reading, checksum
from replaymesh_shard.storage import value_files as files
from tests.contract.helpers import in_thread
from tests.failures.support import eventually
from tests.spilling.support import (
    checked,
    disk_bytes,
    frames,
    kill,
    numbers_in,
    report_of,
    serve,
    steps,
    value_files,
    write,
)


def damage_frame(directory, number):
    wanted = frames(number, 10_000).tobytes()
    (path,) = [path for path in value_files(directory) if wanted in path.read_bytes()]
    with path.open("r+b") as file:
        file.seek(file.read().index(wanted) + 5000)
        file.write(b"\0\1\2\3")


@pytest.mark.parametrize("reader", ["sample", "get", "scan", "scale"])
@pytest.mark.load
def test_a_wrong_checksum_drops_just_the_items_that_need_the_value(tmp_path, reader):
    with serve(tmp_path) as server, server.connect() as buffer:
        write(buffer, 0, 100)
        ids = next(buffer.scan(100, ["number"])).ids
        damage_frame(tmp_path, 60)
        left = [number for number in range(100) if number not in (59, 60)]
        with pytest.warns(
            rm.DataWarning, match="shard 0 has dropped 2 items .* damaged or missing"
        ):
            if reader == "sample":
                assert set(checked(buffer.sample(2000))) == set(left)
            elif reader == "get":
                with pytest.raises(rm.InvalidInput, match="position 59 names no item"):
                    buffer.get(ids)
            elif reader == "scale":
                for shards in (4, 1):
                    server.scale(shards)
            assert numbers_in(buffer) == left
            buffer.sample(1)
        kill(server)
        assert numbers_in(buffer) == left
        table = report_of(server).tables["replay"]
        assert (table.evicted["damage"], table.lost) == (2, 0)


def test_a_reader_of_the_whole_table_says_that_it_lacks_damaged_items(tmp_path):
    readers = [
        lambda buffer: list(buffer.steps()),
        lambda buffer: list(buffer.scan()),
        lambda buffer: buffer.save(tmp_path / "archive"),
    ]
    with serve(tmp_path) as server:
        with server.connect() as buffer:
            write(buffer, 0, 100)
        for number, read in enumerate(readers, 1):
            damage_frame(tmp_path, 10 * number)
            with server.connect() as buffer, pytest.warns(rm.DataWarning) as caught:
                read(buffer)
            assert re.match(r"shard 0 has dropped \d items .* damaged", str(caught[0].message))


@pytest.mark.filterwarnings("ignore:shard 0 started without")
@pytest.mark.parametrize("fault", ["missing", "cut short"])
def test_a_start_counts_the_items_whose_values_are_gone(tmp_path, fault):
    with serve(tmp_path, size="64Mi") as server, server.connect() as buffer:
        write(buffer, 0, 400)
    path = value_files(tmp_path)[1]
    data = path.read_bytes()
    kept = 0 if fault == "missing" else len(data) // 2
    values = [data[at : at + 10_000] for at in range(kept // 10_000 * 10_000, len(data), 10_000)]
    gone = {number for number in range(401) if frames(number, 10_000).tobytes() in values}
    os.truncate(path, kept) if kept else path.unlink()
    left = [n for n in range(400) if n not in gone and n + 1 not in gone]
    with pytest.warns(rm.DataWarning, match=f"shard 0 has lost {400 - len(left)} items"):
        server = serve(tmp_path, size="64Mi")
    with server, server.connect() as buffer:
        assert len(buffer) == len(left) < 400 and numbers_in(buffer) == left


def test_a_file_that_cannot_be_read_costs_no_item(tmp_path):
    with (
        serve(tmp_path, rm.Table(name="other", capacity=100, spill=True), shards=2) as server,
        server.connect() as buffer,
        server.connect("other") as other,
    ):
        for shard in range(2):
            write(buffer, 50 * shard, 50, shard=shard)
        path = value_files(tmp_path)[1]
        write(other, 0, 10, shard=1)
        aside = path.rename(path.with_suffix(".aside"))
        path.mkdir()
        with pytest.warns(rm.DataWarning, match="leave out the items that shard 1 cannot give"):
            batch = buffer.sample(500)
        assert other.sample(5, timeout=0).missing_shards == ()
        assert batch.missing_shards == (1,) and set(checked(batch)) == set(range(50))
        assert "Is a directory" in report_of(server, 1).volume_problem
        with pytest.raises(rm.Error, match=r"shard 1 gives no items: .* cannot be read"):
            buffer.save(tmp_path / "archive")
        path.rmdir()
        aside.rename(path)
        eventually(lambda: buffer.sample(10).missing_shards == ())
        assert numbers_in(buffer) == list(range(100))


@pytest.mark.parametrize("direct", [True, False])
@pytest.mark.load
def test_a_read_that_hangs_holds_up_nothing_else(tmp_path, caplog, direct):
    with (
        serve(tmp_path, rm.Table(name="plain", capacity=1000), shards=2) as server,
        server.connect(direct=direct) as buffer,
        server.connect("plain", direct=direct) as plain,
    ):
        write(buffer, 0, 100, shard=1)
        # Opening a pipe waits for a writer, as a read waits for a disk that hangs.
        (path,) = value_files(tmp_path)
        aside = path.rename(path.with_suffix(".aside"))
        os.mkfifo(path)
        learners = [server.connect(direct=direct) for _ in range(6)]
        draws = [in_thread(learner.sample, 300) for learner in learners]
        for start in range(100, 130, 5):
            began = time.monotonic()
            write(buffer, start, 5, shard=1)
            write(plain, start, 5, shard=1)
            checked(plain.sample(100))
            assert len(buffer) == start + 5 and time.monotonic() - began < 1
            time.sleep(0.4)
        assert not any(draw.done() for draw in draws)
        assert "does not answer" not in caplog.text

        pipe = os.open(path, os.O_RDWR)
        aside.rename(path)
        for learner, draw in zip(learners, draws, strict=True):
            assert len(checked(draw.result(30))) == 300
            learner.close()
        os.close(pipe)
        assert numbers_in(buffer) == list(range(130))


@pytest.mark.load
@pytest.mark.filterwarnings("ignore:.*evicts items early")
@pytest.mark.parametrize("fault", ["missing", "unreadable"])
def test_a_file_that_cannot_be_rewritten_does_not_stop_the_others(tmp_path, fault):
    with serve(tmp_path, size="32Mi", remover="lowest") as server, server.connect() as buffer:
        priorities = np.random.default_rng(0).random(12_000)
        priorities[:200] = np.where(np.arange(200) % 50, 0, 2)
        for start in range(0, 12_000, 100):
            buffer.extend(steps(start, 100), priorities[start : start + 100])
            buffer.flush()
            if start == 500:
                (path := value_files(tmp_path)[0]).unlink()
                if fault == "unreadable":
                    path.mkdir()
            assert disk_bytes(tmp_path) < 32 << 20


def test_rewritten_files_give_what_they_were_given(tmp_path):
    random = np.random.default_rng(0)
    values = [random.bytes(size) for size in random.integers(257, 3000, 300)]
    holes = np.zeros(300, HOLE)
    holes["size"], holes["checksum"] = [len(v) for v in values], [checksum(v) for v in values]
    holes["file"], holes["offset"] = 7, np.cumsum(holes["size"]) - holes["size"]
    holes["at"] = holes["offset"]
    file, live = files.new_file(tmp_path, 7), holes
    with open(file.path, "wb") as target:
        target.write(b"".join(values))
    while len(live := live[random.random(len(live)) < 0.6]):
        file, size = files.rewrite(file, live)
        assert live["size"].sum() < size == os.stat(file.path).st_size
        assert size <= 20 + (live["size"] + 8).sum()
        file = files.read_extents(files.list_files(tmp_path)[-1])
        reading = Reading("replay", memoryview(bytearray(int(holes["size"].sum()))), holes)
        files.fill(reading, {7: file}, bypasses_cache=True)
        starts = 7 * FILE_ADDRESSES + holes["offset"].astype(int)
        is_gone = [any(a <= start < b for a, b in reading.damaged) for start in starts]
        assert holes[~np.array(is_gone)].tolist() == live.tolist()

        cut = int(random.integers(size + 1))
        first = file.lacking(cut)[0] - 7 * FILE_ADDRESSES
        is_cut = file.locate(live["offset"]) + live["size"] > cut
        assert ((live["offset"] + live["size"] > first) == is_cut).all()
    with open(file.path, "r+b") as target:
        target.seek(21)
        target.write(b"\xff")
    assert files.read_extents(file) is None


@pytest.mark.load
@pytest.mark.filterwarnings("ignore:.*(evicts items early|priority updates)")
def test_kills_during_rewrites_lose_no_value(tmp_path):
    with (
        serve(tmp_path, size="32Mi", remover="uniform") as server,
        server.connect() as buffer,
        server.connect() as learner,
    ):
        is_done = threading.Event()

        def keep_writing():
            with buffer.writer() as writer:
                for start in range(0, 10**9, 50):
                    writer.extend(steps(start, 50))
                    writer.flush()
                    if is_done.is_set():
                        return start + 50

        writing = in_thread(keep_writing)
        try:
            for _ in range(6):
                inserted = learner.stats().inserted
                while learner.stats().inserted < inserted + 2000:
                    checked(learner.sample(100))
                kill(server)
        finally:
            is_done.set()
        written, held = writing.result(60), numbers_in(learner)
        table = report_of(server).tables["replay"]
        assert (table.evicted["damage"], table.lost) == (0, 0)
        assert len(set(held)) == len(held) == written - table.evicted["volume"]
        assert any("-0." not in path.name for path in value_files(tmp_path))
