"""A table as its senders see it: a client's writers, and a shard that hands items over."""

from __future__ import annotations

import random

from replaymesh.model.schema import Schema
from replaymesh.model.settings.table import draws_distinct, is_ordered
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Call
from replaymesh.protocol.connections import Connections


class RemoteTable:
    def __init__(self, connections: Connections, name: str | None, unique: random.Random) -> None:
        self.connections = connections
        self._first_epoch = connections.config.epoch
        self.name = connections.config.table(name).name
        #: For lanes and leases. Unlike the draws' randomness, it must differ between senders.
        self.unique = unique
        self.follow_config()
        connections.config_followers.add(self)

    def follow_config(self) -> None:
        """A table that has been removed keeps its last settings."""
        if not self.is_removed():
            self.settings = settings = self.connections.config.table(self.name)
            self.is_ordered, self.draws_distinct = is_ordered(settings), draws_distinct(settings)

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
