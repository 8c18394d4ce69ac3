"""What a shard has after a restart is what it had before, whenever it was stopped."""

import dataclasses
import random

import numpy as np
import pytest

import replaymesh as rm
from replaymesh.engine import journal as j
from replaymesh.engine.decide import resizing, settings
from replaymesh.engine.machine import run
from replaymesh.engine.state import Departure
from tests.storage.embedded import config_of
from tests.storage.shards import Shard, contents, numbers_in, segments, steps

TABLES = (
    rm.Table(name="fifo", capacity=700),
    rm.Table(name="lowest", capacity=500, remover="lowest", priority_decay=0.9),
    rm.Table(name="twice", capacity=300, sampler="uniform", max_times_sampled=2),
)


def snapshot(shard):
    """All that a shard promises to keep, taken from its state and not through a client."""
    items = {}
    for name, part in shard.state.parts.items():
        ids = part.store.ids_in_order(0, 2**63, 2**62) if part.layout else b""
        items[name] = ids and (contents(shard.tables[name]), part.store.states_of(ids))
    topics = {name: (*t[:3], bytes(t.value)) for name, t in shard.state.topics.latest.items()}
    ledgers = {name: part.ledger for name, part in shard.state.parts.items()}
    return items, topics, ledgers, shard.state.config, sorted(shard.state.receipts.lanes())


def without_priorities(shard):
    items = {
        name: {id_: number for id_, (number, _) in contents(buffer).items()}
        for name, buffer in shard.tables.items()
    }
    counts = [
        (stats.inserted, stats.evicted) for stats in map(rm.Buffer.stats, shard.tables.values())
    ]
    return items, counts, snapshot(shard)[1]


def do_something(shard, draws):
    buffer = draws.choice(list(shard.tables.values()))
    action = draws.choices(
        ["add", "learn", "delete", "publish", "tune", "clear"], [30, 8, 4, 3, 1, 0.3]
    )
    match action[0] if len(buffer) else "add":
        case "add":
            numbers = np.arange(draws.randrange(1, 150)) + draws.randrange(10**6)
            priorities = draws.choice([None, numbers * 7919 % 1000 / 10])
            buffer.extend(steps(numbers, 200), priorities)
        case "learn":
            ids = buffer.sample(min(len(buffer), 50)).ids
            buffer.update_priorities(ids, [draws.random() * 100 for _ in ids])
        case "delete":
            buffer.delete(next(iter(buffer.scan(40))).ids[::3])
        case "publish":
            buffer.publish(draws.choice("abc"), draws.randbytes(draws.choice([0, 10, 50_000])))
        case "tune":
            buffer.configure(capacity=draws.randrange(200, 800), alpha=draws.random())
        case "clear":
            buffer.clear()
    buffer.flush()


@pytest.mark.parametrize("seed", range(4))
def test_any_history_survives_kills_and_compaction(tmp_path, caplog, seed):
    shard, draws = Shard(tmp_path, config_of(*TABLES)), random.Random(seed)
    for _ in range(12):
        for _ in range(draws.randrange(1, 100)):
            do_something(shard, draws)
            shard.maintain(after_seconds=0.05)
        if draws.random() < 0.5:
            before = without_priorities(shard)
            shard = shard.after_kill()
            assert without_priorities(shard) == before
        else:
            before = snapshot(shard)
            shard.storage.close()
            shard = shard.start_again()
            assert snapshot(shard) == before
    assert int(segments(tmp_path)[0].stem) > 12
    assert not caplog.records


def test_priorities_are_saved_within_five_seconds_by_a_busy_shard(new_shard):
    shard = new_shard(capacity=30_000)
    shard.buffer.extend(steps(range(30_000), 1))
    ids = list(contents(shard.buffer))
    shard.buffer.update_priorities(ids, np.arange(30_000))
    shard.buffer.flush()
    for _ in range(100):
        shard.maintain(after_seconds=0.05)
    assert all(
        number == priority for number, priority in contents(shard.after_kill().buffer).values()
    )


def test_new_items_take_new_ids_even_if_the_clock_went_back(new_shard, tmp_path):
    shard = new_shard()
    shard.buffer.extend(steps(range(10)))
    used = max(contents(shard.buffer))
    shard.buffer.clear()
    shard = shard.after_kill()
    shard.finish_maintenance()
    shard.kill()
    assert len(segments(tmp_path)) == 1
    shard = Shard(tmp_path, shard.config, unix_time=1_767_225_600)
    shard.buffer.extend(steps(range(10)))
    assert min(contents(shard.buffer)) > used


def test_the_later_of_the_logged_config_and_the_boot_config_stands(new_shard):
    shard = new_shard()
    shard.buffer.extend(steps(range(100)))
    added = rm.Table(name="added", capacity=5)
    first = dataclasses.replace(shard.config.tables[0], capacity=80)
    shard.buffer.flush()
    later = dataclasses.replace(shard.config, epoch=5, tables=(first, added))
    run(shard.state, settings.adopt(shard.state, later), 0.0)
    shard.storage.flush()

    shard = shard.after_kill()
    assert list(shard.tables) == ["replay", "added"]
    assert numbers_in(shard.buffer) == list(range(20, 100))
    shard = shard.after_kill(epoch=6, tables=(dataclasses.replace(first, capacity=50), added))
    assert numbers_in(shard.buffer) == list(range(50, 100))
    assert numbers_in(shard.after_kill(epoch=1).buffer) == list(range(50, 100))


def test_stale_rollouts_stay_gone_and_the_policy_is_still_followed(new_shard):
    shard = new_shard(max_policy_lag=2)
    shard.buffer.publish("policy", b"", version=9)
    shard.buffer.extend(steps(range(6, 11)) | {"policy_version": np.arange(6, 11)})
    shard.buffer.flush()
    shard.buffer.publish("policy", b"", version=10)
    shard = shard.after_kill()
    shard.buffer.extend(steps([7]) | {"policy_version": [7]})
    assert numbers_in(shard.buffer) == [8, 9, 10]
    assert shard.buffer.stats().evicted == 3


@pytest.mark.parametrize("torn_bytes", [0, 1])
def test_a_hand_over_resumes_where_it_was(new_shard, tmp_path, torn_bytes):
    shard = new_shard()
    shard.buffer.extend(steps(range(10)))
    shard.buffer.flush()
    state, part = shard.state, shard.state.part("replay")
    batch, provenance, ids, _ = part.store.export_items(part.store.ids_by_age(0, 2**63, 6), 1 << 20)

    def depart():
        yield j.Departed("replay", 6, ids, provenance=provenance), batch
        yield from resizing.progress(4, (1, 2, 3))

    run(state, depart(), 0.0)
    shard.storage.flush()
    shard.after_kill().kill()
    last = segments(tmp_path)[-1]
    last.write_bytes(last.read_bytes()[: -torn_bytes or None])

    shard = shard.start_again()
    assert shard.state.departure == Departure("replay", bytes(batch), 6, 4, (1, 2, 3), provenance)
    run(shard.state, resizing.progress(6, None), 0.0)  # a scan waits for the hand-over
    assert numbers_in(shard.buffer) == list(range(6, 10))


def test_a_restore_shows_its_progress(new_shard, monkeypatch):
    monkeypatch.setattr("replaymesh_shard.storage.replay._YIELD_SECONDS", 0)
    shard = new_shard()
    for start in range(0, 5000, 100):
        shard.buffer.extend(steps(range(start, start + 100)))
        shard.buffer.flush()
    fractions = shard.after_kill().fractions
    assert fractions[-1] == 1
    assert 0 <= min(np.diff(fractions)) <= max(np.diff(fractions)) < 0.05
