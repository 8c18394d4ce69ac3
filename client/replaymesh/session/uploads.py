"""Sends requests about items to the shards that have them, and counts those that took effect."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping

from msgspec.structs import replace

from replaymesh.protocol import messages as m
from replaymesh.protocol import reasons
from replaymesh.protocol.calls import Call, Wait
from replaymesh.protocol.holdups import describe_storage_problem
from replaymesh.protocol.reasons import Reason
from replaymesh.protocol.shortage import cure
from replaymesh.session.session import EXCHANGE_GRACE_SECONDS
from replaymesh.session.table_handle import TableHandle

#: A request that is answered with Written, and its payload. It is given its lane and number here.
Piece = tuple[m.Overwrite | m.Advance | m.Acknowledge | m.Lease | m.Delete, m.Payload]
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 0.5


def piece_bytes(table: TableHandle) -> int:
    """What a piece of several items may take."""
    return min(8 << 20, table.session.max_message_bytes // 4)


def upload(
    table: TableHandle,
    pieces: Mapping[int, Iterable[Piece]],
    wait: Wait,
    of_all: Callable[[int], str],
) -> tuple[int, set[str]]:
    """Returns the count, and the answers' reasons. It needs the session's lock.

    `of_all` says, in a timeout, what has become of so many items.
    """
    session = table.session
    uploads = [_Upload(table, shard, iter(each)) for shard, each in pieces.items()]

    def advance() -> bool:
        table.holdings.advance()  # a lease that was lost on its way must come first
        return all([each.advance() for each in uploads])  # noqa: C419 - each must advance

    def why() -> str:
        lacking = [each for each in uploads if each.piece is not None]
        refusal = next(filter(None, [each.describe_refusal() for each in lacking]), None)
        cause = refusal or session.describe_trouble([each.shard for each in lacking])
        return f"{cause}. At least {of_all(sum(each.count for each in uploads))}"

    try:
        session.wait(advance, wait, EXCHANGE_GRACE_SECONDS, why)
    finally:
        for each in uploads:
            table.idle_lanes[each.shard].append((each.lane, each.number))
    return sum(each.count for each in uploads), {r for each in uploads for r in each.reasons}


class _Upload:
    """One shard's pieces, one at a time and in order."""

    def __init__(self, table: TableHandle, shard: int, pieces: Iterator[Piece]) -> None:
        self.shard, self.count = shard, 0
        self.reasons: set[str] = set()
        # A shard keeps a receipt for each lane, so they are used again.
        idle = table.idle_lanes[shard]
        self.lane, self.number = idle.pop() if idle else (table.new_key(), 0)
        self._table, self._session, self._pieces = table, table.session, pieces
        #: None once all have been answered.
        self.piece = self._take_piece()
        self._next_piece: Piece | None = None
        self._call: Call | None = None
        # A lease that is lost is repeated, and would then undo a call that had overtaken it. That
        # cannot happen to items which have left, or are at another stage.
        request = self.piece[0] if self.piece else None
        may_be_undone = type(request) is m.Lease or (
            type(request) is m.Acknowledge and table.settings.max_times_sampled != 1
        )
        self._is_taking = table.holdings.watch_taking(shard) if may_be_undone else bool
        self._refusal, self._pause, self._retry_at = "", _FIRST_PAUSE_SECONDS, 0.0

    def _take_piece(self) -> Piece | None:
        if (piece := next(self._pieces, None)) is None:
            return None
        if isinstance(piece[0], m.Overwrite):
            return replace(piece[0], lane=self._table.new_key()), piece[1]
        self.number += 1
        return replace(piece[0], lane=self.lane, number=self.number), piece[1]

    def advance(self) -> bool:
        """Returns whether it is done. The items of a shard that has been removed have new ids."""
        session = self._session
        while self.piece is not None and self.shard < len(session.config.endpoints):
            call, (request, payload) = self._call, self.piece
            if call is not None and call.answer is None:
                return False
            answer = call.answer if call is not None and call.succeeded() else None
            if isinstance(answer, m.Written):
                self.count += answer.count
                self.reasons.add(answer.reason)
                self.piece, self._next_piece = self._next_piece, None
                self._call, self._refusal, self._pause = None, "", _FIRST_PAUSE_SECONDS
            elif isinstance(answer, m.Refused):
                self._call, self._refusal = None, answer.reason
                self._retry_at = session.now() + self._pause
                self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
            elif (
                self.shard not in session.reachable
                or session.now() < self._retry_at
                or self._is_taking()
            ):
                return False
            elif isinstance(request, m.Acknowledge | m.Lease | m.Delete):  # ids need no room
                self._call = session.post(self.shard, request, payload)
                self._next_piece = self._next_piece or self._take_piece()
            elif (is_reserved := isinstance(answer, m.Grant)) or self._has_room(len(payload)):
                self._call = session.post_upload(self.shard, request, payload, is_reserved)
                self._next_piece = self._next_piece or self._take_piece()
            else:
                self._call = session.post(self.shard, _reservation(request, len(payload)))
        return True

    def _has_room(self, size: int) -> bool:
        session = self._session
        if size <= session.channel.free_bytes:
            return True
        return not self._refusal and size <= session.credit_bytes(self.shard)

    def describe_refusal(self) -> str | None:
        table, (reason, details) = self._table, reasons.parse(self._refusal)
        if not reason or self.shard not in self._session.reachable:
            return None
        if reason is Reason.STORAGE:
            return describe_storage_problem(self.shard, details)
        if reason is not Reason.MEMORY:
            return f"shard {self.shard} has no room for more writes on their way"
        return (
            f"table {table.name!r} has filled the memory of shard {self.shard}, and whenFull: block"
            " waits for its later stages or a sampler to make room;"
            f" {cure(table.settings, self._session.statuses[table.name].values())}"
        )


def _reservation(request: m.Overwrite | m.Advance, size: int) -> m.Reserve:
    if isinstance(request, m.Advance):
        return m.Reserve(request.table, request.lane, size, stage=request.stage)
    return m.Reserve(None, request.lane, size, is_logged=False)
