"""A shard's append-only log: what lets it be killed without losing an acknowledged item."""

from replaymesh_shard.storage.directory import UnusableDirectory
from replaymesh_shard.storage.replay import read_inventory
from replaymesh_shard.storage.storage import Storage

__all__ = ["Storage", "UnusableDirectory", "read_inventory"]
