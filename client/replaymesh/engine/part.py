"""One shard's part of one table: the C++ store, and the rules for when it takes and gives."""

from __future__ import annotations

import dataclasses
import math
from collections import deque
from typing import Any, NamedTuple

from replaymesh.engine.journal import Ledger
from replaymesh.engine.topics import UNPUBLISHED, Topic
from replaymesh.model import _store
from replaymesh.model.config import BufferConfig
from replaymesh.model.errors import InvalidInput
from replaymesh.model.layout import TableLayout
from replaymesh.model.report import WAIT_REASONS, TableReport
from replaymesh.model.schema import Schema
from replaymesh.model.settings.table import Table, block_items, draws_distinct, ratio_tolerance
from replaymesh.protocol import messages as m

MAX_BLOCK_BYTES = 1 << 20
#: A draw is refused if the mass by which its batch was split is off by more than this factor.
_MASS_SLACK = 1.1
#: With less free memory than this, about two writes, a shard tells writers that it has no room.
_HEADROOM_BYTES = 8 << 20
_ALL_VERSIONS = (-(2**63), 2**63 - 1)


@dataclasses.dataclass(slots=True)
class Waiter:
    """A request that will be answered when something changes, or after PARK_SECONDS."""

    ticket: Any
    request: Any
    since: float
    reason: str


class Lease(NamedTuple):
    ids: bytes
    expires_at: float


class TablePart:
    def __init__(self, settings: Table, ids: _store.IdCounter, seed: int, is_logged: bool) -> None:
        self.settings = settings
        self.name = settings.name
        self.layout: TableLayout | None = None
        self.fingerprint = 0
        self.ledger = Ledger()
        self.saved_ledger = Ledger()
        self.changes = 0
        self.leases: dict[int, Lease] = {}
        #: When each lane with open blocks last wrote.
        self.open_lanes: dict[int, float] = {}
        self.waiting_writers: deque[Waiter] = deque()
        self.waiting_samplers: list[Waiter] = []
        self.waited_seconds = dict.fromkeys(WAIT_REASONS, 0.0)
        #: The bytes that the table may use, given what the shard's other tables do.
        self.allowance = m.NO_LIMIT
        #: This shard's part of the capacity.
        self.capacity = 0
        self.size = self.candidates = self.bytes = self._open_blocks = 0
        self.mass = 0.0

        self._store: _store.Table | None = None
        self._ids, self._seed, self._is_logged = ids, seed, is_logged
        self._shards = 1
        self._is_member = False
        self._policy = UNPUBLISHED
        self._drawn = 0
        self._drawn_age_seconds = 0.0

    # --- The store ---

    @property
    def store(self) -> _store.Table:
        if self._store is None:
            raise InvalidInput(f"nothing has been written to table {self.name!r} on this shard")
        return self._store

    def require_schema(self, fingerprint: int) -> None:
        if fingerprint != self.fingerprint:
            raise InvalidInput(f"table {self.name!r} has been created anew, with other fields")

    def adopt(self, schema: Schema) -> None:
        self.layout = TableLayout(self.settings, schema)
        self.fingerprint = self.layout.fingerprint
        self.replace_store()

    def replace_store(self) -> None:
        """Start again with no items."""
        if self.layout is None:
            return
        self._collect_counters()
        settings = self.settings
        self._store = _store.Table(
            self.layout.store,
            settings.sampler,
            settings.remover,
            settings.max_times_sampled or 0,
            self._ids,
            self._seed,
        )
        if self._is_logged:
            self._store.record_changes()
        self.leases.clear()
        self.open_lanes.clear()
        self.measure()

    def clear(self) -> None:
        self.replace_store()
        ledger = self.ledger
        ledger.clears += 1
        ledger.debt, ledger.peak_size, ledger.proven_size = 0.0, 0, 0
        self.enforce_settings()

    def measure(self) -> None:
        """Call after anything that may have changed the store."""
        if self._store is not None:
            self.size, self.candidates, self.mass, self.bytes, self._open_blocks = (
                self._store.measure()
            )
        self.changes += 1

    def take_removed(self) -> bytes:
        return b"" if self._store is None else self._store.take_changes()[1]

    def export(
        self, begin: int, end: int, max_items: int, max_bytes: int, *, skip_leased: bool = False
    ) -> tuple[memoryview, bytes]:
        """A write batch of the oldest items in a range of ids, and their ids."""
        items = block_items(self.settings, self._shards, streams=1)
        block_bytes = min(MAX_BLOCK_BYTES, self.allowance // 64)
        return self.store.export(begin, end, max_items, max_bytes, items, block_bytes, skip_leased)

    # --- Settings ---

    def join(self, config: BufferConfig, ordinal: int) -> None:
        """Take note of a config. Nothing is evicted until `enforce_settings`."""
        self.settings = config.table(self.name)
        self.capacity = config.capacity_part(self.settings, ordinal)
        self._shards = config.shards
        self._is_member = ordinal < config.shards

    def change_config(self, config: BufferConfig, ordinal: int) -> None:
        ledger, old_shards, old_ratio = self.ledger, self._shards, self.settings.samples_per_insert
        was_shedding = ledger.shed_to is not None
        old_limit = max(self.capacity, self.size, ledger.limit_while_shedding * was_shedding)
        self.join(config, ordinal)
        if self.settings.samples_per_insert != old_ratio:
            ledger.debt = 0.0
        if config.shards != old_shards:
            even_share = min(self.capacity, math.ceil(self.size * old_shards / config.shards))
            ledger.shed_to = even_share if self.size > even_share else None
            ledger.limit_while_shedding = old_limit
        elif ledger.shed_to is not None:
            ledger.shed_to = min(ledger.shed_to, self.capacity)

    def follow_policy(self, topic: Topic) -> None:
        self._policy = topic._replace(value=b"")

    def enforce_settings(self) -> None:
        settings, ledger = self.settings, self.ledger
        if ledger.shed_to is not None and self.size <= ledger.shed_to:
            ledger.shed_to = None
        if self._store is not None:
            limit = self.capacity
            if ledger.shed_to is not None:
                limit = max(limit, ledger.limit_while_shedding)
            if settings.when_full == "block" or not self._is_member:
                limit = m.NO_LIMIT
            mass_rule = (settings.alpha, settings.epsilon, settings.priority_decay)
            self._store.configure(limit, *mass_rule, *self._allowed_versions())
        self.measure()

    def _allowed_versions(self) -> tuple[int, int]:
        lag, policy = self.settings.max_policy_lag, self._policy
        if lag is None or policy.stamp == 0:
            return _ALL_VERSIONS
        # Without a roll-back, an item is ahead only because its writer heard of a version first.
        is_rolled_back = policy.version < policy.highest_version
        return policy.version - lag, policy.version if is_rolled_back else _ALL_VERSIONS[1]

    @property
    def is_moving(self) -> bool:
        return self.ledger.shed_to is not None or (self.size > 0 and not self._is_member)

    # --- The replay ratio ---

    def _unfilled(self) -> float:
        """What this shard lacks of its part of minSize. Those items add no debt."""
        part = self.settings.min_size / self._shards if self._is_member else 0.0
        return max(0.0, part - self.ledger.peak_size)

    def balance(self) -> float:
        ratio = self.settings.samples_per_insert
        if ratio is None:
            return 0.0
        # A shard that is behind offsets the debt that the others ran up before minSize was reached.
        return self.ledger.debt - ratio * self._unfilled()

    def tolerance(self) -> float:
        return ratio_tolerance(self.settings) / self._shards

    def count_arrivals(self, count: int, origin: m.Origin) -> None:
        ledger, ratio = self.ledger, self.settings.samples_per_insert
        unfilled = self._unfilled()
        ledger.peak_size = max(ledger.peak_size, self.size)
        if origin == "move":
            ledger.moved_in += count
            # Passing these on too could go round in circles, between shards that all shed.
            if ledger.shed_to is not None:
                ledger.shed_to = min(self.capacity, ledger.shed_to + count)
            return
        ledger.inserted += count
        if ratio is not None and origin == "writer":
            ledger.debt += ratio * (count - (unfilled - self._unfilled()))

    # --- Who is let in ---

    def room_for(self, size_bytes: int, origin: m.Origin, spills: bool) -> tuple[int, str]:
        """How many items a write may bring, and why no more."""
        settings = self.settings
        if not self._is_member:
            return 0, "leaving"
        if settings.samples_per_insert is not None and origin == "writer":
            is_needed = any(waiter.request.lacks_items for waiter in self.waiting_samplers)
            if self.balance() > self.tolerance() and not is_needed:
                return 0, "ratio"
        blocks = settings.when_full == "block"
        if not (blocks or spills):
            return m.NO_LIMIT, ""
        if self.size and self.bytes + size_bytes > self.allowance:
            self.store.shrink_to(max(0, self.allowance - size_bytes), False)
            self.bytes = self.store.measure()[3]
            if self.bytes + size_bytes > self.allowance:
                return 0, "memory" if blocks else "spill"
        # Writers may have taken the room meant for these items, and a resize must still end.
        if origin == "move" and not spills:
            return m.NO_LIMIT, ""
        return max(0, self.capacity - self.size), "full" if blocks else "spill"

    def blocks_writers(self) -> bool:
        writers = self.waiting_writers
        return bool(writers) and writers[0].reason in ("full", "memory")

    def refusal_of(self, draw: m.Draw) -> str | None:
        settings, ledger = self.settings, self.ledger
        if draw.schema != self.fingerprint or draw.clears != ledger.clears:
            return "changed"
        ledger.proven_size = max(ledger.proven_size, ledger.peak_size, draw.proven_size)
        needed = draw.count if draws_distinct(settings) else min(draw.count, 1)
        if ledger.proven_size < settings.min_size or self.candidates < needed:
            return "items"
        assumed = draw.assumed_mass
        if assumed and not assumed / _MASS_SLACK <= self.mass <= assumed * _MASS_SLACK:
            return "mass"
        if draw.charge and self.balance() < -self.tolerance() and not self.blocks_writers():
            return "ratio"
        return None

    # --- Accounts ---

    def _collect_counters(self) -> None:
        if self._store is None:
            return
        capacity, memory, lag, stale, drawn, age_seconds = self._store.take_counters()
        self.ledger.evicted_for_capacity += capacity
        self.ledger.evicted_for_memory += memory
        self.ledger.evicted_for_lag += lag
        self.ledger.stale_updates += stale
        self._drawn += drawn
        self._drawn_age_seconds += age_seconds

    def current_ledger(self) -> Ledger:
        self._collect_counters()
        return self.ledger

    def status(self) -> m.TableStatus:
        ledger = self.ledger if self.settings.max_policy_lag is None else self.current_ledger()
        # Open blocks are on average half full, and as much again is pinned while they are evicted.
        block_bytes = self.allowance // (16 * self._open_blocks + 64)
        headroom = min(self.allowance // 10, _HEADROOM_BYTES)
        return m.TableStatus(
            self.fingerprint,
            self.changes,
            self.size,
            self.candidates,
            self.mass,
            self.capacity,
            self.size < self.capacity and self.bytes < self.allowance - headroom,
            ledger.peak_size,
            ledger.proven_size,
            ledger.clears,
            self.balance(),
            self.blocks_writers(),
            self.is_moving,
            block_bytes if block_bytes < MAX_BLOCK_BYTES else MAX_BLOCK_BYTES,
            ledger.evicted_for_lag,
        )

    def wait_reason(self, waiter: Waiter) -> str:
        """As in WAIT_REASONS."""
        if isinstance(waiter.request, m.GetStatus):
            return f"sampler_{waiter.reason}"
        return f"writer_{waiter.reason if waiter.reason in ('ratio', 'full') else 'memory'}"

    def report(self) -> TableReport:
        ledger = self.current_ledger()
        waiting = dict.fromkeys(WAIT_REASONS, 0)
        for waiter in (*self.waiting_writers, *self.waiting_samplers):
            waiting[self.wait_reason(waiter)] += 1
        return TableReport(
            size=self.size,
            capacity=self.capacity,
            bytes=self.bytes,
            pinned_bytes=0 if self._store is None else self._store.pinned_bytes(),
            mass=self.mass,
            inserted=ledger.inserted,
            sampled=ledger.sampled,
            evicted={
                "capacity": ledger.evicted_for_capacity,
                "memory": ledger.evicted_for_memory,
                "policy_lag": ledger.evicted_for_lag,
            },
            stale_updates=ledger.stale_updates,
            balance=self.balance(),
            drawn_age_seconds=self._drawn_age_seconds,
            drawn=self._drawn,
            waiting=waiting,
            waited_seconds=dict(self.waited_seconds),
            moved_out=ledger.moved_out,
            moved_in=ledger.moved_in,
        )
