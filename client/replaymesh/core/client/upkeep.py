"""Looking after a table: counting, listing, deleting, configuring. All need the session's lock."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaymesh.core import _store
from replaymesh.core import messages as m
from replaymesh.core.batch import Batch
from replaymesh.core.client.calls import Call, Wait
from replaymesh.core.client.sampler import Fields
from replaymesh.core.client.table_handle import TableHandle
from replaymesh.core.errors import Error, InvalidInput
from replaymesh.core.layout import Projection, TableLayout
from replaymesh.core.setting import camel_case, keyword_arguments
from replaymesh.core.settings import LIVE_SETTINGS, Table, table_to_manifest

_IDS_PER_MESSAGE = 1 << 17


@dataclasses.dataclass(frozen=True)
class Stats:
    """A table's numbers, over the shards that answered."""

    size: int
    capacity: int
    bytes: int
    inserted: int
    sampled: int
    evicted: int
    stale_updates: int
    #: How many shards answered.
    shards: int
    #: The same numbers for each of those, by ordinal.
    per_shard: dict[int, Stats] = dataclasses.field(default_factory=dict, repr=False)


def size(table: TableHandle, wait: Wait) -> int:
    calls = table.session.ask_reachable(m.Look(table.name), wait).values()
    return sum(call.status.size for call in calls if call.status)


def stats(table: TableHandle, wait: Wait) -> Stats:
    table.send_updates()
    per_shard = {}
    for shard, call in table.session.ask_reachable(m.Inspect(), wait).items():
        if part := call.answer.report.tables.get(table.name):
            counters = (part.inserted, part.sampled, sum(part.evicted.values()), part.stale_updates)
            per_shard[shard] = Stats(part.size, part.capacity, part.bytes, *counters, 1)
    summed = [field.name for field in dataclasses.fields(Stats)][:-1]
    totals = {name: sum(getattr(part, name) for part in per_shard.values()) for name in summed}
    return Stats(**totals, per_shard=per_shard)


def _owners(ids: NDArray[np.int64]) -> NDArray[np.int64]:
    return ids >> _store.ID_COUNTER_BITS


def get(
    table: TableHandle, ids: NDArray[np.int64], fields: Fields, wait: Wait
) -> tuple[Projection, _store.Replies, int]:
    def refuse(position: Any) -> InvalidInput:
        return InvalidInput(f"the id at position {position} names no item in table {table.name!r}")

    session = table.session
    table.send_updates()
    layout = table.layout or table.find_layout(wait)
    if layout is None:
        raise refuse(0) if len(ids) else InvalidInput(f"table {table.name!r} has no fields yet")
    projection = layout.project(fields)
    shards, places = np.unique(_owners(ids), return_inverse=True)
    request = m.Get(table.name, layout.fingerprint, projection.columns)
    asked = {int(s): (request, ids[places == place].tobytes()) for place, s in enumerate(shards)}
    calls = session.ask_each(asked, wait)
    for place, shard in enumerate(asked):
        answer = calls[shard].answer if shard in calls else m.Missing(0)
        if isinstance(answer, m.Missing):
            raise refuse(np.flatnonzero(places == place)[answer.position])
    table_size, scale = _size_and_scale(table, wait)
    excerpts = [calls[shard].payload for shard in asked]
    owners = places.astype(np.uint8).tobytes()
    return (
        projection,
        _store.Replies(projection.store, excerpts, [scale] * len(asked), owners),
        table_size,
    )


def _size_and_scale(table: TableHandle, wait: Wait) -> tuple[int, float]:
    """The table's size, and what turns an item's mass into the chance that a draw would give it."""
    calls = table.session.ask_reachable(m.Look(table.name), wait).values()
    statuses = [call.status for call in calls if call.status]
    mass = sum(status.mass for status in statuses)
    return sum(status.size for status in statuses), 1 / mass if mass else 0.0


def delete(table: TableHandle, ids: NDArray[np.int64], wait: Wait) -> int:
    table.send_updates()
    deleted = 0
    for start in range(0, len(ids), _IDS_PER_MESSAGE):
        piece = ids[start : start + _IDS_PER_MESSAGE]
        owners, request = _owners(piece), m.Delete(table.name)
        asked = {int(s): (request, piece[owners == s].tobytes()) for s in np.unique(owners)}
        deleted += sum(call.answer.count for call in table.session.ask_each(asked, wait).values())
    return deleted


def _ask_all(table: TableHandle, request: m.Request, wait: Wait) -> dict[int, Call]:
    members = range(len(table.session.config.endpoints))
    return table.session.ask_each(dict.fromkeys(members, (request, b"")), wait)


def await_steady(table: TableHandle, wait: Wait) -> dict[int, m.TableStatus]:
    """Wait until every shard answers and none is handing items over."""
    session = table.session
    table.send_updates()
    while True:
        epoch = session.config.epoch
        session.ask_reachable(m.Hello(), wait)
        calls = _ask_all(table, m.Look(table.name), wait)
        statuses = {shard: call.status for shard, call in calls.items() if call.status}
        if epoch == session.config.epoch and not any(s.is_moving for s in statuses.values()):
            return statuses
        session.pause(0.1, wait, lambda: "the shards are handing items over")


def clear(table: TableHandle, wait: Wait) -> None:
    await_steady(table, wait)
    _ask_all(table, m.Clear(table.name), wait)


def configure(table: TableHandle, changes: dict[str, Any], wait: Wait) -> None:
    session = table.session
    session.ask_reachable(m.Hello(), wait)
    config = session.config
    if config.managed:
        raise Error(
            "this buffer is run by the operator: change spec.tables in its ReplayBuffer instead,"
            " for example with kubectl edit"
        )
    keyword_arguments(Table, {"capacity": 1, **changes}, camel=False)
    if fixed := [camel_case(name) for name in changes if name not in LIVE_SETTINGS]:
        raise InvalidInput(
            f"{', '.join(fixed)} cannot change in a table that exists; the live settings are"
            f" {', '.join(LIVE_SETTINGS)}"
        )
    settings = dataclasses.replace(table.settings, **changes)
    layout = table.find_layout(wait)
    if settings.max_policy_lag is not None and layout and not layout.has_policy_version:
        raise InvalidInput("maxPolicyLag needs a field 'policy_version', which this table lacks")
    tables = tuple(settings if old.name == table.name else old for old in config.tables)
    # Two clients that configure at once get different epochs, so that all shards follow the same.
    epoch = (
        (config.epoch + 1 + table.new_key() % 1024)
        if len(config.endpoints) > 1
        else config.epoch + 1
    )
    successor = dataclasses.replace(config, epoch=epoch, tables=tables)
    table.send_updates()
    session.ask_reachable(m.Configure(successor.to_json()), wait)
    session.ask_reachable(m.Hello(), wait)
    if table_to_manifest(table.settings) != table_to_manifest(settings):
        configure(table, changes, wait)


class Scanner:
    """Goes through the items that exist when it starts, oldest first within each shard."""

    def __init__(self, table: TableHandle, wait: Wait) -> None:
        self._table, self._session = table, table.session
        self._sizes = {s: status.size for s, status in await_steady(table, wait).items()}
        self._shard_count = self._session.config.shards
        self.layout: TableLayout | None = table.find_layout(wait)
        self.table_size, self._scale = _size_and_scale(table, wait)
        self._seen = dict.fromkeys(self._sizes, 0)
        self._ranges: dict[int, tuple[int, int]] = {}
        if self.layout is not None:
            first = m.Scan(table.name, self.layout.fingerprint, b"", 0, 0, 1)
            calls = _ask_all(table, first, wait)
            self._ranges = {
                s: (0, call.answer.end) for s, call in calls.items() if call.answer.count
            }

    def batches(self, size: int, fields: Fields, timeout: float | None) -> Iterator[Batch]:
        """This one takes the session's lock itself, for each batch."""
        if self.layout is None:
            return iter(())
        projection = self.layout.project(fields)

        def next_batch() -> Batch | None:
            with self._session.lock:
                found = self.next(projection.columns, size, self._session.begin_wait(timeout))
            if found is None:
                return None
            replies = _store.Replies(projection.store, [found[0]], [self._scale], b"")
            return projection.finish(replies.next_batch(found[1]), 0.0, self.table_size)

        return iter(next_batch, None)

    def next(self, columns: bytes | None, count: int, wait: Wait) -> tuple[m.Payload, int] | None:
        """An excerpt, or for no columns a parcel, with its number of items. None at the end."""
        while self._ranges and self.layout is not None:
            # The shard that is least far along, so that the order is roughly that of age.
            shard = min(self._ranges, key=lambda s: self._seen[s] / max(1, self._sizes[s]))
            scan = m.Scan(
                self._table.name, self.layout.fingerprint, columns, *self._ranges[shard], count
            )
            call = self._session.ask_each({shard: (scan, b"")}, wait).get(shard)
            is_disturbed = call is None or call.status is None or call.status.is_moving
            if is_disturbed or call is None or self._session.config.shards != self._shard_count:
                raise Error(
                    "the buffer was resized meanwhile, so items could be missed: start again"
                )
            if not call.answer.count:
                del self._ranges[shard]
                continue
            self._ranges[shard] = (call.answer.begin, call.answer.end)
            self._seen[shard] += call.answer.count
            return call.payload, call.answer.count
        return None
