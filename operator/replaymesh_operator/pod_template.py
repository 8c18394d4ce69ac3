"""The shards' pod template. Any change to it restarts them, so it holds no live setting."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from replaymesh.model.config import DATA_PORT, HTTP_PORT
from replaymesh.model.errors import InvalidInput
from replaymesh.model.settings.resource import BufferSpec, parse_bytes
from replaymesh.model.settings.table import has_mutable
from replaymesh.model.volume_budget import stop_seconds
from replaymesh_operator import inherited, names
from replaymesh_operator.names import Json
from replaymesh_operator.observed import Observed, dig, digest, missing_image
from replaymesh_operator.options import Options

CONFIG_FILE = "config.json"
_CONFIG_DIRECTORY = "/etc/replaymesh"
_DATA_DIRECTORY = "/data"
#: The image's group, which is given the volume.
GROUP_ID = 10001
POD_SECURITY: Json = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
CONTAINER_SECURITY: Json = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "readOnlyRootFilesystem": True,
}
#: Lists whose entries are merged, by this key. Others are replaced, as in `kubectl patch`.
_MERGE_KEYS = {
    "containers": "name",
    "env": "name",
    "imagePullSecrets": "name",
    "initContainers": "name",
    "ports": "containerPort",
    "volumeMounts": "mountPath",
    "volumes": "name",
}


def current_template(
    observed: Observed, spec: BufferSpec, options: Options, identity: object
) -> Json:
    """The template in use, or a new one if the user has changed something that goes into it.

    So a new operator, with its new image and defaults, restarts nothing. `identity` stands for
    what a shard reads only when it starts.
    """
    restart = observed.annotation(names.RESTART)
    inputs = digest([parse_bytes(spec.memory), spec.pod_template, restart, identity])
    shard_set = observed.children.get(names.SHARDS)
    pods = observed.pods.values()
    nothing_runs = dig(shard_set, "spec", "replicas") == 0 or (
        bool(pods) and all(map(missing_image, pods))
    )
    kept = kept_template(observed)
    is_current = dig(kept, "metadata", "annotations", names.TEMPLATE_INPUTS) == inputs
    if kept and is_current and not nothing_runs:
        return kept
    return _new_template(observed, spec, options, inputs)


def kept_template(observed: Observed) -> Json | None:
    """As it was last applied. None if there is no StatefulSet, or its annotation was spoilt."""
    text = dig(observed.children.get(names.SHARDS), "metadata", "annotations", names.TEMPLATE)
    try:
        return dict(json.loads(text))
    except (TypeError, ValueError):
        return None


def _new_template(observed: Observed, spec: BufferSpec, options: Options, inputs: str) -> Json:
    template = merged(_generated(observed.name, spec, options), spec.pod_template)
    ours = {"labels": names.selector(observed.name), "annotations": {names.TEMPLATE_INPUTS: inputs}}
    return dict(merged(template, {"metadata": ours}))


def check_override(override: Mapping[str, Any]) -> None:
    """Refuse a podTemplate that would undo what the shard's budget rests on."""
    try:
        for container in dig(override, "spec", "containers") or ():
            limit = dig(container, "resources", "limits", "memory")
            if container["name"] == names.CONTAINER and limit is not None:
                raise InvalidInput("podTemplate sets the shard's memory limit: use spec.memory")
    except (AttributeError, KeyError, TypeError):
        raise InvalidInput(
            "podTemplate.spec.containers must be a list of containers with names;"
            f" the generated one is named {names.CONTAINER}"
        ) from None


def merged(base: Any, override: Any, key: str = "") -> Any:
    """`override` laid over `base`. A null removes a key."""
    if isinstance(override, Mapping):
        result = dict(base) if isinstance(base, Mapping) else {}
        for name, value in override.items():
            if value is None:
                result.pop(name, None)
            else:
                result[name] = merged(result.get(name), value, name)
        return result
    by = _MERGE_KEYS.get(key)
    if by and isinstance(base, list) and isinstance(override, list):
        entries = list(base)
        for entry in override:
            same = [i for i, old in enumerate(base) if _has(entry, by, old[by])]
            if same:
                entries[same[0]] = merged(entries[same[0]], entry)
            else:
                entries.append(entry)
        return entries
    return override


def _has(entry: object, key: str, value: object) -> bool:
    return isinstance(entry, Mapping) and entry.get(key) == value


def _grace_seconds(spec: BufferSpec) -> int:
    saves_overwrites = spec.storage and any(map(has_mutable, spec.tables))
    return max(60, stop_seconds(parse_bytes(spec.memory)) if saves_overwrites else 0)


def _generated(name: str, spec: BufferSpec, options: Options) -> Json:
    apart = {
        "labelSelector": {"matchLabels": names.selector(name)},
        "topologyKey": "kubernetes.io/hostname",
    }
    pod: Json = {
        "automountServiceAccountToken": False,
        # A Service named replaymesh would otherwise set REPLAYMESH_ variables.
        "enableServiceLinks": False,
        "affinity": {
            "podAntiAffinity": {
                "preferredDuringSchedulingIgnoredDuringExecution": [
                    {"weight": 100, "podAffinityTerm": apart}
                ]
            }
        },
        "securityContext": dict(POD_SECURITY),
        "terminationGracePeriodSeconds": _grace_seconds(spec),
        "containers": [_container(name, spec, options)],
        "volumes": [{"name": "config", "configMap": {"name": name + names.CONFIG.suffix}}],
    }
    if spec.storage:
        pod["securityContext"] |= {"fsGroup": GROUP_ID, "fsGroupChangePolicy": "OnRootMismatch"}
    if options.image_pull_secrets:
        pod["imagePullSecrets"] = [{"name": secret} for secret in options.image_pull_secrets]
    # Not among the template's inputs: an edit is put on the running pods.
    metadata = merged(inherited.for_pods(spec), {"labels": names.labels(name)})
    return {"metadata": metadata, "spec": pod}


def _container(name: str, spec: BufferSpec, options: Options) -> Json:
    arguments = [
        f"--config={_CONFIG_DIRECTORY}/{CONFIG_FILE}",
        "--ordinal=$(POD_NAME)",
        f"--memory={parse_bytes(spec.memory)}",
        "--host=0.0.0.0",
        f"--port={DATA_PORT}",
        f"--http-port={HTTP_PORT}",
    ]
    mounts: list[Json] = [{"name": "config", "mountPath": _CONFIG_DIRECTORY, "readOnly": True}]
    if spec.storage:
        arguments.append(f"--directory={_DATA_DIRECTORY}")
        mounts.append({"name": names.DATA_VOLUME, "mountPath": _DATA_DIRECTORY})
    return {
        "name": names.CONTAINER,
        "image": options.image,
        "imagePullPolicy": options.image_pull_policy,
        "command": ["python", "-m", "replaymesh_shard"],
        "args": arguments,
        "env": [{"name": "POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}],
        "envFrom": [{"secretRef": {"name": name + names.SHARD_SECRET.suffix}}],
        "ports": [
            {"name": "data", "containerPort": DATA_PORT, "protocol": "TCP"},
            {"name": "metrics", "containerPort": HTTP_PORT, "protocol": "TCP"},
        ],
        "resources": {
            "requests": {"cpu": "100m", "memory": str(spec.memory)},
            "limits": {"memory": str(spec.memory)},
        },
        # /livez answers during a restore, however long that takes.
        "startupProbe": _probe("/livez", period=1, failures=300),
        "livenessProbe": _probe("/livez", period=10, failures=6),
        "readinessProbe": _probe("/readyz", period=2, failures=3),
        "securityContext": CONTAINER_SECURITY,
        "volumeMounts": mounts,
    }


def _probe(path: str, *, period: int, failures: int) -> Json:
    return {
        "httpGet": {"path": path, "port": "metrics"},
        "periodSeconds": period,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }
