"""The messages of a crowd of actors, recorded from real clients and played back on time.

Hundreds of clients at once would overload the machine. They would then fall behind and send few
large messages, which is not what a shard gets from actors on machines of their own.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import zmq

from benchmarks.contenders.base import paced
from benchmarks.timing import run_for
from benchmarks.workloads import Step

ACTORS_AT_ONCE = 45
#: In a request's first frame. It names the buffer and holds the token's digest.
ADDRESSEE = slice(16, 42)

Frames = list[bytes]


class Tap(threading.Thread):
    """Stands between clients and a lone shard, and keeps each connection's requests."""

    def __init__(self, shard_address: str) -> None:
        super().__init__()
        self.requests: dict[bytes, list[tuple[float, Frames]]] = collections.defaultdict(list)
        self._shard_address, self._is_stopping = shard_address, False
        self._context: zmq.Context[Any] = zmq.Context()
        self._front = self._context.socket(zmq.ROUTER)
        self.address = f"127.0.0.1:{self._front.bind_to_random_port('tcp://127.0.0.1')}"

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_stopping = True
        self.join()
        self._context.destroy(linger=0)

    def run(self) -> None:
        poller, backs, clients = zmq.Poller(), {}, {}
        poller.register(self._front, zmq.POLLIN)
        while not self._is_stopping:
            for socket, _ in poller.poll(20):
                if socket is not self._front:
                    self._front.send_multipart([clients[socket], *socket.recv_multipart()])
                    continue
                client, *frames = socket.recv_multipart()
                self.requests[client].append((time.perf_counter(), frames))
                if client not in backs:
                    back = backs[client] = self._context.socket(zmq.DEALER)
                    back.connect(f"tcp://{self._shard_address}")
                    clients[back] = client
                    poller.register(back, zmq.POLLIN)
                backs[client].send_multipart(frames)


class Recording(NamedTuple):
    #: For each actor: what it has sent before its steady steps began.
    openings: list[list[Frames]]
    #: In order: the seconds from the start, the actor, and the request.
    requests: list[tuple[float, int, Frames]]
    #: Of all actors, not counting those of the openings.
    steps: int


def record(
    connect: Callable[[str], Any],
    address: str,
    steps: Sequence[Step],
    actors: int,
    pace: int,
    seconds: float,
) -> Recording:
    """Each actor has a connection of its own, and adds `pace` steps a second."""
    openings, requests, count = [], [], 0
    for first in range(0, actors, ACTORS_AT_ONCE):
        numbers = range(first, min(actors, first + ACTORS_AT_ONCE))
        with Tap(address) as tap, contextlib.ExitStack() as stack:
            buffers = [stack.enter_context(connect(tap.address)) for _ in numbers]
            streams = [
                map(buffer.add, itertools.cycle(steps[n * len(steps) // actors :][:1000]))
                for n, buffer in zip(numbers, buffers, strict=True)
            ]
            list(map(next, streams))
            for buffer in buffers:
                buffer.flush()
            adds = map(next, itertools.cycle(streams))
            run_for(paced(adds, 1 / (pace * len(buffers))), 0.5)
            for buffer in buffers:
                buffer.flush()
            stamps = run_for(paced(adds, 1 / (pace * len(buffers))), seconds)
            time.sleep(0.1)
            for buffer in buffers:
                buffer.flush()
        count += len(stamps) - 1
        for sent in tap.requests.values():
            if later := [(at - stamps[0], frames) for at, frames in sent if at > stamps[0]]:
                requests += [(at, len(openings), frames) for at, frames in later]
                openings.append([frames for at, frames in sent if at <= stamps[0]])
    return Recording(openings, sorted(requests), count)


def addressee_at(connect: Callable[[str], Any], address: str) -> bytes:
    with Tap(address) as tap, connect(tap.address) as buffer:
        len(buffer)
    return max(itertools.chain(*tap.requests.values()))[1][0][ADDRESSEE]


@contextlib.contextmanager
def playing(recording: Recording, address: str, addressee: bytes) -> Iterator[Iterator[None]]:
    """Opens the connections to a fresh shard. Each advance sends one request when it is due."""

    def addressed(frames: Frames) -> Frames:
        return [frames[0][: ADDRESSEE.start] + addressee + frames[0][ADDRESSEE.stop :], *frames[1:]]

    context: zmq.Context[Any] = zmq.Context()
    try:
        sockets = [context.socket(zmq.DEALER) for _ in recording.openings]
        for socket, opening in zip(sockets, recording.openings, strict=True):
            socket.rcvtimeo = 60_000
            socket.connect(f"tcp://{address}")
            for frames in opening:
                socket.send_multipart(addressed(frames))
                socket.recv_multipart()
        requests = [(at, sockets[n], addressed(frames)) for at, n, frames in recording.requests]

        def calls() -> Iterator[None]:
            start = time.perf_counter()
            for at, socket, frames in requests:
                if (early := start + at - time.perf_counter()) > 0:
                    time.sleep(early)
                yield socket.send_multipart(frames)
            for _, socket, _ in requests:
                socket.recv_multipart()

        yield calls()
    finally:
        context.destroy(linger=0)
