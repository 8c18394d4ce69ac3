"""One seed's run: clients at work through a storm of faults, then a calm, then an audit."""

import contextlib
import dataclasses
import logging
import re
from collections import Counter

import numpy as np

import replaymesh as rm
from replaymesh._remote import Remote
from replaymesh.session.closing import Ending
from replaymesh.session.session import Session
from replaymesh.transport.credentials import Credentials
from replaymesh.transport.routes import Route
from tests.simulation.cluster import BUDGET, Cluster
from tests.simulation.workloads import EPISODE_STEPS, WORKLOADS, episode_numbers, latents
from tests.simulation.world import Channel, Link, World

STORM_SECONDS = 5.0
#: Once faults stop, all must have finished by then. A lease alone may take 10 s to expire.
RECOVERY_SECONDS = 30.0
BATCH = 8
MAX_SHARDS = 4
#: Small enough that a few replies on a narrow link make draws wait.
TIGHT_BUDGET = dataclasses.replace(BUDGET, transit_bytes=64 << 10)
SHARD_NAMES = [f"shard {ordinal}" for ordinal in range(MAX_SHARDS)]


class Client(rm.Buffer):
    """The real buffer, with the simulation's channel, clock and randomness."""

    def __init__(self, world, name, cluster):
        self._world = world
        self._remote = Remote(name, Credentials(), cluster.config, 0, Route())
        session = Session(Channel(world, name), cluster.config, cluster.budget.transit_bytes)
        self._attach(session, None, world.new_random())
        self._table.unique = world.new_random()
        self._topics._home, self._topics._unix_time = self._table.new_key(), world.unix_time
        self._table.holdings.holder = self._topics._home

    def rest(self, seconds):
        """The caller is busy elsewhere, and the background thread does what there is to do."""
        session, until = self._session, self._world.time + seconds
        with session.lock:
            session.wait(
                lambda: not session.has_work() or session.now() >= until, session.begin_wait(None)
            )
        self._world.sleep(max(0.0, until - self._world.time))


def close_and_tell(client):
    """What closing has lost, or None. The warnings module cannot tell greenlets apart."""
    with client._session.lock:
        client._stop_using()
        ending = Ending(client._session)
        ending.deliver(client._session.begin_wait(None))
        loss = ending.conclude()
        client._session.close()
    return loss and loss.message


class _Failures(logging.Handler):
    """A shard outlives its own bugs by logging them. Here they must end the run."""

    def emit(self, record):
        if record.exc_info:
            raise record.exc_info[1]


class Scenario:
    def __init__(self, seed, has_one_address=False, spills=False, workloads=WORKLOADS):
        self.world = world = World(seed)
        world.has_one_address = has_one_address
        self.random = world.new_random()
        kind = list(workloads)[seed % len(workloads)]
        self.workload = workloads[kind].spilling() if spills else workloads[kind]
        self.table, self.has_storage = self.workload.table, self.random.random() < 0.8 or spills
        shards, is_managed = self.random.randint(1, MAX_SHARDS), self.random.random() < 0.5
        world.tell(f"seed {seed}: {kind}, {shards=}, storage={self.has_storage}, {is_managed=}")
        budget = self.random.choice([BUDGET, TIGHT_BUDGET])
        # The log's share aside, a small volume has room for 50 to 130 kB of values.
        is_small = spills and (self.workload.evicts or self.table.when_full == "block")
        volume_bytes = 2_560_000 if is_small else 1 << 30
        self.cluster = Cluster(
            world, self.table, shards, self.has_storage, is_managed, budget, volume_bytes
        )
        self.clients = []
        self.is_calm = self.is_finishing = False
        self.offered, self.acknowledged, self.written_in_calm = set(), set(), set()
        self.deliveries = Counter()
        #: How many deliveries the learners that died may have taken with them.
        self.forfeited = 0
        self.last_version = self.last_update = 0

    def run(self):
        logging.disable(logging.WARNING)
        logging.getLogger("replaymesh").addHandler(failures := _Failures())
        try:
            self.world.run(self._direct)
        except Exception as error:
            error.add_note("\n".join(self.world.story))
            raise
        finally:
            logging.disable(logging.NOTSET)
            logging.getLogger("replaymesh").removeHandler(failures)
        return self

    def _connect(self, name):
        self.clients.append(name)
        return Client(self.world, name, self.cluster)

    def _direct(self):
        world, random = self.world, self.random
        self._prefill()
        # Writers that reach only a full shard evict from it. So in a nearly full table, either
        # nobody writes or nothing fails, and then nothing at all may be evicted.
        has_faults = not self.workload.prefill or random.random() < 0.5
        has_writers = not (self.workload.prefill and has_faults)
        writers = [world.spawn(self._write, n) for n in range(1, 1 + 2 * has_writers)]
        publisher = world.spawn(self._publish)
        self.learners = [world.spawn(self._learn, f"learner {n}") for n in range(2)]
        self._storm(has_faults)

        deadline = world.time + RECOVERY_SECONDS
        self._await("writers", lambda: all(task.dead for task in [*writers, publisher]), deadline)
        self._await("the resize", lambda: self.cluster.is_steady, deadline)
        self._await(
            "restarts", lambda: world.processes.keys() == self.cluster.disks.keys(), deadline
        )
        last_writer = world.spawn(self._write_in_calm)
        self._await("the last writer", lambda: last_writer.dead, deadline)
        self.is_finishing = True
        self._await("learners", lambda: all(task.dead for task in self.learners), deadline)
        self._await("topics", self._is_topic_everywhere, deadline)
        if self.table.spill:  # a late fault may last until now, and a scan would raise
            volumes = [disk.volume for disk in self.cluster.disks.values()]
            self._await("volumes", lambda: not any(v.fails_reads for v in volumes), deadline)
        self._audit()

    def _await(self, what, is_done, deadline):
        while not is_done():
            assert self.world.time < deadline, f"{what} stalled after the faults had stopped"
            self.world.sleep(0.1)

    # --- Faults ---

    def _storm(self, has_faults):
        world, random = self.world, self.random
        faults = [self._resize] * random.choice([0, 2, 4] if has_faults else [1])
        if has_faults:
            world.loss = random.choice([0, 0, 0.005, 0.03])
            world.repetition, world.delay = random.choice([0, 0.1]), random.choice([0, 0.03])
            faults += [self._crash, self._crash, self._freeze, self._cut, self._cut]
            faults += [self._fill_disk, self._break_disk, self._narrow_a_link, self._kill_learner]
            faults += [self._replace_shards] * (self._resize in faults)
            if self.table.spill:
                faults += [self._upset_volume, self._damage_values] * 2
        for _ in range(random.randint(3, 10)):
            world.after(random.uniform(0, STORM_SECONDS), random.choice(faults))
        world.sleep(STORM_SECONDS)
        world.tell("calm")
        world.loss = world.repetition = world.delay = 0
        for disk in filter(None, self.cluster.disks.values()):
            disk.flushes_left = None
        self.is_calm = True
        world.sleep(1.5)  # for what a late fault has set going

    def _for_a_while(self, undo, *arguments):
        self.world.after(self.random.uniform(0.1, 4), undo, *arguments)

    def _some_process(self):
        return self.world.processes.get(self.random.choice(list(self.cluster.disks)))

    def _resize(self):
        self.cluster.scale(self.random.randint(1, MAX_SHARDS))
        if not self.workload.prefill and self.random.random() < 0.3:
            self._crash()

    def _replace_shards(self):
        """Down and up again behind a client's back, so that it meets new shards at old places."""
        client = self.random.choice(self.clients)
        self._cut_for_a_while([(shard, client) for shard in SHARD_NAMES])
        self.world.after(0.3, self.cluster.scale, 1)
        self.world.after(1.5, self.cluster.scale, MAX_SHARDS)

    def _crash(self):
        if process := self._some_process():
            if process.state.journal is not None and self.random.random() < 0.7:
                process.state.journal.flushes_left = self.random.randint(1, 6)
            else:
                process.kill(silently=self.random.random() < 0.3)

    def _freeze(self):
        if process := self._some_process():
            self.world.tell(f"{process.name} freezes")
            process.is_frozen = True
            self._for_a_while(process.thaw)

    def _cut(self):
        """One node loses some or all of the others, or only stops hearing from them."""
        nodes = [*SHARD_NAMES, *self.clients, "operator"]
        node, share = self.random.choice(nodes), self.random.choice([0.5, 1])
        pairs = [(other, node) for other in nodes if other != node and self.random.random() < share]
        if self.random.random() < 0.6:
            pairs += [pair[::-1] for pair in pairs]
        self._cut_for_a_while(pairs)

    def _cut_for_a_while(self, pairs):
        self.world.tell(f"cut: {pairs}")
        self.world.cuts += pairs
        self._for_a_while(lambda: [self.world.cuts.remove(pair) for pair in pairs])

    def _fill_disk(self):
        if (process := self._some_process()) and (disk := process.state.journal):
            self.world.tell(f"{process.name} has a full disk")
            disk.is_full = True
            self._for_a_while(setattr, disk, "is_full", False)

    def _break_disk(self):
        if (process := self._some_process()) and (disk := process.state.journal):
            self.world.tell(f"{process.name}'s flushes fail")
            disk.is_broken = True
            self._for_a_while(setattr, disk, "is_broken", False)
            if self.random.random() < 0.3:
                self._for_a_while(process.kill)

    def _upset_volume(self):
        volume = self.random.choice(list(self.cluster.disks.values())).volume
        name, bad, good = self.random.choice(
            [
                ("fails_writes", True, False),
                ("fails_reads", True, False),
                ("read_seconds", 3, 0.002),
            ]
        )
        self.world.tell(f"a volume has {name} = {bad}")
        setattr(volume, name, bad)
        self._for_a_while(setattr, volume, name, good)

    def _damage_values(self):
        self.world.tell("values are damaged")
        for disk in self.cluster.disks.values():
            disk.volume.damage()

    def _narrow_a_link(self):
        """All clients come to share one link, or some of the shards do."""
        some_shards = self.random.sample(SHARD_NAMES, self.random.randint(1, 3))
        nodes, rate = (
            self.random.choice([self.clients, some_shards]),
            self.random.choice([2e4, 2e5]),
        )
        self.world.tell(f"{nodes} share {rate:g} bytes a second")
        self.world.links.append(link := Link(nodes, rate))
        self._for_a_while(self.world.links.remove, link)

    def _kill_learner(self):
        self.world.tell("a learner dies")
        self.learners.pop(0).throw()
        self.learners.append(self.world.spawn(self._learn, f"learner {len(self.clients)}"))
        self.forfeited += BATCH

    # --- Clients ---

    def _write_episode(self, writer, numbers):
        items = self.workload.items(numbers)
        self.offered.update(items)
        writer.extend(self.workload.steps(numbers))
        return items

    def _prefill(self):
        if episodes := self.workload.prefill // (10 * EPISODE_STEPS):
            with self._connect("prefill").writer(num_envs=10) as writer:
                for episode in range(episodes):
                    self._write_episode(writer, episode_numbers(0, episode, 10))
            self.acknowledged |= self.offered

    def _write(self, index):
        client, random = self._connect(f"writer {index}"), self.world.new_random()
        envs, episodes = (1, 6) if self.workload.prefill else (random.randint(1, 3), 10)
        writer, unflushed = client.writer(num_envs=envs), []
        for episode in range(episodes):
            numbers = episode_numbers(index, episode, envs)
            unflushed += self.workload.items(numbers)
            self.offered.update(unflushed)
            # In two pieces, so that blocks are continued and episodes span messages.
            for piece in np.split(numbers, [random.randint(1, EPISODE_STEPS - 1)]):
                writer.extend(self.workload.steps(piece))
                client.rest(random.uniform(0, STORM_SECONDS / episodes))
            if random.random() < 0.2:
                try:
                    writer.flush(timeout=1)
                    self.acknowledged.update(unflushed)
                except rm.Timeout:
                    pass
        writer.close(timeout=None)
        self.acknowledged.update(unflushed)

    def _write_in_calm(self):
        with self._connect("last writer").writer(num_envs=4) as writer:
            self.written_in_calm.update(self._write_episode(writer, episode_numbers(9, 0, 4)))
        self.acknowledged |= self.written_in_calm

    def _publish(self):
        client = self._connect("publisher")
        while not self.is_calm:
            client.rest(self.random.uniform(0.5, 2))
            version = self.last_version + 1
            client.publish("policy", _weights(version), version, timeout=None)
            self.last_version = version

    def _is_topic_everywhere(self):
        versions = {p.state.topics["policy"].version for p in self.world.processes.values()}
        may_be_lost = not self.has_storage and self.cluster.deaths
        return versions == {self.last_version} or (may_be_lost and len(versions) == 1)

    def _learn(self, name):
        client, random = self._connect(name), self.world.new_random()
        prefetch, policy = random.choice([0, 2, 8]), None
        is_needed = self.table.max_times_sampled or self.table.samples_per_insert
        batches, patience = None, random.choice([0.05, 1])
        while not self.is_finishing:
            if self.table.max_times_sampled and random.random() < 0.1:
                # Whatever it is in the middle of.
                self._close_learner(client)
                client, batches = Client(self.world, name, self.cluster), None
            try:
                batches = batches or client.batches(BATCH, prefetch=prefetch, timeout=patience)
                batch = next(batches)
            except rm.Timeout:
                batches = None
                continue
            items = self.workload.check(batch)
            assert len(items) == BATCH and self.offered.issuperset(items)
            self.deliveries.update(items)
            client.update_priorities(batch.ids, np.array(items) % 3 + 1.0)
            if "latent" in self.table.fields:
                self._write_back(client, batch, patience)
            if random.random() < 0.3 and (news := client.poll("policy", after=policy)):
                assert np.array_equal(news.value, _weights(news.version))
                assert policy is None or news.version > policy.version
                policy = news
            client.rest(random.uniform(0, 0.2 if is_needed else 1))
        if self.table.max_times_sampled:
            self._close_learner(client)
        elif not is_needed:
            self.workload.check(client.sample(BATCH, timeout=10))

    def _write_back(self, client, batch, timeout):
        self.last_update += 1
        values = latents(batch["number"], batch["number"][:, :1], self.last_update)
        with contextlib.suppress(rm.Timeout):
            self.world.seen["updated"] += client.update(batch.ids, values, timeout=timeout)

    def _close_learner(self, client):
        """It loses no item. It may fail to undo one of an item's several uses, and then says so."""
        if (loss := close_and_tell(client)) and self.table.max_times_sampled > 1:
            self.forfeited += int(re.search(r"up to (\d+) drawn items|$", loss)[1] or 0)

    # --- The promises ---

    def _audit(self):
        client, cluster = self._connect("auditor"), self.cluster
        held = Counter(item for batch in client.scan(4096) for item in self.workload.check(batch))
        assert held.keys() <= self.offered
        parts = [p.state.parts[self.table.name] for p in self.world.processes.values()]
        self.damaged = sum(part.ledger.dropped_for_damage for part in parts)
        assert not self.damaged or any("damaged" in line for line in self.world.story)
        assert self.workload.evicts or client.stats().evicted == self.damaged, "items were evicted"
        for process in self.world.processes.values():
            if disk := process.state.journal:
                disk.check_against_live_state()

        has_forgotten = not self.has_storage and cluster.deaths > 0
        limit = self.table.max_times_sampled
        # A shard with no storage forgets which writes it took, even of items that have since left.
        if not (has_forgotten and (cluster.resizes or limit)):
            twice = [item for item, count in held.items() if count > 1]
            assert not twice, f"stored twice: {twice}"
            overused = [
                i for i in self.deliveries if limit and self.deliveries[i] + held[i] > limit
            ]
            assert not overused, f"delivered too often: {overused}"

        promised = self.written_in_calm if has_forgotten else self.acknowledged
        gone = sorted(promised - held.keys())
        if self.workload.evicts:
            assert has_forgotten or len(gone) <= client.stats().evicted, (
                "more left than was counted"
            )
        elif limit is None:
            assert len(gone) <= self.damaged, f"lost: {gone}"
        else:
            owed = sum(max(0, limit - self.deliveries[item]) for item in gone)
            assert owed <= self.forfeited + limit * self.damaged, f"{owed} deliveries were lost"
        if not has_forgotten:
            assert client.stats().inserted >= len(self.acknowledged), "the count has lost inserts"


def _weights(version):
    return np.full(3000 * (version % 3), version)
