"""Items grow from stage to stage, in a table whose memory is full."""

import contextlib

import numpy as np
import pytest

import replaymesh as rm
from tests.contract.helpers import assert_times_out, in_thread
from tests.pipelines.support import ROLLOUTS, checked, generate, generated, prompt, scored, submit

pytestmark = [pytest.mark.load, pytest.mark.filterwarnings("ignore:.*blocks writers early")]
#: Of a shard with the least memory.
BUDGET = 46 << 20


@pytest.fixture
def server():
    fields = ROLLOUTS["fields"] | {"scores": {"dtype": "float32", "ragged": True, "stage": "score"}}
    tables = [rm.Table(**ROLLOUTS | {"capacity": 100_000, "fields": fields})]
    with rm.serve(tables, memory="192Mi") as server:
        yield server


def large_prompt(number):
    return prompt(number, rows=2) | {"context": np.zeros((2, 5000), np.float32)}


def large_scores(batch, length=40_000):
    return scored(batch) | {"scores": np.ones((batch.lengths.sum(), length), np.float32)}


def until_stuck(action):
    with contextlib.suppress(rm.Timeout):
        while True:
            action()


def test_each_party_may_run_as_far_ahead_as_it_can(server):
    """Every stage multiplies an item's size, and the next begins only when that one is stuck."""
    total, trained = 600, []

    def drive():
        with server.connect() as own:
            for number in range(total):
                own.extend(large_prompt(number))
            own.flush(timeout=None)

    def work(stage, make):
        batch = buffer.claim(stage, 4, timeout=0.3)
        assert buffer.update(batch.ids, make(batch), timeout=None) == len(batch)
        assert buffer.stats().bytes < BUDGET

    def train():
        batch = buffer.sample(min(20, total - len(trained)) or 1, lease=600, timeout=0.1)
        trained.extend(checked(batch))
        buffer.ack(batch.ids)

    driving = in_thread(drive)
    with server.connect() as buffer:
        while len(trained) < total:
            before = buffer.stats()
            until_stuck(lambda: work("generate", lambda batch: generated(batch, 20_000)))
            until_stuck(lambda: work("score", large_scores))
            until_stuck(train)
            assert buffer.stats() != before or not before.size
        assert sorted(trained) == list(range(total)) and buffer.stats().evicted == 0
    driving.result()


def test_a_batch_that_memory_cannot_hold_says_so(server):
    with server.connect() as buffer:
        submit(buffer, range(100))
        generate(buffer, 100)

        def score():
            batch = buffer.claim("score", timeout=0.3)
            buffer.update(batch.ids, large_scores(batch, 200_000), timeout=0.3)

        until_stuck(score)
        with pytest.warns(rm.DataWarning, match="cannot give a batch of 100.*needs memory"):
            assert_times_out("stage 'score' holds it up.*memory", buffer.sample, 100)
        assert_times_out("memory has no room for what is added at", buffer.claim, "score")


def test_an_item_cannot_grow_beyond_what_a_message_holds(server):
    with server.connect() as buffer:
        submit(buffer, [0])
        generate(buffer, 1, length=1_000_000)
        work = buffer.claim("score")
        with pytest.raises(rm.InvalidInput, match=r"makes an item of about \d+ bytes; the limit"):
            buffer.update(work.ids, large_scores(work, 1_000_000))
        assert buffer.update(work.ids, large_scores(work)) == 1
