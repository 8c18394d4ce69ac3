"""A config that removes a table, as the operator sends it: live, and to a shard that was away."""

import contextlib
import dataclasses
import shutil

import numpy as np
import pytest

import replaymesh as rm
from replaymesh.protocol import messages as m
from tests.contract.helpers import in_thread
from tests.failures.support import (
    Shard,
    ask,
    assert_each_number_once,
    config_for,
    eventually,
    free_port,
    numbered,
)

OLD = rm.Table(name="old", capacity=1000, spill=True)
ANEW = rm.Table(name="old", capacity=50, sampler="uniform")


class Rig:
    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack
        self.address = f"127.0.0.1:{free_port()}"
        config = config_for([self.address])
        self.config = self.first = dataclasses.replace(config, tables=(*config.tables, OLD))
        self.start()
        with self.connect("replay") as kept, self.connect("old") as old:
            kept.extend(numbered(0, 100))
            old.extend({"frame": np.random.default_rng(0).random((200, 4096))})

    def start(self, config=None):
        shard = Shard(self.folder, config or self.config, directory=self.folder / "data")
        self.shard = self._stack.enter_context(shard)

    def connect(self, table):
        return rm.connect(self.address, table=table)

    def remove(self, *added):
        tables, epoch = (self.first.tables[0], *added), self.report().epoch + 1
        removed = (("old", epoch),)
        self.config = dataclasses.replace(self.first, epoch=epoch, tables=tables, removed=removed)

    def send(self):
        return ask(self.address, m.Configure(self.config.to_json())).report

    def report(self):
        eventually(lambda: ask(self.address, m.Inspect()).report.restoring is None)
        return ask(self.address, m.Inspect()).report


@pytest.fixture
def rig(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Rig(tmp_path, stack)
    assert '"severity": "error"' not in (tmp_path / "shard-0.log").read_text()


def test_its_clients_are_told_its_room_is_freed_and_a_restart_keeps_the_rest(rig):
    with rig.connect("old") as old, rig.connect("replay") as kept:
        old.configure(min_size=1000)
        waiting = in_thread(old.sample, 1)
        eventually(lambda: rig.report().tables["old"].waiting["sampler_items"])
        rig.remove()
        assert set(rig.send().tables) == {"replay"}
        with pytest.raises(rm.InvalidInput, match="table 'old'"):
            waiting.result()
        assert_each_number_once(kept, 100)
    eventually(lambda: not any((rig.folder / "data" / "values").iterdir()))

    for boot_config in (rig.config, rig.first):  # A mounted ConfigMap lags.
        rig.shard.kill()
        rig.start(boot_config)
        assert set(rig.report().tables) == {"replay"}
        with rig.connect(None) as kept:
            assert_each_number_once(kept, 100)


@pytest.mark.parametrize("is_away", [False, True])
def test_a_later_table_of_its_name_gets_nothing_of_it(rig, is_away):
    stale = rig.connect("old")
    assert stale.sample(1)["frame"].shape == (1, 4096)
    rig.remove(ANEW)
    if is_away:
        rig.shard.kill()
        rig.start()
    else:
        rig.send()
    assert (rig.report().tables["old"].size, rig.report().tables["old"].lost) == (0, 0)
    for _ in range(2):  # The second time, it has heard of the config.
        with pytest.raises(rm.Error, match="has been removed"), stale.writer() as writer:
            writer.add({"frame": np.zeros(4096)})
        len(stale)
    with pytest.raises(rm.Error, match="dropped 2 items"):
        stale.close()
    with rig.connect("old") as anew:
        anew.extend(numbered(0, 7))
    rig.shard.kill()
    rig.start(rig.first)
    with rig.connect("old") as anew:
        assert_each_number_once(anew, 7)
        assert anew.stats().capacity == 50


def test_a_config_that_merely_lacks_a_table_is_refused(rig):
    lacking = dataclasses.replace(rig.first, epoch=5, tables=rig.first.tables[:1])
    with pytest.raises(rm.InvalidInput, match="cannot be removed"):
        ask(rig.address, m.Configure(lacking.to_json()))
    assert rig.report().tables["old"].size == 200


def test_the_volumes_id_stays_through_restarts_and_changes_when_it_is_emptied(rig):
    first = rig.report()
    rig.shard.kill()
    rig.start()
    second = rig.report()
    assert first.volume_id == second.volume_id and first.incarnation != second.incarnation
    rig.shard.kill()
    shutil.rmtree(rig.folder / "data")
    rig.start()
    assert rig.report().volume_id not in (first.volume_id, "", None)
