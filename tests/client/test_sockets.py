"""The C++ way of a message through a socket, against `protocol/wire.py`."""

import contextlib
import random
import socket
import weakref

import numpy as np
import pytest
import zmq

from replaymesh.model.errors import ProtocolError
from replaymesh.protocol import messages as m
from replaymesh.protocol import wire
from replaymesh.transport import _sockets
from tests.contract.helpers import eventually

TO = wire.addressee(0, "uid", "token")
REQUEST, REPLY = m.Update("table"), m.Reply(1, 2, m.Written(3))
SIZES = [0, 1, wire.SEPARATE_PAYLOAD_BYTES - 1, wire.SEPARATE_PAYLOAD_BYTES, 1 << 20]


class Pair:
    def __init__(self, context, wakeups):
        self.server, self.client = context.socket(zmq.ROUTER), context.socket(zmq.DEALER)
        self.server.rcvtimeo = self.client.rcvtimeo = 10_000
        self.client.identity = b"client"
        self.server.bind("inproc://pair")
        self.client.connect("inproc://pair")
        sending = (wire.VERSION, wire.encode_message)
        self.router = _sockets.Router(
            *sending, wire.read_request, self.server.underlying, self.server.FD
        )
        self.router.admit(TO, False)
        self.dealers = _sockets.Dealers(*sending, wire.read_reply, wakeups.fileno())
        self.dealers.add(0, self.client.underlying, self.client.FD, TO)
        self.client.send(b"")
        self.server.recv_multipart()


@pytest.fixture
def pair():
    context = zmq.Context()
    with socket.socket() as wakeups:
        yield Pair(context, wakeups)
    context.destroy(linger=0)


@pytest.mark.parametrize("size", SIZES)
def test_the_frames_are_those_of_the_wire_format(pair, size):
    payload = random.Random(size).randbytes(size)
    assert pair.dealers.send(0, 7, REQUEST, payload, True)
    assert pair.server.recv_multipart()[1:] == wire.encode_request(7, TO, REQUEST, payload)
    pair.router.send(b"client", 7, REPLY, memoryview(payload), True)
    assert pair.client.recv_multipart() == wire.encode_reply(7, REPLY, payload)


def mutations(frames, seed):
    choose = random.Random(seed)
    yield frames
    for _ in range(3000):
        changed = [bytearray(frame) for frame in frames]
        for _ in range(choose.randint(1, 2)):
            frame = choose.choice(changed)
            at = choose.randrange(len(frame) + 1)
            match choose.randrange(4):
                case 0 | 1:
                    frame[at : at + 1] = choose.randbytes(1)
                case 2:
                    del frame[at:]
                case 3:
                    changed.append(frame[at:])
                    del frame[at:]
        yield list(map(bytes, changed))


def test_a_request_is_read_as_python_reads_it_or_is_left_to_python(pair):
    outcomes = set()
    for frames in mutations(wire.encode_request(7, TO, REQUEST, b"payload"), 0):
        wanted = None
        with contextlib.suppress(ProtocolError):
            opened = wire.open_request(frames)
            if frames[0][16:42] == TO:
                wanted = (opened.call, wire.decode_request(opened.message), opened.payload)
        pair.client.send_multipart(frames)
        client, *got, is_admin, _ = pair.router.receive()
        assert (client, is_admin) == (b"client", False)
        assert tuple(got) == (wanted or (0, None, frames))
        outcomes.add((wanted is None, len(frames)))
    assert outcomes == {(False, 1), (False, 2), (True, 1), (True, 2), (True, 3)}


def test_a_reply_is_read_as_python_reads_it_or_is_left_to_python(pair):
    for frames in mutations(wire.encode_reply(7, REPLY, b"payload"), 1):
        pair.server.send_multipart([b"client", *frames])
        arrivals, others = pair.dealers.receive()
        try:
            assert (arrivals, others) == ([(0, *wire.decode_reply(frames))], None)
        except ProtocolError:
            assert (arrivals, [each[:2] for each in others]) == ([], [(0, frames)])


def test_a_large_payload_is_kept_and_counted_until_it_has_left(pair):
    payload = np.arange(1 << 17)
    kept = weakref.ref(payload)
    pair.router.send(b"client", 1, REPLY, payload.data.cast("B"), True)
    pair.router.send(b"client", 2, REPLY, bytes(1 << 20), False)
    del payload
    [(client, unsent)] = pair.router.unsent()
    assert (client, unsent // 1024, pair.router.unsent_bytes()) == (b"client", 1024, unsent)
    assert (np.frombuffer(pair.client.recv_multipart()[1], int) == kept()).all()
    eventually(lambda: pair.router.unsent_bytes() == 0)
    assert kept() is None


def test_small_replies_that_nobody_reads_are_counted_too(pair):
    for call in range(400):
        pair.router.send(b"client", call, REPLY, bytes(10_000), True)
    assert 3_400_000 < pair.router.unsent_bytes() < 4_100_000
    assert [call for _, call, _, _ in pair.dealers.receive()[0]] == list(range(400))
    assert pair.router.unsent_bytes() == 0


def test_held_replies_leave_in_order(pair):
    def arrived():
        return [call for _, call, _, _ in pair.dealers.receive()[0]]

    pair.router.hold(True)
    for call in (1, 2):
        pair.router.send(b"client", call, REPLY, b"", True)
    assert arrived() == []
    pair.router.send(b"client", 3, REPLY, bytes(1 << 20), True)
    pair.router.send(b"client", 4, REPLY, b"", True)
    assert arrived() == [1, 2, 3]
    pair.router.hold(False)
    assert arrived() == [4]
