"""Parquet to and from pandas, Polars and DuckDB, and the recipe for Minari."""

import re
import subprocess
import sys

import duckdb
import gymnasium as gym
import minari
import ml_dtypes
import numpy as np
import pandas as pd
import polars as pl
import pytest
import simplejpeg

import replaymesh as rm
from replaymesh import _parquet
from tests.integrations.learning_curves import ROOT
from tests.steps.support import items_of

LENGTHS = [300, 1, 2, 500, 40]
FIELDS = {"tokens": {"ragged": True}, "camera": {"compress": "jpeg"}}
SEQUENCES = {"capacity": 10_000, "item": "sequence", "length": 8, "stride": 3, "fields": FIELDS}


def write_episodes(buffer):
    random, episodes = np.random.default_rng(0), []
    for number, length in enumerate(LENGTHS):
        obs = random.integers(0, 256, (length + 1, 4, 3), np.uint8)
        steps = {
            "number": np.full(length, number),
            "obs": obs[:-1],
            "next_obs": obs[1:],
            "reward": random.integers(-4, 5, length).astype(np.float32) / 4,
            "terminated": (np.arange(length) == length - 1) & (number % 2 == 0),
            "info": {"task": [f"lift é{number}"] * length},
            "tokens": [np.arange(n % 3, dtype=np.int32) for n in range(length)],
            "camera": random.integers(0, 256, (length, 8, 16, 3), np.uint8),
        }
        buffer.extend(steps)
        buffer.end_episode()
        episodes.append(steps)
    buffer.flush()
    return episodes


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """From three shards, of a table with stacks and n-step returns."""
    path = tmp_path_factory.mktemp("exports") / "steps.parquet"
    table = rm.Table(capacity=10_000, n_step=3, fields=FIELDS | {"obs": {"stack": 4}})
    with rm.serve([table], shards=3) as server, server.connect() as buffer:
        episodes = write_episodes(buffer)
        command = [sys.executable, "-m", "replaymesh", "export", server.address, path]
        subprocess.run(command, check=True)
    return path, episodes


def test_duckdb_computes_the_episodes_returns(exported):
    path, episodes = exported
    found = duckdb.sql(
        "SELECT any_value(number), count(*), sum(reward), sum(reward * pow(0.5, step))"
        f" FROM '{path}' GROUP BY episode ORDER BY 1"
    ).fetchall()
    rewards = [steps["reward"].astype(float) for steps in episodes]
    assert np.allclose(
        found, [(n, len(r), r.sum(), r @ 0.5 ** np.arange(len(r))) for n, r in enumerate(rewards)]
    )


READERS = {
    "pandas": lambda path: pd.read_parquet(path).to_dict("list"),
    "polars": lambda path: pl.read_parquet(path).to_dict(as_series=False),
    "duckdb": lambda path: duckdb.read_parquet(str(path)).to_arrow_table().to_pydict(),
}


def listed(value):
    return [listed(each) for each in value] if isinstance(value, list | np.ndarray) else value


@pytest.mark.parametrize("reader", READERS)
def test_other_programs_read_the_steps(reader, exported):
    path, episodes = exported
    columns = READERS[reader](path)
    for name in ("number", "obs", "next_obs", "reward", "terminated", "tokens"):
        assert listed(columns[name]) == [row for steps in episodes for row in listed(steps[name])]
    assert columns["info.task"][-1] == "lift é4"
    assert simplejpeg.decode_jpeg(columns["camera"][0]).shape == (8, 16, 3)


@pytest.mark.parametrize("reader", READERS)
def test_other_programs_read_the_rarer_types(reader, tmp_path):
    buffer = rm.Buffer(capacity=10)
    step = {"half": np.float16(1.5), "brain": np.array([0.25], ml_dtypes.bfloat16)}
    step |= {"wave": np.complex64(1 - 2j), "big": np.uint64(2**64 - 1), "none": np.zeros((2, 0))}
    buffer.add(step | {"Episode": 7, "blob": b"\xff\0"})
    buffer.flush()
    _parquet.export(tmp_path / "steps.parquet", buffer._table, 60)
    columns = READERS[reader](tmp_path / "steps.parquet")
    assert [listed(values[0]) for values in columns.values()][1:] == [
        *(0, 1.5, [0.25], [1, -2], 2**64 - 1, [[], []], 7, b"\xff\0")
    ]


def by_pandas(path, to):
    frame = pd.read_parquet(path).sample(frac=1, random_state=0)
    frame["episode"] = pd.Categorical("run-" + frame["episode"].astype(str))
    frame.astype({"info.task": "category"}).to_parquet(to)


def by_polars(path, to):
    frame = pl.read_parquet(path).sort("step", maintain_order=True)
    frame.with_columns(pl.col("info.task").cast(pl.Categorical)).write_parquet(to)


def by_duckdb(path, to):
    duckdb.sql(
        f"""COPY (SELECT * EXCLUDE ("info.task"), {{'task': "info.task"}} AS info FROM '{path}'"""
        f" ORDER BY step DESC) TO '{to}' (FORMAT parquet, PARTITION_BY (episode))"
    )


@pytest.mark.parametrize("rewrite", [by_pandas, by_polars, by_duckdb])
@pytest.mark.parametrize("is_new", [True, False])
def test_their_files_give_what_writing_the_steps_would(rewrite, is_new, exported, tmp_path):
    rewrite(exported[0], tmp_path / "theirs")
    expected, buffer = rm.Buffer(**SEQUENCES), rm.Buffer(**SEQUENCES)
    write_episodes(expected)
    if not is_new:
        write_episodes(buffer)
        buffer.clear()
    result = _parquet.import_steps(tmp_path / "theirs", buffer._table, _parquet.Choices(), 60)
    assert vars(result) == {"steps": 843, "episodes": 5, "items": len(expected), "warnings": []}
    # In a new table, a column with a dot in its name is one key.
    names = [name for name in exported[1][0] if name != "info"] if is_new else None
    assert items_of(buffer, names) == items_of(expected, names)


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
def test_the_offline_recipe_reads_a_minari_dataset(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = minari.DataCollector(gym.make("CartPole-v1", max_episode_steps=20))
    env.action_space.seed(0)
    lengths, steps = [], []
    for seed in range(12):
        (obs, _), has_ended = env.reset(seed=seed), False
        lengths.append(0)
        while not has_ended:
            action = env.action_space.sample()
            next_obs, _, terminated, truncated, _ = env.step(action)
            steps.append((obs.tolist(), action, next_obs.tolist(), terminated, truncated))
            obs, has_ended = next_obs, terminated or truncated
            lengths[-1] += 1
    env.create_dataset("cartpole/random-v0")

    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.DOTALL)
    (recipe,) = [code for code in blocks if "import minari" in code]
    exec(blocks[0] + recipe, namespace := {})
    (batch,) = namespace["buffer"].steps(10_000)
    names = ("obs", "action", "next_obs", "terminated", "truncated")
    assert list(zip(*(batch[name].tolist() for name in names), strict=True)) == steps
    assert batch.indices.tolist() == [index for length in lengths for index in range(length)]
    assert batch["terminated"].any() and batch["truncated"].any()
    assert len(namespace["batch"]["discount"]) == 256
