"""Tables with many features go through all that can be done to one, or can happen to a buffer."""

from unittest import mock

import numpy as np
import pytest

import replaymesh as rm
from tests.failures.support import eventually
from tests.pairs.events import back_up, compact, grow, kill, restart, shrink
from tests.pairs.features import CROWDED, PLAINER, WORKING
from tests.pairs.ledger import Ledger
from tests.pairs.operations import operations_for
from tests.pairs.rig import Rig, naming

pytestmark = pytest.mark.filterwarnings(
    "error::replaymesh.DataWarning", "ignore:.*not through all stages", "ignore:.*maxAttempts"
)
#: Between them, these have every feature but episodes as items.
FEW = [table for table in CROWDED if {"future", "overhang", "stages"}.intersection(table)]
OTHERS = [table for table in CROWDED + PLAINER if table not in FEW]


def operate(rig, folder):
    for ledger in rig.ledgers:
        for operation in operations_for(ledger.features, is_served=True):
            environment = mock.patch.dict("os.environ", rig.server.environment)
            with naming(ledger.features, operation.__name__), environment:
                buffer = rig.refill(ledger)
                operation(ledger, buffer, folder)
                ledger.check_table(buffer)
        rig.refill(ledger)


def go_through(rig, folder, *happenings):
    for event in happenings:
        with naming(event.__name__):
            event(rig, folder)
            rig.each(Ledger.check_table)


def test_served_tables_keep_every_value(tmp_path):
    with Rig(FEW, tmp_path / "data", shards=2) as rig:
        operate(rig, tmp_path)
        go_through(rig, tmp_path, shrink, restart, compact, back_up, grow)


@pytest.mark.load
def test_other_served_tables_keep_every_value_beside_a_spread_topic(tmp_path):
    with Rig(OTHERS, tmp_path / "data", shards=2) as rig:
        operate(rig, tmp_path)
        for seed, event in enumerate((kill, grow, back_up, shrink, restart, compact)):
            # Above the message limit, so that no shard has all of it.
            weights = np.random.default_rng(seed).integers(0, 2**62, 2_400_000)
            version = rig.buffer(rig.ledgers[0]).publish("weights", weights)
            go_through(rig, tmp_path, event)
            with rig.buffer(rig.ledgers[1]).subscribe("weights") as subscription:
                message = eventually(lambda: subscription.latest, seconds=100)
            assert message.version == version and (message.value == weights).all()


@pytest.mark.thorough
@pytest.mark.parametrize("features", CROWDED, ids="-".join)
def test_a_table_in_process_keeps_every_value(features, tmp_path):
    for operation in operations_for(features, is_served=False):
        ledger = Ledger([feature for feature in features if feature != "spill"])
        with naming(operation.__name__), rm.Buffer(ledger.table, seed=0) as buffer:
            ledger.write(buffer)
            operation(ledger, buffer, tmp_path)
            ledger.check_table(buffer)


@pytest.mark.load
def test_each_feature_alone_with_spill_outlives_a_resize_and_a_restart(tmp_path):
    with Rig([pair for pair in WORKING if "spill" in pair], tmp_path / "data", shards=2) as rig:
        rig.each(lambda ledger, _: rig.refill(ledger))
        go_through(rig, tmp_path, shrink, restart)
