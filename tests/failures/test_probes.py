"""What Kubernetes and Prometheus see of a shard, and how it stops."""

import http.client
import json

from prometheus_client.parser import text_string_to_metric_families

import replaymesh as rm
from tests.failures.support import (
    Shard,
    assert_each_number_once,
    config_for,
    eventually,
    free_port,
    numbered,
)


def get(port, path):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()
    except ConnectionError:
        return None, ""
    finally:
        connection.close()


def test_probes_and_metrics_answer_and_sigterm_saves_everything(tmp_path):
    address, http_port = f"127.0.0.1:{free_port()}", free_port()
    config, data = config_for([address], capacity=100), tmp_path / "data"
    with Shard(tmp_path, config, http_port=http_port, directory=data) as shard:
        eventually(lambda: get(http_port, "/readyz")[0] == 200)
        assert get(http_port, "/livez")[0] == 200
        assert get(http_port, "/elsewhere")[0] == 404
        with rm.connect(address) as buffer:
            buffer.extend(numbered(0, 60))
            buffer.sample(16)
            families = text_string_to_metric_families(get(http_port, "/metrics")[1])
            metrics = {s.name: s.value for family in families for s in family.samples}
            assert metrics["replaymesh_items"] == metrics["replaymesh_inserted_items_total"] == 60
            assert metrics["replaymesh_sampled_items_total"] == 16
            assert 0 < metrics["replaymesh_used_bytes"] < metrics["replaymesh_budget_bytes"]
            assert metrics["replaymesh_log_bytes"] > 0
            buffer.update_priorities(next(buffer.scan()).ids, 7.0)
            buffer.flush()
            shard.process.terminate()
            assert shard.process.wait(10) == 0
    assert json.loads(shard.log_path.read_text().splitlines()[-1])["message"] == "stopped"

    with Shard(tmp_path, config, directory=data), rm.connect(address) as buffer:
        assert_each_number_once(buffer, 60)
        assert (next(buffer.scan()).priorities == 7).all()
