"""The words in which rows.py says what to measure."""

from __future__ import annotations

import dataclasses
import math

OURS = ("replaymesh", "in-process")
#: These run in the environment of `make test-integrations`, which has PyTorch and the working tree.
WITH_TORCH = ("torchrl", "ours for torchrl")
#: These bind to every interface, so they run only where there is none but loopback.
NEED_ISOLATION = ("reverb", "transferqueue")


@dataclasses.dataclass(frozen=True)
class Setup:
    """A filled table, held by one contender. Equal setups within a suite are one table."""

    #: "replaymesh" (served), "in-process", "reverb", "cpprb", "valkey", "transferqueue", "pyzmq",
    #: or one of WITH_TORCH.
    system: str
    workload: str
    #: By default the workload's.
    capacity: int | None = None
    shards: int = 1
    memory: str = "1Gi"
    storage: bool = False
    #: With storage. The shard's page cache then counts against its memory.
    spill: bool = False
    encryption: bool = False
    #: Whether clients reach every shard through the first.
    one_address: bool = False
    remover: str = "fifo"
    #: Tells apart tables that are otherwise equal.
    purpose: str = ""
    #: Whether to run the commit that is being compared with, and not the working tree.
    base: bool = False
    #: The commit of a release, to run that.
    release: str = ""


@dataclasses.dataclass(frozen=True)
class Task:
    """What one process does for one round."""

    #: A method of the contender.
    action: str
    #: Items or steps a call, or how many clients fetch.
    size: int = 1
    #: A variant of the action: see the method.
    how: str = ""
    #: Items a second to keep to; 0 for as many as possible.
    pace: int = 0


@dataclasses.dataclass(frozen=True)
class Probe:
    """A task on a table, and those that other processes do on it meanwhile."""

    setup: Setup
    task: Task
    beside: tuple[Task, ...] = ()
    #: How many times the usual length a round needs.
    stretch: int = 1
    #: For a slow one that has no target: it takes part in only the first rounds.
    most_rounds: float = math.inf


@dataclasses.dataclass(frozen=True)
class Row:
    """One line of the report: a figure of ours, and what it is held against."""

    name: str
    probe: Probe
    against: Probe | None = None
    against_name: str = ""
    #: A key of report.METRICS.
    metric: str = "rate"
    must: float | None = None
    goal: float | None = None
    #: Whether `must` and `goal` are for the figure itself, and not for its ratio to `against`.
    absolute: bool = False
