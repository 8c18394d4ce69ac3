"""The few requests that the operator makes of the API server, on plain dicts.

The client's typed models are left out: they cost memory, and reject objects from newer servers.
"""

from __future__ import annotations

import json
from typing import Any

from kubernetes import client

from replaymesh_operator import metrics
from replaymesh_operator.names import MANAGER, SECRET, Json, Kind

REQUEST_SECONDS = 15


class NamespaceTerminating(Exception):
    """Nothing can be made in the namespace, and its buffers are about to go."""


class ApiError(Exception):
    """The API server refused a request."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def outdated(self) -> bool:
        """Whether the object changed or went meanwhile, so that it must be read again."""
        return self.status in (404, 409)

    @property
    def passing(self) -> bool:
        """Whether the request itself was in order, and is worth making again."""
        return self.outdated or self.status in (401, 408, 429) or self.status >= 500


class Api:
    """Requests within one namespace, or for None across all."""

    def __init__(self, connection: client.ApiClient, namespace: str | None) -> None:
        self._connection = connection
        self._namespace = namespace

    def across_namespaces(self) -> Api:
        return Api(self._connection, None)

    def get(self, kind: Kind, name: str) -> Json | None:
        try:
            return self._request("GET", kind, name)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    def find(self, kind: Kind, labels: str = "", *, fields: str = "") -> list[Json]:
        query = {"labelSelector": labels, "fieldSelector": fields}
        return list(self._request("GET", kind, query=query)["items"])

    def create(self, kind: Kind, body: Json, *, dry_run: bool = False) -> None:
        self._request("POST", kind, body=body, query={"dryRun": "All"} if dry_run else None)

    def apply(self, kind: Kind, body: Json, *, over: Json | None) -> Json:
        """Server-side apply. Force is used only on `over`, never on a new object of its name."""
        query = {"fieldManager": MANAGER}
        if over is not None:
            query["force"] = "true"
            body = {**body, "metadata": {**body["metadata"], "uid": over["metadata"]["uid"]}}
        name = body["metadata"]["name"]
        return self._request("PATCH", kind, name, body, "application/apply-patch+yaml", query)

    def replace_part(self, kind: Kind, seen: Json, path: str, value: object) -> Json:
        """Set one part of an object, unless the object has changed since it was `seen`."""
        metadata = seen["metadata"]
        patch = [
            {
                "op": "add",
                "path": "/metadata/resourceVersion",
                "value": metadata["resourceVersion"],
            },
            {"op": "add", "path": path, "value": value},
        ]
        name = metadata["name"] + ("/status" if path == "/status" else "")
        query = {"fieldManager": MANAGER}
        return self._request("PATCH", kind, name, patch, "application/json-patch+json", query)

    def edit_metadata(self, kind: Kind, seen: Json, changes: Json) -> Json:
        """Merge labels and annotations into an object. None removes one."""
        name, patch = seen["metadata"]["name"], changes | {"uid": seen["metadata"]["uid"]}
        merging, query = "application/merge-patch+json", {"fieldManager": MANAGER}
        return self._request("PATCH", kind, name, {"metadata": patch}, merging, query)

    def delete(self, kind: Kind, seen: Json, *, by_force: bool = False) -> None:
        """Delete an object and what it owns, unless it has changed since it was `seen`."""
        metadata = seen["metadata"]
        unchanged = {key: metadata[key] for key in ("uid", "resourceVersion")}
        options: Json = {"preconditions": unchanged, "propagationPolicy": "Background"}
        if by_force:
            options["gracePeriodSeconds"] = 0
        self._request("DELETE", kind, metadata["name"], options)

    def _request(
        self,
        method: str,
        kind: Kind,
        name: str = "",
        body: Any = None,
        content_type: str = "application/json",
        query: dict[str, str] | None = None,
    ) -> Json:
        root = "/api" if kind.api_version == "v1" else "/apis"
        scope = f"namespaces/{self._namespace}" if self._namespace else ""
        request = self._connection.param_serialize(
            method,
            "/".join(filter(None, (root, kind.api_version, scope, kind.plural, name))),
            query_params=list((query or {}).items()),
            header_params={"Accept": "application/json", "Content-Type": content_type},
            body=body,
            auth_settings=["BearerToken"],
        )
        is_read = method == "GET" or "dryRun" in (query or ())
        metrics.API_REQUESTS.labels("read" if is_read else "write").inc()
        response = self._connection.call_api(*request, _request_timeout=REQUEST_SECONDS)
        content = response.read()
        if response.status == 403 and b'"NamespaceTerminating"' in content:
            raise NamespaceTerminating
        if response.status >= 400:
            explanation = _explanation(kind, response.status, content)
            # Server-side apply reports a field that is not in the schema as its own error.
            is_malformed = b"failed to create typed patch object" in content
            raise ApiError(
                422 if is_malformed else response.status,
                f"{kind.name} {name}".strip() + f": {explanation}",
            )
        return dict(json.loads(content))


def _explanation(kind: Kind, status: int, content: bytes) -> str:
    # A complaint about a request's content may quote it. One about permission or quota does not.
    if kind == SECRET and status != 403:
        return f"HTTP status {status}"
    try:
        return str(json.loads(content)["message"])
    except (ValueError, KeyError, TypeError):
        return f"HTTP status {status}"
