"""A resize, a busy shard or a pause between two calls of one read, load or batch."""

import dataclasses
import io
import itertools

import pytest

import replaymesh as rm
from replaymesh import _archive
from replaymesh.engine.apply import LEASE_SECONDS
from replaymesh.protocol import messages as m
from tests.failures.support import assert_each_number_once
from tests.simulation.cluster import BUDGET
from tests.simulation.test_rare_orders import arranged
from tests.spilling.support import checked, write

QUEUE = {"sampler": "fifo", "max_times_sampled": 1}


def before_call(client, kind, action, skipped=0):
    """Run `action` once, just before the client posts a request of this kind."""
    post, seen = client._session.post, itertools.count()

    def post_after_action(shard, request, *more):
        if type(request) is kind and next(seen) == skipped:
            action()
        return post(shard, request, *more)

    client._session.post = post_after_action


def fill_reply_room(scene, seconds):
    room = scene.world.processes[0]._shard._room
    room.keep("slow reader", room.max_bytes)
    scene.world.after(seconds, room.keep, "slow reader", -room.max_bytes)


def archive_of(client):
    file = io.BytesIO()
    _archive.write(file, [client._table], 60)
    file.seek(0)
    return file


@arranged(shards=1, capacity=20)
def test_a_resize_before_the_last_piece_is_noticed(scene):
    scene.fill(20)
    client = scene.connect()
    before_call(client, m.Scan, lambda: scene.resize(2), skipped=1)
    with pytest.raises(rm.Error, match="resized meanwhile"):
        list(client.steps())


@arranged(shards=1, capacity=20)
def test_a_resize_as_a_scan_starts_is_noticed(scene):
    scene.fill(20)
    client = scene.connect()
    before_call(client, m.Inspect, lambda: scene.resize(2))
    with pytest.raises(rm.Error, match="resized meanwhile"):
        list(client.scan())


@arranged(shards=1)
def test_a_load_waits_for_a_busy_shard(scene):
    scene.fill(20)
    client = scene.connect()
    file = archive_of(client)
    fill_reply_room(scene, 3 * m.PARK_SECONDS)
    _archive.read(file, [client._table], False, 60)
    assert scene.world.seen["busy"]
    assert_each_number_once(client, 20)


@arranged(shards=1, capacity=20)
def test_a_clear_reaches_items_that_move_meanwhile(scene):
    scene.fill(20)
    client = scene.connect()
    before_call(client, m.Clear, lambda: scene.resize(2))
    client.clear()
    assert len(scene.connect("other")) == 0


@arranged(shards=1, **QUEUE)
def test_a_busy_shard_keeps_a_prefetched_queue_in_order(scene):
    scene.fill(20)
    batches = scene.connect().batches(2, prefetch=2)
    numbers = next(batches)["number"].tolist()
    scene.world.sleep(0.01)
    # Of the next two draws, the first is refused, and the second is served after that.
    fill_reply_room(scene, 1.4 * m.PARK_SECONDS)
    for batch in itertools.islice(batches, 9):
        numbers += batch["number"].tolist()
        scene.world.sleep(0.4 * m.PARK_SECONDS * (len(numbers) == 4))
    batches.close()
    assert scene.world.seen["busy"] == 1
    assert numbers == list(range(20))


@arranged(shards=1, budget=dataclasses.replace(BUDGET, transit_bytes=128 << 10), **QUEUE)
def test_a_leased_batch_has_distinct_items_after_a_pause_between_its_parts(scene):
    write(scene.connect("filler"), 0, 20)
    client = scene.connect()
    before_call(client, m.Draw, lambda: scene.world.sleep(LEASE_SECONDS + 1), skipped=1)
    assert checked(client.sample(20, lease=60)) == list(range(20))


@arranged(shards=1)
def test_stats_wait_for_a_shard_that_reads_its_log(scene):
    scene.fill(5)
    client, shard = scene.connect(), scene.world.processes[0]._shard
    shard.receive = lambda incoming, _: shard.answer_while_restoring(incoming, 0.5)
    scene.world.after(2, delattr, shard, "receive")
    with pytest.raises(rm.Timeout, match="restoring"):
        client.stats(timeout=0.5)
    assert client.stats().size == 5


@arranged(shards=1)
def test_a_shard_that_reads_its_log_is_offered_no_config(scene):
    client, shard, asked = scene.connect(), scene.world.processes[0]._shard, []
    session = client._session
    later = dataclasses.replace(session.config, epoch=session.config.epoch + 1, managed=False)
    session.adopt(later)

    def answer(incoming, _):
        asked.append(type(incoming.request))
        shard.answer_while_restoring(incoming, 0.5)

    shard.receive = answer
    with pytest.raises(rm.Timeout, match="restoring"):
        client.stats(timeout=1)
    del shard.receive
    assert m.Inspect in asked
    assert m.Configure not in asked
