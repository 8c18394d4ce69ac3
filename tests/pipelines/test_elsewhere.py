"""Groups and stages in mixes, in pickles, and for the collector."""

import pickle

import gymnasium as gym
import numpy as np
import pytest

import replaymesh as rm
from replaymesh.collect import Collector
from replaymesh.integrations.gymnasium import RecordSteps
from tests.contract.helpers import only_batch
from tests.pipelines.support import ROLLOUTS, checked, finish, generate, stages_by_number, submit


def test_a_mix_of_staged_groups_keeps_stages_and_shared_fields(any_buffer):
    tables = [any_buffer(**ROLLOUTS), rm.Buffer(**ROLLOUTS)]
    finish(tables[0], range(3))
    finish(tables[1], range(10, 13))
    batch = rm.Mix(tables).sample(6)
    assert sorted(checked(batch)) == [0, 1, 2, 10, 11, 12]
    assert batch.stages.tolist() == [2] * 6 and (batch.sources == (batch["number"] >= 10)).all()
    padded = batch.padded()
    assert (padded["number"].shape, len(padded["prompt"]), padded["n"].shape) == ((6,), 6, (6, 3))


def test_a_mix_of_staged_and_plain_tables_keeps_json_and_lists_of_text():
    fields = {"chat": {"dtype": "json"}, "y": {"dtype": "int64"}}
    staged = fields | {"y": {"dtype": "int64", "stage": "a"}}
    tables = [
        rm.Buffer(capacity=9, stages=["a"], fields=staged),
        rm.Buffer(capacity=9, fields=fields),
    ]
    tables[0].add({"chat": [0, 0], "turns": ["a"]})
    tables[0].update(tables[0].claim("a").ids, {"y": [0]})
    tables[1].add({"chat": [1, 1], "turns": ["a", "a"], "y": 1})
    batch = rm.Mix(tables).sample(8)
    assert batch["chat"].tolist() == [[y, y] for y in batch["y"]]
    assert [row.tolist() for row in batch["turns"]] == [["a"] * (y + 1) for y in batch["y"]]
    assert (batch.stages == 1 - batch["y"]).all() and batch["y"].sum() == 4


def test_a_mix_names_a_field_that_only_one_table_shares():
    tables = [
        rm.Buffer(capacity=9, item="group", fields={"x": {"shared": s}}) for s in (True, False)
    ]
    for table in tables:
        table.add({"x": 1, "n": 0})
    with pytest.raises(rm.InvalidInput, match="'x' is one int64 with shared: true in the first"):
        rm.Mix(tables).sample(2)


def test_a_pickled_buffer_keeps_its_stages_and_frees_its_leases():
    buffer = rm.Buffer(**ROLLOUTS)
    finish(buffer, [0])
    submit(buffer, [1, 2])
    generate(buffer, 1)
    buffer.claim("score")
    batch = pickle.loads(pickle.dumps(buffer.sample(1, lease=600)))
    copy = pickle.loads(pickle.dumps(buffer))
    assert checked(batch) == [0] and stages_by_number(copy) == {0: 2, 1: 1, 2: 0}
    assert checked(copy.claim("score", timeout=0)) == [1]
    assert checked(copy.sample(1, timeout=0)) == [0] and buffer.ack(batch.ids) == 1


def test_a_shared_field_is_not_padded_however_it_is_nested():
    buffer = rm.Buffer(capacity=9, item="group", fields={"task": {"shared": True}})
    buffer.add({"task": ({"a": 1}, (2, 3)), "n": 0})
    task = only_batch(buffer).padded()["task"]
    assert (task[0]["a"].tolist(), task[1][1].tolist()) == ([1], [3])


def test_episodes_are_not_recorded_as_groups():
    buffer = rm.Buffer(capacity=9, item="group")
    with pytest.raises(rm.InvalidInput, match="item: group"):
        Collector("tests.collect.grid:factory", workers=1, max_episode_steps=9, buffer=buffer)
    with pytest.raises(rm.InvalidInput, match="item: group"):
        RecordSteps(gym.make("CartPole-v1"), buffer)


def test_a_collectors_queue_has_no_stages(buffer_on):
    with pytest.raises(rm.InvalidInput, match="would wait at its stages"):
        Collector(queue=buffer_on(1, **ROLLOUTS), workers=1, max_episode_steps=9)


def test_recorded_steps_pass_through_stages():
    buffer = rm.Buffer(capacity=99, stages=["a"], fields={"y": {"dtype": "int8", "stage": "a"}})
    with RecordSteps(gym.make("CartPole-v1"), buffer) as env:
        seen = [env.reset(seed=0)[0], *(env.step(0)[0] for _ in range(3))]
    assert buffer.update(buffer.claim("a", 9).ids, {"y": [1, 2, 3]}) == 3
    batch = only_batch(buffer)
    assert np.array_equal(batch["next_obs"], seen[1:]) and batch["y"].tolist() == [1, 2, 3]
