"""What a collector and its worker processes say to each other, through a buffer.

The collector publishes an `Order` on a topic. It lists every unfinished job and whose it is, so
the latest one is all that a process needs. Processes answer with reports, on a queue.
"""

from __future__ import annotations

import msgspec

import replaymesh as rm

DEFAULT_QUEUE = "collector"
#: Raised whenever a message changes so that an older release would misread it.
FORMAT = 1
#: A result travels in pieces of this size, which bounds the queue's bytes as well as its items.
PIECE_BYTES = 256 * 1024


def queue_table(name: str = DEFAULT_QUEUE) -> rm.Table:
    """The table that a buffer needs for each collector whose workers connect to it."""
    return rm.Table(name=name, capacity=256, sampler="fifo", max_times_sampled=1, when_full="block")


def check_queue(queue: rm.Buffer) -> None:
    """Refuse a table that would lose or repeat reports, or that is meant for steps."""
    table = queue.settings
    if queue.address is None:
        raise rm.InvalidInput("workers cannot reach an in-process queue: use rm.serve")
    if (table.sampler, table.max_times_sampled, table.when_full) != ("fifo", 1, "block"):
        raise rm.InvalidInput(
            f"table {table.name!r} is not a collector's queue: it needs sampler: fifo,"
            " maxTimesSampled: 1 and whenFull: block, as replaymesh.collect.queue_table() has"
        )
    if table.stages:
        raise rm.InvalidInput(
            f"table {table.name!r} is not a collector's queue: reports would wait at its stages"
        )


def order_topic(queue: rm.Buffer) -> str:
    return f"{queue.settings.name}/orders"


class Reference(msgspec.Struct, frozen=True):
    """One published value: parameters or a task. No two have the same version."""

    topic: str
    version: int


class Job(msgspec.Struct, kw_only=True):
    """Play whole episodes as one worker, until there are this many episodes and steps."""

    id: int
    process: str
    worker: int
    #: A process builds the worker's environment and policy anew when this changes.
    seed: int
    episodes: int
    steps: int
    max_episode_steps: int
    info_keys: tuple[str, ...]
    parameters: Reference | None
    task: Reference | None


class Order(msgspec.Struct, kw_only=True):
    format: int
    #: Tells this collector from earlier ones on the same queue.
    session: str
    #: While a call is waiting, every process sends an `Alive` this often. Otherwise None.
    beat_seconds: float | None
    jobs: list[Job]


class Report(msgspec.Struct, tag=True):
    process: str
    session: str


class Alive(Report):
    #: The jobs that the process is working on, or is yet to.
    jobs: list[int]


class Piece(Report):
    job: int
    index: int
    count: int
    data: bytes


class Failed(Report):
    job: int
    traceback: str


class Leaving(Report):
    """The process was asked to stop, so nobody need wait to find out that it has."""


AnyReport = Alive | Piece | Failed | Leaving
