"""A load counts its dropped items exactly, whatever happens to a shard as it counts them."""

import dataclasses

import pytest

import replaymesh as rm
from replaymesh import _archive
from replaymesh.protocol import messages as m
from tests.simulation.test_disturbed_reads import archive_of, before_call
from tests.simulation.test_rare_orders import Scene, arranged


def kill(scene):
    scene.world.processes[1].kill()


def restore_slowly(scene):
    shard = scene.world.processes[1]._shard
    shard.receive = lambda incoming, _: shard.answer_while_restoring(incoming, 0.5)
    scene.world.after(1, delattr, shard, "receive")


def shrink(scene):
    scene.resize(1)


def load_into_full_table(scene, mishap, kind, skipped):
    scene.fill(10, 10)
    client = scene.connect()
    file = archive_of(client)
    before_call(client, kind, lambda: mishap(scene), skipped)
    return _archive.read(file, [client._table], True, 10)["replay"][0]


@pytest.mark.parametrize("mishap", [kill, restore_slowly, shrink])
@pytest.mark.parametrize("kind", [m.Inspect, m.Scan])
def test_a_shard_that_is_left_out_is_not_taken_for_empty(mishap, kind):
    def script(scene):
        # The first two of each kind come before the items. Only the earlier items are evicted.
        result = load_into_full_table(scene, mishap, kind, skipped=2)
        assert (result.loaded, result.dropped) == (20, {})

    scene = Scene(shards=2, capacity=20)
    scene.world.run(lambda: script(scene))


@arranged(shards=2, capacity=20)
def test_a_load_says_if_a_shard_stays_away_from_the_count(scene):
    with pytest.raises(rm.Timeout, match=r"shard 1 .* 20 of its items have been loaded"):
        load_into_full_table(scene, lambda _: scene.cut("client", "shard 1"), m.Inspect, skipped=2)


@arranged(shards=2)
def test_an_append_does_without_a_shard_that_is_down_throughout(scene):
    scene.fill(10, 10)
    client = scene.connect()
    file = archive_of(client)
    scene.cut("client", "shard 1")
    assert _archive.read(file, [client._table], True, 10)["replay"][0].loaded == 20
    assert scene.part(0).size == 30


@arranged(shards=1, capacity=20)
def test_a_timeout_names_the_shard_whose_config_does_not_come(scene):
    scene.fill(20)
    client = scene.connect()

    def resize_and_fall_silent():
        scene.resize(2)
        before_call(client, m.Hello, lambda: scene.cut("client", "shard 0"))

    before_call(client, m.Clear, resize_and_fall_silent)
    with pytest.raises(rm.Timeout, match="shard 0"):
        client.clear(timeout=5)


@arranged(shards=1)
def test_a_load_that_cannot_write_to_a_later_table_does_not_clear_it(scene):
    scene.fill(5)
    client, cluster = scene.connect(), scene.cluster
    file = archive_of(client)

    def make_anew():
        cluster.config = dataclasses.replace(cluster.config, epoch=2, removed=(("replay", 2),))
        cluster._offer_config()
        scene.fill(3)

    before_call(client, m.Hello, make_anew)
    with pytest.raises(rm.Error, match="has been removed"):
        _archive.read(file, [client._table], False, 10)
    assert scene.part(0).size == 3
