"""Two processes of one shard: the operator has replaced one that still runs, on a cut-off node."""

import contextlib
import dataclasses

import numpy as np
import pytest

import replaymesh as rm
from replaymesh.protocol import messages as m
from replaymesh.protocol import wire
from tests.failures.balancer import Balancer
from tests.failures.support import (
    Shard,
    ask,
    assert_each_number_once,
    config_for,
    eventually,
    free_port,
    frozen,
    numbered,
)

pytestmark = pytest.mark.load


class Pair(contextlib.ExitStack):
    """Shard 0, and shard 1 behind a `name`. Shard 1's `old` process cannot call out at first."""

    def __init__(self, folder, raw_client):
        super().__init__()
        self._folder, self._raw_client = folder, raw_client
        self.first, self.old, self.new = (f"127.0.0.1:{free_port()}" for _ in range(3))

    def __enter__(self):
        self.name = self.enter_context(Balancer([self.old]))
        self._way_out = self.enter_context(Balancer([]))
        self.config = config_for([self.first, self.name.address])
        self._start(self.first, self.config, 0)
        self.old_pid = self._start(self.old, self.as_old_sees_it(self.config), 1).process.pid
        ask(self.first, m.Hello())
        client = self._raw_client(self.old)
        client.send(m.Hello())
        assert client.socket.poll(20_000)
        self._incarnation = wire.decode_reply(client.socket.recv_multipart())[1].incarnation
        return self

    def _start(self, address, config, ordinal):
        port = address.rpartition(":")[2]
        (folder := self._folder / port).mkdir()
        return self.enter_context(Shard(folder, config, ordinal, port=port))

    def as_old_sees_it(self, config):
        # A shard that reaches no other calls itself. By its name, it would find its successor.
        return dataclasses.replace(config, endpoints=(self._way_out.address, self.old))

    def replace(self):
        """The name still leads to the old process, which hears nothing of this."""
        self.config = dataclasses.replace(self.config, epoch=9, replaced=(self._incarnation,))
        self._start(self.new, self.config, 1)
        for address in (self.new, self.first):
            ask(address, m.Configure(self.config.to_json()))

    def let_old_call_out(self):
        self._way_out.targets = [self.first]

    def old_refuses(self):
        answer = self._raw_client(self.old).ask(m.Hello())
        return isinstance(answer, m.Failure) and "has been replaced" in answer.message


@pytest.fixture
def pair(tmp_path, raw_client):
    with Pair(tmp_path, raw_client) as pair:
        yield pair


def table_at(address):
    return ask(address, m.Inspect()).report.tables["replay"]


def await_config(buffer, pair):
    def has_it():
        len(buffer)
        return buffer._session.config.epoch == pair.config.epoch

    eventually(has_it)


@pytest.mark.parametrize("direct", [True, False])
def test_no_write_counts_as_stored_by_the_old_process(pair, direct):
    with rm.connect(pair.first, direct=direct) as buffer:
        anywhere, pinned = buffer.writer(), buffer.writer(shard=1)
        with buffer.writer(shard=0) as writer:
            writer.extend(numbered(0, 10))
        assert len(buffer) == 10
        pair.replace()
        await_config(buffer, pair)
        pinned.extend(numbered(10, 10))
        with pytest.raises(rm.Timeout, match="has been replaced"):
            pinned.flush(timeout=1.5)
        for first in range(20, 1000, 20):
            anywhere.extend(numbered(first, 20))
        assert buffer.sample(8).missing_shards == (1,)

        pair.name.targets = [pair.new]
        pinned.flush(timeout=20)
        anywhere.flush(timeout=20)
        assert_each_number_once(buffer, 1000)
        assert table_at(pair.first).inserted + table_at(pair.new).inserted == 1000


def test_a_write_that_the_old_process_has_stored_is_sent_again(pair):
    with rm.connect(pair.first, direct=True) as buffer, buffer.writer(shard=1) as writer:
        writer.extend(numbered(0, 1))
        writer.flush()
        with frozen(pair.old_pid):
            writer.extend(numbered(0, 10))
            with pytest.raises(rm.Timeout, match="may or may not have been stored"):
                writer.flush(timeout=0.1)
            pair.replace()
            await_config(buffer, pair)
        eventually(lambda: table_at(pair.old).inserted == 11)
        with pytest.raises(rm.Timeout, match=r"may or may not have been stored.*been replaced"):
            writer.flush(timeout=0.5)
        pair.name.targets = [pair.new]
        writer.flush(timeout=20)
        assert_each_number_once(buffer, 10)


def test_an_idle_connection_to_the_old_process_is_dropped_with_the_new_config(pair):
    with rm.connect(pair.first, direct=True) as buffer:
        first, second = buffer.writer(shard=0), buffer.writer(shard=1)
        second.extend(numbered(0, 1))
        second.flush()
        pair.replace()
        pair.name.targets = [pair.new]

        def has_config():
            first.extend(numbered(0, 1))
            first.flush()
            return buffer._session.config.epoch == pair.config.epoch

        eventually(has_config)
        second.extend(numbered(1, 5))
        second.flush(timeout=20)
        assert (table_at(pair.old).inserted, table_at(pair.new).inserted) == (1, 5)


def test_its_topics_and_config_do_not_spread_when_it_comes_back(pair, raw_client):
    with rm.connect(pair.first, direct=True) as buffer:
        buffer.publish("policy", "first")
        pair.replace()
        await_config(buffer, pair)
        buffer.publish("policy", "second")
        # As from a learner on the cut-off node, so with the latest stamp of all.
        for topic in ("policy", "other"):
            answer = raw_client(pair.old).ask(m.Publish(topic, 2**61, 7, 7), b"stray")
            assert isinstance(answer, m.Done)
        # A round in which shard 0 would have asked for the old process's summary, and fetched.
        with pytest.raises(rm.Timeout):
            buffer.fetch("other", timeout=2.5)
        pair.let_old_call_out()
        eventually(pair.old_refuses)
        pair.name.targets = [pair.new]
        eventually(lambda: "policy" in ask(pair.new, m.Summarize()).topics)
        for address in (pair.first, pair.new):
            assert ask(address, m.Summarize()).topics.keys() == {"policy"}
            assert ask(address, m.Hello()).config == pair.config.to_json()
        assert buffer.poll("policy").value == "second"


def test_it_hands_nothing_over_since_its_successor_may_have_the_same_items(pair):
    with rm.connect(pair.first, direct=True) as buffer, buffer.writer(shard=1) as writer:
        writer.extend(numbered(0, 1000))
    shrunk = dataclasses.replace(pair.as_old_sees_it(pair.config), epoch=2, shards=1)
    pair.replace()
    ask(pair.old, m.Configure(shrunk.to_json()))
    pair.let_old_call_out()
    eventually(pair.old_refuses)
    assert table_at(pair.first).size == 0


def test_a_hand_over_that_was_on_its_way_is_refused(pair, raw_client):
    with rm.connect(pair.first, direct=True) as buffer, buffer.writer(shard=0) as writer:
        writer.extend(numbered(0, 1))
        fingerprint = buffer._table.layout.fingerprint
    pair.replace()
    write = m.Write("replay", fingerprint, 5, 1, "move", 0, 1, True, False, epoch=1)
    assert raw_client(pair.first).ask(write, b"") == m.Written(0, "epoch")


def test_once_it_knows_it_turns_away_a_client_that_does_not(pair):
    with rm.connect(pair.first, direct=True) as buffer, buffer.writer(shard=1) as writer:
        writer.extend(numbered(0, 1))
        writer.flush()
        pair.replace()
        pair.name.targets = [pair.new]
        pair.let_old_call_out()
        eventually(pair.old_refuses)
        writer.extend(numbered(1, 5))
        writer.flush(timeout=20)
        held = np.concatenate([batch["number"] for batch in buffer.scan(64)])
        assert sorted(held) == [1, 2, 3, 4, 5]
