"""How many steps items have, for calls that get only their ids."""

from __future__ import annotations

from collections import deque

import numpy as np
from numpy.typing import NDArray

from replaymesh.model.batch import Batch
from replaymesh.model.settings.table import Table, has_fixed_length
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Wait
from replaymesh.session.ids import IDS_PER_MESSAGE, shards_of
from replaymesh.session.session import Session

#: For an item whose shard is down.
UNKNOWN = -1
#: Those of so many batches are kept, and so cost no round trip.
_KEPT_BATCHES = 64
_Numbers = NDArray[np.int64]


class StepCounts:
    def __init__(self, settings: Table, session: Session) -> None:
        """It reads only those settings that never change."""
        self._settings, self._session = settings, session
        self._drawn: deque[tuple[_Numbers, _Numbers]] = deque(maxlen=_KEPT_BATCHES)

    def note(self, batch: Batch) -> None:
        """Needs no lock."""
        if batch.lengths is not None and not has_fixed_length(self._settings):
            self._drawn.appendleft((batch.ids.copy(), batch.lengths.copy()))

    def of(self, ids: _Numbers, wait: Wait, skips_shards: bool) -> _Numbers:
        """An item that has left may have 0. Needs the session's lock."""
        settings = self._settings
        if has_fixed_length(settings):
            return np.full(len(ids), settings.length or 1)
        counts = np.full(len(ids), UNKNOWN)
        for drawn, lengths in self._drawn.copy():
            order = drawn.argsort()
            found = order[drawn.searchsorted(ids, sorter=order).clip(max=len(drawn) - 1)]
            counts = np.where(drawn[found] == ids, lengths[found], counts)
            if (counts != UNKNOWN).all():
                break
        lacking = np.flatnonzero(counts == UNKNOWN)
        for start in range(0, len(lacking), IDS_PER_MESSAGE):
            places = lacking[start : start + IDS_PER_MESSAGE]
            counts[places] = self._ask(ids[places], wait, skips_shards)
        return counts

    def _ask(self, ids: _Numbers, wait: Wait, skips_shards: bool) -> _Numbers:
        session, owners = self._session, shards_of(ids)
        request = m.CountSteps(self._settings.name)
        asked = {s: (request, ids[owners == s].tobytes()) for s in np.unique(owners).tolist()}
        if skips_shards:
            calls = {s: session.post(s, *asked[s]) for s in asked if s in session.reachable}
            session.await_answers(calls.values(), wait)
        else:
            calls = session.ask_each(asked, wait)
        counts = np.where(owners < len(session.config.endpoints), UNKNOWN, 0)
        for shard, call in calls.items():
            if call.succeeded():
                counts[owners == shard] = np.frombuffer(call.reply_payload, "<u4")
        return counts
