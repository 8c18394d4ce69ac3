"""One shard's part of one table. Anyone may read it, and only `apply` changes it."""

from __future__ import annotations

import math
from collections import OrderedDict
from typing import NamedTuple

from replaymesh.engine.ledger import Ledger
from replaymesh.engine.waiters import TableWaiters
from replaymesh.model import _store
from replaymesh.model.errors import InvalidInput
from replaymesh.model.layout import TableLayout
from replaymesh.model.settings.table import Table


class StageCount(NamedTuple):
    items: int
    candidates: int
    leased: int
    bytes: int


class Lease(NamedTuple):
    """A draw's own, which lasts until its client has the rows. Users' leases are in the store."""

    ids: bytes
    expires_at: float
    #: False once a user's late lease or ack has taken an item that the client has the rows of.
    is_whole: bool = True


class TablePart:
    def __init__(self, settings: Table) -> None:
        self.name = settings.name
        self.ledger = Ledger()

        # From the config.
        self.settings = settings
        self.shards = 1
        self.is_member = False
        #: This shard's part of the capacity.
        self.capacity = 0
        self.draws_distinct = self.draws_change_items = False

        # Unset until the table's fields are fixed.
        self.layout: TableLayout | None = None
        self.fingerprint = 0
        self.table: _store.Table | None = None

        # The store's figures, as of the last entry.
        self.size = self.candidates = self.bytes = self.open_blocks = self.oldest_arrival = 0
        self.mass, self.spilled_bytes = 0.0, 0
        #: For each stage, and then for the finished items. Kept only with `has_leases`.
        self.stages = [StageCount(0, 0, 0, 0)] * (len(settings.stages or ()) + 1)
        #: The Unix time at which the first of users' leases ends.
        self.lease_ends_at = math.inf
        self.has_leases = bool(settings.stages)

        # A restart forgets these.
        #: Rises with every entry, so that a sampler can wait for the next.
        self.changes = 0
        #: Oldest first.
        self.leases: OrderedDict[int, Lease] = OrderedDict()
        #: When each lane with open blocks last wrote, longest ago first.
        self.open_lanes: OrderedDict[int, float] = OrderedDict()
        #: By lane, oldest first: the answers to the latest Overwrites.
        self.overwritten: OrderedDict[int, int] = OrderedDict()
        self.drawn = 0
        self.drawn_age_seconds = 0.0
        #: Evictions for lack of memory or volume, and items that were damaged or out of attempts.
        self.evicted_for_room = self.damaged = self.exhausted = 0
        #: Items that the shard once had, and lacked when it started.
        self.lost = 0

        #: Requests in progress, which are no part of the state. The engine keeps them.
        self.waiters = TableWaiters()

    @property
    def store(self) -> _store.Table:
        if self.table is None:
            raise InvalidInput(f"nothing has been written to table {self.name!r} on this shard")
        return self.table

    def new_holes(self) -> _store.Holes | None:
        """For a call that takes values out of the store."""
        return _store.Holes() if self.settings.spill else None

    @property
    def is_moving(self) -> bool:
        return self.ledger.shed_to is not None or (self.size > 0 and not self.is_member)

    @property
    def has_unsaved_overwrites(self) -> bool:
        return self.table is not None and _store.unsaved_overwrites(self.table) > 0

    def require_schema(self, fingerprint: int) -> None:
        if fingerprint != self.fingerprint:
            raise InvalidInput(f"table {self.name!r} has been created anew, with other fields")
