"""The shard's command line. The operator and `rm.serve` use it; it is not a public interface."""

from __future__ import annotations

import os

# Before NumPy loads: a shard does no linear algebra, and idle BLAS threads take memory.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import argparse
import contextlib
import gc
import logging
import resource
import signal
import sys
from pathlib import Path

from replaymesh_shard import quick_start

with quick_start.importing():
    import msgspec

    from replaymesh.model.budget import Budget
    from replaymesh.model.config import DATA_PORT, EXIT_UNUSABLE, BufferConfig
    from replaymesh.model.errors import Error
    from replaymesh_shard.inventory_file import InventoryFile
    from replaymesh_shard.listener import Listener
    from replaymesh_shard.logs import log_as_json
    from replaymesh_shard.server import Server

log = logging.getLogger("replaymesh")

#: macOS has no hard limit, but refuses a soft one above this.
_MOST_DESCRIPTORS = 10_240


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m replaymesh_shard")
    add = parser.add_argument
    add("--config", type=Path, required=True, help="the buffer's config, as JSON")
    add(
        "--ordinal", type=_ordinal, required=True, help="a number, or a pod's name that ends in one"
    )
    add("--memory", type=int, required=True, help="the process's limit, in bytes")
    add("--host", default="127.0.0.1")
    add("--port", type=int, default=DATA_PORT)
    add("--listener", type=int, help="an inherited socket to use in place of --port")
    add("--http-port", type=int, help="for /livez, /readyz and /metrics")
    add("--directory", type=Path, help="where to keep the log")
    add("--inventory", type=Path, help="where to keep the inventory; by default beside the log")
    add("--print-inventory", action="store_true", help="read the log, change nothing, and exit")
    add("--parent", type=int, help="stop once this process is no longer the parent")
    add("--termination-log", type=Path, default=Path("/dev/termination-log"))
    add("--log-level", default="info")
    return parser.parse_args()


def _ordinal(text: str) -> int:
    return int(text.rpartition("-")[2])


def _run(arguments: argparse.Namespace) -> None:
    config = BufferConfig.from_json(arguments.config.read_bytes())
    budget = Budget.for_memory(arguments.memory)
    # Storage and metrics are imported only if they are used, so that a shard starts sooner.
    storage = None
    if arguments.directory is not None:
        from replaymesh_shard.storage import Storage, read_inventory

        if arguments.print_inventory:
            found = read_inventory(arguments.directory, config, arguments.ordinal)
            print(msgspec.json.encode(found).decode())
            return
        storage = Storage(
            arguments.directory, config.uid, arguments.ordinal, budget, config.volume_bytes
        )
    listener = Listener(config.uid, arguments.ordinal, budget, os.environ)
    listener.open(arguments.host, arguments.port, arguments.listener)
    path = arguments.inventory or (arguments.directory and arguments.directory / "inventory.json")
    inventory = path and InventoryFile(path)
    server = Server(
        config, arguments.ordinal, budget, listener, storage, inventory, arguments.parent
    )
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: server.stop())
    if arguments.http_port is not None:
        from replaymesh_shard.monitor import serve_http

        serve_http(arguments.host, arguments.http_port, server.vitals)
    gc.freeze()  # so that a full collection has little to go through
    server.run()


def main() -> int:
    arguments = _parse_arguments()
    log_as_json(arguments.log_level, arguments.ordinal)
    # Each client takes a descriptor.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = _MOST_DESCRIPTORS if hard_limit == resource.RLIM_INFINITY else hard_limit
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard_limit))
    try:
        _run(arguments)
    except Error as error:
        log.error("%s", error)
        with contextlib.suppress(OSError):
            # Kubernetes mounts this file; elsewhere it must not be created under /dev.
            if arguments.parent is not None or arguments.termination_log.exists():
                arguments.termination_log.write_text(str(error))
        return EXIT_UNUSABLE
    return 0


if __name__ == "__main__":
    sys.exit(main())
