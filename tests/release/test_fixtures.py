"""What each release wrote is still read, and means what it meant."""

import json
import pickle
import re
import shutil

import pytest
import zmq

import replaymesh as rm
from replaymesh.model import _store
from replaymesh.model.values import decode_value
from replaymesh.protocol import messages as m
from replaymesh.protocol import wire
from tests.release import sample
from tests.release.sample import plain
from tests.release.write_fixtures import FIXTURES, named


@pytest.fixture(params=sorted(FIXTURES.iterdir()), ids=lambda path: path.name)
def release(request):
    return request.param


def items_of(buffer):
    (batch,) = buffer.scan()
    return plain(batch)


def made_today(table, is_revised=True):
    buffer = rm.Buffer(table)
    sample.fill(buffer)
    if is_revised:
        sample.revise(buffer)
    return buffer


def check_server(server, is_revised):
    for table in sample.TABLES:
        with server.connect(table.name) as buffer:
            assert items_of(buffer) == items_of(made_today(table, is_revised))
            message = buffer.poll(sample.TOPIC)
    assert (message.version, plain(message.value)) == (sample.VERSION, plain(sample.VALUE))


def test_this_release_has_fixtures():
    assert (FIXTURES / rm.__version__).is_dir(), "run `make fixtures`"


def test_a_log_directory_and_a_pickled_connection_to_it(release, tmp_path):
    shutil.copytree(release / "log", tmp_path / "log")
    with rm.serve(sample.TABLES, directory=tmp_path / "log") as server:
        check_server(server, is_revised=True)
        # Free ports have five digits, so the lengths inside the pickle stay right.
        pickled = (release / "connected.pickle").read_bytes()
        with pickle.loads(re.sub(rb"127\.0\.0\.1:\d{5}", server.address.encode(), pickled)) as old:
            assert items_of(old) == items_of(made_today(sample.TABLES[0]))


@pytest.mark.parametrize("table", sample.TABLES, ids=lambda table: table.name)
def test_an_archive(release, table):
    buffer = rm.Buffer(table)
    buffer.load(release / "archive")
    assert items_of(buffer) == items_of(made_today(table))


def test_pickles(release):
    objects = pickle.loads((release / "objects.pickle").read_bytes())
    table = sample.TABLES[0]
    assert objects["table"] == objects["buffer"].settings == table
    assert plain(objects["batch"]) == items_of(objects["buffer"]) == items_of(made_today(table))
    assert plain(objects["message"].value) == plain(sample.VALUE)
    assert (objects["stats"].size, objects["stats"].inserted) == (9, 12)
    assert isinstance(objects["error"], rm.Timeout)


def test_a_shard_understands_its_clients_requests(release, tmp_path):
    requests = json.loads((release / "messages.json").read_text())["requests"]
    # With a directory, the buffer has the identity to which the requests were addressed.
    with rm.serve(sample.TABLES, directory=tmp_path) as server, zmq.Context() as context:
        with context.socket(zmq.DEALER) as dealer:
            dealer.linger, dealer.rcvtimeo = 0, 30_000
            dealer.connect(f"tcp://{server.address}")
            for request in requests:
                dealer.send(bytes.fromhex(request))
                _, reply, _ = wire.decode_reply(dealer.recv_multipart())
                assert not isinstance(reply.answer, m.Failure)
        check_server(server, is_revised=False)


def without_additions(now, then):
    if not (isinstance(now, dict) and isinstance(then, dict)):
        return now
    return {key: without_additions(now.get(key), value) for key, value in then.items()}


def test_a_client_understands_its_shards_replies(release):
    payloads = {}
    for recorded in json.loads((release / "messages.json").read_text())["replies"]:
        _, reply, payloads[recorded["meaning"]["answer"]["type"]] = wire.decode_reply(
            [bytes.fromhex(recorded["frame"])]
        )
        assert without_additions(named(reply), recorded["meaning"]) == recorded["meaning"]
    assert plain(decode_value(payloads["TopicIs"])) == plain(sample.VALUE)

    today = made_today(sample.TABLES[0])
    projection = today._table.layout.project(None)
    rows = _store.Replies(projection.store, [payloads["Scanned"]], [1.0], b"").next_batch(9)
    assert plain(projection.finish(rows, 0.0, 9)) == items_of(today)
