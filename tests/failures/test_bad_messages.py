"""Whatever arrives on a shard's port, it answers with the reason or hangs up, and goes on."""

import random
import socket

import msgspec
import pytest

import replaymesh as rm
from replaymesh.protocol import messages as m
from tests.failures.examples import every_request
from tests.failures.support import assert_each_number_once, numbered


@pytest.fixture(scope="module")
def running():
    tables = [rm.Table(name=name, capacity=1000) for name in ("replay", "bystander")]
    with rm.serve(tables, memory="256Mi") as server, server.connect("bystander") as bystander:
        bystander.extend(numbered(0, 100))
        bystander.flush()
        yield server, bystander


@pytest.fixture
def server(running):
    """Afterwards it is the same process, and its other table is as it was."""
    server, bystander = running
    pids = server.pids
    yield server
    assert_each_number_once(bystander, 100)
    assert server.pids == pids


def test_broken_framing_is_answered_with_the_reason(server, raw_client):
    client = raw_client(server.address)
    (hello,) = client.encode(m.Hello())
    cases = [
        ([b""], "not a ReplayMesh message"),
        ([b"GET / HTTP/1.1\r\nHost: x\r\n\r\n"], "not a ReplayMesh message"),
        ([hello[:2] + b"\xff\xff" + hello[4:]], "install the same release"),
        ([hello[:4] + b"\xff\xff\xff\xff" + hello[8:]], "length is wrong"),
        ([hello[:20]], "length is wrong"),
        ([hello, b"", b"", b""], "length is wrong"),
        ([hello[:-1] + b"\x7f"], "cannot be read"),
    ]
    for frames, reason in cases:
        client.socket.send_multipart(frames)
        answer = client.answer()
        assert answer.kind == "protocol" and reason in answer.message, frames


def test_bytes_that_are_not_zeromq_and_oversize_frames_cost_only_the_connection(server, raw_client):
    host, port = server.address.split(":")
    for junk in (
        b"",
        b"GET /metrics HTTP/1.0\r\n\r\n",
        b"\xff" * 100,
        random.Random(0).randbytes(999),
    ):
        with socket.create_connection((host, int(port))) as connection:
            connection.sendall(junk)
    client = raw_client(server.address)
    client.send(m.Update("replay"), bytes(64 << 20))
    assert client.answer(0.3) is None


def test_requests_with_absurd_fields_and_payloads_are_answered(server, raw_client):
    with server.connect("replay") as buffer:
        buffer.extend(numbered(0, 100))
        buffer.sample(1)
        draw = raw_client.draw_for(buffer)(4)
    client, chance = raw_client(server.address), random.Random(0)
    absurd = {
        int: [0, 1, -1, 2**31, 2**63 - 1, 2**64 - 1, draw.schema],
        float: [-1.0, 1e300, float("nan"), float("inf")],
        str: ["", "replay", "\0", "[" * 5000, '{"uid": 1}', "null"],
        bytes: [b"\xff", b"\xff" * 4, bytes(4000), draw.columns],
        bool: [False],
        type(None): [None, "{}", "[]", 0],
    }
    for request in [*every_request(), draw]:
        if hasattr(request, "schema") and isinstance(request.schema, int):
            request = msgspec.structs.replace(request, schema=draw.schema)
        fields = msgspec.structs.asdict(request)
        changes = [{name: bad} for name, good in fields.items() for bad in absurd[type(good)]]
        for change in [{}, {}, {}, *changes]:
            changed = msgspec.structs.replace(request, **change)
            if isinstance(changed, m.Announce):  # it is answered only if it cannot be read
                client.send(changed)
                client.send(m.Hello())
                while type(answer := client.answer()) is not m.Welcome:
                    assert answer.kind == "protocol", changed
                continue
            answer = client.ask(changed, chance.randbytes(chance.choice([0, 0, 7, 16, 256])))
            assert answer is not None, changed
            assert not (isinstance(answer, m.Failure) and answer.kind == "internal"), changed
