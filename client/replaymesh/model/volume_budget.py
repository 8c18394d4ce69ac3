"""How a shard's volume is shared out between its log and the values of tables that spill."""

from __future__ import annotations

import math

from replaymesh.model.budget import Budget

#: A larger value of a table that spills is kept on the volume. Memory keeps this much for it.
MAX_KEPT_BYTES, STUB_BYTES = 256, 28
#: Of the room for value files, live values may take this share. The rest lets a file wait until
#: enough of it is dead for a rewrite to pay.
LIVE_SHARE = 0.75
_MIN_FILE_BYTES, _MAX_FILE_BYTES = 256 << 10, 128 << 20
#: A log levels off within twice its live data and three segments, and keeps four free.
_SEGMENTS = 7
#: One value file is being rewritten, and one written.
_FILES = 2


def stop_seconds(memory_bytes: int) -> int:
    """How long a clean stop may take to save overwrites, which can be all that a shard holds."""
    return memory_bytes // (32 << 20)


def segment_bytes(volume_bytes: int, budget: Budget) -> int:
    """Large, because each new segment makes every writer begin new blocks."""
    return max(_MIN_FILE_BYTES, min(budget.store_bytes // 8, volume_bytes // 32, _MAX_FILE_BYTES))


def value_file_bytes(volume_bytes: int) -> int:
    return max(_MIN_FILE_BYTES, min(volume_bytes // 128, _MAX_FILE_BYTES))


def room_for_files(volume_bytes: int, budget: Budget, held_bytes: int) -> int:
    """For value files, on a shard whose tables and topics take `held_bytes` of memory."""
    log = 2 * held_bytes + _SEGMENTS * segment_bytes(volume_bytes, budget)
    return max(0, volume_bytes - log - _FILES * value_file_bytes(volume_bytes))


def room_for_values(volume_bytes: int, budget: Budget, held_bytes: int) -> int:
    return int(LIVE_SHARE * room_for_files(volume_bytes, budget, held_bytes))


def volume_for(spilled_bytes: float, budget: Budget, held_bytes: int) -> int:
    """The reverse of `room_for_values`, to within a thousandth."""
    size = 0
    while (lack := spilled_bytes - room_for_values(size, budget, held_bytes)) > 0:
        size += math.ceil(max(lack, size / 1000))
    return size
