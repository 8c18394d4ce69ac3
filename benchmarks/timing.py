"""Times a run of calls, with the CPU, network and disk use of the processes behind them."""

from __future__ import annotations

import gc
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

#: One round's figures, by the names of report.METRICS.
Reading = dict[str, float]


def cpu_seconds(pid: int) -> float:
    # Linux's clock for another process, which unlike /proc is finer than a scheduler tick.
    return time.clock_gettime(~pid << 3 | 2)


def resident_bytes(pids: Iterable[int]) -> int:
    """Without mapped files, such as libraries, whose pages the kernel drops when it likes."""
    status = "".join(Path(f"/proc/{pid}/status").read_text() for pid in pids)
    return 1024 * sum(map(int, re.findall(r"^Rss(?:Anon|Shmem):\s*(\d+)", status, re.MULTILINE)))


def disk_bytes(pid: int, counter: str = "write_bytes") -> int:
    counters = dict(line.split(": ") for line in Path(f"/proc/{pid}/io").read_text().splitlines())
    return int(counters[counter])


def loopback_bytes() -> int:
    """Both directions, TCP and IP headers included, in this network namespace."""
    lines = map(str.split, Path("/proc/self/net/dev").read_text().replace(":", " ").splitlines())
    return next(int(words[1]) for words in lines if words[0] == "lo")


def await_idle(server_pids: Sequence[int]) -> None:
    """Return once this process and the servers use under a twentieth of a core, or after 20 s."""
    used = -math.inf
    for _ in range(200):
        before, used = used, time.process_time() + sum(map(cpu_seconds, server_pids))
        if used - before < 0.005:
            return
        time.sleep(0.1)


def run_for(calls: Iterator[object], seconds: float) -> list[float]:
    """Advance `calls` until they end or time is up. Returns the clock at first and after each."""
    clock = time.perf_counter
    stamps = [clock()]
    stamp, deadline = stamps.append, stamps[0] + seconds
    for _ in calls:
        stamp(now := clock())
        if now > deadline:
            break
    return stamps


def measure(
    calls: Iterator[object],
    items_per_call: float,
    seconds: float,
    server_pids: Sequence[int],
    finish: Callable[[], object] = lambda: None,
) -> Reading:
    """`finish` is inside the timing, so that work which is only queued doesn't count as done."""

    def counters() -> list[float]:
        return [
            time.perf_counter(),
            time.process_time(),
            sum(map(cpu_seconds, server_pids)),
            sum(map(disk_bytes, server_pids)),
            loopback_bytes(),
        ]

    gc.freeze()  # Or the collector would spend the time on the workload's own steps.
    before = counters()
    stamps = run_for(calls, seconds)
    finish()
    elapsed, client_cpu, server_cpu, disk, wire = np.subtract(counters(), before).tolist()
    durations = np.diff(stamps)
    items = len(durations) * items_per_call
    return {
        "items": items,
        "rate": items / elapsed,
        "client_cpu": client_cpu / items * 1e6,
        "server_cpu": server_cpu / items * 1e6,
        "p99": float(np.percentile(durations, 99)) * 1e3,
        "longest": float(durations.max()) * 1e3,
        "wire": wire / items,
        "disk": disk / elapsed / 1e6,
    }
