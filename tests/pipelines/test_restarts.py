"""Stages, leases and acknowledgements through kills, compaction and resizes."""

import time

import pytest

import replaymesh as rm
from replaymesh.protocol import messages as m
from tests.contract.helpers import eventually, in_thread, still_waiting, told
from tests.pipelines.support import (
    ROLLOUTS,
    checked,
    finish,
    generate,
    generated,
    score,
    stages_by_number,
    submit,
)
from tests.storage.embedded import config_of
from tests.storage.shards import Shard, segments


def compact(shard):
    last = segments(shard.directory)[-1]
    while last.exists():
        shard.buffer.publish("policy", bytes(200_000))
        shard.finish_maintenance()


@pytest.mark.filterwarnings("ignore:.*maxAttempts")
@pytest.mark.parametrize("compacts", [False, True])
def test_stages_leases_attempts_and_acks_outlive_a_kill(tmp_path, compacts):
    shard = Shard(tmp_path, config_of(rm.Table(**ROLLOUTS, max_attempts=2)))
    buffer = shard.buffer
    finish(buffer, range(4))
    submit(buffer, range(4, 10))
    generate(buffer, 2)
    buffer.ack(buffer.sample(2, lease=600).ids)
    batch = buffer.sample(1, lease=600)
    buffer.release(buffer.claim("generate").ids)
    buffer.claim("generate"), buffer.claim("generate"), buffer.claim("score", lease=0.05)
    if compacts:
        compact(shard)
    time.sleep(0.06)

    buffer = shard.after_kill().buffer
    assert stages_by_number(buffer) == {2: 2, 3: 2, 4: 1, 5: 1} | dict.fromkeys(range(6, 10), 0)
    stats = buffer.stats()
    assert (stats.stages, stats.leased, stats.sampled) == (
        {"generate": (2, 2), "score": (2, 0)},
        1,
        2,
    )
    assert checked(buffer.sample(1)) == [3] and buffer.ack(batch.ids) == 1
    buffer.release([id for each in buffer.scan() for id in each.ids])
    assert checked(buffer.claim("generate", 9)) == [7, 8, 9]


def test_items_that_move_on_while_they_are_copied_are_kept(tmp_path):
    shard = Shard(tmp_path, config_of(rm.Table(**ROLLOUTS)))
    submit(shard.buffer, range(300))
    generate(shard.buffer, 150, length=500)
    for _ in range(150):
        shard.buffer.publish("policy", bytes(50_000))
        generate(shard.buffer, 1, length=100)
        score(shard.buffer, 1)
        shard.maintain(after_seconds=0.1)
    assert shard.storage._compactor.copied_bytes > 1 << 20
    assert stages_by_number(shard.after_kill().buffer) == {n: 2 - n // 150 for n in range(300)}


@pytest.mark.load
def test_a_resize_moves_items_with_their_stages_and_waits_for_leases():
    with rm.serve([rm.Table(**ROLLOUTS)], shards=3) as server, server.connect() as buffer:
        finish(buffer, range(100))
        submit(buffer, range(100, 300))
        generate(buffer, 100)
        work = buffer.claim("generate", 100)
        assert (work.ids >> 55).any()
        scaling = in_thread(server.scale, 1)
        assert still_waiting(scaling, 2)
        assert buffer.update(work.ids, generated(work)) == 100
        scaling.result(60)
        assert checked(score(buffer, 300)) == list(range(100, 300))
        assert checked(buffer.sample(300)) == list(range(300))


@pytest.mark.load
@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 2)])
def test_an_update_or_ack_that_a_resize_has_overtaken_warns(before, after):
    table = rm.Table(**ROLLOUTS | {"sampler": "uniform"})
    with (
        rm.serve([table], shards=before) as server,
        server.connect() as trainer,
        server.connect() as worker,
    ):
        finish(trainer, range(100))
        batch = trainer.sample(100, lease=0.01)
        submit(worker, range(100, 300))
        work = worker.claim("generate", 200, lease=0.01)
        time.sleep(0.1)
        server.scale(after)
        with told("update did not count for .* resized"):
            assert worker.update(work.ids, generated(work)) < 200
        with told("ack did not count for .* resized"):
            acknowledged = trainer.ack(batch.ids)
        assert acknowledged < 100 and len(trainer) == 300 - acknowledged

        with server.connect() as late:
            work = late.claim("generate")
            assert [each.update(work.ids, generated(work)) for each in (worker, late)] == [1, 0]


@pytest.mark.load
def test_a_resize_lets_a_queue_exceed_its_capacity_by_the_new_shards_parts_until_it_is_drawn():
    table = rm.Table(capacity=12, sampler="fifo", max_times_sampled=1, when_full="block")
    with rm.serve([table]) as server, server.connect() as buffer:
        buffer.extend({"x": list(range(12))})
        buffer.flush()
        server.scale(2)
        with server.connect() as actor:
            actor.extend({"x": list(range(12, 36))})
            for size in (12 + 6, 12):
                eventually(lambda size=size: len(buffer) == size)
                with pytest.raises(rm.Timeout):
                    actor.flush(timeout=0.2)
                assert len(buffer) == size
                buffer.sample(12)


def test_an_attempt_that_was_taken_back_stays_so_after_a_kill(tmp_path):
    shard = Shard(tmp_path, config_of(rm.Table(**ROLLOUTS, max_attempts=2)))
    submit(shard.buffer, [0])
    ids, table = shard.buffer.claim("generate").ids, shard.buffer._table
    undo = m.Lease(table.name, 0, table.holdings.holder, 0.0, is_new=True)
    with table.session.lock:
        table.session.ask_each({0: (undo, ids.tobytes())}, table.session.begin_wait(5))

    buffer = shard.after_kill().buffer
    assert buffer.release(buffer.claim("generate", timeout=5).ids) == 1
    assert len(buffer) == 1


@pytest.mark.parametrize("compacts", [False, True])
def test_an_ack_that_is_repeated_after_a_kill_counts_once(tmp_path, compacts):
    shard = Shard(tmp_path, config_of(rm.Table(**ROLLOUTS | {"max_times_sampled": 3})))
    finish(shard.buffer, range(4))
    ids = shard.buffer.sample(4, lease=600).ids
    assert shard.buffer.ack(ids[:2]) == 2
    if compacts:
        compact(shard)

    buffer = shard.after_kill().buffer
    assert (buffer.ack(ids[:2]), buffer.ack(ids[2:]), buffer.stats().sampled) == (0, 2, 4)
    assert [buffer.ack(buffer.sample(4, lease=600).ids) for _ in range(2)] == [4, 4]
    assert len(buffer) == 0
