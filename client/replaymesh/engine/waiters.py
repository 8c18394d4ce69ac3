"""Requests that wait on the shard until something changes, or at most PARK_SECONDS."""

from __future__ import annotations

import dataclasses
from collections import Counter, deque
from typing import Any

from msgspec.structs import replace

from replaymesh.model.report import WAIT_REASONS
from replaymesh.protocol import messages as m
from replaymesh.protocol.reasons import Reason, parse

#: A writer that waits for one of these goes on only once a sampler has made room.
BLOCKING_REASONS = (Reason.FULL, Reason.MEMORY)


@dataclasses.dataclass(slots=True)
class Waiter:
    ticket: Any
    request: Any
    since: float
    #: As it would go on the wire.
    reason: str

    @property
    def stage(self) -> int | None:
        """For one that waits to claim."""
        stage: int | None = self.request.stage
        return stage

    @property
    def count(self) -> int:
        """A client that waits at several shards counts at only one of them, if it writes."""
        return 0 if isinstance(self.request, m.Reserve) and self.request.is_watch else 1

    @property
    def label(self) -> str:
        """One of WAIT_REASONS."""
        if isinstance(self.request, m.GetStatus):
            return f"sampler_{self.reason}"
        reason = parse(self.reason)[0]
        return f"writer_{reason if reason in (Reason.RATIO, Reason.FULL) else Reason.MEMORY}"


class TableWaiters:
    """Writers and samplers each wait in the order in which they came."""

    def __init__(self) -> None:
        self.writers: deque[Waiter] = deque()
        self.samplers: deque[Waiter] = deque()
        #: By label: how many wait now, and how long those that have gone waited.
        self.counts = dict.fromkeys(WAIT_REASONS, 0)
        self.seconds = dict.fromkeys(WAIT_REASONS, 0.0)
        #: By stage: how many wait to claim. They are among `samplers`, and not in `counts`.
        self.claimers: Counter[int] = Counter()
        #: Rises when a writer is blocked, which lets samplers run ahead of the replay ratio.
        self.changes = 0
        #: The size of the last write that had to wait for memory, or 0 if none has.
        self.refused_bytes = 0

    def add(self, waiter: Waiter) -> None:
        queue = self.samplers if isinstance(waiter.request, m.GetStatus) else self.writers
        queue.append(waiter)
        if waiter.stage is not None:
            self.claimers[waiter.stage] += 1
            return
        self.counts[waiter.label] += waiter.count
        self.changes += waiter.reason in BLOCKING_REASONS

    def pop(self, queue: deque[Waiter], now: float) -> Waiter:
        waiter = queue.popleft()
        if waiter.stage is not None:
            self.claimers[waiter.stage] -= 1
            return waiter
        self.counts[waiter.label] -= waiter.count
        self.seconds[waiter.label] += (now - waiter.since) * waiter.count
        return waiter

    def ask_no_room(self, lane: int) -> None:
        """Its writer has stopped waiting, so room that it got would lie unused."""
        for waiter in self.writers:
            if waiter.request.lane == lane:
                waiter.request = replace(waiter.request, bytes=0)

    def change_reason(self, waiter: Waiter, reason: str) -> None:
        if reason != waiter.reason:
            self.counts[waiter.label] -= waiter.count
            waiter.reason = reason
            self.counts[waiter.label] += waiter.count

    def blocks_writers(self) -> bool:
        return bool(self.writers) and self.writers[0].reason in BLOCKING_REASONS

    def lacks_items(self) -> bool:
        return self.counts["sampler_items"] > 0
