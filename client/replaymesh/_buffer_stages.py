"""The methods of a `Buffer` for updates, stages and leases."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Iterable
from typing import Any

from replaymesh._buffer_base import BufferBase, Seconds
from replaymesh.model.arrays import describe, flat_ids, whole_number
from replaymesh.model.batch import Batch
from replaymesh.model.errors import InvalidInput
from replaymesh.model.layout import field_names
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Wait
from replaymesh.session import overwriting, stages
from replaymesh.session.claimer import stage_number
from replaymesh.session.holdings import MAX_LEASE_SECONDS
from replaymesh.session.round import Drawn, Round


def _has_repeats(drawn: Drawn, batch: Batch) -> bool:
    is_in_parts = isinstance(round := drawn[3], Round) and round.parts is not None
    return is_in_parts and len(set(batch.ids.tolist())) < len(batch)


def lease_seconds(lease: Any) -> float:
    is_number = isinstance(lease, numbers.Real) and not isinstance(lease, bool)
    if not (is_number and 0 < lease <= MAX_LEASE_SECONDS):
        raise InvalidInput(
            f"lease must be a number of seconds above 0, and at most 30 days, got {describe(lease)}"
        )
    return float(lease)


class StageMethods(BufferBase):
    def claim(
        self,
        stage: str,
        batch_size: int = 1,
        lease: float = 300,
        fields: Iterable[str] | None = None,
        timeout: Seconds = 60,
    ) -> Batch:
        """From 1 to `batch_size` items at this stage, oldest first, with their fields so far.

        Nobody else gets them for `lease` seconds. `update` moves them on.
        """
        number, names = stage_number(self.settings, stage), field_names(fields)
        size = whole_number("the batch size", batch_size, 1, m.MAX_ROWS)
        draw = functools.partial(self._claimer.claim, number, size, names)
        return self._lease(draw, number, lease_seconds(lease), 0.0, timeout)

    def _lease(
        self,
        draw: Callable[[Wait], Drawn],
        stage: int,
        seconds: float,
        beta: float,
        timeout: Seconds,
    ) -> Batch:
        self._check_writable()
        session, drawn = self._session, None
        try:
            with session.lock:
                drawn = draw(wait := self._begin(timeout, warns=True))
            # If a part's short lease ran out during a pause, a later part has its items again.
            while _has_repeats(drawn, batch := self._sampler.finish(drawn, beta)):
                repeated, drawn = drawn[3], None
                self._sampler.put_back(repeated)
                with session.lock:
                    drawn = draw(wait)
            with session.lock:
                self._table.holdings.take(batch, stage, seconds)
                drawn = None
                if stage < len(self.settings.stages or ()):  # only claims have attempts
                    self._table.holdings.confirm(batch.ids, stage)
            return batch
        except BaseException:
            self._sampler.put_back(drawn[3] if drawn else None)
            raise

    def update(self, ids: Any, values: Any, start: int = 0, timeout: Seconds = 60) -> int:
        """Overwrite mutable fields, or finish a stage. Returns for how many items that counted.

        `values` is nested like a step. Mutable fields are [batch, steps, ...], for the steps from
        `start` on. A stage's fields are as a batch would have them.
        """
        start = whole_number("start", start, 0, 2**31)
        if start and self.settings.stages:
            raise InvalidInput("a stage's fields are written for all rows at once, with no start")

        def update(flat: Any, wait: Wait) -> int:
            table = self._table
            if (layout := table.layout or table.find_layout(wait)) is None:
                raise InvalidInput(f"table {table.name!r} has no fields yet")
            if table.settings.stages:
                return self._stage_writer.update(layout, flat, values, wait)
            return overwriting.update(table, layout, flat, values, start, wait)

        return self._with_ids(ids, timeout, update)

    def ack(self, ids: Any, timeout: Seconds = 60) -> int:
        """Count the delivery of items that were sampled with a lease. Returns how many counted."""
        return self._with_ids(ids, timeout, functools.partial(stages.acknowledge, self._table))

    def renew(self, ids: Any, lease: float = 300, timeout: Seconds = 60) -> int:
        """Have these items' leases end `lease` seconds from now. Returns how many are held."""
        return self._set_leases(ids, lease_seconds(lease), timeout)

    def release(self, ids: Any, timeout: Seconds = 60) -> int:
        """Return leased items to their places in the order, and say how many were still held."""
        return self._set_leases(ids, 0.0, timeout)

    def _set_leases(self, ids: Any, seconds: float, timeout: Seconds) -> int:
        return self._with_ids(
            ids, timeout, lambda flat, wait: stages.set_leases(self._table, flat, seconds, wait)
        )

    def _with_ids(self, ids: Any, timeout: Seconds, call: Callable[[Any, Wait], int]) -> int:
        flat = flat_ids(list(ids) if isinstance(ids, set | frozenset) else ids)
        self._check_writable()
        with self._session.lock:
            self._doubt_ids(flat)
            return call(flat, self._begin(timeout, warns=True))
