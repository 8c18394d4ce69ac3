"""Mutable fields get new values."""

from __future__ import annotations

from replaymesh.engine.apply import changes_table
from replaymesh.engine.entry import Durable, Entry
from replaymesh.engine.part import TablePart
from replaymesh.engine.state import ShardState
from replaymesh.model import _store
from replaymesh.protocol.messages import (
    Payload,
)

_KEPT_OVERWRITE_ANSWERS = 4096


class Overwrote(Entry):
    """The payload is an Overwrite's. Applying it returns how many of its items were there."""

    table: str
    lane: int


@changes_table(Overwrote)
def _overwrote(
    state: ShardState, part: TablePart, entry: Overwrote, values: Payload, now: float
) -> int:
    count = _store.overwrite(part.store, values, now + state.clock_offset)
    part.overwritten[entry.lane] = count
    if len(part.overwritten) > _KEPT_OVERWRITE_ANSWERS:
        part.overwritten.popitem(last=False)
    return count


class SavedOverwrites(Durable, tag=21):
    """The payload is values of mutable fields, with their steps' places and their stamps."""

    table: str


@changes_table(SavedOverwrites)
def _saved_overwrites(
    _: ShardState, part: TablePart, entry: SavedOverwrites, saved: Payload, __: float
) -> None:
    _store.replay_overwrites(part.store, saved)
