"""Which segment holds the latest copy of each item and topic."""

from __future__ import annotations

import bisect
import dataclasses
import operator
from collections import defaultdict

from replaymesh.engine import journal as j

_BEGIN, _END = operator.attrgetter("begin"), operator.attrgetter("end")


@dataclasses.dataclass(slots=True)
class Span:
    """A segment has every live item with an id in [begin, end)."""

    begin: int
    end: int
    segment: int


class SegmentIndex:
    def __init__(self) -> None:
        #: By table, in order and disjoint. No live item lies between two spans.
        self.spans: defaultdict[str, list[Span]] = defaultdict(list)
        #: In order of segment.
        self.topics: dict[str, int] = {}

    def note(self, entry: j.DurableEntry, segment: int) -> None:
        if type(entry) is j.Wrote and entry.outcome is not None:
            for first, count in j.ID_RUN.iter_unpack(entry.outcome.added):
                if first != j.NO_ID:
                    self._assign(entry.table, first, first + count, segment)
        elif type(entry) is j.Copied:
            self._assign(entry.table, entry.begin, entry.end, segment)
        elif type(entry) is j.Published:
            self.topics.pop(entry.topic, None)
            self.topics[entry.topic] = segment

    def first_span(self, segment: int) -> tuple[str, Span] | None:
        for table, spans in self.spans.items():
            for span in spans:
                if span.segment <= segment:
                    return table, span
        return None

    def forget(self, table: str, span: Span) -> None:
        """None of its items is live."""
        spans = self.spans[table]
        del spans[bisect.bisect_left(spans, span.begin, key=_BEGIN)]

    def topics_in(self, segment: int) -> list[str]:
        names = []
        for name, place in self.topics.items():
            if place > segment:
                break
            names.append(name)
        return names

    def _assign(self, table: str, begin: int, end: int, segment: int) -> None:
        spans = self.spans[table]
        if begin >= end:
            return
        if spans and spans[-1].segment == segment and spans[-1].end <= begin:
            spans[-1].end = end
            return
        low = bisect.bisect_right(spans, begin, key=_END)
        high = bisect.bisect_left(spans, end, key=_BEGIN)
        pieces = [Span(begin, end, segment)]
        if low < high and spans[low].begin < begin:
            pieces.insert(0, Span(spans[low].begin, begin, spans[low].segment))
        if low < high and spans[high - 1].end > end:
            pieces.append(Span(end, spans[high - 1].end, spans[high - 1].segment))
        if low and spans[low - 1].segment == pieces[0].segment:
            low -= 1
            pieces[0].begin = spans[low].begin
        spans[low:high] = pieces
