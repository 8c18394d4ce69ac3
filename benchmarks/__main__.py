"""Runs the benchmarks, prints their tables and writes the results as JSON. See `make bench`."""

from __future__ import annotations

import argparse
import dataclasses
import json
import re
import signal
import sys
import time
from pathlib import Path

from benchmarks import report
from benchmarks.isolation import isolate
from benchmarks.machine import describe_machine
from benchmarks.plan import NEED_ISOLATION, OURS, WITH_TORCH, Row, Setup
from benchmarks.rows import SUITES, on
from benchmarks.runner import Suite
from benchmarks.workloads import WORK_DIRECTORY


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--only",
        default="",
        help="a regular expression, searched for in each row's 'suite: name'; 'targets' for"
        " the rows that have one",
    )
    parser.add_argument("--no-peers", action="store_true", help="leave out the other libraries")
    parser.add_argument("--base", metavar="COMMIT", help="compare with this, built in .venv-base")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.5, help="how long a usual round lasts")
    parser.add_argument("--output", type=Path, default=WORK_DIRECTORY / "results.json")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or not 0 < arguments.seconds <= 60:
        parser.error("a run needs at least one round, of more than 0 and at most 60 seconds")
    try:
        re.compile(arguments.only)
    except re.error as error:
        parser.error(f"--only is not a regular expression: {error}")
    return arguments


def against_base(row: Row, commit: str) -> Row:
    """The row, held to within a tenth of the same figure at another commit."""
    must = 0.9 if report.METRICS[row.metric].higher_is_better else 1.1
    return Row(row.name, row.probe, on(row.probe, base=True), commit, row.metric, must)


def needs_installing(setup: Setup) -> bool:
    return bool(setup.release) or setup.system not in (*OURS, "pyzmq")


def choose_rows(suite: str, arguments: argparse.Namespace) -> list[Row]:
    chosen = []
    for row in SUITES[suite]:
        targeted = arguments.only == "targets" and row.must is not None
        if not targeted and not re.search(arguments.only, f"{suite}: {row.name}"):
            continue
        if row.probe.setup.system in WITH_TORCH and (arguments.base or arguments.no_peers):
            continue
        if arguments.base:
            row = against_base(row, arguments.base)
        elif arguments.no_peers and row.against and needs_installing(row.against.setup):
            row = dataclasses.replace(row, against=None)
        chosen.append(row)
    return chosen


def run_suite(rows: list[Row], arguments: argparse.Namespace) -> list[report.Result]:
    with Suite(probe for row in rows for probe in (row.probe, row.against) if probe) as suite:
        suite.prepare()
        for number in range(arguments.rounds):
            print(".", end="", file=sys.stderr, flush=True)
            suite.run_round(number, arguments.seconds)
    return [report.result(row, suite.readings, suite.failures) for row in rows]


def main() -> int:
    arguments = parse_arguments()
    if sys.platform != "linux":
        sys.exit("the benchmarks read Linux's counters, and run only there")
    suites = {name: rows for name in SUITES if (rows := choose_rows(name, arguments))}
    if not suites:
        names = "\n".join(f"  {suite}: {row.name}" for suite in SUITES for row in SUITES[suite])
        sys.exit(f"no row matches {arguments.only!r}. The rows are:\n{names}")
    if not isolate():
        peers = {r.against.setup.system for rows in suites.values() for r in rows if r.against}
        if exposed := " and ".join(peer for peer in NEED_ISOLATION if peer in peers):
            sys.exit(f"`unshare` can't make a network namespace for {exposed}: use PEERS=no")
        print("No network namespace: other programs' traffic counts as ours.", file=sys.stderr)

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the contenders are stopped.
    WORK_DIRECTORY.mkdir(parents=True, exist_ok=True)
    run = describe_machine() | {"rounds": arguments.rounds, "seconds": arguments.seconds}
    entries = []
    for name, rows in suites.items():
        start = time.monotonic()
        print(f"{name} ", end="", file=sys.stderr, flush=True)
        entries += run_suite(rows, arguments)
        print(f" {time.monotonic() - start:.0f} s", file=sys.stderr)
    arguments.output.write_text(json.dumps({"run": run, "rows": entries}, indent=1) + "\n")
    print(f"\n{report.figures_table(entries)}\n\n{report.costs_table(entries)}\n")
    for kind, whose in (("base_error", f", at {arguments.base}"), ("error", "")):
        first_rows = {entry[kind]: entry["name"] for entry in reversed(entries) if kind in entry}
        for error, name in first_rows.items():
            print(f"{name}{whose}: {error}", file=sys.stderr)
    has_failed = any("error" in entry for entry in entries)
    return int(has_failed or all("base_error" in entry for entry in entries))


if __name__ == "__main__":
    sys.exit(main())
