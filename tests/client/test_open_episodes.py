"""Steps of an episode that is still open when its writer ends are stored, or are counted."""

import re
import subprocess
import sys
import warnings

import numpy as np
import pytest

import replaymesh as rm

#: By name: the settings, and how many of 11 steps are in no item while their episode is open.
TABLES = {
    "one-step": ({}, 0),
    "n-step": ({"n_step": 3}, 2),
    "padded": ({"item": "sequence", "length": 4, "stride": 4, "boundary": "pad"}, 3),
    "overlapping": ({"item": "sequence", "length": 4, "stride": 2, "boundary": "pad"}, 1),
    "crossing": ({"item": "sequence", "length": 4, "stride": 4, "boundary": "cross"}, 0),
    "episode": ({"item": "episode"}, 11),
}

PRELUDE = """
import atexit, multiprocessing, os, sys, threading, numpy as np, replaymesh as rm
kept = []
def add(name):
    buffer = rm.connect(sys.argv[1], name)
    buffer.extend(dict.fromkeys(["obs", "next_obs", "reward"], np.ones(11)))
    return buffer
def keep(name):
    kept.append(add(name))
def run(worker):
    worker.start()
    worker.join()
"""


@pytest.fixture(scope="module")
def server():
    tables = [rm.Table(name=name, capacity=1000, **table[0]) for name, table in TABLES.items()]
    with rm.serve(tables) as server:
        yield server


def reported(server, ending):
    program = f"{PRELUDE}for name in {list(TABLES)}:\n    {ending}"
    command = [sys.executable, "-c", program, server.address]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert ended.returncode == 0, ended.stderr
    found = re.findall(r"the last (\d+) steps? of open episodes in table '(.*)':", ended.stderr)
    return sorted((name, int(count)) for count, name in found)


@pytest.mark.parametrize(
    "ending",
    [
        "keep(name)",
        "add(name)",
        "run(threading.Thread(target=keep, args=[name]))",
        "run(multiprocessing.get_context('fork').Process(target=keep, args=[name]))",
        "keep(name); os.wait() if os.fork() else sys.exit()",
    ],
)
def test_an_exit_without_close_counts_them_once(server, ending):
    expected = sorted((name, count) for name, (_, count) in TABLES.items() if count)
    assert reported(server, ending) == expected


@pytest.mark.parametrize("ending", ["add(name).close()", "atexit.register(add(name).close)"])
def test_a_close_drops_only_those_of_an_episode_table(server, ending):
    assert reported(server, ending) == [("episode", 11)]


def test_the_cure_leaves_nothing_to_report(server):
    assert reported(server, "add(name).end_episode()") == []


def test_closing_a_writer_of_an_episode_table_warns_in_the_users_line(new_buffer):
    buffer = new_buffer(capacity=10, item="episode")
    writer = buffer.writer(num_envs=2)
    ends = np.zeros((5, 2), bool)
    ends[2, 0] = True
    writer.extend({"terminated": ends})
    with pytest.warns(rm.DataWarning, match="the last 7 steps.*end_episode") as caught:
        writer.close()
    assert [warning.filename for warning in caught] == [__file__]
    assert len(buffer) == 1


def test_a_table_that_ends_with_its_buffer_has_nothing_to_warn_of():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with rm.Buffer(capacity=10, item="episode") as buffer:
            buffer.add({"terminated": False})
    assert caught == []


def test_a_dropped_writer_is_reported_only_if_its_in_process_buffer_lives_on(capsys):
    buffer = rm.Buffer(capacity=10, item="episode")
    buffer.add({"terminated": False})
    buffer.writer().extend({"terminated": np.zeros(3, bool)})
    assert "never closed dropped the last 3 steps" in capsys.readouterr().err
    del buffer
    assert capsys.readouterr().err == ""
