"""Keeps a blocking table from being cleared for an archive that its memory cannot hold.

An archive's size proves nothing: it repeats the steps that several shards held, and a table joins
those up again. So this counts only what a table must hold, however it arranges the items.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterable

from replaymesh._archive.contents import SavedTable
from replaymesh.model import _store
from replaymesh.model.budget import RESERVED_SHARE
from replaymesh.model.errors import InvalidInput
from replaymesh.model.settings.table import has_mutable
from replaymesh.protocol import messages as m
from replaymesh.session.table_handle import TableHandle

# The parts of a write batch, as in docs/formats.md.
_HEAD, _RUN, _VALUE_HEAD = struct.Struct("<3I"), struct.Struct("<6I"), struct.Struct("<2I")
_ITEM_BYTES, _STATE_BYTES, _HEAP_UNIT_BYTES = 16, 32, 8
_VALUE_SIZE_MASK = (1 << 30) - 1
_PIECE_BYTES = 4 << 20
_SEEN_BYTES = 16 << 20


def check_fit(
    table: TableHandle, saved: SavedTable, stores: Iterable[_store.Table], timeout: float | None
) -> None:
    """`stores` have the saved items. They are read only if the archive is larger than the room."""
    settings, session = table.settings, table.session
    # With maxPolicyLag, items may be dropped as they arrive.
    if settings.when_full != "block" or settings.max_policy_lag is not None:
        return
    with session.lock:
        calls = session.ask_reachable(m.Inspect(), session.begin_wait(timeout))
    reports = [call.answer.report for call in calls.values()]
    if not calls.keys() >= set(range(session.config.shards)):
        return
    tables = len(session.config.tables)
    unreserved = 1 - RESERVED_SHARE * (tables - 1) / tables
    room = int(unreserved * sum(report.budget_bytes for report in reports))
    parts = [report.tables[table.name] for report in reports if table.name in report.tables]
    # An empty table has nothing to lose, and samplers may make room during the load.
    if saved.bytes <= room or not any(part.size for part in parts):
        return
    needed = _LeastBytes(
        has_own_rows=settings.item in ("episode", "group"),
        # Where two copies of a mutable value meet, one goes.
        keeps_values=not (settings.spill or has_mutable(settings)),
    )
    for store in stores:
        needed.add(store)
        if needed.bytes > room:
            raise InvalidInput(
                f"its {saved.count:,} items, of {saved.bytes:,} bytes in the archive, do not fit"
                f" the {room:,} bytes of memory that table {table.name!r} can have, and whenFull"
                " is block: give the shards more memory, or add shards. If samplers are running"
                " and will make room, load with append"
            )


class _LeastBytes:
    """A lower bound on items' memory: the rows that are theirs alone, and the distinct values."""

    def __init__(self, *, has_own_rows: bool, keeps_values: bool) -> None:
        self.bytes = 0
        self._has_own_rows, self._keeps_values = has_own_rows, keeps_values
        #: A bit for each hash of a value. A collision only lowers the bound.
        self._seen = bytearray(_SEEN_BYTES)

    def add(self, store: _store.Table) -> None:
        streams = _store.ALL_STREAMS
        while streams:
            batch, _, ids, streams = store.export_streams(
                streams, m.NO_LIMIT, _PIECE_BYTES, m.NO_LIMIT
            )
            if ids:
                self._add_batch(memoryview(batch))

    def _add_batch(self, batch: memoryview) -> None:
        run_count, items, states = _HEAD.unpack_from(batch)
        offset = _HEAD.size + run_count * _RUN.size
        runs = [
            (rows, units * _HEAP_UNIT_BYTES)
            for _, _, _, rows, _, units in _RUN.iter_unpack(batch[_HEAD.size : offset])
        ]
        offset += items * _ITEM_BYTES + states * _STATE_BYTES
        all_rows, all_heaps = map(sum, zip(*runs, strict=True))
        row_bytes = (len(batch) - offset - all_heaps) // all_rows
        # A ghost row may follow each episode. Other items have only their first row for sure.
        self.bytes += row_bytes * (all_rows - items if self._has_own_rows else items)
        for rows, heap_bytes in runs if self._keeps_values else ():
            offset += rows * row_bytes + heap_bytes
            self._add_heap(batch[offset - heap_bytes : offset])

    def _add_heap(self, heap: memoryview) -> None:
        offset = 0
        while offset < len(heap):
            size = _VALUE_HEAD.unpack_from(heap, offset)[0] & _VALUE_SIZE_MASK
            offset += _VALUE_HEAD.size
            place, bit = divmod(zlib.crc32(heap[offset : offset + size]) % (8 * _SEEN_BYTES), 8)
            if not self._seen[place] >> bit & 1:
                self._seen[place] |= 1 << bit
                self.bytes += size
            offset += size + -size % _HEAP_UNIT_BYTES
