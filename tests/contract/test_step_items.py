"""Step items: `next_` fields, n-step returns, stacks, and the ends of episodes."""

import numpy as np
import pytest

import replaymesh as rm
from tests.contract.helpers import column, only_batch


def transition(obs, reward=0.0, terminated=False, truncated=False):
    flags = {"terminated": terminated, "truncated": truncated}
    return {"obs": obs, "next_obs": obs + 1, "reward": reward, **flags}


def test_the_length_grows_to_the_capacity(any_buffer):
    buffer = any_buffer(capacity=15)
    for count in range(1, 25):
        buffer.add({"x": count})
        assert len(buffer) == min(15, count)


def test_the_length_grows_by_the_number_of_environments(any_buffer):
    buffer = any_buffer(capacity=15)
    with buffer.writer(num_envs=3) as writer:
        for count in range(1, 10):
            writer.add({"x": np.arange(3)})
            writer.flush()
            assert len(buffer) == min(15, 3 * count)


def test_a_final_observation_is_not_the_next_episodes_first(new_buffer):
    buffer = new_buffer(capacity=10)
    for step in (transition(0), transition(1, truncated=True), transition(100)):
        buffer.add(step)
    assert column(buffer, "obs") == [0, 1, 100]
    assert column(buffer, "next_obs") == [1, 2, 101]


def test_a_next_field_comes_back_as_written_where_the_following_step_disagrees(new_buffer):
    buffer = new_buffer(capacity=10)
    buffer.extend({"obs": [0.0, 1.0, 0.0, 9.0], "next_obs": [1.0, -0.0, 5.0, np.nan]})
    written = np.array([1, -0.0, 5, np.nan], np.float32)
    assert only_batch(buffer)["next_obs"].tobytes() == written.tobytes()


def test_a_next_field_takes_room_only_where_it_differs(new_buffer):
    frames = np.random.default_rng(0).random((1001, 100), np.float32)
    chained, unrelated = new_buffer(capacity=100_000), new_buffer(capacity=100_000)
    chained.extend({"obs": frames[:-1], "next_obs": frames[1:]})
    unrelated.extend({"obs": frames[:-1], "next_obs": -frames[1:]})
    assert chained.stats().bytes < 1.3 * frames.nbytes
    assert unrelated.stats().bytes > 2 * frames[1:].nbytes


def test_a_next_field_needs_no_twin_of_its_own_type(new_buffer):
    buffer = new_buffer(capacity=10, n_step=2)
    buffer.extend({"a": [1, 2], "next_a": [0.5, 1.5], "next_b": [3, 4], "reward": [1, 1]})
    batch = only_batch(buffer)
    assert (batch["a"][0], batch["next_a"][0], batch["next_b"][0]) == (1, 1.5, 4)


@pytest.mark.parametrize(
    ("end", "discounts"), [("terminated", [0, 0, 0]), ("truncated", [0.125, 0.25, 0.5])]
)
def test_n_step_returns_stop_at_the_episodes_end(new_buffer, end, discounts):
    buffer = new_buffer(capacity=10, n_step=3, gamma=0.5)
    for step in (transition(0, 1), transition(1, 2), transition(2, 3, **{end: True})):
        buffer.add(step)
    buffer.add(transition(100, 1000))
    batch = only_batch(buffer)
    assert batch["reward"].tolist() == [2.75, 3.5, 3]
    assert batch["discount"].tolist() == discounts
    assert batch["obs"].tolist() == [0, 1, 2]
    assert batch["next_obs"].tolist() == [3, 3, 3]
    assert batch[end].all()


def test_an_n_step_item_exists_once_its_last_step_is_written(new_buffer):
    buffer = new_buffer(capacity=10, n_step=3)
    sizes = []
    for obs in range(5):
        buffer.add(transition(obs))
        buffer.flush()
        sizes.append(len(buffer))
    assert sizes == [0, 0, 1, 2, 3]


def test_one_step_returns_have_a_discount_and_plain_steps_have_none(new_buffer):
    one_step, plain = new_buffer(capacity=10, n_step=1, gamma=0.5), new_buffer(capacity=10)
    for buffer in (one_step, plain):
        buffer.add(transition(0))
    assert column(one_step, "discount") == [0.5]
    assert "discount" not in only_batch(plain).data


def test_vector_rewards_are_summed_element_by_element(new_buffer):
    buffer = new_buffer(capacity=10, n_step=2, gamma=0.5)
    buffer.add(transition(0, np.array([1, 10])))
    buffer.add(transition(1, np.array([2, 20])))
    assert column(buffer, "reward") == [[2, 20]]
    assert column(buffer, "discount") == [0.25]


@pytest.mark.parametrize("done", [[False, True], [0, 1], [0.0, 1.0]])
def test_done_counts_as_terminated(new_buffer, done):
    buffer = new_buffer(capacity=10, n_step=3)
    buffer.extend({"obs": [0, 1], "next_obs": [1, 2], "reward": [0, 0], "done": done})
    assert column(buffer, "discount") == [0, 0]
    assert column(buffer, "done") == [1, 1]


def test_done_means_nothing_beside_an_end_flag(new_buffer):
    buffer = new_buffer(capacity=10, n_step=1, gamma=0.5)
    buffer.add(transition(0, truncated=True) | {"done": True})
    assert column(buffer, "discount") == [0.5]


@pytest.mark.filterwarnings("ignore:field 'info.terminated' marks the end")
def test_reserved_names_count_only_at_the_top(new_buffer):
    buffer = new_buffer(capacity=10, n_step=2, gamma=1)
    inner = {"terminated": 7, "reward": 5, "discount": 3, "next_obs": 2}
    for obs in range(2):
        buffer.add(transition(obs, 1) | {"info": {k: v + obs for k, v in inner.items()}})
    batch = only_batch(buffer)
    assert {key: value.tolist() for key, value in batch["info"].items()} == {
        key: [value] for key, value in inner.items()
    }
    assert batch["info"]["reward"].dtype == np.int64


def test_end_flags_are_always_bool(new_buffer):
    buffer = new_buffer(capacity=10)
    buffer.add({"terminated": 1, "truncated": np.float32(0)})
    batch = only_batch(buffer)
    assert batch["terminated"].dtype == batch["truncated"].dtype == bool
    with pytest.raises(rm.InvalidInput, match="terminated"):
        buffer.add({"terminated": 2, "truncated": 0})


@pytest.mark.parametrize("ends", ["end_episode", "close"])
def test_ending_an_episode_truncates_only_the_items_that_were_waiting(new_buffer, ends):
    buffer = new_buffer(capacity=10, n_step=2, gamma=0.5)
    writer = buffer.writer()
    for obs in range(3):
        writer.add(transition(obs, 1))
    getattr(writer, ends)()
    writer.close()
    assert column(buffer, "truncated") == [False, False, True]
    assert column(buffer, "reward") == [1.5, 1.5, 1]
    assert column(buffer, "discount") == [0.25, 0.25, 0.5]


def test_a_stack_repeats_the_episodes_first_frame(new_buffer):
    buffer = new_buffer(capacity=10, fields={"obs": {"stack": 4}})
    for obs in (1, 2, 3, 4):
        buffer.add(transition(obs))
    assert column(buffer, "obs") == [[1, 1, 1, 1], [1, 1, 1, 2], [1, 1, 2, 3], [1, 2, 3, 4]]
    assert column(buffer, "next_obs") == [[1, 1, 1, 2], [1, 1, 2, 3], [1, 2, 3, 4], [2, 3, 4, 5]]


def test_no_stack_mixes_two_episodes(new_buffer):
    buffer = new_buffer(capacity=10, fields={"obs": {"stack": 2}})
    for step in (transition(1), transition(2, truncated=True), transition(7), transition(8)):
        buffer.add(step)
    assert column(buffer, "obs") == [[1, 1], [1, 2], [7, 7], [7, 8]]
    assert column(buffer, "next_obs") == [[1, 2], [2, 3], [7, 8], [8, 9]]


def test_a_stack_of_one_still_adds_its_axis(new_buffer):
    buffer = new_buffer(capacity=10, fields={"obs": {"stack": 1}})
    buffer.add(transition(np.zeros(3)))
    batch = only_batch(buffer)
    assert batch["obs"].shape == batch["next_obs"].shape == (1, 1, 3)


def test_a_stack_outlives_the_items_of_its_earlier_frames(any_buffer):
    buffer = any_buffer(capacity=6, n_step=2, fields={"obs": {"stack": 3}})
    for obs in range(200):
        buffer.add(transition(obs))
    batch = buffer.sample(50)
    newest = batch["obs"][:, -1:]
    assert (batch["obs"] == newest + np.arange(-2, 1)).all()
    assert (batch["next_obs"] == batch["obs"] + 2).all()


def test_a_stack_declared_on_a_dict_applies_to_all_that_is_in_it(new_buffer):
    buffer = new_buffer(capacity=10, fields={"obs": {"stack": 2}})
    buffer.extend({"obs": {"a": [1, 2], "b": ([3, 4],)}, "next_obs": {"a": [2, 0], "b": ([4, 0],)}})
    batch = only_batch(buffer)
    assert batch["obs"]["a"].tolist() == [[1, 1], [1, 2]]
    assert batch["next_obs"]["b"][0].tolist() == [[3, 4], [4, 0]]


def test_environments_are_separate_streams_and_a_mask_skips_steps(new_buffer):
    buffer = new_buffer(capacity=10, fields={"obs": {"stack": 2}})
    with buffer.writer(num_envs=2) as writer:
        writer.add({"obs": [1, 10]})
        writer.add({"obs": [2, -1]}, priority=[1, np.nan], mask=[True, False])
        writer.extend({"obs": [[3, 20]]})
    assert column(buffer, "obs") == [[1, 1], [10, 10], [1, 2], [2, 3], [10, 20]]


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ({"obs": 0, "next_obs": 1}, "reward"),
        ({"obs": 0, "reward": 1}, "next_"),
        (transition(0) | {"discount": 0.9}, "'discount' is one that this table generates"),
        (transition(0) | {"reward": "good"}, "reward"),
        (transition(0) | {"terminated": [True, False]}, "terminated"),
        (transition(0) | {"policy_version": 1.5}, "policy_version"),
    ],
)
def test_a_first_step_that_does_not_suit_the_table_settles_nothing(new_buffer, step, cause):
    buffer = new_buffer(capacity=10, n_step=1)
    with pytest.raises(rm.InvalidInput, match=cause):
        buffer.add(step)
    buffer.add({"state": 0.5, "next_state": 1.5, "reward": 1})
    assert column(buffer, "next_state") == [1.5]
