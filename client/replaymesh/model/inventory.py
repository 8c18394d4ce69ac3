"""What a shard last held, kept in a small JSON file apart from its log.

It outlives the shard's data, so a shard that starts without that data can say how much went. And
`serve` reads it to check that the data fits before it starts a shard.
"""

from __future__ import annotations

import msgspec


class TableInventory(msgspec.Struct, kw_only=True):
    size: int
    bytes: int
    #: Items that have ever entered, written or handed over.
    arrived: int
    lost: int
    spilled_bytes: int = 0


class Inventory(msgspec.Struct, kw_only=True):
    ordinal: int
    #: The shard's BufferConfig, as JSON.
    config: str
    #: Of tables and topics.
    bytes: int
    budget_bytes: int = 0
    #: Of `bytes`, those of topic values that are spread over the shards.
    chunk_bytes: int = 0
    tables: dict[str, TableInventory]
