"""A replay buffer for TorchRL's collectors, losses and trainers."""

from __future__ import annotations

import dataclasses
import os
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

import replaymesh as rm
from replaymesh._paths import data_path
from replaymesh._recording.cautions import Cautions
from replaymesh.integrations._streams import Streams
from replaymesh.model.arrays import describe, real_number, whole_number
from replaymesh.model.extras import needs_extra
from replaymesh.model.paths import dotted
from replaymesh.model.settings.table import has_episodes, spans_steps
from replaymesh.protocol.calls import check_timeout
from replaymesh.protocol.messages import MAX_ROWS

with needs_extra("torchrl"):
    import torch
    from tensordict import TensorDict, is_tensor_collection, unravel_key
    from torchrl.data import RandomSampler, SliceSampler
    from torchrl.data.replay_buffers import Sampler
    from torchrl.envs.transforms import Compose

    from replaymesh.integrations._torchrl_batches import priorities_in, to_tensordict
    from replaymesh.integrations._torchrl_steps import TRAJECTORY, Steps

__all__ = ["ROLES", "ReplayBuffer"]

#: Where TorchRL's steps have what a table needs to know.
ROLES = {
    "reward": "next.reward",
    "terminated": "next.terminated",
    "truncated": "next.truncated",
    "next": "next.*",
}
_ARCHIVE = "table.archive"
_BY_PRIORITY = {"prioritized", "highest", "lowest"}


@dataclasses.dataclass(frozen=True)
class _Storage:
    """What collectors and trainers ask of a storage."""

    device: torch.device | None
    #: Or a collector with workers would write made-up steps, and then empty the table.
    initialized: bool = True


class _Exponents:
    """What TorchRL's schedulers set on a sampler. The table does the drawing."""

    buffer: rm.Buffer
    beta: float

    @property
    def alpha(self) -> float:
        return self.buffer.settings.alpha

    @alpha.setter
    def alpha(self, value: float) -> None:
        self.buffer.configure(alpha=value)


class _Items(_Exponents, RandomSampler):  # type: ignore[misc]
    pass


class _Slices(_Exponents, SliceSampler):  # type: ignore[misc]
    pass


class _Writing:
    """What belongs to one process."""

    def __init__(self, buffer: rm.Buffer, timeout: float | None) -> None:
        self.process, self.lock = os.getpid(), threading.RLock()
        self.streams = Streams(buffer, timeout)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class ReplayBuffer:
    """Takes the place of a `TensorDictReplayBuffer`, prioritized or not.

    Args:
        buffer: The table, in-process or connected. Without it, `settings` and `seed` make one in
            this process, whose `roles` default to `ROLES`.
        batch_size: In steps, also for slices, as in TorchRL. For an episode table, in episodes.
        priority_key: The entry that holds priorities, in new steps and after a loss.
        transform: Its inverse is applied to what is written, and it to what is drawn.
        device: Where batches go.
        timeout: Seconds that a call may wait for the buffer.
    """

    def __init__(
        self,
        buffer: rm.Buffer | None = None,
        *,
        batch_size: int | None = None,
        beta: float = 0.4,
        priority_key: str | tuple[str, ...] = "td_error",
        transform: Any = None,
        device: torch.device | str | None = None,
        timeout: float | None = 60,
        **settings: Any,
    ) -> None:
        if buffer is None:
            theirs = sorted(settings.keys() & {"storage", "writer", "eps", "prefetch"})
            if isinstance(settings.get("sampler"), Sampler):
                theirs.append(type(settings["sampler"]).__name__)
            if theirs:
                raise rm.InvalidInput(
                    f"{theirs[0]} is for TorchRL's own buffers: give a table's settings, such as"
                    " capacity=1_000_000, epsilon=1e-8 or sampler='uniform'"
                )
            settings.setdefault("roles", ROLES)
            buffer = rm.Buffer(**settings)
        elif not isinstance(buffer, rm.Buffer):
            raise rm.InvalidInput(f"buffer must be an rm.Buffer, got {describe(buffer)}")
        elif settings:
            raise rm.InvalidInput(
                f"{next(iter(settings))} is no argument beside a buffer: set it on the table"
            )
        table = buffer.settings
        _check_table(table)
        self.buffer, self.priority_key = buffer, unravel_key(priority_key)
        self._length = table.length or 1
        self._timeout = None if timeout is None else check_timeout(timeout)
        self.batch_size = batch_size
        if batch_size is not None:
            self._items_in(batch_size)
        self.storage = self._storage = _Storage(None if device is None else torch.device(device))
        self.sampler = _Items() if table.length is None else _slices_of(table)
        self.sampler.buffer, self.sampler.beta = buffer, real_number("beta", beta)
        self.transform = Compose()
        if transform is not None:
            self.append_transform(transform)
        self._cautions = Cautions()
        self._writing: _Writing | None = _Writing(buffer, self._timeout)
        #: For `write_count`: this object's steps, and the table's items that it leaves out.
        self._steps_written = self._items_before = 0

    def append_transform(self, transform: Any) -> Self:
        self.transform.append(transform)
        self.transform.eval()
        return self

    # --- Writing ---

    def add(self, data: Any) -> None:
        """Store one step, or one for each environment."""
        _check_tensordict(data)
        self.extend(data.unsqueeze(-1))

    def extend(self, data: Any) -> None:
        """Store steps: `[time]`, `[env, time]`, or any shape if they have trajectory ids."""
        _check_tensordict(data)
        if not data.ndim:
            raise rm.InvalidInput(
                "extend needs a TensorDict with a batch size: set one, or use add for one step"
            )
        writing = self._own_writing()
        with writing.lock:
            # A transform may hold steps back.
            if len(self.transform) and (data := self.transform.inv(data)) is None:
                return
            key = self.priority_key
            steps = Steps(data, self.buffer.settings, (key,) if isinstance(key, str) else key)
            if not len(steps):
                return
            self._leave_out_unknown(steps)
            writing.streams.check(nested := steps.nested())
            plan = writing.streams.plan(steps.pieces())
            if plan.has_jumped:
                self._cautions.add(
                    "jump",
                    "a step does not start from the last one's 'next', and no flag ended that"
                    " episode, so it was truncated there. If that was no reset, write steps in"
                    f" order, as [env, time] or with {TRAJECTORY}, and give each collector its own"
                    " ReplayBuffer over the table",
                )
            self._cautions.issue()
            step_bytes = sum(array.nbytes for array in steps.fields.values()) // len(steps)
            writing.streams.write(plan, nested, steps.priorities, step_bytes)
            self._steps_written += len(steps)

    def _own_writing(self) -> _Writing:
        if self._writing is None or self._writing.process != os.getpid():
            self._writing = _Writing(self.buffer, self._timeout)
        return self._writing

    def _leave_out_unknown(self, steps: Steps) -> None:
        """A collector's random steps come first, and lack the outputs of its policy."""
        table, session = self.buffer._table, self.buffer._session
        if table.layout is None:
            with session.lock:
                table.find_layout(session.begin_wait(self._timeout))
        unknown = steps.left_out
        if table.layout is not None:
            known = {field.path for field in table.layout.schema.fields}
            unknown = unknown + [path for path in steps.fields if path not in known]
        for path in unknown:
            steps.fields.pop(path, None)
            self._cautions.add(
                name := dotted(path),
                f"entry {name!r} is left out, since earlier steps lack it, as a collector's random"
                " steps lack the policy's outputs. If the loss needs it, give it to every step."
                " If not, drop it with ExcludeTransform(..., inverse=True)",
            )

    # --- Learning ---

    def sample(
        self, batch_size: int | None = None, return_info: bool = False, *, wait: bool = True
    ) -> Any:
        """Draw a TensorDict with `index`, and from a prioritized table `priority_weight`.

        It waits for the table whatever `wait` says.
        """
        items = self._items_in(self.batch_size if batch_size is None else batch_size)
        data = self._drawn(self.buffer.sample(items, self.sampler.beta, timeout=self._timeout))
        if not return_info:
            return data
        return data, {key: data[key] for key in ("index", "priority_weight") if key in data}

    def __iter__(self) -> Iterator[Any]:
        """Batches without end, which a connected buffer draws ahead."""
        items, sampler = self._items_in(self.batch_size), self.sampler
        for batch in self.buffer.batches(items, lambda _: sampler.beta, timeout=self._timeout):
            yield self._drawn(batch)

    def __getitem__(self, index: Any) -> Any:
        """The items with these ids from `index`, or with `[:]` all of them."""
        if isinstance(index, slice):
            if index != slice(None):
                raise rm.InvalidInput("items have ids and no positions: the only slice is [:]")
            found = self.buffer.scan(MAX_ROWS, fields=[], timeout=self._timeout)
            if not (ids := [batch.ids for batch in found]):
                return TensorDict(batch_size=[0], device=self.storage.device)
            index = np.concatenate(ids)
        elif isinstance(index, int) and index < 0:
            raise rm.InvalidInput(
                f"items have ids and no positions, so there is no [{index}]: use the entry 'index'"
                " of a batch, or [:] for all items"
            )
        return self._drawn(self.buffer.get(index, timeout=self._timeout), is_draw=False)

    def _items_in(self, batch_size: Any) -> int:
        if batch_size is None:
            raise rm.InvalidInput("give batch_size to the ReplayBuffer, or to sample")
        size = whole_number("batch_size", batch_size, 1, MAX_ROWS * self._length)
        if size % self._length:
            raise rm.InvalidInput(
                f"batch_size counts steps, so it must be a multiple of the table's length,"
                f" {self._length}: for {size} slices, ask for {size * self._length}"
            )
        return size // self._length

    def _drawn(self, batch: rm.Batch, is_draw: bool = True) -> Any:
        table = self.buffer.settings
        # The first steps, a file or an archive may have given it fields that it does not declare.
        if (layout := self.buffer._table.layout) is not None:
            for field in layout.schema.fields:
                if field.ragged or field.dtype == "json":
                    name = layout.schema.name_of(field.path)
                    raise _misfit(name, "ragged" if field.ragged else "dtype: json")
        data = to_tensordict(batch, table, is_draw and table.sampler == "prioritized")
        if self.storage.device is not None:
            data = data.to(self.storage.device)
        return self.transform(data) if len(self.transform) else data

    def update_tensordict_priority(self, data: Any) -> None:
        """Set the priorities of a batch that has been through a loss."""
        table = self.buffer.settings
        if table.sampler not in _BY_PRIORITY and table.remover not in _BY_PRIORITY:
            return
        _check_tensordict(data)
        if (errors := data.get(self.priority_key, None)) is not None:
            self.buffer.update_priorities(*priorities_in(data, errors, table.item != "step"))
            return
        self._cautions.add(
            "no priorities",
            f"the batch has no entry {self.priority_key!r}, so its priorities stay as they are:"
            " set priority_key to the entry that the loss writes, or use sampler: uniform",
        )
        self._cautions.issue()

    def update_priority(self, index: Any, priority: Any) -> None:
        """Set one priority for each id."""
        self.buffer.update_priorities(index, priority)

    # --- Looking after it ---

    def __len__(self) -> int:
        return len(self.buffer)

    @property
    def write_count(self) -> int:
        """The steps written through this object, or the table's new items if those are more."""
        inserted = self.buffer.stats(self._timeout).inserted
        return max(self._steps_written, inserted - self._items_before)

    def _set_write_count(self, count: int) -> None:
        self._steps_written = count
        self._items_before = self.buffer.stats(self._timeout).inserted - count

    @property
    def shared(self) -> bool:
        return self.buffer.address is not None

    def share(self, shared: bool = True) -> Self:
        """Collectors call this before they hand the buffer to their workers."""
        if shared and not self.shared:
            raise rm.InvalidInput(
                "worker processes would write to copies of an in-process buffer: use rm.serve, and"
                " give the ReplayBuffer a buffer from rm.connect"
            )
        return self

    def empty(self, empty_write_count: bool = True) -> None:
        """Remove every item, whoever wrote it."""
        writing = self._own_writing()
        with writing.lock:
            writing.streams.end_all()
            self.buffer.clear(self._timeout)
            if empty_write_count:
                self._set_write_count(0)

    def shutdown(self, timeout: float | None = 60) -> None:
        """Close the writers, which ends the open episodes. `buffer` stays open."""
        writing = self._own_writing()
        with writing.lock:
            writing.streams.close(timeout)
        self.buffer.flush(timeout)

    def dumps(self, path: str | os.PathLike[str]) -> None:
        """Save the items and their priorities in this directory."""
        folder = Path(data_path(path))
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise rm.Error(f"cannot save to {folder}: {error.strerror}") from None
        self.buffer.save(folder / _ARCHIVE, self._timeout)

    def loads(self, path: str | os.PathLike[str]) -> None:
        """Replace the table's items with those that `dumps` saved."""
        archive, writing = Path(data_path(path), _ARCHIVE), self._own_writing()
        with writing.lock:
            writing.streams.end_all()
            self._set_write_count(self.buffer.load(archive, False, self._timeout).loaded)

    def state_dict(self) -> dict[str, Any]:
        """The items, in memory. It holds no address and no token."""
        with tempfile.TemporaryDirectory() as directory:
            self.dumps(directory)
            archive = torch.from_numpy(np.fromfile(Path(directory, _ARCHIVE), np.uint8))
        beta = float(self.sampler.beta)
        return {"archive": archive, "write_count": self.write_count, "beta": beta}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if not {"archive", "write_count", "beta"} <= state_dict.keys():
            raise rm.InvalidInput(
                "this is not the state of a ReplayMesh buffer. To bring the items of one of"
                " TorchRL's along, call extend(theirs[:])"
            )
        with tempfile.TemporaryDirectory() as directory:
            state_dict["archive"].numpy(force=True).tofile(Path(directory, _ARCHIVE))
            self.loads(directory)
        self._set_write_count(int(state_dict["write_count"]))
        self.sampler.beta = float(state_dict["beta"])

    def __repr__(self) -> str:
        return f"ReplayBuffer({self.buffer!r}, batch_size={self.batch_size})"


def _check_table(table: rm.Table) -> None:
    if not has_episodes(table):
        raise rm.InvalidInput(
            f"table {table.name!r} has {'stages' if table.stages else 'item: group'}, so it keeps"
            " no trajectories: write to it with extend, and draw from it with to_torch"
        )
    if spans_steps(table) and not {"terminated", "truncated"} <= (table.roles or {}).keys():
        raise rm.InvalidInput(
            f"table {table.name!r} would not see where TorchRL's episodes end: give it the roles"
            f" {ROLES}"
        )
    for path, field in table.fields.items():
        if field.ragged or field.at or field.dtype == "json":
            raise _misfit(path, "ragged" if field.ragged else "at" if field.at else "dtype: json")


def _misfit(path: str, setting: str) -> rm.InvalidInput:
    return rm.InvalidInput(
        f"field {path!r} has {setting} set, so it does not fit a TensorDict's batch size: draw from"
        " this table with to_torch"
    )


def _slices_of(table: rm.Table) -> _Slices:
    """The trainer for TD-MPC2 reads these."""
    is_whole = table.boundary == "drop"
    return _Slices(
        slice_len=table.length,
        traj_key=TRAJECTORY,
        output_layout="batch_time",
        strict_length=is_whole,
        pad_output=not is_whole,
    )


def _check_tensordict(data: Any) -> None:
    if not is_tensor_collection(data):
        raise rm.InvalidInput(f"a TorchRL buffer takes a TensorDict, got {describe(data)}")
