"""Log segments, through a whole restore.

The directory is refused as it stands, or the shard starts, and a second start finds the same items.
"""

import contextlib
import struct

import msgspec
from xxhash import xxh3_64_intdigest as checksum

from replaymesh.engine import journal as j
from replaymesh.engine import log_format_1
from replaymesh.engine.checkpoints import Checkpoints, CopyPass
from replaymesh.engine.machine import run
from replaymesh_shard.storage import Storage, UnusableDirectory
from replaymesh_shard.storage.records import Header, encode_header
from tests.fuzz import samples
from tests.fuzz.wire_target import MemoryJournal, decode_entry, new_shard

FIRST_SEGMENT = "000000000001.log"
_HEADER = encode_header(Header(samples.CONFIG.uid, 0))


def seeds():
    for table in samples.TABLES:
        journal = MemoryJournal()
        state = new_shard(journal)
        checkpoints = Checkpoints(state, journal)
        checkpoints.begin_segment()
        samples.exercise(samples.seeded_clients_of(state)[table.name])
        part = state.part(table.name)
        checkpoints.save_priorities(part, 1024)
        checkpoints.save_overwrites(part, 1)
        checkpoints.begin_segment()
        checkpoints.copy_items(CopyPass(table.name, 0, 2**62), 400, 400)
        run(state, _rare_changes(state, part), 0.0)
        _keep_acknowledged(journal, part)
        journal.append(log_format_1.Wrote(table.name, 1, 2))
        journal.append(log_format_1.Departed(table.name, 1))
        yield samples.join(journal.records)
    yield sealed(journal.records)


def _keep_acknowledged(journal, part):
    states = part.store.states_of(part.store.ids_by_age(0, 2**63, 1))
    journal.append(j.StillAcknowledged(part.name), states)


def _rare_changes(state, part):
    states = part.store.states_of(part.store.ids_by_age(0, 2**63, 1))
    yield j.Uncounted(part.name, 1, 1), states
    yield j.TurnedAway(1, 2, "full")
    for stamp in (1, 2):
        yield j.StoredChunk("model", stamp, 0), b"chunk"
    yield j.DroppedChunks("model", 1)
    batch, provenance, ids, _ = part.store.export_items(part.store.ids_by_age(0, 2**63, 1), 400)
    yield j.Departed(part.name, 1, ids, provenance=provenance), batch
    yield j.Progressed(0, (1, 2, 3))
    yield j.StillDeparting(part.name, 1, 0, None, provenance), batch
    yield j.TookBack(part.name, 1, 1, "storage", part.ledger, b"")
    yield j.Deleted(part.name, part.store.ids_by_age(0, 2**63, 1), exhausted=1)
    yield j.Inherited(7), state.accounts()
    yield j.Cleared("steps" if part.name == "queue" else "queue", j.Ledger(clears=1))


def sealed(records):
    """A segment with checksums that hold, as docs/formats.md describes it."""
    file = bytearray(_HEADER)
    for entry, payload in map(_honest, records):
        sums = (len(entry), checksum(entry) % 2**32, len(payload), checksum(payload))
        head = struct.pack("<4sIIQQ", b"\xf7RM\xe9", *sums)
        file += head + struct.pack("<I", checksum(head, len(file)) % 2**32) + entry + payload
    return bytes(file)


def _honest(record):
    """A restore trusts a copy's range of ids, so in one lone segment it is made to cover all."""
    with contextlib.suppress(ValueError, RecursionError, msgspec.DecodeError):
        if isinstance(entry := decode_entry(record[0]), j.Copied):
            return msgspec.msgpack.encode(
                j.Copied(entry.table, 0, 2**63 - 1, entry.provenance)
            ), record[1]
    return record


def check(data):
    segment = data if data.startswith(_HEADER[:2]) else sealed(samples.split(data))
    with samples.scratch_file(FIRST_SEGMENT, segment) as path, samples.no_logging():
        try:
            items = _start_and_stop(path.parent)
        except UnusableDirectory:
            assert path.read_bytes() == segment
        else:
            assert _start_and_stop(path.parent) == items


def _start_and_stop(directory):
    storage = Storage(directory, samples.CONFIG.uid, 0, samples.BUDGET)
    try:
        state = new_shard(storage)
        assert all(0 <= fraction <= 1 for fraction in storage.restore(state, samples.CONFIG))
        while storage.maintain(100.0):
            pass
        for part in state.parts.values():
            samples.check_readable(state, part)
        parts = [part for part in state.parts.values() if part.size]
        return {part.name: part.store.ids_in_order(0, 2**63, 2**62) for part in parts}
    finally:
        storage.close()
