"""`version` and `subscribe`."""

import gc
import pickle
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import replaymesh as rm
from replaymesh.protocol import messages as m
from tests.contract.children import in_process
from tests.failures.support import eventually, frozen


def feeds():
    return sum(thread.name == "replaymesh-subscription" for thread in threading.enumerate())


def value_of(subscription):
    return subscription.latest and subscription.latest.value


def test_version_follows_the_latest_publish(any_buffer, topic):
    buffer = any_buffer(capacity=3)
    assert buffer.version(topic) is None
    for version in (0, 50, -7):
        buffer.publish(topic, np.zeros(100_000), version)
        assert buffer.version(topic) == version
    for call in (buffer.version, buffer.subscribe):
        with pytest.raises(rm.InvalidInput, match="a topic is named by"):
            call("")


def test_latest_follows_the_topic(any_buffer, topic):
    buffer = any_buffer(capacity=3)
    with buffer.subscribe(topic) as policy:
        assert isinstance(policy, rm.Subscription) and policy.latest is None
        for version, size in ((5, 1), (2, 1_000_000), (2, 3)):
            buffer.publish(topic, np.arange(size), version)
            eventually(lambda size=size: policy.latest and len(policy.latest.value) == size)
            assert policy.latest.version == version and policy.latest is policy.latest
            np.testing.assert_array_equal(policy.latest.value, np.arange(size))
        assert buffer.poll(topic, after=policy.latest) is None
    with pytest.raises(rm.Closed, match="subscription is closed"):
        _ = policy.latest


def test_subscribing_again_in_each_step_shares_one_thread(any_buffer, topic):
    buffer, before = any_buffer(capacity=3), feeds()
    buffer.publish(topic, "weights")
    eventually(lambda: buffer.subscribe(topic).latest)
    kept = buffer.subscribe(topic)
    buffer.subscribe(topic).close()
    assert value_of(kept) == "weights" and feeds() <= before + 1
    buffer.close()
    eventually(lambda: feeds() <= before)
    for call in (lambda: kept.latest, lambda: buffer.subscribe(topic)):
        with pytest.raises(rm.Closed):
            call()


def test_a_subscription_keeps_its_buffer_and_both_end_when_dropped(buffer_on, topic):
    publisher, before = buffer_on(1, capacity=3), feeds()
    policy = publisher.table(publisher.settings.name).subscribe(topic)
    gc.collect()
    publisher.publish(topic, "weights")
    eventually(lambda policy=policy: value_of(policy) == "weights")
    del policy
    gc.collect()
    eventually(lambda: feeds() <= before)


def test_a_forked_child_goes_on_following(buffer_on, topic):
    buffer = buffer_on(3, capacity=3)
    buffer.publish(topic, "first")
    policy = buffer.subscribe(topic)
    eventually(lambda: policy.latest)

    def follow():
        inherited = value_of(policy)
        buffer.publish(topic, "second")
        eventually(lambda: value_of(policy) == "second")
        return inherited

    assert in_process("fork", follow)() == "first"
    eventually(lambda: value_of(policy) == "second")


def test_a_value_that_cannot_be_read_is_an_error_until_the_next(buffer_on, topic):
    buffer = buffer_on(1, capacity=3)
    policy = buffer.subscribe(topic)
    with buffer._session.lock:
        buffer._session.post(0, m.Publish(topic, 1, 1, 1), b"no value")
    buffer.version(topic)
    with pytest.raises(rm.Error, match=f"topic '{topic}' cannot be followed"):
        eventually(lambda: policy.latest)
    buffer.publish(topic, "good")

    def has_recovered():
        try:
            return value_of(policy) == "good"
        except rm.Error:
            return False

    eventually(has_recovered)


def test_latest_and_add_do_not_wait_for_frozen_shards():
    frame = np.random.default_rng(0).integers(0, 256, 1 << 20, np.uint8)
    with rm.serve(rm.Table(capacity=100)) as server, server.connect() as buffer:
        buffer.publish("policy", "weights")
        policy, writer = buffer.subscribe("policy"), buffer.writer(timeout=0)
        eventually(lambda: policy.latest)
        buffer.add({"frame": frame})
        buffer.flush()
        with frozen(*server.pids):
            start = time.monotonic()
            for _ in range(40):
                writer.add({"frame": frame})
                assert value_of(policy) == "weights"
            assert time.monotonic() - start < 1.2
        writer.flush()
        assert len(buffer) == 41


def test_a_program_with_an_open_subscription_exits(buffer_on, topic):
    buffer = buffer_on(1, capacity=3)
    buffer.publish(topic, "weights")
    program = f"""if True:
        import replaymesh as rm
        policy = rm.connect({buffer.address!r}, {buffer.settings.name!r}).subscribe({topic!r})
        while policy.latest is None:
            pass
    """
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (ended.returncode, ended.stderr) == (0, b"")


def test_a_pickled_subscription_follows_the_topic_too():
    with (
        rm.serve(rm.Table(capacity=1)) as server,
        server.connect() as buffer,
        pickle.loads(pickle.dumps(buffer.subscribe("policy"))) as copy,
    ):
        buffer.publish("policy", 7)
        eventually(lambda: copy.latest)
        assert copy.latest.value == 7
