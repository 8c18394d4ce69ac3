"""A million steps of two JPEG cameras on one default shard: turned over, killed, and checked."""

import multiprocessing
import shutil
import time

import numpy as np
import pytest
from scipy import ndimage, stats

import replaymesh as rm
from tests.contract.images import after_jpeg
from tests.failures.support import MIB, memory_bytes
from tests.spilling.support import disk_bytes, kill, report_of

CAPACITY, ROBOTS, EPISODE_STEPS, SIDE, SCENE = 1_000_000, 2, 500, 128, 1600
CAMERAS = ("front", "wrist")


def scene(camera):
    """Shapes with sensor noise, which JPEG shrinks about as much as it does real video."""
    random = np.random.default_rng(CAMERAS.index(camera))
    shapes = ndimage.gaussian_filter(random.normal(0, 900, (SCENE, SCENE, 3)), (5, 5, 0.5))
    return (128 + shapes + random.normal(0, 2, shapes.shape)).clip(0, 255).astype(np.uint8)


def frame(image, number):
    """Each number has a view of its own."""
    top, left = divmod(number, SCENE - SIDE)
    return image[top : top + SIDE, left : left + SIDE]


def drive(address, robot):
    scenes = {camera: scene(camera) for camera in CAMERAS}
    with rm.connect(address) as buffer, buffer.writer() as writer:
        for number in range(robot * CAPACITY, (robot + 1) * CAPACITY):
            obs, next_obs = (
                {c: frame(s, n) for c, s in scenes.items()} for n in (number, number + 1)
            )
            is_last = number % EPISODE_STEPS == EPISODE_STEPS - 1
            step = {"number": number, "obs": obs, "next_obs": next_obs, "terminated": is_last}
            writer.add(step | {"action": np.full(7, number, np.float32), "reward": 1.0})


def draw_and_check(buffer, scenes, batches):
    numbers = []
    for _ in range(batches):
        batch = buffer.sample(256)
        numbers += batch["number"].tolist()
        assert (batch["action"] == batch["number"][:, None]).all()
        for camera, image in scenes.items():
            for name, ahead in (("obs", 0), ("next_obs", 1)):
                for row, number in zip(batch[name][camera], batch["number"], strict=True):
                    assert np.array_equal(row, after_jpeg(frame(image, int(number) + ahead)))
    return numbers


@pytest.mark.timeout(2400)
def test_a_million_steps_of_two_cameras_on_one_shard(tmp_path):
    table = rm.Table(capacity=CAPACITY, spill=True, fields={"obs": {"compress": "jpeg"}})
    scenes, began = {camera: scene(camera) for camera in CAMERAS}, time.monotonic()
    try:
        with (
            rm.serve(table, memory="1Gi", directory=tmp_path) as server,
            server.connect() as buffer,
        ):
            with multiprocessing.get_context("spawn").Pool(ROBOTS) as pool:
                robots = pool.starmap_async(drive, [(server.address, n) for n in range(ROBOTS)])
                most_disk = 0
                while not robots.ready():
                    robots.wait(5)
                    draw_and_check(buffer, scenes, 1)
                    most_disk = max(most_disk, disk_bytes(tmp_path))
                robots.get()
            writing = time.monotonic() - began
            peak, held = memory_bytes(server.pids[0], "VmHWM"), buffer.stats()
            before = np.concatenate([batch["number"] for batch in buffer.scan(65536, ["number"])])

            began = time.monotonic()
            kill(server)
            buffer.sample(1)
            restart = time.monotonic() - began

            after = np.concatenate([batch["number"] for batch in buffer.scan(65536, ["number"])])
            drawn, report = draw_and_check(buffer, scenes, 40), report_of(server).tables["replay"]
    finally:
        shutil.rmtree(tmp_path)

    print(
        f"\n{held.inserted / writing:,.0f} steps/s; {held.spilled_bytes / 1e9:.1f} GB spilled,"
        f" in at most {most_disk / 1e9:.1f} GB of files; {held.bytes / MIB:.0f} MiB of items, and"
        f" at most {peak / MIB:.0f} MiB resident; {restart:.1f} s from the kill to the next batch"
    )
    assert (held.size, held.inserted) == (CAPACITY, ROBOTS * CAPACITY)
    assert len(np.unique(after)) == CAPACITY and np.array_equal(after, before)
    assert report.evicted["capacity"] == sum(report.evicted.values()) == CAPACITY
    assert stats.ks_2samp(drawn, after).pvalue > 1e-4
    assert held.spilled_bytes > 8e9 and most_disk < 1.2 * held.spilled_bytes and peak < 1024 * MIB
