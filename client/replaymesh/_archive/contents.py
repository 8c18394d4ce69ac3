"""What an archive holds: its topics and tables, checked and counted, and their items as pieces."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from replaymesh._archive.file import (
    Head,
    Items,
    Mark,
    RecordReader,
    TableHead,
    TopicHead,
    ValuePiece,
)
from replaymesh._archive.topics import SavedTopic
from replaymesh.model import _store
from replaymesh.model.errors import InvalidInput, ProtocolError
from replaymesh.model.layout import TableLayout
from replaymesh.model.schema import Schema
from replaymesh.model.settings.table import Table, table_from_manifest
from replaymesh.protocol.messages import NO_LIMIT

_ALL_AGES = (0, 2**63)


@dataclasses.dataclass
class SavedTable:
    settings: Table
    layout: TableLayout | None
    #: The items' arrivals, in rising order once the survey has ended.
    arrivals: bytearray = dataclasses.field(default_factory=bytearray)
    #: The bytes of an item that is too large to be sent, or 0.
    oversize_bytes: int = 0
    highest_version: int | None = None
    #: In a table with stages: the memory of the items that are through them all.
    finished_bytes: int = 0

    @property
    def count(self) -> int:
        return len(self.arrivals) // 8

    def ages(self) -> NDArray[np.int64]:
        return np.frombuffer(self.arrivals, "<i8")


@dataclasses.dataclass
class Contents:
    tables: dict[str, SavedTable] = dataclasses.field(default_factory=dict)
    topics: dict[str, SavedTopic] = dataclasses.field(default_factory=dict)
    #: The first record after the topics.
    first_table: Mark | None = None


def unpacked(
    records: Iterable[tuple[Head, bytes, Mark]],
) -> Iterator[tuple[SavedTable, _store.Table | None]]:
    """Each table with None, and then with each record's items, in a store that holds no others.

    The store keeps the end of one record for the next, and gives items that have no arrival one
    that follows from their place in the file.
    """
    saved = store = None
    for head, payload, _ in records:
        if isinstance(head, TableHead):
            settings = table_from_manifest(head.settings)
            schema = None if head.schema is None else Schema.from_json(head.schema)
            layout = None if schema is None else TableLayout(settings, schema)
            saved = SavedTable(settings, layout)
            store = None
            if layout is not None:
                store = _store.Table(layout.store, "uniform", "fifo", 0, _store.IdCounter(0), 0)
            yield saved, None
        elif isinstance(head, Items):
            if saved is None or store is None:
                raise ProtocolError("it has items of no table")
            end = max(0, len(payload) - head.provenance_bytes)
            batch, provenance = memoryview(payload)[:end], payload[end:]
            if store.insert(batch, 0, 0, NO_LIMIT, not provenance, 0.0, provenance) != head.count:
                raise ProtocolError("a record has another number of items than it claims")
            del batch, payload
            yield saved, store
            store.erase(store.ids_by_age(*_ALL_AGES, NO_LIMIT))


def survey(reader: RecordReader, max_bytes: int = NO_LIMIT) -> Contents:
    """Check all of an archive, and say what it holds. `max_bytes` is the most for one message."""
    contents = Contents()
    tables = contents.tables
    try:
        for saved, store in unpacked(_after_topics(reader, contents)):
            if store is not None:
                _take_note(saved, store, max_bytes)
            elif tables.setdefault(saved.settings.name, saved) is not saved:
                raise ProtocolError(f"it has table {saved.settings.name!r} twice")
    except ProtocolError as error:
        raise InvalidInput(f"it is damaged: {error}") from None
    for saved in tables.values():
        saved.ages().sort()
    return contents


def _after_topics(reader: RecordReader, contents: Contents) -> Iterator[tuple[Head, bytes, Mark]]:
    """The tables' records. The topics go into `contents`."""
    topic = None
    for head, payload, mark in reader.records():
        if not isinstance(head, TopicHead | ValuePiece):
            contents.first_table = contents.first_table or mark
            yield head, payload, mark
        elif contents.first_table is not None:
            raise ProtocolError("it has a topic after a table")
        elif isinstance(head, TopicHead):
            if head.name in contents.topics and contents.topics[head.name].is_whole():
                raise ProtocolError(f"it has topic {head.name!r} twice")
            topic = contents.topics[head.name] = SavedTopic(head, reader)
        elif topic is None:
            raise ProtocolError("it has a value of no topic")
        else:
            topic.add_piece(mark, payload)
        del payload
    for topic in contents.topics.values():
        if not topic.is_whole():
            raise ProtocolError(f"it has only a part of topic {topic.name!r}")


def _take_note(saved: SavedTable, store: _store.Table, max_bytes: int) -> None:
    saved.arrivals += store.arrivals_of(store.ids_by_age(*_ALL_AGES, NO_LIMIT))
    if (version := store.highest_version()) is not None:
        known = version if saved.highest_version is None else saved.highest_version
        saved.highest_version = max(known, version)
    if saved.settings.stages:
        saved.finished_bytes += _store.stage_counts(store)[0][-1][3]
    streams = _store.ALL_STREAMS if store.measure()[3] > max_bytes // 2 else b""
    while streams:
        batch, _, _, streams = store.export_streams(streams, NO_LIMIT, NO_LIMIT, max_bytes // 4)
        if len(batch) > max_bytes:
            saved.oversize_bytes = len(batch)
