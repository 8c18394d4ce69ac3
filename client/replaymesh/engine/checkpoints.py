"""Entries that describe the state as it is. They keep the journal current, and let it be cut short.

Applying one would change nothing, so they go straight to the journal. A host calls `begin_segment`
at the start of each log segment and `save_priorities` and `save_overwrites` every so often. Before
it drops a segment, it calls `copy_items` and `copy_topic` for whatever is live in it.
"""

from __future__ import annotations

import dataclasses

from msgspec.structs import replace

from replaymesh.engine import journal as j
from replaymesh.engine.apply import apply
from replaymesh.engine.entry import Journal
from replaymesh.engine.part import TablePart
from replaymesh.engine.state import ShardState
from replaymesh.model import _store
from replaymesh.protocol.messages import NO_LIMIT, Payload

#: A topic's name, or for a chunk also its stamp and its index.
ValueKey = str | tuple[str, int, int]


@dataclasses.dataclass
class CopyPass:
    """Goes stream by stream through a table's items with ids in [begin, end)."""

    table: str
    begin: int
    end: int
    #: Where it began. Until the pass has ended, the items' earlier copies are still needed.
    first_segment: int = 0
    #: The ranges of stream places that are left.
    streams: bytes = _store.ALL_STREAMS


class Checkpoints:
    def __init__(self, state: ShardState, journal: Journal) -> None:
        self._state, self._journal = state, journal
        #: By table, as last saved by `save_priorities`.
        self._ledgers: dict[str, j.Ledger] = {}

    def begin_segment(self) -> None:
        """Log all that later entries rely on. Writers' blocks are closed, so none spans two."""
        state, journal = self._state, self._journal
        for table in state.parts:
            apply(state, j.ClosedBlocks(table), b"", 0.0)
        began = j.Began(state.config.to_json(), state.schemas(), state.ids.next)
        journal.append(began, state.accounts())
        if departure := state.departure:
            table, batch, count, delivered, write, provenance = departure
            journal.append(j.StillDeparting(table, count, delivered, write, provenance), batch)

    def save_priorities(self, part: TablePart, slot_count: int) -> bool:
        """Log the changes among the next `slot_count` slots. Returns whether a sweep has ended."""
        states, has_ended = part.store.take_unsaved(slot_count) if part.layout else (b"", True)
        if states or (has_ended and part.ledger != self._ledgers.get(part.name, j.Ledger())):
            self._journal.append(j.Changed(part.name, part.ledger), states)
            self._ledgers[part.name] = replace(part.ledger)
        return has_ended

    def save_overwrites(self, part: TablePart, wanted_bytes: int) -> int:
        """Log the oldest that are unsaved, and return their bytes."""
        if saved := _store.take_overwrites(part.store, wanted_bytes):
            self._journal.append(j.SavedOverwrites(part.name), saved)
        return len(saved)

    def copy_items(self, copy: CopyPass, wanted_bytes: int, max_bytes: int) -> tuple[int, int]:
        """Log the pass's next piece, or what must come before that. Returns its items and bytes."""
        store = self._state.parts[copy.table].store
        batch, provenance, ids, rest = store.export_streams(
            copy.streams,
            NO_LIMIT,
            wanted_bytes,
            max_bytes,
            ids=(copy.begin, copy.end),
            as_held=True,
        )
        if _store.unsaved_overwrites(store):
            saved, is_all = _store.take_overwrites_cut_by(store, batch, provenance, max_bytes)
            if saved:
                self._journal.append(j.SavedOverwrites(copy.table), saved)
            if not is_all:
                return 0, 0
        copy.streams = rest
        progress = (copy.first_segment, not copy.streams)
        self._journal.append(
            j.Copied(copy.table, copy.begin, copy.end, provenance, *progress), batch
        )
        if leases := _store.leases_of(store, ids):
            self._journal.append(j.Leased(copy.table), leases)
        if acknowledged := _store.acknowledged_among(store, ids):
            self._journal.append(j.StillAcknowledged(copy.table), acknowledged)
        return len(ids) // 8, len(batch) + len(provenance)

    def copy_topic(self, key: ValueKey) -> None:
        if isinstance(key, tuple):
            return self._journal.append(j.StoredChunk(*key), self.value_of(key))
        stamp, version, highest_version, value = self._state.topics[key]
        self._journal.append(j.Published(key, stamp, version, highest_version), value)

    def value_of(self, key: ValueKey) -> Payload:
        if isinstance(key, tuple):
            return self._state.chunks.sets[key[:2]].chunks[key[2]]
        return self._state.topics[key].value
