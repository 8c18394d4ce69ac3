"""Shards that freeze, die and come back, as real processes."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

import replaymesh as rm
from replaymesh.protocol import messages as m
from tests.failures.support import (
    Shard,
    Traffic,
    ask,
    assert_each_number_once,
    config_for,
    endpoints,
    eventually,
    free_port,
    frozen,
    numbered,
)


def inserted_at(address):
    return ask(address, m.Inspect()).report.tables["replay"].inserted


def kill_and_await_restart(server, ordinal):
    pid = server.pids[ordinal]
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: server.pids[ordinal] != pid)


def test_a_frozen_shard_stalls_nobody_and_is_taken_back():
    with rm.serve(rm.Table(capacity=1_000_000), shards=2) as server, server.connect() as buffer:
        first, second = endpoints(buffer)
        with Traffic(server.address) as traffic:
            traffic.watch_inserts(lambda: inserted_at(second))
            eventually(lambda: inserted_at(first))
            with frozen(server.pids[0]):
                time.sleep(2.3)
            traffic.assert_nobody_stalled()
            before = inserted_at(first)
            eventually(lambda: inserted_at(first) > before + 1000)
        assert_each_number_once(buffer, traffic.written)


def test_those_who_must_wait_for_a_shard_say_so():
    tables = [rm.Table(name=name, capacity=1000) for name in ("used", "new")]
    with (
        rm.serve(tables, shards=2) as server,
        server.connect("used") as used,
        server.connect("new") as new,
    ):
        pinned = used.writer(shard=0)
        pinned.extend(numbered(0, 1))
        pinned.flush()
        with frozen(server.pids[0]):
            pinned.extend(numbered(1, 1))
            with pytest.raises(rm.Timeout, match="may or may not have been stored: shard 0 at"):
                pinned.flush(timeout=0.1)
            with pytest.raises(rm.Timeout, match="shard 0 at"):
                new.writer(timeout=0.1).extend(numbered(0, 1))
        pinned.flush()
        assert_each_number_once(used, 2)
        assert len(new) == 0


def test_a_shard_without_storage_learns_from_its_peer_what_it_forgot():
    with rm.serve(rm.Table(capacity=1000), shards=2) as server:
        with server.connect() as buffer:
            buffer.extend(numbered(0, 10))
            buffer.publish("policy", "weights", version=7)
            buffer.configure(alpha=0.25)
            first, second = endpoints(buffer)
        eventually(lambda: ask(second, m.Summarize()).schemas)
        known = ask(first, m.Summarize())
        assert known.schemas and known.topics

        kill_and_await_restart(server, 0)
        eventually(lambda: ask(first, m.Summarize()) == known)
        eventually(lambda: json.loads(ask(first, m.Hello()).config)["tables"][0]["alpha"] == 0.25)
        assert ask(first, m.Inspect()).report.topics == {"policy": 7}


@pytest.mark.filterwarnings("ignore:shard 0 started without 10 items")
def test_a_lone_shard_without_storage_learns_from_its_client_what_it_forgot():
    with rm.serve(rm.Table(capacity=1000)) as server, server.connect() as buffer:
        buffer.extend(numbered(100, 10))
        buffer.publish("policy", "weights", version=7)
        buffer.configure(alpha=0.25)
        old_ids = buffer.sample(4).ids

        kill_and_await_restart(server, 0)
        buffer.extend(numbered(0, 10))
        buffer.flush()
        buffer.update_priorities(old_ids, 1000.0)
        buffer.flush()
        assert_each_number_once(buffer, 10)
        assert buffer.stats().stale_updates == 4
        with server.connect() as newcomer:
            assert newcomer.settings.alpha == 0.25
            assert newcomer.fetch("policy").version == 7


def test_a_shard_that_returns_at_another_ip_address_is_taken_back(tmp_path, monkeypatch):
    port, hosts, look_up = free_port(), ["127.0.0.2"], socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *a, **k: look_up(hosts[-1], *a, **k))
    config = config_for([f"shard-0.test:{port}"])
    with Shard(tmp_path, config, host=hosts[-1], directory=tmp_path / "data") as shard:
        buffer = rm.connect(config.endpoints[0])
        buffer.extend(numbered(0, 100))
        buffer.flush()
        shard.kill()
    hosts.append("127.0.0.3")
    with Shard(tmp_path, config, host=hosts[-1], directory=tmp_path / "data"), buffer:
        buffer.extend(numbered(100, 100))
        assert_each_number_once(buffer, 200)


def test_no_shard_outlives_a_parent_that_is_killed():
    program = (
        "import replaymesh as rm, sys\n"
        "server = rm.serve(rm.Table(capacity=10), shards=2)\n"
        "print(*server.pids, flush=True)\n"
        "sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as parent:
        shards = [psutil.Process(int(pid)) for pid in parent.stdout.readline().split()]
        assert len(shards) == 2
        parent.kill()

    def has_ended(shard):
        try:
            return shard.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(lambda: all(map(has_ended, shards)), seconds=5)
