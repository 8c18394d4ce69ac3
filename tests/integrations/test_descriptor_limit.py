"""A process at its limit of file descriptors gets the right answer, or the cause and the cure."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import replaymesh as rm
from tests.cli.command import environment

TOLD = "limit of 200 file descriptors: raise it with ulimit -n"
TABLE = rm.Table(capacity=1000)


def run(*arguments):
    command = [sys.executable, Path(__file__).with_name("at_the_limit.py"), *map(str, arguments)]
    done = subprocess.run(
        command, env=environment(), stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()], done.stderr


def fill(server):
    with server.connect() as buffer:
        for shard in range(len(server.pids)):
            with buffer.writer(shard=shard) as writer:
                writer.extend({"x": range(10)})


def right(value):
    return {"value": value, "warnings": []}


def kind_of(outcome, value):
    if outcome == right(value):
        return "right"
    (message,) = [outcome["error"]] if "error" in outcome else outcome["warnings"]
    assert TOLD in message
    return "refused" if "error" in outcome else "warned"


@pytest.fixture(scope="module")
def server():
    with rm.serve(TABLE, shards=3) as running:
        fill(running)
        yield running


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_connecting_and_counting_with_any_number_to_spare(host):
    # Enough shards to need more descriptors than finding the first by name does.
    with rm.serve(TABLE, shards=5) as server:
        fill(server)
        outcomes, _ = run("connect", server.address.replace("127.0.0.1", host))
    assert len(outcomes) == 22
    assert {kind_of(outcome, 50) for outcome in outcomes} == {"refused", "warned", "right"}


def test_serving_with_any_number_to_spare_loses_nothing(tmp_path):
    with rm.serve(TABLE, shards=2, directory=tmp_path) as first:
        fill(first)
    outcomes, _ = run("serve", tmp_path)
    kinds = [kind_of(outcome, 20) for outcome in outcomes]
    assert (kinds[0], kinds[-1]) == ("refused", "right")


def test_saving_and_loading_are_refused_and_change_nothing(server, tmp_path):
    outcomes, _ = run("archives", server.address, tmp_path / "archive")
    assert [kind_of(outcome, 30) for outcome in outcomes[:3]] == ["refused"] * 3
    with server.connect() as buffer:
        assert len(buffer) == 30
    assert rm.Buffer(TABLE).load(tmp_path / "archive").loaded == 30


def test_a_new_shard_that_is_skipped_is_told_of_and_comes_back():
    (scale, draws, shards, size), _ = run("later")
    assert (kind_of(scale, None), kind_of(draws, [4, 4])) == ("refused", "warned")
    assert "shard 1 is left out" in draws["warnings"][0]
    assert (shards, size) == (right([0, 1]), right(10))


def test_a_connection_that_cannot_be_opened_again_names_the_limit():
    with rm.serve(TABLE) as alone:
        (outcome,), _ = run("reopen", alone.address, alone.pids[0])
    assert "limit of 3 file descriptors: raise it with ulimit -n" in outcome["error"]


def test_a_shard_that_dies_meanwhile_is_started_once_it_can_be():
    outcomes, log = run("restart")
    assert outcomes == [right(0)]
    assert "shard 0 cannot be started yet" in log and TOLD in log


def test_a_child_that_is_forked_at_the_limit_gets_its_own_connection(server):
    assert run("fork", server.address)[0] == [right(30)]
