"""Shard processes started by hand, and numbered traffic to run against them."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np

import replaymesh as rm
from replaymesh.model.config import BufferConfig
from replaymesh.transport.credentials import Credentials
from replaymesh.transport.requests import ask_any

UID = "failures"
MIB = 1 << 20


def eventually(check, seconds=20):
    deadline = time.monotonic() + seconds
    while not (outcome := check()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.02)
    return outcome


def free_port():
    """It is left in TIME_WAIT, so for a minute the system gives it only to whoever names it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()):
            listener.accept()[0].close()
        return listener.getsockname()[1]


def ask(address, request, credentials=None):
    """The answer of the one shard at this address."""
    return ask_any(address, credentials or Credentials(), request, 20)[0]


def endpoints(buffer):
    return buffer._session.config.endpoints


def memory_bytes(pid, key):
    """VmRSS is the process's resident memory, and VmHWM the most that it has been."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(key))


@contextlib.contextmanager
def frozen(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


def config_for(addresses, managed=False, **settings):
    table = rm.Table(**{"capacity": 1_000_000, **settings})
    return BufferConfig(
        uid=UID,
        epoch=1,
        shards=len(addresses),
        endpoints=tuple(addresses),
        tables=(table,),
        managed=managed,
    )


class Shard:
    """One shard process, as a pod would run it."""

    def __init__(self, folder, config, ordinal=0, *, secrets=None, launcher=(), **flags):
        self.config_path = folder / "config.json"
        self.config_path.write_text(config.to_json())
        self.log_path = folder / f"shard-{ordinal}.log"
        flags = {
            "config": self.config_path,
            "ordinal": ordinal,
            "memory": 256 * MIB,
            "port": flags.get("port") or config.endpoints[ordinal].rpartition(":")[2],
            "termination_log": folder / "exit",
            "parent": os.getpid(),
            "log_level": "debug",
            **flags,
        }
        arguments = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("REPLAYMESH_")}
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                [*launcher, sys.executable, "-m", "replaymesh_shard", *arguments],
                env=inherited | (secrets or {}),
                stdout=log,
                stderr=log,
            )

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


def numbered(first, count):
    numbers = np.arange(first, first + count)
    return {"number": numbers, "check": numbers[:, None] * np.arange(1, 9)}


def numbers_in(batch):
    assert (batch["check"] == batch["number"][:, None] * np.arange(1, 9)).all()
    return batch["number"]


def assert_each_number_once(buffer, count):
    held = np.sort(np.concatenate([numbers_in(batch) for batch in buffer.scan(8192)]))
    np.testing.assert_array_equal(held, np.arange(count))
    assert buffer.stats().evicted == 0


class Loop:
    """Repeats an action on a thread, and notes the longest time between two that got anywhere."""

    def __init__(self, action, pause=0.005):
        self.longest_gap = 0.0
        self._action, self._pause = action, pause
        self._stop, self._has_begun = threading.Event(), threading.Event()
        self._error = None
        self._thread = threading.Thread(target=self._run, daemon=True)

    def _run(self):
        try:
            self._action()
            progress_at = time.monotonic()
            self._has_begun.set()
            while not self._stop.wait(self._pause):
                has_progressed = self._action() is not False
                self.longest_gap = max(self.longest_gap, time.monotonic() - progress_at)
                if has_progressed:
                    progress_at = time.monotonic()
        except Exception as error:
            self._error = error
            self._has_begun.set()

    def __enter__(self):
        self._thread.start()
        assert self._has_begun.wait(30)
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join(30)
        assert not self._thread.is_alive(), "a call never returned"
        if self._error is not None:
            raise self._error


class Traffic(contextlib.ExitStack):
    """An actor that writes numbered steps, one that polls for weights, and two learners."""

    def __init__(self, address, first=0, limit=1_000_000, steps_at_once=32):
        super().__init__()
        self.written = first
        self._address, self._limit, self._steps_at_once = address, limit, steps_at_once

    def __enter__(self):
        actor, poller, sampler, learner = (
            self.enter_context(rm.connect(self._address)) for _ in range(4)
        )
        self.writer = self.enter_context(actor.writer())
        self._write()
        self.writer.flush()
        actor.publish("policy", "weights")
        batches = learner.batches(32, timeout=30)

        def learn():
            batch = next(batches)
            learner.update_priorities(batch.ids, numbers_in(batch) % 5 + 1.0)

        actions = {
            "add": self._write,
            "poll": lambda: poller.poll("policy") is not None,
            "sample": lambda: numbers_in(sampler.sample(32, timeout=30)),
            "batches": learn,
        }
        self.loops = {name: self.enter_context(Loop(action)) for name, action in actions.items()}
        return self

    def _write(self):
        count = min(self._steps_at_once, self._limit - self.written)
        if count:
            self.writer.extend(numbered(self.written, count))
            self.written += count

    def watch_inserts(self, count_inserted):
        """`add` returns before its steps arrive, so only the shards can tell if it stalls."""
        counts = [0]

        def has_grown():
            counts.append(count_inserted())
            return counts[-1] > counts[-2]

        self.loops["inserts"] = self.enter_context(Loop(has_grown, pause=0.02))

    def assert_nobody_stalled(self):
        gaps = {name: round(loop.longest_gap, 2) for name, loop in self.loops.items()}
        assert max(gaps.values()) < 2, gaps
