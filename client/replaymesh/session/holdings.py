"""The items that this client's user has on lease, and at which stage."""

from __future__ import annotations

import dataclasses
import itertools

import numpy as np
from numpy.typing import NDArray

from replaymesh.model import _store
from replaymesh.model.batch import Batch
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Call
from replaymesh.session.session import Session

MAX_LEASE_SECONDS = 30 * 24 * 3600
#: The oldest are forgotten, and then count as another client's.
_MAX_ITEMS = 1 << 20
_IDS_PER_MESSAGE = 1 << 17
_ROW_BITS = 32
_Numbers = NDArray[np.int64]


def by_shard(ids: _Numbers) -> dict[int, list[bytes]]:
    """In pieces that suit a message."""
    owners, pieces = ids >> _store.ID_COUNTER_BITS, {}
    for shard in np.unique(owners).tolist():
        own = ids[owners == shard]
        starts = range(0, len(own), _IDS_PER_MESSAGE)
        pieces[shard] = [own[start : start + _IDS_PER_MESSAGE].tobytes() for start in starts]
    return pieces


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
        #: By id, oldest first: the stage, and below it the number of rows.
        self._held: dict[int, int] = {}
        self._taking: list[_Taking] = []

    def take(self, batch: Batch, stage: int, seconds: float) -> None:
        """Turn a draw's own short lease into the user's, without waiting for the shards."""
        session = self._session
        rows = np.ones(len(batch), np.int64) if batch.lengths is None else batch.lengths
        self._held.update(
            zip(batch.ids.tolist(), (rows + (stage << _ROW_BITS)).tolist(), strict=True)
        )
        if len(self._held) > _MAX_ITEMS:
            self._held = dict(itertools.islice(self._held.items(), _MAX_ITEMS // 4, None))
        request = m.Lease(self._table, stage, self.holder, seconds, is_new=True)
        for shard, pieces in by_shard(batch.ids).items():
            for ids in pieces:
                call = session.post(shard, request, ids)
                self._taking.append(_Taking(call, ids, session.now() + seconds))
        if self.advance():
            session.schedule(self)

    def advance(self) -> bool:
        """Repeat those that were lost."""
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

    def stages_of(self, ids: _Numbers) -> _Numbers:
        """Negative for those that this client does not hold."""
        return self._entries(ids) >> _ROW_BITS

    def rows_of(self, ids: _Numbers) -> _Numbers:
        """0 for those that this client does not hold."""
        return np.maximum(self._entries(ids), 0) % (1 << _ROW_BITS)

    def _entries(self, ids: _Numbers) -> _Numbers:
        return np.array([self._held.get(id, -1) for id in ids.tolist()], np.int64)

    def forget(self, ids: _Numbers) -> None:
        for id in ids.tolist() if self._held else ():
            self._held.pop(id, None)
