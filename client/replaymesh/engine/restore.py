"""Rebuilding a shard's state from its journal, and finding out what the journal lacked.

A host calls `replay` for each entry, or `skip` for one that is damaged. Then it calls
`check_boot_config`, `count_losses`, `Checkpoints.begin_segment`, `drop_valueless` if it has a
volume, and `finish`, in that order.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import operator
from typing import TYPE_CHECKING

from replaymesh.engine import journal as j
from replaymesh.engine import log_format_1
from replaymesh.engine.apply import apply, durable_kinds
from replaymesh.engine.decide import settings
from replaymesh.engine.machine import Decision, run
from replaymesh.engine.part import TablePart
from replaymesh.engine.state import ShardState
from replaymesh.engine.volume import AddressRange
from replaymesh.model import _store
from replaymesh.model.config import MAX_TABLES, BufferConfig
from replaymesh.model.errors import InvalidInput, ProtocolError
from replaymesh.model.inventory import Inventory
from replaymesh.protocol.messages import Payload

log = logging.getLogger("replaymesh")

#: An entry as a log of any format has it.
if TYPE_CHECKING:
    LoggedEntry = j.Durable | log_format_1.Entry
else:  # A decoder needs each kind by name.
    LoggedEntry = functools.reduce(operator.or_, durable_kinds(), log_format_1.Entry)


def upgrade(state: ShardState, entry: LoggedEntry) -> j.Durable:
    return log_format_1.upgrade(state, entry) if isinstance(entry, log_format_1.Entry) else entry


def replay(state: ShardState, entry: j.Durable, payload: Payload, now: float) -> None:
    """Raises an Error if the entry makes no sense here. `payload` may be overwritten afterwards."""
    if getattr(entry, "outcome", True) is None:
        raise ProtocolError("a logged change lacks its outcome")
    apply(state, entry, bytes(payload) if entry.keeps_payload else payload, now)


def skip(state: ShardState, entry: LoggedEntry | None) -> None:
    """Make the best of an entry that cannot be replayed, or with None of some that are lost.

    Blocks that it may have begun anew are closed, so that no later write continues a wrong one.
    """
    with contextlib.suppress(InvalidInput, ProtocolError):
        match known := entry and upgrade(state, entry):
            case None:
                for table in state.parts:
                    apply(state, j.ClosedBlocks(table), b"", 0.0)
            case j.Began() | j.Changed():
                apply(state, known, b"", 0.0)
            case j.Wrote(outcome=j.Outcome() as outcome):
                part = state.part(known.table)
                apply(state, j.SkippedWrite(part.name, known), b"", 0.0)
                apply(state, j.ClosedBlocks(part.name, known.lane), b"", 0.0)
                apply(state, j.Deleted(part.name, outcome=_removals_of(outcome)), b"", 0.0)


def _removals_of(outcome: j.Outcome) -> j.Outcome:
    return j.Outcome(outcome.size, removed=outcome.removed)


def check_boot_config(state: ShardState, boot_config: BufferConfig) -> None:
    """Raise InvalidInput if it contradicts what was replayed. An older one may lack tables."""
    if boot_config.epoch <= state.config.epoch:
        removed = state.config.removed_since(boot_config.epoch)
        kept = {table.name: table for table in boot_config.tables if table.name not in removed}
        later = [table for table in state.config.tables if table.name not in kept]
        tables = (*kept.values(), *later)[-MAX_TABLES:]
        boot_config = dataclasses.replace(boot_config, tables=tables, shards=1, default_table=None)
    settings.check_successor(state.config, boot_config)


def count_losses(state: ShardState, last: Inventory | None) -> None:
    """Compare what was restored with the journal's own count, and with the last inventory.

    The count shows items whose entries are missing. The inventory shows a missing end of the
    journal, or that there is none.
    """
    # What the inventory says of a table that has been removed since is not about its namesake.
    removed = state.config.removed_since(BufferConfig.from_json(last.config).epoch) if last else ()
    for name, part in state.parts.items():
        missing = max(0, part.ledger.size - part.size)
        earlier = 0
        if last is not None and name not in removed and (known := last.tables.get(name)):
            if (unlogged := known.arrived - part.ledger.arrived) > 0:
                missing = min(missing + unlogged, known.size)
            earlier = known.lost
        if missing:
            cause = "it has no storage" if state.journal is None else "parts of its log are missing"
            log.error("table %r has lost %d items on this shard: %s", name, missing, cause)
        apply(state, j.FoundMissing(name, missing + earlier), b"", 0.0)


def drop_valueless(state: ShardState, lacking: list[AddressRange], now: float) -> None:
    """Remove the items whose spilled values were at these addresses, and count them as lost."""

    def drop(part: TablePart) -> Decision[None]:
        if ids := _store.ids_needing(part.store, lacking):
            cause = "files of their values are missing or cut short"
            log.error(
                "table %r has lost %d items on this shard: %s", part.name, len(ids) // 8, cause
            )
            yield j.Deleted(part.name, ids)
            yield j.FoundMissing(part.name, part.lost + len(ids) // 8)

    for part in state.parts.values():
        if part.spilled_bytes:
            run(state, drop(part), now)


def finish(state: ShardState, boot_config: BufferConfig, now: float) -> None:
    """Of the logged config and `boot_config`, the one with the higher epoch stands."""
    run(state, settings.adopt(state, boot_config), now)
    run(state, settings.enforce_all(state), now)
