"""Large batches and values cross a slow link once, and no shard is taken for dead meanwhile."""

import time

import numpy as np
import pytest

import replaymesh as rm
from replaymesh.protocol import messages as m
from tests.contract.helpers import assert_frequencies, in_thread
from tests.failures.support import eventually
from tests.network import data
from tests.network.checks import assert_crossed_once, no_shard_skipped
from tests.network.data import CAMERA_BYTES
from tests.network.rig import Link, Route

every_route = pytest.mark.parametrize("route", Route)


@every_route
def test_256_camera_frames_are_downloaded_once_at_100_mbit(new_rig, route):
    rig = new_rig(Link(100), route)
    rig.beside_shards(data.fill, [200, 200, 200], CAMERA_BYTES)
    with no_shard_skipped(), rig.connect() as buffer:
        batch = buffer.sample(256, timeout=40)
        assert_crossed_once(rig.network.bytes_once_quiet().down, 256 * CAMERA_BYTES)
    assert batch.missing_shards == ()
    assert_frequencies(np.bincount(np.array(data.numbers_in(batch)) // 200), [1, 1, 1])


@every_route
def test_20_mb_are_published_once_at_100_mbit_and_then_each_shard_gives_a_third(new_rig, route):
    rig, size = new_rig(Link(100), route), 20_000_000
    rig.beside_shards(data.fill, [100, 100, 100], 16)
    with no_shard_skipped(), rig.connect() as buffer:
        data.publish(buffer, 7, size)
        held = rig.ask_each_shard(m.Fetch("policy", m.NO_LIMIT, 0))
        batches = [buffer.sample(32) for _ in range(20)]
        crossed = rig.network.bytes_once_quiet()
    shards = np.concatenate([data.numbers_in(batch) for batch in batches]) // 100
    assert_frequencies(np.bincount(shards, minlength=3), [1, 1, 1])
    assert [answer.version for answer in held] == [7, 7, 7]
    assert_crossed_once(crossed.up, size)
    assert {batch.missing_shards for batch in batches} == {()}
    assert rig.beside_shards(lambda near: data.version_of(near.fetch("policy"), size)) == 7


@every_route
def test_poll_and_fetch_get_a_policy_of_5_mb_at_10_mbit(new_rig, route):
    rig, size = new_rig(Link(10), route), 5_000_000
    rig.beside_shards(data.publish, 7, size)
    with no_shard_skipped(), rig.connect() as buffer:
        polled = buffer.poll("policy")
        assert polled is not None and data.version_of(polled, size) == 7
        assert buffer.poll("policy", after=polled) is None
        rig.beside_shards(data.publish, 8, size)
        assert buffer.version("policy") == 8
        assert data.version_of(buffer.fetch("policy", after=polled, timeout=30), size) == 8
        assert_crossed_once(rig.network.bytes_once_quiet().down, 2 * size)


@every_route
def test_a_link_that_was_fast_may_slow_down_in_the_middle_of_a_batch(new_rig, route):
    rig, frame_bytes, size = new_rig(Link(1000), route), 30_000, 1_500_000
    rig.beside_shards(data.fill, [100, 100, 100], frame_bytes)
    with no_shard_skipped(), rig.connect() as buffer:
        for version in range(1, 6):
            buffer.sample(100)
            data.publish(buffer, version, size)
        before = rig.network.bytes()
        rig.network.set_rate(20)
        drawing = in_thread(buffer.sample, 100)
        eventually(lambda: (rig.network.bytes() - before).down > 10 * frame_bytes)
        rig.network.set_rate(4)
        batch = drawing.result()
        data.publish(buffer, 6, size)
        crossed = rig.network.bytes_once_quiet() - before
    assert_frequencies(np.bincount(np.array(data.numbers_in(batch)) // 100), [1, 1, 1])
    assert batch.missing_shards == ()
    assert_crossed_once(crossed.down, 100 * frame_bytes, size)
    assert_crossed_once(crossed.up, size, 100 * frame_bytes)


def test_steps_are_uploaded_once_through_a_forwarder_at_4_mbit(new_rig):
    rig = new_rig(Link(4), Route.FORWARDER)
    with no_shard_skipped(), rig.connect() as buffer:
        buffer.extend(data.steps(range(40), CAMERA_BYTES))
        buffer.flush()
        assert_crossed_once(rig.network.bytes_once_quiet().up, 40 * CAMERA_BYTES)
    assert rig.beside_shards(data.stored_numbers) == list(range(40))


def test_a_value_is_uploaded_once_through_a_forwarder_at_4_mbit(new_rig):
    rig, size = new_rig(Link(4), Route.FORWARDER), 6_000_000
    with no_shard_skipped(), rig.connect() as buffer:
        data.publish(buffer, 7, size)
        held = rig.ask_each_shard(m.Fetch("policy", m.NO_LIMIT, 0))
        assert_crossed_once(rig.network.bytes_once_quiet().up, size)
    assert [answer.version for answer in held] == [7, 7, 7]
    assert rig.beside_shards(lambda near: data.version_of(near.fetch("policy"), size)) == 7


@pytest.mark.parametrize("route", [Route.DIRECT, Route.FORWARDER])
def test_a_use_limited_batch_that_takes_longer_than_its_lease_arrives_once(new_rig, route):
    rig = new_rig(Link(4), route, sampler="fifo", max_times_sampled=1)
    rig.beside_shards(data.fill, [15, 15, 15], CAMERA_BYTES)

    def rival(near):
        """It would take the items at once, if their lease ran out."""
        eventually(lambda: rig.network.bytes().down > 10 * CAMERA_BYTES)
        with pytest.raises(rm.Timeout):
            near.sample(1, timeout=10)

    taking = rig.start_beside_shards(rival)
    with no_shard_skipped(), rig.connect() as buffer:
        start = time.monotonic()
        batch = buffer.sample(45, timeout=45)
        assert time.monotonic() - start > 10, "the link is too fast for this test"
        assert_crossed_once(rig.network.bytes_once_quiet().down, 45 * CAMERA_BYTES)
    taking.result()
    assert sorted(data.numbers_in(batch)) == list(range(45))
    assert rig.beside_shards(len) == 0


def publish_again_and_again(near, size):
    for version in range(2, 200):
        time.sleep(0.5)
        data.publish(near, version, size)


@pytest.mark.parametrize("route", [Route.DIRECT, Route.FORWARDER])
def test_a_slow_reader_of_a_topic_that_keeps_changing_gets_whole_values(new_rig, route):
    rig, size = new_rig(Link(10), route), 3_000_000
    rig.beside_shards(data.publish, 1, size)
    rig.start_beside_shards(publish_again_and_again, size)
    with no_shard_skipped(), rig.connect() as buffer:
        first = buffer.fetch("policy", timeout=20)
        second = buffer.fetch("policy", after=first, timeout=20)
        assert_crossed_once(rig.network.bytes_once_quiet().down, 2 * size)
        with buffer.subscribe("policy") as policy:
            third = eventually(lambda: policy.latest)
            eventually(lambda: policy.latest.version != third.version)
            fourth = policy.latest
    versions = [data.version_of(message, size) for message in (first, second, third, fourth)]
    assert versions == sorted(set(versions))
