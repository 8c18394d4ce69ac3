"""rm.serve and rm.connect: addresses, tables and tokens."""

import base64
import copy
import secrets
import warnings

import psutil
import pytest
import zmq

import replaymesh as rm
from replaymesh.transport.addresses import read_address
from tests.cli.command import manifest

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


SLIPS = {
    f"{TOKEN}\n": "ends with a newline",
    f"{TOKEN}\r\n".encode(): "ends with a newline",
    f" {TOKEN}": "white space",
    f"\ufeff{TOKEN}": "byte order mark",
    f"{TOKEN}\u200b": "cannot be printed",
    f'"{TOKEN}"': "in quotes",
    str(TOKEN.encode()): "decode them",
    f"Bearer {TOKEN}": "'Bearer'",
    f"REPLAYMESH_TOKEN={TOKEN}": "only the value",
    "${TOKEN}": "nothing has expanded",
    base64.b64encode(secrets.token_urlsafe(32).encode()): "base64",
}


def test_a_token_that_was_read_or_pasted_badly_is_told_of(server, monkeypatch):
    for token, slip in SLIPS.items():
        with pytest.raises(rm.Unauthorized, match=slip) as caught:
            rm.connect(server.address, token=token)
        assert TOKEN not in str(caught.value)
    monkeypatch.setenv("REPLAYMESH_TOKEN", f"{TOKEN}\n")
    with pytest.raises(rm.Unauthorized, match=r"newline.*strip it"):
        rm.connect(server.address)
    with rm.connect(server.address, token=TOKEN.encode()) as buffer:
        assert buffer.stats().shards == 2


@pytest.mark.filterwarnings("error::replaymesh.DataWarning")
def test_serve_tells_of_such_a_token_too():
    for token, slip in SLIPS.items():
        with pytest.raises((rm.InvalidInput, rm.DataWarning), match=slip) as caught:
            rm.serve(rm.Table(capacity=1), token=token)
        assert TOKEN not in str(caught.value)


def test_an_address_is_taken_as_it_was_read_or_pasted(server):
    address = server.address
    for given in (f"{address}\r\n", f" '{address}' ", f"\ufeff{address}/", f"{address}\n".encode()):
        with rm.connect(given, token=TOKEN) as buffer:
            assert (buffer.address, buffer.stats().shards) == (address, 2)


def test_an_address_of_another_form_is_refused_with_the_cure(server):
    address = server.address
    for given, cure in {
        f"http://{address}": "leave out the scheme",
        f"{address},{address}": "one shard's",
        f"REPLAYMESH_ADDRESS={address}": "only the variable's value",
        f"tcp://me:{TOKEN}@{address}": "give the token apart",
        server: r"pass its \.address",
    }.items():
        with pytest.raises(rm.InvalidInput, match=cure) as caught:
            rm.connect(given, timeout=0)
        assert TOKEN not in str(caught.value)
    # Not through `connect`, which would send to whatever these resolve to if they got through.
    for given, cure in {
        "7450": "host before the port",
        "::1": r"\[::1\]",
        "$HOST:1": "var",
    }.items():
        with pytest.raises(rm.InvalidInput, match=cure):
            read_address(given)
    with pytest.raises(rm.InvalidInput, match=r"IP address alone.*port"):
        rm.serve(rm.Table(capacity=1), host=address)


KEY_NAMES = [
    f"REPLAYMESH_{side}_{half}_KEY"
    for side in ("SERVER", "CLIENT")
    for half in ("PUBLIC", "SECRET")
]


@pytest.fixture
def keys(monkeypatch):
    made = [key.decode() for _ in range(2) for key in zmq.curve_keypair()]
    for name, key in zip(KEY_NAMES, made, strict=True):
        monkeypatch.setenv(name, f"'{key}'\r\n")
    return dict(zip(KEY_NAMES, made, strict=True))


@pytest.fixture
def encrypted(tmp_path):
    (tmp_path / "pong.yaml").write_text(manifest("encryption: true"))
    return tmp_path / "pong.yaml"


def test_keys_are_taken_as_they_were_read_or_pasted(keys, encrypted):
    with rm.serve(encrypted, host=" 127.0.0.1\n") as server, rm.connect(server.address) as buffer:
        assert server.environment[KEY_NAMES[0]] == keys[KEY_NAMES[0]]
        assert buffer.stats().shards == 1


def test_a_damaged_key_is_named_on_both_sides(server, keys, encrypted, monkeypatch):
    name, key = KEY_NAMES[3], keys[KEY_NAMES[3]]
    for damaged, cause in {
        key[:31]: "has 31.*single quotes",
        f"{key[:9]}\xe9{key[10:]}": "not Z85",
        "#" * 40: "not Z85",
        base64.b64encode(b"a" * 40).decode(): "base64",
        keys[KEY_NAMES[1]]: "from one pair",
    }.items():
        monkeypatch.setenv(name, damaged)
        for use in (lambda: rm.connect(server.address), lambda: rm.serve(encrypted)):
            with pytest.raises(rm.InvalidInput, match=f"{name}.*{cause}") as caught:
                use()
            assert damaged not in str(caught.value)
    monkeypatch.delenv(name)
    with pytest.raises(rm.InvalidInput, match=f"{name}.*is not set"):
        rm.connect(server.address)
    with (
        warnings.catch_warnings(action="error"),
        pytest.raises(rm.DataWarning, match=f"makes new keys.*also set {name}"),
    ):
        rm.serve(encrypted)


@pytest.mark.parametrize(
    ("direct", "variable", "is_relayed"),
    [
        (None, "", False),
        (None, " Auto\n", False),
        (None, '"False"', True),
        (None, "0", True),
        (False, "true", True),
        (True, "false", False),
    ],
)
def test_the_argument_or_the_environment_chooses_the_route(
    buffer_on, monkeypatch, direct, variable, is_relayed
):
    first = buffer_on(3, capacity=30)
    monkeypatch.setenv("REPLAYMESH_DIRECT", variable)
    with rm.connect(first.address, first.settings.name, direct=direct) as buffer:
        for each in (buffer, buffer.table(first.settings.name), copy.copy(buffer)):
            with each:
                assert each.stats().shards == 3
                sockets = [c.socket for c in each._session.channel._connections.values()]
                assert len({socket.last_endpoint for socket in sockets}) == (1 if is_relayed else 3)


def test_a_route_that_makes_no_sense_is_refused(monkeypatch):
    with pytest.raises(rm.InvalidInput, match="direct must be True, False or None"):
        rm.connect("127.0.0.1:1", direct="false")
    monkeypatch.setenv("REPLAYMESH_DIRECT", "never")
    with pytest.raises(rm.InvalidInput, match="REPLAYMESH_DIRECT must be true, false or auto"):
        rm.connect("127.0.0.1:1")
