"""A learner gives back the items that it has used up but never handed over."""

import warnings

import numpy as np
import pytest

import replaymesh as rm
from replaymesh.protocol import messages as m
from replaymesh.session import leases
from tests.simulation.test_rare_orders import Scene

COUNT = 40


def steps(numbers, blob_bytes):
    return {"number": numbers, "blob": np.repeat(numbers.astype(np.uint8)[:, None], blob_bytes, 1)}


def run_with_half_a_batch(script, fields=None, blob_bytes=1000, lost="request", **settings):
    """The learner has drawn all items, and shard 1 has been cut off in the middle of the commit."""
    scene = Scene(2, **{"sampler": "fifo", "max_times_sampled": 1, **settings})

    def main():
        with scene.connect("writer") as client:
            for shard in range(2):
                with client.writer(shard=shard) as writer:
                    writer.extend(steps(np.arange(shard, COUNT, 2), blob_bytes))
        learner = scene.connect("learner")
        channel = learner._session.channel

        def send(shard, call, request, payload, send=channel.send):
            if shard == 1 and isinstance(request, m.Commit):
                del channel.send
                ends = ("learner", "shard 1")
                scene.world.cuts.append(ends if lost == "request" else ends[::-1])
            return send(shard, call, request, payload)

        channel.send = send
        with pytest.raises(rm.Timeout):
            learner.sample(COUNT, fields=fields, timeout=0.1)
        script(scene, learner)

    scene.world.run(main)


def assert_all_can_be_drawn(scene, times=1):
    with scene.connect("next learner") as client:
        assert client.stats().sampled == 0
        for _ in range(times):
            batch = client.sample(COUNT, timeout=30)
            assert sorted(batch["number"]) == list(range(COUNT))
            assert (batch["blob"] == batch["number"][:, None]).all()
        assert (len(client), client.stats().inserted) == (0, COUNT)


@pytest.mark.parametrize("lost", ["request", "answer"])
@pytest.mark.parametrize("fields", [None, ["number"]])
@pytest.mark.parametrize("times", [1, 2])
def test_a_learner_that_closes(lost, fields, times):
    def script(scene, learner):
        scene.world.after(1, scene.world.cuts.clear)
        with warnings.catch_warnings(action="error"):
            learner.close(timeout=None)
        assert_all_can_be_drawn(scene, times)

    run_with_half_a_batch(script, fields, lost=lost, max_times_sampled=times)


def test_a_learner_that_stops_drawing():
    def script(scene, learner):
        scene.world.cuts.clear()
        learner.rest(20)
        assert_all_can_be_drawn(scene)

    run_with_half_a_batch(script, lost="answer")


def test_items_return_to_their_place_in_a_queue_that_has_filled_up_again():
    def script(scene, learner):
        with scene.connect("writer") as client:
            with client.writer(shard=0) as writer:
                writer.extend(steps(np.arange(100, 120), 1000))
            scene.world.cuts.clear()
            learner.close(timeout=None)
            scene.resize(1)
            numbers = client.sample(COUNT, timeout=30)["number"].tolist()
            assert numbers == [*range(0, COUNT, 2), *range(1, COUNT, 2)]
            assert len(client) == 20

    run_with_half_a_batch(script, capacity=COUNT, when_full="block")


def test_what_may_be_used_up_on_a_shard_that_stays_away_is_reported():
    def script(scene, learner):
        with pytest.warns(rm.DataWarning, match="dropped up to 20 drawn items .* shard 1"):
            learner.close(timeout=3)

    run_with_half_a_batch(script, lost="answer")


def test_rows_that_lack_most_of_their_values_are_reported():
    def script(scene, learner):
        scene.world.cuts.clear()
        with pytest.warns(rm.DataWarning, match="up to 40 drawn items .* too few of their fields"):
            learner.close(timeout=None)

    run_with_half_a_batch(script, ["number"], leases.MAX_WHOLE_BYTES // 10, lost="answer")


def test_a_use_is_not_undone_while_another_learner_holds_the_item_for_its_last():
    scene = Scene(1, sampler="fifo", max_times_sampled=2)

    def main():
        with scene.connect("writer") as client:
            client.extend(steps(np.arange(COUNT), 10))
        first, second = scene.connect("first"), scene.connect("second")
        ids = first.sample(COUNT).ids
        channel = second._session.channel

        def send(shard, call, request, payload, send=channel.send):
            if isinstance(request, m.Commit):
                first._session.post(0, m.Uncount("replay", 1), ids.tobytes())
            return send(shard, call, request, payload)

        channel.send = send
        second.sample(COUNT)
        # The second was told that it used them up, and would write them back if it had to.
        assert len(second) == 0

    scene.world.run(main)
