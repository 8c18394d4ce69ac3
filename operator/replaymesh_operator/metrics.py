"""The operator's own metrics. No label names a buffer, so their number is bounded."""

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
STATES = ("ready", "not_ready", "suspended")

# A labelled series is absent until first used, which would leave alerts blind to its first rise.
for _result in ("success", "error"):
    RECONCILES.labels(_result)
for _access in ("read", "write"):
    API_REQUESTS.labels(_access)
