"""Shards on nodes that are lost. A pod tells that by itself, with no right to read nodes."""

from __future__ import annotations

from collections.abc import Set

from replaymesh_operator import names
from replaymesh_operator.api import Api
from replaymesh_operator.names import Json
from replaymesh_operator.observed import Observed, condition_of, dig, is_deleted, seconds_of
from replaymesh_operator.problem import Problem

OUT_OF_SERVICE = "node.kubernetes.io/out-of-service"
#: A kubelet that works has ended a pod well within this time after its grace period.
_OVERDUE_SECONDS = 60


def is_on_lost_node(pod: Json, now: float) -> bool:
    if not dig(pod, "spec", "nodeName") or dig(pod, "status", "phase") in ("Succeeded", "Failed"):
        return False
    # The node controller turns Ready off and changes nothing else. A kubelet gives a reason.
    ready = condition_of(pod, "Ready")
    is_marked = ready.get("status") == "False" and ready.get("reason") in (None, "NodeNotReady")
    were_ready = condition_of(pod, "ContainersReady").get("status") == "True"
    return (is_marked and were_ready) or _has_outlived_grace(pod, now - _OVERDUE_SECONDS)


def _has_outlived_grace(pod: Json, now: float) -> bool:
    return is_deleted(pod) and seconds_of(pod["metadata"]["deletionTimestamp"]) <= now


def _has_volume(pod: Json) -> bool:
    volumes = dig(pod, "spec", "volumes") or ()
    return any("persistentVolumeClaim" in volume or "ephemeral" in volume for volume in volumes)


def lost_node_advice(node: str) -> str:
    """For a pod that the operator does not force out."""
    return (
        "Wait for the node, or once you know that it is off:"
        f" `kubectl taint node {node} {OUT_OF_SERVICE}=nodeshutdown:NoExecute`."
    )


def node_lost(pod: Json, node: str) -> Problem:
    outlook = (
        "If it comes back, so does the shard. A network disk follows the pod once the node is"
        " tainted, and a local disk then counts as lost."
        if _has_volume(pod)
        else "Once Kubernetes has evicted the pod, the shard is replaced, and starts empty."
    )
    name, advice = pod["metadata"]["name"], lost_node_advice(node)
    return Problem("NodeLost", f"Pod {name} needs node {node}, which is lost. {outlook} {advice}")


def replace_abandoned_pods(api: Api, observed: Observed, answering: Set[int], now: float) -> None:
    """A StatefulSet, or a backup's Job, waits for ever for a pod that was evicted from a lost node.

    One with a volume is left, since it may still be writing. So is a shard that answers, as then
    only its kubelet is away, and its items can be saved.
    """
    silent = [pod for ordinal, pod in observed.pods.items() if ordinal not in answering]
    for pod in silent + observed.backup_pods:
        is_given_up = is_on_lost_node(pod, now) and _has_outlived_grace(pod, now)
        is_forced = pod["metadata"].get("deletionGracePeriodSeconds") == 0
        if is_given_up and not (is_forced or _has_volume(pod)):
            api.delete(names.POD, pod, by_force=True)
