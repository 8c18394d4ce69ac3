"""A blocking table is not cleared for an archive that its memory cannot hold."""

import numpy as np
import pytest

import replaymesh as rm
from replaymesh._archive import fit
from replaymesh._archive.contents import unpacked
from replaymesh._archive.file import RecordReader
from replaymesh.model.budget import Budget
from tests.storage.embedded import clients_of, config_of, new_state

ROOM = 1 << 20
#: Settings, and the bytes of a step's value.
KINDS = {
    "steps": ({}, 1000),
    "small steps": ({}, 250),
    "stacks": ({"fields": {"obs": {"stack": 4, "compress": True}}}, 1001),
    "ragged": ({"fields": {"obs": {"ragged": True}}}, 999),
    "sequences": ({"item": "sequence", "length": 8}, 1000),
    "episodes": ({"item": "episode"}, 250),
    "groups": ({"item": "group"}, 250),
}


def table_of(kind):
    queue = {"when_full": "block", "sampler": "fifo", "max_times_sampled": 1}
    return rm.Table(capacity=100_000, **queue, **KINDS[kind][0])


def small_buffer(kind):
    budget = Budget(store_bytes=ROOM, transit_bytes=ROOM // 8)
    return clients_of(new_state(config_of(table_of(kind)), budget, None))["replay"]


def fill(buffer, kind, total_bytes):
    size, random = KINDS[kind][1], np.random.default_rng(0)
    for _ in range(total_bytes // size // 40):
        steps = {"obs": random.integers(256, size=(40, size), dtype=np.uint8)}
        buffer.extend(steps if kind == "groups" else steps | {"terminated": np.arange(40) == 39})
    buffer.flush()
    return buffer


def archive(folder, kind, share):
    source = fill(rm.Buffer(table_of(kind)), kind, int(share * ROOM))
    source.save(path := folder / f"{share}.archive")
    return path, len(source)


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_refused_before_anything_is_cleared(tmp_path, kind):
    buffer = fill(small_buffer(kind), kind, ROOM // 10)
    before = next(buffer.scan()).ids
    with pytest.raises(rm.InvalidInput, match=r"do not fit the 1,048,576 bytes of memory .* block"):
        buffer.load(archive(tmp_path, kind, 1.1)[0], timeout=0)
    assert np.array_equal(next(buffer.scan()).ids, before)
    path, count = archive(tmp_path, kind, 0.6)
    assert buffer.load(path).loaded == len(buffer) == count


@pytest.mark.parametrize("kind", KINDS)
def test_the_bound_is_close_below_what_the_steps_take(tmp_path, kind):
    needed = fit._LeastBytes(has_own_rows=kind in ("episodes", "groups"), keeps_values=True)
    path = archive(tmp_path, kind, 0.5)[0]
    with open(path, "rb") as file:
        for _, store in unpacked(RecordReader(file).records()):
            if store is not None:
                needed.add(store)
    (buffer := small_buffer(kind)).load(path)
    assert 0.45 * ROOM < needed.bytes < min(0.52 * ROOM, buffer.stats().bytes)


def test_values_that_an_archive_repeats_count_once(tmp_path):
    source = rm.Buffer(table_of("steps"))
    for _ in range(3):
        fill(source, "steps", ROOM // 2)
    source.save(path := tmp_path / "archive")
    assert path.stat().st_size > ROOM
    with pytest.raises(rm.Timeout, match=r"filled the memory .* in place of the earlier items"):
        fill(small_buffer("steps"), "steps", ROOM // 10).load(path, timeout=0)


@pytest.mark.parametrize(("held_bytes", "append"), [(0, False), (ROOM // 10, True)])
def test_a_table_that_loses_nothing_waits_for_its_samplers(tmp_path, held_bytes, append):
    buffer = fill(small_buffer("steps"), "steps", held_bytes)
    with pytest.raises(rm.Timeout, match=r"waits for a sampler .* only a part has been loaded"):
        buffer.load(archive(tmp_path, "steps", 1.1)[0], append=append, timeout=0)
