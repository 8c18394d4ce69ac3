"""The promises about failures, checked in a seeded simulation of clients, shards and operator.

REPLAYMESH_SEEDS=5000 runs more seeds, and REPLAYMESH_SEEDS=41:42 replays seed 41 alone.
"""

import os

import pytest

from replaymesh.engine.dedup import Receipts
from tests.simulation.scenario import Scenario

SEEDS = range(*map(int, os.environ.get("REPLAYMESH_SEEDS", "216").split(":")))


@pytest.mark.parametrize("seed", SEEDS)
def test_the_promises_hold(seed):
    Scenario(seed).run()


@pytest.mark.parametrize("seed", [391, 527, 603, 634, 989, 1443, 1884, 1943, 2012, 6971])
def test_the_promises_hold_in_rare_orders_of_events(seed):
    """A writer in doubt at a removed shard; a publish that only a leaving shard hears; two shards
    that shed to each other; a write to a full shard while the others hand over; a shard that
    restarts believing itself alone, with the operator away."""
    Scenario(seed).run()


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
