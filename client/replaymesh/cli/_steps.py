"""`replaymesh export` and `replaymesh import`."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util

import replaymesh as rm
from replaymesh._paths import place_to_read, place_to_write
from replaymesh.cli._progress import ProgressBar
from replaymesh.cli._text import counted, print_warnings, printable, size_text
from replaymesh.model.extras import how_to_install


def export(options: argparse.Namespace) -> None:
    _require_pyarrow()
    from replaymesh import _parquet

    path = place_to_write(_not_a_stream(options.path))
    with _connect(options) as buffer, contextlib.closing(ProgressBar()) as bar:
        result = _parquet.export(path, buffer._table, options.timeout, bar)
    steps = f"{counted(result.steps, 'step')} of {counted(result.episodes, 'episode')}"
    print(f"Exported {steps} to {printable(str(path))} ({size_text(result.bytes)}).")
    print_warnings(result.warnings)


def import_(options: argparse.Namespace) -> None:
    _require_pyarrow()
    from replaymesh import _parquet

    place = place_to_read(_not_a_stream(options.path))
    choices = _parquet.Choices(options.episode, options.step, tuple(options.skip or ()))
    checking, writing = ProgressBar("step", " checked"), ProgressBar("step", " written")

    def progress(is_checking: bool, done: int, total: int) -> None:
        (checking if is_checking else writing)(done, total)
        if is_checking and done == total:
            checking.close()

    with _connect(options) as buffer, contextlib.closing(writing), contextlib.closing(checking):
        try:
            result = _parquet.import_steps(place, buffer._table, choices, options.timeout, progress)
        except rm.InvalidInput:
            checking.abandon()
            raise
        table = buffer.settings.name
    steps = f"{counted(result.steps, 'step')} of {counted(result.episodes, 'episode')}"
    print(
        f"Imported {steps} from {printable(options.path)} into table {table!r}, as"
        f" {counted(result.items, 'item')}."
    )
    print_warnings(result.warnings)


def _not_a_stream(path: str) -> str:
    if path == "-":
        raise rm.InvalidInput("Parquet cannot be piped: give a file or a URL, or ./- for that name")
    return path


def _require_pyarrow() -> None:
    if not all(map(importlib.util.find_spec, ("pyarrow", "PIL"))):
        raise rm.Error(f"Parquet needs pyarrow and Pillow: {how_to_install('parquet')}")


def _connect(options: argparse.Namespace) -> rm.Buffer:
    return rm.connect(options.address, table=options.table, timeout=options.timeout)
