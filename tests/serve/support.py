"""What the tests of `serve` do to shards and their files."""

import hashlib
import os
import signal

import numpy as np

from replaymesh.model.config import BufferConfig
from replaymesh.protocol import messages as m
from tests.failures.support import ask, eventually

SMALL = "192Mi"


def config_at(address):
    return BufferConfig.from_json(ask(address, m.Hello()).config)


def configs(server):
    """Each shard's own."""
    return [config_at(address) for address in config_at(server.address).endpoints]


def reports(server):
    return [ask(address, m.Inspect()).report for address in config_at(server.address).endpoints]


def kill(server, *ordinals):
    """Kill these shards, and wait until others have been started in their place."""
    pids = [server.pids[ordinal] for ordinal in ordinals]
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: set(pids).isdisjoint(server.pids))


def write_large(buffer, count, shard=None):
    """Items of 100 kB."""
    noise = np.random.default_rng(0).random((20, 12_500))
    with buffer.writer(shard=shard) as writer:
        for first in range(0, count, 20):
            writer.extend({"number": np.arange(first, first + 20), "obs": noise})


def files(directory):
    """Everything by which a change to a file or a folder would show."""

    def describe(path):
        content = hashlib.sha1(path.read_bytes()).digest() if path.is_file() else None
        return path.stat().st_mtime_ns, path.stat().st_size, content

    return {path: describe(path) for path in (directory, *directory.rglob("*"))}
