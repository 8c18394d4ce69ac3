"""Random tables and random calls, on a real buffer and on the model, must give the same items."""

import contextlib
import dataclasses
import itertools
import os
import signal
from pathlib import Path

import hypothesis
import numpy as np
import pytest
from hypothesis import stateful
from hypothesis import strategies as st

import replaymesh as rm
from tests.contract.servers import Buffers
from tests.failures.support import eventually
from tests.model.comparison import accept_stale_values, check_batch, keys_of
from tests.model.contract_model import Shard, Stream, in_order, mixed
from tests.model.scenarios import Scenario

pytestmark = [
    # Writers are replaced at any step, so episode tables drop open episodes, and say so.
    pytest.mark.filterwarnings("ignore:.*of open episodes:replaymesh.DataWarning"),
    # Now and then a scenario's `next_` value is not the following step's, on purpose.
    pytest.mark.filterwarnings("ignore:.* does not start from:replaymesh.DataWarning"),
]

#: For a longer search than the usual one: MODEL_EFFORT=50 pytest tests/model
EFFORT = int(os.environ.get("MODEL_EFFORT", "1"))
_topics = (f"model-{number}" for number in itertools.count())
_writer_numbers = st.integers(0, 2)
_WITH_DAMAGE = [
    pytest.mark.load,
    pytest.mark.filterwarnings(
        "ignore:.*(damaged|started without|during the save):replaymesh.DataWarning"
    ),
]


class Actor:
    """A real writer, beside the model's streams."""

    def __init__(self, buffer, shard, num_envs):
        self.writer = buffer.writer(shard=shard, num_envs=num_envs)
        self.shard, self.num_envs = shard, num_envs
        self.streams = [Stream(buffer.settings) for _ in range(num_envs or 1)]
        self.last_steps = [None] * len(self.streams)


class BufferAndModel(stateful.RuleBasedStateMachine):
    """With pinned writers the model knows each shard's items. With free ones it knows them all."""

    def __init__(self, servers, shard_count, is_pinned, directory, spills=False):
        super().__init__()
        self.servers, self.spills = servers, spills
        self.buffers = Buffers(servers)
        self.shard_count, self.is_pinned, self.directory = shard_count, is_pinned, directory
        self.actors = []

    @stateful.initialize(seed=st.integers(0, 2**32))
    def create(self, seed):
        self.scenario = Scenario(seed, self.shard_count)
        settings = self.scenario.settings | {"policy_topic": next(_topics), "spill": self.spills}
        if not self.is_pinned:
            # Where an item lands is the writer's choice, and with it who would be evicted.
            settings["capacity"] = 100_000
        hypothesis.note(repr(settings))
        self.buffer = self.buffers.new(self.shard_count, **settings)
        self.table = self.buffer.settings
        self.earlier_files = self._value_files() if self.spills else set()
        parts = max(1, self.shard_count) if self.is_pinned else 1
        self.shards = [Shard(self.table, 0) for _ in range(parts)]
        self._share_capacity(self.table.capacity)
        self.actors = [self._new_actor(number) for number in range(3)]
        self.last_actor = None
        self.published_version = None
        #: By key, for every item that has been seen, also those that have left.
        self.ids = {}

    def teardown(self):
        try:
            if self.actors:
                self.compare_everything()
        finally:
            self.buffers.close()

    def _share_capacity(self, capacity):
        for ordinal, shard in enumerate(self.shards):
            shard.capacity = len(range(ordinal, capacity, len(self.shards)))
            shard.evict()

    def _new_actor(self, number):
        shard = number % len(self.shards) if self.is_pinned and self.shard_count else None
        return Actor(self.buffer, shard, self.scenario.pick([None, None, 1, 3]))

    def _turn_to(self, actor):
        """Two writers' items have no order unless one flushes before the other writes."""
        if self.last_actor not in (None, actor):
            self.last_actor.writer.flush()
        self.last_actor = actor
        return actor

    def _is_fresh(self, item):
        lag, version = self.table.max_policy_lag, self.published_version
        return lag is None or version is None or item.policy_version >= version - lag

    def _store(self, actor, items):
        for item in filter(self._is_fresh, items):
            has_default = item.priority is None
            self.shards[actor.shard or 0].insert(item)
            if has_default and not self.is_pinned:
                item.priority = None
            item.may_be_stale |= not self.is_pinned

    def _items(self):
        return [item for shard in self.shards for item in shard.items]

    # --- Writing ---

    @stateful.rule(number=_writer_numbers, times=st.integers(1, 40), at_once=st.booleans())
    def write(self, number, times, at_once):
        actor, scenario = self._turn_to(self.actors[number]), self.scenario
        shape = (times, len(actor.streams))
        has_priorities = scenario.chance(scenario.priority_chance)
        priorities = scenario.priorities(shape) if has_priorities else None
        has_mask = actor.num_envs and scenario.chance(0.5)
        mask = scenario.random.random(shape) < 0.7 if has_mask else None

        written = []
        for time in range(times):
            steps = [scenario.step(last) for last in actor.last_steps]
            written.append(scenario.together(steps) if actor.num_envs else steps[0])
            for env, step in enumerate(steps):
                if mask is None or mask[time, env]:
                    actor.last_steps[env] = step
                    priority = priorities[time, env] if has_priorities else None
                    self._store(actor, actor.streams[env].add(step, priority))

        if has_priorities and not actor.num_envs:
            priorities = priorities[:, 0]
        if at_once:
            actor.writer.extend(scenario.together(written), priorities, mask=mask)
            return
        flush_chance = scenario.pick([0, 0.1, 0.5])
        for time, step in enumerate(written):
            priority = priorities[time] if has_priorities else None
            actor.writer.add(step, priority, mask=mask[time] if has_mask else None)
            if scenario.chance(flush_chance):
                actor.writer.flush()

    @stateful.rule(number=_writer_numbers)
    def write_a_little_and_flush(self, number):
        self.write(number, self.scenario.pick([1, 2, 3]), at_once=False)
        self.actors[number].writer.flush()

    @stateful.rule(number=_writer_numbers)
    def write_a_lot(self, number):
        self.write(number, 40, at_once=True)

    @stateful.rule(number=_writer_numbers, uses_mask=st.booleans())
    def end_episode(self, number, uses_mask):
        actor = self._turn_to(self.actors[number])
        mask = None
        if uses_mask and actor.num_envs:
            mask = self.scenario.random.random(actor.num_envs) < 0.5
        actor.writer.end_episode(mask)
        for env, stream in enumerate(actor.streams):
            if mask is None or mask[env]:
                self._store(actor, stream.end_episode())

    @stateful.rule(number=_writer_numbers)
    def replace_writer(self, number):
        actor = self._turn_to(self.actors[number])
        actor.writer.close()
        if self.table.item != "episode":
            for stream in actor.streams:
                self._store(actor, stream.end_episode())
        self.actors[number], self.last_actor = self._new_actor(number), None

    # --- Reading ---

    def _scan(self, buffer, items):
        """(key, id, priority) of every item, once its bytes have been checked."""
        by_key = {item.key: item for item in items}
        found = []
        for batch in buffer.scan(self.scenario.pick([5, 1024])):
            keys = keys_of(self.table, batch)
            assert set(keys) <= set(by_key)
            accept_stale_values(self.table, batch, [by_key[key] for key in keys])
            check_batch(self.table, batch, [by_key[key] for key in keys])
            found += zip(keys, batch.ids.tolist(), batch.priorities.tolist(), strict=True)
        return found

    @stateful.rule()
    def compare_everything(self):
        self._turn_to(None)
        found = self._scan(self.buffer, self._items())
        keys = [key for key, _, _ in found]
        priorities = {key: priority for key, _, priority in found}
        assert len(priorities) == len(keys) == len(self.buffer)
        for shard in self.shards:
            size = len(shard.items) - shard.unknown_evictions
            shard.keep(lambda item: item.key in priorities)
            shard.unknown_evictions = 0
            assert len(shard.items) == size
            if self.is_pinned:
                expected = [item.key for item in shard.items]
                assert list(filter(set(expected).__contains__, keys)) == expected
            for item in shard.items:
                if item.priority is not None:
                    assert abs(priorities[item.key] - item.priority) < 1e-9, item.key
                item.priority = priorities[item.key]
        for key, id, _ in found:
            assert self.ids.setdefault(key, id) == id >= 0
        assert len(set(self.ids.values())) == len(self.ids)

    @stateful.rule(size=st.integers(1, 12))
    def sample(self, size):
        self.compare_everything()
        table, by_key = self.table, {item.key: item for item in self._items()}
        is_ordered = table.sampler not in ("prioritized", "uniform")
        is_distinct = is_ordered or table.max_times_sampled
        size = min(size, len(by_key)) if is_distinct else size
        if not by_key:
            with pytest.raises(rm.Timeout):
                self.buffer.sample(1, timeout=0)
            return
        batch = self.buffer.sample(size, beta=0.5, timeout=60)
        keys = keys_of(table, batch)
        items = [by_key[key] for key in keys]
        check_batch(table, batch, items)
        assert batch.ids.tolist() == [self.ids[key] for key in keys]
        assert batch.priorities.tolist() == [item.priority for item in items]
        assert not is_distinct or len(set(keys)) == size

        if is_ordered:
            assert (batch.weights == 1).all()
            for shard in self.shards if self.is_pinned else []:
                expected = [item.key for item in in_order(table.sampler, shard.items)]
                drawn = [key for key in keys if key in expected]
                assert drawn == expected[: len(drawn)]
        else:
            self._check_chances(batch, items)
        for item in items:
            item.deliveries += 1
        for shard in self.shards:
            shard.keep(lambda item: item.deliveries < (table.max_times_sampled or np.inf))

    def _check_chances(self, batch, items):
        def mass(item):
            is_uniform = self.table.sampler == "uniform"
            return 1 if is_uniform else (abs(item.priority) + 1e-6) ** self.table.alpha

        weights = (batch.table_size * batch.probabilities) ** -0.5
        assert np.allclose(batch.weights, weights / weights.max(), rtol=1e-5)
        # Several shards are drawn from by totals that may be a moment old.
        if self.shard_count <= 1:
            total = sum(map(mass, self._items()))
            assert np.allclose(batch.probabilities, [mass(item) / total for item in items])
            assert batch.table_size == len(self._items())

    # --- Changing what is there ---

    def _some_keys(self):
        """Of items that are there and of items that have left, with repeats."""
        self.compare_everything()
        present = [item.key for item in self._items()]
        pools = [pool for pool in (present, present, list(self.ids)) if pool]
        return [self.scenario.pick(pool) for pool in pools for _ in range(3)]

    @stateful.rule()
    def update_priorities(self):
        keys = self._some_keys()
        by_key = {item.key: item for item in self._items()}
        lengths = [len(by_key[key].rows) if key in by_key else 1 for key in keys]
        given = priorities = self.scenario.priorities(len(keys))
        width = self.table.length or 1000
        if keys and self.table.item != "step" and width > 1 and self.scenario.chance(0.5):
            given = self.scenario.priorities((len(keys), width))
            priorities = [mixed(row[:length]) for row, length in zip(given, lengths, strict=True)]
        stale_before = self.buffer.stats().stale_updates
        self.buffer.update_priorities([self.ids[key] for key in keys], given)
        self.buffer.flush()
        for key, priority in zip(keys, priorities, strict=True):
            if key in by_key:
                by_key[key].priority, by_key[key].is_explicit = priority, True
        stale = sum(key not in by_key for key in keys)
        assert self.buffer.stats().stale_updates == stale_before + stale

    @stateful.precondition(lambda self: self.scenario.mutable)
    @stateful.rule()
    def update(self):
        scenario, keys = self.scenario, self._some_keys()
        if not keys:
            return
        owners = {item.key: (shard, item) for shard in self.shards for item in shard.items}
        length = self.table.length or 1
        if self.table.item == "episode":
            length = min([len(owners[key][1].rows) for key in keys if key in owners], default=1)
            keys = [key for key in keys if key in owners]
        start = int(scenario.random.integers(length))
        values = {}
        for name in sorted({scenario.pick(scenario.mutable) for _ in range(2)}) if keys else ():
            count = int(scenario.random.integers(1, length - start + 1))
            values[name] = np.stack([scenario.new_values(name, count) for _ in keys])
        if not values:
            return
        changed = self.buffer.update([self.ids[key] for key in keys], values, start)
        assert changed == sum(key in owners for key in keys)
        for place, key in enumerate(keys):
            for name, new in values.items() if key in owners else ():
                shard, item = owners[key]
                shard.update(item, name, start, new[place], self.is_pinned)

    @stateful.rule()
    def get_and_delete(self):
        keys = self._some_keys()
        by_key = {item.key: item for item in self._items()}
        if present := [key for key in keys if key in by_key]:
            batch = self.buffer.get([self.ids[key] for key in present])
            check_batch(self.table, batch, [by_key[key] for key in present])
        assert self.buffer.delete([self.ids[key] for key in keys]) == len(set(present))
        for shard in self.shards:
            shard.keep(lambda item: item.key not in keys)

    @stateful.rule(change=st.sampled_from(["policy", "policy", "settings", "clear", "archive"]))
    def look_after(self, change):
        self.compare_everything()
        if change == "policy":
            self.scenario.policy_version += 1
            self.published_version = self.scenario.policy_version
            self.buffer.publish(self.table.policy_topic, b"", version=self.published_version)
            for shard in self.shards:
                shard.keep(self._is_fresh)
        elif change == "settings":
            capacity = self.scenario.pick([3, 16, 100]) if self.is_pinned else self.table.capacity
            changes = {"capacity": capacity, "alpha": self.scenario.pick([0.3, 1])}
            self.buffer.configure(**changes)
            self.table = dataclasses.replace(self.table, **changes)
            self._share_capacity(capacity)
        elif change == "clear":
            self.buffer.clear()
            for shard in self.shards:
                shard.items = []
        else:
            self._check_archive()

    def _check_archive(self):
        self.buffer.save(self.directory / "archive")
        with rm.Buffer(**vars(self.table) | {"spill": False}) as copy:
            copy.load(self.directory / "archive")
            # In one table, the newest of a step's copies stands.
            items = [
                dataclasses.replace(
                    item, rows=list(map(dict, item.rows)), may_be_stale=not self.is_pinned
                )
                for item in self._items()
            ]
            loaded = sorted((key, priority) for key, _, priority in self._scan(copy, items))
        assert loaded == sorted((item.key, item.priority) for item in self._items())

    # --- Faults of the volume ---

    def _value_files(self):
        return set(self.servers.directory.glob("*/values/*.values"))

    @stateful.precondition(lambda self: self.spills)
    @stateful.rule(fault=st.sampled_from(["flip", "flip", "cut", "delete"]))
    def damage_a_file(self, fault):
        """Items may leave, but only as many as are counted, and the others keep their values."""
        for number in range(len(self.actors)):
            self.replace_writer(number)
        self.compare_everything()
        before = self.buffer.stats().per_shard
        if files := sorted(self._value_files() - self.earlier_files):
            # The shard may just have deleted it.
            with (
                contextlib.suppress(FileNotFoundError),
                self.scenario.pick(files).open("r+b") as file,
            ):
                offset = self.scenario.random.integers(max(1, file.seek(0, os.SEEK_END)))
                file.seek(offset)
                if fault == "flip":
                    byte = file.read(1)
                    file.seek(offset)
                    file.write(bytes(each ^ 1 for each in byte))
                elif fault == "cut":
                    file.truncate()
                else:
                    os.unlink(file.name)
                if fault != "flip":
                    self._restart(int(Path(file.name).parts[-3].rpartition("-")[2]))
        lost = self.buffer.stats().per_shard
        self.buffer.save(self.directory / "archive")  # it reads every value
        after = self.buffer.stats().per_shard
        for ordinal, shard in enumerate(self.shards):
            assert (
                after[ordinal].evicted - lost[ordinal].evicted
                == lost[ordinal].size - after[ordinal].size
            )
            shard.unknown_evictions = before[ordinal].size - after[ordinal].size
        self.compare_everything()

    def _restart(self, ordinal):
        server = self.servers.spilling(self.shard_count)
        pid = server.pids[ordinal]
        os.kill(pid, signal.SIGTERM)
        eventually(
            lambda: pid not in server.pids and self.buffer.stats().shards == len(self.shards)
        )


@pytest.mark.timeout(120 * EFFORT)
@pytest.mark.parametrize(
    ("shards", "is_pinned", "examples", "spills"),
    [
        pytest.param(0, True, 120, False, id="in-process"),
        pytest.param(3, True, 30, False, id="three-shards-pinned", marks=pytest.mark.load),
        pytest.param(3, False, 12, False, id="three-shards-free"),
        pytest.param(2, True, 30, True, id="spilled", marks=_WITH_DAMAGE),
    ],
)
def test_the_buffer_holds_what_the_model_holds(
    shared_servers, tmp_path, shards, is_pinned, examples, spills
):
    stateful.run_state_machine_as_test(
        lambda: BufferAndModel(shared_servers, shards, is_pinned, tmp_path, spills),
        settings=hypothesis.settings(
            max_examples=examples * EFFORT,
            stateful_step_count=25,
            derandomize=True,
            database=None,
            deadline=None,
            # The seed already names the case, and shrinking it would outlast the test's time.
            phases=[hypothesis.Phase.generate],
            report_multiple_bugs=False,
            suppress_health_check=list(hypothesis.HealthCheck),
        ),
    )
