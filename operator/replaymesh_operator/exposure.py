"""The Service of `spec.expose`, and the address at which it can be reached."""

from __future__ import annotations

from replaymesh.model.config import DATA_PORT
from replaymesh.model.settings.expose import LOAD_BALANCER, Expose
from replaymesh.transport.addresses import join_address
from replaymesh_operator import names
from replaymesh_operator.names import Json
from replaymesh_operator.observed import Observed, dig, is_deleted, is_ready
from replaymesh_operator.problem import Problem


def service_spec(name: str, expose: Expose) -> Json:
    """It names no nodePort, so the one that Kubernetes chose stays, also when the type changes."""
    spec: Json = {
        "type": expose.type,
        "selector": names.selector(name),
        # Every node then leads in, so an address outlasts the shards on its node.
        "externalTrafficPolicy": "Cluster",
        "ports": [{"name": "data", "port": DATA_PORT, "targetPort": "data", "protocol": "TCP"}],
    }
    if expose.source_ranges:
        spec["loadBalancerSourceRanges"] = list(expose.source_ranges)
    return spec


def external_address(observed: Observed) -> str | None:
    """What `connect` takes outside the cluster, once there is such an address."""
    service = observed.children.get(names.EXTERNAL_SERVICE)
    if service is None or is_deleted(service):
        return None
    if service["spec"]["type"] == LOAD_BALANCER:
        entrances = dig(service, "status", "loadBalancer", "ingress") or ()
        hosts = (entrance.get("hostname") or entrance.get("ip") for entrance in entrances)
        return next((join_address(host, DATA_PORT) for host in hosts if host), None)
    ports = service["spec"].get("ports", ())
    port = next((each.get("nodePort") for each in ports if each["port"] == DATA_PORT), None)
    return _node_address(observed, port) if port else None


def _node_address(observed: Observed, port: int) -> str | None:
    """A ready shard's node is known to be up, and its pod tells its IP with no right to nodes."""
    ready = [pod for _, pod in sorted(observed.pods.items()) if is_ready(pod)]
    addresses = [join_address(ip, port) for pod in ready if (ip := dig(pod, "status", "hostIP"))]
    # Users have copied the last one, so it stays unless a better one is known.
    last: str = dig(observed.buffer, "status", "externalAddress") or ""
    if last in addresses or (not addresses and last.endswith(f":{port}")):
        return last
    return addresses[0] if addresses else None


def why_no_address(observed: Observed, expose: Expose | None) -> Problem | None:
    if expose is None:
        return None
    name = observed.name + names.EXTERNAL_SERVICE.suffix
    if names.EXTERNAL_SERVICE in observed.strangers:
        return Problem(
            "NameTaken",
            f"Service {name} exists and does not belong to this buffer, so it is left alone, and"
            " expose has no effect. Delete it, or give the buffer another name.",
        )
    if expose.type == LOAD_BALANCER and external_address(observed) is None:
        return Problem(
            "AddressPending",
            f"Service {name} waits for its load balancer. If that lasts, see `kubectl describe"
            f" --namespace {observed.namespace} service {name}`. A cluster without load balancers"
            " needs type: NodePort.",
            passing=True,
        )
    return None
