"""The methods of a `Buffer` for a learner: drawing batches, and setting priorities."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Generator, Iterable
from typing import Any

from replaymesh._buffer_base import Seconds
from replaymesh._buffer_stages import StageMethods, lease_seconds
from replaymesh.model.arrays import real_number, whole_number
from replaymesh.model.batch import Batch
from replaymesh.model.errors import Error, InvalidInput
from replaymesh.model.layout import field_names
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import check_timeout
from replaymesh.session.prefetch import MAX_DEPTH, Prefetcher, is_safe_to_prefetch
from replaymesh.session.round import Drawn
from replaymesh.session.sampler import Fields
from replaymesh.session.stages import require_use_limit
from replaymesh.session.writer_group import task_writer


class SamplingMethods(StageMethods):
    def sample(
        self,
        batch_size: int,
        beta: float = 0.4,
        fields: Iterable[str] | None = None,
        timeout: Seconds = 60,
        lease: float | None = None,
    ) -> Batch:
        """Draw one batch. `fields` names the dotted paths to return, by default all.

        With `lease`, the delivery counts only at `ack`. After that many seconds without one, the
        items are drawn again.
        """
        size = whole_number("the batch size", batch_size, 1, m.MAX_ROWS)
        if timeout is not None and (type(timeout) is not int or not 0 <= timeout <= 1_000_000_000):
            check_timeout(timeout)
        beta, names = real_number("beta", beta), None if fields is None else field_names(fields)
        if lease is not None:
            return self._sample_on_lease(size, beta, names, timeout, self._checked_lease(lease))
        return self._sample(size, beta, names, timeout)

    def _checked_lease(self, lease: Any) -> float:
        require_use_limit(self._table, "lease")
        return lease_seconds(lease)

    def _sample_on_lease(
        self, size: int, beta: float, fields: Fields, timeout: Seconds, lease: float
    ) -> Batch:
        draw = functools.partial(self._sampler.draw_one, size, fields, is_for_user=True)
        return self._lease(draw, len(self.settings.stages or ()), lease, beta, timeout)

    def _sample(self, size: int, beta: float, fields: Fields, timeout: Seconds) -> Batch:
        session, sampler, drawn = self._session, self._sampler, None
        try:
            with session.lock:
                if self._local and session.is_idle():
                    drawn = sampler.draw_in_place(size, fields)
                drawn = drawn or self._draw(size, fields, timeout)
            return sampler.finish(drawn, beta)
        except BaseException:
            sampler.put_back(drawn[3] if drawn else None)
            raise

    def _draw(self, size: int, fields: Fields, timeout: Seconds) -> Drawn:
        """If it can, the draw follows this thread's last write without waiting for its answer."""
        session, sampler = self._session, self._sampler
        if self._remote is None:
            return sampler.draw_one(size, fields, self._begin(timeout, warns=True))
        wait = session.begin_wait(timeout, None, True)
        session.await_returning_shards(wait)
        if (writer := task_writer.get() or self._this_thread.writer) is not None:
            if (write := writer._send_all()) and (
                drawn := sampler.draw_after(write, size, fields, wait)
            ):
                return drawn
            writer._catch_up(wait)
        return sampler.draw_one(size, fields, wait)

    def _next_prefetched(self, prefetcher: Prefetcher, beta: float, timeout: Seconds) -> Batch:
        drawn = None
        try:
            with self._session.lock:
                drawn = prefetcher.next(self._begin(timeout, warns=True))
            return self._sampler.finish(drawn, beta)
        except BaseException:
            self._sampler.put_back(drawn[3] if drawn else None)
            raise

    def batches(
        self,
        batch_size: int,
        beta: float | Callable[[int], float] = 0.4,
        prefetch: int | None = None,
        timeout: Seconds = None,
        fields: Iterable[str] | None = None,
        lease: float | None = None,
    ) -> Generator[Batch, None, None]:
        """Draw batches without end, `prefetch` of them ahead: by default as few as avoid waiting.

        `beta` may be a function of the batch's number, from 0. `timeout` is for each batch.
        """
        size = whole_number("the batch size", batch_size, 1, m.MAX_ROWS)
        if not callable(beta):
            beta = real_number("beta", beta)
        if timeout is not None:
            check_timeout(timeout)
        settings = self.settings
        if prefetch is not None:
            prefetch = whole_number("prefetch", prefetch, 0, 8 * MAX_DEPTH)
        elif not self._remote or not is_safe_to_prefetch(settings):
            prefetch = 0
        if lease is not None:
            lease = self._checked_lease(lease)
            if prefetch:
                raise InvalidInput("batches on lease are not prefetched: leave prefetch out")
        return self._batches(size, beta, prefetch, field_names(fields), timeout, lease)

    def _batches(
        self,
        size: int,
        beta: Any,
        depth: int | None,
        fields: Fields,
        timeout: Seconds,
        lease: float | None,
    ) -> Generator[Batch, None, None]:
        betas = (real_number("beta", beta(number)) for number in itertools.count())
        session, sampler = self._session, self._sampler
        prefetcher = Prefetcher(sampler, size, fields, depth)
        try:
            self._prefetchers.add(prefetcher)
            for each_beta in betas if callable(beta) else itertools.repeat(beta):
                if session is not self._session:
                    raise Error("this iterator was inherited through fork: call batches() again")
                if lease is not None:
                    yield self._sample_on_lease(size, each_beta, fields, timeout, lease)
                elif depth == 0:
                    yield self._sample(size, each_beta, fields, timeout)
                else:
                    yield self._next_prefetched(prefetcher, each_beta, timeout)
        finally:
            # While the interpreter shuts down, nothing can be sent any more.
            if session is self._session and not sys.is_finalizing():
                with session.lock:
                    prefetcher.discard()

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """Set items' priorities, without waiting for the shards. `flush` waits.

        Those of sequences and episodes may be [batch, length], and are then mixed over the mask.
        """
        session = self._session
        self._check_writable()
        with session.lock:
            # Earlier writes are stored first, as updates change their default priority.
            if session.is_closed or (session.has_work() and self._writers.hold_items()):
                with contextlib.suppress(TimeoutError):
                    self._begin(2 if session.reachable else 0)
            if self._ids_of_priorities.calls_left:
                self._ids_of_priorities.check(ids)
            self._table.queue_updates(ids, priorities)
