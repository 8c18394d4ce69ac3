"""On a congested link, one connection may lose packet after packet while the others get through."""

import contextlib
import socket
import time

import pytest

from replaymesh.protocol.liveness import BACK_OFF_SECONDS
from tests.contract.helpers import in_thread
from tests.failures.support import eventually, frozen
from tests.network import data
from tests.network.checks import no_shard_skipped
from tests.network.rig import Link, Route

EACH = 20
#: Long enough for TCP to lose one packet five times.
STREAK_SECONDS = 4


def draw(buffer):
    batch = buffer.sample(1000, fields=["number"], timeout=60)
    return set(batch["number"] // EACH), batch.missing_shards


def client_port(buffer, shard):
    descriptor = buffer._session.channel._connections[shard].tcp_descriptor
    with socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as copy:
        return copy.getsockname()[1]


def _download(near, far):
    # Unlike BBR, it fills the queue until packets are dropped.
    far.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
    far.settimeout(None)
    in_thread(lambda: [None for _ in iter(lambda: near.recv(1 << 16), b"")])
    while True:
        far.sendall(bytes(1 << 16))


@contextlib.contextmanager
def filled_by_another_program(network):
    near, far = network.connected_pair()
    with near, far, network.start(network.client, _download, near, far):
        before = network.bytes()
        eventually(lambda: (network.bytes() - before).down > network.link.bytes_in(1))
        yield


def assert_a_streak_of_losses_skips_nobody(rig, buffer, direction):
    with rig.network.losing(client_port(buffer, 1), direction):
        drawing = in_thread(draw, buffer)
        time.sleep(STREAK_SECONDS)
        assert not drawing.done()
    assert drawing.result() == ({0, 1, 2}, ())


@pytest.mark.parametrize(
    ("route", "direction"),
    [(Route.DIRECT, "down"), (Route.DIRECT, "up"), (Route.ONE_ADDRESS, "down")],
)
def test_a_connection_that_backs_off_on_a_full_link_is_waited_for(new_rig, route, direction):
    rig = new_rig(Link(4), route)
    rig.beside_shards(data.fill, [EACH] * 3, 8)
    with no_shard_skipped(), rig.connect() as buffer:
        assert draw(buffer) == ({0, 1, 2}, ())
        with filled_by_another_program(rig.network):
            for _ in range(3):
                assert draw(buffer) == ({0, 1, 2}, ())
            assert_a_streak_of_losses_skips_nobody(rig, buffer, direction)


def test_also_by_a_client_that_has_never_seen_the_link_empty(new_rig):
    rig = new_rig(Link(4))
    rig.beside_shards(data.fill, [EACH] * 3, 8)
    with filled_by_another_program(rig.network), no_shard_skipped(), rig.connect() as buffer:
        assert draw(buffer) == ({0, 1, 2}, ())
        assert_a_streak_of_losses_skips_nobody(rig, buffer, "down")


def test_also_on_a_link_that_has_no_queue_and_loses_packets_at_random(new_rig):
    rig = new_rig(Link(100, delay_ms=1, loss=0.05))
    rig.beside_shards(data.fill, [EACH] * 3, 8)
    with no_shard_skipped(), rig.connect() as buffer:
        for _ in range(60):
            assert draw(buffer) == ({0, 1, 2}, ())
        assert_a_streak_of_losses_skips_nobody(rig, buffer, "down")


def test_a_frozen_shard_is_still_skipped_in_the_end(new_rig):
    rig = new_rig(Link(4))
    rig.beside_shards(data.fill, [EACH] * 3, 8)
    with filled_by_another_program(rig.network), rig.connect() as buffer:
        assert draw(buffer) == ({0, 1, 2}, ())
        with frozen(rig.shards[2].process.pid):
            start = time.monotonic()
            assert draw(buffer) == ({0, 1}, (2,))
            assert time.monotonic() - start < BACK_OFF_SECONDS + 10
        eventually(lambda: draw(buffer) == ({0, 1, 2}, ()))
