"""Tensors, the dataset under worker processes, and real DDP ranks."""

import datetime
import multiprocessing

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import replaymesh as rm
from replaymesh.integrations.torch import (
    RaggedTensor,
    ReplayDataset,
    ReplayLoader,
    _device_for_reducing,
    align_weights,
    to_torch,
)

ITEMS, SLOPES = 2000, np.array([2, -3], np.float32)


def fill(buffer):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(ITEMS, 2)).astype(np.float32)
    with buffer.writer() as writer:
        steps = {"x": x, "y": x @ SLOPES, "index": np.arange(ITEMS)}
        writer.extend(steps, priorities=rng.uniform(0.01, 10, ITEMS))
    return buffer


@pytest.fixture(scope="module")
def buffer():
    with (
        rm.serve([rm.Table(capacity=2 * ITEMS)], shards=2) as server,
        rm.connect(server.address, seed=0) as buffer,
    ):
        yield fill(buffer)


def test_tensors_share_the_batchs_memory():
    buffer = rm.Buffer(capacity=10, item="sequence", length=2, fields={"tokens": {"ragged": True}})
    for tokens in ([1, 2, 3], [4]):
        half = torch.tensor([1.5], dtype=torch.bfloat16)
        obs = {"pair": (np.full(3, 7, np.uint8), half)}
        buffer.add({"obs": obs, "tokens": np.array(tokens), "text": "é"})
    batch = buffer.sample(5)
    tensors = to_torch(batch)

    (frame, half), (our_frame, our_half) = batch["obs"]["pair"], tensors["obs"]["pair"]
    for array, tensor in [
        (frame, our_frame),
        (half, our_half),
        (batch["tokens"].values, tensors["tokens"].values),
        (batch.weights, tensors.weights),
        (batch.mask, tensors.mask),
    ]:
        assert (tensor.data_ptr(), tensor.shape) == (array.ctypes.data, array.shape)
    assert tensors["tokens"].padded().reshape(5, 2, 3).tolist() == [[[1, 2, 3], [4, 0, 0]]] * 5
    assert set(tensors["text"].flat) == {"é"}

    # The buffer reuses a batch's memory once it is released, but not while tensors hold it.
    del batch, frame, half, array
    buffer.sample(5)["obs"]["pair"][0][:] = 0
    assert (our_frame == 7).all()
    assert (our_half.dtype, our_half.unique().item()) == (torch.bfloat16, 1.5)

    moved = to_torch(buffer.sample(5), "meta")
    places = (moved["obs"]["pair"][1], moved["tokens"].lengths, moved.weights, moved.mask)
    assert {tensor.device.type for tensor in places} == {"meta"}
    buffer.update_priorities(moved.ids, torch.full((5,), 3.0, requires_grad=True))
    assert buffer.sample(1).priorities == 3


def rising_beta(number):
    return 0.1 * (number + 1)


@pytest.mark.parametrize("start", [None, "fork", "spawn"])
def test_worker_processes_draw_apart_and_keep_the_schedule(buffer, start):
    dataset = ReplayDataset(buffer, 32, beta=rising_beta, batches=7, fields=["index"])
    workers = {"num_workers": 2, "multiprocessing_context": start} if start else {}
    loader = DataLoader(dataset, batch_size=None, persistent_workers=start == "spawn", **workers)
    epochs = [list(loader), list(loader)]
    assert len({tuple(batch["index"].tolist()) for epoch in epochs for batch in epoch}) == 14
    for number, batch in enumerate(epochs[1]):
        expected = (batch.probabilities / batch.probabilities.min()) ** -rising_beta(number)
        np.testing.assert_allclose(batch.weights, expected, rtol=1e-4)
        assert buffer.get(batch.ids)["index"].tolist() == batch["index"].tolist()


def test_an_in_process_buffer_serves_only_its_own_process():
    buffer = fill(rm.Buffer(capacity=ITEMS))
    dataset = ReplayDataset(buffer, 4, batches=3)
    assert [batch["x"].device.type for batch in ReplayLoader(dataset, device="meta")] == [
        "meta"
    ] * 3
    with pytest.raises(rm.InvalidInput, match=r"rm\.serve"):
        list(ReplayLoader(dataset, num_workers=1))
    with pytest.raises(rm.InvalidInput, match="batch_size"):
        ReplayLoader(dataset, batch_size=4)
    with pytest.raises(rm.InvalidInput, match="ReplayDataset"):
        align_weights(to_torch(buffer.sample(1)))


def test_worker_processes_take_each_item_of_a_queue_once():
    table = rm.Table(capacity=2 * ITEMS, sampler="fifo", max_times_sampled=1, when_full="block")
    with rm.serve([table], shards=2) as server, rm.connect(server.address) as queue:
        dataset = ReplayDataset(fill(queue), 80, batches=25, timeout=30)
        taken = torch.cat([batch["index"] for batch in ReplayLoader(dataset, num_workers=2)])
    assert sorted(taken.tolist()) == list(range(ITEMS))


def train_as_rank(rank, address, folder):
    multiprocessing.set_start_method("fork", force=True)
    minute = datetime.timedelta(minutes=1)
    dist.init_process_group("gloo", f"file://{folder}/meeting", minute, world_size=2, rank=rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    seen = []
    with rm.connect(address, seed=0) as buffer:  # The same seed on both ranks, as is common.
        for workers in (0, 2):
            dataset = ReplayDataset(buffer, 16, beta=0.7, batches=40)
            for batch in ReplayLoader(dataset, num_workers=workers):
                errors = model(batch["x"])[:, 0] - batch["y"]
                optimizer.zero_grad()
                (batch.weights * errors**2).mean().backward()
                optimizer.step()
                seen.append([batch["index"], batch.probabilities, batch.weights])
    np.savez(folder / f"{rank}", seen=np.array(seen), slopes=model.module.weight.detach()[0])
    dist.destroy_process_group()


def test_two_ddp_ranks_train_from_one_buffer(buffer, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(train_as_rank, (buffer.address, tmp_path), nprocs=2)
    first, second = (np.load(tmp_path / f"{rank}.npz") for rank in (0, 1))
    assert (first["slopes"] == second["slopes"]).all()
    np.testing.assert_allclose(first["slopes"], SLOPES, atol=0.01)

    assert np.mean(first["seen"][:, 0] == second["seen"][:, 0]) < 0.02
    # The two halves of each step are weighted as one batch would be.
    _, probabilities, weights = np.concatenate([first["seen"], second["seen"]], 2).swapaxes(0, 1)
    expected = (probabilities / probabilities.min(axis=1, keepdims=True)) ** -0.7
    assert weights.shape == (80, 32)
    np.testing.assert_allclose(weights, expected, rtol=1e-4)


def as_lists(value):
    if isinstance(value, rm.Ragged | RaggedTensor):
        return value.padded(7).tolist()
    if isinstance(value, dict):
        return {key: as_lists(part) for key, part in value.items()}
    return tuple(map(as_lists, value)) if isinstance(value, tuple) else value.tolist()


def test_a_tensor_batch_behaves_as_a_batch(any_buffer):
    buffer = any_buffer(capacity=30, item="episode", fields={"tokens": {"ragged": True}})
    for t in range(1, 7):
        nested = {"pair": (np.full(2, t, np.uint16), t / 2), "raw": b"x" * t}
        step = {"obs": nested, "tokens": np.arange(t % 3), "text": "é" * t}
        buffer.add({**step, "terminated": t in (1, 4, 6)})
    batch = buffer.sample(20)
    tensors = to_torch(batch)

    public = {name for name in dir(rm.Batch) if not name.startswith("_")}
    assert {name for name in public if not hasattr(tensors, name)} == set()
    assert len(tensors) == 20
    assert list(tensors) == list(tensors.keys()) == list(batch)
    assert ("text" in tensors, "reward" in tensors, tensors.get("reward", 3)) == (True, False, 3)
    assert as_lists(dict(tensors.items())) == as_lists({**tensors}) == as_lists(batch.data)
    assert as_lists(tuple(tensors.values())) == as_lists(tuple(batch.values()))
    assert as_lists(to_torch(tensors).data) == as_lists(batch.data)
    with pytest.raises(rm.InvalidInput, match=r"no field 'reward'.*'tokens'") as caught:
        tensors["reward"]
    assert isinstance(caught.value, KeyError)

    padded, expected = tensors.padded(), batch.padded()
    assert as_lists(padded.data) == as_lists(expected.data)
    assert padded.mask.tolist() == expected.mask.tolist()
    assert padded.mask.shape == (20, 3) and padded.padded() is padded


@pytest.mark.parametrize(
    ("backends", "batch_on", "expected"),
    [
        ("cuda:nccl", "cuda:1", "cuda:1"),  # What a group made without a backend has, with GPUs.
        ("cpu:gloo,cuda:nccl", "cuda:1", "cuda:1"),
        ("cuda:nccl", "cpu", "cuda"),
        ("cuda:nccl,cpu:gloo", "xpu:0", "cpu"),
    ],
)
def test_weights_are_aligned_on_a_device_that_the_group_serves(backends, batch_on, expected):
    assert _device_for_reducing(backends, torch.device(batch_on)) == torch.device(expected)


@pytest.mark.parametrize(("backend", "expected"), [(None, "cpu"), ("cpu:gloo,meta:gloo", "meta")])
def test_a_loader_reduces_on_its_own_device(buffer, backend, expected, tmp_path, monkeypatch):
    """The meta device stands in for a GPU. It has no values, so the test stops at the reduction."""

    def stop(tensor, *_):
        raise InterruptedError(tensor.device.type)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(dist, "all_reduce", stop)
    dist.init_process_group(backend, f"file://{tmp_path}/meeting", world_size=1, rank=0)
    try:
        with pytest.raises(InterruptedError, match=expected):
            list(ReplayLoader(ReplayDataset(buffer, 4, batches=1), device="meta"))
    finally:
        dist.destroy_process_group()


def test_a_schedule_is_asked_once_for_each_batch(buffer):
    betas = iter([0.1, torch.tensor(0.5), 1.0])
    dataset = ReplayDataset(buffer, 32, beta=lambda _: next(betas), batches=3, fields=iter(["y"]))
    for beta, batch in zip([0.1, 0.5, 1.0], dataset, strict=True):
        expected = (batch.probabilities / batch.probabilities.min()) ** -beta
        np.testing.assert_allclose(batch.weights, expected, rtol=1e-4)
        assert list(batch) == ["y"]


def test_leaving_a_queue_early_with_worker_processes_is_told(buffer_on):
    queue = buffer_on(1, capacity=ITEMS, sampler="fifo", max_times_sampled=1, when_full="block")
    loader = ReplayLoader(ReplayDataset(fill(queue), 10, timeout=30), num_workers=1)
    with pytest.warns(rm.DataWarning, match="used up unseen.*num_workers=0"):
        for batch in loader:
            assert batch["index"].tolist() == list(range(10))
            break


@pytest.mark.parametrize(
    ("call", "cure"),
    [
        (lambda b: next(iter(DataLoader(ReplayDataset(b, 4)))), "batch_size=None"),
        (lambda b: ReplayLoader(ReplayDataset(b, 4), shuffle=True), "leave out shuffle"),
        (lambda b: ReplayDataset(b, 0), "batch size"),
        (lambda b: ReplayDataset(b, 4, fields="x"), "list of dotted paths"),
        (lambda b: ReplayDataset(b.address, 4), "from a buffer"),
        (lambda b: to_torch(b), "takes a batch"),
        (lambda b: align_weights(b.sample(1)), "ReplayDataset"),
    ],
)
def test_misuse_names_the_cure(buffer, call, cure):
    with pytest.raises(rm.InvalidInput, match=cure):
        call(buffer)


def test_steps_become_tensors():
    buffer = rm.Buffer(capacity=9, fields={"tokens": {"ragged": True}})
    buffer.extend({"x": np.arange(2.0), "tokens": [[1], [2, 3]], "name": ["a", "b"]})
    (steps,) = buffer.steps(9)
    tensors = to_torch(steps)
    assert tensors["x"].data_ptr() == steps["x"].ctypes.data
    assert tensors["tokens"].padded().tolist() == [[1, 0], [2, 3]]
    assert tensors["name"].tolist() == ["a", "b"] and tensors.episodes is steps.episodes
    assert torch.equal(tensors.indices, torch.arange(2))


def test_a_loader_that_is_given_a_buffer_names_the_dataset():
    with pytest.raises(rm.InvalidInput, match=r"ReplayDataset\(buffer"):
        ReplayLoader(rm.Buffer(capacity=1))
