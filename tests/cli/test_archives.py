"""`replaymesh save` and `replaymesh load`."""

import argparse
import os
import pty
import subprocess

import pytest

import replaymesh as rm
from replaymesh._archive.file import RecordWriter
from replaymesh.cli import _archives
from replaymesh.session.scanner import Scanner
from tests.cli.command import COMMAND, environment, output_of, refusal_of, run, started

TABLES = [rm.Table(name=name, capacity=1000) for name in ("replay", "demos", "unused")]
SAVED = {"replay": [(x, x + 1.0) for x in range(300)], "demos": [(7, 0.5)], "unused": []}


def contents(server):
    found = {}
    for table in TABLES:
        with server.connect(table.name) as buffer:
            rows = (zip(batch["x"], batch.priorities, strict=True) for batch in buffer.scan())
            found[table.name] = sorted(row for batch in rows for row in batch)
    return found


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    path = tmp_path_factory.mktemp("archives") / "all tables.rm"
    with rm.serve(TABLES, shards=2, token="secret") as server:
        for name in ("replay", "demos"):
            with server.connect(name) as buffer:
                values, priorities = zip(*SAVED[name], strict=True)
                buffer.extend({"x": list(values)}, list(priorities))
        result = run("save", server.address, path, REPLAYMESH_TOKEN="secret")
    assert result.stdout.startswith("Saved 301 items to ")
    assert result.stderr.endswith("100%  301 of 301 items\n") and "\r" not in result.stderr
    return path


@pytest.fixture(scope="module")
def server():
    with rm.serve(TABLES) as server:
        yield server


def test_all_tables_replace_or_join_what_is_there(archive, server):
    with server.connect("replay") as buffer:
        buffer.add({"x": -1})
    assert output_of("load", server.address, archive).startswith("Loaded 301 items from ")
    assert contents(server) == SAVED

    screen, terminal = pty.openpty()
    with started("load", server.address, archive, "--append", stderr=terminal) as process:
        assert process.wait() == 0
    assert os.read(screen, 1 << 16).endswith(b"\r[" + b"#" * 30 + b"] 100%  301 of 301 items\r\n")
    os.close(screen)
    os.close(terminal)
    assert contents(server) == {name: sorted(rows * 2) for name, rows in SAVED.items()}


def test_an_archive_that_is_cut_short_changes_nothing(archive, server, tmp_path):
    (tmp_path / "short").write_bytes(archive.read_bytes()[:-20])
    before = contents(server)
    assert "damaged" in refusal_of("load", server.address, tmp_path / "short")
    assert contents(server) == before


def test_no_table_is_dropped_in_silence(archive):
    with rm.serve(TABLES[:1]) as server, server.connect() as buffer:
        assert "'demos'" in refusal_of("load", server.address, archive)
        assert len(buffer) == 0


def test_a_place_that_cannot_be_written_is_named(server, tmp_path):
    line = refusal_of("save", server.address, tmp_path / "absent" / "archive")
    assert "absent/archive: No such file or directory" in line


def test_a_load_prints_what_it_dropped_and_why(archive):
    small = [rm.Table(name=table.name, capacity=100) for table in TABLES]
    with rm.serve(small) as server:
        result = run("load", server.address, archive)
    assert result.stdout.startswith("Loaded 101 items from ") and "dropped 200." in result.stdout
    assert (
        "Warning: 200 of the archive's 300 items were dropped from table 'replay'" in result.stderr
    )
    assert "raise capacity" in result.stderr


def test_a_save_prints_how_many_items_a_worker_moved_meanwhile(tmp_path, monkeypatch, capsys):
    queues = [
        rm.Table(name=name, capacity=400, sampler="fifo", max_times_sampled=1) for name in "ab"
    ]
    with rm.serve(queues) as server, server.connect("a") as a, server.connect("b") as b:
        b.extend({"x": list(range(400))})
        b.flush()
        add_record = RecordWriter.add

        def move_items_first(records, head, *payload):
            if getattr(head, "settings", {}).get("name") == "b":
                a.extend({"x": b.sample(44)["x"]})
                a.flush()
            add_record(records, head, *payload)

        monkeypatch.setattr(RecordWriter, "add", move_items_first)
        _archives.save(
            argparse.Namespace(
                address=server.address, path=str(tmp_path / "saved"), timeout=60, topics=False
            )
        )
    output = capsys.readouterr()
    assert output.out.startswith("Saved 356 items")
    assert "Warning: 44 of the items of table 'b' left it during the save" in output.err


@pytest.mark.parametrize("held_by_a", [0, 10])
def test_a_save_has_the_items_that_move_while_it_counts_the_tables(
    tmp_path, monkeypatch, capsys, held_by_a
):
    queues = [
        rm.Table(name=name, capacity=400, sampler="fifo", max_times_sampled=1) for name in "ab"
    ]
    with rm.serve(queues) as server, server.connect("a") as a, server.connect("b") as b:
        for queue, numbers in (a, range(held_by_a)), (b, range(held_by_a, 400)):
            queue.extend({"x": list(numbers)})
            queue.flush()
        start = Scanner.__init__

        def move_items_first(scanner, table, wait):
            if table.name == "b":
                a.extend({"x": b.sample(44)["x"]})
                a.flush()
            start(scanner, table, wait)

        monkeypatch.setattr(Scanner, "__init__", move_items_first)
        _archives.save(
            argparse.Namespace(
                address=server.address, path=str(tmp_path / "saved"), timeout=60, topics=False
            )
        )
    output = capsys.readouterr()
    assert output.out.startswith("Saved 400 items") and "Warning" not in output.err


def piped(*arguments, **streams):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    return subprocess.run([COMMAND, *arguments], env=environment(), **streams)


def test_a_pipe_carries_only_the_archive_and_a_cut_one_changes_nothing(archive, server):
    with archive.open("rb") as file:
        assert piped("load", server.address, "-", stdin=file).returncode == 0
    with server.connect("replay") as buffer:
        buffer.publish("policy", "saved", version=3)
        saved = piped("save", server.address, "-", "--topics")
        assert b"Saved 301 items and 1 topic to standard output" in saved.stderr
        buffer.clear()
        buffer.publish("policy", "live")
        cut = piped("load", server.address, "-", "--topics", input=saved.stdout[:-1])
        assert cut.returncode == 1 and b"standard input: it is damaged" in cut.stderr
        assert (len(buffer), buffer.version("policy")) == (0, 4)
        loaded = piped("load", server.address, "-", "--topics", input=saved.stdout)
        assert not loaded.stdout and b"Loaded 301 items and 1 topic from" in loaded.stderr
        assert (contents(server), buffer.fetch("policy").value) == (SAVED, "saved")


def test_a_save_whose_reader_has_gone_fails(server):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        result = piped("save", server.address, "-", stdout=pipe)
    assert result.returncode == 1 and b"standard output: Broken pipe" in result.stderr


@pytest.mark.parametrize(("command", "stream"), [("save", "stdout"), ("load", "stdin")])
def test_a_terminal_is_refused(server, monkeypatch, command, stream):
    screen, terminal = pty.openpty()
    with open(screen), open(terminal) as file, pytest.raises(rm.InvalidInput, match="a terminal"):
        monkeypatch.setattr(f"sys.{stream}", file)
        getattr(_archives, command)(argparse.Namespace(address=server.address, path="-"))
