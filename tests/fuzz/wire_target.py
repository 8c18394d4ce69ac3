"""Messages, through the wire decoder into an engine.

Each is refused or answered once, and the journal that results rebuilds the same items.
"""

import contextlib
import struct

import msgspec

from replaymesh.engine import restore
from replaymesh.engine.checkpoints import Checkpoints
from replaymesh.engine.engine import Engine
from replaymesh.engine.status import shard_report, table_status
from replaymesh.model.errors import ProtocolError
from replaymesh.protocol import messages as m
from replaymesh.protocol import wire
from tests.fuzz import samples
from tests.storage.embedded import new_state

_TO = wire.addressee(0, samples.CONFIG.uid, None)
decode_entry = msgspec.msgpack.Decoder(restore.LoggedEntry).decode


class MemoryJournal:
    problem, is_failing = None, False

    def __init__(self):
        self.records = []

    def append(self, entry, payload=b""):
        self.records.append((msgspec.msgpack.encode(entry), bytes(payload)))

    def flush(self):
        return True


def new_shard(journal):
    return new_state(samples.CONFIG, samples.BUDGET, journal, unix_time=samples.UNIX_TIME)


def seeds():
    for table in samples.TABLES:
        yield samples.join(_requests_about(table.name))
    state = new_shard(None)
    others = (
        *((m.Hello(), b""), (m.Inspect(), b""), (m.Summarize(), b""), (m.Recall(1, 1), b"")),
        *((m.Retire(1), state.accounts()), (m.Reserve("queue", 1, 1 << 15), b"")),
        *((m.Borrow("steps", 1.0), b""), (m.Refund("queue", 1, 1, 1), b"")),
        *(
            (m.GetStatus("steps", 0), b""),
            (m.Fetch("news", 0, 9, True), b""),
            (m.Clear("steps", 0), b""),
            (m.Renew("queue", 1), b""),
            (m.Draw("steps", 0, 0, 0, b"", 0.0, 0, 0, 0, 0, follows=(1, 1, 1)), b""),
            (m.Reserve("groups", 1, 1 << 15, stage=1), b""),
            (m.GetStatus("groups", 0, True, 4, 1), b""),
            (m.Lease("queue", None, 1, 0.0), bytes(8)),
            (m.Uncount("queue", 1), bytes(8)),
            (m.Update("steps"), bytes(16)),
            (m.HoldChunks("model", 5, 100), b""),
            (m.PutChunk("model", 5, 0, 1), b"chunk"),
            (m.PinChunks("model", 5, 1), b""),
            (m.ReadChunk("model", 5, 0, 1, 3), b""),
            (m.HoldChunks("model", 5, 0), b""),
        ),
    )
    yield samples.join((msgspec.msgpack.encode(request), load) for request, load in others)
    yield wire.encode_request(1, _TO, m.Hello(), b"")[0]
    for answer in (m.Report(shard_report(state)), m.Summary({"a": "b"}, {"c": (1, 2)})):
        yield wire.encode_reply(
            1, m.Reply(1, 1, answer, table_status(state, state.part("steps"))), b""
        )[0]


def _requests_about(table):
    requests = []

    def record(request, payload):
        requests.append((msgspec.msgpack.encode(request), bytes(payload)))

    samples.exercise(samples.seeded_clients_of(new_shard(None), record)[table])
    return requests


def check(data):
    with contextlib.suppress(ProtocolError):
        wire.decode_reply([data])
    journal = MemoryJournal()
    engine = Engine(new_shard(journal), incarnation=0)
    Checkpoints(engine.state, journal).begin_segment()
    handled = []
    for call, frames in enumerate([[data], *map(_frames_of, samples.split(data))]):
        try:
            received = wire.open_request(frames)
            request = wire.decode_request(received.message)
        except ProtocolError:
            continue
        engine.handle(call, request, received.payload, now=call / 100)
        handled.append(call)
    for now in range(1000, 1000 + len(handled) + 1):
        if len(engine.replies) < len(handled) or now == 1000:
            engine.tick(now)

    assert sorted(call for call, _, _ in engine.replies) == handled
    for call, reply, payload in engine.replies:
        assert wire.decode_reply(wire.encode_reply(call, reply, payload))[0] == call
    for part in engine.state.parts.values():
        samples.check_readable(engine.state, part)
    restored = new_shard(MemoryJournal())
    for encoded, payload in journal.records:
        restore.replay(restored, decode_entry(encoded), payload, 0.0)
    assert _contents(restored) == _contents(engine.state)


def _frames_of(part):
    message, payload = part
    return [struct.pack("<2sHIQ", b"RM", wire.VERSION, len(message), 0) + _TO + message, payload]


def _contents(state):
    parts = {name: part for name, part in state.parts.items() if part.layout}
    ids = {name: part.store.ids_in_order(0, 2**63, 2**62) for name, part in parts.items()}
    stages = {name: [stage.items for stage in part.stages[:-1]] for name, part in parts.items()}
    return ids, stages, state.topics.latest
