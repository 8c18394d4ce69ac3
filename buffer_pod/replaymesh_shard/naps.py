"""When the shard lets requests collect for a moment, and does not wake for each.

Waking costs more than a small write does. So it naps while writes that nobody waits for come thick
and fast, and no other request has come lately.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from replaymesh.protocol import messages as m

NAP_SECONDS = 0.002
#: A client that waits for its answers loses at most a tenth of its time to naps.
_CALM_SECONDS = 10 * NAP_SECONDS


class Naps:
    def __init__(self, hold_replies: Callable[[bool], None]) -> None:
        #: Whether `rest` has anything to do.
        self.is_active = False
        self._hold_replies = hold_replies
        self._is_due = False
        self._unhurried_at = self._hurried_at = -math.inf

    def note(self, request: object, now: float) -> None:
        """Call before the request is handled."""
        if type(request) is m.Write and request.is_unhurried:
            is_dense = now < self._unhurried_at + NAP_SECONDS / 2
            self._is_due = is_dense and now > self._hurried_at + _CALM_SECONDS
            self._unhurried_at, self.is_active = now, self.is_active or self._is_due
        else:
            self._hurried_at = now
            if self.is_active:
                self._end()

    def rest(self, may_nap: bool) -> None:
        """Call when no request is left. The replies to those that collect leave together."""
        is_due = self._is_due and may_nap
        self._end()
        if is_due:
            time.sleep(NAP_SECONDS)
            self.is_active = True
            self._hold_replies(True)

    def _end(self) -> None:
        self.is_active = self._is_due = False
        self._hold_replies(False)
