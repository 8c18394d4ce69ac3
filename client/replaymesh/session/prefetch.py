"""Keeps batches on their way while the learner works.

No thread of its own is needed: replies arrive in the background, and a large batch is decoded by a
C++ thread. Each `next` takes what is ready and sets more going.
"""

from __future__ import annotations

import math
from collections import deque

from msgspec import Struct

from replaymesh.model import _store
from replaymesh.model.settings.table import Table, draws_distinct
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Wait
from replaymesh.session.round import Drawn, Round
from replaymesh.session.sampler import Fields, Sampler

#: In batches. Prefetched batches miss the priority updates made meanwhile, so the depth grows only
#: while the learner is kept waiting, and never past a small part of the table.
_SHALLOWEST, MAX_DEPTH = 2, 128
_MAX_TABLE_SHARE = 1 / 16
_CALM_BATCHES = 64
#: A round that takes longer shows a full link, on which more would only age and hold others up.
_QUEUE_SECONDS = 1.0
_MAX_ROUND_BYTES = 2 << 20
_LARGE_BATCH_BYTES = 1 << 20
#: A round may fill a quarter of a message, and a shard takes 80 bytes of it to gather each row,
#: however little it then sends.
_LEAST_ROW_BYTES = 20


def is_safe_to_prefetch(table: Table) -> bool:
    """Whether drawing early changes nothing but how old the priorities are."""
    return not draws_distinct(table) and table.max_policy_lag is None and table.priority_decay == 1


class _Pending(Struct, eq=False):
    round: Round
    #: Set once the round has been answered.
    replies: _store.Replies | None = None
    delivered: int = 0


class Prefetcher:
    """All methods need the session's lock."""

    def __init__(self, sampler: Sampler, size: int, fields: Fields, depth: int | None) -> None:
        self._sampler, self._session = sampler, sampler.table.session
        self._size, self._fields = size, fields
        self._is_adaptive = depth is None
        self._depth = depth or _SHALLOWEST
        self._pending: deque[_Pending] = deque()
        self._next_job: _store.BatchJob | None = None
        self._batches_ahead = 0
        self._calm_batches = 0
        self._is_in_use = False
        #: For one batch: the largest reply of a shard, and all of them together.
        self._reply_bytes = self._batch_bytes = _MAX_ROUND_BYTES
        self._generation = sampler.generation

    def next(self, wait: Wait) -> Drawn:
        self._is_in_use = True
        try:
            return self._next(wait)
        finally:
            self._is_in_use = False

    def discard_if_idle(self) -> None:
        """For another thread than the learner's, which may be waiting inside `next`."""
        if not self._is_in_use:
            self.discard()

    def _next(self, wait: Wait) -> Drawn:
        if self._generation != self._sampler.generation:
            self.discard()
        job, self._next_job = self._next_job or self._await_batch(wait), None
        pending = self._pending[0]
        pending.delivered += 1
        self._batches_ahead -= 1
        if pending.delivered == pending.round.batches:
            self._pending.popleft()
        # An exception would now lose this batch, so warnings and timeouts are left to the next.
        wait.warns = False
        try:
            if self._batches_ahead + self._depth // 2 <= self._depth:
                self._top_up(wait)
        except TimeoutError:
            pass
        except BaseException:
            self._sampler.put_back(pending.round.taken)
            raise
        if job.bytes >= _LARGE_BATCH_BYTES:
            job.start()
            self._decode_ahead(pending.round)
        return pending.round.drawn(job)

    def discard(self) -> None:
        """Give back everything that has not been handed over."""
        for pending in self._pending:
            pending.round.undo(self._session, pending.delivered)
        self._pending.clear()
        self._next_job = None
        self._batches_ahead = 0
        self._generation = self._sampler.generation

    def _await_batch(self, wait: Wait) -> _store.BatchJob:
        while True:
            if not self._pending:
                self._add(self._sampler.start(self._size, self._round_size(), self._fields, wait))
            pending = self._pending[0]
            if pending.replies is None:
                self._session.advance()
                has_to_wait = (
                    not self._session.have_ended(pending.round.calls) or pending.round.lacks_parts()
                )
                self._conclude(pending, wait)
                if pending.replies is not None:
                    self._adapt(pending.round, has_to_wait)
            if pending.replies is not None:
                return pending.replies.next_batch(self._size)

    def _conclude(self, pending: _Pending, wait: Wait) -> None:
        if len(self._pending) > 1 and self._is_queue():
            self._session.await_answers(pending.round.calls, wait)
            is_cut = pending.round.is_cut()
            if is_cut or any(type(call.answer) is m.Refused for call in pending.round.calls):
                # Later rounds take the items that are due next, and must give them back first.
                self._session.await_answers([c for p in self._pending for c in p.round.calls], wait)
            if is_cut:
                self._sampler.draws_in_parts = True
                self.discard()
                return
        try:
            pending.replies = self._sampler.conclude(pending.round, self._size, wait)
        finally:
            if pending.replies is None:
                self._pending.remove(pending)
                self._batches_ahead -= pending.round.batches
                # The undone round's items return to the front, so later rounds are out of order.
                if self._is_queue():
                    self.discard()
        if pending.replies is not None:
            sizes = [len(call.reply_payload) for call in pending.round.calls]
            if pending.round.is_cut():
                sizes = [_MAX_ROUND_BYTES * pending.round.batches]
            self._reply_bytes = 1 + max(sizes, default=0) // pending.round.batches
            self._batch_bytes = 1 + sum(sizes) // pending.round.batches
            self._batch_bytes = max(self._batch_bytes, self._size * _LEAST_ROW_BYTES)

    def _is_queue(self) -> bool:
        return self._sampler.table.settings.max_times_sampled is not None

    def _add(self, round: Round) -> None:
        self._pending.append(_Pending(round))
        self._batches_ahead += round.batches

    def _round_size(self) -> int:
        settings = self._sampler.table.settings
        if self._sampler.table.draws_distinct or settings.samples_per_insert is not None:
            return 1
        # When masses or members change, one shard may be asked for all of the rows.
        fitting = self._session.max_message_bytes // 4 // self._batch_bytes
        return max(1, min(self._depth // 2, _MAX_ROUND_BYTES // self._reply_bytes, fitting))

    def _top_up(self, wait: Wait) -> None:
        if self._sampler.draws_in_parts and self._is_queue():
            return
        while self._batches_ahead + self._depth // 2 <= self._depth > self._batches_ahead:
            # At most four rounds are under way, which bounds the replies that a shard holds.
            if self._is_adaptive and len(self._pending) >= 4:
                return
            batches, is_ahead = self._round_size(), bool(self._pending)
            round = self._sampler.try_start(self._size, batches, self._fields, wait, is_ahead)
            if not isinstance(round, Round):
                return
            self._add(round)

    def _decode_ahead(self, current: Round) -> None:
        """Start on the next batch, so that it is decoded while the learner works on this one."""
        if self._is_queue() or not self._pending:
            return  # with maxTimesSampled, this would commit items that may never be taken
        pending = self._pending[0]
        if pending.replies is None:
            self._session.advance()
            is_late = any(call.answer is None for call in pending.round.calls)
            is_late = is_late or pending.round.lacks_parts()
            self._adapt(current, has_to_wait=is_late)
            if not is_late:
                self._conclude(pending, self._session.begin_wait(None))
        if pending.replies is not None:
            self._next_job = pending.replies.next_batch(self._size)
            self._next_job.start()

    def _adapt(self, round: Round, has_to_wait: bool) -> None:
        if not self._is_adaptive:
            return
        self._calm_batches = 0 if has_to_wait else self._calm_batches + round.batches
        if has_to_wait:
            asked_at = round.calls[0].posted_at if round.calls else math.inf
            is_queued = (
                self._session.is_link_slow() and self._session.now() > asked_at + _QUEUE_SECONDS
            )
            self._depth = self._depth // 2 if is_queued else self._depth * 2
        elif self._calm_batches >= max(_CALM_BATCHES, 8 * self._depth):
            self._depth, self._calm_batches = self._depth // 2, 0
        deepest = min(MAX_DEPTH, int(round.table_size * _MAX_TABLE_SHARE) // self._size)
        if self._sampler.draws_in_parts:
            deepest = 0  # such a batch keeps the link busy alone, and takes much memory
        self._depth = max(_SHALLOWEST, min(self._depth, deepest))
