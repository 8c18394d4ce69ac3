"""Ctrl-C or a signal handler, at any moment of a loop, leaves the buffer whole and usable."""

import contextlib
import itertools
import os
import pickle
import random
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import replaymesh as rm
from replaymesh.session.leases import Leases
from replaymesh.session.sampler import Sampler
from tests.contract.children import in_process
from tests.contract.helpers import column, in_thread, still_waiting
from tests.failures.support import frozen


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    """A program that is started in the background inherits an ignored SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_interrupted_loops_store_every_step_once(new_buffer):
    buffer = new_buffer(capacity=1_000_000)
    buffer.add({"number": 0})
    delays, number, certain = random.Random(0), 0, [0]
    for _ in range(100):
        timer = threading.Timer(delays.uniform(0.001, 0.005), os.kill, (os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            while True:
                number += 1
                buffer.add({"number": number})
                certain.append(number)
                batch = buffer.sample(4, timeout=20)
                buffer.update_priorities(batch.ids, np.ones(4))
        timer.join()

    buffer.flush(timeout=20)
    stored = np.concatenate([batch["number"] for batch in buffer.scan()]).tolist()
    assert len(stored) == len(set(stored))
    assert set(certain) <= set(stored)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


class Interruption(Exception):
    pass


@contextlib.contextmanager
def fast_timer(handler):
    """SIGPROF comes each millisecond of CPU time, and runs `handler` once for each `arm()`."""
    is_armed = False

    def handle(*_):
        nonlocal is_armed
        if is_armed:
            is_armed = False
            handler()

    def arm():
        nonlocal is_armed
        is_armed = True

    before = signal.signal(signal.SIGPROF, handle)
    signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
    try:
        yield arm
    finally:
        is_armed = False
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)


@pytest.mark.parametrize("raises", [False, True], ids=["returns", "raises"])
def test_a_handler_may_use_the_buffer_at_any_moment_of_a_loop(any_buffer, tmp_path, raises):
    buffer = any_buffer(capacity=1_000_000)
    buffer.add({"number": 0})
    numbers, certain, runs = itertools.count(1), [0], []

    def add():
        buffer.add({"number": (number := next(numbers))})
        certain.append(number)

    def save():
        buffer.save(tmp_path / "archive", timeout=20)
        with rm.Buffer(capacity=1_000_000) as copy:
            copy.load(tmp_path / "archive")
            assert len(copy) >= len(certain)

    uses = [add, lambda: buffer.flush(20), lambda: buffer.sample(4, timeout=20), buffer.stats] * 5
    uses += [save, lambda: pickle.dumps(buffer)]

    def handler():
        uses[len(runs) % len(uses)]()
        runs.append(1)
        if raises:
            raise Interruption

    with fast_timer(handler) as arm:
        while len(runs) < 5 * len(uses):
            with contextlib.suppress(Interruption):
                runs_before = len(runs)
                arm()
                while len(runs) == runs_before:
                    add()
                    batch = buffer.sample(4, timeout=20)
                    buffer.update_priorities(batch.ids, np.ones(4))

    stored = column(buffer, "number")
    assert len(stored) == len(set(stored))
    assert set(certain) <= set(stored)


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("moment", ["commit", "decoding"])
def test_a_draw_that_a_handler_ends_uses_up_nothing(
    any_buffer, tmp_path, monkeypatch, prefetch, moment
):
    buffer = any_buffer(capacity=100, sampler="fifo", max_times_sampled=1)
    buffer.extend({"number": np.arange(40)})
    buffer.flush()
    owner, name = (Leases, "_post") if moment == "commit" else (Sampler, "finish")
    method = getattr(owner, name)

    def with_signal(*arguments):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGUSR1)
        return method(*arguments)

    def handler(*_):
        if moment == "commit":
            buffer.save(tmp_path / "in handler")
        raise Interruption

    monkeypatch.setattr(owner, name, with_signal)
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(Interruption):
            next(buffer.batches(8, prefetch=prefetch))
    finally:
        signal.signal(signal.SIGUSR1, before)

    buffer.save(tmp_path / "afterwards")
    for archive in tmp_path.iterdir():
        with rm.Buffer(capacity=100) as copy:
            copy.load(archive)
            assert sorted(column(copy, "number")) == list(range(40)), archive.name
    assert sorted(buffer.sample(40, timeout=30)["number"]) == list(range(40))
    assert buffer.stats().sampled == 40


def test_a_queue_keeps_its_order_after_a_draw_that_ended_in_an_exception(new_buffer, monkeypatch):
    buffer = new_buffer(capacity=100, sampler="fifo", max_times_sampled=1)
    buffer.extend({"number": np.arange(20)})
    monkeypatch.setattr(Sampler, "finish", lambda *_: signal.raise_signal(signal.SIGINT))
    for size in (8, 3):
        with pytest.raises(KeyboardInterrupt):
            buffer.sample(size)
    monkeypatch.undo()
    assert [n for _ in range(4) for n in buffer.sample(5)["number"]] == list(range(20))


def signal_soon(number):
    threading.Timer(0.05, os.kill, (os.getpid(), number)).start()


@pytest.fixture
def on_sigusr1():
    before = signal.getsignal(signal.SIGUSR1)
    yield lambda action: signal.signal(signal.SIGUSR1, lambda *_: action())
    signal.signal(signal.SIGUSR1, before)


def test_a_handler_runs_during_a_wait_and_can_end_it(new_buffer, on_sigusr1):
    buffer = new_buffer(capacity=10)
    on_sigusr1(lambda: (buffer.add({"x": 5}), buffer.flush(20)))
    signal_soon(signal.SIGUSR1)
    assert buffer.sample(1, timeout=20)["x"] == [5]

    on_sigusr1(buffer.close)
    signal_soon(signal.SIGUSR1)
    with pytest.raises(rm.Closed):
        buffer.fetch("nothing", timeout=20)


def test_a_handler_may_publish_the_topic_that_is_being_published(on_sigusr1):
    with rm.serve([rm.Table(capacity=10)]) as server, server.connect() as buffer:
        versions = [buffer.publish("policy", 0)]

        def publish():
            os.kill(server.pids[0], signal.SIGCONT)
            versions.append(buffer.publish("policy", 1, timeout=10))

        on_sigusr1(publish)
        with frozen(*server.pids):
            signal_soon(signal.SIGUSR1)
            versions.append(buffer.publish("policy", 2))
        assert sorted(versions) == [1, 2, 3]
        assert buffer.fetch("policy").version == 3


def test_an_exception_of_one_handler_does_not_swallow_another_signal(on_sigusr1):
    buffer, ran = rm.Buffer(capacity=10), []
    on_sigusr1(lambda: ran.append(1))
    with pytest.raises(KeyboardInterrupt), buffer._session.lock:
        signal.raise_signal(signal.SIGUSR1)
        signal.raise_signal(signal.SIGINT)
        ran.append(0)
    assert ran == [0, 1]


CHECKPOINTING = """
import signal, sys, threading, replaymesh as rm
path, *place = sys.argv[1:]
def checkpoint(*_):
    buffer.save(path, timeout=20)
    print(added)
    sys.exit(0)
signal.signal(signal.SIGTERM, checkpoint)
made = []
maker = threading.Thread(
    target=lambda: made.append(rm.connect(*place) if place else rm.Buffer(capacity=10**6))
)
maker.start(), maker.join()
with made[0] as buffer:
    for added in range(10**6):
        buffer.add({"x": added})
        buffer.sample(4)
        if added == 50:
            print(flush=True)
"""


def test_a_sigterm_handler_from_before_the_buffer_saves_and_exits(any_buffer, tmp_path):
    buffer = any_buffer(capacity=10**6)
    place = [buffer.address, buffer.settings.name] if buffer.address else []
    command = [sys.executable, "-c", CHECKPOINTING, tmp_path / "archive", *place]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as job:
        job.stdout.readline()
        job.terminate()
        added, errors = job.communicate(timeout=60)
    assert (job.returncode, errors) == (0, b"")
    buffer.load(tmp_path / "archive")
    stored = sorted(column(buffer, "x"))
    assert stored in (list(range(int(added))), list(range(int(added) + 1)))


UNSURPRISED = """
import asyncio, faulthandler, signal, sys, replaymesh as rm
ran = []
def early(number, frame):
    ran.append((number, frame.f_code.co_name))
def late(*_):
    pass
signal.signal(signal.SIGUSR1, early)
faulthandler.register(signal.SIGUSR1, chain=True)
buffer = rm.Buffer(capacity=10)

assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
assert signal.getsignal(signal.SIGUSR1) is early
signal.raise_signal(signal.SIGUSR1)
assert ran == [(signal.SIGUSR1, "<module>")]
assert signal.signal(signal.SIGUSR1, late) is early
assert signal.signal(signal.SIGUSR1, signal.SIG_IGN) is late
assert signal.getsignal(signal.SIGUSR1) is signal.SIG_IGN

async def main():
    arrived = asyncio.Queue()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, arrived.put_nowait, 1)
    with buffer._session.lock:
        signal.raise_signal(signal.SIGTERM)
    await asyncio.sleep(0.05)
    assert arrived.qsize() == 1
    signal.raise_signal(signal.SIGINT)
    try:
        await asyncio.sleep(20)
    except asyncio.CancelledError:
        print("cancelled")
asyncio.run(main())
"""


def test_the_program_sees_its_own_handlers_and_asyncio_and_faulthandler_keep_theirs():
    ended = subprocess.run([sys.executable, "-c", UNSURPRISED], capture_output=True, timeout=60)
    assert (ended.returncode, ended.stdout) == (0, b"cancelled\n"), ended.stderr
    assert b"most recent call first" in ended.stderr


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_handlers_run_in_a_child_that_was_forked_while_a_thread_waited(new_buffer, on_sigusr1):
    buffer, ran = new_buffer(capacity=10), []
    on_sigusr1(lambda: ran.append(1))
    waiting = in_thread(buffer.sample, 1)
    assert still_waiting(waiting)
    assert in_process("fork", lambda: signal.raise_signal(signal.SIGUSR1) or ran)() == [1]
    buffer.add({"x": 1})
    assert len(waiting.result(30)) == 1
