"""Gets items to shards exactly once: it asks for room, writes, and recovers.

One write is under way at a time, so a busy shard gets fewer and larger ones. Each has a number in
its lane. If its answer never comes, the write is *in doubt*: its items go nowhere else until that
shard has said what became of it, while later items carry on to the other shards.
`outbox_states.py` has the states and their transitions.
"""

from __future__ import annotations

from collections.abc import Callable

from msgspec.structs import replace

from replaymesh.model.errors import Error, InvalidInput
from replaymesh.model.layout import TableLayout
from replaymesh.model.settings.table import block_items
from replaymesh.protocol import messages as m
from replaymesh.protocol import outbox_states as s
from replaymesh.protocol import reasons
from replaymesh.protocol.calls import Call, FailureKind
from replaymesh.protocol.connections import Connections
from replaymesh.protocol.holdups import describe_refusal, describe_storage_problem
from replaymesh.protocol.outbox_states import WriteInFlight as WriteInFlight
from replaymesh.protocol.reasons import Reason
from replaymesh.protocol.remote_table import RemoteTable
from replaymesh.protocol.shard_chooser import SHARDS_TRIED, ShardChooser
from replaymesh.protocol.sources import Packed, Source
from replaymesh.protocol.sources import PackedItems as PackedItems

_MAX_MESSAGE_BYTES = 4 << 20
#: A shard holds room for a write until it has arrived, so a slow link gets writes that take about
#: this long, and others are not kept waiting.
_WRITE_SECONDS = 1.0
_MIN_MESSAGE_BYTES = 256 << 10
_FIRST_BLOCK_BYTES = 64 << 10
_UNHURRIED_BYTES = 64 << 10
_RECALL_SECONDS = 0.25
#: After this many internal errors with no item stored between them, the outbox fails.
MAX_INTERNAL_ERRORS = 4
_TABLE_RULES = (Reason.RATIO, Reason.FULL, Reason.MEMORY)
#: These say only that the items must be sent again, and nothing against the shard.
_RESEND_REASONS = (Reason.CLOSED, Reason.RECALLED, Reason.SUPERSEDED, Reason.NONE)


def keeper_of(connections: Connections, shard: int) -> int:
    """Who has a shard's receipts: one that has been removed left them to shard 0."""
    return shard if shard < len(connections.config.endpoints) else 0


def may_be_new(connections: Connections, shard: int, epoch: int | None) -> bool:
    """Whether a shard may have been removed and added again since `epoch`.

    Then it knows nothing of what its predecessor did, and shard 0 must be asked too.
    """
    return shard != 0 and epoch != connections.config.epoch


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
        in_doubt: s.InDoubt | None = None,
        before_write: Callable[[WriteInFlight], bool] | None = None,
    ) -> None:
        #: Delivered items that maxPolicyLag dropped on arrival.
        self.dropped_for_lag = 0
        self._table, self._connections = table, table.connections
        self._layout, self._source, self._origin = layout, source, origin
        self._streams, self._pinned = streams, pinned
        self._chooser = chooser or ShardChooser(table, streams, pinned)
        self._before_write, self._repeated_rows = before_write, layout.store.repeated_rows
        self._is_source_complete = isinstance(source, PackedItems)

        self._state: s.State = in_doubt or s.IDLE
        #: By shard: the lane, and the number of its last write.
        self._lanes: dict[int, tuple[int, int]] = {}
        #: A write batch for the chooser's shard that has not been sent.
        self._packed: Packed | None = None
        self._borrow_attempts = self._internal_errors = 0
        self._rebate = 0.0
        #: From a refusal until it gets room at once, as a large write is costly to waste.
        self._asks_first = False
        #: The reachable shards, while the one that is open has taken the last write whole.
        self._steady_among: list[int] | None = None
        self._block_items = 0
        #: The size of the last write, and of the largest that the link's rate allows for the next.
        self._sent_bytes, self._fitting_bytes = 0, _MIN_MESSAGE_BYTES
        #: By shard: what it said of its storage, until it takes items again.
        self._storage_problems: dict[int, str] = {}
        #: By shard: a request that waits there for room, while the write waits at another.
        self._watches: dict[int, Call] = {}
        #: Whether one of those has had the writer turn to its shard, which is yet to be asked.
        self._is_invited = False
        #: Each delivers the items of one write that was in doubt.
        self._set_aside: list[Outbox] = []

    def _enter(self, state: s.State) -> None:
        assert type(state) in s.TRANSITIONS[type(self._state)], (self._state, state)
        self._state = state

    # --- What callers ask ---

    @property
    def error(self) -> Error | None:
        """Why the delivery of some items has stopped."""
        if type(self._state) is s.Failed:
            return self._state.error
        for outbox in self._set_aside:
            if error := outbox.error:
                return error
        return None

    def resume(self) -> None:
        """Try again after an error, unless the same request would always fail."""
        if type(self._state) is s.Failed and self._state.resumes_as is not None:
            self._internal_errors = 0
            self._enter(self._state.resumes_as)
        for outbox in self._set_aside:
            outbox.resume()

    def expect_no_more(self) -> None:
        """The source will bring no more items, so the last write can close its blocks."""
        self._is_source_complete = True

    def held_items(self) -> int:
        """Those that no shard has acknowledged."""
        return self._source.held()[0] + sum(outbox.held_items() for outbox in self._set_aside)

    def unsent_items(self) -> int:
        """Those that wait for nothing but the next write."""
        state, held = self._state, self._source.held()[0]
        return held - state.write.items if type(state) is s.Writing else held * (state is s.IDLE)

    def unanswered_items(self) -> int:
        """Those that a shard may or may not have stored."""
        state = self._state.resumes_as if isinstance(self._state, s.Failed) else self._state
        own = state.write.items if isinstance(state, s.Writing | s.InDoubt | s.Recalling) else 0
        return own + sum(outbox.held_items() for outbox in self._set_aside)

    def has_ended(self) -> bool:
        """Whether it is empty, or has an error."""
        if self._set_aside:
            return self.error is not None
        return type(self._state) is s.Failed or self._source.held()[0] == 0

    def is_empty(self) -> bool:
        return self._source.held()[0] == 0 and not self._set_aside

    def is_held_by_table(self) -> bool:
        """Whether the items wait for a sampler, which may be the very thread that asks."""
        state = self._state
        return type(state) is s.Reserving and state.waits and self._chooser.reason in _TABLE_RULES

    def final_write(self) -> WriteInFlight | None:
        """The write that is on its way, if it has all the items that are held."""
        state = self._state
        if type(state) is not s.Writing or state.call.is_overdue or self._set_aside:
            return None
        return state.write if state.write.items == self._source.held()[0] else None

    def why_waiting(self) -> str:
        connections, state, shard = self._connections, self._state, self._chooser.shard
        if error := self.error:
            return str(error)
        if self._set_aside and not (self._source.held()[0] and self._open_shards()):
            return self._set_aside[0].why_waiting()
        if isinstance(state, s.Writing | s.InDoubt | s.Recalling):
            keeper = keeper_of(connections, state.write.shard)
            return f"a write may or may not have been stored: {self._describe_shard(keeper)}"
        if self._pinned is not None and self._pinned >= connections.config.shards:
            return f"the writer is pinned to shard {self._pinned}, which has left the buffer"
        if not self._chooser.open_shards():
            return connections.describe_trouble(None if self._pinned is None else [self._pinned])
        statuses = connections.statuses[self._table.name].values()
        refusal = describe_refusal(self._table.settings, statuses, shard, self._chooser.reason)
        return refusal or self._describe_shard(shard)

    def _describe_shard(self, shard: int) -> str:
        if shard in self._storage_problems and shard in self._connections.reachable:
            return describe_storage_problem(shard, self._storage_problems[shard])
        return self._connections.describe_trouble([shard])

    def advance(self) -> bool:
        """Do what can be done without waiting. False once it is empty, or has an error."""
        if self._set_aside:
            self._set_aside = [each for each in self._set_aside if each.advance() or each.error]
        try:
            while self._step():
                pass
        except BaseException:
            self._forget_packed()
            raise
        if self._set_aside or type(self._state) is s.Failed:
            return not self.is_empty() and self.error is None
        return self._source.held()[0] > 0

    def _step(self) -> bool:
        """Returns whether a further step may be possible at once."""
        state = self._state
        if isinstance(state, (s.Idle, s.Granted)):
            return self._start_write(state)
        if isinstance(state, s.InDoubt):
            return self._resolve_doubt(state)
        if isinstance(state, s.Failed):
            return False
        call = state.call
        if call.answer is None and self._watches and self._has_room_elsewhere(state):
            assert isinstance(state, s.Reserving)
            self._give_back(call.shard, state.bytes)
            self._enter(s.IDLE)
            return True
        if call.answer is None and not (call.is_overdue and self._chooser.open_shards()):
            return False
        self._steady_among = None
        self._enter(self._after_answer(state))
        return True

    # --- Sending ---

    def _open_shards(self) -> list[int]:
        """A shard with a write in doubt gets no other, which could only end in doubt too."""
        shards = self._chooser.open_shards()
        for outbox in self._set_aside:
            if isinstance(outbox._state, s.InDoubt | s.Recalling):
                shards = [shard for shard in shards if shard != outbox._state.write.shard]
        return shards

    def _start_write(self, state: s.Idle | s.Granted) -> bool:
        connections = self._connections
        items, held_bytes, _ = self._source.held()
        if not items:
            return False
        # The list is made anew at each change, so there is nothing to choose or to ask.
        if self._steady_among is connections.reachable and self._packed is None:
            room_bytes = connections.channel.free_bytes
            if 2 * held_bytes > room_bytes:
                room_bytes = self._credit_for(held_bytes)
            if room_bytes:
                packed = self._packed = self._pack(m.NO_LIMIT, min(room_bytes, _MAX_MESSAGE_BYTES))
                if len(packed[0]) <= room_bytes:
                    return self._send(
                        packed, self._is_source_complete and packed[1] == items, False
                    )
        return self._choose_and_write(state, items, held_bytes)

    def _choose_and_write(self, state: s.Idle | s.Granted, items: int, held_bytes: int) -> bool:
        chooser, self._steady_among = self._chooser, None
        if chooser.is_paused() or not (shards := self._open_shards()):
            return False
        if self._table.is_removed():
            error = InvalidInput(f"table {self._table.name!r} has been removed")
            self._enter(s.Failed(error, None))
            return False
        self._block_items = self._items_in_block()
        previous = chooser.shard
        if chooser.choose(shards):
            self._forget_packed()
            if type(state) is s.Granted:
                self._give_back(previous, state.bytes)
                self._enter(state := s.IDLE)
        waits, only_if_room = chooser.terms(shards)

        if isinstance(state, s.Granted):
            room_items, room_bytes = state.items, state.bytes
        elif chooser.reason == Reason.RATIO and self._borrow():
            return True
        else:
            room_items, room_bytes = m.NO_LIMIT, self._connections.channel.free_bytes
            wanted_bytes = self._wanted_bytes(held_bytes)
            if chooser.refusals or (
                wanted_bytes > room_bytes and not (room_bytes := self._credit_for(held_bytes))
            ):
                self._reserve(max(wanted_bytes, m.FREE_MESSAGE_BYTES), waits, only_if_room)
                return True

        left_of_turn, most_items = chooser.limits(items, len(shards), self._repeated_rows)
        if self._packed is None:
            max_bytes = min(room_bytes, _MAX_MESSAGE_BYTES)
            self._packed = self._pack(min(room_items, most_items), max_bytes)
        batch, count, _ = self._packed
        if len(batch) > max(room_bytes, self._connections.channel.free_bytes):
            # A single item can be that large: ask again, for its true size.
            if type(state) is s.Granted:
                self._enter(s.IDLE)
            return True
        ends_turn = count >= left_of_turn or isinstance(self._source, PackedItems)
        closes = ends_turn or (self._is_source_complete and count == items)
        if not self._send(self._packed, closes, only_if_room):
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
        return min(2 * held_bytes, self._fitting_bytes, self._connections.max_message_bytes // 4)

    def _credit_for(self, held_bytes: int) -> int:
        """The shard's credit if that covers what there is to send, or else 0."""
        credit = 0 if self._asks_first else self._connections.credit_bytes(self._chooser.shard)
        if credit > self._fitting_bytes and self._connections.is_link_slow():
            credit = self._fitting_bytes
        return credit * (credit >= (held_bytes if self._packed is None else len(self._packed[0])))

    def _reserve(self, size: int, waits: bool, only_if_room: bool) -> None:
        shard, rebate, self._rebate = self._chooser.shard, self._rebate, 0.0
        # That shard's answer is awaited, or shards with room could pass the writer round for ever.
        waits, self._is_invited = waits and not self._is_invited, False
        lane = self._lane(shard)[0]
        request = m.Reserve(self._table.name, lane, size, self._origin, waits, only_if_room, rebate)
        self._enter(s.Reserving(self._connections.post(shard, request), size, waits, rebate))
        if waits and self._chooser.reason == Reason.FULL:
            # A sampler may make room on any shard, and items that wait meanwhile grow stale.
            for other in self._open_shards()[:SHARDS_TRIED]:
                watch = self._watches.get(other)
                if other != shard and (watch is None or watch.answer is not None):
                    lane = self._lane(other)[0]
                    room = m.Reserve(self._table.name, lane, 0, self._origin, is_watch=True)
                    self._watches[other] = self._connections.post(other, room)

    def _give_back(self, shard: int, size: int) -> None:
        """Room that no write follows would keep other writers out until it expires."""
        if size > m.FREE_MESSAGE_BYTES and shard in self._connections.reachable:
            request = m.Reserve(self._table.name, self._lane(shard)[0], 0, waits=False)
            self._connections.post(shard, request)

    def _has_room_elsewhere(self, state: s.Asking) -> bool:
        is_waiting = isinstance(state, s.Reserving) and state.waits
        for shard, watch in self._watches.items() if is_waiting else ():
            if type(watch.answer) is m.Grant:
                del self._watches[shard]
                self._forget_packed()
                self._chooser.turn_to(shard)
                self._is_invited = True
                return True
        return False

    def _pack(self, max_items: int, max_bytes: int) -> Packed:
        status = self._connections.statuses[self._table.name].get(self._chooser.shard)
        items = self._block_items or self._items_in_block()
        block_bytes = _FIRST_BLOCK_BYTES if status is None else status.block_bytes
        return self._source.pack(max_items, max_bytes, items, block_bytes)

    def _items_in_block(self) -> int:
        return block_items(self._table.settings, self._connections.config.shards, self._streams)

    def _forget_packed(self) -> None:
        """The shard does not hold what was last packed, so the next batch must stand alone."""
        self._source.forget_blocks()
        self._packed = None

    def _lane(self, shard: int) -> tuple[int, int]:
        if shard not in self._lanes:
            self._lanes[shard] = (self._table.new_key(), 0)
        return self._lanes[shard]

    def _send(self, packed: Packed, closes: bool, only_if_room: bool) -> bool:
        batch, count, provenance = packed
        shard, epoch = self._chooser.shard, self._connections.config.epoch
        lane, last_number = self._lanes.get(shard) or self._lane(shard)
        write = WriteInFlight(shard, lane, last_number + 1, count, closes, epoch)
        if self._before_write is not None and not self._before_write(write):
            return False
        source = self._source
        skip, version = (
            (source.delivered, source.highest_version)
            if isinstance(source, PackedItems)
            else (0, None)
        )
        # By position, which is faster.
        request = m.Write(
            self._table.name, self._layout.fingerprint, lane, write.number, self._origin,
            skip, count, closes, only_if_room, epoch, provenance, version,
        )  # fmt: skip
        request.is_unhurried = self._connections.is_in_background and len(batch) < _UNHURRIED_BYTES
        self._lanes[shard], self._packed, self._sent_bytes = (lane, write.number), None, len(batch)
        is_reserved = type(self._state) is s.Granted
        self._enter(s.InDoubt(write))
        self._enter(s.Writing(self._table.post_write(shard, request, batch, is_reserved), write))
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
        self._enter(s.Borrowing(self._connections.post(lender, m.Borrow(self._table.name, amount))))
        return True

    def _resolve_doubt(self, state: s.InDoubt) -> bool:
        connections, write = self._connections, state.write
        keeper = keeper_of(connections, write.shard)
        if keeper in connections.reachable and connections.now() >= state.retry_at:
            call = connections.post(keeper, m.Recall(write.lane, write.number))
            self._enter(s.Recalling(call, write))
            return True
        if isinstance(self._source, PackedItems) or not set(self._open_shards()) - {keeper}:
            return False
        self._forget_packed()
        batch = PackedItems(*self._pack(write.items, m.NO_LIMIT))
        self._forget_packed()
        outbox = Outbox(
            self._table, self._layout, batch,
            origin=self._origin, pinned=self._pinned, in_doubt=state,
            before_write=self._before_write,
        )  # fmt: skip
        outbox._storage_problems = self._storage_problems
        self._set_aside.append(outbox)
        self._source.acknowledge(batch.count)
        # A later write in this lane would replace the receipt that the other outbox needs.
        self._lanes = {shard: each for shard, each in self._lanes.items() if each[0] != write.lane}
        self._enter(s.IDLE)
        return True

    # --- Answers. Each method returns the next state. ---

    def _after_answer(self, state: s.Asking) -> s.State:
        call, answer = state.call, state.call.answer
        if isinstance(state, (s.Writing, s.Recalling)):
            if type(answer) is m.Written:
                return self._after_written(state, answer)
            if type(answer) is m.Refused:
                # The shard could not log the write or its receipt, so a restart may undo either.
                self._note_refusal(call.shard, answer.reason, has_waited=False)
                return self._in_doubt_for_a_while(state.write)
        elif type(answer) is m.Grant and isinstance(state, s.Reserving):
            self._asks_first = state.waits
            return s.Granted(answer.items, state.bytes)
        elif type(answer) is m.Lent:
            self._rebate = answer.amount
            return s.IDLE
        elif type(answer) is m.Refused:
            waits = isinstance(state, s.Reserving) and state.waits
            self._note_refusal(call.shard, answer.reason, waits)
            if waits:
                self._borrow_attempts = 0
            return s.IDLE
        self._forget_packed()
        error = call.error()
        return self._after_loss(state) if error is None else self._after_error(state, error)

    def _after_written(self, state: s.Writing | s.Recalling, answer: m.Written) -> s.State:
        write, shard, is_recalled = state.write, state.call.shard, type(state) is s.Recalling
        if is_recalled and not answer.count and may_be_new(self._connections, shard, write.epoch):
            return s.InDoubt(replace(write, shard=0))
        if write.closes or answer.count < write.items or is_recalled:
            self._forget_packed()
        if not is_recalled and self._sent_bytes > m.FREE_MESSAGE_BYTES:
            seconds = self._connections.now() - state.call.posted_at
            fitting = int(self._sent_bytes * _WRITE_SECONDS / max(seconds, 1e-6))
            self._fitting_bytes = min(max(fitting, _MIN_MESSAGE_BYTES), _MAX_MESSAGE_BYTES)
        if answer.count:
            self._chooser.note_taken(shard, answer.count)
            self._borrow_attempts = self._internal_errors = 0
            if self._storage_problems or self._watches:
                self._storage_problems.pop(shard, None)
                self._watches.clear()
        if answer.count < write.items and not is_recalled:
            self._note_refusal(shard, answer.reason, has_waited=False)
        elif not (is_recalled or write.closes or self._set_aside):
            connections = self._connections
            if connections.config.shards == 1 and write.epoch == connections.config.epoch:
                self._steady_among = connections.reachable if 0 in connections.reachable else None
        # Last, since after an exception above the answer is handled again.
        self._source.acknowledge(answer.count)
        self.dropped_for_lag += answer.dropped_for_lag
        return s.IDLE

    def _after_error(self, state: s.Asking, error: Error) -> s.State:
        if state.call.answer.kind != FailureKind.INTERNAL:
            return s.Failed(error, None)
        # The shard's own mistake may have come after it stored the items, and may not recur.
        self._chooser.note_refusal(state.call.shard, Reason.UNKNOWN, False)
        self._internal_errors += 1
        following: s.Idle | s.InDoubt = s.IDLE
        if isinstance(state, s.Writing):
            following = s.InDoubt(state.write)
        elif isinstance(state, s.Recalling):
            following = self._in_doubt_for_a_while(state.write)
        is_persistent = self._internal_errors >= MAX_INTERNAL_ERRORS
        return s.Failed(error, following) if is_persistent else following

    def _after_loss(self, state: s.Asking) -> s.State:
        connections, call = self._connections, state.call
        connections.withdraw(call)
        # Shards fail together when they share a node. Finding out one by one would add up.
        for shard in self._chooser.open_shards():
            connections.post(shard, m.GetStatus(self._table.name))
        if isinstance(state, s.Recalling) or (isinstance(state, s.Writing) and call.was_sent):
            return s.InDoubt(state.write)
        if isinstance(state, s.Reserving) and not call.was_sent:
            self._rebate += state.rebate
        return s.IDLE

    def _in_doubt_for_a_while(self, write: WriteInFlight) -> s.InDoubt:
        return s.InDoubt(write, self._connections.now() + _RECALL_SECONDS)

    def _note_refusal(self, shard: int, text: str, has_waited: bool) -> None:
        reason, details = reasons.parse(text)
        if reason is Reason.STORAGE:
            self._storage_problems[shard] = details
        if reason is Reason.SCHEMA:
            self._connections.post(shard, self._table.proposal(self._layout.schema))
        elif reason not in _RESEND_REASONS:
            self._asks_first = True
            # These two are answered at once, even to a request that would wait.
            is_immediate = reason in (Reason.LEAVING, Reason.STORAGE)
            self._chooser.note_refusal(shard, reason, has_waited and not is_immediate)
