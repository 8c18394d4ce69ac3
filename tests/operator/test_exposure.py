"""The external address, for nodes and load balancers that a test cluster lacks."""

import pytest

from replaymesh_operator import names
from replaymesh_operator.exposure import external_address, why_no_address
from tests.operator.objects import observed, pod, spec
from tests.operator.test_children import children, template


def seen(kind, last=None, pods=(), **parts):
    service = {"metadata": {}, "spec": {"type": kind, "ports": [{"port": 7450, "nodePort": 30001}]}}
    found = observed(children={names.EXTERNAL_SERVICE: service | parts}, pods=dict(enumerate(pods)))
    found.buffer["status"] = {"externalAddress": last}
    return found


def on(node, ready=True):
    made = pod(ready=ready)
    made["status"]["hostIP"] = node
    return made


@pytest.mark.parametrize(
    ("ingress", "address"),
    [
        ([], None),
        ([{}], None),
        ([{"ip": "192.0.2.1"}, {"ip": "192.0.2.2"}], "192.0.2.1:7450"),
        ([{"ip": "2001:db8::1"}], "[2001:db8::1]:7450"),
        ([{"hostname": "lb.example", "ip": "192.0.2.1"}], "lb.example:7450"),
    ],
)
def test_a_load_balancers_address(ingress, address):
    found = seen("LoadBalancer", "old:7450", status={"loadBalancer": {"ingress": ingress}})
    assert external_address(found) == address
    problem = why_no_address(found, spec(encryption=True, expose={}).expose)
    assert (problem and problem.reason) == (None if address else "AddressPending")


@pytest.mark.parametrize(
    ("last", "pods", "address"),
    [
        (None, [], None),
        (None, [on("a", ready=False), on("b"), on("c")], "b:30001"),
        ("c:30001", [on("a"), on("c")], "c:30001"),
        ("c:30001", [on("a"), on("c", ready=False)], "a:30001"),
        ("c:30001", [], "c:30001"),
        ("c:30002", [on("c")], "c:30001"),
        ("lb.example:7450", [], None),
    ],
)
def test_a_node_ports_address_changes_only_for_a_reason(last, pods, address):
    assert external_address(seen("NodePort", last, pods)) == address


def test_a_service_that_is_going_has_no_address():
    going = seen("NodePort", pods=[on("a")], metadata={"deletionTimestamp": "now"})
    assert external_address(going) is None


def test_it_changes_neither_the_pods_nor_the_config_nor_who_may_scrape():
    closed, exposed = children(encryption=True), children(encryption=True, expose={})
    assert exposed.keys() - closed.keys() == {names.EXTERNAL_SERVICE}
    assert template(exposed) == template(closed) and exposed[names.CONFIG] == closed[names.CONFIG]
    data, metrics = exposed[names.POLICY]["spec"]["ingress"]
    assert data == {"ports": [{"port": 7450, "protocol": "TCP"}]}
    assert metrics == closed[names.POLICY]["spec"]["ingress"][1]
