"""What a shard remembers so that a repeated message counts once."""

from __future__ import annotations

import itertools
from collections import OrderedDict

from replaymesh.protocol.messages import Written
from replaymesh.protocol.reasons import Reason

#: The least recently used are forgotten. A receipt matters only while its answer is in doubt.
_MAX_LANES = 32_768
_MAX_FINISHED = 8_192


class Receipts:
    def __init__(self) -> None:
        # A lane has one write under way at a time, so its last is the only one worth keeping.
        self._lanes: OrderedDict[int, tuple[int, Written]] = OrderedDict()
        self._finished: OrderedDict[int, None] = OrderedDict()

    def earlier_answer(self, lane: int, number: int) -> Written | None:
        last = self._lanes.get(lane)
        if last is None or last[0] < number:
            return None
        return last[1] if last[0] == number else Written(0, Reason.SUPERSEDED)

    def has_stored(self, lane: int, number: int, count: int) -> bool:
        last = self._lanes.get(lane)
        return last is not None and last[0] == number and last[1].count == count

    def note_write(self, lane: int, number: int, answer: Written) -> None:
        self._lanes[lane] = (number, answer)
        self._lanes.move_to_end(lane)
        if len(self._lanes) > _MAX_LANES:
            self._lanes.popitem(last=False)

    def has_finished(self, key: int) -> bool:
        return key in self._finished

    def note_finished(self, key: int) -> None:
        self._finished[key] = None
        if len(self._finished) > _MAX_FINISHED:
            self._finished.popitem(last=False)

    def lanes(self) -> list[tuple[int, int, int]]:
        return [(lane, number, answer.count) for lane, (number, answer) in self._lanes.items()]

    def finished(self) -> list[int]:
        return list(self._finished)

    def merge(self, lanes: list[tuple[int, int, int]], finished: list[int]) -> None:
        for lane, number, count in lanes:
            if self.earlier_answer(lane, number) is None:
                self.note_write(lane, number, Written(count))
        for key in finished:
            self.note_finished(key)

    def inherit(self, lanes: list[tuple[int, int, int]], finished: list[int]) -> None:
        """Of another shard's keys and this one's, the latest stay where not all fit."""
        self.merge(lanes, [])
        in_turn = itertools.chain(*itertools.zip_longest(finished[::-1], reversed(self._finished)))
        latest = [key for key in dict.fromkeys(in_turn) if key is not None][:_MAX_FINISHED]
        self._finished = OrderedDict.fromkeys(reversed(latest))
