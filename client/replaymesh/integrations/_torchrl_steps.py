"""From a TensorDict to a table's steps, and to the trajectories that they belong to."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray
from tensordict import LazyStackedTensorDict, is_tensor_collection
from tensordict.utils import is_non_tensor

import replaymesh as rm
from replaymesh.integrations._streams import Piece
from replaymesh.model.arrays import as_array
from replaymesh.model.paths import Path, dotted
from replaymesh.model.settings.table import spans_steps

#: A field without elements, whose shape records the further batch axes of a nested TensorDict.
#: It is in the table so that other processes get those too.
AXES = "_batch_size"
MASK, TRAJECTORY = ("collector", "mask"), ("collector", "traj_ids")
DONE, TERMINATED, TRUNCATED = (("next", name) for name in ("done", "terminated", "truncated"))
#: What a draw adds, which must not come back in with a batch that is written again.
_OF_A_DRAW = (("index",), ("priority_weight",), ("collector", "slice_end"))
#: Under `next`, these need not equal the following step's.
_NO_STATE = ("done", "terminated", "truncated", "reward", "state_value", AXES)


class Steps:
    """The steps of one call, flat. The arrays may be the caller's, and are never changed."""

    def __init__(self, data: Any, table: rm.Table, priority_key: Path) -> None:
        self._table, self._roles = table, table.roles or {}
        self.fields: dict[Path, NDArray[Any]] = {}
        #: The entries that only some of the steps have.
        self.left_out: list[Path] = []
        self._read(data, (), data.ndim, data.batch_size.numel())
        for path in _OF_A_DRAW:
            self.fields.pop(path, None)
        if table.n_step and ("steps_to_next_obs",) in self.fields:
            raise rm.InvalidInput(
                "these steps have n-step returns already, from MultiStep or a table with nStep, and"
                " this table's nStep would sum them again: leave one of the two out"
            )
        self._trajectories = self._find_trajectories(data)
        self._drop_padding()
        self.priorities = self._take_priorities(priority_key)
        self._complete_flags()

    def __len__(self) -> int:
        return len(self._trajectories)

    def _read(self, data: Any, prefix: Path, axes: int, count: int) -> None:
        if isinstance(data, LazyStackedTensorDict):
            keys = {key for part in data.tensordicts for key in part.keys()}  # noqa: SIM118
            self.left_out += [(*prefix, key) for key in sorted(keys - set(data.keys()))]
        if data.ndim > axes:
            self.fields[(*prefix, AXES)] = np.empty((count, *data.batch_size[axes:], 0), np.uint8)
        for key in data.keys():  # noqa: SIM118
            path = (*prefix, key)
            try:
                value = data.get(key)
                if is_non_tensor(value):
                    array = np.array(value.tolist(), object)
                elif not is_tensor_collection(value):
                    array = as_array(value)
                else:
                    self._read(value, path, axes, count)
                    continue
                self.fields[path] = array.reshape(count, *array.shape[axes:])
            except (RuntimeError, TypeError) as error:
                raise rm.InvalidInput(
                    f"entry {dotted(path)!r} is not a plain tensor of one shape: {error}"
                ) from None

    def _find_trajectories(self, data: Any) -> NDArray[Any]:
        """Without ids, each environment has one trajectory after the other."""
        count = data.batch_size.numel()
        if (ids := self.fields.get(TRAJECTORY)) is not None:
            return _one_each(TRAJECTORY, ids)
        time = data.names.index("time") if "time" in data.names else data.ndim - 1
        environments = list(data.batch_size)
        environments[time] = 1
        numbers = np.arange(np.prod(environments)).reshape(environments)
        # Negative, so that they are no collector's ids.
        return -2 - np.broadcast_to(numbers, data.batch_size).reshape(count)

    def _drop_padding(self) -> None:
        is_step = self._trajectories != -1  # A collector that is interrupted leaves these.
        if (mask := self.fields.pop(MASK, None)) is not None:
            is_step &= _one_each(MASK, mask) != 0
        if not is_step.all():
            self.fields = {path: array[is_step] for path, array in self.fields.items()}
            self._trajectories = self._trajectories[is_step]

    def _take_priorities(self, key: Path) -> NDArray[Any] | None:
        if (given := self.fields.pop(key, None)) is None:
            return None
        # Checked here, since a call may take several writes.
        if given.dtype == object or not np.isfinite(given).all():
            raise rm.InvalidInput(f"the priorities in {dotted(key)!r} must be finite numbers")
        priorities: NDArray[Any] = given.max(axis=tuple(range(1, given.ndim)))
        return priorities

    def _complete_flags(self) -> None:
        fields = self.fields
        if (done := fields.get(DONE)) is None or done.dtype != bool:
            return
        if self._roles.get("terminated") == dotted(TERMINATED) and TERMINATED not in fields:
            fields[TERMINATED] = done & np.logical_not(fields.get(TRUNCATED, False))
        if self._roles.get("truncated") != dotted(TRUNCATED):
            return
        if TRUNCATED not in fields:
            fields[TRUNCATED] = done & np.logical_not(fields.get(TERMINATED, True))
        elif spans_steps(self._table) and fields[TRUNCATED].shape == done.shape:
            # The trainers set `truncated` without `done` at the end of each batch, for storages
            # that cannot follow a trajectory. Here it would cut returns, stacks and slices short.
            fields[TRUNCATED] = np.logical_and(fields[TRUNCATED], done)

    def pieces(self) -> Iterator[Piece]:
        order = np.argsort(self._trajectories, kind="stable")
        trajectories, ends = self._trajectories[order], self._ends()[order]
        is_cut = trajectories[1:] != trajectories[:-1]
        # Where each item is one step, a reset without a flag does no harm.
        states = self._states() if spans_steps(self._table) else []
        for own, following in states:
            is_cut |= (own[order[1:]] != following[order[:-1]]).any(axis=1) & ~ends[:-1]
        for start, stop in itertools.pairwise(
            [0, *(np.flatnonzero(is_cut) + 1).tolist(), len(self)]
        ):
            places = order[start:stop]
            origin = destination = 0
            for own, following in states:
                origin = xxhash.xxh3_64_intdigest(own[places[0]], origin)
                destination = xxhash.xxh3_64_intdigest(following[places[-1]], destination)
            yield Piece(int(trajectories[start]), places, origin, destination, ends[stop - 1])

    def _ends(self) -> NDArray[np.bool_]:
        ends = np.zeros(len(self), bool)
        for role in ("terminated", "truncated"):
            flags = self.fields.get(tuple(self._roles.get(role, f"next.{role}").split(".")))
            if flags is not None and flags.size == len(self):
                ends |= flags.reshape(-1) != 0
        return ends

    def _states(self) -> list[tuple[NDArray[np.uint8], NDArray[np.uint8]]]:
        """The bytes of each entry that is also under `next`, and of that one."""
        return [
            (_bytes(own), _bytes(following))
            for path, own in sorted(self.fields.items())
            if (following := self.fields.get(("next", *path))) is not None
            and path[-1] not in _NO_STATE
            and (own.dtype, own.shape) == (following.dtype, following.shape)
            and own.dtype != object
            and own.size
        ]

    def nested(self) -> dict[Any, Any]:
        step: dict[Any, Any] = {}
        for path, array in self.fields.items():
            parent = step
            for key in path[:-1]:
                parent = parent.setdefault(key, {})
            parent[path[-1]] = array
        return step


def _one_each(path: Path, array: NDArray[Any]) -> NDArray[Any]:
    if array.size != len(array) or array.dtype.kind not in "biu":
        raise rm.InvalidInput(
            f"entry {dotted(path)!r} must be one integer or bool for each step, got"
            f" {array.dtype}{list(array.shape[1:])}"
        )
    return array.reshape(-1)


def _bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array).reshape(len(array), -1).view(np.uint8)
