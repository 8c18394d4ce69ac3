"""TorchRL's prioritized buffer and ours for TorchRL, given the same calls and TensorDicts."""

from __future__ import annotations

import abc
import itertools
from collections.abc import Generator, Iterator, Mapping
from typing import Any

import torch
from tensordict import TensorDict

from benchmarks import torchrl_extension
from benchmarks.contenders.base import Contender, Drawn
from benchmarks.workloads import ALPHA, BETA, Array, Step, WrongData

#: Where TorchRL has the vector workload's fields. Those of one number have an axis for it.
_KEYS = {"obs": "observation", "next_obs": ("next", "observation"), "action": "action"}
_COLUMN_KEYS = {"reward": ("next", "reward"), "terminated": ("next", "terminated")}


def _tensordict(steps: Step) -> Any:
    entries = {key: steps[name] for name, key in _KEYS.items()}
    entries |= {key: steps[name][:, None] for name, key in _COLUMN_KEYS.items()}
    entries["next", "truncated"] = steps["terminated"][:, None] & False
    return TensorDict(entries, [len(steps["obs"])])


class _OfTensorDicts(Contender):
    @abc.abstractmethod
    def _open(self) -> Any:
        """The empty buffer."""

    def start(self) -> None:
        torchrl_extension.load()
        self._buffer = self._open()
        for _ in itertools.islice(self.adder(1000, ""), self.capacity // 1000):
            pass
        if len(self._buffer) != self.capacity:
            raise WrongData("the table is not full")

    def adder(self, size: int, how: str) -> Iterator[object]:
        chunks = map(_tensordict, self.workload.chunks(size))
        return map(self._buffer.extend, itertools.cycle(list(chunks)))

    def learner(self, size: int, how: str, errors: Iterator[Array]) -> Generator[Drawn, None, None]:
        while True:
            batch = self._buffer.sample(size)
            batch.set("td_error", torch.from_numpy(next(errors)))
            self._buffer.update_tensordict_priority(batch)
            yield batch, batch.get("priority_weight").numpy()

    def fields(self, batch: Any) -> Mapping[str, Any]:
        columns = {name: batch[key][:, 0].numpy() for name, key in _COLUMN_KEYS.items()}
        return columns | {name: batch[key].numpy() for name, key in _KEYS.items()}


class TorchRL(_OfTensorDicts):
    def _open(self) -> Any:
        from torchrl.data import LazyTensorStorage, TensorDictPrioritizedReplayBuffer

        storage = LazyTensorStorage(self.capacity)
        return TensorDictPrioritizedReplayBuffer(alpha=ALPHA, beta=BETA, storage=storage)

    def flush(self) -> None:
        """Its calls leave nothing queued."""

    def inserted(self) -> int:
        return int(self._buffer.write_count)


class Ours(_OfTensorDicts):
    def _open(self) -> Any:
        from replaymesh.integrations.torchrl import ReplayBuffer

        return ReplayBuffer(capacity=self.capacity, alpha=ALPHA, beta=BETA)

    def flush(self) -> None:
        self._buffer.buffer.flush()

    def inserted(self) -> int:
        return int(self._buffer.buffer.stats().inserted)
