"""The measurements that all contenders share, so that each is timed by the very same loop."""

from __future__ import annotations

import abc
import collections
import contextlib
import itertools
import math
import select
import sys
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from benchmarks.plan import Setup, Task
from benchmarks.timing import Reading, await_idle, measure, resident_bytes, run_for
from benchmarks.workloads import WORKLOADS, Array, Cameras, WrongData

WARM_UP_SECONDS = 0.15
#: More than a contender may have fetched ahead while it was idle.
WARM_UP_BATCHES = 16
BUSY_SECONDS = 0.005

#: A batch as its contender returns it, and its importance weights.
Drawn = tuple[Any, Array]


class Contender(abc.ABC):
    """Holds one table, or with `contact` is one more client of a table that another holds."""

    def __init__(self, setup: Setup, contact: Mapping[str, str] | None) -> None:
        self.setup = setup
        self.workload = WORKLOADS[setup.workload]()
        self.capacity = setup.capacity or self.workload.capacity
        self.has_large_batches = isinstance(self.workload, Cameras)
        self.warm_up_batches = WARM_UP_BATCHES
        self.cleanup = contextlib.ExitStack()
        self.contact = dict(contact or {})
        self.server_pids: Sequence[int] = ()
        self.empty_server_bytes = 0
        self._filled: Reading = {}
        self._adders: dict[tuple[int, str], Iterator[object]] = {}

    @abc.abstractmethod
    def start(self) -> None:
        """Make the table, fill it, and set `contact` if other processes can reach it."""

    @abc.abstractmethod
    def adder(self, size: int, how: str) -> Iterator[object]:
        """Endless: each advance is one call that writes `size` steps."""

    @abc.abstractmethod
    def learner(self, size: int, how: str, errors: Iterator[Array]) -> Generator[Drawn, None, None]:
        """Endless: each advance draws a batch, weighs it and updates its priorities."""

    @abc.abstractmethod
    def fields(self, batch: Any) -> Mapping[str, Any]:
        """The batch under the workload's names. Not timed."""

    @abc.abstractmethod
    def flush(self) -> None:
        """Return once the table holds every write and priority."""

    @abc.abstractmethod
    def inserted(self) -> int:
        """How many items the table has ever taken, by its own count."""

    def prepare(self) -> None:
        self.start()
        self._filled = self.resident(Task("resident"), 0)

    def check(self, drawn: Drawn, rows: int) -> None:
        batch, weights = drawn
        self.workload.check(self.fields(batch), rows)
        if weights.shape != (rows,) or not 0 < weights.min() <= weights.max() <= 1.0001:
            raise WrongData("the importance weights are not between 0 and 1")

    def add(self, task: Task, seconds: float) -> Reading:
        # A writer lasts from round to round, so that its episodes go on.
        key = (task.size, task.how)
        if key not in self._adders:
            self._adders[key] = self.adder(*key)
        calls = self._adders[key]
        if task.pace:
            calls = paced(calls, task.size / task.pace)
        run_for(calls, WARM_UP_SECONDS)
        self.flush()
        before = self.inserted()
        reading = measure(calls, task.size, seconds, self.server_pids, self.flush)
        if (arrived := self.inserted() - before) < reading["items"]:
            raise WrongData(f"{reading['items']} steps were added, and only {arrived} arrived")
        return reading

    def learn(self, task: Task, seconds: float) -> Reading:
        """With `how` "sleeping" or "spinning", the learner is busy for 5 ms a step.

        With "throughout", it goes on until the runner says that the tasks beside it are done.
        """
        errors = np.abs(np.random.default_rng(0).standard_normal((61, task.size), np.float32))
        latest: collections.deque[Drawn] = collections.deque(maxlen=1)
        busy: list[float] = []
        with contextlib.closing(
            self.learner(task.size, task.how, itertools.cycle(errors))
        ) as draws:
            self.check(next(draws), task.size)
            calls: Iterator[object] = map(latest.append, draws)
            if task.how in ("sleeping", "spinning"):
                calls = map(busy.append, (_work(task.how) for _ in calls))
            for _ in range(self.warm_up_batches):
                next(calls)
            run_for(calls, WARM_UP_SECONDS)
            busy.clear()
            if task.how == "throughout":
                calls, seconds = _until_told(calls), math.inf
            reading = measure(calls, task.size, seconds, self.server_pids)
        self.check(latest.pop(), task.size)
        self.flush()
        if self.has_large_batches:
            await_idle(self.server_pids)  # Or the next probe would run beside the prefetching.
        busy_per_step = float(np.mean(busy)) if busy else 0
        return reading | {"wait": (task.size / reading["rate"] - busy_per_step) * 1e3}

    def resident(self, task: Task, seconds: float) -> Reading:
        """The server's growth over an empty one: now, or with `how` "filled" once first full."""
        if task.how == "filled":
            return self._filled
        growth = resident_bytes(self.server_pids) - self.empty_server_bytes
        return {"resident": growth / self.capacity}


def paced(calls: Iterator[object], interval: float) -> Iterator[object]:
    due = time.perf_counter()
    while True:
        due += interval
        if (early := due - time.perf_counter()) > 0:
            time.sleep(early)
        yield next(calls)


def _until_told(calls: Iterator[object]) -> Iterator[object]:
    for number in itertools.count(1):
        yield next(calls)
        if number % 64 == 0 and select.select([sys.stdin], [], [], 0)[0]:
            return


def _work(how: str) -> float:
    """A training step: waiting for an accelerator, or running Python with the GIL held."""
    start = time.perf_counter()
    if how == "sleeping":
        time.sleep(BUSY_SECONDS)
    while time.perf_counter() - start < BUSY_SECONDS:
        pass
    return time.perf_counter() - start
