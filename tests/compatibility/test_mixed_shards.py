"""One buffer on shards of both releases, as in a rolling update."""

import pytest

from tests.cli.command import eventually
from tests.compatibility import actions, kinds
from tests.compatibility.checks import assert_among, assert_same
from tests.compatibility.shards import Shards

NAMES = list(kinds.TABLES)


@pytest.mark.parametrize("first", ["old", "new"])
def test_items_are_handed_over_both_ways(old, new, written, tmp_path, first):
    """Shard 0 decides the fields and outlives the other, so each release takes that place once."""
    sides = (old, new) if first == "old" else (new, old)
    with Shards(tmp_path, kinds.TABLES, 2) as shards:
        shards.start_all(*sides)
        with (
            old.run(actions.connect, shards.address, NAMES) as old_buffers,
            new.run(actions.connect, shards.address, NAMES) as new_buffers,
        ):
            old_buffers.each(actions.write, 0)
            new_buffers.each(actions.write, 1000)
            new_buffers.each(actions.wear)
            new.run(actions.publish, new_buffers.of("steps"), "other", 5)
            before, counters = new_buffers.each(actions.scan), new_buffers.each(actions.counters)
            assert_among(before, written)
            assert {item.shard for item in before["steps"]} == {0, 1}

            for members, buffers in ((1, old_buffers), (2, new_buffers)):
                shards.resize(members)
                items = buffers.each(actions.scan)
                assert_same(items, before, order=False)
                for name, each in buffers.each(actions.counters).items():
                    # A new shard keeps all of a blocking queue, and so its order.
                    holders = 1 if first == "new" and name == "blocking" else members
                    assert {item.shard for item in items[name]} == set(range(holders)), name
                    assert each["all"] == counters[name]["all"], name

            assert old.run(actions.fetch, old_buffers.of("steps"), "other") == actions.published(5)
            left = old.run(actions.use_up, old_buffers.of("twice"))
            assert left.keys() == {item.number for item in before["twice"]}
            # `wear` drew five, and may have deleted one of those.
            assert list(left.values()).count(1) in (4, 5) and set(left.values()) == {1, 2}


def test_a_rolling_update_under_traffic_loses_nothing(old, new, tmp_path):
    queue = kinds.TABLES["queue"] | {"capacity": 100_000}
    tables = {"pad": kinds.TABLES["pad"]} | {n: queue | {"name": n} for n in ("old", "new")}
    with Shards(tmp_path, tables, 3) as shards:
        shards.start_all(old, old, old)
        with old.rm.connect(shards.address, "pad") as buffer:
            old.run(actions.write, buffer, 0)
            buffer.configure(alpha=0.25)
            before = old.run(actions.scan, buffer)
        traffic = [
            s.run(actions.Traffic, shards.address, n) for s, n in ((old, "old"), (new, "new"))
        ]
        # From the last to the first, as a StatefulSet does, with a resize after each.
        for ordinal, members in ((2, 2), (1, 3), (0, 3)):
            shards.stop(ordinal)
            shards.start(ordinal, new)
            shards.await_steady()
            shards.resize(members)
            for each in traffic:
                goal = each.written + 50
                eventually(lambda each=each, goal=goal: each.has_written(goal))
        for each in traffic:
            assert each.finish() == list(range(each.written))
        with new.rm.connect(shards.address, "pad") as buffer:
            assert buffer.settings.alpha == 0.25
            assert_same({"pad": new.run(actions.scan, buffer)}, {"pad": before}, order=False)
