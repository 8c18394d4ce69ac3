"""A call is lost at the worst moment, and the result is still that of an undisturbed one."""

import numpy as np
import pytest

import replaymesh as rm
from replaymesh.protocol import messages as m
from tests.simulation.test_giving_back import COUNT, run_with_half_a_batch
from tests.simulation.test_rare_orders import Scene


def before_first(client, kind, shard, action):
    """If `action` returns True, the request goes nowhere."""
    channel = client._session.channel

    def send(to, call, request, payload, send=channel.send):
        if to == shard and type(request) is kind:
            channel.send = send
            if action(call):
                return True
        return send(to, call, request, payload)

    channel.send = send


def lose_first(scene, client, kind, shard, lost):
    """Later calls get through, as they do behind a relay that has lost only its own connection."""
    channel, doomed = client._session.channel, []

    def take(connection, arrival, take=channel.take):
        if arrival[0] in doomed:
            failure = m.Failure("unavailable", "has closed the connection")
            arrival = (arrival[0], m.Reply(0, arrival[1].incarnation, failure, None, 1), b"")
            if lost == "shard":
                connection.process.kill()
        take(connection, arrival)

    def doom(call):
        doomed.append(call)
        return lost == "request" and channel.send(shard, call, m.Hello(), b"")

    channel.take = take
    before_first(client, kind, shard, doom)


@pytest.mark.parametrize("shards", [1, 3])
def test_a_clear_removes_the_items_that_a_resize_moves_meanwhile(shards):
    scene = Scene(2, capacity=60)

    def resize_first(_):
        scene.cut("client", "shard 1")
        scene.cluster.scale(shards)
        scene.world.after(8, scene.world.cuts.clear)

    def main():
        scene.fill(30, 30)
        client = scene.connect()
        before_first(client, m.Clear, 1, resize_first)
        client.clear()
        scene.until(lambda: scene.cluster.is_steady)
        assert len(scene.connect("auditor")) == 0

    scene.world.run(main)


@pytest.mark.parametrize("lost", ["request", "answer"])
def test_a_use_is_given_back_once_though_the_call_is_lost(lost):
    def script(scene, learner):
        scene.world.cuts.clear()
        lose_first(scene, learner, m.Uncount, 0, lost)
        assert len(next(learner.scan(COUNT)).ids)
        assert learner.stats().sampled == 0

    run_with_half_a_batch(script, max_times_sampled=2)


def test_a_use_that_a_scan_could_not_give_back_is_reported_at_the_end():
    def script(scene, learner):
        scene.world.cuts.clear()
        other = scene.connect("other")
        assert other.delete(np.frombuffer(scene.part(0).store.ids_by_age(0, 2**63, 3), "<i8")) == 3
        next(learner.scan(COUNT))
        learner.rest(1)
        with pytest.warns(rm.DataWarning, match="up to 3 drawn items .* moved or left"):
            learner.close()

    run_with_half_a_batch(script, max_times_sampled=2)


def run_on_one_shard(script, uses):
    scene = Scene(1, sampler="fifo", max_times_sampled=uses)

    def main():
        scene.fill(4)
        script(scene, scene.connect())

    scene.world.run(main)


@pytest.mark.parametrize("lost", ["request", "answer", "shard"])
@pytest.mark.parametrize(
    ("call", "leased", "sampled"), [("ack", 0, 8), ("release", 0, 4), ("renew", 4, 4)]
)
def test_a_lease_that_is_repeated_comes_before_the_next_call(lost, call, leased, sampled):
    def script(scene, client):
        assert client.ack(client.sample(4, lease=300).ids) == 4
        lose_first(scene, client, m.Lease, 0, lost)
        assert getattr(client, call)(client.sample(4, lease=300).ids) == 4
        client.rest(1)
        stats = client.stats()
        assert (stats.leased, stats.sampled) == (leased, sampled)

    run_on_one_shard(script, uses=3)


@pytest.mark.parametrize("lost", ["request", "answer", "shard"])
@pytest.mark.parametrize(("call", "kind"), [("delete", m.Delete), ("release", m.Lease)])
def test_a_repeated_call_has_the_count_of_the_first(lost, call, kind):
    def script(scene, client):
        ids = client.sample(4, lease=300).ids
        lose_first(scene, client, kind, 0, lost)
        assert getattr(client, call)(ids[:3]) == 3
        assert client.stats().leased == 1
        assert getattr(client, call)(ids) == 1

    run_on_one_shard(script, uses=1)
