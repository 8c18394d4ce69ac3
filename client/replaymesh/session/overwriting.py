"""Sends an update of mutable fields to the shards that have its items, in pieces of whole items."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaymesh.model import _store
from replaymesh.model.errors import InvalidInput
from replaymesh.model.overwrites import Overwrite
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Call, Wait
from replaymesh.session.session import EXCHANGE_GRACE_SECONDS
from replaymesh.session.table_handle import TableHandle

_PIECE_BYTES = 4 << 20


def update(table: TableHandle, ids: NDArray[np.int64], values: Any, start: int, wait: Wait) -> int:
    """Returns how many of the items were there. Needs the session's lock."""
    session = table.session
    layout = table.layout or table.find_layout(wait)
    if layout is None:
        raise InvalidInput(f"table {table.name!r} has no fields yet")
    lengths = functools.cache(lambda: table.step_counts.of(ids, wait, skips_shards=False))
    overwrite = Overwrite(layout, ids, values, start, lengths)
    # A writer's items are smaller, so only steps that an item which has left never had are so many.
    if len(ids) and overwrite.sizes.max() > (limit := session.max_message_bytes * 7 // 8):
        raise InvalidInput(f"an item's values take more than the limit of {limit} bytes")
    table.doubt_ids(ids)
    owners = ids >> _store.ID_COUNTER_BITS
    uploads = [
        _Upload(table, shard, layout.fingerprint, _pieces(table, overwrite, owners == shard))
        for shard in np.unique(owners).tolist()
    ]

    def why() -> str:
        lacking = [upload.shard for upload in uploads if upload.piece is not None]
        done = sum(upload.count for upload in uploads)
        return (
            f"{session.describe_trouble(lacking)}. At least {done} of the {len(ids)} items have"
            " been updated, each of them whole"
        )

    session.wait(lambda: all([u.advance() for u in uploads]), wait, EXCHANGE_GRACE_SECONDS, why)  # noqa: C419
    return sum(upload.count for upload in uploads)


def _pieces(table: TableHandle, overwrite: Overwrite, chosen: NDArray[np.bool_]) -> Iterator[bytes]:
    places = np.flatnonzero(chosen)
    ends, begin = np.cumsum(overwrite.sizes[places]), 0
    room = min(_PIECE_BYTES, table.session.max_message_bytes // 4)
    while begin < len(places):
        end = max(begin + 1, int(ends.searchsorted(room + (begin and ends[begin - 1]), "right")))
        yield overwrite.pack(places[begin:end])
        begin = end


class _Upload:
    """One shard's pieces, one at a time, so that a later one stands where their steps overlap."""

    def __init__(
        self, table: TableHandle, shard: int, schema: int, pieces: Iterator[bytes]
    ) -> None:
        self.shard, self.count = shard, 0
        self._table, self._pieces = table, pieces
        #: None once all have been answered.
        self.piece = next(pieces, None)
        self._next_piece: bytes | None = None
        self._request = m.Overwrite(table.name, schema, table.new_key())
        self._call: Call | None = None

    def advance(self) -> bool:
        """Returns whether it is done. The items of a shard that has been removed have new ids."""
        session = self._table.session
        while self.piece is not None and self.shard < len(session.config.endpoints):
            call, request = self._call, self._request
            if call is not None and call.answer is None:
                return False
            answer = call.answer if call is not None and call.succeeded() else None
            if isinstance(answer, m.Written):
                self.count += answer.count
                self.piece, self._next_piece, self._call = self._next_piece, None, None
                self._request = m.Overwrite(request.table, request.schema, self._table.new_key())
            elif self.shard not in session.reachable:
                return False
            elif isinstance(answer, m.Grant) or len(self.piece) <= session.channel.free_bytes:
                self._call = session.post(self.shard, request, self.piece)
                self._next_piece = self._next_piece or next(self._pieces, None)
            else:
                reserve = m.Reserve(None, request.lane, len(self.piece), is_logged=False)
                self._call = session.post(self.shard, reserve)
        return True
