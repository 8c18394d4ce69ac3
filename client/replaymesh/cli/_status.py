"""`replaymesh status`: the shards, the tables, and below them what holds the run up."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import time

import msgspec

from replaymesh.cli._survey import take_reading
from replaymesh.cli._text import columns, number_text, printable, size_text
from replaymesh.model.errors import InvalidInput, Timeout
from replaymesh.model.summary import Reading, ShardSummary, Summary, TableSummary, summarize
from replaymesh.transport.credentials import ADDRESS_VARIABLE

_CLEAR_SCREEN = "\x1b[H\x1b[2J"
#: With more shards, the ready ones beyond these are only counted, so that all fits on a screen.
_SHARDS_SHOWN = 16
_TOPICS_SHOWN = 8
_SHARD_HEADINGS = ("SHARD", "ENDPOINT", "STATE", "ITEMS", "MEMORY")
_TABLE_HEADINGS = ("TABLE", "ITEMS", "INSERTS/S", "SAMPLES/S", "RATIO", "AGE", "STALE", "EVICTED")
_STAGE_HEADINGS = ("TABLE", "STAGE", "WAITING", "CLAIMED")


def status(options: argparse.Namespace) -> None:
    address = options.address or os.environ.get(ADDRESS_VARIABLE)
    if not address:
        raise InvalidInput(f"give the buffer's address, or set {ADDRESS_VARIABLE}")
    if not options.watch:
        _show_next(address, None, options)
        return
    before = None
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            try:
                before = _show_next(address, before, options)
            except Timeout as error:  # A restart is among the things that people watch.
                print(f"replaymesh status: {printable(str(error))}", file=sys.stderr)


def _show_next(address: str, before: Reading | None, options: argparse.Namespace) -> Reading:
    before = before or take_reading(address, options.timeout)
    time.sleep(options.interval)
    after = take_reading(address, options.timeout)
    summary = summarize(before, after)
    if options.json:
        text = msgspec.json.encode(summary).decode()
    else:
        text = "\n".join(map(printable, render(summary)))
        if options.watch:
            heading = f"{printable(address)} at {time.strftime('%X')}"
            text = f"{_CLEAR_SCREEN * sys.stdout.isatty()}{heading}\n\n{text}\n"
    print(text, flush=True)
    return after


def render(summary: Summary) -> list[str]:
    shown = [s for s in summary.shards if s.ordinal < _SHARDS_SHOWN or s.state != "ready"]
    rows: list[tuple[str, ...]] = [_SHARD_HEADINGS, *map(_shard_row, shown)]
    if any(shard.spill_budget_bytes is not None for shard in shown):
        cells = ["SPILLED", *map(_spilled_cell, shown)]
        rows = [(*row, cell) for row, cell in zip(rows, cells, strict=True)]
    lines = columns(rows)
    if hidden := len(summary.shards) - len(shown):
        lines.append(f"and {hidden} more, ready")
    rows = [_TABLE_HEADINGS, *map(_table_row, summary.tables)]
    if any(table.leased or table.stages for table in summary.tables):
        cells = ["LEASED", *(f"{table.leased:,}" for table in summary.tables)]
        rows = [(*row[:2], cell, *row[2:]) for row, cell in zip(rows, cells, strict=True)]
    lines += ["", *columns(rows)]
    if stages := [
        (table.name, stage.name, f"{stage.waiting:,}", f"{stage.claimed:,}")
        for table in summary.tables
        for stage in table.stages
    ]:
        lines += ["", *columns([_STAGE_HEADINGS, *stages])]
    if summary.topics:
        topics = [f"{name} (version {version})" for name, version in sorted(summary.topics.items())]
        more = f" and {len(topics) - _TOPICS_SHOWN} more" * (len(topics) > _TOPICS_SHOWN)
        if spread := sum(shard.spread_topic_bytes for shard in summary.shards):
            more += f"; {size_text(spread)} spread over the shards"
        lines += ["", f"Topics: {', '.join(topics[:_TOPICS_SHOWN])}{more}"]

    notes = [f"shard {s.ordinal}: {s.problem}" for s in summary.shards if s.problem]
    if absent := [str(s.ordinal) for s in summary.shards if s.state == "unreachable"]:
        notes.append(f"shard {', '.join(absent)}: no answer, so those items are not counted")
    notes += [f"{table.name}: {note}" for table in summary.tables for note in table.notes]
    return [*lines, "", *notes] if notes else lines


def _shard_row(shard: ShardSummary) -> tuple[str, ...]:
    start = (str(shard.ordinal), shard.endpoint, shard.state)
    if shard.items is None:
        return (*start, "-", "-")
    memory = f"{size_text(shard.bytes or 0)} of {size_text(shard.budget_bytes or 0)}"
    return (*start, f"{shard.items:,}", memory)


def _spilled_cell(shard: ShardSummary) -> str:
    if shard.spill_budget_bytes is None:
        return "-"
    return f"{size_text(shard.spilled_bytes or 0)} of {size_text(shard.spill_budget_bytes)}"


def _table_row(table: TableSummary) -> tuple[str, ...]:
    target = f" (set: {table.samples_per_insert:g})" if table.samples_per_insert else ""
    evicted = [f"{count:,} {cause}" for cause, count in table.evicted.items() if count]
    age = table.sampled_age_seconds
    return (
        table.name,
        f"{table.size:,} of {table.capacity:,} ({100 * table.size // table.capacity}%)",
        number_text(table.inserts_per_second),
        number_text(table.samples_per_second),
        number_text(table.replay_ratio) + target,
        "-" if age is None else f"{number_text(age)} s",
        f"{table.stale_updates:,}",
        ", ".join(evicted) or "0",
    )
