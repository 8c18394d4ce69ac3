"""What all entries have in common, and the journal that keeps the durable ones.

`decide` makes entries and `apply` carries them out, both live and on restore. Where the store has
a choice, such as which items to evict, a new entry has no `outcome`: applying it lets the store
choose and fills the outcome in. A logged entry has one, and applying it repeats that choice.

The encoding follows the rule in `messages`: fields may be added at the end, with defaults.
"""

from __future__ import annotations

import struct
from typing import ClassVar, Protocol

import msgspec

from replaymesh.protocol.messages import Count, Payload

#: Consecutive ids: the first, and how many.
ID_RUN = struct.Struct("<QQ")
#: Starts a run of items that were dropped on arrival, and so have no ids.
NO_ID = 2**63


class Record(msgspec.Struct, array_like=True, gc=False):
    pass


class Entry(Record):
    """A change. One that is not Durable is too frequent to log, or means nothing after a restart.

    Checkpoints save what matters of those.
    """

    #: Whether a sampler that waits for its table to change is answered.
    wakes_samplers: ClassVar[bool] = True
    #: In most tables a draw changes none of the store's figures, so they are not read again.
    is_draw: ClassVar[bool] = False


class Durable(Entry):
    """A change that is logged."""

    #: Whether the state holds on to the payload, so that a restore must give it a copy.
    keeps_payload: ClassVar[bool] = False


class Outcome(Record):
    """What the store made of an entry."""

    #: The table's size afterwards.
    size: Count
    evicted_for_capacity: Count = 0
    evicted_for_memory: Count = 0
    evicted_for_lag: Count = 0
    #: Both are packed ID_RUNs, and are empty on a shard that has no journal.
    added: bytes = b""
    removed: bytes = b""
    default_priority: float = 1.0
    evicted_for_volume: Count = 0


class Journal(Protocol):
    @property
    def problem(self) -> str | None:
        """Why writers should wait, such as a disk that is nearly full."""

    @property
    def is_failing(self) -> bool:
        """Whether the last flush failed. Then there is also a `problem`."""

    def append(self, entry: Durable, payload: Payload = b"") -> None:
        """Never fails: an entry that cannot be written yet is kept."""

    def flush(self) -> bool:
        """Whether every entry would now survive the process being killed."""

    def retract(self) -> None:
        """Drop the last entry, right after a flush has failed. No restore will ever see it."""
