"""How a shard's memory limit is shared out."""

from __future__ import annotations

import dataclasses
import math

NO_LIMIT = 2**62

#: The interpreter and its libraries, and 1,000 connections each with a small message under way.
_FIXED_BYTES = 120 << 20
MAX_TRANSIT_BYTES = 1 << 30
#: The rest is left for the allocator's gaps.
_USABLE_SHARE = 0.85
#: This share of the store's budget is reserved for the tables in equal parts, used or not.
RESERVED_SHARE = 0.25


@dataclasses.dataclass(frozen=True)
class Budget:
    #: For tables, with their indexes, and topics.
    store_bytes: int
    #: For requests on their way in, and as much again for replies on their way out. So this is
    #: also the largest item, topic value, or share of a batch.
    transit_bytes: int

    @property
    def comfortable_bytes(self) -> int:
        """A process that is larger than this should give its free memory back to the system."""
        return _FIXED_BYTES // 2 + self.store_bytes + self.transit_bytes

    @staticmethod
    def for_memory(memory_bytes: int) -> Budget:
        spare = memory_bytes - _FIXED_BYTES
        transit = min(spare // 8, MAX_TRANSIT_BYTES)
        return Budget(int((spare - 2 * transit) * _USABLE_SHARE), transit)

    @staticmethod
    def memory_for(store_bytes: float) -> int:
        """The reverse of `for_memory`: the least memory that leaves this much for the store."""
        usable = store_bytes / _USABLE_SHARE
        spare = min(usable / (1 - 2 / 8), usable + 2 * MAX_TRANSIT_BYTES)
        return min(_FIXED_BYTES + math.ceil(spare) + 8, NO_LIMIT)


UNLIMITED = Budget(NO_LIMIT, NO_LIMIT)
