"""Batches as PyTorch tensors, and a dataset and a loader for worker processes and DDP."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

import replaymesh as rm
from replaymesh.model.arrays import FLOAT8_TYPES, describe, real_number, whole_number
from replaymesh.model.batch import _ByField, blank_for, map_leaves, unless_shared
from replaymesh.model.extras import needs_extra
from replaymesh.model.layout import field_names
from replaymesh.model.schema import MAX_DEPTH
from replaymesh.model.tensors import ITEM_BYTES
from replaymesh.protocol.messages import MAX_ROWS
from replaymesh.session.notices import warn

with needs_extra("torch"):
    import torch
    import torch.distributed as dist
    from torch.utils.data import DataLoader, IterableDataset, get_worker_info
    from torch.utils.data._utils.collate import default_collate_fn_map

__all__ = [
    "RaggedTensor",
    "ReplayDataset",
    "ReplayLoader",
    "TensorBatch",
    "align_weights",
    "to_torch",
]

_TEXT_KINDS = "OSUT"


class RaggedTensor(NamedTuple):
    """A ragged field: its rows end to end, and the length of each."""

    values: torch.Tensor
    lengths: torch.Tensor

    def padded(self, fill: Any = 0) -> torch.Tensor:
        """`[row, longest, ...]`, with `fill` after each row's end."""
        return _pad(self.values, _places(self.lengths), fill)


def _places(lengths: torch.Tensor) -> torch.Tensor:
    longest = int(lengths.max()) if len(lengths) else 0
    return torch.arange(longest, device=lengths.device) < lengths[:, None]


def _pad(values: torch.Tensor, places: torch.Tensor, fill: Any = 0) -> torch.Tensor:
    padded = values.new_full((*places.shape, *values.shape[1:]), fill)
    # PyTorch cannot assign through a mask to its wider unsigned types.
    signed = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
    if values.dtype in signed:
        padded.view(signed[values.dtype])[places] = values.view(signed[values.dtype])
    else:
        padded[places] = values
    return padded


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class TensorBatch(_ByField):
    """An `rm.Batch` with tensors for its arrays. Text and JSON stay in NumPy."""

    data: dict[Any, Any]
    #: These stay in NumPy on the host, for `update_priorities`.
    ids: np.ndarray
    weights: torch.Tensor
    probabilities: torch.Tensor
    priorities: torch.Tensor
    table_size: int
    mask: torch.Tensor | None
    lengths: torch.Tensor | None
    #: What `weights` were divided by, as a logarithm. Known only to a `ReplayDataset`.
    #: A mix has one for each table, which is -inf if that gave no row.
    _log_divisor: float | list[float] | None = None
    missing_shards: tuple[int, ...] = ()
    sources: torch.Tensor | None = None
    stages: torch.Tensor | None = None
    _shared: Any = None

    def padded(self) -> TensorBatch:
        """Episodes or groups as sequences: [batch, time], padded with zeros, and a `mask`."""
        if self.lengths is None or self.mask is not None:
            return self
        places = _places(self.lengths)

        def pad(leaf: Any) -> Any:
            if isinstance(leaf, RaggedTensor):
                return RaggedTensor(leaf.values, _pad(leaf.lengths, places).ravel())
            if isinstance(leaf, torch.Tensor):
                return _pad(leaf, places)
            if isinstance(leaf, rm.Ragged):
                return rm.Ragged(leaf.values, pad(leaf.lengths).ravel())
            padded = np.full(places.shape, blank_for(leaf), leaf.dtype)
            padded[places.cpu().numpy()] = leaf
            return padded

        data = unless_shared(pad, self.data, self._shared, RaggedTensor)
        return dataclasses.replace(self, data=data, mask=places)

    def to(self, device: torch.device | str, *, non_blocking: bool = False) -> TensorBatch:
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> TensorBatch:
        """Called by a `DataLoader` with `pin_memory=True`."""
        return self._map(lambda tensor: tensor.pin_memory())

    def _map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> TensorBatch:
        def on_tensors(leaf: Any) -> Any:
            if isinstance(leaf, RaggedTensor):
                return RaggedTensor(*map(function, leaf))
            return function(leaf) if isinstance(leaf, torch.Tensor) else leaf

        return TensorBatch(**_map_leaves(on_tensors, vars(self)))


def _refuse_to_collate(*_: object, **__: object) -> NoReturn:
    raise rm.InvalidInput(
        "the ReplayDataset makes the batches: give the DataLoader batch_size=None,"
        " or use a ReplayLoader"
    )


default_collate_fn_map[TensorBatch] = _refuse_to_collate


def to_torch(
    batch: Any, device: torch.device | str | None = None, *, non_blocking: bool = False
) -> Any:
    """A `TensorBatch` of a batch. Of a `Message` or its value: the value, with tensors in it.

    A `StepBatch` stays one, with tensors for its fields and `indices`.
    On the CPU the tensors share the arrays' memory.
    """
    if isinstance(batch, rm.StepBatch):
        data, indices = to_torch((batch.data, batch.indices), device, non_blocking=non_blocking)
        return dataclasses.replace(batch, data=data, indices=indices)
    if not isinstance(batch, rm.Batch | TensorBatch):
        value = batch.value if isinstance(batch, rm.Message) else batch
        return _with_tensors(value, lambda each: each.to(device, non_blocking=non_blocking), ())
    names = (
        "data",
        "weights",
        "probabilities",
        "priorities",
        "mask",
        "lengths",
        "sources",
        "stages",
    )
    tensors = TensorBatch(
        ids=batch.ids,
        table_size=batch.table_size,
        missing_shards=batch.missing_shards,
        _shared=batch._shared,
        **{name: _map_leaves(_as_tensor, getattr(batch, name)) for name in names},
    )
    return tensors if device is None else tensors.to(device, non_blocking=non_blocking)


def _with_tensors(
    value: Any, move: Callable[[torch.Tensor], torch.Tensor], path: tuple[Any, ...]
) -> Any:
    if len(path) > MAX_DEPTH:
        raise rm.InvalidInput(f"a value may be nested at most {MAX_DEPTH} deep")
    if isinstance(value, dict):
        return {key: _with_tensors(part, move, (*path, key)) for key, part in value.items()}
    if isinstance(value, list | tuple):
        parts = [_with_tensors(part, move, (*path, n)) for n, part in enumerate(value)]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    if isinstance(value, rm.Ragged) and value.values.dtype.kind not in _TEXT_KINDS:
        return _with_tensors(RaggedTensor(value.values, value.lengths), move, path)
    if isinstance(value, torch.Tensor):
        return move(value)
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in _TEXT_KINDS:
            return value
        if value.dtype.name in ITEM_BYTES:
            array = np.asarray(value)
            # A tensor can be none of read-only, reversed and in another byte order.
            if (
                not (array.flags.writeable and array.dtype.isnative)
                or min(array.strides, default=0) < 0
            ):
                array = array.astype(array.dtype.newbyteorder("="), order="C")
            return move(_as_tensor(array))
    elif value is None or isinstance(value, str | bytes | int | float | rm.Ragged):
        return value
    at = f" at {'.'.join(map(str, path))!r}" if path else ""
    raise rm.InvalidInput(
        f"to_torch takes a batch from a buffer, or a fetched value, got {describe(value)}{at}"
    )


class ReplayDataset(IterableDataset):  # type: ignore[misc]
    """Whole batches from a buffer or a mix, so a `DataLoader` over it needs `batch_size=None`.

    Every worker process and every rank draws on its own connection, with its own randomness.

    Args:
        beta: A number, or a function of the batch's number within one iteration.
        batches: How many one iteration gives, over all worker processes. Default: no end.
        fields, prefetch, timeout: As for `buffer.batches`.
    """

    def __init__(
        self,
        buffer: rm.Buffer | rm.Mix,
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
        if not isinstance(buffer, rm.Buffer | rm.Mix):
            raise rm.InvalidInput(
                f"a ReplayDataset draws from a buffer or a mix, got {describe(buffer)}"
            )
        self._buffer, self._batches = buffer, batches
        self._batch_size = whole_number("the batch size", batch_size, 1, MAX_ROWS)
        self._beta = beta if callable(beta) else real_number("beta", beta)
        self._options: dict[str, Any] = {"prefetch": prefetch, "timeout": timeout}
        self._options["fields"] = field_names(fields)

    def __iter__(self) -> Iterator[TensorBatch]:
        worker = get_worker_info()
        if worker is not None:
            if any(table.address is None for table in _drawn_tables(self._buffer)):
                raise rm.InvalidInput(
                    "a DataLoader's worker processes would draw from stale copies of an in-process"
                    " buffer: use num_workers=0, or rm.serve and rm.connect"
                )
            yield from self._draw(self._buffer, worker.id, worker.num_workers)
        elif _is_distributed():
            # Ranks often share a seed, and would draw the same rows. A copy has its own.
            with contextlib.ExitStack() as copies:
                yield from self._draw(_reconnected(self._buffer, copies), 0, 1)
        else:
            yield from self._draw(self._buffer, 0, 1)

    def _draw(self, buffer: rm.Buffer | rm.Mix, first: int, stride: int) -> Iterator[TensorBatch]:
        # One call for each batch, since a schedule may follow the clock or count its calls.
        @functools.lru_cache(maxsize=1)
        def beta(number: int) -> float:
            # A DataLoader takes batches from its workers in turn.
            given = self._beta(first + number * stride) if callable(self._beta) else self._beta
            return real_number("beta", given)

        count = None if self._batches is None else len(range(first, self._batches, stride))
        if isinstance(buffer, rm.Mix):
            mixed = buffer._with_parts(self._batch_size, beta, **self._options)
            for number, (batch, parts) in enumerate(itertools.islice(mixed, count)):
                divisors = [
                    _log_divisor(table, parts[place], beta(number)) if place in parts else -np.inf
                    for place, table in enumerate(buffer.tables)
                ]
                parts.clear()  # They are as large as the batch.
                yield dataclasses.replace(to_torch(batch), _log_divisor=divisors)
        else:
            batches = buffer.batches(self._batch_size, beta=beta, **self._options)
            for number, batch in enumerate(itertools.islice(batches, count)):
                divisor = _log_divisor(buffer, batch, beta(number))
                yield dataclasses.replace(to_torch(batch), _log_divisor=divisor)


def _log_divisor(table: rm.Buffer, batch: rm.Batch, beta: float) -> float:
    if table.settings.sampler not in ("prioritized", "uniform"):
        return 0.0
    return -beta * float(np.log(batch.table_size * float(batch.probabilities.min())))


def _drawn_tables(buffer: rm.Buffer | rm.Mix) -> list[rm.Buffer]:
    if isinstance(buffer, rm.Buffer):
        return [buffer]
    return [table for table, share in zip(buffer.tables, buffer.shares, strict=True) if share]


def _reconnected(buffer: rm.Buffer | rm.Mix, copies: contextlib.ExitStack) -> Any:
    """With new connections, which `copies` closes. An in-process table stays as it is."""
    if isinstance(buffer, rm.Mix):
        return rm.Mix([_reconnected(table, copies) for table in buffer.tables], buffer.shares)
    if buffer.address is None:
        return buffer
    return copies.enter_context(pickle.loads(pickle.dumps(buffer)))


def align_weights(batch: TensorBatch, group: dist.ProcessGroup | None = None) -> TensorBatch:
    """Divide a `ReplayDataset` batch's weights by the largest on any rank, not on this one.

    Every rank of the group must call it, once for each batch. Without DDP it changes nothing.
    In a batch from a mix, each table's rows are aligned by themselves.
    """
    if not isinstance(batch, TensorBatch) or batch._log_divisor is None:
        raise rm.InvalidInput("align_weights needs a batch from a ReplayDataset")
    if not _is_distributed():
        return batch
    device = _device_for_reducing(dist.get_backend_config(group), batch.weights.device)
    largest = torch.tensor(batch._log_divisor, dtype=torch.float64, device=device)
    dist.all_reduce(largest, dist.ReduceOp.MAX, group)
    log_divisor = largest.tolist()
    if batch.sources is None:
        weights = batch.weights * float(np.exp(batch._log_divisor - log_divisor))
    else:
        with np.errstate(invalid="ignore"):  # for a table that gave no row on any rank
            factors = np.exp(np.subtract(batch._log_divisor, log_divisor))
        weights = batch.weights * batch.weights.new_tensor(factors)[batch.sources]
    return dataclasses.replace(batch, weights=weights, _log_divisor=log_divisor)


def _device_for_reducing(backends: str, preferred: torch.device) -> torch.device:
    """`backends` is like "cpu:gloo,cuda:nccl". A group made without one may serve only GPUs."""
    served = [pair.partition(":")[0] for pair in backends.split(",")]
    if preferred.type in served:
        return preferred
    return torch.device("cpu" if "cpu" in served else served[0])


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
        if isinstance(dataset, rm.Buffer | rm.Mix):
            raise rm.InvalidInput(
                "a ReplayLoader takes a dataset: give it ReplayDataset(buffer, batch_size)"
            )
        if options.setdefault("batch_size", None) is not None:
            raise rm.InvalidInput("the ReplayDataset makes the batches: give batch_size to it")
        for name in ("shuffle", "sampler", "batch_sampler", "drop_last"):
            if options.get(name) not in (None, False):
                raise rm.InvalidInput(
                    f"the table's sampler chooses the rows of whole batches: leave out {name}"
                )
        super().__init__(dataset, **options)
        self._device, self._group, self._has_warned = device, group, False

    def __iter__(self) -> Iterator[TensorBatch]:
        given = 0
        try:
            for batch in super().__iter__():
                # Moved first, since each rank must reduce on its own GPU.
                if self._device is not None and isinstance(batch, TensorBatch):
                    batch = batch.to(self._device)
                given += 1
                # Here and not in the dataset: worker processes cannot talk to other ranks.
                yield align_weights(batch, self._group)
        except GeneratorExit:
            self._report_unseen(given)
            raise

    def _report_unseen(self, given: int) -> None:
        dataset = self.dataset
        if not self.num_workers or not isinstance(dataset, ReplayDataset) or self._has_warned:
            return
        tables = [table.settings for table in _drawn_tables(dataset._buffer)]
        table = next((table for table in tables if table.max_times_sampled is not None), None)
        if table is not None and given != dataset._batches:
            self._has_warned = True
            warn(
                f"the loop ended early, and the items of table {table.name!r} that worker processes"
                " had read ahead are used up unseen: give the ReplayDataset batches= and iterate"
                " to the end, or use num_workers=0"
            )


def _is_distributed() -> bool:
    return bool(dist.is_available() and dist.is_initialized())


def _as_tensor(leaf: Any) -> Any:
    if isinstance(leaf, rm.Ragged) and leaf.values.dtype != object:
        return RaggedTensor(_as_tensor(leaf.values), _as_tensor(leaf.lengths))
    if not isinstance(leaf, np.ndarray) or leaf.dtype == object:
        return leaf
    if leaf.dtype.kind in "Vf" and (name := leaf.dtype.name) in ("bfloat16", *FLOAT8_TYPES):
        if not hasattr(torch, name):
            raise rm.InvalidInput(f"this release of PyTorch has no {name}")
        return torch.from_numpy(leaf.view(f"i{leaf.itemsize}")).view(getattr(torch, name))
    return torch.from_numpy(leaf)


def _map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """As for a `Batch`, but a `RaggedTensor` is a leaf although it is a tuple."""
    return map_leaves(function, value, leaf=RaggedTensor)
