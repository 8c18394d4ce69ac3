"""Sends an update of mutable fields to the shards that have its items, in pieces of whole items."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaymesh.model.errors import InvalidInput
from replaymesh.model.layout import TableLayout
from replaymesh.model.overwrites import Overwrite
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Wait
from replaymesh.session.ids import shards_of
from replaymesh.session.table_handle import TableHandle
from replaymesh.session.uploads import Piece, piece_bytes, upload


def update(
    table: TableHandle,
    layout: TableLayout,
    ids: NDArray[np.int64],
    values: Any,
    start: int,
    wait: Wait,
) -> int:
    """Returns how many of the items were there. Needs the session's lock."""
    session = table.session
    lengths = functools.cache(lambda: table.step_counts.of(ids, wait, skips_shards=False))
    overwrite = Overwrite(layout, ids, values, start, lengths)
    # A writer's items are smaller, so only steps that an item which has left never had are so many.
    if len(ids) and overwrite.sizes.max() > (limit := session.max_message_bytes * 7 // 8):
        raise InvalidInput(f"an item's values take more than the limit of {limit} bytes")
    owners, request = shards_of(ids), m.Overwrite(table.name, layout.fingerprint, 0)

    def pieces(shard: int) -> Iterator[Piece]:
        places = np.flatnonzero(owners == shard)
        ends, begin, room = np.cumsum(overwrite.sizes[places]), 0, piece_bytes(table)
        while begin < len(places):
            end = int(ends.searchsorted(room + (begin and ends[begin - 1]), "right"))
            yield request, overwrite.pack(places[begin : (begin := max(begin + 1, end))])

    def of_all(count: int) -> str:
        return f"{count} of the {len(ids)} items have been updated, each of them whole"

    return upload(table, {s: pieces(s) for s in np.unique(owners).tolist()}, wait, of_all)[0]
