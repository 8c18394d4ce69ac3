"""Which replies a shard holds back, and for how long."""

import dataclasses
import random
from collections import Counter

import pytest

import replaymesh as rm
from replaymesh.engine.machine import new_state
from replaymesh.engine.reply_gate import Ticket
from replaymesh.engine.shard import Incoming, Shard
from replaymesh.model.budget import Budget
from replaymesh.protocol import messages as m
from tests.simulation.disk import Disk
from tests.simulation.world import Channel, World
from tests.storage.embedded import config_of

CONFIG = config_of(rm.Table(capacity=10))
TRANSIT_BYTES = 1 << 20


class Host:
    """The shard's Outlet, whose replies stay unsent for as long as the test says."""

    def __init__(self, config=CONFIG, ordinal=0, channel=None):
        self.disk, self.answers, self.unsent = Disk(random.Random(0)), [], Counter()
        budget = Budget(8 << 20, TRANSIT_BYTES)
        self.disk.state = new_state(
            config, ordinal, budget, unix_time=2e9, seed=0, journal=self.disk
        )
        self.shard = Shard(self.disk.state, self, incarnation=1)
        self.shard.start(channel or Channel(World(0), "shard 0"), random.Random(0))

    def send(self, ticket, reply, payload):
        self.answers.append(reply.answer)

    def unsent_bytes(self):
        return self.unsent.total()

    def unsent_by_client(self):
        return self.unsent

    def ask(self, request, client="client"):
        self.shard.receive(Incoming(Ticket(client, 1, type(request)), request, b"", False), 0.0)
        return self._take()

    def tick(self, now):
        self.shard.tick(now)
        return self._take()

    def _take(self):
        answers, self.answers = self.answers, []
        return answers


def next_config(capacity, epoch=2):
    return dataclasses.replace(CONFIG, epoch=epoch, tables=(rm.Table(capacity=capacity),)).to_json()


CHANGES = [m.Clear("replay"), m.Publish("policy", 1, 1, 1), m.Configure(next_config(5), 1)]


@pytest.mark.parametrize("change", CHANGES, ids=type)
def test_a_change_is_acknowledged_only_once_it_is_flushed(change):
    host = Host()
    host.disk.is_broken = True
    assert host.ask(change) == host.tick(0.1) == []
    assert host.ask(m.GetStatus("replay")) == [m.Done()]
    host.disk.is_broken = False
    assert [type(answer) for answer in host.tick(0.2)] in ([m.Done], [m.Report])


@pytest.mark.parametrize("change", CHANGES, ids=type)
def test_a_change_that_cannot_be_flushed_is_answered_with_the_cause(change):
    host = Host()
    host.disk.is_broken = True
    host.ask(change)
    why = "cannot write to its storage: the disk is broken"
    assert host.tick(m.PARK_SECONDS) == [m.Failure("unavailable", why)]


def test_a_client_that_reads_slowly_waits_before_the_others():
    host, scan = Host(), m.Scan("replay", 0, b"", 0, 0, 1)
    host.unsent["slow"] = TRANSIT_BYTES // 2
    assert host.ask(scan, "slow") == []
    assert [type(answer) for answer in host.ask(scan, "quick")] == [m.Scanned]
    assert host.tick(2 * m.PARK_SECONDS) == [m.Refused("busy")]
    host.unsent["slow"] = TRANSIT_BYTES
    assert host.ask(scan, "quick") == []
    host.unsent.clear()
    assert [type(answer) for answer in host.tick(0.1)] == [m.Scanned]


def test_a_config_replaces_only_the_one_that_its_author_saw():
    host = Host()
    first, rival = m.Configure(next_config(5), 1), m.Configure(next_config(6, epoch=3), 1)
    assert [type(answer) for answer in host.ask(first) + host.ask(first)] == [m.Report] * 2
    assert host.ask(rival) == [m.Refused("epoch")]
    assert host.shard.state.config.tables[0].capacity == 5


def test_a_leaving_shard_serves_a_topic_but_does_not_acknowledge_it():
    host = Host(dataclasses.replace(CONFIG, endpoints=("", "")), ordinal=1)
    assert host.ask(m.Publish("policy", 5, 1, 1)) == [m.Refused("leaving")]
    assert host.ask(m.Fetch("policy", 0, 0))[0].stamp == 5
