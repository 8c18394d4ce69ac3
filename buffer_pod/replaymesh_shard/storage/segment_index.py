"""Which segment holds the latest copy of each item and topic."""

from __future__ import annotations

import bisect
import dataclasses
import operator
from collections import defaultdict

from replaymesh.engine import journal as j
from replaymesh.engine.checkpoints import ValueKey

_BEGIN, _END = operator.attrgetter("begin"), operator.attrgetter("end")


@dataclasses.dataclass(slots=True)
class Span:
    """Every live item with an id in [begin, end) is in this segment or, if spread, a later one."""

    begin: int
    end: int
    segment: int
    #: Such a span is joined to no other, so that none grows much beyond a segment's worth of items.
    is_spread: bool = False

    def joins(self, other: Span) -> bool:
        return self.segment == other.segment and not (self.is_spread or other.is_spread)


class SegmentIndex:
    def __init__(self) -> None:
        #: By table, in order and disjoint. No live item lies between two spans.
        self.spans: defaultdict[str, list[Span]] = defaultdict(list)
        #: In order of segment.
        self.topics: dict[ValueKey, int] = {}

    def note(self, entry: j.Durable, segment: int) -> None:
        if type(entry) is j.Wrote and entry.outcome is not None:
            for first, count in j.ID_RUN.iter_unpack(entry.outcome.added):
                if first != j.NO_ID:
                    self._assign(entry.table, first, first + count, segment, False)
        elif type(entry) is j.Copied:
            first = min(entry.first_segment or segment, segment)
            if entry.is_last:
                self._assign(entry.table, entry.begin, entry.end, first, first < segment)
                return
            # Where the earlier copies are damaged or gone, this one may be all that there is.
            for begin, end in self._gaps(entry.table, entry.begin, entry.end):
                self._assign(entry.table, begin, end, first, True)
        elif type(entry) is j.Published:
            self.topics.pop(entry.topic, None)
            self.topics[entry.topic] = segment
        elif type(entry) is j.StoredChunk:
            self.topics.pop(key := (entry.topic, entry.stamp, entry.index), None)
            self.topics[key] = segment
        elif type(entry) is j.DroppedChunks:
            dropped = (entry.topic, entry.stamp)
            self.topics = {key: at for key, at in self.topics.items() if key[:2] != dropped}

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

    def topics_in(self, segment: int) -> list[ValueKey]:
        names = []
        for name, place in self.topics.items():
            if place > segment:
                break
            names.append(name)
        return names

    def _gaps(self, table: str, begin: int, end: int) -> list[tuple[int, int]]:
        spans, gaps = self.spans[table], []
        low = bisect.bisect_right(spans, begin, key=_END)
        for span in spans[low : bisect.bisect_left(spans, end, key=_BEGIN)]:
            gaps.append((begin, span.begin))
            begin = span.end
        return [*gaps, (begin, end)]

    def _assign(self, table: str, begin: int, end: int, segment: int, is_spread: bool) -> None:
        spans, new = self.spans[table], Span(begin, end, segment, is_spread)
        if begin >= end:
            return
        if spans and spans[-1].end <= begin and spans[-1].joins(new):
            spans[-1].end = end
            return
        low = bisect.bisect_right(spans, begin, key=_END)
        high = bisect.bisect_left(spans, end, key=_BEGIN)
        pieces = [new]
        if low < high and spans[low].begin < begin:
            pieces.insert(0, dataclasses.replace(spans[low], end=begin))
        if low < high and spans[high - 1].end > end:
            pieces.append(dataclasses.replace(spans[high - 1], begin=end))
        if low and spans[low - 1].joins(pieces[0]):
            low -= 1
            pieces[0].begin = spans[low].begin
        spans[low:high] = pieces
