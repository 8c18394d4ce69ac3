"""Turns the readings of links.py into its results file's rows, and those into Markdown."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from benchmarks.report import Result, markdown, number
from benchmarks.timing import Reading
from tests.network.network import Link

#: The most that a call may take, in times its time on the wire.
MUST = 1.3


def result(link: Link, route: str, call: str, size: int, readings: Sequence[Reading]) -> Result:
    seconds = statistics.median(reading["seconds"] for reading in readings)
    return {
        "mbit": link.mbit,
        "delay_ms": link.delay_ms,
        "route": route,
        "call": call,
        "bytes": size,
        "seconds": seconds,
        "to_nominal": seconds / (size / link.bytes_in(1)),
        "to_bare_tcp": statistics.median(r["seconds"] / r["bare_seconds"] for r in readings),
        "crossed": statistics.median(reading["crossed"] for reading in readings) / size,
        "rounds": list(readings),
    }


def verdict(entry: Result) -> str:
    """With a long delay, TCP itself stays well under the nominal rate."""
    if entry["to_nominal"] <= MUST:
        return "reached"
    return "reached against TCP only" if entry["to_bare_tcp"] <= MUST else "**missed**"


def table(entries: Sequence[Result]) -> str:
    heads = ["Link", "Route", "Call", "MB", "Seconds", "To nominal", "To bare TCP", "Bytes sent"]
    lines = [
        [
            f"{entry['mbit']:,} Mbit/s" + (f", {ms} ms" if (ms := entry["delay_ms"]) else ""),
            entry["route"].replace("-", " "),
            entry["call"],
            number(entry["bytes"] / 1e6),
            number(entry["seconds"]),
            *(f"{entry[key]:.2f}x" for key in ("to_nominal", "to_bare_tcp", "crossed")),
            verdict(entry),
        ]
        for entry in entries
    ]
    return markdown([*heads, f"Within {MUST:g}x"], lines)
