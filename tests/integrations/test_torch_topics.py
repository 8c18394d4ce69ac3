"""A `state_dict` through a topic, bit for bit."""

import collections

import ml_dtypes
import numpy as np
import pytest
import torch

import replaymesh as rm
from replaymesh.integrations.torch import RaggedTensor, to_torch
from replaymesh.model.tensors import ITEM_BYTES

pytestmark = pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")

Pair = collections.namedtuple("Pair", "left right")


def noise(dtype, *shape):
    """Any bits, NaNs of all kinds included."""
    size = torch.Size(shape).numel() * dtype.itemsize
    data = torch.randint(2 if dtype == torch.bool else 256, (size,), dtype=torch.uint8)
    return data.view(dtype).reshape(shape)


def state(large=1):
    tied = noise(torch.bfloat16, 5, 3)
    return collections.OrderedDict(
        {name: noise(getattr(torch, name), 16, 16) for name in ITEM_BYTES},
        large=noise(torch.bfloat16, large),
        scalar=noise(torch.bfloat16),
        scalar8=noise(torch.float8_e5m2),
        count=noise(torch.int64),
        empty=torch.empty(0, 3, dtype=torch.bfloat16),
        transposed=noise(torch.float8_e4m3fn, 3, 4).T,
        strided=noise(torch.float32, 9)[1::2],
        one_of_a_column=noise(torch.float16, 1, 4)[:, 2],
        channels_last=noise(torch.float16, 2, 3, 2, 2).to(memory_format=torch.channels_last),
        conjugate=torch.randn(3, dtype=torch.complex64).conj(),
        parameter=torch.nn.Parameter(noise(torch.float32, 3, 2).T),
        embedding=tied,
        head=tied,
    )


def bits(tensors):
    def of(tensor):
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
        flat.view(tensor.shape).copy_(tensor.detach())
        data = flat.view(torch.uint8).numpy().tobytes() if len(flat) else b""
        return tensor.dtype, tensor.shape, data

    return [(name, of(tensor)) for name, tensor in tensors.items()]


def assert_comes_back(buffer, topic, large):
    sent, into = state(large), state(large)
    buffer.publish(topic, sent)
    assert bits(to_torch(buffer.fetch(topic))) == bits(sent) != bits(into)
    message = buffer.fetch(topic, into=into)
    assert bits(into) == bits(sent)
    assert all(tensor is into[name] for name, tensor in to_torch(message.value).items())


def test_a_state_dict_comes_back(any_buffer, topic):
    assert_comes_back(any_buffer(capacity=9), topic, 1)


def test_a_state_dict_that_is_spread_over_the_shards_comes_back():
    with (
        rm.serve([rm.Table(capacity=9)], shards=2, memory="192Mi") as server,
        server.connect() as buffer,
    ):
        assert_comes_back(buffer, "policy", buffer._session.max_message_bytes // 2 + 1)


def test_a_model_is_loaded_either_way():
    def new():
        return torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)).bfloat16()

    buffer, trained, loaded, written = rm.Buffer(capacity=9), new(), new(), new()
    trained(x := torch.randn(4, 3, dtype=torch.bfloat16, requires_grad=True))
    buffer.publish("policy", trained.state_dict())
    loaded.load_state_dict(to_torch(buffer.fetch("policy")))
    earlier = written(x).sum()
    buffer.fetch("policy", into=written.state_dict())
    assert bits(loaded.state_dict()) == bits(written.state_dict()) == bits(trained.state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        earlier.backward()


def test_tensors_that_were_made_for_inference_are_written_to():
    buffer, sent = rm.Buffer(capacity=9), {"a": torch.randn(2, 3), "b": torch.randn(2, 3)}
    buffer.publish("policy", sent)
    with torch.inference_mode():
        into = {"a": torch.zeros(2, 3), "b": torch.zeros(3, 2).T}
    buffer.fetch("policy", into=into)
    assert bits(into) == bits(sent)


def test_a_fetched_value_keeps_its_nesting_and_its_memory():
    buffer, half = rm.Buffer(capacity=9), np.ones(3, ml_dtypes.bfloat16)
    rest = {"step": 3, "name": "a", "none": None}
    rows = rm.Ragged(np.arange(3), [1, 2])
    parts = [Pair(half, half.astype(ml_dtypes.float8_e5m2)), np.float32(2), rows]
    buffer.publish("policy", {"parts": parts} | rest)
    value = buffer.fetch("policy").value
    pair, scalar, ragged = (tensors := to_torch(value)).pop("parts")
    assert tensors == rest and scalar.equal(torch.tensor(2.0))
    assert (pair.left.dtype, pair.right.dtype) == (torch.bfloat16, torch.float8_e5m2)
    assert [each.data_ptr() for each in pair] == [each.ctypes.data for each in value["parts"][0]]
    assert isinstance(ragged, RaggedTensor) and ragged.padded().tolist() == [[0, 0], [1, 2]]
    moved = to_torch(value, "meta")["parts"]
    assert moved[0].right.is_meta and moved[2].lengths.is_meta


@pytest.mark.filterwarnings("error")
def test_arrays_that_no_tensor_can_share_are_copied():
    arrays = [np.arange(3)[::-1], np.arange(3, dtype=">i4"), np.frombuffer(b"\1\2", np.uint8)]
    assert [each.tolist() for each in to_torch(arrays)] == [[2, 1, 0], [0, 1, 2], [1, 2]]
    with pytest.raises(rm.InvalidInput, match=r"got set .* at 'a\.0'"):
        to_torch({"a": [{1}]})


ODD = {
    "sparse": lambda: torch.eye(2).to_sparse(),
    "meta": lambda: torch.empty(2, 2, device="meta"),
    "quantized": lambda: torch.quantize_per_tensor(torch.eye(2), 1.0, 0, torch.qint8),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(2)] * 2, layout=torch.jagged),
}


@pytest.mark.parametrize("kind", ["sparse", "meta", "quantized"])
def test_a_tensor_that_is_not_plain_is_refused_by_name(kind):
    with pytest.raises(rm.InvalidInput, match="'odd' cannot be sent"):
        rm.Buffer(capacity=9).publish("policy", {"odd": ODD[kind]()})


def test_a_nested_tensor_comes_back_as_its_rows():
    buffer = rm.Buffer(capacity=9)
    buffer.publish("policy", ODD["nested"]())
    assert [row.tolist() for row in to_torch(buffer.fetch("policy"))] == [[1, 1], [1, 1]]


@pytest.mark.parametrize(
    "make",
    [*ODD.values(), lambda: torch.zeros(2).expand(2, 2), lambda: torch.eye(2).bfloat16()],
    ids=[*ODD, "expanded", "another type"],
)
def test_a_tensor_that_cannot_be_written_is_refused_before_any_is(make):
    buffer, into = rm.Buffer(capacity=9), {"first": torch.zeros(2), "odd": make()}
    buffer.publish("policy", {"first": torch.ones(2), "odd": torch.eye(2)})
    with pytest.raises(rm.InvalidInput, match="'odd'"):
        buffer.fetch("policy", into=into)
    assert not into["first"].any()
