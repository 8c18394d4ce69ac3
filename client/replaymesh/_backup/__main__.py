"""`python -m replaymesh._backup take|restore`. The buffer's address is in the environment."""

from __future__ import annotations

import argparse
import os
import sys
import traceback
import warnings
from pathlib import Path
from typing import NoReturn

from replaymesh._backup import report
from replaymesh._backup.folder import OBJECT_NAME, Owner
from replaymesh._backup.restoring import restore
from replaymesh._backup.taking import take
from replaymesh._interrupts import interrupt_on_signals
from replaymesh._paths import place_to_read, place_to_write
from replaymesh.model.errors import DataWarning, Error, InvalidInput

#: Any text that differs between clusters. The operator gives the certificate of the cluster's CA.
CLUSTER_VARIABLE = "REPLAYMESH_CLUSTER"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InvalidInput(message)


def _run(parser: _Parser, arguments: list[str]) -> report.Outcome:
    parser.add_argument("command", choices=["take", "restore"])
    parser.add_argument("--name", default="")
    parser.add_argument("--namespace")
    parser.add_argument("--keep", type=int, default=0)
    # For each answer of a shard, and for each request to the object store.
    parser.add_argument("--timeout", type=float, default=60.0)
    parser.add_argument("location")
    options = parser.parse_args(arguments)
    if not 0 < options.timeout <= 1e6:
        raise InvalidInput("--timeout must be above 0, and at most 1000000")
    if options.command == "restore":
        return restore(place_to_read(options.location), options.timeout)
    if not OBJECT_NAME.fullmatch(options.name) or options.keep < 1:
        raise InvalidInput("take needs the buffer's --name, and a --keep of at least 1")
    if options.namespace is not None and not OBJECT_NAME.fullmatch(options.namespace):
        raise InvalidInput(f"--namespace needs a namespace's name, got {options.namespace!r}")
    owner = Owner.of(options.name, options.namespace, os.environ.get(CLUSTER_VARIABLE, ""))
    return take(place_to_write(options.location), owner, options.keep, options.timeout)


def _describe(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        cause = "it was stopped by a signal"
    elif isinstance(error, Error):
        cause = str(error)
    else:
        traceback.print_exception(error)
        cause = f"{type(error).__name__}: {error}"
    return ". ".join([cause, *getattr(error, "__notes__", ())])


def main(arguments: list[str]) -> int:
    interrupt_on_signals()
    parser = _Parser(prog="replaymesh._backup", allow_abbrev=False, add_help=False)
    parser.add_argument("--report", required=True)
    path = None
    try:
        path = parser.parse_known_args(arguments)[0].report
        with warnings.catch_warnings(record=True, category=DataWarning, action="always") as told:
            outcome = _run(parser, arguments)
        outcome.warnings.extend(str(each.message) for each in told if each.category is DataWarning)
        fields = outcome.fields()
    except (Exception, KeyboardInterrupt) as error:
        fields = {"error": _describe(error)}
    text = report.encode(fields)
    if path is not None:
        # In place, as Kubernetes mounts this one file.
        Path(path).write_text(text)
    print(text)
    return int("error" in fields)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
