"""Reads objects as `kubectl get -ojson` does, but through one `kubectl proxy` for the process.

Starting kubectl takes a tenth of a second of CPU, and every test polls twice a second.
"""

import atexit
import contextlib
import functools
import http.client
import json
import socket
import subprocess
import tempfile
import urllib.parse

_SELECTORS = {"-l": "labelSelector", "--field-selector": "fieldSelector"}
_DISCOVERY = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"


class ApiReader:
    def __init__(self, context, error):
        """`error` is the exception to raise with the server's message."""
        self._context, self._error = context, error
        #: By each of a kind's names: the path of its API version, and what discovery says of it.
        self._kinds = {}

    def get(self, namespace, kind, name):
        """The object, or None."""
        return self._read(f"{self._path(namespace, kind)}/{name}", may_lack=True)

    def find(self, namespace, kinds, *flags):
        """`kinds` are separated by commas, and `flags` are kubectl's two selectors."""
        pairs = zip(flags[::2], flags[1::2], strict=True)
        query = urllib.parse.urlencode({_SELECTORS[flag]: value for flag, value in pairs})
        found = []
        for kind in kinds.split(","):
            listing = self._read(f"{self._path(namespace, kind)}?{query}")
            header = {"apiVersion": listing["apiVersion"], "kind": listing["kind"][: -len("List")]}
            found += [header | item for item in listing["items"]]
        return found

    def _path(self, namespace, kind):
        if kind not in self._kinds:  # Its CRD may be new.
            self._discover()
        prefix, resource = self._kinds[kind]
        scope = f"/namespaces/{namespace}" if resource["scope"] == "Namespaced" else ""
        return f"{prefix}{scope}/{resource['resource']}"

    def _discover(self):
        for root in ("/api", "/apis"):
            for group in self._read(root, accept=_DISCOVERY)["items"]:
                version = group["versions"][0]
                parts = (root, group["metadata"].get("name"), version["version"])
                prefix = "/".join(filter(None, parts))
                for resource in version.get("resources", ()):
                    names = resource["resource"], resource["singularResource"]
                    for name in (*names, *resource.get("shortNames", ())):
                        self._kinds.setdefault(name, (prefix, resource))

    def _read(self, path, accept="application/json", may_lack=False):
        with contextlib.closing(http.client.HTTPConnection("localhost")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.connect(self._socket_path)
            connection.request("GET", path, headers={"Accept": accept})
            response = connection.getresponse()
            body = response.read().decode()
        if response.status == 404 and may_lack:
            return None
        if response.status != 200:
            raise self._error(f"GET {path}: {response.status} {body}")
        return json.loads(body, object_hook=_without_managed_fields)

    @functools.cached_property
    def _socket_path(self):
        """In a folder that only we can enter, since the proxy has all of the context's rights."""
        stack = contextlib.ExitStack()
        atexit.register(stack.close)
        path = f"{stack.enter_context(tempfile.TemporaryDirectory())}/proxy"
        command = ["kubectl", "--context", self._context, "proxy", f"--unix-socket={path}"]
        command += ["--reject-methods=POST,PUT,PATCH,DELETE"]
        pipes = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.DEVNULL,
        }
        proxy = stack.enter_context(subprocess.Popen(command, **pipes))
        stack.callback(proxy.kill)
        if not proxy.stdout.readline().startswith(b"Starting to serve"):
            raise self._error(f"`{' '.join(command)}` has failed")
        return path


def _without_managed_fields(found):
    found.pop("managedFields", None)
    return found
