"""Writing a Parquet file's rows to a table, as one writer would.

The file is read twice. The first time its steps go through a write queue whose items are thrown
away, so that whatever a writer would refuse is refused before the table changes.
"""

from __future__ import annotations

import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from replaymesh._archive.loading import evictions
from replaymesh._archive.room import RoomToGrow
from replaymesh._parquet.matching import Choices, Matching
from replaymesh._parquet.order import Order
from replaymesh._parquet.outbox import ImportOutbox
from replaymesh._parquet.source import Source
from replaymesh._places import Place
from replaymesh.model import _store
from replaymesh.model.batch import map_leaves
from replaymesh.model.errors import Error, InvalidInput
from replaymesh.model.layout import TableLayout
from replaymesh.model.roles import END_FLAGS
from replaymesh.model.settings.table import has_episodes, needs_episode_ends, spans_steps
from replaymesh.protocol.messages import NO_LIMIT
from replaymesh.protocol.shortage import cure
from replaymesh.session import admin
from replaymesh.session.doubts import Doubts
from replaymesh.session.table_handle import TableHandle
from replaymesh.session.writer import Writer

#: Called with whether the rows are still being checked, the rows done, and the rows in all.
Progress = Callable[[bool, int, int], None]
#: More than a chunk, since each piece repeats the steps that its first item needs.
_PIECE_BYTES = 64 << 20
_BLOCK_LIMITS = (1 << 20, 1 << 30)
_log = logging.getLogger("replaymesh")


@dataclasses.dataclass
class Import:
    """Of the steps that became part of an item. Some may have been evicted since."""

    steps: int = 0
    episodes: int = 0
    items: int = 0
    warnings: list[str] = dataclasses.field(default_factory=list)


def import_steps(
    place: Place,
    table: TableHandle,
    choices: Choices,
    timeout: float | None,
    progress: Progress | None = None,
) -> Import:
    try:
        source = Source(place, timeout)
        return (
            _Importer(source, table, choices, timeout, progress).run() if source.rows else Import()
        )
    except Error as error:
        raise type(error)(f"cannot import {place}: {error}") from None


class _Importer:
    def __init__(
        self,
        source: Source,
        table: TableHandle,
        choices: Choices,
        timeout: float | None,
        progress: Progress | None,
    ) -> None:
        self._source, self._table, self._session = source, table, table.session
        self._timeout, self._progress = timeout, progress or (lambda *_: None)
        with self._session.lock:
            live = table.find_layout(self._session.begin_wait(timeout))
        self._matching = Matching(source, table.settings, live, choices)
        self._layout = self._matching.layout
        self._order = Order(source, self._matching.episode, self._matching.step)
        self._is_one_stream = choices.episode == ""
        #: The rows after which a file ends, and its last episode goes on in the next.
        self._open_ends: set[int] = set()
        #: The rows that were exported before a stage had written one of their columns.
        self._unfinished = 0
        self._outbox: ImportOutbox | None = None

    def run(self) -> Import:
        table, session, settings = self._table, self._session, self._table.settings
        result = self._rehearse()
        session.notices.issue()
        with session.lock:
            wait = session.begin_wait(self._timeout)
            if settings.when_full == "block":
                room = max(0, settings.capacity - admin.size(table, wait))
                if result.items > room:
                    raise InvalidInput(
                        f"its steps make {result.items:,} items, table {table.name!r} has room for"
                        f" {room:,}, and whenFull is block"
                    )
            before, to_grow = evictions(table, self._timeout), RoomToGrow(table, self._timeout)
            layout = table.agree_on_layout(self._layout.schema, wait)
        if difference := layout.schema.difference_from(self._layout.schema):
            raise InvalidInput(f"a writer has meanwhile given the table other fields: {difference}")
        try:
            self._deliver(result.items)
            with session.lock:
                evicted = evictions(table, self._timeout) - before
                crowding = to_grow.warnings()
        except Error as error:
            # InvalidInput would promise that nothing was changed.
            kind = Error if isinstance(error, InvalidInput) else type(error)
            raise kind(f"{error}. {self._describe_stored(result.items)}") from None
        except KeyboardInterrupt:
            _log.warning("%s", self._describe_stored(result.items))
            raise
        result.warnings = [
            *self._explain_unfinished(),
            *self._explain_order(result),
            *self._explain_joins(),
            *self._explain_evictions(evicted),
            *crowding,
        ]
        return result

    def _rehearse(self) -> Import:
        result, merge = Import(), _store.StepMerge(self._layout.store, 1)
        last_episode = None
        for queue in self._queued(is_checking=True):
            while queue.held()[0]:
                queue.forget_blocks()
                batch, count, provenance = queue.pack(NO_LIMIT, _PIECE_BYTES, *_BLOCK_LIMITS)
                queue.acknowledge(count)
                if self._table.settings.stages:
                    # Each item is a stream of its own, in no order that a merge could follow.
                    result.items = result.episodes = result.items + count
                    result.steps = self._source.rows
                    continue
                merge.feed(0, batch, provenance)
                merge.gather(NO_LIMIT, NO_LIMIT)
                episodes = merge.take(b"")[1]
                result.items, result.steps = result.items + count, result.steps + len(episodes)
                if len(episodes):
                    result.episodes += int(np.count_nonzero(np.diff(episodes)))
                    result.episodes += int(episodes[0]) != last_episode
                    last_episode = int(episodes[-1])
        return result

    def _deliver(self, items: int) -> None:
        for queue in self._queued(is_checking=False):
            with self._session.lock:
                self._outbox = self._outbox or ImportOutbox(self._table, self._layout, queue, items)
                self._outbox.send_queued(self._timeout)

    def _describe_stored(self, items: int) -> str:
        delivery, table = self._outbox, f"Table {self._table.name!r}"
        with self._session.lock:
            stored, unsure = (delivery.stored, delivery.unanswered_items()) if delivery else (0, 0)
        if not (stored or unsure):
            return f"{table} has been given none of the {items:,} items"
        given = f"the first {stored:,} of the {items:,} items"
        if unsure:
            given = (
                f"{stored:,} of the {items:,} items, and perhaps {unsure:,} more whose shard has"
                " not answered"
            )
        return f"{table} has been given {given}: importing again would add them a second time"

    def _queued(self, is_checking: bool) -> Iterator[_store.WriteQueue]:
        """A new queue, each time that it has been given another chunk of the rows."""
        source, names, row = self._source, self._matching.names, 0
        queue, doubts = self._new_queue()
        step_bytes = sum(field.bytes for field in self._layout.schema.fields)
        inner_ends, last = set(source.file_ends[:-1]), None
        for chunk in self._order.chunks(names, source.chunk_rows(names, step_bytes)):
            if is_checking and self._matching.shared:
                self._check_shared(chunk, row, last)
                last = chunk.slice(chunk.num_rows - 1)
            if is_checking:
                self._unfinished += self._matching.count_unfinished(chunk)
            try:
                self._add(queue, doubts, chunk, row)
            except InvalidInput as error:
                raise self._first_refusal(chunk, row) or error from None
            if (row := row + chunk.num_rows) in inner_ends and queue.in_episode():
                self._open_ends.add(row)
            yield queue
            self._progress(is_checking, row, source.rows)

    def _check_shared(self, chunk: pa.RecordBatch, row: int, last: pa.RecordBatch | None) -> None:
        """The table keeps the values of a group's first row. `last` is the row before `chunk`."""
        for name in self._matching.shared:
            values = pa.concat_arrays([part.column(name) for part in (last, chunk) if part])
            first = row + chunk.num_rows - len(values)
            rows = np.arange(1, len(values))
            rows = rows[~np.isin(first + rows, self._order.cuts)]
            if values.take(rows).equals(values.take(rows - 1)):
                continue
            for at in rows.tolist():
                # As text, since NaN equals nothing.
                if repr(values[at].as_py()) != repr(values[at - 1].as_py()):
                    raise InvalidInput(
                        f"{self._describe(first + at)}: column {name!r} differs from the row"
                        " before in its group, and the field is shared"
                    )

    def _new_queue(self) -> tuple[_store.WriteQueue, Doubts]:
        return Writer(self._table, None, None, None)._new_queue(self._layout, by_calls=False)

    def _add(
        self, queue: _store.WriteQueue, doubts: Doubts, chunk: pa.RecordBatch, row: int
    ) -> None:
        layout, cuts, tree = self._layout, self._order.cuts, self._layout.schema.written_tree()
        values, count = self._matching.values(chunk), chunk.num_rows
        first, last = cuts.searchsorted([row, row + count], "right")
        is_last, terminates = np.zeros(count, bool), self._matching.terminations(chunk)
        is_last[cuts[first:last] - row - 1] = True
        # One call takes many episodes, as long as their own flags end them.
        ends = np.flatnonzero((is_last & ~_flagged(layout, values, count)) | terminates) + 1
        for begin, end in itertools.pairwise(sorted({0, *ends.tolist(), count})):
            part = [None if each is None else each[begin:end] for each in values]
            steps = map_leaves(part.__getitem__, tree)
            try:
                while queue.add(steps, None, None, end - begin) == _store.IN_DOUBT:
                    with self._session.lock:
                        doubts.review(queue)
            except InvalidInput as error:
                raise InvalidInput(f"from {self._describe(row + begin)} on, {error}") from None
            if terminates[end - 1]:
                queue.terminate_episode()
            elif is_last[end - 1]:
                queue.end_episodes(None)
        with self._session.lock:
            doubts.review(queue)

    def _first_refusal(self, chunk: pa.RecordBatch, row: int) -> InvalidInput | None:
        """That of the first row which is refused by itself, found by halving."""
        (queue, doubts), count = self._new_queue(), chunk.num_rows
        doubts.reader.allow_rounding()
        queue.allow_rounding()
        try:
            tree = self._layout.schema.written_tree()
            steps = map_leaves(self._matching.values(chunk).__getitem__, tree)
            queue.add(steps, None, None, count)
            return None
        except InvalidInput as error:
            if count == 1:
                return InvalidInput(f"{self._describe(row)}: {error}")
        half = count // 2
        return self._first_refusal(chunk[:half], row) or self._first_refusal(
            chunk[half:], row + half
        )

    def _describe(self, place: int) -> str:
        return self._source.describe_row(self._order.row_at(place))

    def _explain_unfinished(self) -> Iterator[str]:
        if self._unfinished:
            yield (
                f"{self._unfinished:,} of the {self._source.rows:,} steps were exported before they"
                " were through their stages, and have zeros or empty values in the later fields:"
                f" to leave them out, filter the file by its column {self._matching.stages!r}"
            )

    def _explain_order(self, result: Import) -> Iterator[str]:
        order, matching, settings = self._order, self._matching, self._table.settings
        if (unused := self._source.rows - result.steps) > 0:
            yield (
                f"{unused:,} of the {self._source.rows:,} steps were dropped, as no sequence of"
                f" length {settings.length}, stride {settings.stride} and boundary"
                f" {settings.boundary} covers them: boundary pad and a stride of at most the length"
                " keep every step"
            )
        if order.gaps:
            yield (
                f"column {matching.step!r} has {order.gaps:,} gaps within episodes. The steps after"
                " each gap were written as a new episode, so that no item spans it: if no steps are"
                " missing, sort the rows and pass --step ''"
            )
        if order.late_starts:
            yield (
                f"in {order.late_starts:,} of the {order.episodes:,} episodes, column"
                f" {matching.step!r} does not begin at 0. The table counts their steps from 0"
            )
        split = result.episodes - len(order.cuts)
        if matching.episode and split > 0 and not has_episodes(settings):
            yield (
                f"table {settings.name!r} has stages and item: step, so each step stands alone,"
                f" whatever column {matching.episode!r} says: item: group keeps them together"
            )
        elif matching.episode and split > 0:
            yield (
                f"end flags are true {split:,} times before an episode's last row, and the table"
                f" begins a new episode there although column {matching.episode!r} does not"
            )

    def _explain_joins(self) -> Iterator[str]:
        """Where rows were taken for one episode on weak grounds."""
        order, matching, settings = self._order, self._matching, self._table.settings
        if matching.step or not (spans_steps(settings) or needs_episode_ends(settings)):
            return
        if order.scattered:
            yield (
                f"the rows of {order.scattered:,} of the {order.episodes:,} episodes are not"
                " together, and were joined in the file's order. If they were shuffled, name the"
                " column that counts steps with --step. If files or workers use the same values of"
                f" {matching.episode!r} for different episodes, import them one by one"
            )
        elif self._open_ends and not self._is_one_stream:
            yield (
                f"{len(self._open_ends):,} of the files end with no end flag, so their last"
                " episodes go on in the next file. If each file has episodes of its own, import"
                " them one by one, or give --episode a column whose values differ between files"
            )

    def _explain_evictions(self, evicted: dict[str, int]) -> Iterator[str]:
        settings = self._table.settings
        for cause, count in evicted.items():
            if cause == "capacity":
                why = f"its capacity is {settings.capacity:,}: raise capacity to keep them all"
            elif cause == "attempts":
                why = (
                    f"their claims at one stage reached the maxAttempts of {settings.max_attempts}"
                )
            elif cause == "policy_lag":
                why = (
                    f"their policy_version is too far from that of topic {settings.policy_topic!r}"
                    f" for a maxPolicyLag of {settings.max_policy_lag}"
                )
            else:
                statuses = self._session.statuses[settings.name].values()
                why = f"its shards' {cause} is full: {cure(settings, statuses)}"
            yield f"table {settings.name!r} evicted {count:,} items during the import, as {why}"


def _flagged(layout: TableLayout, values: list[Any], count: int) -> Any:
    """The rows that a plain flag surely ends an episode at."""
    ended = np.zeros(count, bool)
    for field in filter(None, map(layout.roles.computed.get, END_FLAGS)):
        if isinstance(flags := values[layout.schema.fields.index(field)], np.ndarray):
            ended |= flags.reshape(count) != 0
    return ended
