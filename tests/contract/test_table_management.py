"""stats, scan, get, delete, clear and configure, and buffers with several tables."""

import numpy as np
import pytest

import replaymesh as rm
from tests.contract.helpers import (
    assert_frequencies,
    assert_times_out,
    column,
    draw_counts,
    eventually,
    fill,
    ids_by,
    in_thread,
    still_waiting,
)
from tests.contract.servers import PLAIN


@pytest.mark.filterwarnings("ignore:ids such as 5 name no item")
def test_a_table_that_was_never_written_to_is_just_empty(any_buffer):
    buffer = any_buffer(capacity=9)
    buffer.flush()
    buffer.clear()
    buffer.update_priorities([], [])
    buffer.update_priorities([5], [1])
    assert (len(buffer), list(buffer.scan()), buffer.delete([5])) == (0, [], 0)
    stats = buffer.stats()
    assert (stats.size, stats.capacity, stats.inserted, stats.stale_updates) == (0, 9, 0, 1)


def test_stats_count_what_happened(any_buffer):
    buffer = any_buffer(capacity=30)
    buffer.extend({"x": np.zeros((100, 50))})
    buffer.sample(7)
    buffer.sample(5)
    stats = buffer.stats()
    assert (stats.size, stats.inserted, stats.evicted, stats.sampled) == (30, 100, 70, 12)
    assert stats.bytes >= 30 * 50 * 8
    assert stats.shards == len(stats.per_shard) == (3 if buffer.address else 1)


def test_a_scan_gives_every_item_once_and_counts_as_no_draw(any_buffer):
    buffer = any_buffer(capacity=3000, priority_decay=0, min_size=2000, **PLAIN)
    fill(buffer, np.arange(1000) % 2)
    batches = list(buffer.scan(64))
    assert max(map(len, batches)) == 64
    assert sorted(np.concatenate([batch["x"] for batch in batches])) == list(range(1000))
    assert all((np.diff(batch["x"]) > 0).all() for batch in batches)
    assert buffer.stats().sampled == 0
    buffer.configure(min_size=1)
    assert (buffer.sample(10)["x"] % 2).all()


def test_a_scan_ends_and_repeats_nothing_while_the_table_changes(any_buffer):
    buffer = any_buffer(capacity=3000)
    fill(buffer, [1] * 100)
    seen = []
    for batch in buffer.scan(10):
        seen += batch["x"].tolist()
        buffer.delete(batch.ids[::2])
        fill(buffer, [1] * 10, first=1000)
    assert sorted(seen) == list(range(100))


def test_get_returns_the_items_in_the_order_asked_for(any_buffer):
    buffer = any_buffer(capacity=900)
    fill(buffer, np.arange(300) + 1.0)
    ids, wanted = ids_by(buffer), [299, 0, 150, 0, 77]
    batch = buffer.get([ids[x] for x in wanted])
    assert (batch["x"].tolist(), (batch.priorities - 1).tolist()) == (wanted, wanted)
    assert batch.ids.tolist() == [ids[x] for x in wanted]

    buffer.delete([ids[150]])
    for gone in (ids[150], 2**63 - 1):
        with pytest.raises(rm.InvalidInput, match="position 1"):
            buffer.get([ids[0], gone])


def test_deleted_items_are_never_drawn_even_if_they_were_prefetched(any_buffer):
    buffer = any_buffer(capacity=900)
    fill(buffer, [1] * 300)
    batches = buffer.batches(100, prefetch=4)
    next(batches)
    odd = [id for x, id in ids_by(buffer).items() if x % 2]
    assert (buffer.delete(odd + odd), buffer.delete(odd), len(buffer)) == (150, 0, 150)
    assert not any((next(batches)["x"] % 2).any() for _ in range(6))


def test_min_size_is_met_once_and_again_after_clear(any_buffer):
    buffer = any_buffer(capacity=30, min_size=5)
    fill(buffer, [1] * 5)
    buffer.delete(list(ids_by(buffer).values())[:4])
    assert len(buffer.sample(2, timeout=30)) == 2

    buffer.clear()
    fill(buffer, [1] * 4, first=100)
    assert_times_out("4 of the 5", buffer.sample, 1)
    fill(buffer, [1], first=100)
    assert min(buffer.sample(50, timeout=30)["x"]) == 100


def test_min_size_counts_items_held_together(buffer_on):
    buffer = buffer_on(3, capacity=30, min_size=6)
    for shard in (0, 1):
        fill(buffer, [1] * 2, shard)
    assert_times_out("4 of the 6", buffer.sample, 1)
    fill(buffer, [1] * 2, shard=2)
    assert buffer.sample(1, timeout=30).table_size == 6


def test_a_writer_goes_on_with_its_episode_after_clear(any_buffer):
    buffer = any_buffer(capacity=30, fields={"x": {"stack": 3}})
    buffer.extend({"x": [1, 2]})
    buffer.clear()
    buffer.add({"x": 3})
    assert column(buffer, "x") == [[1, 2, 3]]


def test_a_new_alpha_applies_to_the_items_that_are_there(any_buffer):
    buffer = any_buffer(capacity=30, **PLAIN)
    fill(buffer, [0, 3, 8])
    buffer.sample(1)
    buffer.configure(alpha=0.5, epsilon=1)
    assert (buffer.settings.alpha, buffer.settings.capacity) == (0.5, 30)
    assert_frequencies(draw_counts(buffer, 3, 50_000), [1, 2, 3])


def test_capacity_shrinks_and_grows(new_buffer):
    buffer = new_buffer(capacity=10)
    fill(buffer, [1] * 10)
    buffer.configure(capacity=4)
    assert column(buffer, "x") == [6, 7, 8, 9]
    buffer.configure(capacity=1000)
    fill(buffer, [1] * 996)
    assert len(buffer) == 1000


def test_a_lower_min_size_wakes_a_sampler(any_buffer):
    buffer = any_buffer(capacity=30, min_size=20)
    fill(buffer, [1])
    waiting = in_thread(buffer.sample, 1)
    assert still_waiting(waiting)
    buffer.configure(min_size=1)
    assert len(waiting.result(30)) == 1


def test_a_refused_change_changes_nothing(any_buffer):
    buffer = any_buffer(capacity=30, min_size=10)
    before = buffer.settings
    refusals = [
        ({"n_step": 3}, "nStep cannot change"),
        ({"name": "other"}, "name cannot change"),
        ({"capacity": 9}, "minSize is above capacity"),
        ({"epsilon": -1}, "epsilon"),
        ({"epsilom": 1}, "epsilom.*epsilon"),
    ]
    if buffer.address:
        refusals.append(({"capacity": 2, "min_size": 1}, "capacity is below shards"))
    for changes, cause in refusals:
        with pytest.raises(rm.InvalidInput, match=cause):
            buffer.configure(alpha=1, **changes)
    buffer.stats()
    assert buffer.settings == before


def test_other_clients_learn_of_new_settings(buffer_on):
    buffer = buffer_on(3, capacity=30)
    with buffer.table(buffer.settings.name) as other:
        buffer.configure(capacity=60)
        other.configure(alpha=1)
        eventually(lambda: len(buffer) == 0 and buffer.settings == other.settings)
    assert (buffer.settings.capacity, buffer.settings.alpha) == (60, 1)


def test_tables_share_neither_fields_nor_items_nor_ids():
    tables = [rm.Table(name="demos", capacity=6), rm.Table(name="online", capacity=4)]
    with rm.serve(tables, shards=2) as server, rm.connect(server.address, "demos") as demos:
        with pytest.raises(rm.InvalidInput, match=r"several tables.*demos.*online"):
            rm.connect(server.address)
        fill(demos, [2] * 6)
        with demos.table("online") as online:
            online.extend({"text": ["a"] * 100})
            demo_ids = list(ids_by(demos).values())
            online.update_priorities(demo_ids, [9] * 6)
            assert (online.delete(demo_ids), online.stats().stale_updates) == (0, 6)
            online.clear()
        assert demos.get(demo_ids).priorities.tolist() == [2] * 6


def test_writers_that_race_agree_on_one_schema(buffer_on):
    buffer = buffer_on(3, capacity=30)

    def write(shard):
        with buffer.table(buffer.settings.name) as own, own.writer(shard=shard) as writer:
            writer.add({"x": np.zeros(shard + 1)})

    errors = [future.exception(30) for future in [in_thread(write, n) for n in range(3)]]
    assert [type(error) for error in errors if error] == [rm.InvalidInput] * 2
    assert column(buffer, "x") == [[0] * (errors.index(None) + 1)]
