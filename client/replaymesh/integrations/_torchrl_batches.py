"""From a table's batch to the TensorDict that TorchRL's losses read, and back to priorities."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import NonTensorStack, TensorDict

import replaymesh as rm
from replaymesh.integrations._torchrl_steps import AXES, MASK
from replaymesh.integrations.torch import _as_tensor
from replaymesh.model.arrays import as_array


def to_tensordict(batch: rm.Batch, table: rm.Table, is_weighted: bool) -> Any:
    """It shares the batch's memory."""
    batch = batch.padded()
    data, mask = batch.data, batch.mask
    shape = batch.ids.shape if mask is None else mask.shape
    of_items: dict[str, NDArray[Any]] = {"index": batch.ids}
    if is_weighted:
        of_items["priority_weight"] = batch.weights
    if mask is not None:
        of_items = {key: np.repeat(each[:, None], shape[1], 1) for key, each in of_items.items()}
        is_last = np.arange(shape[1]) == mask.sum(axis=1, keepdims=True) - 1
        data.setdefault("collector", {}).update(mask=mask, slice_end=is_last[..., None])
        if "is_init" in data:
            data["is_init"][:, 0] = True  # A recurrent module starts from the stored state there.
    if table.n_step:
        data["steps_to_next_obs"] = _steps_of(data["discount"], table.n_step, table.gamma)
        data["discount"] = data["discount"][:, None]  # as TorchRL's rewards are
    result = _nested(data | of_items, torch.Size(shape))
    if mask is not None:
        result.refine_names(None, "time")
    return result


def _steps_of(discount: NDArray[Any], n_step: int, gamma: float) -> NDArray[np.int64]:
    """`discount` is `gamma ** steps`. Where that does not tell, the number has no effect."""
    steps = np.full(len(discount), n_step)
    if 0 < gamma < 1:
        tells = discount > 0
        steps[tells] = np.rint(np.log(discount[tells]) / math.log(gamma)).clip(1, n_step)
    return steps


def _nested(data: Any, shape: torch.Size) -> Any:
    if isinstance(data, tuple):
        data = dict(zip(getattr(data, "_fields", range(len(data))), data, strict=True))
    if AXES in data:
        shape = torch.Size(data.pop(AXES).shape[:-1])
    entries = {}
    for key, value in data.items():
        if type(value) is not np.ndarray:
            entries[str(key)] = _nested(value, shape)
        elif value.dtype.kind in "biufc":
            entries[str(key)] = torch.from_numpy(value)
        elif value.dtype == object:
            entries[str(key)] = NonTensorStack.from_list(value.tolist())
        else:
            entries[str(key)] = _as_tensor(value)
    return TensorDict(entries, shape)


def priorities_in(data: Any, errors: Any, by_slice: bool) -> tuple[NDArray[Any], NDArray[Any]]:
    """Each item's id and largest error, also from slices that the learner has reshaped."""
    if (index := data.get("index", None)) is None:
        raise rm.InvalidInput("priorities need the entry 'index' that sample gave the batch")
    ids, values = as_array(index).reshape(-1), as_array(errors)
    if len(ids) != data.batch_size.numel():
        raise rm.InvalidInput(
            f"'index' has the shape {list(index.shape)}, in a batch of {list(data.batch_size)}"
        )
    values = values.reshape(-1) if values.size == len(ids) else values.reshape(len(ids), -1).max(1)
    if not by_slice:
        return ids, values
    if (mask := data.get(MASK, None)) is not None:
        is_step = as_array(mask).reshape(-1)
        ids, values = ids[is_step], values[is_step]
    ids, items = np.unique(ids, return_inverse=True)
    largest = np.full(len(ids), -np.inf)
    with np.errstate(invalid="ignore"):  # A NaN goes on, and the buffer refuses it.
        np.maximum.at(largest, items, values.astype(np.float64))
    return ids, largest
