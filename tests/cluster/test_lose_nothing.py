"""Numbered items and live traffic, through everything that happens to pods."""

from pathlib import Path

import pytest

from replaymesh.model.settings.table import table_to_manifest
from tests.cluster.traffic import Traffic
from tests.failures import crowd

CAPACITY = 200_000
CROWD = f"""{Path(crowd.__file__).read_text()}
with Crowd(rm, WRITERS) as writers:  # Each calls rm.connect().
    writers.offer(10 * 256 * 2**20)
with rm.connect() as buffer:
    check(buffer.sample(8))
    print(writers.steps, buffer.stats().inserted, buffer.stats().bytes)
"""


def test_pod_deletion_restart_suspension_and_resizing_lose_nothing(namespace):
    tables = [{"capacity": CAPACITY}]
    buffer = namespace.buffer(shards=2, storage={"size": "1Gi"}, tables=tables).settled()
    with Traffic(buffer, prefill=CAPACITY * 9 // 10) as traffic:
        before = buffer.processes()
        namespace.kubectl("delete", "pod", "replay-0")
        buffer.restarted(before, count=1)
        traffic.flows()

        before = buffer.processes()
        buffer.edit(memory="320Mi")
        buffer.restarted(before)
        traffic.flows()

        buffer.edit(suspend=True)
        assert buffer.settled().owned("pods") == []
        buffer.edit(suspend=False)
        buffer.settled()
        traffic.flows()

        for shards in (4, 1):
            buffer.scale(shards)
            status = buffer.settled().status()
            assert status["readyShards"] == len(status["endpoints"]) == shards
            assert len(buffer.owned("pods")) == len(buffer.owned("pvc")) == shards
            traffic.flows()

        assert CAPACITY * 0.9 < traffic.lost_nothing() < CAPACITY * 0.95


@pytest.mark.exclusive  # for its load
@pytest.mark.parametrize(("writers", "spec"), [(200, {}), (1000, {"storage": {"size": "1Gi"}})])
def test_a_small_shard_offered_ten_times_its_memory_is_never_oom_killed(namespace, writers, spec):
    tables = [table_to_manifest(crowd.table())]
    buffer = namespace.buffer(memory="256Mi", tables=tables, **spec).settled()
    processes = buffer.processes()
    written, inserted, held_bytes = map(int, buffer.python(f"WRITERS = {writers}\n{CROWD}").split())
    assert inserted == written and held_bytes > 80 * 2**20
    assert buffer.processes() == processes
    assert buffer.owned("pods")[0]["status"]["containerStatuses"][0]["restartCount"] == 0
