"""The collector with worker processes on this machine."""

import concurrent.futures
import multiprocessing
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

import replaymesh as rm
from replaymesh.collect import Collector, WorkerError
from tests.collect import grid, probe
from tests.collect.probe import by_worker


@pytest.fixture(scope="module")
def shared():
    options = {"workers": 2, "max_episode_steps": 12, "seed": 10, "info_keys": ["goal"]}
    with Collector(probe.factory, **options) as collector:
        yield collector


@pytest.fixture
def collector(shared):
    shared.set_parameters({"value": 0})
    shared.set_task({})
    return shared


@pytest.mark.parametrize(("workers", "count"), [(1, 167), (4, 168)])
def test_the_grid_is_walked_as_a_plain_loop_walks_it(workers, count):
    buffer = rm.Buffer(capacity=1000, item="episode")
    options = {"workers": workers, "max_episode_steps": 16, "buffer": buffer}
    before = set(psutil.Process().children(recursive=True))
    with Collector("tests.collect.grid:factory", **options) as collector:
        collector.start()
        collector.set_parameters(grid.POLICY)
        episodes = collector.collect_steps(1000)
        grid.assert_walked_to_the_goal(episodes, count)
        assert sorted(set(episodes.workers)) == list(range(workers))

        (stored,) = buffer.scan(1000)
        assert stored.lengths.tolist() == episodes.lengths.tolist()
        np.testing.assert_equal(stored.data, episodes.data)

        collector.set_parameters([0] * 16)  # Into the wall, until the episode is cut.
        cut = collector.collect_episodes(2, store=False)
        assert cut.lengths.tolist() == [16] * 2 * workers
        assert all(episode["truncated"].tolist() == [False] * 15 + [True] for episode in cut)
        assert not cut["terminated"].any()
        assert len(buffer) == count
    left = set(psutil.Process().children(recursive=True)) - before
    assert [p for p in left if "resource_tracker" not in " ".join(p.cmdline())] == []

    env, policy = grid.factory(0)
    policy.set_parameters(grid.POLICY)
    (obs, _), ended, visited = env.reset(), False, []
    while not ended:
        obs, _, ended, _, _ = env.step(policy.act(obs))
        visited.append(obs)
    assert all(episode["next_obs"].tolist() == visited for episode in episodes)


def test_closing_unused_or_twice_is_harmless():
    before = multiprocessing.active_children()
    collector = Collector(grid.factory, workers=2, max_episode_steps=16)
    collector.close()
    collector.close()
    assert multiprocessing.active_children() == before
    with pytest.raises(rm.Closed):
        collector.collect_steps(1)


def test_parameters_and_tasks_go_to_all_or_to_each(collector):
    value = np.array(7)
    version = collector.set_parameters({"value": value})
    value += 1
    collector.set_task({"goal": 3})
    episodes = collector.collect_episodes(3)
    assert (episodes.version, episodes.workers.tolist()) == (version, [0, 0, 0, 1, 1, 1])
    assert by_worker(episodes, "action") == [7, 7]
    assert set(episodes["info"]["goal"]) == {3}

    assert collector.set_parameters_each([{"value": 1}, {"value": 2}]) == version + 1
    collector.set_task_each([{"length": 2}, {"length": 5}])
    for wrong in ([{}], [{}] * 3, {"a": 1, "b": 2}, "ab", [{}, print]):
        with pytest.raises(rm.InvalidInput):
            collector.set_parameters_each(wrong)
        with pytest.raises(rm.InvalidInput):
            collector.set_task_each(wrong)
    episodes = collector.collect_episodes(2)
    assert (episodes.version, episodes.lengths.tolist()) == (version + 1, [2, 2, 5, 5])
    assert by_worker(episodes, "action") == [1, 2]
    assert episodes.returns.tolist() == [1, 1, 2.5, 2.5]


def test_parameters_set_during_a_collection_wait_for_the_next(collector):
    collector.set_task({"length": 5, "step_seconds": 0.002})
    with concurrent.futures.ThreadPoolExecutor() as threads:
        first = collector.set_parameters({"value": 100}, version=100)
        collections = threads.submit(lambda: [collector.collect_episodes(2) for _ in range(8)])
        version = first
        while not collections.done():
            version = collector.set_parameters({"value": version + 1})
            time.sleep(0.003)
    assert all(set(episodes["action"]) == {episodes.version} for episodes in collections.result())
    assert collections.result()[-1].version > first


def test_short_episodes_are_not_favoured(collector):
    """Half are long. A collector that stopped at the first to finish would give a quarter."""
    collector.set_task({"step_seconds": 0.0005})
    lengths = np.concatenate([collector.collect_steps(2).lengths for _ in range(120)])
    assert len(lengths) == 240
    assert 0.38 < np.mean(lengths == 9) < 0.62


def test_large_nested_and_reused_observations_come_back_whole(collector):
    collector.set_task({"length": 6, "frame_size": 200_000})
    episodes = collector.collect_episodes(1)
    for episode in episodes:
        assert (episode["obs"]["frame"] == np.arange(6)[:, None]).all()
        assert episode["next_obs"]["pair"][1].tolist() == [f"{n} left" for n in range(5, -1, -1)]
        assert episode["t"].tolist() == [1, 2, 3, 4, 5, 6]
    assert episodes.last_obs["frame"].shape == (2, 200_000)
    assert (episodes.last_obs["frame"] == 6).all()


@pytest.mark.parametrize("how", ["raise", "quit"])
def test_a_policys_exception_reaches_the_caller_with_its_traceback(collector, how):
    collector.set_parameters_each([{"value": 0}, {how: "no such layer"}])
    with pytest.raises(WorkerError, match=r"(?s)worker 1 .*probe.py.* in act.*no such layer"):
        collector.collect_episodes(1)
    collector.set_parameters({"value": 4})
    assert by_worker(collector.collect_episodes(1), "action") == [4, 4]


def test_a_timeout_says_who_is_late_and_its_episodes_never_turn_up(collector):
    collector.collect_episodes(1)
    collector.set_task_each([{"length": 1}, {"length": 12, "step_seconds": 0.3}])
    with pytest.raises(rm.Timeout, match=r"1\] have not finished"):
        collector.collect_episodes(1, timeout=0.3)
    collector.set_task({"length": 2})
    assert collector.collect_episodes(1).lengths.tolist() == [2, 2]


def test_workers_are_seeded_and_a_killed_one_is_replaced(tmp_path):
    buffer = rm.Buffer(capacity=100, fields={"policy_version": {"dtype": "int64"}})
    options = {"workers": 2, "max_episode_steps": 12, "seed": 10, "buffer": buffer}
    with Collector(probe.factory, **options) as collector:
        collector.set_task({"length": 3})
        first = collector.collect_episodes(1, store=False)
        assert by_worker(first, "seed") == [10, 11]
        for seed, episode in zip([10, 11], first, strict=True):
            assert episode["obs"]["pair"][0][0] == np.float32(np.random.default_rng(seed).random())
            assert episode["draw"][0] == np.float32(np.random.RandomState(seed).random())

        dying = {"value": 2, "signal_once": (str(tmp_path / "died"), "SIGKILL")}
        collector.set_parameters_each([{"value": 1}, dying], version=5)
        second = collector.collect_episodes(2)
    assert int((tmp_path / "died").read_text()) == by_worker(first, "pid")[1]
    assert second.lengths.tolist() == [3] * 4
    assert by_worker(second, "action") == [1, 2]
    assert by_worker(second, "seed") == [10, 13]
    (stored,) = buffer.scan(100)
    assert stored["policy_version"].tolist() == [5] * 12


def test_a_policy_that_always_kills_its_process_is_reported():
    with Collector(probe.factory, workers=1, max_episode_steps=5) as collector:
        collector.set_parameters({"exit": 17})
        with pytest.raises(WorkerError, match=r"lost 3 times.*code 17"):
            collector.collect_steps(1)


def test_workers_end_when_their_caller_is_killed():
    script = (
        "from replaymesh.collect import Collector\n"
        "collector = Collector('tests.collect.probe:factory', workers=1, max_episode_steps=5)\n"
        "print(collector.collect_steps(1)['pid'][0], flush=True)\n"
        "input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as caller:
        worker = psutil.Process(int(caller.stdout.readline()))
        caller.kill()
    deadline = time.monotonic() + 10
    while not has_ended(worker):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"workers": 0}, "workers"),
        ({"workers": 2.5}, "workers"),
        ({"max_episode_steps": 0}, "max_episode_steps"),
        ({"seed": -1}, "seed"),
        ({"patience": float("nan")}, "patience"),
        ({"info_keys": "goal"}, "info_keys"),
        ({"factory": None}, "either a factory"),
        ({"factory": lambda seed: None}, "top-level function"),
        ({"factory": "tests.collect.grid"}, "module:function"),
        ({"factory": "tests.collect.grid:missing"}, "no attribute 'missing'"),
    ],
)
def test_bad_arguments_are_refused_by_name(options, cause):
    with pytest.raises(rm.InvalidInput, match=cause):
        Collector(**{"factory": grid.factory, "workers": 1, "max_episode_steps": 5, **options})
