"""Writes this release's folder under fixtures/, once: `make fixtures`."""

import json
import pickle
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import msgspec

import replaymesh as rm
from replaymesh import cli
from replaymesh.protocol import messages as m
from replaymesh.protocol import wire
from replaymesh.transport.routes import ClientChannel
from replaymesh.transport.zeromq import ZmqChannel
from tests.failures.support import ask
from tests.release import sample, sample_0_2
from tests.release.layouts import layouts

FIXTURES = Path(__file__).with_name("fixtures")


def write(folder, scratch):
    conversation = []

    def record(channel, shard, call, request, payload, send=ZmqChannel.send):
        if is_sent := send(channel, shard, call, request, payload):
            to = wire.addressee(shard, buffers[0]._session.config.uid, None)
            conversation.append(b"".join(wire.encode_request(call, to, request, payload)))
        return is_sent

    with rm.serve(sample.TABLES, directory=scratch) as server:
        buffers = [server.connect(table.name) for table in sample.TABLES]
        with mock.patch.object(ZmqChannel, "send", record):
            for buffer in buffers:
                sample.fill(buffer)
            buffers[0].publish(sample.TOPIC, sample.VALUE, sample.VERSION)
        for buffer in buffers:
            sample.revise(buffer)
        replies = record_replies(buffers[0])
        assert cli.main(["save", server.address, str(folder / "archive")]) == 0
        objects = {
            "table": sample.TABLES[0],
            "batch": next(buffers[0].scan()),
            "message": buffers[0].fetch(sample.TOPIC),
            "stats": buffers[0].stats(),
            "error": rm.Timeout("the reason"),
            "buffer": rm.Buffer(sample.TABLES[0]),
        }
        sample.fill(objects["buffer"])
        sample.revise(objects["buffer"])
        (folder / "objects.pickle").write_bytes(pickle.dumps(objects))
        (folder / "connected.pickle").write_bytes(pickle.dumps(buffers[0]))
        for buffer in buffers:
            buffer.close()

    # The lock file holds no data, only a reserve of disk space.
    shutil.copytree(scratch, folder / "log", ignore=shutil.ignore_patterns("lock"))
    requests = [frame.hex() for frame in conversation]
    messages = {"requests": requests, "replies": replies}
    (folder / "messages.json").write_text(json.dumps(messages, indent=1) + "\n")


def write_since_0_2(folder, scratch):
    tables = sample_0_2.TABLES
    folder.mkdir()
    with rm.serve(tables, directory=scratch) as server:
        for table in tables:
            with server.connect(table.name) as buffer:
                sample_0_2.fill(buffer)
            if not table.stages:
                path = str(folder / f"{table.name}.parquet")
                assert cli.main(["export", server.address, path, "--table", table.name]) == 0
        with server.connect("rollouts") as buffer:
            buffer._session.max_message_bytes = 8192  # so that a small value is spread
            buffer.publish(sample_0_2.TOPIC, sample_0_2.VALUE, sample_0_2.VERSION)
            assert ask(server.address, m.Inspect()).report.chunk_bytes
        assert cli.main(["save", server.address, str(folder / "archive"), "--topics"]) == 0
    shutil.copytree(scratch, folder / "log", ignore=shutil.ignore_patterns("lock"))

    buffers = [rm.Buffer(sample_0_2.in_memory(table)) for table in tables]
    for buffer in buffers:
        sample_0_2.fill(buffer)
    objects = {
        "tables": tables,
        "buffers": buffers,
        "batch": next(buffers[-1].scan()),
        "steps": next(buffers[-1].steps()),
        "stats": buffers[-1].stats(),
        "loaded": rm.Buffer(tables[-1]).load(folder / "archive", topics=False),
    }
    (folder / "objects.pickle").write_bytes(pickle.dumps(objects))
    lines = [f" {json.dumps(kind)}: {json.dumps(fields)}" for kind, fields in layouts().items()]
    (folder / "layouts.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def named(value):
    """A message with its fields' names, which on the wire are only positions."""
    if isinstance(value, dict):
        return {key: named(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(named, value))
    if not isinstance(value, msgspec.Struct):
        return value.hex() if isinstance(value, bytes) else value
    fields = {name: named(getattr(value, name)) for name in value.__struct_fields__}
    return {"type": type(value).__name__, **fields}


def record_replies(buffer):
    """The last reply of each kind that a reader gets, with what it meant."""
    replies = {}

    def record(channel, receive=ClientChannel.receive):
        for _, call, reply, payload in (arrivals := receive(channel)):
            frame = b"".join(wire.encode_reply(call, reply, payload))
            replies[type(reply.answer)] = {"frame": frame.hex(), "meaning": named(reply)}
        return arrivals

    with mock.patch.object(ClientChannel, "receive", record), buffer.table("steps") as reader:
        reader.stats()
        reader.sample(1)
        reader.fetch(sample.TOPIC)
        next(reader.scan())
    return list(replies.values())


if __name__ == "__main__":
    target = FIXTURES / rm.__version__
    if target.exists():
        sys.exit(f"{target} exists: a release's fixtures never change, so raise the version first")
    target.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as directory:
        write(target, directory)
    with tempfile.TemporaryDirectory() as directory:
        write_since_0_2(target / "since-0.2", directory)
