"""Gets items to shards exactly once: it asks for room, writes, and recovers.

One write is under way at a time, so a busy shard gets fewer and larger ones. Each has a number in
its lane. If its answer never comes, the write is *in doubt*: its items go nowhere else until that
shard has said what became of it, while later items carry on to the other shards.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

from replaymesh.core import messages as m
from replaymesh.core.client.calls import Call
from replaymesh.core.client.rota import SHARDS_TRIED, Rota
from replaymesh.core.client.session import Session
from replaymesh.core.client.table_handle import TableHandle
from replaymesh.core.errors import Error
from replaymesh.core.layout import TableLayout
from replaymesh.core.settings import block_items, ratio_tolerance

_MAX_MESSAGE_BYTES = 4 << 20
_FIRST_BLOCK_BYTES = 64 << 10
_TABLE_RULES = ("ratio", "full", "memory")
#: These say only that the items must be sent again, and nothing against the shard.
_RESEND_REASONS = ("closed", "recalled", "superseded", "")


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


def keeper_of(session: Session, shard: int) -> int:
    """Who has a shard's receipts: one that has been removed left them to shard 0."""
    return shard if shard < len(session.config.endpoints) else 0


def may_be_new(session: Session, shard: int, epoch: int | None) -> bool:
    """Whether a shard may have been removed and added again since `epoch`.

    Then it knows nothing of what its predecessor did, and shard 0 must be asked too.
    """
    return shard != 0 and epoch != session.config.epoch


class WriteInFlight(NamedTuple):
    shard: int
    lane: int
    number: int
    items: int
    closes: bool = True
    #: Of the config under which it was sent, if that is known.
    epoch: int | None = None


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
        rota: Rota | None = None,
        in_doubt: WriteInFlight | None = None,
        before_write: Callable[[WriteInFlight], bool] | None = None,
    ) -> None:
        #: Set once the items can never be delivered.
        self.error: Error | None = None
        #: Whether the source will bring no more items, so that its blocks can be closed.
        self.is_closing = isinstance(source, Parcel)
        self._table, self._session = table, table.session
        self._layout, self._source, self._origin = layout, source, origin
        self._streams, self._pinned = streams, pinned
        self._rota = rota or Rota(table, streams, pinned)
        self._before_write = before_write

        #: By shard: the lane, and the number of its last write.
        self._lanes: dict[int, tuple[int, int]] = {}
        self._call: Call | None = None
        self._write = in_doubt
        #: A parcel for the rota's shard that has not been sent, and its number of items.
        self._packed: tuple[m.Payload, int] | None = None
        #: The items and bytes that the rota's shard has made room for.
        self._grant: tuple[int, int] | None = None
        self._borrow_attempts = 0
        self._rebate = 0.0
        #: Each looks after one write in doubt.
        self._orphans: list[Outbox] = []

    # --- What callers ask ---

    def is_empty(self) -> bool:
        return self._source.held()[0] == 0 and not self._orphans

    def is_held_by_table(self) -> bool:
        """Whether the items wait for a sampler, which may be the very thread that asks."""
        request = None if self._call is None else self._call.request
        is_waiting = isinstance(request, m.Reserve) and request.waits
        return is_waiting and self._rota.reason in _TABLE_RULES

    def why_waiting(self) -> str:
        session, settings = self._session, self._table.settings
        shard, reason = self._rota.shard, self._rota.reason
        if self._orphans and self._source.held()[0] == 0:
            return self._orphans[0].why_waiting()
        if reason.startswith("storage: ") and shard in session.reachable:
            return f"shard {shard} cannot write to its {reason}"
        if self._write is not None:
            trouble = session.describe_trouble([keeper_of(session, self._write.shard)])
            return f"a write may or may not have been stored: {trouble}"
        if self._pinned is not None and self._pinned >= session.config.shards:
            return f"the writer is pinned to shard {self._pinned}, which has left the buffer"
        if not self._rota.open_shards():
            return session.describe_trouble(None if self._pinned is None else [self._pinned])
        table = f"table {settings.name!r}"
        reasons = {
            "ratio": f"writers to {table} are ahead of the samplers by more than the tolerance of"
            f" {ratio_tolerance(settings):g} that samplesPerInsert allows",
            "full": f"{table} is full, and whenFull: block waits for a sampler to make room",
            "memory": f"{table} has filled the memory of shard {shard},"
            " and whenFull: block waits for a sampler to make room",
            "busy": f"shard {shard} has no room for more writes on their way",
        }
        return reasons.get(reason) or session.describe_trouble([shard])

    def advance(self) -> bool:
        if self._orphans:
            self._orphans = [orphan for orphan in self._orphans if self._advance_orphan(orphan)]
        while self.error is None:
            if (call := self._call) is not None:
                if call.answer is None and not (call.is_overdue and self._rota.open_shards()):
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

    # --- Sending ---

    def _begin(self) -> bool:
        """Take the next step, if there is one to take."""
        rota = self._rota
        if rota.is_paused():
            return False
        if self._write is not None:
            return self._resolve_doubt(self._write)
        items, held_bytes, _ = self._source.held()
        shards = rota.open_shards() if items else None
        if not shards:
            return False
        if rota.choose(shards):
            self._start_afresh()
        if self._grant is None and rota.reason == "ratio" and self._borrow():
            return True

        waits, spills = rota.terms(shards)
        is_local = self._session.channel.is_local
        free_bytes = _MAX_MESSAGE_BYTES if is_local else m.FREE_MESSAGE_BYTES
        if self._grant is None:
            wanted_bytes = self._wanted_bytes(held_bytes)
            if rota.refusals or (wanted_bytes > free_bytes and not is_local):
                self._reserve(max(wanted_bytes, m.FREE_MESSAGE_BYTES), waits, spills)
                return True

        granted_items, granted_bytes = self._grant or (m.NO_LIMIT, free_bytes)
        left_of_turn, most_items = rota.limits(items, len(shards))
        if self._packed is None:
            self._packed = self._pack(min(granted_items, most_items), granted_bytes)
        parcel, count = self._packed
        if len(parcel) > granted_bytes and not is_local:
            self._grant = None  # A single item can be that large: ask again, for its true size.
            return True
        ends_turn = count >= left_of_turn or isinstance(self._source, Parcel)
        closes = ends_turn or (self.is_closing and count == items)
        if not self._send(parcel, count, closes, spills):
            return False
        if ends_turn:
            rota.end_turn()
        return True

    def _wanted_bytes(self, held_bytes: int) -> int:
        if self._packed is not None:
            return len(self._packed[0])
        if isinstance(self._source, Parcel):
            return held_bytes
        # With room for the steps that arrive while the shard answers.
        return min(2 * held_bytes, _MAX_MESSAGE_BYTES, self._session.max_message_bytes // 4)

    def _reserve(self, size: int, waits: bool, spills: bool) -> None:
        shard, rebate, self._rebate = self._rota.shard, self._rebate, 0.0
        lane = self._lane(shard)[0]
        request = m.Reserve(self._table.name, lane, size, self._origin, waits, spills, rebate)
        self._call = self._session.post(shard, request)

    def _pack(self, max_items: int, max_bytes: int) -> tuple[m.Payload, int]:
        status = self._session.statuses[self._table.name].get(self._rota.shard)
        items = block_items(self._table.settings, self._session.config.shards, self._streams)
        block_bytes = _FIRST_BLOCK_BYTES if status is None else status.block_bytes
        return self._source.pack(max_items, max_bytes, items, block_bytes)

    def _start_afresh(self) -> None:
        """The shard does not hold what was last packed, so the next parcel must stand alone."""
        self._source.forget_blocks()
        self._packed = self._grant = None

    def _lane(self, shard: int) -> tuple[int, int]:
        if shard not in self._lanes:
            self._lanes[shard] = (self._table.new_key(), 0)
        return self._lanes[shard]

    def _send(self, parcel: m.Payload, count: int, closes: bool, spills: bool) -> bool:
        shard, epoch = self._rota.shard, self._session.config.epoch
        lane, last_number = self._lane(shard)
        write = WriteInFlight(shard, lane, last_number + 1, count, closes, epoch)
        if self._before_write is not None and not self._before_write(write):
            return False
        # The default priority of these items must follow from the updates made before them.
        if self._table.updates:
            self._table.send_updates()
        skip = self._source.delivered if isinstance(self._source, Parcel) else 0
        request = m.Write(
            *(self._table.name, self._layout.fingerprint, lane, write.number, self._origin),
            *(skip, count, closes, spills, epoch),
        )
        self._lanes[shard] = (lane, write.number)
        self._write, self._packed, self._grant = write, None, None
        self._call = self._session.post(shard, request, parcel)
        return True

    def _borrow(self) -> bool:
        """The ratio holds over the whole buffer, so a pinned writer may use other shards' slack."""
        if (home := self._pinned) is None:
            return False
        lenders = [shard for shard in self._session.reachable if shard != home]
        if self._rebate or self._borrow_attempts >= min(len(lenders), SHARDS_TRIED):
            return False
        self._borrow_attempts += 1
        status = self._session.statuses[self._table.name].get(home)
        amount = max(1.0, status.balance if status else 0.0)
        lender = lenders[(self._borrow_attempts + self._lane(home)[1]) % len(lenders)]
        self._call = self._session.post(lender, m.Borrow(self._table.name, amount))
        return True

    def _resolve_doubt(self, write: WriteInFlight) -> bool:
        session = self._session
        if (keeper := keeper_of(session, write.shard)) in session.reachable:
            self._call = session.post(keeper, m.Recall(write.lane, write.number))
            return True
        if isinstance(self._source, Parcel) or not self._rota.open_shards():
            return False
        self._start_afresh()
        parcel = Parcel(*self._pack(write.items, m.NO_LIMIT))
        self._orphans.append(
            Outbox(self._table, self._layout, parcel, pinned=self._pinned, in_doubt=write)
        )
        self._write = None
        self._source.settle(parcel.count)
        # A later write in this lane would replace the receipt that the orphan needs.
        self._lanes = {shard: each for shard, each in self._lanes.items() if each[0] != write.lane}
        return True

    # --- Answers ---

    def _conclude(self, call: Call) -> None:
        answer, request = call.answer, call.request
        if isinstance(answer, m.Written) and self._write is not None:
            self._conclude_write(self._write, call, answer)
        elif isinstance(answer, m.Grant) and isinstance(request, m.Reserve):
            self._grant = (answer.items, request.bytes)
        elif isinstance(answer, m.Refused):
            waits = isinstance(request, m.Reserve) and request.waits
            self._note_refusal(call.shard, answer.reason, waits and answer.reason != "leaving")
            if waits:
                self._borrow_attempts = 0
        elif isinstance(answer, m.Lent):
            self._rebate = answer.amount
        elif error := call.error():
            self.error = error
        else:
            self._give_up(call)

    def _conclude_write(self, write: WriteInFlight, call: Call, answer: m.Written) -> None:
        is_recalled = isinstance(call.request, m.Recall)
        if is_recalled and not answer.count and may_be_new(self._session, call.shard, write.epoch):
            self._write = write._replace(shard=0)
            return
        self._write = None
        self._source.settle(answer.count)
        if write.closes or answer.count < write.items or is_recalled:
            self._start_afresh()
        if answer.count:
            self._rota.note_taken(call.shard, answer.count)
            self._borrow_attempts = 0
        if answer.count < write.items and not is_recalled:
            self._note_refusal(call.shard, answer.reason, False)

    def _note_refusal(self, shard: int, reason: str, has_waited: bool) -> None:
        if reason == "schema":
            self._session.post(shard, m.Settle(self._table.name, self._layout.schema.to_json()))
        elif reason not in _RESEND_REASONS:
            self._rota.note_refusal(shard, reason, has_waited)

    def _give_up(self, call: Call) -> None:
        session = self._session
        session.withdraw(call)
        if isinstance(call.request, m.Write) and not call.was_sent:
            self._write = None
        elif isinstance(call.request, m.Reserve) and not call.was_sent:
            self._rebate += call.request.rebate
        self._start_afresh()
        # Shards fail together when they share a node. Finding out one by one would add up.
        for shard in self._rota.open_shards():
            session.post(shard, m.Look(self._table.name))
