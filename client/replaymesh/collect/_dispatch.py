"""Gets one job done for each worker, by whichever processes are there, and in spite of failures.

A worker is a number, a seed, and the environment and policy built from it. It stays in one process
for as long as that process answers. One rule covers dead processes, lost orders and lost results:
a job of which nothing has been heard for `patience` seconds is given out again, from its start.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import logging
import secrets
import threading
import time
from collections.abc import Sequence
from typing import Any

import msgspec

import replaymesh as rm
from replaymesh.collect import _protocol as protocol
from replaymesh.collect._local import LocalProcesses
from replaymesh.model.values import decode_value

#: How often a worker may lose its process in one call, before it is taken to be the cause.
MAX_LOSSES = 3
_TICK_SECONDS = 0.1
_LOG_SECONDS = 30.0
_log = logging.getLogger("replaymesh.collect")


class WorkerError(rm.Error):
    """A worker's code raised, and the message has its traceback; or its process keeps dying."""


@dataclasses.dataclass(eq=False)
class Input:
    """Parameters or a task, encoded, for one worker or for all."""

    #: Tells its topic from those of the other inputs.
    name: str
    data: bytes
    version: int = dataclasses.field(default_factory=lambda: secrets.randbits(48))
    published: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """What one call wants of one worker."""

    episodes: int
    steps: int
    max_episode_steps: int
    info_keys: tuple[str, ...]
    parameters: Input | None
    task: Input | None


@dataclasses.dataclass
class _Pending:
    """A request that has not been answered yet."""

    request: Request
    #: When the job was last heard of or, while there is none, since when that has been so.
    heard: float
    job: protocol.Job | None = None
    pieces: dict[int, bytes] = dataclasses.field(default_factory=dict)
    losses: int = 0


class Dispatcher:
    """Not thread-safe, except that `closed` may be set from anywhere."""

    def __init__(
        self,
        queue: rm.Buffer,
        local: LocalProcesses | None,
        *,
        workers: int,
        seed: int,
        patience: float,
        closed: threading.Event,
    ) -> None:
        self._queue, self._local, self._closed = queue, local, closed
        self._patience = patience
        self._session = secrets.token_hex(8)
        self._job_ids = itertools.count(secrets.randbits(48))
        #: The processes that have answered and not been lost since, each with when it last did.
        self._processes: dict[str, float] = {}
        #: Those that said goodbye, whose earlier reports may still arrive from other shards.
        self._departed: collections.deque[str] = collections.deque(maxlen=workers + 100)
        self._hosts: list[str | None] = [None] * workers
        # A worker that moves gets a seed that none has had, or it would play old episodes again.
        self._seeds = [seed + index - workers for index in range(workers)]
        self._pending: dict[int, _Pending] = {}
        self._results: dict[int, list[dict[str, Any]]] = {}
        self._failed_starts = 0
        #: Seconds spent reading the queue. No process is blamed for silence while we were away.
        self._clock = 0.0
        self._publish(beat_seconds=None)

    def run(self, requests: Sequence[Request], timeout: float | None) -> list[list[dict[str, Any]]]:
        """Each worker's episodes."""
        self._check_still_in_charge()
        self._pending = {i: _Pending(request, self._clock) for i, request in enumerate(requests)}
        self._results, self._failed_starts = {}, 0
        self._spread_out()
        try:
            self._wait(timeout)
            return [self._results[index] for index in range(len(requests))]
        finally:
            self._pending, self._results = {}, {}
            with contextlib.suppress(rm.Error):
                self._check_still_in_charge()
                self._publish(beat_seconds=None)

    def _wait(self, timeout: float | None) -> None:
        started = logged = now = time.monotonic()
        published = -self._patience
        while self._pending:
            if self._closed.is_set():
                raise rm.Closed("the collector was closed")
            if timeout is not None and now - started > timeout:
                raise rm.Timeout(f"after {timeout:g} s, {self._reason_for_waiting()}")
            if now - logged > _LOG_SECONDS:
                logged = now
                _log.warning("after %.0f s, %s", now - started, self._reason_for_waiting())

            self._notice_losses()
            # Repeated now and then, since a shard without storage forgets it in a restart.
            if self._assign() or self._clock - published >= self._patience / 2:
                self._check_still_in_charge()
                self._publish(beat_seconds=self._patience / 10)
                published = self._clock
            self._read_one_report()
            before, now = now, time.monotonic()
            self._clock += min(now - before, 2 * _TICK_SECONDS)

    def _read_one_report(self) -> None:
        try:
            data = self._queue.sample(1, timeout=_TICK_SECONDS)["report"][0]
            report = msgspec.msgpack.decode(data, type=protocol.AnyReport)
        except rm.Timeout:
            return
        except msgspec.DecodeError as error:
            _log.warning("ignoring an item on the collector's queue: %s", error)
            return
        process = report.process
        is_gone = process in self._departed or (self._local and process not in self._local)
        if report.session != self._session or is_gone:
            return
        if isinstance(report, protocol.Leaving):
            self._departed.append(process)
            self._lose(process, None)
            return
        self._processes[process] = self._clock
        jobs = report.jobs if isinstance(report, protocol.Alive) else [report.job]
        for index, pending in list(self._pending.items()):
            if pending.job is not None and pending.job.id in jobs:
                self._take(report, index, pending)

    def _take(self, report: protocol.Report, index: int, pending: _Pending) -> None:
        pending.heard = self._clock
        if isinstance(report, protocol.Failed):
            raise WorkerError(f"worker {index} failed in {report.process}:\n{report.traceback}")
        if isinstance(report, protocol.Piece):
            pending.pieces[report.index] = report.data
            if len(pending.pieces) == report.count:
                data = b"".join(piece for _, piece in sorted(pending.pieces.items()))
                self._results[index] = decode_value(data)
                del self._pending[index]

    def _notice_losses(self) -> None:
        for process, code in (self._local.exited() if self._local else {}).items():
            self._failed_starts += process not in self._processes
            self._lose(process, f"its process exited with code {code}")
            if self._failed_starts >= max(MAX_LOSSES, len(self._hosts) + 1):
                raise WorkerError(
                    f"worker processes exit with code {code} as they start. Each imports the main"
                    " script, so that must make its Collector under `if __name__ == '__main__':`"
                )
        for pending in self._pending.values():
            if pending.job is not None and self._clock - pending.heard > self._patience:
                cause = f"nothing was heard of it for {self._patience:g} s (see `patience`)"
                self._lose(pending.job.process, cause)

    def _lose(self, process: str, cause: str | None) -> None:
        """Take a process's workers from it. A cause of None is nobody's fault."""
        self._processes.pop(process, None)
        self._hosts = [None if host == process else host for host in self._hosts]
        if self._local:
            self._local.replace(process)
        for index, pending in self._pending.items():
            if pending.job is None or pending.job.process != process:
                continue
            _log.warning("worker %d starts again: %s", index, cause or f"{process} is leaving")
            pending.job, pending.pieces, pending.heard = None, {}, self._clock
            if cause is not None:
                pending.losses += 1
                if pending.losses >= MAX_LOSSES:
                    raise WorkerError(f"worker {index} was lost {MAX_LOSSES} times; last, {cause}")
                for given in filter(None, (pending.request.parameters, pending.request.task)):
                    given.published = False  # The lost job may have lacked these values.

    def _assign(self) -> bool:
        """Give out the jobs that a process can be found for, and say whether there were any."""
        assigned = False
        for index, pending in self._pending.items():
            if pending.job is not None:
                continue
            process = self._hosts[index] or self._find_host(index, self._clock - pending.heard)
            if process is None:
                continue
            request = pending.request
            pending.job = protocol.Job(
                id=next(self._job_ids),
                process=process,
                worker=index,
                seed=self._seeds[index],
                episodes=request.episodes,
                steps=request.steps,
                max_episode_steps=request.max_episode_steps,
                info_keys=request.info_keys,
                parameters=self._reference(request.parameters),
                task=self._reference(request.task),
            )
            pending.heard, assigned = self._clock, True
        return assigned

    def _find_host(self, index: int, waited: float) -> str | None:
        load = collections.Counter(self._hosts)
        process = min(self._answering(), key=load.__getitem__, default=None)
        # A worker waits for a free process before it shares one. Local ones always come.
        if process is None or (load[process] and (self._local or waited < self._patience)):
            return None
        self._hosts[index] = process
        self._seeds[index] += len(self._hosts)
        return process

    def _answering(self) -> list[str]:
        oldest = self._clock - self._patience
        return [process for process, heard in self._processes.items() if heard >= oldest]

    def _spread_out(self) -> None:
        """Free workers that share a process, as far as idle processes have turned up for them."""
        idle = len(set(self._answering()) - set(self._hosts)) - self._hosts.count(None)
        for index, host in enumerate(self._hosts):
            if idle > 0 and host is not None and host in self._hosts[:index]:
                self._hosts[index], idle = None, idle - 1

    def _reference(self, given: Input | None) -> protocol.Reference | None:
        if given is None:
            return None
        topic = f"{self._queue.settings.name}/{given.name}"
        if not given.published:
            self._queue.publish(topic, given.data, version=given.version)
            given.published = True
        return protocol.Reference(topic, given.version)

    def _publish(self, beat_seconds: float | None) -> None:
        order = protocol.Order(
            format=protocol.FORMAT,
            session=self._session,
            beat_seconds=beat_seconds,
            jobs=[pending.job for pending in self._pending.values() if pending.job is not None],
        )
        self._queue.publish(protocol.order_topic(self._queue), msgspec.msgpack.encode(order))

    def _check_still_in_charge(self) -> None:
        if self._local:
            return
        latest = self._queue.poll(protocol.order_topic(self._queue))
        if latest is not None and msgspec.msgpack.decode(latest.value)["session"] != self._session:
            raise rm.Closed(
                f"a newer collector has taken over the queue {self._queue.settings.name!r}:"
                " two that run at once need a queue each"
            )

    def _reason_for_waiting(self) -> str:
        playing = [index for index, pending in self._pending.items() if pending.job is not None]
        homeless = [index for index in self._pending if index not in playing]
        reasons = [f"workers {playing} have not finished their episodes"] if playing else []
        if homeless:
            name = self._queue.settings.name
            cure = "they are starting" if self._local else f"run `replaymesh worker --queue {name}`"
            reasons.append(f"workers {homeless} have no process: {cure}")
        return ", and ".join(reasons)
