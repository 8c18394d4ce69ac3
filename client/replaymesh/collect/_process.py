"""A worker process, the same on this machine and in a pod: it does the jobs ordered of it.

The main thread plays. A second thread follows the collector's orders and tells it that the process
is alive, however long an episode takes.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
import queue as queues
import secrets
import signal
import socket
import threading
import time
import traceback
from typing import Any

import msgspec

import replaymesh as rm
from replaymesh.collect import _protocol as protocol
from replaymesh.collect._player import Factory, Player
from replaymesh.model.values import decode_value, encode_value

_log = logging.getLogger("replaymesh.collect")
_POLL_SECONDS = 0.5
_IDLE_SECONDS = 5.0
#: Long enough for large parameters to arrive in one try.
_FETCH_SECONDS = 30.0
_MAX_TRACEBACK_CHARACTERS = 50_000


class _Abandoned(BaseException):
    """The job is not wanted, or its input is lost. Not an Exception, so not a policy's failure."""


@dataclasses.dataclass
class _Worker:
    session: str
    player: Player
    parameters: protocol.Reference | None = None
    task: protocol.Reference | None = None


def process_name() -> str:
    """Starts with the pod's name, and differs after a restart in the same pod."""
    return f"{socket.gethostname()}/{secrets.token_hex(4)}"


class WorkerProcess:
    def __init__(self, queue: rm.Buffer, factory: Factory, name: str) -> None:
        self._queue, self._factory, self._name = queue, factory, name
        self._workers: dict[int, _Worker] = {}
        #: From the listener to the main thread: jobs, or the error that ended the listener.
        self._inbox: queues.SimpleQueue[tuple[str, protocol.Job] | Exception] = queues.SimpleQueue()
        # Each is changed by one thread only, and read by the other.
        self._session = ""
        self._ordered: frozenset[int] = frozenset()
        self._finished: frozenset[int] = frozenset()

    def run(self) -> None:
        """Work until SIGTERM or Ctrl-C. Call this in the main thread."""
        threading.Thread(target=self._listen, name="replaymesh-orders", daemon=True).start()
        try:
            signal.signal(signal.SIGTERM, _interrupt)
            self._work()
        except KeyboardInterrupt:
            with contextlib.suppress(rm.Error):
                self._send_briefly(self._queue.writer(timeout=1), protocol.Leaving)
        finally:
            for worker in self._workers.values():
                worker.player.close()

    def _work(self) -> None:
        writer = self._queue.writer()
        while True:
            try:
                # With a timeout, as a signal that lands on another thread does not end the wait.
                entry = self._inbox.get(timeout=_POLL_SECONDS)
            except queues.Empty:
                continue
            if isinstance(entry, Exception):
                raise entry
            session, job = entry
            with contextlib.suppress(_Abandoned):
                self._do(session, job, writer)
            self._finished = (self._finished & self._ordered) | {job.id}

    def _listen(self) -> None:
        try:
            topic, writer = protocol.order_topic(self._queue), self._queue.writer(timeout=1)
            message, beat_seconds, next_beat = None, None, 0.0
            while True:
                with contextlib.suppress(rm.Timeout):
                    wait = beat_seconds or _IDLE_SECONDS
                    message = self._queue.fetch(topic, after=message, timeout=wait)
                    order = _read_order(message.value)
                    if order.session != self._session:
                        next_beat = 0.0
                    self._follow(order)
                    beat_seconds = order.beat_seconds
                if beat_seconds is not None and time.monotonic() >= next_beat:
                    next_beat = time.monotonic() + beat_seconds / 2
                    with contextlib.suppress(rm.Timeout):
                        unfinished = list(self._ordered - self._finished)
                        self._send_briefly(writer, protocol.Alive, unfinished)
        except Exception as error:
            self._inbox.put(error)

    def _follow(self, order: protocol.Order) -> None:
        mine = [job for job in order.jobs if job.process == self._name]
        new = [job for job in mine if job.id not in self._ordered]
        self._session, self._ordered = order.session, frozenset(job.id for job in mine)
        for job in new:
            self._inbox.put((order.session, job))

    def _send_briefly(self, writer: rm.Writer, kind: type[protocol.AnyReport], *args: Any) -> None:
        _send(writer, kind(self._name, self._session, *args), timeout=1)

    def _do(self, session: str, job: protocol.Job, writer: rm.Writer) -> None:
        try:
            result = encode_value(self._play(session, job))
        except (Exception, SystemExit):
            _log.info("worker %d failed", job.worker, exc_info=True)
            text = traceback.format_exc()[-_MAX_TRACEBACK_CHARACTERS:]
            text = text.encode(errors="backslashreplace").decode()
            _send(writer, protocol.Failed(self._name, session, job.id, text), timeout=None)
        else:
            size = protocol.PIECE_BYTES
            count = math.ceil(len(result) / size)
            for index in range(count):
                self._check_wanted(job)
                data = result[index * size : (index + 1) * size]
                piece = protocol.Piece(self._name, session, job.id, index, count, data)
                _send(writer, piece, timeout=None)

    def _play(self, session: str, job: protocol.Job) -> list[dict[str, Any]]:
        self._check_wanted(job)
        worker = self._worker_for(session, job)
        # Forgotten first: a policy that fails half-way through taking new values has neither.
        if job.parameters is not None and job.parameters != worker.parameters:
            worker.parameters = None
            worker.player.set_parameters(self._fetch(job.parameters, job))
            worker.parameters = job.parameters
        if job.task is not None and job.task != worker.task:
            worker.task = None
            worker.player.set_task(self._fetch(job.task, job))
            worker.task = job.task

        episodes: list[dict[str, Any]] = []
        steps = 0
        while len(episodes) < job.episodes or steps < job.steps:
            episode = worker.player.play(
                job.max_episode_steps, job.info_keys, lambda: self._check_wanted(job)
            )
            episodes.append(episode)
            steps += len(episode["reward"])
        return episodes

    def _worker_for(self, session: str, job: protocol.Job) -> _Worker:
        for index, worker in list(self._workers.items()):
            if worker.session != session or (
                index == job.worker and worker.player.seed != job.seed
            ):
                self._workers.pop(index).player.close()
        if job.worker not in self._workers:
            _log.info("playing as worker %d, with seed %d", job.worker, job.seed)
            self._workers[job.worker] = _Worker(session, Player(self._factory, job.seed))
        return self._workers[job.worker]

    def _fetch(self, reference: protocol.Reference, job: protocol.Job) -> Any:
        message = None
        # Another shard may have given us the order before this one has the value.
        while message is None or message.version != reference.version:
            self._check_wanted(job)
            try:
                message = self._queue.fetch(reference.topic, after=message, timeout=_FETCH_SECONDS)
            except rm.Timeout:
                raise _Abandoned from None  # The collector will miss the job, and publish again.
        return decode_value(message.value)

    def _check_wanted(self, job: protocol.Job) -> None:
        if job.id not in self._ordered:
            raise _Abandoned


def _read_order(data: bytes) -> protocol.Order:
    theirs = msgspec.msgpack.decode(data)["format"]
    if theirs != protocol.FORMAT:
        raise rm.Error(
            f"the collector speaks format {theirs} and this worker {protocol.FORMAT}:"
            " install the same release of ReplayMesh in both"
        )
    return msgspec.msgpack.decode(data, type=protocol.Order)


def _send(writer: rm.Writer, report: protocol.Report, timeout: float | None) -> None:
    writer.add({"report": msgspec.msgpack.encode(report)})
    writer.flush(timeout=timeout)


def _interrupt(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A second SIGTERM must not stop the clean-up.
    raise KeyboardInterrupt
