"""The states of an outbox, and the transitions between them."""

from __future__ import annotations

from msgspec import Struct

from replaymesh.model.errors import Error
from replaymesh.protocol.calls import Call


class WriteInFlight(Struct, frozen=True):
    shard: int
    lane: int
    number: int
    items: int
    closes: bool = True
    #: Of the config under which it was sent, if that is known.
    epoch: int | None = None


class Idle(Struct):
    """No call is under way, and every write is accounted for."""


class Borrowing(Struct):
    """Another shard has been asked to take over replay debt of a pinned writer's shard."""

    call: Call


class Reserving(Struct):
    """The chosen shard has been asked for room."""

    call: Call
    bytes: int
    #: Whether the shard holds the request until it has room.
    waits: bool
    rebate: float


class Granted(Struct):
    """The chosen shard has made room for this much."""

    items: int
    bytes: int


class Writing(Struct):
    call: Call
    write: WriteInFlight


class InDoubt(Struct):
    """The write may have been stored, so its items go nowhere else until its shard has said."""

    write: WriteInFlight
    #: If the shard answered but could not say, it is not asked again before this time.
    retry_at: float = 0.0


class Recalling(Struct):
    """The shard has been asked what became of a write in doubt."""

    call: Call
    write: WriteInFlight


class Failed(Struct):
    """A shard has answered with an error. The items are still held."""

    error: Error
    #: Where `Outbox.resume` goes on. None if the same request would always fail.
    resumes_as: Idle | InDoubt | None


Asking = Borrowing | Reserving | Writing | Recalling
State = Idle | Granted | InDoubt | Failed | Asking

IDLE = Idle()

#: A write is in doubt from just before it is posted, so that no exception can leave it forgotten.
TRANSITIONS: dict[type[State], dict[type[State], str]] = {
    Idle: {
        Borrowing: "a pinned writer is held back by its shard's replay ratio",
        Reserving: "the write is larger than the credit, or the last one was refused",
        InDoubt: "a write that needs no reservation is about to be posted",
        Failed: "the table has been removed",
    },
    Borrowing: {
        Idle: "answered or lost",
        Failed: "an error",
    },
    Reserving: {
        Granted: "the shard has room",
        Idle: "refused or lost, or another shard has room first",
        Failed: "an error",
    },
    Granted: {
        InDoubt: "the write is about to be posted",
        Idle: "the shard has gone, or one item is larger than the grant",
        Failed: "the table has been removed",
    },
    Writing: {
        Idle: "the shard has said how many items it took, or the call was never sent",
        InDoubt: "lost, or the shard cannot say whether the write will last",
        Failed: "an error",
    },
    InDoubt: {
        Writing: "the write has been posted",
        Recalling: "the shard can be asked",
        Idle: "it cannot, and the write is set aside so that later items go to other shards",
    },
    Recalling: {
        Idle: "the shard has said how many items it took",
        InDoubt: "lost, or the shard cannot say, or shard 0 must be asked too",
        Failed: "an error",
    },
    Failed: {
        Idle: "resumed",
        InDoubt: "resumed, with a write in doubt",
    },
}
