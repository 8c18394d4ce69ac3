"""rm.serve and rm.connect: addresses, tables and tokens."""

import psutil
import pytest

import replaymesh as rm

TOKEN = "open sesame"


@pytest.fixture(scope="module")
def server():
    with rm.serve([rm.Table(capacity=10)], shards=2, token=TOKEN) as running:
        yield running
        pids = running.pids
    assert len(pids) == 2
    assert not any(map(psutil.pid_exists, pids))


@pytest.fixture(autouse=True)
def no_inherited_variables(monkeypatch):
    monkeypatch.delenv("REPLAYMESH_ADDRESS", raising=False)
    monkeypatch.delenv("REPLAYMESH_TOKEN", raising=False)


def test_the_environment_is_enough_to_connect(server, monkeypatch):
    with pytest.raises(rm.InvalidInput, match="REPLAYMESH_ADDRESS"):
        rm.connect()
    monkeypatch.setenv("REPLAYMESH_ADDRESS", server.address)
    monkeypatch.setenv("REPLAYMESH_TOKEN", TOKEN)
    with rm.connect() as buffer:
        assert (buffer.settings.name, buffer.stats().shards) == ("replay", 2)


@pytest.mark.parametrize("token", [None, "", "wrong", TOKEN + " ", TOKEN[:-1]])
def test_a_wrong_token_is_named(server, token):
    with pytest.raises(rm.Unauthorized, match="token") as caught:
        rm.connect(server.address, token=token, timeout=30)
    assert TOKEN not in str(caught.value)


def test_an_unknown_table_is_named_with_the_known_one(server):
    with pytest.raises(rm.InvalidInput, match=r"'replya'.*replay"):
        rm.connect(server.address, table="replya", token=TOKEN)


@pytest.mark.parametrize("address", ["", "127.0.0.1:", "127.0.0.1:port", "127.0.0.1:99999", 7450])
def test_a_malformed_address_is_named(address):
    with pytest.raises(rm.InvalidInput, match="address"):
        rm.connect(address, timeout=0.1)


def test_closing_gives_back_threads_and_file_descriptors(server):
    def connect_and_close():
        with rm.connect(server.address, token=TOKEN) as buffer:
            buffer.add({"x": 1})
            next(buffer.batches(1))

    connect_and_close()
    process = psutil.Process()
    threads, descriptors = process.num_threads(), process.num_fds()
    for _ in range(15):
        connect_and_close()
    assert process.num_threads() < threads + 8
    assert process.num_fds() < descriptors + 8


def test_a_capacity_below_the_number_of_shards_is_refused():
    with pytest.raises(rm.InvalidInput, match="capacity is below shards"):
        rm.serve([rm.Table(capacity=2)], shards=3)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"directory": 3}, "path"),
        ({"directory": "a\0"}, "path"),
        ({"tables": "a\0"}, "path"),
        ({"token": "a\0"}, "token"),
        ({"token": "\ud800"}, "token"),
    ],
)
def test_what_no_shard_could_be_given_is_refused(arguments, cause):
    with pytest.raises(rm.InvalidInput, match=cause):
        rm.serve(**{"tables": [rm.Table(capacity=2)], **arguments})
