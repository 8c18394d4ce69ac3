"""Tables of images take about the size of their steps, at the sizes that people use."""

import numpy as np
import pytest

import replaymesh as rm
from replaymesh.model.budget import Budget
from tests.footprint.simulated import Shards
from tests.footprint.streams import FACTOR, INDEX_BYTES, Streams
from tests.storage.embedded import clients_of, config_of, new_state
from tests.storage.shards import Shard, segments

pytestmark = pytest.mark.load

DREAMER = {"capacity": 4000, "item": "sequence", "length": 65, "boundary": "cross"}
IMAGES = Streams(84 * 84 * 3, length=65)


def write(writer, streams, steps):
    for begin in range(0, steps, 100):
        writer.extend(streams.steps([0], begin, min(steps, begin + 100)))
    writer.flush()


def test_a_dreamer_table_is_saved_and_loaded_whole(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (100, 64, 64, 3), np.uint8)
    raw_bytes, path = 4000 * (64 * 64 * 3 + 10_240 * 4), tmp_path / "dreamer"
    with rm.serve([rm.Table(**DREAMER)], memory="1Gi") as server, server.connect() as buffer:
        for numbers in np.arange(4000).reshape(-1, 100):
            state = np.repeat(numbers.astype(np.float32), 10_240).reshape(100, -1)
            buffer.extend({"image": noise, "state": state, "terminated": numbers % 500 == 499})
        buffer.save(path)
        assert path.stat().st_size < 1.01 * raw_bytes
        assert buffer.load(path) == rm.LoadResult(3936, {})
        assert len(buffer) == 3936 and buffer.stats().bytes < 1.05 * raw_bytes
        batch = buffer.sample(16)
    numbers = batch["state"][:, :1, 0].astype(int) + np.arange(65)
    assert (batch["state"] == numbers[..., None]).all()
    assert np.array_equal(batch["image"], noise[numbers % 100])


def test_sequences_stay_small_through_a_resize():
    with rm.serve([rm.Table(**DREAMER)]) as server, server.connect() as buffer:
        write(buffer.writer(num_envs=1), IMAGES, 4000)
        server.scale(2)
        stats = buffer.stats()
    assert [part.size for part in stats.per_shard.values()] == [1968, 1968]
    assert stats.bytes < 1.05 * 4000 * IMAGES.step_bytes


@pytest.mark.parametrize("seed", range(3))
def test_repeated_steps_do_not_build_up_over_many_resizes(seed):
    """What is repeated is a number of steps, so small ones show it as well as images do."""
    streams = Streams(8000, length=65)
    shards = Shards(rm.Table(**DREAMER), 1, has_storage=False, seed=seed)

    def main(buffer):
        write(buffer.writer(num_envs=1), streams, 4000)
        for _ in range(25):
            present = shards.cluster.config.shards
            shards.scale(
                shards.world.random.choice([n for n in (1, 2, 2, 3, 3, 4) if n != present])
            )
            stats = buffer.stats()
            assert stats.size == 3936 and stats.bytes < FACTOR * 4000 * streams.step_bytes

    shards.run(main)


def test_sequences_stay_small_through_compaction(tmp_path):
    shard = Shard(tmp_path, config_of(rm.Table(**DREAMER)), Budget.for_memory(384 << 20))
    write(shard.buffer.writer(num_envs=1), IMAGES, 4000)
    written = segments(tmp_path)
    shard.storage._rewrite_log(shard.storage._compactor)
    shard.finish_maintenance()
    assert len(written) > 2 and not set(written) & set(segments(tmp_path))

    shard = shard.after_kill()
    assert shard.buffer.stats().bytes < 1.05 * 4000 * IMAGES.step_bytes
    assert IMAGES.first_tags(shard.buffer).tolist() == list(range(3936))
    batch = shard.buffer.sample(16)
    assert np.array_equal(batch["obs"], IMAGES.obs(batch["tag"][:, :1] + np.arange(65)))
    shard.kill()


def test_two_cameras_with_next_obs_are_stored_once(any_buffer):
    frames = np.random.default_rng(0).integers(0, 256, (2, 11, 224, 224, 3), np.uint8)
    frames[:, -1] = frames[:, 0]
    cameras = dict(zip(("wrist", "front"), frames, strict=True))
    steps = {
        "obs": {name: camera[:-1] for name, camera in cameras.items()},
        "next_obs": {name: camera[1:] for name, camera in cameras.items()},
    }
    buffer = any_buffer(capacity=240)
    for _ in range(36):
        buffer.extend(steps)
        buffer.flush()
        stats = buffer.stats()
        assert stats.size < 100 or stats.bytes < 1.1 * stats.size * 2 * 224 * 224 * 3
    assert stats.size == 240


@pytest.mark.parametrize("remover", ["fifo", "lifo", "lowest", "highest", "uniform", "prioritized"])
@pytest.mark.parametrize(
    ("streams", "capacity"),
    [(Streams(7056), 4000), (Streams(92), 10_000), (Streams(992, stack=4, has_next=True), 2000)],
    ids=["frames", "vectors", "stacks"],
)
def test_a_table_whose_items_take_70_percent_of_the_budget_is_never_short(
    remover, streams, capacity
):
    """Items that leave out of order come to share no steps, so each takes all that it needs."""
    is_fifo = remover == "fifo"
    item_bytes = streams.step_bytes * (1 if is_fifo else streams.reach)
    item_bytes += INDEX_BYTES["fifo" if is_fifo else "other"]
    budget = Budget(int(capacity * item_bytes / 0.7), 8 << 20)
    table = rm.Table(capacity=capacity, remover=remover, **streams.settings())
    (buffer,) = clients_of(new_state(config_of(table), budget, None)).values()
    writer, priorities, times = buffer.writer(num_envs=2), np.random.default_rng(0), capacity // 20
    for turn in range(50):
        writer.extend(
            streams.steps([0, 1], turn * times, (turn + 1) * times), priorities.random((times, 2))
        )
        writer.flush()
        assert len(buffer) == min(capacity, (turn + 1) * times * 2)
    streams.check_items(buffer)
