"""How many messages and round trips the usual calls take, and what they see when they save one."""

import contextlib
import types

import numpy as np
import pytest

import replaymesh as rm
from replaymesh.model.budget import Budget
from replaymesh.protocol import messages as m
from tests.failures.support import assert_each_number_once, numbered
from tests.simulation.test_rare_orders import Scene
from tests.simulation.world import Channel

MIB = 1 << 20
ROUND_TRIP_SECONDS = 0.002
BLOBS = {"fields": {"blob": {"ragged": True}}}


def play(script, shards=1, memory=1024 * MIB, has_one_address=False, **settings):
    scene = Scene(shards, False, Budget.for_memory(memory), **settings)
    scene.world.has_one_address = has_one_address
    scene.world.run(lambda: script(scene))


@contextlib.contextmanager
def counting(scene):
    """The client's requests, and the round trips that have passed."""
    counted, began_at, send = types.SimpleNamespace(requests=[]), scene.world.time, Channel.send

    def note(channel, shard, call, request, payload):
        if channel.name == "client":
            counted.requests.append(type(request))
        return send(channel, shard, call, request, payload)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Channel, "send", note)
        yield counted
    counted.round_trips = round((scene.world.time - began_at) / ROUND_TRIP_SECONDS, 1)


def turn(client, number, priority=None):
    client.extend(numbered(number, 1), priority and [priority])
    batch = client.sample(64)
    client.update_priorities(batch.ids, np.ones(64))
    return batch


def write(client, size):
    client.add({"blob": np.zeros(size, np.uint8)})
    client.flush()


@pytest.mark.parametrize("shards", [1, 4])
def test_an_online_turn_is_one_round_trip(shards):
    def script(scene):
        scene.fill(*[1000] * shards)
        client = scene.connect()
        for number in range(4000, 4400):  # until each shard has had a write
            turn(client, number)
        for number in range(4400, 4420):
            with counting(scene) as counted:
                batch = turn(client, number)
            assert counted.round_trips == 1
            assert set(counted.requests[1:]) - {m.Credit} == {m.Draw}
            assert (counted.requests[0], counted.requests.count(m.Draw)) == (m.Write, shards)
            assert batch.table_size == 1000 * shards + number - 3999

    play(script, shards)


def test_an_online_turn_is_two_requests_on_real_sockets(buffer_on, monkeypatch):
    buffer, requests = buffer_on(1, capacity=100), []
    session = buffer._session
    session.on_work = None  # the background thread would send at times of its own
    turn(buffer, 0), turn(buffer, 1)
    send, receive = session.channel.send, session.channel.receive

    def note_arrivals():
        arrivals = receive()
        requests.extend(["answer"] * len(arrivals))
        return arrivals

    monkeypatch.setattr(session.channel, "send", lambda *a: requests.append(type(a[2])) or send(*a))
    monkeypatch.setattr(session.channel, "receive", note_arrivals)
    turn(buffer, 2)
    assert requests == [m.Write, m.Draw, "answer", "answer"]


def test_updates_that_ride_with_a_write_set_its_default_priority():
    def script(scene):
        client = scene.connect()
        client.extend(numbered(0, 1))
        for number in range(1, 5):
            client.update_priorities(client.sample(1).ids, [10.0 * number])
            client.extend(numbered(number, 1))
        assert next(client.scan()).priorities[-1] == 40

    play(script)


@pytest.mark.parametrize("seed", range(6))
def test_a_draw_sees_the_write_before_it_whatever_becomes_of_their_messages(seed):
    def script(scene):
        client, world = scene.connect(), scene.world
        client.extend(numbered(0, 1))
        client.sample(1)
        world.random.seed(seed)
        world.loss, world.repetition, world.delay = 0.05, 0.1, 0.2
        for number in range(1, 60):
            if number % 10 == 0:
                world.sleep(31)  # its block is closed meanwhile, so the write is refused
            client.extend(numbered(number, 1))
            assert client.sample(1, timeout=None)["number"] == number
        world.loss = world.delay = 0
        assert world.seen["early"]
        assert_each_number_once(client, 60)

    play(script, sampler="lifo")


def test_a_heavy_item_that_was_just_added_has_its_share_on_several_shards():
    def script(scene):
        scene.fill(1000, 1000, 1000)
        client = scene.connect()
        turn(client, 3000)
        batch = turn(client, 3001, priority=1e9)
        assert set(batch["number"]) == {3001}
        assert batch.probabilities == pytest.approx(1, rel=1e-4)

    play(script, 3, alpha=1)


@pytest.mark.parametrize("has_one_address", [False, True])
@pytest.mark.parametrize("size", [100, 20_000, 300_000, MIB])
def test_an_acknowledged_write_of_up_to_a_mebibyte_is_one_round_trip(size, has_one_address):
    def script(scene):
        client = scene.connect()
        write(client, 1)
        for _ in range(5):
            scene.world.sleep(20)
            client.rest(0.1), len(client)
            with counting(scene) as counted:
                write(client, size)
            assert counted.round_trips == 1
            assert m.Reserve not in counted.requests

    play(script, has_one_address=has_one_address, **BLOBS)


def test_a_larger_write_or_one_after_a_long_pause_asks_for_room_first():
    def script(scene):
        client = scene.connect()
        write(client, 1)
        for pause, size in [(0, 2 * MIB), (m.CREDIT_SECONDS, MIB)]:
            scene.world.sleep(pause)
            with counting(scene) as counted:
                write(client, size)
            assert counted.requests[0] is m.Reserve

    play(script, **BLOBS)


@pytest.mark.parametrize("has_one_address", [False, True])
def test_unreserved_writes_stay_within_a_quarter_of_the_message_limit(has_one_address):
    def script(scene):
        clients = [scene.connect(f"writer {number}") for number in range(40)]
        for client in clients:
            write(client, 1), write(client, 200_000), len(client)
        credits = [client._session.credit_bytes(0) for client in clients]
        assert 5 < np.count_nonzero(credits) < 40
        assert sum(credits) <= scene.cluster.budget.transit_bytes // 4
        # The largest message does not wait for them, and they return once they lie unused.
        began_at = scene.world.time
        write(clients[-1], scene.cluster.budget.transit_bytes * 2 // 3)
        assert scene.world.time < began_at + 0.1
        scene.world.sleep(2 * m.CREDIT_SECONDS + 1)
        write(clients[-1], 200_000), len(clients[-1])
        assert clients[-1]._session.credit_bytes(0) >= MIB

    play(script, memory=256 * MIB, has_one_address=has_one_address, **BLOBS)


def test_a_writer_that_a_full_table_holds_back_sends_one_large_write_in_vain():
    def script(scene):
        client, learner = scene.connect(), scene.connect("learner")
        write(client, 1), write(client, 100_000)
        with counting(scene) as counted:
            for _ in range(10):
                client.add({"blob": np.zeros(100_000, np.uint8)})
                with pytest.raises(rm.Timeout):
                    client.flush(timeout=0.1)
                learner.sample(1)
                client.flush()
        assert counted.requests.count(m.Write) == 11

    play(script, capacity=2, when_full="block", max_times_sampled=1, **BLOBS)


def test_a_slow_learners_draw_from_several_shards_is_one_round_trip():
    def script(scene):
        scene.fill(1000, 2000, 10, 0)
        client = scene.connect()
        client.sample(256)
        for number in range(5):
            scene.world.sleep(2)
            with scene.connect("actor").writer(shard=0) as writer:
                writer.extend(numbered(5000 + number, 1))
            with counting(scene) as counted:
                batch = client.sample(256)
            assert (counted.requests, counted.round_trips) == ([m.Draw] * 4, 1)
            assert batch.table_size == 3011 + number
            assert batch.probabilities == pytest.approx(1 / batch.table_size, rel=0.002)

    play(script, 4, capacity=40_000)


@pytest.mark.parametrize("shard", [0, 2, 3])
def test_a_slow_learner_draws_again_if_the_masses_have_moved_and_then_asks_first(shard):
    def script(scene):
        scene.fill(1000, 1000, 1, 0)
        client, size, kinds = scene.connect(), 2001, []
        client.sample(256)
        for added in (60, 60, 0, 0):
            scene.world.sleep(2)
            with scene.connect("actor").writer(shard=shard) as writer:
                writer.extend(numbered(size, added))
            size += added
            with counting(scene) as counted:
                batch = client.sample(256)
            kinds.append((counted.requests[0], counted.round_trips))
            assert batch.probabilities == pytest.approx(1 / size)
        assert kinds == [(m.Draw, 2), (m.GetStatus, 2), (m.GetStatus, 2), (m.Draw, 1)]
        assert client.stats().sampled == 5 * 256

    play(script, 4, capacity=40_000)


def test_a_leased_batch_and_its_acknowledgement_are_two_round_trips():
    def script(scene):
        scene.fill(100)
        client = scene.connect()
        client.sample(1)
        with counting(scene) as counted:
            assert client.ack(client.sample(16, lease=60).ids) == 16
        assert counted.round_trips == 2

    play(script, sampler="fifo", max_times_sampled=1)


def test_an_old_status_does_not_tell_a_cleared_shard_that_min_size_was_reached():
    def script(scene):
        scene.fill(600, 600)
        learner, other = scene.connect(), scene.connect("other")
        learner.sample(64), learner.sample(64)
        other.clear()
        scene.world.sleep(0.5)
        with learner.writer(shard=0) as writer:
            writer.extend(numbered(0, 100))
        for client in (learner, other):
            with pytest.raises(rm.Timeout, match="minSize"):
                client.sample(64, timeout=1)

    play(script, 2, min_size=1000)


def test_updates_that_rode_with_a_write_to_a_shard_of_the_first_release_are_sent_again():
    def script(scene):
        client, send, sent = scene.connect(), Channel.send, []
        client.extend(numbered(0, 1))
        client.update_priorities(client.sample(1).ids, [7.0])
        client.extend(numbered(1, 1))

        def as_first_release(channel, shard, call, request, payload):
            if type(request) is m.Write:
                sent.append(request.updates)
                request.updates = b""
            return send(channel, shard, call, request, payload)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Channel, "send", as_first_release)
            # Until the answer comes, the client takes the shard for what it was.
            patch.setattr(client._session, "revision", lambda _: not sent)
            client.flush()
        assert sent[0] and next(client.scan()).priorities[0] == 7

    play(script)


def test_on_a_slow_link_credit_does_not_make_a_write_longer_than_the_link_allows():
    def script(scene):
        client = scene.connect()
        write(client, 1), write(client, 1)
        assert client._session.credit_bytes(0) >= MIB
        with pytest.MonkeyPatch.context() as patch, counting(scene) as counted:
            patch.setattr(client._session, "is_link_slow", lambda: True)
            client.extend({"blob": [np.zeros(100_000, np.uint8)] * 9})
            client.flush()
        assert counted.requests[0] is m.Reserve and counted.requests.count(m.Write) > 1

    play(script, **BLOBS)
