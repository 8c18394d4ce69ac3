"""Drives a real cluster with kubectl and helm, as a user would. As a script, installs the chart.

Clients run in pods, so the tests need no route into the cluster.
"""

import base64
import json
import os
import re
import subprocess
import textwrap
import time
from pathlib import Path

from tests.cluster.api_reader import ApiReader

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm" / "replaymesh"
# No default: the tests must never fall on whatever context happens to be current.
CONTEXT = os.environ["REPLAYMESH_TEST_CONTEXT"]
IMAGE = os.environ["REPLAYMESH_TEST_IMAGE"]
RELEASE = "replaymesh"
OPERATOR = "replaymesh-operator"
CHILD_KINDS = "statefulsets,services,secrets,configmaps,poddisruptionbudgets,networkpolicies"


class Refused(Exception):
    """A command failed. The message is what it printed."""


_READER = ApiReader(CONTEXT, Refused)


def run(*command, stdin=None):
    done = subprocess.run(list(map(str, command)), input=stdin, capture_output=True, text=True)
    if done.returncode:
        raise Refused(done.stderr + done.stdout)
    return done.stdout


def kubectl(*arguments, stdin=None):
    return run("kubectl", "--context", CONTEXT, *arguments, stdin=stdin)


def helm(*arguments):
    return run("helm", "--kube-context", CONTEXT, "--namespace", SYSTEM.name, *arguments)


def eventually(check, what, seconds=90):
    """Return the first true result of `check`."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.5)
    return result


def follow(message, verb):
    """Run the kubectl command with that verb which a status message advises."""
    (command,) = re.findall(rf"`kubectl ({verb} [^`]*)`", message)
    return kubectl(*command.split())


def pod_spec(command, secret, **container):
    """A pod that runs our image, knows one Secret, and meets the restricted level."""
    return {
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": 1,
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [
            {
                "name": "main",
                "image": IMAGE,
                "command": command,
                "resources": {"requests": {"cpu": "50m"}},  # Or it would starve beside shards.
                "envFrom": [{"secretRef": {"name": secret}}],
                "securityContext": {
                    "allowPrivilegeEscalation": False,
                    "capabilities": {"drop": ["ALL"]},
                },
                **container,
            }
        ],
    }


def manifest(name, **spec):
    return {
        "apiVersion": "replaymesh.dev/v1alpha1",
        "kind": "ReplayBuffer",
        "metadata": {"name": name},
        "spec": {"memory": "256Mi", "tables": [{"capacity": 1000}], **spec},
    }


class Namespace:
    def __init__(self, name):
        self.name = name

    def create(self):
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        metadata = {"name": self.name, "labels": labels}
        self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        return self

    def kubectl(self, *arguments, stdin=None):
        return kubectl("--namespace", self.name, *arguments, stdin=stdin)

    def apply(self, *objects, flags=()):
        items = {"apiVersion": "v1", "kind": "List", "items": objects}
        return self.kubectl("apply", "-f", "-", *flags, stdin=json.dumps(items))

    def get(self, kind, name):
        """The object, or None."""
        return _READER.get(self.name, kind, name)

    def find(self, kinds, *flags):
        return _READER.find(self.name, kinds, *flags)

    def patch(self, kind, name, patch, *flags):
        how = "json" if isinstance(patch, list) else "merge"
        return self.kubectl("patch", kind, name, "--type", how, "-p", json.dumps(patch), *flags)

    def secret(self, name):
        data = self.get("secret", name)["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def buffer(self, name="replay", **spec):
        """Apply a ReplayBuffer, without waiting for it."""
        self.apply(manifest(name, **spec))
        return Buffer(self, name)


class Buffer:
    def __init__(self, namespace, name):
        self.namespace = namespace
        self.name = name
        self._has_client = False

    def get(self):
        return self.namespace.get("rb", self.name)

    def status(self):
        return self.get().get("status", {})

    def edit(self, **spec):
        self.namespace.patch("rb", self.name, {"spec": spec})

    def annotate(self, key, value):
        annotations = {f"replaymesh.dev/{key}": value}
        self.namespace.patch("rb", self.name, {"metadata": {"annotations": annotations}})

    def scale(self, shards):
        self.namespace.kubectl("scale", f"rb/{self.name}", f"--replicas={shards}")

    def wait_for(self, kind, reason, seconds=120):
        """Wait until a condition gives this reason for the present spec; return its message."""

        def condition():
            resource = self.get()
            wanted = (kind, reason, resource["metadata"]["generation"])
            for found in resource.get("status", {}).get("conditions", ()):
                if (found["type"], found["reason"], found["observedGeneration"]) == wanted:
                    return found["message"]

        return eventually(condition, f"{self.name} to have {kind}: {reason}", seconds)

    def condition(self, kind):
        return next(each for each in self.status()["conditions"] if each["type"] == kind)

    def warned(self, kind, reason):
        """As `wait_for`, and for its Event."""
        message = self.wait_for(kind, reason)
        eventually(lambda: self.events().get(reason) == "Warning", f"a {reason} Event")
        return message

    def counted(self, items):
        eventually(lambda: self.status().get("items") == items, f"a count of {items}")
        return self

    def delete(self):
        """With its client, and until all that it owns has gone."""
        doomed = (f"rb/{self.name}", f"pod/{self.name}-client", "--ignore-not-found")
        self.namespace.kubectl("delete", *doomed, "--cascade=foreground")

    def metric(self, name):
        labels = f'buffer_name="{self.name}",buffer_namespace="{self.namespace.name}"'
        return operator_metrics().get(f"replaymesh_operator_{name}{{{labels}}}")

    def settled(self, seconds=120):
        self.wait_for("Settled", "AsSpecified", seconds)
        return self

    def owned(self, kinds):
        return self.namespace.find(kinds, "-l", f"replaymesh.dev/buffer={self.name}")

    def processes(self):
        """Something that changes whenever a shard restarts, by pod name."""
        return {
            pod["metadata"]["name"]: container.get("containerID")
            for pod in self.owned("pods")
            for container in pod["status"].get("containerStatuses", ())
        }

    def restarted(self, before, count=None):
        """Wait until `count` shards, by default all, are new since `before`, and it has settled."""

        def enough():
            now = self.processes()
            new = [name for name in before if now.get(name) not in (None, before[name])]
            return len(new) >= (count or len(before))

        eventually(enough, "the shards to restart", 120)
        return self.settled()

    def events(self):
        """Each Event's type, by its reason."""
        about = f"involvedObject.kind=ReplayBuffer,involvedObject.name={self.name}"
        found = self.namespace.find("events", "--field-selector", about)
        return {event["reason"]: event["type"] for event in found}

    def in_client_pod(self, *command):
        """The arguments for running a command in a pod that has the connection Secret."""
        name = f"{self.name}-client"
        if not self._has_client:
            spec = pod_spec(["sleep", "infinity"], f"{self.name}-connection")
            pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
            self.namespace.apply(pod)
            self.namespace.kubectl("wait", "--for=condition=Ready", f"pod/{name}", "--timeout=90s")
            self._has_client = True
        where = ("--context", CONTEXT, "--namespace", self.namespace.name)
        return ["kubectl", *where, "exec", "-i", name, "--", *map(str, command)]

    def python(self, code):
        """Run code in the client pod, with `rm` and `np` imported; return what it prints."""
        code = "import numpy as np, replaymesh as rm\n" + textwrap.dedent(code)
        return run(*self.in_client_pod("python", "-"), stdin=code).strip()

    def fill(self, count):
        self.python(
            f"with rm.connect() as b: b.extend({{'number': np.arange({count})}}); b.flush()"
        )

    def size(self):
        return int(self.python("with rm.connect(table='replay') as b: print(len(b))"))


SYSTEM = Namespace("replaymesh-test-system")


def install_operator(*flags, chart=CHART, image=IMAGE):
    repository, _, tag = image.rpartition(":")
    values = f"image.repository={repository},image.tag={tag}"
    SYSTEM.create()
    helm("upgrade", "--install", RELEASE, chart, "--reset-values", "--set-string", values, *flags)
    SYSTEM.kubectl("rollout", "status", f"deployment/{OPERATOR}", "--timeout=120s")


def scale_operator(replicas):
    SYSTEM.kubectl("scale", f"deployment/{OPERATOR}", f"--replicas={replicas}")
    eventually(lambda: len(operator_pods()) == replicas, f"{replicas} operator pods")


def operator_pods():
    return SYSTEM.find("pods", "-l", "app.kubernetes.io/component=operator")


def pod_metrics(namespace, pod):
    return kubectl(
        "get", "--raw", f"/api/v1/namespaces/{namespace.name}/pods/{pod}:9450/proxy/metrics"
    )


def operator_metrics():
    """Each series' value, by its name and labels as they are exposed."""
    text = pod_metrics(SYSTEM, operator_pods()[0]["metadata"]["name"])
    series = (line.rpartition(" ") for line in text.splitlines() if not line.startswith("#"))
    return {name: float(value) for name, _, value in series}


if __name__ == "__main__":
    install_operator()
