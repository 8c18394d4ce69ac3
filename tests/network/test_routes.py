"""A client finds out what it can reach."""

import pickle
import subprocess
import sys

import pytest

import replaymesh as rm
from tests.network import data
from tests.network.checks import no_shard_skipped
from tests.network.rig import Link, Route

FAST = Link(1000)


def is_relayed(buffer):
    return buffer._session.channel.is_relayed


@pytest.mark.parametrize("route", Route)
@pytest.mark.parametrize("shards", [1, 6])
def test_the_route_is_found(new_rig, route, shards):
    rig = new_rig(FAST, route, shards=shards)
    rig.beside_shards(data.fill, [5] * shards, 16)
    with no_shard_skipped(), rig.connect() as buffer:
        assert data.stored_numbers(buffer) == list(range(5 * shards))
        # A lone shard behind a port on loopback needs no relay.
        needs_none = route is Route.DIRECT or (shards == 1 and route is Route.FORWARDER)
        assert is_relayed(buffer) != needs_none


def test_a_dead_shard_is_no_reason_for_a_relay(new_rig):
    rig = new_rig(FAST)
    rig.beside_shards(data.fill, [5, 5, 5], 16)
    rig.shards[1].kill()
    with rig.connect() as buffer:
        assert buffer.sample(8).missing_shards == (1,) and not is_relayed(buffer)


def test_direct_true_keeps_to_the_shards_own_addresses(new_rig):
    rig = new_rig(FAST, Route.ONE_ADDRESS)
    with (
        rm.connect(rig.address, direct=True) as buffer,
        pytest.raises(rm.Timeout, match=r"shard 0 at 10\.\S+ cannot be reached"),
    ):
        buffer.stats(timeout=4)


def test_a_pickle_from_inside_finds_its_way_from_outside(new_rig):
    rig = new_rig(FAST, Route.ONE_ADDRESS)
    rig.beside_shards(data.fill, [5, 5, 5], 16)

    def pickle_inside(_):
        with rm.connect(rig.address) as near:
            assert not is_relayed(near)
            return pickle.dumps(near)

    with pickle.loads(rig.beside_shards(pickle_inside)) as buffer:
        assert data.stored_numbers(buffer) == list(range(15)) and is_relayed(buffer)
        with no_shard_skipped(), pickle.loads(pickle.dumps(buffer)) as copy:
            assert len(copy) == 15 and is_relayed(copy)


def test_a_client_of_a_lone_shard_follows_a_resize_through_its_tunnel(new_rig):
    rig = new_rig(FAST, Route.FORWARDER, members=1)
    with rig.connect() as buffer:
        buffer.extend(data.steps(range(300), 16))
        buffer.flush()
        rig.admit_all_shards()
        buffer.extend(data.steps(range(300, 600), 16))
        buffer.flush()
        assert data.stored_numbers(buffer) == list(range(600))
        assert buffer.stats().shards == 3 and is_relayed(buffer)


@pytest.mark.parametrize("route", [Route.ONE_ADDRESS, Route.FORWARDER])
def test_the_commands_work_through_one_address(new_rig, tmp_path, route):
    rig, archive = new_rig(FAST, route), tmp_path / "archive"
    rig.beside_shards(data.fill, [50, 60, 70], 20_000)

    def run(*arguments):
        command = [sys.executable, "-m", "replaymesh", *map(str, arguments)]
        ended = subprocess.run(command, capture_output=True, text=True, timeout=100)
        assert ended.returncode == 0 and "shard" not in ended.stderr, ended.stderr
        return ended.stdout

    assert "180" in run("status", rig.address)
    assert "Saved 180 items" in run("save", rig.address, archive)
    rig.beside_shards(rm.Buffer.clear)
    assert "Loaded 180 items" in run("load", rig.address, archive)
    assert rig.beside_shards(data.stored_numbers) == list(range(180))
