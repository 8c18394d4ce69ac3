"""Nodes lose their power or their network, under traffic. One failure serves several buffers."""

import contextlib
import json
import time

import pytest

from tests.cluster.cluster import eventually, follow, install_operator, kubectl
from tests.cluster.doomed_shard import DoomedShard
from tests.cluster.nodes import (
    CONTROL,
    ON_CONTROL,
    RESERVED,
    Worker,
    impatient_buffer,
    placement,
    safe_client,
)
from tests.cluster.traffic import Traffic

pytestmark = [pytest.mark.node, pytest.mark.second_cluster]
SAFE, DOOMED, DELETED = Worker(2), Worker(3), Worker(4)
START_EMPTY = {"onVolumeLost": "StartEmpty"}


@pytest.fixture(scope="module", autouse=True)
def operator_on_the_control_node():
    install_operator("--set-json", f"nodeSelector={json.dumps(ON_CONTROL)}")


@pytest.fixture
def under_traffic(namespace):
    """Gives a DoomedShard for each pair of a buffer and a worker."""
    SAFE.boot()
    DOOMED.boot()

    def start(*pairs):
        clients = [safe_client(buffer) for buffer, _ in pairs]
        shards = []
        for client, (buffer, worker) in zip(clients, pairs, strict=True):
            buffer.settled()
            traffic = stack.enter_context(Traffic(client, prefill=3000, waits=False))
            shards.append(DoomedShard(buffer, client, traffic, worker))
        for shard in shards:
            shard.wait_until_counted()
        return shards

    with contextlib.ExitStack() as stack:
        yield start


def spread_buffers(namespace):
    """Without storage, and with volumes that any node can mount. Nothing tells them where to go."""
    return [
        (impatient_buffer(namespace, "memory", 3), DOOMED),
        (impatient_buffer(namespace, "movable", 3, storage={"size": "1Gi"}), DOOMED),
    ]


def assert_spread(*shards):
    for shard in shards:
        assert sorted(placement(shard.buffer)) == [SAFE.name, DOOMED.name, CONTROL]


def assert_left_alone(*shards):
    """Their pods were evicted, but may still be writing to their volumes."""
    for shard in shards:
        assert shard.has_first_pod() and shard.pod()["metadata"]["deletionTimestamp"]
        assert shard.has_first_claim() and DOOMED.name in shard.reports("NodeLost")
        shard.traffic.flows()


def test_a_partition_that_heals_loses_only_what_was_in_memory(namespace, under_traffic):
    pinned = impatient_buffer(namespace, "pinned", 2, disks=[SAFE, DOOMED], recovery=START_EMPTY)
    shards = memory, movable, pinned = under_traffic(*spread_buffers(namespace), (pinned, DOOMED))
    assert_spread(memory, movable)

    kubectl("cordon", DOOMED.name)
    DOOMED.link("down")
    cut_at = time.monotonic()
    for shard in shards:
        shard.note_the_cut()
    movable.reports("NodeLost")
    print(f"noticed after {time.monotonic() - cut_at:.0f} s")
    memory.heals()
    print(f"replaced after {time.monotonic() - cut_at:.0f} s")
    assert memory.buffer.events()["NodeLost"] == "Warning"
    assert_left_alone(movable, pinned)

    # Its kubelet would end the replaced pod at once, so that is the last to get its network back.
    DOOMED.link("pods")
    eventually(lambda: "has been replaced" in memory.ask_first_pod(), "it to turn clients away")
    for shard in shards:
        shard.traffic.flows()

    DOOMED.link("up")
    movable.heals()
    # Its volume is on a node that is only cordoned.
    pinned.reports("Unschedulable")
    assert pinned.has_first_claim()
    kubectl("uncordon", DOOMED.name)
    pinned.heals()

    memory.lost_only_its_items()
    movable.lost_nothing()
    pinned.lost_nothing()


def test_after_a_power_loss_the_advice_brings_every_buffer_back(namespace, under_traffic):
    DELETED.boot()
    kubectl("taint", "node", DELETED.name, f"{RESERVED}:NoSchedule")
    waiting = impatient_buffer(namespace, "waiting", 2, disks=[SAFE, DOOMED])
    emptied = impatient_buffer(namespace, "emptied", 2, disks=[DOOMED, SAFE], recovery=START_EMPTY)
    reserved = {"tolerations": [{"key": RESERVED, "operator": "Exists"}], "recovery": START_EMPTY}
    orphaned = impatient_buffer(namespace, "orphaned", 2, disks=[SAFE, DELETED], **reserved)
    shards = memory, movable, waiting, emptied, orphaned = under_traffic(
        *spread_buffers(namespace), (waiting, DOOMED), (emptied, DOOMED), (orphaned, DELETED)
    )
    assert_spread(memory, movable)

    DOOMED.cut_power()
    DELETED.cut_power()
    cut_at = time.monotonic()
    for shard in shards:
        shard.note_the_cut()
    kubectl("delete", "node", DELETED.name)  # As a cloud does with a machine that is gone.
    advice = movable.reports("NodeLost")
    print(f"noticed after {time.monotonic() - cut_at:.0f} s")
    waiting.buffer.scale(1)
    memory.heals()
    print(f"replaced after {time.monotonic() - cut_at:.0f} s")
    assert_left_alone(movable, waiting, emptied)

    follow(advice, "taint")
    advised_at = time.monotonic()
    movable.heals()
    print(f"the volume had followed {time.monotonic() - advised_at:.0f} s after the taint")
    emptied.heals()
    assert not emptied.has_first_claim()

    advice = waiting.reports("VolumeLost")
    assert waiting.claim_name in advice and waiting.has_first_claim()
    waiting.traffic.flows()
    follow(advice, "delete")
    assert waiting.buffer.settled().status()["shards"] == 1
    assert placement(waiting.buffer) == [SAFE.name]
    orphaned.heals()
    print(f"all were back after {time.monotonic() - cut_at:.0f} s")

    # The machine returns with its old disks, and none of their items may return with it.
    processes = [shard.buffer.processes() for shard in shards]
    DOOMED.boot()
    movable.lost_nothing()
    for shard in (memory, waiting, emptied, orphaned):
        shard.lost_only_its_items()
    assert [shard.buffer.settled().processes() for shard in shards] == processes
