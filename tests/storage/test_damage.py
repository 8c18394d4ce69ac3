"""Torn tails, damage, and directories that are not this shard's."""

import itertools
import random
import struct
import time
import tracemalloc

import pytest

import replaymesh as rm
from replaymesh.engine import journal as j
from replaymesh_shard.storage import UnusableDirectory
from replaymesh_shard.storage.records import Header, SegmentReader, encode_header, encode_record
from tests.storage.embedded import config_of
from tests.storage.shards import Shard, numbers_in, segments, steps


def write(shard, numbers, padding_bytes=100):
    """One record, which no later one continues."""
    with shard.buffer.writer() as writer:
        writer.extend(steps(numbers, padding_bytes))


def records_of(path, kind=j.Wrote):
    with path.open("rb") as file:
        return [found for found in SegmentReader(file) if isinstance(found.entry, kind)]


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x40
    path.write_bytes(data)
    return bytes(data)


def files_in(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.name != "lock"}


def replace_log(directory, files):
    for name in files_in(directory):
        (directory / name).unlink()
    for name, data in files.items():
        (directory / name).write_bytes(data)


def test_a_tail_torn_anywhere_is_dropped_without_alarm(new_shard, tmp_path, caplog):
    shard = new_shard()
    write(shard, [0], 4)
    (path,) = segments(tmp_path)
    first_end = path.stat().st_size
    write(shard, [1], 4)
    shard.kill()
    whole = path.read_bytes()
    for length in [*range(0, 70, 7), *range(first_end - 2, len(whole), 7)]:
        replace_log(tmp_path, {path.name: whole[:length]})
        shard = shard.start_again()
        write(shard, [2], 4)
        shard = shard.after_kill()
        assert numbers_in(shard.buffer) == ([0, 2] if length >= first_end else [2])
        shard.kill()
    assert not caplog.records


def test_the_zeros_that_a_power_cut_leaves_are_a_torn_tail(new_shard, tmp_path, caplog):
    shard = new_shard()
    write(shard, range(5))
    shard.kill()
    with segments(tmp_path)[-1].open("ab") as file:
        file.write(bytes(10_000))
    assert numbers_in(shard.start_again().after_kill().buffer) == list(range(5))
    assert not caplog.records


@pytest.mark.parametrize("record", [1, 4], ids=["middle", "last"])
@pytest.mark.parametrize(
    "byte", [0, 6, 15, 40, 500], ids=["marker", "length", "size", "entry", "load"]
)
def test_damage_costs_one_record_and_the_file_is_kept(new_shard, tmp_path, caplog, record, byte):
    shard = new_shard()
    for start in range(0, 50, 10):
        write(shard, range(start, start + 10))
    shard.kill()
    (path,) = segments(tmp_path)
    damaged = flip(path, records_of(path)[record].offset + byte)
    expected = [number for number in range(50) if number // 10 != record]

    shard = shard.start_again()
    assert numbers_in(shard.buffer) == expected
    assert f"{path} is damaged" in caplog.text
    shard.finish_maintenance()
    assert path.with_suffix(".damaged-1").read_bytes() == damaged
    caplog.clear()
    assert numbers_in(shard.after_kill().buffer) == expected
    assert not caplog.records


def test_a_kill_before_the_file_is_set_aside_loses_nothing_more(new_shard, tmp_path):
    shard = new_shard()
    for start in range(0, 3000, 500):
        write(shard, range(start, start + 500))
    shard.kill()
    path = segments(tmp_path)[0]
    damaged = flip(path, records_of(path)[0].offset + 500)
    for slices in range(6):
        shard = shard.start_again()
        for _ in range(slices):
            shard.maintain()
        shard.kill()
    shard = shard.start_again()
    shard.finish_maintenance()
    assert numbers_in(shard.buffer) == list(range(500, 3000))
    assert path.with_suffix(".damaged-1").read_bytes() == damaged


def test_steps_are_never_joined_across_a_lost_record(new_shard, tmp_path):
    shard = new_shard(item="sequence", length=2, boundary="drop", capacity=120)  # blocks of 48
    with shard.buffer.writer() as writer:
        for number in range(120):
            writer.add({"number": number})
            writer.flush()
    shard.kill()
    (path,) = segments(tmp_path)
    whole, lost = path.read_bytes(), records_of(path)[:12]
    for record, byte in itertools.product(lost, (0, 130)):
        replace_log(tmp_path, {path.name: whole})
        flip(path, record.offset + byte)
        shard = shard.start_again()
        pairs = [pair for batch in shard.buffer.scan(100) for pair in batch["number"].tolist()]
        assert 60 < len(pairs) < 119
        assert all(second == first + 1 for first, second in pairs)
        shard.kill()


@pytest.mark.parametrize("kind", [None, j.Began, j.SchemaFixed])
def test_a_lost_header_config_or_schema_costs_no_item(new_shard, tmp_path, kind):
    shard = new_shard()
    write(shard, range(10))
    shard.after_kill().kill()
    path = segments(tmp_path)[0]
    flip(path, records_of(path, kind)[0].offset + 40 if kind else 9)
    assert numbers_in(shard.start_again().buffer) == list(range(10))


def test_a_missing_segment_is_reported(new_shard, tmp_path, caplog):
    shard = new_shard()
    for number in range(3):
        write(shard, [number])
        shard = shard.after_kill()
    shard.kill()
    segments(tmp_path)[1].unlink()
    assert numbers_in(shard.start_again().buffer) == [0, 2]
    assert "lacks the segment before" in caplog.text


def test_a_record_inside_a_users_data_is_not_replayed(new_shard, tmp_path):
    shard = new_shard()
    write(shard, range(10))
    shard.buffer.publish("log", encode_record(0, j.Cleared("replay", j.Ledger()), b""))
    shard.kill()
    (path,) = segments(tmp_path)
    flip(path, records_of(path, j.Published)[0].offset)
    assert numbers_in(shard.start_again().buffer) == list(range(10))


def test_a_claimed_length_allocates_nothing(new_shard, tmp_path):
    class Huge(bytes):
        def __len__(self):
            return 1 << 30

    shard = new_shard()
    shard.kill()
    (path,) = segments(tmp_path)
    with path.open("ab") as file:
        file.write(encode_record(file.tell(), j.Inherited(1), Huge()))
    assert struct.pack("<Q", 1 << 30) in path.read_bytes()
    tracemalloc.start()
    shard.start_again()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 8 << 20


def test_random_damage_never_yields_a_wrong_or_repeated_item(new_shard, tmp_path):
    shard, draws = new_shard(), random.Random(0)
    for start in range(0, 6000, 100):
        write(shard, range(start, start + 100))
    shard.kill()
    intact = files_in(tmp_path)
    for _ in range(15):
        name = draws.choice(sorted(name for name in intact if name.endswith(".log")))
        data, at = bytearray(intact[name]), draws.randrange(len(intact[name]))
        data[at : at + 4096] = draws.choice([draws.randbytes(4096), bytes(4096)])
        replace_log(tmp_path, intact | {name: data})
        shard = shard.start_again()
        numbers = numbers_in(shard.buffer)
        assert len(set(numbers)) == len(numbers) >= 5800
        shard.kill()


@pytest.mark.parametrize("has_header", [True, False])
@pytest.mark.parametrize(("uid", "ordinal"), [("other", 0), ("test", 1)])
def test_another_shards_data_is_refused(new_shard, tmp_path, uid, ordinal, has_header):
    shard = new_shard()
    write(shard, range(10))
    shard.kill()
    if not has_header:
        flip(segments(tmp_path)[0], 0)
    before = files_in(tmp_path)
    with pytest.raises(UnusableDirectory, match="holds the data of shard 0 of buffer 'test'"):
        Shard(tmp_path, config_of(*shard.config.tables, uid=uid), ordinal=ordinal)
    assert files_in(tmp_path) == before
    assert numbers_in(shard.start_again().buffer) == list(range(10))


def test_a_later_format_is_refused(new_shard, tmp_path):
    (tmp_path / "000000000001.log").write_bytes(encode_header(Header("test", 0, version=3)))
    with pytest.raises(UnusableDirectory, match="format 3"):
        new_shard()


def test_a_directory_serves_one_shard_at_a_time(new_shard):
    first = new_shard()
    with pytest.raises(UnusableDirectory, match="in use by a running shard"):
        new_shard()
    first.storage.close()
    new_shard()


def test_a_directory_that_cannot_be_made_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UnusableDirectory, match="not writable"):
        Shard(tmp_path / "file" / "data", config_of(rm.Table(capacity=1)))


@pytest.mark.parametrize(
    ("table", "epoch", "message"),
    [
        (rm.Table(capacity=9, sampler="fifo"), 1, "sampler cannot change"),
        (rm.Table(capacity=9, sampler="fifo"), 2, "sampler cannot change"),
        (rm.Table(capacity=9, name="other"), 2, "'replay' exists, and cannot be removed"),
    ],
)
def test_tables_that_contradict_the_log_are_refused(new_shard, tmp_path, table, epoch, message):
    shard = new_shard()
    write(shard, range(10))
    shard.kill()
    before = files_in(tmp_path)
    with pytest.raises(UnusableDirectory, match=message):
        shard.start_again(tables=(table,), epoch=epoch)
    assert files_in(tmp_path) == before


def test_a_damaged_file_may_be_deleted_before_it_is_set_aside(new_shard, tmp_path):
    shard = new_shard()
    for number in range(3):
        write(shard, [number])
    shard.kill()
    (path,) = segments(tmp_path)
    flip(path, records_of(path)[1].offset + 6)
    shard = shard.start_again()
    path.unlink()

    deadline = time.monotonic() + 10
    while shard.storage._log.segments[0].is_damaged or shard.storage._log.is_deleting:
        assert time.monotonic() < deadline, shard.storage.problem
        shard.maintain(after_seconds=1.0)
        time.sleep(0.001)
    shard.finish_maintenance()
    assert shard.storage.problem is None
    shard = shard.after_kill()
    assert shard.state.parts["replay"].size == 2
    shard.kill()
