"""`fields=` brings little more than those fields over the wire, and the same values as all do."""

import os
import struct

import numpy as np
import pytest

import replaymesh as rm
from replaymesh.model import _store
from replaymesh.session.leases import MAX_WHOLE_BYTES
from tests.model.scenarios import Scenario

#: What a narrow excerpt takes whatever its count, for a table of up to 32 fields.
HEAD = 70
#: With 1,000 items or fewer: an id, a priority that was a float32, and a weight.
NUMBERS = 2 + 4 + 8
#: As in tests/model.
EFFORT = int(os.environ.get("MODEL_EFFORT", "1"))


@pytest.fixture
def excerpts(monkeypatch):
    """The excerpts that batches have been made of."""
    seen, real = [], _store.Replies

    def replies(projection, payloads, scales, *owners):
        seen.extend(map(bytes, payloads))
        return real(projection, payloads, scales, *owners)

    monkeypatch.setattr(_store, "Replies", replies)
    return seen


def is_narrow(excerpt):
    return excerpt[7] >= 0x80


def fill(buffer, count=600):
    """Rows of over 1 kB, in episodes of 20 steps."""
    random = np.random.default_rng(0)
    obs = random.random((count + 1, 50), np.float32)
    steps = {f"small_{n}": random.random((count, 16), np.float32) for n in range(13)}
    steps |= {
        "obs": obs[:-1],
        "next_obs": obs[1:],
        "reward": random.random(count, np.float32),
        "value": random.random(count, np.float32),
        "text": ["12345678"] * count,
        "terminated": np.arange(count) % 20 == 19,
    }
    buffer.extend(steps, random.random(count, np.float32) + 0.01)
    buffer.flush()


STACK = {"fields": {"obs": {"stack": 4}}}
SEQUENCES = {"item": "sequence", "length": 10, "stride": 5}


@pytest.mark.parametrize(
    ("settings", "fields", "value_bytes", "rows"),
    [
        ({}, ["reward"], 4, 2),
        ({}, ["terminated"], 0, 2),
        ({}, ["next_obs"], 200, 2),
        ({}, ["text"], 4 + 8 + 8, 2),
        (STACK, ["reward"], 4, 2),
        (STACK, ["obs", "next_obs", "reward"], 5 * 200 + 4, 5),
        (STACK | {"n_step": 9}, ["small_3"], 64, 2),
        (STACK | {"n_step": 5}, ["reward", "discount"], 5 * 4, 6),
        ({"n_step": 5}, ["obs", "next_obs", "reward"], 2 * 200 + 5 * 4, 6),
        (SEQUENCES | STACK, ["reward"], 10 * 4, 11),
        (SEQUENCES | {"fields": {"small_3": {"at": "first"}}}, ["small_3"], 64, 11),
        (SEQUENCES | {"td_lambda": 0.5}, ["lambda_return"], 10 * 8, 11),
        ({"item": "episode"}, ["reward"], 20 * 4, 21),
    ],
)
def test_a_reply_has_little_more_than_the_fields(
    buffer_on, excerpts, settings, fields, value_bytes, rows
):
    buffer = buffer_on(1, capacity=1000, **settings)
    fill(buffer)
    ids = buffer.sample(200, fields=fields).ids
    buffer.get(ids, fields)
    counts = [200, 200, *map(len, buffer.scan(fields=fields))]
    # An item's number of rows and its first step's row take a byte each if they vary.
    most = value_bytes + rows + NUMBERS + (2 if rows > 2 else 0)
    for excerpt, count in zip(excerpts, counts, strict=True):
        assert len(excerpt) <= HEAD + count * most


def test_a_queue_sends_whole_items_only_while_they_are_few(buffer_on, excerpts):
    buffer = buffer_on(1, capacity=1000, max_times_sampled=1)
    fill(buffer, 700)
    for count in (100, 600):
        buffer.sample(count, fields=["reward"])
    few, many = map(len, excerpts)
    assert 100 * 2000 < few <= MAX_WHOLE_BYTES
    assert many <= HEAD + 600 * (4 + 2 + NUMBERS)


def test_a_queue_makes_one_batch_of_whole_and_narrow_excerpts(buffer_on, excerpts):
    buffer = buffer_on(3, capacity=3000, max_times_sampled=1, n_step=3, **STACK)
    for shard, count in enumerate((600, 20)):
        with buffer.writer(shard=shard) as writer:
            fill(writer, count)
    ids = np.concatenate([batch.ids for batch in buffer.scan(fields=[])])
    fields = ["next_obs", "reward", "discount", "text"]
    whole = buffer.get(ids)
    excerpts.clear()
    drawn = buffer.sample(620, fields=fields)
    assert sorted(map(is_narrow, excerpts)) == [False, True]
    assert sorted(drawn.ids) == sorted(ids)
    for name in fields:
        assert np.array_equal(drawn[name][drawn.ids.argsort()], whole[name][ids.argsort()]), name


def test_the_narrow_form_is_the_documented_one(buffer_on, excerpts):
    """Both sides work out which values are sent, so they could drift from a release together."""
    buffer = buffer_on(1, capacity=10, n_step=2, alpha=1, epsilon=0, fields={"obs": {"stack": 2}})
    for n in range(4):
        step = {"obs": np.uint8(10 + n), "next_obs": np.uint8(11 + n), "action": np.int64(n)}
        step |= {"reward": np.float32(n), "terminated": n == 3, "text": "abcd"[n]}
        buffer.add(step, priority=2.0)
    buffer.flush()
    ids = next(buffer.scan()).ids
    buffer.get(ids[[2, 0]], ["obs", "reward", "text"])

    def numbers(base, shift=0, stored=()):
        return struct.pack("<QBB", base, shift, bool(stored)) + bytes(stored)

    two = 0x4000 << 48
    assert excerpts[-1] == b"".join(
        [
            # The fields: action, next_obs, obs, reward, terminated, text and discount.
            struct.pack("<QB", 2 + 2**63, 0b0101100),
            *(numbers(ids[0], 1, [1, 0]), numbers(two), numbers(two)),
            *(numbers(3, 0, [1, 0]), numbers(0, 0, [1, 0])),
            struct.pack("<Q", 32),
            bytes([0, 0, 4, 1, 2, 0, 0]),
            struct.pack("<II8sII8s", 1, 2**32 - 1, b"c", 1, 2**32 - 1, b"a"),
            struct.pack("<2B2fI", 11, 12, 2, 3, 0),
            struct.pack("<B2fI", 10, 0, 1, 2),
        ]
    )


def test_an_in_process_buffer_does_not_narrow(buffer_on, excerpts):
    buffer = buffer_on(0, capacity=1000)
    fill(buffer, 20)
    next(buffer.scan(fields=["reward"]))
    assert int.from_bytes(excerpts[0][:8], "little") == 20


def plain(value):
    if isinstance(value, rm.Ragged):
        return plain(value.values), plain(value.lengths)
    if value is None:
        return None
    return value.dtype, value.shape, value.tolist() if value.dtype == object else value.tobytes()


def assert_part_of(part, whole, fields):
    assert {name: plain(value) for name, value in part.data.items()} == {
        name: plain(whole[name]) for name in fields
    }
    for name in ("ids", "priorities", "mask", "lengths"):
        assert plain(getattr(part, name)) == plain(getattr(whole, name)), name


def write_to_every_shard(buffer, scenario):
    for shard in range(3):
        with buffer.writer(shard=shard) as writer:
            step = None
            for number in range(40):
                writer.add(step := scenario.step(step), scenario.random.normal())
                if number == 39 or scenario.chance(0.05):
                    writer.end_episode()


@pytest.mark.filterwarnings("ignore::replaymesh.DataWarning")
@pytest.mark.parametrize("seed", range(12 * EFFORT))
def test_any_fields_equal_those_of_whole_items(buffer_on, excerpts, seed):
    scenario = Scenario(seed, 3)
    # With the smaller capacity, evictions leave holes in the blocks.
    settings = {"capacity": scenario.pick([30, 10_000]), "sampler": "prioritized"}
    unlimited = {"max_times_sampled": None, "max_policy_lag": None}
    buffer = buffer_on(3, **scenario.settings | settings | unlimited)
    # A table that drops short sequences may get no item from one try.
    while not len(buffer):
        write_to_every_shard(buffer, scenario)
    scanned = list(buffer.scan())
    ids = scenario.random.permutation(np.concatenate([batch.ids for batch in scanned]))
    whole = buffer.get(ids)
    assert not any(map(is_narrow, excerpts))
    # Future steps are drawn anew at each read.
    names = [name for name in whole if not name.startswith("future_")]
    subsets = [[name for name in names if scenario.chance(share)] for share in (0.3, 0.5, 0.8)]
    for fields in [[], *([name] for name in names), *subsets]:
        part = buffer.get(ids, fields)
        assert is_narrow(excerpts[-1]) == (fields != list(whole))
        assert_part_of(part, whole, fields)
        assert plain(part.probabilities) == plain(whole.probabilities)
    for fields in subsets:
        drawn = buffer.sample(30, fields=fields)
        assert_part_of(drawn, same := buffer.get(drawn.ids), fields)
        assert drawn.probabilities == pytest.approx(same.probabilities, rel=1e-12)
        for part, batch in zip(buffer.scan(fields=fields), scanned, strict=True):
            assert_part_of(part, batch, fields)


def test_deep_prefetching_of_a_tiny_field_fits_a_small_shard():
    table = rm.Table(capacity=1000, sampler="uniform")
    with rm.serve([table], memory="192Mi") as server, server.connect() as buffer:
        buffer.extend({"reward": np.ones(200, np.float32), "action": np.arange(200)})
        buffer.flush()
        batches = buffer.batches(4096, prefetch=128, fields=["reward"])
        assert [len(next(batches)) for _ in range(200)] == [4096] * 200
