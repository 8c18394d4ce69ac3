"""The endless iterator, prefetching, and repeatable draws."""

import itertools

import numpy as np
import psutil
import pytest

import replaymesh as rm
from tests.contract.helpers import assert_frequencies, fill, ids_by
from tests.contract.servers import PLAIN


@pytest.mark.parametrize("prefetch", [None, 0, 1, 16])
def test_batches_are_whole_and_drawn_by_mass_however_they_are_fetched(any_buffer, prefetch):
    buffer = any_buffer(capacity=3000, **PLAIN)
    masses = np.arange(1000) % 4
    fill(buffer, masses)
    batches = list(itertools.islice(buffer.batches(7, beta=1, prefetch=prefetch), 300))
    for batch in batches:
        assert len(batch["x"]) == len(batch.ids) == 7
        assert (batch.priorities == masses[batch["x"]]).all()
        assert np.allclose(batch.probabilities, batch.priorities / masses.sum())
        assert np.allclose(batch.weights, batch.priorities.min() / batch.priorities)
    assert len({batch.ids.tobytes() for batch in batches}) == 300
    assert_frequencies(np.bincount(np.concatenate([b["x"] for b in batches]) % 4), range(4))


def test_large_batches_that_are_decoded_ahead_are_right(any_buffer):
    buffer = any_buffer(capacity=300, fields={"obs": {"stack": 4}})
    frames = np.zeros((100, 84, 84), np.uint8)
    frames[:, 0, 0] = np.arange(100)
    buffer.extend({"obs": frames, "x": np.arange(100)})
    for batch in list(itertools.islice(buffer.batches(64, prefetch=3), 12)):
        times = np.maximum(0, batch["x"][:, None] + np.arange(-3, 1))
        assert (batch["obs"] == frames[times]).all()


@pytest.mark.parametrize("prefetch", [0, 4])
def test_beta_may_be_a_function_of_the_batchs_number(any_buffer, prefetch):
    buffer = any_buffer(capacity=30, **PLAIN)
    fill(buffer, [1, 2])
    batches = buffer.batches(100, beta=lambda number: np.array(number / 4), prefetch=prefetch)
    lowest = [batch.weights.min() for batch in itertools.islice(batches, 5)]
    assert lowest == pytest.approx(0.5 ** (np.arange(5) / 4))


@pytest.mark.parametrize("prefetch", [None, 0, 4])
def test_an_iterator_follows_updates_and_new_items(any_buffer, prefetch):
    buffer = any_buffer(capacity=30, **PLAIN)
    fill(buffer, [1, 1])
    batches = buffer.batches(100, prefetch=prefetch)
    assert set(next(batches)["x"]) == {0, 1}
    buffer.update_priorities([ids_by(buffer)[0]], [0])
    buffer.add({"x": 2})
    for _ in range(4 if prefetch is None else prefetch):
        next(batches)
    assert set(next(batches)["x"]) == {1, 2}


def test_an_iterator_gives_nothing_from_before_clear(any_buffer):
    buffer = any_buffer(capacity=30)
    fill(buffer, [1])
    batches = buffer.batches(1, prefetch=8)
    next(batches)
    buffer.clear()
    buffer.add({"x": 9})
    assert next(batches)["x"] == 9


def test_iterators_and_samples_do_not_get_each_others_batches(any_buffer):
    buffer = any_buffer(capacity=30)
    buffer.add({"x": 1, "y": 2})
    small, large = buffer.batches(2, fields=["x"], prefetch=4), buffer.batches(5, prefetch=4)
    for _ in range(20):
        batches = [next(small), buffer.sample(3, fields=["y"]), next(large)]
        assert [(len(b), *b.data) for b in batches] == [(2, "x"), (3, "y"), (5, "x", "y")]


def train(buffer):
    drawn = []
    for turn in range(20):
        buffer.extend({"x": 10 * turn + np.arange(10)})
        buffer.flush()
        batch = buffer.sample(4) if turn % 2 else next(buffer.batches(4, prefetch=0))
        buffer.update_priorities(batch.ids, batch["x"] % 7)
        buffer.flush()
        drawn += batch["x"].tolist()
    return drawn


@pytest.mark.parametrize(
    "settings",
    [{}, {"sampler": "uniform"}, {"remover": "uniform"}, {"max_times_sampled": 2}],
    ids=str,
)
def test_the_same_seed_and_calls_give_the_same_draws(new_buffer, settings):
    first, again, other = (train(new_buffer(capacity=50, seed=s, **settings)) for s in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("call", ["sample", "batches", "fetch", "save"])
def test_a_learners_memory_does_not_grow_with_the_batches_it_has_dropped(
    new_buffer, topic, tmp_path, call
):
    buffer, mebibyte = new_buffer(capacity=1), np.ones(2**20, np.uint8)
    buffer.add({"x": mebibyte})
    buffer.publish(topic, mebibyte)
    batches = buffer.batches(1)
    calls = {
        "sample": lambda: buffer.sample(1),
        "batches": lambda: next(batches),
        "fetch": lambda: buffer.fetch(topic),
        "save": lambda: buffer.save(tmp_path / "archive"),
    }
    resident = []
    for _ in range(70):
        calls[call]()
        resident.append(psutil.Process().memory_info().rss)
    assert resident[-1] - resident[9] < 30 * 2**20


def test_a_ragged_of_text_is_made_from_a_list_and_padded_with_empty_text():
    turns = rm.Ragged(["a", "b", "c"], [2, 1])
    assert turns.padded().tolist() == [["a", "b"], ["c", ""]]
    buffer = rm.Buffer(capacity=9, fields={"turns": {"ragged": True}})
    buffer.extend({"turns": turns})
    assert [row.tolist() for row in next(buffer.scan())["turns"]] == [["a", "b"], ["c"]]


def test_a_ragged_takes_only_a_flat_list_of_rows():
    with pytest.raises(IndexError, match="flat list of rows"):
        rm.Ragged([1, 2, 3], [2, 1])[np.array([[0, 1]])]
