"""A path where the address belongs. No name is looked up, and no command runs."""

import socket
from unittest import mock

import pytest

from replaymesh.cli import _archives, _main, _steps

COMMANDS = {"save": _archives, "load": _archives, "export": _steps, "import": _steps}


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    """What the command line says, or None if it would have run the command."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket, "getaddrinfo", look_up := mock.Mock(side_effect=socket.gaierror))
    for name in ("interrupt_on_signals", "logging", "warnings"):
        monkeypatch.setattr(_main, name, mock.Mock())

    def refusal(command, *arguments):
        name = command.replace("import", "import_")
        monkeypatch.setattr(COMMANDS[command], name, run := mock.Mock())
        code = _main.main([command, *arguments])
        assert code == (not run.called) and not look_up.called
        return capsys.readouterr().err or None

    return refusal


@pytest.mark.parametrize("command", COMMANDS)
def test_swapped_arguments_are_refused_at_once(refusal, command):
    for path, address in [
        ("pong.archive", "127.0.0.1:7450"),
        ("pong.parquet", "pong.rl.svc"),
        ("steps", "pong:7450"),
        ("steps/", "[::1]:7450"),
        ("out.bin", "localhost"),
        ("out.bin", "127.0.0.1"),
        ("runs/pong", "tcp://pong:7450"),
        ("./out", "pong"),
        ("s3://bucket/pong", "pong"),
        ("-", "pong"),
    ]:
        assert f"{address!r} looks like the address: swap them" in refusal(command, path, address)
        assert refusal(command, address, path) is None


@pytest.mark.parametrize("command", COMMANDS)
def test_odd_pairs_that_are_right_pass(refusal, command):
    for address, path in [
        ("pong", "checkpoint-12:30"),
        ("pong.archive", "pong.archive"),
        ("pong.archive:7450", "out"),
        ("pong:7450", "run:5000"),
        ("127.0.0.1", "run:5000"),
        ("pong", "./run:5000"),
    ]:
        assert refusal(command, address, path) is None


def test_which_of_two_plain_names_exists_tells_only_when_reading(refusal, tmp_path):
    (tmp_path / "steps").mkdir()
    for command in ("load", "import"):
        assert "swap them" in refusal(command, "steps", "pong")
        assert refusal(command, "pong", "steps") is None
    assert refusal("save", "steps", "pong") is None
