"""Many tables on one served buffer, each with its ledger."""

import contextlib

import replaymesh as rm
from tests.pairs.ledger import Ledger


class Rig:
    """Its buffer has storage and encryption. Every other table is reached through one address."""

    def __init__(self, tables, directory, shards):
        self.ledgers = [Ledger(features, f"t{n}") for n, features in enumerate(tables)]
        self.directory = directory
        self.start(shards)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self, shards=None):
        spec = {"tables": [ledger.table for ledger in self.ledgers], "encryption": True}
        self.server = rm.serve(spec, shards=shards, memory="256Mi", directory=self.directory)
        self._buffers = {}

    def stop(self):
        with self.server:
            for buffer in self._buffers.values():
                buffer.close()

    def buffer(self, ledger):
        if ledger not in self._buffers:
            direct = self.ledgers.index(ledger) % 2 == 0
            self._buffers[ledger] = self.server.connect(ledger.table.name, seed=0, direct=direct)
        return self._buffers[ledger]

    def refill(self, ledger):
        buffer = self.buffer(ledger)
        buffer.clear()
        ledger.steps, ledger.episode_of, ledger.items = {}, {}, {}
        ledger.write(buffer, len(self.server.pids))
        return buffer

    def each(self, action):
        """Calls `action(ledger, buffer)` for every table."""
        for ledger in self.ledgers:
            with naming(ledger.features):
                action(ledger, self.buffer(ledger))


@contextlib.contextmanager
def naming(*what):
    try:
        yield
    except Exception as error:
        error.add_note(f"with {what}")
        raise
