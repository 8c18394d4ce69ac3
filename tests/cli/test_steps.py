"""`replaymesh export` and `replaymesh import`. tests/steps has the kinds of tables and files."""

import os
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest

import replaymesh as rm
from tests.cli.command import refusal_of, run
from tests.steps.support import items_of

SEQUENCES = {"capacity": 10_000, "item": "sequence", "length": 8, "stride": 3}
TABLES = [
    rm.Table(capacity=10_000, n_step=3, fields={"obs": {"stack": 4}}),
    rm.Table(name="sequences", **SEQUENCES),
    rm.Table(name="small", capacity=30),
]


def write_episodes(buffer):
    random, episodes = np.random.default_rng(0), []
    for number, length in enumerate([700, 1, 2, 900, 50]):
        obs = random.integers(0, 256, (length + 1, 6, 5), np.uint8)
        steps = {"number": np.full(length, number), "obs": obs[:-1], "next_obs": obs[1:]}
        steps["reward"] = random.random(length, np.float32)
        steps["terminated"] = (np.arange(length) == length - 1) & (number % 2 == 0)
        buffer.extend(steps)
        buffer.end_episode()
        episodes.append(steps)
    buffer.flush()
    return episodes


@pytest.fixture(scope="module")
def server():
    with rm.serve(TABLES, shards=3) as server:
        yield server


def test_steps_go_from_a_table_of_returns_to_one_of_sequences(server, tmp_path):
    path = tmp_path / "steps.parquet"
    with server.connect() as buffer:
        episodes = write_episodes(buffer)
        assert all(shard.size for shard in buffer.stats().per_shard.values())
    result = run("export", server.address, path)
    assert result.stdout.startswith(f"Exported 1,653 steps of 5 episodes to {path} (")
    assert result.stderr.endswith("100%  1,653 of 1,653 items\n")
    file = pq.read_table(path)
    assert file["step"].to_pylist() == [n for steps in episodes for n in range(len(steps["obs"]))]
    for name in episodes[0]:
        assert file[name].to_pylist() == np.concatenate([each[name] for each in episodes]).tolist()

    result = run("import", server.address, path, "--table", "sequences")
    expected = rm.Buffer(**SEQUENCES)
    write_episodes(expected)
    assert result.stdout == (
        f"Imported 1,653 steps of 5 episodes from {path} into table 'sequences', as"
        f" {len(expected)} items.\n"
    )
    assert [line.partition("100%  ")[2] for line in result.stderr.splitlines()[-2:]] == [
        "1,653 of 1,653 steps checked",
        "1,653 of 1,653 steps written",
    ]
    with server.connect("sequences") as buffer:
        assert items_of(buffer) == items_of(expected)

    pq.write_table(file.rename_columns({"episode": "run"}).replace_schema_metadata(), path)
    options = ["import", server.address, path, "--table", "small", "--skip", "obs"]
    assert "two rows have the 'step' 0" in refusal_of(*options)
    result = run(*options, "--episode", "run", "--step", "")
    assert "Warning: table 'small' evicted 1,623 items during the import" in result.stderr
    with server.connect("small") as buffer:
        assert list(next(buffer.scan())) == ["step", "number", "next_obs", "reward", "terminated"]


def test_a_failed_export_leaves_no_file(server, tmp_path):
    assert "cannot export to" in refusal_of("export", server.address, tmp_path / "no" / "folder")
    assert os.listdir(tmp_path) == []


def test_without_pyarrow_the_command_says_how_to_get_it():
    code = (
        "import sys; sys.modules['pyarrow'] = None; from replaymesh.cli import main;"
        " sys.exit(main(['export', '127.0.0.1:1', 'steps.parquet']))"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 1 and "pip install 'replaymesh[parquet]'" in result.stderr
