"""What comes into a shard: room is reserved for it, and each write is stored at most once."""

from __future__ import annotations

from replaymesh.engine import journal as j
from replaymesh.engine.part import TablePart
from replaymesh.engine.state import ShardState
from replaymesh.engine.topics import Topic
from replaymesh.model.errors import InvalidInput
from replaymesh.protocol import messages as m

#: A writer that has been silent this long has its blocks closed, and its reserved room withdrawn.
_OPEN_BLOCK_SECONDS = 30.0
_GRANT_SECONDS = 10.0


class Intake:
    """Large messages share one pool: many writers' private limits would add up to too much."""

    def __init__(self, state: ShardState) -> None:
        self._state = state
        #: By lane: the bytes reserved, and until when.
        self._grants: dict[int, tuple[int, float]] = {}
        self._granted_bytes = 0

    # --- Room ---

    def prepare(self, part: TablePart | None, request: m.Reserve) -> None:
        """Call once for each Reserve, before any number of `try_to_reserve`."""
        limit = self._state.budget.transit_bytes
        if request.bytes > limit:
            raise InvalidInput(
                f"a message of {request.bytes} bytes is above the limit of {limit},"
                " which follows from a shard's memory"
            )
        self._withdraw_grant(request.lane)
        if part is not None:
            part.ledger.debt -= request.rebate

    def try_to_reserve(
        self, part: TablePart | None, request: m.Reserve, now: float
    ) -> m.Grant | m.Refused:
        items, reason = self._room(part, request.bytes, request.origin, request.spills)
        if items == 0:
            return m.Refused(reason)
        if request.bytes > m.FREE_MESSAGE_BYTES:
            self._withdraw_grant(request.lane)
            if self._granted_bytes + request.bytes > self._state.budget.transit_bytes:
                return m.Refused("busy")
            self._grants[request.lane] = (request.bytes, now + _GRANT_SECONDS)
            self._granted_bytes += request.bytes
        return m.Grant(items)

    def _withdraw_grant(self, lane: int) -> None:
        self._granted_bytes -= self._grants.pop(lane, (0, 0.0))[0]

    def _room(
        self, part: TablePart | None, size_bytes: int, origin: m.Origin, spills: bool
    ) -> tuple[int, str]:
        if problem := self._storage_problem():
            return 0, problem
        return (1, "") if part is None else part.room_for(size_bytes, origin, spills)

    def _storage_problem(self) -> str | None:
        journal = self._state.journal
        return f"storage: {journal.problem}" if journal is not None and journal.problem else None

    def expire(self, now: float) -> None:
        for lane in [lane for lane, (_, until) in self._grants.items() if until < now]:
            self._withdraw_grant(lane)
        silent_since = now - _OPEN_BLOCK_SECONDS
        for part in self._state.parts.values():
            for lane in [lane for lane, at in part.open_lanes.items() if at < silent_since]:
                del part.open_lanes[lane]
                part.store.close_lane(lane)
                part.measure()

    # --- Writes ---

    def write(self, part: TablePart, write: m.Write, batch: m.Payload, now: float) -> m.Written:
        if earlier := self._state.receipts.earlier_answer(write.lane, write.number):
            return earlier
        self._withdraw_grant(write.lane)
        if part.layout is None:
            return self._turn_away(write, "schema")
        part.require_schema(write.schema)
        if write.origin == "move" and write.epoch > self._state.config.epoch:
            return self._turn_away(write, "epoch")
        room, reason = self._room(part, len(batch), write.origin, write.spills)
        if room == 0:
            return self._turn_away(write, reason)
        most = min(room, write.count)
        count = part.store.insert(batch, write.lane, write.skip, most, write.closes, now)
        if count is None:
            return self._turn_away(write, "closed")
        answer = m.Written(count, reason)
        self._account_for(part, write, batch, answer, now)
        return answer

    def _account_for(
        self, part: TablePart, write: m.Write, batch: m.Payload, answer: m.Written, now: float
    ) -> None:
        state, lane, count = self._state, write.lane, answer.count
        if write.closes:
            part.open_lanes.pop(lane, None)
        else:
            part.open_lanes[lane] = now
        part.measure()
        part.count_arrivals(count, write.origin)
        if part.bytes > part.allowance:
            part.store.shrink_to(part.allowance, part.settings.when_full == "evict")
            part.measure()
        if len(state.parts) > 1:
            state.share_memory()
        state.receipts.note_write(lane, write.number, answer)
        if state.journal is not None:
            head = (part.name, lane, write.number, count, write.origin, write.skip, write.closes)
            state.journal.append(j.Wrote(*head, *part.store.take_changes()), batch)

    def recall(self, request: m.Recall) -> m.Written:
        earlier = self._state.receipts.earlier_answer(request.lane, request.number)
        return earlier or self._turn_away(request, "recalled")

    def _turn_away(self, request: m.Write | m.Recall, reason: str) -> m.Written:
        """The items will be sent again, so a late copy of this write must not be stored."""
        answer = m.Written(0, reason)
        self._withdraw_grant(request.lane)
        self._state.receipts.note_write(request.lane, request.number, answer)
        if not self._storage_problem():
            self._state.log(j.Wrote("", request.lane, request.number))
        return answer

    def publish(self, request: m.Publish, value: m.Payload) -> m.Done | m.Refused:
        self._withdraw_grant(request.lane)
        if problem := self._storage_problem():
            return m.Refused(problem)
        topic = Topic(request.stamp, request.version, request.highest_version, value)
        self._state.publish(request.topic, topic)
        # A leaving shard serves the value to its readers, but may be gone before it passes it on.
        return m.Refused("leaving") if self._state.is_leaving() else m.Done()
