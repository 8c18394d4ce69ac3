"""A table is removed and made anew, while the log still has the old one's records."""

import dataclasses

import numpy as np
import pytest

import replaymesh as rm
from replaymesh.engine import status
from replaymesh.engine.decide import settings
from replaymesh.engine.machine import run
from tests.storage.embedded import clients_of, config_of
from tests.storage.shards import Shard, disk_bytes, segments
from tests.storage.test_damage import flip, records_of

REMADE, KEPT = rm.Table(name="remade", capacity=1000), rm.Table(name="kept", capacity=100)


def write(shard, table, values):
    with shard.tables[table.name].writer() as writer:
        writer.extend({"value": values})


def remake(shard):
    for epoch, tables in ((2, (KEPT,)), (3, (REMADE, KEPT))):
        shard.config = dataclasses.replace(
            shard.config, epoch=epoch, tables=tables, removed=((REMADE.name, 2),)
        )
        run(shard.state, settings.adopt(shard.state, shard.config), 0.0)
    shard.tables = clients_of(shard.state, shard._between_requests)


@pytest.mark.filterwarnings("ignore:.*started without 2 items of table 'kept'")
@pytest.mark.parametrize("new_values", [np.array([50]), np.array([[0.5, 0.25]], np.float32)])
def test_damage_elsewhere_does_not_bring_the_old_items_back(tmp_path, new_values):
    shard = Shard(tmp_path, config_of(REMADE, KEPT))
    for table, values in ((KEPT, [0, 1]), (KEPT, [2, 3]), (REMADE, [1, 2, 3])):
        write(shard, table, np.array(values))
    remake(shard)
    write(shard, REMADE, new_values)
    shard = shard.after_kill()
    shard.kill()
    path = segments(tmp_path)[0]
    flip(path, records_of(path)[0].offset + 6)

    shard = shard.start_again()
    assert next(shard.tables["remade"].scan())["value"].tolist() == new_values.tolist()
    assert next(shard.tables["kept"].scan())["value"].tolist() == [2, 3]
    shard.kill()


def test_the_log_stays_short_when_the_new_items_are_far_smaller(tmp_path):
    shard, random = Shard(tmp_path, config_of(REMADE, KEPT)), np.random.default_rng(0)

    def turn_over(writes):
        for _ in range(writes):
            write(shard, KEPT, random.random((50, 125)))
        shard.finish_maintenance()

    write(shard, REMADE, random.random((1, 20_000)))
    turn_over(40)
    remake(shard)
    write(shard, REMADE, np.arange(1000))
    turn_over(100)
    assert disk_bytes(tmp_path) < 1 << 20
    shard.kill()


def test_an_inventory_of_the_old_table_shows_no_loss_in_the_new(tmp_path):
    shard = Shard(tmp_path, config_of(REMADE, KEPT))
    write(shard, REMADE, np.arange(30))
    before = status.inventory(shard.state)  # It stays after a kill, or on a full disk.
    remake(shard)
    write(shard, REMADE, np.arange(2))
    shard.kill()
    shard = Shard(tmp_path, shard.config, last=before)
    assert (shard.state.parts["remade"].size, shard.state.parts["remade"].lost) == (2, 0)
    shard.kill()
