"""Evictions from tables that spill, when the shard needs their room on the volume for other data.

The log grows with the other tables and the topics, and a table that nobody writes to must give way
too. It gives nothing up to other programs that fill the disk, as they may soon free it again.
"""

from __future__ import annotations

from replaymesh.engine import journal as j
from replaymesh.engine import memory
from replaymesh.engine.machine import Decision
from replaymesh.engine.state import ShardState
from replaymesh.protocol.messages import NO_LIMIT

#: A table may be over its allowance by one part in so many, which spares the log small entries.
_SLACK = 64


class VolumeShares:
    def __init__(self) -> None:
        self._volume_bytes = 0
        #: By table: how much of its excess is there because the volume has shrunk.
        self._excused: dict[str, int] = {}

    def enforce(self, state: ShardState) -> Decision[None]:
        before, self._volume_bytes = self._volume_bytes, memory.volume_bytes(state)
        for part in state.parts.values():
            if not part.spilled_bytes or part.settings.when_full != "evict":
                self._excused[part.name] = 0
                continue
            allowed = memory.spill_allowance(state, part)
            excess = max(0, part.spilled_bytes - allowed)
            # The cause of what a start finds is not known.
            excused = (
                excess
                if not before
                else self._excused.get(part.name, 0) + before - self._volume_bytes
            )
            excused = self._excused[part.name] = min(excess, max(0, excused))
            if excess - excused > allowed // _SLACK:
                yield j.Enforced(part.name, NO_LIMIT, None, allowed + excused)
