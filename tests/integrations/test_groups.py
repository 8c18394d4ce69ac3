"""Batches of groups, with stages, shared fields, JSON and lists of text, in PyTorch and JAX."""

import pickle

import jax
import numpy as np
import pytest

import replaymesh as rm
from replaymesh.integrations.jax import pad
from replaymesh.integrations.torch import ReplayDataset, ReplayLoader, to_torch
from replaymesh.integrations.torchrl import ReplayBuffer
from tests.integrations.test_jax import Counted
from tests.integrations.test_torch import as_lists
from tests.pipelines.support import ROLLOUTS, checked, finish

TEXTS = {"chat": {"dtype": "json"}, "tags": {"shared": True}}


def rollouts(numbers):
    finish(buffer := rm.Buffer(**ROLLOUTS), numbers)
    return buffer


def texts():
    buffer = rm.Buffer(capacity=9, item="group", sampler="fifo", fields=TEXTS)
    buffer.extend({"turns": [["a", "b"]], "chat": [{"a": 1}], "tags": ["x"]})
    buffer.extend({"turns": [["c"], []], "chat": [[1, 2], 3], "tags": ["y", "z"]})
    return buffer.sample(2)


@pytest.mark.parametrize("draw", [lambda: rollouts(range(3)).sample(3), texts])
def test_a_tensor_batch_of_groups_is_padded_as_a_batch_is(draw):
    batch = draw()
    tensors = pickle.loads(pickle.dumps(to_torch(batch, "cpu")))
    assert as_lists(tensors.data) == as_lists(batch.data)
    assert as_lists(to_torch(tensors).padded().data) == as_lists(batch.padded().data)


def test_a_loader_gives_stages_and_shared_fields():
    mix = rm.Mix([rollouts([0, 1]), rollouts([2, 3])])
    (batch,) = ReplayLoader(ReplayDataset(mix, 4, batches=1), device="cpu")
    assert batch.stages.tolist() == [2] * 4 and batch.to("meta").stages.is_meta
    assert sorted(batch.padded()["number"].tolist()) == [0, 1, 2, 3]


def test_groups_pass_through_jax_with_their_shared_fields():
    drawn = rollouts(range(3)).sample(3)
    batch = jax.jit(lambda batch: batch)(drawn)
    assert batch["tokens"].offsets.tolist() == drawn["tokens"].offsets.tolist()
    assert checked(batch := jax.device_get(batch)) == [0, 1, 2]
    assert as_lists(batch.padded().data) == as_lists(drawn.padded().data)


def test_padded_groups_compile_once_and_map_by_group():
    buffer = rollouts(range(6))
    step = Counted(jax.vmap(lambda group: (group, group["reward"].sum() + group["number"])))
    for _ in range(3):
        drawn = buffer.sample(2)
        batch, sums = step.run(pad(drawn, steps=3, ragged=9))
        assert (batch["prompt"].values.shape, batch["tokens"].values.shape) == ((2, 9), (2, 3, 9))
        assert np.array_equal(sums, drawn.padded()["reward"].sum(1) + drawn["number"])
        assert np.array_equal(batch["prompt"].mask.sum(1), drawn["prompt"].lengths)
        assert batch.stages.tolist() == [2, 2]
    assert step.count == 1


def test_jax_pads_text_and_json_and_refuses_them_by_their_paths():
    batch = pad(texts())
    assert batch["chat"].tolist() == [[{"a": 1}, None], [[1, 2], 3]]
    assert batch["tags"].values.tolist() == [["x", ""], ["y", "z"]]
    with pytest.raises(TypeError, match=r"data\['chat'\]"):
        jax.jit(lambda batch: batch)(batch)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"item": "group"}, "has item: group"),
        ({"stages": ["a"], "fields": {"y": {"dtype": "int8", "stage": "a"}}}, "has stages"),
        ({"fields": {"chat": {"dtype": "json"}}}, "'chat' has dtype: json"),
    ],
)
def test_torchrl_refuses_what_a_tensordict_cannot_hold(settings, cause):
    with pytest.raises(rm.InvalidInput, match=cause):
        ReplayBuffer(rm.Buffer(capacity=9, **settings))


def test_torchrl_refuses_a_list_of_text_that_no_setting_declares():
    replay = ReplayBuffer(capacity=9, batch_size=1, roles=None)
    replay.buffer.add({"turns": ["a"]})
    with pytest.raises(rm.InvalidInput, match="'turns' has ragged"):
        replay.sample()
