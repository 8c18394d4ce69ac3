"""Easy mistakes in a program's first lines get a warning or a clear refusal."""

import multiprocessing
import pickle
import warnings

import numpy as np
import pytest

import replaymesh as rm

pytestmark = pytest.mark.filterwarnings("error::replaymesh.DataWarning")


def write_twice(buffer, pipe):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", rm.DataWarning)
        buffer.sample(1)
        after_reading = len(caught)
        buffer.add({"x": 1})
        buffer.writer().close()
    pipe.send((after_reading, [str(each.message) for each in caught], len(buffer)))


def test_a_copy_in_a_spawned_process_warns_at_its_first_write():
    buffer, context = rm.Buffer(capacity=10), multiprocessing.get_context("spawn")
    buffer.add({"x": 0})
    ours, theirs = context.Pipe()
    process = context.Process(target=write_twice, args=(buffer, theirs))
    process.start()
    theirs.close()
    after_reading, [message], size = ours.recv()
    process.join()
    assert (after_reading, size, len(buffer)) == (0, 2, 1)
    assert "spawned process" in message and "rm.serve and rm.connect" in message
    copy = pickle.loads(pickle.dumps(buffer))
    copy.add({"x": 1})
    assert len(copy) == 2


ROWS = np.arange(6.0).reshape(3, 2)


@pytest.mark.parametrize(
    ("call", "obs", "next_obs"),
    [
        ("add", ROWS, ROWS),
        ("add", ROWS[0], ROWS[0]),
        ("add", {"image": ROWS, "lives": 3}, {"image": ROWS[:], "lives": 2}),
        ("extend", list(ROWS), list(ROWS)),
    ],
)
def test_one_array_as_obs_and_next_obs_warns_before_it_is_stored(call, obs, next_obs):
    buffer = rm.Buffer(capacity=10)
    with pytest.raises(rm.DataWarning, match=r"'obs.*' and 'next_obs.*' are the same array"):
        getattr(buffer, call)({"obs": obs, "next_obs": next_obs})
    assert len(buffer) == 0


def test_a_later_writer_warns_of_one_array_too():
    buffer = rm.Buffer(capacity=10)
    buffer.add({"obs": ROWS, "next_obs": ROWS.copy()})
    with pytest.raises(rm.DataWarning, match="the same array"):
        buffer.writer().add({"obs": ROWS, "next_obs": ROWS})


@pytest.mark.parametrize(
    ("call", "step"),
    [
        ("add", {"obs": 1, "next_obs": 1}),
        ("add", {"obs": ROWS[0], "next_obs": ROWS[1], "goal": ROWS, "next_goal": ROWS}),
        ("extend", {"obs": ROWS[:-1], "next_obs": ROWS[1:]}),
    ],
)
def test_numbers_constants_and_shifted_views_do_not_warn(call, step):
    buffer = rm.Buffer(capacity=10)
    getattr(buffer, call)(step)
    assert len(buffer) > 0


def test_add_refuses_a_first_group_that_has_only_shared_fields():
    fields = {
        "prompt": {"dtype": "int32", "ragged": True, "shared": True},
        "reward": {"dtype": "float32", "stage": "score"},
    }
    buffer = rm.Buffer(capacity=10, item="group", stages=["score"], fields=fields)
    with pytest.raises(rm.InvalidInput, match="needs a field that is not shared"):
        buffer.add({"prompt": [1, 2, 3]})
    buffer.extend({"prompt": [1, 2, 3], "n": np.arange(8)})
    buffer.add({"prompt": [4], "n": 0})
    assert len(buffer) == 2


@pytest.mark.parametrize("settings", [{"fields": {"rewad": {}}}, {"roles": {"reward": "rewad"}}])
def test_no_period_follows_a_question(settings):
    with pytest.raises(rm.InvalidInput, match=r"did you mean 'reward'\? If only"):
        rm.Buffer(capacity=10, **settings).add({"reward": 1.0})


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    "name", ["capacity", "alpha", "min_size", "samples_per_insert", "sampler", "stages", "roles"]
)
def test_a_setting_that_is_too_long_to_print_is_refused(name, sign):
    with pytest.raises(rm.InvalidInput, match="too long to print"):
        rm.Buffer(**{"capacity": 10, name: sign * 10**5000})
