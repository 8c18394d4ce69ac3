"""Runs in a pod: an actor that writes numbered items at a steady pace, and a learner.

Each line on stdin is answered with the counts so far. At its end, the table is scanned.
"""

import json
import os
import sys
import threading
import traceback

import numpy as np

import replaymesh as rm

prefill, per_second = int(sys.argv[1]), float(sys.argv[2])
counts = {"written": 0, "sampled": 0, "evicted": 0}
stopping = threading.Event()


def steps(first, count):
    numbers = np.arange(first, first + count)
    return {"number": numbers, "obs": np.repeat(numbers[:, None], 32, 1).astype(np.float32)}


def act():
    with buffer.writer() as writer:
        while not stopping.wait(5 / per_second):
            writer.extend(steps(counts["written"], 5))
            writer.flush(timeout=None)
            counts["written"] += 5


def learn():
    while not stopping.wait(0.1):
        batch = buffer.sample(32, timeout=None)
        assert (batch["obs"] == batch["number"][:, None]).all()
        buffer.update_priorities(batch.ids, 1.0 + batch["number"] % 7)
        counts["sampled"] += 32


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
    for _ in sys.stdin:
        counts["evicted"] = max(counts["evicted"], buffer.stats().evicted)
        print(json.dumps(counts), flush=True)
    stopping.set()
    for thread in threads:
        thread.join()
    found = np.concatenate([batch["number"] for batch in buffer.scan(8192)])
    times = np.bincount(found, minlength=counts["written"])
    verdict = {"found": len(found), "missing": int((times == 0).sum())}
    print(json.dumps(counts | verdict), flush=True)
