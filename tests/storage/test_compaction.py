"""The log levels off, at little cost, and a slow or failing disk loses nothing."""

import errno
import os
import random
import threading
import time

import numpy as np
import pytest

import replaymesh as rm
from replaymesh.engine import journal as j
from replaymesh.model.budget import Budget
from replaymesh_shard.storage.segment_index import SegmentIndex
from tests.storage.embedded import config_of
from tests.storage.shards import Shard, contents, disk_bytes, numbers_in, segments, steps

BUDGET = Budget(store_bytes=8 << 20, transit_bytes=4 << 20)
SEGMENT_BYTES = 1 << 20


def turn_over(shard, priorities_of):
    """The log's largest size during 12 turnovers of 4,000 items, with no time to spare."""
    largest = 0
    for start in range(0, 48_000, 100):
        numbers = np.arange(start, start + 100)
        shard.buffer.extend(steps(numbers, 1000), priorities_of(numbers))
        shard.buffer.flush()
        shard.maintain(after_seconds=0.02)
        largest = max(largest, shard.storage._log.needed_bytes)
    return largest


def test_a_fifo_table_is_never_copied(tmp_path):
    shard = Shard(tmp_path, config_of(rm.Table(capacity=4000)), BUDGET)
    largest = turn_over(shard, lambda numbers: None)
    assert largest < shard.buffer.stats().bytes + 2 * SEGMENT_BYTES
    assert shard.storage._compactor.copied_bytes == 0
    assert numbers_in(shard.after_kill().buffer) == list(range(44_000, 48_000))


@pytest.mark.parametrize(
    "priorities_of",
    [lambda numbers: 1e6 - numbers, lambda numbers: numbers * 7919 % 10_007],
    ids=["the oldest stay", "survivors are scattered"],
)
def test_the_log_levels_off_at_twice_the_live_data(tmp_path, priorities_of):
    shard = Shard(tmp_path, config_of(rm.Table(capacity=4000, remover="lowest")), BUDGET)
    largest = turn_over(shard, priorities_of)
    limit = 2 * shard.buffer.stats().bytes + 3 * SEGMENT_BYTES
    assert largest < limit
    shard.finish_maintenance()
    assert shard.storage.bytes == disk_bytes(tmp_path) < limit
    before = contents(shard.buffer)
    assert contents(shard.after_kill().buffer) == before


def test_old_values_of_topics_go_and_a_rarely_published_one_stays(new_shard, tmp_path):
    shard = new_shard()
    shard.buffer.publish("rare", "once")
    for version in range(200):
        shard.buffer.publish("policy", bytes([version]) * 50_000)
    shard.finish_maintenance()
    assert disk_bytes(tmp_path) < 700_000
    buffer = shard.after_kill().buffer
    assert buffer.fetch("rare").value == "once"
    assert buffer.fetch("policy").value == bytes([199]) * 50_000


@pytest.mark.parametrize(
    ("streams", "settings"),
    [
        (256, {"fields": {"frame": {"stack": 4}}}),
        (16, {"fields": {"frame": {"stack": 4}}}),
        (1, {"item": "sequence", "length": 400}),
    ],
)
def test_copies_of_items_that_share_steps_still_share_them(tmp_path, streams, settings):
    budget = Budget(store_bytes=64 << 20, transit_bytes=16 << 20)
    shard = Shard(tmp_path, config_of(rm.Table(capacity=10**6, **settings)), budget)
    frames = np.random.default_rng(0).integers(0, 256, (32_768 // streams, streams, 500), np.uint8)
    with shard.buffer.writer(num_envs=streams) as writer:
        for start in range(0, len(frames), 256 // streams):
            writer.extend({"frame": frames[start : start + 256 // streams]})
            writer.flush()
    before = shard.buffer.stats()
    while segments(tmp_path)[0].stem < "000000000004":
        shard.buffer.publish("policy", bytes(1 << 20))
        shard.finish_maintenance()
    after = shard.after_kill().buffer.stats()
    assert after.size == before.size
    assert after.bytes < 1.2 * before.bytes


def test_restarts_do_not_pile_up_files(new_shard, tmp_path):
    shard = new_shard()
    shard.buffer.extend(steps(range(10)))
    for _ in range(50):
        shard.buffer.flush()
        shard = shard.after_kill()
        shard.finish_maintenance()
    assert len(segments(tmp_path)) < 25
    assert numbers_in(shard.buffer) == list(range(10))


def test_nothing_is_deleted_and_writers_wait_while_the_disk_lags(new_shard, tmp_path, monkeypatch):
    shard, has_caught_up, fsync = new_shard(capacity=100), threading.Event(), os.fsync
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: has_caught_up.wait(60) and fsync(descriptor)
    )
    with pytest.raises(rm.Timeout, match="the disk is slower than the writers"):
        for _ in range(1000):
            shard.buffer.extend(steps(range(100), 2000))
            shard.buffer.flush(timeout=0.7)
    assert disk_bytes(tmp_path) < 33 << 20
    assert segments(tmp_path)[0].stem == "000000000001"
    has_caught_up.set()
    shard.finish_maintenance()
    shard.buffer.flush()
    assert disk_bytes(tmp_path) < 1 << 20


def test_a_rewrite_that_outruns_the_disk_pauses_and_then_finishes(tmp_path, monkeypatch):
    shard = Shard(tmp_path, config_of(rm.Table(capacity=4000)), BUDGET)
    for start in range(0, 4000, 100):
        shard.buffer.extend(steps(range(start, start + 100), 1000))
        shard.buffer.flush()
    shard.storage._log.sync()
    written, fsync = segments(tmp_path), os.fsync
    shard.storage._max_unsynced_bytes = SEGMENT_BYTES
    monkeypatch.setattr(os, "fsync", lambda descriptor: time.sleep(0.05) or fsync(descriptor))
    shard.storage._rewrite_log(shard.storage._compactor)
    shard.finish_maintenance()
    assert len(written) > 2 and not set(written) & set(segments(tmp_path))
    assert numbers_in(shard.after_kill().buffer) == list(range(4000))


def test_what_could_not_be_synced_is_written_again(new_shard, tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    shard = new_shard()
    with monkeypatch.context() as patches:
        patches.setattr(os, "fsync", fail)
        shard.buffer.extend(steps(range(100)))
        while shard.storage.problem is None:
            shard.maintain(after_seconds=0.1)
        assert "Input/output error" in shard.storage.problem
        suspect = segments(tmp_path)[0]
    while suspect.exists():
        shard.maintain(after_seconds=0.1)
    shard.finish_maintenance()
    assert shard.storage.problem is None
    shard.buffer.flush()
    assert numbers_in(shard.after_kill().buffer) == list(range(100))


@pytest.mark.parametrize("has_room", [True, False])
def test_after_a_failed_sync_segments_stay_until_the_rewrite_has_ended(
    new_shard, tmp_path, monkeypatch, has_room
):
    def fail(descriptor):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    shard = new_shard()
    storage, log = shard.storage, shard.storage._log
    shard.buffer.extend(steps(range(100)))
    shard.buffer.flush()
    log.sync()
    [original] = segments(tmp_path)
    storage._rewrite_log(storage._compactor)
    while storage._compactor.step(1 << 20):
        pass
    with monkeypatch.context() as patches:
        patches.setattr(os, "fsync", fail)
        log.sync()
    suspect = segments(tmp_path)[-1]
    if not has_room:
        monkeypatch.setattr(storage._directory, "space", lambda: (1 << 30, 1000))
    with monkeypatch.context() as patches:
        patches.setattr(storage._compactor, "step", lambda _: False)
        while log.sync_error:
            shard.maintain(after_seconds=0.1)
        shard.maintain(after_seconds=0.1)
        log.sync()
        assert original.exists() == has_room
    monkeypatch.undo()
    shard.finish_maintenance()
    assert not original.exists() and not suspect.exists()
    assert numbers_in(shard.after_kill().buffer) == list(range(100))


def test_copies_count_only_once_their_pass_has_ended_or_where_nothing_else_is_left():
    index = SegmentIndex()
    wrote = j.Wrote("t", 0, 0, "writer", 0, 5, True, 0, "", j.Outcome(0, added=j.ID_RUN.pack(5, 5)))
    index.note(wrote, 1)
    index.note(j.Copied("t", 0, 10, first_segment=3, is_last=False), 3)
    assert [(s.begin, s.end, s.segment) for s in index.spans["t"]] == [(0, 5, 3), (5, 10, 1)]
    index.note(j.Copied("t", 0, 10, first_segment=3), 4)
    assert [(s.begin, s.end, s.segment) for s in index.spans["t"]] == [(0, 10, 3)]


def test_the_segment_index_agrees_with_a_plain_dict():
    draws = random.Random(0)
    for _ in range(200):
        index, model, next_id, segment = SegmentIndex(), {}, 0, 1
        for _ in range(30):
            segment += draws.random() < 0.3
            if draws.random() < 0.5:
                first, count = next_id + draws.randrange(3), draws.randrange(1, 5)
                next_id = first + count
                entry = j.Wrote("t", 0, 0, "writer", 0, count, True, 0)
                entry.outcome = j.Outcome(0, added=j.ID_RUN.pack(first, count))
                model |= dict.fromkeys(range(first, next_id), segment)
            else:
                entry = j.Copied("t", *sorted(draws.choices(range(next_id + 1), k=2)))
                model |= {id_: segment for id_ in model if entry.begin <= id_ < entry.end}
            index.note(entry, segment)
        spans = index.spans["t"]
        for id_, place in model.items():
            assert [span.segment for span in spans if span.begin <= id_ < span.end] == [place]


def test_the_log_is_still_cut_after_a_start_that_read_a_replaced_spread_value(tmp_path):
    shard = Shard(tmp_path, config_of(rm.Table(capacity=10)), BUDGET)
    shard.storage.append(j.StoredChunk("weights", 1, 0), b"replaced")
    shard.storage.append(j.DroppedChunks("weights", 1))
    shard.storage.flush()
    first = segments(tmp_path)[0]

    shard.after_kill().finish_maintenance()
    assert not first.exists()
