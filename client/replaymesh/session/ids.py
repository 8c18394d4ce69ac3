"""Sorts item ids by the shards that have them, which their high bits name."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from replaymesh.model import _store
from replaymesh.model.arrays import FEW_IDS

IDS_PER_MESSAGE = 1 << 17


def shards_of(ids: NDArray[np.int64]) -> NDArray[np.int64]:
    return ids >> _store.ID_COUNTER_BITS


def by_shard(ids: NDArray[np.int64]) -> dict[int, list[bytes]]:
    """In pieces that suit a message."""
    if 0 < len(ids) <= FEW_IDS:
        listed, bits = ids.tolist(), _store.ID_COUNTER_BITS
        if (shard := min(listed) >> bits) == max(listed) >> bits:
            return {shard: [ids.tobytes()]}
    owners, pieces = shards_of(ids), {}
    for shard in np.unique(owners).tolist():
        own = ids[owners == shard]
        starts = range(0, len(own), IDS_PER_MESSAGE)
        pieces[shard] = [own[start : start + IDS_PER_MESSAGE].tobytes() for start in starts]
    return pieces
