"""Turns readings into the results file's rows, and those into Markdown."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from benchmarks.plan import Probe, Row
from benchmarks.timing import Reading

#: One entry of the results file's "rows".
Result = dict[str, Any]


class Metric(NamedTuple):
    unit: str
    higher_is_better: bool


METRICS = {
    "rate": Metric("/s", True),  # Items.
    "beside_rate": Metric("/s", True),  # Items of the other processes, together.
    "client_cpu": Metric(" µs", False),  # For each item.
    "server_cpu": Metric(" µs", False),
    "cpu": Metric(" µs", False),  # Of all clients and servers together.
    "p99": Metric(" ms", False),  # Of one call.
    "longest": Metric(" ms", False),
    "wait": Metric(" ms", False),  # For each batch, on average.
    "wire": Metric(" B", False),  # For each item.
    "resident": Metric(" B", False),
    "disk": Metric(" MB/s", True),
    "restore": Metric(" MB/s", True),
}


def _summary(readings: Sequence[Reading], metric: str) -> dict[str, Any]:
    """The metric's median and rounds, with the medians of all else that was read."""
    medians = {key: _rounded(statistics.median(r[key] for r in readings)) for key in readings[0]}
    rounds = [_rounded(reading[metric]) for reading in readings]
    return {"median": medians[metric], "rounds": rounds, "medians": medians}


def _rounded(value: float) -> float:
    return float(f"{value:.5g}")


def result(
    row: Row, readings: Mapping[Probe, Sequence[Reading]], failures: Mapping[Probe, str]
) -> Result:
    entry: Result = {
        key: getattr(row, key) for key in ("name", "metric", "must", "goal", "absolute")
    }
    if row.probe in failures:
        return entry | {"error": failures[row.probe]}
    if row.against and row.against in failures and not row.against.setup.base:
        return entry | {"error": failures[row.against]}
    entry["ours"] = _summary(readings[row.probe], row.metric)
    if row.against and row.against in failures:
        entry["base_error"] = failures[row.against]  # usually a feature that came later
    elif row.against:
        entry["against"] = {"name": row.against_name} | _summary(readings[row.against], row.metric)
        pairs = zip(entry["ours"]["rounds"], entry["against"]["rounds"], strict=False)
        entry["ratio"] = _rounded(statistics.median(ours / theirs for ours, theirs in pairs))
    return entry


def verdict(entry: Result) -> str:
    if "error" in entry:
        return "**FAILED**"
    if "base_error" in entry:
        return "no base"
    if entry["must"] is None or not (entry["absolute"] or "ratio" in entry):
        return ""
    figure = entry["ours"]["median"] if entry["absolute"] else entry["ratio"]
    sign = 1 if METRICS[entry["metric"]].higher_is_better else -1
    if entry["goal"] is not None and sign * figure >= sign * entry["goal"]:
        return "goal"
    return "reached" if sign * figure >= sign * entry["must"] else "**missed**"


def number(value: float, prefixes: bool = False) -> str:
    """Three significant digits."""
    value = float(f"{value:.3g}")
    for size, prefix in ((1e6, "M"), (1e3, "k")):
        if prefixes and value >= size:
            return f"{value / size:.3g}{prefix}"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def figure(value: float, metric: str) -> str:
    unit = METRICS[metric].unit
    return number(value, prefixes=unit == "/s") + unit


def _with_spread(summary: Mapping[str, Any], metric: str) -> str:
    text = figure(summary["median"], metric)
    width = max(summary["rounds"]) - min(summary["rounds"])
    return f"{text} ±{width / 2 / summary['median']:.0%}" if width and summary["median"] else text


def _target(entry: Result, key: str) -> str:
    if entry[key] is None:
        return ""
    sign = "≥" if METRICS[entry["metric"]].higher_is_better else "≤"
    return sign + (figure(entry[key], entry["metric"]) if entry["absolute"] else f"{entry[key]:g}x")


def markdown(heads: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    table = [heads, ["---"] * len(heads), *lines]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table[1] = ["-" * width for width in widths]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in table)


def figures_table(entries: Sequence[Result], targets: bool = True) -> str:
    heads = ["Benchmark", "ReplayMesh", "Against", "Ratio", "Must reach", "Goal", "Verdict"]
    lines = []
    for entry in entries:
        metric, against = entry["metric"], entry.get("against")
        lines.append(
            [
                entry["name"],
                _with_spread(entry["ours"], metric) if "ours" in entry else "",
                f"{against['name']}: {_with_spread(against, metric)}" if against else "",
                f"{number(entry['ratio'])}x" if against else "",
                _target(entry, "must"),
                _target(entry, "goal"),
                verdict(entry),
            ]
        )
    columns = len(heads) if targets else 4
    return markdown(heads[:columns], [line[:columns] for line in lines])


def costs_table(entries: Sequence[Result]) -> str:
    """What the rows that measure a rate or all CPU cost. In brackets is what a row is against."""
    heads = {
        "client_cpu": "Client CPU, µs/item",
        "server_cpu": "Server CPU, µs/item",
        "p99": "p99 of a call, ms",
        "wire": "Wire, B/item",
    }

    def cell(entry: Result, key: str) -> str:
        if key not in entry["ours"]["medians"]:
            return ""
        if key in ("server_cpu", "wire") and not entry["ours"]["medians"]["server_cpu"]:
            return ""
        ours = number(entry["ours"]["medians"][key])
        return (
            f"{ours} ({number(entry['against']['medians'][key])})" if "against" in entry else ours
        )

    lines = [
        [entry["name"], *(cell(entry, key) for key in heads)]
        for entry in entries
        if entry["metric"] in ("rate", "cpu") and "ours" in entry
    ]
    return markdown(["Benchmark", *heads.values()], lines) if lines else ""
