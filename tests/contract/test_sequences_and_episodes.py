"""Items of several steps: windows, padding, lambda-returns and whole episodes."""

import numpy as np
import pytest

import replaymesh as rm
from tests.contract.helpers import assert_times_out, column, in_thread, only_batch, still_waiting

ROLLOUTS = {"item": "sequence", "length": 4, "boundary": "drop", "td_lambda": 1, "gamma": 1}


def episode(length, first=0, terminated=True, **constants):
    steps = {"s": first + np.arange(length), "terminated": np.zeros(length, bool)}
    steps["terminated"][-1] = terminated
    return steps | {name: np.array([value] * length) for name, value in constants.items()}


@pytest.mark.parametrize(("terminated", "returns"), [(False, [2, 1, 0, -1]), (True, [4, 3, 2, 1])])
def test_a_window_comes_with_its_lambda_returns(new_buffer, terminated, returns):
    buffer = new_buffer(capacity=1, **ROLLOUTS)
    buffer.extend(episode(6, terminated=terminated, reward=1, value=-1))
    batch = buffer.sample(2)
    assert batch["s"].tolist() == [[2, 3, 4, 5]] * 2
    assert batch["lambda_return"].tolist() == [returns] * 2
    assert batch.mask.all()


def test_six_steps_hold_three_windows_of_four(new_buffer):
    buffer = new_buffer(capacity=10, **ROLLOUTS)
    buffer.extend(episode(6, reward=1, value=-1))
    assert column(buffer, "s") == [[0, 1, 2, 3], [1, 2, 3, 4], [2, 3, 4, 5]]


def test_a_short_episode_gives_no_window(new_buffer):
    buffer = new_buffer(capacity=10, **ROLLOUTS)
    buffer.extend(episode(3, reward=1, value=-1))
    assert_times_out("an item needs 4 steps", buffer.sample, 1)

    waiting = in_thread(buffer.sample, 1, timeout=None)
    assert still_waiting(waiting)
    buffer.close()
    assert isinstance(waiting.exception(30), rm.Closed)


def test_a_short_episode_is_padded_with_zeros(new_buffer):
    buffer = new_buffer(capacity=10, **ROLLOUTS | {"boundary": "pad"})
    buffer.extend(episode(3, reward=1, value=-1))
    batch = buffer.sample(1)
    assert batch["s"].tolist() == [[0, 1, 2, 0]]
    assert batch["lambda_return"].tolist() == [[3, 2, 1, 0]]
    assert batch.mask.tolist() == [[True, True, True, False]]


def test_the_time_axis_comes_before_a_fields_own_and_its_stack(new_buffer):
    fields = {"frame": {"stack": 3}, "hidden": {"at": "first"}}
    buffer = new_buffer(capacity=10, item="sequence", length=4, fields=fields)
    square = np.ones((2, 2), np.float32)
    buffer.extend(episode(4, state=square, frame=square) | {"hidden": np.arange(8).reshape(4, 2)})
    batch = buffer.sample(5)
    assert (batch["state"].shape, batch["state"].dtype) == ((5, 4, 2, 2), np.float32)
    assert batch["frame"].shape == (5, 4, 3, 2, 2)
    assert batch["hidden"].tolist() == [[0, 1]] * 5


@pytest.mark.parametrize(
    ("stride", "boundary", "windows"),
    [
        (1, "pad", [[1, 2, 3], [2, 3, 4], [11, 12, 0]]),
        (2, "pad", [[1, 2, 3], [3, 4, 0], [11, 12, 0]]),
        (3, "pad", [[1, 2, 3], [4, 0, 0], [11, 12, 0]]),
        (2, "drop", [[1, 2, 3]]),
        (1, "cross", [[1, 2, 3], [2, 3, 4], [3, 4, 11], [4, 11, 12]]),
        (3, "cross", [[1, 2, 3], [4, 11, 12]]),
    ],
)
def test_windows_at_an_episodes_end(new_buffer, stride, boundary, windows):
    buffer = new_buffer(capacity=10, item="sequence", length=3, stride=stride, boundary=boundary)
    buffer.extend(episode(4, first=1))
    buffer.extend(episode(2, first=11))
    assert column(buffer, "s") == windows


def test_a_lambda_return_mixes_returns_and_values_and_ends_on_next_value(new_buffer):
    buffer = new_buffer(capacity=10, item="sequence", length=3, td_lambda=0.5, gamma=0.5)
    buffer.extend({"reward": [1, 2, 3], "value": [10, 20, 30], "next_value": [20, 30, 40]})
    assert column(buffer, "lambda_return") == [[1 + (15.25 + 20) / 4, 2 + (23 + 30) / 4, 23]]


def test_no_lambda_return_crosses_an_episodes_end(new_buffer):
    buffer = new_buffer(capacity=10, **ROLLOUTS | {"boundary": "cross"})
    truncated = [False, True, False, False]
    buffer.extend({"reward": [1] * 4, "value": [10, 20, 30, 40], "truncated": truncated})
    assert column(buffer, "lambda_return") == [[21, 20, 41, 40]]


@pytest.mark.parametrize("settings", [{"item": "episode"}, {"item": "sequence", "length": 5}])
def test_an_items_priority_mixes_the_largest_and_the_mean(new_buffer, settings):
    buffer = new_buffer(capacity=10, td_lambda=1, gamma=1, default_priority="advantage", **settings)
    buffer.extend(episode(3, reward=1, value=0.5), priorities=[1, -10, 4])
    buffer.extend(episode(3, reward=1, value=0.5))
    expected = [0.9 * 10 + 0.1 * 5, 0.9 * 2.5 + 0.1 * 1.5]
    assert only_batch(buffer).priorities == pytest.approx(expected)


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ({"reward": 1}, "value"),
        ({"value": 1}, "reward"),
        ({"reward": 1, "value": 1, "lambda_return": 1}, "lambda_return"),
        ({"reward": [1, 2], "value": 1}, "same shape"),
    ],
)
def test_lambda_returns_say_what_they_need(step, cause):
    with pytest.raises(rm.InvalidInput, match=cause):
        rm.Buffer(capacity=10, **ROLLOUTS).add(step)


def test_episodes_come_end_to_end_or_padded(new_buffer):
    buffer = new_buffer(capacity=10, item="episode", fields={"tokens": {"ragged": True}})
    buffer.extend(episode(3, first=1) | {"word": ["a", "b", "c"], "tokens": [[1], [], [2, 3]]})
    buffer.extend(episode(1, first=7) | {"word": ["d"], "tokens": [[4]]})
    batch = only_batch(buffer)
    assert (len(batch), batch.lengths.tolist(), batch["s"].tolist()) == (2, [3, 1], [1, 2, 3, 7])
    assert [row.tolist() for row in batch["tokens"]] == [[1], [], [2, 3], [4]]

    padded = batch.padded()
    assert padded["s"].tolist() == [[1, 2, 3], [7, 0, 0]]
    assert padded["word"].tolist() == [["a", "b", "c"], ["d", "", ""]]
    assert padded["tokens"].lengths.tolist() == [1, 0, 2, 1, 0, 0]
    assert padded.mask.tolist() == [[True] * 3, [True, False, False]]


def test_no_episodes_can_be_padded_too(new_buffer):
    buffer = new_buffer(capacity=10, item="episode")
    buffer.extend(episode(1) | {"word": ["a"]})
    padded = buffer.get([]).padded()
    assert padded["s"].shape == padded["word"].shape == padded.mask.shape == (0, 0)


def test_an_episode_table_never_shows_half_an_episode(new_buffer):
    buffer = new_buffer(capacity=10, item="episode")
    with pytest.warns(rm.DataWarning, match="last 1 step of"), buffer.writer() as writer:
        writer.extend({"s": [1, 2], "truncated": [False, False]})
        writer.flush()
        assert len(buffer) == 0
        writer.end_episode()
        writer.end_episode()
        writer.extend({"s": [3], "truncated": [False]})
    assert (column(buffer, "s"), column(buffer, "truncated")) == ([1, 2], [False, True])


def test_closing_a_writer_pads_its_open_sequence(new_buffer):
    buffer = new_buffer(capacity=10, item="sequence", length=3)
    with buffer.writer() as writer:
        writer.extend({"s": [1, 2], "truncated": [False, False]})
    assert column(buffer, "truncated") == [[False, True, False]]


def test_overlapping_windows_share_their_steps(new_buffer):
    buffer = new_buffer(capacity=100_000, item="sequence", length=40)
    frames = np.random.default_rng(0).random((2000, 100), np.float32)
    buffer.extend({"obs": frames})
    assert len(buffer) == 1961
    assert buffer.stats().bytes < 2 * frames.nbytes


def test_a_long_episode_comes_back_whole(any_buffer):
    buffer = any_buffer(capacity=3, item="episode")
    steps = episode(30_000) | {"obs": np.random.default_rng(0).random((30_000, 70), np.float32)}
    buffer.extend(steps)
    assert (buffer.sample(1)["obs"] == steps["obs"]).all()


@pytest.mark.parametrize(
    ("stride", "expected"),
    [(1, [[1, 2, 3], [2, 3, 4], [3, 4], [4], [5]]), (2, [[1, 2, 3], [3, 4], [5]])],
)
def test_with_overhang_sequences_start_up_to_the_last_step(new_buffer, stride, expected):
    buffer = new_buffer(capacity=9, item="sequence", length=3, stride=stride, boundary="overhang")
    buffer.extend({"x": [1, 2, 3, 4, 5], "terminated": [False, False, False, True, True]})
    (batch,) = buffer.scan()
    assert batch["x"].tolist() == [row + [0] * (3 - len(row)) for row in expected]
    assert batch.lengths.tolist() == batch.mask.sum(1).tolist() == list(map(len, expected))
