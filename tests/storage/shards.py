"""A shard with real files, in this process, that a test can stop at any point and start again."""

import dataclasses
import os
import time

import numpy as np

from replaymesh.model.budget import Budget
from replaymesh_shard.storage import Storage
from tests.storage.embedded import clients_of, new_state

#: Gives segments of 256 KiB.
SMALL_BUDGET = Budget(store_bytes=2 << 20, transit_bytes=1 << 20)


class Shard:
    def __init__(
        self, directory, config, budget=SMALL_BUDGET, ordinal=0, unix_time=None, last=None
    ):
        self.directory, self.config, self.budget = directory, config, budget
        self.storage = Storage(
            directory, config.uid, ordinal, budget, volume_bytes=config.volume_bytes
        )
        try:
            self.state = new_state(config, budget, self.storage, ordinal, unix_time)
            self.fractions = list(self.storage.restore(self.state, config, last))
        except BaseException:
            self.storage.close()
            raise
        self._skipped_seconds = 0.0
        self.tables = clients_of(self.state, self._between_requests)
        self.buffer = next(iter(self.tables.values()))

    def _between_requests(self, *_):
        self.storage.flush()
        self.maintain()

    def maintain(self, after_seconds=0.0):
        self._skipped_seconds += after_seconds
        return self.storage.maintain(time.monotonic() + self._skipped_seconds)

    def finish_maintenance(self):
        """Let maintenance run until it has nothing left to do."""
        calm_rounds = 0
        while calm_rounds < 3:
            is_busy = self.maintain(after_seconds=0.0 if calm_rounds == 0 else 1.0)
            if is_waiting := self._is_waiting_for_disk():
                time.sleep(0.001)
            calm_rounds = 0 if is_busy or is_waiting else calm_rounds + 1

    def _is_waiting_for_disk(self):
        """Maintenance pauses while too much is unsynced, and does not count that as work."""
        log = self.storage._log
        is_behind = log.written - log.synced > self.storage._max_unsynced_bytes // 2
        return log.is_deleting or (is_behind and log.sync_error is None)

    def kill(self):
        """Leave the files as SIGKILL would: with nothing more saved."""
        self.storage._state = None
        self.storage._log.write = lambda: False
        self.storage.close()

    def start_again(self, **changes):
        return Shard(self.directory, dataclasses.replace(self.config, **changes), self.budget)

    def after_kill(self, **changes):
        self.kill()
        return self.start_again(**changes)


def steps(numbers, padding_bytes=100):
    """Each step has its number, and bytes that follow from it."""
    numbers = np.asarray(numbers, np.int64)
    return {"number": numbers, "padding": _padding(numbers, padding_bytes)}


def _padding(numbers, size):
    return (numbers[:, None] + np.arange(size)).astype(np.uint8)


def contents(buffer):
    """Each item's number and priority, by id."""
    found = {}
    for batch in buffer.scan(4096):
        numbers, padding = batch["number"], batch["padding"]
        assert np.array_equal(padding, _padding(numbers, padding.shape[1]))
        values = zip(numbers.tolist(), batch.priorities.tolist(), strict=True)
        found.update(zip(batch.ids.tolist(), values, strict=True))
    return found


def numbers_in(buffer):
    return sorted(number for number, _ in contents(buffer).values())


def segments(directory):
    return sorted(directory.glob("*.log"))


def disk_bytes(directory):
    total = 0
    for path in segments(directory):
        try:
            total += os.stat(path).st_size
        except FileNotFoundError:
            continue
    return total
