"""What `check`, `status` and the metrics say of a table that spills."""

import json
import re
import urllib.request

import pytest
import yaml

import replaymesh as rm
from tests.cli.command import output_of, refusal_of
from tests.failures.support import free_port
from tests.spilling.support import write

CAMERA = {"dtype": "uint8", "shape": [224, 224, 3]}


def manifest(folder, camera=CAMERA, **spec):
    fields = {"obs": camera, "next_obs": camera, "action": {"dtype": "float32", "shape": [7]}}
    spec["tables"] = [{"capacity": 1_000_000, "spill": True, "fields": fields}]
    resource = {"apiVersion": "replaymesh.dev/v1alpha1", "kind": "ReplayBuffer", "spec": spec}
    (folder / "buffer.yaml").write_text(yaml.safe_dump(resource | {"metadata": {"name": "robot"}}))
    return folder / "buffer.yaml"


def test_check_counts_large_values_against_the_volume(tmp_path):
    assert "a table with spill needs storage" in refusal_of("check", manifest(tmp_path))
    raw = CAMERA | {"compress": False}
    output = output_of("check", manifest(tmp_path, raw, storage={"size": "100Gi"}))
    assert re.search(r"items take about \d\d\.\d MiB of memory and 140 GiB of volume", output)
    cure = re.search(r"Warning: .* spill at least 140 GiB.* storage\.size to (\w+)", output)[1]
    assert "Warning" not in output_of("check", manifest(tmp_path, raw, storage={"size": cure}))
    output = output_of("check", manifest(tmp_path, storage={"size": "100Gi"}))
    assert "Warning" not in output and "shrinks the spilled fields 1.9 times" in output
    assert "JPEG" not in output
    jpeg = manifest(tmp_path, CAMERA | {"compress": "jpeg"}, storage={"size": "100Gi"})
    assert "JPEG at quality 90 shrinks camera frames about 10" in output_of("check", jpeg)


@pytest.mark.filterwarnings("ignore:.*evicts items early")
def test_status_and_metrics_show_the_volume(tmp_path):
    port = free_port()
    spec = {"tables": [rm.Table(capacity=10_000, spill=True)], "storage": {"size": "16Mi"}}
    with (
        rm.serve(spec, directory=tmp_path, metrics_port=port) as server,
        server.connect() as buffer,
    ):
        write(buffer, 0, 1500)
        stats = buffer.stats()
        text = output_of("status", server.address, "--interval", "0.01")
        status = json.loads(output_of("status", server.address, "--json", "--interval", "0.01"))
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
            lines = [line for line in response.read().decode().splitlines() if line[0] != "#"]
    metrics = {name: float(value) for name, value in (line.rsplit(" ", 1) for line in lines)}
    (shard,), (table,) = status["shards"], status["tables"]
    assert re.search(r"SPILLED\n.* \d\.\d MiB of \d\.\d MiB\n", text)
    assert f"{stats.evicted:,} volume" in text and table["evicted"]["volume"] == 1500 - stats.size
    assert shard["spilled_bytes"] == table["spilled_bytes"] == stats.spilled_bytes > 8e6
    assert metrics['replaymesh_spilled_bytes{table="replay"}'] == stats.spilled_bytes
    assert metrics["replaymesh_spill_budget_bytes"] == shard["spill_budget_bytes"] < 16 << 20
    assert metrics['replaymesh_evicted_items_total{cause="volume",table="replay"}'] == stats.evicted
    assert metrics["replaymesh_volume_healthy"] == 1
