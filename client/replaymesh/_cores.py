"""How many cores this process may use."""

from __future__ import annotations

import contextlib
import math
import os
import sys
from pathlib import Path

#: In a container, these are its own: of cgroup v2, and of v1. Each has a quota and then a period.
_CPU_LIMITS = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    if sys.platform != "linux":
        return os.cpu_count() or 1
    cores = len(os.sched_getaffinity(0))
    for names in _CPU_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # the other version, or no limit
            quota, period = map(int, " ".join((cgroup / n).read_text() for n in names).split())
            if quota > 0:
                return min(cores, math.ceil(quota / period))
    return cores
