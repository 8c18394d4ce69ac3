"""`replaymesh save` and `replaymesh load`."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator

import replaymesh as rm
from replaymesh import _archive
from replaymesh._paths import path_to_write
from replaymesh.cli._progress import ProgressBar
from replaymesh.cli._survey import ask_config
from replaymesh.cli._text import counted, printable, size_text
from replaymesh.session.table_handle import TableHandle


def save(options: argparse.Namespace) -> None:
    path = path_to_write(options.path)
    with _all_tables(options) as tables, contextlib.closing(ProgressBar()) as bar:
        left = _archive.save(path, tables, options.timeout, bar)
    size = size_text(os.path.getsize(path))
    print(f"Saved {counted(bar.done, 'item')} to {printable(path)} ({size}).")
    for table, count in left.items():
        print(printable(f"Warning: {_archive.describe_left(table, count)}."), file=sys.stderr)


def load(options: argparse.Namespace) -> None:
    with _all_tables(options) as tables, contextlib.closing(ProgressBar()) as bar:
        results = _archive.load(
            options.path, tables, options.append, options.timeout, bar, whole=True
        ).values()
    loaded = sum(result.loaded for result, _ in results)
    dropped = f", and dropped {bar.done - loaded:,}" if bar.done > loaded else ""
    print(f"Loaded {counted(loaded, 'item')} from {printable(options.path)}{dropped}.")
    for message in (message for _, messages in results for message in messages):
        print(printable(f"Warning: {message}."), file=sys.stderr)


@contextlib.contextmanager
def _all_tables(options: argparse.Namespace) -> Iterator[list[TableHandle]]:
    config = ask_config(options.address, options.timeout)
    first, *others = (table.name for table in config.tables)
    with rm.connect(options.address, table=first, timeout=options.timeout) as buffer:
        # One session serves all tables, so that many tables need no more connections than one.
        table = buffer._table
        with table.session.lock:
            handles = [TableHandle(table.session, name, table.unique) for name in others]
        yield [table, *handles]
