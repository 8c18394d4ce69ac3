"""Scheduled backups: the CronJob that takes them, and what came of its Jobs.

Kubernetes keeps the schedule, so backups go on while the operator is away.
"""

from __future__ import annotations

from replaymesh.model.settings.recovery import Backup
from replaymesh.model.settings.resource import BufferSpec
from replaymesh_operator import archive_pod, inherited, names
from replaymesh_operator.api import Api
from replaymesh_operator.names import Json
from replaymesh_operator.nodes import is_on_lost_node, lost_node_advice
from replaymesh_operator.observed import (
    Observed,
    age,
    condition_of,
    describing,
    dig,
    digest,
    is_deleted,
    is_owned_by,
    is_ready,
)
from replaymesh_operator.options import Options
from replaymesh_operator.pod_template import merged
from replaymesh_operator.problem import Problem

#: A backup that takes longer is ended and counts as failed, so that it cannot hold up all others.
_DEADLINE_SECONDS = 24 * 3600
#: A Job without a running pod is stuck after this long. A node may have to be added first.
_NO_POD_SECONDS, _PENDING_SECONDS = 60, 600


def cron_job_spec(
    observed: Observed, spec: BufferSpec, backup: Backup, options: Options, is_open: bool
) -> Json:
    """`is_open` says whether initFrom, if any, has been loaded."""
    owner = (f"--name={observed.name}", f"--namespace={observed.namespace}")
    arguments = ["take", *owner, f"--keep={backup.keep}"]
    pod = archive_pod.template(observed, spec, options, backup, names.BACKUP, arguments)
    pod["spec"]["restartPolicy"] = "Never"
    own = {
        "labels": names.labels(observed.name, names.BACKUP),
        "annotations": {names.TEMPLATE_INPUTS: digest(pod)},
    }
    # The schedule begins once the shards have served. Then a shard that is away is a failure.
    has_begun = dig(observed.children.get(names.BACKUPS), "spec", "suspend") is False
    is_serving = bool(observed.pods) and all(map(is_ready, observed.pods.values()))
    return {
        "schedule": backup.schedule.strip(),
        "timeZone": "Etc/UTC",
        "suspend": spec.suspend or not (is_open and (has_begun or is_serving)),
        "concurrencyPolicy": "Forbid",
        "successfulJobsHistoryLimit": 1,
        "failedJobsHistoryLimit": 1,
        "jobTemplate": {
            "metadata": merged(inherited.for_children(spec), own),
            "spec": {
                "backoffLimit": 2,
                "activeDeadlineSeconds": _DEADLINE_SECONDS,
                "template": pod,
            },
        },
    }


def _pods_of(observed: Observed, job: Json) -> list[Json]:
    pods = (pod for pod in observed.backup_pods if is_owned_by(pod, job["metadata"]["uid"]))
    return sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"])


def _has_ended(job: Json) -> bool:
    return any(condition_of(job, kind).get("status") == "True" for kind in ("Complete", "Failed"))


def delete_stuck_jobs(api: Api, observed: Observed) -> None:
    """One that cannot start under earlier settings would hold up the Jobs under corrected ones."""
    job_template = dig(observed.children.get(names.BACKUPS), "spec", "jobTemplate")
    wanted = dig(job_template, "metadata", "annotations", names.TEMPLATE_INPUTS)
    for job in observed.backup_jobs:
        is_outdated = dig(job, "metadata", "annotations", names.TEMPLATE_INPUTS) != wanted
        is_working = any(map(archive_pod.is_working, _pods_of(observed, job)))
        if wanted and is_outdated and not (is_working or _has_ended(job) or is_deleted(job)):
            api.delete(names.JOB, job)


def outcome(observed: Observed, backup: Backup | None, now: float) -> Json:
    """For the status. A failure stands until a later backup succeeds, even if its Job is gone."""
    last = observed.status.get("lastBackup")
    if backup is None:
        return {"lastBackup": last, "backupFailure": None}
    failure = observed.status.get("backupFailure")
    for job in sorted(observed.backup_jobs, key=lambda job: job["metadata"]["creationTimestamp"]):
        pods, began = _pods_of(observed, job), job["metadata"]["creationTimestamp"]
        if done := next(filter(None, (archive_pod.result(pod, backup) for pod in pods)), None):
            last = max(done, last or done, key=lambda each: each["time"])
        elif cause := _why_failing(job, pods, backup, now):
            found = {"time": began, "job": job["metadata"]["name"], "message": cause[:700]}
            failure = max(found, failure or found, key=lambda each: each["time"])
    if failure and last and last["time"] >= failure["time"]:
        failure = None
    return {"lastBackup": last, "backupFailure": _why_held_up(observed, now) or failure}


def _why_held_up(observed: Observed, now: float) -> Json | None:
    """A Job never ends while it has a pod on a lost node, and until then no other begins."""
    for job in observed.backup_jobs:
        for pod in _pods_of(observed, job):
            if is_deleted(pod) and is_on_lost_node(pod, now):
                node, metadata = pod["spec"]["nodeName"], job["metadata"]
                cause = f"its pod is on node {node}, which is lost. {lost_node_advice(node)}"
                began = metadata["creationTimestamp"]
                return {"time": began, "job": metadata["name"], "message": cause}
    return None


def _why_failing(job: Json, pods: list[Json], backup: Backup, now: float) -> str | None:
    causes = (archive_pod.failure(pod, backup) for pod in reversed(pods))
    if cause := next(filter(None, causes), None):
        return cause
    if (failed := condition_of(job, "Failed")).get("status") == "True":
        return str(failed.get("message"))
    is_stuck = not _has_ended(job) and not any(map(archive_pod.is_working, pods))
    if is_stuck and age(job, now) > (_PENDING_SECONDS if pods else _NO_POD_SECONDS):
        return f"it has no running pod: see `{describing('job', job)}`"
    return None


def backup_failed(observed: Observed, failure: Json) -> Problem:
    retry = f"{observed.name}-{digest(failure['job'])[:8]}"
    return Problem(
        "BackupFailed",
        f"The backup of {failure['time']} has failed, and earlier ones are whole:"
        f" {failure['message'].rstrip('. ')}. Once that is mended, wait for the next, or take one"
        f" now: `kubectl create job --namespace {observed.namespace} {retry}"
        f" --from=cronjob/{observed.name}`.",
    )
