"""Room on a shard is held only while it is needed, and a refusal leaves nothing behind."""

import numpy as np
import pytest

from replaymesh.engine.downloads import Downloads
from replaymesh.engine.grants import Grants
from replaymesh.engine.topics import Topic, Topics
from replaymesh.protocol import messages as m
from replaymesh.protocol.credit import Credit
from replaymesh.session import download, gathering, stages
from replaymesh.session.spreading import Spreading
from tests.simulation.test_round_trips import BLOBS, MIB, play, write

RANGE_BYTES = 40_000


@pytest.fixture
def small_ranges(monkeypatch):
    monkeypatch.setattr(download, "_RANGE_BYTES", RANGE_BYTES)
    monkeypatch.setattr(gathering, "RANGE_BYTES", RANGE_BYTES)


def weights(size, version=1):
    return {"w": np.random.default_rng([size, version]).integers(0, 256, size, np.uint8)}


@pytest.mark.parametrize("has_into", [False, True])
@pytest.mark.parametrize("size", [35_000, 100_000])
def test_a_value_is_whole_although_its_first_range_was_refused(
    small_ranges, monkeypatch, size, has_into
):
    read, refused = Downloads.read, []

    def refuse_once(downloads, fetch, now):
        about, piece = read(downloads, fetch, now)
        if piece and not refused:
            refused.append(fetch)
            return about, b""
        return about, piece

    def script(scene):
        client = scene.connect()
        # Other bytes in each case, since memory that is left unwritten may hold an earlier one's.
        value = weights(size, 2 + has_into)
        client.publish("policy", value)
        monkeypatch.setattr(Downloads, "read", refuse_once)
        message = client.fetch("policy", into=weights(size) if has_into else None)
        assert refused
        assert np.array_equal(message.value["w"], value["w"])

    play(script)


@pytest.mark.parametrize("has_into", [False, True])
@pytest.mark.parametrize("size", [200_000, 2_200_000], ids=["without an index", "with one"])
def test_a_replaced_value_that_has_been_read_is_not_kept(small_ranges, size, has_into):
    def script(scene):
        client = scene.connect()
        client.publish("policy", weights(size))
        client.fetch("policy", into=weights(size, 2) if has_into else None)
        client.publish("policy", "later")
        assert not scene.world.processes[0]._shard._engine._downloads._open

    play(script)


class Readers:
    """Of a topic whose replaced value takes most of the room, so that ranges are copies."""

    def __init__(self):
        self.topics = Topics()
        self.downloads = Downloads(self.topics, 6 * RANGE_BYTES)
        self.publish(1)

    def publish(self, stamp):
        self.topics.put("policy", Topic(stamp, stamp, stamp, bytes(5 * RANGE_BYTES)))
        self.downloads.forget_replaced(0.0)

    def read(self, stamp, index):
        fetch = m.Fetch("policy", 0, RANGE_BYTES, False, stamp, index * RANGE_BYTES)
        about, piece = self.downloads.read(fetch, 0.0)
        return about.stamp, piece


@pytest.mark.parametrize("order", [(0, 1, 2, 3, 4), (0, 4, 1, 2, 3), (2, 3, 4)])
def test_a_reader_keeps_its_version_to_its_last_range_and_no_longer(order):
    readers = Readers()
    for stamp, index in enumerate(order, 2):
        assert readers.read(1, index)[0] == 1
        readers.publish(stamp)
    assert readers.read(1, 1)[0] == stamp


def test_ranges_of_a_dropped_version_count_as_one_reader_of_the_latest():
    readers = Readers()
    readers.publish(2)
    assert [readers.read(1, index)[0] for index in range(1, 5)] == [2] * 4
    for index in range(1, 5):
        readers.publish(2 + index)
        assert readers.read(2, index)[0] == 2
    readers.publish(7)
    assert readers.read(2, 1)[0] == 7


def test_the_room_of_a_range_is_free_as_soon_as_it_has_been_sent():
    readers = Readers()
    readers.read(0, 0)
    readers.publish(2)
    unsent = [readers.read(1, index)[1] for index in (1, 2, 3)]
    assert [len(piece) for piece in unsent] == [RANGE_BYTES, RANGE_BYTES, 0]
    unsent.clear()
    assert len(readers.read(1, 3)[1]) == RANGE_BYTES


def test_each_piece_of_an_update_begins_with_the_shortest_pause(monkeypatch):
    reserve, answers = Grants.reserve, iter([False] * 5 + [True, False, True])

    def script(scene):
        client = scene.connect()
        client.extend({"n": np.arange(2)})
        work = client.claim("generate", 2)
        monkeypatch.setattr(stages, "piece_bytes", lambda _: 1)
        monkeypatch.setattr(Credit, "free_bytes", lambda *_: 0)
        monkeypatch.setattr(Grants, "reserve", reserve_in_turn)
        assert client.update(work.ids, {"tokens": weights(2 * 20_000)["w"].reshape(2, -1)}) == 2
        assert len(asked_at) == 8
        assert asked_at[-1] - asked_at[-2] < 0.1

    def reserve_in_turn(grants, key, size, now):
        asked_at.append(now)
        return next(answers) and reserve(grants, key, size, now)

    asked_at, tokens = [], {"dtype": "uint8", "shape": [20_000], "stage": "generate"}
    play(script, stages=["generate"], fields={"tokens": tokens})


def grants_in(scene):
    return [dict(p._shard._engine.grants.by_key) for p in scene.world.processes.values()]


@pytest.mark.parametrize("has_one_address", [False, True])
@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("seconds_apart", [0, 0.1])
def test_a_writer_that_finds_room_elsewhere_leaves_no_grant(has_one_address, first, seconds_apart):
    def script(scene):
        client, learner = scene.connect(), scene.connect("learner")
        for _ in range(2):
            write(client, 40_000)
        ids = sorted(batch.ids[0] for batch in learner.scan(1))
        writing = scene.world.spawn(write, client, 40_000)
        scene.world.sleep(0.1)
        assert not writing.dead
        learner.delete(ids[first : first + 1])
        scene.world.sleep(seconds_apart)
        learner.delete(ids)
        scene.until(lambda: writing.dead)
        scene.world.sleep(0.2)
        assert grants_in(scene) == [{}, {}]

    queue = {"sampler": "fifo", "max_times_sampled": 1, "when_full": "block"}
    play(script, 2, has_one_address=has_one_address, capacity=2, **queue, **BLOBS)


def test_a_spread_publish_that_fails_leaves_no_grant(monkeypatch):
    def script(scene):
        client = scene.connect()
        monkeypatch.setattr(Spreading, "_answer_of", fail_at_a_grant)
        with pytest.raises(KeyboardInterrupt):
            client.publish("policy", weights(3 * MIB))
        scene.world.sleep(0.2)
        assert grants_in(scene) == [{}, {}]

    def fail_at_a_grant(spreading, call, answer_of=Spreading._answer_of):
        if isinstance(call.answer, m.Grant):
            raise KeyboardInterrupt
        return answer_of(spreading, call)

    play(script, 2, memory=136 * MIB)
