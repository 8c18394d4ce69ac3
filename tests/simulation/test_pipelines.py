"""The promises of stages, leases and spread topics. REPLAYMESH_SEEDS chooses the seeds."""

import os
from collections import Counter

import pytest

import replaymesh as rm
from replaymesh.engine import engine
from replaymesh.engine.decide import chunks
from replaymesh.model import _store
from replaymesh.protocol import messages as m
from tests.simulation.cluster import Cluster
from tests.simulation.pipeline import PipelineScenario
from tests.simulation.scenario import Client
from tests.simulation.spreading import SpreadingScenario
from tests.simulation.world import Channel, World

pytestmark = pytest.mark.filterwarnings("ignore::replaymesh.DataWarning")
SEEDS = [
    pytest.param(seed, marks=[pytest.mark.thorough] * (seed >= 8))
    for seed in range(*map(int, os.environ.get("REPLAYMESH_SEEDS", "32").split(":")))
]


@pytest.mark.parametrize("seed", SEEDS)
def test_the_promises_of_a_pipeline_hold(seed):
    PipelineScenario(seed).run()


@pytest.mark.parametrize("seed", SEEDS)
def test_no_reader_of_a_spread_topic_sees_a_mixture(seed):
    SpreadingScenario(seed).run()


@pytest.mark.thorough
def test_the_seeds_reach_the_rare_paths_of_a_pipeline():
    seen = Counter()
    for seed in range(100):
        seen += PipelineScenario(seed).run().world.seen
        if all(seen[kind] for kind in ("too late", "memory", "full", m.Retire, m.Commit)):
            return
    pytest.fail(f"the answers were {seen}")


@pytest.mark.thorough
def test_the_simulation_notices_an_update_that_brings_another_items_fields(monkeypatch):
    advance = _store.advance

    def swaps_ids(store, layout, stage, ids, *rest):
        # With one row each, since other groups would be refused for their numbers of rows.
        are_alike = set(store.step_counts(ids)[::4]) == {1}
        return advance(
            store, layout, stage, bytes(ids[8:]) + bytes(ids[:8]) if are_alike else ids, *rest
        )

    monkeypatch.setattr(_store, "advance", swaps_ids)
    with pytest.raises(AssertionError, match="mixed up"):
        for seed in range(20):
            PipelineScenario(seed).run()


@pytest.mark.thorough
def test_the_simulation_notices_chunks_of_another_version(monkeypatch):
    def keeps_the_first(state, request, chunk, now):
        first = earlier.setdefault((state.ordinal, request.index, len(chunk)), bytes(chunk))
        return chunks.put(state, request, first if request.index == 2 else chunk, now)

    earlier = {}
    monkeypatch.setitem(engine._DECISIONS, m.PutChunk, keeps_the_first)
    with pytest.raises(AssertionError, match="a mixture"):
        for seed in range(20):
            SpreadingScenario(seed).run()


def test_a_blocked_writer_goes_on_when_other_shards_always_answer_before_its_own(monkeypatch):
    world, send = World(0), Channel.send
    table = rm.Table(capacity=4, sampler="fifo", max_times_sampled=1, when_full="block")
    cluster = Cluster(world, table, 2, False, True)

    def delays_reservations(channel, shard, call, request, payload):
        if isinstance(request, m.Reserve) and request.bytes:
            return world.after(0.01, send, channel, shard, call, request, payload) or True
        return send(channel, shard, call, request, payload)

    def main():
        writer = Client(world, "writer", cluster).writer()
        writer.extend({"x": list(range(5))})
        with pytest.raises(rm.Timeout, match="is full"):
            writer.flush(timeout=1)
        world.sleep(2)
        learner = Client(world, "learner", cluster)
        learner.sample(4)
        writer.flush(timeout=5)
        assert len(learner) == 1

    monkeypatch.setattr(Channel, "send", delays_reservations)
    world.run(main)
