"""Everything that a shard holds. Anyone may read it, and only `apply` changes it."""

from __future__ import annotations

from typing import NamedTuple

import msgspec

from replaymesh.engine.chores import ChoreFailures
from replaymesh.engine.chunks import Chunks
from replaymesh.engine.dedup import Receipts
from replaymesh.engine.entry import Journal
from replaymesh.engine.ledger import Accounts, Ledger
from replaymesh.engine.part import TablePart
from replaymesh.engine.topics import Topics
from replaymesh.engine.volume import Volume
from replaymesh.model import _store
from replaymesh.model.budget import Budget
from replaymesh.model.config import BufferConfig
from replaymesh.protocol.messages import Payload

#: Ids count from the time of the start, faster than any shard inserts, so none is ever used twice.
_IDS_PER_SECOND = 32_000_000
_ID_ORIGIN_UNIX_SECONDS = 1_767_225_600


class Departure(NamedTuple):
    """Items that have left their table, and are this shard's duty until another has them."""

    table: str
    batch: Payload
    items: int
    delivered: int = 0
    #: The shard, lane and number of a write whose answer has not come.
    write: tuple[int, int, int] | None = None
    provenance: bytes = b""


class ShardState:
    def __init__(
        self,
        config: BufferConfig,
        ordinal: int,
        budget: Budget,
        *,
        unix_time: float,
        seed: int,
        journal: Journal | None = None,
        now: float = 0.0,
    ) -> None:
        """The state has no tables yet: `machine.new_state` makes a whole one."""
        self.config = config
        self.ordinal = ordinal
        self.budget = budget
        self.seed = seed
        self.journal = journal
        #: A host with storage sets these two.
        self.volume: Volume | None = None
        self.volume_id = ""
        #: `Shard` keeps these. They are only reported, so no entry changes them.
        self.chore_failures = ChoreFailures()
        #: Turns the host's `now` into Unix time, by which items on different shards compare in age.
        self.clock_offset = unix_time - now
        self.parts: dict[str, TablePart] = {}
        self.topics = Topics()
        self.chunks = Chunks()
        self.receipts = Receipts()
        self.departure: Departure | None = None
        #: The epoch at which the number of shards last rose, or 0.
        self.grown_at = 0
        #: The epoch at which shard 0 took over this leaving shard's accounts.
        self.retired_at: int | None = None

        counter = int((unix_time - _ID_ORIGIN_UNIX_SECONDS) * _IDS_PER_SECOND)
        bits = _store.ID_COUNTER_BITS
        self.ids = _store.IdCounter(ordinal << bits | counter % (1 << bits))

    def part(self, table: str) -> TablePart:
        part = self.parts.get(table)
        return self.parts[self.config.table(table).name] if part is None else part

    def schemas(self) -> dict[str, str]:
        return {name: p.layout.schema.to_json() for name, p in self.parts.items() if p.layout}

    def accounts(self, ledgers: dict[str, Ledger] | None = None) -> bytes:
        """By default with the tables' present ledgers."""
        if ledgers is None:
            ledgers = {name: part.ledger for name, part in self.parts.items()}
        receipts = self.receipts
        return msgspec.json.encode(Accounts(receipts.lanes(), receipts.finished(), ledgers))

    def is_moving(self) -> bool:
        return self.departure is not None or any(part.is_moving for part in self.parts.values())

    def is_leaving(self) -> bool:
        return self.config.shards <= self.ordinal < len(self.config.endpoints)

    def storage_problem(self) -> str | None:
        return None if self.journal is None else self.journal.problem

    def read_problem(self, table: str) -> str | None:
        return None if self.volume is None else self.volume.read_problem(table)
