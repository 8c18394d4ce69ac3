"""Tokens, the operator's credential and encryption, on a shard started as the operator would."""

import contextlib
import dataclasses
import json
import os
import select
import socket
import threading

import numpy as np
import pytest
import zmq

import replaymesh as rm
from replaymesh.protocol import messages as m
from replaymesh.protocol import wire
from replaymesh.transport import credentials as names
from replaymesh.transport.requests import ask_any
from tests.failures.examples import every_request
from tests.failures.support import Shard, ask, config_for, free_port, numbered

TOKEN, ADMIN_TOKEN = "the-users-token", "the-operators-token"
TOKENS = {names.TOKEN_VARIABLE: TOKEN, names.ADMIN_TOKEN_VARIABLE: ADMIN_TOKEN}


@dataclasses.dataclass
class Running:
    shard: Shard
    address: str
    secrets: dict


def _run(folder, secrets):
    address = f"127.0.0.1:{free_port()}"
    with Shard(folder, config_for([address], managed=True), secrets=secrets) as shard:
        ask(address, m.Hello(), names.Credentials.from_variables(secrets))
        yield Running(shard, address, secrets)
    log = shard.log_path.read_text()
    assert all(json.loads(line)["message"] for line in log.splitlines())
    assert "turned away" in log
    assert not [name for name, secret in secrets.items() if json.dumps(secret)[1:-1] in log]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    for running in _run(tmp_path_factory.mktemp("plain"), TOKENS):
        with pytest.raises(rm.Unauthorized):
            rm.connect(running.address, token=TOKEN + "!")
        yield running


@pytest.fixture(scope="module")
def encrypted(tmp_path_factory):
    keys = [key.decode() for _ in range(2) for key in zmq.curve_keypair()]
    server = (names.SERVER_PUBLIC_KEY_VARIABLE, names.SERVER_SECRET_KEY_VARIABLE)
    client = (names.CLIENT_PUBLIC_KEY_VARIABLE, names.CLIENT_SECRET_KEY_VARIABLE)
    secrets = TOKENS | dict(zip(server + client, keys, strict=True))
    for running in _run(tmp_path_factory.mktemp("encrypted"), secrets):
        stranger = names.Credentials(TOKEN, keys[0], *map(bytes.decode, zmq.curve_keypair()))
        with pytest.raises(rm.Timeout, match="these keys are not its own"):
            ask_any(running.address, stranger, m.Hello(), 0.5)
        yield running


def is_refused(answer):
    return isinstance(answer, m.Failure) and answer.kind == "token"


def answer_to(client, request, token):
    """A notice that is let in has no answer, so a Hello's stands for it."""
    if type(request) is m.Announce:
        client.send(request, token=token)
        request, token = m.Hello(), ADMIN_TOKEN
    answer = client.ask(request, token=token)
    assert answer is not None, request
    return answer


def test_every_kind_of_request_needs_the_token(plain, raw_client):
    client = raw_client(plain.address)
    for request in every_request():
        for wrong in (None, "", TOKEN[:-1], TOKEN.upper()):
            assert is_refused(client.ask(request, token=wrong)), request
        assert not is_refused(answer_to(client, request, ADMIN_TOKEN)), request


def test_only_the_operator_may_configure_or_hand_over(plain, raw_client):
    client = raw_client(plain.address)
    refused = [r for r in every_request() if is_refused(answer_to(client, r, TOKEN))]
    assert {type(request) for request in refused} == {m.Configure, m.Retire}
    move = m.Write("replay", 1, 99, 1, "move", 0, 1, True, False, 1)
    assert is_refused(client.ask(move, token=TOKEN))
    assert not is_refused(client.ask(move, token=ADMIN_TOKEN))

    later = dataclasses.replace(config_for([plain.address], managed=False), epoch=2)
    assert is_refused(client.ask(m.Configure(later.to_json()), token=TOKEN))
    assert client.ask(m.Inspect(), token=TOKEN).report.epoch == 1
    buffer = rm.connect(plain.address, token=TOKEN)
    with buffer, pytest.raises(rm.Error, match="ReplayBuffer"):
        buffer.configure(alpha=0.1)


@contextlib.contextmanager
def capturing_relay(address):
    """An address that leads to `address`, and all the bytes that pass either way."""
    host, port = address.split(":")
    captured, partners, ended, is_done = bytearray(), {}, [], threading.Event()

    def relay():
        while not is_done.is_set():
            for source in select.select([listener, *partners.keys() - ended], [], [], 0.02)[0]:
                if source is listener:
                    near, far = listener.accept()[0], socket.create_connection((host, int(port)))
                    partners.update({near: far, far: near})
                    continue
                with contextlib.suppress(ConnectionError):
                    if data := source.recv(1 << 16):
                        captured.extend(data)
                        partners[source].sendall(data)
                        continue
                ended.append(source)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=relay)
        thread.start()
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}", captured
        finally:
            is_done.set()
            thread.join()
            for each in partners:
                each.close()


@pytest.mark.parametrize("kind", ["plain", "encrypted"])
def test_a_capture_shows_data_and_proof_of_the_token_only_without_encryption(
    kind, request, monkeypatch
):
    running, data = request.getfixturevalue(kind), os.urandom(64)
    for name, value in running.secrets.items():
        monkeypatch.setenv(name, value)
    with capturing_relay(running.address) as (address, captured), rm.connect(address) as buffer:
        buffer.add({"secret": np.frombuffer(data, np.uint8)})
        assert buffer.sample(1)["secret"].tobytes() == data
        buffer.publish("weights", data[::-1])
        assert buffer.fetch("weights").value == data[::-1]
    assert TOKEN.encode() not in captured
    for secret in (data, data[::-1], wire.token_digest(TOKEN)):
        assert (secret in captured) == (kind == "plain")


def test_encryption_needs_both_the_keys_and_the_token(encrypted, raw_client):
    unencrypted = raw_client(encrypted.address)
    unencrypted.send(m.Hello(), token=TOKEN)
    assert unencrypted.answer(0.3) is None
    with pytest.raises(rm.Unauthorized):
        ask(encrypted.address, m.Hello(), names.Credentials.from_variables(encrypted.secrets, "no"))


def test_no_repr_error_log_or_command_line_shows_a_secret(tmp_path, caplog, capfd):
    manifest = tmp_path / "buffer.yaml"
    manifest.write_text(
        "{apiVersion: replaymesh.dev/v1alpha1, kind: ReplayBuffer, metadata: {name: quiet},"
        " spec: {encryption: true, tables: [{capacity: 10}]}}"
    )
    caplog.set_level("DEBUG")
    with rm.serve(manifest, token=TOKEN) as server, server.connect() as buffer:
        secrets = {k: v for k, v in server.environment.items() if k != names.ADDRESS_VARIABLE}
        wrong = names.Credentials.from_variables(secrets, TOKEN + "-mistyped")
        with pytest.raises(rm.Unauthorized) as refusal:
            ask(server.address, m.Hello(), wrong)
        with buffer.writer() as writer:
            writer.extend(numbered(0, 5))
        shown = [server, buffer, vars(buffer), writer, buffer.stats(), wrong, refusal.value]
        with open(f"/proc/{server.pids[0]}/cmdline") as command_line:
            text = repr(shown) + command_line.read()
    text += caplog.text + "".join(capfd.readouterr())
    assert len(secrets) == 4 and "turned away" in text
    assert not [name for name, secret in secrets.items() if secret in text]
