"""A table as its senders see it: a client's writers, and a shard that hands items over."""

from __future__ import annotations

import random

from replaymesh.model.schema import Schema
from replaymesh.model.settings.table import Table
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Call
from replaymesh.protocol.connections import Connections


class RemoteTable:
    def __init__(self, connections: Connections, name: str | None, unique: random.Random) -> None:
        self.connections = connections
        self._config = connections.config
        self._first_epoch = self._config.epoch
        self._settings = self._config.table(name)
        self.name = self._settings.name
        #: For lanes and leases. Unlike the draws' randomness, it must differ between senders.
        self.unique = unique

    @property
    def settings(self) -> Table:
        """Of a table that has been removed, its last."""
        if self._config is not self.connections.config:
            self._config = self.connections.config
            if not self.is_removed():
                self._settings = self._config.table(self.name)
        return self._settings

    def is_removed(self) -> bool:
        """Also if another table has taken its name."""
        config = self.connections.config
        return bool(config.removed) and self.name in config.removed_since(self._first_epoch)

    def proposal(self, schema: Schema) -> m.ProposeSchema:
        return m.ProposeSchema(self.name, schema.to_json(), self._first_epoch)

    def new_key(self) -> int:
        return self.unique.getrandbits(62) + 1

    def post_write(self, shard: int, write: m.Write, batch: m.Payload, is_reserved: bool) -> Call:
        return self.connections.post_upload(shard, write, batch, is_reserved)
