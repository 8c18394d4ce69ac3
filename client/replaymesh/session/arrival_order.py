"""Finds the oldest items over all shards, for `fifo` and for claims."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Wait
from replaymesh.session.table_handle import TableHandle

#: By shard, oldest first.
Arrivals = dict[int, NDArray[np.uint64]]


def ask_arrivals(table: TableHandle, count: int, stage: int | None, wait: Wait) -> Arrivals:
    """Of each shard's first items. A shard of release 0.1.0 gives none. It needs the lock."""
    session, request = table.session, m.GetStatus(table.name, arrivals=count, stage=stage)
    calls = [session.post(shard, request) for shard in session.reachable]
    session.await_answers(calls, wait)
    return {c.shard: np.frombuffer(c.reply_payload, "<u8") for c in calls if c.succeeded()}


def oldest(arrivals: Arrivals, count: int) -> Arrivals:
    """Those of the first `count` over all shards, for the shards that have any of them."""
    lists = list(arrivals.values())
    taken = np.bincount(merged(lists)[:count], minlength=len(lists)).tolist()
    return {shard: each[:n] for (shard, each), n in zip(arrivals.items(), taken, strict=True) if n}


def merged(lists: list[NDArray[np.uint64]]) -> NDArray[np.uint32]:
    """For each item in order of age, the place of its list."""
    places = np.arange(len(lists), dtype=np.uint32).repeat([len(each) for each in lists])
    return places[np.concatenate(lists).argsort(kind="stable")] if lists else places
