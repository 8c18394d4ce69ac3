"""What can happen to a whole buffer of filled tables. Each keeps the ledgers true."""

import concurrent.futures
import itertools
from unittest import mock

from tests.backups import program
from tests.failures.support import eventually
from tests.serve import support

_marks = itertools.count(1)


def traffic(ledger, buffer):
    """One turn of each party. An item may move before its update, unless it is leased."""
    buffer.extend(ledger.new_episode(3))
    buffer.flush()
    for done, stage in enumerate(ledger.table.stages or ()):
        work = buffer.claim(stage, lease=600)
        (key,) = ledger.check(work, upto=done)
        assert ledger.finish(buffer, key, work.ids[0], stage) == 1
    batch = buffer.sample(1, lease=600 if "leases" in ledger.features else None)
    (key,) = ledger.check(batch)
    counted = "mutable" not in ledger.features or ledger.overwrite(
        buffer, key, batch.ids[0], next(_marks)
    )
    if "leases" in ledger.features:
        assert counted and buffer.ack(batch.ids) == 1
        ledger.forget([key])


def _resize(rig, shards):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        resizing = pool.submit(rig.server.scale, shards, timeout=100)
        rig.each(traffic)
        while not resizing.done():
            rig.each(traffic)
        resizing.result()


def grow(rig, folder):
    _resize(rig, len(rig.server.pids) + 1)


def shrink(rig, folder):
    _resize(rig, len(rig.server.pids) - 1)


def kill(rig, folder):
    support.kill(rig.server, *range(len(rig.server.pids)))
    rig.each(lambda _, buffer: eventually(lambda: buffer.stats().shards == len(rig.server.pids)))


def restart(rig, folder):
    rig.each(traffic)
    rig.stop()
    rig.start()


def compact(rig, folder):
    """Turns the log over, so that the next start reads only copies."""
    segments = [*rig.directory.glob("shard-*/*.log")]
    assert segments
    buffer = rig.buffer(rig.ledgers[0])

    def is_turned_over():
        return not any(path.exists() for path in segments)

    for _ in range(50):
        if not is_turned_over():
            buffer.publish("filler", bytes(4_000_000))
    eventually(is_turned_over, seconds=60)
    kill(rig, folder)


def back_up(rig, folder):
    with mock.patch.dict("os.environ", rig.server.environment):
        taken = program.run(folder / "report", rig.server, "take", "--name=a", "--keep=1", folder)
        rig.each(lambda _, buffer: buffer.clear())
        restored = program.run(folder / "report", rig.server, "restore", folder)
    assert taken["items"] == restored["items"] == sum(len(each.items) for each in rig.ledgers)
