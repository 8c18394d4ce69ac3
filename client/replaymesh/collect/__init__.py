"""A parallel collector: seeded workers, local or in pods, that play whole episodes on request."""

from replaymesh.collect._collector import Collector
from replaymesh.collect._dispatch import WorkerError
from replaymesh.collect._episodes import Episodes
from replaymesh.collect._player import Environment, Factory, Policy
from replaymesh.collect._protocol import queue_table

__all__ = [
    "Collector",
    "Environment",
    "Episodes",
    "Factory",
    "Policy",
    "WorkerError",
    "queue_table",
]
