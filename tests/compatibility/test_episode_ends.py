"""A table that release 0.1.0 wrote keeps that release's rule for the ends of episodes."""

import pickle
from decimal import Decimal

import pytest

from tests.compatibility import kinds
from tests.compatibility.sides import Raised

pytestmark = pytest.mark.parametrize("release", ["8a82d44"], indirect=True)

SETTINGS = {"capacity": 100, "n_step": 3, "gamma": 1}
TABLES = {"replay": {"capacity": 100, "nStep": 3, "gamma": 1}}
LAST = [False, True, False, True]
#: Flags that the release did not read, and their name in a warning.
FLAGS = {
    "done": {"done": LAST, "truncated": [False] * 4},
    "terminated": {"terminated": {"a": LAST, "b": LAST}},
}
ACROSS, RIGHT = [12, 21, 20, 10], [2, 1, 20, 10]


def write(buffer, name):
    steps = {"obs": [0, 1, 2, 3], "next_obs": [1, 2, 3, 4], "reward": [1.0, 1.0, 10.0, 10.0]}
    buffer.extend(steps | FLAGS[name])
    buffer.end_episode()
    buffer.flush()


def items(side, buffer):
    return side.run(next, buffer.scan()).data


def assert_keeps_meaning(new, buffer, name, stored):
    assert repr(items(new, buffer)) == repr(stored)
    with pytest.raises(Raised, match=f"'{name}'.*Release 0.1.0.*end_episode"):
        write(buffer, name)
    write(buffer, name)
    assert items(new, buffer)["reward"].tolist() == ACROSS * 2


@pytest.mark.parametrize("name", FLAGS)
def test_its_log_archive_and_pickle(old, new, tmp_path, name):
    manifest, folder = kinds.manifest(tmp_path, TABLES), str(tmp_path / "data")
    with old.rm.serve(manifest, directory=folder) as server, server.connect() as buffer:
        write(buffer, name)
        stored = items(old, buffer)
        buffer.save(str(tmp_path / "archive"))
    assert stored["reward"].tolist() == ACROSS
    with new.rm.serve(manifest, directory=folder) as server, server.connect() as buffer:
        assert_keeps_meaning(new, buffer, name, stored)

    loaded = new.rm.Buffer(**SETTINGS)
    loaded.load(str(tmp_path / "archive"))
    assert_keeps_meaning(new, loaded, name, stored)

    local = old.rm.Buffer(**SETTINGS)
    write(local, name)
    assert_keeps_meaning(new, new.run(pickle.loads, old.run(pickle.dumps, local)), name, stored)

    # In a table of today's rule, each item keeps the meaning that it was written with.
    todays = new.rm.Buffer(**SETTINGS)
    write(todays, name)
    todays.load(str(tmp_path / "archive"), append=True)
    write(todays, name)
    assert items(new, todays)["reward"].tolist() == RIGHT + ACROSS + RIGHT


@pytest.mark.parametrize("name", FLAGS)
def test_its_learner_reads_what_todays_actor_wrote(old, new, tmp_path, name):
    with (
        new.rm.serve(kinds.manifest(tmp_path, TABLES)) as server,
        server.connect() as actor,
        old.rm.connect(server.address) as learner,
    ):
        write(actor, name)
        assert items(old, learner)["reward"].tolist() == RIGHT
        assert repr(items(old, learner)) == repr(items(new, actor))

        # A named tuple, which it reads as a plain one.
        actor.publish("policy", Decimal(1).as_tuple())
        assert learner.fetch("policy").value == (0, (1,), 0)
