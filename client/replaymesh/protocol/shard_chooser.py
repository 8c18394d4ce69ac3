"""Which shard gets an outbox's next write, and on what terms.

Shards take turns, the emptiest first, and once all are full the one with the oldest item. After a
refusal the others are tried, and only once enough have refused does a write wait at one, or make
it evict.
"""

from __future__ import annotations

import math

from replaymesh.model.settings.table import block_items, has_any_length, holds_writers_back
from replaymesh.protocol import messages as m
from replaymesh.protocol.remote_table import RemoteTable

#: How many shards are tried before the writer waits at one.
SHARDS_TRIED = 8
#: A writer hears from a shard only by writing to it, so it tries one that was handing over again.
_MOVING_SECONDS = 0.5
_PAUSE_SECONDS = 0.02
#: One turn in so many ignores age, or a shard whose clock is far ahead would never get items.
_TURNS_BY_AGE = 16
#: A stream's turn, as a multiple of the steps that the next shard repeats.
_WANTED_ROWS_PER_REPEATED_ROW, _LEAST_ROWS_PER_REPEATED_ROW = 48, 24


class ShardChooser:
    def __init__(self, table: RemoteTable, streams: int = 1, pinned: int | None = None) -> None:
        self.shard = table.unique.randrange(table.connections.config.shards)
        #: Why the last refusal came, and how many there have been since items were last taken.
        self.reason = ""
        self.refusals = 0
        #: It gets each turn unless it has just refused.
        self.preferred: int | None = None
        self._refusers: set[int] = set()
        self._full_turns = 0
        self._began_with_room = False
        self._table, self._connections = table, table.connections
        self._streams, self._pinned = streams, pinned
        #: None once the turn is over.
        self._items_this_turn: int | None = None
        self._paused_until = 0.0
        self._open: list[int] = []
        self._open_among: list[int] | None = None

    def open_shards(self) -> list[int]:
        # The list of reachable shards is made anew at each change, also of the config.
        if self._open_among is not (reachable := self._connections.reachable):
            writable = range(self._connections.config.shards)
            self._open_among = reachable
            self._open = [s for s in reachable if s in writable and self._pinned in (None, s)]
        return self._open

    def is_paused(self) -> bool:
        return self.refusals > 0 and self._connections.now() < self._paused_until

    def choose(self, shards: list[int]) -> bool:
        """Pick one of `shards`, and return whether it is another than before."""
        goes_on = self._items_this_turn is not None and self.shard in shards
        if goes_on and (len(shards) == 1 or not self._has_filled_up()):
            return False
        previous = self.shard
        in_turn = sorted(shards, key=lambda shard: (shard <= previous, shard))
        untried = [shard for shard in in_turn if shard not in self._refusers]
        self.shard = self._best_of(untried) if untried else in_turn[0]
        self._items_this_turn, self._began_with_room = 0, self._fill(self.shard) < math.inf
        return self.shard != previous

    def _has_filled_up(self) -> bool:
        return self._began_with_room and self._fill(self.shard) == math.inf

    def _best_of(self, shards: list[int]) -> int:
        if self.preferred in shards:
            return self.preferred
        emptiest = min(shards, key=self._fill)
        if self._fill(emptiest) < math.inf or self._table.settings.remover != "fifo":
            return emptiest
        self._full_turns += 1
        if self._full_turns % _TURNS_BY_AGE == 0:
            return shards[self._full_turns // _TURNS_BY_AGE % len(shards)]
        statuses = self._connections.statuses[self._table.name]
        oldest = min(shards, key=lambda shard: statuses[shard].oldest_arrival)
        # A shard of release 0.1.0 gives no arrival.
        return oldest if statuses[oldest].oldest_arrival else emptiest

    def terms(self, shards: list[int]) -> tuple[bool, bool]:
        """Whether to wait at the shard, and whether it should take only what evicts nothing."""
        if self.refusals >= len(shards) or self.refusals >= SHARDS_TRIED:
            return True, False
        if len(shards) == 1:
            return False, False
        # One that was handing items over has, or soon will have, room.
        statuses = self._connections.statuses[self._table.name]
        others = (shard for shard in shards if shard != self.shard)
        return False, any(self._fill(s) < math.inf or statuses[s].is_moving for s in others)

    def limits(self, items: int, shard_count: int, repeated_rows: int) -> tuple[int, int]:
        """How many items are left of this turn, and the most for one message."""
        if shard_count == 1:
            return m.NO_LIMIT, m.NO_LIMIT
        settings = self._table.settings
        part = max(1, settings.capacity // shard_count)
        repeated = repeated_rows * self._streams // settings.stride * (not has_any_length(settings))
        turn = max(
            64,
            block_items(settings, shard_count, self._streams) * self._streams,
            min(part, _WANTED_ROWS_PER_REPEATED_ROW * repeated),
        )
        most = max(turn, -(-items // shard_count))
        done = self._items_this_turn or 0
        if holds_writers_back(settings):
            return turn - done, most
        # In a small table, one shard must not get a run of items that evict each other.
        turns = max(1, part // max(1, _LEAST_ROWS_PER_REPEATED_ROW * repeated))
        longest = max(1, part // min(4, turns))
        if turns < 4 and turn >= longest:
            # A turn that divides the part exactly replaces just what an earlier one has brought.
            return longest - done, max(1, longest - done)
        return min(turn, longest) - done, min(most, longest)

    def turn_to(self, shard: int) -> None:
        """It has said that it has room."""
        self.shard, self._items_this_turn, self._began_with_room = shard, 0, False

    def end_turn(self) -> None:
        self._items_this_turn = None

    def note_taken(self, shard: int, count: int) -> None:
        self.reason, self.refusals = "", 0
        self._refusers.clear()
        if self._items_this_turn is not None:
            self._items_this_turn += count

    def note_refusal(self, shard: int, reason: str, has_waited: bool) -> None:
        self.reason = reason
        self.refusals += 1
        self._refusers.add(shard)
        self.end_turn()
        # Twice round and refused at once: asking again straight away would spin.
        if not has_waited and self.refusals > 2 * len(self.open_shards()):
            self._paused_until = self._connections.now() + _PAUSE_SECONDS

    def _fill(self, shard: int) -> float:
        """How full the shard was, or infinity if it had no room. An unknown one counts as empty."""
        connections, name = self._connections, self._table.name
        status = connections.statuses[name].get(shard)
        if status is None:
            return 0.0
        if status.is_moving:
            is_old = connections.now() > connections.status_times[name][shard] + _MOVING_SECONDS
            return 0.0 if is_old else math.inf
        return status.size / status.capacity if status.has_room else math.inf
