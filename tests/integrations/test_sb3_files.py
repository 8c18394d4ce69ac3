"""Saved Stable-Baselines3 models and replay buffers: with the data, and never with the token."""

import base64
import functools
import json
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env

import replaymesh as rm
from replaymesh.integrations import _sb3_source
from tests.integrations.test_sb3 import distinct_rows, pendulum
from tests.integrations.test_sb3_settings import small

pytestmark = pytest.mark.filterwarnings("error::replaymesh.DataWarning")
TOKEN = "a-token-that-no-file-may-hold"
TABLE = rm.Table(capacity=1000, sampler="uniform", n_step=3)


@pytest.fixture(scope="module")
def running():
    with rm.serve([TABLE], shards=2, token=TOKEN) as server:
        yield server


@pytest.fixture
def server(running):
    with running.connect() as buffer:
        buffer.clear()
    return running


def transitions(model):
    return distinct_rows(model.replay_buffer.sample(2000))[0]


def contents(path):
    """A saved model's files, and the pickles inside them."""
    with zipfile.ZipFile(path) as archive:
        files = [archive.read(name) for name in archive.namelist()]
        entries = [each for each in json.loads(archive.read("data")).values() if type(each) is dict]
    return b"".join(files + [base64.b64decode(each.get(":serialized:", "")) for each in entries])


def closure_over(buffer):
    return lambda: buffer


WAYS = {
    "object": lambda server: server.connect(),
    "partial": lambda server: functools.partial(rm.connect, server.address, token=TOKEN),
    "closure": lambda server: closure_over(server.connect()),
    "method": lambda server: server.connect,
}


@pytest.mark.parametrize("way", WAYS)
def test_no_file_holds_the_token_and_the_model_trains_on(server, way, tmp_path):
    model = small(buffer=WAYS[way](server), model={"learning_starts": 8}).learn(10)
    model.save(tmp_path / "model.zip")
    model.save(tmp_path / "all.zip", include=["replay_buffer"])
    model.save_replay_buffer(tmp_path / "buffer.pkl")
    saved = [contents(tmp_path / "model.zip"), contents(tmp_path / "all.zip")]
    assert server.address.encode() in saved[0]
    assert not any(
        TOKEN.encode() in each for each in [*saved, (tmp_path / "buffer.pkl").read_bytes()]
    )

    model = SAC.load(tmp_path / "model.zip", pendulum())
    model.load_replay_buffer(tmp_path / "buffer.pkl")
    model.learn(7, reset_num_timesteps=False)
    assert (model.replay_buffer.size(), model._n_updates) == (17, 9)
    assert model.replay_buffer.buffer.address == server.address


def test_another_process_needs_the_token(server, tmp_path, monkeypatch):
    small(buffer=server.connect()).learn(7).save(tmp_path / "model")
    monkeypatch.setattr(_sb3_source, "_credentials", {})
    with pytest.raises(rm.Unauthorized, match="set REPLAYMESH_TOKEN"):
        SAC.load(tmp_path / "model").replay_buffer.size()
    monkeypatch.setenv("REPLAYMESH_TOKEN", TOKEN)
    assert len(SAC.load(tmp_path / "model").replay_buffer.buffer) == len(server.connect())


def test_a_function_given_to_load_does_not_leak_into_the_next_save(server, tmp_path):
    small().save(tmp_path / "first")
    options = {"buffer": WAYS["partial"](server)}
    SAC.load(tmp_path / "first", replay_buffer_kwargs=options).save(tmp_path / "second.zip")
    assert TOKEN.encode() not in contents(tmp_path / "second.zip")
    assert SAC.load(tmp_path / "second.zip").replay_buffer.buffer.address == server.address


@pytest.mark.parametrize("way", ["object", "rm.connect"])
def test_both_files_load_with_no_buffer_running(way, tmp_path, monkeypatch):
    monkeypatch.setattr(_sb3_source, "PROBE_SECONDS", 0.3)
    with rm.serve([TABLE], token=TOKEN) as server, server.connect() as buffer:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        model = small(buffer=buffer if way == "object" else rm.connect).learn(10)
        model.save(tmp_path / "model")
        model.save_replay_buffer(tmp_path / "buffer")
        rows, action = transitions(model), model.predict(np.ones(3), deterministic=True)[0]
    assert len(rows) == 10

    start = time.monotonic()
    model = SAC.load(tmp_path / "model", make_vec_env(pendulum, 2), learning_starts=0)
    assert model.predict(np.ones(3), deterministic=True)[0] == action
    with pytest.warns(rm.DataWarning, match="kept in this process"):
        model.load_replay_buffer(tmp_path / "buffer")
    assert time.monotonic() - start < 30
    np.testing.assert_array_equal(transitions(model), rows)
    assert model.learn(14)._n_updates == 7
    assert len(model.replay_buffer.buffer) == 24

    plain = small()
    plain.load_replay_buffer(tmp_path / "buffer")
    np.testing.assert_array_equal(transitions(plain), rows)


@pytest.mark.parametrize("origin", ["connected", "in-process"])
def test_a_file_fills_an_empty_table_and_spares_one_that_is_not(server, origin, tmp_path):
    model = small(buffer=server.connect()) if origin == "connected" else small(n_steps=3)
    model.learn(10).save_replay_buffer(tmp_path / "buffer")
    rows, table = transitions(model), server.connect()
    table.clear()

    model = small(buffer=server.connect())
    model.load_replay_buffer(tmp_path / "buffer")
    np.testing.assert_array_equal(transitions(model), rows)
    assert (len(table), model.learn(7).replay_buffer.size()) == (10, 17)

    with pytest.warns(rm.DataWarning, match=r"already holds 17.*reset\(\)"):
        model.load_replay_buffer(tmp_path / "buffer")
    assert (len(table), model.replay_buffer.size()) == (17, 17 if origin == "connected" else 10)


def test_a_file_for_other_items_is_refused_by_the_table(server, tmp_path):
    small().learn(3).save_replay_buffer(tmp_path / "buffer")
    model = small(buffer=server.connect())
    with pytest.raises(rm.InvalidInput, match="saved with nStep None"):
        model.load_replay_buffer(tmp_path / "buffer")
    assert model.learn(7).replay_buffer.size() == 7


def test_a_replay_buffer_that_release_0_1_0_saved_trains_on():
    """It has one episode of 7 steps with rewards of 1, `n_steps=3` and `gamma=0.5`."""
    model = small(model={"gamma": 0.5, "learning_starts": 0})
    model.load_replay_buffer(Path(__file__).with_name("sb3_buffer_0.1.0.pkl"))
    assert set(model.replay_buffer.sample(500).rewards.ravel().tolist()) == {1, 1.5, 1.75}
    assert (model.learn(7)._n_updates, model.replay_buffer.size()) == (7, 14)
