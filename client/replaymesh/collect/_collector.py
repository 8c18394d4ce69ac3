"""The collector as its caller sees it."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

import replaymesh as rm
from replaymesh.collect._dispatch import Dispatcher, Input, Request
from replaymesh.collect._episodes import Episodes, assemble
from replaymesh.collect._local import LocalProcesses, pickled_factory
from replaymesh.collect._player import Factory
from replaymesh.collect._protocol import check_queue
from replaymesh.model.arrays import whole_number
from replaymesh.model.values import encode_value
from replaymesh.protocol.calls import check_timeout

MAX_WORKERS = 1024
_MAX_COUNT = 2**62


class Collector:
    """Workers that each have an environment and a policy, and play whole episodes on request.

    Give `factory` to run the workers as processes on this machine, or `queue` to use those that
    `replaymesh worker` runs anywhere. Calls from several threads take turns.

    Args:
        factory: A function from a seed to `(environment, policy)`, or its "module:function".
        queue: A connected buffer's table with the settings of `queue_table()`.
        workers: How many. Worker `i` is seeded with `seed + i`.
        max_episode_steps: Episodes are truncated at this length.
        buffer: Where collected steps are stored: an in-process or a connected buffer.
        info_keys: Entries of each step's `info` to keep, under the field `info`.
        patience: Seconds of silence after which a worker's process is given up.
    """

    def __init__(
        self,
        factory: Factory | str | None = None,
        *,
        queue: rm.Buffer | None = None,
        workers: int,
        max_episode_steps: int,
        seed: int = 0,
        buffer: rm.Buffer | None = None,
        info_keys: Sequence[str] = (),
        patience: float = 20.0,
    ) -> None:
        if (factory is None) == (queue is None):
            raise rm.InvalidInput("give either a factory, for local workers, or a queue")
        if queue is not None:
            check_queue(queue)
        if isinstance(info_keys, str) or not all(isinstance(key, str) for key in info_keys):
            raise rm.InvalidInput(f"info_keys must be a list of str, got {info_keys!r}")
        if not isinstance(patience, int | float) or not 1 <= patience <= 86_400:
            raise rm.InvalidInput(f"patience must be 1 to 86400 seconds, got {patience!r}")
        self._factory = None if factory is None else pickled_factory(factory)
        self._queue, self._buffer = queue, buffer
        self._workers = whole_number("workers", workers, 1, MAX_WORKERS)
        self._max_episode_steps = whole_number(
            "max_episode_steps", max_episode_steps, 1, _MAX_COUNT
        )
        self._seed = whole_number("seed", seed, 0, _MAX_COUNT)
        self._info_keys, self._patience = tuple(info_keys), float(patience)

        self._parameters: Sequence[Input | None] = [None] * self._workers
        self._tasks: Sequence[Input | None] = [None] * self._workers
        self._version = 0
        self._lock, self._closed = threading.RLock(), threading.Event()
        self._local: LocalProcesses | None = None
        self._dispatcher: Dispatcher | None = None

    def start(self) -> None:
        """Start the workers now, rather than at the first collection. Harmless if repeated."""
        with self._lock:
            self._started()

    def close(self) -> None:
        """Stop local workers, and end a collection that another thread is waiting for.

        Workers elsewhere stay, for the next collector. The buffer and the queue stay open.
        """
        self._closed.set()
        with self._lock:
            if self._local is not None:
                self._local.close()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def set_parameters(self, parameters: Any, *, version: int | None = None) -> int:
        """Have every policy's `set_parameters` called with a copy, before its next episode.

        Returns the version, which by default is the last plus 1.
        """
        return self._set_parameters(self._for_all("parameters", parameters), version)

    def set_parameters_each(self, parameters: Sequence[Any], *, version: int | None = None) -> int:
        """Like `set_parameters`, but worker `i` gets `parameters[i]`."""
        return self._set_parameters(self._for_each("parameters", parameters), version)

    def set_task(self, task: Any) -> None:
        """Have every environment's `set_task` called with a copy, before its next episode."""
        self._tasks = self._for_all("task", task)

    def set_task_each(self, tasks: Sequence[Any]) -> None:
        """Like `set_task`, but worker `i` gets `tasks[i]`."""
        self._tasks = self._for_each("task", tasks)

    def collect_steps(
        self, steps: int, *, store: bool = True, timeout: float | None = None
    ) -> Episodes:
        """Whole episodes with at least this many steps in all.

        Each worker plays until it has an equal share, and finishes the episode that it is in.
        Taking the first episodes to arrive instead would favour the short ones.
        """
        share = -(-whole_number("steps", steps, 1, _MAX_COUNT) // self._workers)
        return self._collect(0, share, store, timeout)

    def collect_episodes(
        self, per_worker: int, *, store: bool = True, timeout: float | None = None
    ) -> Episodes:
        """Exactly this many episodes from each worker. `store=False` leaves the buffer alone."""
        return self._collect(
            whole_number("per_worker", per_worker, 1, _MAX_COUNT), 0, store, timeout
        )

    def _collect(self, episodes: int, steps: int, store: bool, timeout: float | None) -> Episodes:
        if timeout is not None:
            check_timeout(timeout)
        with self._lock:
            requests = [
                Request(
                    episodes=episodes,
                    steps=steps,
                    max_episode_steps=self._max_episode_steps,
                    info_keys=self._info_keys,
                    parameters=parameters,
                    task=task,
                )
                for parameters, task in zip(self._parameters, self._tasks, strict=True)
            ]
            played = assemble(self._started().run(requests, timeout), self._version)
        if store and self._buffer is not None:
            _store(played, self._buffer, timeout)
        return played

    def _started(self) -> Dispatcher:
        if self._closed.is_set():
            raise rm.Closed("the collector was closed")
        if self._factory is not None and self._local is None:
            self._local = LocalProcesses(self._factory, self._workers)
            self._queue = self._local.queue
        if self._dispatcher is None:
            assert self._queue is not None
            self._dispatcher = Dispatcher(
                self._queue,
                self._local,
                workers=self._workers,
                seed=self._seed,
                patience=self._patience,
                closed=self._closed,
            )
        return self._dispatcher

    def _set_parameters(self, inputs: list[Input], version: int | None) -> int:
        with self._lock:
            self._version = (
                self._version + 1
                if version is None
                else whole_number("version", version, 0, _MAX_COUNT)
            )
            self._parameters = inputs
            return self._version

    def _for_all(self, name: str, value: Any) -> list[Input]:
        return [Input(name, encode_value(value))] * self._workers

    def _for_each(self, name: str, values: Sequence[Any]) -> list[Input]:
        if not isinstance(values, list | tuple) and not getattr(values, "ndim", 0):
            raise rm.InvalidInput(f"expected a list with one entry per worker, got {type(values)}")
        if len(values) != self._workers:
            raise rm.InvalidInput(
                f"expected one entry for each of {self._workers} workers, got {len(values)}"
            )
        return [Input(f"{name}/{index}", encode_value(value)) for index, value in enumerate(values)]


def _store(episodes: Episodes, buffer: rm.Buffer, timeout: float | None) -> None:
    # The caller writes, not the workers, so an episode that was played twice is stored once.
    steps, table = episodes.data, buffer.settings
    if table.max_policy_lag is not None or "policy_version" in table.fields:
        steps = {"policy_version": np.full(episodes.lengths.sum(), episodes.version), **steps}
    with buffer.writer(timeout=timeout) as writer:
        writer.extend(steps)
        writer.flush(timeout=timeout)
