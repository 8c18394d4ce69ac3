"""Gets items to shards exactly once: it chooses the shard, asks for room, writes, and recovers.

One write is under way at a time, so a busy shard gets fewer and larger ones. Each has a number in
its lane. If its answer never comes, the write is *in doubt*: its items go nowhere else until that
shard has said what became of it, while later items carry on to the other shards.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

from replaymesh.core import messages as m
from replaymesh.core.client.calls import Call
from replaymesh.core.client.table_handle import TableHandle
from replaymesh.core.errors import Error
from replaymesh.core.layout import TableLayout
from replaymesh.core.settings import block_items, holds_writers_back, ratio_tolerance

_MAX_MESSAGE_BYTES = 4 << 20
_FIRST_BLOCK_BYTES = 64 << 10
#: How many shards are tried before the writer waits at one.
_SHARDS_TRIED = 8
_PAUSE_SECONDS = 0.02
_TABLE_RULES = ("ratio", "full", "memory")


class Source(Protocol):
    """Items in order. `_store.Stage` is one."""

    def held(self) -> tuple[int, int, bool]: ...
    def pack(
        self, max_items: int, max_bytes: int, block_items: int, block_bytes: int, /
    ) -> tuple[m.Payload, int]: ...
    def forget_blocks(self) -> None: ...
    def settle(self, count: int, /) -> None: ...


class Parcel:
    """A source of items that are already packed, in a parcel that stands alone."""

    def __init__(self, data: m.Payload, count: int, delivered: int = 0, share: int = m.NO_LIMIT):
        self.data, self.count, self.delivered = data, count, delivered
        #: The most that one write should take of it.
        self.share = share

    def held(self) -> tuple[int, int, bool]:
        return self.count - self.delivered, len(self.data), False

    def pack(self, *_: int) -> tuple[m.Payload, int]:
        return self.data, min(self.share, self.count - self.delivered)

    def forget_blocks(self) -> None:
        pass

    def settle(self, count: int, /) -> None:
        self.delivered += count


class WriteInFlight(NamedTuple):
    shard: int
    lane: int
    number: int
    items: int
    closes: bool = True


class Outbox:
    """All methods need the session's lock."""

    def __init__(
        self,
        table: TableHandle,
        layout: TableLayout,
        source: Source,
        *,
        origin: m.Origin = "writer",
        streams: int = 1,
        pinned: int | None = None,
        avoided: int | None = None,
        in_doubt: WriteInFlight | None = None,
        before_write: Callable[[WriteInFlight], bool] | None = None,
    ) -> None:
        #: Set once the items can never be delivered.
        self.error: Error | None = None
        #: Whether the source will bring no more items, so that its blocks can be closed.
        self.is_closing = isinstance(source, Parcel)
        self._table, self._session = table, table.session
        self._layout, self._source, self._origin = layout, source, origin
        self._streams, self._pinned, self._avoided = streams, pinned, avoided
        self._before_write = before_write

        self._shard = table.unique.randrange(self._session.config.shards)
        self._turn_is_over = True
        self._items_this_turn = 0
        #: By shard: the lane, and the number of its last write.
        self._lanes: dict[int, tuple[int, int]] = {}
        self._call: Call | None = None
        self._write = in_doubt
        #: A parcel for `_shard` that has not been sent, and its number of items.
        self._packed: tuple[m.Payload, int] | None = None
        #: The items and bytes that `_shard` has made room for.
        self._grant: tuple[int, int] | None = None
        self._reason = ""
        self._refusals = 0
        self._borrow_attempts = 0
        self._rebate = 0.0
        self._paused_until = 0.0
        self._orphans: list[Outbox] = []

    # --- What callers ask ---

    def is_empty(self) -> bool:
        return self._source.held()[0] == 0 and not self._orphans

    def is_held_by_table(self) -> bool:
        """Whether the items wait for a sampler, which may be the very thread that asks."""
        request = None if self._call is None else self._call.request
        return isinstance(request, m.Reserve) and request.waits and self._reason in _TABLE_RULES

    def why_waiting(self) -> str:
        session, settings = self._session, self._table.settings
        if self._orphans and self._source.held()[0] == 0:
            return self._orphans[0].why_waiting()
        if self._reason.startswith("storage: ") and self._shard in session.reachable:
            return f"shard {self._shard} cannot write to its {self._reason}"
        if self._write is not None:
            trouble = session.describe_trouble([self._write.shard])
            return f"a write may or may not have been stored: {trouble}"
        if self._pinned is not None and self._pinned >= session.config.shards:
            return f"the writer is pinned to shard {self._pinned}, which has left the buffer"
        if not self._open_shards():
            return session.describe_trouble(None if self._pinned is None else [self._pinned])
        table = f"table {settings.name!r}"
        reasons = {
            "ratio": f"writers to {table} are ahead of the samplers by more than the tolerance of"
            f" {ratio_tolerance(settings):g} that samplesPerInsert allows",
            "full": f"{table} is full, and whenFull: block waits for a sampler to make room",
            "memory": f"{table} has filled the memory of shard {self._shard},"
            " and whenFull: block waits for a sampler to make room",
            "busy": f"shard {self._shard} has no room for more writes on their way",
        }
        return reasons.get(self._reason) or session.describe_trouble([self._shard])

    def advance(self) -> bool:
        if self._orphans:
            self._orphans = [orphan for orphan in self._orphans if self._advance_orphan(orphan)]
        while self.error is None:
            if (call := self._call) is not None:
                if call.answer is None and not (call.is_overdue and self._open_shards()):
                    return True
                self._call = None
                self._conclude(call)
            elif not self._begin():
                return not self.is_empty()
        return False

    def _advance_orphan(self, orphan: Outbox) -> bool:
        is_busy = orphan.advance()
        self.error = self.error or orphan.error
        return is_busy

    # --- Choosing a shard ---

    def _open_shards(self) -> list[int]:
        writable = self._session.config.shards
        shards = [s for s in self._session.reachable if s < writable and s != self._avoided]
        return shards if self._pinned is None else [s for s in shards if s == self._pinned]

    def _fill(self, shard: int) -> float:
        """How full the shard was, or infinity if it had no room. One not yet heard from is empty."""
        status = self._session.statuses[self._table.name].get(shard)
        if status is None:
            return 0.0
        return (
            status.size / status.capacity if status.has_room and not status.is_moving else math.inf
        )

    def _choose_shard(self, shards: list[int]) -> None:
        if self._shard in shards and not self._turn_is_over:
            return
        in_turn = sorted(shards, key=lambda shard: (shard <= self._shard, shard))
        chosen = in_turn[0] if self._refusals else min(in_turn, key=self._fill)
        if chosen != self._shard:
            self._start_afresh()
        self._shard, self._turn_is_over, self._items_this_turn = chosen, False, 0

    def _start_afresh(self) -> None:
        """The shard does not hold what was last packed, so the next parcel must stand alone."""
        self._source.forget_blocks()
        self._packed = self._grant = None

    # --- Sending ---

    def _begin(self) -> bool:
        """Make the next call, if there is one to make."""
        if self._refusals and self._session.now() < self._paused_until:
            return False
        if self._write is not None:
            return self._resolve_doubt(self._write)
        items, held_bytes, _ = self._source.held()
        shards = self._open_shards() if items else None
        if not shards:
            return False
        self._choose_shard(shards)
        has_tried_enough = self._refusals >= min(len(shards), _SHARDS_TRIED)
        others = (self._fill(shard) for shard in shards if shard != self._shard)
        spills = not has_tried_enough and min(others, default=math.inf) < math.inf
        if self._reason == "ratio" and self._pinned is not None and self._borrow():
            return True

        most_bytes = min(_MAX_MESSAGE_BYTES, self._session.max_message_bytes // 4)
        if self._packed is not None:
            wanted_bytes = len(self._packed[0])
        elif isinstance(self._source, Parcel):
            wanted_bytes = held_bytes
        else:
            # With room for the steps that arrive while the shard answers.
            wanted_bytes = min(2 * held_bytes, most_bytes)
        is_large = wanted_bytes > m.FREE_MESSAGE_BYTES and not self._session.channel.is_local
        if self._grant is None and (is_large or self._refusals):
            lane = self._lane(self._shard)[0]
            size = max(wanted_bytes, m.FREE_MESSAGE_BYTES)
            rebate, self._rebate = self._rebate, 0.0
            reserve = m.Reserve(
                self._table.name, lane, size, self._origin, has_tried_enough, spills, rebate
            )
            self._call = self._session.post(self._shard, reserve)
            return True

        ungranted_bytes = most_bytes if self._session.channel.is_local else m.FREE_MESSAGE_BYTES
        granted_items, granted_bytes = self._grant or (m.NO_LIMIT, ungranted_bytes)
        turn_items, most_items = self._turn(items, len(shards))
        if self._packed is None:
            self._packed = self._pack(min(granted_items, most_items), granted_bytes)
        if len(self._packed[0]) > granted_bytes and not self._session.channel.is_local:
            self._grant = None
            return True
        count = self._packed[1]
        ends_turn = self._items_this_turn + count >= turn_items
        return self._send(
            self._packed[0], count, ends_turn, self.is_closing and count == items, spills
        )

    def _turn(self, items: int, shard_count: int) -> tuple[int, int]:
        """After how many items the next shard's turn comes, and the most for one message."""
        if shard_count == 1:
            return m.NO_LIMIT, m.NO_LIMIT
        settings = self._table.settings
        turn = max(64, block_items(settings, shard_count, self._streams) * self._streams)
        most = max(turn, -(-items // shard_count))
        if holds_writers_back(settings):
            return turn, most
        # In a small table, one shard must not get a run of items that evict each other.
        quarter = max(1, settings.capacity // (4 * shard_count))
        return min(turn, quarter), min(most, quarter)

    def _pack(self, max_items: int, max_bytes: int) -> tuple[m.Payload, int]:
        status = self._session.statuses[self._table.name].get(self._shard)
        items = block_items(self._table.settings, self._session.config.shards, self._streams)
        block_bytes = _FIRST_BLOCK_BYTES if status is None else status.block_bytes
        return self._source.pack(max_items, max_bytes, items, block_bytes)

    def _lane(self, shard: int) -> tuple[int, int]:
        if shard not in self._lanes:
            self._lanes[shard] = (self._table.new_key(), 0)
        return self._lanes[shard]

    def _send(
        self, parcel: m.Payload, count: int, ends_turn: bool, is_last: bool, spills: bool
    ) -> bool:
        lane, last_number = self._lane(self._shard)
        closes = ends_turn or is_last or isinstance(self._source, Parcel)
        write = WriteInFlight(self._shard, lane, last_number + 1, count, closes)
        if self._before_write is not None and not self._before_write(write):
            return False
        # The default priority of these items must follow from the updates made before them.
        if self._table.updates:
            self._table.send_updates()
        skip = self._source.delivered if isinstance(self._source, Parcel) else 0
        request = m.Write(
            *(self._table.name, self._layout.fingerprint, lane, write.number, self._origin),
            *(skip, count, closes, spills, self._session.config.epoch),
        )
        self._lanes[self._shard] = (lane, write.number)
        self._write, self._packed, self._grant = write, None, None
        self._turn_is_over = ends_turn or isinstance(self._source, Parcel)
        self._call = self._session.post(self._shard, request, parcel)
        return True

    def _borrow(self) -> bool:
        """The ratio holds over the whole buffer, so a pinned writer may use other shards' slack."""
        lenders = [shard for shard in self._session.reachable if shard != self._shard]
        if self._rebate or self._borrow_attempts >= min(len(lenders), _SHARDS_TRIED):
            return False
        self._borrow_attempts += 1
        status = self._session.statuses[self._table.name].get(self._shard)
        amount = max(1.0, status.balance if status else 0.0)
        lender = lenders[(self._borrow_attempts + self._lane(self._shard)[1]) % len(lenders)]
        self._call = self._session.post(lender, m.Borrow(self._table.name, amount))
        return True

    def _resolve_doubt(self, write: WriteInFlight) -> bool:
        session = self._session
        # A shard that has been removed left its receipts to shard 0.
        shard = write.shard if write.shard < len(session.config.endpoints) else 0
        if shard in session.reachable:
            self._call = session.post(shard, m.Recall(write.lane, write.number))
            return True
        if isinstance(self._source, Parcel) or not self._open_shards():
            return False
        self._start_afresh()
        parcel = Parcel(*self._pack(write.items, m.NO_LIMIT))
        orphan = Outbox(self._table, self._layout, parcel, origin=self._origin, in_doubt=write)
        self._orphans.append(orphan)
        self._write = None
        self._source.settle(parcel.count)
        del self._lanes[write.shard]
        return True

    # --- Answers ---

    def _conclude(self, call: Call) -> None:
        answer, request = call.answer, call.request
        if isinstance(answer, m.Written) and (write := self._write) is not None:
            self._write = None
            self._source.settle(answer.count)
            self._items_this_turn += answer.count
            if write.closes or answer.count < write.items or isinstance(request, m.Recall):
                self._start_afresh()
            if answer.count:
                self._reason, self._refusals, self._borrow_attempts = "", 0, 0
            if answer.count < write.items:
                self._note_refusal(answer.reason)
        elif isinstance(answer, m.Grant) and isinstance(request, m.Reserve):
            self._grant = (answer.items, request.bytes)
        elif isinstance(answer, m.Refused):
            self._note_refusal(answer.reason)
            self._borrow_attempts *= not (isinstance(request, m.Reserve) and request.waits)
        elif isinstance(answer, m.Lent):
            self._rebate = answer.amount
        elif error := call.error():
            self.error = error
        else:
            self._session.withdraw(call)
            if isinstance(request, m.Write) and not call.was_sent:
                self._write = None
            self._start_afresh()

    def _note_refusal(self, reason: str) -> None:
        if reason == "schema":
            schema = self._layout.schema.to_json()
            self._session.post(self._shard, m.Settle(self._table.name, schema))
        elif reason not in ("closed", "recalled", "superseded", ""):
            self._reason = reason
            self._refusals += 1
            self._turn_is_over = True
            # The shard does not hold these back, so asking again at once would spin.
            if reason in ("leaving", "epoch") or reason.startswith("storage"):
                self._paused_until = self._session.now() + _PAUSE_SECONDS
