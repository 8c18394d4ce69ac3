"""What shard 0 takes over from a shard that leaves."""

import replaymesh as rm
from replaymesh.engine.decide import resizing
from replaymesh.engine.machine import run
from tests.storage.embedded import config_of, new_state
from tests.storage.shards import SMALL_BUDGET


def test_busy_shards_keep_their_latest_receipts_and_a_repeat_counts_once():
    config = config_of(rm.Table(capacity=10))
    heir, leaver = (new_state(config, SMALL_BUDGET, None, ordinal) for ordinal in (0, 1))
    leaver.parts["replay"].ledger.inserted = 1000
    for key in range(10_000):
        heir.receipts.note_finished(100_000 + key)
        leaver.receipts.note_finished(200_000 + key)
    run(leaver, resizing.bequeath(leaver, 99), 0.0)
    for _ in range(2):
        run(heir, resizing.inherit(heir, *resizing.offer(leaver), 0.0), 0.0)
    assert heir.parts["replay"].ledger.inserted == 1000
    latest = [*range(108_000, 110_000), *range(208_000, 210_000)]
    assert all(map(heir.receipts.has_finished, latest))
