"""Clients that have no cluster DNS and no route to the pods, and so work through one address."""

import json

import pytest
import yaml

import replaymesh as rm
from tests.cluster.cluster import ROOT, eventually
from tests.cluster.outside import Outside
from tests.cluster.traffic import Traffic

pytestmark = pytest.mark.node

EXAMPLE = ROOT / "examples" / "apex_cartpole.py"
TABLES = yaml.safe_load((ROOT / "examples/kubernetes/buffer.yaml").read_text())["spec"]["tables"]
NODE_PORT = {"encryption": True, "expose": {"type": "NodePort"}}
#: The example's learner. Until a line arrives it trains slowly and no score counts, so that the
#: whole resize falls into the training.
LEARNER = f"""
import select, sys
sys.path.insert(0, {str(EXAMPLE.parent)!r})
import apex_cartpole as example

def evaluate(*arguments, score=example.evaluate):
    return score(*arguments) if select.select([sys.stdin], [], [], 1.5)[0] else 0

example.evaluate = evaluate
with example.rm.connect() as buffer:
    sys.exit(not example.learn(buffer, None, 60_000))
"""


@pytest.fixture
def outside(tmp_path):
    with Outside(tmp_path) as machine:
        yield machine


@pytest.mark.parametrize(("way", "shards"), [("port-forward", 2), ("node-port", 4)])
def test_cartpole_learns_during_a_resize_to_three_shards_and_is_saved(
    namespace, outside, tmp_path, way, shards
):
    exposure = NODE_PORT if way == "node-port" else {}
    buffer = namespace.buffer(shards=shards, tables=TABLES, **exposure).settled()
    if exposure:
        outside.use(buffer, buffer.status()["externalAddress"])
    else:
        outside.use(buffer, outside.forward(namespace, "replay-0"))

    actor = outside.start_python(EXAMPLE, "--role", "actor")
    learner = outside.start_python("-c", LEARNER)
    assert "updates   250" in learner.stdout.readline()
    buffer.scale(3)
    assert buffer.settled().status()["shards"] == 3
    outside.assert_cut_off_from(buffer)
    assert learner.poll() is None
    log = learner.communicate("resized\n", timeout=300)[0]
    assert learner.returncode == 0 and "Learnt:" in log, log
    assert actor.poll() is None
    actor.kill()
    actor.wait()

    status = json.loads(outside.replaymesh("status", "--json"))
    assert [shard["state"] for shard in status["shards"]] == ["ready"] * 3
    outside.replaymesh("save", outside.environment["REPLAYMESH_ADDRESS"], tmp_path / "archive")
    saved = rm.Buffer(TABLES[0])
    saved.load(tmp_path / "archive")
    # One shard holds a third of the capacity at most. The operator counts by the pods' addresses.
    assert len(saved) > TABLES[0]["capacity"] * 0.7
    eventually(lambda: buffer.status()["items"] == len(saved), "the same count in the status", 30)


def test_each_step_is_stored_once_when_a_writers_entry_pod_is_deleted(namespace, outside):
    tables = [{"capacity": 1_000_000}]
    buffer = namespace.buffer(shards=3, storage={"size": "1Gi"}, tables=tables, **NODE_PORT)
    address = buffer.settled().status()["externalAddress"]
    outside.use(buffer, address)
    outside.assert_cut_off_from(buffer)

    with Traffic(buffer, 1000, per_second=500, outside=outside) as traffic:
        before, entries = buffer.processes(), outside.entry_pods(buffer)
        assert entries
        namespace.kubectl("delete", "pod", *entries, "--wait=false")
        buffer.restarted(before, len(entries))
        assert traffic.lost_nothing() > 1000
    assert buffer.status()["externalAddress"] == address
