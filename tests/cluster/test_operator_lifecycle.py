"""The operator is stopped, upgraded, narrowed and removed, and buffers do not notice."""

import shutil
import subprocess
import time

import pytest

from tests.cluster.cluster import (
    CHART,
    CHILD_KINDS,
    OPERATOR,
    RELEASE,
    ROOT,
    SYSTEM,
    Buffer,
    Namespace,
    Refused,
    eventually,
    helm,
    install_operator,
    kubectl,
    manifest,
    operator_metrics,
    operator_pods,
    run,
    scale_operator,
)
from tests.cluster.traffic import Traffic

pytestmark = pytest.mark.exclusive
SUSPENDED = {"suspend": True, "storage": {"size": "1Gi"}}
TESTCLUSTER = ROOT / "tests" / "cluster" / "testcluster"
#: Connects, writes and draws until its input ends, and prints the longest that a round took.
NEWCOMERS = """
import select, sys, time, replaymesh as rm
longest = 0
print("running", flush=True)
while not select.select([sys.stdin], [], [], 0.1)[0]:
    began = time.monotonic()
    with rm.connect() as buffer:
        buffer.add({"x": 1})
        assert len(buffer.sample(4)) == 4 and buffer.stats().shards == 2
    longest = max(longest, time.monotonic() - began)
print(longest)
"""


@pytest.mark.second_cluster
def test_a_resize_resumes_after_the_operator_was_away(namespace):
    buffer = namespace.buffer(shards=2, tables=[{"capacity": 100_000}]).settled()
    doomed = namespace.buffer("doomed", **SUSPENDED).settled()
    with Traffic(buffer, prefill=50_000) as traffic:
        # Held back, so that the resize cannot end before the operator has gone.
        namespace.patch("pod", "replay-1", {"metadata": {"finalizers": ["replaymesh.dev/test"]}})
        buffer.scale(1)
        eventually(lambda: buffer.status()["membership"]["shards"] == 1, "the resize to begin")
        scale_operator(0)
        namespace.patch("pod", "replay-1", {"metadata": {"finalizers": None}})
        step = buffer.status()["membership"]
        assert 2 in (step["members"], step["retired"])
        traffic.flows()

        namespace.kubectl("delete", "rb/doomed", "--timeout=15s")
        eventually(lambda: not doomed.owned(CHILD_KINDS), "its children to go")

        scale_operator(1)
        assert buffer.settled().status()["shards"] == len(buffer.owned("pods")) == 1
        traffic.lost_nothing()


@pytest.mark.second_cluster
def test_credentials_are_replaced_everywhere_though_the_operator_missed_the_steps(namespace):
    buffer = namespace.buffer(shards=2, encryption=True, storage={"size": "1Gi"}).settled()
    buffer.fill(10)
    old, processes = namespace.secret("replay-shards"), buffer.processes()
    scale_operator(0)
    buffer.edit(suspend=True)
    namespace.kubectl("delete", "secret/replay-shards", "pod/replay-client")
    buffer.edit(suspend=False)
    scale_operator(1)

    buffer.restarted(processes)
    new = namespace.secret("replay-shards")
    assert not set(old.values()) & set(new.values())
    for pod in processes:
        token = namespace.kubectl("exec", pod, "--", "printenv", "REPLAYMESH_TOKEN")
        assert token.strip() == new["REPLAYMESH_TOKEN"]
    assert Buffer(namespace, "replay").size() == 10


@pytest.mark.node
def test_actors_and_learners_do_not_notice_that_the_api_server_is_away(namespace):
    buffer = namespace.buffer(shards=2).settled()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(buffer.in_client_pod("python", "-c", NEWCOMERS), **pipes) as client:
        assert client.stdout.readline() == "running\n"
        run(TESTCLUSTER, "freeze-api", 10)
        assert float(client.communicate(timeout=60)[0]) < 2
    buffer.edit(tables=[{"capacity": 500}])
    assert buffer.settled().status()["tables"][0]["capacity"] == 500


@pytest.mark.second_cluster
def test_upgrading_and_uninstalling_the_chart_restart_no_shard(namespace, tmp_path):
    helm("test", RELEASE)
    buffer = namespace.buffer(storage={"size": "1Gi"}).settled()
    buffer.fill(10)
    processes = buffer.processes()

    # The next release: its CRD differs, it would make other pods, and it serves few namespaces.
    chart = shutil.copytree(CHART, tmp_path / "chart")
    crd = chart / "files" / "crd.yaml"
    crd.write_text(crd.read_text().replace("An experience replay buffer", "The next release"))
    values = "imagePullSecrets[0].name=registry,networkPolicy.enabled=false"
    doomed = Namespace(f"{namespace.name}-doomed").create()
    watched = f"watchNamespaces={{{doomed.name},{namespace.name}}}"
    install_operator("--set", f"{values},{watched}", chart=chart)
    doomed.buffer(**SUSPENDED).settled()
    kubectl("delete", "namespace", doomed.name)
    assert "The next release" in kubectl("get", "crd", "replaybuffers.replaymesh.dev", "-oyaml")
    eventually(lambda: not buffer.owned("networkpolicies"), "the new operator to act")
    buffer.edit(tables=[{"capacity": 500}])
    assert buffer.settled().processes() == processes
    account = f"--as=system:serviceaccount:{SYSTEM.name}:{OPERATOR}"
    with pytest.raises(Refused, match=r"(?m)^no$"):
        SYSTEM.kubectl("auth", "can-i", "get", "secrets", account)

    # A new process is refused every watch in the namespace that has gone, and serves the other.
    scale_operator(0)
    scale_operator(1)
    buffer.annotate("restart", "now")
    (pod,) = buffer.restarted(processes).owned("pods")
    assert pod["spec"]["imagePullSecrets"] == [{"name": "registry"}]

    # By default kopf would have given up by then.
    def refusals():
        log = SYSTEM.kubectl("logs", f"deployment/{OPERATOR}")
        return "attempt #9" in log

    eventually(refusals, "the watches to be refused nine times", 120)
    buffer.edit(tables=[{"capacity": 600}])
    buffer.settled()
    assert operator_pods()[0]["status"]["containerStatuses"][0]["restartCount"] == 0

    processes = buffer.processes()
    helm("uninstall", RELEASE, "--wait")
    try:
        assert buffer.get() and (buffer.size(), buffer.processes()) == (10, processes)
        # As the manual has it. The CRD still names the release that installed it.
        elsewhere = (RELEASE, CHART, "--namespace", namespace.name, "--dry-run=server")
        with pytest.raises(Refused, match="invalid ownership metadata"):
            helm("install", *elsewhere)
        helm("install", *elsewhere, "--take-ownership")
    finally:
        install_operator()


def test_200_suspended_buffers_fit_in_200_mb_and_leave_the_operator_idle(namespace):
    # A new process, whose memory and watches owe nothing to earlier tests.
    scale_operator(0)
    scale_operator(1)
    SYSTEM.kubectl("rollout", "status", f"deployment/{OPERATOR}", "--timeout=120s")
    namespace.apply(
        *(manifest(f"idle-{n}", **SUSPENDED) for n in range(200)), flags=["--server-side"]
    )

    def work():
        done = ("replaymesh_operator_api_requests_total", "replaymesh_operator_reconciles_total")
        return {name: value for name, value in operator_metrics().items() if name.startswith(done)}

    def quiet_for(seconds):
        before = work()
        time.sleep(seconds)
        return work() == before

    suspended = 'replaymesh_operator_buffers{state="suspended"}'
    eventually(lambda: operator_metrics()[suspended] >= 200, "200 buffers", 180)
    eventually(lambda: quiet_for(3), "the operator to finish", 120)
    states = {b["status"]["conditions"][1]["reason"] for b in namespace.find("rb")}
    assert states == {"AsSpecified"}

    before = operator_metrics()
    assert quiet_for(12)  # Longer than any poll of a buffer that is not settled.
    after = operator_metrics()
    print({name: after[name] - before[name] for name in after if "cpu" in name})
    print("resident bytes:", after["process_resident_memory_bytes"])
    assert after["process_resident_memory_bytes"] < 200e6
    assert after["process_cpu_seconds_total"] - before["process_cpu_seconds_total"] < 0.5
