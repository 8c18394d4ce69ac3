"""`buffer.steps`: every stored step once, as written, and with its true place in its episode."""

import collections

import numpy as np
import pytest

import replaymesh as rm
from replaymesh.model.as_written import WrittenLayout
from replaymesh.protocol.outbox import Outbox
from replaymesh.session import step_scanner
from tests.contract.helpers import told
from tests.model.scenarios import Scenario
from tests.steps.support import History, episodes_of, rows_of

pytestmark = pytest.mark.filterwarnings("ignore::replaymesh.DataWarning")


def disturb(history):
    """Items leave by deletion or delivery. Some are drawn and then given back."""
    buffer, scenario = history.buffer, history.scenario
    ids = [each for batch in buffer.scan(fields=[]) for each in batch.ids]
    share = scenario.pick([0, 0.1, 0.7])
    buffer.delete([each for each in ids if scenario.chance(share)])
    if buffer.settings.max_times_sampled and len(buffer) > 8:
        batches = buffer.batches(1, prefetch=3, timeout=10)
        next(batches)
        batches.close()


@pytest.mark.parametrize(
    ("shards", "seeds"),
    [
        (0, range(15)),
        (3, range(100, 103)),
        pytest.param(0, range(15, 100), marks=pytest.mark.load),
        pytest.param(3, range(103, 130), marks=pytest.mark.load),
    ],
)
def test_random_tables_give_what_their_items_show(shards, seeds, buffer_on, tmp_path):
    checked = 0
    for seed in seeds:
        scenario = Scenario(seed, shards)
        history = History(scenario, buffer_on(shards, **scenario.settings))
        for _ in range(2):
            history.write(100)
            disturb(history)
            checked += history.check()
        history.buffer.save(tmp_path / "archive")
        history.buffer = buffer_on(0, **scenario.settings)
        history.buffer.load(tmp_path / "archive")
        history.check()
    assert checked > 50 * len(seeds)


@pytest.mark.load
@pytest.mark.parametrize("seed", range(200, 206))
def test_a_table_that_spills_gives_the_same(seed, buffer_on):
    scenario = Scenario(seed, 2)
    history = History(scenario, buffer_on(2, spill=True, **scenario.settings))
    history.write(150)
    disturb(history)
    history.check()


def write_counted(buffer, lengths, ghosts=False):
    """Each step holds its own episode and index, and a priority that scatters the evictions."""
    random = np.random.default_rng(0)
    with buffer.writer() as writer:
        for episode, length in enumerate(lengths):
            index = np.arange(length)
            jumps = np.cumsum(random.random(length) < 0.1) if ghosts else 0
            steps = {"at": np.stack([np.full(length, episode), index], 1)}
            steps |= {"obs": index + jumps, "next_obs": index + jumps + 1, "reward": index * 0.5}
            writer.extend(steps, random.random(length))
            writer.end_episode()


def assert_places_are_true(buffer):
    """Returns the number of steps."""
    batches = list(buffer.steps(5000, ["at"]))
    at = np.concatenate([batch["at"] for batch in batches])
    episodes = np.concatenate([batch.episodes for batch in batches])
    assert (np.concatenate([batch.indices for batch in batches]) == at[:, 1]).all()
    assert ((np.diff(episodes) == 0) == (np.diff(at[:, 0]) == 0)).all()
    assert len(np.unique(episodes)) == len(np.unique(at[:, 0]))
    assert len(np.unique(at, axis=0)) == len(at)
    return len(at)


@pytest.mark.parametrize("remover", ["fifo", "lifo", "uniform", "lowest"])
@pytest.mark.parametrize("settings", [{}, {"n_step": 3, "fields": {"obs": {"stack": 2}}}])
def test_places_stay_true_as_blocks_are_rebuilt(remover, settings, any_buffer):
    buffer = any_buffer(capacity=6000, remover=remover, **settings)
    write_counted(buffer, [9000, 3, 1, 700, *[25] * 200, 11_000], ghosts=True)
    assert assert_places_are_true(buffer) >= len(buffer) == 6000


@pytest.mark.load
def test_places_stay_true_through_resizes_and_a_restart(tmp_path):
    table = rm.Table(capacity=9000, item="sequence", length=8, stride=3, remover="lowest")
    with rm.serve([table], shards=2, directory=tmp_path) as server, server.connect() as buffer:
        write_counted(buffer, [15_000, *[40] * 300, 5000], ghosts=True)
        before = [(episode, index) for episode, index, _ in rows_of(buffer, fields=[])]
        assert assert_places_are_true(buffer) == len(before) > 20_000
        buffer.configure(capacity=20_000)
        server.scale(3)
        assert assert_places_are_true(buffer) == len(before)
    with rm.serve(
        [rm.Table(**vars(table) | {"capacity": 20_000})], 1, directory=tmp_path
    ) as server:
        buffer = server.connect()
        assert [(episode, index) for episode, index, _ in rows_of(buffer, fields=[])] == before
        buffer.close()


def test_an_archive_that_is_appended_twice_has_episodes_of_its_own(any_buffer, tmp_path):
    buffer = any_buffer(capacity=1000, n_step=2)
    write_counted(buffer, [30, 20])
    once = episodes_of(buffer)
    buffer.save(tmp_path / "archive")
    buffer.load(tmp_path / "archive", append=True)
    assert episodes_of(buffer) == sorted(once * 2, key=repr)


def test_items_that_are_given_back_keep_their_places(buffer_on):
    buffer = buffer_on(
        1, capacity=5000, n_step=2, max_times_sampled=1, fields={"obs": {"stack": 3}}
    )
    write_counted(buffer, [2000, 30, 900], ghosts=True)
    batches = buffer.batches(50, prefetch=8)
    for _ in range(20):
        next(batches)
    batches.close()
    assert len(buffer) == 1930
    assert_places_are_true(buffer)


def test_environments_have_episodes_of_their_own(any_buffer):
    buffer = any_buffer(capacity=1000, item="sequence", length=4, boundary="cross")
    time, env = np.mgrid[:12, :3]
    with buffer.writer(num_envs=3) as writer:
        writer.extend({"env": env, "done": time % (env + 2) == env + 1})
    lengths = collections.Counter((e, int(step["env"])) for e, _, step in rows_of(buffer))
    assert collections.Counter((env, n) for (_, env), n in lengths.items()) == {
        (0, 2): 6,
        (1, 3): 4,
        (2, 4): 3,
    }


def test_a_batch_is_a_mapping_of_the_fields_asked_for(any_buffer):
    buffer = any_buffer(capacity=100, n_step=3)
    assert list(buffer.steps(10)) == []
    write_counted(buffer, [25])
    batches = list(buffer.steps(10, fields=["reward"]))
    assert [len(batch) for batch in batches] == [10, 10, 5]
    batch = batches[2]
    assert isinstance(batch, rm.StepBatch) and repr(batch) == "StepBatch(5 steps: reward)"
    assert dict(batch)["reward"].tolist() == [10, 10.5, 11, 11.5, 12]
    assert batch.episodes.dtype == batch.indices.dtype == np.int64
    assert buffer.stats().sampled == 0
    with pytest.raises(rm.InvalidInput, match="no field 'discount'"):
        buffer.steps(10, fields=["discount"])
    with pytest.raises(rm.InvalidInput, match="batch size"):
        buffer.steps(0)


def test_steps_can_be_written_again_and_those_are_not_read(any_buffer):
    buffer = any_buffer(capacity=1000)
    write_counted(buffer, [100])
    for batch in buffer.steps(7):
        buffer.extend(batch.data)
        buffer.flush()
    assert len(buffer) == 200
    with pytest.raises(rm.InvalidInput, match=r"pass batch\.data"):
        buffer.extend(batch)


def test_a_batch_ends_early_to_bound_what_the_client_holds():
    buffer = rm.Buffer(capacity=100)
    buffer.extend({"x": np.arange(40), "large": np.zeros((40, 1 << 19), np.uint8)})
    with buffer._session.lock:
        scanner = step_scanner.StepScanner(buffer._table, buffer._begin(None))
    projection = WrittenLayout(scanner.layout).project(("x",))
    batches = list(scanner.projected(projection, 1000, None, max_bytes=6 << 20))
    assert max(map(len, batches)) <= 16
    assert np.concatenate([batch["x"] for batch in batches]).tolist() == list(range(40))


@pytest.mark.load
def test_a_resize_meanwhile_is_an_error():
    with rm.serve([rm.Table(capacity=1000)]) as server, server.connect() as buffer:
        buffer.extend({"large": np.zeros((40, 1 << 19), np.uint8)})
        batches = buffer.steps(1)
        next(batches)
        server.scale(2)
        with pytest.raises(rm.Error, match="resized meanwhile"):
            list(batches)


@pytest.mark.load
def test_a_resize_there_and_back_is_an_error_and_a_change_of_settings_is_not():
    with rm.serve([rm.Table(capacity=1000)], shards=2) as server, server.connect() as buffer:
        buffer.extend({"large": np.zeros((40, 1 << 19), np.uint8)})
        readers = [buffer.steps(1), buffer.scan(1)]
        for batches in readers:
            next(batches)
        buffer.configure(alpha=0.5)
        assert [sum(map(len, batches)) for batches in readers] == [39, 39]

        readers = [buffer.steps(1), buffer.scan(1)]
        for batches in readers:
            next(batches)
        server.scale(1)
        server.scale(2)
        for batches in readers:
            with pytest.raises(rm.Error, match="resized meanwhile"):
                list(batches)


@pytest.mark.parametrize(
    "settings",
    [
        {"n_step": 3, "fields": {"obs": {"stack": 4}}},
        {"item": "sequence", "length": 8, "stride": 3},
        {"item": "episode"},
    ],
)
def test_steps_without_provenance_come_once_and_with_a_warning(settings, monkeypatch):
    """Release 0.1.0 sent none."""
    pack = Outbox._pack
    monkeypatch.setattr(Outbox, "_pack", lambda *given: (*pack(*given)[:2], b""))
    buffer = rm.Buffer(capacity=10_000, **settings)
    write_counted(buffer, [3000, 7, 500], ghosts=True)
    is_exact = settings.get("item") == "episode"
    with told(*["release 0.1.0.* indices from 0"] * (not is_exact)):
        rows = rows_of(buffer)
    assert sorted(tuple(step["at"]) for _, _, step in rows) == [
        (episode, index) for episode, n in enumerate([3000, 7, 500]) for index in range(n)
    ]
    # Within a part of an episode, indices are off by one number, which is 0 for its first part.
    parts = {(episode, step["at"][0], step["at"][1] - index) for episode, index, step in rows}
    assert len(parts) == len({episode for episode, _, _ in rows})
    assert {(number, 0) for number in range(3)} <= {part[1:] for part in parts}
    assert (len(parts) == 3) == is_exact
