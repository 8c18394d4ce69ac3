import secrets

import pytest

from tests.cluster.cluster import OPERATOR, SYSTEM, Namespace, kubectl


def pytest_configure(config):
    config.addinivalue_line("markers", "exclusive: would disturb the others, so runs alone")
    config.addinivalue_line("markers", "node: needs access to the node, as on the test cluster")
    config.addinivalue_line(
        "markers",
        "second_cluster: loses nodes, the operator or the CRD, so runs on another cluster",
    )


def pytest_collection_modifyitems(items):
    """The upgrade begins on an empty cluster, and leaves the operator for the tests after it.

    Nodes that a test adds stay, and would take CPU from any later one.
    """
    places = {"test_upgrade.py": -1, "test_nodes.py": 1}
    items.sort(key=lambda item: places.get(item.path.name, 0))


def _namespace():
    namespace = Namespace(f"replaymesh-test-{secrets.token_hex(4)}").create()
    yield namespace
    kubectl("delete", "namespace", namespace.name, "--wait=false")


namespace = pytest.fixture(_namespace, name="namespace")
module_namespace = pytest.fixture(_namespace, name="module_namespace", scope="module")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Show the state of the cluster beside a failure, since it is gone afterwards."""
    report = yield
    fixtures = getattr(item, "funcargs", {})
    used = fixtures.get("namespace") or fixtures.get("module_namespace")
    if report.failed and used:
        views = {
            "buffers and pods": lambda: used.kubectl("get", "rb,pods,pvc", "-owide"),
            "nodes": lambda: kubectl("get", "nodes"),
            "events": lambda: used.kubectl("get", "events", "--sort-by=.lastTimestamp"),
            "shard logs": lambda: used.kubectl("logs", "-l", "replaymesh.dev/buffer", "--prefix"),
            "operator log": lambda: SYSTEM.kubectl("logs", f"deployment/{OPERATOR}", "--tail=20"),
        }
        for title, view in views.items():
            try:
                report.sections.append((title, view()[-6000:]))
            except Exception as error:
                report.sections.append((title, f"not available: {error}"))
    return report
