"""Gets items to shards exactly once: it asks for room, writes, and recovers.

One write is under way at a time, so a busy shard gets fewer and larger ones. Each has a number in
its lane. If its answer never comes, the write is *in doubt*: its items go nowhere else until that
shard has said what became of it, while later items carry on to the other shards.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

from replaymesh.model.errors import Error
from replaymesh.model.layout import TableLayout
from replaymesh.model.settings.table import block_items, ratio_tolerance
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Call
from replaymesh.protocol.connections import Connections
from replaymesh.protocol.remote_table import RemoteTable
from replaymesh.protocol.shard_chooser import SHARDS_TRIED, ShardChooser

_MAX_MESSAGE_BYTES = 4 << 20
_FIRST_BLOCK_BYTES = 64 << 10
_TABLE_RULES = ("ratio", "full", "memory")
#: These say only that the items must be sent again, and nothing against the shard.
_RESEND_REASONS = ("closed", "recalled", "superseded", "")


class Source(Protocol):
    """Items in order. `_store.WriteQueue` is one."""

    def held(self) -> tuple[int, int, bool]: ...
    def pack(
        self, max_items: int, max_bytes: int, block_items: int, block_bytes: int, /
    ) -> tuple[m.Payload, int, bytes]:
        """A write batch, its number of items, and its provenance."""

    def forget_blocks(self) -> None: ...
    def acknowledge(self, count: int, /) -> None: ...


class PackedItems:
    """A source of items that are already packed, in a write batch that stands alone."""

    def __init__(
        self,
        data: m.Payload,
        count: int,
        provenance: bytes = b"",
        *,
        delivered: int = 0,
        share: int = m.NO_LIMIT,
        highest_version: int | None = None,
    ) -> None:
        self.data, self.count, self.provenance = data, count, provenance
        self.delivered, self.highest_version = delivered, highest_version
        #: The most that one write should take of it.
        self.share = share

    def held(self) -> tuple[int, int, bool]:
        return self.count - self.delivered, len(self.data), False

    def pack(self, *_: int) -> tuple[m.Payload, int, bytes]:
        return self.data, min(self.share, self.count - self.delivered), self.provenance

    def forget_blocks(self) -> None:
        pass

    def acknowledge(self, count: int, /) -> None:
        self.delivered += count


def keeper_of(connections: Connections, shard: int) -> int:
    """Who has a shard's receipts: one that has been removed left them to shard 0."""
    return shard if shard < len(connections.config.endpoints) else 0


def may_be_new(connections: Connections, shard: int, epoch: int | None) -> bool:
    """Whether a shard may have been removed and added again since `epoch`.

    Then it knows nothing of what its predecessor did, and shard 0 must be asked too.
    """
    return shard != 0 and epoch != connections.config.epoch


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
        table: RemoteTable,
        layout: TableLayout,
        source: Source,
        *,
        origin: m.Origin = "writer",
        streams: int = 1,
        pinned: int | None = None,
        chooser: ShardChooser | None = None,
        in_doubt: WriteInFlight | None = None,
        before_write: Callable[[WriteInFlight], bool] | None = None,
    ) -> None:
        #: Set once the items can never be delivered.
        self.error: Error | None = None
        #: Delivered items that maxPolicyLag dropped on arrival.
        self.dropped_for_lag = 0
        #: Whether the source will bring no more items, so that its blocks can be closed.
        self.is_closing = isinstance(source, PackedItems)
        self._table, self._connections = table, table.connections
        self._layout, self._source, self._origin = layout, source, origin
        self._streams, self._pinned = streams, pinned
        self._chooser = chooser or ShardChooser(table, streams, pinned)
        self._before_write = before_write

        #: By shard: the lane, and the number of its last write.
        self._lanes: dict[int, tuple[int, int]] = {}
        self._call: Call | None = None
        self._write = in_doubt
        #: A write batch for the chooser's shard that has not been sent, and its number of items.
        self._packed: tuple[m.Payload, int, bytes] | None = None
        #: The items and bytes that the chooser's shard has made room for.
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
        return is_waiting and self._chooser.reason in _TABLE_RULES

    def why_waiting(self) -> str:
        connections, settings = self._connections, self._table.settings
        shard, reason = self._chooser.shard, self._chooser.reason
        if self._orphans and self._source.held()[0] == 0:
            return self._orphans[0].why_waiting()
        if reason.startswith("storage: ") and shard in connections.reachable:
            return f"shard {shard} cannot write to its {reason}"
        if self._write is not None:
            trouble = connections.describe_trouble([keeper_of(connections, self._write.shard)])
            return f"a write may or may not have been stored: {trouble}"
        if self._pinned is not None and self._pinned >= connections.config.shards:
            return f"the writer is pinned to shard {self._pinned}, which has left the buffer"
        if not self._chooser.open_shards():
            return connections.describe_trouble(None if self._pinned is None else [self._pinned])
        table = f"table {settings.name!r}"
        reasons = {
            "ratio": f"writers to {table} are ahead of the samplers by more than the tolerance of"
            f" {ratio_tolerance(settings):g} that samplesPerInsert allows",
            "full": f"{table} is full, and whenFull: block waits for a sampler to make room",
            "memory": f"{table} has filled the memory of shard {shard},"
            " and whenFull: block waits for a sampler to make room",
            "busy": f"shard {shard} has no room for more writes on their way",
        }
        return reasons.get(reason) or connections.describe_trouble([shard])

    def advance(self) -> bool:
        if self._orphans:
            self._orphans = [orphan for orphan in self._orphans if self._advance_orphan(orphan)]
        while self.error is None:
            if (call := self._call) is not None:
                if call.answer is None and not (call.is_overdue and self._chooser.open_shards()):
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
        chooser = self._chooser
        if chooser.is_paused():
            return False
        if self._write is not None:
            return self._resolve_doubt(self._write)
        items, held_bytes, _ = self._source.held()
        shards = chooser.open_shards() if items else None
        if not shards:
            return False
        if chooser.choose(shards):
            self._start_afresh()
        if self._grant is None and chooser.reason == "ratio" and self._borrow():
            return True

        waits, spills = chooser.terms(shards)
        is_local = self._connections.channel.is_local
        free_bytes = _MAX_MESSAGE_BYTES if is_local else m.FREE_MESSAGE_BYTES
        if self._grant is None:
            wanted_bytes = self._wanted_bytes(held_bytes)
            if chooser.refusals or (wanted_bytes > free_bytes and not is_local):
                self._reserve(max(wanted_bytes, m.FREE_MESSAGE_BYTES), waits, spills)
                return True

        granted_items, granted_bytes = self._grant or (m.NO_LIMIT, free_bytes)
        left_of_turn, most_items = chooser.limits(items, len(shards))
        if self._packed is None:
            self._packed = self._pack(min(granted_items, most_items), granted_bytes)
        batch, count, provenance = self._packed
        if len(batch) > granted_bytes and not is_local:
            self._grant = None  # A single item can be that large: ask again, for its true size.
            return True
        ends_turn = count >= left_of_turn or isinstance(self._source, PackedItems)
        closes = ends_turn or (self.is_closing and count == items)
        if not self._send(batch, count, provenance, closes, spills):
            return False
        if ends_turn:
            chooser.end_turn()
        return True

    def _wanted_bytes(self, held_bytes: int) -> int:
        if self._packed is not None:
            return len(self._packed[0])
        if isinstance(self._source, PackedItems):
            return held_bytes
        # With room for the steps that arrive while the shard answers.
        return min(2 * held_bytes, _MAX_MESSAGE_BYTES, self._connections.max_message_bytes // 4)

    def _reserve(self, size: int, waits: bool, spills: bool) -> None:
        shard, rebate, self._rebate = self._chooser.shard, self._rebate, 0.0
        lane = self._lane(shard)[0]
        request = m.Reserve(self._table.name, lane, size, self._origin, waits, spills, rebate)
        self._call = self._connections.post(shard, request)

    def _pack(self, max_items: int, max_bytes: int) -> tuple[m.Payload, int, bytes]:
        status = self._connections.statuses[self._table.name].get(self._chooser.shard)
        items = block_items(self._table.settings, self._connections.config.shards, self._streams)
        block_bytes = _FIRST_BLOCK_BYTES if status is None else status.block_bytes
        return self._source.pack(max_items, max_bytes, items, block_bytes)

    def _start_afresh(self) -> None:
        """The shard does not hold what was last packed, so the next batch must stand alone."""
        self._source.forget_blocks()
        self._packed = self._grant = None

    def _lane(self, shard: int) -> tuple[int, int]:
        if shard not in self._lanes:
            self._lanes[shard] = (self._table.new_key(), 0)
        return self._lanes[shard]

    def _send(
        self, batch: m.Payload, count: int, provenance: bytes, closes: bool, spills: bool
    ) -> bool:
        shard, epoch = self._chooser.shard, self._connections.config.epoch
        lane, last_number = self._lane(shard)
        write = WriteInFlight(shard, lane, last_number + 1, count, closes, epoch)
        if self._before_write is not None and not self._before_write(write):
            return False
        self._table.before_write()
        source = self._source
        skip, version = (
            (source.delivered, source.highest_version)
            if isinstance(source, PackedItems)
            else (0, None)
        )
        request = m.Write(
            table=self._table.name,
            schema=self._layout.fingerprint,
            lane=lane,
            number=write.number,
            origin=self._origin,
            skip=skip,
            count=count,
            closes=closes,
            spills=spills,
            epoch=epoch,
            provenance=provenance,
            highest_version=version,
        )
        self._lanes[shard] = (lane, write.number)
        self._write, self._packed, self._grant = write, None, None
        self._call = self._connections.post(shard, request, batch)
        return True

    def _borrow(self) -> bool:
        """The ratio holds over the whole buffer, so a pinned writer may use other shards' slack."""
        if (home := self._pinned) is None:
            return False
        lenders = [shard for shard in self._connections.reachable if shard != home]
        if self._rebate or self._borrow_attempts >= min(len(lenders), SHARDS_TRIED):
            return False
        self._borrow_attempts += 1
        status = self._connections.statuses[self._table.name].get(home)
        amount = max(1.0, status.balance if status else 0.0)
        lender = lenders[(self._borrow_attempts + self._lane(home)[1]) % len(lenders)]
        self._call = self._connections.post(lender, m.Borrow(self._table.name, amount))
        return True

    def _resolve_doubt(self, write: WriteInFlight) -> bool:
        connections = self._connections
        if (keeper := keeper_of(connections, write.shard)) in connections.reachable:
            self._call = connections.post(keeper, m.Recall(write.lane, write.number))
            return True
        if isinstance(self._source, PackedItems) or not self._chooser.open_shards():
            return False
        self._start_afresh()
        batch = PackedItems(*self._pack(write.items, m.NO_LIMIT))
        self._orphans.append(
            Outbox(self._table, self._layout, batch, pinned=self._pinned, in_doubt=write)
        )
        self._write = None
        self._source.acknowledge(batch.count)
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
        if (
            is_recalled
            and not answer.count
            and may_be_new(self._connections, call.shard, write.epoch)
        ):
            self._write = write._replace(shard=0)
            return
        self._write = None
        self._source.acknowledge(answer.count)
        self.dropped_for_lag += answer.dropped_for_lag
        if write.closes or answer.count < write.items or is_recalled:
            self._start_afresh()
        if answer.count:
            self._chooser.note_taken(call.shard, answer.count)
            self._borrow_attempts = 0
        if answer.count < write.items and not is_recalled:
            self._note_refusal(call.shard, answer.reason, False)

    def _note_refusal(self, shard: int, reason: str, has_waited: bool) -> None:
        if reason == "schema":
            self._connections.post(
                shard, m.ProposeSchema(self._table.name, self._layout.schema.to_json())
            )
        elif reason not in _RESEND_REASONS:
            self._chooser.note_refusal(shard, reason, has_waited)

    def _give_up(self, call: Call) -> None:
        connections = self._connections
        connections.withdraw(call)
        if isinstance(call.request, m.Write) and not call.was_sent:
            self._write = None
        elif isinstance(call.request, m.Reserve) and not call.was_sent:
            self._rebate += call.request.rebate
        self._start_afresh()
        # Shards fail together when they share a node. Finding out one by one would add up.
        for shard in self._chooser.open_shards():
            connections.post(shard, m.GetStatus(self._table.name))
