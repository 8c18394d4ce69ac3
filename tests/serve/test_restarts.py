"""Serving a directory again: with another count, memory or settings, or with files missing."""

import shutil

import msgspec
import numpy as np
import pytest

import replaymesh as rm
from replaymesh._resize import Resizer
from replaymesh.model.inventory import Inventory
from tests.cli.command import manifest, serving
from tests.failures.support import assert_each_number_once, eventually, numbered
from tests.serve.support import SMALL, config_at, files, kill, reports, write_large

pytestmark = [pytest.mark.load, pytest.mark.filterwarnings("error::replaymesh.DataWarning")]
TABLE = rm.Table(capacity=10_000)


def size(server):
    return sum(report.tables["replay"].size for report in reports(server))


def forget_inventories(directory):
    """0.1.0 kept none."""
    shutil.rmtree(directory / "inventory")


def assert_refused(directory, message, tables=TABLE, **arguments):
    before = files(directory)
    with pytest.raises(rm.InvalidInput, match=message):
        rm.serve(tables, directory=directory, **arguments)
    assert files(directory) == before


def test_the_count_is_the_directorys_own_and_one_too_low_is_refused(tmp_path):
    with rm.serve(TABLE, 3, SMALL, tmp_path) as server, server.connect() as buffer:
        write_large(buffer, 1000)
    assert_refused(
        tmp_path, "would not fit into 2 shards' memory.*shards=3", shards=2, memory=SMALL
    )
    with rm.serve(TABLE, memory=SMALL, directory=tmp_path) as server:
        assert (len(server.pids), size(server)) == (3, 1000)


def test_less_memory_is_refused_unless_each_shard_can_hold_its_own_log(tmp_path):
    with rm.serve(TABLE, 1, "256Mi", tmp_path) as server, server.connect() as buffer:
        write_large(buffer, 600)
    assert_refused(tmp_path, "shard 0 holds would not fit into memory 192Mi", memory=SMALL)
    forget_inventories(tmp_path)
    assert_refused(tmp_path, "shard 0 holds would not fit", shards=4, memory=SMALL)
    with rm.serve(TABLE, memory="220Mi", directory=tmp_path) as server:
        assert size(server) == 600


def test_a_full_directory_starts_as_it_was_and_warns_before_a_new_table_takes_room(tmp_path):
    with rm.serve(TABLE, 1, SMALL, tmp_path) as server, server.connect() as buffer:
        with pytest.warns(rm.DataWarning, match="evicts items early"):
            write_large(buffer, 600)
        held = len(buffer)
    assert held < 500
    with rm.serve(TABLE, 1, SMALL, tmp_path) as server:
        assert size(server) == held
    before = files(tmp_path)
    with pytest.raises(rm.DataWarning, match=r"new table.*Raise memory"):
        rm.serve([TABLE, rm.Table(name="more", capacity=1)], 1, SMALL, tmp_path)
    assert files(tmp_path) == before


def test_other_tables_or_a_directory_in_use_start_no_further_shard(tmp_path):
    other = rm.Table(name="other", capacity=10)
    with rm.serve([TABLE, other], directory=tmp_path) as server, server.connect("other") as buffer:
        buffer.extend(numbered(0, 5))
        buffer.flush()
        with pytest.raises(rm.InvalidInput, match="in use"):
            rm.serve([TABLE, other], 2, directory=tmp_path)
        assert not (tmp_path / "shard-1").exists()
    assert_refused(tmp_path, "'other' exists, and cannot be removed", shards=2)
    changed = [TABLE, rm.Table(name="other", capacity=10, sampler="fifo")]
    assert_refused(tmp_path, "sampler cannot change", changed, shards=2)
    assert_refused(tmp_path / "shard-0", "is the log of one shard")


def test_a_manifests_count_applies_and_a_resize_that_was_cut_short_goes_on(tmp_path, monkeypatch):
    file, directory = tmp_path / "pong.yaml", tmp_path / "data"
    file.write_text(manifest("shards: 2\n  suspend: true\n  storage: {size: 1}"))
    with rm.serve(file, directory=directory) as server, server.connect() as buffer:
        assert len(server.pids) == 2
        buffer.extend(numbered(0, 900))
        buffer.flush()

        def crash(*_):
            raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Resizer, "spread", crash)
            server.scale(1)
    file.write_text(manifest())
    with rm.serve(file, directory=directory) as server, server.connect() as buffer:
        assert len(server.pids) == 1
        assert_each_number_once(buffer, 900)
    left = [path.relative_to(directory).as_posix() for path in directory.rglob("*shard-*")]
    assert sorted(left) == ["inventory/shard-0.json", "shard-0"]
    file.write_text(manifest("shards: 2"))
    with rm.serve(file, directory=directory) as server:
        assert len(server.pids) == 2


@pytest.mark.parametrize("last_step", ["pathlib.Path.rename", "shutil.rmtree"])
def test_a_removal_that_was_cut_short_loses_and_repeats_nothing(tmp_path, monkeypatch, last_step):
    def crash(*_):
        raise KeyboardInterrupt

    with rm.serve(TABLE, 2, directory=tmp_path) as server, server.connect() as buffer:
        buffer.extend(numbered(0, 900))
        buffer.flush()
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(last_step, crash)
            server.scale(1)
    with rm.serve(TABLE, directory=tmp_path) as server, server.connect() as buffer:
        assert_each_number_once(buffer, 900)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["inventory", "shard-0"]


def test_a_raised_capacity_stays_while_the_declared_one_would_evict(tmp_path):
    table, path = rm.Table(capacity=100), tmp_path / "inventory" / "shard-0.json"
    with rm.serve(table, directory=tmp_path) as server, server.connect() as buffer:
        buffer.configure(capacity=1000, alpha=1)
        early = path.read_bytes()
        buffer.extend(numbered(0, 1000))
    # As after a kill, the inventory lacks the last writes.
    assert msgspec.json.decode(early, type=Inventory).tables["replay"].size == 0
    path.write_bytes(early)
    for is_last in (False, True):
        with pytest.warns(rm.DataWarning, match=r"1,000 items.*configure\(capacity=100\)") as told:
            server = rm.serve(table, directory=tmp_path)
        with server, server.connect() as buffer:
            assert [warning.filename for warning in told] == [__file__]
            assert (buffer.settings.capacity, buffer.settings.alpha) == (1000, table.alpha)
            assert_each_number_once(buffer, 1000)
            if is_last:
                buffer.delete(next(buffer.scan(900)).ids)
    with rm.serve(table, directory=tmp_path) as server, server.connect() as buffer:
        assert (buffer.settings.capacity, len(buffer)) == (100, 100)


def test_the_command_warns_in_one_line(tmp_path):
    file = tmp_path / "pong.yaml"
    file.write_text(manifest(tables="[{capacity: 10}]"))
    with rm.serve(file, directory=tmp_path) as server, server.connect() as buffer:
        buffer.configure(capacity=200)
        buffer.extend(numbered(0, 80))
    with serving(file, "--directory", tmp_path) as process, rm.connect(process.address) as buffer:
        line = process.stderr.readline()
        assert line.startswith(
            "replaymesh serve: warning: table 'replay' keeps its stored capacity"
        )
        assert_each_number_once(buffer, 80)


def test_a_relaxed_policy_lag_stays(tmp_path):
    table = rm.Table(capacity=100, max_policy_lag=2)
    with rm.serve(table, directory=tmp_path) as server, server.connect() as buffer:
        buffer.configure(max_policy_lag=None)
        buffer.publish("policy", "weights", version=20)
        buffer.extend({"policy_version": np.arange(20)})
    with pytest.warns(rm.DataWarning, match=r"configure\(max_policy_lag=2, policy_topic='policy'"):
        server = rm.serve(table, directory=tmp_path)
    with server:
        assert size(server) == 20


@pytest.fixture(scope="module")
def three_shards(tmp_path_factory):
    """Shard i has 100 * (i + 1) items from each of two runs, and so in each of two segments."""
    directory = tmp_path_factory.mktemp("three")
    for _ in range(2):
        with rm.serve(TABLE, 3, directory=directory) as server, server.connect() as buffer:
            for shard in range(3):
                with buffer.writer(shard=shard) as writer:
                    writer.extend(numbered(0, 100 * (shard + 1)))
    return directory


@pytest.mark.parametrize(
    ("ordinal", "has_inventories"), [(0, True), (1, True), (2, True), (2, False)]
)
def test_a_missing_shard_folder_is_reported(three_shards, tmp_path, ordinal, has_inventories):
    directory, lost = shutil.copytree(three_shards, tmp_path / "data"), 200 * (ordinal + 1)
    shutil.rmtree(directory / f"shard-{ordinal}")
    if not has_inventories:
        forget_inventories(directory)
    with pytest.warns(rm.DataWarning) as told:
        server = rm.serve(TABLE, directory=directory)
    with server:
        (message,) = [str(warning.message) for warning in told]
        count = lost if has_inventories else "an unknown number of"
        assert f"shard-{ordinal} is missing" in message and f"lost {count} items" in message
        assert (config_at(server.address).shards, size(server)) == (3, 1200 - lost)
        assert reports(server)[ordinal].tables["replay"].lost == lost * has_inventories


@pytest.mark.parametrize(("segment", "shards"), [(0, 3), (-1, 2)], ids=["first", "last"])
def test_a_missing_segment_is_reported(three_shards, tmp_path, segment, shards):
    directory = shutil.copytree(three_shards, tmp_path / "data")
    sorted(directory.glob("shard-2/*.log"))[segment].unlink()
    with pytest.warns(rm.DataWarning) as told:
        server = rm.serve(TABLE, shards, directory=directory)
    with server:
        (message,) = [str(warning.message) for warning in told]
        assert "shard 2 has lost 300 items" in message
        assert size(server) == 900


def test_a_killed_shard_without_storage_says_how_many_items_went():
    with rm.serve(TABLE) as server:
        with server.connect() as buffer:
            buffer.extend(numbered(0, 700))
        path = server._shards._files().inventory_path(0)
        eventually(lambda: b'"size":700' in path.read_bytes())
        kill(server, 0)
        table = reports(server)[0].tables["replay"]
        assert (table.size, table.lost) == (0, 700)
