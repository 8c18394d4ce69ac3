"""A directory under ~, and a token read from a file, from Python and from the command line."""

import os
from pathlib import Path

import pytest

import replaymesh as rm
from tests.cli.command import manifest, output_of, refusal_of, serving

pytestmark = [
    pytest.mark.filterwarnings("error::replaymesh.DataWarning"),
    pytest.mark.usefixtures("home"),
]
TABLE = rm.Table(capacity=1000)


def add_and_list(directory, number):
    with rm.serve(TABLE, directory=directory) as server, server.connect() as buffer:
        buffer.add({"x": number})
        return next(buffer.scan())["x"].tolist()


def test_a_directory_under_tilde_is_in_the_home_folder(home):
    assert add_and_list("~/data", 1) == [1]
    assert (os.listdir(home), os.listdir()) == (["data"], [])
    os.makedirs("~/data")  # An empty one, as a program makes before it serves, hides nothing.
    assert add_and_list(Path("~/data"), 2) == [1, 2]


def test_data_in_a_folder_named_tilde_is_served_until_it_is_moved(home):
    add_and_list("./~/data", 1)
    with pytest.warns(rm.DataWarning, match=r"work/~/data.*home/data: move it there"):
        assert add_and_list("~/data", 2) == [1, 2]
    os.rename("~/data", home / "data")
    assert add_and_list("~/data", 3) == [1, 2, 3]


def test_the_command_line_expands_what_the_shell_has_not(home):
    (home / "pong.yaml").write_text(manifest())
    assert "pong is valid" in output_of("check", "~/pong.yaml")
    flags = ("--directory=~/data", "--env-file=~/pong.env")
    with serving("~/pong.yaml", *flags) as process, rm.connect(process.address) as buffer:
        buffer.add({"x": 7})
        buffer.flush()
        assert f"Saved 1 item to {home}/a" in output_of("save", f"{process.address}\n", "~/a")
        output_of("load", process.address, "~/a", "--append")
        assert next(buffer.scan())["x"].tolist() == [7, 7]
        assert sorted(os.listdir(home)) == ["a", "data", "pong.env", "pong.yaml"]
    assert os.listdir() == []


def test_a_token_with_its_files_newline_is_told_of(home):
    (home / "token").write_text("sesame\n")
    (home / "pong.yaml").write_text(manifest())
    token, told = (home / "token").read_text(), "ends with a newline, as if read from a file: strip"
    with pytest.raises(rm.InvalidInput, match=told):
        rm.serve(TABLE, token=token)
    assert told in refusal_of("serve", "~/pong.yaml", REPLAYMESH_TOKEN=token)
    with rm.serve(TABLE, token=token.strip()) as server:
        with pytest.raises(rm.Unauthorized, match=told):
            rm.connect(server.address, token=token)
        assert told in refusal_of("status", server.address, REPLAYMESH_TOKEN=token)
        with rm.connect(server.address, token=token.strip()) as buffer:
            assert buffer.stats().shards == 1
