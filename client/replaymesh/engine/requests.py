"""Each kind of request to a shard: who decides it, and how it and its answer are treated."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any

from replaymesh.engine.decide import (
    chunks,
    draws,
    overwrites,
    reads,
    removals,
    resizing,
    settings,
    stages,
    writes,
)
from replaymesh.protocol import messages as m

#: Takes the state, the table's part if the request names one, the request, its payload and the
#: time. Returns an answer, one with a payload, a reason to wait, or a Decision that ends in one.
Decide = Callable[..., Any]


class Trait(enum.Enum):
    #: Its answer promises that a change is in the journal, and so waits for a flush.
    DURABLE = enum.auto()
    #: It may be large, and its arrival ends the room that was reserved for its lane.
    GRANTED = enum.auto()
    #: Its answer may be large, and so waits for room.
    BULKY = enum.auto()
    #: `Shard` answers it, as it needs no change of the state or needs other shards first.
    NOT_FOR_ENGINE = enum.auto()
    #: It concerns the connection that it comes by, so it may not be in an envelope.
    OF_THE_WAY = enum.auto()


_DURABLE, _GRANTED, _BULKY = Trait.DURABLE, Trait.GRANTED, Trait.BULKY
_NOT_FOR_ENGINE, _OF_THE_WAY = Trait.NOT_FOR_ENGINE, Trait.OF_THE_WAY

#: With no decision, a request needs what `Engine` or `Shard` keeps beside the state.
REQUESTS: dict[type, tuple[Decide | None, *tuple[Trait, ...]]] = {
    m.Hello: (reads.hello,),
    m.Configure: (settings.configure, _DURABLE),
    m.Inspect: (None,),
    m.Survey: (None, _NOT_FOR_ENGINE),
    m.Summarize: (reads.summarize,),
    m.Retire: (resizing.inherit, _DURABLE),
    m.Announce: (None, _NOT_FOR_ENGINE, _OF_THE_WAY),
    m.Forward: (None, _NOT_FOR_ENGINE, _OF_THE_WAY),
    m.Forwarded: (None, _NOT_FOR_ENGINE, _OF_THE_WAY),
    m.Rest: (None, _NOT_FOR_ENGINE, _OF_THE_WAY),
    m.ProposeSchema: (settings.propose_schema,),
    m.Reserve: (None,),
    m.Credit: (None, _NOT_FOR_ENGINE),
    # Not durable: one that cannot be flushed is taken back before it is answered.
    m.Write: (writes.write, _GRANTED),
    m.Recall: (writes.recall, _GRANTED),
    m.Borrow: (writes.borrow,),
    m.Overwrite: (overwrites.overwrite, _GRANTED),
    m.GetStatus: (reads.get_status,),
    m.Draw: (draws.draw, _BULKY),
    m.Commit: (draws.commit, _DURABLE),
    m.Renew: (draws.renew,),
    m.Refund: (draws.refund,),
    m.Uncount: (draws.uncount, _DURABLE),
    m.Update: (draws.update,),
    m.Get: (reads.get, _BULKY),
    m.Scan: (reads.scan, _BULKY),
    m.CountSteps: (reads.count_steps,),
    m.Delete: (removals.delete, _DURABLE),
    m.Clear: (removals.clear, _DURABLE),
    m.Lease: (stages.lease,),
    m.Advance: (stages.advance, _DURABLE, _GRANTED),
    m.Acknowledge: (stages.acknowledge, _DURABLE),
    m.Publish: (settings.publish, _DURABLE, _GRANTED),
    m.Fetch: (None,),
    m.Copy: (None, _NOT_FOR_ENGINE, _DURABLE),
    m.HoldChunks: (chunks.hold,),
    m.PutChunk: (chunks.put, _DURABLE, _GRANTED),
    m.PinChunks: (chunks.pin,),
    m.ReadChunk: (chunks.read, _BULKY),
}


def requests_that_are(trait: Trait) -> frozenset[type]:
    return frozenset(kind for kind, row in REQUESTS.items() if trait in row)
