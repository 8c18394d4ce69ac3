"""Batches as pytrees, with JAX's default of 32 bits."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import replaymesh as rm
from replaymesh.integrations.jax import Ids, Padded, pad
from tests.contract.helpers import only_batch, priorities_by, told

pytestmark = pytest.mark.filterwarnings("error::replaymesh.DataWarning")

TOKENS = {"tokens": {"ragged": True}}
WAYS = {
    "jit": jax.jit(lambda batch: batch),
    "device_put": jax.device_put,
    "there and back": lambda batch: jax.device_get(jax.device_put(batch)),
    "vmap": jax.vmap(lambda row: row),
    "scan": lambda batch: jax.lax.scan(lambda _, row: (None, row), None, batch)[1],
    "carry": lambda batch: jax.lax.fori_loop(0, 2, lambda _, carried: carried, batch),
    "pickle": lambda batch: pickle.loads(pickle.dumps(jax.device_put(batch))),
}


def filled(buffer, first=0, count=30):
    x = np.arange(first, first + count)
    buffer.extend({"x": x, "arm": {"grip": (np.float32(x), x > 3)}}, np.ones(count))
    return buffer


class Counted:
    """A function under `jit`, and how often it has been compiled."""

    def __init__(self, function=lambda batch: batch):
        self.count = 0

        def traced(batch):
            self.count += 1
            return function(batch)

        self.run = jax.jit(traced)


@pytest.mark.parametrize("way", WAYS)
def test_ids_still_name_their_items(any_buffer, way):
    buffer = filled(any_buffer(capacity=300))
    drawn = buffer.sample(8)
    batch = WAYS[way](drawn)
    assert np.array_equal(batch.ids, drawn.ids) and list(batch.ids) == list(drawn.ids)
    assert len(batch) == 8 and batch.table_size.tolist() == [30] * 8
    assert np.array_equal(batch["arm"]["grip"][0], drawn["x"])
    assert np.array_equal(buffer.get(batch.ids)["x"], drawn["x"])
    buffer.update_priorities(batch.ids, batch["x"] + 2.0)
    buffer.flush()
    assert priorities_by(buffer) == {x: x + 2 if x in drawn["x"] else 1 for x in range(30)}
    assert buffer.delete(batch.ids[:1]) == 1
    assert set(range(30)) - priorities_by(buffer).keys() == {drawn["x"][0]}


def test_any_int64_comes_back():
    edges = [0, 1, -1, 2**31, 2**32 - 1, 2**32, 2**63 - 1, -(2**63)]
    ids = np.append(edges, np.random.default_rng(0).integers(-(2**63), 2**63, 1000))
    back = WAYS["jit"](Ids(ids))
    assert np.asarray(back).dtype == np.int64 and np.array_equal(back, ids)
    assert np.asarray(back[3]) == 2**31
    same = jax.jit(lambda ids: ids[:, None] == ids)(back[:8])
    assert np.array_equal(same, np.eye(8)) and not (back != ids).any()


def test_a_mixed_batch_keeps_its_ids_and_sources():
    tables = [filled(rm.Buffer(capacity=100), first) for first in (0, 100)]
    mix = rm.Mix(tables)
    batch = WAYS["jit"](mix.sample(16))
    assert np.array_equal(batch.sources, batch["x"] >= 100)
    mix.update_priorities(batch.ids, batch["x"] + 2.0)
    changed = {x for table in tables for x, p in priorities_by(table).items() if p == x + 2}
    assert changed == set(batch["x"].tolist())
    second = batch.sources == 1
    assert np.array_equal(tables[1].get(mix.table_ids(batch.ids[second]))["x"], batch["x"][second])


def test_one_compilation_serves_a_table_that_grows_and_loses_shards():
    buffer, step = rm.Buffer(capacity=1000), Counted()
    for number in range(1, 5):
        drawn = filled(buffer).sample(8)
        batch = step.run(dataclasses.replace(drawn, missing_shards=tuple(range(number))))
        assert batch.table_size[0] == 30 * number
        with pytest.raises(rm.InvalidInput, match="missing_shards does not pass"):
            bool(batch.missing_shards)
    assert step.count == 1


def test_batches_can_be_stacked_and_cut_up():
    buffer = filled(rm.Buffer(capacity=100))
    stacked = jax.tree.map(lambda *rows: jnp.stack(rows), *(buffer.sample(4) for _ in range(3)))
    assert stacked.ids.shape == (3, 4)
    assert np.array_equal(buffer.get(stacked.ids)["x"], stacked["x"].ravel())
    with pytest.raises(rm.InvalidInput, match=r"ids of the shape \[3, 4\]"):
        buffer.update_priorities(stacked.ids, np.ones((4, 3)))
    part = jax.tree.map(lambda leaf: leaf[1, ::2], stacked)
    assert np.array_equal(buffer.get(part.ids)["x"], stacked["x"][1, ::2])


def test_ids_that_were_cast_or_cut_are_refused():
    buffer = filled(rm.Buffer(capacity=100))
    drawn = buffer.sample(4)
    with pytest.raises(rm.InvalidInput, match=r"over batch\.data"):
        buffer.update_priorities(jax.tree.map(jnp.float32, drawn).ids, np.full(4, 5))
    for ids in (jnp.asarray(drawn.ids), WAYS["jit"](drawn).ids.low):
        with pytest.raises(rm.InvalidInput, match=r"import replaymesh\.integrations\.jax"):
            buffer.update_priorities(ids, np.full(4, 5))
        with pytest.raises(rm.InvalidInput, match="before JAX has them"):
            Ids(ids)
    assert set(priorities_by(buffer).values()) == {1}


def test_a_field_that_jax_would_cut_is_told():
    buffer = rm.Buffer(capacity=10)
    buffer.extend({"small": [-(2**31), 2**31 - 1], "clock": {"ns": [1, 2**40]}})
    batch = only_batch(buffer)
    with jax.enable_x64(True):
        wide = WAYS["jit"](batch)
    assert np.asarray(wide["clock"]["ns"])[1] == 2**40 and np.array_equal(wide.ids, batch.ids)
    with told(r"'clock.ns' holds 1099511627776"):
        WAYS["jit"](batch)
    batch["clock"]["ns"] = Ids(batch["clock"]["ns"])
    assert list(WAYS["jit"](batch)["clock"]["ns"]) == [1, 2**40]


def test_text_is_refused_by_its_path():
    buffer = rm.Buffer(capacity=10)
    buffer.add({"x": 1, "task": "push"})
    with pytest.raises(TypeError, match=r"data\['task'\]"):
        WAYS["jit"](buffer.sample(2))
    assert WAYS["jit"](buffer.sample(2, fields=["x"]))["x"].tolist() == [1, 1]


def test_steps_keep_their_episodes():
    buffer = rm.Buffer(capacity=10)
    buffer.extend({"x": np.arange(5), "done": np.arange(5) == 1})
    (steps,) = buffer.steps()
    back = WAYS["jit"](steps)
    assert np.array_equal(back.episodes, steps.episodes) and len(set(back.episodes)) == 2
    assert back.indices.tolist() == steps.indices.tolist() and len(back) == 5


def rows_of(lengths):
    return [np.arange(1, length + 1, dtype=np.int32) for length in lengths]


def test_a_ragged_field_passes_as_it_is():
    buffer = rm.Buffer(capacity=10, fields=TOKENS)
    buffer.extend({"tokens": rows_of([2, 0, 3])})
    tokens = WAYS["jit"](only_batch(buffer))["tokens"]
    assert [row.tolist() for row in tokens] == [[1, 2], [], [1, 2, 3]]
    assert tokens[[2, 0]].padded().tolist() == [[1, 2, 3], [1, 2, 0]]
    buffer.extend({"tokens": tokens})
    assert only_batch(buffer)["tokens"].values.tolist() == [1, 2, 1, 2, 3] * 2
    torn = jax.tree.map(lambda leaf: leaf[:3], tokens)
    for call in (lambda: torn[0], torn.padded, lambda: buffer.extend({"tokens": torn})):
        with pytest.raises(rm.InvalidInput, match="add up to 5, for 3 values"):
            call()


@pytest.mark.parametrize(
    "settings", [{}, {"item": "sequence", "length": 3}, {"item": "episode"}], ids=str
)
def test_padded_batches_compile_once_and_hold_every_value(settings):
    buffer = rm.Buffer(capacity=100, seed=0, fields={"a.tokens": {"ragged": True}}, **settings)
    lengths = np.arange(40) % 7
    ends = np.isin(np.arange(40), [0, 4, 11, 13, 22, 30, 39])
    buffer.extend({"a": {"tokens": rows_of(lengths)}, "n": lengths, "done": ends})
    step, steps = Counted(), 9 if settings.get("item") == "episode" else None
    for _ in range(10):
        drawn = buffer.sample(3)
        batch = step.run(pad(drawn, steps=steps, ragged={"a.tokens": 6}))
        tokens = batch["a"]["tokens"]
        assert isinstance(tokens, Padded) and np.array_equal(batch.ids, drawn.ids)
        assert np.array_equal(tokens.mask, np.arange(6) < batch["n"][..., None])
        assert np.array_equal(tokens.values, tokens.mask * np.arange(1, 7))
        assert np.array_equal(tokens.values[tokens.mask], drawn["a"]["tokens"].values)
        if settings:
            assert np.array_equal(batch.mask.sum(1), drawn.lengths)
    assert step.count == 1


def test_lengths_default_to_powers_of_two_and_cut_nothing():
    buffer = rm.Buffer(capacity=10, item="episode", fields=TOKENS)
    buffer.extend({"tokens": rows_of([4, 0, 3]), "done": [False, False, True]})
    batch = buffer.sample(2)
    assert pad(batch)["tokens"].values.shape == (2, 4, 4)
    assert pad(batch, ragged=5)["tokens"].values.shape == (2, 4, 5)
    for options, message in [
        ({"steps": 2}, "steps is 2, and this batch needs 3"),
        ({"ragged": 3}, "'tokens' is 3, and this batch needs 4"),
        ({"ragged": {"token": 8}}, "'token', which is no ragged field"),
        ({"ragged": 4.5}, "whole number"),
    ]:
        with pytest.raises(rm.InvalidInput, match=message):
            pad(batch, **options)
    with pytest.raises(rm.InvalidInput, match="batch of episodes"):
        pad(filled(rm.Buffer(capacity=100)).sample(1), steps=4)
