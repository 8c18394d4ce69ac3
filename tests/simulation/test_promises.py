"""The promises about failures, checked in a seeded simulation of clients, shards and operator.

REPLAYMESH_SEEDS=5000 runs more seeds, and REPLAYMESH_SEEDS=41:42 replays seed 41 alone.
"""

import os
from collections import Counter

import pytest

from replaymesh.engine.decide import resizing
from replaymesh.engine.dedup import Receipts
from replaymesh.model import _store
from replaymesh.protocol import messages as m
from replaymesh.session import download, topics
from tests.simulation.cluster import BUDGET, Cluster
from tests.simulation.scenario import Client, Scenario
from tests.simulation.workloads import WORLD_MODEL_WORKLOADS, episode_numbers, latents
from tests.simulation.world import World

pytestmark = pytest.mark.filterwarnings("ignore::replaymesh.DataWarning")
SEEDS = range(*map(int, os.environ.get("REPLAYMESH_SEEDS", "216").split(":")))
#: The first ones between them have each workload, and are part of `make test`.
QUICK_SEEDS = 24


@pytest.mark.parametrize(
    "seed", [pytest.param(s, marks=[pytest.mark.thorough] * (s >= QUICK_SEEDS)) for s in SEEDS]
)
def test_the_promises_hold(seed):
    Scenario(seed).run()


@pytest.fixture
def values_count_as_large(monkeypatch):
    """So that the simulation's small topic values are copied, and read in ranges and pieces."""
    monkeypatch.setattr(topics, "_COPIED_BYTES", 10_000)
    monkeypatch.setattr(download, "_RANGE_BYTES", 20_000)


@pytest.mark.thorough
@pytest.mark.parametrize("seed", SEEDS)
def test_the_promises_hold_through_one_address(seed, values_count_as_large):
    Scenario(seed, has_one_address=True).run()


@pytest.mark.thorough
@pytest.mark.parametrize("seed", SEEDS)
def test_the_promises_hold_for_tables_that_spill(seed):
    Scenario(seed, has_one_address=seed % 3 == 0, spills=True).run()


@pytest.mark.thorough
@pytest.mark.parametrize("seed", SEEDS)
def test_the_promises_hold_with_updates_and_futures(seed):
    Scenario(seed, seed % 5 == 0, seed % 3 == 0, WORLD_MODEL_WORKLOADS).run()


@pytest.mark.thorough
def test_the_seeds_reach_the_paths_of_a_volume():
    seen = Counter()
    for seed in range(100):
        scenario = Scenario(seed, spills=True).run()
        seen += scenario.world.seen
        seen["freed"] += sum(disk.volume.freed for disk in scenario.cluster.disks.values())
        seen["damaged"] += scenario.damaged
        if all(seen[k] for k in ("freed", "damaged", "storage: the volume is broken", "memory")):
            return
    pytest.fail(f"the answers were {seen}")


def test_the_seeds_reach_the_paths_of_a_relay(values_count_as_large):
    seen = Counter()
    for seed in range(50):
        seen += Scenario(seed, has_one_address=True).run().world.seen
        if all(seen[kind] for kind in (m.Enclosed, m.Piece, m.Progress, m.Copy, "unavailable")):
            return
    pytest.fail(f"the answers were {seen}")


@pytest.mark.parametrize("seed", [2, 5, 8])
def test_a_seed_replays_exactly(seed):
    first, second, other = (Scenario(each).run().world for each in (seed, seed, seed + 10))
    assert first.story == second.story
    assert first.trace.digest() == second.trace.digest() != other.trace.digest()


def test_the_simulation_notices_when_shards_forget_their_receipts(monkeypatch):
    monkeypatch.setattr(Receipts, "earlier_answer", lambda *_: None)
    with pytest.raises(AssertionError, match="stored twice"):
        for seed in range(0, 200, 10):
            Scenario(seed).run()


def test_the_simulation_notices_a_change_that_bypasses_the_journal(monkeypatch):
    monkeypatch.setattr(resizing, "enforce", lambda state, part: _forget_shedding(part))
    with pytest.raises(AssertionError, match="the replayed state differs"):
        for seed in range(100):
            Scenario(seed).run()


def _crash_while_compacting_after_an_update(seed):
    """Random faults seldom meet this: the last piece of the copy must end within an update."""
    world, workload = World(seed), WORLD_MODEL_WORKLOADS["latents"]
    cluster = Cluster(world, workload.table, 1, True, True, BUDGET)

    def script():
        client = Client(world, "client", cluster)
        with client.writer(num_envs=1) as writer:
            for episode in range(20):
                writer.extend(workload.steps(episode_numbers(1, episode, 1)))
        batch = next(client.scan(4096))
        numbers = batch["number"][seed % 4 :: 4]
        client.update(batch.ids[seed % 4 :: 4], latents(numbers, numbers[:, :1], 1))
        process, disk = world.processes[0], cluster.disks[0]
        disk.flushes_left = 1
        process._step(disk.compact, process._checkpoints, 4000 + 300 * seed)
        assert world.processes.get(0) is not process
        assert len(workload.check(next(client.scan(4096)))) == len(batch)

    world.run(script)


def test_a_crash_while_compacting_tears_no_update_and_the_simulation_would_notice(monkeypatch):
    for seed in range(60):
        _crash_while_compacting_after_an_update(seed)
    monkeypatch.setattr(_store, "take_overwrites_cut_by", lambda *_: (b"", True))
    with pytest.raises(AssertionError, match="a torn update"):
        for seed in range(60):
            _crash_while_compacting_after_an_update(seed)


def _forget_shedding(part):
    part.ledger.shed_to = None
    return ()


@pytest.mark.thorough
def test_the_seeds_reach_the_rare_paths():
    seen, retractions = Counter(), 0
    for seed in range(0, 1000, 5):
        scenario = Scenario(seed).run()
        seen += scenario.world.seen
        retractions += sum(disk.retractions for disk in scenario.cluster.disks.values() if disk)
        if retractions and seen["busy"] and seen["storage: the disk is broken"]:
            return
    pytest.fail(f"{retractions} writes were taken back, and the refusals were {seen}")
