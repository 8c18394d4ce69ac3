"""The items that this client's user has on lease, and at which stage."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from replaymesh.model.batch import Batch
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Call, Wait
from replaymesh.session.ids import by_shard, shards_of
from replaymesh.session.session import EXCHANGE_GRACE_SECONDS, Session

MAX_LEASE_SECONDS = 30 * 24 * 3600
#: The oldest are forgotten, and then count as another client's.
_MAX_ITEMS, _MAX_ENDED = 1 << 20, 1 << 16
#: An entry has, from the top: the number of its batch, the stage, and the number of rows.
_BATCH_BITS, _STAGE_BITS, _ROW_BITS = 23, 8, 32
_STAGE_MASK = (1 << _STAGE_BITS) - 1
#: A scale-down takes two configs, and a scale-up one.
_EPOCHS_THERE_AND_BACK = 3
_Numbers = NDArray[np.int64]


@dataclasses.dataclass(slots=True, eq=False)
class _Taking:
    call: Call
    ids: bytes
    until: float


class Holdings:
    """All methods need the session's lock."""

    def __init__(self, table: str, holder: int, session: Session) -> None:
        self.holder = holder
        self._table, self._session = table, session
        #: Entries by id, oldest first.
        self._held: dict[int, int] = {}
        #: Those that the user is done with. A lease that they have now is someone else's.
        self._ended: dict[int, int] = {}
        self._batches = 0
        self._taking: list[_Taking] = []
        self._config = session.config
        #: How many of the latest batches were taken since the last sign of a resize.
        self._calm_batches = math.inf

    def take(self, batch: Batch, stage: int, seconds: float) -> None:
        """Turn a draw's own short lease into the user's."""
        session, ids = self._session, batch.ids.tolist()
        rows = np.ones(len(batch), np.int64) if batch.lengths is None else batch.lengths
        self._batches = (self._batches + 1) % (1 << _BATCH_BITS)
        self._watch_resizes(new_batches=1)
        entries = rows + ((self._batches << _STAGE_BITS | stage) << _ROW_BITS)
        self._held.update(zip(ids, entries.tolist(), strict=True))
        self._held = _bounded(self._held, _MAX_ITEMS)
        for id in self._ended.keys() & ids:
            del self._ended[id]
        request = m.Lease(self._table, stage, self.holder, seconds, is_new=True)
        for shard, pieces in by_shard(batch.ids).items():
            for piece in pieces:
                call = session.post(shard, request, piece)
                self._taking.append(_Taking(call, piece, session.now() + seconds))
        if self.advance():
            session.schedule(self)

    def _watch_resizes(self, new_batches: int) -> None:
        earlier, config = self._config, self._session.config
        statuses = self._session.statuses[self._table].values()
        is_moving = config.shards < len(config.endpoints) or any(s.is_moving for s in statuses)
        if config is not earlier:
            self._config = config
            is_as_before = (config.shards, config.endpoints) == (earlier.shards, earlier.endpoints)
            if not is_as_before or config.epoch >= earlier.epoch + _EPOCHS_THERE_AND_BACK:
                self._calm_batches = 0
                # A new config drops the statuses, also those that came with this batch.
                is_moving |= len(statuses) < len(config.endpoints)
        self._calm_batches = 0 if is_moving else self._calm_batches + new_batches

    def may_have_moved(self, ids: _Numbers) -> bool:
        """Whether a resize may have given any of them a new id since they were taken."""
        self._watch_resizes(new_batches=0)
        batches = {e >> (_STAGE_BITS + _ROW_BITS) for e in self.entries_of(ids) if e >= 0}
        ages = ((self._batches - batch) % (1 << _BATCH_BITS) for batch in batches)
        is_on_leavers = (shards_of(ids) >= self._session.config.shards).any()
        return bool(is_on_leavers) or any(age >= self._calm_batches for age in ages)

    def confirm(self, ids: _Numbers, stage: int) -> None:
        """Wait a moment for the shards to have the leases: these items may be the worker's death.

        If it is interrupted or cancelled, they are given back, and no attempt is used up.
        """
        session = self._session
        if not self._taking:
            return
        calls, until = [each.call for each in self._taking], session.now() + EXCHANGE_GRACE_SECONDS
        try:
            session.wait(
                lambda: session.have_ended(calls) or session.now() >= until,
                Wait(math.inf, math.inf, session.describe_trouble),
            )
        except BaseException:
            self._taking = [each for each in self._taking if not _has_any(each.ids, ids)]
            undo = m.Lease(self._table, stage, self.holder, 0.0, is_new=True)
            for shard, pieces in by_shard(ids).items() if not session.is_closed else ():
                for piece in pieces:
                    session.post(shard, undo, piece)
            raise

    def advance(self) -> bool:
        """Repeat those that were lost."""
        if not self._taking:
            return False
        session, now, left = self._session, self._session.now(), []
        for taking in self._taking:
            call = taking.call
            if call.is_lost() and call.shard in session.reachable:
                taking.call = session.post(call.shard, call.request, taking.ids)
            is_open = taking.call.answer is None or taking.call.is_lost()
            if is_open and now < taking.until and call.shard < len(session.config.endpoints):
                left.append(taking)
        self._taking = left
        return bool(left)

    def watch_taking(self, shard: int) -> Callable[[], bool]:
        """Tells whether any lease that is now on its way to this shard still is."""
        due = {each for each in self._taking if each.call.shard == shard}
        return lambda: bool(due) and not due.isdisjoint(self._taking)

    def entries_of(self, ids: _Numbers) -> list[int]:
        """Negative for those that this client does not hold."""
        return list(map(self._held.get, ids.tolist(), itertools.repeat(-1)))

    def last_entries_of(self, ids: _Numbers) -> list[int]:
        """Also of those that the user is done with."""
        return [self._held.get(id) or self._ended.get(id, -1) for id in ids.tolist()]

    def rows_of(self, ids: _Numbers) -> _Numbers:
        """0 for those that this client does not know."""
        entries = self.last_entries_of(ids)
        return np.array([max(entry, 0) % (1 << _ROW_BITS) for entry in entries], np.int64)

    def without_ended(self, ids: _Numbers) -> _Numbers:
        return np.array([id for id in ids.tolist() if id not in self._ended], np.int64)

    def end(self, ids: _Numbers, entries: list[int], stage: int | None = None) -> None:
        """Of those that had these entries, at this stage. Another thread may have some anew."""
        held, ended = self._held, self._ended
        for id, entry in zip(ids.tolist(), entries, strict=True):
            if held.get(id) == entry and stage in (None, entry >> _ROW_BITS & _STAGE_MASK):
                ended[id] = held.pop(id)
        self._ended = _bounded(ended, _MAX_ENDED)

    def forget(self, ids: _Numbers) -> None:
        """They are leaving the table. An update of their batch still needs their rows."""
        if self._held:
            self.end(ids, self.entries_of(ids))


def stages_in(entries: list[int]) -> list[int]:
    """Negative where the entry is."""
    return [-1 if entry < 0 else entry >> _ROW_BITS & _STAGE_MASK for entry in entries]


def _bounded(entries: dict[int, int], most: int) -> dict[int, int]:
    if len(entries) <= most:
        return entries
    return dict(itertools.islice(entries.items(), len(entries) - most * 3 // 4, None))


def _has_any(packed: bytes, ids: _Numbers) -> bool:
    return bool(np.isin(np.frombuffer(packed, np.int64), ids).any())
