"""Updates of mutable fields are saved late and at a bounded rate, and never in part."""

import time

import numpy as np
import pytest

import replaymesh as rm
from replaymesh.model.budget import Budget
from tests.storage.embedded import config_of
from tests.storage.shards import Shard, disk_bytes, segments
from tests.storage.test_kills import kill

FIELDS = {"latent": {"mutable": True}, "version": {"mutable": True}}
LENGTH = 4


def table(stride=LENGTH, **settings):
    sequences = {"item": "sequence", "length": LENGTH, "stride": stride, "boundary": "drop"}
    return rm.Table(capacity=10_000, fields=FIELDS, **sequences, **settings)


def values(versions, width):
    versions = np.int32(versions)
    return {"version": versions, "latent": versions[..., None].repeat(width, -1)}


def fill(buffer, count, width):
    for start in range(0, count, 20):
        buffer.extend({"number": np.arange(start, start + 20)} | values(np.zeros(20), width))
    return np.concatenate([batch.ids for batch in buffer.scan(fields=["number"])])


def update(buffer, ids, version, width):
    assert buffer.update(ids, values(np.full((len(ids), LENGTH), version), width)) == len(ids)


def versions_in(buffer):
    """[item, step], in the order of writing."""
    found = {}
    for batch in buffer.scan(64):
        assert (batch["latent"] == batch["version"][..., None]).all()
        found.update(zip(batch["number"][:, 0].tolist(), batch["version"], strict=True))
    return np.array([found[number] for number in sorted(found)])


def test_a_kill_at_any_point_leaves_the_steps_of_each_update_together(tmp_path):
    shard, random = Shard(tmp_path, config_of(table(stride=1))), np.random.default_rng(0)
    ids, firsts = fill(shard.buffer, 100, 500), {}
    for _ in range(15):
        for first in random.integers(len(ids), size=40).tolist():
            firsts[version := len(firsts) + 1] = first
            update(shard.buffer, ids[first : first + 1], version, 500)
            shard.maintain(after_seconds=0.03 * (random.random() < 0.1))
        before = versions_in(shard.buffer)
        shard = shard.after_kill()
        after = versions_in(shard.buffer)
        assert (after <= before).all()
        for version in set(after.ravel().tolist()) - {0}:
            assert (after[firsts[version]] >= version).all()
    assert after.min() > 0 and not segments(tmp_path)[0].stem.endswith("001")


def test_a_clean_stop_keeps_every_update(tmp_path):
    shard = Shard(tmp_path, config_of(table(stride=1)))
    ids = fill(shard.buffer, 200, 1000)
    shard.storage._save_overwrites_at = np.inf
    for version, id in enumerate(np.random.default_rng(0).choice(ids, 300), 1):
        update(shard.buffer, [id], version, 1000)
    before = versions_in(shard.buffer)
    shard.storage.close()
    assert (versions_in(shard.start_again().buffer) == before).all()


def test_endless_updates_keep_the_log_and_the_memory_bounded(tmp_path):
    shard = Shard(tmp_path, config_of(table()), Budget(8 << 20, 4 << 20))
    ids = fill(shard.buffer, 1000, 500)
    filled = shard.buffer.stats().bytes
    for version in range(1, 41):
        update(shard.buffer, ids, version, 500)
        shard.finish_maintenance()
        assert disk_bytes(tmp_path) < 2 * filled + 4 * 2**20
    assert (versions_in(shard.after_kill().buffer) == 40).all()


def test_a_learner_that_outruns_the_disk_costs_bounded_writes_and_memory(tmp_path):
    shard = Shard(tmp_path, config_of(table()), Budget(64 << 20, 32 << 20))
    ids = fill(shard.buffer, 2000, 2500)
    shard.storage._log.sync()  # Overwrites are not saved while the disk is behind.
    filled, written, start = (
        shard.buffer.stats().bytes,
        shard.storage._log.written,
        time.monotonic(),
    )
    for version in range(1, 21):
        update(shard.buffer, ids, version, 2500)
    saved = shard.storage._log.written - written - shard.storage._compactor.copied_bytes
    assert 0 < saved < (time.monotonic() - start + 0.2) * 16 * 2**20
    assert shard.buffer.stats().bytes < 1.02 * filled


@pytest.mark.load
@pytest.mark.parametrize("spill", [False, True])
def test_updates_outlive_a_resize_a_kill_and_a_stop(tmp_path, spill):
    tables = [table(spill=spill)]
    with rm.serve(tables, 1, directory=tmp_path) as server, server.connect() as buffer:
        update(buffer, fill(buffer, 2000, 2000), 1, 2000)
        server.scale(2)
        assert (versions_in(buffer) == 1).all()
        time.sleep(3)
        kill(server, 0), kill(server, 1)
        assert (versions_in(buffer) == 1).all()
        update(buffer, np.concatenate([batch.ids for batch in buffer.scan()]), 2, 2000)
    with rm.serve(tables, 2, directory=tmp_path) as server, server.connect() as buffer:
        assert versions_in(buffer).tolist() == [[2] * LENGTH] * 500
