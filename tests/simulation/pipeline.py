"""One seed's run of a pipeline: a driver, workers at each stage and trainers, through the storm."""

import contextlib
import dataclasses
import itertools
from collections import Counter

import numpy as np

import replaymesh as rm
from tests.simulation.cluster import BUDGET, Cluster
from tests.simulation.scenario import (
    MAX_SHARDS,
    RECOVERY_SECONDS,
    SHARD_NAMES,
    STORM_SECONDS,
    TIGHT_BUDGET,
    Scenario,
    close_and_tell,
)
from tests.simulation.world import World

BATCH = 4
_CAPACITY = 24
#: It holds about half of the capacity in finished items, and a fifth of that is a batch's worth.
_SMALL_STORE = dataclasses.replace(TIGHT_BUDGET, store_bytes=256 << 10)
_LARGE_ITEM_BYTES = 16 << 10


class PipelineScenario(Scenario):
    """Every value follows from its item's number, and from the update that wrote it: its author."""

    def __init__(self, seed):
        self.world = world = World(seed)
        self.random = random = world.new_random()
        world.has_one_address = random.random() < 0.2
        self.stages = [f"stage{number}" for number in range(random.randint(1, 3))]
        self.table = self._choose_table()
        budget = random.choice([BUDGET, TIGHT_BUDGET, _SMALL_STORE])
        self.item_bytes = 200 if budget is BUDGET else _LARGE_ITEM_BYTES
        self.has_storage, self.has_faults = random.random() < 0.9, random.random() < 0.85
        self.uses_leases, shards = random.random() < 0.8, random.randint(1, MAX_SHARDS)
        self.cluster = Cluster(world, self.table, shards, self.has_storage, True, budget)
        world.tell(f"seed {seed}: {shards=}, {budget}, storage={self.has_storage}, {self.table}")
        self.clients, self.parties = [], {}
        self.busy_at = 0.0
        self.is_calm = self.is_driving = self.is_finishing = False
        self.offered, self.stored, self.filtered = set(), set(), set()
        self.deliveries, self.forfeited = Counter(), 0
        #: Items that a trainer has begun to acknowledge, and how many acks have counted.
        self.trained, self.counted_acks = set(), 0
        self._authors = itertools.count(1)
        #: By author: how many items its update said had counted.
        self.counts = {}
        #: These are by item and stage. A trainer is at the stage after the last.
        self.author_of, self.finished_at, self.leased_until = {}, {}, {}

    def _choose_table(self):
        random, is_group = self.random, self.random.random() < 0.75
        fields = {"number": {"shared": is_group}}
        for stage in self.stages:
            fields[f"{stage}_author"] = {"dtype": "int64", "stage": stage, "shared": is_group}
            fields[f"{stage}_data"] = {"dtype": "int32", "ragged": True, "stage": stage}
        return rm.Table(
            item="group" if is_group else "step",
            capacity=_CAPACITY,
            sampler=random.choice(["fifo", "fifo", "uniform"]),
            max_times_sampled=1,
            when_full="block",
            stages=self.stages,
            max_attempts=random.choice([None, None, 3]),
            fields=fields,
        )

    def _direct(self):
        world = self.world
        self.is_driving = True
        driver = world.spawn(self._drive)
        world.spawn(self._watch_limits)
        for stage in [*range(len(self.stages) + 1)] * 2:
            self._start_party(stage)
        self._storm(self.has_faults)
        deadline = world.time + 2 * RECOVERY_SECONDS
        self._await("the pipeline", lambda: driver.dead and self._is_drained(), deadline)
        self._await("the resize", lambda: self.cluster.is_steady, deadline)
        self.is_finishing = True
        self._await(
            "parties", lambda: all(task.dead for task, _ in self.parties.values()), deadline
        )
        self._audit()

    def _states(self):
        return [process.state for process in self.world.processes.values()]

    def _parts(self):
        return [state.parts[self.table.name] for state in self._states()]

    def _size(self):
        return sum(part.size for part in self._parts())

    def _is_drained(self):
        is_whole = self.world.processes.keys() == self.cluster.disks.keys()
        is_settled = self.uses_leases or self.stored <= self._accounted_for() or self._is_quiet()
        has_items = self._size() or any(state.departure for state in self._states())
        return is_whole and is_settled and not has_items

    def _is_quiet(self):
        """Rows that were committed for a batch that came short are written back by then."""
        return self.world.time > self.busy_at + 5

    def _remembers(self):
        return self.has_storage or not self.cluster.deaths

    # --- Faults ---

    def _resize(self):
        self.cluster.scale(self.random.randint(1, MAX_SHARDS))
        if self.has_faults and self.random.random() < 0.3:
            self._crash()

    def _kill_learner(self):
        """Any worker or trainer, which sends nothing more."""
        task, stage = self.parties.pop(name := self.random.choice(list(self.parties)))
        self.world.tell(f"{name} dies")
        self.world.cuts += [(name, shard) for shard in SHARD_NAMES]
        task.throw()
        self.forfeited += BATCH * (stage == len(self.stages) and not self.uses_leases)
        self._start_party(stage)

    # --- The values ---

    def _rows(self, number):
        return 1 + number % 3 if self.table.item == "group" else 1

    def _data(self, number, stage, author):
        length = self.item_bytes // (4 * len(self.stages) * self._rows(number))
        keys = [((author * 1000 + number) * 10 + n) * 10 + stage for n in range(self._rows(number))]
        return [np.full(length - key % 5, key, np.int32) for key in keys]

    def _check(self, batch, stage, asked_at):
        """Check every value of a batch that was asked for at that time, and return its items."""
        numbers = batch["number"].tolist()
        assert self.offered.issuperset(numbers) and (batch.stages == stage).all()
        assert batch["n"].tolist() == [n for number in numbers for n in range(self._rows(number))]
        for earlier, name in enumerate(self.stages[:stage]):
            authors = list(zip(numbers, batch[f"{name}_author"].tolist(), strict=True))
            rows = [row for n, author in authors for row in self._data(n, earlier, author)]
            assert np.array_equal(batch[f"{name}_data"].values, np.concatenate(rows)), "mixed up"
            for number, author in authors:
                self._note_author(number, earlier, author)
        for number in numbers if self._remembers() else ():
            assert self.finished_at.get((number, stage), np.inf) > asked_at, f"{number} came again"
        return numbers

    def _note_author(self, number, stage, author):
        first = self.author_of.setdefault((number, stage), author)
        assert first == author or not self._remembers(), f"two updates of {number} have counted"

    # --- Clients ---

    def _drive(self):
        client = self._connect("driver")
        writer, numbers = client.writer(), itertools.count()
        while not self.is_calm or len(self.offered) < 2 * _CAPACITY:
            for number in itertools.islice(numbers, 4):
                self.offered.add(number)
                shared = number if self.table.item == "group" else np.array([number])
                writer.extend({"number": shared, "n": np.arange(self._rows(number))})
            writer.flush(timeout=None)
            self.stored |= self.offered
            client.rest(self.random.uniform(0, STORM_SECONDS / 6))
        self.is_driving = False

    def _start_party(self, stage):
        name = f"{[*self.stages, 'trainer'][stage]} {len(self.clients)}"
        self.parties[name] = self.world.spawn(self._take_part, self._connect(name), stage), stage

    def _take_part(self, client, stage):
        random = self.world.new_random()
        # Some are slow, so that items pile up before them.
        patience, pause = random.choice([0.3, 1, 3]), random.choice([0.05, 0.05, 0.6])
        while not self.is_finishing:
            with contextlib.suppress(rm.Timeout):
                if stage == len(self.stages) and not self.uses_leases:
                    self._train_without_lease(client, patience)
                else:
                    self._work(client, stage, random, patience)
            client.rest(random.uniform(0, pause))
        assert not close_and_tell(client)

    def _batch_size(self):
        """Whole batches for as long as there can be any, since those are what could deadlock."""
        if self._size():
            self.busy_at = self.world.time
        return BATCH if self.is_driving or self._size() >= 3 * BATCH else 1

    def _train_without_lease(self, client, patience):
        asked_at = self.world.time
        batch = client.sample(self._batch_size(), timeout=patience)
        self.deliveries.update(self._check(batch, len(self.stages), asked_at))

    def _work(self, client, stage, random, patience):
        world, lease = self.world, random.choice([0.2, 1, 3])
        asked_at = world.time
        if stage < len(self.stages):
            batch = client.claim(self.stages[stage], random.randint(1, 4), lease, timeout=patience)
        else:
            batch = client.sample(self._batch_size(), lease=lease, timeout=patience)
        numbers = self._check(batch, stage, asked_at)
        for key in [(number, stage) for number in numbers]:
            is_free = self.leased_until.get(key, 0) <= world.time
            assert is_free or self.has_faults, f"two hold {key} at once"
            self.leased_until[key] = asked_at + lease

        fate = 1 if self.is_calm else random.random()
        if fate < 0.1:
            return  # it forgets them
        if fate < 0.2:
            self.leased_until |= {(number, stage): 0 for number in numbers}
            client.release(batch.ids, timeout=patience)
            return
        if fate < 0.25:
            self.filtered.add(numbers[0])
            client.delete(batch.ids[:1], timeout=patience)
        elif fate < 0.45:
            client.rest(lease + random.uniform(0, 0.5))
        if fate < 0.3:
            client.renew(batch.ids, 3, timeout=patience)
        count = self._finish(client, batch, numbers, stage, patience)
        world.seen["counted" if count == len(numbers) else "too late"] += 1
        for number in numbers if count == len(numbers) else ():
            self.finished_at.setdefault((number, stage), world.time)
        # As a `finally` would. It must leave the next stage's leases alone.
        if fate > 0.8:
            client.release(batch.ids, timeout=patience)

    def _finish(self, client, batch, numbers, stage, patience):
        if stage == len(self.stages):
            self.trained.update(numbers)
            count = client.ack(batch.ids, timeout=patience)
            self.counted_acks += count
            return count
        name, author = self.stages[stage], next(self._authors)
        values = {
            f"{name}_author": np.full(len(numbers), author),
            f"{name}_data": [row for n in numbers for row in self._data(n, stage, author)],
        }
        count = self.counts[author] = client.update(batch.ids, values, timeout=patience)
        for number in numbers if count == len(numbers) else ():
            self._note_author(number, stage, author)
        return count

    # --- The promises ---

    def _watch_limits(self):
        """Writers may take the room of items that are moving, or that a trainer writes back."""
        most = _CAPACITY + (0 if self.uses_leases else 2 * BATCH)
        while True:
            assert self._size() <= most or self.cluster.resizes, "above the capacity"
            for state in self._states():
                limit = state.budget.store_bytes + 2 * state.budget.transit_bytes
                assert state.parts[self.table.name].bytes <= limit, "above the memory"
            self.world.sleep(0.05)

    def _accounted_for(self):
        return self.trained | self.filtered | self.deliveries.keys()

    def _audit(self):
        stats = self._connect("auditor").stats()
        for state in self._states():
            if state.journal:
                state.journal.check_against_live_state(self.world.unix_time())
        self.world.seen["exhausted"] += (dropped := stats.evictions["attempts"])
        assert stats.evicted == dropped and (self.table.max_attempts or not dropped)
        if not self._remembers():
            return
        lost = sorted(self.stored - self._accounted_for())
        assert len(lost) <= dropped + self.forfeited, f"lost: {lost}"
        assert (stats.size, stats.inserted) == (0, len(self.stored))
        assert max(self.deliveries.values(), default=1) == 1, "delivered twice"
        if self.uses_leases:
            assert self.counted_acks <= min(stats.sampled, len(self.trained)), (
                "an ack counted twice"
            )
            assert stats.sampled <= len(self.trained)
            assert stats.sampled + dropped >= len(self.stored - self.filtered), "an ack is missing"
        # The answer of a shard that has been removed since is not counted.
        shown = Counter(self.author_of.values())
        for author, count in self.counts.items():
            assert shown[author] <= count or self.cluster.resizes, "a late update has changed items"
