"""A shard that passes requests on: its death, its memory, and the rights that it lends."""

import contextlib
import os
import pickle
import signal
import time

import numpy as np
import pytest

import replaymesh as rm
from replaymesh.protocol import envelopes, wire
from replaymesh.protocol import messages as m
from replaymesh.transport.credentials import ADMIN_TOKEN_VARIABLE, TOKEN_VARIABLE, Credentials
from tests.contract.helpers import in_thread
from tests.failures.balancer import Balancer
from tests.failures.support import (
    MIB,
    UID,
    Loop,
    Shard,
    ask,
    assert_each_number_once,
    config_for,
    eventually,
    free_port,
    frozen,
    memory_bytes,
    numbered,
)


def addresses_of(server):
    return list(server._shards.addresses().values())


def forward(client, shard, request, uid=UID, token=None):
    to = wire.addressee(wire.ANY_SHARD, uid, token)
    client.socket.send_multipart(wire.encode_request(1, to, envelopes.wrap(shard, request), b""))


def opened(answer):
    return wire.decode_enclosed(answer.reply).answer if type(answer) is m.Enclosed else answer


@pytest.mark.load
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_client_comes_back_in_and_its_writes_count_once(tmp_path, fault):
    with (
        rm.serve(rm.Table(capacity=3_000_000), shards=3, directory=tmp_path) as server,
        Balancer(addresses_of(server)) as balancer,
        rm.connect(balancer.address, direct=False) as buffer,
    ):
        written = [0]

        def write():
            buffer.extend(numbered(written[0], 300))
            written[0] += 300

        def await_progress():
            for _ in range(3):
                wanted = buffer.stats().inserted + 3000
                eventually(lambda wanted=wanted: buffer.stats().inserted > wanted, seconds=40)

        with Loop(write, pause=0.01):
            for entry in range(2):
                await_progress()
                pid = server.pids[entry]
                os.kill(pid, fault)
                balancer.targets.append(balancer.targets.pop(0))
                try:
                    await_progress()
                finally:
                    if fault == signal.SIGSTOP:
                        os.kill(pid, signal.SIGCONT)
        buffer.flush()
        eventually(lambda: buffer.stats().shards == 3)
        assert_each_number_once(buffer, written[0])


def test_a_frozen_shard_behind_a_relay_is_left_out_and_named():
    with (
        rm.serve(rm.Table(capacity=300), shards=3) as server,
        server.connect(direct=False) as buffer,
    ):
        for shard in range(3):
            with buffer.writer(shard=shard) as writer:
                writer.extend(numbered(100 * shard, 100))
        assert buffer.sample(64).missing_shards == ()
        with frozen(server.pids[1]):
            start = time.monotonic()
            batch = buffer.sample(64)
            assert time.monotonic() - start < 2.5
            assert batch.missing_shards == (1,)
            assert set(batch["number"] // 100) == {0, 2}
            with pytest.raises(rm.Timeout, match=f"shard 1 behind {server.address} does not"):
                buffer.clear(timeout=0.1)
        eventually(lambda: buffer.sample(64).missing_shards == ())


@contextlib.contextmanager
def three_filled_shards():
    with rm.serve(rm.Table(capacity=300), shards=3) as server, server.connect() as near:
        for shard in range(3):
            with near.writer(shard=shard) as writer:
                writer.extend(numbered(100 * shard, 100))
        yield server, near


def test_connections_that_are_closed_on_the_way_cost_no_count_and_no_update():
    with (
        three_filled_shards() as (server, near),
        Balancer([server.address]) as balancer,
        rm.connect(balancer.address, direct=False) as buffer,
    ):
        ids = np.concatenate([batch.ids for batch in buffer.scan()])
        balancer.forget_all_but_one()
        assert len(buffer) == 300
        balancer.forget_all_but_one()
        assert buffer.stats().shards == 3
        for priority, send in ((2.0, buffer.flush), (3.0, lambda: buffer.sample(64))):
            balancer.forget_all_but_one()
            buffer.update_priorities(ids, 9.0)
            send()
            buffer.update_priorities(ids[::2], priority)
            buffer.flush()
            assert near.get(ids).priorities.tolist() == [priority, 9.0] * 150


@pytest.mark.load
def test_a_subscription_that_fills_a_tunnel_has_no_shard_taken_for_dead(caplog):
    with (
        three_filled_shards() as (server, near),
        Balancer([server.address], bytes_per_second=500_000) as tunnel,
        rm.connect(tunnel.address, direct=False) as buffer,
        buffer.subscribe("policy") as policy,
    ):
        ids = np.concatenate([batch.ids for batch in buffer.scan()])[::10]
        near.publish("policy", os.urandom(4 * MIB))
        for each in ids:
            buffer.update_priorities([each], 5.0)
            time.sleep(0.25)
        buffer.flush()
        assert set(near.get(ids).priorities) == {5.0}
        eventually(lambda: policy.latest, seconds=30)
        assert "does not answer" not in caplog.text


@pytest.mark.load
def test_slow_readers_behind_a_relay_hold_up_no_learner(raw_client):
    with (
        rm.serve(rm.Table(capacity=200), shards=2, memory="256Mi") as server,
        server.connect(direct=True) as near,
        server.connect(direct=False) as far,
    ):
        for shard in range(2):
            with near.writer(shard=shard) as writer:
                writer.extend({"blob": np.random.default_rng(0).random((100, 1000))})
        near.publish("policy", os.urandom(15 * MIB))
        for _ in range(12):
            stuck = raw_client(server.address, rcvhwm=1, rcvbuf=4096)
            forward(stuck, 1, m.Fetch("policy", 0, 15 * MIB), near._session.config.uid)
        time.sleep(1.5)
        for learner in (near, far) * 5:
            assert learner.sample(100, timeout=5).missing_shards == ()


@pytest.mark.load
def test_slow_writers_with_a_backlog_leave_room_for_a_publisher():
    steps = {"blob": np.frombuffer(os.urandom(8_000_000), np.uint8).reshape(80, -1)}
    with (
        rm.serve(rm.Table(capacity=200), memory="256Mi") as server,
        server.connect() as learner,
        Balancer([server.address], upload_rate=500_000) as link,
    ):
        robots = [rm.connect(link.address) for _ in range(6)]
        for robot in robots:
            robot.extend(steps)
        for version in range(3):
            time.sleep(0.7)
            learner.publish("policy", os.urandom(5 * MIB), version, timeout=4)
        for robot in robots:
            with pytest.raises(rm.Error, match="dropped"):
                robot.close(timeout=0)


def test_a_short_timeout_also_bounds_the_search_for_a_route():
    with three_filled_shards() as (server, _), frozen(server.pids[1]):
        start = time.monotonic()
        rm.connect(server.address, timeout=0.3).close()
        assert time.monotonic() - start < 1.2


def test_a_pickled_buffer_follows_the_variable_where_it_is_opened(monkeypatch):
    with three_filled_shards() as (_, near):
        monkeypatch.setenv("REPLAYMESH_DIRECT", "false")
        with pickle.loads(pickle.dumps(near)) as copy:
            assert copy._session.channel.is_relayed and len(copy) == 300


def test_a_relay_lends_no_rights_and_serves_no_other_buffer(tmp_path, raw_client):
    config = config_for([f"127.0.0.1:{free_port()}" for _ in range(2)], managed=True)
    secrets = {TOKEN_VARIABLE: "client", ADMIN_TOKEN_VARIABLE: "operator"}
    with contextlib.ExitStack() as stack:
        for ordinal, endpoint in enumerate(config.endpoints):
            stack.enter_context(Shard(tmp_path, config, ordinal, secrets=secrets))
            ask(endpoint, m.Hello(), Credentials("client"))
        client = raw_client(config.endpoints[0])

        def answer_to(shard, request, **addressee):
            forward(client, shard, request, **{"token": "client"} | addressee)
            return opened(client.answer())

        eventually(lambda: type(answer_to(1, m.Hello())) is m.Welcome)
        assert answer_to(1, m.Hello()).ordinal == 1
        for shard in (0, 1):
            assert "only the operator" in answer_to(shard, m.Configure(config.to_json())).message
            assert answer_to(shard, m.Hello(), token="wrong").kind == "token"
            assert answer_to(shard, m.Hello(), uid="another").kind == "elsewhere"
            assert "cannot be passed on" in answer_to(shard, envelopes.wrap(0, m.Hello())).message
        assert "not known to its relay" in answer_to(2, m.Hello()).message


@pytest.mark.load
def test_replies_that_clients_do_not_read_cannot_fill_a_relay_or_its_shard(raw_client):
    with (
        rm.serve(rm.Table(capacity=128), shards=2, memory="256Mi") as server,
        server.connect(direct=False) as buffer,
    ):
        blobs = np.frombuffer(os.urandom(64 * 100_000), np.uint8).reshape(64, -1)
        with buffer.writer(shard=1) as writer:
            writer.extend({"blob": blobs})
        buffer.sample(1)
        draw, uid = raw_client.draw_for(buffer), buffer._session.config.uid
        before = [memory_bytes(pid, "VmRSS") for pid in server.pids]
        # Replies of 100 kB and of 3 MB: 800 MB in all.
        for client, (count, requests) in enumerate([(1, 200)] * 10 + [(40, 20)] * 10):
            stuck = raw_client(server.address, rcvhwm=1, rcvbuf=4096)
            for _ in range(requests):
                forward(stuck, 1, draw(count), uid)
            forward(stuck, 1, m.Publish(f"last of {client}", 1, 1, 1), uid)
        far = addresses_of(server)[1]
        eventually(lambda: len(ask(far, m.Summarize()).topics) == 20, seconds=60)
        time.sleep(2)
        assert len(buffer) == 64
        for pid, resident in zip(server.pids, before, strict=True):
            assert memory_bytes(pid, "VmHWM") - resident < 64 * MIB
        raw_client.context.destroy(linger=0)
        assert len(buffer.sample(64, timeout=30)) == 64


@pytest.mark.load
@pytest.mark.filterwarnings("ignore:.*evicts items early")
def test_large_writes_for_other_shards_cannot_fill_a_relay():
    """Each of the others grants as much room as the relay has in all."""
    step = {"blob": np.frombuffer(os.urandom(3 * MIB), np.uint8)}

    def write(buffer, shard):
        with buffer.writer(shard=shard) as writer:
            for _ in range(4):
                writer.add(step)

    with (
        rm.serve(rm.Table(capacity=1000), shards=6, memory="256Mi") as server,
        contextlib.ExitStack() as stack,
    ):
        buffers = [stack.enter_context(server.connect(direct=False)) for _ in range(40)]
        write(buffers[0], 1)
        before = memory_bytes(server.pids[0], "VmRSS")
        writing = [in_thread(write, buffer, 1 + n % 5) for n, buffer in enumerate(buffers)]
        for each in writing:
            each.result(120)
        assert buffers[0].stats().inserted == 4 * 41
        assert memory_bytes(server.pids[0], "VmHWM") - before < 64 * MIB


@pytest.mark.load
def test_slow_readers_cannot_keep_many_versions_of_a_topic(raw_client):
    with rm.serve(rm.Table(capacity=1), memory="256Mi") as server, server.connect() as buffer:
        value = os.urandom(10 * MIB)
        buffer.publish("policy", value)
        before = memory_bytes(server.pids[0], "VmRSS")
        for _ in range(30):
            stuck = raw_client(server.address, rcvhwm=1, rcvbuf=4096)
            for _ in range(6):
                stuck.send(m.Fetch("policy", 0, 2 * MIB))
            time.sleep(0.03)
            buffer.publish("policy", value)
        assert memory_bytes(server.pids[0], "VmHWM") - before < 80 * MIB
        raw_client.context.destroy(linger=0)
        assert buffer.fetch("policy", timeout=30).value == value


def test_a_clear_that_arrives_again_removes_nothing_more(raw_client):
    with rm.serve(rm.Table(capacity=100)) as server, server.connect() as buffer:
        buffer.clear()
        buffer.extend(numbered(0, 10))
        buffer.flush()
        assert raw_client(server.address).ask(m.Clear("replay", 0)) == m.Done()
        assert_each_number_once(buffer, 10)
        buffer.clear()
        assert len(buffer) == 0
