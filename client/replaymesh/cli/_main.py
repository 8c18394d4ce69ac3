"""The arguments of every command, and how failures become one line and an exit code."""

from __future__ import annotations

import argparse
import io
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import replaymesh as rm
from replaymesh._interrupts import interrupt_on_signals
from replaymesh.cli import _archives, _check, _serve, _status, _steps, _worker
from replaymesh.cli._swapped import refuse_if_swapped
from replaymesh.cli._text import printable
from replaymesh.collect._protocol import DEFAULT_QUEUE
from replaymesh.transport import descriptors

_EXIT_INTERRUPTED = 130
_MAX_SECONDS = 1e6
_CREDENTIALS = "The token and any keys come from the environment: REPLAYMESH_TOKEN and the rest."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(1, f"{self.prog}: {printable(message)} (see {self.prog} --help)\n")


def _seconds(text: str) -> float:
    try:
        if 0 < (seconds := float(text)) <= _MAX_SECONDS:
            return seconds
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(
        f"expected seconds, above 0 and at most {_MAX_SECONDS:.0f}, got {text!r}"
    )


def build_parser() -> argparse.ArgumentParser:
    # No abbreviations: one that works today would stop working when a flag is added.
    parser = _Parser(
        prog="replaymesh",
        description="Experience replay for reinforcement learning.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"replaymesh {rm.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str, more: str) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}. {more}"
        return commands.add_parser(name, help=summary, description=description, allow_abbrev=False)

    def add_timeout(to: argparse.ArgumentParser, default: float) -> None:
        about = "how long to wait for each answer (default: %(default)s)"
        to.add_argument("--timeout", type=_seconds, default=default, metavar="SECONDS", help=about)

    serve = command(
        "serve",
        "run a manifest's buffer on this machine",
        "Prints its address. The token comes from REPLAYMESH_TOKEN, and is optional on loopback.",
    )
    serve.add_argument("file", metavar="FILE", help="a YAML file with one ReplayBuffer")
    serve.add_argument(
        "--shards",
        type=int,
        metavar="N",
        help="default: spec.shards, or else the directory's count, or 1",
    )
    serve.add_argument("--host", default="127.0.0.1", help="where to listen (default: %(default)s)")
    serve.add_argument(
        "--port", type=int, default=0, help="shard i listens on PORT + i (default: free ports)"
    )
    serve.add_argument("--directory", help="keep the data here, for the next start too")
    serve.add_argument(
        "--metrics-port", type=int, metavar="PORT", help="shard i serves /metrics on PORT + i"
    )
    serve.add_argument(
        "--env-file",
        metavar="PATH",
        help="write the clients' address, token and keys here, for a shell to source"
        " (default: a temporary file, and only with encryption)",
    )
    serve.set_defaults(run=_serve.serve)

    status = command("status", "show fill, rates, and who is waiting for what", _CREDENTIALS)
    status.add_argument(
        "address",
        nargs="?",
        metavar="ADDRESS",
        help="any one shard's host:port (default: REPLAYMESH_ADDRESS)",
    )
    status.add_argument("--watch", action="store_true", help="go on until Ctrl-C")
    status.add_argument("--json", action="store_true", help="one JSON object a line")
    status.add_argument(
        "--interval",
        type=_seconds,
        default=1,
        metavar="SECONDS",
        help="between the two readings that give the rates (default: %(default)s)",
    )
    add_timeout(status, 5)
    status.set_defaults(run=_status.status)

    save = command("save", "write all tables to an archive", _CREDENTIALS)
    load = command("load", "replace the tables' items with an archive's", _CREDENTIALS)
    for each, run, stream in ((save, _archives.save, "output"), (load, _archives.load, "input")):
        each.add_argument("address", metavar="ADDRESS", help="the buffer's host:port")
        about = f"the archive: a file, a URL such as s3://bucket/name, or - for standard {stream}"
        each.add_argument("path", metavar="PATH", help=about)
        add_timeout(each, 60)
        each.set_defaults(run=run)
    load.add_argument("--append", action="store_true", help="keep the items that are there")
    save.add_argument("--topics", action="store_true", help="also save each topic's latest value")
    load.add_argument(
        "--topics",
        action=argparse.BooleanOptionalAction,
        help="publish the archive's topics, at their versions (default: leave them out, and warn)",
    )

    export = command("export", "write a table's steps to a Parquet file", _CREDENTIALS)
    import_ = command("import", "add the steps in a Parquet file to a table", _CREDENTIALS)
    for each, run, about in (
        (export, _steps.export, "a file, or a URL such as s3://bucket/name"),
        (import_, _steps.import_, "a file, or a folder of .parquet files; either may be a URL"),
    ):
        each.add_argument("address", metavar="ADDRESS", help="the buffer's host:port")
        each.add_argument("path", metavar="PATH", help=about)
        each.add_argument("--table", metavar="NAME", help="default: the buffer's default table")
        add_timeout(each, 60)
        each.set_defaults(run=run)
    for key, meaning in (
        ("episode", "tells episodes apart"),
        ("step", "counts an episode's steps"),
    ):
        about = f"the column that {meaning}, or '' for none (default: {key}, if there is one)"
        import_.add_argument(f"--{key}", metavar="COLUMN", help=about)
    import_.add_argument(
        "--skip", action="append", metavar="COLUMN", help="leave this column out; may be repeated"
    )

    check = command(
        "check", "validate a manifest and estimate its memory", "Needs no cluster and no buffer."
    )
    check.add_argument("file", metavar="FILE", help="a YAML file with one ReplayBuffer")
    check.set_defaults(run=_check.check)

    worker = command("worker", "play episodes for a collector", _CREDENTIALS)
    worker.add_argument(
        "factory",
        metavar="MODULE:FACTORY",
        help="a function from a seed to (environment, policy); the current folder is searched too",
    )
    worker.add_argument("--address", help="the buffer's address (default: REPLAYMESH_ADDRESS)")
    worker.add_argument(
        "--queue", default=DEFAULT_QUEUE, help="the collector's table (default: %(default)s)"
    )
    worker.set_defaults(run=_worker.worker)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    options = build_parser().parse_args(arguments or ["--help"])
    prefix = f"replaymesh {options.command}"
    logging.basicConfig(format=f"{prefix}: %(message)s")
    warnings.formatwarning = lambda text, *_, **__: f"{prefix}: warning: {printable(str(text))}\n"
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that the locale lacks
    interrupt_on_signals()
    try:
        if "path" in options:
            refuse_if_swapped(options.address, options.path, options.command in ("load", "import"))
        options.run(options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print(f"{prefix}: interrupted", file=sys.stderr)
        return _EXIT_INTERRUPTED
    except BrokenPipeError:
        # The reader has closed the pipe, as `head` does. The flush at exit would fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (rm.Error, OSError) as error:
        cause = str(error)
        if isinstance(error, OSError) and descriptors.is_shortage(error):
            cause = descriptors.explain(error)
        print(f"{prefix}: {printable(cause)}", file=sys.stderr)
        return 1
    return 0
