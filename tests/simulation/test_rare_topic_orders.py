"""Orders of events around topics that random seeds seldom hit, each arranged by hand."""

import dataclasses
import io

import numpy as np
import pytest

import replaymesh as rm
from replaymesh._archive import saving
from replaymesh.model.unpacking import Unpacking
from replaymesh.session import gathering, topics
from tests.simulation.cluster import BUDGET
from tests.simulation.test_rare_orders import Scene, arranged

SMALL_MESSAGES = dataclasses.replace(BUDGET, transit_bytes=64 << 10)
SPREAD = np.arange(11_000)


@arranged(shards=1)
def test_a_save_that_begins_while_the_shard_reads_its_log_has_the_topics(scene):
    client = scene.connect()
    client.publish("critic", 1)
    shard = scene.world.processes[0]._shard
    shard.receive = lambda incoming, _: shard.answer_while_restoring(incoming, 0.5)
    scene.world.after(1, delattr, shard, "receive")
    saving.write_all(file := io.BytesIO(), [client._table], 10, topics=True)
    assert b'"critic"' in file.getvalue()


@arranged(shards=2, budget=SMALL_MESSAGES)
def test_a_value_is_spread_though_a_relay_hangs_up_just_after_an_answer(scene):
    scene.world.has_one_address = True
    client = scene.connect()
    channel = client._session.channel
    take = channel.take

    def take_and_hang_up(connection, arrival):
        del channel.take
        take(connection, arrival)
        take(connection, (0, None, b""))

    channel.take = take_and_hang_up
    assert client.publish("policy", SPREAD) == 1
    assert np.array_equal(client.fetch("policy").value, SPREAD)


@arranged(shards=1, has_storage=False)
def test_a_publisher_never_gives_a_restarted_shard_a_value_that_it_has_replaced(scene):
    client = scene.connect()
    client.publish("policy", "old")
    scene.resize(2)
    client.publish("policy", "new")
    scene.resize(1)
    scene.world.processes[0].kill()
    scene.until(lambda: scene.world.processes)
    assert client.version("policy") is None
    assert client.poll("policy") is None


def test_an_error_tells_of_a_half_written_into_if_the_next_value_does_not_fit_it(monkeypatch):
    scene, write = Scene(shards=1, budget=SMALL_MESSAGES), Unpacking.write

    def replace_value_and_write(*arguments):
        monkeypatch.setattr(Unpacking, "write", write)
        scene.connect("publisher").publish("policy", np.arange(3))
        scene.world.sleep(12)  # the reader's pins expire
        write(*arguments)

    def script():
        client = scene.connect()
        client.publish("policy", SPREAD)
        with pytest.raises(rm.InvalidInput, match="into holds a part of version 1"):
            client.fetch("policy", into=np.zeros_like(SPREAD))

    monkeypatch.setattr(gathering, "RANGE_BYTES", 16 << 10)
    monkeypatch.setattr(Unpacking, "write", replace_value_and_write)
    scene.world.run(script)


@arranged(shards=2, budget=SMALL_MESSAGES)
def test_two_publishers_get_through_relays_that_each_hold_the_room_that_the_other_needs(scene):
    def publish(relay):
        client = scene.connect(f"publisher {relay}")
        client._session.channel._entry, client._topics._home = lambda: relay, 1 - relay
        versions.append(client.publish(f"topic {relay}", np.arange(5000), timeout=10))

    scene.world.has_one_address, versions = True, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(topics, "_COPIED_BYTES", 16 << 10)
        publishers = [scene.world.spawn(publish, relay) for relay in range(2)]
        scene.until(lambda: all(each.dead for each in publishers))
    assert versions == [1, 1]
