"""The resize steps, against a model of shards that lag, fall silent and move items about."""

import dataclasses
import random

import msgspec
import pytest

from replaymesh.model.inventory import TableInventory
from replaymesh.model.membership import Membership, Silent, find_misfit, next_step, replicas
from replaymesh_operator.membership import resize_problem, versioned_config
from tests.operator.objects import observed, report, spec

ITEMS = 60


class Model:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.wanted = self.random.randint(1, 5)
        self.membership = Membership(uid="u1", shards=self.wanted, members=self.wanted)
        #: Each pod's config and items, by ordinal.
        self.configs = {}
        self.items = {}
        self.by_epoch = {}
        self.operate(reliability=1)
        self.items[0] = ITEMS

    def happens(self, chance):
        return self.random.random() < chance

    def operate(self, reliability):
        """One pass. Below a reliability of 1, shards miss it and it may be cut short."""
        wish = spec(shards=self.wanted)
        reports = {
            o: report(o, epoch=c.epoch, drained=o >= c.shards and not self.items[o])
            for o, c in self.configs.items()
            if self.happens(reliability)
        }
        step, awaited = next_step(self.membership, wish, reports, set(), self.configs.keys())
        self.membership, config = versioned_config(observed(), wish, step, reports, now=0)
        assert self.by_epoch.setdefault(config.epoch, config) == config
        assert config.epoch == max(self.by_epoch)
        for ordinal in reports:
            if self.happens(reliability):
                self.configs[ordinal] = config
        count = replicas(self.membership, wish)
        for ordinal in range(5):
            if ordinal < count and self.happens(reliability):
                self.configs.setdefault(ordinal, config)
                self.items.setdefault(ordinal, 0)
            elif ordinal >= count and ordinal in self.configs and self.happens(reliability):
                del self.configs[ordinal]
                assert self.items.pop(ordinal) == 0, "a shard was removed with items on it"
        return awaited

    def move_items(self):
        """A shard sends items to one that both believe to take writes."""
        for source, config in self.configs.items():
            target = self.random.randrange(config.shards)
            if target in self.configs and target < self.configs[target].shards:
                count = self.random.randint(0, self.items[source])
                self.items[source] -= count
                self.items[target] += count


def test_resizes_in_any_order_keep_every_item_and_end_as_asked():
    for seed in range(60):
        model = Model(seed)
        for _ in range(80):
            if model.happens(0.15):
                model.wanted = model.random.randint(1, 5)
            model.operate(reliability=0.8)
            model.move_items()
        for _ in range(100):
            model.move_items()
            if model.operate(reliability=1) is None:
                break
        assert sorted(model.items) == list(range(model.wanted)), seed
        assert model.membership.shards == model.membership.members == model.wanted, seed
        assert sum(model.items.values()) == ITEMS, seed


THREE = Membership(uid="u1", shards=3, members=3)


def holding(ordinal, topic_bytes=0, **table_bytes):
    tables = {
        name: TableInventory(size=1, bytes=count, arrived=1, lost=0)
        for name, count in table_bytes.items()
    }
    return report(ordinal, bytes=topic_bytes + sum(table_bytes.values()), tables=tables)


@pytest.mark.parametrize(
    ("each", "storage", "advice"),
    [(600, None, None), (601, None, "Raise memory"), (600, {"size": 999}, "Raise storage.size")],
)
def test_a_scale_down_must_fit_with_a_tenth_to_spare(each, storage, advice):
    reports = {o: holding(o, replay=each) for o in range(3)}
    wish = spec(shards=2, storage=storage)
    step, obstacle = next_step(THREE, wish, reports, set(), {0, 1, 2})
    if advice:
        awaited = resize_problem(obstacle, wish)
        assert (step, awaited.reason) == (THREE, "ScaleDownRefused") and advice in awaited.message
    else:
        assert (step.shards, step.members) == (2, 3)


def test_topics_count_once_for_each_shard_that_stays():
    assert not find_misfit(spec(shards=1), [holding(o, 400, replay=180) for o in range(3)], 1000)
    assert find_misfit(spec(shards=1), [holding(o, 400, replay=181) for o in range(3)], 1000)


def test_the_memory_reserved_for_an_empty_table_is_no_room_for_another():
    two = spec(shards=1, tables=[{"capacity": 9}, {"name": "idle", "capacity": 9}])
    assert not find_misfit(two, [holding(0, replay=787)], 1000)
    assert find_misfit(two, [holding(0, replay=788)], 1000)


def test_a_scale_down_waits_for_a_restoring_shard_but_not_for_a_vacant_one():
    reports = {0: report(0), 1: report(1), 2: report(2, restoring=0.5)}
    step, awaited = next_step(THREE, spec(shards=2), reports, set(), {0, 1, 2})
    assert (step, awaited) == (THREE, Silent(2))
    assert "shard 2" in resize_problem(awaited, spec(shards=2)).message
    del reports[2]
    assert next_step(THREE, spec(shards=2), reports, {2}, {0, 1, 2})[0].shards == 2


def test_a_suspended_buffer_is_not_resized():
    wish = spec(shards=1, suspend=True, storage={"size": "1Gi"})
    assert next_step(THREE, wish, {}, {0, 1, 2}, set()) == (THREE, None)


def test_the_epoch_rises_only_with_a_change_and_passes_any_that_a_shard_has():
    first, _ = versioned_config(observed(), spec(), THREE, {}, now=100)
    assert first.epoch == 100
    assert versioned_config(observed(), spec(), first, {0: report(epoch=100)}, now=200)[0] == first
    ahead, _ = versioned_config(observed(), spec(), first, {0: report(epoch=900)}, now=200)
    assert ahead == dataclasses.replace(first, epoch=901)
    smaller, config = versioned_config(observed(), spec(tables=[{"capacity": 1}]), first, {}, now=0)
    assert (smaller.epoch, config.tables[0].capacity) == (101, 3)


def test_a_scale_down_must_also_fit_a_memory_that_is_lowered_with_it():
    reports = {
        o: msgspec.structs.replace(holding(o, replay=40 << 20), budget_bytes=500 << 20)
        for o in range(3)
    }
    for memory, shards in ("1Gi", 2), ("192Mi", 3):
        step, _ = next_step(THREE, spec(shards=2, memory=memory), reports, set(), {0, 1, 2})
        assert step.shards == shards
