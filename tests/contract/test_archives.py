"""save and load."""

import os
import resource
import tracemalloc
import warnings

import numpy as np
import pytest

import replaymesh as rm
from replaymesh._archive.loading import _Loader
from replaymesh.session import admin
from replaymesh.session.scanner import Scanner
from tests.contract.helpers import column, eventually, fill, in_thread, priorities_by


@pytest.fixture
def path(tmp_path):
    return tmp_path / "résumé 1.archive"


def save_items(path, count, **settings):
    with rm.Buffer(capacity=count, **settings) as source:
        fill(source, np.arange(count) + 1.0)
        source.save(path)


@pytest.mark.parametrize(("saved_on", "loaded_on"), [(0, 3), (3, 0), (3, 2), (1, 4)])
def test_an_archive_loads_into_any_number_of_shards(buffer_on, path, saved_on, loaded_on):
    fields = {"obs": {"stack": 3}, "tokens": {"ragged": True}}
    settings = {"capacity": 499, "n_step": 2, "fields": fields}
    frames = np.zeros((501, 40, 40), np.uint8) + np.arange(501, dtype=np.uint8)[:, None, None]
    steps = {"x": np.arange(500), "obs": frames[:-1], "next_obs": frames[1:]}
    steps |= {"reward": np.arange(500), "tokens": [np.arange(x % 5) for x in range(500)]}
    source, target = buffer_on(saved_on, **settings), buffer_on(loaded_on, **settings)
    source.extend(steps, np.arange(500) + 0.5)
    source.save(path)
    target.load(str(path))

    def contents(buffer):
        names = ("obs", "next_obs", "reward", "discount", "tokens")
        return sorted(
            (batch["x"][row], batch.priorities[row], [batch[n][row].tobytes() for n in names])
            for batch in buffer.scan()
            for row in range(len(batch))
        )

    assert len(target) == 499
    assert contents(target) == contents(source)


def test_loading_with_new_settings_keeps_the_newest_under_the_new_alpha(any_buffer, path):
    save_items(path, 100, alpha=0.6)
    buffer = any_buffer(capacity=50, alpha=1, epsilon=0)
    with pytest.warns(rm.DataWarning, match="50 of the archive's 100.*raise capacity") as caught:
        assert buffer.load(path) == rm.LoadResult(loaded=50, dropped={"capacity": 50})
    assert [warning.filename for warning in caught] == [__file__]
    assert sorted(column(buffer, "x")) == list(range(50, 100))
    batch = buffer.sample(100)
    assert batch.probabilities == pytest.approx((batch["x"] + 1) / sum(range(51, 101)))


def test_the_tables_own_remover_chooses_what_a_load_keeps(new_buffer, path):
    save_items(path, 10)
    buffer = new_buffer(capacity=3, remover="highest")
    with pytest.warns(rm.DataWarning, match="capacity"):
        assert buffer.load(path) == rm.LoadResult(3, {"capacity": 7})
    assert column(buffer, "x") == [0, 1, 2]


def test_load_replaces_the_items_unless_it_appends(any_buffer, path):
    save_items(path, 3)
    buffer = any_buffer(capacity=30)
    fill(buffer, [7], first=100)
    buffer.load(path, append=True)
    assert priorities_by(buffer) == {0: 1, 1: 2, 2: 3, 100: 7}
    buffer.load(path)
    buffer.add({"x": 3}, 4)
    assert priorities_by(buffer) == {0: 1, 1: 2, 2: 3, 3: 4}


def test_an_archive_of_nothing_empties_a_table(any_buffer, path):
    buffer = any_buffer(capacity=30)
    buffer.save(path)
    fill(buffer, [1])
    buffer.load(path)
    assert len(buffer) == 0


def test_an_archive_remembers_how_often_an_item_was_delivered(new_buffer, path):
    source, target = (new_buffer(capacity=9, sampler="fifo", max_times_sampled=2) for _ in "st")
    fill(source, [1, 1])
    source.sample(1)
    source.save(path)
    target.load(path)
    target.sample(2)
    assert column(target, "x") == [1]


def test_damage_anywhere_is_refused_and_changes_nothing(path):
    save_items(path, 3)
    whole = path.read_bytes()
    flipped = [whole[:n] + bytes([whole[n] ^ 0x10]) + whole[n + 1 :] for n in range(len(whole))]
    buffer = rm.Buffer(capacity=10)
    fill(buffer, [7], first=100)
    for damaged in [*flipped, *(whole[:n] for n in range(len(whole))), whole + b"\0", whole * 2]:
        path.write_bytes(damaged)
        with pytest.raises(rm.InvalidInput, match=r"résumé.*(damaged|not a ReplayMesh|version)"):
            buffer.load(path)
    assert priorities_by(buffer) == {100: 7}


def test_damage_at_the_end_of_a_long_archive_is_found_before_anything_changes(buffer_on, path):
    buffer = buffer_on(3, capacity=3000)
    fill(buffer, [1] * 1000)
    buffer.save(path)
    buffer.delete(next(buffer.scan(10)).ids)
    os.truncate(path, path.stat().st_size - 100)
    with pytest.raises(rm.InvalidInput, match="damaged"):
        buffer.load(path)
    assert len(buffer) == 990


@pytest.mark.parametrize(
    ("settings", "step", "cause"),
    [
        ({}, {"y": 1}, "'x'"),
        ({}, {"x": 0.5}, "int64 against one float32"),
        ({"fields": {"x": {"stack": 2}}}, {"x": 1}, "stack"),
        ({"item": "sequence", "length": 1}, {"x": 1}, "item"),
        ({"capacity": 4, "when_full": "block", "max_times_sampled": 1}, {"x": 1}, "do not fit"),
    ],
)
def test_an_archive_that_does_not_suit_the_table_is_refused(
    new_buffer, path, settings, step, cause
):
    save_items(path, 5)
    buffer = new_buffer(**{"capacity": 10} | settings)
    buffer.add(step)
    with pytest.raises(rm.InvalidInput, match=cause):
        buffer.load(path)
    assert len(buffer) == 1


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"max_policy_lag": 1}, "policy_version"), ({"fields": {"y": {"stack": 2}}}, "'y'")],
)
def test_an_archive_must_have_what_the_tables_settings_need(path, settings, cause):
    save_items(path, 5)
    with pytest.raises(rm.InvalidInput, match=cause):
        rm.Buffer(capacity=10, **settings).load(path)


def test_a_path_that_cannot_be_used_is_named(tmp_path):
    buffer = rm.Buffer(capacity=1)
    for call in (buffer.save, buffer.load):
        for bad in (tmp_path, tmp_path / "no such folder" / "archive"):
            with pytest.raises(rm.Error, match=bad.name):
                call(bad)
    assert list(tmp_path.iterdir()) == []


def test_a_name_may_be_as_long_as_the_file_system_allows(tmp_path):
    save_items(path := tmp_path / ("字" * 85), 3)
    assert rm.Buffer(capacity=9).load(path).loaded == 3


@pytest.mark.parametrize("failure", [KeyboardInterrupt, rm.Timeout])
def test_a_load_that_stops_says_that_the_table_has_changed(path, monkeypatch, caplog, failure):
    def fail(*_):
        raise failure("stop")

    save_items(path, 3)
    buffer = rm.Buffer(capacity=9)
    fill(buffer, [7])
    monkeypatch.setattr(_Loader, "deliver", fail)
    with pytest.raises(failure) as caught:
        buffer.load(path)
    assert "in place of the earlier items: at least 0 of its 3" in f"{caught.value}{caplog.text}"
    assert len(buffer) == 0


def test_a_save_that_fails_leaves_the_earlier_archive(path):
    save_items(path, 3)
    earlier, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000_000, limits[1]))
    try:
        with pytest.raises(rm.Error, match="cannot save"):
            save_items(path, 300_000)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == earlier
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.filterwarnings("ignore:.*during the save")
def test_a_table_can_be_saved_while_it_is_written_to(any_buffer, path):
    buffer = any_buffer(capacity=3000, fields={"x": {"stack": 2}})

    def write():
        for start in range(0, 40_000, 100):
            buffer.extend({"x": start + np.arange(100)})
            buffer.flush()

    writing = in_thread(write)
    while not writing.done():
        buffer.save(path)
        copy = rm.Buffer(capacity=10_000)
        copy.load(path)
        stacks = column(copy, "x")
        assert all(older == max(0, newer - 1) for older, newer in stacks)
        assert len({newer for _, newer in stacks}) == len(stacks)
    writing.result()


def test_an_archive_is_read_piece_by_piece(path):
    source, target = rm.Buffer(capacity=1000), rm.Buffer(capacity=1000)
    source.extend({"x": np.random.default_rng(0).random((1000, 10_000))})
    source.save(path)
    tracemalloc.start()
    try:
        target.load(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 3
    assert len(target) == 1000


def write_interleaved(buffer, count, envs=4):
    with buffer.writer(num_envs=envs) as writer:
        writer.extend({"x": np.arange(count).reshape(-1, envs)})


@pytest.mark.filterwarnings("ignore:.*raise capacity")
@pytest.mark.parametrize(("saved_on", "loaded_on"), [(0, 0), (3, 0), (3, 1), (0, 3)])
@pytest.mark.parametrize("capacity", [3000, 700])
def test_a_load_keeps_the_order_of_age(buffer_on, path, saved_on, loaded_on, capacity):
    source, target = buffer_on(saved_on, capacity=9000), buffer_on(loaded_on, capacity=capacity)
    write_interleaved(source, 2000)
    source.save(path)
    assert target.load(path).loaded == min(capacity, 2000)
    in_order = sorted if loaded_on > 1 else list
    assert in_order(column(target, "x")) == list(range(2000))[-capacity:]
    sizes = [part.size for part in target.stats().per_shard.values()]
    assert max(sizes) - min(sizes) <= 1


def test_appended_items_are_younger_than_those_there_and_older_than_later_ones(new_buffer, path):
    buffer = new_buffer(capacity=25, fields={"x": {"stack": 2}})
    write_interleaved(buffer, 8)
    buffer.save(path)
    buffer.add({"x": 100})
    for _ in range(2):
        assert buffer.load(path, append=True) == rm.LoadResult(8, {})
    buffer.add({"x": 101})
    saved = [[x if x < 4 else x - 4, x] for x in range(8)]
    assert column(buffer, "x") == [*saved[1:], [100, 100], *saved, *saved, [100, 101]]


def test_items_that_a_load_evicts_count_as_dropped_only_if_they_are_its_own(any_buffer, path):
    save_items(path, 30)
    for priority, dropped in [(0.5, {}), (99.0, {"capacity": 30})]:
        buffer = any_buffer(capacity=60, remover="lowest")
        fill(buffer, [priority] * 60, first=100)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert buffer.load(path, append=True).dropped == dropped
        assert len(caught) == len(dropped)


@pytest.mark.filterwarnings("ignore:.*evicts items early")
def test_a_load_says_what_memory_could_not_hold(path):
    with rm.Buffer(capacity=700) as source:
        source.extend(
            {"x": np.arange(700), "frame": np.random.default_rng(0).random((700, 12_500))}
        )
        source.save(path)
    with rm.serve([rm.Table(capacity=700)], memory="192Mi") as server, server.connect() as buffer:
        with pytest.warns(rm.DataWarning, match=r"dropped.*memory is full.*needs memory: \d+Mi"):
            result = buffer.load(path)
        assert result.dropped == {"memory": 700 - result.loaded} and 400 < result.loaded < 500
        assert column(buffer, "x") == list(range(700 - result.loaded, 700))


def save_versions(path, versions):
    with rm.Buffer(capacity=100) as source:
        source.extend({"policy_version": np.array(versions)})
        source.save(path)


def test_a_load_says_what_was_too_old_for_the_policy(any_buffer, path, topic):
    save_versions(path, [10] * 30 + [19] * 5)
    buffer = any_buffer(capacity=300, max_policy_lag=2, policy_topic=topic)
    buffer.publish(topic, b"", version=20)
    with pytest.warns(rm.DataWarning, match="30 of the archive's 35.*maxPolicyLag of 2: publish"):
        assert buffer.load(path) == rm.LoadResult(5, {"policy_lag": 30})
    assert column(buffer, "policy_version") == [19] * 5


def test_loaded_items_leave_when_an_earlier_version_is_published(any_buffer, path, topic):
    save_versions(path, [89] * 3 + [100] * 30)
    buffer = any_buffer(capacity=300, max_policy_lag=2, policy_topic=topic)
    assert buffer.load(path) == rm.LoadResult(33, {})
    buffer.publish(topic, b"", version=90)
    eventually(lambda: column(buffer, "policy_version") == [89] * 3)
    with pytest.warns(rm.DataWarning, match="maxPolicyLag"):
        assert buffer.load(path) == rm.LoadResult(3, {"policy_lag": 30})


def test_a_save_says_how_many_items_left_meanwhile(any_buffer, path, monkeypatch):
    buffer = any_buffer(capacity=1200)
    fill(buffer, [1] * 400)
    leaving, begin = next(buffer.scan(44)).ids, Scanner.__init__

    def begin_and_delete(scanner, *arguments):
        begin(scanner, *arguments)
        admin.delete(buffer._table, leaving, arguments[1])

    with monkeypatch.context() as patch:
        patch.setattr(Scanner, "__init__", begin_and_delete)
        with pytest.warns(rm.DataWarning, match="44 of the items.*during the save") as caught:
            buffer.save(path)
    assert [warning.filename for warning in caught] == [__file__]
    assert buffer.load(path) == rm.LoadResult(356, {})
