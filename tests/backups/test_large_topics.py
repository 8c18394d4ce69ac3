"""Large values in archives. A shard of 192Mi takes 9 MiB in one message, and holds 34 MiB."""

import signal
import time

import numpy as np
import pytest

import replaymesh as rm
from replaymesh._archive.file import RecordWriter, TopicHead, ValuePiece
from replaymesh.session import topic_streaming
from replaymesh.session.gathering import Gathering
from tests.backups import program
from tests.backups.program import rows
from tests.failures.support import eventually
from tests.pipelines.weights import version_in, weights
from tests.spilling.support import kill

pytestmark = pytest.mark.load


def serve(shards):
    return rm.serve(rm.Table(capacity=100), shards, "192Mi")


def saved_value(path):
    buffer = rm.Buffer(capacity=100)
    buffer.load(path, topics=True)
    message = buffer.fetch("policy")
    assert version_in(message.value) == message.version
    return message.version


def after_each_record(monkeypatch, act):
    add = RecordWriter.add

    def add_and_act(records, head, *payload):
        add(records, head, *payload)
        act(head)

    monkeypatch.setattr(RecordWriter, "add", add_and_act)


@pytest.mark.parametrize("mebibytes", [8, 20], ids=["whole", "spread"])
def test_a_topic_that_is_published_after_every_piece_is_saved_whole(
    tmp_path, monkeypatch, mebibytes
):
    with serve(3) as server, server.connect() as buffer, server.connect() as learner:

        def publish(_):
            version = (learner.version("policy") or 0) + 1
            learner.publish("policy", weights(version, mebibytes))

        publish(None)
        after_each_record(monkeypatch, publish)
        buffer.save(tmp_path / "a", topics=True)
        assert learner.version("policy") > 4
    assert saved_value(tmp_path / "a") == 1


def test_a_stalled_upload_keeps_its_claim_on_a_replaced_value(tmp_path, monkeypatch):
    with serve(2) as server, server.connect() as buffer, server.connect() as learner:

        def stall(head):
            if isinstance(head, TopicHead):
                learner.publish("policy", weights(2, 20))
                time.sleep(11)

        learner.publish("policy", weights(1, 20))
        after_each_record(monkeypatch, stall)
        buffer.save(tmp_path / "a", topics=True)
    assert saved_value(tmp_path / "a") == 1


@pytest.mark.parametrize("drops", [1, 2])
def test_a_value_that_is_dropped_half_way_is_started_again_only_so_often(
    tmp_path, monkeypatch, drops
):
    streams, stream = [], Gathering.stream
    monkeypatch.setattr(Gathering, "stream", lambda *a: streams.append(a[0]) or stream(*a))
    monkeypatch.setattr(topic_streaming, "MAX_FRESH_STARTS", 1)
    with serve(2) as server, server.connect() as buffer, server.connect() as learner:

        def drop(head):
            if isinstance(head, ValuePiece) and (version := learner.version("policy")) <= drops:
                with buffer._session.lock:
                    streams[-1]._unpin()
                learner.publish("policy", weights(version + 1, 20))
                time.sleep(2)  # A replaced value stays for a second.

        learner.publish("policy", weights(1, 20))
        after_each_record(monkeypatch, drop)
        if drops == 1:
            buffer.save(tmp_path / "a", topics=True)
            assert saved_value(tmp_path / "a") == 2
        else:
            with pytest.raises(rm.Error, match="replaced each time"):
                buffer.save(tmp_path / "a", topics=True)


def test_a_value_that_a_shard_has_lost_fails_the_save(tmp_path):
    with serve(2) as server, server.connect() as buffer:
        buffer.publish("policy", weights(1, 20))
        kill(server, 1)
        with pytest.raises(rm.Timeout, match=r"no longer has its part.*publish again"):
            buffer.save(tmp_path / "a", timeout=5, topics=True)
    assert not [*tmp_path.iterdir()]


def test_values_that_do_not_fit_leave_the_tables_alone(tmp_path):
    saved = rm.Buffer(capacity=100)
    saved.add({"x": 2})
    saved.publish("a", weights(1, 20))
    saved.publish("b", weights(1, 20))
    saved.save(tmp_path / "together", topics=True)
    saved.publish("b", weights(1, 40))
    saved.save(tmp_path / "alone", topics=True)
    with serve(1) as server, server.connect() as buffer:
        buffer.add({"x": 1}, priority=1)
        with pytest.raises(rm.InvalidInput, match=r"topic 'b'.*needs memory"):
            buffer.load(tmp_path / "alone", topics=True)
        assert buffer.version("a") is None
        with pytest.raises(rm.Error, match=r"needs memory.*only topics have been loaded \('a'\)"):
            buffer.load(tmp_path / "together", topics=True)
        assert rows(buffer) == [(1, 1)]


def test_a_restore_that_is_ended_half_way_can_be_run_again(tmp_path):
    table = rm.Table(capacity=1_000_000, max_policy_lag=1)
    saved, report, path = rm.Buffer(table), tmp_path / "report", tmp_path / "a"
    saved.publish("policy", weights(7, 72), version=7)
    saved.extend({"x": np.arange(table.capacity), "policy_version": np.full(table.capacity, 8)})
    saved.save(path, topics=True)
    with rm.serve(table, shards=2) as clone, clone.connect() as buffer:
        with program.started(report, clone, "restore", path) as process:
            eventually(lambda: len(buffer), 60)
            process.send_signal(signal.SIGTERM)
            assert "emptied again" in program.read_report(report, process.wait(30))["error"]
        assert len(buffer) == 0
        with program.started(report, clone, "restore", path):
            eventually(lambda: len(buffer), 60)
        assert len(buffer) < table.capacity
        restored = program.run(report, clone, "restore", path)
        assert (restored["items"], restored["warning"]) == (table.capacity, "")
        found = np.concatenate([batch["x"] for batch in buffer.scan(1 << 16)])
        assert np.array_equal(np.sort(found), np.arange(table.capacity))
        assert version_in(buffer.fetch("policy").value) == 7
