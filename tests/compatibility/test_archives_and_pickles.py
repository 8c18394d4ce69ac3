"""The working tree reads a release's archives and pickles whole."""

import contextlib
import dataclasses
import operator
import pickle

import pytest

from tests.compatibility import actions, kinds
from tests.compatibility.checks import assert_covers, assert_same, numbers
from tests.compatibility.sides import Raised

NAMES = list(kinds.TABLES)


@contextlib.contextmanager
def buffers_on(side, shards, tables, folder):
    """0 shards means in-process."""
    if not shards:
        yield side.run(actions.in_process, tables)
        return
    with (
        side.rm.serve(kinds.manifest(folder, tables), shards) as server,
        side.run(actions.connect, server.address, list(tables)) as buffers,
    ):
        yield buffers


def fill(buffers):
    buffers.each(actions.write, 0)
    buffers.each(actions.write, 1000)
    buffers.each(actions.wear)
    return buffers.each(actions.scan)


def uses_left(buffers):
    uses = {name: buffers.side.run(actions.use_up, buffers.of(name)) for name in kinds.QUEUES}
    assert set(uses["twice"].values()) == {1, 2}
    return uses


def assert_each_shards_order_is_kept(loaded, saved):
    for name, items in saved.items():
        for shard in {item.shard for item in items}:
            order = numbers(items, shard)
            assert [number for number in numbers(loaded[name]) if number in order] == order, name


@pytest.mark.parametrize("shards", [0, 1, 3])
def test_archives_of_a_table(old, new, tmp_path, shards):
    with buffers_on(old, shards, kinds.TABLES, tmp_path) as buffers:
        saved = fill(buffers)
        buffers.each(actions.save, tmp_path)
        uses = uses_left(buffers)
    # In-process into tables that are just as full, and on shards into larger ones.
    for target, tables in ((0, kinds.TABLES), (2, kinds.ROOMY)):
        with buffers_on(new, target, tables, tmp_path) as buffers:
            buffers.each(actions.load, tmp_path)
            loaded = buffers.each(actions.scan)
            assert_same(loaded, saved, order=False)
            if target == 0:
                assert_each_shards_order_is_kept(loaded, saved)
            assert uses_left(buffers) == uses


@pytest.mark.parametrize(("shards", "target"), [(1, 3), (3, 1)])
def test_the_commands_archive_of_all_tables(old, new, tmp_path, shards, target):
    archive = tmp_path / "archive"
    with buffers_on(old, shards, kinds.TABLES, tmp_path) as buffers:
        saved = fill(buffers)
        old.command("save", buffers.of("steps").address, archive)
        uses = uses_left(buffers)
    with buffers_on(new, target, kinds.ROOMY, tmp_path) as buffers:
        new.command("load", buffers.of("steps").address, archive)
        loaded = buffers.each(actions.scan)
        assert_same(loaded, saved, order=False)
        if target == 1:
            assert_each_shards_order_is_kept(loaded, saved)
        assert uses_left(buffers) == uses


def carried(value, side):
    return side.run(pickle.loads, value.side.run(pickle.dumps, value))


def test_pickled_in_process_buffers(old, new):
    buffers = old.run(actions.in_process, kinds.TABLES)
    saved = fill(buffers)
    copies = carried(buffers, new)
    assert_same(copies.each(actions.scan), saved)
    settings = copies.each(actions.settings)
    for name, entry in kinds.TABLES.items():
        assert settings[name] == new.run(dataclasses.asdict, new.run(actions.table, entry))
    assert uses_left(copies) == uses_left(buffers)

    copies.each(actions.write_few, 2000)
    buffers.each(actions.write_few, 2000)
    # A random remover may choose differently.
    ordered = [n for n in NAMES if kinds.TABLES[n].get("remover") not in ("uniform", "prioritized")]
    found, expected = copies.each(actions.scan), buffers.each(actions.scan)
    assert_same({n: found[n] for n in ordered}, {n: expected[n] for n in ordered})


@pytest.mark.parametrize("shards_of", ["old", "new"])
def test_a_pickled_connection_with_a_token_and_keys(request, old, new, tmp_path, shards_of):
    path = kinds.manifest(tmp_path, {"pad": kinds.ROOMY["pad"]}, encryption=True)
    with request.getfixturevalue(shards_of).rm.serve(path, 2, token="secret") as server:
        with old.run(actions.connect_with, server.environment) as buffer:
            old.run(actions.write, buffer, 0)
            with carried(buffer, new) as copy:
                new.run(actions.write, copy, 1000)
                found, expected = new.run(actions.scan, copy), old.run(actions.scan, buffer)
        assert_same({"pad": found}, {"pad": expected}, ids=True)
        assert {item.number // 1000 for item in found} == {0, 1}


def test_pickled_batches_tables_and_stats(old, new):
    buffers = old.run(actions.in_process, kinds.TABLES)
    fill(buffers)
    for name, entry in kinds.TABLES.items():
        buffer = buffers.of(name)
        for value in (buffer.sample(4), buffer.settings, buffer.stats()):
            copy = carried(value, new)
            # Reading every attribute also shows one that the release's pickles leave unset.
            assert_covers(new.run(actions.attributes, copy), old.run(actions.attributes, value))
            assert new.run(repr, copy)
        assert new.run(operator.eq, carried(buffer.settings, new), new.run(actions.table, entry))
        assert new.run(len, new.rm.Buffer(carried(buffer.settings, new))) == 0


def test_a_pickled_message_can_be_waited_after(old, new, tmp_path):
    with buffers_on(old, 1, {"steps": kinds.TABLES["steps"]}, tmp_path) as buffers:
        buffer = buffers.of("steps")
        old.run(actions.publish, buffer, "policy", 3)
        message = carried(buffer.fetch("policy"), new)
        found = new.run(actions.attributes, message)
        assert (message.version, found["value"]) == actions.published(3)
        with new.rm.connect(buffer.address) as reader:
            assert reader.poll("policy", after=message) is None
            old.run(actions.publish, buffer, "policy", 4)
            assert new.run(actions.fetch, reader, "policy", message) == actions.published(4)


def test_pickled_errors(old, new):
    names = [n for n in old.run(getattr, old.rm, "__all__") if old.run(actions.is_error, n)]
    assert len(names) >= 6
    for name in names:
        with pytest.raises(Raised) as raised:
            new.run(actions.throw, carried(getattr(old.rm, name)("the cause"), new))
        assert (raised.value.kind, raised.value.message) == (name, "the cause")
