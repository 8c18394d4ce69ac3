"""Topics in archives, and an archive that changes between its check and its load."""

import io
import struct
import tracemalloc

import numpy as np
import pytest

import replaymesh as rm
from replaymesh import _archive
from replaymesh._archive.file import (
    START_BYTES,
    End,
    RecordWriter,
    TableHead,
    TopicHead,
    ValuePiece,
)
from replaymesh.model.values import Manifest, encode_manifest, encode_value
from replaymesh.session.scanner import Scanner
from tests.backups.program import rows

pytestmark = pytest.mark.filterwarnings("error::replaymesh.DataWarning")


def lagging(version=None):
    buffer = rm.Buffer(capacity=100, max_policy_lag=1)
    if version is not None:
        buffer.publish("policy", f"weights {version}", version=version)
        buffer.add({"x": version, "policy_version": version})
        buffer.flush()
    return buffer


def test_only_a_load_that_asks_for_them_touches_topics(tmp_path):
    lagging(5).save(tmp_path / "plain")
    lagging(5).save(tmp_path / "all", topics=True)
    live = lagging(6)
    live.publish("other", 1)
    assert live.load(tmp_path / "plain", topics=True) == rm.LoadResult(1, {}, {})
    assert live.load(tmp_path / "all", topics=False).topics == {}
    with pytest.warns(rm.DataWarning, match=r"topics \('policy'\) were not loaded"):
        live.load(tmp_path / "all")
    assert live.fetch("policy").value == "weights 6"

    live.publish("policy", "far ahead", version=50)
    seen = live.fetch("policy")
    assert live.load(tmp_path / "all", topics=True) == rm.LoadResult(1, {}, {"policy": 5})
    message = live.fetch("policy", after=seen)
    assert (message.version, message.value, live.version("other")) == (5, "weights 5", 1)


def test_a_learner_that_goes_on_during_the_save_costs_no_item(tmp_path, monkeypatch):
    buffer, start = lagging(5), Scanner.__init__

    def learn_first(scanner, table, wait):
        def learn():
            buffer.publish("policy", "later", version=6)
            buffer.add({"x": 6, "policy_version": 6})
            buffer.flush()

        table.session.lock.run_unlocked(learn)
        start(scanner, table, wait)

    with monkeypatch.context() as patch:
        patch.setattr(Scanner, "__init__", learn_first)
        buffer.save(tmp_path / "all", topics=True)
    clone = lagging()
    assert clone.load(tmp_path / "all", topics=True) == rm.LoadResult(2, {}, {"policy": 5})


VALUE = encode_value("whole")
HEAD, TABLE = (TopicHead("a", 2, len(VALUE)),), (TableHead({"capacity": 1}, None),)
WHOLE, HALF = (ValuePiece(), VALUE), (ValuePiece(), VALUE[:5])
MANIFEST = encode_manifest(Manifest(9, 9, [0]))


def crafted(path, *records):
    with path.open("wb") as file:
        writer = RecordWriter(file)
        for record in (*records, (End(),)):
            writer.add(*record)
    return path


def test_an_unfinished_value_gives_way_to_the_next(tmp_path):
    rest = (ValuePiece(), VALUE[5:])
    path = crafted(tmp_path / "a", (TopicHead("a", 1, 99),), HALF, HEAD, HALF, rest, TABLE)
    buffer = rm.Buffer(capacity=1)
    assert buffer.load(path, topics=True).topics == {"a": 2}
    assert buffer.fetch("a").value == "whole"


@pytest.mark.parametrize(
    ("records", "cause"),
    [
        ((HEAD, HALF, TABLE), "only a part of topic 'a'"),
        ((HEAD, HALF, WHOLE, TABLE), "another size"),
        ((HEAD, WHOLE, HEAD, WHOLE, TABLE), "twice"),
        ((WHOLE, TABLE), "of no topic"),
        ((TABLE, HEAD, WHOLE), "after a table"),
        (((TopicHead("a", 1, len(MANIFEST)),), (ValuePiece(), MANIFEST), TABLE), "manifest"),
        (((TopicHead("\n", 1, len(VALUE)),), WHOLE, TABLE), "printable"),
    ],
)
def test_wrong_topics_are_refused(tmp_path, records, cause):
    buffer = rm.Buffer(capacity=1)
    with pytest.raises(rm.InvalidInput, match=cause):
        buffer.load(crafted(tmp_path / "a", *records), topics=True)
    assert buffer.version("a") is None


def archive_of(buffer, topics):
    file = io.BytesIO()
    _archive.write_all(file, [buffer._table], None, topics=topics)
    return file


@pytest.mark.parametrize("topics", [False, True])
def test_another_archive_of_the_same_size_cannot_slip_in_after_the_check(topics):
    file, other = (archive_of(lagging(version), topics) for version in (5, 6))
    live = lagging()
    load = _archive.Load(file, [live._table], False, None, topics=topics)
    file.getbuffer()[:] = other.getvalue()
    with pytest.raises(rm.Error, match="changed since it was checked"):
        load.run()
    assert (rows(live), live.version("policy")) == ([], None)


def test_a_damaged_length_is_not_held_in_memory(tmp_path):
    data = archive_of(lagging(5), False).getvalue()
    with (tmp_path / "a").open("wb") as file:
        file.write(data[:START_BYTES] + struct.pack("<IQ", 2, 60 << 20))
        file.truncate(64 << 20)
    buffer = lagging()
    tracemalloc.start()
    try:
        with pytest.raises(rm.InvalidInput, match="checksum"):
            buffer.load(tmp_path / "a")
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_a_value_of_several_pieces_comes_back_exactly(tmp_path):
    value, buffer, clone = np.arange(3_000_000, dtype=np.uint32), lagging(), lagging()
    buffer.publish("large", value)
    buffer.save(tmp_path / "a", topics=True)
    clone.load(tmp_path / "a", topics=True)
    assert np.array_equal(clone.fetch("large").value, value)
