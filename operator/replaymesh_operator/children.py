"""The objects that a buffer should have: one pure builder for each."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping

from replaymesh.model.config import DATA_PORT, HTTP_PORT, BufferConfig
from replaymesh.model.settings.resource import BufferSpec, Storage
from replaymesh.transport.credentials import ADDRESS_VARIABLE
from replaymesh_operator import inherited, names
from replaymesh_operator.backups import cron_job_spec
from replaymesh_operator.exposure import service_spec
from replaymesh_operator.membership import address
from replaymesh_operator.names import Child, Json
from replaymesh_operator.observed import Observed, dig
from replaymesh_operator.options import Options
from replaymesh_operator.pod_template import CONFIG_FILE, merged
from replaymesh_operator.secret_values import encoded, for_clients


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """What a pass has decided."""

    config: BufferConfig
    template: Json
    replicas: int
    secrets: Mapping[str, str] = dataclasses.field(repr=False)
    #: Whether pods from before the shards' Secret have other credentials.
    has_new_secrets: bool = False
    #: Whether initFrom is being loaded, and whether clients may come.
    is_loading: bool = False
    is_open: bool = True


def wanted_children(
    observed: Observed, spec: BufferSpec, options: Options, plan: Plan
) -> dict[Child, Json]:
    name, kept = observed.name, json.dumps(plan.template, sort_keys=True, separators=(",", ":"))
    contents: dict[Child, Json] = {
        names.SHARD_SECRET: {"immutable": True, "data": encoded(plan.secrets)},
        names.CONFIG: {"data": {CONFIG_FILE: plan.config.to_json()}},
        names.HEADLESS_SERVICE: {"spec": _service(name)},
        names.BUDGET: {"spec": _disruption_budget(name)},
        names.SHARDS: {"spec": _stateful_set(observed, spec, plan)},
    }
    annotations: dict[Child, Mapping[str, str]] = {
        names.SHARDS: {names.TEMPLATE: kept} | _mark(names.INITIALIZING, plan.is_loading),
        names.SHARD_SECRET: _mark(names.NEW_VALUES, plan.has_new_secrets),
    }
    if plan.is_open or names.CONNECTION_SECRET in observed.children:
        connection = {ADDRESS_VARIABLE: address(observed), **for_clients(plan.secrets)}
        contents[names.CONNECTION_SECRET] = {"data": encoded(connection)}
    expose = None if names.EXTERNAL_SERVICE in observed.strangers else spec.expose
    if options.network_policy:
        contents[names.POLICY] = {"spec": _network_policy(name, spec, bool(expose), options)}
    if expose:
        contents[names.EXTERNAL_SERVICE] = {"spec": service_spec(name, expose)}
        annotations[names.EXTERNAL_SERVICE] = expose.annotations
    if spec.backup and names.BACKUPS not in observed.strangers:
        schedule = cron_job_spec(observed, spec, spec.backup, options, plan.is_open)
        contents[names.BACKUPS] = {"spec": schedule}
    return {
        child: _header(observed, spec, child, annotations.get(child, {})) | content
        for child, content in contents.items()
    }


def _mark(annotation: str, is_set: bool) -> dict[str, str]:
    return {annotation: "true"} if is_set else {}


def may_restart(observed: Observed, spec: BufferSpec) -> bool:
    return spec.storage is not None or observed.is_set(names.ALLOW_DATA_LOSS)


def _header(
    observed: Observed, spec: BufferSpec, child: Child, annotations: Mapping[str, str]
) -> Json:
    owner = observed.owner_reference() | {"controller": True, "blockOwnerDeletion": True}
    own = {
        "name": observed.name + child.suffix,
        "labels": names.labels(observed.name),
        "annotations": annotations,
        "ownerReferences": [owner],
    }
    metadata = {k: v for k, v in merged(inherited.for_children(spec), own).items() if v}
    return {"apiVersion": child.kind.api_version, "kind": child.kind.name, "metadata": metadata}


def _service(name: str) -> Json:
    return {
        "clusterIP": "None",
        "selector": names.selector(name),
        # Resolvers cache a failed look-up, which would keep clients from a shard that is back.
        "publishNotReadyAddresses": True,
        "ports": [
            {"name": "data", "port": DATA_PORT, "targetPort": "data", "protocol": "TCP"},
            {"name": "metrics", "port": HTTP_PORT, "targetPort": "metrics", "protocol": "TCP"},
        ],
    }


def _disruption_budget(name: str) -> Json:
    # Not minAvailable, which would keep a one-shard buffer's node from ever being drained.
    return {
        "selector": {"matchLabels": names.selector(name)},
        "maxUnavailable": 1,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }


def _network_policy(name: str, spec: BufferSpec, is_exposed: bool, options: Options) -> Json:
    def namespace(name: str) -> Json:
        return {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": name}}}

    data: Json = {"ports": [{"port": DATA_PORT, "protocol": "TCP"}]}
    # Traffic from outside arrives with the address of a node or of a load balancer in place of
    # its own, so no rule can tell it from any other. Encryption and the token keep strangers out.
    if not is_exposed:
        others = (options.operator_namespace, *(spec.allowed_namespaces or ()))
        data["from"] = [{"podSelector": {}}, *map(namespace, dict.fromkeys(others))]
    return {
        "podSelector": {"matchLabels": names.selector(name)},
        "policyTypes": ["Ingress"],
        "ingress": [
            data,
            {
                "ports": [{"port": HTTP_PORT, "protocol": "TCP"}],
                "from": [namespace(options.metrics_namespace)],
            },
        ],
    }


def _stateful_set(observed: Observed, spec: BufferSpec, plan: Plan) -> Json:
    # Under OnDelete no edit restarts a running shard, not even one made to the StatefulSet itself.
    strategy: Json = {"type": "OnDelete"}
    if may_restart(observed, spec):
        # Named in full so that we own `rollingUpdate`, and can take it away again.
        strategy = {"type": "RollingUpdate", "rollingUpdate": {"partition": 0}}
    shard_set = {
        "serviceName": observed.name,
        "replicas": plan.replicas,
        "selector": {"matchLabels": names.selector(observed.name)},
        "podManagementPolicy": "Parallel",
        "updateStrategy": strategy,
        # Deleting or shrinking the StatefulSet must never be what deletes data.
        "persistentVolumeClaimRetentionPolicy": {"whenDeleted": "Retain", "whenScaled": "Retain"},
        "template": plan.template,
    }
    if spec.storage:
        # These cannot be edited, so a larger size is set on the claims themselves.
        existing = dig(observed.children.get(names.SHARDS), "spec", "volumeClaimTemplates")
        claim = _claim(spec.storage, plan.config.uid, inherited.for_claims(spec))
        shard_set["volumeClaimTemplates"] = existing or [claim]
    return shard_set


def _claim(storage: Storage, data_uid: str, metadata: Json) -> Json:
    claim: Json = {
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": str(storage.size)}},
    }
    if storage.storage_class_name:
        claim["storageClassName"] = storage.storage_class_name
    own = {"name": names.DATA_VOLUME, "annotations": {names.DATA_UID: data_uid}}
    return {"metadata": {k: v for k, v in merged(metadata, own).items() if v}, "spec": claim}
