"""A snapshot of a ReplayBuffer and of everything in the cluster that belongs to it."""

from __future__ import annotations

import dataclasses
import datetime
import hashlib
import json
import re
from typing import Any

from replaymesh_operator import names
from replaymesh_operator.api import Api
from replaymesh_operator.names import Child, Json


def dig(value: Any, *path: str) -> Any:
    """The value at a path of keys, or None where Kubernetes has left a part out."""
    for key in path:
        value = value.get(key) if value else None
    return value


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


def timestamp(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def seconds_of(text: str) -> float:
    return datetime.datetime.fromisoformat(text).timestamp()


def age(found: Json, now: float) -> float:
    return now - seconds_of(found["metadata"]["creationTimestamp"])


@dataclasses.dataclass(repr=False)  # It holds Secrets.
class Observed:
    buffer: Json
    children: dict[Child, Json] = dataclasses.field(default_factory=dict)
    #: The children whose names are taken by objects that are not this buffer's.
    strangers: list[Child] = dataclasses.field(default_factory=list)
    #: By ordinal.
    pods: dict[int, Json] = dataclasses.field(default_factory=dict)
    claims: dict[int, Json] = dataclasses.field(default_factory=dict)
    backup_jobs: list[Json] = dataclasses.field(default_factory=list)
    backup_pods: list[Json] = dataclasses.field(default_factory=list)
    init_pod: Json | None = None

    @property
    def name(self) -> str:
        return str(self.buffer["metadata"]["name"])

    @property
    def namespace(self) -> str:
        return str(self.buffer["metadata"]["namespace"])

    @property
    def uid(self) -> str:
        return str(self.buffer["metadata"]["uid"])

    @property
    def generation(self) -> int:
        return int(self.buffer["metadata"]["generation"])

    @property
    def status(self) -> Json:
        return dict(self.buffer.get("status", {}))

    def owner_reference(self) -> Json:
        kind = names.REPLAY_BUFFER
        identity = {"name": self.name, "uid": self.uid}
        return {"apiVersion": kind.api_version, "kind": kind.name} | identity

    def annotating(self, assignment: str) -> str:
        """The command that puts an annotation on the resource."""
        where = f"--namespace {self.namespace} rb/{self.name}"
        return f"kubectl annotate --overwrite {where} {assignment}"

    def annotation(self, key: str) -> str:
        return dig(self.buffer, "metadata", "annotations", key) or ""

    def is_set(self, annotation: str) -> bool:
        return self.annotation(annotation).lower() == "true"

    def shard_set_is_current(self) -> bool:
        """Whether the StatefulSet's status describes its present spec."""
        shard_set = self.children.get(names.SHARDS)
        seen = dig(shard_set, "status", "observedGeneration")
        return seen is not None and seen == dig(shard_set, "metadata", "generation")

    def outdated_pods(self) -> list[Json]:
        """The pods that were made from an earlier template."""
        if not self.shard_set_is_current():
            return []
        revision = dig(self.children[names.SHARDS], "status", "updateRevision")
        return [
            pod
            for pod in self.pods.values()
            if dig(pod, "metadata", "labels", "controller-revision-hash") != revision
        ]


def observe(api: Api, name: str) -> Observed | None:
    """Read a buffer and its objects. None if it is gone or going: owner references do the rest."""
    buffer = api.get(names.REPLAY_BUFFER, name)
    if buffer is None or is_deleted(buffer):
        return None
    observed = Observed(buffer)
    for child in names.CHILDREN:
        found = api.get(child.kind, name + child.suffix)
        if found is not None and _is_child(found, observed):
            observed.children[child] = found
        elif found is not None:
            observed.strangers.append(child)
    ours = f"{names.BUFFER_LABEL}={name}"
    if shard_set := observed.children.get(names.SHARDS):
        pods = api.find(names.POD, ours)
        shards = [pod for pod in pods if is_owned_by(pod, shard_set["metadata"]["uid"])]
        observed.pods = _by_ordinal(shards, f"{name}-")
        observed.backup_pods = _of_component(pods, names.BACKUP)
        loading = (pod for pod in _of_component(pods, names.INIT) if _is_child(pod, observed))
        observed.init_pod = next(loading, None)
    if cron_job := observed.children.get(names.BACKUPS):
        uid, jobs = cron_job["metadata"]["uid"], api.find(names.JOB, ours)
        observed.backup_jobs = [job for job in jobs if is_owned_by(job, uid)]
    if "storage" in buffer["spec"]:
        claims = api.find(names.VOLUME_CLAIM, names.selector_text(name))
        observed.claims = _by_ordinal(claims, f"{names.DATA_VOLUME}-{name}-")
    return observed


def _is_child(found: Json, observed: Observed) -> bool:
    """One with our labels and no owner is adopted: a restore of a cluster strips the owners."""
    if dig(found, "metadata", "ownerReferences"):
        return is_owned_by(found, observed.uid)
    labels, ours = dig(found, "metadata", "labels") or {}, names.labels(observed.name)
    return all(labels.get(k) == ours[k] for k in (names.BUFFER_LABEL, names.MANAGER_LABEL))


def _of_component(pods: list[Json], component: str) -> list[Json]:
    return [
        pod for pod in pods if pod["metadata"]["labels"].get(names.COMPONENT_LABEL) == component
    ]


def _by_ordinal(objects: list[Json], prefix: str) -> dict[int, Json]:
    endings = ((found["metadata"]["name"].removeprefix(prefix), found) for found in objects)
    return {int(ending): found for ending, found in endings if ending.isdecimal()}


def describing(kind: str, found: Json) -> str:
    """The command that shows an object with its Events."""
    metadata = found["metadata"]
    return f"kubectl describe --namespace {metadata['namespace']} {kind} {metadata['name']}"


def is_owned_by(found: Json, uid: str) -> bool:
    return any(owner["uid"] == uid for owner in dig(found, "metadata", "ownerReferences") or ())


def is_deleted(found: Json) -> bool:
    return "deletionTimestamp" in found["metadata"]


def may_hold_data(claim: Json | None) -> bool:
    """One that is restored from a snapshot may stay pending until a pod needs it."""
    sources = ("volumeName", "dataSource", "dataSourceRef", "selector")
    has_source = any(dig(claim, "spec", source) for source in sources)
    return has_source or dig(claim, "status", "phase") not in (None, "Pending")


def shard_container(pod: Json | None) -> Json:
    """The status of a pod's shard container; empty until it has one."""
    statuses = dig(pod, "status", "containerStatuses") or ()
    return next((status for status in statuses if status["name"] == names.CONTAINER), {})


def condition_of(found: Json | None, kind: str) -> Json:
    return next((c for c in dig(found, "status", "conditions") or () if c["type"] == kind), {})


def is_running(pod: Json | None) -> bool:
    return dig(shard_container(pod), "state", "running") is not None


def is_ready(pod: Json | None) -> bool:
    ready = condition_of(pod, "Ready").get("status") == "True"
    return pod is not None and ready and not is_deleted(pod)


def last_exit(pod: Json | None) -> Json:
    """How the shard's process last ended; empty if it never has."""
    container = shard_container(pod)
    return dig(container, "state", "terminated") or dig(container, "lastState", "terminated") or {}


def volume_owner(pod: Json | None) -> str | None:
    """The UID of the other buffer whose data keeps this shard from starting, as the shard says."""
    said = "" if is_ready(pod) else last_exit(pod).get("message", "")
    match = re.search(r"holds the data of shard \d+ of buffer '([^']+)'", said)
    return match[1] if match else None


def missing_image(pod: Json | None) -> str | None:
    """The image that one of the pod's containers cannot get."""
    failures = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
    for group in ("initContainerStatuses", "containerStatuses"):
        for container in dig(pod, "status", group) or ():
            if dig(container, "state", "waiting", "reason") in failures:
                return str(container["image"])
    return None
