"""Entries that describe the state as it is. They keep the journal current, and let it be cut short.

Applying one would change nothing, so they go straight to the journal. A host calls `begin_segment`
at the start of each log segment and `save_priorities` every so often. Before it drops a segment, it
calls `copy_items` and `copy_topic` for whatever is live in it.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from replaymesh.engine import journal as j
from replaymesh.engine.apply import apply
from replaymesh.engine.decide.reads import export
from replaymesh.engine.part import TablePart
from replaymesh.engine.state import ShardState
from replaymesh.protocol.messages import NO_LIMIT


class Copy(NamedTuple):
    items: int
    bytes: int
    #: Runs of neighbouring steps. Items share steps only within one.
    runs: int


class Checkpoints:
    def __init__(self, state: ShardState, journal: j.Journal) -> None:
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
            table, batch, count, delivered, write = departure
            journal.append(j.StillDeparting(table, count, delivered, write), batch)

    def save_priorities(self, part: TablePart, slot_count: int) -> bool:
        """Log the changes among the next `slot_count` slots. Returns whether a sweep has ended."""
        states, has_ended = part.store.take_unsaved(slot_count) if part.layout else (b"", True)
        if states or (has_ended and part.ledger != self._ledgers.get(part.name, j.Ledger())):
            self._journal.append(j.Changed(part.name, part.ledger), states)
            self._ledgers[part.name] = replace(part.ledger)
        return has_ended

    def copy_items(self, table: str, begin: int, end: int, max_bytes: int) -> Copy:
        """Log the oldest live items with ids in [begin, end)."""
        state = self._state
        batch, packed_ids = export(state, state.parts[table], begin, end, NO_LIMIT, max_bytes)
        ids = np.frombuffer(packed_ids, "<i8")
        if len(ids):
            self._journal.append(j.Copied(table, begin, int(ids[-1]) + 1), batch)
        return Copy(len(ids), len(batch), runs=int.from_bytes(batch[:4], "little"))

    def copy_topic(self, name: str) -> None:
        stamp, version, highest_version, value = self._state.topics[name]
        self._journal.append(j.Published(name, stamp, version, highest_version), value)
