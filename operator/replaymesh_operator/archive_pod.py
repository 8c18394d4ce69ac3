"""The pod that takes a backup or loads one, and what it says when it ends."""

from __future__ import annotations

import json
import posixpath
from typing import Any

from replaymesh.model.settings.recovery import Location
from replaymesh.model.settings.resource import BufferSpec
from replaymesh.transport.credentials import ADDRESS_VARIABLE
from replaymesh_operator import inherited, names
from replaymesh_operator.membership import address
from replaymesh_operator.names import Json
from replaymesh_operator.observed import Observed, condition_of, dig, missing_image
from replaymesh_operator.options import Options
from replaymesh_operator.pod_template import CONTAINER_SECURITY, GROUP_ID, POD_SECURITY, merged
from replaymesh_operator.secret_values import FOR_CLIENTS

CONTAINER = "archive"
_MOUNT = "/archives"
#: What lets the shards run in their namespace and on their nodes lets this pod run too.
_AS_THE_SHARDS = ("imagePullSecrets", "nodeSelector", "securityContext", "tolerations")
#: Tells a namesake's backups from another cluster apart. Every namespace has this ConfigMap.
_CLUSTER = {
    "name": "REPLAYMESH_CLUSTER",
    "valueFrom": {
        "configMapKeyRef": {"name": "kube-root-ca.crt", "key": "ca.crt", "optional": True}
    },
}


def template(
    observed: Observed,
    spec: BufferSpec,
    options: Options,
    place: Location,
    component: str,
    arguments: list[str],
) -> Json:
    where = place.url or posixpath.normpath(f"{_MOUNT}/{place.path or ''}")
    # The clients' Secret is made only once initFrom has been loaded.
    source = names.SHARD_SECRET if component == names.INIT else names.CONNECTION_SECRET
    secret = {"name": observed.name + source.suffix, "optional": True}
    container: Json = {
        "name": CONTAINER,
        "image": options.image,
        "imagePullPolicy": options.image_pull_policy,
        "command": ["python", "-m", "replaymesh._backup"],
        # Kubernetes would read $(NAME) in the user's text as a variable.
        "args": [*arguments, "--report=/dev/termination-log", "--", where.replace("$", "$$")],
        "env": [
            {"name": ADDRESS_VARIABLE, "value": address(observed)},
            *({"name": k, "valueFrom": {"secretKeyRef": secret | {"key": k}}} for k in FOR_CLIENTS),
        ],
        "resources": {
            "requests": {"cpu": "100m", "memory": "512Mi"},
            "limits": {"memory": "1Gi"},
        },
        "securityContext": CONTAINER_SECURITY,
    }
    if component == names.BACKUP:
        container["env"].append(_CLUSTER)
    pod: Json = {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": POD_SECURITY,
        "containers": [container],
    }
    if place.secret_name:
        container["envFrom"] = [{"secretRef": {"name": place.secret_name}}]
    if place.claim_name:
        claim = {"claimName": place.claim_name, "readOnly": component == names.INIT}
        container["volumeMounts"] = [{"name": "archives", "mountPath": _MOUNT}]
        pod["volumes"] = [{"name": "archives", "persistentVolumeClaim": claim}]
        pod["securityContext"] = POD_SECURITY | {
            "fsGroup": GROUP_ID,
            "fsGroupChangePolicy": "OnRootMismatch",
        }
    if options.image_pull_secrets:
        pod["imagePullSecrets"] = [{"name": secret} for secret in options.image_pull_secrets]
    shards = spec.pod_template.get("spec") or {}
    pod = merged(pod, {key: shards[key] for key in _AS_THE_SHARDS if key in shards})
    whole = merged({"metadata": inherited.for_children(spec), "spec": pod}, place.pod_template)
    return dict(merged(whole, {"metadata": {"labels": names.labels(observed.name, component)}}))


def _container(pod: Json) -> Json:
    statuses = dig(pod, "status", "containerStatuses") or ()
    return next((status for status in statuses if status["name"] == CONTAINER), {})


def is_working(pod: Json) -> bool:
    return dig(_container(pod), "state", "running") is not None


def _said(ended: Json) -> Json:
    try:
        return dict(json.loads(ended.get("message", "")))
    except (TypeError, ValueError):
        return {}


def result(pod: Json, place: Location) -> Json | None:
    """Of a pod that has succeeded, as the status has it. A sidecar may keep the pod running."""
    ended = dig(_container(pod), "state", "terminated")
    if not ended or ended["exitCode"] != 0:
        return None
    said = _said(ended)
    kinds: dict[str, Any] = {"location": str, "items": int, "topics": int, "bytes": int}
    found = {key: said[key] for key, kind in kinds.items() if isinstance(said.get(key), kind)}
    if "location" in found:
        found["location"] = _in_users_terms(found["location"], place)
    if said.get("warning"):
        found["warning"] = str(said["warning"])
    return found | {"time": ended["finishedAt"]}


def _in_users_terms(text: str, place: Location) -> str:
    return text.replace(_MOUNT, f"{place.claim_name}:") if place.claim_name else text


def failure(pod: Json, place: Location) -> str | None:
    """Why it has failed, or cannot start."""
    container, name = _container(pod), pod["metadata"]["name"]
    ended = dig(container, "state", "terminated") or dig(container, "lastState", "terminated")
    waiting = dig(container, "state", "waiting") or {}
    scheduled = condition_of(pod, "PodScheduled")
    if image := missing_image(pod):
        return f"pod {name} cannot get the image {image}"
    if waiting.get("reason") in ("CreateContainerConfigError", "CreateContainerError"):
        return f"pod {name} cannot start: {waiting.get('message')}"
    if scheduled.get("reason") == "Unschedulable":
        return f"no node takes pod {name}: {scheduled.get('message')}"
    if ended and ended.get("reason") == "OOMKilled":
        return f"pod {name} ran out of memory: raise its limit in the setting's own podTemplate"
    if ended and ended["exitCode"] != 0:
        unexplained = f"pod {name} exited with code {ended['exitCode']}: see its log"
        return _in_users_terms(str(_said(ended).get("error", unexplained)), place)
    if dig(pod, "status", "phase") == "Failed":
        return f"pod {name} has failed: {dig(pod, 'status', 'message')}"
    return None
