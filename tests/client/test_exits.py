"""However a program ends, what it has added is stored, or is reported with its count."""

import collections
import os
import re
import signal
import subprocess
import sys
import textwrap
import threading
import time

import numpy as np
import pytest

import replaymesh as rm
from tests.contract.helpers import column, only_batch
from tests.failures.support import frozen

PRELUDE = """
import atexit, sys
early = []
atexit.register(lambda: [function() for function in early])
import multiprocessing, os, signal, numpy as np, replaymesh as rm
address, name = sys.argv[1:]
def connect():
    return rm.connect(address, name)
def add(buffer, writer=None):
    buffer.add({"x": -1})
    ids = buffer.sample(1).ids
    os.write(1, b"ready\\n")
    os.read(0, 1)
    for x in range(1000):
        (writer or buffer).add({"x": x})
    buffer.update_priorities(ids, [7])
"""

#: By name: the exit code, and the program.
ENDINGS = {
    "exit-0": (0, "with connect() as b: add(b); sys.exit(0)"),
    "exit-3": (3, "with connect() as b: add(b); sys.exit(3)"),
    "error": (1, "with connect() as b: add(b); 1 / 0"),
    "writer": (0, "b = connect()\nwith b.writer() as w: add(b, w); sys.exit()"),
    "no-with": (0, "b = connect(); add(b)"),
    "dropped": (0, "add(connect())"),
    "generator": (0, "def g():\n with connect() as b: add(b); yield\nnext(g()); os._exit(0)"),
    "child": (
        0,
        "multiprocessing.get_context('fork').Process(target=lambda: add(connect())).start()",
    ),
    "atexit": (0, "b = connect(); atexit.register(add, b)"),
    "last-atexit": (0, "b = connect(); early.append(lambda: add(b))"),
    "exit-in-close": (
        0,
        "signal.signal(signal.SIGALRM, lambda *_: sys.exit())\n"
        "with connect() as b: add(b); signal.setitimer(signal.ITIMER_REAL, 0.2)\n"
        "signal.pause()",
    ),
}


def start(server, name, program):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(program), server.address, name]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True)


def await_ready(programs):
    for program in programs:
        assert program.stdout.readline() == "ready\n", program.stderr.read()


def let_go(programs):
    for program in programs:
        program.stdin.write("\n")
        program.stdin.flush()


def tables(names):
    return [rm.Table(name=name, capacity=2000) for name in names]


def test_every_kind_of_exit_waits_for_a_slow_shard():
    with rm.serve(tables(ENDINGS)) as server:
        programs = {name: start(server, name, text) for name, (_, text) in ENDINGS.items()}
        await_ready(programs.values())
        with frozen(*server.pids):
            let_go(programs.values())
            time.sleep(1)
        for name, program in programs.items():
            errors = program.communicate(timeout=60)[1]
            assert program.returncode == ENDINGS[name][0], (name, errors)
            assert "dropped" not in errors and (name == "error" or not errors), (name, errors)
            with server.connect(name) as buffer:
                assert column(buffer, "x") == list(range(-1, 1000)), name
                assert only_batch(buffer).priorities[0] == 7, name


def test_what_an_exit_drops_is_counted_on_stderr():
    shorter = "import replaymesh._buffer, replaymesh._background\n"
    shorter += "rm._buffer.CLOSE_SECONDS = rm._background.EXIT_SECONDS = 0.5\n"
    shorter += "import logging; logging.disable()\n"
    names = ["exit-0", "error", "no-with", "dropped", "generator", "child", "atexit"]
    with rm.serve(tables(names)) as server:
        programs = {name: start(server, name, shorter + ENDINGS[name][1]) for name in names}
        await_ready(programs.values())
        with frozen(*server.pids):
            let_go(programs.values())
            for name, program in programs.items():
                errors = program.communicate(timeout=60)[1]
                assert program.returncode == ENDINGS[name][0], (name, errors)
                reports = re.findall("dropped (.*) that no shard had confirmed", errors)
                assert reports == ["1000 items and 1 priority update"], (name, errors)


@pytest.fixture(scope="module")
def server():
    with rm.serve(tables(["replay"])) as server:
        yield server


@pytest.fixture
def stuck(server):
    """A buffer whose shard has stopped, and the ids of an item there."""
    buffer = server.connect()
    buffer.add({"x": 0})
    ids = buffer.sample(1).ids
    with frozen(*server.pids):
        yield buffer, ids


def test_a_close_that_times_out_says_how_many_items_it_drops(stuck):
    buffer, _ = stuck
    buffer.extend({"x": np.arange(30)})
    buffer.writer().extend({"x": np.arange(12)})
    with pytest.raises(rm.Timeout, match="dropped 42 items that no shard had confirmed"):
        buffer.close(timeout=0.1)


def test_a_close_that_drops_only_priority_updates_warns(stuck):
    buffer, ids = stuck
    buffer.update_priorities(ids.repeat(5), np.ones(5))
    with pytest.warns(rm.DataWarning, match="dropped 5 priority updates") as caught:
        buffer.close(timeout=0.1)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("is_during_close", [False, True])
def test_ctrl_c_ends_a_with_promptly_and_reports_the_loss(stuck, is_during_close):
    buffer, _ = stuck
    before, started = signal.signal(signal.SIGINT, signal.default_int_handler), time.monotonic()
    timer = threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT))
    try:
        with (
            pytest.warns(rm.DataWarning, match="dropped 3 items"),
            pytest.raises(KeyboardInterrupt),
            buffer,
        ):
            buffer.extend({"x": np.arange(3)})
            timer.start()
            time.sleep(0 if is_during_close else 30)
    finally:
        signal.signal(signal.SIGINT, before)
    assert time.monotonic() - started < 3


def test_an_iterator_that_outlives_the_programs_own_server_says_nothing():
    program = """
    import numpy as np, replaymesh as rm
    server = rm.serve(rm.Table(capacity=100))
    buffer = server.connect()
    buffer.extend({"x": np.arange(100)})
    batches = buffer.batches(4, prefetch=4)
    next(batches)
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    learner = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (learner.returncode, learner.stderr) == (0, "")


def test_a_bad_timeout_leaves_the_buffer_open(new_buffer, topic):
    buffer = new_buffer(capacity=10)
    buffer.add({"x": 1})
    subscription = buffer.subscribe(topic)
    with pytest.raises(rm.InvalidInput):
        buffer.close(timeout=-1)
    assert len(buffer) == 1 and subscription.latest is None


def test_the_exit_of_a_forked_child_does_not_send_what_its_parent_holds():
    program = """
    b = connect()
    b.add({"x": -1})
    b.flush()
    b.extend({"x": np.arange(5)})
    if os.fork():
        os.wait()
    """
    with rm.serve(tables(["replay"])) as server, server.connect() as buffer:
        errors = start(server, "replay", program).communicate(timeout=60)[1]
        assert "dropped" not in errors
        assert collections.Counter(column(buffer, "x")) == dict.fromkeys(range(-1, 5), 1)
