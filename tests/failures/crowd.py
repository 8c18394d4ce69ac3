"""Many writers, each with a connection of its own, all offering steps at once."""

import contextlib
import os
import random
import resource
import time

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
    """One thread serves all the writers in turn, none of which waits for another.

    With a thread each, in one process, they would spend the machine on waking each other.
    """

    def __init__(self, server, writers):
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self._buffers = [server.connect() for _ in range(writers)]
        for buffer in self._buffers:
            buffer._session.on_work = None  # no background thread
        self._writers = [buffer.writer() for buffer in self._buffers]
        self._random = random.Random(0)
        self.steps = 0

    def offer(self, total_bytes):
        """Return once the shards have acknowledged this much."""
        share = total_bytes // len(self._writers)
        busy = [self._write(writer, share) for writer in self._writers]
        while busy := [turns for turns in busy if next(turns, False)]:
            time.sleep(0.001)

    def _write(self, writer, left):
        while left > 0:
            limit = self._random.choice(_STEP_LIMITS)
            flush_at = max(0, left - min(_FLUSH_BYTES, 16 * limit))
            while left > flush_at:
                start = self._random.randrange(1 << 20)
                size = min(left, self._random.randint(1, limit))
                writer.add({"start": start, "blob": _NOISE[start : start + size]})
                left -= size
                self.steps += 1
            while not _has_flushed(writer):
                yield True

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for buffer in self._buffers:
            with contextlib.suppress(rm.Timeout):
                buffer.close(timeout=0)


def _has_flushed(writer):
    try:
        writer.flush(timeout=0)
    except rm.Timeout:
        return False
    return True
