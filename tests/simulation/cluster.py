"""Pods that come and go, and an operator that takes its real steps towards a shard count."""

import contextlib
import dataclasses
import itertools

from replaymesh.model.budget import Budget
from replaymesh.model.config import BufferConfig
from replaymesh.model.membership import Membership, next_step, replicas
from replaymesh.model.settings.resource import BufferSpec
from replaymesh.protocol import messages as m
from tests.simulation.disk import Crash, Disk
from tests.simulation.process import Process
from tests.simulation.volume import Volume
from tests.simulation.world import UID, Channel

BUDGET = Budget.for_memory(256 << 20)


class Cluster:
    """Runs pods, and takes the operator's own steps towards the number of shards wanted."""

    def __init__(
        self, world, table, shards, has_storage, is_managed, budget=BUDGET, volume_bytes=1 << 30
    ):
        self._volume_bytes = volume_bytes if table.spill else 0
        self._world, self._has_storage, self.budget = world, has_storage, budget
        self._spec = BufferSpec(tables=(table,), shards=shards)
        self._membership = Membership(uid=UID, shards=shards, members=shards, epoch=1)
        self.config = self._previous_config = BufferConfig(
            uid=UID,
            epoch=1,
            shards=shards,
            endpoints=_endpoints(shards),
            tables=(table,),
            managed=is_managed,
        )
        #: By ordinal, for each pod that exists: its disk, or None.
        self.disks = {}
        self.deaths = self.resizes = 0
        self.is_steady = True
        self._channel = Channel(world, "operator", is_admin=True)
        self._calls = itertools.count()
        for ordinal in range(shards):
            self._create(ordinal)

    def scale(self, shards):
        self._world.tell(f"scale to {shards}")
        self._spec = dataclasses.replace(self._spec, shards=shards)
        self.resizes += 1
        if self.is_steady:
            self.is_steady = False
            self._world.spawn(self._reconcile)

    def _create(self, ordinal):
        volume = Volume(self._world, self._volume_bytes) if self._volume_bytes else None
        self.disks[ordinal] = Disk(self._world.new_random(), volume) if self._has_storage else None
        self._start(ordinal)

    def _start(self, ordinal):
        if ordinal in self.disks and ordinal not in self._world.processes:
            # A pod's copy of the config may lag.
            config = self._world.random.choice([self.config, self._previous_config])
            self._world.tell(f"shard {ordinal} starts")
            with contextlib.suppress(Crash):
                disk = self.disks[ordinal]
                Process(self._world, ordinal, config, self.budget, disk, self._restart_later)
                return
            self.disks[ordinal].lose_tail()
            self._restart_later(ordinal)

    def _restart_later(self, ordinal):
        if ordinal in self.disks:
            self.deaths += 1
            self._world.after(0.01 + 3 * self._world.random.random() ** 2, self._start, ordinal)

    def _reconcile(self):
        while not self.is_steady:
            count = replicas(self._membership, self._spec)
            for ordinal in sorted(self.disks.keys() ^ range(count)):
                if ordinal < count:
                    self._create(ordinal)
                    continue
                del self.disks[ordinal]
                if process := self._world.processes.get(ordinal):
                    process.kill()
            reports, before = self._offer_config(), self._membership
            self._membership, awaited = next_step(before, self._spec, reports, set(), {*self.disks})
            self._adopt(self._membership)
            is_still = [r.epoch == self.config.epoch and not r.moving for r in reports.values()]
            self.is_steady = not awaited and sum(is_still) == len(self.disks) == self._spec.shards

    def _adopt(self, membership):
        wanted = {"shards": membership.shards, "endpoints": _endpoints(membership.members)}
        if dataclasses.replace(self.config, **wanted) != self.config:
            self._previous_config = self.config
            self.config = dataclasses.replace(self.config, epoch=self.config.epoch + 1, **wanted)
            self._membership = dataclasses.replace(membership, epoch=self.config.epoch)
            self._world.tell(f"{membership.shards} of {membership.members} members take writes")

    def _offer_config(self):
        call, request = next(self._calls), m.Configure(self.config.to_json())
        self._channel.close()
        for ordinal in list(self.disks):
            self._channel.send(ordinal, call, request, b"")
            self._world.sleep(0.02 * self._world.random.random())
        self._world.sleep(0.1)
        arrivals = self._channel.receive()
        return {
            shard: r.answer.report
            for shard, n, r, _ in arrivals
            if r and n == call and isinstance(r.answer, m.Report)
        }


def _endpoints(count):
    return tuple(f"shard-{ordinal}:7450" for ordinal in range(count))
