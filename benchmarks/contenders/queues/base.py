"""The measurements of rollouts, so that each queue is timed by the very same loop."""

from __future__ import annotations

import abc
import contextlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from benchmarks.contenders.queues.child import Child
from benchmarks.plan import Setup, Task
from benchmarks.rollouts import (
    GENERATED,
    PROMPTED,
    SCORED,
    STAGES,
    WAVE,
    Columns,
    Rollouts,
    check_each_once,
    numbers_in,
)
from benchmarks.timing import Reading, cpu_seconds, measure
from benchmarks.workloads import WrongData

#: So that a server which has died fails its rows, and does not hang them.
TIMEOUT = 60
ROLES = ("driver", *STAGES, "trainer")


class Client(abc.ABC):
    """One process's connection to a queue."""

    @abc.abstractmethod
    def pack(self, groups: Sequence[Columns]) -> Any:
        """The groups as one put takes them. Not timed."""

    @abc.abstractmethod
    def put(self, puts: Sequence[Any]) -> None:
        """Send each, and wait for its acknowledgement."""

    @abc.abstractmethod
    def take(self, fields: Sequence[str], use: Callable[[Columns], object]) -> None:
        """Use a wave's groups in batches of BATCH, and have the queue drop them."""

    @abc.abstractmethod
    def held(self) -> int:
        """How many groups the queue has, by its own count."""


class PipelineClient(Client):
    def pack_stage(self, groups: Sequence[Columns]) -> Any:
        """A stage's fields as `work` sends them. Not timed."""
        return self.pack(groups)

    @abc.abstractmethod
    def work(self, stage: str, size: int, answer: Callable[[Columns], Any]) -> None:
        """Claim a wave's groups, `size` at a time, and add the fields that `answer` gives."""


class Part:
    """What one role does with a wave. Its client is its own."""

    def __init__(self, workload: Rollouts, client: Any, is_pipeline: bool) -> None:
        self._workload, self._client = workload, client
        self._put_fields = PROMPTED if is_pipeline else GENERATED + SCORED
        self._all_fields = PROMPTED * is_pipeline + GENERATED + SCORED
        self._packed: dict[tuple[str, int], dict[tuple[int, ...], Any]] = {}
        self._last: tuple[Columns, Sequence[str]] | None = None

    def _pack(self, role: str, size: int) -> dict[tuple[int, ...], Any]:
        if (role, size) not in self._packed:
            pack = self._client.pack_stage if role in STAGES else self._client.pack
            fields = STAGES[role][1] if role in STAGES else self._put_fields
            runs = (tuple(range(first, first + size)) for first in range(0, WAVE, size))
            self._packed[role, size] = {n: pack(self._workload.chosen(n, fields)) for n in runs}
        return self._packed[role, size]

    def play(self, role: str, size: int, checks_all: bool) -> None:
        if role == "driver":
            return self._client.put(list(self._pack(role, size).values()))
        fields = STAGES[role][0] if role in STAGES else self._all_fields
        seen: list[int] = []

        def read(batch: Columns) -> tuple[int, ...]:
            if checks_all:
                self._workload.check(batch, fields)
            self._last = batch, fields
            seen.extend(numbers := numbers_in(batch))
            return numbers

        def answer(batch: Columns) -> Any:
            if (packed := self._pack(role, size).get(read(batch))) is None:
                raise WrongData("a claim does not hold the groups of one put")
            return packed

        if role in STAGES:
            self._client.work(role, size, answer)
        else:
            self._client.take(fields, read)
        check_each_once(seen)

    def check_end(self) -> None:
        if self._last:
            self._workload.check(*self._last)
        if held := self._client.held():
            raise WrongData(f"{held} groups are left in the queue")


class Queue(abc.ABC):
    """Holds one queue. With the purpose "pipeline", each role has a process of its own."""

    def __init__(self, setup: Setup, contact: Mapping[str, str] | None) -> None:
        self.setup = setup
        self.is_pipeline = setup.purpose == "pipeline"
        self.cleanup = contextlib.ExitStack()
        self.contact: dict[str, str] = {}
        self.server_pids: Sequence[int] = ()
        self._workload = Rollouts(setup.workload)
        self._children: list[Child] = []

    @abc.abstractmethod
    def start(self) -> Any:
        """Start the servers, set `server_pids`, and return what `connect` needs."""

    @abc.abstractmethod
    def connect(self, address: Any) -> Client:
        """In the process that will use it."""

    def _new_part(self, address: Any) -> Part:
        return Part(self._workload, self.connect(address), self.is_pipeline)

    def prepare(self) -> None:
        if self.is_pipeline:
            # Forked before the servers start, while this process has no threads.
            self._children = [self.cleanup.enter_context(Child(self._new_part)) for _ in ROLES]
        address = self.start()
        for child in self._children:
            child.begin(address)
        if not self.is_pipeline:
            self._part = self._new_part(address)

    def pass_through(self, task: Task, seconds: float) -> Reading:
        """One client puts a wave, `size` groups a call, and then takes it."""

        def wave(checks_all: bool) -> None:
            for role in ("driver", "trainer"):
                self._part.play(role, task.size, checks_all)

        reading = self._measure(wave, seconds)
        self._part.check_end()
        return reading

    def pipeline(self, task: Task, seconds: float) -> Reading:
        """The roles take turns with a wave, so that no CPU goes into polling for work."""

        def wave(checks_all: bool) -> None:
            for role, child in zip(ROLES, self._children, strict=True):
                child.call("play", role, task.size, checks_all)

        reading = self._measure(wave, seconds)
        for child in self._children:
            child.call("check_end")
        return reading

    def _measure(self, wave: Callable[[bool], None], seconds: float) -> Reading:
        def children_cpu() -> float:
            return sum(cpu_seconds(child.pid) for child in self._children)

        wave(True)  # The warm-up.
        before = children_cpu()
        reading = measure(map(wave, itertools.repeat(False)), WAVE, seconds, self.server_pids)
        reading["client_cpu"] += (children_cpu() - before) / reading["items"] * 1e6
        del reading["p99"], reading["longest"]  # They are of waves, and not of calls.
        return reading | {"cpu": reading["client_cpu"] + reading["server_cpu"]}
