"""`spec.expose`: its Service, its address in the status, and the NetworkPolicy."""

import re

from tests.cluster.cluster import CONTEXT, ROOT, eventually, run

SUSPENDED = {"encryption": True, "suspend": True, "storage": {"size": "1Gi"}}


def data_rule(buffer):
    return buffer.owned("networkpolicies")[0]["spec"]["ingress"][0]


def test_it_is_added_edited_and_removed_without_a_restart(namespace):
    name = "e" * 52  # The longest that is allowed must get its Service too.
    buffer = namespace.buffer(name, encryption=True).settled()
    processes, closed = buffer.processes(), data_rule(buffer)
    external = ("service", f"{name}-external")
    assert namespace.get(*external) is None and "externalAddress" not in buffer.status()

    buffer.edit(expose={"annotations": {"a.example/b": "true"}, "sourceRanges": ["192.0.2.0/24"]})
    assert "load balancer" in buffer.wait_for("Settled", "AddressPending")
    assert buffer.wait_for("Ready", "Serving") and "externalAddress" not in buffer.status()
    service = namespace.get(*external)
    (port,) = service["spec"]["ports"]
    assert (port["port"], service["spec"]["type"]) == (7450, "LoadBalancer")
    assert not service["spec"].get("publishNotReadyAddresses")
    assert service["spec"]["loadBalancerSourceRanges"] == ["192.0.2.0/24"]
    assert service["metadata"]["annotations"]["a.example/b"] == "true"
    assert data_rule(buffer) == {"ports": closed["ports"]}

    # What a cloud's controller does.
    balancer = {"status": {"loadBalancer": {"ingress": [{"hostname": "lb.example"}]}}}
    namespace.patch(*external, balancer, "--subresource=status")
    assert buffer.settled(10).status()["externalAddress"] == "lb.example:7450"
    assert "lb.example:7450" in namespace.kubectl("get", "rb", "-owide")

    buffer.edit(expose={"type": "NodePort", "annotations": None, "sourceRanges": None})
    node = buffer.owned("pods")[0]["status"]["hostIP"]
    assert buffer.settled(10).status()["externalAddress"] == f"{node}:{port['nodePort']}"
    service = namespace.get(*external)
    assert "loadBalancerSourceRanges" not in service["spec"]
    assert "a.example/b" not in service["metadata"].get("annotations", {})

    namespace.kubectl("delete", *external)
    eventually(lambda: namespace.get(*external), "the Service to be put back", 15)
    buffer.edit(expose=None)
    assert "externalAddress" not in buffer.settled(10).status()
    assert (namespace.get(*external), data_rule(buffer)) == (None, closed)
    assert buffer.processes() == processes


def test_the_manuals_commands_give_a_client_its_variables(namespace, tmp_path):
    buffer = namespace.buffer("pong", expose={"type": "NodePort"}, encryption=True).settled()
    manual = (ROOT / "docs" / "kubernetes.md").read_text()
    blocks = re.findall(r"```sh\n(.*?)```", manual, re.S)
    (fetch,) = (block for block in blocks if "pong.env" in block)
    (use,) = (block for block in blocks if "externalAddress" in block)
    script = 'kubectl() { command kubectl --context "$C" --namespace "$N" "$@"; }\n' + fetch + use
    shell = ("env", "--chdir", tmp_path, f"C={CONTEXT}", f"N={namespace.name}", "bash", "-ec")
    found = dict(re.findall(r"(?m)^(REPLAYMESH_(?!TEST)\w+)=(.*)", run(*shell, f"{script}env")))
    address = {"REPLAYMESH_ADDRESS": buffer.status()["externalAddress"]}
    assert found == namespace.secret("pong-connection") | address and len(found) == 5
    assert (tmp_path / "pong.env").stat().st_mode & 0o077 == 0


def test_a_buffer_with_the_services_name_keeps_it_and_stops_nothing_else(namespace):
    namespace.buffer("pong-external", **SUSPENDED).settled()
    theirs = namespace.get("service", "pong-external")
    buffer = namespace.buffer("pong", **SUSPENDED).settled()

    buffer.edit(expose={"type": "NodePort"}, tables=[{"capacity": 77}])
    assert "Service pong-external" in buffer.wait_for("Settled", "NameTaken")
    assert '"capacity": 77' in namespace.get("configmap", "pong-config")["data"]["config.json"]
    assert namespace.get("service", "pong-external") == theirs and "from" in data_rule(buffer)

    namespace.kubectl("delete", "rb/pong-external")
    buffer.settled(30)
    assert namespace.get("service", "pong-external")["spec"]["type"] == "NodePort"
    later = namespace.buffer("pong-external", **SUSPENDED)
    assert "Service pong-external" in later.wait_for("Ready", "NameTaken")


def test_a_service_that_the_server_rejects_stops_nothing_else(namespace):
    # Kubernetes allows this annotation on a LoadBalancer only.
    annotations = {"service.beta.kubernetes.io/load-balancer-source-ranges": "192.0.2.0/24"}
    buffer = namespace.buffer(expose={"type": "NodePort", "annotations": annotations}, **SUSPENDED)
    message = buffer.wait_for("Settled", "Rejected")
    assert "Check expose" in message and "Service replay-external" in message
    assert buffer.owned("statefulsets")
    buffer.edit(expose={"annotations": None})
    buffer.settled(10)
