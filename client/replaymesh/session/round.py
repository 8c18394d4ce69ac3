"""One round of draws: what the shards were asked for, what they answered, and how to undo it."""

from __future__ import annotations

import dataclasses
import math

from msgspec import Struct, field

from replaymesh.model import _store
from replaymesh.model.layout import Projection
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Call
from replaymesh.session.arrival_order import Arrivals
from replaymesh.session.leases import Taken
from replaymesh.session.parts import Parts, rows_in
from replaymesh.session.session import Session

#: A batch that is not yet decoded, with the table's size, what `put_back` needs, and the
#: shards that it has left out.
Drawn = tuple[Projection, _store.BatchJob, int, "Taken | Round | None", tuple[int, ...]]


class Round(Struct, eq=False):
    projection: Projection
    batches: int
    #: Those that were asked for rows come first.
    calls: list[Call]
    #: For each of those: its part of the total mass.
    shares: list[float]
    #: For each row: which of those it comes from. Empty if there is only one.
    owners: bytes
    #: By shard, as last heard.
    sizes: dict[int, int]
    members: int
    seed: int = 0
    #: Shards' assumed masses, and how far one may be off before the round is undone.
    watched: dict[int, float] = field(default_factory=dict)
    mass_slack: float = math.inf
    #: If they were not fresh: the masses by which it was split, which the answers must confirm.
    old_masses: dict[int, float] | None = None
    #: Known once the shards have answered.
    table_size: int = 0
    taken: Taken | None = None
    missing_shards: tuple[int, ...] = ()
    #: Set if a shard has sent, or is likely to send, only some of its rows at first.
    parts: Parts | None = None
    #: Whether the user's own lease will take over from the round's, which is then not committed.
    is_for_user: bool = False
    #: For `fifo` on several shards: those of the items that each is asked for.
    arrivals: Arrivals = field(default_factory=dict)

    def is_cut(self) -> bool:
        for call in self.calls:  # noqa: SIM110 - a generator costs time for each batch
            if type(call.answer) is m.Drawn and call.answer.count:
                return True
        return False

    def lacks_parts(self) -> bool:
        return self.is_cut() if self.parts is None else self.parts.advance()

    def drawn(self, job: _store.BatchJob) -> Drawn:
        held = self if self.is_for_user else self.taken
        return self.projection, job, self.table_size, held, self.missing_shards

    def refund_charge(self, session: Session, undelivered_rows: int) -> None:
        for call in self.calls:
            if isinstance(call.request, m.Draw) and call.request.charge:
                charge = min(call.request.charge, undelivered_rows)
                session.post(call.shard, m.Refund(call.request.table, 0, charge, 0))

    def undo(self, session: Session, batches_used: int = 0) -> None:
        """Give back what the round took, now or when its answers come."""
        unused = self.batches - batches_used
        unused_owners = self.owners[len(self.owners) // self.batches * batches_used :]

        def refund(call: Call) -> None:
            draw: m.Draw = call.request  # type: ignore[assignment]
            if type(call.answer) is m.Drawn:
                # Once a batch has been used all parts are there, and the first stands for them.
                if not batches_used:
                    count = rows_in(call) if draw.stage is None else 0
                elif self.owners:
                    count = unused_owners.count(self.calls.index(call))
                else:
                    count = draw.count // self.batches * unused
                charge = draw.charge // self.batches * unused
                session.post(call.shard, m.Refund(draw.table, count, charge, draw.lease))

        calls = self.calls
        if self.parts is not None:
            self.parts.stop()
            calls = calls if batches_used else calls + self.parts.later_calls()
        for call in calls:
            session.when_ended(call, refund)
        session.schedule(_Unanswered(calls))


@dataclasses.dataclass(eq=False)
class _Unanswered:
    """Keeps the session going until these calls have ended, so that their refunds are sent."""

    calls: list[Call]

    def advance(self) -> bool:
        return any(call.answer is None for call in self.calls)
