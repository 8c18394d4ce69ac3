"""Reads pods, claims and shard reports, and says what is wrong and what to do about it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping

from replaymesh.model.config import DATA_PORT, BufferConfig
from replaymesh.model.errors import Error
from replaymesh.model.report import ShardReport
from replaymesh_operator import names
from replaymesh_operator.adoption import refused_by_shard
from replaymesh_operator.names import Child, Json
from replaymesh_operator.observed import (
    Observed,
    condition_of,
    describing,
    dig,
    is_deleted,
    is_ready,
    last_exit,
    missing_image,
    seconds_of,
    shard_container,
    volume_owner,
)
from replaymesh_operator.problem import Problem, worst
from replaymesh_operator.shards import Answers
from replaymesh_operator.tables import too_old

#: How long a shard that is running again is still reported as having been OOM-killed.
OOM_MEMORY_SECONDS = 3600


def name_taken(observed: Observed, child: Child) -> Problem:
    return Problem(
        "NameTaken",
        f"{child.kind.name} {observed.name}{child.suffix} exists and does not belong to this"
        " buffer, so it is left alone. Delete it, or give the buffer another name.",
    )


def why_not_ready(
    observed: Observed,
    ordinals: Iterable[int],
    answers: Answers,
    found: Mapping[int, Problem] | None = None,
) -> Problem | None:
    """`found` has the causes that took more requests to find."""
    problems = []
    for ordinal in ordinals:
        if is_ready(pod := observed.pods.get(ordinal)):
            continue
        cause = (found or {}).get(ordinal) or _pod_problem(observed, ordinal, answers.get(ordinal))
        if _is_unschedulable_since_edit(observed, pod):
            advice = (
                f"Pod {observed.name}-{ordinal} was made after an edit, and has found no node. If"
                " the shard ran before, undo the edit to bring it back."
            )
            cause = dataclasses.replace(cause, message=f"{advice} {cause.message}")
        problems.append(cause)
    return worst(problems)


def _is_unschedulable_since_edit(observed: Observed, pod: Json | None) -> bool:
    """A StatefulSet's two revisions differ until all of its pods run the latest template."""
    revisions = dig(observed.children.get(names.SHARDS), "status") or {}
    own = dig(pod, "metadata", "labels", "controller-revision-hash")
    is_refused = condition_of(pod, "PodScheduled").get("reason") == "Unschedulable"
    return is_refused and own == revisions.get("updateRevision") != revisions.get("currentRevision")


def _pod_problem(observed: Observed, ordinal: int, answer: ShardReport | Error | None) -> Problem:
    name, pod = f"{observed.name}-{ordinal}", observed.pods.get(ordinal)
    if pod is None:
        return Problem("Starting", f"Waiting for pod {name} to be made.", passing=True)
    if is_deleted(pod):
        return Problem("Starting", f"Pod {name} is stopping, and will be replaced.", passing=True)
    if isinstance(answer, ShardReport) and answer.restoring is not None:
        message = f"Pod {name} is reading its volume back: {answer.restoring:.0%} done."
        return Problem("Restoring", message, passing=True)
    if owner := volume_owner(pod):
        return refused_by_shard(observed, name, owner)
    return (
        _placement_problem(name, pod, observed.claims.get(ordinal))
        or _container_problem(observed, name, pod)
        or Problem("Starting", f"Pod {name} is starting.", passing=True)
    )


def _placement_problem(name: str, pod: Json, claim: Json | None) -> Problem | None:
    scheduled = condition_of(pod, "PodScheduled")
    why = scheduled.get("message", "")
    refused = scheduled.get("reason") == "Unschedulable"
    # A claim also stays pending while its pod lacks a node for some other reason.
    pending = claim is not None and dig(claim, "status", "phase") == "Pending"
    if claim is not None and pending and ("volume" in why.lower() or not refused):
        return Problem(
            "VolumePending",
            f"Pod {name} waits for its volume. If that lasts, check storage.storageClassName and"
            f" storage.size: see `{describing('pvc', claim)}`.",
            passing=not refused,
        )
    if refused:
        return Problem(
            "Unschedulable",
            f"No node takes pod {name}. Lower memory, loosen podTemplate or add nodes."
            f" The scheduler says: {why}",
        )
    return None


def _container_problem(observed: Observed, name: str, pod: Json) -> Problem | None:
    if image := missing_image(pod):
        return Problem(
            "ImageNotPulled",
            f"Pod {name} cannot get the image {image}. Check that it was pushed, and the chart's"
            " image and imagePullSecrets values or podTemplate.",
        )
    ended, waiting = last_exit(pod), dig(shard_container(pod), "state", "waiting") or {}
    if ended.get("reason") == "OOMKilled":
        return _oom_killed(name)
    if ended or waiting.get("reason") in ("CreateContainerConfigError", "CreateContainerError"):
        how = f"exited with code {ended['exitCode']}" if ended else "cannot start"
        said = (ended or waiting).get("message", "").strip()
        # Without --previous, which fails after a second exit: the kubelet keeps one dead container.
        logs = f"kubectl logs --namespace {observed.namespace} {name}"
        advice = f"see `{logs}`, with --previous if it is running again"
        return Problem("Crashing", f"The shard in pod {name} {how}: {advice}. {said}".strip())
    return None


def _oom_killed(name: str) -> Problem:
    return Problem(
        "OOMKilled",
        f"Pod {name} was killed for using more than its memory. Raise memory, and check for"
        " over 1,000 clients or for other processes in the shard's container.",
    )


def why_degraded(observed: Observed, answers: Answers, now: float) -> Problem | None:
    """Trouble in a buffer that may well be serving."""
    for ordinal, pod in sorted(observed.pods.items()):
        name, answer, ended = pod["metadata"]["name"], answers.get(ordinal), last_exit(pod)
        if isinstance(answer, ShardReport) and (problem := _reported(observed, name, answer)):
            return problem
        killed_at = ended.get("reason") == "OOMKilled" and ended.get("finishedAt")
        if killed_at and now - seconds_of(killed_at) < OOM_MEMORY_SECONDS:
            return _oom_killed(name)
    return None


def _reported(observed: Observed, name: str, report: ShardReport) -> Problem | None:
    if report.storage_problem:
        return Problem(
            "StorageFailing",
            f"Pod {name} cannot write to its volume, so writers wait. If it is full, raise"
            f" storage.size. The shard says: {report.storage_problem}",
        )
    if report.volume_problem:
        return Problem(
            "StorageFailing",
            f"Pod {name} cannot write or read spilled values, so their tables' clients wait. If its"
            f" volume is full, raise storage.size. The shard says: {report.volume_problem}",
        )
    if report.background_problem:
        return Problem(
            "BackgroundWorkFailing",
            f"Pod {name} serves, but its background work fails: see `kubectl logs --namespace"
            f" {observed.namespace} {name}`. The shard says: {report.background_problem}",
        )
    return None


def why_restarting(observed: Observed, allowed: bool) -> Problem | None:
    if not observed.shard_set_is_current():
        return Problem("Updating", "The StatefulSet is being updated.", passing=True)
    outdated = len(observed.outdated_pods())
    if outdated and allowed:
        return Problem("Restarting", f"Shards left to restart: {outdated}.", passing=True)
    if outdated:
        return Problem(
            "RestartNeedsApproval",
            "The edit needs a restart of the shards, which would lose their data, as there is no"
            f" storage. To allow that: `{observed.annotating(f'{names.ALLOW_DATA_LOSS}=true')}`."
            " `replaymesh save` and `replaymesh load` can carry the data across.",
        )
    return None


def why_behind(observed: Observed, members: int, epoch: int, answers: Answers) -> Problem | None:
    """What keeps running shards from having the latest config, or from being done with it."""
    problems = []
    for ordinal in range(members):
        name, answer = f"{observed.name}-{ordinal}", answers.get(ordinal)
        if isinstance(answer, Error) and is_ready(observed.pods.get(ordinal)):
            message = (
                f"The operator gets no report from pod {name}. Check that network policies let"
                f" it reach port {DATA_PORT}. The error is: {answer}"
            )
            problems.append(Problem("Unreachable", message))
        elif not isinstance(answer, ShardReport) or answer.epoch != epoch:
            message = f"Pod {name} has yet to take the latest settings."
            problems.append(Problem("ApplyingSettings", message, passing=True))
        elif answer.moving:
            message = "The shards are evening out their items."
            problems.append(Problem("Rebalancing", message, passing=True))
    return worst(problems)


def why_default_is_unknown(
    observed: Observed, config: BufferConfig, held: Mapping[int, BufferConfig]
) -> Problem | None:
    """Shards of 0.1.0 take a config and leave its default table out. `held` is each one's own."""
    for ordinal, own in sorted(held.items()):
        if own.epoch == config.epoch and own.default_table != config.default_table:
            return too_old(observed, f"{observed.name}-{ordinal}", "lacks defaultTable")
    return None
