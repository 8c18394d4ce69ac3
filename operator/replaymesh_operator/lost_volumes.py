"""Finds out whether the volume that a shard waits for can ever be used again.

`StartEmpty` destroys data, so nothing counts as lost that waiting may cure: not a node that is
drained or merely silent, and not a zone that has no node at present.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from replaymesh_operator import names
from replaymesh_operator.api import Api, ApiError
from replaymesh_operator.names import Json
from replaymesh_operator.nodes import OUT_OF_SERVICE, node_lost
from replaymesh_operator.observed import (
    Observed,
    age,
    condition_of,
    dig,
    is_deleted,
    is_running,
    seconds_of,
)
from replaymesh_operator.problem import Problem

#: The labels by which local volumes and their CSI drivers name one node.
_NODE_LABEL = re.compile(r"(^|[/.])(hostname|node|nodename|nodeid)$", re.IGNORECASE)
#: A mount is looked into once the pod is this old.
_SLOW_MOUNT_SECONDS = 15
#: A disk may be late after a boot, so its mount must have failed for this long.
_FAILED_MOUNT_SECONDS = 300
#: A kubelet tries a mount again about every two minutes.
_MOUNT_RETRY_SECONDS = 150


class Finding(NamedTuple):
    problem: Problem
    is_lost: bool = False


def examine(api: Api, observed: Observed, now: float) -> dict[int, Finding]:
    """By ordinal, for the pods that have not started and whose volume is to blame."""
    findings = {}
    for ordinal, pod in observed.pods.items():
        claim = observed.claims.get(ordinal)
        # After its node's boot, a pod that waits for its volume is still in the phase Running.
        is_waiting = not (is_running(pod) or is_deleted(pod))
        if claim and is_waiting and (finding := _examine(api, pod, claim, now)):
            findings[ordinal] = finding
    return findings


def start_empty(api: Api, observed: Observed, ordinal: int) -> None:
    """The StatefulSet makes a new claim with the new pod."""
    if not is_deleted(claim := observed.claims[ordinal]):
        api.delete(names.VOLUME_CLAIM, claim)
    api.delete(names.POD, observed.pods[ordinal])


def _examine(api: Api, pod: Json, claim: Json, now: float) -> Finding | None:
    phase, scheduled = dig(claim, "status", "phase"), condition_of(pod, "PodScheduled")
    if phase == "Lost":
        return Finding(_lost(pod, claim, "has lost its PersistentVolume"), is_lost=True)
    if phase != "Bound":
        return None
    if scheduled.get("reason") != "Unschedulable":
        return _examine_mount(api, pod, claim, now)
    try:
        return _examine_nodes(api.across_namespaces(), pod, claim)
    except ApiError as error:
        if error.status != 403:
            raise
    if not re.search("volume.* node affinity", scheduled.get("message", ""), re.IGNORECASE):
        return None
    why = (
        "is on a node that does not take the pod. Without the chart's readNodes, the operator"
        " cannot tell whether that node is gone, or only drained or full"
    )
    return Finding(_lost(pod, claim, why))


def _examine_nodes(cluster: Api, pod: Json, claim: Json) -> Finding | None:
    volume = cluster.get(names.VOLUME, claim["spec"]["volumeName"])
    if volume is None:
        return Finding(_lost(pod, claim, "has lost its PersistentVolume"), is_lost=True)
    terms = dig(volume, "spec", "nodeAffinity", "required", "nodeSelectorTerms") or ()
    pins = [_pin(term) for term in terms]
    if not pins or None in pins:
        return None
    nodes, wanted = [], []
    for key, values in filter(None, pins):
        nodes += cluster.find(names.NODE, f"{key} in ({','.join(values)})")
        wanted += values
    in_service = [
        node
        for node in nodes
        if all(taint["key"] != OUT_OF_SERVICE for taint in dig(node, "spec", "taints") or ())
    ]
    if not in_service:
        why = f"is on node {wanted[0]}, which is gone"
        if nodes:
            node = nodes[0]["metadata"]["name"]
            why = (
                f"is on node {node}, which is out of service (to end that:"
                f" `kubectl taint node {node} {OUT_OF_SERVICE}-`)"
            )
        return Finding(_lost(pod, claim, why), is_lost=True)
    node = in_service[0]["metadata"]["name"]
    if all(condition_of(each, "Ready").get("status") != "True" for each in in_service):
        return Finding(node_lost(pod, node))
    message = (
        f"Pod {pod['metadata']['name']} needs node {node}, which has its volume. Uncordon that"
        " node, make room on it, or lower memory. The scheduler says:"
        f" {condition_of(pod, 'PodScheduled').get('message', '')}"
    )
    return Finding(Problem("Unschedulable", message))


def _pin(term: Json) -> tuple[str, list[str]] | None:
    """The label and the values by which a term of a volume's affinity names single nodes."""
    for expression in term.get("matchExpressions", ()):
        if expression["operator"] == "In" and _NODE_LABEL.search(expression["key"]):
            return expression["key"], expression["values"]
    return None


def _examine_mount(api: Api, pod: Json, claim: Json, now: float) -> Finding | None:
    if age(pod, now) < _SLOW_MOUNT_SECONDS:
        return None
    if condition_of(pod, "PodReadyToStartContainers").get("status") == "True":
        return None
    failures = [
        event
        for event in api.find(names.EVENT, fields=f"involvedObject.uid={pod['metadata']['uid']}")
        if event.get("reason") in ("FailedMount", "FailedAttachVolume")
        and event.get("firstTimestamp")
        and f'"{claim["spec"]["volumeName"]}"' in event.get("message", "")
    ]
    if not failures:
        return None
    latest = max(failures, key=lambda event: event["lastTimestamp"])
    first, last = (seconds_of(latest[key]) for key in ("firstTimestamp", "lastTimestamp"))
    is_lasting, said = last - first >= _FAILED_MOUNT_SECONDS, latest["message"][:300]
    if re.search(r'path ".*" does not exist', said):
        why = f"is not on node {pod['spec']['nodeName']} ({said})"
        return Finding(_lost(pod, claim, why), is_lasting and now < last + _MOUNT_RETRY_SECONDS)
    message = f"Pod {pod['metadata']['name']} waits for its volume to be mounted: {said}"
    return Finding(Problem("VolumePending", message, passing=not is_lasting))


def _lost(pod: Json, claim: Json, why: str) -> Problem:
    name, claim_name = pod["metadata"]["name"], claim["metadata"]["name"]
    return Problem(
        "VolumeLost",
        f"Claim {claim_name} of pod {name} {why}. If the disk comes back, so does the shard. To"
        " give its items up, and start the shard on a new volume: `kubectl delete --namespace"
        f" {pod['metadata']['namespace']} pvc/{claim_name} pod/{name}`.",
    )
