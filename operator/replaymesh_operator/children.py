"""The objects that a buffer should have: one pure builder for each."""

from __future__ import annotations

import json
from collections.abc import Mapping

from replaymesh.model.config import DATA_PORT, HTTP_PORT, BufferConfig
from replaymesh.model.settings.resource import BufferSpec, Storage
from replaymesh.transport.credentials import ADDRESS_VARIABLE
from replaymesh_operator import names
from replaymesh_operator.exposure import service_spec
from replaymesh_operator.membership import address
from replaymesh_operator.names import Child, Json
from replaymesh_operator.observed import Observed, dig
from replaymesh_operator.options import Options
from replaymesh_operator.pod_template import CONFIG_FILE, current_template
from replaymesh_operator.secret_values import encoded, for_clients


def wanted_children(
    observed: Observed,
    spec: BufferSpec,
    options: Options,
    config: BufferConfig,
    secrets: Mapping[str, str],
    replicas: int,
) -> dict[Child, Json]:
    template = current_template(observed, spec, options, identity=[config.uid, secrets])
    connection = {ADDRESS_VARIABLE: address(observed), **for_clients(secrets)}
    contents: dict[Child, Json] = {
        names.SHARD_SECRET: {"immutable": True, "data": encoded(secrets)},
        names.CONNECTION_SECRET: {"data": encoded(connection)},
        names.CONFIG: {"data": {CONFIG_FILE: config.to_json()}},
        names.HEADLESS_SERVICE: {"spec": _service(observed.name)},
        names.BUDGET: {"spec": _disruption_budget(observed.name)},
        names.SHARDS: {"spec": _stateful_set(observed, spec, config.uid, template, replicas)},
    }
    expose = None if names.EXTERNAL_SERVICE in observed.strangers else spec.expose
    if options.network_policy:
        contents[names.POLICY] = {"spec": _network_policy(observed.name, bool(expose), options)}
    if expose:
        contents[names.EXTERNAL_SERVICE] = {"spec": service_spec(observed.name, expose)}
    children = {child: _header(observed, child) | content for child, content in contents.items()}
    kept = json.dumps(template, sort_keys=True, separators=(",", ":"))
    children[names.SHARDS]["metadata"]["annotations"] = {names.TEMPLATE: kept}
    if expose and expose.annotations:
        children[names.EXTERNAL_SERVICE]["metadata"]["annotations"] = dict(expose.annotations)
    return children


def owner_reference(observed: Observed) -> Json:
    return {
        "apiVersion": names.REPLAY_BUFFER.api_version,
        "kind": names.REPLAY_BUFFER.name,
        "name": observed.name,
        "uid": observed.uid,
    }


def may_restart(observed: Observed, spec: BufferSpec) -> bool:
    return spec.storage is not None or observed.is_set(names.ALLOW_DATA_LOSS)


def _header(observed: Observed, child: Child) -> Json:
    owner = owner_reference(observed) | {"controller": True, "blockOwnerDeletion": True}
    return {
        "apiVersion": child.kind.api_version,
        "kind": child.kind.name,
        "metadata": {
            "name": observed.name + child.suffix,
            "labels": names.labels(observed.name),
            "ownerReferences": [owner],
        },
    }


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


def _network_policy(name: str, is_exposed: bool, options: Options) -> Json:
    def namespace(name: str) -> Json:
        return {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": name}}}

    data: Json = {"ports": [{"port": DATA_PORT, "protocol": "TCP"}]}
    # Traffic from outside arrives with the address of a node or of a load balancer in place of
    # its own, so no rule can tell it from any other. Encryption and the token keep strangers out.
    if not is_exposed:
        data["from"] = [{"podSelector": {}}, namespace(options.operator_namespace)]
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


def _stateful_set(
    observed: Observed, spec: BufferSpec, data_uid: str, template: Json, replicas: int
) -> Json:
    # Under OnDelete no edit restarts a running shard, not even one made to the StatefulSet itself.
    strategy: Json = {"type": "OnDelete"}
    if may_restart(observed, spec):
        # Named in full so that we own `rollingUpdate`, and can take it away again.
        strategy = {"type": "RollingUpdate", "rollingUpdate": {"partition": 0}}
    shard_set = {
        "serviceName": observed.name,
        "replicas": replicas,
        "selector": {"matchLabels": names.selector(observed.name)},
        "podManagementPolicy": "Parallel",
        "updateStrategy": strategy,
        # Deleting or shrinking the StatefulSet must never be what deletes data.
        "persistentVolumeClaimRetentionPolicy": {"whenDeleted": "Retain", "whenScaled": "Retain"},
        "template": template,
    }
    if spec.storage:
        # These cannot be edited, so a larger size is set on the claims themselves.
        existing = dig(observed.children.get(names.SHARDS), "spec", "volumeClaimTemplates")
        shard_set["volumeClaimTemplates"] = existing or [_claim(spec.storage, data_uid)]
    return shard_set


def _claim(storage: Storage, data_uid: str) -> Json:
    claim: Json = {
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": str(storage.size)}},
    }
    if storage.storage_class_name:
        claim["storageClassName"] = storage.storage_class_name
    metadata = {"name": names.DATA_VOLUME, "annotations": {names.DATA_UID: data_uid}}
    return {"metadata": metadata, "spec": claim}
