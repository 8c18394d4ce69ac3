"""The threads that decode JPEG frames, and programs that fork, end or lack the codec."""

import os
import subprocess
import sys
import textwrap
import threading
import time
import types

import gymnasium as gym
import numpy as np
import pytest
import simplejpeg

import replaymesh as rm
from replaymesh.collect import Collector
from replaymesh.integrations.gymnasium import RecordVectorSteps
from tests.contract.helpers import assert_same_array, eventually, only_batch
from tests.contract.images import all_after_jpeg, frames

TABLE = {"capacity": 999, "fields": {"obs": {"compress": "jpeg"}}}
IMAGES = frames(200, (64, 64, 3))
#: Leaves the helpers busy with a batch that was drawn ahead.
LEARNER = """
    import atexit, os, signal, sys, threading
    import numpy as np, replaymesh as rm
    buffer = rm.Buffer(capacity=999, fields={"obs": {"compress": "jpeg"}})
    images = np.random.default_rng(0).integers(0, 256, (300, 3, 64, 64), np.uint8)
    buffer.extend({"x": np.arange(300), "obs": images})
    wanted = next(buffer.scan())["obs"]

    def check(batch):
        assert (batch["obs"] == wanted[batch["x"]]).all()

    batches = buffer.batches(600, prefetch=2)
    next(batches)
"""


@pytest.fixture
def decoders(monkeypatch):
    """The thread of each decoded frame. Decoding is slowed, so that every thread gets a turn."""
    threads, real = [], simplejpeg.decode_jpeg

    def decode(*arguments, **keywords):
        time.sleep(0.001)
        threads.append(threading.current_thread())
        return real(*arguments, **keywords)

    eventually(lambda: not any("decode" in each.name for each in threading.enumerate()))
    monkeypatch.setattr(simplejpeg, "decode_jpeg", decode)
    return threads


def run(*parts, **variables):
    program = "\n".join(map(textwrap.dedent, parts))
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", program]
    ended = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    assert (ended.returncode, ended.stderr) == (0, "")
    return ended.stdout


@pytest.mark.parametrize("count", [1, 3])
def test_the_variable_sets_the_number_of_threads(count, decoders, monkeypatch):
    monkeypatch.setenv("REPLAYMESH_DECODE_THREADS", str(count))
    buffer = rm.Buffer(**TABLE)
    buffer.extend({"obs": IMAGES})
    batch = only_batch(buffer)
    assert len(set(decoders)) == count and threading.current_thread() in decoders
    assert_same_array(batch["obs"], all_after_jpeg(IMAGES))


@pytest.mark.parametrize("text", ["0", "-1", "two", "2.5", "257"])
def test_a_bad_number_of_threads_is_refused(text, monkeypatch):
    monkeypatch.setenv("REPLAYMESH_DECODE_THREADS", text)
    with pytest.raises(rm.InvalidInput, match="REPLAYMESH_DECODE_THREADS must be a whole number"):
        rm.Buffer(**TABLE)


def test_the_next_batch_is_decoded_while_the_learner_works(decoders):
    buffer = rm.Buffer(sampler="fifo", **TABLE)
    buffer.extend({"obs": IMAGES[:100]})
    batches = buffer.batches(100, prefetch=2)
    next(batches)
    eventually(lambda: len(decoders) == 200)
    assert_same_array(next(batches)["obs"], all_after_jpeg(IMAGES[:100]))


def test_a_batch_is_whole_if_no_thread_can_be_started(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    buffer = rm.Buffer(**TABLE)
    buffer.extend({"obs": IMAGES})
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert_same_array(only_batch(buffer)["obs"], all_after_jpeg(IMAGES))


@pytest.mark.parametrize("method", ["start", "is_alive"])
def test_a_signal_handler_does_not_run_inside_the_starting_of_helpers(method):
    program = f"""
        real, inside = threading.Thread.{method}, []

        def signalled(thread):
            threading.Thread.{method} = real
            inside.append(True)
            signal.raise_signal(signal.SIGALRM)
            inside.clear()
            return real(thread)

        for thread in set(threading.enumerate()) - {{threading.main_thread()}}:
            thread.join()
        signal.signal(signal.SIGALRM, lambda *_: print(inside))
        threading.Thread.{method} = signalled
        check(buffer.sample(600))
    """
    assert run(LEARNER, program, REPLAYMESH_DECODE_THREADS="4") == "[]\n"


def test_fork_interrupts_and_exit_while_helpers_are_at_work():
    program = """
        for _ in range(5):
            next(batches)
            if (child := os.fork()) == 0:
                check(buffer.sample(600))
                sys.exit(0)
            assert os.waitpid(child, 0)[1] == 0
            check(next(batches))

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for number in range(40):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.0002 * (1 + number))
                for _ in range(1000):
                    buffer.sample(600)
                sys.exit("the interrupt was lost")
            except KeyboardInterrupt:
                check(buffer.sample(40))

        atexit.register(lambda: (check(next(batches)), print("checked at exit")))
        next(batches)
    """
    assert run(LEARNER, program, REPLAYMESH_DECODE_THREADS="4") == "checked at exit\n"


def test_only_those_who_touch_frames_need_the_codec(tmp_path, monkeypatch):
    (tmp_path / "simplejpeg.py").write_text("raise ModuleNotFoundError('simplejpeg')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    program = f"""
        import numpy as np, replaymesh as rm
        with rm.connect() as buffer:
            assert buffer.sample(2, fields=["x"])["x"].tolist() == [0, 1]
            buffer.save({str(tmp_path / "saved")!r})
            step = {{"x": 0, "obs": np.zeros((64, 64, 3), np.uint8)}}
            for touch in (lambda: buffer.add(step), lambda: buffer.sample(50)):
                try:
                    touch()
                except rm.Error as error:
                    print(error)
    """
    table = rm.Table(sampler="fifo", max_times_sampled=1, **TABLE)
    with rm.serve([table]) as server, server.connect() as buffer:
        buffer.extend({"x": np.arange(60), "obs": IMAGES[:60]})
        buffer.flush()
        assert run(program, **server.environment).count("pip install 'replaymesh[jpeg]'") == 2
        # The batch that could not be decoded has gone back to the table, as it was.
        batch = buffer.sample(58)
        assert sorted(batch["x"]) == list(range(2, 60))
        assert_same_array(batch["obs"], all_after_jpeg(IMAGES[batch["x"]]))


class Camera(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (64, 64, 3), np.uint8)
    action_space = gym.spaces.Discrete(2)
    shown = -1

    def reset(self, *, seed=None, options=None):
        self.shown += 1
        return IMAGES[self.shown], {}

    def step(self, action):
        self.shown += 1
        return IMAGES[self.shown], float(self.shown), self.shown % 5 == 4, False, {}


def test_recorded_environments_have_their_frames_as_jpeg():
    buffer = rm.Buffer(**TABLE)
    envs = RecordVectorSteps(gym.vector.SyncVectorEnv([Camera] * 2), buffer)
    envs.reset()
    for _ in range(14):
        envs.step(np.zeros(2, int))
    envs.close()
    batch = only_batch(buffer)
    shown = batch["reward"].astype(int)
    assert len(batch) == 24
    assert_same_array(batch["obs"], all_after_jpeg(IMAGES[shown - 1]))
    assert_same_array(batch["next_obs"], all_after_jpeg(IMAGES[shown]))


def camera_worker(seed):
    return Camera(), types.SimpleNamespace(act=lambda obs: 0, set_parameters=lambda _: None)


def test_a_collector_returns_exact_frames_and_stores_them_as_jpeg():
    buffer = rm.Buffer(**TABLE)
    with Collector(camera_worker, workers=1, max_episode_steps=9, buffer=buffer) as collector:
        episodes = collector.collect_steps(12)
    shown = episodes["reward"].astype(int)
    assert_same_array(episodes["obs"], IMAGES[shown - 1])
    assert_same_array(only_batch(buffer)["next_obs"], all_after_jpeg(IMAGES[shown]))
