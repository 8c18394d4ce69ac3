"""What clients and shards say to each other. Bulk data travels beside a message, as its payload.

A message is encoded as an array: its tag, then its fields in order. So a later release may add
fields with defaults at the end, and new tags, and nothing else. No request holds a list or a map,
whose claimed length could make a decoder allocate.
"""

from __future__ import annotations

from typing import Annotated, Literal

import msgspec

from replaymesh.model.budget import NO_LIMIT as NO_LIMIT
from replaymesh.model.report import ShardReport, StageReport
from replaymesh.model.settings.table import MAX_STAGES

Payload = bytes | memoryview
Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
MAX_VERSION = 2**62
Version = Annotated[int, msgspec.Meta(ge=-MAX_VERSION, le=MAX_VERSION)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e300)]
#: How many stages an item has finished.
Stage = Annotated[int, msgspec.Meta(ge=0, le=MAX_STAGES)]
TopicName = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]

#: Who writes: an actor; `load`, which adds no debt; a shard that is handing items over; or a
#: learner that gives back items which it has used up.
Origin = Literal["writer", "load", "move", "return"]

MAX_ROWS = 2**24
#: A larger message needs a Reserve first, or Credit.
FREE_MESSAGE_BYTES = 16 << 10
#: For 1 MiB of values, with what describes their items.
MAX_CREDIT_BYTES = 5 << 18
CREDIT_SECONDS = 60.0
#: A request that waits on the shard is answered after this long, so silence always means trouble.
PARK_SECONDS = 0.5
#: A payload of this size or more is announced, since on a slow link it takes a while to arrive.
ANNOUNCED_BYTES = 64 << 10
#: In place of a call's number: this message is not answered, or answers nothing.
NOTICE = 0
#: Rises when a release adds requests. Revision 1 has tags 7, 8, 9 and 32 to 44.
REVISION = 1


class _Message(msgspec.Struct, array_like=True, gc=False):
    pass


# --- About the shard ---


class Hello(_Message, tag=1):
    """Answered with Welcome."""


class Configure(_Message, tag=2):
    """Offer a BufferConfig, which is taken if its epoch is higher. Answered with Report."""

    config: str
    #: Compare-and-set: unless the shard has this epoch, or this very config, the answer is Refused.
    replaces: Count | None = None


class Inspect(_Message, tag=3):
    """Answered with Report."""


class Survey(_Message, tag=4):
    """Ask one shard about all. The payload of the answer is JSON: a ShardReport or null each."""


class Summarize(_Message, tag=5):
    """Answered with Summary."""


class Retire(_Message, tag=6):
    """From a drained shard to shard 0, which takes over its receipts and counters: the payload."""

    #: Makes a repeat count once.
    key: Count


# --- Slow links and relays ---


class Announce(_Message, tag=7):
    """A notice: the next request, for this shard and lane, is large. Asks for Progress notices."""

    shard: Count
    lane: Count


class Forward(_Message, tag=8):
    """From a client to whichever shard it has reached: a request for `shard`, still encoded.

    The payload is the request's. If the receiver is another shard, the answer is Enclosed.
    """

    shard: Count
    request: bytes


class Forwarded(_Message, tag=9):
    """From a relay, with a client's rights. Answered with Enclosed."""

    #: Tells the relay's clients apart.
    client: Count
    #: The relay has room for this much of the reply's payload.
    first_bytes: Count
    request: bytes


class Rest(_Message, tag=34):
    """From a relay: more of the payload of the reply to `call`. Answered with Piece, or Refused."""

    call: Count
    offset: Count
    max_bytes: Count


# --- Writing ---


class ProposeSchema(_Message, tag=10):
    """Ask for a table's schema, proposing one in case it has none. Answered with SchemaIs."""

    table: str
    schema: str | None = None
    #: Of a config that had the table which is meant, or 0.
    epoch: Count = 0


class Reserve(_Message, tag=11):
    """Ask for room for a Write, or with no table for another. Answered with Grant or Refused.

    One for no bytes that does not wait gives back the room that its lane has, or waits for.
    """

    table: str | None
    lane: Count
    bytes: Count
    origin: Origin = "writer"
    waits: bool = True
    only_if_room: bool = False
    #: Debt that another shard has taken over: see Borrow.
    rebate: Amount = 0.0
    #: If not, the request need not wait for storage that has a problem.
    is_logged: bool = True
    #: For an Advance from this stage. It never waits.
    stage: Stage | None = None
    #: Whether its writer also waits at another shard, and is counted there.
    is_watch: bool = False


class Credit(_Message, tag=44):
    """Ask for standing room for this connection, for CREDIT_SECONDS. Answered with Credited.

    One Write, Advance or Overwrite of up to that size may then be under way with no Reserve.
    """

    #: What the client needs, and what it takes if the shard has plenty.
    bytes: Count
    most_bytes: Count


class Write(_Message, tag=12):
    """The payload is a write batch. Answered with Written, the same for each repeat."""

    table: str
    schema: Count
    lane: Count
    number: Count
    origin: Origin
    #: Which of the write batch's items to store: at most `count`, after the first `skip`.
    skip: Count
    count: Count
    #: Whether the writer will not continue its blocks.
    closes: bool
    #: Whether another shard has room, so that this one should take only what fits without evicting.
    only_if_room: bool
    epoch: Count
    #: What the write batch lacks: its steps' streams and places, and its items' times of arrival.
    provenance: bytes = b""
    #: For loaded or moved items: a policy version that is known to have existed.
    highest_version: Version | None = None
    #: Priority updates, applied first.
    updates: bytes = b""
    #: Whether it is small, and none of the user's threads waits for the answer.
    is_unhurried: bool = False


class Recall(_Message, tag=13):
    """What became of a Write? One that has not arrived never counts now. Answered with Written."""

    lane: Count
    number: Count


class Borrow(_Message, tag=14):
    """Ask a shard to take over some of another's replay debt. Answered with Lent."""

    table: str
    amount: Amount


class Overwrite(_Message, tag=35):
    """The payload is new values of mutable fields. Answered with Written: how many were there."""

    table: str
    schema: Count
    #: New for each request, and the same in its repeats, which count once.
    lane: Count


# --- Reading ---


class GetStatus(_Message, tag=20):
    """Ask for a table's status, which with `unless_changes` waits until it differs."""

    table: str
    unless_changes: Count | None = None
    lacks_items: bool = False
    #: The payload of the answer is the arrivals of the first so many items that `stage` would give.
    arrivals: Count = 0
    #: The stage that the client claims from, if it does not sample.
    stage: Stage | None = None


class Draw(_Message, tag=21):
    """The payload is priority updates, applied first. Answered with Drawn or Refused."""

    table: str
    schema: Count
    count: Annotated[int, msgspec.Meta(ge=0, le=MAX_ROWS)]
    seed: Count
    columns: bytes
    #: The mass by which the learner split its batch, or 0 for no check.
    assumed_mass: Amount
    #: Rows to take off this shard's replay debt, wherever they come from.
    charge: Count
    #: The most that the whole buffer is known to have held, since this shard's `clears`-th clear.
    proven_size: Count
    clears: Count
    lease: Count
    #: Up to this size, the excerpt has all of its items' values, so that they can be given back.
    whole_bytes: Count = 0
    #: Whether the excerpt's rows may lack the cells that `columns` do not show.
    narrows: bool = False
    #: Whether the answer may have only the first rows, if all would make a large message.
    in_parts: bool = False
    #: The ids that the batch's earlier parts have, for a table that must not give them again.
    excluded: bytes = b""
    #: To claim up to `count` items at this stage. The answer then says how many it has.
    stage: Stage | None = None
    #: A Write's lane, number and count. Unless all of its items are stored, the draw is refused.
    follows: tuple[Count, Count, Count] | None = None


class Commit(_Message, tag=22):
    """Count a lease's items as delivered. Answered with Done, or Refused if it has expired."""

    table: str
    lease: Count


class Renew(_Message, tag=33):
    """Start a lease's time again, as its rows are still on their way. Answered with Done."""

    table: str
    lease: Count


class Refund(_Message, tag=23):
    """Undo a Draw whose rows nobody will see."""

    table: str
    count: Count
    charge: Count
    lease: Count


class Uncount(_Message, tag=29):
    """Undo a delivery. The payload is ids. Answered with Written, for how many were there."""

    table: str
    #: Makes a repeat count once.
    key: Count


class Update(_Message, tag=24):
    """The payload is priority updates."""

    table: str


class Get(_Message, tag=25):
    """The payload is ids. Answered with an excerpt, or Missing. Drawn says that it is a part."""

    table: str
    schema: Count
    columns: bytes
    #: Both as in Draw.
    narrows: bool = False
    in_parts: bool = False


class Scan(_Message, tag=26):
    """The oldest items with ages in [begin, end): an excerpt, or with no `columns` a write batch.

    Answered with Scanned. An `end` of 0 stands for the items that exist now. Ages are arrivals,
    or ids on a shard of release 0.1.0, which ignores the fields after `count`.
    """

    table: str
    schema: Count
    columns: bytes | None
    begin: Count
    end: Count
    count: Annotated[int, msgspec.Meta(ge=1, le=MAX_ROWS)]
    #: For a write batch: ranges of stream places, to go through those instead of going by age.
    streams: bytes = b""
    #: Whether to count the items in [begin, end).
    counts: bool = False
    #: As in Draw.
    narrows: bool = False


class CountSteps(_Message, tag=36):
    """The payload is ids. That of the answer is a u32 for each, which is 0 if it has left."""

    table: str


class Delete(_Message, tag=27):
    """The payload is ids. Answered with Written, for how many were there."""

    table: str
    #: As in a Write, so that a repeat gets the same answer. Release 0.1.0 numbers none.
    lane: Count = 0
    number: Count = 0


class Clear(_Message, tag=28):
    table: str
    #: It counts only if the shard has been cleared this often, so that a late repeat does nothing.
    clears: Count | None = None


# --- Stages and leases ---


class Lease(_Message, tag=37):
    """Set when items' leases end. The payload is ids. Answered with Written, for how many."""

    table: str
    #: Where they must be. None is for whatever leases they have, whoever holds them.
    stage: Stage | None
    holder: Count
    #: From now. 0 gives them back.
    seconds: Amount
    #: Whether they have just been drawn, so that this takes over from the Draw's own lease.
    #: With 0 seconds it undoes that, and the attempt with it.
    is_new: bool = False
    #: As in a Write, so that a repeat gets the same answer. Those that are new have no number.
    lane: Count = 0
    number: Count = 0


class Advance(_Message, tag=38):
    """Finish a stage. The payload is `count` ids, and then a write batch of the stage's fields.

    Answered with Written, the same for each repeat, or Refused.
    """

    table: str
    lane: Count
    number: Count
    schema: Count
    stage: Stage
    count: Count


class Acknowledge(_Message, tag=39):
    """Count a delivery of finished items. The payload is ids. Answered like an Advance."""

    table: str
    lane: Count
    number: Count


# --- Topics ---


class Publish(_Message, tag=30):
    """The payload is the value. It replaces one with a lower stamp."""

    topic: TopicName
    stamp: Count
    version: Version
    highest_version: Version
    lane: Count = 0


class Fetch(_Message, tag=31):
    """Answered with TopicIs and, if the value is later than `after`, up to `max_bytes` of it."""

    topic: TopicName
    after: Count
    max_bytes: Count
    waits: bool = False
    #: To go on reading a value: its stamp, and how much has been read. If the shard no longer has
    #: it, the answer is the beginning of the latest.
    stamp: Count = 0
    offset: Count = 0


class Copy(_Message, tag=32):
    """A Publish whose value is to be fetched from the shard `source`, and answered like one.

    It is refused as `busy` while the value is on its way.
    """

    topic: TopicName
    stamp: Count
    bytes: Count
    source: Count


class HoldChunks(_Message, tag=40):
    """Ask for room for chunks of a value, or with no `bytes` give it up.

    Answered with Refused, or with Written for how many chunks the shard has.
    """

    topic: TopicName
    stamp: Count
    bytes: Count
    #: The latest stamp that the publisher knows of, which this shard may have missed.
    replaces: Count = 0
    #: Then the answer has a reason if the value would have to take the present one's room.
    only_checks: bool = False


class PutChunk(_Message, tag=41):
    """The payload is the chunk. Answered with Done or Refused."""

    topic: TopicName
    stamp: Count
    index: Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
    lane: Count
    #: Whether a leaving shard hands it over, for which no room is held.
    is_moved: bool = False


class PinChunks(_Message, tag=42):
    """Keep a value's chunks for a while. The payload of the answer is their u32 indices."""

    topic: TopicName
    stamp: Count
    reader: Count
    is_done: bool = False


class ReadChunk(_Message, tag=43):
    """Answered with Done and that range of the chunk, or Refused."""

    topic: TopicName
    stamp: Count
    index: Count
    offset: Count
    bytes: Count


Request = (
    Hello | Configure | Inspect | Survey | Summarize | Retire
    | Announce | Forward | Forwarded | Rest
    | ProposeSchema | Reserve | Credit | Write | Recall | Borrow | Overwrite | CountSteps
    | GetStatus | Draw | Commit | Renew | Refund | Uncount | Update | Get | Scan | Delete | Clear
    | Lease | Advance | Acknowledge | Publish | Fetch | Copy
    | HoldChunks | PutChunk | PinChunks | ReadChunk
)  # fmt: skip


#: Of all requests that any release answers, this has the smallest answer.
PING = Fetch("ping", NO_LIMIT, 0)


CAN_WAIT = frozenset((GetStatus, Reserve, Fetch, Copy, Forwarded))


def may_wait(request: Request) -> bool:
    """Whether the time until its answer may be a wait on the shard, and not the link's."""
    if type(request) is GetStatus:
        return request.unless_changes is not None
    if type(request) is Reserve or type(request) is Fetch:
        return request.waits
    return type(request) in CAN_WAIT


# --- Answers ---


class Done(_Message, tag=100):
    pass


class Failure(_Message, tag=101):
    """`elsewhere`: the request was meant for another shard. `unavailable`: try again later."""

    kind: Literal["input", "protocol", "token", "elsewhere", "unavailable", "internal"]
    message: str


class Refused(_Message, tag=102):
    """Not now. `reasons.parse` reads the reason."""

    reason: str


class Welcome(_Message, tag=103):
    ordinal: Count
    config: str
    max_message_bytes: Count


class Report(_Message, tag=104):
    report: ShardReport


class Summary(_Message, tag=105):
    schemas: dict[str, str]
    #: Each topic's stamp and size.
    topics: dict[str, tuple[int, int]]
    #: Of the config whose tables have those schemas.
    epoch: Count = 0


class SchemaIs(_Message, tag=106):
    schema: str | None


class Grant(_Message, tag=107):
    items: Count


class Credited(_Message, tag=117):
    bytes: Count


class Written(_Message, tag=108):
    count: Count
    #: Why the other items were not taken, as in Refused.
    reason: str = ""
    #: Of `count`, those that maxPolicyLag dropped on arrival.
    dropped_for_lag: Count = 0


class Lent(_Message, tag=109):
    amount: Amount


class Drawn(_Message, tag=113):
    """The payload is an excerpt."""

    #: Of the shard's items when these were drawn.
    mass: Amount
    #: For a whole excerpt: what it lacks of its items' provenance and states.
    sidecar: bytes = b""
    #: If it is only a part: its number of rows, and the ids for the next part's `excluded`.
    count: Count = 0
    ids: bytes = b""


class Missing(_Message, tag=110):
    position: Count


class Scanned(_Message, tag=111):
    count: Count
    #: The range of ages that is left.
    begin: Count
    end: Count
    provenance: bytes = b""
    #: What is left of the Scan's `streams`, if it went through them.
    streams: bytes | None = None
    #: The number that `counts` asked for.
    held: Count | None = None


class TopicIs(_Message, tag=112):
    #: 0 if nothing has been published.
    stamp: Count
    version: Version
    highest_version: Version
    bytes: Count


class Progress(_Message, tag=114):
    """A notice of how many more bytes of an announced request have arrived.

    Under a call's number it comes from a relay, which is still at work on that call.
    """

    bytes: Count


class Enclosed(_Message, tag=115):
    """The reply to a forwarded request, still encoded. The payload is the start of the reply's."""

    reply: bytes
    #: The size of the whole payload. Pieces bring the rest, under the same call's number.
    payload_bytes: Count


class Piece(_Message, tag=116):
    offset: Count


Answer = (
    Done | Failure | Refused | Welcome | Report | Summary | SchemaIs
    | Grant | Credited | Written | Lent | Drawn | Missing | Scanned | TopicIs
    | Progress | Enclosed | Piece
)  # fmt: skip


class TableStatus(_Message):
    """One shard's part of a table. It comes with every answer about that table."""

    schema: Count
    #: Rises with everything that a waiting sampler may care about.
    changes: Count
    size: Count
    #: The items that could be drawn, and their total mass.
    candidates: Count
    mass: Amount
    capacity: Count
    #: Whether a write would evict nothing.
    has_room: bool
    #: The most that this shard has held, and that the buffer has, since the `clears`-th clear.
    peak_size: Count
    proven_size: Count
    clears: Count
    balance: float
    blocks_writers: bool
    is_moving: bool
    #: How large a writer should let each block grow.
    block_bytes: Count
    evicted_for_lag: Count
    #: For lack of memory or of volume, since the shard started.
    evicted_for_room: Count = 0
    #: Whether memory or the volume, and not the capacity, keeps this shard from holding more items.
    is_out_of_room: bool = False
    #: The `memory` that would hold the capacity, once memory has been short. Otherwise 0.
    needed_memory_bytes: Count = 0
    #: Items that the shard once had, and lacked when it started.
    lost: Count = 0
    #: Why the table offers no items: its shard cannot log their delivery, or read their values.
    storage_problem: str = ""
    #: That of the shard's oldest item, or 0.
    oldest_arrival: Count = 0
    #: The volume that would hold the capacity, if that is what is short. Otherwise 0.
    needed_volume_bytes: Count = 0
    #: Items that were dropped since the shard started, as a spilled value of theirs was damaged.
    damaged: Count = 0
    stages: tuple[StageReport, ...] = ()
    #: Items that have had all their attempts at a stage, since the shard started.
    exhausted: Count = 0


class Reply(_Message):
    epoch: Count
    #: Differs after each restart of the shard.
    incarnation: Count
    answer: Answer
    status: TableStatus | None = None
    #: The shard's REVISION. In-process it stays 0, as nothing there needs the later requests.
    revision: Count = 0
