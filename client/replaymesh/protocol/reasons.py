"""Why a shard refuses a request, or takes only part of a write.

On the wire a reason is text, so that a later release can add one: a name, and optionally ": " and
details for the user.
"""

from __future__ import annotations

import enum


class Reason(enum.StrEnum):
    #: Nothing was refused.
    NONE = ""
    #: A reason that only a later release knows.
    UNKNOWN = "unknown"

    # The table's rules.
    #: The replay ratio is beyond its tolerance.
    RATIO = "ratio"
    #: With `whenFull: block`: the shard's part of the capacity, its memory or volume is used up.
    FULL = "full"
    MEMORY = "memory"
    #: More would evict items, and the writer has said that another shard has room.
    WOULD_EVICT = "spill"
    #: There are too few items to draw.
    ITEMS = "items"
    #: Items have not reached the stage of an update, or the write before a draw is not stored.
    EARLY = "early"

    # The shard's condition.
    #: Too many bytes are on their way in or out.
    BUSY = "busy"
    LEAVING = "leaving"
    #: The log takes no writes. The details say why.
    STORAGE = "storage"

    # One side's knowledge is out of date.
    #: The shard does not know the table's fields.
    SCHEMA = "schema"
    #: The request is for another version of the config.
    EPOCH = "epoch"
    #: The table has been cleared or created anew.
    CHANGED = "changed"
    #: The shard's mass is far from the one by which the batch was split.
    MASS = "mass"
    #: The write continues a block that the shard has closed.
    CLOSED = "closed"
    #: The lease has ended.
    EXPIRED = "expired"

    # The request has come late, or twice.
    RECALLED = "recalled"
    SUPERSEDED = "superseded"
    REPEATED = "repeated"

    def because(self, details: str) -> str:
        return f"{self}: {details}"


_BY_NAME = {reason.value: reason for reason in Reason}


def parse(text: str) -> tuple[Reason, str]:
    """The reason, and its details."""
    name, _, details = text.partition(": ")
    return (_BY_NAME[name], details) if name in _BY_NAME else (Reason.UNKNOWN, text)
