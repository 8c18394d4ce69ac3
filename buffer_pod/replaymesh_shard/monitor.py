"""Probes and Prometheus metrics, over HTTP."""

from __future__ import annotations

import itertools
import socket
import threading
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
    SummaryMetricFamily,
)
from prometheus_client.registry import Collector

from replaymesh.model.errors import Error
from replaymesh.model.report import TableReport
from replaymesh_shard.vitals import LATENCY_BUCKETS, Snapshot, Vitals

_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"
_Gauge, _Counter = GaugeMetricFamily, CounterMetricFamily

#: Kind, name, help, the label besides `table`, and the value or the values by that label.
_TABLE_METRICS: list[tuple[Any, str, str, str | None, Callable[[TableReport], Any]]] = [
    (_Gauge, "items", "Items held.", None, lambda t: t.size),
    (_Gauge, "capacity_items", "This shard's part of the capacity.", None, lambda t: t.capacity),
    (_Gauge, "table_bytes", "Memory of steps and indexes.", None, lambda t: t.bytes),
    (_Gauge, "pinned_bytes", "Memory of steps that no item needs.", None, lambda t: t.pinned_bytes),
    (_Gauge, "spilled_bytes", "Values on the volume.", None, lambda t: t.spilled_bytes),
    (_Gauge, "priority_mass", "The items' total mass.", None, lambda t: t.mass),
    (_Gauge, "replay_debt_items", "This shard's part of the debt.", None, lambda t: t.balance),
    (
        _Gauge,
        "replay_ratio",
        "Items sampled for each one inserted, so far.",
        None,
        lambda t: t.sampled / max(1, t.inserted),
    ),
    (_Gauge, "waiting_clients", "Clients waiting now.", "reason", lambda t: t.waiting),
    (_Counter, "wait_seconds", "Time that clients waited.", "reason", lambda t: t.waited_seconds),
    (_Counter, "inserted_items", "Items written.", None, lambda t: t.inserted),
    # Not `sampled`, which goes down again when a prefetched batch is given back.
    (_Counter, "sampled_items", "Items drawn.", None, lambda t: t.drawn),
    (_Counter, "evicted_items", "Items evicted.", "cause", lambda t: t.evicted),
    (_Gauge, "leased_items", "Items that wait for their ack.", None, lambda t: t.leased),
    (
        _Gauge,
        "stage_waiting_items",
        "Items that wait to be claimed.",
        "stage",
        lambda t: {stage.name: stage.waiting for stage in t.stages},
    ),
    (
        _Gauge,
        "stage_claimed_items",
        "Items that a worker has claimed.",
        "stage",
        lambda t: {stage.name: stage.claimed for stage in t.stages},
    ),
    (
        _Gauge,
        "stage_waiting_workers",
        "Clients waiting to claim.",
        "stage",
        lambda t: {stage.name: stage.workers_waiting for stage in t.stages},
    ),
    (_Gauge, "lost_items", "Items that were missing at the start.", None, lambda t: t.lost),
    (
        _Counter,
        "stale_updates",
        "Updates for items that had left.",
        None,
        lambda t: t.stale_updates,
    ),
    (
        _Counter,
        "moved_items",
        "Items handed over.",
        "direction",
        lambda t: {"in": t.moved_in, "out": t.moved_out},
    ),
]


class _ShardCollector(Collector):
    def __init__(self, vitals: Vitals) -> None:
        self._vitals = vitals

    def collect(self) -> Iterator[Metric]:
        if snapshot := self._vitals.snapshot():
            yield from _shard_metrics(snapshot)
            yield from _table_metrics(snapshot.report.tables)


def _shard_metrics(snapshot: Snapshot) -> Iterator[Metric]:
    report = snapshot.report
    restored = 1.0 if report.restoring is None else report.restoring
    for name, description, value in (
        ("used_bytes", "Memory of tables and topics.", report.bytes),
        ("spread_topic_bytes", "Memory of topics spread over the shards.", report.chunk_bytes),
        ("budget_bytes", "Memory that tables and topics may use.", report.budget_bytes),
        ("config_epoch", "The version of the settings in force.", report.epoch),
        ("handover_active", "1 while items are being handed over.", report.moving),
        ("log_bytes", "The log's size on disk.", snapshot.log_bytes),
        ("log_healthy", "0 while the log takes no writes.", report.storage_problem is None),
        ("spill_budget_bytes", "What spilled values may take.", report.spill_budget_bytes or 0),
        ("volume_healthy", "0 while spilled values cannot be used.", report.volume_problem is None),
        ("background_healthy", "0 while background work fails.", report.background_problem is None),
        ("restore_progress_ratio", "How much of the log has been read back.", restored),
    ):
        yield _Gauge(f"replaymesh_{name}", description, value=float(value))

    durations = HistogramMetricFamily(
        "replaymesh_request_duration_seconds",
        "The shard's time on a request.",
        labels=["operation"],
    )
    bounds = [*map(str, LATENCY_BUCKETS), "+Inf"]
    for operation, (*counts, seconds) in snapshot.latencies.items():
        buckets = list(zip(bounds, itertools.accumulate(counts), strict=True))
        durations.add_metric([operation], buckets, seconds)
    yield durations


def _table_metrics(tables: dict[str, TableReport]) -> Iterator[Metric]:
    for kind, name, description, label, read in _TABLE_METRICS:
        family = kind(f"replaymesh_{name}", description, labels=["table", *filter(None, [label])])
        for table, report in tables.items():
            for key, value in read(report).items() if label else [(None, read(report))]:
                family.add_metric([table, *filter(None, [key])], value)
        yield family
    ages = SummaryMetricFamily(
        "replaymesh_sampled_item_age_seconds", "How old items were when drawn.", labels=["table"]
    )
    for table, report in tables.items():
        ages.add_metric([table], report.drawn, report.drawn_age_seconds)
    yield ages


def serve_http(host: str, port: int, vitals: Vitals) -> None:
    registry = CollectorRegistry()
    registry.register(_ShardCollector(vitals))
    ProcessCollector(registry=registry)

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            probes = {"/livez": vitals.is_alive(), "/readyz": vitals.is_ready}
            status, body = 404, b"not found\n"
            if path == "/metrics":
                status, body = 200, generate_latest(registry)
            elif path in probes:
                status, body = (200, b"yes\n") if probes[path] else (503, b"no\n")
            self.send_response(status)
            self.send_header("Content-Type", _TEXT_FORMAT)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            pass  # probes would fill the log

    # Where there is IPv6, "any address" takes both kinds.
    is_dual = host == "0.0.0.0" and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual or ":" in host else socket.AF_INET
    server = ThreadingHTTPServer((host, port), Handler, bind_and_activate=False)
    server.socket.close()
    try:
        address = ("" if is_dual else host, port)
        server.socket = socket.create_server(address, family=family, dualstack_ipv6=is_dual)
    except OSError as error:
        raise Error(f"cannot serve metrics on port {port}: {error.strerror}") from None
    threading.Thread(target=server.serve_forever, name="http", daemon=True).start()
