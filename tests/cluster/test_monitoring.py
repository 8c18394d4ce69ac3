"""A real Prometheus scrapes the pods as the PodMonitor says, and runs the chart's queries."""

import json
import math
import re
import subprocess
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
import yaml

from tests.cluster.cluster import (
    CHART,
    SYSTEM,
    Refused,
    eventually,
    helm,
    operator_pods,
    pod_metrics,
    run,
)
from tests.cluster.traffic import Traffic

EVERYTHING = ",".join(f"monitoring.{n}.enabled=true" for n in ("podMonitor", "alerts", "dashboard"))
PROMETHEUS = "127.0.0.1:9090"


def rendered(kind):
    documents = yaml.safe_load_all(helm("template", "test", CHART, "--set", EVERYTHING))
    return next(document for document in documents if document and document["kind"] == kind)


def test_the_chart_passes_lint_and_refuses_misspelt_values():
    helm("lint", "--strict", CHART)
    helm("lint", "--strict", CHART, "--set", f"{EVERYTHING},watchNamespaces={{a,b}}")
    assert "replaymesh:20260101" in helm("template", CHART, "--set-json", "image.tag=20260101")
    with pytest.raises(Refused, match="pullpolicy"):
        helm("template", CHART, "--set", "image.pullpolicy=Never")


@pytest.mark.node
def test_each_alert_fires_when_it_should_and_not_otherwise():
    cases = Path(__file__).with_name("alerts_test.yaml")
    run("promtool", "test", "rules", cases)
    for rule in rendered("PrometheusRule")["spec"]["groups"][0]["rules"]:
        assert f'alertname="{rule["alert"]}"' in cases.read_text()


def scrape_config(monitor, pods):
    """What the Prometheus Operator makes of a PodMonitor."""

    def keep(label, values):
        return {"action": "keep", "source_labels": [label], "regex": "|".join(values)}

    def pod_label(key):
        return "__meta_kubernetes_pod_label_" + re.sub(r"\W", "_", key)

    selector, (endpoint,) = monitor["selector"], monitor["podMetricsEndpoints"]
    rules = [
        *(keep(pod_label(key), [value]) for key, value in selector["matchLabels"].items()),
        *(keep(pod_label(term["key"]), term["values"]) for term in selector["matchExpressions"]),
        keep("__meta_kubernetes_pod_container_port_name", [endpoint["port"]]),
        {"source_labels": ["__meta_kubernetes_namespace"], "target_label": "namespace"},
        {"source_labels": ["__meta_kubernetes_pod_name"], "target_label": "pod"},
    ]
    for rule in endpoint["relabelings"]:
        rules.append({re.sub("L", "_l", key): value for key, value in rule.items()})
    # Debian's Prometheus is built without Kubernetes discovery, so we list the pods' ports for it.
    targets = [
        {
            "targets": [f"{pod['status']['podIP']}:{port['containerPort']}"],
            "labels": {
                "__meta_kubernetes_namespace": pod["metadata"]["namespace"],
                "__meta_kubernetes_pod_name": pod["metadata"]["name"],
                "__meta_kubernetes_pod_container_port_name": port["name"],
                **{pod_label(key): value for key, value in pod["metadata"]["labels"].items()},
            },
        }
        for pod in pods
        for port in pod["spec"]["containers"][0]["ports"]
    ]
    return {"job_name": "pods", "static_configs": targets, "relabel_configs": rules}


def has_data(query):
    url = f"http://{PROMETHEUS}/api/v1/query?{urllib.parse.urlencode({'query': query})}"
    try:
        with urllib.request.urlopen(url, timeout=10) as response:
            series = json.load(response)["data"]["result"]
    except urllib.error.URLError:
        return False
    return any(math.isfinite(float(one["value"][1])) for one in series)


@pytest.mark.node
def test_every_query_of_the_dashboard_and_alerts_finds_data_under_load(namespace, tmp_path):
    fields = {"reward": {"dtype": "float32", "stage": "score"}}
    staged = {"name": "staged", "capacity": 10, "stages": ["score"], "fields": fields}
    buffer = namespace.buffer(
        shards=2, storage={"size": "1Gi"}, tables=[{"capacity": 10**5, "spill": True}, staged]
    )
    pods = buffer.settled().owned("pods") + operator_pods()
    scrape = scrape_config(rendered("PodMonitor")["spec"], pods)
    config = tmp_path / "prometheus.yaml"
    config.write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [scrape]}))

    dashboard = json.loads(rendered("ConfigMap")["data"]["replaymesh.json"])
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    for variable in dashboard["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        queries.append(f'{series} and on () count({{{label}!=""}})')
    # When an alert fires is proved above. Here: that the series that it reads exist.
    for rule in rendered("PrometheusRule")["spec"]["groups"][0]["rules"]:
        queries += re.findall(r"\b(?:replaymesh_\w+|up)\b(?:\{.*?\})?", rule["expr"])
    chosen = {
        "namespace": namespace.name,
        "buffer": "replay",
        "table": ".*",
        "__rate_interval": "1m",
    }
    waiting = {re.sub(r"\$(\w+)", lambda match: chosen[match[1]], query) for query in queries}

    def all_found():
        waiting.difference_update(list(filter(has_data, waiting)))
        return not waiting

    flags = {"config.file": config, "storage.tsdb.path": tmp_path, "web.listen-address": PROMETHEUS}
    prometheus = subprocess.Popen(["prometheus", *(f"--{k}={v}" for k, v in flags.items())])
    try:
        with Traffic(buffer, prefill=1000):
            eventually(all_found, waiting)
    finally:
        prometheus.kill()
        prometheus.wait()

    for where, pod in ((namespace, "replay-0"), (SYSTEM, operator_pods()[0]["metadata"]["name"])):
        run("promtool", "check", "metrics", stdin=pod_metrics(where, pod))
