"""A call that runs out of time on a slow link says so, and how fast the link was."""

import re

import pytest

import replaymesh as rm
from tests.failures.support import frozen
from tests.network import data
from tests.network.checks import no_shard_skipped
from tests.network.data import CAMERA_BYTES
from tests.network.rig import Link, Route

SECONDS, SIZE = 4, 6_000_000


def flush(buffer):
    buffer.extend(data.steps(range(40), CAMERA_BYTES))
    buffer.flush(timeout=SECONDS)


CALLS = {
    "sample": lambda buffer: buffer.sample(40, timeout=SECONDS),
    "fetch": lambda buffer: buffer.fetch("policy", timeout=SECONDS),
    "publish": lambda buffer: data.publish(buffer, 2, SIZE, timeout=SECONDS),
    "flush": flush,
}


def prepare(near):
    data.fill(near, [60, 60, 60], CAMERA_BYTES)
    data.publish(near, 1, SIZE)


@pytest.mark.parametrize("route", [Route.DIRECT, Route.FORWARDER])
@pytest.mark.parametrize("call", CALLS)
def test_a_timeout_names_the_slow_link_and_its_rate(new_rig, call, route):
    rig = new_rig(Link(4), route)
    rig.beside_shards(prepare)
    with rig.connect() as buffer:
        with no_shard_skipped(), pytest.raises(rm.Timeout) as caught:
            CALLS[call](buffer)
        rig.network.set_rate(1000)
    assert "the link is slow" in str(caught.value)
    rate = re.search(r"([\d.]+) Mbit/s", str(caught.value))
    assert rate and 2 <= float(rate[1]) <= 6, caught.value


def test_the_link_is_not_blamed_for_other_waits(new_rig):
    rig = new_rig(Link(4), min_size=1000)
    rig.beside_shards(data.fill, [1, 1, 1], 16)
    with rig.connect() as buffer:
        with pytest.raises(rm.Timeout, match="minSize") as too_few:
            buffer.sample(1, timeout=2)
        with pytest.raises(rm.Timeout, match="nothing has been published") as no_value:
            buffer.fetch("policy", timeout=2)
        pids = [shard.process.pid for shard in rig.shards]
        with frozen(*pids), pytest.raises(rm.Timeout, match="shard 0 at") as silence:
            buffer.sample(1, timeout=3)
    for caught in (too_few, no_value, silence):
        assert "the link is slow" not in str(caught.value)
