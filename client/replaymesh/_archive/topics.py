"""Topics into an archive and out of it, a piece of a value at a time."""

from __future__ import annotations

import bisect
import contextvars
import dataclasses
import time
from collections.abc import Callable

from replaymesh._archive.file import Mark, RecordReader, RecordWriter, TopicHead, ValuePiece
from replaymesh.model.errors import ProtocolError
from replaymesh.model.values import manifest_in
from replaymesh.protocol import messages as m
from replaymesh.session.table_handle import TableHandle
from replaymesh.session.topic_streaming import TopicStream, topic_names
from replaymesh.session.topics import TopicClient, check_topic


def write_topics(records: RecordWriter, table: TableHandle, timeout: float | None) -> int:
    """Those of the table's buffer. Returns how many."""
    session = table.session
    with session.lock:
        names = topic_names(session, session.begin_wait(timeout))
        for name in names:
            TopicStream(session, name, _Sink(records), timeout).run(table.new_key)
    return len(names)


@dataclasses.dataclass
class _Sink:
    records: RecordWriter

    def begin(self, topic: str, version: int, size: int) -> None:
        self.records.add(TopicHead(topic, version, size))

    def write(self, piece: m.Payload) -> None:
        self.records.add(ValuePiece(), piece)


class SavedTopic:
    """Its value stays in the archive, and is checked again whenever a part of it is read."""

    def __init__(self, head: TopicHead, records: RecordReader) -> None:
        check_topic(head.name)
        self.name, self.version, self._size = head.name, head.version, head.bytes
        self._records = records
        #: For each piece: its record, and where in the value it ends.
        self._marks: list[Mark] = []
        self._ends = [0]
        self._last: tuple[int, bytes] | None = None

    def add_piece(self, mark: Mark, piece: bytes) -> None:
        if not 0 < len(piece) <= self._size - self._ends[-1]:
            raise ProtocolError(f"topic {self.name!r} has another size than it claims")
        if not self._marks and manifest_in(piece) is not None:
            raise ProtocolError(f"topic {self.name!r} has a manifest in place of its value")
        self._marks.append(mark)
        self._ends.append(self._ends[-1] + len(piece))

    def is_whole(self) -> bool:
        return self._ends[-1] == self._size

    def __len__(self) -> int:
        return self._size

    def read(self, begin: int, end: int) -> m.Payload:
        end = min(end, self._size)
        data, at = memoryview(bytearray(end - begin)), begin
        while at < end:
            number = bisect.bisect_right(self._ends, at) - 1
            if self._last is None or self._last[0] != number:
                # The caller has the session's lock, so a call of `buffer.aio` may not be suspended.
                read = contextvars.Context().run
                self._last = number, read(self._records.payload_at, self._marks[number])
            piece = memoryview(self._last[1])[at - self._ends[number] :][: end - at]
            data[at - begin : at - begin + len(piece)] = piece
            at += len(piece)
        if end == self._size:
            self._last = None
        return data.toreadonly()


class TopicLoader:
    """Making one checks that each value by itself fits the shards."""

    def __init__(self, table: TableHandle, saved: list[SavedTopic], timeout: float | None) -> None:
        self._session, self._saved, self._timeout = table.session, saved, timeout
        self._client = TopicClient(table.session, table.new_key, time.time)
        for topic in saved:
            with self._session.lock:
                self._client.check_room(topic.name, topic, self._session.begin_wait(timeout))

    def run(self, on_done: Callable[[str, int], None]) -> None:
        for topic in self._saved:
            with self._session.lock:
                self._client.restore(topic.name, topic, topic.version, self._timeout)
            on_done(topic.name, topic.version)
