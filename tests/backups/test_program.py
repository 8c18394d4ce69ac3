"""The program of the operator's pods, with a directory. tests/objects has it with a bucket."""

import json
import os
import re
import shutil
import signal
from pathlib import Path

import pytest

import replaymesh as rm
from replaymesh import _places
from replaymesh._archive.file import RecordWriter
from replaymesh._archive.loading import _Loader
from replaymesh._backup import report
from replaymesh._backup.folder import Backup, Owner
from replaymesh.session import admin
from tests.backups import program
from tests.backups.program import rows
from tests.failures.support import eventually, frozen


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "claim/backups"


@pytest.fixture
def take(source, folder, tmp_path):
    def take(*flags, keep=2):
        flags = ("--name=pong", f"--keep={keep}", *flags)
        return program.run(tmp_path / "report", source, "take", *flags, folder)

    return take


@pytest.fixture
def restore(clone, tmp_path):
    return lambda location: program.run(tmp_path / "report", clone, "restore", location)


def contents(server):
    with server.connect() as buffer, server.connect("demos") as demos:
        messages = [buffer.poll(name) for name in ("policy", "notes")]
        return rows(buffer), rows(demos), [each and (each.version, each.value) for each in messages]


def copies(archive, *names):
    for name in names:
        shutil.copy(archive, Path(archive).with_name(name))
    return {*names}


def old(day, buffer="pong"):
    return f"{buffer}-200001{day:02}T000000Z.archive"


def test_a_clone_gets_the_newest_backup_however_often_it_is_restored(
    source, clone, take, restore, folder
):
    taken = take()
    (path,) = folder.iterdir()
    size = path.stat().st_size
    assert taken == {"location": str(path), "items": 301, "topics": 2, "bytes": size, "warning": ""}
    (folder / old(1)).write_text("older, so it is not read")
    for location in (folder, path):
        assert restore(location) == taken
        assert contents(clone) == contents(source)


def test_only_this_buffers_complete_backups_are_counted_and_pruned(take, folder):
    first = Path(take()["location"]).rename(folder / old(1))
    kept = copies(first, old(3), old(1, "pong-2"), old(1, "ping"), f"{old(1)}.keep", "pong.archive")
    copies(first, old(2))
    (folder / old(4)).write_bytes(first.read_bytes()[:-1])
    (folder / old(5)).mkdir()
    taken = take(keep=2)
    assert {*os.listdir(folder)} == kept | {old(4), old(5), Path(taken["location"]).name}
    assert f"{old(4)} is no complete backup" in taken["warning"]


def test_namesakes_in_other_namespaces_and_clusters_keep_their_backups(
    take, restore, clone, folder, tmp_path, monkeypatch
):
    def take_in(cluster, namespace):
        monkeypatch.setenv("REPLAYMESH_CLUSTER", cluster)
        taken = take(f"--namespace={namespace}", keep=1)
        path = Path(taken["location"])
        return path.rename(folder / re.sub(r"-\d{8}T", "-20000101T", path.name)), taken["warning"]

    (first, none), (second, warning) = take_in("east", "rl"), take_in("east", "rl-2")
    third, _ = take_in("west", "rl")
    assert len({first, second, third}) == 3 and {*folder.iterdir()} == {first, second, third}
    assert not none and f"{first.name} are from another namespace or cluster" in warning
    assert "several buffers (pong in rl-" in restore(folder)["error"]
    assert restore(second)["items"] == 301

    # Another buffer, with a uid of its own, stands for one that was deleted and made again.
    flags = ("--name=pong", "--namespace=rl", "--keep=1")
    again = program.run(tmp_path / "report", clone, "take", *flags, folder)
    assert {*folder.iterdir()} == {first, second, Path(again["location"])}


def test_the_partial_file_of_the_longest_name_says_whose_it_is(tmp_path):
    backup = Backup.now(Owner.of("a" * 63, "b" * 63, "east"))
    with _places.replacing(str(tmp_path / backup.file_name), "save", None):
        (partial,) = os.listdir(tmp_path)
    assert Backup.named(_places.PARTIAL_NAME.fullmatch(partial)[1]) == backup


def test_a_clock_that_is_behind_does_not_prune_the_new_backup(take, folder):
    future = Path(take()["location"]).rename(folder / "pong-29990101T000000Z.archive")
    taken = take(keep=2)
    assert "check the clocks" in taken["warning"]
    assert {*folder.iterdir()} == {future, Path(taken["location"])}
    assert "check the clocks" not in take(keep=1)["warning"] and not future.exists()


def test_its_own_stale_partial_files_go_and_no_others(take, folder):
    folder.mkdir(parents=True)
    stale, foreign = (folder / f".{old(1, name)}.0123abcd.partial" for name in ("pong", "ping"))
    stale.touch()
    foreign.touch()
    with _places.replacing(str(folder / old(2)), "save", None):
        taken = take()
    assert {*folder.iterdir()} == {foreign, folder / old(2), Path(taken["location"])}


def test_with_a_shard_away_nothing_is_written_or_pruned(source, take, folder):
    earlier = Path(take()["location"]).rename(folder / old(1))
    with frozen(source.pids[1]):
        assert "shard 1" in take("--timeout=1", keep=1)["error"]
    assert [*folder.iterdir()] == [earlier]


def test_sigterm_ends_it_with_a_report_and_no_file(source, folder, tmp_path):
    arguments = (tmp_path / "report", source, "take", "--name=pong", "--keep=1", folder)
    with frozen(source.pids[1]), program.started(*arguments) as process:
        eventually(lambda: folder.exists() and os.listdir(folder), 60)
        process.send_signal(signal.SIGTERM)
        assert "signal" in program.read_report(tmp_path / "report", process.wait(20))["error"]
    assert os.listdir(folder) == []


def test_what_cannot_be_restored_is_named_and_changes_nothing(clone, take, restore, folder):
    assert "No such file" in restore(folder)["error"]
    folder.mkdir(parents=True)
    assert "no backup" in restore(folder)["error"]
    newest = Path(take()["location"])
    restore(folder)
    before = contents(clone)
    copies(newest, old(1))
    newest.write_bytes(newest.read_bytes()[:-30])
    assert f"{newest}: it is damaged" in restore(folder)["error"]
    copies(newest, old(1, "ping"))
    assert "several buffers (ping, pong)" in restore(folder)["error"]
    assert contents(clone) == before and before[0]


def test_a_restore_that_fails_half_way_empties_the_tables(clone, take, restore, monkeypatch):
    path, deliver = Path(take()["location"]), _Loader.deliver

    def cut_the_file(loader, store):
        deliver(loader, store)
        os.truncate(path, 100)

    monkeypatch.setattr(_Loader, "deliver", cut_the_file)
    error = restore(path)["error"]
    assert "changed since it was checked" in error and "emptied again" in error
    assert contents(clone)[:2] == ([], [])


def test_items_that_vanish_during_a_restore_fail_it(take, restore, monkeypatch):
    path, finish = take()["location"], _Loader.finish

    def lose_the_items(loader, topics):
        with loader._table.session.lock:
            admin.clear(loader._table, loader._table.session.begin_wait(60))
        return finish(loader, topics)

    monkeypatch.setattr(_Loader, "finish", lose_the_items)
    assert "has 0 items after 300 were loaded" in restore(path)["error"]


@pytest.mark.parametrize(
    "flag", ["--keep=0", "--keep=x", "--name=../pong", "--namespace=../a", "--timeout=0", "--odd"]
)
def test_bad_arguments_are_reported(take, folder, flag):
    assert flag.partition("=")[0] in take(flag)["error"]
    assert not folder.exists()


def test_a_long_report_keeps_its_cause_and_its_cure():
    text = report.encode({"error": "cause" + "\N{COLLISION SYMBOL}é\n" * 9000 + "cure"})
    error = json.loads(text)["error"]
    assert 2000 < len(text.encode()) < 3000 and (error[:5], error[-4:]) == ("cause", "cure")


@pytest.mark.load
def test_a_shard_that_restarts_empty_meanwhile_fails_the_backup(folder, tmp_path, monkeypatch):
    add = RecordWriter.add

    def kill_a_shard(records, head, *payload):
        if getattr(head, "settings", {}).get("name") == "replay":
            os.kill(server.pids[1], signal.SIGKILL)
        add(records, head, *payload)

    monkeypatch.setattr(RecordWriter, "add", kill_a_shard)
    with rm.serve(rm.Table(capacity=100), shards=2) as server, server.connect() as buffer:
        for shard in (0, 1):
            with buffer.writer(shard=shard) as writer:
                writer.add({"x": shard})
        taken = program.run(tmp_path / "report", server, "take", "--name=a", "--keep=1", folder)
    assert "shard 1 restarted" in taken["error"]
    assert os.listdir(folder) == []


def test_a_backup_begins_again_after_a_resize(source, clone, take, restore, folder, monkeypatch):
    add, counts = RecordWriter.add, [1, 2]

    def resize(records, head, *payload):
        if counts and getattr(head, "settings", {}).get("name") == "replay":
            source.scale(counts.pop(0))
        add(records, head, *payload)

    monkeypatch.setattr(RecordWriter, "add", resize)
    taken = take()
    assert (taken.get("items"), counts) == (301, []), taken
    assert [*map(str, folder.iterdir())] == [taken["location"]]
    assert restore(folder) == taken and contents(clone) == contents(source)
