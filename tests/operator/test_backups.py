"""When the CronJob runs, and what the status makes of its Jobs."""

import json

import pytest

from replaymesh._backup.__main__ import CLUSTER_VARIABLE
from replaymesh_operator import backups, names
from replaymesh_operator.observed import timestamp
from replaymesh_operator.options import Options
from tests.operator.objects import observed, pod, spec

BACKUP = {"schedule": "@daily", "claimName": "backups"}
OPTIONS = Options(image="image:1", operator_namespace="system")


@pytest.mark.parametrize(
    ("is_ready", "has_begun", "is_open", "suspend", "runs"),
    [
        (False, False, True, False, False),
        (True, False, True, False, True),
        (False, True, True, False, True),
        (True, False, False, False, False),
        (True, True, True, True, False),
    ],
)
def test_the_schedule_begins_once_clients_are_served(is_ready, has_begun, is_open, suspend, runs):
    wanted = spec(backup=BACKUP, suspend=suspend, storage={"size": "1Gi"})
    children = {names.BACKUPS: {"spec": {"suspend": not has_begun}}}
    seen = observed(pods={0: pod(is_ready)}, children=children)
    assert backups.cron_job_spec(seen, wanted, wanted.backup, OPTIONS, is_open)["suspend"] != runs


def test_a_backup_is_told_its_namespace_and_cluster():
    wanted = spec(backup=BACKUP)
    cron_job = backups.cron_job_spec(observed(), wanted, wanted.backup, OPTIONS, True)
    (container,) = cron_job["jobTemplate"]["spec"]["template"]["spec"]["containers"]
    sources = {each["name"]: each.get("valueFrom") for each in container["env"]}
    assert "--namespace=rl" in container["args"]
    assert sources[CLUSTER_VARIABLE]["configMapKeyRef"]["name"] == "kube-root-ca.crt"


def job(began):
    named = {"name": f"pong-{began}", "namespace": "rl", "uid": f"j{began}"}
    return {"metadata": named | {"creationTimestamp": timestamp(began)}}


def ended_pod(began, code, **said):
    ended = {"exitCode": code, "finishedAt": timestamp(began + 5), "message": json.dumps(said)}
    metadata = job(began)["metadata"] | {"ownerReferences": [{"uid": f"j{began}"}]}
    container = {"name": "archive", "state": {"terminated": ended}}
    return {"metadata": metadata, "status": {"containerStatuses": [container]}}


def outcome(status, jobs, pods, now=0):
    seen = observed(backup_jobs=jobs, backup_pods=pods)
    seen.buffer["status"] = status
    return backups.outcome(seen, spec(backup=BACKUP).backup, now)


def test_a_failure_stands_until_a_later_backup_succeeds():
    first = outcome({}, [job(0)], [ended_pod(0, 0, location="/archives/a", items=3)])
    assert first["lastBackup"] == {"location": "backups:/a", "items": 3, "time": timestamp(5)}
    failed = outcome(first, [job(10)], [ended_pod(10, 1, error="the disk is full")])
    assert failed["backupFailure"]["message"] == "the disk is full"
    assert outcome(failed, [], []) == failed and failed["lastBackup"] == first["lastBackup"]
    assert outcome(failed, [job(20)], [ended_pod(20, 0)])["backupFailure"] is None


def test_a_job_that_gets_no_pod_is_a_failure():
    assert outcome({}, [job(0)], [], now=60)["backupFailure"] is None
    failure = outcome({}, [job(0)], [], now=61)["backupFailure"]
    assert "`kubectl describe --namespace rl job pong-0`" in failure["message"]
