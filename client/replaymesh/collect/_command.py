"""`replaymesh worker`: a worker process for a collector that runs elsewhere."""

from __future__ import annotations

import argparse
import logging
import os
import sys
from typing import NoReturn

import replaymesh as rm
from replaymesh.collect._player import import_factory
from replaymesh.collect._process import WorkerProcess, process_name
from replaymesh.collect._protocol import DEFAULT_QUEUE, check_queue


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(1, f"{self.prog}: {message} (see {self.prog} --help)\n")


def worker_main(argv: list[str]) -> int:
    """Run `replaymesh worker` with these arguments until it is stopped. Returns the exit code."""
    parser = _Parser(
        prog="replaymesh worker",
        description="Play episodes for a collector. The token comes from REPLAYMESH_TOKEN.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "factory",
        metavar="MODULE:FACTORY",
        help="a function from a seed to (environment, policy); the current folder is searched too",
    )
    parser.add_argument("--address", help="the buffer's address (default: REPLAYMESH_ADDRESS)")
    parser.add_argument(
        "--queue", default=DEFAULT_QUEUE, help="the collector's table (default: %(default)s)"
    )
    args = parser.parse_args(argv)

    sys.path.insert(0, os.getcwd())
    try:
        factory = import_factory(args.factory)
        logging.basicConfig(format="%(asctime)s %(message)s")
        logging.getLogger("replaymesh.collect").setLevel(logging.INFO)
        queue = rm.connect(args.address, table=args.queue)
        check_queue(queue)
        name = process_name()
        print(f"{name} is waiting for orders on table {args.queue!r}", flush=True)
        WorkerProcess(queue, factory, name).run()
    except rm.Error as error:
        print(f"replaymesh worker: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
