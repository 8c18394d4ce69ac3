"""Large batches are filled on several threads, as many as the process may use."""

import os

import numpy as np
import pytest

from replaymesh import _cores
from replaymesh.model import _store


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize("prefetch", [0, 2])
def test_every_kind_of_field_is_right_on_any_number_of_threads(new_buffer, threads, prefetch):
    random, count = np.random.default_rng(0), 60
    frames = random.integers(0, 3, (count + 1, 84, 84), np.uint8)
    cameras = random.integers(0, 256, (count, 12_345), np.uint8)
    tokens = [random.integers(0, 99, random.integers(9000)) for _ in range(count)]
    fields = {"obs": {"stack": 4}, "camera": {"compress": False}, "tokens": {"ragged": True}}
    buffer = new_buffer(capacity=count, fields=fields)
    steps = {"obs": frames[:-1], "next_obs": frames[1:], "camera": cameras, "tokens": tokens}
    buffer.extend({"x": np.arange(count), **steps})
    _store.set_fill_threads(threads)  # until the next buffer is made
    batches = buffer.batches(601, prefetch=prefetch)
    for batch in (next(batches) for _ in range(3)):
        x = batch["x"]
        stacks = frames[np.maximum(x[:, None] + np.arange(-3, 2), 0)]
        assert np.array_equal(batch["obs"], stacks[:, :-1])
        assert np.array_equal(batch["next_obs"], stacks[:, 1:])
        assert np.array_equal(batch["camera"], cameras[x])
        assert np.array_equal(batch["tokens"].values, np.concatenate([tokens[n] for n in x]))


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "9900000 100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
    ],
)
def test_a_containers_cpu_limit_bounds_the_cores(files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert _cores.usable_cores(tmp_path) == cores
