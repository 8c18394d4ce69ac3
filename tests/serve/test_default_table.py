"""Which table a client gets if it names none."""

import json
import pickle

import pytest

import replaymesh as rm
from replaymesh.model.config import BufferConfig
from tests.cli.command import manifest, output_of, refusal_of, serving
from tests.serve.support import configs, kill

DEMOS, ONLINE, REPLAY = (rm.Table(name=name, capacity=10) for name in ("demos", "online", "replay"))
TWO = "[{name: demos, capacity: 10}, {name: online, capacity: 10}]"


def config(*tables, **given):
    return BufferConfig(uid="u", epoch=1, shards=1, endpoints=("",), tables=tables, **given)


def chosen(server):
    with server.connect() as buffer:
        return buffer.settings.name


def test_the_order_of_choice():
    assert config(DEMOS).table(None) == DEMOS
    assert config(DEMOS, REPLAY).table(None) == REPLAY
    assert config(REPLAY, ONLINE, default_table="online").table(None) == ONLINE
    assert config(REPLAY, ONLINE, default_table="online").table("replay") == REPLAY
    with pytest.raises(rm.InvalidInput, match=r"several tables.*demos.*online.*defaultTable"):
        config(DEMOS, ONLINE).table(None)


def test_a_config_without_it_has_the_keys_of_the_first_release():
    keys = {"uid", "epoch", "shards", "endpoints", "tables", "managed"}
    assert json.loads(config(DEMOS, REPLAY).to_json()).keys() == keys


@pytest.mark.parametrize("name", ["other", "", 5, ["demos"], {}, False])
def test_a_config_from_outside_must_name_a_table(name):
    text = json.dumps(json.loads(config(DEMOS).to_json()) | {"default_table": name})
    with pytest.raises(rm.InvalidInput, match=r"defaultTable .* is no table"):
        BufferConfig.from_json(text)


def test_a_bad_name_is_refused_before_anything_starts(tmp_path):
    for name, message in [
        ("onlin", "defaultTable 'onlin' is no table: did you mean 'online'"),
        (ONLINE, "defaultTable must be text"),
        ("", "defaultTable must have 1 to 63 characters"),
    ]:
        with pytest.raises(rm.InvalidInput, match=message):
            rm.serve([DEMOS, ONLINE], directory=tmp_path / "data", default_table=name)
    assert not list(tmp_path.iterdir())


def test_it_outlasts_changes_of_the_config_and_a_kill():
    spec = {"tables": [DEMOS, ONLINE, REPLAY], "defaultTable": "demos"}
    with rm.serve(spec, default_table="online") as server:
        with server.connect("demos") as demos:
            demos.configure(alpha=1)
        server.scale(2)
        kill(server, 0)
        assert chosen(server) == "online"
        assert [each.default_table for each in configs(server)] == ["online"] * 2


def test_each_start_on_a_directory_declares_it_and_a_pickle_keeps_its_table(tmp_path):
    tables = [ONLINE, REPLAY]
    with rm.serve(tables, directory=tmp_path, default_table="online") as server:
        with server.connect() as buffer:
            buffer.add({"x": 1})
            pickled = pickle.dumps(buffer)
        port = int(server.address.rpartition(":")[2])
    with rm.serve(tables, directory=tmp_path, port=port) as server:
        assert chosen(server) == "replay"
        with pickle.loads(pickled) as buffer:
            assert (len(buffer), buffer.settings.name) == (1, "online")


def test_the_commands_read_it_from_a_manifest(tmp_path):
    file = tmp_path / "pong.yaml"
    file.write_text(manifest(tables=TWO))
    assert "Every client must name its table" in output_of("check", file)
    file.write_text(manifest("defaultTable: online", TWO))
    assert "A client that names no table gets online." in output_of("check", file)
    with serving(file) as process, rm.connect(process.address) as buffer:
        assert buffer.settings.name == "online"

    for text, message in [
        (manifest("defaultTable: replay", TWO), "defaultTable 'replay' is no table"),
        (manifest("defaultTable: 1", '[{name: "1", capacity: 1}]'), 'write "1" in quotes'),
        (manifest(tables=TWO) + "defaultTable: online\n", "indent it under spec"),
    ]:
        file.write_text(text)
        assert message in refusal_of("check", file)
