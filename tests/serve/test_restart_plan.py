"""The rules for starting on stored data, at their edges."""

import dataclasses

import pytest

import replaymesh as rm
from replaymesh.model.budget import Budget
from replaymesh.model.config import BufferConfig
from replaymesh.model.inventory import Inventory, TableInventory
from replaymesh.model.restart import Stored, is_at_risk, plan_restart
from replaymesh.model.settings.resource import BufferSpec

TABLE = rm.Table(capacity=200, max_policy_lag=5)
BUDGET = Budget.for_memory(1 << 30).store_bytes


def stored(sizes, fill=0.1, budget=BUDGET, shards=None, table=TABLE):
    config = BufferConfig(
        uid="u", epoch=1, shards=shards or len(sizes), endpoints=("",) * len(sizes), tables=(table,)
    )

    def inventory(ordinal, size):
        part = TableInventory(size=size, bytes=int(fill * BUDGET), arrived=size, lost=0)
        return Inventory(
            ordinal=ordinal,
            config=config.to_json(),
            bytes=part.bytes,
            budget_bytes=budget,
            tables={table.name: part},
        )

    return Stored(config, {ordinal: inventory(ordinal, n) for ordinal, n in enumerate(sizes)})


def declared(table=TABLE, **changes):
    return BufferSpec(tables=(dataclasses.replace(table, **changes),))


@pytest.mark.parametrize(
    ("sizes", "shards", "changes", "is_kept"),
    [
        ([50, 50], None, {"capacity": 100}, False),
        ([51, 0], None, {"capacity": 100}, True),
        ([100, 0], 3, {"capacity": 100}, False),
        ([100, 1], 1, {"capacity": 100}, True),
        ([1, 0], None, {"max_policy_lag": 4}, True),
        ([1, 0], None, {"policy_topic": "other"}, True),
        ([1, 0], None, {"max_policy_lag": 6}, False),
        ([1, 0], None, {"max_policy_lag": None, "policy_topic": "other"}, False),
        ([0, 0], None, {"max_policy_lag": 4}, False),
    ],
)
def test_a_stored_setting_stays_only_if_the_declared_one_could_evict(
    sizes, shards, changes, is_kept
):
    wish = declared(**changes)
    spec, warnings = plan_restart(stored(sizes), wish, shards)
    assert (spec.tables, len(warnings)) == (((TABLE,), 1) if is_kept else (wish.tables, 0))
    assert is_at_risk(stored(sizes), wish, shards) or not is_kept


def test_a_table_that_blocks_evicts_nothing_for_a_lower_capacity():
    queue = rm.Table(capacity=200, when_full="block", max_times_sampled=1)
    spec, warnings = plan_restart(stored([200], table=queue), declared(queue, capacity=5), None)
    assert (spec.tables[0].capacity, warnings) == (5, [])


def test_an_unchanged_start_needs_no_room_to_spare_and_no_second_reading():
    full = stored([9, 9], fill=1.2)
    assert plan_restart(full, declared(), 2) == (dataclasses.replace(declared(), shards=2), [])
    assert not is_at_risk(full, declared(), 2)


def test_a_shard_whose_budget_is_unknown_may_be_a_tenth_over():
    assert plan_restart(stored([9], fill=1, budget=0), declared(), None)[1] == []
    (warning,) = plan_restart(stored([9], fill=1.09, budget=0), declared(), None)[1]
    assert "Raise memory" in warning
    with pytest.raises(rm.InvalidInput, match="would not fit"):
        plan_restart(stored([9], fill=1.11, budget=0), declared(), None)


def test_a_scale_down_that_was_cut_short_is_checked_again_with_less_memory():
    assert plan_restart(stored([9, 9], fill=0.6, shards=1), declared(), None)[0].shards == 1
    with pytest.raises(rm.InvalidInput, match="shards=2"):
        plan_restart(stored([9, 9], fill=0.6, shards=1, budget=2 * BUDGET), declared(), None)


@pytest.mark.parametrize(("sizes", "is_kept"), [([51, 9, 1], True), ([50, 9, 30], False)])
def test_a_staying_shard_evicts_nothing_after_a_scale_down_that_was_cut_short(sizes, is_kept):
    spec, warnings = plan_restart(stored(sizes, shards=2), declared(capacity=100), None)
    assert (spec.tables[0].capacity, len(warnings)) == ((200, 1) if is_kept else (100, 0))
