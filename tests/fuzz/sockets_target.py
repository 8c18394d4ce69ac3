"""Frames, through ZeroMQ into `cpp/sockets`. They are read as Python reads them, or left to it."""

import contextlib
import functools
import socket
import types

import zmq

from replaymesh.model.errors import ProtocolError
from replaymesh.protocol import messages as m
from replaymesh.protocol import wire
from replaymesh.transport import _sockets
from tests.fuzz import samples

_TO = wire.addressee(0, "uid", "token")


@functools.cache
def _connected():
    context, wakeups = zmq.Context(), socket.socket()
    context.linger = 0
    server, client = context.socket(zmq.ROUTER), context.socket(zmq.DEALER)
    client.identity = b"client"
    server.bind("inproc://fuzz")
    client.connect("inproc://fuzz")
    sending = (wire.VERSION, wire.encode_message)
    router = _sockets.Router(*sending, wire.read_request, server.underlying, server.FD)
    router.admit(_TO, False)
    dealers = _sockets.Dealers(*sending, wire.read_reply, wakeups.fileno())
    dealers.add(0, client.underlying, client.FD, _TO)
    return types.SimpleNamespace(
        server=server, client=client, router=router, dealers=dealers, wakeups=wakeups
    )


def seeds():
    """Each part is one frame."""
    for (first,) in (
        wire.encode_request(7, _TO, m.Update("table"), b""),
        wire.encode_reply(7, m.Reply(1, 2, m.Written(3)), b""),
    ):
        yield samples.join([(first, b"payload")])
        yield samples.join([(first, b""), (b"", b"payload")])


def check(data):
    frames = [head + payload for head, payload in samples.split(data)][:100]
    # A fourth frame and later ones each replace the third.
    unread = frames if len(frames) <= 3 else [*frames[:2], frames[-1]]
    ends, request, arrivals = _connected(), (0, None, unread), []
    with contextlib.suppress(ProtocolError):
        opened = wire.open_request(frames)
        if frames[0][16:42] == _TO:
            request = (opened.call, wire.decode_request(opened.message), opened.payload)
    ends.client.send_multipart(frames)
    ends.router.wait(10)
    assert _plain(ends.router.receive()[1:4]) == _plain(request)

    with contextlib.suppress(ProtocolError):
        if (reply := wire.decode_reply(frames))[0] != _sockets.GREETING:
            arrivals = [(0, *reply)]
    ends.server.send_multipart([b"client", *frames])
    got, others = ends.dealers.receive()
    assert _plain(got) == _plain(arrivals)
    assert [each[1] for each in others or ()] == ([] if arrivals else [unread])


def _plain(value):
    """Encoded, as a NaN is not equal to itself."""
    return wire.encode_message(value)
