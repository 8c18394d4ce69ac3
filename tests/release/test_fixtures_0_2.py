"""The same as test_fixtures.py, for the features and formats that came with release 0.2.0."""

import json
import pickle
import shutil

import pytest

import replaymesh as rm
from replaymesh import cli
from tests.release import sample_0_2 as sample
from tests.release.layouts import layouts
from tests.release.sample import plain
from tests.release.write_fixtures import FIXTURES

pytestmark = pytest.mark.filterwarnings(
    "error::replaymesh.DataWarning", "ignore:2 items of table 'rollouts' are not through all stages"
)


@pytest.fixture(params=sorted(FIXTURES.glob("*/since-0.2")), ids=lambda path: path.parent.name)
def release(request):
    return request.param


def made_today(table):
    buffer = rm.Buffer(sample.in_memory(table))
    sample.fill(buffer)
    return buffer


def check_server(server):
    for table in sample.TABLES:
        with server.connect(table.name) as buffer:
            assert sample.items_in(buffer) == sample.items_in(made_today(table))
            assert sample.steps_in(buffer) == sample.steps_in(made_today(table))
    with server.connect("rollouts") as buffer:
        message = buffer.fetch(sample.TOPIC)
        assert (message.version, plain(message.value)) == (sample.VERSION, plain(sample.VALUE))
        # The claim's lease has ended, and the finished group has one use left.
        assert buffer.claim("score", 3)["chat"].tolist() == [[{"role": "user", "n": 1}]]
        assert buffer.sample(1)["reward"].tolist() == [0.5, 1]
        assert len(buffer) == 2


def test_a_log_directory_with_value_files_and_a_spread_topic(release, tmp_path):
    shutil.copytree(release / "log", tmp_path / "log")
    assert list(tmp_path.rglob("*.values"))
    with rm.serve(sample.TABLES, directory=tmp_path / "log") as server:
        check_server(server)


def test_an_archive_with_topics(release, tmp_path):
    with rm.serve(sample.TABLES, directory=tmp_path) as server:
        assert cli.main(["load", server.address, str(release / "archive"), "--topics"]) == 0
        check_server(server)


def test_parquet_files(release, tmp_path):
    tables = [table for table in sample.TABLES if (release / f"{table.name}.parquet").exists()]
    assert len(tables) >= 3
    with rm.serve(tables, directory=tmp_path) as server:
        for table in tables:
            path = str(release / f"{table.name}.parquet")
            assert cli.main(["import", server.address, path, "--table", table.name]) == 0
            with server.connect(table.name) as buffer:
                assert sample.items_in(buffer) == sample.items_in(made_today(table))


def test_pickles(release):
    objects = pickle.loads((release / "objects.pickle").read_bytes())
    assert objects["tables"] == sample.TABLES
    for table, buffer in zip(sample.TABLES, objects["buffers"], strict=True):
        assert sample.items_in(buffer) == sample.items_in(made_today(table))
    rollouts = made_today(sample.TABLES[-1])
    batch = next(rollouts.scan())
    assert plain((objects["batch"], objects["batch"].stages)) == plain((batch, batch.stages))
    assert sample.episodes_in(objects["steps"]) == sample.steps_in(rollouts)
    assert objects["stats"].stages["generate"].waiting == 1
    assert (objects["loaded"].loaded, dict(objects["loaded"].dropped)) == (3, {})


def test_messages_and_entries_have_only_grown(release):
    today = layouts()
    for kind, fields in json.loads((release / "layouts.json").read_text()).items():
        assert today[kind][: len(fields)] == fields, kind
