"""`helm upgrade` from each earlier release, with its own chart, image and clients."""

import contextlib
import subprocess

import pytest

from tests.cluster.client_pod import ClientPod
from tests.cluster.cluster import (
    IMAGE,
    RELEASE,
    ROOT,
    eventually,
    follow,
    helm,
    install_operator,
    kubectl,
    operator_pods,
    run,
)
from tests.cluster.traffic import Traffic

pytestmark = [pytest.mark.node, pytest.mark.second_cluster]
_LINES = (ROOT / "tests" / "compatibility" / "releases.txt").read_text().splitlines()
COMMITS = [line for line in _LINES if line and not line.startswith("#")]
CRD = "crd/replaybuffers.replaymesh.dev"
CAPACITY = 100_000
#: Prints a digest of every item's number and priority, and their count.
CONTENTS = """
import hashlib, replaymesh as rm
with rm.connect() as buffer:
    items = sorted(
        (int(number), float(priority))
        for batch in buffer.scan(8192)
        for number, priority in zip(batch["number"], batch.priorities)
    )
print(hashlib.sha256(repr(items).encode()).hexdigest(), len(items))
"""


def install_release(commit, image, folder):
    """On a cluster that has never seen a later CRD."""
    helm("uninstall", RELEASE, "--ignore-not-found", "--wait")
    kubectl("delete", CRD, "--ignore-not-found")
    chart = subprocess.check_output(["git", "archive", f"{commit}:helm/replaymesh"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=chart, check=True)
    install_operator(chart=folder, image=image)


def images(pods):
    return {container["image"] for pod in pods for container in pod["spec"]["containers"]}


def schema():
    return kubectl("get", CRD, "-ojsonpath={.spec}")


def assert_runs(client, commit):
    code = "import inspect, replaymesh; print(inspect.getsource(replaymesh), end='')"
    source = run("git", "-C", ROOT, "show", f"{commit}:client/replaymesh/__init__.py")
    assert run(*client.in_client_pod("python", "-c", code)) == source


@pytest.mark.parametrize("commit", COMMITS)
def test_old_shards_and_clients_go_on_and_a_restart_keeps_every_item(namespace, tmp_path, commit):
    old_image = f"{IMAGE.rpartition(':')[0]}:{commit}"
    install_release(commit, old_image, tmp_path)
    old_schema = schema()
    spec = {"shards": 2, "tables": [{"capacity": CAPACITY}]}
    stored = namespace.buffer("stored", storage={"size": "1Gi"}, **spec)
    memory = namespace.buffer("memory", **spec)
    buffers = (stored, memory)
    clients = {
        buffer: [ClientPod(buffer, "old", old_image), ClientPod(buffer, "new")]
        for buffer in (stored.settled(), memory.settled())
    }
    assert_runs(clients[stored][0], commit)

    with contextlib.ExitStack() as stack:
        traffic = {
            buffer: [
                stack.enter_context(Traffic(client, prefill=5000, series=series))
                for series, client in enumerate(clients[buffer])
            ]
            for buffer in buffers
        }
        processes = {buffer: buffer.processes() for buffer in buffers}
        credentials = namespace.secret("stored-connection")

        def old_shards_go_on():
            for buffer in buffers:
                assert buffer.settled().processes().items() >= processes[buffer].items()
                assert images(buffer.owned("pods")) == {old_image}
                for each in traffic[buffer]:
                    each.flows()

        install_operator()
        eventually(lambda: images(operator_pods()) == {IMAGE}, "the old operator to go")
        assert schema() != old_schema
        # After these edits, only the new operator can have called them settled.
        table = {"capacity": 2 * CAPACITY}
        memory.edit(tables=[table])
        stored.edit(tables=[table, {"name": "spare", "capacity": 10}])
        old_shards_go_on()
        assert namespace.secret("stored-connection") == credentials

        for shards in (3, 2):
            for buffer in buffers:
                buffer.scale(shards)
            old_shards_go_on()
            for buffer in buffers:
                assert buffer.status()["readyShards"] == len(buffer.owned("pods")) == shards

        stored.annotate("remove-tables", "spare")
        stored.edit(tables=[table])
        follow(stored.wait_for("Settled", "ShardsTooOld"), "annotate")
        memory.annotate("restart", "onto the new image")
        advice = memory.wait_for("Settled", "RestartNeedsApproval")
        assert memory.processes() == processes[memory]

        # Without storage, the status says how to carry the items across.
        assert "`replaymesh save` and `replaymesh load`" in advice
        count = sum(each.lost_nothing() for each in traffic[memory])
        in_pod = clients[memory][1].in_client_pod
        contents = run(*in_pod("python", "-c", CONTENTS))
        assert contents.endswith(f" {count}\n")
        address = memory.status()["address"]
        run(*in_pod("replaymesh", "save", address, "/tmp/archive"))
        follow(advice, "annotate")
        assert images(memory.restarted(processes[memory]).owned("pods")) == {IMAGE}
        run(*in_pod("replaymesh", "load", address, "/tmp/archive"))
        assert run(*in_pod("python", "-c", CONTENTS)) == contents

        assert images(stored.restarted(processes[stored]).owned("pods")) == {IMAGE}
        assert [each["name"] for each in stored.status()["tables"]] == ["replay"]
        for each in traffic[stored]:
            each.lost_nothing()
        assert "DataLost" not in stored.events()
