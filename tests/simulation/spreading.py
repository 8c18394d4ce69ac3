"""One seed's run of a topic whose values are spread over the shards, through the storm."""

import contextlib
import dataclasses

import numpy as np

import replaymesh as rm
from tests.simulation.cluster import Cluster
from tests.simulation.scenario import MAX_SHARDS, RECOVERY_SECONDS, TIGHT_BUDGET, Scenario
from tests.simulation.world import World

#: A value takes about 100 kB, so a lone shard with this has no room for two.
_SMALL_STORE = dataclasses.replace(TIGHT_BUDGET, store_bytes=200 << 10)


def _value(version):
    """Every element names its version and its place."""
    return {
        name: np.arange(length) + version * 10**6 for name, length in (("a", 9000), ("b", 3500))
    }


class SpreadingScenario(Scenario):
    def __init__(self, seed):
        self.world = world = World(seed)
        self.random = random = world.new_random()
        world.has_one_address = random.random() < 0.2
        self.table, self.has_storage = rm.Table(capacity=100), random.random() < 0.8
        budget, shards = random.choice([TIGHT_BUDGET, _SMALL_STORE]), random.randint(1, MAX_SHARDS)
        self.cluster = Cluster(world, self.table, shards, self.has_storage, True, budget)
        world.tell(f"seed {seed}: {shards=}, {budget}, storage={self.has_storage}")
        self.clients, self.forfeited, self.last_version = [], 0, 0
        self.is_calm = self.is_finishing = False

    def _direct(self):
        world = self.world
        publisher = world.spawn(self._publish)
        self.learners = [world.spawn(self._learn, f"reader {n}") for n in range(2)]
        self._storm(has_faults=True)
        deadline = world.time + RECOVERY_SECONDS
        self._await("the publisher", lambda: publisher.dead, deadline)
        self._await("the resize", lambda: self.cluster.is_steady, deadline)
        self._await("restarts", lambda: len(world.processes) == len(self.cluster.disks), deadline)
        if self.has_storage or not self.cluster.deaths:
            self._await("topics", self._is_topic_everywhere, deadline)
            assert self._read(self._connect("auditor"), None, None, 20).version == self.last_version
        self._publish_next(self._connect("last publisher"), RECOVERY_SECONDS)
        self.is_finishing = True
        self._await("readers", lambda: all(t.dead for t in self.learners), world.time + 10)
        for process in world.processes.values():
            if disk := process.state.journal:
                disk.check_against_live_state()

    def _resize(self):
        self.cluster.scale(self.random.randint(1, MAX_SHARDS))

    def _publish(self):
        client = self._connect("publisher")
        while not self.is_calm:
            self._publish_next(client, None)
            client.rest(self.random.uniform(0.1, 2))

    def _publish_next(self, client, timeout):
        version = self.last_version + 1
        client.publish("policy", _value(version), version, timeout=timeout)
        self.last_version = version

    def _read(self, client, after, into, timeout):
        news = client.fetch("policy", after=after, into=into, timeout=timeout)
        for name, expected in _value(news.version).items():
            assert np.array_equal((into or news.value)[name], expected), "a reader saw a mixture"
        self.world.seen["read"] += 1
        return news

    def _learn(self, name):
        client, random, last = self._connect(name), self.world.new_random(), None
        into, patience = random.choice([None, _value(0)]), random.choice([0.1, 2])
        while not (self.is_finishing and last and last.version == self.last_version):
            with contextlib.suppress(rm.Timeout):
                news = self._read(client, last, into, patience)
                assert last is None or news.version >= last.version
                last = news
            client.rest(random.uniform(0, 0.5))
