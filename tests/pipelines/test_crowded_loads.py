"""Loads and imports do not wait for workers, so they say if they leave items no room to grow."""

import re

import numpy as np
import pytest

import replaymesh as rm
from replaymesh import _parquet
from replaymesh.model.budget import Budget
from replaymesh.model.settings.resource import parse_bytes
from tests.storage.embedded import clients_of, config_of, new_state

pytestmark = pytest.mark.filterwarnings("error")
TABLE = {
    "capacity": 1000,
    "when_full": "block",
    "max_times_sampled": 1,
    "stages": ["score"],
    "fields": {"reward": {"dtype": "float32", "stage": "score"}, "prompt": {"compress": False}},
}
#: It holds about 100 items.
SMALL = Budget(store_bytes=2 << 20, transit_bytes=1 << 18)


def buffer_with(budget):
    return clients_of(new_state(config_of(rm.Table(**TABLE)), budget, None))["replay"]


def holding(unfinished, finished=0):
    buffer = rm.Buffer(**TABLE)
    buffer.extend({"prompt": np.ones((unfinished + finished, 20_000), np.uint8)})
    buffer.flush()
    if finished:
        buffer.update(buffer.claim("score", finished).ids, {"reward": np.ones(finished)})
    return buffer


def test_a_load_that_crowds_out_finished_items_names_the_memory_that_does_not(tmp_path):
    holding(70).save(path := tmp_path / "archive")
    with pytest.warns(rm.DataWarning, match=r"unfinished items take [67]\d% ") as caught:
        assert buffer_with(SMALL).load(path).loaded == 70
    memory = parse_bytes(re.search(r"needs memory: (\w+)", str(caught[0].message))[1])
    assert buffer_with(Budget.for_memory(memory)).load(path).loaded == 70


def test_finished_items_do_not_count_and_earlier_unfinished_ones_do(tmp_path):
    holding(35, finished=35).save(mixed := tmp_path / "mixed")
    holding(5).save(few := tmp_path / "few")
    holding(35).save(many := tmp_path / "many")
    buffer = buffer_with(SMALL)
    buffer.load(mixed)
    buffer.load(few, append=True)
    buffer.load(many)
    with pytest.warns(rm.DataWarning, match="unfinished items take"):
        buffer.load(many, append=True)


def test_an_import_says_so_too(tmp_path):
    buffer, path = buffer_with(SMALL), str(tmp_path / "steps.parquet")
    with pytest.warns(rm.DataWarning, match="not through all stages"):
        _parquet.export(path, holding(35)._table, 60)
    choices = _parquet.Choices(skipped=("reward",))
    assert _parquet.import_steps(path, buffer._table, choices, 60).warnings == []
    (warning,) = _parquet.import_steps(path, buffer._table, choices, 60).warnings
    assert "unfinished items take" in warning
