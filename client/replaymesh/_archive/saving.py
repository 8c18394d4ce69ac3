"""Writing an archive, while the tables stay in use."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import BinaryIO

from replaymesh._archive.file import End, Items, Progress, RecordWriter, TableHead
from replaymesh._archive.replacing import replacing
from replaymesh.model import _store
from replaymesh.model.settings.table import table_to_manifest
from replaymesh.session.scanner import Scanner
from replaymesh.session.table_handle import TableHandle


def save(
    path: str | os.PathLike[str],
    tables: Sequence[TableHandle],
    timeout: float | None,
    progress: Progress | None = None,
) -> dict[str, int]:
    """As `write`. An earlier file is replaced only once the new one is whole and on disk."""
    with replacing(path, "save") as file:
        left = write(file, tables, timeout, progress)
    # Such as of damaged items. Only now, as a warning may be raised as an error.
    for table in tables:
        table.session.notices.issue()
    return left


def write(
    file: BinaryIO,
    tables: Sequence[TableHandle],
    timeout: float | None,
    progress: Progress | None = None,
) -> dict[str, int]:
    """Returns, for each table that had any, how many items left it before they could be read."""
    scanners = []
    for table in tables:
        with table.session.lock:
            scanners.append(Scanner(table, table.session.begin_wait(timeout)))
    # An item that moved to an earlier table between two of those starts is in neither count.
    for table, scanner in zip(tables[:-1], scanners, strict=False):
        with table.session.lock:
            scanner.extend(table.session.begin_wait(timeout))
    done, total = 0, sum(scanner.total for scanner in scanners)
    records, left = RecordWriter(file), {}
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
    return left


def describe_left(table: str, count: int) -> str:
    return (
        f"{count:,} of the items of table {table!r} left it during the save, and are not in the"
        " archive: to save them all, pause whatever evicts, consumes or deletes items"
    )
