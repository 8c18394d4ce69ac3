"""The collector with `replaymesh worker` processes that it did not start, as in pods."""

import concurrent.futures
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import replaymesh as rm
from replaymesh.collect import Collector, queue_table
from tests.cli.command import refusal_of
from tests.collect.probe import by_worker

pytestmark = pytest.mark.load

COMMAND = [Path(sys.executable).with_name("replaymesh"), "worker", "probe:factory"]


@pytest.fixture(scope="module")
def server():
    with rm.serve([rm.Table(capacity=1000), queue_table()], shards=2, token="secret") as server:
        yield server


@pytest.fixture
def queue(server):
    with rm.connect(server.address, table="collector", token="secret") as queue:
        yield queue


@pytest.fixture
def start_workers(server):
    started = {}

    def start(count):
        options = {"cwd": Path(__file__).parent, "env": {**os.environ, **server.environment}}
        new = [subprocess.Popen(COMMAND, stdout=subprocess.PIPE, **options) for _ in range(count)]
        started.update({process.pid: process for process in new})
        assert all(b"waiting for orders" in process.stdout.readline() for process in new)
        return started

    yield start
    for process in started.values():
        process.kill()
        process.communicate()


def test_work_is_handed_on_and_handed_back(queue, start_workers, tmp_path):
    processes, replay = start_workers(2), queue.table("replay")
    collector = Collector(queue=queue, workers=2, max_episode_steps=9, buffer=replay, patience=1.5)
    collector.set_task({"length": 3})
    survivor, frozen = by_worker(collector.collect_episodes(1, store=False), "pid")
    assert {survivor, frozen} == set(processes)

    # Like a node that is cut off: no goodbye and no closed connection.
    freezing = {"value": 2, "signal_once": (str(tmp_path / "froze"), "SIGSTOP")}
    collector.set_parameters_each([{"value": 1}, freezing])
    episodes = collector.collect_episodes(2)
    assert by_worker(episodes, "pid") == [survivor, survivor]
    assert by_worker(episodes, "action") == [1, 2]
    assert by_worker(episodes, "seed") == [0, 3]
    assert episodes.lengths.tolist() == [3] * 4

    processes[frozen].send_signal(signal.SIGCONT)
    deadline = time.monotonic() + 20
    while by_worker(collector.collect_episodes(1, store=False), "pid") != [survivor, frozen]:
        assert time.monotonic() < deadline
    assert sum(len(batch.ids) for batch in replay.scan(100)) == 12


def test_a_worker_that_is_told_to_stop_is_not_waited_for(queue, start_workers, tmp_path):
    processes = start_workers(2)
    collector = Collector(queue=queue, workers=1, max_episode_steps=9, patience=60)
    collector.set_task({"length": 3})
    collector.set_parameters({"value": 1, "signal_once": (str(tmp_path / "left"), "SIGTERM")})
    episodes = collector.collect_episodes(1, timeout=20)
    left = int((tmp_path / "left").read_text())
    assert processes[left].wait(10) == 0
    assert set(episodes["pid"]) == set(processes) - {left}

    # The process outlives its collector. A newer one starts afresh, and the older is told.
    newer = Collector(queue=queue, workers=1, max_episode_steps=2, seed=40, patience=1)
    newer.set_task({"length": 1, "step_seconds": 1.5})  # Slow is not the same as silent.
    episodes = newer.collect_episodes(1, timeout=20)
    assert (episodes["seed"].tolist(), episodes["action"].tolist()) == ([40], [0])
    with pytest.raises(rm.Closed, match="a newer collector"):
        collector.collect_episodes(1)


def test_a_collection_survives_shards_that_forget_everything(server, queue, start_workers):
    start_workers(1)
    collector = Collector(queue=queue, workers=1, max_episode_steps=9, patience=1)
    collector.set_parameters({"value": 6})
    collector.collect_episodes(1)
    collector.set_task({"length": 5, "step_seconds": 0.05})
    with concurrent.futures.ThreadPoolExecutor() as threads:
        collecting = threads.submit(collector.collect_episodes, 1, timeout=60)
        time.sleep(0.1)
        for pid in server.pids:
            os.kill(pid, signal.SIGKILL)
        assert collecting.result()["action"].tolist() == [6] * 5


def test_waiting_for_workers_says_so_and_ends_on_close(queue):
    collector = Collector(queue=queue, workers=2, max_episode_steps=9)
    with pytest.raises(rm.Timeout, match=r"workers \[0, 1\] have no process.*replaymesh worker"):
        collector.collect_steps(1, timeout=0.1)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        waiting = threads.submit(collector.collect_steps, 1)
        time.sleep(0.2)
        collector.close()
        assert isinstance(waiting.exception(timeout=2), rm.Closed)


def test_a_table_that_is_no_queue_is_refused(server, queue):
    with pytest.raises(rm.InvalidInput, match="not a collector's queue"):
        Collector(queue=queue.table("replay"), workers=1, max_episode_steps=9)

    for arguments, cause in [
        (["tests.collect.probe:factory", "--queue", "replay"], "not a collector's queue"),
        (["tests.collect.probe:factory", "--queue", "other"], "no table 'other'"),
        (["absent:factory"], "No module named 'absent'"),
    ]:
        assert cause in refusal_of("worker", *arguments, **server.environment)
