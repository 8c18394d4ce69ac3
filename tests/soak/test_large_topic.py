"""3 GB of arrays reach four readers, while new versions keep coming."""

import multiprocessing
import os
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import replaymesh as rm
from tests.failures.support import MIB, memory_bytes

LAYERS, WORDS, READERS, FETCHES = 30, 25_000_000, 4, 3
TOTAL_BYTES = LAYERS * WORDS * 4


def layers_of(ramp):
    """Overlapping views, so that 3 GB take 100 MB here."""
    return {f"layers.{n}": ramp[n : n + WORDS] for n in range(LAYERS)}


def ramp_of(version):
    return np.arange(version << 8, (version << 8) + WORDS + LAYERS, dtype=np.uint32)


def read(address, turns, results):
    message, seen = None, []
    with rm.connect(address) as buffer:
        for _ in range(FETCHES):
            with turns:
                model = {f"layers.{n}": np.ones(WORDS, np.uint32) for n in range(LAYERS)}
                Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
                before, started = memory_bytes(os.getpid(), "VmRSS"), time.monotonic()
                version = (message := buffer.fetch("policy", message, 120, model)).version
                extra = memory_bytes(os.getpid(), "VmHWM") - before
                seconds = time.monotonic() - started
                expected = layers_of(ramp_of(version))
                is_whole = all(np.array_equal(model.pop(k), expected[k]) for k in expected)
                message.value.clear()
            seen.append((version, is_whole, extra, seconds))
    results.put(seen)


@pytest.mark.timeout(1200)
def test_no_reader_of_three_gigabytes_sees_a_mixture_or_starves():
    # The shards hold two versions. As many readers as the rest of the memory holds work at once.
    at_once = int((psutil.virtual_memory().available - 2.3 * TOTAL_BYTES) // (1.1 * TOTAL_BYTES))
    assert at_once >= 1, "this test needs 11 GB of free memory"
    context = multiprocessing.get_context("spawn")
    turns, results, published = context.Semaphore(at_once), context.Queue(), []
    with rm.serve([rm.Table(capacity=10)], 2, "7Gi") as server, server.connect() as buffer:
        arguments = (server.address, turns, results)
        readers = [
            context.Process(target=read, args=arguments, daemon=True) for _ in range(READERS)
        ]
        for reader in readers:
            reader.start()
        while any(reader.is_alive() for reader in readers):
            value, started = layers_of(ramp_of(len(published) + 1)), time.monotonic()
            buffer.publish("policy", value, timeout=300)
            published.append(time.monotonic() - started)
    assert [reader.exitcode for reader in readers] == [0] * READERS
    versions, are_whole, extras, seconds = np.array([results.get() for _ in readers]).T
    print(
        f"{len(published)} versions, each in {np.median(published):.1f} s; {min(at_once, READERS)}"
        f" readers at once, a fetch in {np.median(seconds):.1f} s and at most {seconds.max():.1f}"
        f" s, with {extras.max() / MIB:.0f} MiB beside the arrays"
    )
    assert are_whole.all() and (np.diff(versions, axis=0) > 0).all() and extras.max() < 64 * MIB
