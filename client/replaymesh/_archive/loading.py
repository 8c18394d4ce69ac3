"""Loading an archive into live tables, and accounting for each item that does not stay."""

from __future__ import annotations

import collections
import dataclasses
import logging
from collections.abc import Collection, Sequence
from typing import BinaryIO

import numpy as np

from replaymesh._archive.contents import SavedTable, survey, unpacked
from replaymesh._archive.file import Changed, Progress, RecordReader
from replaymesh._archive.room import RoomToGrow
from replaymesh._archive.topics import TopicLoader
from replaymesh._objects import StoreError
from replaymesh._places import Place, Unfinished, naming, opened
from replaymesh.model import _store
from replaymesh.model.errors import Error, InvalidInput
from replaymesh.model.inference import check_declarations
from replaymesh.model.layout import TableLayout
from replaymesh.model.settings.declaration import camel_case
from replaymesh.model.settings.table import has_mutable
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Call, Wait
from replaymesh.protocol.outbox import Outbox, PackedItems
from replaymesh.protocol.reasons import Reason
from replaymesh.protocol.shard_chooser import ShardChooser
from replaymesh.protocol.shortage import cure
from replaymesh.session import admin
from replaymesh.session.scanner import counting_scan
from replaymesh.session.table_handle import TableHandle

#: These say what an item is, so the stored steps mean something else under other values.
_ITEM_SETTINGS = ("item", "n_step", "length", "boundary", "roles", "stages")
_CONVERT = ". Load it into a table like its own, and move its steps with export and import"
_PIECE_BYTES = 4 << 20
#: Each shard gets up to this many turns, so that it has items of every age. A turn is also many
#: times the steps that the next shard repeats.
_TURNS, _TURN_ROWS_PER_REPEATED_ROW = 32, 64
_MAX_VERSION = 2**62
_RECOUNT_SECONDS = 0.1

_Timeout = float | None
_log = logging.getLogger("replaymesh")


@dataclasses.dataclass(frozen=True)
class LoadResult:
    """What became of an archive's items."""

    loaded: int
    #: The others, by cause: `capacity`, `memory`, `volume` or `policy_lag`. Usually empty.
    dropped: dict[str, int]
    #: The version of each topic that was published from the archive.
    topics: dict[str, int] = dataclasses.field(default_factory=dict)


#: A table's result, and its warnings, with one for each cause in it.
Loaded = tuple[LoadResult, list[str]]


def load(
    place: Place,
    tables: Sequence[TableHandle],
    append: bool,
    timeout: _Timeout,
    *,
    topics: bool | None = None,
) -> tuple[dict[str, Loaded], list[str]]:
    """With the warnings that concern no one table."""
    with naming(f"load {place}"), opened(place, timeout) as file:
        plan = Load(file, tables, append, timeout, topics=topics)
        return plan.run(), plan.warnings


def read(
    file: BinaryIO, tables: Sequence[TableHandle], append: bool, timeout: _Timeout
) -> dict[str, Loaded]:
    return Load(file, tables, append, timeout).run()


class Load:
    """Making one checks the whole archive against the buffer, and changes nothing."""

    def __init__(
        self,
        file: BinaryIO,
        tables: Sequence[TableHandle],
        append: bool,
        timeout: _Timeout,
        *,
        whole: bool = False,
        topics: bool | None = None,
    ) -> None:
        """With `whole`, every table of the archive must find its place among `tables`."""
        self._reader, self._append = RecordReader(file), append
        contents = survey(self._reader, min(table.session.max_message_bytes for table in tables))
        saved, self._first_table = contents.tables, contents.first_table
        targets = {table.name: table for table in tables if table.name in saved}
        if len(saved) == len(tables) == 1:
            targets = dict(zip(saved, tables, strict=True))
        if not targets or (whole and len(targets) < len(saved)):
            here = [table.name for table in tables]
            raise InvalidInput(f"it has the tables {list(saved)}, and the buffer has {here}")
        #: By the name that they have in the archive.
        self._targets, self.tables = targets, list(targets.values())
        self._total = sum(saved[name].count for name in targets)
        wanted = contents.topics if topics else {}
        self._loaders = {
            name: _Loader(table, saved[name], append, timeout, wanted)
            for name, table in targets.items()
        }
        self._topic_loader = TopicLoader(tables[0], list(wanted.values()), timeout)
        #: The versions that have been published.
        self.topics: dict[str, int] = {}
        self.warnings: list[str] = []
        self._has_sent_all = False
        if topics is None and contents.topics:
            self.warnings.append(
                f"the archive's topics ({_some(contents.topics)}) were not loaded: to publish them"
                " pass --topics or topics=True, and otherwise --no-topics or topics=False"
            )

    def run(self, progress: Progress | None = None) -> dict[str, Loaded]:
        """Topics come first, since their versions decide which items are too old."""
        try:
            self._topic_loader.run(self.topics.__setitem__)
            self._load_items(progress)
            return {
                self._targets[name].name: loader.finish(self.topics)
                for name, loader in self._loaders.items()
            }
        except KeyboardInterrupt:
            if change := self._describe_change():
                _log.warning("the load was interrupted, and %s", change)
            raise
        except (Error, OSError) as error:
            if not (change := self._describe_change()):
                if isinstance(error, Changed):
                    raise InvalidInput(str(error)) from None
                raise
            # InvalidInput would promise that nothing was changed.
            is_of_archive = isinstance(error, Changed | StoreError | InvalidInput)
            kind = type(error) if isinstance(error, Error) and not is_of_archive else Unfinished
            raise kind(f"{error}, and {change}") from None

    def _load_items(self, progress: Progress | None) -> None:
        done = 0
        for head, store in unpacked(self._reader.records(self._first_table)):
            if (loader := self._loaders.get(head.settings.name)) is None:
                continue
            if store is None:
                loader.begin()
                continue
            loader.deliver(store)
            done += store.measure()[0]
            if progress is not None:
                progress(done, self._total)
        self._has_sent_all = True

    def _describe_change(self) -> str | None:
        """What a load that stops now leaves behind."""
        if not any(loader.has_begun for loader in self._loaders.values()):
            return f"only topics have been loaded ({_some(self.topics)})" if self.topics else None
        sent = sum(loader.sent for loader in self._loaders.values())
        if self._has_sent_all:
            return f"{sent:,} of its items have been loaded, of which some may have been evicted"
        earlier = "beside the earlier items" if self._append else "in place of the earlier items"
        return f"only a part has been loaded, {earlier}: at least {sent:,} of its {self._total:,}"


def _some(names: Collection[str]) -> str:
    more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    return ", ".join(map(repr, list(names)[:3])) + more


def evictions(table: TableHandle, timeout: _Timeout) -> collections.Counter[str]:
    """The table's totals, by cause. Needs the session's lock."""
    session = table.session
    return _evictions_in(session.ask_reachable(m.Inspect(), session.begin_wait(timeout)), table)


def _evictions_in(reports: dict[int, Call], table: TableHandle) -> collections.Counter[str]:
    counts = collections.Counter[str]()
    for call in reports.values():
        if report := call.answer.report.tables.get(table.name):
            counts.update(report.evicted)
    return counts


class _Dealer(ShardChooser):
    """Gives each shard an even share of a load, in turns. Only a refusal sends items elsewhere."""

    def __init__(self, table: TableHandle, count: int, repeated_items: int) -> None:
        super().__init__(table)
        shards = table.session.config.shards
        self._due = {shard: count // shards + (shard < count % shards) for shard in range(shards)}
        turns = count // shards // max(1, _TURN_ROWS_PER_REPEATED_ROW * repeated_items)
        self._turn = 1 + count // shards // min(_TURNS, max(1, turns)) if shards > 1 else count
        self._left_of_turn = 0
        #: The shards that have taken items.
        self.takers: set[int] = set()

    def next_count(self) -> int:
        """The most items for the next write."""
        if self._left_of_turn <= 0 or self.preferred != self.shard:
            self.preferred = max(self.open_shards() or [0], key=lambda s: self._due.get(s, 0))
            due = self._due.get(self.preferred, 0)
            self._left_of_turn = min(self._turn, due) if due > 0 else self._turn
        return max(1, self._left_of_turn)

    def note_taken(self, shard: int, count: int) -> None:
        super().note_taken(shard, count)
        self.takers.add(shard)
        self._due[shard] = self._due.get(shard, 0) - count
        self._left_of_turn -= count

    def note_refusal(self, shard: int, reason: str, has_waited: bool) -> None:
        super().note_refusal(shard, reason, has_waited)
        if reason in (Reason.WOULD_EVICT, Reason.FULL, Reason.MEMORY, Reason.STORAGE):
            self._due[shard] = min(0, self._due.get(shard, 0)) - self._turn


class _Loader:
    """Making one checks that the saved table fits the live one."""

    def __init__(
        self,
        table: TableHandle,
        saved: SavedTable,
        append: bool,
        timeout: _Timeout,
        topics: Collection[str],
    ) -> None:
        self._table, self._saved, self._append, self._timeout = table, saved, append, timeout
        settings, session = table.settings, table.session
        # Topics are saved first, so items may be ahead of their own. That is no roll-back.
        self._highest_version = None if settings.policy_topic in topics else saved.highest_version
        with session.lock:
            layout = table.find_layout(session.begin_wait(timeout))
            self._held = admin.size(table, session.begin_wait(timeout)) if append else 0
        #: Whether the table's items may have changed, and how many the shards have acknowledged.
        self.has_begun, self.sent = False, 0
        #: The oldest are not even sent, if the newer ones would evict them.
        self._skipped = 0
        self._stale = self._first_arrival = self._salt = 0
        #: By shard: its report from before the first item, in the config of `_first_epoch`.
        self._reports_before: dict[int, Call] = {}
        self._first_epoch = 0
        if saved.layout is None:
            return
        self._check_meaning(saved.layout, layout)
        if saved.oversize_bytes:
            raise InvalidInput(
                f"its items, of up to {saved.oversize_bytes} bytes, need more memory"
            )
        if settings.when_full == "block" and self._held + saved.count > settings.capacity:
            raise InvalidInput(f"its {saved.count} items do not fit, and whenFull is block")
        if settings.remover == "fifo" and settings.max_policy_lag is None:
            self._skipped = max(0, saved.count - settings.capacity)
        repeated = saved.layout.store.repeated_rows // saved.settings.stride
        self._dealer = _Dealer(table, saved.count - self._skipped, repeated)

    def _check_meaning(self, saved: TableLayout, live: TableLayout | None) -> None:
        old, new = self._saved.settings, self._table.settings
        for name in _ITEM_SETTINGS:
            if getattr(old, name) != getattr(new, name):
                raise InvalidInput(
                    f"it was saved with {camel_case(name)} {getattr(old, name)},"
                    f" and table {new.name!r} has {getattr(new, name)}"
                )
        if (old.td_lambda is None) != (new.td_lambda is None):
            raise InvalidInput(f"only one of it and table {new.name!r} has tdLambda")
        if new.max_policy_lag is not None and not saved.has_policy_version:
            raise InvalidInput(f"it has no policy_version for the maxPolicyLag of {new.name!r}")
        check_declarations(new, saved.schema)
        # Before the layout, which would refuse a mutable field that was saved compressed.
        if has_mutable(old) != has_mutable(new):
            raise InvalidInput(
                f"only one of it and table {new.name!r} has mutable fields{_CONVERT}"
            )
        for setting, form in TableLayout(new, saved.schema).stored_form.items():
            if form != saved.stored_form[setting]:
                raise InvalidInput(
                    f"it and table {new.name!r} have {setting} on different fields{_CONVERT}"
                )
        if live is not None and (difference := saved.schema.difference_from(live.schema)):
            raise InvalidInput(f"its fields are not those of table {new.name!r}: {difference}")

    def begin(self) -> None:
        table, saved = self._table, self._saved.layout
        with table.session.lock:
            wait = table.session.begin_wait(self._timeout)
            if saved is not None:
                self._check_meaning(saved, table.agree_on_layout(saved.schema, wait))
            self.has_begun = True
            if not self._append:
                admin.clear(table, wait)
            if saved is not None:
                # Younger than every item that is there, and in streams that are new to the table.
                calls = table.session.ask_reachable(counting_scan(table, 0, 0), wait)
                ends = [call.answer for call in calls.values()]
                latest = max([end.end for end in ends if end.held is not None], default=0)
                self._first_arrival = latest | (_store.ARRIVAL_STEP - 1)
                self._salt = table.new_key()
                self._first_epoch = table.session.config.epoch
                wait = table.session.begin_wait(self._timeout)
                self._reports_before = table.session.ask_reachable(m.Inspect(), wait)
                self._room = RoomToGrow(table, self._timeout)

    def deliver(self, store: _store.Table) -> None:
        table, session, ages = self._table, self._table.session, self._saved.ages()[self._skipped :]
        assert table.layout is not None
        version = self._highest_version
        if version is not None:
            version = max(-_MAX_VERSION, min(version, _MAX_VERSION))
        streams = _store.ALL_STREAMS if len(ages) else b""
        while streams:
            with session.lock:
                limits = (self._dealer.next_count(), _PIECE_BYTES, session.max_message_bytes // 4)
            batch, provenance, ids, streams = store.export_streams(
                streams, *limits, arrivals=(int(ages[0]), 2**63)
            )
            if not ids:
                continue
            ranks = ages.searchsorted(np.frombuffer(store.arrivals_of(ids), "<i8"))
            arrivals = self._first_arrival + ranks.astype("<i8") * _store.ARRIVAL_STEP
            provenance = _store.relabel(provenance, self._salt, arrivals.tobytes())
            with session.lock:
                items = PackedItems(batch, len(ranks), provenance, highest_version=version)
                outbox = Outbox(table, table.layout, items, origin="load", chooser=self._dealer)
                wait = session.begin_wait(self._timeout, outbox.why_waiting)
                session.wait(lambda: not outbox.advance(), wait)  # noqa: B023 - called at once
            if outbox.error is not None:
                raise outbox.error
            self.sent += len(ranks)
            self._stale += outbox.dropped_for_lag

    def finish(self, topics: dict[str, int]) -> Loaded:
        dropped = collections.Counter(
            capacity=self._saved.count - self.sent, policy_lag=self._stale
        )
        warnings = []
        if self.sent:
            with self._table.session.lock:
                evicted, gone = self._count_losses(self._table.session.begin_wait(self._timeout))
                for cause in ("memory", "volume", "capacity", "policy_lag"):
                    count = min(gone, evicted[cause])
                    dropped[cause], gone = dropped[cause] + count, gone - count
                warnings = self._room.warnings(self._saved.finished_bytes)
        result = LoadResult(self._saved.count - dropped.total(), dict(+dropped), topics)
        return result, [*(self._explain(*each) for each in result.dropped.items()), *warnings]

    def _count_losses(self, wait: Wait) -> tuple[collections.Counter[str], int]:
        """The evictions since the start, and how many of the stored items are no longer there."""
        table, session = self._table, self._table.session
        while True:
            # A shard that is left out would pass for one that has evicted nothing, or everything.
            epoch, shards = session.config.epoch, {*self._reports_before, *self._dealer.takers}
            if epoch != self._first_epoch:
                shards.update(session.reachable)
            calls = session.ask_each(dict.fromkeys(shards, (m.Inspect(), b"")), wait)
            reports = [call.answer.report for call in calls.values()]
            evicted = _evictions_in(calls, table) - _evictions_in(self._reports_before, table)
            evicted["policy_lag"] = max(0, evicted["policy_lag"] - self._stale)
            if any(report.restoring is not None for report in reports):
                why = "a shard is restoring its items"
            else:
                # Items also leave when they are consumed, and others than these may be evicted.
                gone = self._gone(evicted.total(), shards, wait) if evicted.total() else 0
                is_moving = evicted.total() and any(report.moving for report in reports)
                if epoch == session.config.epoch and not is_moving:
                    return evicted, gone
                why = "the shards are handing items over"
            session.pause(_RECOUNT_SECONDS, wait, why.__str__)

    def _gone(self, evicted: int, shards: set[int], wait: Wait) -> int:
        table, begin, stored = self._table, self._first_arrival, self.sent - self._stale
        scan = counting_scan(table, begin, begin + self.sent * _store.ARRIVAL_STEP)
        calls = table.session.ask_each(dict.fromkeys(shards, (scan, b"")), wait)
        counts = [call.answer.held for call in calls.values()]
        if None in counts:
            # Shards of release 0.1.0 cannot tell, so earlier items are taken to have gone first.
            return min(stored, max(0, evicted - self._held))
        return max(0, stored - int(sum(counts)))

    def _explain(self, cause: str, count: int) -> str:
        settings = self._table.settings
        if cause == "capacity":
            why = f"its capacity is {settings.capacity:,}: raise capacity and load again"
        elif cause in ("memory", "volume"):
            statuses = self._table.session.statuses[settings.name].values()
            why = f"its shards' {cause} is full: {cure(settings, statuses)}"
        else:
            why = (
                f"their policy_version is too far from that of topic {settings.policy_topic!r} for"
                f" a maxPolicyLag of {settings.max_policy_lag}: publish the version that the"
                " archive was saved at, or raise maxPolicyLag, and load again"
            )
        return (
            f"{count:,} of the archive's {self._saved.count:,} items were dropped from table"
            f" {settings.name!r}, as {why}"
        )
