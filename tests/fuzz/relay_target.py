"""Envelopes, pieces and other shards' answers, into a shard that relays and into its client.

A part is a client's request, or else the reply to the latest call. No chore of the shard fails, and
it holds nothing for its peer once that has gone.
"""

import contextlib
import dataclasses
import random
from collections import Counter

from replaymesh.engine.reply_gate import Ticket
from replaymesh.engine.shard import Incoming, Shard
from replaymesh.engine.status import shard_report
from replaymesh.model.budget import MAX_TRANSIT_BYTES
from replaymesh.model.errors import InvalidInput, ProtocolError
from replaymesh.protocol import envelopes, wire
from replaymesh.protocol import messages as m
from replaymesh.protocol.channel import Channel
from replaymesh.protocol.connections import Connections
from tests.fuzz import samples
from tests.storage.embedded import config_of, new_state

_CONFIG = dataclasses.replace(config_of(samples.TABLES[3]), shards=2, endpoints=(":1", ":2"))
_GET = m.Get("queue", 1, b"")


class _Peer(Channel):
    """Shard 1, which says what the input tells it to."""

    def __init__(self, is_relayed):
        self.is_relayed, self.time = is_relayed, 0.0
        self.latest_call, self.arrivals = 0, []

    def now(self):
        return self.time

    def send(self, shard, call, request, payload):
        self.latest_call = call or self.latest_call
        return True

    def receive(self):
        arrivals, self.arrivals = self.arrivals, []
        return arrivals

    def say(self, reply, payload=b""):
        self.arrivals.append((1, self.latest_call, reply, payload))


class _Outlet:
    def send(self, ticket, reply, payload):
        wire.decode_reply(wire.encode_reply(ticket.call, reply, payload))

    def unsent_bytes(self):
        return 0

    def unsent_by_client(self):
        return Counter()


class _StrictShard(Shard):
    def do_chore(self, name, chore, now):
        """A real shard would only log a failure."""
        return bool(chore(now))


def _reply(answer):
    return m.Reply(_CONFIG.epoch, 5, answer, None, m.REVISION)


def _enclosed(answer, size_bytes=0):
    return _reply(m.Enclosed(wire.encode_message(_reply(answer)), size_bytes))


def seeds():
    report = m.Report(shard_report(new_state(_CONFIG, samples.BUDGET, None)))
    fetch = wire.encode_message(m.Fetch("policy", 0, 100))
    for messages in (
        [
            (_reply(m.Summary({}, {"policy": (4, 5)}, 1)), b""),
            (_reply(m.TopicIs(4, 1, 1, 5)), b"value"),
        ],
        [
            (envelopes.wrap(1, _GET), bytes(8)),
            (_enclosed(m.Done(), 12), b"four"),
            (_reply(m.Piece(4)), b"more"),
            (_reply(m.Piece(8)), b"last"),
        ],
        [
            (m.Announce(1, 3), b""),
            (envelopes.wrap(1, m.Reserve("queue", 3, 1 << 16)), b""),
            (_reply(m.Progress(9)), b""),
            (_enclosed(m.Grant(10)), b""),
            (envelopes.wrap(1, m.Credit(1 << 16, 1 << 17)), b""),
            (_enclosed(m.Credited(1 << 16)), b""),
        ],
        [
            (m.Forwarded(9, 4, fetch), b""),
            (envelopes.wrap(0, m.Publish("policy", 2, 1, 1)), b"weights of a policy"),
            (m.Forwarded(9, 4, fetch), b""),
            (m.Rest(3, 4, 8), b""),
            (m.Rest(3, 12, 100), b""),
            (m.Credit(1 << 16, 1 << 17), b""),
        ],
        [
            (m.Copy("policy", 3, 5, 1), b""),
            (_reply(m.TopicIs(3, 1, 1, 5)), b"value"),
            (m.Survey(), b""),
            (_reply(report), b""),
        ],
    ):
        yield samples.join((wire.encode_message(each), load) for each, load in messages)


def _decoded(data):
    for message, payload in samples.split(data):
        # A reply would also pass for the request whose tag is its epoch.
        for decode in (wire.decode_enclosed, wire.decode_request):
            with contextlib.suppress(ProtocolError):
                yield decode(message), payload
                break


def check(data):
    messages = list(_decoded(data))
    with samples.no_logging():
        _check_shard(messages)
        _check_client([each for each in messages if type(each[0]) is m.Reply])


def _check_shard(messages):
    state = new_state(_CONFIG, samples.BUDGET, None, unix_time=samples.UNIX_TIME)
    shard, peer = _StrictShard(state, _Outlet(), incarnation=1), _Peer(is_relayed=False)
    shard.start(peer, random.Random(0))
    shard.tick(peer.time)
    for call, (message, payload) in enumerate(messages, 1):
        peer.time += 0.001
        if type(message) is m.Reply:
            peer.say(message, payload)
        else:
            ticket = Ticket(b"client", call, type(message))
            shard.receive(Incoming(ticket, message, payload, False, lambda: 0), peer.time)
        shard.tick(peer.time)
    for _ in range(3):
        peer.time += 10
        peer.arrivals += [(each, 0, None, b"") for each in range(len(state.config.endpoints))]
        shard.tick(peer.time)
    assert not shard.awaits_peers()


def _check_client(replies):
    relay = _Peer(is_relayed=True)
    connections = Connections(relay, _CONFIG, samples.BUDGET.transit_bytes)
    connections.post(1, _GET)
    for reply, payload in replies:
        # Up to its limit, a client sets aside what a reply claims.
        if samples.BUDGET.transit_bytes < getattr(reply.answer, "payload_bytes", 0):
            reply.answer.payload_bytes += MAX_TRANSIT_BYTES
        relay.say(reply, payload)
        with contextlib.suppress(InvalidInput):  # a config's
            connections.exchange()
