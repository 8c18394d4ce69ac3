"""Runs the program of the operator's pods."""

import contextlib
import json
import subprocess
import sys
from unittest import mock

from replaymesh._backup import __main__ as program
from tests.cli.command import environment


@contextlib.contextmanager
def started(report, server, command, *arguments, **variables):
    """As in a pod: a process of its own, with no folder for temporary files."""
    *flags, location = map(str, arguments)
    line = [sys.executable, "-m", "replaymesh._backup", command, *flags, f"--report={report}"]
    variables |= {"REPLAYMESH_ADDRESS": server.address, "TMPDIR": "/nonexistent"}
    with subprocess.Popen([*line, "--", location], env=environment(**variables)) as process:
        try:
            yield process
        finally:
            process.kill()


def read_report(report, code):
    text = report.read_bytes()
    assert len(text) < 3000
    fields = json.loads(text)
    keys = {"error"} if code else {"location", "items", "topics", "bytes", "warning"}
    assert code in (0, 1) and fields.keys() == keys, fields
    return fields


def run(report, server, command, *arguments):
    """In this process, which is quicker and can be patched. Returns the report."""
    *flags, location = map(str, arguments)
    with (
        mock.patch.dict("os.environ", REPLAYMESH_ADDRESS=server.address),
        mock.patch.object(program, "interrupt_on_signals"),
    ):
        code = program.main([command, *flags, f"--report={report}", "--", location])
    return read_report(report, code)


def rows(buffer):
    found = (zip(batch["x"].tolist(), batch.priorities, strict=True) for batch in buffer.scan())
    return sorted(row for batch in found for row in batch)
