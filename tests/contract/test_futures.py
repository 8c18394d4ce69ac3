"""`future: true`, for hindsight goals."""

import collections

import numpy as np
import pytest

import replaymesh as rm
from tests.contract.helpers import assert_frequencies, column, only_batch, told

GOAL = {"goal": {"future": True}}


def episodes(*lengths, first=0):
    """The goal counts the steps, and `left` is how many follow in the episode."""
    goal = first + np.arange(sum(lengths))
    left = np.concatenate([np.arange(length)[::-1] for length in lengths])
    return {"goal": goal, "next_goal": goal + 1, "left": left, "terminated": left == 0}


def assert_uniform(batch, length):
    """Over all pairs of a step and a future step in episodes of this length."""
    left, ahead = batch["left"], batch["future_steps"]
    assert (batch["future_goal"] == batch["goal"] + ahead + 1).all()
    counts = np.bincount(left * length + ahead, minlength=length**2).reshape(length, length)
    chances = np.tri(length) / np.arange(1, length + 1)[:, None]
    assert_frequencies(counts.ravel(), chances.ravel())


def test_the_future_step_is_uniform_over_the_rest_of_the_episode(any_buffer):
    buffer = any_buffer(capacity=1000, fields=GOAL)
    buffer.extend(episodes(*[7] * 60))
    batch = buffer.sample(100_000)
    assert batch["future_steps"].dtype == np.int64
    assert_uniform(batch, 7)


def test_it_is_uniform_too_where_next_values_are_not_those_of_the_following_step(any_buffer):
    buffer, steps = any_buffer(capacity=1000, fields=GOAL), episodes(*[7] * 10)
    steps["other"] = np.zeros(70)
    steps["next_other"] = np.isin(steps["left"], [2, 3, 5]) * 1.0
    buffer.extend(steps)
    assert_uniform(buffer.sample(100_000), 7)


def test_every_step_is_as_likely_however_long_its_episode_is(any_buffer):
    buffer = any_buffer(capacity=1000, fields=GOAL)
    buffer.extend(episodes(5, 100, 5, 100))
    batch = buffer.sample(100_000)
    assert_frequencies(np.bincount(batch["goal"]), np.ones(210))
    assert (batch["future_steps"] <= batch["left"]).all()


def test_each_draw_and_each_row_has_a_future_of_its_own(any_buffer):
    buffer = any_buffer(capacity=1000, fields=GOAL)
    buffer.extend(episodes(200), np.arange(200) == 0)
    buffer.configure(epsilon=0)
    first, second = (batch["future_steps"] for batch in map(buffer.sample, [50, 50]))
    assert len(set(first)) > 25 and (first != second).mean() > 0.8


def test_the_rest_of_an_episode_stays_while_an_item_needs_it(any_buffer):
    buffer = any_buffer(capacity=10_000, fields=GOAL)
    buffer.extend(episodes(*[50] * 40))
    for batch in list(buffer.scan()):
        buffer.delete(batch.ids[batch["left"] != 49])
    batch = buffer.sample(20_000)
    assert (batch["future_goal"] == batch["goal"] + batch["future_steps"] + 1).all()
    assert_frequencies(np.bincount(batch["future_steps"]), np.ones(50))


def test_items_exist_once_their_episode_has_ended(new_buffer):
    buffer = new_buffer(capacity=100, fields=GOAL)
    buffer.extend({"goal": [0, 1, 2], "next_goal": [1, 2, 3], "truncated": [False] * 3})
    assert len(buffer) == 0
    with pytest.raises(rm.Timeout, match="episode"):
        buffer.sample(1, timeout=0.5)
    buffer.end_episode()
    assert column(buffer, "truncated") == [False, False, True]


def test_closing_a_writer_ends_its_episodes(any_buffer):
    buffer = any_buffer(capacity=100, fields=GOAL)
    with told(), buffer.writer(num_envs=2) as writer:
        writer.add({"goal": [0, 10], "next_goal": [1, 11], "terminated": [False, False]})
    assert sorted(column(buffer, "future_goal")) == [1, 11]


def test_all_future_fields_show_the_same_step_whatever_their_kind(any_buffer):
    fields = {
        "obs": {"future": True},
        "obs.tokens": {"ragged": True, "dtype": "int32"},
        "obs.camera": {"compress": "jpeg"},
    }
    buffer = any_buffer(capacity=100, fields=fields)

    def obs(t):
        return {
            "t": t,
            "frame": np.full((40, 40), t, np.uint8),
            "camera": np.full((16, 16, 3), t * 20, np.uint8),
            "tokens": np.arange(t, dtype=np.int32),
            "name": f"step {t}",
        }

    for t in range(9):
        buffer.add({"obs": obs(t), "next_obs": obs(t + 1), "terminated": t == 8})
    batch = buffer.sample(200)
    future, t = batch["future_obs"], batch["obs"]["t"] + batch["future_steps"] + 1
    assert future["t"].tolist() == future["tokens"].lengths.tolist() == t.tolist()
    assert (future["frame"] == t[:, None, None]).all()
    assert np.abs(future["camera"] - 20 * t[:, None, None, None]).max() <= 2
    assert future["name"].tolist() == [f"step {each}" for each in t]


def test_a_future_field_keeps_its_container(any_buffer):
    Obs = collections.namedtuple("Obs", "position goal")
    buffer = any_buffer(capacity=9, fields={"obs.goal": {"future": True}})
    buffer.add({"obs": {"position": 0, "goal": 1}, "next_obs": {"position": 2, "goal": 3}})
    buffer.end_episode()
    assert {k: v.tolist() for k, v in only_batch(buffer)["future_obs"].items()} == {"goal": [3]}
    buffer = any_buffer(capacity=9, fields={"obs": {"future": True}})
    buffer.add({"obs": Obs(0, 1), "next_obs": Obs(2, 3), "terminated": True})
    assert only_batch(buffer)["future_obs"].goal.tolist() == [3]


@pytest.mark.parametrize("names", [["future_goal"], ["future_steps", "left"], ["goal"]])
def test_some_fields_can_be_drawn_alone(any_buffer, names):
    buffer = any_buffer(capacity=100, fields=GOAL)
    buffer.extend(episodes(4))
    batch = buffer.sample(2000, fields=names)
    assert set(batch.data) == set(names)
    lowest = int(names[0] == "future_goal")
    assert set(batch[names[0]].tolist()) == set(range(lowest, lowest + 4))


def test_futures_beside_n_step_returns_and_spilled_frames(buffer_on):
    fields = GOAL | {"obs": {"future": True}}
    buffer = buffer_on(2, capacity=1000, n_step=3, gamma=1, spill=True, fields=fields)
    frames = np.random.default_rng(0).integers(256, size=(71, 2000), dtype=np.uint8)
    steps = episodes(*[7] * 10) | {"obs": frames[:-1], "next_obs": frames[1:]}
    buffer.extend(steps | {"reward": np.ones(70)})
    batch = buffer.sample(5000)
    assert_uniform(batch, 7)
    assert (batch["future_obs"] == frames[batch["future_goal"]]).all()
    assert (batch["reward"] == np.minimum(3, batch["left"] + 1)).all()


def test_steps_and_archives_have_each_step_once(any_buffer, tmp_path):
    buffer, copy = (any_buffer(capacity=1000, fields=GOAL) for _ in range(2))
    buffer.extend(episodes(*[7] * 30))
    buffer.save(tmp_path / "archive")
    copy.load(tmp_path / "archive")
    assert_uniform(copy.sample(20_000), 7)
    (steps,) = copy.steps()
    assert set(steps.data) == {"goal", "next_goal", "left", "terminated"}
    assert sorted(steps["goal"]) == list(range(210))


def test_resizes_keep_futures_and_do_not_repeat_episodes():
    steps = episodes(*[300] * 40) | {"frame": np.zeros((12_000, 500), np.uint8)}
    with rm.serve([rm.Table(capacity=100_000, fields=GOAL)]) as server, server.connect() as buffer:
        buffer.extend(steps)
        before = buffer.stats().bytes
        for shards in (3, 2):
            server.scale(shards)
            assert sorted(column(buffer, "goal")) == list(range(12_000))
            assert buffer.stats().bytes < 1.15 * before
        batch = buffer.sample(50_000, fields=["goal", "future_goal", "future_steps", "left"])
    assert (batch["future_goal"] == batch["goal"] + batch["future_steps"] + 1).all()
    shares = (batch["future_steps"] + np.random.default_rng(0).random(50_000)) / (batch["left"] + 1)
    assert_frequencies(np.bincount((shares * 10).astype(int)), np.ones(10))


@pytest.mark.parametrize(
    ("settings", "field"),
    [
        ({"item": "episode"}, {}),
        ({"item": "sequence", "length": 2}, {}),
        ({"max_times_sampled": 1}, {}),
        ({}, {"stack": 2}),
        ({}, {"mutable": True}),
    ],
)
def test_settings_that_cannot_have_futures_are_refused(settings, field):
    with pytest.raises(rm.InvalidInput, match="future"):
        rm.Table(capacity=9, fields={"goal": field | {"future": True}}, **settings)


@pytest.mark.parametrize(
    ("declared", "step", "cause"),
    [
        ("goal", {"goal": 1}, "shows its next_ value: write that"),
        ("goal", {"goal": 1, "next_goal": [1, 2]}, "next_goal|same type and shape"),
        ("goal", {"goal": 1, "next_goal": 2, "future_goal": 3}, "'future_goal' is one that"),
        ("goal", {"goal": 1, "next_goal": 2, "future_steps": 3}, "'future_steps' is one that"),
    ],
)
def test_steps_that_cannot_have_futures_are_refused(declared, step, cause):
    buffer = rm.Buffer(capacity=9, fields={declared: {"future": True}})
    with pytest.raises(rm.InvalidInput, match=cause):
        buffer.add(step)


def test_a_next_field_is_refused_when_declared_or_else_at_the_first_step():
    with pytest.raises(rm.InvalidInput, match="is a next_ field: declare future: true on 'goal'"):
        rm.Table(capacity=9, fields={"next_goal": {"future": True}})
    buffer = rm.Buffer(capacity=9, roles={"next": "next.*"}, fields={"next": {"future": True}})
    with pytest.raises(rm.InvalidInput, match="is a next_ field"):
        buffer.add({"goal": 1, "next": {"goal": 2}})
