"""A shard that starts without items that it once had says how many went."""

import json
import shutil

import pytest
from prometheus_client.parser import text_string_to_metric_families

import replaymesh as rm
from replaymesh import cli
from tests.failures.support import Shard, config_for, eventually, free_port, numbered
from tests.failures.test_probes import get
from tests.storage.shards import segments

pytestmark = [pytest.mark.load, pytest.mark.filterwarnings("ignore::replaymesh.DataWarning")]


class Site:
    def __init__(self, folder, has_storage=True, **settings):
        self.address, self._http_port = f"127.0.0.1:{free_port()}", free_port()
        self.data, self.inventory = folder / "data", folder / "inventory.json"
        self._folder, self._config = folder, config_for([self.address], **settings)
        self._flags = {"directory": self.data} if has_storage else {}

    def start(self):
        flags = {"http_port": self._http_port, "inventory": self.inventory, **self._flags}
        return Shard(self._folder, self._config, **flags)

    def run(self, count, is_killed=False):
        """Each run writes a segment of its own."""
        with self.start() as shard, rm.connect(self.address) as buffer:
            buffer.extend(numbered(0, count))
            arrived = buffer.stats().inserted
            if is_killed:
                eventually(lambda: self._arrived() == arrived)
            else:
                shard.process.terminate()
                shard.process.wait(20)

    def _arrived(self):
        return json.loads(self.inventory.read_text())["tables"]["replay"]["arrived"]

    def reported(self, capsys):
        """The items held and lost, with the log, `status` and the metric in agreement."""
        with self.start() as shard, rm.connect(self.address) as buffer:
            assert cli.main(["status", self.address, "--json", "--interval", "0.01"]) == 0
            (table,) = json.loads(capsys.readouterr().out)["tables"]
            lost = table["lost"]
            assert any(f"has lost {lost:,} items" in note for note in table["notes"]) == (lost > 0)
            families = text_string_to_metric_families(get(self._http_port, "/metrics")[1])
            metrics = {s.name: s.value for family in families for s in family.samples}
            assert metrics["replaymesh_lost_items"] == lost
            assert (f"has lost {lost} items" in shard.log_path.read_text()) == (lost > 0)
            held = len(buffer)
            shard.process.terminate()
            shard.process.wait(20)
        return held, lost


@pytest.fixture(scope="module")
def three_runs(tmp_path_factory):
    site = Site(folder := tmp_path_factory.mktemp("runs"))
    for count in (1000, 200, 30):
        site.run(count, is_killed=count == 30)
    return folder


@pytest.mark.parametrize(("segment", "lost"), [(0, 1000), (1, 200), (2, 30), (None, 1230)])
def test_a_missing_segment_or_directory(three_runs, tmp_path, capsys, segment, lost):
    shutil.copytree(three_runs, tmp_path, dirs_exist_ok=True)
    site = Site(tmp_path)
    shutil.rmtree(site.data) if segment is None else segments(site.data)[segment].unlink()
    assert site.reported(capsys) == (1230 - lost, lost)
    if segment == 0:
        assert site.reported(capsys) == (1230 - lost, 0), "it is reported again after a clean stop"


def test_a_missing_last_segment_of_a_full_table(tmp_path, capsys):
    site = Site(tmp_path, capacity=100)
    site.run(100)
    site.run(40)
    segments(site.data)[-1].unlink()
    assert site.reported(capsys) == (100, 40)


def test_a_killed_shard_without_storage(tmp_path, capsys):
    site = Site(tmp_path, has_storage=False)
    site.run(50, is_killed=True)
    assert site.reported(capsys) == (0, 50)


def test_a_kill_with_storage_is_no_loss(three_runs, tmp_path, capsys):
    shutil.copytree(three_runs, tmp_path, dirs_exist_ok=True)
    assert Site(tmp_path).reported(capsys) == (1230, 0)
