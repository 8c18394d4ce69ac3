"""`Mix`: batches from several tables, each with its share of the rows."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import sys
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaymesh._buffer import Buffer
from replaymesh.model import _store
from replaymesh.model.arrays import describe, real_number, whole_number
from replaymesh.model.batch import Batch
from replaymesh.model.config import MAX_TABLES
from replaymesh.model.errors import Error, InvalidInput, Timeout
from replaymesh.model.layout import Projection, field_names
from replaymesh.model.merging import difference, merge
from replaymesh.model.mixed_ids import MixedIds
from replaymesh.model.priorities import are_for_steps, one_for_each, read_priorities
from replaymesh.model.settings.table import draws_distinct
from replaymesh.model.shares import Shares, read_shares
from replaymesh.protocol.calls import check_timeout
from replaymesh.protocol.messages import MAX_ROWS
from replaymesh.session import notices
from replaymesh.session.prefetch import MAX_DEPTH, Prefetcher, is_safe_to_prefetch
from replaymesh.session.sampler import Drawn, Fields

_Timeout = float | None
#: By table and number of rows.
_Prefetchers = dict[tuple[int, int], Prefetcher]
#: A batch, and by table the part that it was made of.
_Mixed = tuple[Batch, dict[int, Batch]]

#: How long rows that are used up wait for another table's at first, before they are put back.
_HOLD_SECONDS = 0.25
#: A number of rows that is asked for less often is not prefetched, as its batches would age.
_LEAST_PREFETCHED_CHANCE = 0.25

_local_identities: weakref.WeakKeyDictionary[Buffer, str] = weakref.WeakKeyDictionary()


class Mix:
    """Draws each batch from several tables, in fixed shares and with the rows shuffled.

    Args:
        tables: Buffers, in this process or connected. They stay the caller's to close.
        shares: One for each table, in any unit: [1, 3] is [0.25, 0.75]. Default: equal.
    """

    def __init__(self, tables: Iterable[Buffer], shares: Iterable[float] | None = None) -> None:
        self._tables = _read_tables(tables)
        self._shares = read_shares(shares, len(self._tables))
        self._rows = Shares(self._shares)
        identities = [_identity(table) for table in self._tables]
        for place, identity in enumerate(identities):
            if identities.index(identity) != place:
                raise InvalidInput(
                    f"{self._name(place)} is also at place {identities.index(identity)}:"
                    " list each table once, and get another with buffer.table(name)"
                )
        self._ids = MixedIds(identities)
        #: For each table: the most shards that it has been seen to have.
        self._most_shards = np.ones(len(self._tables), np.int64)
        self._note_shards()
        #: The tables that give rows, in the order in which they are asked.
        self._order = self._by_cost(place for place, share in enumerate(self._shares) if share)
        self._check_items()
        #: Its randomness is the mix's, so seeds, pickles and forks act as they do on a buffer.
        self._lead = self._tables[self._order[0]]
        self._agreeing: dict[int, Projection] = {}
        self._has_doubted_ids = False

    @property
    def tables(self) -> tuple[Buffer, ...]:
        return self._tables

    @property
    def shares(self) -> tuple[float, ...]:
        """They add up to 1."""
        return self._shares

    def sample(
        self,
        batch_size: int,
        beta: float = 0.4,
        fields: Iterable[str] | None = None,
        timeout: _Timeout = 60,
    ) -> Batch:
        """Draw one batch, as `Buffer.sample` does. `timeout` is for all tables together."""
        size = whole_number("the batch size", batch_size, 1, MAX_ROWS)
        if timeout is not None:
            check_timeout(timeout)
        return self._sample(size, real_number("beta", beta), field_names(fields), timeout, {})[0]

    def batches(
        self,
        batch_size: int,
        beta: float | Callable[[int], float] = 0.4,
        prefetch: int | None = None,
        timeout: _Timeout = None,
        fields: Iterable[str] | None = None,
    ) -> Generator[Batch, None, None]:
        """Draw batches without end, as `Buffer.batches` does. Each table prefetches by itself."""
        mixed = self._with_parts(batch_size, beta, prefetch, timeout, fields)
        return _batches_only(mixed)

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """Set items' priorities, each in its own table, without waiting for the shards."""
        sources, own = self._split(ids)
        values, flat = read_priorities(priorities), own.reshape(-1)
        # Whatever a table would refuse is refused here, so that none has been changed by then.
        if not are_for_steps(self._lead.settings, len(flat), values):
            values = one_for_each(own, len(flat), values)
            _store.UpdateQueue().add(flat, values, True)
        elif len(values) != len(flat):
            raise InvalidInput(
                f"{len(flat)} ids need as many priorities, or [{len(flat)}, length] with one for"
                f" each step as batch.padded() has them, got {list(values.shape)}"
            )
        matched = {}
        for place in np.flatnonzero(np.bincount(sources.reshape(-1))).tolist():
            table, rows = self._tables[place], sources.reshape(-1) == place
            table._check_writable()
            table._session.check_open()
            matched[table] = flat[rows], values[rows]
            if values.ndim > 1:
                with table._session.lock:
                    matched[table] = table._table.matched(*matched[table])
                _store.UpdateQueue().add(*matched[table], True)
        for table, update in matched.items():
            table.update_priorities(*update)

    def table_ids(self, ids: Any) -> NDArray[np.int64]:
        """The ids that these items have in their own tables, for `get`, `delete` and the like."""
        return self._split(ids)[1]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._tables, self._shares)

    def __repr__(self) -> str:
        pairs = zip(self._shares, self._tables, strict=True)
        return f"Mix({', '.join(f'{share:.3g} of {table!r}' for share, table in pairs)})"

    # --- Checks ---

    def _name(self, place: int) -> str:
        table = self._tables[place]
        where = table.address or "in this process"
        return f"table {place} of the mix ({table.settings.name!r}, {where})"

    def _named(self, place: int, error: Error) -> Error:
        return type(error)(f"{self._name(place)}: {error}")

    def _note_shards(self) -> None:
        for place, table in enumerate(self._tables):
            if (shards := len(table._session.config.endpoints)) > self._most_shards[place]:
                if shards > self._ids.max_shards:
                    raise InvalidInput(
                        f"{self._name(place)} has {shards} shards, and in a mix of"
                        f" {len(self._tables)} tables each may have {self._ids.max_shards}"
                    )
                self._most_shards[place] = shards

    def _check_items(self) -> None:
        def kind(place: int) -> str:
            table = self._tables[place].settings
            return f"{table.item}s of length {table.length}" if table.length else f"{table.item}s"

        first, *others = sorted(self._order)
        for place in others:
            if kind(place) != kind(first):
                raise InvalidInput(
                    f"{self._name(first)} has {kind(first)} and {self._name(place)} has"
                    f" {kind(place)}: the tables of a mix need the same item and length"
                )

    def _learn_fields(self, deadline: float) -> None:
        """So that a refusal comes before any draw. A table that was never written to has none."""
        for place in self._order:
            if (table := self._tables[place])._table.layout is None:
                try:
                    with table._session.lock:
                        table._table.find_layout(table._begin(_left(deadline)))
                except Error as error:
                    raise self._named(place, error) from None

    def _check_fields(self, fields: Fields) -> None:
        """Of the tables whose fields are known, also those that give no row to this batch."""
        projections = {}
        for place in sorted(self._order):
            if (layout := self._tables[place]._table.layout) is not None:
                try:
                    projections[place] = layout.project(fields)
                except InvalidInput as error:
                    raise self._named(place, error) from None
        if projections == self._agreeing:
            return
        for (one, ours), (other, theirs) in itertools.pairwise(projections.items()):
            if found := difference(ours.specs, theirs.specs, self._lead.settings.item):
                raise InvalidInput(
                    f"the fields of {self._name(one)} and {self._name(other)} differ: {found}."
                    " Pass fields= with those that are alike, or write both tables alike: a"
                    " dtype that is declared under a table's fields converts what is written"
                )
        self._agreeing = projections

    def _split(self, ids: Any) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        sources, own = self._ids.split(ids)
        is_stray = own >> _store.ID_COUNTER_BITS >= self._most_shards[sources]
        if is_stray.any() and not self._has_doubted_ids:
            self._note_shards()
            if count := np.sum(own >> _store.ID_COUNTER_BITS >= self._most_shards[sources]):
                self._has_doubted_ids = True
                notices.warn(
                    f"{count} of these {own.size} ids name no shard that this mix knows of, and so"
                    " no item. Unless a table was just resized, they were rounded or changed, or"
                    " come from a mix of other tables or in another order: pass batch.ids as it"
                    " came, to the mix that drew it"
                )
        return sources, own

    # --- Drawing ---

    def _by_cost(self, places: Iterable[int]) -> list[int]:
        """A timeout drops what has been drawn, so the tables that a draw changes come last."""

        def cost(place: int) -> tuple[bool, bool]:
            table = self._tables[place].settings
            is_changed = table.samples_per_insert is not None or table.priority_decay != 1
            return table.max_times_sampled is not None, is_changed

        return sorted(places, key=cost)

    def _sample(
        self, size: int, beta: float, fields: Fields, timeout: _Timeout, ahead: _Prefetchers
    ) -> _Mixed:
        deadline = time.monotonic() + (math.inf if timeout is None else float(timeout))
        self._learn_fields(deadline)
        self._check_fields(fields)
        counts: list[int] = []
        drawn: dict[int, Drawn] = {}
        try:
            with self._lead._session.lock:
                counts = self._rows.take(size, self._lead._sampler.draws)
            self._draw_all(drawn, counts, fields, deadline, ahead)
            self._check_fields(fields)
            self._note_shards()
            return self._finish(drawn, size, beta)
        except BaseException:
            self._put_back(drawn)
            if counts:
                with self._lead._session.lock:
                    self._rows.put_back(counts)
            raise

    def _draw_all(
        self,
        drawn: dict[int, Drawn],
        counts: list[int],
        fields: Fields,
        deadline: float,
        ahead: _Prefetchers,
    ) -> None:
        """Never waits long with rows that are used up, which no save or other learner could see."""
        due, hold = [place for place in self._order if counts[place]], _HOLD_SECONDS
        while due:
            place, left = due[0], _left(deadline)
            held = [other for other, part in drawn.items() if part[3] is not None]
            is_cut_short = bool(held) and hold < left
            table, count = self._tables[place], counts[place]
            try:
                with table._session.lock:
                    wait = table._begin(hold if is_cut_short else left, warns=True)
                    if (prefetcher := ahead.get((place, count))) is not None:
                        drawn[place] = prefetcher.next(wait)
                    else:
                        drawn[place] = table._sampler.draw_one(count, fields, wait)
            except Timeout as error:
                # It is asked earlier from now on, so that trying again costs the others nothing.
                self._order = self._by_cost([place, *(p for p in self._order if p != place)])
                if not is_cut_short:
                    raise self._named(place, error) from None
                self._put_back(drawn, held)
                due, hold = due + held, 2 * hold
            except Error as error:
                raise self._named(place, error) from None
            else:
                del due[0]
                if due:
                    drawn[place][1].start()

    def _put_back(self, drawn: dict[int, Drawn], places: list[int] | None = None) -> None:
        # Each table gets its rows back, even if a second Ctrl-C comes in between.
        with contextlib.ExitStack() as stack:
            for place in list(drawn) if places is None else places:
                stack.callback(self._tables[place]._sampler.put_back, drawn.pop(place)[3])

    def _finish(self, drawn: dict[int, Drawn], size: int, beta: float) -> _Mixed:
        parts = {}
        # The last one is not being decoded in the background.
        for place, each in reversed(drawn.items()):
            try:
                parts[place] = part = self._tables[place]._sampler.finish(each, beta)
            except Error as error:
                raise self._named(place, error) from None
            part.sources = np.full(len(part), place, np.int64)
        order = np.random.default_rng(self._lead._sampler.draws.getrandbits(62)).permutation(size)
        places = sorted(parts)
        batch = merge([parts[place] for place in places], drawn[places[0]][0].specs, order)
        assert batch.sources is not None
        batch.ids = self._ids.join(batch.sources, batch.ids)
        batch.probabilities *= np.take(self._shares, batch.sources)
        return batch, parts

    def _with_parts(
        self,
        batch_size: int,
        beta: float | Callable[[int], float],
        prefetch: int | None,
        timeout: _Timeout,
        fields: Iterable[str] | None,
    ) -> Generator[_Mixed, None, None]:
        size = whole_number("the batch size", batch_size, 1, MAX_ROWS)
        if timeout is not None:
            check_timeout(timeout)
        if prefetch is not None:
            prefetch = whole_number("prefetch", prefetch, 0, 8 * MAX_DEPTH)
        if callable(beta):
            betas: Iterable[float] = (real_number("beta", beta(n)) for n in itertools.count())
        else:
            betas = itertools.repeat(real_number("beta", beta))
        return self._iterate(size, betas, prefetch, field_names(fields), timeout)

    def _iterate(
        self,
        size: int,
        betas: Iterable[float],
        depth: int | None,
        fields: Fields,
        timeout: _Timeout,
    ) -> Generator[_Mixed, None, None]:
        process, ahead = os.getpid(), self._prefetchers(size, depth, fields)
        try:
            for beta in betas:
                if os.getpid() != process:
                    raise Error("this iterator was inherited through fork: call batches() again")
                yield self._sample(size, beta, fields, timeout, ahead)
        finally:
            # While the interpreter shuts down, nothing can be sent any more.
            if not sys.is_finalizing() and os.getpid() == process:
                for (place, _), prefetcher in ahead.items():
                    with self._tables[place]._session.lock:
                        prefetcher.discard()

    def _prefetchers(self, size: int, depth: int | None, fields: Fields) -> _Prefetchers:
        """One draws a fixed number of rows, so a table whose number varies may have two."""
        ahead = {}
        for place, chances in enumerate(self._rows.chances(size)):
            table, settings = self._tables[place], self._tables[place].settings
            is_wanted = table.address and is_safe_to_prefetch(settings) if depth is None else depth
            # Two of them would take a queue's items out of order.
            if not is_wanted or (len(chances) > 1 and draws_distinct(settings)):
                continue
            for count, chance in chances.items():
                if count and chance >= _LEAST_PREFETCHED_CHANCE:
                    ahead[place, count] = Prefetcher(table._sampler, count, fields, depth)
                    table._prefetchers.add(ahead[place, count])
        return ahead


def _batches_only(mixed: Generator[_Mixed, None, None]) -> Generator[Batch, None, None]:
    try:
        while True:
            yield next(mixed)[0]  # through no variable, which would keep the parts' memory
    finally:
        mixed.close()


def _left(deadline: float) -> float:
    return max(0.0, deadline - time.monotonic())


def _read_tables(tables: Any) -> tuple[Buffer, ...]:
    wanted = "a Mix takes a list of buffers, from rm.Buffer, rm.connect or buffer.table"
    if isinstance(tables, str | Mapping | Set) or not np.iterable(tables):
        raise InvalidInput(f"{wanted}, got {describe(tables)}")
    listed = tuple(itertools.islice(tables, MAX_TABLES + 1))
    for place, table in enumerate(listed):
        if not isinstance(table, Buffer):
            raise InvalidInput(f"{wanted}, got {describe(table)} at place {place}")
    if not 0 < len(listed) <= MAX_TABLES:
        raise InvalidInput(f"a Mix takes from 1 to {MAX_TABLES} tables")
    return listed


def _identity(table: Buffer) -> str:
    """The same for all connections to a table at one address. An in-process copy has its own."""
    if table.address is None:
        return _local_identities.setdefault(table, os.urandom(16).hex())
    # Buffers that are served on a fixed port or from a directory have their name as their uid.
    return f"{table.address}/{table._session.config.uid}/{table.settings.name}"
