"""Worker processes on this machine, with a private one-shard buffer for their queue."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import secrets
import signal
import threading
import time
from multiprocessing.process import BaseProcess

import replaymesh as rm
from replaymesh.collect._player import Environment, Factory, Policy, import_factory
from replaymesh.collect._process import WorkerProcess, process_name
from replaymesh.collect._protocol import queue_table

_STOP_SECONDS = 3.0
#: A limit, not an allocation. The shard holds the parameters, which may differ for each worker.
_QUEUE_MEMORY = "16Gi"


def pickled_factory(factory: Factory | str) -> bytes:
    if isinstance(factory, str):
        factory = import_factory(factory)
    if not callable(factory):
        raise rm.InvalidInput(f"factory must be a function or 'module:function', got {factory!r}")
    try:
        return pickle.dumps(factory)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise rm.InvalidInput(
            "the factory must be a module's top-level function, or a functools.partial of one,"
            f" so that worker processes can import it: {error}"
        ) from None


class LocalProcesses:
    def __init__(self, factory: bytes, count: int) -> None:
        self._factory = factory
        self._running: dict[str, BaseProcess] = {}
        with contextlib.ExitStack() as stack:
            server = rm.serve([queue_table()], memory=_QUEUE_MEMORY, token=secrets.token_hex())
            stack.enter_context(server)
            self.queue = stack.enter_context(server.connect())
            stack.callback(self._stop_all)
            for _ in range(count):
                self._start_one()
            self._stack = stack.pop_all()

    def __contains__(self, name: str) -> bool:
        return name in self._running

    def exited(self) -> dict[str, int]:
        """The exit codes of those that have ended, by name."""
        return {name: p.exitcode for name, p in self._running.items() if p.exitcode is not None}

    def replace(self, name: str) -> None:
        process = self._running.pop(name)
        process.kill()
        process.join()
        self._start_one()

    def close(self) -> None:
        self._stack.close()

    def _start_one(self) -> None:
        # Spawned, as a fork would copy the caller's threads' locks and its accelerator's state.
        name = process_name()
        process = multiprocessing.get_context("spawn").Process(
            target=_work, args=(self.queue, self._factory, name), daemon=True
        )
        process.start()
        self._running[name] = process

    def _stop_all(self) -> None:
        for process in self._running.values():
            process.terminate()
        deadline = time.monotonic() + _STOP_SECONDS
        for process in self._running.values():
            process.join(max(0, deadline - time.monotonic()))
            process.kill()
            process.join()
        self._running.clear()


def _work(queue: rm.Buffer, factory: bytes, name: str) -> None:
    def build(seed: int) -> tuple[Environment, Policy]:
        # Unpickled as part of a job, so that a failure to import it reaches the caller.
        unpickled: Factory = pickle.loads(factory)
        return unpickled(seed)

    # Ctrl-C goes to the whole process group, and is the caller's to act on.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # The parent still ends us when it exits; this only lets an environment start processes.
    multiprocessing.current_process().daemon = False
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    WorkerProcess(queue, build, name).run()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
