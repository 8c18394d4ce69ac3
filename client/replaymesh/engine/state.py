"""Everything that a shard holds, and the changes to it that concern more than one table."""

from __future__ import annotations

import dataclasses

import msgspec

from replaymesh.engine import journal as j
from replaymesh.engine.dedup import Receipts
from replaymesh.engine.part import TablePart
from replaymesh.engine.topics import Topic, Topics
from replaymesh.model import _store
from replaymesh.model.budget import Budget
from replaymesh.model.config import BufferConfig
from replaymesh.model.errors import InvalidInput, ProtocolError
from replaymesh.model.report import ShardReport
from replaymesh.model.schema import Schema
from replaymesh.model.settings.table import fixed_differences
from replaymesh.protocol.messages import Payload

#: Ids count from the time of the start, faster than any shard inserts, so none is ever used twice.
_IDS_PER_SECOND = 32_000_000
_ID_ORIGIN_UNIX_SECONDS = 1_767_225_600
_INHERITED_COUNTERS = (
    *("inserted", "sampled", "stale_updates", "debt"),
    *("evicted_for_capacity", "evicted_for_memory", "evicted_for_lag"),
)


@dataclasses.dataclass
class Departure:
    """Items that have left their table, and are this shard's duty until another has them."""

    table: str
    batch: Payload
    count: int
    delivered: int = 0
    #: The shard, lane and number of a write whose answer has not come.
    write: tuple[int, int, int] | None = None


class ShardState:
    def __init__(
        self,
        config: BufferConfig,
        ordinal: int,
        budget: Budget,
        *,
        unix_time: float,
        seed: int,
        journal: j.Journal | None = None,
    ) -> None:
        self.config = config
        self.ordinal = ordinal
        self.budget = budget
        self.journal = journal
        self.parts: dict[str, TablePart] = {}
        self.topics = Topics(budget.store_bytes // 2, budget.transit_bytes)
        self.receipts = Receipts()
        self.departure: Departure | None = None
        #: The epoch at which shard 0 took this leaving shard's Legacy.
        self.bequeathed_at: int | None = None

        counter = int((unix_time - _ID_ORIGIN_UNIX_SECONDS) * _IDS_PER_SECOND)
        bits = _store.ID_COUNTER_BITS
        self.ids = _store.IdCounter(ordinal << bits | counter % (1 << bits))
        self._seed = seed
        self.join(config)
        self.share_memory()

    def log(self, entry: j.Entry, payload: Payload = b"") -> None:
        if self.journal is not None:
            self.journal.append(entry, payload)

    def log_removals(self, part: TablePart) -> None:
        if self.journal is not None and (removed := part.take_removed()):
            self.journal.append(j.Changed(part.name, part.current_ledger(), removed))

    def part(self, table: str) -> TablePart:
        part = self.parts.get(table)
        return self.parts[self.config.table(table).name] if part is None else part

    # --- Config and schemas ---

    def join(self, config: BufferConfig) -> None:
        """Take a config as given, with none of the consequences that `configure` draws."""
        self.config = config
        for table in config.tables:
            if table.name not in self.parts:
                is_logged = self.journal is not None
                self.parts[table.name] = TablePart(table, self.ids, self._seed, is_logged)
            self.parts[table.name].join(config, self.ordinal)

    def check_successor(self, config: BufferConfig) -> None:
        if config.uid != self.config.uid:
            raise InvalidInput(f"this is buffer {self.config.uid!r}, not {config.uid!r}")
        tables = {table.name: table for table in config.tables}
        for old in self.config.tables:
            if old.name not in tables:
                raise InvalidInput(f"table {old.name!r} exists, and cannot be removed")
            if changed := fixed_differences(old, tables[old.name]):
                raise InvalidInput(
                    f"table {old.name!r} exists, so its {', '.join(changed)} cannot change"
                )

    def configure(self, config: BufferConfig) -> None:
        """Move on to `config`, if it is later than the present one."""
        if config.epoch <= self.config.epoch:
            return
        self.check_successor(config)
        for part in self.parts.values():
            part.change_config(config, self.ordinal)
        self.join(config)
        self.log(j.Configured(config.to_json(), self.ledgers()))
        self.enforce_settings()

    def enforce_settings(self) -> None:
        for part in self.parts.values():
            self._enforce(part)
        self.fit_memory()

    def _enforce(self, part: TablePart) -> None:
        part.follow_policy(self.topics[part.settings.policy_topic])
        part.enforce_settings()
        self.log_removals(part)

    def settle(self, part: TablePart, schema: str) -> None:
        if part.layout is None:
            part.adopt(Schema.from_json(schema))
            self.log(j.SchemaFixed(part.name, schema))
            self._enforce(part)

    def schemas(self) -> dict[str, str]:
        return {name: p.layout.schema.to_json() for name, p in self.parts.items() if p.layout}

    def publish(self, name: str, topic: Topic) -> None:
        self.topics.check_room(name, topic.value)
        if not self.topics.put(name, topic):
            return
        self.log_topic(name)
        for part in self.parts.values():
            if part.settings.max_policy_lag is not None and part.settings.policy_topic == name:
                self._enforce(part)
        self.fit_memory()

    def log_topic(self, name: str) -> None:
        topic = self.topics[name]
        self.log(j.Published(name, topic.stamp, topic.version, topic.highest_version), topic.value)

    # --- Memory ---

    def share_memory(self) -> None:
        """A table may use whatever the others don't, but for a reserve that each can count on."""
        parts = self.parts.values()
        available = self.budget.store_bytes - self.topics.bytes
        reserve = available // (4 * len(parts))
        claimed = sum([max(part.bytes, reserve) for part in parts])
        for part in parts:
            part.allowance = max(reserve, available - claimed + max(part.bytes, reserve))

    def fit_memory(self) -> None:
        """Make room for a new table or a larger topic, at the cost of the largest table."""
        self.share_memory()
        for part in sorted(self.parts.values(), key=lambda part: -part.bytes):
            if part.layout is not None and part.bytes > part.allowance:
                part.store.shrink_to(part.allowance, part.settings.when_full == "evict")
                part.measure()
                self.log_removals(part)
                self.share_memory()

    # --- Leaving ---

    def ledgers(self) -> dict[str, j.Ledger]:
        return {name: part.current_ledger() for name, part in self.parts.items()}

    def legacy(self) -> bytes:
        receipts = self.receipts
        return msgspec.json.encode(j.Legacy(receipts.lanes(), receipts.finished(), self.ledgers()))

    def inherit(self, bequest: int, payload: Payload) -> None:
        """Take over a leaving shard's receipts and, once only, its counters."""
        legacy = read_legacy(payload)
        self.receipts.merge(legacy.lanes, legacy.finished)
        if self.receipts.has_finished(bequest):
            return
        self.receipts.note_finished(bequest)
        for name in legacy.ledgers.keys() & self.parts.keys():
            mine, theirs = self.parts[name].ledger, legacy.ledgers[name]
            for counter in _INHERITED_COUNTERS:
                setattr(mine, counter, getattr(mine, counter) + getattr(theirs, counter))
            mine.proven_size = max(mine.proven_size, theirs.proven_size)

    def forget_bequeathed(self, epoch: int) -> None:
        """Shard 0 has the counters now, also if this shard is taken back."""
        for part in self.parts.values():
            part.ledger = j.Ledger(clears=part.current_ledger().clears)
            self.log(j.Changed(part.name, part.ledger))
        self.bequeathed_at = epoch

    def is_moving(self) -> bool:
        return self.departure is not None or any(part.is_moving for part in self.parts.values())

    def is_leaving(self) -> bool:
        return self.config.shards <= self.ordinal < len(self.config.endpoints)

    def report(self) -> ShardReport:
        has_bequeathed = self.bequeathed_at == self.config.epoch
        return ShardReport(
            ordinal=self.ordinal,
            epoch=self.config.epoch,
            bytes=self.topics.bytes + sum(part.bytes for part in self.parts.values()),
            budget_bytes=self.budget.store_bytes,
            tables={name: part.report() for name, part in self.parts.items()},
            topics={name: topic.version for name, topic in self.topics.latest.items()},
            moving=self.is_moving(),
            drained=self.is_leaving() and has_bequeathed and not self.is_moving(),
            storage_problem=self.journal.problem if self.journal else None,
        )


def read_legacy(payload: Payload) -> j.Legacy:
    try:
        return msgspec.json.decode(payload, type=j.Legacy)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise ProtocolError(f"a shard's legacy cannot be read: {error}") from None
