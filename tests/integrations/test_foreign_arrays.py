"""Steps, priorities and weights may be given as PyTorch or JAX values."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import replaymesh as rm


def as_torch(values, dtype="float32"):
    return torch.tensor(np.array(values).tolist(), dtype=getattr(torch, dtype))


def as_jax(values, dtype="float32"):
    return jnp.array(values, dtype)


@pytest.fixture(params=[as_torch, as_jax], ids=["torch", "jax"])
def foreign(request):
    return request.param


def everything(buffer):
    (batch,) = buffer.scan()
    return batch


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "float16", "bfloat16", "complex64"])
def test_arrays_keep_their_type(new_buffer, foreign, dtype):
    buffer, values = new_buffer(capacity=10), [[1, 0], [0, 0], [1, 1]]
    array = foreign(values, dtype)
    buffer.add({"x": array[0], "scalar": array[0, 0]})
    buffer.extend({"x": array[1:], "scalar": array[1:, 0]})
    batch = everything(buffer)
    assert batch["x"].dtype == batch["scalar"].dtype == getattr(ml_dtypes, dtype, dtype)
    assert (batch["x"].tolist(), batch["scalar"].tolist()) == (values, [1, 0, 1])


def test_rewards_and_flags_may_be_foreign_scalars_or_vectors(new_buffer, foreign):
    for first, second, total in [(1, 2, 2), ([1, 10], [2, 20], [2, 20])]:
        buffer = new_buffer(capacity=10, n_step=2, gamma=0.5)
        for reward, ends in ((foreign(first, "int32"), 0), (foreign(second), 1)):
            buffer.add({"obs": 0, "next_obs": 0, "reward": reward, "terminated": foreign(ends)})
        batch = everything(buffer)
        assert (batch["reward"].tolist(), batch["discount"].tolist()) == ([total, second], [0, 0])


@pytest.mark.parametrize("dtype", ["int32", "bfloat16"])
def test_lists_of_foreign_arrays(foreign, dtype):
    buffer = rm.Buffer(capacity=10, fields={"tokens": {"ragged": True}})
    rows = [foreign(row, dtype) for row in ([1, 2], [], [3])]
    buffer.extend({"tokens": rows, "x": [foreign([n, n], dtype) for n in range(3)]})
    buffer.add({"tokens": rows[0], "x": rows[0]})
    batch = everything(buffer)
    assert batch["tokens"].values.dtype.name == batch["x"].dtype.name == dtype
    assert [row.tolist() for row in batch["tokens"]] == [[1, 2], [], [3], [1, 2]]
    assert batch["x"].tolist() == [[0, 0], [1, 1], [2, 2], [1, 2]]


def test_priorities_masks_and_weights(new_buffer, foreign, topic):
    buffer = new_buffer(capacity=10)
    with buffer.writer(num_envs=3) as writer:
        writer.add({"x": [0, 1, 2]}, foreign([4, 5, 6]), mask=foreign([1, 0, 1], "bool"))
    buffer.add({"x": 3}, foreign(7))
    buffer.update_priorities(everything(buffer).ids[:1], foreign([[0.5]], "bfloat16"))
    assert everything(buffer).priorities.tolist() == [0.5, 6, 7]

    buffer.publish(topic, {"layer": [foreign([[1, 2]], "bfloat16")]})
    (weights,) = buffer.fetch(topic).value["layer"]
    assert (weights.dtype, weights.tolist()) == (ml_dtypes.bfloat16, [[1, 2]])


def test_a_wrong_value_is_refused_with_its_shape(foreign):
    buffer = rm.Buffer(capacity=10)
    buffer.add({"x": np.zeros(2, np.uint8)})
    with pytest.raises(rm.InvalidInput, match=r"'x'.*uint8\[2\].*float32\[3\]"):
        buffer.add({"x": foreign([1, 2, 3])})
    with pytest.raises(rm.InvalidInput, match=r"'x'.*0\.5 does not fit"):
        buffer.add({"x": foreign([1, 0.5])})


def test_tensors_with_gradients_views_and_later_changes():
    buffer = rm.Buffer(capacity=10)
    weights = torch.nn.Parameter(torch.arange(4.0).reshape(2, 2))
    negated = torch.complex(weights * 0, weights).conj().imag
    buffer.add({"x": weights.T, "value": [weights.sum()]}, priority=weights.max())
    buffer.extend({"x": [weights, negated], "value": [[weights.sum()]] * 2})
    buffer.add({"x": negated, "value": torch.ones(1)})
    weights.data.zero_()
    batch = everything(buffer)
    assert batch["x"].reshape(4, 4).tolist() == [[0, 2, 1, 3], [0, 1, 2, 3]] + [[0, -1, -2, -3]] * 2
    assert batch["value"].tolist() == [[6], [6], [6], [1]]


def test_a_tensor_that_numpy_cannot_hold_is_refused_by_name():
    for tensor in (
        torch.eye(2).to_sparse(),
        torch.zeros(2, device="meta"),
        torch.zeros(2, dtype=torch.float8_e4m3fn),
    ):
        with pytest.raises(rm.InvalidInput, match="'x'"):
            rm.Buffer(capacity=10).add({"x": tensor})
