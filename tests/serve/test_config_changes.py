"""Every `configure` and `scale` that has returned stays in force."""

import contextlib
import dataclasses
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import replaymesh as rm
from replaymesh._resize import Resizer
from replaymesh.protocol import messages as m
from replaymesh.protocol.config_change import change_config
from replaymesh.transport.credentials import Credentials
from replaymesh.transport.requests import exchange
from tests.failures.support import (
    Loop,
    Shard,
    ask,
    assert_each_number_once,
    config_for,
    eventually,
    free_port,
    frozen,
    numbered,
)
from tests.serve.support import SMALL, config_at, configs, kill, write_large

pytestmark = pytest.mark.load


def test_a_capacity_raised_while_new_shards_start_holds_the_items_that_follow():
    with rm.serve(rm.Table(capacity=30_000)) as server, server.connect() as buffer:
        buffer.extend(numbered(0, 30_000))
        buffer.flush()
        with ThreadPoolExecutor() as threads:
            scaling = threads.submit(server.scale, 3, 60)
            eventually(lambda: len(server.pids) == 3)
            with frozen(server.pids[2]):
                buffer.configure(capacity=60_000)
                buffer.extend(numbered(30_000, 30_000))
                buffer.flush()
                assert not scaling.done()
            scaling.result()
        assert [(c.shards, c.tables[0].capacity) for c in configs(server)] == [(3, 60_000)] * 3
        assert_each_number_once(buffer, 60_000)


def test_many_configures_and_two_scales_at_once():
    tables = [rm.Table(name=name, capacity=1000) for name in "ab"]
    with rm.serve(tables, shards=2) as server, server.connect("a") as buffer:
        buffer.extend(numbered(0, 900))
        buffer.flush()
        has_scaled = threading.Event()

        def keep_raising(table, setting, value):
            with server.connect(table) as client:
                while not has_scaled.wait(0.02):
                    value += 1
                    client.configure(**{setting: value})
                    assert getattr(config_at(server.address).table(table), setting) == value
            return value

        own = [(t, s, v) for t in "ab" for s, v in (("capacity", 1000), ("epsilon", 0))]
        with ThreadPoolExecutor(6) as threads:
            raising = [threads.submit(keep_raising, *each) for each in own]
            scaling = [threads.submit(server.scale, count, 60) for count in (3, 1)]
            try:
                [each.result() for each in scaling]
            finally:
                has_scaled.set()
            last = [each.result() for each in raising]
        assert min(last) > 1
        for config in configs(server):
            assert [getattr(config.table(table), setting) for table, setting, _ in own] == last
            assert config.shards == len(config.endpoints) == len(server.pids) in (1, 3)
        assert_each_number_once(buffer, 900)


def test_a_client_that_configures_without_a_pause_does_not_hold_a_scale_down_up():
    with rm.serve(rm.Table(capacity=1000), shards=2) as server, server.connect() as buffer:
        buffer.extend(numbered(0, 900))
        buffer.flush()
        with Loop(lambda: buffer.configure(alpha=random.random()), pause=0):
            server.scale(1, timeout=30)
        assert_each_number_once(buffer, 900)


def test_a_scale_that_timed_out_is_undone_or_finished_by_the_next(monkeypatch):
    with rm.serve(rm.Table(capacity=1000), shards=2) as server, server.connect() as buffer:
        buffer.extend(numbered(0, 900))
        buffer.flush()

        # The request to shard 0 is held up until after the next call has returned.
        delayed, ask_first = [], Resizer.ask_first

        def delay(resizer, request):
            is_change = isinstance(request, m.Configure)
            return delayed.append(request) if is_change else ask_first(resizer, request)

        with monkeypatch.context() as patch, pytest.raises(rm.Timeout, match="shard 0"):
            patch.setattr(Resizer, "ask_first", delay)
            server.scale(1, timeout=1)
        server.scale(2, timeout=30)
        assert isinstance(ask(server.address, delayed[0]), m.Refused)
        assert [config.shards for config in configs(server)] == [2, 2]

        # Now shard 0 takes it, and the leaving shard is frozen before it hears of that.
        for following in (2, 1):
            with monkeypatch.context() as patch, contextlib.ExitStack() as stack:
                patch.setattr(
                    Resizer, "spread", lambda *_, s=stack: s.enter_context(frozen(server.pids[1]))
                )
                with pytest.raises(rm.Timeout, match="shard 1"):
                    server.scale(1, timeout=1)
                assert config_at(server.address).shards == 1
            buffer.configure(alpha=following)
            server.scale(following, timeout=30)
            found = [(c.shards, len(c.endpoints), c.tables[0].alpha) for c in configs(server)]
            assert found == [(following,) * 3] * following
        assert len(server.pids) == 1
        assert_each_number_once(buffer, 900)


@pytest.mark.parametrize(("shards", "has_storage"), [(1, False), (2, False), (1, True)])
def test_settings_outlive_all_shards_and_clients(tmp_path, shards, has_storage):
    directory = tmp_path if has_storage else None
    with rm.serve(rm.Table(capacity=10), shards=shards, directory=directory) as server:
        with server.connect() as buffer:
            buffer.configure(capacity=500)
        kill(server, *range(shards))
        assert [config.tables[0].capacity for config in configs(server)] == [500] * shards


def test_a_refused_scale_changes_nothing():
    table = rm.Table(capacity=1000)
    with rm.serve(table, shards=2, memory=SMALL) as server, server.connect() as buffer:
        write_large(buffer, 600)
        before = configs(server), server.pids
        with pytest.raises(rm.InvalidInput, match="would not fit into 1 shards' memory"):
            server.scale(1)
        assert (configs(server), server.pids, len(buffer)) == (*before, 600)
        buffer.configure(capacity=2)
        with pytest.raises(rm.InvalidInput, match="capacity is below shards"):
            server.scale(3)
        assert server.pids == before[1]
    with pytest.raises(rm.Closed):
        server.scale(1)


def test_a_new_shard_that_cannot_start_is_taken_back_and_its_folder_left_alone(tmp_path):
    with rm.serve(rm.Table(capacity=10), directory=tmp_path) as server:
        (tmp_path / "shard-1").write_text("not a folder")
        with pytest.raises(rm.InvalidInput, match="shard-1 is not writable"):
            server.scale(2)
        server.scale(1)
        assert len(server.pids) == 1
    assert (tmp_path / "shard-1").read_text() == "not a folder"


@dataclasses.dataclass
class Unreliable:
    """Reaches real shards. Changes are lost, repeated or overtaken, and so are their answers."""

    addresses: dict
    uid: str
    chance: random.Random
    sent: list = dataclasses.field(default_factory=list)

    def read_config(self):
        return max(map(config_at, self.addresses.values()), key=lambda config: config.epoch)

    def ask_first(self, request):
        if self.sent and self.chance.random() < 0.5:
            self._send(self.chance.choice(self.sent))
        self.sent.append(request)
        answers = [self._send(request) for _ in range(self.chance.choice([0, 1, 1, 2]))]
        return answers[-1] if answers and self.chance.random() < 0.7 else None

    def _send(self, request):
        return exchange({0: self.addresses[0]}, self.uid, Credentials(), request, 20)[0].answer

    def spread(self, config):
        pass

    def pause(self, why):
        pass


def test_lost_repeated_and_late_messages_undo_no_change():
    tables = [rm.Table(name=name, capacity=1) for name in "abc"]
    with rm.serve(tables) as server:
        uid, sent = config_at(server.address).uid, []

        def keep_raising(name):
            shards = Unreliable({0: server.address}, uid, random.Random(name), sent)
            for capacity in range(2, 7):
                raised = rm.Table(name=name, capacity=capacity)

                def edit(config, new=raised):
                    tables = tuple(new if t.name == name else t for t in config.tables)
                    return dataclasses.replace(config, tables=tables)

                change_config(shards, edit, shards.chance)
                assert config_at(server.address).table(name) == raised

        with ThreadPoolExecutor() as threads:
            list(threads.map(keep_raising, "abc"))
        for request in sent:
            ask(server.address, request)
        assert [table.capacity for table in config_at(server.address).tables] == [6] * 3


def test_a_shard_0_that_is_behind_is_brought_up_to_date_before_it_decides(tmp_path):
    address = f"127.0.0.1:{free_port()}"
    stale = config_for([address])
    latest = dataclasses.replace(stale, epoch=5000, tables=(rm.Table(capacity=7),))

    class Behind(Unreliable):
        def read_config(self):
            return latest

        def ask_first(self, request):
            return self._send(request)

    def edit(config):
        return dataclasses.replace(config, tables=(dataclasses.replace(config.tables[0], alpha=1),))

    with Shard(tmp_path, stale):
        assert config_at(address) == stale
        change_config(Behind({0: address}, stale.uid, None), edit, random.Random(0))
        assert config_at(address).tables == (rm.Table(capacity=7, alpha=1),)


def test_configure_waits_for_shard_0_but_for_no_other():
    with rm.serve(rm.Table(capacity=10), shards=2) as server, server.connect() as buffer:
        with frozen(server.pids[1]):
            buffer.configure(capacity=20)
        eventually(lambda: configs(server)[1].tables[0].capacity == 20)
        with frozen(server.pids[0]), pytest.raises(rm.Timeout, match="shard 0"):
            buffer.configure(capacity=30, timeout=0.2)
