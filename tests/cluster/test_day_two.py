"""Edits to a running buffer, and damage to what the operator made for it."""

import json
import re
import subprocess
import time

from tests.cli.command import output_of
from tests.cluster.cluster import CHILD_KINDS, CONTEXT, eventually, follow, pod_spec, run
from tests.docs.pages import blocks

REPAIR_SECONDS = 15
LIVE_SECONDS = 10


def contents(buffer):
    """What each child says, less what the API server adds to a new object."""
    return {
        (child["kind"], child["metadata"]["name"]): (
            child.get("spec") or child.get("data"),
            child["metadata"]["labels"],
        )
        for child in buffer.owned(CHILD_KINDS)
    }


def test_edited_and_deleted_children_are_repaired_without_a_restart(namespace):
    buffer = namespace.buffer(encryption=True).settled()
    buffer.fill(10)
    intact, processes = contents(buffer), buffer.processes()

    def repaired():
        eventually(lambda: contents(buffer) == intact, "the repair", REPAIR_SECONDS)

    namespace.patch("service", "replay", {"spec": {"selector": {"extra": "label"}}})
    namespace.patch("configmap", "replay-config", {"data": {"config.json": "{}"}})
    namespace.patch("secret", "replay-connection", {"stringData": {"REPLAYMESH_TOKEN": "x"}})
    namespace.patch("networkpolicy", "replay", {"spec": {"ingress": [{}]}})
    namespace.patch("pdb", "replay", {"metadata": {"labels": {"replaymesh.dev/buffer": None}}})
    namespace.kubectl("set", "image", "statefulset/replay", "shard=absent:1")
    repaired()
    namespace.kubectl("delete", "--cascade=orphan", "statefulset/replay")
    repaired()
    others = CHILD_KINDS.removeprefix("statefulsets,")
    namespace.kubectl("delete", others, "-l", "replaymesh.dev/buffer=replay", "--wait=false")
    repaired()

    assert buffer.settled().processes() == processes
    assert buffer.size() == 10


def test_live_settings_and_new_tables_arrive_without_a_restart(namespace):
    name = "n" * 52  # The longest that is allowed must get pods too.
    buffer = namespace.buffer(name, shards=2).settled()
    buffer.fill(100)
    processes = buffer.processes()

    buffer.edit(tables=[{"capacity": 10}, {"name": "added", "capacity": 500}], defaultTable="added")
    buffer.settled(LIVE_SECONDS)
    printed = buffer.python("""
        with rm.connect(table="replay") as old, rm.connect() as new:
            new.extend({"x": np.arange(7)})
            new.flush()
            print(old.stats().capacity, len(old) <= 10, len(new))
            try:
                old.configure(alpha=0.1)
            except rm.Error as error:
                print(error)
    """)
    assert printed.startswith("10 True 7\n") and "ReplayBuffer" in printed
    eventually(lambda: buffer.status()["tables"][1]["size"] == 7, "the size in the status")
    assert buffer.processes() == processes

    def versions():
        objects = [buffer.get(), *buffer.owned(CHILD_KINDS), *namespace.find("events")]
        ours = (o for o in objects if o.get("involvedObject", {}).get("kind") != "Pod")
        return {o["metadata"]["uid"]: o["metadata"]["resourceVersion"] for o in ours}

    def is_left_alone():
        before = versions()
        time.sleep(12)  # Longer than the operator takes to ask the shards again.
        return versions() == before

    # The rates fall to 0 first, and the bytes change when a shard closes an idle writer's blocks.
    eventually(is_left_alone, "the writes to end")


def test_a_restart_that_would_lose_data_waits_for_approval(namespace):
    buffer = namespace.buffer().settled()
    buffer.fill(10)
    processes = buffer.processes()
    container = {"name": "shard", "env": [{"name": "TEAM", "value": "rl"}]}
    template = {"metadata": {"labels": {"team": "rl"}}, "spec": {"containers": [container]}}
    buffer.edit(memory="300Mi", podTemplate=template)
    message = buffer.wait_for("Settled", "RestartNeedsApproval")
    assert (buffer.size(), buffer.processes()) == (10, processes)

    follow(message, "annotate")
    (pod,) = buffer.restarted(processes).owned("pods")
    (shard,) = pod["spec"]["containers"]
    assert shard["resources"]["limits"]["memory"] == "300Mi"
    assert pod["metadata"]["labels"]["team"] == "rl"
    assert [variable["name"] for variable in shard["env"]] == ["POD_NAME", "TEAM"]

    buffer.annotate("allow-data-loss", None)
    buffer.edit(memory="256Mi")
    buffer.wait_for("Settled", "RestartNeedsApproval")


def test_a_lower_memory_waits_until_the_stored_items_fit(namespace):
    tables = [{"capacity": 4000}]
    buffer = namespace.buffer(memory="300Mi", storage={"size": "1Gi"}, tables=tables).settled()
    buffer.python("""
        with rm.connect() as buffer:
            for _ in range(16):
                buffer.extend({"obs": np.random.default_rng(0).random((250, 2048))})
    """)
    processes = buffer.processes()
    buffer.edit(memory="192Mi")
    assert "lower a table's capacity" in buffer.wait_for("Settled", "RestartNeedsApproval")
    assert (buffer.size(), buffer.processes()) == (4000, processes)

    buffer.edit(tables=[{"capacity": 1000}])
    (pod,) = buffer.restarted(processes).owned("pods")
    assert pod["spec"]["containers"][0]["resources"]["limits"]["memory"] == "192Mi"
    assert buffer.size() == 1000


def test_a_namesake_is_never_taken_over(namespace):
    namespace.kubectl("create", "secret", "generic", "replay-connection", "--from-literal=a=b")
    theirs = namespace.get("secret", "replay-connection")
    buffer = namespace.buffer(suspend=True, storage={"size": "1Gi"})
    assert "Secret replay-connection" in buffer.wait_for("Ready", "NameTaken")
    assert namespace.get("secret", "replay-connection") == theirs
    assert buffer.owned(CHILD_KINDS) == []
    namespace.kubectl("delete", "secret", "replay-connection")
    buffer.settled()


def test_a_paused_buffer_is_left_alone(namespace):
    buffer = namespace.buffer(suspend=True, storage={"size": "1Gi"}).settled()
    buffer.annotate("paused", "true")
    buffer.wait_for("Settled", "Paused")
    namespace.kubectl("delete", "service", "replay")
    buffer.edit(tables=[{"capacity": 77}])
    buffer.wait_for("Settled", "Paused")

    def capacity():
        config = json.loads(namespace.get("configmap", "replay-config")["data"]["config.json"])
        return config["tables"][0]["capacity"]

    assert (namespace.get("service", "replay"), capacity()) == (None, 1000)
    buffer.annotate("paused", None)
    buffer.settled(REPAIR_SECONDS)
    assert namespace.get("service", "replay") and capacity() == 77


def test_a_one_shard_buffer_does_not_block_a_drain(namespace):
    buffer = namespace.buffer().settled()
    processes = buffer.processes()
    eventually(lambda: namespace.get("pdb", "replay")["status"]["currentHealthy"], "the budget")
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "replay-0"}}
    path = f"/api/v1/namespaces/{namespace.name}/pods/replay-0/eviction"
    namespace.kubectl("create", "--raw", path, "-f", "-", stdin=json.dumps(eviction))
    buffer.restarted(processes)


def test_a_table_is_removed_only_once_an_annotation_names_it(namespace):
    kept, other = {"capacity": 1000}, {"name": "other", "capacity": 50}
    buffer = namespace.buffer(shards=2, storage={"size": "1Gi"}, tables=[kept, other]).settled()
    buffer.fill(10)
    buffer.python("with rm.connect(table='other') as b: b.extend({'x': np.arange(20)})")
    processes = buffer.counted(30).processes()

    buffer.edit(tables=[kept])
    buffer.warned("Settled", "RemovalNeedsApproval")
    # Put back with another fixed setting, it is another table.
    buffer.edit(tables=[kept, other | {"sampler": "uniform"}])
    message = buffer.wait_for("Settled", "RemovalNeedsApproval")
    assert buffer.python("print(len(rm.connect(table='other')))") == "20"
    follow(message, "annotate")
    eventually(lambda: "TableRemoved" in buffer.events(), "the removal")
    anew = "with rm.connect(table='other') as b: b.add({'y': 1.0}); b.flush(); print(len(b))"
    assert buffer.settled().python(anew) == "1"

    buffer.edit(tables=[kept])
    assert [table["name"] for table in buffer.settled().status()["tables"]] == ["replay"]
    assert buffer.processes() == processes and "DataLost" not in buffer.events()
    namespace.kubectl("delete", "pod", "replay-0")
    assert buffer.restarted(processes, 1).size() == 10


def test_inherited_metadata_reaches_every_child_and_leaves_again_with_no_restart(namespace):
    stored = namespace.buffer(storage={"size": "1Gi"}, inheritedMetadata={"labels": {"old": "x"}})
    bare = namespace.buffer("bare", allowedNamespaces=["team-a"])
    processes = stored.settled().processes() | bare.settled().processes()

    def metadata(part, key):
        children = stored.owned(f"{CHILD_KINDS},pods,pvc")
        return [child["metadata"].get(part, {}).get(key) for child in children]

    def is_safe_to_evict(buffer):
        annotations = buffer.owned("pods")[0]["metadata"]["annotations"]
        return annotations.get("cluster-autoscaler.kubernetes.io/safe-to-evict")

    assert metadata("labels", "old") == ["x"] * 9
    labels = {"old": None, "team": "rl", "replaymesh.dev/buffer": "other"}
    stored.edit(inheritedMetadata={"labels": labels, "annotations": {"note": "a b"}})
    stored.settled()
    assert (metadata("labels", "team"), metadata("annotations", "note")) == (
        ["rl"] * 9,
        ["a b"] * 9,
    )
    assert metadata("labels", "old") == [None] * 9

    assert (is_safe_to_evict(bare), is_safe_to_evict(stored)) == ("false", None)
    allowed = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "true"}
    bare.edit(inheritedMetadata={"annotations": allowed})
    assert is_safe_to_evict(bare.settled()) == "true"
    assert stored.processes() | bare.processes() == processes
    sources = bare.owned("networkpolicies")[0]["spec"]["ingress"][0]["from"]
    assert sources[-1]["namespaceSelector"]["matchLabels"] == {
        "kubernetes.io/metadata.name": "team-a"
    }


def test_a_port_forward_to_one_shard_is_enough_for_status(namespace):
    buffer = namespace.buffer(shards=2, encryption=True).settled()
    buffer.fill(600)
    where = ("--context", CONTEXT, "--namespace", namespace.name)
    forward = ["kubectl", *where, "port-forward", "--address=127.0.0.1", "replay-1", ":7450"]
    with subprocess.Popen(forward, stdout=subprocess.PIPE, text=True) as process:
        try:
            address = re.search(r"127\.0\.0\.1:\d+", process.stdout.readline())[0]
            secret = namespace.secret("replay-connection")
            status = json.loads(output_of("status", address, "--json", "--timeout=30", **secret))
        finally:
            process.terminate()
    assert [shard["state"] for shard in status["shards"]] == ["ready", "ready"]
    assert status["tables"][0]["size"] == 600


def test_a_sweeps_buffer_keeps_its_autoscalers_count_and_goes_with_its_job(namespace):
    stored = {"suspend": True, "storage": {"size": "1Gi"}}
    buffer = namespace.buffer("run-17", **stored)
    buffer.scale(3)
    assert namespace.buffer("run-17", **stored).settled().get()["spec"]["shards"] == 3

    pod = pod_spec(["true"], "run-17-connection") | {"restartPolicy": "Never"}
    spec = {"ttlSecondsAfterFinished": 0, "suspend": True, "template": {"spec": pod}}
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "run-17"}, "spec": spec}
    namespace.apply(job)
    (script,) = (block for block in blocks("kubernetes", "sh") if "ownerReferences" in block)
    where = f"kubectl --context {CONTEXT} --namespace {namespace.name}"
    run("bash", "-ec", script.replace("kubectl", where))
    namespace.patch("job", "run-17", {"spec": {"suspend": False}})
    eventually(lambda: not buffer.get() and not buffer.owned(CHILD_KINDS), "the buffer to go")
