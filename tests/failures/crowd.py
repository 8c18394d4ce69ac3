"""Many writers, each with a connection of its own, all offering steps at once."""

import contextlib
import os
import random
import resource
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import replaymesh as rm

#: Random, so that nothing compresses.
_NOISE = np.frombuffer(os.urandom(2 << 20), np.uint8)
#: The most bytes in a step: from small messages that need no reservation, to large ones.
_STEP_LIMITS = (4 << 10, 64 << 10, 256 << 10, 1 << 20)
_FLUSH_BYTES = 2 << 20


def table():
    """Its capacity is out of reach, so only memory makes it evict."""
    return rm.Table(capacity=10**9, fields={"blob": {"ragged": True}})


def check(batch):
    for row, start in enumerate(batch["start"]):
        blob = batch["blob"][row]
        assert np.array_equal(blob, _NOISE[start : start + len(blob)])


class Crowd:
    """Each writer has a thread of its own too, so that none waits for another."""

    def __init__(self, server, writers):
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self._buffers = [server.connect() for _ in range(writers)]
        self._writers = [(b.writer(), random.Random(n)) for n, b in enumerate(self._buffers)]
        self._threads = ThreadPoolExecutor(writers)
        self.steps = 0

    def offer(self, total_bytes):
        """Return once the shards have acknowledged this much."""
        share, start = total_bytes // len(self._writers), threading.Barrier(len(self._writers))
        self.steps += sum(self._threads.map(lambda w: _write(*w, share, start), self._writers))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for buffer in self._buffers:
            with contextlib.suppress(rm.Timeout):
                buffer.close(timeout=0)
        self._threads.shutdown()


def _write(writer, sizes, left, start):
    start.wait()
    steps = 0
    while left > 0:
        limit = sizes.choice(_STEP_LIMITS)
        flush_at = max(0, left - min(_FLUSH_BYTES, 16 * limit))
        while left > flush_at:
            first, size = sizes.randrange(1 << 20), min(left, sizes.randint(1, limit))
            writer.add({"start": first, "blob": _NOISE[first : first + size]})
            left -= size
            steps += 1
        writer.flush(timeout=None)
    return steps
