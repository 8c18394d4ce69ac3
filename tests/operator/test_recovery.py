"""What counts as a lost node, a lost volume and lost data, and above all what does not."""

import types

import pytest

from replaymesh.model.settings.recovery import Backup
from replaymesh_operator import backups, initialization, lost_volumes, nodes
from replaymesh_operator.api import Api, ApiError
from replaymesh_operator.losses import updated_accounts, why_data_is_lost
from replaymesh_operator.names import STATEFUL_SET
from replaymesh_operator.observed import timestamp
from replaymesh_operator.volumes import why_not_grown
from tests.operator.fake_api import FakeApi
from tests.operator.objects import observed, report

CLAIM = {
    "metadata": {"name": "data-pong-0", "namespace": "rl", "uid": "c1"},
    "spec": {"volumeName": "disk", "resources": {"requests": {"storage": "2Gi"}}},
    "status": {"phase": "Bound"},
}


def shard_pod(*conditions, volumes=(), phase="Running", **metadata):
    named = {"name": "pong-0", "namespace": "rl", "uid": "p1", "creationTimestamp": timestamp(0)}
    creating = {"name": "shard", "state": {"waiting": {"reason": "ContainerCreating"}}}
    return {
        "metadata": named | metadata,
        "spec": {"nodeName": "n1", "volumes": list(volumes)},
        "status": {"phase": phase, "conditions": conditions, "containerStatuses": [creating]},
    }


SILENT = ({"type": "Ready", "status": "False"}, {"type": "ContainersReady", "status": "True"})
EVICTED = {"deletionTimestamp": timestamp(100)}


def test_a_pod_that_its_kubelet_calls_unready_is_on_no_lost_node():
    gated = {"type": "Ready", "status": "False", "reason": "ReadinessGatesNotReady"}
    assert nodes.is_on_lost_node(shard_pod(*SILENT), 0)
    assert not nodes.is_on_lost_node(shard_pod(gated, SILENT[1]), 0)
    assert not nodes.is_on_lost_node(shard_pod(**EVICTED), 159)
    assert nodes.is_on_lost_node(shard_pod(**EVICTED), 160)
    assert not nodes.is_on_lost_node(shard_pod(phase="Succeeded", **EVICTED), 160)


@pytest.mark.parametrize(
    ("pod", "answering", "now", "is_forced"),
    [
        (shard_pod(*SILENT, **EVICTED), set(), 100, True),
        (shard_pod(*SILENT, **EVICTED), set(), 99, False),
        (shard_pod(*SILENT), set(), 1000, False),
        (shard_pod(*SILENT, **EVICTED), {0}, 1000, False),
        (shard_pod(*SILENT, volumes=[{"persistentVolumeClaim": {}}], **EVICTED), set(), 999, False),
    ],
)
def test_only_a_silent_pod_without_a_volume_is_forced_out(pod, answering, now, is_forced):
    api = FakeApi()
    nodes.replace_abandoned_pods(api, observed(pods={0: pod}), answering, now)
    assert api.deleted == [("Pod", "pong-0", True)] * is_forced


def disk(key):
    term = {"matchExpressions": [{"key": key, "operator": "In", "values": ["n1"]}]}
    affinity = {"required": {"nodeSelectorTerms": [term]}}
    return [{"metadata": {"name": "disk"}, "spec": {"nodeAffinity": affinity}}]


def node(ready, *taints):
    spec, conditions = {"taints": [{"key": key} for key in taints]}, [{"type": "Ready"}]
    conditions[0]["status"] = ready
    return [{"metadata": {"name": "n1"}, "spec": spec, "status": {"conditions": conditions}}]


LOCAL = disk("kubernetes.io/hostname")


@pytest.mark.parametrize(
    ("volumes", "found_nodes", "expected"),
    [
        (LOCAL, [], ("VolumeLost", True)),
        (disk("topology.topolvm.io/node"), [], ("VolumeLost", True)),
        (LOCAL, node("Unknown", nodes.OUT_OF_SERVICE), ("VolumeLost", True)),
        ([], [], ("VolumeLost", True)),
        (LOCAL, node("Unknown", "node.kubernetes.io/unreachable"), ("NodeLost", False)),
        (LOCAL, node("True", "node.kubernetes.io/unschedulable"), ("Unschedulable", False)),
        (disk("topology.kubernetes.io/zone"), [], None),
        (403, 403, ("VolumeLost", False)),
    ],
)
def test_a_volume_is_lost_only_if_waiting_cannot_help(volumes, found_nodes, expected):
    refusal = {"reason": "Unschedulable", "message": "2 node(s) had volume node affinity conflict"}
    pod = shard_pod({"type": "PodScheduled", "status": "False", **refusal}, phase="Pending")
    api = FakeApi(persistentvolumes=volumes, nodes=found_nodes)
    finding = lost_volumes.examine(api, observed(pods={0: pod}, claims={0: CLAIM}), 0).get(0)
    assert (finding and (finding.problem.reason, finding.is_lost)) == expected


@pytest.mark.parametrize("phase", ["Pending", "Running"])
@pytest.mark.parametrize(
    ("first", "last", "is_lost"), [(990, 995, False), (600, 900, True), (100, 400, False)]
)
def test_a_missing_path_is_given_up_only_while_it_has_failed_for_long(phase, first, last, is_lost):
    said = (
        'MountVolume.NewMounter initialization failed for volume "disk" : path "/d" does not exist'
    )
    times = {"firstTimestamp": timestamp(first), "lastTimestamp": timestamp(last)}
    api = FakeApi(events=[{"reason": "FailedMount", "message": said, **times}])
    seen = observed(pods={0: shard_pod(phase=phase)}, claims={0: CLAIM})
    finding = lost_volumes.examine(api, seen, 1000)[0]
    assert (finding.problem.reason, finding.is_lost) == ("VolumeLost", is_lost)


def test_a_backup_on_a_lost_node_is_forced_out_or_else_reported():
    job = {"metadata": {"name": "pong-1", "uid": "j1", "creationTimestamp": timestamp(0)}}
    owned = {"ownerReferences": [{"uid": "j1"}], **EVICTED}
    for volumes, deletions in (((), 1), ([{"persistentVolumeClaim": {}}], 0)):
        pod, api = shard_pod(*SILENT, volumes=volumes, **owned), FakeApi()
        seen = observed(backup_jobs=[job], backup_pods=[pod])
        seen.buffer["status"] = {"lastBackup": {"time": timestamp(200)}}
        nodes.replace_abandoned_pods(api, seen, set(), 300)
        assert len(api.deleted) == deletions
    failure = backups.outcome(seen, Backup(schedule="@daily", claim_name="a"), 300)["backupFailure"]
    assert "kubectl taint node n1" in failure["message"]


def test_a_load_on_a_lost_node_is_reported_and_never_forced_out():
    seen, api = observed(init_pod=shard_pod(*SILENT, **EVICTED)), FakeApi()
    nodes.replace_abandoned_pods(api, seen, set(), 300)
    assert api.deleted == [] and "taint node n1" in initialization.why_pod_stays(seen).message


def holding(incarnation, volume, size=0, lost=0):
    tables = {"replay": types.SimpleNamespace(size=size, lost=lost)}
    return {0: report(incarnation=incarnation, volume_id=volume, tables=tables)}


@pytest.mark.parametrize(
    ("before", "after", "claims", "lost"),
    [
        (holding(1, "", 9), holding(1, "", 0), (None, None), []),
        (holding(1, "", 9), holding(2, "", 50), (None, None), [9]),
        (holding(1, "v", 9), holding(2, "v", 9), ("c1", "restored"), []),
        (holding(1, "v", 9), holding(2, "w"), ("c1", "c1"), [9]),
        (holding(1, "v", 9, lost=1), holding(2, "v", 5, lost=5), ("c1", "c1"), [4]),
        (holding(1, None, 9), holding(2, "v", 9), ("c1", "c1"), []),
        (holding(1, None, 9), holding(2, None), ("c1", "c2"), [9]),
        (holding(1, "", 9), {}, (None, None), []),
    ],
)
def test_a_loss_is_counted_once(before, after, claims, lost):
    status = {}
    for reports, claim in zip((before, after, after), (*claims, claims[1]), strict=True):
        seen = observed(claims={0: {"metadata": {"uid": claim}}} if claim else {})
        seen.buffer["status"] = status
        accounts = updated_accounts(seen, 1, reports, 0)
        status = {"holdings": accounts.holdings, "dataLoss": accounts.losses}
    assert [loss["items"] for loss in accounts.losses] == lost
    assert bool(why_data_is_lost(seen, accounts.losses, 3599)) == bool(lost)
    assert why_data_is_lost(seen, accounts.losses, 3600) is None


def test_a_scale_down_past_a_shard_that_never_came_back_is_a_loss_and_a_drained_one_is_not():
    seen = observed()
    seen.buffer["status"] = {"holdings": updated_accounts(seen, 1, holding(1, "", 9), 0).holdings}
    assert [loss["items"] for loss in updated_accounts(seen, 0, {}, 0).losses] == [9]
    assert updated_accounts(seen, 0, holding(1, ""), 0).losses == []


def test_an_expansion_that_was_accepted_and_then_failed():
    def claim(size, **status):
        return CLAIM | {"status": {"capacity": {"storage": size}, **status}}

    assert why_not_grown(claim("2048Mi")) is None
    assert why_not_grown(claim("1Gi")).passing
    assert "describe --namespace rl pvc data-pong-0`" in why_not_grown(claim("1Gi")).message
    error = {"type": "ControllerResizeError", "status": "True", "message": "no quota for disks"}
    failed = why_not_grown(claim("1Gi", conditions=[error]))
    assert (failed.reason, failed.passing) == ("VolumeNotResized", False)
    assert "no quota for disks" in failed.message
    infeasible = {"storage": "ControllerResizeInfeasible"}
    assert not why_not_grown(claim("1Gi", allocatedResourceStatuses=infeasible)).passing


@pytest.mark.parametrize(
    ("said", "is_retried"),
    [(b"etcdserver: leader changed", True), (b"failed to create typed patch object", False)],
)
def test_a_server_error_is_retried_unless_it_is_about_the_request(said, is_retried):
    response = types.SimpleNamespace(status=500, read=lambda: b'{"message": "%s"}' % said)
    connection = types.SimpleNamespace(
        param_serialize=lambda *_, **__: (), call_api=lambda **_: response
    )
    with pytest.raises(ApiError) as raised:
        Api(connection, "rl").apply(STATEFUL_SET, {"metadata": {"name": "pong"}}, over=None)
    assert raised.value.passing == is_retried
