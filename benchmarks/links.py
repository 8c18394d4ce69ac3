"""Times large calls on three shards over shaped links, against their time on the wire.

It needs root. See `make bench-links`.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks import links_report
from benchmarks.machine import describe_machine
from benchmarks.report import Result
from benchmarks.timing import Reading
from benchmarks.workloads import WORK_DIRECTORY, WrongData
from tests.network import data
from tests.network.bare_tcp import transfer
from tests.network.checks import no_shard_skipped
from tests.network.rig import Link, Rig, Route

LINKS = (Link(4), Link(100), Link(100, delay_ms=150), Link(1000))
ROUTES = (Route.DIRECT, Route.ONE_ADDRESS)
ROWS = 256
#: A payload takes this long at the link's rate, unless it would pass the shards' message limit.
WIRE_SECONDS, MAX_BYTES = 3, 100_000_000


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.links", description=__doc__)
    parser.add_argument(
        "--only", default="", help="a regular expression, searched for in each 'link route'"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--encryption", action="store_true")
    parser.add_argument("--output", type=Path, default=WORK_DIRECTORY / "links.json")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("a run needs at least one round")
    try:
        re.compile(arguments.only)
    except re.error as error:
        parser.error(f"--only is not a regular expression: {error}")
    return arguments


def timed(rig: Rig, call: Callable[..., Any], *arguments: object) -> tuple[Any, Reading]:
    before, start = rig.network.bytes(), time.perf_counter()
    outcome = call(*arguments)
    seconds = time.perf_counter() - start
    return outcome, {"seconds": seconds, "crossed": max(rig.network.bytes_once_quiet() - before)}


def run_round(
    rig: Rig, buffer: Any, bare: tuple[Any, Any], size: int, version: int
) -> Iterator[tuple[str, Reading]]:
    """Each call, beside a bare transfer of as many bytes in the same direction."""
    near, far = bare
    value, up = data.noise(version, size), {"bare_seconds": transfer(near, far, size)}
    yield "publish", timed(rig, buffer.publish, "policy", value, version)[1] | up

    down = {"bare_seconds": transfer(far, near, size)}
    message, reading = timed(rig, buffer.fetch, "policy")
    if data.version_of(message, size) != version:
        raise WrongData("an earlier value was fetched")
    yield "fetch", reading | down

    batch, reading = timed(rig, buffer.sample, ROWS)
    if len(data.numbers_in(batch)) != ROWS:
        raise WrongData("the batch is short")
    yield "sample", reading | down


def measure(link: Link, route: Route, arguments: argparse.Namespace) -> list[Result]:
    frame_bytes = min(link.bytes_in(WIRE_SECONDS), MAX_BYTES) // ROWS
    size, readings = ROWS * frame_bytes, defaultdict(list)
    with Rig(link, route, encryption=arguments.encryption) as rig:
        rig.beside_shards(data.fill, [ROWS] * 3, frame_bytes)
        near, far = rig.network.connected_pair()
        with near, far, no_shard_skipped(), rig.connect() as buffer:
            buffer.sample(1)  # Connecting is not timed, here or for the bare transfers.
            for version in range(1, 1 + arguments.rounds):
                print(".", end="", file=sys.stderr, flush=True)
                for call, reading in run_round(rig, buffer, (near, far), size, version):
                    readings[call].append(reading)
    return [links_report.result(link, route, call, size, each) for call, each in readings.items()]


def main() -> None:
    arguments = parse_arguments()
    if sys.platform != "linux" or os.geteuid():
        sys.exit("shaping links needs Linux and root")
    cases = {f"{link} {route}": (link, route) for link in LINKS for route in ROUTES}
    chosen = [name for name in cases if re.search(arguments.only, name)]
    if not chosen:
        sys.exit(f"nothing matches {arguments.only!r}. There are: {', '.join(cases)}")
    run = describe_machine() | {"rounds": arguments.rounds, "encryption": arguments.encryption}
    entries = []
    for name in chosen:
        print(f"{name} ", end="", file=sys.stderr, flush=True)
        entries += measure(*cases[name], arguments)
        print(file=sys.stderr)
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    arguments.output.write_text(json.dumps({"run": run, "rows": entries}, indent=1) + "\n")
    print(f"\n{links_report.table(entries)}\n")


if __name__ == "__main__":
    main()
