"""`replaymesh serve`."""

import shlex
import signal
import socket
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import replaymesh as rm
from tests.cli.command import environment, free_ports, manifest, refusal_of, serving, whole_scrape


@pytest.fixture
def file(tmp_path):
    (tmp_path / "pong.yaml").write_text(manifest())
    return tmp_path / "pong.yaml"


def stop(process, how):
    """Stop it, and check that it leaves no complaint and no shard behind."""
    shards = psutil.Process(process.pid).children()
    process.send_signal(how)
    process.send_signal(how)  # as an impatient user does
    output, errors = process.communicate()
    assert (process.returncode, output) == (0, "")
    assert "Traceback" not in errors
    assert shards and not any(shard.is_running() for shard in shards)
    return errors


def test_data_outlives_ctrl_c_and_sigterm_and_a_change_of_the_shard_count(file, tmp_path):
    directory = tmp_path / "my data"
    with serving(file, "--shards", 2, "--directory", directory) as process:
        with rm.connect(process.address) as buffer:
            assert buffer.stats().shards == 2
            for shard in (0, 1):
                with buffer.writer(shard=shard) as writer:
                    writer.extend({"x": [shard] * 5})
        stop(process, signal.SIGINT)
    with serving(file, "--directory", directory) as process:
        with rm.connect(process.address) as buffer:
            assert buffer.stats().shards == 2
        stop(process, signal.SIGINT)
    with serving(file, "--shards", 1, "--directory", directory) as process:
        with rm.connect(process.address) as buffer:
            assert buffer.stats().shards == 1
            assert sorted(x for batch in buffer.scan() for x in batch["x"]) == [0] * 5 + [1] * 5
        stop(process, signal.SIGTERM)


def test_it_listens_where_asked_and_wants_the_environments_token(file):
    port, metrics_port = free_ports(2)
    flags = ("--port", port, "--metrics-port", metrics_port)
    with serving(file, *flags, REPLAYMESH_TOKEN="open sesame") as process:
        assert process.address == f"127.0.0.1:{port}"
        with pytest.raises(rm.Unauthorized):
            rm.connect(process.address)
        with rm.connect(process.address, token="open sesame") as buffer:
            assert len(buffer) == 0
        assert 'replaymesh_items{table="replay"} 0' in whole_scrape(metrics_port)
        assert "already in use" in refusal_of("serve", file, "--port", port)
        shard = psutil.Process(process.pid).children()[0]
        assert "sesame" not in " ".join(shard.cmdline()) + stop(process, signal.SIGHUP)


def test_with_encryption_the_keys_are_in_a_private_file_that_a_shell_can_source(file):
    file.write_text(manifest("encryption: true"))
    token = "it's $(odd) `text`"
    with serving(file, REPLAYMESH_TOKEN=token) as process:
        said = [process.stderr.readline() for _ in range(3)]
        setup = said[-1].partition(": ")[2].strip()
        path = Path(shlex.split(setup)[1])
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        secrets = dict(
            shlex.split(line)[1].split("=", 1) for line in path.read_text().split("\n")[1:-1]
        )
        assert secrets.pop("REPLAYMESH_ADDRESS") == process.address
        assert secrets["REPLAYMESH_TOKEN"] == token
        assert "REPLAYMESH_SERVER_SECRET_KEY" not in secrets

        client = (
            f"{setup}; {sys.executable} -c 'import replaymesh; print(len(replaymesh.connect()))'"
        )
        assert subprocess.check_output(["sh", "-c", client], env=environment()) == b"0\n"
        everything = "".join(said) + stop(process, signal.SIGTERM)
        assert len(secrets) == 4 and not any(value in everything for value in secrets.values())
    assert not path.parent.exists()


def test_the_env_file_replaces_only_one_that_a_killed_run_left(file, tmp_path):
    path = tmp_path / "clients.env"
    with serving(file, "--env-file", path, TMPDIR=str(tmp_path)) as process:
        process.kill()
    with serving(file, "--env-file", path) as process:
        assert f"REPLAYMESH_ADDRESS={process.address}\n" in path.read_text()
    assert not path.exists()
    assert "choose another" in refusal_of("serve", file, "--env-file", file)
    assert file.read_text() == manifest()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--shards", "0"], "shards must be at least 1"),
        (["--port", "70000"], "port must be"),
        (["--token", "secret"], "unrecognized arguments"),
    ],
)
def test_bad_flags_are_refused_in_one_line(file, flags, message):
    assert message in refusal_of("serve", file, *flags)


def test_other_machines_are_not_let_in_without_a_token(file):
    # The port is taken, so that nothing would be exposed even if the check were missing.
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = ("--host", "0.0.0.0", "--port", taken.getsockname()[1])
        assert "set a token" in refusal_of("serve", file, *flags)
