"""`replaymesh save` and `replaymesh load`."""

from __future__ import annotations

import argparse
import contextlib
import sys

from replaymesh import _archive
from replaymesh._paths import place_to_read, place_to_write
from replaymesh._places import naming, opened, replacing
from replaymesh._whole_buffer import all_tables
from replaymesh.cli import _streams
from replaymesh.cli._progress import ProgressBar
from replaymesh.cli._text import counted, print_warnings, printable, size_text


def save(options: argparse.Namespace) -> None:
    place = None if options.path == "-" else place_to_write(options.path)
    if place is None:
        _streams.refuse_terminal(sys.stdout, "output")
    timeout = options.timeout
    with all_tables(options.address, timeout) as tables, contextlib.closing(ProgressBar()) as bar:
        with _streams.output() if place is None else replacing(place, "save", timeout) as file:
            saved = _archive.write_all(file, tables, timeout, bar, topics=options.topics)
        tables[0].session.notices.issue()
    topics = f" and {counted(saved.topics, 'topic')}" * options.topics
    print(
        f"Saved {counted(saved.items, 'item')}{topics} to"
        f" {printable(str(place or 'standard output'))} ({size_text(saved.bytes)}).",
        file=sys.stderr if place is None else sys.stdout,
    )
    print_warnings(_archive.describe_left(table, count) for table, count in saved.left.items())


def load(options: argparse.Namespace) -> None:
    place = None if options.path == "-" else place_to_read(options.path)
    if place is None:
        _streams.refuse_terminal(sys.stdin, "input")
    name, timeout = "standard input" if place is None else str(place), options.timeout
    with (
        all_tables(options.address, timeout) as tables,
        contextlib.closing(ProgressBar()) as bar,
        naming(f"load {name}"),
        _streams.whole_input() if place is None else opened(place, timeout) as file,
    ):
        plan = _archive.Load(
            file, tables, options.append, timeout, whole=True, topics=options.topics
        )
        results = plan.run(bar).values()
    loaded = sum(result.loaded for result, _ in results)
    topics = f" and {counted(len(plan.topics), 'topic')}" * bool(options.topics)
    dropped = f", and dropped {bar.done - loaded:,}" if bar.done > loaded else ""
    print(
        f"Loaded {counted(loaded, 'item')}{topics} from {printable(name)}{dropped}.",
        file=sys.stderr if place is None else sys.stdout,
    )
    print_warnings([message for _, messages in results for message in messages] + plan.warnings)
