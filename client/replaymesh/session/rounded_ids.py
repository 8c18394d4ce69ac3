"""Notices ids that have been through float64, which keeps 53 of their bits.

Those of shard 0 are small enough to survive. The others become multiples of 8 or more, and name
their neighbours. A program that rounds ids does so in every call, so only the first ones are read.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from replaymesh.model.arrays import flat_ids
from replaymesh.session.notices import Cause
from replaymesh.session.table_handle import TableHandle

_EXACT_BELOW = 1 << 53
_STEP = 8
#: By chance, so many true ids are all round once in 8**16 times.
_ENOUGH_IDS = 16
_MOST_CALLS = 1000


class RoundedIds:
    """Watches the ids that one kind of call is given. `check` needs the session's lock."""

    def __init__(self, table: TableHandle) -> None:
        self._table = table
        #: How many more calls are read. An in-process buffer has only shard 0.
        self.calls_left = _MOST_CALLS if table.session.channel.can_fail else 0
        self._round_ids: set[int] = set()
        #: Of the ids that float64 cannot change. With only one, the user may take every 8th item.
        self._remainders: set[int] = set()

    def check(self, given: object) -> None:
        session = self._table.session
        if len(session.config.endpoints) == 1:
            return
        ids: NDArray[np.int64] = flat_ids(given)
        self.calls_left -= 1
        large, small = ids[ids >= _EXACT_BELOW], ids[ids < _EXACT_BELOW]
        if (large.astype(np.float64).astype(np.uint64) != large.astype(np.uint64)).any():
            self.calls_left = 0
            return
        self._round_ids.update(np.unique(large)[:_ENOUGH_IDS].tolist())
        self._remainders.update(np.unique(small % _STEP).tolist())
        if len(self._round_ids) >= _ENOUGH_IDS and len(self._remainders) > 1:
            self.calls_left = 0
            session.notices.add(
                Cause.NOT_IDS,
                self._table.name,
                f"ids such as {min(self._round_ids)} have been rounded to float64, as by"
                " np.asarray(ids, float) or by stacking them with floats, and now name other"
                " items: keep batch.ids as int64",
            )
            session.issue_warnings()
