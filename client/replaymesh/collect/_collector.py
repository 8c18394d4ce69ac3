"""The collector as its caller sees it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

import replaymesh as rm
from replaymesh._recording import infos
from replaymesh._recording.cautions import Cautions
from replaymesh._recording.destination import Destination, found_at
from replaymesh.collect._dispatch import Dispatcher, Input, Request
from replaymesh.collect._episodes import Episodes, assemble
from replaymesh.collect._local import LocalProcesses, pickled_factory
from replaymesh.collect._nested import ragged_paths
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
        info_keys: Entries of each step's `info` to keep, under the field `info`. A step that
            lacks one has zeros.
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
        self._info_keys = infos.checked_keys(info_keys)
        if buffer is not None:
            Destination(buffer, None)  # Refuses what is no buffer, before any episode is played.
        if not isinstance(patience, int | float) or not 1 <= patience <= 86_400:
            raise rm.InvalidInput(f"patience must be 1 to 86400 seconds, got {patience!r}")
        self._factory = None if factory is None else pickled_factory(factory)
        self._queue, self._buffer = queue, buffer
        self._workers = whole_number("workers", workers, 1, MAX_WORKERS)
        self._max_episode_steps = whole_number(
            "max_episode_steps", max_episode_steps, 1, _MAX_COUNT
        )
        self._seed = whole_number("seed", seed, 0, _MAX_COUNT)
        self._patience = float(patience)
        self._cautions = Cautions()
        self._seen_keys: set[str] = set()

        self._parameters: Sequence[Input | None] = [None] * self._workers
        self._tasks: Sequence[Input | None] = [None] * self._workers
        self._version = 0
        self._lock, self._closed = threading.RLock(), threading.Event()
        self._local: LocalProcesses | None = None
        self._dispatcher: Dispatcher | None = None
        #: For `boundary: cross`, whose sequences run on from one collection into the next.
        self._lasting_writer: rm.Writer | None = None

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
            writer, self._lasting_writer = self._lasting_writer, None
        if writer is not None:
            writer.close()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # The writer's own exit lets no second error hide the first.
        writer, self._lasting_writer = self._lasting_writer, None
        try:
            self.close()
        finally:
            if writer is not None:
                writer.__exit__(kind)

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
        destination = Destination(self._buffer, timeout) if store and self._buffer else None
        if self._info_keys:
            played.data["info"] = self._completed_info(played, destination)
        if destination is not None:
            self._store(_as_steps(played, destination), destination.buffer, timeout)
        self._cautions.issue()
        return played

    def _store(self, steps: dict[str, Any], buffer: rm.Buffer, timeout: float | None) -> None:
        # The caller writes, not the workers, so an episode that was played twice is stored once.
        with contextlib.ExitStack() as stack:
            if buffer.settings.boundary == "cross":
                with self._lock:
                    writer = self._lasting_writer = self._lasting_writer or buffer.writer()
                writer._timeout = timeout
            else:
                writer = stack.enter_context(buffer.writer(timeout=timeout))
            writer.extend(steps)
            writer.flush(timeout=timeout)

    def _completed_info(self, played: Episodes, destination: Destination | None) -> dict[str, Any]:
        """With zeros for the entries that no step of this collection has."""
        count, found = int(played.lengths.sum()), played["info"]
        columns = {
            keys: infos.Column(values, np.ones(count, bool)) for keys, values in infos.leaves(found)
        }
        fields = infos.InfoFields(self._info_keys, destination)
        info = fields.completed(columns, count)
        with self._lock:
            self._seen_keys.update(found)
            fields.report_unseen(self._cautions, self._seen_keys)
        return info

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


def _as_steps(episodes: Episodes, destination: Destination) -> dict[str, Any]:
    """As the table takes them. A new table gets its fields from them."""
    steps, table = episodes.data, destination.buffer.settings
    is_named = "policy_version" in table.fields or "policy_version" in (table.roles or {})
    if table.max_policy_lag is not None or is_named:
        versions = np.full(episodes.lengths.sum(), episodes.version)
        if found_at(steps, destination.path_of("policy_version")) is None:
            steps = {"policy_version": versions, **steps}
    steps = destination.renamed(steps)
    destination.declare(steps, ragged_paths(steps), lambda trial: trial.writer().extend(steps))
    return steps
