"""Batches that are larger than a shard's message limit, which is 9 MiB here."""

import itertools
import time

import numpy as np
import pytest
from scipy import stats

import replaymesh as rm
from replaymesh.model import _store
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Call
from replaymesh.protocol.reasons import Reason
from replaymesh.session import parts
from replaymesh.session.session import Session
from tests.contract.helpers import assert_same_array
from tests.contract.servers import PLAIN
from tests.failures.support import MIB, Loop, eventually, memory_bytes
from tests.spilling.support import checked, steps

SIZE = 50_000
TABLES = {
    "random": PLAIN,
    "decaying": {"priority_decay": 0.5},
    "highest": {"sampler": "highest"},
    "queue": {"sampler": "fifo", "max_times_sampled": 1},
    "twice": {"max_times_sampled": 2},
    "ratio": {"samples_per_insert": 2, "tolerance": 1},
    "stacks": PLAIN | {"n_step": 2, "fields": {"obs": {"stack": 3}}},
    "padded": PLAIN | {"item": "sequence", "length": 4, "stride": 3, "boundary": "pad"},
    "ragged": PLAIN | {"fields": {"tokens": {"ragged": True}}},
}


@pytest.fixture(scope="module", params=[False, True], ids=["memory", "spilled"])
def server(request, tmp_path_factory):
    tables = [
        rm.Table(name=name, capacity=1000, spill=request.param, **settings)
        for name, settings in TABLES.items()
    ]
    directory = tmp_path_factory.mktemp("large") if request.param else None
    with rm.serve(tables, shards=2, memory="192Mi", directory=directory) as running:
        yield running
        assert max(memory_bytes(pid, "VmHWM") for pid in running.pids) < 192 * MIB


@pytest.fixture
def table(server):
    """`table(name, *counts)` has so many items on each shard. Item n has priority n + 1."""
    opened = []

    def fill(name, *counts):
        opened.append(buffer := server.connect(name, seed=0))
        for shard, count in enumerate(counts):
            start = sum(counts[:shard])
            with buffer.writer(shard=shard) as writer:
                writer.extend(steps(start, count, SIZE), np.arange(start, start + count) + 1.0)
        return buffer

    yield fill
    for buffer in opened:
        buffer.clear()
        buffer.close()


@pytest.mark.parametrize("prefetch", [0, None])
def test_rows_come_with_their_true_probabilities(table, prefetch):
    buffer = table("random", 10, 10)
    before = buffer.stats().sampled
    batches, drawn = buffer.batches(400, prefetch=prefetch), []
    for batch in itertools.islice(batches, 4):
        drawn.append(checked(batch))
        assert np.allclose(batch.probabilities, (batch["number"] + 1) / 210)
    batches.close()
    drawn = np.array(drawn)
    assert stats.chisquare(np.bincount(drawn.ravel()), 1600 * np.arange(1, 21) / 210).pvalue > 1e-4
    assert stats.ttest_ind(drawn[:, :200].ravel(), drawn[:, 200:].ravel()).pvalue > 1e-4
    eventually(lambda: buffer.stats().sampled == before + 1600)


@pytest.fixture
def early_rows(monkeypatch):
    """The row counts of the parts that are filled in as they arrive."""
    counts = []

    class Counting(_store.EarlyArrays):
        def take(self, excerpt, places):
            counts.append(len(places))
            return super().take(excerpt, places)

    monkeypatch.setattr(_store, "EarlyArrays", Counting)
    return counts


@pytest.mark.parametrize(("name", "size"), [("stacks", 70), ("padded", 70), ("decaying", 250)])
def test_parts_that_are_filled_in_early_give_the_stored_items(table, early_rows, name, size):
    buffer = table(name, 53, 52)
    batch = buffer.sample(size)
    assert sum(early_rows) > size // 2
    for field, stored in buffer.get(batch.ids).items():
        assert_same_array(batch[field], stored)


def test_parts_that_come_during_the_learners_step_join_those_filled_in_early(table, early_rows):
    batches = table("random", 10, 10).batches(400, prefetch=2)
    for pause in (0, 0.02, 0, 0.05, 0.02, 0):
        checked(next(batches))
        time.sleep(pause)
    batches.close()
    assert early_rows


def test_a_seed_draws_the_same_rows_however_soon_parts_are_taken(server, table, monkeypatch):
    table("random", 10, 10)
    drawn = []
    for seconds in (0, 60):
        monkeypatch.setattr(parts, "_ATTENTIVE_SECONDS", seconds)
        with server.connect("random", seed=1) as buffer:
            drawn.append(checked(buffer.sample(200)))
    assert drawn[0] == drawn[1]


@pytest.mark.parametrize("name", ["random", "ragged"])
def test_a_seed_draws_the_same_rows_from_a_busy_shard(server, table, monkeypatch, name):
    table("random", 20)
    with table("ragged").writer(shard=0) as writer:
        for number in range(20):  # of many sizes, so that later parts are cut too
            writer.add({"number": number, "tokens": np.zeros(50 * number**3, np.uint8)}, 1.0)
    post, refused, draws = Session.post, [], itertools.count()

    def post_unless_busy(session, shard, request, *more):
        if type(request) is not m.Draw or next(draws) % 3:
            return post(session, shard, request, *more)
        refused.append(request)
        return Call(shard, request, b"", 0.0, session.now(), answer=m.Refused(Reason.BUSY))

    drawn = []
    for replacement in (post, post_unless_busy):
        monkeypatch.setattr(Session, "post", replacement)
        with server.connect(name, seed=1) as buffer:
            drawn.append(buffer.sample(300)["number"].tolist())
    assert len(refused) > 2
    assert drawn[0] == drawn[1]


def test_another_threads_small_batches_do_not_disturb_them(table):
    buffer = table("random", 10, 10)
    with Loop(lambda: checked(buffer.sample(1))):
        for _ in range(5):
            assert len(checked(buffer.sample(200))) == 200


def test_large_items_are_not_made_rarer_by_the_cuts(table):
    buffer = table("ragged")
    with buffer.writer(shard=0) as writer:
        for number, size in enumerate([300, 1_200_000]):
            writer.add({"number": number, "tokens": np.zeros(size, np.uint8)}, 1.0)
    large = sum(int(buffer.sample(60)["number"].sum()) for _ in range(12))
    assert stats.binomtest(large, 720).pvalue > 1e-4


def test_more_ordered_rows_than_a_request_can_list_are_refused(table, monkeypatch):
    monkeypatch.setattr(parts, "MAX_ORDERED_ROWS", 100)
    buffer = table("highest", 150)
    before = buffer.stats().sampled
    with pytest.raises(rm.InvalidInput, match="is ordered, so a shard gives at most 100 rows"):
        buffer.sample(140)
    assert buffer.stats().sampled == before


def test_an_ordered_table_gives_its_first_items_once_each(table):
    buffer = table("highest", 150)
    for _ in range(2):
        assert checked(buffer.sample(140)) == list(range(149, 9, -1))


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_queue_keeps_its_order(table, prefetch):
    buffer = table("queue", 360)
    batches = buffer.batches(120, prefetch=prefetch, timeout=30)
    assert [n for batch in itertools.islice(batches, 3) for n in checked(batch)] == list(range(360))
    assert len(buffer) == 0


def test_each_use_of_an_item_counts_once(table):
    buffer = table("twice", 120, 120)
    for _ in range(2):
        assert sorted(checked(buffer.sample(240))) == list(range(240))
    assert len(buffer) == 0


def test_the_replay_ratio_is_charged_once(table):
    buffer = table("ratio")
    with buffer.writer(shard=0) as writer:
        writer.extend(steps(0, 1, SIZE))
    before = buffer.stats().sampled
    checked(buffer.sample(200))
    assert buffer.stats().sampled == before + 200
    with buffer.writer(shard=0) as writer:
        writer.extend(steps(1, 99, SIZE))
        writer.flush(timeout=10)
    assert len(buffer) == 100


def test_each_draw_decays_its_item_once(table):
    buffer = table("decaying", 1)
    buffer.sample(200)
    with buffer.writer(shard=0) as writer:
        writer.extend(steps(1, 1, SIZE), [1.0])
    assert next(buffer.scan()).probabilities[0] == pytest.approx(0.5**200, rel=1e-3)


def test_get_and_scan(table):
    buffer = table("random", 120, 120)
    ids = {n: i for batch in buffer.scan() for n, i in zip(checked(batch), batch.ids, strict=True)}
    wanted = np.random.default_rng(0).integers(240, size=500).tolist()
    assert checked(buffer.get([ids[number] for number in wanted])) == wanted


def test_more_rows_than_a_shard_has_scratch_space_for(table):
    batch = table("random", 2).sample(300_000, fields=["number"])
    assert stats.binomtest(int(batch["number"].sum()), 300_000, 2 / 3).pvalue > 1e-4
