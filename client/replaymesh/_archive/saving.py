"""Writing an archive, while the tables stay in use."""

from __future__ import annotations

from collections.abc import Sequence
from typing import BinaryIO, NamedTuple

from replaymesh._archive.file import End, Items, Progress, RecordWriter, TableHead
from replaymesh._archive.topics import write_topics
from replaymesh._places import Place, replacing
from replaymesh.model import _store
from replaymesh.model.settings.table import table_to_manifest
from replaymesh.session.scanner import Scanner
from replaymesh.session.table_handle import TableHandle


class Saved(NamedTuple):
    items: int
    topics: int
    bytes: int
    #: For each table that had any: how many items left it before they could be read.
    left: dict[str, int]


def save(
    place: Place,
    tables: Sequence[TableHandle],
    timeout: float | None,
    *,
    topics: bool = False,
) -> Saved:
    """An earlier archive is replaced only once the new one is whole and stored."""
    with replacing(place, "save", timeout) as file:
        saved = write_all(file, tables, timeout, topics=topics)
    # Such as of damaged items. Only now, as a warning may be raised as an error.
    tables[0].session.notices.issue()
    return saved


def write(file: BinaryIO, tables: Sequence[TableHandle], timeout: float | None) -> dict[str, int]:
    """Returns `Saved.left`."""
    return write_all(file, tables, timeout).left


def write_all(
    file: BinaryIO,
    tables: Sequence[TableHandle],
    timeout: float | None,
    progress: Progress | None = None,
    *,
    topics: bool = False,
) -> Saved:
    records = RecordWriter(file)
    # Before the items are chosen, so that none of them is too old for the saved policy version.
    topic_count = write_topics(records, tables[0], timeout) if topics else 0
    scanners = []
    for table in tables:
        with table.session.lock:
            scanners.append(Scanner(table, table.session.begin_wait(timeout)))
    # An item that moved to an earlier table between two of those starts is in neither count.
    for table, scanner in zip(tables[:-1], scanners, strict=False):
        with table.session.lock:
            scanner.extend(table.session.begin_wait(timeout))
    done, total = 0, sum(scanner.total for scanner in scanners)
    left = {}
    for table, scanner in zip(tables, scanners, strict=True):
        layout, missing = scanner.layout, scanner.total
        schema = None if layout is None else layout.schema.to_json()
        records.add(TableHead(table_to_manifest(table.settings), schema))
        chain = None if layout is None else _store.BatchChain(layout.store)
        while chain is not None:
            with table.session.lock:
                piece = scanner.next_piece(table.session.begin_wait(timeout))
            if piece is None:
                break
            batch, provenance = chain.link(piece.batch, piece.provenance)
            records.add(Items(piece.items, len(provenance)), batch, provenance)
            done, missing = done + piece.items, missing - piece.items
            if progress is not None:
                progress(done, total)
        if missing > 0:
            left[table.name] = missing
    records.add(End())
    return Saved(done, topic_count, records.bytes, left)


def describe_left(table: str, count: int) -> str:
    return (
        f"{count:,} of the items of table {table!r} left it during the save, and are not in the"
        " archive: to save them all, pause whatever evicts, consumes or deletes items"
    )
