"""Reading items by id or in order. None of this changes anything."""

from __future__ import annotations

import numpy as np

from replaymesh.engine import memory
from replaymesh.engine.decide.draws import most_rows, too_large
from replaymesh.engine.part import TablePart
from replaymesh.engine.state import ShardState
from replaymesh.engine.status import MAX_BLOCK_BYTES
from replaymesh.model.settings.table import block_items
from replaymesh.protocol import messages as m

_EXPORT_BYTES = 4 << 20

_Reply = m.Answer | tuple[m.Answer, m.Payload]


def get(state: ShardState, part: TablePart, request: m.Get, ids: m.Payload, _: float) -> _Reply:
    count = len(ids) // 8
    if count > most_rows(state):
        raise too_large(state, count)
    missing = part.store.first_missing(ids) if request.schema == part.fingerprint else 0
    if missing is not None:
        return m.Missing(missing)
    excerpt = part.store.get(ids, request.columns, state.budget.transit_bytes)
    if excerpt is None:
        raise too_large(state, count)
    return m.Done(), excerpt


def scan(state: ShardState, part: TablePart, request: m.Scan, *_: object) -> _Reply:
    if part.layout is None:
        return m.Scanned(0, 0, 0)
    part.require_schema(request.schema)
    store, limit = part.store, state.budget.transit_bytes
    begin, end = request.begin, request.end or store.next_id()
    data: memoryview | None
    if request.columns is None:
        data, ids = export(state, part, begin, end, request.count, min(_EXPORT_BYTES, limit // 4))
    else:
        ids = store.ids_in_order(begin, end, min(request.count, most_rows(state)))
        while (data := store.get(ids, request.columns, limit)) is None and len(ids) > 8:
            ids = ids[: len(ids) // 16 * 8]
    if data is None:
        raise too_large(state, 1)
    rest = int(np.frombuffer(ids, "<i8")[-1]) + 1 if ids else end
    return m.Scanned(len(ids) // 8, rest, end), data


def export(
    state: ShardState,
    part: TablePart,
    begin: int,
    end: int,
    max_items: int,
    max_bytes: int,
    *,
    skip_leased: bool = False,
) -> tuple[memoryview, bytes]:
    """A write batch of the oldest items in a range of ids, and their ids."""
    items = block_items(part.settings, part.shards, streams=1)
    block_bytes = min(MAX_BLOCK_BYTES, memory.allowance(state, part) // 64)
    return part.store.export(begin, end, max_items, max_bytes, items, block_bytes, skip_leased)
