"""Values that are larger than a message. A shard of 192Mi takes 9 MiB in one, and holds 34 MiB."""

import os
import re
import signal
import threading

import numpy as np
import pytest

import replaymesh as rm
from replaymesh.session.gathering import Gathering
from tests.contract.helpers import in_thread, told
from tests.failures.support import eventually, frozen
from tests.pipelines.weights import MIB, version_in, weights
from tests.spilling.support import kill

pytestmark = pytest.mark.load


def serve(shards, directory=None, memory="192Mi", **settings):
    return rm.serve([rm.Table(capacity=10_000, **settings)], shards, memory, directory)


@pytest.mark.parametrize("direct", [True, False])
def test_readers_get_whole_versions_while_two_publishers_keep_replacing_them(direct):
    values, done = [weights(n, 12) for n in (1, 2)], threading.Event()

    def publish(value):
        with server.connect(direct=direct) as buffer:
            while not done.is_set():
                buffer.publish("policy", value, version_in(value))

    def read(into):
        with server.connect(direct=direct) as buffer:
            message, seen = None, []
            while len(seen) < 8 or len(set(seen)) < 2:
                message = buffer.fetch("policy", message, into=into)
                seen.append(version_in(into or message.value))
                assert seen[-1] == message.version

    with serve(3) as server:
        publishers = [in_thread(publish, value) for value in values]
        try:
            for reader in [in_thread(read, into) for into in (None, weights(0, 12))]:
                reader.result(100)
        finally:
            done.set()
        for publisher in publishers:
            publisher.result(60)


def test_a_value_that_cannot_fit_is_refused_with_the_memory_that_holds_two():
    value = weights(2, 80)
    with serve(2) as server, server.connect() as buffer:
        buffer.publish("policy", weights(1, 12))
        with pytest.raises(rm.InvalidInput, match=r"needs memory: \w+ on each shard") as caught:
            buffer.publish("policy", value)
        assert version_in(buffer.fetch("policy").value) == 1
    memory = re.search(r"memory: (\w+)", str(caught.value))[1]
    with serve(2, memory=memory) as server, server.connect() as buffer, told():
        buffer.publish("policy", value), buffer.publish("policy", value)
        assert version_in(buffer.poll("policy").value) == 2


def test_a_value_that_fits_only_once_replaces_the_last_with_a_warning():
    with serve(2) as server, server.connect() as buffer:
        buffer.publish("policy", weights(1, 48))
        with told("no room for two values of topic 'policy'.*needs memory"):
            buffer.publish("policy", weights(2, 48))
        assert version_in(buffer.fetch("policy").value) == 2
        buffer.publish("policy", "small again")
        buffer.publish("other", weights(3, 48))
        with buffer.subscribe("other") as subscription:
            assert version_in(eventually(lambda: subscription.latest).value) == 3


def test_a_reader_is_told_which_shard_is_missing_and_a_publisher_does_without_it():
    with serve(3) as server, server.connect() as buffer:
        buffer.publish("policy", weights(1, 24))
        with frozen(server.pids[1]):
            with pytest.raises(rm.Timeout, match=r"spread over the shards, and shard 1\b"):
                buffer.fetch("policy", timeout=4)
            assert buffer.version("policy") == 1
            buffer.publish("policy", weights(2, 24))
            assert version_in(buffer.fetch("policy").value) == 2
        with server.connect() as other:
            # The shard that was away offers the first version until it has caught up.
            if version_in((message := other.fetch("policy")).value) == 1:
                message = other.fetch("policy", after=message)
            assert version_in(message.value) == 2


def test_poll_gives_nothing_if_all_shards_go_while_it_reads(monkeypatch):
    run = Gathering.run

    def run_without_shards(*arguments):
        server.close()
        return run(*arguments)

    with serve(2) as server, server.connect() as buffer:
        buffer.publish("policy", weights(1, 12))
        monkeypatch.setattr(Gathering, "run", run_without_shards)
        with told("poll gives nothing, as .* is spread over the shards"):
            assert in_thread(buffer.poll, "policy").result(30) is None


@pytest.mark.filterwarnings("ignore:.*restarted")
def test_a_part_that_is_lost_is_named_until_the_next_publish():
    with serve(2) as server, server.connect() as buffer:
        buffer.publish("policy", weights(1, 24))
        kill(server, 1)
        with server.connect() as reader:
            with pytest.raises(rm.Timeout, match=r"shard 1 no longer has.*publish again"):
                reader.fetch("policy", timeout=1)
            with told("poll gives nothing, as shard 1 no longer has"):
                assert reader.poll("policy") is None
            buffer.publish("policy", weights(2, 24))
            assert version_in(reader.fetch("policy").value) == 2


def test_a_value_outlives_compaction_kills_and_resizes(tmp_path):
    with serve(3, tmp_path) as server, server.connect() as buffer:
        buffer.publish("policy", weights(1, 24))
        first_segments = list(tmp_path.rglob("*.log"))
        while any(path.exists() for path in first_segments):
            buffer.publish("other", weights(2, 12))
        buffer.publish("other", None)
        for shard in range(3):
            kill(server, shard)
        assert version_in(buffer.fetch("policy").value) == 1
        for shards in (1, 2):
            server.scale(shards)
            assert version_in(buffer.fetch("policy").value) == 1
    with serve(2, tmp_path) as server, server.connect() as buffer:
        assert version_in(buffer.fetch("policy").value) == 1


def test_a_publish_goes_on_through_a_kill(tmp_path):
    with serve(2, tmp_path) as server, server.connect() as buffer:
        pid = server.pids[1]
        threading.Timer(0.15, os.kill, (pid, signal.SIGKILL)).start()
        version = 0
        while pid in server.pids or version < 3:
            version += 1
            buffer.publish("policy", weights(version, 12), version)
            assert version_in(buffer.fetch("policy").value) == version


@pytest.mark.filterwarnings("ignore:.*memory")
def test_a_full_table_makes_room_and_a_full_queue_says_that_it_is_in_the_way():
    rows = {"pad": np.random.default_rng(0).integers(256, size=(40, MIB), dtype=np.uint8)}
    with serve(1) as server, server.connect() as buffer:
        for row in rows["pad"]:
            buffer.add({"pad": row})
        buffer.flush()
        buffer.publish("policy", weights(1, 12))
        assert 0 < len(buffer) < 30 and version_in(buffer.fetch("policy").value) == 1
    with serve(1, when_full="block", max_times_sampled=1) as server, server.connect() as buffer:
        for row in rows["pad"]:
            buffer.add({"pad": row})
        buffer.flush()
        with pytest.raises(rm.Timeout, match="whenFull: block fill its memory"):
            buffer.publish("policy", weights(1, 12), timeout=1)
        assert len(buffer) == 40
