"""The test cluster's workers, and buffers that are placed on them."""

from tests.cluster.client_pod import ClientPod
from tests.cluster.cluster import ROOT, eventually, kubectl, run

TESTCLUSTER = ROOT / "tests" / "cluster" / "testcluster"
#: It runs the API server, so it is never lost. The operator and the clients stay on it.
CONTROL = "testcluster"
ON_CONTROL = {"kubernetes.io/hostname": CONTROL}
#: Keeps a worker for the pods that tolerate it.
RESERVED = "replaymesh.dev/reserved"
#: By default, Kubernetes gives a pod on a lost node up after five minutes and its grace period.
_IMPATIENT = [
    {"key": f"node.kubernetes.io/{state}", "operator": "Exists", "effect": "NoExecute"}
    | {"tolerationSeconds": 2}
    for state in ("unreachable", "not-ready")
]


class Worker:
    def __init__(self, number):
        self.number, self.name = number, f"node-{number}"

    def boot(self):
        """Have it running and taking pods, whatever a test has done to it."""
        run(TESTCLUSTER, "node-up", self.number)
        self.link("up")
        kubectl("wait", "--for=condition=Ready", f"node/{self.name}", "--timeout=90s")
        kubectl("patch", "node", self.name, "-p", '{"spec":{"taints":[],"unschedulable":false}}')
        return self

    def cut_power(self):
        run(TESTCLUSTER, "node-kill", self.number)

    def link(self, state):
        run(TESTCLUSTER, "node-link", self.number, state)

    def reserve_disk(self, namespace, claim):
        """Make that claim get one of this node's local volumes."""
        volumes = namespace.find("pv")
        name = next(
            volume["metadata"]["name"]
            for volume in volumes
            if volume["metadata"]["name"].startswith(f"{self.name}-")
            and "claimRef" not in volume["spec"]
        )
        reference = {"namespace": namespace.name, "name": claim}
        namespace.patch("pv", name, {"spec": {"claimRef": reference}})


def impatient_buffer(namespace, name, shards, disks=(), tolerations=(), **spec):
    """A buffer whose pods leave a lost node within seconds. `disks` has a worker for each shard."""
    for ordinal, worker in enumerate(disks):
        worker.reserve_disk(namespace, f"data-{name}-{ordinal}")
        spec["storage"] = {"size": "1Gi", "storageClassName": "local"}
    pod = {"tolerations": [*_IMPATIENT, *tolerations], "terminationGracePeriodSeconds": 3}
    tables = [{"capacity": 100_000}]
    return namespace.buffer(name, shards=shards, tables=tables, podTemplate={"spec": pod}, **spec)


def safe_client(buffer, role="client", **spec):
    """A client pod on the node that is never lost."""
    secret = f"{buffer.name}-connection"
    eventually(lambda: buffer.namespace.get("secret", secret), f"the Secret {secret}")
    return ClientPod(buffer, role, nodeSelector=ON_CONTROL, **spec)


def placement(buffer):
    """Each shard's node, by ordinal."""
    pods = buffer.owned("pods")
    return [
        pod["spec"].get("nodeName") for pod in sorted(pods, key=lambda p: p["metadata"]["name"])
    ]
