"""A relay always takes on the replies that are ready, since the others may wait for their room."""

import dataclasses

import pytest

from replaymesh.protocol import envelopes, wire
from replaymesh.protocol import messages as m
from replaymesh.protocol.channel import Channel
from tests.engine.test_shard import CONFIG, TRANSIT_BYTES, Host

TWO_SHARDS = dataclasses.replace(CONFIG, shards=2, endpoints=(":1", ":2"))
GET = envelopes.wrap(1, m.Get("default", 1, b""))


class Peer(Channel):
    """The other shard, which answers only when the test says so."""

    def __init__(self):
        self.requests, self.arrivals = [], []

    def now(self):
        return 0.0

    def send(self, shard, call, request, payload):
        self.requests.append((call, request))
        return True

    def receive(self):
        arrivals, self.arrivals = self.arrivals, []
        return arrivals

    def answer_latest(self, kind, answer, payload=b""):
        call = max(call for call, request in self.requests if type(request) is kind)
        self.arrivals.append((1, call, m.Reply(CONFIG.epoch, 5, answer, None, m.REVISION), payload))

    def pieces_asked(self):
        return [each.max_bytes for _, each in self.requests if type(each) is m.Rest]


@pytest.mark.parametrize(("clients", "kept_bytes"), [(1, 0), (3, TRANSIT_BYTES)])
def test_a_ready_reply_is_pulled_while_others_are_awaited(clients, kept_bytes):
    host = Host(TWO_SHARDS, channel=(peer := Peer()))
    for client in [*range(clients)] * 8:
        host.ask(GET, client)
    host.shard._room.keep("a client of the other shard", kept_bytes)
    done = wire.encode_message(m.Reply(CONFIG.epoch, 5, m.Done()))
    peer.answer_latest(m.Forwarded, m.Enclosed(done, 200_000))
    for pieces in range(1, 8):
        host.shard.hear_peers(0.0)
        *earlier, latest = peer.pieces_asked()
        assert len(earlier) + 1 == pieces
        peer.answer_latest(m.Rest, m.Piece(sum(earlier)), bytes(latest))
    host.shard.hear_peers(0.0)
    assert sum(peer.pieces_asked()) == 200_000
    assert len(host.shard._relay.forwards) == 8 * clients - 1
