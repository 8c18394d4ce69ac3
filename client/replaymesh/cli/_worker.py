"""`replaymesh worker`: a worker process for a collector that runs elsewhere."""

from __future__ import annotations

import argparse
import logging
import os
import sys

import replaymesh as rm
from replaymesh.collect._player import import_factory
from replaymesh.collect._process import WorkerProcess, process_name
from replaymesh.collect._protocol import check_queue


def worker(options: argparse.Namespace) -> None:
    sys.path.insert(0, os.getcwd())
    factory = import_factory(options.factory)
    logging.getLogger("replaymesh.collect").setLevel(logging.INFO)
    queue = rm.connect(options.address, table=options.queue)
    check_queue(queue)
    name = process_name()
    print(f"{name} is waiting for orders on table {options.queue!r}", flush=True)
    WorkerProcess(queue, factory, name).run()
