"""The collector, with environments that do not follow Gymnasium to the letter."""

import numpy as np
import pytest

import replaymesh as rm
from replaymesh.collect import Collector, WorkerError
from tests.integrations import odd_worker

pytestmark = pytest.mark.filterwarnings("error::replaymesh.DataWarning")
BEFORE, AFTER = [0, 1, 0, 1, 2], [1, 2, 1, 2, 3]


@pytest.fixture(scope="module")
def queue():
    """One worker process for all collectors here."""
    with Collector(odd_worker.factory, workers=1, max_episode_steps=9) as collector:
        yield collector._queue


def collect(queue, *tasks, **options):
    """Two episodes for each task. Returns the last task's."""
    with Collector(queue=queue, workers=1, max_episode_steps=9, **options) as collector:
        for task in tasks:
            collector.set_task(task)
            episodes = collector.collect_episodes(2, timeout=60)
    return episodes


def only_batch(buffer):
    (batch,) = buffer.scan()
    return batch


def test_tensors_are_collected(queue, new_buffer):
    buffer = new_buffer(capacity=100, n_step=3, gamma=1)
    episodes = collect(queue, "tensors", buffer=buffer)
    assert episodes["next_obs"].tolist() == [[t, 0.5] for t in AFTER]
    assert episodes["terminated"].tolist() == [False, True, False, False, True]
    assert only_batch(buffer)["reward"].tolist() == [3, 2, 6, 5, 3]


def test_records_keep_their_names(queue, new_buffer):
    buffer = new_buffer(capacity=100)
    for steps in (collect(queue, "records", buffer=buffer), only_batch(buffer)):
        assert (-steps["obs"]["pose"].y).tolist() == BEFORE
        assert steps["next_obs"]["by_id"][7].tolist() == AFTER


def test_an_environment_that_resets_itself_keeps_its_last_step(queue):
    episodes = collect(queue, "restarts", info_keys=["cost"])
    assert (episodes["next_obs"].tolist(), episodes.last_obs.tolist()) == (AFTER, [2, 3])
    assert episodes["info"]["cost"].tolist() == [0, 0, 0, 0, 0.5]


def test_entries_of_info_that_come_and_go(queue, new_buffer):
    buffer = new_buffer(capacity=100)
    quiet = collect(queue, "plain", "quiet", buffer=buffer, info_keys=["cost", "goal", "time"])
    assert quiet["info"]["goal"]["at"].tolist() == [[0, 0]] * 5
    info = only_batch(buffer)["info"]
    assert info["cost"].tolist() == [0, 0, 0, 0, 0.5] + [0] * 5
    assert info["goal"]["name"].tolist() == ["", "", "", "", "door"] + [""] * 5
    assert info["time"].tolist() == [1798212000 + t / 50 for t in AFTER] + [0] * 5


def test_a_key_that_has_not_come_yet_is_told_and_stored_later(queue, new_buffer):
    buffer = new_buffer(capacity=100)
    with pytest.warns(rm.DataWarning, match="key 'cost'") as told:
        collect(queue, "quiet", "quiet", "plain", buffer=buffer, info_keys=["cost"])
    assert len(told) == 1
    assert only_batch(buffer)["info"]["cost"].tolist() == [0] * 14 + [0.5]


def listed(ragged):
    return [row.tolist() for row in ragged]


@pytest.mark.parametrize("task", ["list", "tuple", "tuple by episode", "graph"])
def test_observations_of_varying_length_are_ragged(queue, new_buffer, task):
    buffer = new_buffer(capacity=100)
    episodes = collect(queue, task, buffer=buffer)
    for steps in (episodes, only_batch(buffer)):
        for name, times in (("obs", BEFORE), ("next_obs", AFTER)):
            found, expected = steps[name], [[t] * t for t in times]
            if task == "graph":
                assert listed(found.nodes) == [[[t, t]] * (t + 1) for t in times]
                found = found.edges
            elif task == "tuple by episode":
                found, expected = (
                    found["at"],
                    [[t] * n for t, n in zip(times, [2, 2, 3, 3, 3], strict=True)],
                )
            assert listed(found) == expected
    assert [episode["reward"].tolist() for episode in episodes] == [[1, 2], [1, 2, 3]]


def test_a_field_that_begins_to_vary_names_the_cure(queue):
    buffer = rm.Buffer(capacity=100)
    with pytest.raises(rm.InvalidInput, match=r"'obs' varies in length.*ragged: true"):
        collect(queue, "tensors", "list", buffer=buffer)
    assert len(buffer) == 5


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        ("old step", "got 4 values.*shimmy"),
        ("old reset", r"reset must return \(obs, info\)"),
        ("vector", "terminated must be one flag"),
        ("square", "'obs' is made of rows with the shapes.*only the first axis"),
        ("one of", r"'obs\.1' is one value in some steps"),
        ("keys", r"only some steps have 'obs\.key 0'"),
    ],
)
def test_what_cannot_be_collected_is_refused_by_name(queue, task, cause):
    buffer = rm.Buffer(capacity=100)
    with pytest.raises(WorkerError, match=f"InvalidInput: .*{cause}"):
        collect(queue, task, buffer=buffer)
    assert len(buffer) == 0


def test_steps_go_where_the_tables_roles_say(queue, new_buffer):
    roles = {"reward": "rew", "next": "*_next", "terminated": "end.now", "policy_version": "age"}
    buffer = new_buffer(capacity=100, n_step=3, gamma=1, roles=roles)
    assert collect(queue, "plain", buffer=buffer)["reward"].tolist() == AFTER
    batch = only_batch(buffer)
    assert batch["rew"].tolist() == [3, 2, 6, 5, 3]
    assert batch["obs_next"].tolist() == [2, 2, 3, 3, 3]
    assert batch["end"]["now"].all() and np.array_equal(batch["age"], [0] * 5)


def test_sequences_that_cross_episodes_also_cross_collections(queue, new_buffer):
    buffer = new_buffer(capacity=100, item="sequence", length=6, boundary="cross")
    collect(queue, "plain", "plain", buffer=buffer)
    windows = [(BEFORE * 2)[start : start + 6] for start in range(5)]
    assert sorted(only_batch(buffer)["obs"].tolist()) == sorted(windows)


def test_episodes_are_indexed_by_field(queue):
    episodes = collect(queue, "plain")
    assert "obs" in episodes and "observation" not in episodes
    with pytest.raises(KeyError, match=r"no field 0, only .*'obs'.*list\(episodes\)"):
        episodes[0]


def test_steps_that_wait_for_room_do_not_hide_an_interrupt(queue, monkeypatch):
    monkeypatch.setattr("replaymesh.session.writer.INTERRUPTED_CLOSE_SECONDS", 0)
    table = {"item": "sequence", "length": 2, "boundary": "cross", "max_times_sampled": 1}
    buffer = rm.Buffer(capacity=2, when_full="block", **table)
    collector = Collector(queue=queue, workers=1, max_episode_steps=9, buffer=buffer)
    collector.set_task("plain")
    steps = collector.collect_episodes(2, store=False, timeout=60).data
    with pytest.raises(rm.Timeout, match="is full"):
        collector._store(steps, buffer, timeout=0)
    with pytest.raises(KeyboardInterrupt), collector:
        raise KeyboardInterrupt
    assert sum(len(buffer.sample(1, timeout=60)) for _ in range(4)) == 4
