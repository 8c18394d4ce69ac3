"""`replaymesh serve`. Standard output gets the address alone, once the shards answer."""

from __future__ import annotations

import argparse
import contextlib
import os
import shlex
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import replaymesh as rm
from replaymesh._manifest import read_manifest
from replaymesh._paths import data_path, path_to_write
from replaymesh.cli._text import counted, printable
from replaymesh.transport.credentials import ADDRESS_VARIABLE, TOKEN_VARIABLE

_HEADING = "# Written by replaymesh serve, and removed when it stops.\n"


def serve(options: argparse.Namespace) -> None:
    manifest = read_manifest(options.file, for_cluster=False)
    directory = None if options.directory is None else data_path(options.directory)
    env_file = None if options.env_file is None else path_to_write(options.env_file)
    spec = manifest.spec
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        server = stack.enter_context(
            rm.serve(
                manifest,  # type: ignore[arg-type]  # not its path: a pipe can be read only once
                shards=options.shards,
                directory=directory,
                token=os.environ.get(TOKEN_VARIABLE) or None,
                host=options.host,
                port=options.port,
                metrics_port=options.metrics_port,
            )
        )
        setup = f"export {ADDRESS_VARIABLE}={shlex.quote(server.address)}"
        if env_file is not None or spec.encryption:
            wanted = env_file
            if wanted is None:
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="replaymesh-"))
                wanted = os.path.join(folder, f"{manifest.name}.env")
            path = stack.enter_context(_env_file(Path(wanted).absolute(), server.environment))
            setup = f". {shlex.quote(str(path))}"

        where = "in memory only" if directory is None else f"in {directory}"
        if directory is None and spec.storage is not None:
            where += ": on this machine, --directory stands for spec.storage"
        shards, tables = counted(len(server.pids), "shard"), counted(len(spec.tables), "table")
        lines = [
            f"Serving {manifest.name}: {tables} on {shards}. Ctrl-C stops it.",
            f"The data is {where}.",
        ]
        if spec.expose is not None:
            lines.append(f"It listens on {options.host}: here, --host stands for spec.expose.")
        for line in (*lines, f"In a client's shell: {setup}"):
            print(printable(line), file=sys.stderr)
        print(server.address, flush=True)
        while True:
            time.sleep(0.5)  # not signal.pause(), which misses a signal on another thread


@contextlib.contextmanager
def _env_file(path: Path, variables: Mapping[str, str]) -> Iterator[Path]:
    """A file that only its owner can read, from the moment that it exists."""
    if os.path.lexists(path):
        if not _is_left_over(path):
            raise rm.InvalidInput(f"{path} exists and is not from an earlier run: choose another")
        path.unlink()
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except OSError as error:
        raise rm.InvalidInput(f"cannot write {path}: {error.strerror}") from None
    try:
        with open(descriptor, "w", encoding="utf-8", errors="surrogateescape") as file:
            file.write(_HEADING)
            file.writelines(f"export {k}={shlex.quote(v)}\n" for k, v in variables.items())
        yield path
    finally:
        path.unlink(missing_ok=True)


def _is_left_over(path: Path) -> bool:
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        return file.read(len(_HEADING)) == _HEADING.encode()
