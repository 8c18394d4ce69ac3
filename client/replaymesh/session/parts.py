"""Gets the rest of a round's rows, where a shard has sent only as many as suit one message.

Each part is a draw of its own, with its own mass, so every row's probability stays exact. A part's
size and seed follow from the place of its first row, so timing changes nothing that a seed draws.
While a caller waits, large raw values go into the batch's arrays as their parts arrive.
"""

from __future__ import annotations

import dataclasses
import math

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from replaymesh.model import _store
from replaymesh.model.errors import InvalidInput
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Call
from replaymesh.protocol.reasons import Reason
from replaymesh.session.dealing import seed_for
from replaymesh.session.table_handle import TableHandle

#: For one shard, so that its disk, its processor and the link all have work.
_PARTS_AT_ONCE, _PARTS_AT_ONCE_FROM_AFAR = 3, 6
#: Parts that are filled in early are this many times smaller, so that they stay in the cache.
_EARLY_SPLIT = 4
#: If answers are taken less often than this, so many times more of those parts are asked for.
_ATTENTIVE_SECONDS = 0.002
#: Each request lists the ids so far, which must fit the body of a message.
MAX_ORDERED_ROWS = 2_000_000


def rows_in(call: Call) -> int:
    """That a Draw has brought."""
    if type(call.answer) is not m.Drawn:
        return 0
    return call.answer.count or call.request.count  # type: ignore[union-attr]


@dataclasses.dataclass(slots=True, eq=False)
class _Share:
    """One shard's rows."""

    #: The round's own call, and then those for the rest, in the order of their rows.
    calls: list[Call]
    #: With the places of each one's rows among the share's. The first call's do not matter.
    under_way: dict[Call, range]
    #: The last rows, which no part has been asked for. It follows from the first answer.
    unasked: int = 0
    #: Of the items so far, for a table that gives distinct ones and no leases.
    ids: bytes = b""
    #: Both follow from the first answer.
    bytes_per_row: int = 0
    rows_per_part: int = 0
    #: If its parts are filled in early: the places in the batch of the rows in `calls[settled:]`.
    places: NDArray[np.uint32] | None = None
    settled: int = 0


class Parts:
    """All methods need the session's lock."""

    def __init__(
        self,
        table: TableHandle,
        calls: list[Call],
        is_in_order: bool,
        owners: bytes,
        early: _store.EarlyArrays | None,
    ) -> None:
        """With `is_in_order`, each part depends on the one before. `owners` are the round's."""
        self.has_failed = False
        self.early = early
        self._owners = np.frombuffer(owners, np.uint8)
        self._advanced_at = -math.inf
        #: The round's own, and then all others. It grows in place.
        self.calls = list(calls)
        self._table, self._session = table, table.session
        self._shares = [_Share([call], {call: range(0)}) for call in calls]
        self._is_in_order = is_in_order
        for call in calls:
            draw: m.Draw = call.request  # type: ignore[assignment]
            if rows_in(call) and call.answer.ids and draw.count > MAX_ORDERED_ROWS:
                raise InvalidInput(
                    f"table {table.name!r} is ordered, so a shard gives at most"
                    f" {MAX_ORDERED_ROWS:,} rows of a batch that is larger than its message limit"
                )

    def calls_of(self, place: int) -> list[Call]:
        return self._shares[place].calls

    def bytes_per_row(self, place: int) -> int:
        """As the rows arrived. A part that has been filled in early keeps little of them."""
        return self._shares[place].bytes_per_row

    def later_calls(self) -> list[Call]:
        return self.calls[len(self._shares) :]

    def stop(self) -> None:
        self.has_failed = True

    def advance(self) -> bool:
        """Returns whether rows are still to come."""
        now = self._session.now()
        is_attentive, self._advanced_at = now < self._advanced_at + _ATTENTIVE_SECONDS, now
        under_way = [self._follow(share, is_attentive) for share in self._shares]
        return any(under_way) and not self.has_failed

    def _follow(self, share: _Share, is_attentive: bool) -> bool:
        first, session = share.calls[0], self._session
        draw: m.Draw = first.request  # type: ignore[assignment]
        if self.has_failed or not draw.count:
            return False
        for call in [each for each in share.under_way if session.have_ended([each])]:
            asked, count = share.under_way.pop(call), rows_in(call)
            if count:
                share.ids += call.answer.ids
            elif call is first or call.answer != m.Refused(Reason.BUSY):
                self.stop()
                return False
            if call is first:
                self._plan(share, first, draw.count)
            elif count < len(asked):
                rest = self._ask(share, draw, asked[count:])
                share.calls.insert(share.calls.index(call, share.settled) + 1, rest)
        if share.unasked:
            self._ask_for_more(share, draw, is_attentive)
        if share.places is not None:
            self._fill_early(share, share.places)
        return bool(share.under_way)

    def _plan(self, share: _Share, first: Call, rows: int) -> None:
        """From the first answer alone, as the sizes of parts decide what a seed draws."""
        share.rows_per_part, share.unasked = rows_in(first), rows - rows_in(first)
        share.bytes_per_row = max(1, len(first.reply_payload) // rows_in(first))
        if self.early is None or not self.early.suits(first.reply_payload):
            return
        owners, place = self._owners, self._shares.index(share)
        places = np.flatnonzero(owners == place) if len(owners) else np.arange(rows)
        share.places = places.astype(np.uint32)
        if not self._table.settings.spill:  # a disk needs many reads at once
            share.rows_per_part = math.ceil(rows_in(first) / _EARLY_SPLIT)

    def _ask_for_more(self, share: _Share, draw: m.Draw, is_attentive: bool) -> None:
        is_far = self._session.is_far()
        at_once = _PARTS_AT_ONCE_FROM_AFAR if is_far else _PARTS_AT_ONCE
        if is_far or not is_attentive:
            at_once = at_once * rows_in(share.calls[0]) // share.rows_per_part
        # By rows, so that the few which a part has left out do not take a whole part's place.
        rows = sum(map(len, share.under_way.values()))
        while share.unasked and rows < (at_once - 0.5) * share.rows_per_part:
            count = share.unasked if self._is_in_order else min(share.unasked, share.rows_per_part)
            start = draw.count - share.unasked
            share.calls.append(self._ask(share, draw, range(start, start + count)))
            share.unasked, rows = share.unasked - count, rows + count

    def _fill_early(self, share: _Share, places: NDArray[np.uint32]) -> None:
        """In the order of the calls, which is that of the rows."""
        assert self.early is not None
        for call in share.calls[share.settled :]:
            if call in share.under_way:
                return
            # In the background this would keep the GIL from the learner, which a helper does not.
            if (count := rows_in(call)) and not self._session.is_in_background:
                call.reply_payload = self.early.take(call.reply_payload, places[:count])
            share.places = places = places[count:]
            share.settled += 1

    def _ask(self, share: _Share, draw: m.Draw, rows: range) -> Call:
        # The round's first call has paid for all rows, and has checked the shard's mass.
        more = replace(
            draw,
            count=len(rows),
            seed=seed_for(256 * rows.start, draw.seed),
            assumed_mass=0.0,
            charge=0,
            follows=None,
            lease=draw.lease and self._table.new_key(),
            excluded=share.ids,
        )
        reply_bytes = min(len(rows), rows_in(share.calls[0])) * share.bytes_per_row
        call = self._session.post(share.calls[0].shard, more, b"", reply_bytes)
        share.under_way[call] = rows
        self.calls.append(call)
        return call


def spread_over_parts(owners: bytes, counts: list[int]) -> bytes:
    """For each row its part's number, as a u32, given its shard's place and each part's rows.

    The parts come shard by shard. `owners` may be empty for one shard.
    """
    parts = np.arange(len(counts), dtype=np.uint32).repeat(counts)
    if owners:
        parts[np.argsort(np.frombuffer(owners, np.uint8), kind="stable")] = parts.copy()
    return parts.tobytes()
