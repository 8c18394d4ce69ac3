"""Writers and samplers are told when memory limits a table, and how much would be enough."""

import re

import numpy as np
import pytest

import replaymesh as rm
from replaymesh.model.settings.resource import parse_bytes
from replaymesh.protocol import calls
from replaymesh.protocol.messages import TableStatus
from replaymesh.protocol.shortage import cure
from tests.client.test_warnings import warnings_are
from tests.contract.helpers import assert_times_out

FRAMES = np.random.default_rng(0).integers(0, 256, (100, 28_000), np.uint8)
CURE = r"capacity of 5000 needs memory: (\d+[MG]i) on each shard, or more shards"


def serve(memory="192Mi", **settings):
    return rm.serve([rm.Table(capacity=5000, **settings)], memory=memory)


def add_frames(writer, count):
    for _ in range(count // len(FRAMES)):
        writer.extend({"frame": FRAMES})


def messages(caught):
    return [str(each.message) for each in caught]


def test_a_min_size_that_memory_cannot_hold_is_explained_with_a_cure_that_works(
    monkeypatch, caplog
):
    with serve(min_size=5000) as server, server.connect() as actor, server.connect() as learner:
        with warnings_are("always") as caught:
            add_frames(actor, 5000)
            assert len(caught) == 2, "extend alone must be enough to be told"
            actor.flush()
        evicts, hopeless = messages(caught)
        assert "evicts items early" in evicts and "cannot reach its minSize of 5000" in hopeless
        memory = re.search(CURE, evicts)[1]

        with warnings_are("error"):
            for cause in ("evicts items early", "cannot reach its minSize"):
                with pytest.raises(rm.DataWarning, match=f"{cause}.*{CURE}"):
                    learner.sample(32, timeout=None)
            monkeypatch.setattr(calls, "_FIRST_LOG_SECONDS", 0)
            monkeypatch.setattr(calls, "_LOG_SECONDS", 0)
            assert_times_out(f"of the 5000 items .*; memory keeps it .*{CURE}", learner.sample, 32)
        assert re.search(f"waiting: .*{CURE}", caplog.text)

    assert parse_bytes(memory) < 2 * parse_bytes("192Mi") + 5000 * 28_000
    with serve(memory, min_size=5000) as server, server.connect() as buffer, warnings_are("error"):
        add_frames(buffer, 6000)
        assert buffer.sample(32).table_size == 5000


def test_samplers_hear_of_evictions_and_of_a_batch_that_cannot_fit():
    with serve(sampler="fifo") as server, server.connect() as learner:
        with warnings_are("ignore"), server.connect() as actor:
            add_frames(actor, 100)
            actor.flush()
            learner.sample(1)
            add_frames(actor, 2500)
        with warnings_are("always") as caught:
            learner.sample(1)
            assert len(caught) == 1
            next(learner.batches(1))
            assert_times_out(f"of the 3000 distinct .*{CURE}", learner.sample, 3000)
        evicts, hopeless = messages(caught)
        assert re.search(f"evicts items early.*{CURE}", evicts)
        assert re.search(f"cannot give a batch of 3000 distinct items.*{CURE}", hopeless)


@pytest.mark.parametrize(
    ("min_size", "cause"), [(1, "blocks writers early"), (5000, "cannot reach its minSize")]
)
def test_a_writer_that_memory_blocks_is_told_while_it_waits(min_size, cause):
    with serve(sampler="fifo", max_times_sampled=1, when_full="block", min_size=min_size) as server:
        buffer = server.connect()
        with warnings_are("error"):
            with pytest.raises(rm.DataWarning, match=f"{cause}.*{CURE}"):
                add_frames(buffer, 5000)
            assert_times_out(f"filled the memory of shard 0.*{CURE}", buffer.flush)
        with pytest.raises(rm.Timeout, match=r"dropped \d+ items"):
            buffer.close(timeout=0)


def test_writers_and_samplers_hear_of_a_shard_that_has_lost_items(tmp_path):
    tables = [rm.Table(capacity=100)]
    with rm.serve(tables, shards=2, directory=tmp_path) as server, server.connect() as buffer:
        for shard in (0, 1):
            with buffer.writer(shard=shard) as writer:
                writer.extend({"x": np.arange(7)})
    for segment in (tmp_path / "shard-1").glob("*.log"):
        segment.unlink()
    with warnings_are("ignore"), rm.serve(tables, shards=2, directory=tmp_path) as server:
        lost = "shard 1 started without 7 items of table 'replay'"
        with server.connect() as buffer, pytest.warns(rm.DataWarning, match=lost):
            buffer.sample(1)
        with (
            server.connect() as buffer,
            pytest.warns(rm.DataWarning, match=lost),
            buffer.writer(shard=1) as writer,
        ):
            writer.add({"x": 1})


def test_the_needed_memory_is_a_quantity_that_is_rounded_up():
    for needed in np.geomspace(192 << 20, 1 << 45, 500).astype(int).tolist():
        status = TableStatus(*[0] * 15, needed_memory_bytes=needed)
        quantity = re.search(CURE, cure(rm.Table(capacity=5000), [status]))[1]
        assert needed <= parse_bytes(quantity) <= 1.25 * needed
