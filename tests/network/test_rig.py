"""The rig is as slow, as closed and as tidy as the other tests assume."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.failures.support import eventually
from tests.network.bare_tcp import transfer
from tests.network.network import Link, Network


def test_the_link_is_shaped_delayed_and_counted_in_both_directions():
    with Network(Link(1000, delay_ms=150), 1) as network:
        near, far = network.connected_pair()
        with near, far:
            assert transfer(far, near, 1) >= 0.3
            network.set_rate(4)
            for sender, receiver, direction in ((far, near, "down"), (near, far, "up")):
                before = network.bytes()
                assert transfer(sender, receiver, 1_000_000) > 2
                assert 1_000_000 < getattr(network.bytes() - before, direction) < 1_150_000


def test_packets_vanish_at_a_cut_and_at_the_firewall():
    with Network(Link(100), 2) as network:
        with network.servers[0].entered():
            listener = network.enter_context(socket.create_server(("0.0.0.0", 0)))

        def is_reached(address):
            try:
                socket.create_connection((address, listener.getsockname()[1]), 0.8).close()
            except TimeoutError:
                return False
            return True

        assert is_reached(network.addresses[0])
        network.cut()
        assert not is_reached(network.addresses[0])
        network.mend()
        with network.cut_off(0):
            assert not is_reached(network.addresses[0])
        assert is_reached(network.addresses[0])
        network.admit_only_public_address()
        assert not is_reached(network.addresses[0])
        assert is_reached(network.public_address)


def test_the_forwarder_takes_megabytes_that_have_not_crossed_the_link():
    with Network(Link(100), 1) as network:
        with network.servers[0].entered():
            listener = network.enter_context(socket.create_server(("127.0.0.1", 0)))
        host, port = network.forward(listener.getsockname()[1]).split(":")
        network.cut()
        sent = os.urandom(4_000_000)
        with socket.socket() as near:
            near.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 65536)
            near.settimeout(20)
            near.connect((host, int(port)))
            near.sendall(sent)
        network.mend()
        listener.settimeout(20)
        with listener.accept()[0] as far, far.makefile("rb") as stream:
            assert stream.read() == sent


def test_nothing_outlives_a_killed_rig(tmp_path):
    command = [sys.executable, "-m", "tests.network.test_rig"]
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | {"TMPDIR": str(tmp_path)}}
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as owner:
        try:
            assert owner.stdout.readline() == b"ready\n"
            children = psutil.Process(owner.pid).children(recursive=True)
        finally:
            owner.kill()
    assert len(children) == 4, "a shard, the delay line, the forwarder and the folder's remover"
    eventually(lambda: not any(map(is_alive, children)))
    assert not list(tmp_path.iterdir())


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


if __name__ == "__main__":
    from tests.network.rig import Rig, Route

    with Rig(Link(100, delay_ms=1), Route.FORWARDER, shards=1) as rig:
        rig.shards[0].process.send_signal(signal.SIGSTOP)
        print("ready", flush=True)
        time.sleep(60)
