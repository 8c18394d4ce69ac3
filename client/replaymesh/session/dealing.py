"""How many of a round's rows each shard is asked for, and where in its batches they go."""

from __future__ import annotations

import numpy as np

from replaymesh.model import _store
from replaymesh.protocol.messages import TableStatus
from replaymesh.session.arrival_order import Arrivals, merged


def deal(
    statuses: dict[int, TableStatus], size: int, batches: int, seed: int, is_distinct: bool
) -> tuple[dict[int, int], list[float], bytes]:
    """For the shards that get rows: how many, and their parts of the total mass.

    The last result says for each row which of these it comes from, and is empty for a lone giver.
    """
    if len(statuses) == 1:
        [(shard, status)] = statuses.items()
        return {shard: size * batches} if status.candidates else {}, [1.0], b""
    givers = [shard for shard, status in statuses.items() if status.candidates]
    if len(givers) <= 1:
        return dict.fromkeys(givers, size * batches), [1.0], b""
    masses = [statuses[shard].mass for shard in givers]
    owners, counts = _store.deal_rows(masses, size, batches, seed)
    if is_distinct:
        owners, counts = _within(counts, [statuses[shard].candidates for shard in givers], seed)
    total = sum(masses)
    rows = {shard: count for shard, count in zip(givers, counts, strict=True) if count}
    if len(rows) < len(givers):
        places = np.cumsum(np.array(counts) > 0) - 1
        owners = owners.translate(places.astype(np.uint8).tobytes().ljust(256))
    return rows, [statuses[shard].mass / total for shard in rows], owners


def deal_by_age(
    statuses: dict[int, TableStatus], arrivals: Arrivals
) -> tuple[dict[int, int], list[float], bytes]:
    """The same, for one batch of the items with these arrivals."""
    total = sum([status.mass for status in statuses.values()])
    owners = merged(list(arrivals.values())).astype(np.uint8).tobytes() * (len(arrivals) > 1)
    rows = {shard: len(each) for shard, each in arrivals.items()}
    return rows, [statuses[shard].mass / total for shard in rows], owners


def seed_for(shard: int, round_seed: int) -> int:
    """Differs from every other shard's, and from the seed by which the rows were dealt."""
    return round_seed + shard + 1


def _within(counts: list[int], limits: list[int], seed: int) -> tuple[bytes, list[int]]:
    """Move the rows that a shard cannot give to those that can."""
    random = np.random.default_rng(seed)
    capped = np.minimum(counts, limits)
    if excess := sum(counts) - int(capped.sum()):
        capped += random.multivariate_hypergeometric(np.minimum(limits - capped, 2**21), excess)
    owners = np.repeat(np.arange(len(counts), dtype=np.uint8), capped)
    return random.permutation(owners).tobytes(), capped.tolist()
