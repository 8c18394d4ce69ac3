"""Batches as PyTorch tensors, and a dataset and a loader for worker processes and DDP."""

from __future__ import annotations

import dataclasses
import itertools
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import replaymesh as rm
from replaymesh.integrations._extras import needs_extra

with needs_extra("torch"):
    import torch
    import torch.distributed as dist
    from torch.utils.data import DataLoader, IterableDataset, get_worker_info

__all__ = [
    "RaggedTensor",
    "ReplayDataset",
    "ReplayLoader",
    "TensorBatch",
    "align_weights",
    "to_torch",
]


class RaggedTensor(NamedTuple):
    """A ragged field: its rows end to end, and the length of each."""

    values: torch.Tensor
    lengths: torch.Tensor

    def padded(self) -> torch.Tensor:
        """`[row, longest, ...]`, filled with zeros."""
        rows = self.values.split(self.lengths.tolist())
        return torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class TensorBatch:
    """An `rm.Batch` with tensors for its arrays. `str` and `bytes` fields stay object arrays."""

    data: dict[str, Any]
    #: These stay in NumPy on the host, for `update_priorities`.
    ids: np.ndarray
    weights: torch.Tensor
    probabilities: torch.Tensor
    priorities: torch.Tensor
    table_size: int
    mask: torch.Tensor | None
    lengths: torch.Tensor | None
    #: What `weights` were divided by, as a logarithm. Known only to a `ReplayDataset`.
    _log_divisor: float | None = dataclasses.field(default=None, repr=False)

    def __getitem__(self, field: str) -> Any:
        return self.data[field]

    def to(self, device: torch.device | str, *, non_blocking: bool = False) -> TensorBatch:
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> TensorBatch:
        """Called by a `DataLoader` with `pin_memory=True`."""
        return self._map(lambda tensor: tensor.pin_memory())

    def _map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> TensorBatch:
        def on_tensors(leaf: Any) -> Any:
            return function(leaf) if isinstance(leaf, torch.Tensor) else leaf

        return TensorBatch(**_map_leaves(on_tensors, vars(self)))


def to_torch(
    batch: rm.Batch, device: torch.device | str | None = None, *, non_blocking: bool = False
) -> TensorBatch:
    """The batch as tensors, which on the CPU share its memory."""
    names = ("data", "weights", "probabilities", "priorities", "mask", "lengths")
    tensors = TensorBatch(
        ids=batch.ids,
        table_size=batch.table_size,
        **{name: _map_leaves(_as_tensor, getattr(batch, name)) for name in names},
    )
    return tensors if device is None else tensors.to(device, non_blocking=non_blocking)


class ReplayDataset(IterableDataset):  # type: ignore[misc]
    """Whole batches from a buffer, so a `DataLoader` over it needs `batch_size=None`.

    Every worker process and every rank draws on its own connection, with its own randomness.

    Args:
        beta: A number, or a function of the batch's number within one iteration.
        batches: How many one iteration gives, over all worker processes. Default: no end.
        fields, prefetch, timeout: As for `buffer.batches`.
    """

    def __init__(
        self,
        buffer: rm.Buffer,
        batch_size: int,
        *,
        beta: float | Callable[[int], float] = 0.4,
        batches: int | None = None,
        fields: Sequence[str] | None = None,
        prefetch: int | None = None,
        timeout: float | None = None,
    ) -> None:
        if batches is not None and (not isinstance(batches, int | np.integer) or batches < 0):
            raise rm.InvalidInput(f"batches must be None or a whole number, got {batches!r}")
        self._buffer, self._batch_size = buffer, batch_size
        self._beta, self._batches = beta, batches
        self._options: dict[str, Any] = {"fields": fields, "prefetch": prefetch, "timeout": timeout}

    def __iter__(self) -> Iterator[TensorBatch]:
        worker = get_worker_info()
        if self._buffer.address is None:
            if worker is not None:
                raise rm.InvalidInput(
                    "a DataLoader's worker processes would draw from stale copies of an in-process"
                    " buffer: use num_workers=0, or rm.serve and rm.connect"
                )
            yield from self._draw(self._buffer, 0, 1)
        elif worker is not None:
            yield from self._draw(self._buffer, worker.id, worker.num_workers)
        elif _is_distributed():
            # Ranks often share a seed, and would draw the same rows. A copy has its own.
            with pickle.loads(pickle.dumps(self._buffer)) as copy:
                yield from self._draw(copy, 0, 1)
        else:
            yield from self._draw(self._buffer, 0, 1)

    def _draw(self, buffer: rm.Buffer, first: int, stride: int) -> Iterator[TensorBatch]:
        def beta(number: int) -> float:
            # A DataLoader takes batches from its workers in turn.
            return self._beta(first + number * stride) if callable(self._beta) else self._beta

        count = None if self._batches is None else len(range(first, self._batches, stride))
        weighted = buffer.settings.sampler in ("prioritized", "uniform")
        batches = buffer.batches(self._batch_size, beta=beta, **self._options)
        for number, batch in enumerate(itertools.islice(batches, count)):
            rarest = batch.table_size * float(batch.probabilities.min())
            log_divisor = -beta(number) * float(np.log(rarest)) if weighted else 0.0
            yield dataclasses.replace(to_torch(batch), _log_divisor=log_divisor)


def align_weights(batch: TensorBatch, group: dist.ProcessGroup | None = None) -> TensorBatch:
    """Divide a `ReplayDataset` batch's weights by the largest on any rank, not on this one.

    Every rank of the group must call it, once for each batch. Without DDP it changes nothing.
    """
    if batch._log_divisor is None:
        raise rm.InvalidInput("align_weights needs a batch from a ReplayDataset")
    if not _is_distributed():
        return batch
    device = "cuda" if dist.get_backend(group) == "nccl" else "cpu"
    largest = torch.tensor(batch._log_divisor, dtype=torch.float64, device=device)
    dist.all_reduce(largest, dist.ReduceOp.MAX, group)
    log_divisor = largest.item()
    weights = batch.weights * float(np.exp(batch._log_divisor - log_divisor))
    return dataclasses.replace(batch, weights=weights, _log_divisor=log_divisor)


class ReplayLoader(DataLoader):  # type: ignore[misc]
    """A `DataLoader` over a `ReplayDataset`, which also calls `align_weights` on each batch.

    Args:
        device: Where the batches go.
        group: The ranks that train together. Default: all of them.
        options: For `DataLoader`, such as `num_workers` and `pin_memory`.
    """

    def __init__(
        self,
        dataset: ReplayDataset,
        *,
        device: torch.device | str | None = None,
        group: dist.ProcessGroup | None = None,
        **options: Any,
    ) -> None:
        if options.setdefault("batch_size", None) is not None:
            raise rm.InvalidInput("the ReplayDataset makes the batches: give batch_size to it")
        super().__init__(dataset, **options)
        self._device, self._group = device, group

    def __iter__(self) -> Iterator[TensorBatch]:
        # Here and not in the dataset, because worker processes cannot talk to other ranks.
        for batch in super().__iter__():
            batch = align_weights(batch, self._group)
            yield batch if self._device is None else batch.to(self._device)


def _is_distributed() -> bool:
    return bool(dist.is_available() and dist.is_initialized())


def _as_tensor(leaf: Any) -> Any:
    if isinstance(leaf, rm.Ragged):
        return RaggedTensor(_as_tensor(leaf.values), _as_tensor(leaf.lengths))
    if leaf is None or leaf.dtype == object:
        return leaf
    if leaf.dtype.name == "bfloat16":
        return torch.from_numpy(leaf.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(leaf)


def _map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, tuple):
        items = [_map_leaves(function, item) for item in value]
        return RaggedTensor(*items) if isinstance(value, RaggedTensor) else tuple(items)
    return function(value)
