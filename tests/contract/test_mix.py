"""`rm.Mix`: shares, shuffling, ids, fields and waits."""

import collections
import itertools
import os
import pickle
import random
import signal
import threading
import time

import numpy as np
import pytest

import replaymesh as rm
from replaymesh.model.mixed_ids import MixedIds
from replaymesh.model.shares import Shares, read_shares
from tests.contract.children import in_process
from tests.contract.helpers import (
    assert_frequencies,
    assert_same_array,
    assert_times_out,
    column,
    eventually,
    fill,
    in_thread,
    priorities_by,
    told,
)
from tests.contract.servers import PLAIN

QUEUE = {"sampler": "fifo", "max_times_sampled": 1, "when_full": "block"}
Pair = collections.namedtuple("Pair", "left right")


@pytest.fixture(params=[(0, 0), (3, 3), (0, 1)], ids=str)
def pair(request, buffer_on):
    """Tables with x = 0 to 3 and x = 4 to 9, of priority x + 1."""
    tables = [buffer_on(n, seed, capacity=300, **PLAIN) for seed, n in enumerate(request.param)]
    for x in range(10):
        fill(tables[x >= 4], [x + 1], shard=x % max(1, request.param[x >= 4]), first=x)
    return tables


def filled(first=0, count=10, **settings):
    table = rm.Buffer(capacity=100, **PLAIN, **settings)
    fill(table, np.ones(count), first=first)
    return table


def test_rows_follow_the_shares_and_each_tables_priorities(pair):
    mix = rm.Mix(pair, shares=[1, 3])
    assert mix.shares == (0.25, 0.75) and mix.tables == tuple(pair)
    chances = np.concatenate([np.arange(1, 5) / 10 / 4, np.arange(5, 11) / 45 * 3 / 4])
    batch = mix.sample(40_000, beta=0.5)
    x = batch["x"]
    assert_same_array(batch.sources, (x >= 4).astype(np.int64))
    assert np.bincount(batch.sources).tolist() == [10_000, 30_000]
    assert_frequencies(np.bincount(x), chances)
    np.testing.assert_allclose(batch.probabilities, chances[x])
    np.testing.assert_allclose(batch.weights, ((x + 1) / np.where(x < 4, 1, 5)) ** -0.5, rtol=1e-5)
    assert (batch.priorities == x + 1).all()
    assert (batch.table_size, batch.missing_shards, batch.mask) == (10, (), None)
    assert pair[0].sample(1).sources is None


def test_every_arrangement_of_rows_is_as_likely(pair):
    batches = itertools.islice(rm.Mix(pair).batches(4), 300)
    seen = collections.Counter(tuple(batch.sources.tolist()) for batch in batches)
    assert set(seen) == set(itertools.permutations([0, 0, 1, 1]))
    assert_frequencies(list(seen.values()), np.ones(6))


@pytest.mark.parametrize(("share", "prefetch"), [(1 / 3, None), (0.013, 4), (0.5, 0)])
def test_shares_that_do_not_divide_the_batch_are_carried(pair, share, prefetch):
    batches = rm.Mix(pair, [share, 1 - share]).batches(7, prefetch=prefetch)
    counts = np.array([(each.sources == 0).sum() for each in itertools.islice(batches, 60)])
    assert (abs(counts - 7 * share) < 1).all()
    assert (abs(np.cumsum(counts - 7 * share)) < 1).all()
    batches.close()
    eventually(lambda: pair[0].stats().sampled == counts.sum())


def test_any_shares_stay_within_a_row_for_a_batch_and_two_in_all():
    rng = np.random.default_rng(0)
    for case in range(150):
        tables, size = rng.integers(2, 12), int(rng.integers(1, 40))
        shares = read_shares(rng.random(tables) ** rng.integers(1, 5), tables)
        rows, draws = Shares(shares), random.Random(case)
        errors = np.array([rows.take(size, draws) for _ in range(100)]) - size * np.array(shares)
        assert abs(errors.sum(1)).max() < 1e-6
        assert abs(errors).max() < 1 and abs(errors.cumsum(0)).max() < 2


def test_a_new_mix_for_each_batch_has_the_shares_on_average():
    tables = [filled(seed=seed) for seed in range(3)]
    sources = [rm.Mix(tables, [1, 2, 7]).sample(1).sources[0] for _ in range(600)]
    assert_frequencies(np.bincount(sources), [1, 2, 7])


def test_a_table_with_no_share_is_not_asked():
    empty = rm.Buffer(capacity=5, item="episode")
    batch = rm.Mix([empty, filled()], [0, 2]).sample(5, timeout=0)
    assert batch.sources.tolist() == [1] * 5 and batch.table_size == 10


def test_seeded_tables_make_a_seeded_mix():
    def draw(seed):
        mix = rm.Mix([filled(0, seed=seed), filled(10, seed=seed + 1)], [1, 2])
        return [mix.sample(20)["x"].tolist() for _ in range(3)]

    assert draw(0) == draw(0) != draw(5)


def test_beta_may_be_a_function(pair):
    batches = rm.Mix(pair).batches(400, beta=lambda number: number / 2)
    for beta, batch in zip([0, 0.5, 1], batches, strict=False):
        np.testing.assert_allclose(batch.weights.min(), 4**-beta, rtol=1e-5)


# --- Ids ---


def test_updates_reach_their_own_tables(pair):
    old = rm.Mix(pair).sample(400)
    # Any mix of these tables reads them, in any order and shape.
    mix, rows = rm.Mix(pair, [0, 1]), np.flatnonzero(old["x"] % 3 == 0)[::-1]
    with told():
        mix.update_priorities(old.ids[rows, None], 100.0 + old["x"][rows])
        mix.update_priorities(int(old.ids[old["x"] == 5][0]), 50)
        mix.update_priorities([], [])
    expected = {x: 100 + x if x % 3 == 0 else x + 1 for x in range(10)} | {5: 50}
    for table in pair:
        table.flush()
    assert priorities_by(pair[0]) | priorities_by(pair[1]) == expected
    for place, table in enumerate(pair):
        rows = old.sources == place
        assert_same_array(table.get(mix.table_ids(old.ids[rows]))["x"], old["x"][rows])


@pytest.mark.parametrize("tables", [1, 2, 3, 7, 64])
def test_ids_come_back_whole_up_to_the_limit_of_shards(tables):
    rng, codec = np.random.default_rng(tables), MixedIds([str(each) for each in range(tables)])
    limit = (256 // tables) << 55
    ids = np.append(rng.integers(0, limit, 2000), [0, limit - 1])
    sources = np.append(rng.integers(0, tables, 2000), [0, tables - 1])
    mixed = codec.join(sources, ids)
    assert (mixed < 0).all() and np.array_equal(codec.split(mixed), (sources, ids))


@pytest.mark.load
def test_more_shards_than_the_ids_have_room_for_are_refused():
    with rm.serve([rm.Table(capacity=10)], shards=5) as server, server.connect() as served:
        others = [rm.Buffer(capacity=1) for _ in range(63)]
        with pytest.raises(rm.InvalidInput, match=r"table 0 .* has 5 shards.* may have 4"):
            rm.Mix([served, *others])


@pytest.fixture
def twins(monkeypatch):
    """Two tables with equal ids."""
    now = time.time()
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: now)
        tables = [rm.Buffer(capacity=100, **PLAIN) for _ in range(2)]
    for place, table in enumerate(tables):
        fill(table, np.ones(10), first=10 * place)
    assert_same_array(next(tables[0].scan()).ids, next(tables[1].scan()).ids)
    return tables


def test_equal_ids_of_two_tables_stay_apart(twins):
    mix = rm.Mix(twins)
    batch = mix.sample(1000)
    mix.update_priorities(batch.ids.tolist(), batch["x"] + 2)
    assert priorities_by(twins[0]) | priorities_by(twins[1]) == {x: x + 2 for x in range(20)}


def test_ids_in_the_wrong_hands_change_nothing(twins):
    mix = rm.Mix(twins)
    ids = mix.sample(200).ids
    for call in (lambda: twins[0].update_priorities(ids, np.ones(200)), lambda: twins[0].get(ids)):
        with pytest.raises(rm.InvalidInput, match=r"mix\.update_priorities"):
            call()
    for wrong in (twins[0].sample(5).ids, ids.astype(np.int32), ids * 1.0, ids.view(np.uint64)):
        with pytest.raises(rm.InvalidInput, match=r"not from a mix|int64"):
            mix.update_priorities(wrong, 9)
    with pytest.raises(rm.InvalidInput, match="position 199"):
        mix.update_priorities(ids, [9] * 199 + [np.nan])
    with pytest.raises(rm.InvalidInput, match="200 ids"):
        mix.update_priorities(ids, [9, 9])
    with told("name no shard"):
        rm.Mix(twins[::-1]).update_priorities(ids, 9)
    with pytest.warns(rm.DataWarning, match="rounded"):
        mix.update_priorities(ids.astype(np.float32).astype(np.int64), 9)
    twins[1].close()
    with pytest.raises(rm.Closed):
        mix.update_priorities(ids, 9)
    assert set(priorities_by(twins[0]).values()) == {1}


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_children_draw_apart_and_their_ids_work_in_the_parent(buffer_on, method):
    tables = [buffer_on(shards, capacity=300, **PLAIN) for shards in (1, 3)]
    for place, table in enumerate(tables):
        fill(table, np.ones(50), first=50 * place)
    mix = rm.Mix(tables)
    child, own = in_process(method, rm.Mix.sample, mix, 64)(), mix.sample(64)
    assert child.sources.tolist() != own.sources.tolist()
    mix.update_priorities(child.ids, 7)
    for table in tables:
        table.flush()
    priorities = priorities_by(tables[0]) | priorities_by(tables[1])
    assert {x for x in priorities if priorities[x] == 7} == set(child["x"].tolist())


def test_an_iterator_stays_with_its_process():
    batches = rm.Mix([filled(), filled()]).batches(2)
    next(batches)
    assert "fork" in str(in_process("fork", next, batches)())


def test_a_pickled_batch_keeps_its_sources():
    batch = rm.Mix([filled(), filled()]).sample(6)
    assert_same_array(pickle.loads(pickle.dumps(batch)).sources, batch.sources)


# --- Fields ---


def rows_of(value):
    if isinstance(value, dict):
        return {key: rows_of(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return getattr(value, "_fields", ()), [rows_of(part) for part in value]
    if isinstance(value, rm.Ragged):
        return value.values.dtype, [row.tolist() for row in value]
    assert value.flags.c_contiguous and value.flags.writeable
    return value.dtype, value.tolist()


@pytest.mark.parametrize(
    "settings",
    [{"n_step": 2}, {"item": "sequence", "length": 3, "boundary": "pad"}, {"item": "episode"}],
    ids=["steps", "sequences", "episodes"],
)
def test_a_batch_is_what_one_table_of_all_the_items_would_give(any_buffer, settings):
    fields = {"tokens": {"ragged": True}, "obs.frame": {"stack": 2}}
    if settings.get("item") == "sequence":
        fields |= {"state": {"at": "first"}, "prompt": {"at": "first", "ragged": True}}
    *tables, whole = (any_buffer(capacity=300, fields=fields, **settings) for _ in range(3))
    for x in range(24):
        obs = {"frame": np.full((20, 20), x, np.uint8), "pair": Pair(x / 2, (b"x" * x,)), "no": {}}
        step = {"x": x, "obs": obs, "tokens": np.full((x % 4, 2), x), "text": "é" * x}
        step |= {"state": [x, x], "reward": 1.0 * x, "terminated": x in (0, 4, 11, 13, 18, 23)}
        step |= {"next_state": [x + 1, x + 1]} if "n_step" in settings else {}
        step |= {"prompt": np.arange(x % 3)} if "prompt" in fields else {}
        whole.add(step)
        tables[x > 11].add(dict(reversed(step.items())) if x > 11 else step)

    def firsts(batch):
        x = batch.padded()["x"]
        return (x if x.ndim == 1 else x[:, 0]).tolist()

    ids = {x: id for each in whole.scan() for x, id in zip(firsts(each), each.ids, strict=True)}
    batch = rm.Mix(tables).sample(41)
    expected = whole.get([ids[x] for x in firsts(batch)])
    assert rows_of(batch.data) == rows_of(expected.data)
    assert batch.sources.tolist() == [x > 11 for x in firsts(batch)]
    assert np.array_equal(batch.mask, expected.mask)
    assert np.array_equal(batch.lengths, expected.lengths)


@pytest.mark.parametrize(
    ("ours", "theirs", "cause"),
    [
        ({"a": 1, "b": {"c": 1}}, {"a": 1}, r"only the first has 'b\.c'"),
        ({"a": np.float32(1)}, {"a": 1}, "'a' is one float32 in the first and one int64"),
        ({"a": np.ones(2, int)}, {"a": np.ones(1, int)}, r"'a' is int64\[2\] in the first"),
        ({"a": "text"}, {"a": b"text"}, "'a' is one str in the first and one bytes"),
        ({"a": (1, 2)}, {"a": {0: 1, 1: 2}}, r"'a\.0' is in another kind of container"),
        ({"a": Pair(1, 2)}, {"a": (1, 2)}, r"only the first has 'a\.left'"),
    ],
)
def test_fields_that_differ_are_refused_by_name(any_buffer, ours, theirs, cause):
    tables = [any_buffer(capacity=30, **QUEUE) for _ in range(2)]
    for table, step in zip(tables, (ours, theirs), strict=True):
        table.add({"x": 1, **step})
    mix = rm.Mix(tables)
    with pytest.raises(rm.InvalidInput, match=f"table 0 .* table 1 .*{cause}.*fields="):
        mix.sample(2)
    with pytest.raises(rm.InvalidInput, match=r"table 0 of the mix .* no field 'y'"):
        mix.sample(2, fields=["y"])
    assert mix.sample(2, fields=["x"], timeout=5)["x"].tolist() == [1, 1]


def test_a_new_connection_refuses_other_fields_and_uses_up_nothing(buffer_on):
    tables = [buffer_on(1, capacity=30, max_times_sampled=2) for _ in range(2)]
    for table, step in zip(tables, ({"x": 1}, {"x": 1, "y": 1}), strict=True):
        table.add(step)
        table.flush()
    mix = pickle.loads(pickle.dumps(rm.Mix(tables)))
    with mix.tables[0], mix.tables[1]:
        with pytest.raises(rm.InvalidInput, match="only the second has 'y'"):
            mix.sample(2)
        for _ in range(2):
            assert mix.sample(2, fields=["x"], timeout=5)["x"].tolist() == [1, 1]


@pytest.mark.parametrize(
    "shares", [[1], [1, -1], [0, 0], [1, np.nan], [1, np.inf], 0.5, "11", ["1", "1"], {0: 1, 1: 1}]
)
def test_bad_shares_are_refused(shares):
    with pytest.raises(rm.InvalidInput, match="shares"):
        rm.Mix([filled(), filled()], shares)


def test_bad_tables_are_refused(buffer_on):
    one, served = filled(), buffer_on(3, capacity=30)
    many = [rm.Buffer(capacity=1) for _ in range(65)]
    with served.table(served.settings.name) as again:
        for tables, cause in [
            (one, "list of buffers"),
            ({"demos": one}, "list of buffers"),
            ([one, "online"], "'online' at place 1"),
            ([], "from 1 to 64"),
            (many, "from 1 to 64"),
            ([one, one], "each table once"),
            ([served, again], "each table once"),
            ([one, rm.Buffer(capacity=5, item="sequence", length=3)], "steps .* length 3"),
        ]:
            with pytest.raises(rm.InvalidInput, match=cause):
                rm.Mix(tables)


# --- Waiting ---


@pytest.mark.parametrize("other", [{}, QUEUE], ids=["replay", "queue"])
def test_a_timeout_names_its_table_and_uses_up_nothing(new_buffer, other):
    queue, empty = new_buffer(capacity=30, **QUEUE), new_buffer(capacity=30, **other)
    fill(queue, np.ones(6))
    mix = rm.Mix([queue, empty])
    assert_times_out("table 1 of the mix .* is empty", mix.sample, 4)
    assert_times_out("table 1 of the mix", lambda timeout: next(mix.batches(4, 0, 2, timeout)))
    fill(empty, np.ones(6), first=10)
    batches = [mix.sample(4) for _ in range(3)]
    assert [sorted(each["x"][each.sources == 0]) for each in batches] == [[0, 1], [2, 3], [4, 5]]


def test_a_timeout_is_for_the_whole_call():
    late, empty = rm.Buffer(capacity=5), rm.Buffer(capacity=5)
    threading.Timer(0.8, fill, (late, [1])).start()
    began = time.monotonic()
    with pytest.raises(rm.Timeout, match="table 1 of the mix"):
        rm.Mix([late, empty]).sample(2, timeout=1.2)
    assert 1.2 <= time.monotonic() - began < 1.95


def test_a_long_wait_for_one_queue_holds_no_items_of_another(new_buffer):
    full, empty = (new_buffer(capacity=30, **QUEUE) for _ in range(2))
    fill(full, np.ones(2))
    mix = rm.Mix([full, empty])
    waiting = in_thread(mix.sample, 4, timeout=None)
    eventually(lambda: mix._order == [1, 0])
    eventually(lambda: column(full, "x") == [0, 1])
    fill(empty, np.ones(2), first=2)
    assert sorted(waiting.result(30)["x"]) == [0, 1, 2, 3]


def test_ctrl_c_uses_up_nothing(new_buffer):
    full, empty = (new_buffer(capacity=30, **QUEUE) for _ in range(2))
    fill(full, np.ones(4))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            rm.Mix([full, empty]).sample(4)
    finally:
        signal.signal(signal.SIGINT, before)
    assert column(full, "x") == [0, 1, 2, 3]


@pytest.mark.load
def test_a_shard_that_is_away_shows():
    with rm.serve([rm.Table(capacity=100)], shards=2) as server, server.connect() as served:
        for shard in (0, 1):
            fill(served, np.ones(3), shard=shard)
        mix = rm.Mix([filled(), served])
        os.kill(server.pids[1], signal.SIGSTOP)
        try:
            batch = mix.sample(64)
        finally:
            os.kill(server.pids[1], signal.SIGCONT)
        assert (batch.missing_shards, batch.table_size) == ((1,), 13)
        assert np.bincount(batch.sources).tolist() == [32, 32]


@pytest.mark.load
def test_buffers_of_one_name_are_different_tables(tmp_path):
    with (
        rm.serve([rm.Table(capacity=10)], directory=tmp_path / "one") as one,
        rm.serve([rm.Table(capacity=10)], directory=tmp_path / "other") as other,
        one.connect() as demos,
        other.connect() as online,
    ):
        fill(demos, [1])
        fill(online, [1], first=1)
        batch = rm.Mix([demos, online]).sample(20)
        assert_same_array(batch["x"], batch.sources)
        with told("name no shard"):
            rm.Mix([online, demos]).update_priorities(batch.ids, 9)
