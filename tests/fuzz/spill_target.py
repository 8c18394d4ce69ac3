"""A log with stubs and its value file, through a restore and then a read and a rewrite.

Whatever the files hold, the shard refuses them or starts, and no damaged value goes unnoticed.
"""

import struct
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest as checksum

import replaymesh as rm
from replaymesh.engine.checkpoints import Checkpoints, CopyPass
from replaymesh.engine.volume import FILE_ADDRESSES, Reading, holes_in
from replaymesh.model import _store
from replaymesh.model.budget import NO_LIMIT
from replaymesh_shard.storage import Storage, UnusableDirectory, value_files
from tests.fuzz import log_target, samples
from tests.fuzz.wire_target import MemoryJournal
from tests.storage.embedded import config_of, new_state

_CONFIG = config_of(rm.Table(name="frames", capacity=6, n_step=2, spill=True))
_FILE_NUMBER = 1
#: The heads of the parts that are no log records. With extents, the file has been rewritten.
_VALUES, _EXTENTS = b"values", b"extents"


class _MemoryVolume:
    size_bytes, index_bytes, write_problem = NO_LIMIT, 0, None

    def __init__(self):
        self.content = b""

    def read_problem(self, table):
        return None

    def append(self, table, values):
        address = _FILE_NUMBER * FILE_ADDRESSES + len(self.content)
        self.content += b"".join(values)
        return address


def _new_shard(journal):
    return new_state(_CONFIG, samples.BUDGET, journal, unix_time=samples.UNIX_TIME)


def seeds():
    journal = MemoryJournal()
    state = _new_shard(journal)
    state.volume, checkpoints = _MemoryVolume(), Checkpoints(state, journal)
    checkpoints.begin_segment()
    buffer = samples.seeded_clients_of(state)["frames"]
    for number in range(8):
        frames = {"obs": np.full(260, number, np.uint8), "next_obs": np.full(260, number + 1, "u1")}
        buffer.add(frames | {"reward": 1.0, "terminated": number % 4 == 3})
        if number % 3 == 1:
            buffer.flush()
    written, content = list(journal.records), state.volume.content
    yield samples.join([*written, (_VALUES, content)])
    checkpoints.begin_segment()
    checkpoints.copy_items(CopyPass("frames", 0, 2**62), 4000, 4000)
    extents = struct.pack("<4I", 260, 780, 520, len(content) - 780)
    copies = journal.records[len(written) :]
    yield samples.join([*copies, (_EXTENTS, extents), (_VALUES, content[260:])])


def _write_value_file(folder, parts):
    """With a checksum that holds, as docs/formats.md describes it."""
    content, extents = parts.get(_VALUES, b""), parts.get(_EXTENTS)
    if extents is not None:
        extents = extents[: len(extents) // 8 * 8]
        header = struct.pack("<8sIQ", b"RMESHVAL", len(extents) // 8, checksum(extents))
        content = header + extents + content
    folder.mkdir()
    file = value_files.new_file(folder, _FILE_NUMBER, int(extents is not None))
    Path(file.path).write_bytes(content)
    return value_files.read_extents(file)


def check(data):
    parts = samples.split(data)
    segment = log_target.sealed([part for part in parts if part[0] not in (_VALUES, _EXTENTS)])
    with samples.scratch_file(log_target.FIRST_SEGMENT, segment) as path, samples.no_logging():
        file = _write_value_file(path.parent / "values", dict(parts))
        storage = Storage(path.parent, _CONFIG.uid, 0, samples.BUDGET)
        try:
            state = _new_shard(storage)
            list(storage.restore(state, _CONFIG))
            for part in state.parts.values():
                if part.spilled_bytes:
                    _read_and_rewrite(part, file)
        except UnusableDirectory:
            assert path.read_bytes() == segment
        finally:
            storage.close()


def _read_and_rewrite(part, file):
    # A log is trusted about the sizes of its values.
    if file is None or part.spilled_bytes > samples.BUDGET.store_bytes:
        return
    before = _read(part, file)
    live = holes_in(_store.values_in_file(part.store, _FILE_NUMBER))
    if before and (rewritten := value_files.rewrite(file, live)):
        assert _read(part, rewritten[0]) == before


def _read(part, file):
    """An excerpt of all items, or None if a value is damaged."""
    store, holes = part.store, _store.Holes()
    ids, columns = store.ids_in_order(0, 2**63, 2**62), part.layout.project(None).columns
    reading = Reading(
        part.name, store.get(ids, columns, 2**62, False, holes), holes_in(holes.take())
    )
    value_files.fill(reading, {_FILE_NUMBER: file}, False)
    assert not reading.error
    return None if reading.damaged else bytes(reading.message)
