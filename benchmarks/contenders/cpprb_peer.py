"""cpprb, in the fastest configuration found for it.

A vector step is one column, packed before the clock starts. Atari frames are stored once each,
through `stack_compress` and `next_of`.
"""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterator, Mapping
from typing import Any

import cpprb
import numpy as np

from benchmarks.contenders.base import Contender, Drawn
from benchmarks.workloads import ALPHA, BETA, STACK, Array, Atari, Vector, WrongData


class Cpprb(Contender):
    def start(self) -> None:
        self._inserted = 0
        columns = {"row": {"shape": self.workload.packed().shape[1]}}
        options = {}
        if isinstance(self.workload, Atari):
            columns["obs"] = {"shape": (84, 84, STACK), "dtype": np.uint8}
            options = {"next_of": "obs", "stack_compress": "obs"}
        self._buffer = cpprb.PrioritizedReplayBuffer(self.capacity, columns, alpha=ALPHA, **options)
        if isinstance(self.workload, Atari):
            self._fill_atari(self.workload)
        else:
            for _ in itertools.islice(self.adder(1000, ""), self.capacity // 1000):
                pass
        if self._buffer.get_stored_size() != self.capacity:
            raise WrongData("the table is not full")

    def _fill_atari(self, atari: Atari) -> None:
        for place, row in enumerate(atari.packed()):
            step = atari.sampled(np.array([place]))
            stacks = {name: np.moveaxis(step[name][0], 0, -1) for name in ("obs", "next_obs")}
            self._buffer.add(row=row, **stacks)
            if step["terminated"] or step["truncated"]:
                self._buffer.on_episode_end()

    def adder(self, size: int, how: str) -> Iterator[object]:
        for rows in itertools.cycle(np.split(self.workload.packed(), self.workload.length // size)):
            self._inserted += size
            yield self._buffer.add(row=rows)

    def learner(self, size: int, how: str, errors: Iterator[Array]) -> Generator[Drawn, None, None]:
        while True:
            batch = self._buffer.sample(size, BETA)
            self._buffer.update_priorities(batch["indexes"], next(errors))
            yield batch, batch["weights"]

    def fields(self, batch: Any) -> Mapping[str, Any]:
        if isinstance(self.workload, Vector):
            return Vector.unpack(batch["row"])
        stacks = {name: np.moveaxis(batch[name], -1, 1) for name in ("obs", "next_obs")}
        return stacks | Atari.unpack(batch["row"])

    def flush(self) -> None:
        """Its calls leave nothing queued."""

    def inserted(self) -> int:
        # It keeps no total, only its place in the ring.
        if self._buffer.get_next_index() != self._inserted % self.capacity:
            raise WrongData("the table did not take every step")
        return self._inserted
