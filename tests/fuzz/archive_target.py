"""Archives, loaded into a table. A refused one changes nothing, and any other can be read back."""

import io
import struct
import zlib

from replaymesh import _archive
from replaymesh.model.errors import InvalidInput, ProtocolError
from tests.fuzz import samples
from tests.storage.embedded import clients_of, new_state

_START = b"ReplayMesh archive\n" + struct.pack("<I", _archive.VERSION)


def _new_shard():
    return new_state(samples.CONFIG, samples.BUDGET, None, unix_time=samples.UNIX_TIME)


def seeds():
    for table in samples.TABLES:
        buffer, file = clients_of(_new_shard())[table.name], io.BytesIO()
        samples.fill(buffer)
        _archive.write(file, [buffer._table], None)
        yield samples.join(_records_of(file.getvalue()))
    yield file.getvalue()
    file = io.BytesIO()
    buffer.publish("policy", b"weights", version=2)
    buffer.publish("notes", {"step": 7})
    _archive.write_all(file, [buffer._table], None, topics=True)
    yield samples.join(_records_of(file.getvalue()))


def _records_of(archive):
    file = io.BytesIO(archive[len(_START) :])
    while lengths := file.read(12):
        yield tuple(map(file.read, struct.unpack("<IQ", lengths)))
        file.read(4)


def _sealed(records):
    """An archive with checksums that hold, as docs/formats.md describes it."""
    file, checksum = bytearray(_START), zlib.crc32(_START)
    for head, payload in records:
        record = struct.pack("<IQ", len(head), len(payload)) + head + payload
        checksum = zlib.crc32(record, checksum)
        file += record + struct.pack("<I", checksum)
    return bytes(file)


def check(data):
    archive = data if data.startswith(_START[:2]) else _sealed(samples.split(data))
    state = _new_shard()
    buffers = clients_of(state)
    tables = [buffer._table for buffer in buffers.values()]
    try:
        load = _archive.Load(io.BytesIO(archive), tables, append=False, timeout=10, topics=True)
    except (InvalidInput, ProtocolError):
        assert not any(part.layout for part in state.parts.values())
        assert not state.topics.latest
        return
    load.run()
    assert {name: topic.version for name, topic in state.topics.latest.items()} == load.topics
    for name, part in state.parts.items():
        samples.check_readable(state, part)
        try:
            assert sum(len(batch.ids) for batch in buffers[name].scan(4)) == part.size
        except ProtocolError as error:
            # To the store such a value is bytes, so only its reader can refuse it.
            assert "a stored value is not JSON" in str(error)
