"""Limits a process's memory together with its page cache, as a container's limit does."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from benchmarks.timing import resident_bytes
from benchmarks.workloads import WrongData

_CONTROLLER = Path("/sys/fs/cgroup/memory")


@contextlib.contextmanager
def limited(pid: int, memory_bytes: int) -> Iterator[None]:
    """Puts it into a new cgroup beneath this process's own."""
    own = re.search(r"^\d+:memory:/(.*)$", Path("/proc/self/cgroup").read_text(), re.MULTILINE)
    if own is None:
        raise WrongData(
            "limiting the page cache needs root, and the memory controller of cgroup v1"
        )
    group = _CONTROLLER / own[1] / f"replaymesh-bench-{os.getpid()}"
    group.mkdir()
    try:
        # What it holds already stays charged to its old group.
        (group / "memory.limit_in_bytes").write_text(str(memory_bytes - resident_bytes([pid])))
        (group / "cgroup.procs").write_text(str(pid))
        yield
    finally:
        for left in (group / "cgroup.procs").read_text().split():
            (group.parent / "cgroup.procs").write_text(left)
        group.rmdir()
