"""`update_priorities` with a priority for each step."""

import numpy as np
import pytest

import replaymesh as rm

SEQUENCES = {"capacity": 100, "item": "sequence", "length": 3, "stride": 3}


def write(buffer, *lengths, priorities=None):
    x = np.arange(sum(lengths))
    buffer.extend({"x": x, "terminated": np.isin(x + 1, np.cumsum(lengths))}, priorities)
    buffer.flush()
    return buffer.get(np.concatenate([batch.ids for batch in buffer.scan()]))


def priorities_of(buffer, ids):
    buffer.flush()
    return buffer.get(ids).priorities


@pytest.mark.parametrize("settings", [SEQUENCES, {"capacity": 100, "item": "episode"}])
@pytest.mark.parametrize("is_drawn", [True, False])
def test_they_are_reduced_as_at_insertion_whatever_the_padding_holds(
    any_buffer, settings, is_drawn
):
    errors = np.array([1, -4, 2, 8, 0.5, 3, 6, 7])
    buffer = any_buffer(**settings)
    batch = write(buffer, 4, 1, 3, priorities=errors)
    batch = buffer.sample(20) if is_drawn else batch
    buffer.update_priorities(batch.ids, 100)
    padded = batch.padded() if settings["item"] == "episode" else batch
    buffer.update_priorities(batch.ids, np.where(padded.mask, errors[padded["x"]], np.nan))
    assert priorities_of(buffer, batch.ids) == pytest.approx(batch.priorities)


def test_episodes_also_take_them_end_to_end(any_buffer):
    buffer = any_buffer(capacity=100, item="episode")
    batch = write(buffer, 3, 1)
    buffer.update_priorities(batch.ids, batch["x"][:, None] * 1.0)
    assert sorted(priorities_of(buffer, batch.ids)) == pytest.approx([0.9 * 2 + 0.1 * 1, 3])


@pytest.mark.parametrize(
    ("priorities", "cause"),
    [
        (np.ones((2, 2)), r"or \[2, 3\] with one for each step, got \[2, 2\]"),
        (np.ones((3, 2)), r"or \[2, 3\] with one for each step, got \[3, 2\]"),
        (np.ones((2, 3, 2)), r"got \[2, 3, 2\]"),
        ([[5, 5, 5], [5, np.nan, 5]], "nan"),
    ],
)
def test_a_refused_call_changes_nothing(any_buffer, priorities, cause):
    buffer = any_buffer(**SEQUENCES)
    batch = write(buffer, 6)
    with pytest.raises(rm.InvalidInput, match=f"(?i){cause}"):
        buffer.update_priorities(batch.ids, priorities)
    assert priorities_of(buffer, batch.ids).tolist() == [1, 1]


def test_a_mix_reduces_them_over_each_tables_mask(any_buffer):
    short, full = any_buffer(**SEQUENCES), any_buffer(**SEQUENCES)
    ids = write(short, 1).ids, write(full, 3).ids
    mix = rm.Mix([short, full], shares=[0.5, 0.5])
    mix.update_priorities(mix.sample(4).ids, np.tile([1.0, 2, 3], (4, 1)))
    assert priorities_of(short, ids[0]) == pytest.approx([1])
    assert priorities_of(full, ids[1]) == pytest.approx([2.9])
