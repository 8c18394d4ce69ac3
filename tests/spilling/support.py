"""Steps whose frames follow from their numbers and do not compress, and servers for them."""

import os
import signal

import numpy as np

import replaymesh as rm
from replaymesh.cli._survey import take_reading
from tests.failures.support import eventually

_NOISE = np.random.default_rng(0).integers(256, size=1 << 22, dtype=np.uint8)
EPISODE_STEPS = 50


def frames(numbers, size):
    numbers = np.asarray(numbers)
    starts = numbers * 31 % (len(_NOISE) - size)
    return np.lib.stride_tricks.sliding_window_view(_NOISE, size)[starts]


def steps(start, count, size=10_000):
    numbers = np.arange(start, start + count)
    return {
        "number": numbers,
        "obs": frames(numbers, size),
        "next_obs": frames(numbers + 1, size),
        "reward": np.ones(count, np.float32),
        "terminated": numbers % EPISODE_STEPS == EPISODE_STEPS - 1,
    }


def write(buffer, start, count, size=10_000, **writer):
    with buffer.writer(**writer) as each:
        for first in range(start, start + count, 100):
            each.extend(steps(first, min(100, start + count - first), size))


def checked(batch):
    """The numbers of a batch's steps, once its frames have been compared."""
    numbers, size = batch["number"], batch["obs"].shape[-1]
    assert np.array_equal(batch["obs"], frames(numbers, size))
    assert np.array_equal(batch["next_obs"], frames(numbers + 1, size))
    return numbers.reshape(len(batch), -1)[:, 0].tolist()


def numbers_in(buffer):
    return sorted(number for batch in buffer.scan(500) for number in checked(batch))


def serve(directory, *others, size=None, shards=1, memory="192Mi", **settings):
    spec = {"tables": [rm.Table(**{"capacity": 100_000, "spill": True} | settings), *others]}
    spec |= {"storage": {"size": size}} if size else {}
    return rm.serve(spec, shards, memory, directory)


def value_files(directory):
    return sorted(directory.glob("shard-*/values/*.values"))


def disk_bytes(directory):
    total = 0
    for folder, _, names in os.walk(directory):
        for name in names:
            try:
                total += os.stat(os.path.join(folder, name)).st_size
            except FileNotFoundError:
                continue
    return total


def report_of(server, shard=0):
    return take_reading(server.address, 30).reports[shard]


def kill(server, shard=0):
    pid = server.pids[shard]
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: pid not in server.pids)

    def is_back():
        report = take_reading(server.address, 30).reports.get(shard)
        return report is not None and report.restoring is None

    eventually(is_back, seconds=60)
