"""Orders of events that random seeds seldom hit, each arranged by hand."""

import contextlib
import dataclasses

import numpy as np
import pytest

import replaymesh as rm
from replaymesh.protocol import messages as m
from tests.failures.support import assert_each_number_once, numbered
from tests.simulation.cluster import BUDGET, Cluster
from tests.simulation.scenario import Client
from tests.simulation.world import Channel, World


class Scene:
    def __init__(self, shards, has_storage=True, budget=BUDGET, **settings):
        self.world = World(0)
        table = rm.Table(**{"capacity": 10_000, **settings})
        self.cluster = Cluster(self.world, table, shards, has_storage, True, budget)

    def connect(self, name="client"):
        return Client(self.world, name, self.cluster)

    def cut(self, one, other):
        self.world.cuts += [(one, other), (other, one)]

    def until(self, is_done):
        deadline = self.world.time + 30
        while not is_done():
            assert self.world.time < deadline
            self.world.sleep(0.01)

    def resize(self, shards):
        self.cluster.scale(shards)
        self.until(lambda: self.cluster.is_steady)

    def fill(self, *sizes):
        client = self.connect("filler")
        for shard, size in enumerate(sizes):
            with client.writer(shard=shard) as writer:
                writer.extend(numbered(sum(sizes[:shard]), size))

    def part(self, shard):
        return self.world.processes[shard].state.parts["replay"]


def arranged(shards, **settings):
    def decorate(script):
        def test():
            scene = Scene(shards, **settings)
            scene.world.run(lambda: script(scene))

        return test

    return decorate


@arranged(shards=2)
def test_a_write_in_doubt_at_a_shard_that_is_removed_and_added_again(scene):
    client = scene.connect()
    writer = client.writer(shard=1)
    writer.extend(numbered(0, 5))
    writer.flush()
    scene.world.cuts.append(("shard 1", "client"))
    writer.extend(numbered(5, 5))
    with pytest.raises(rm.Timeout):
        writer.flush(timeout=0.2)
    scene.resize(1)
    scene.resize(2)
    scene.world.cuts.clear()
    writer.flush()
    assert_each_number_once(client, 10)


@arranged(shards=2)
def test_a_leaving_shard_stays_until_shard_0_has_its_topics(scene):
    client = scene.connect()
    scene.cut("shard 0", "shard 1")
    scene.cut("shard 0", "client")
    client.publish("policy", "weights")
    scene.cluster.scale(1)
    scene.until(scene.world.processes[1].state.is_leaving)
    # Among many shards, it may be this long until shard 0 next asks the leaving one.
    scene.world.processes[0]._shard._peers._summary_at = scene.world.time + 10
    scene.world.cuts.clear()
    scene.until(lambda: scene.cluster.is_steady)
    assert scene.connect("reader").poll("policy").value == "weights"


@arranged(shards=2, capacity=1000)
def test_two_shards_that_can_reach_only_each_other_do_not_shed_in_circles(scene):
    scene.fill(300, 300)
    scene.cut("shard 0", "shard 2")
    scene.cut("shard 1", "shard 2")
    scene.resize(3)
    assert scene.part(0).ledger.moved_out + scene.part(1).ledger.moved_out <= 200
    scene.world.cuts.clear()
    assert_each_number_once(scene.connect(), 600)


@arranged(shards=1, has_storage=False)
def test_a_shard_that_restarts_believing_itself_alone_is_told_otherwise(scene):
    alone = scene.cluster.config
    scene.resize(2)
    later, scene.cluster.config = scene.cluster.config, alone
    scene.world.processes[0].kill()
    scene.until(lambda: 0 in scene.world.processes)
    assert scene.world.processes[0].state.config == alone
    scene.until(lambda: scene.world.processes[0].state.config == later)


@arranged(shards=8, budget=dataclasses.replace(BUDGET, transit_bytes=64 << 10))
def test_prefetched_rounds_stay_within_the_message_limit_when_one_shard_gets_all_the_mass(scene):
    scene.fill(*[50] * 8)
    learner = scene.connect()
    batches = learner.batches(16, prefetch=128)
    for _ in range(200):
        next(batches)
    learner.update_priorities(next(learner.scan(1)).ids, 1e30)
    assert len({next(batches)["number"][0] for _ in range(400)}) > 1
    assert len(set(next(batches)["number"])) == 1


def stall_the_last_hand_over(scene):
    """Shard 1 leaves. Its last items are out of its table, and their write to shard 0 is lost."""
    scene.fill(50, 50)
    channel = scene.world.processes[1]._shard._peers.connections.channel

    def send(shard, call, request, payload, send=channel.send):
        if isinstance(request, m.Write) and scene.part(1).size == 0:
            del channel.send
            scene.cut("shard 0", "shard 1")
            scene.world.after(3, scene.world.cuts.clear)
        return send(shard, call, request, payload)

    channel.send = send
    scene.cluster.scale(1)
    scene.until(lambda: scene.world.cuts)


@arranged(shards=2)
def test_a_scan_waits_for_the_last_items_of_a_hand_over(scene):
    stall_the_last_hand_over(scene)
    with contextlib.suppress(rm.Error):  # the resize may end during the first scan
        assert_each_number_once(scene.connect(), 100)
    assert not scene.world.cuts
    scene.until(lambda: scene.cluster.is_steady)
    assert_each_number_once(scene.connect(), 100)


@arranged(shards=2)
def test_a_clear_waits_for_the_last_items_of_a_hand_over(scene):
    stall_the_last_hand_over(scene)
    client = scene.connect()
    client.clear()
    scene.until(lambda: scene.cluster.is_steady)
    assert len(client) == 0


@arranged(shards=1, capacity=100)
def test_a_writer_that_has_missed_a_resize_evicts_nothing_while_there_is_room(scene):
    writer = scene.connect().writer()
    writer.extend(numbered(0, 10))
    writer.flush()
    scene.resize(2)
    writer.extend(numbered(10, 80))
    writer.flush()
    assert_each_number_once(scene.connect("auditor"), 90)


def test_a_publish_gets_to_shards_that_relay_for_each_other_with_room_for_one_value(monkeypatch):
    scene = Scene(2, budget=dataclasses.replace(BUDGET, transit_bytes=64 << 10))
    scene.world.has_one_address, send = True, Channel.send

    def through_the_other(channel, shard, *rest):
        channel._entry = lambda: 1 - shard
        return send(channel, shard, *rest)

    def script():
        client = scene.connect()
        client.publish("policy", np.zeros(6000), 1, timeout=10)
        assert client.fetch("policy").version == 1

    monkeypatch.setattr(Channel, "send", through_the_other)
    scene.world.run(script)


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_shard_that_is_taken_back_as_it_retires_keeps_no_count_that_shard_0_has(is_killed):
    scene = Scene(shards=2)

    def script():
        scene.fill(10, 20)
        scene.cluster.scale(1)
        while scene.part(1).ledger.bequest is None:
            scene.world.sleep(0.0005)
        scene.world.cuts.append(("shard 0", "shard 1"))
        scene.until(lambda: scene.part(0).ledger.inserted == 30)
        scene.cluster.scale(2)
        scene.until(lambda: scene.part(1).is_member)
        scene.fill(0, 5)
        assert scene.part(1).ledger.inserted == 25
        if is_killed:
            scene.world.processes[1].kill()
        scene.world.cuts.clear()
        scene.world.sleep(10)
        assert [scene.part(shard).ledger.inserted for shard in (0, 1)] == [30, 5]

    scene.world.run(script)


@arranged(shards=2, samples_per_insert=1, tolerance=1000)
def test_imported_items_that_were_in_doubt_add_no_debt(scene):
    scene.fill(1, 1)
    client, debts = scene.connect(), [scene.part(shard).ledger.debt for shard in (0, 1)]
    writer = client.writer()
    writer.extend(numbered(2, 1))
    writer._delivery.outbox._origin = "load"  # as an import's has
    writer.flush()
    chosen = writer._delivery.outbox._chooser.shard
    scene.cut("client", f"shard {chosen}")
    writer.extend(numbered(3, 5))
    with pytest.raises(rm.Timeout):
        writer.flush(timeout=10)
    assert writer._delivery.outbox._set_aside
    scene.world.cuts.clear()
    writer.flush()
    assert_each_number_once(client, 8)
    assert [scene.part(shard).ledger.debt for shard in (0, 1)] == debts
