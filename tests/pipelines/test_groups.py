"""`item: group` and shared fields."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import replaymesh as rm
from tests.contract.helpers import column, only_batch, told

SHARED = {"prompt": {"shared": True, "ragged": True}, "task": {"shared": True}}


def groups(new, **settings):
    return new(**{"item": "group", "capacity": 1000, "sampler": "fifo"} | settings)


def test_each_call_is_one_group_whatever_its_flags_say(any_buffer):
    buffer = groups(any_buffer)
    flags = {"truncated": [False, True, False], "done": [2, 0, 1], "terminated": [True] * 3}
    with told():
        buffer.extend({"x": [1, 2, 3], "next_x": [7, 8, 9]} | flags)
        buffer.add({"x": 4, "next_x": 0, "truncated": False, "done": 0, "terminated": False})
    batch = buffer.sample(2)
    assert (batch.lengths.tolist(), batch["x"].tolist()) == ([3, 1], [1, 2, 3, 4])
    assert batch["next_x"].tolist() == [7, 8, 9, 0]
    assert (batch["truncated"].tolist(), batch["done"].tolist()) == ([0, 1, 0, 0], [2, 0, 1, 0])


def test_a_shared_field_comes_back_once_for_each_group(any_buffer):
    buffer = groups(any_buffer, fields=SHARED | {"meta": {"shared": True}})
    for number, rows in [(1, 3), (2, 2)]:
        meta = {"name": f"task {number}", "box": np.full(2, number)}
        buffer.extend({"prompt": [number] * 3, "task": number, "meta": meta, "n": np.arange(rows)})
        buffer.flush()
    batch = buffer.sample(2)
    assert [row.tolist() for row in batch["prompt"]] == [[1, 1, 1], [2, 2, 2]]
    assert batch["meta"]["name"].tolist() == ["task 1", "task 2"]
    padded = pickle.loads(pickle.dumps(batch)).padded()
    assert (padded["task"].tolist(), padded["meta"]["box"].tolist()) == ([1, 2], [[1, 1], [2, 2]])
    assert padded["n"].tolist() == [[0, 1, 2], [0, 1, 0]]
    assert sorted(task for steps in buffer.steps() for task in steps["task"]) == [1, 1, 1, 2, 2]


def test_a_shared_value_is_stored_once(any_buffer):
    buffer = groups(any_buffer, fields=SHARED)
    for number in range(20):
        buffer.extend({"prompt": np.full(10_000, number, np.int32), "task": 0, "n": np.arange(16)})
    assert buffer.stats().bytes < 1.2 * 20 * 40_000


def test_a_vector_writer_makes_a_group_for_each_environment(new_buffer):
    buffer = groups(new_buffer, fields=SHARED)
    with buffer.writer(num_envs=2) as writer:
        prompts = rm.Ragged(np.array([1, 2, 2]), [1, 2])
        steps = {"prompt": prompts, "task": [5, 6], "n": [[0, 10], [1, 11], [2, 12]]}
        writer.extend(steps, mask=[[True, True], [True, True], [True, False]])
    batch = only_batch(buffer)
    assert (batch["n"].tolist(), batch["task"].tolist()) == ([0, 1, 2, 10, 11], [5, 6])
    assert batch["prompt"].lengths.tolist() == [1, 2]


def test_threads_that_share_a_writer_never_mix_their_groups(any_buffer):
    buffer = groups(any_buffer)
    with buffer.writer() as writer, ThreadPoolExecutor(8) as threads:
        calls = ({"x": np.full((1 + n % 5, 9000), n, np.int16)} for n in range(200))
        list(threads.map(writer.extend, calls))
    batch = buffer.sample(200)
    firsts = batch["x"][np.cumsum(batch.lengths) - 1, 0]
    assert sorted(firsts) == list(range(200)) and (batch.lengths == 1 + firsts % 5).all()
    assert (batch["x"] == firsts.repeat(batch.lengths)[:, None]).all()


def test_a_group_is_evicted_whole(new_buffer):
    buffer = groups(new_buffer, capacity=2)
    for number in range(3):
        buffer.extend({"x": [number] * 2})
    assert column(buffer, "x") == [1, 1, 2, 2]


@pytest.mark.parametrize(
    ("group", "cause"),
    [
        ({"prompt": [1], "task": 1}, "needs a field that is not shared"),
        ({"prompt": [1], "task": 1, "n": []}, "at least one row"),
        ({"prompt": [1], "task": [1, 2], "n": [0, 1]}, "'task'"),
        ({"prompt": [1], "n": [0, 1]}, "'task' is missing"),
    ],
)
def test_a_bad_group_is_refused_whole(group, cause):
    buffer = groups(rm.Buffer, fields=SHARED)
    buffer.extend({"prompt": [1], "task": 1, "n": [0]})
    with pytest.raises(rm.InvalidInput, match=cause):
        buffer.extend(group)
    assert column(buffer, "n") == [0]


STAGE = {"stages": ["a"], "fields": {"x": {"stage": "a", "dtype": "int8"}}}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"fields": {"x": {"shared": True}}}, "shared field needs item: group"),
        ({"item": "group", "td_lambda": 1}, "tdLambda"),
        ({"item": "group", "n_step": 2}, "nStep"),
        ({"item": "group", "fields": {"x": {"stack": 2}}}, "need episodes"),
        ({"item": "group", "roles": {"done": "x"}}, "need episodes"),
        ({"item": "group", "fields": {"x": {"shared": True, "mutable": True}}}, "mutable"),
        ({"max_attempts": 2}, "maxAttempts needs stages"),
        (STAGE | {"item": "episode"}, "stages need item"),
        (STAGE | {"spill": True}, "spill"),
        (STAGE | {"stages": "a"}, "must be a list"),
        (STAGE | {"stages": ["a", "a"]}, "twice"),
        (STAGE | {"stages": ["a", "b"]}, "stage 'b' has no field"),
        (STAGE | {"stages": ["a b"]}, "must match"),
        (STAGE | {"stages": ["aa"]}, "unknown stage 'a': did you mean 'aa'"),
        (STAGE | {"fields": {"x": {"stage": "a"}}}, "declare its dtype"),
    ],
)
def test_settings_that_make_no_sense_are_refused(settings, cause):
    with pytest.raises(rm.InvalidInput, match=cause):
        rm.Table(capacity=9, **settings)


@pytest.mark.parametrize(
    ("field", "repeated", "once"),
    [
        ({}, [1, 1], [1, 2]),
        ({}, ["why?", "why?"], "why?"),
        ({"ragged": True}, np.array([[1, 2], [1, 2]]), [7, 7]),
    ],
)
def test_a_shared_value_that_is_given_for_each_row_does_not_decide_the_shape(field, repeated, once):
    buffer = rm.Buffer(capacity=9, item="group", fields={"prompt": {"shared": True} | field})
    with pytest.raises(rm.InvalidInput, match=r"'prompt' is shared.* 2 rows: give it once"):
        buffer.extend({"prompt": repeated, "n": [0, 1]})
    buffer.extend({"prompt": once, "n": [0, 1]})
    assert np.array_equal(buffer.sample(1)["prompt"][0], once)
