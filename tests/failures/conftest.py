import pytest
import zmq

from replaymesh.protocol import messages as m
from replaymesh.protocol import wire


class RawClient:
    """A bare socket, for sending a shard what the library never would."""

    def __init__(self, context, address, **options):
        self.socket = context.socket(zmq.DEALER)
        for name, value in options.items():
            setattr(self.socket, name, value)
        self.socket.connect(f"tcp://{address}")

    @staticmethod
    def encode(request, payload=b"", token=None):
        return wire.encode_request(1, wire.addressee(wire.ANY_SHARD, "", token), request, payload)

    def send(self, request, payload=b"", token=None):
        self.socket.send_multipart(self.encode(request, payload, token))

    def answer(self, seconds=10):
        """None if there is none in time."""
        if not self.socket.poll(seconds * 1000):
            return None
        return wire.decode_reply(self.socket.recv_multipart())[1].answer

    def ask(self, request, payload=b"", token=None):
        self.send(request, payload, token)
        return self.answer()


class RawClients:
    def __init__(self):
        self.context = zmq.Context()
        self._clients = []

    def __call__(self, address, **options):
        self._clients.append(RawClient(self.context, address, **options))
        return self._clients[-1]

    @staticmethod
    def draw_for(buffer):
        """A function from a number of rows to a valid Draw on this buffer's table."""
        projection = buffer._table.layout.project(None)
        head = (buffer.settings.name, projection.fingerprint)
        return lambda count: m.Draw(*head, count, 1, projection.columns, 0.0, 0, 0, 0, 0)


@pytest.fixture
def raw_client():
    clients = RawClients()
    yield clients
    clients.context.destroy(linger=0)
