"""Decides when each buffer gets a pass: on a change, when it asked, and never twice at once."""

from __future__ import annotations

import dataclasses
import logging
import math
import threading
import time
from collections.abc import Callable
from typing import Protocol

from replaymesh_operator import metrics
from replaymesh_operator.api import ApiError, NamespaceTerminating

logger = logging.getLogger(__name__)

WORKERS = 8
#: Changes come in bursts, and one pass can answer them all.
GATHER_SECONDS = 0.1
MAX_RETRY_SECONDS = 10
#: Every request in a pass has a deadline, so one that takes this long has hung.
HUNG_SECONDS = 600


class Task(Protocol):
    state: str | None

    def run(self, changed: bool) -> float | None: ...


@dataclasses.dataclass
class _Entry:
    task: Task
    due: float = math.inf
    changed: bool = False
    running_since: float | None = None
    failures: int = 0
    is_deleted: bool = False


class Scheduler:
    def __init__(self, new_task: Callable[[str, str], Task]) -> None:
        self._new_task = new_task
        self._entries: dict[tuple[str, str], _Entry] = {}
        self._condition = threading.Condition()
        self._stopped = False

    def start(self) -> None:
        for _ in range(WORKERS):
            threading.Thread(target=self._work, name="reconcile", daemon=True).start()

    def stop(self) -> None:
        with self._condition:
            self._stopped = True
            self._condition.notify_all()

    def wake(self, namespace: str, name: str, is_deleted: bool | None = None) -> None:
        """Note that something of this buffer's has changed, and if known whether it is gone."""
        with self._condition:
            entry = self._entries.get((namespace, name))
            if entry is None:
                entry = self._entries[namespace, name] = _Entry(self._new_task(namespace, name))
            entry.changed = True
            entry.is_deleted = entry.is_deleted if is_deleted is None else is_deleted
            entry.due = min(entry.due, time.monotonic() + GATHER_SECONDS)
            self._condition.notify()

    def count(self, state: str) -> int:
        with self._condition:
            return sum(entry.task.state == state for entry in self._entries.values())

    def has_hung(self) -> bool:
        limit = time.monotonic() - HUNG_SECONDS
        with self._condition:
            starts = [entry.running_since for entry in self._entries.values()]
        return any(start is not None and start < limit for start in starts)

    def _work(self) -> None:
        while taken := self._take():
            key, entry, changed = taken
            delay = self._run(key, entry, changed)
            with self._condition:
                entry.running_since = None
                if delay is not None:
                    entry.due = min(entry.due, time.monotonic() + delay)
                elif not entry.changed:
                    del self._entries[key]
                    metrics.forget_buffer(*key)

    def _take(self) -> tuple[tuple[str, str], _Entry, bool] | None:
        with self._condition:
            while not self._stopped:
                idle = (item for item in self._entries.items() if item[1].running_since is None)
                first = min(idle, key=lambda item: item[1].due, default=None)
                now = time.monotonic()
                if first is None or first[1].due > now:
                    self._condition.wait(first[1].due - now if first else None)
                    continue
                key, entry = first
                changed = entry.changed
                entry.due, entry.changed, entry.running_since = math.inf, False, now
                self._condition.notify()  # Another worker takes over waiting for the next pass.
                return key, entry, changed
        return None

    def _run(self, key: tuple[str, str], entry: _Entry, changed: bool) -> float | None:
        try:
            with metrics.RECONCILE_SECONDS.time():
                delay = entry.task.run(changed)
        except NamespaceTerminating:
            return None
        except Exception as error:
            if entry.is_deleted:
                return None  # The operator's Role goes with its namespace.
            entry.failures += 1
            # An occasional conflict is normal with optimistic locking.
            if not (isinstance(error, ApiError) and error.outdated and entry.failures < 5):
                metrics.RECONCILES.labels("error").inc()
                about = {"namespace": key[0], "buffer": key[1]}
                logger.exception("A pass failed, and will be repeated", extra=about)
            return float(min(MAX_RETRY_SECONDS, GATHER_SECONDS * 2 ** min(entry.failures, 10)))
        entry.failures = 0
        metrics.RECONCILES.labels("success").inc()
        return delay
