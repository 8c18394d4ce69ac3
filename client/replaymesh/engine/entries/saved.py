"""State that is written down as a whole, and not as the changes that led to it."""

from __future__ import annotations

from replaymesh.engine.apply import apply, changes_shard, changes_table
from replaymesh.engine.entries.tables import Configured, SchemaFixed
from replaymesh.engine.entries.writes import ClosedBlocks
from replaymesh.engine.entry import Durable
from replaymesh.engine.ledger import Ledger, read_accounts
from replaymesh.engine.part import TablePart
from replaymesh.engine.state import ShardState
from replaymesh.protocol.messages import (
    Count,
    Payload,
)


class Began(Durable, tag=1):
    """Opens a segment, which needs no earlier one except for older items and topics.

    The payload is the Accounts.
    """

    config: str
    schemas: dict[str, str]
    next_id: Count


@changes_shard(Began)
def _began(state: ShardState, entry: Began, accounts: Payload) -> None:
    """With no payload, only what later entries cannot be read without."""
    apply(state, Configured(entry.config, {}), b"", 0.0)
    for table, schema in entry.schemas.items():
        apply(state, SchemaFixed(table, schema), b"", 0.0)
    for table in state.parts:
        apply(state, ClosedBlocks(table), b"", 0.0)
    state.ids.next = max(state.ids.next, entry.next_id)
    if accounts:
        saved = read_accounts(accounts)
        state.receipts.merge(saved.lanes, saved.finished)
        for table, ledger in saved.ledgers.items():
            state.part(table).ledger = ledger


class Changed(Durable, tag=6):
    """A new ledger. The payload is items' new states, if any."""

    table: str
    ledger: Ledger
    #: Only format 1 removes items this way.
    removed: bytes = b""
    #: A request that must count only once, or 0.
    key: Count = 0


@changes_table(Changed)
def _changed(state: ShardState, part: TablePart, entry: Changed, states: Payload, _: float) -> None:
    if entry.removed or states:
        part.store.replay_states(states)
        part.store.replay_removal(entry.removed)
    part.ledger = entry.ledger
    if entry.key:
        state.receipts.note_finished(entry.key)


class Copied(Durable, tag=5):
    """Live items written again, so that an old segment can go. The payload is a write batch."""

    table: str
    #: With the copies before it, it has every live item with an id in [begin, end).
    begin: Count
    end: Count
    provenance: bytes = b""
    #: The segment that has the first of those copies, or 0 for its own.
    first_segment: Count = 0
    #: If not, more copies of this range are to come, and the earlier ones are still needed.
    is_last: bool = True


@changes_table(Copied)
def _copied(state: ShardState, part: TablePart, entry: Copied, batch: Payload, now: float) -> None:
    part.store.replay_export(batch, now, entry.provenance, now + state.clock_offset)
