"""A table as its senders see it: a client's writers, and a shard that hands items over."""

from __future__ import annotations

import random

from replaymesh.model.settings.table import Table
from replaymesh.protocol.connections import Connections


class RemoteTable:
    def __init__(self, connections: Connections, name: str | None, unique: random.Random) -> None:
        self.connections = connections
        self._config = connections.config
        self._settings = self._config.table(name)
        self.name = self._settings.name
        #: For lanes and leases. Unlike the draws' randomness, it must differ between senders.
        self.unique = unique

    @property
    def settings(self) -> Table:
        if self._config is not self.connections.config:
            self._config = self.connections.config
            self._settings = self._config.table(self.name)
        return self._settings

    def new_key(self) -> int:
        return self.unique.getrandbits(62) + 1

    def before_write(self) -> None:
        """Called before each write is sent, for whatever must reach the shards ahead of it."""
