"""Runs in a pod: an actor that writes numbered items at a steady pace, and a learner.

Each line on stdin is answered with the counts so far, and the line "census" with each shard's
numbers. At its end, the table is scanned. Release 0.1.0 runs all but the census too.
"""

import contextlib
import json
import os
import sys
import threading
import traceback

import numpy as np

import replaymesh as rm

#: How many numbers a series has. A float32 is exact for 16 of them.
SERIES = 1_000_000

prefill, per_second, series, flush_seconds = json.loads(sys.argv[1])
base = SERIES * (series or 0)
counts = {"written": 0, "sampled": 0, "evicted": 0}
stopping = threading.Event()


def steps(first, count):
    numbers = base + np.arange(first, first + count)
    return {"number": numbers, "obs": np.repeat(numbers[:, None], 32, 1).astype(np.float32)}


def act():
    with buffer.writer() as writer:
        while not stopping.wait(5 / per_second):
            writer.extend(steps(counts["written"], 5))
            with contextlib.suppress(*[rm.Timeout] if flush_seconds else []):
                writer.flush(timeout=flush_seconds)
            counts["written"] += 5


def learn():
    while not stopping.wait(0.1):
        batch = buffer.sample(32, timeout=None)
        assert (batch["obs"] == batch["number"][:, None]).all()
        buffer.update_priorities(batch.ids, 1.0 + batch["number"] % 7)
        counts["sampled"] += 32


def scan():
    """The ids and the numbers. Without a series, every item must be ours."""
    batches = [(batch.ids.copy(), batch["number"] - base) for batch in buffer.scan(8192)]
    ids, numbers = map(np.concatenate, zip(*batches, strict=True))
    ours = slice(None) if series is None else numbers // SERIES == 0
    return ids[ours], numbers[ours]


def census():
    from replaymesh.model._store import ID_COUNTER_BITS

    ids, numbers = scan()
    shards = ids >> ID_COUNTER_BITS
    return {int(shard): numbers[shards == shard].tolist() for shard in np.unique(shards)}


def fail(failure):
    traceback.print_exception(failure.exc_value)
    os._exit(1)


threading.excepthook = fail
with rm.connect() as buffer:
    with buffer.writer() as writer:
        for first in range(0, prefill, 100):
            writer.extend(steps(first, 100))
    counts["written"] = prefill
    threads = [threading.Thread(target=role, daemon=True) for role in (act, learn)]
    for thread in threads:
        thread.start()
    for line in sys.stdin:
        stats = buffer.stats()
        counts.update(evicted=max(counts["evicted"], stats.evicted), size=stats.size)
        print(json.dumps(census() if line == "census\n" else counts), flush=True)
    stopping.set()
    for thread in threads:
        thread.join()
    found = scan()[1]
    times = np.bincount(found, minlength=counts["written"])
    verdict = {"found": len(found), "missing": np.flatnonzero(times == 0).tolist()}
    print(json.dumps(counts | verdict), flush=True)
