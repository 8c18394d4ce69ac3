"""Bare pyzmq, which moves a workload's bytes and does nothing with them. Run as a module, this is
its server: a ROUTER that answers each request with as many bytes as the request's first four say.
"""

from __future__ import annotations

import contextlib
import functools
import subprocess
import sys
from collections.abc import Generator, Iterator, Mapping

import numpy as np
import zmq

from benchmarks.contenders.base import WARM_UP_SECONDS
from benchmarks.plan import Setup, Task
from benchmarks.timing import Reading, measure, run_for
from benchmarks.workloads import WORKLOADS, WrongData

REPLY_BYTES = 1_500_000
#: The fastest found.
REPLIES_UNDER_WAY = 4
ID_BYTES, PRIORITY_BYTES = 8, 4
#: So that a server which has died fails its rows, and does not hang them.
TIMEOUT_MS = 60_000


class Pyzmq:
    def __init__(self, setup: Setup, contact: Mapping[str, str] | None) -> None:
        self.cleanup = contextlib.ExitStack()
        self.contact: dict[str, str] = {}
        self._workload = WORKLOADS[setup.workload]()

    def prepare(self) -> None:
        server = subprocess.Popen([sys.executable, "-m", __name__], stdout=subprocess.PIPE)
        self.cleanup.callback(server.wait)
        self.cleanup.callback(server.kill)
        assert server.stdout
        self._server_pids = [server.pid]
        self._socket = zmq.Context.instance().socket(zmq.DEALER)
        self._socket.rcvtimeo = TIMEOUT_MS
        self._socket.connect(f"tcp://127.0.0.1:{int(server.stdout.readline())}")

    @functools.cached_property
    def _step_bytes(self) -> int:
        [first, *_] = self._workload.steps()
        columns = self._workload.written(np.arange(1))
        return sum(np.asarray(columns.get(name, value)).nbytes for name, value in first.items())

    def _replies(
        self, request_bytes: int, reply_bytes: int, under_way: int
    ) -> Generator[None, None, None]:
        request = reply_bytes.to_bytes(4, "little").ljust(request_bytes, b"\0")
        send, receive, copies = self._socket.send, self._socket.recv, reply_bytes < 65_536
        for _ in range(under_way - 1):
            send(request)
        try:
            while True:
                send(request)
                if len(receive(copy=copies)) != reply_bytes:
                    raise WrongData("a reply has the wrong length")
                yield
        finally:
            for _ in range(under_way - 1):
                receive(copy=False)

    def _measure(self, calls: Iterator[object], items: float, seconds: float) -> Reading:
        run_for(calls, WARM_UP_SECONDS)
        return measure(calls, items, seconds, self._server_pids)

    def add(self, task: Task, seconds: float) -> Reading:
        """One round trip for `size` steps."""
        return self._measure(self._replies(task.size * self._step_bytes, 8, 1), task.size, seconds)

    def online(self, task: Task, seconds: float) -> Reading:
        """One round trip: a step and a batch's priorities go out, and a batch comes back."""
        request_bytes = self._step_bytes + task.size * (ID_BYTES + PRIORITY_BYTES)
        calls = self._replies(request_bytes, task.size * (self._step_bytes + ID_BYTES), 1)
        return self._measure(calls, 1, seconds)

    def learn(self, task: Task, seconds: float) -> Reading:
        """The items' bytes, in large replies of which several are under way."""
        with contextlib.closing(self._replies(4, REPLY_BYTES, REPLIES_UNDER_WAY)) as calls:
            return self._measure(calls, REPLY_BYTES / self._step_bytes, seconds)


def serve() -> None:
    router = zmq.Context.instance().socket(zmq.ROUTER)
    print(router.bind_to_random_port("tcp://127.0.0.1"), flush=True)
    replies = functools.cache(np.random.default_rng(0).bytes)
    while True:
        client, request = router.recv(), router.recv()
        router.send(client, zmq.SNDMORE)
        router.send(replies(int.from_bytes(request[:4], "little")), copy=False)


if __name__ == "__main__":
    serve()
