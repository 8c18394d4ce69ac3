"""The operator's own metrics."""

from __future__ import annotations

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)

RECONCILES = Counter(
    "replaymesh_operator_reconciles", "Passes over a buffer.", ["result"], registry=REGISTRY
)
RECONCILE_SECONDS = Histogram(
    "replaymesh_operator_reconcile_duration_seconds", "Time taken by a pass.", registry=REGISTRY
)
API_REQUESTS = Counter(
    "replaymesh_operator_api_requests",
    "Requests to the API server, watches aside.",
    ["access"],
    registry=REGISTRY,
)
BUFFERS = Gauge(
    "replaymesh_operator_buffers", "Buffers in each state.", ["state"], registry=REGISTRY
)
#: Prometheus would rename `namespace`, which it gives the operator's own pod.
_BUFFER = ["buffer_namespace", "buffer_name"]
DATA_LOST = Gauge(
    "replaymesh_operator_data_lost",
    "1 for an hour after a shard has started without its data.",
    _BUFFER,
    registry=REGISTRY,
)
BACKUP_FAILED = Gauge(
    "replaymesh_operator_backup_failed",
    "1 from a failed backup until the next that succeeds.",
    _BUFFER,
    registry=REGISTRY,
)
LAST_BACKUP = Gauge(
    "replaymesh_operator_last_backup_timestamp_seconds",
    "When the last complete backup ended, or 0.",
    _BUFFER,
    registry=REGISTRY,
)
STATES = ("ready", "not_ready", "suspended")

# A labelled series is absent until first used, which would leave alerts blind to its first rise.
for _result in ("success", "error"):
    RECONCILES.labels(_result)
for _access in ("read", "write"):
    API_REQUESTS.labels(_access)


def forget_buffer(namespace: str, name: str) -> None:
    for gauge in (DATA_LOST, BACKUP_FAILED, LAST_BACKUP):
        gauge.remove(namespace, name)
