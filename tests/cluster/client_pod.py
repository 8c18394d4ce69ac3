"""A client pod with a spec of its own, such as an image or a node."""

from tests.cluster.cluster import CONTEXT, IMAGE, pod_spec


class ClientPod:
    """Starts at once, and takes the place of a buffer for `Traffic`."""

    def __init__(self, buffer, role="client", image=IMAGE, **spec):
        self._namespace, self._name = buffer.namespace, f"{buffer.name}-{role}"
        spec |= pod_spec(["sleep", "infinity"], f"{buffer.name}-connection", image=image)
        metadata = {"name": self._name}
        self._namespace.apply(
            {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
        )

    def in_client_pod(self, *command):
        pod = f"pod/{self._name}"
        self._namespace.kubectl("wait", "--for=condition=Ready", pod, "--timeout=90s")
        where = ("--context", CONTEXT, "--namespace", self._namespace.name)
        return ["kubectl", *where, "exec", "-i", pod, "--", *map(str, command)]
