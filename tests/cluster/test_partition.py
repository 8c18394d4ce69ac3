"""A shard cut off by the network, which then returns at another IP address. It needs no cluster.

The scenario runs in network and mount namespaces of its own, so it needs root.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

import replaymesh as rm
from replaymesh.protocol import messages as m
from tests.failures.support import (
    Shard,
    Traffic,
    ask,
    assert_each_number_once,
    config_for,
    eventually,
)

NEAR, FAR, MOVED = "10.0.0.1", "10.0.0.2", "10.0.0.3"


@pytest.mark.node
@pytest.mark.exclusive
def test_a_partition_stalls_nobody_and_the_shard_is_taken_back_at_its_new_address():
    isolated = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
    scenario = [sys.executable, "-m", "tests.cluster.test_partition"]
    subprocess.run([*isolated, *scenario], check=True, timeout=100, cwd=Path(__file__).parents[2])


def run(command):
    subprocess.run(command.split(), check=True)


def inserted_at(host):
    return ask(f"{host}:7450", m.Inspect()).report.tables["replay"].inserted


def partition_and_move(folder):
    hosts = folder / "hosts"
    hosts.write_text(f"{NEAR} shard-0\n{FAR} shard-1\n")
    for command in (
        f"mount --bind {hosts} /etc/hosts",
        "mount -t tmpfs none /run",
        "ip link set lo up",
        "ip netns add far",
        "ip link add near type veth peer name far netns far",
        f"ip address add {NEAR}/24 dev near",
        f"ip -n far address add {FAR}/24 dev far",
        "ip link set near up",
        "ip -n far link set far up",
    ):
        run(command)

    config, far_away = config_for(["shard-0:7450", "shard-1:7450"]), ("ip", "netns", "exec", "far")
    with (
        Shard(folder, config, 0, host=NEAR),
        Shard(folder, config, 1, host="0.0.0.0", launcher=far_away),
    ):
        inserted_at(FAR)
        with Traffic("shard-0:7450") as traffic:
            traffic.watch_inserts(lambda: inserted_at(NEAR))
            eventually(lambda: inserted_at(FAR))
            # Packets now vanish, and no connection is closed.
            run(f"ip -n far address delete {FAR}/24 dev far")
            time.sleep(3)
            traffic.assert_nobody_stalled()

            run(f"ip -n far address add {MOVED}/24 dev far")
            before = inserted_at(MOVED)
            hosts.write_text(f"{NEAR} shard-0\n{MOVED} shard-1\n")
            eventually(lambda: inserted_at(MOVED) > before + 1000)
            traffic.assert_nobody_stalled()
        with rm.connect("shard-0:7450") as buffer:
            assert_each_number_once(buffer, traffic.written)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        partition_and_move(Path(scratch))
