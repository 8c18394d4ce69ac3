"""The working tree opens a release's logs as that release does, and goes on with them."""

import shutil
import time

import pytest

from tests.cli.command import eventually
from tests.compatibility import actions, kinds
from tests.compatibility.checks import assert_among, assert_same, numbers
from tests.compatibility.shards import COPIED, DEPARTED, PROGRESSED, WROTE, Shards, log_entries

TABLES = kinds.TABLES


def live_through_everything(buffers):
    """Writes, evictions, draws, deletes, updates, a clear and topics."""
    steps = buffers.of("steps")
    steps.side.run(actions.publish, steps, "policy", kinds.POLICY_VERSION)
    buffers.each(actions.write, 0)
    buffers.of("n-step").clear()
    buffers.of("blocking").clear()
    buffers.each(actions.write, 1000)
    buffers.each(actions.wear)
    # A third of the items are then too far behind.
    steps.side.run(actions.publish, steps, "policy", kinds.POLICY_VERSION + 1)
    steps.side.run(actions.publish, steps, "other", 5)


def assert_topics(side, buffers):
    for topic, version in (("policy", kinds.POLICY_VERSION + 1), ("other", 5)):
        assert side.run(actions.fetch, buffers.of("steps"), topic) == actions.published(version)


def assert_opens_alike(old, new, folder, shards, tables=TABLES, memory=None):
    """Each release opens a copy of `folder`/data. Returns the items and counters that both find."""
    found = []
    for side, name in ((old, "for-old"), (new, "for-new")):
        copy = shutil.copytree(folder / "data", folder / name)
        with (
            side.rm.serve(kinds.manifest(folder, tables), shards, memory, copy) as server,
            side.run(actions.connect, server.address, list(tables)) as buffers,
        ):
            items, counters = buffers.each(actions.scan), buffers.each(actions.counters)
            assert_topics(side, buffers)
            uses = {name: side.run(actions.use_up, buffers.of(name)) for name in kinds.QUEUES}
            found.append((items, counters, uses))
    (items, counters, uses), (new_items, new_counters, new_uses) = found
    assert_same(new_items, items, ids=True)
    assert new_counters == counters
    assert new_uses == uses and set(uses["twice"].values()) == {1, 2}
    return items, counters


def assert_goes_on(new, folder, shards, before):
    """Writes that evict, a resize, and a restart on a log that both releases have written to."""
    path, directory = kinds.manifest(folder, TABLES), folder / "data"
    with (
        new.rm.serve(path, shards, directory=directory) as server,
        new.run(actions.connect, server.address, list(TABLES)) as buffers,
    ):
        buffers.each(actions.write_few, 2000)
        after = buffers.each(actions.scan)
        assert_among({n: [i for i in after[n] if i.number < 2000] for n in after}, before)
        assert_oldest_went_first(before, after, shards)
        server.scale(2 if shards != 2 else 1)
        resized, counters = buffers.each(actions.scan), buffers.each(actions.counters)
        assert_same(resized, after, order=False)
    with (
        new.rm.serve(path, 2 if shards != 2 else 1, directory=directory) as server,
        new.run(actions.connect, server.address, list(TABLES)) as buffers,
    ):
        assert_same(buffers.each(actions.scan), resized, ids=True)
        assert buffers.each(actions.counters) == counters
        assert_topics(new, buffers)


def assert_oldest_went_first(before, after, shards):
    evicted = 0
    for name in [name for name, table in TABLES.items() if table.get("remover", "fifo") == "fifo"]:
        assert max(numbers(after[name])) >= 2000, name
        for shard in range(shards):
            had, has = numbers(before[name], shard), numbers(after[name], shard)
            added = [number for number in has if number >= 2000]
            gone = len(had) + len(added) - len(has)
            assert has == had[gone:] + added, name
            evicted += gone
    assert evicted > 100


@pytest.mark.parametrize(("first", "shards"), [(1, 1), (3, 3), (1, 2), (3, 2)])
def test_after_a_clean_stop(old, new, tmp_path, first, shards):
    """With a finished resize from `first` shards, if that is another number."""
    with (
        old.rm.serve(kinds.manifest(tmp_path, TABLES), first, None, tmp_path / "data") as server,
        old.run(actions.connect, server.address, list(TABLES)) as buffers,
    ):
        live_through_everything(buffers)
        if shards != first:
            server.scale(shards)
        before, counters = buffers.each(actions.scan), buffers.each(actions.counters)
    items, restored_counters = assert_opens_alike(old, new, tmp_path, shards)
    assert_same(items, before, ids=True)
    assert restored_counters == counters
    assert_goes_on(new, tmp_path, shards, before)


@pytest.mark.parametrize("shards", [1, 3])
def test_after_a_kill(old, new, tmp_path, shards):
    with Shards(tmp_path, TABLES, shards) as running:
        running.start_all(*[old] * shards)
        with old.run(actions.connect, running.address, list(TABLES)) as buffers:
            live_through_everything(buffers)
            # Last, so that their counts are in no later entry, and a restore must work them out.
            for name in TABLES.keys() - kinds.QUEUES:
                old.run(actions.write_few, buffers.of(name), 1500)
            before = buffers.each(actions.scan)
        running.kill_all()
    items, _ = assert_opens_alike(old, new, tmp_path, shards)
    # A kill may lose the last priority updates, but no item.
    assert {n: numbers(items[n]) for n in items} == {n: numbers(before[n]) for n in before}
    assert_among(items, before)
    assert_goes_on(new, tmp_path, shards, items)


def test_after_compaction(old, new, tmp_path):
    tables, log = TABLES | {"churn": {"name": "churn", "capacity": 2}}, tmp_path / "data/shard-0"
    with (
        old.rm.serve(kinds.manifest(tmp_path, tables), 1, "192Mi", log.parent) as server,
        old.run(actions.connect, server.address, list(TABLES)) as buffers,
        server.connect("churn") as churn,
    ):
        live_through_everything(buffers)
        before, first_segment = buffers.each(actions.scan), min(log.glob("*.log"))
        eventually(lambda: old.run(actions.churn, churn, 2) or not first_segment.exists())
    assert {entry[1] for entry in log_entries(log) if entry[0] == COPIED} >= set(TABLES)
    items, _ = assert_opens_alike(old, new, tmp_path, 1, tables, "192Mi")
    assert_same({name: items[name] for name in TABLES}, before, ids=True)


def freeze_with_a_write_in_doubt(running, giver, has_arrived):
    """Stop all shards, well into a hand-over, while the giver waits to hear of its last write."""
    takers = [ordinal for ordinal in running.processes if ordinal != giver]

    def entries(ordinal, *tags):
        return [e for e in log_entries(running.directory / f"shard-{ordinal}") if e[0] in tags]

    def try_once():
        running.thaw()
        time.sleep(0.005)
        # Whoever runs longer gets to take the write, or to send another that is not taken.
        for group in ([giver], takers) if has_arrived else (takers, [giver]):
            running.freeze(group)
            time.sleep(0.01)
        moves = entries(giver, DEPARTED, PROGRESSED)
        if len(moves) < 30 or moves[-1][0] != PROGRESSED or moves[-1][2] is None:
            return False
        taker, *write = moves[-1][2]
        return has_arrived == any(entry[2:4] == write for entry in entries(taker, WROTE))

    eventually(try_once, seconds=120)


@pytest.mark.parametrize("has_arrived", [True, False], ids=["arrived", "not-arrived"])
@pytest.mark.parametrize(("first", "shards"), [(3, 2), (1, 2)], ids=["down", "up"])
def test_after_a_kill_in_the_middle_of_a_hand_over(old, new, tmp_path, first, shards, has_arrived):
    path, directory = kinds.manifest(tmp_path, TABLES), tmp_path / "data"
    with (
        old.rm.serve(path, first, directory=directory) as server,
        old.run(actions.connect, server.address, list(TABLES)) as buffers,
    ):
        live_through_everything(buffers)
        before, counters = buffers.each(actions.scan), buffers.each(actions.counters)

    count = max(first, shards)
    with Shards(tmp_path, TABLES, count, members=shards) as running:
        for ordinal in range(count):
            running.start(ordinal, old)
        freeze_with_a_write_in_doubt(running, first - 1, has_arrived)

    with (
        new.rm.serve(path, shards, directory=directory) as server,
        new.run(actions.connect, server.address, list(TABLES)) as buffers,
    ):
        assert_same(buffers.each(actions.scan), before, order=False)
        totals = {name: each["all"] for name, each in buffers.each(actions.counters).items()}
        assert totals == {name: each["all"] for name, each in counters.items()}
        assert_topics(new, buffers)


def test_live_settings_and_the_replay_ratios_debt_stay(old, new, tmp_path):
    tables = {"ratio": TABLES["ratio"]}
    changes = {"capacity": 30, "alpha": 0.25, "samples_per_insert": 1.5, "tolerance": 200.0}
    with Shards(tmp_path, tables, 1) as running:
        running.start_all(old)
        with old.rm.connect(running.address) as buffer:
            old.run(actions.write, buffer, 0)
            buffer.configure(**changes)
            old.run(actions.write, buffer, 1000)
            old.run(actions.wear, buffer)
            before = old.run(actions.scan, buffer)
        running.stop(0)
        original, draws = running.directory.rename(tmp_path / "original"), []
        for side in (old, new):
            shutil.copytree(original, running.directory)
            running.start_all(side)
            with side.rm.connect(running.address) as buffer:
                assert side.run(actions.settings, buffer).items() >= changes.items()
                assert_same({"ratio": side.run(actions.scan, buffer)}, {"ratio": before}, ids=True)
                draws.append(side.run(actions.draws_until_held_back, buffer))
            running.stop(0)
            shutil.rmtree(running.directory)
    # With the debt forgotten, there would be `tolerance` draws.
    assert draws[1] == draws[0] > 300
