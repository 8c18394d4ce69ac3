"""Ids that have been through float64, which rounds those of every shard but the first."""

import numpy as np
import pytest

from tests.contract.helpers import told


@pytest.fixture
def buffer(buffer_on):
    buffer = buffer_on(3, capacity=3000)
    for shard in range(3):
        with buffer.writer(shard=shard) as writer:
            writer.extend({"x": np.arange(400)})
    return buffer


@pytest.mark.parametrize("call", ["update_priorities", "delete"])
def test_they_are_noticed_also_in_small_batches(buffer, call):
    with told("rounded to float64"):
        for _ in range(40):
            ids = buffer.sample(4).ids.astype(float).astype(np.int64)
            buffer.delete(ids) if call == "delete" else buffer.update_priorities(ids, 1.0)


def test_true_ids_that_are_all_round_earn_no_warning(buffer):
    ids = np.concatenate([batch.ids for batch in buffer.scan()])
    buffer.update_priorities(ids[ids % 16 == 0], 2.0)
    buffer.update_priorities(ids, 3.0)
    assert buffer.delete(ids[ids % 16 == 0]) == 75
