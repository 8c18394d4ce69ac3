"""Runs the installed `replaymesh` command as a user's shell would."""

import contextlib
import os
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

from tests.failures.support import free_port

COMMAND = str(Path(sys.executable).with_name("replaymesh"))

# Under nohup, commands would inherit that SIGHUP is ignored. They do not inherit a handler.
if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)


def manifest(spec="", tables="[{capacity: 1000}]"):
    return (
        "apiVersion: replaymesh.dev/v1alpha1\nkind: ReplayBuffer\nmetadata: {name: pong}\n"
        f"spec:\n  {spec}\n  tables: {tables}\n"
    )


def environment(**variables):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("REPLAYMESH_")}
    return inherited | {"OMP_NUM_THREADS": "1"} | variables


@contextlib.contextmanager
def started(*arguments, stderr=subprocess.PIPE, **variables):
    command = [COMMAND, *map(str, arguments)]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": stderr}
    with subprocess.Popen(command, env=environment(**variables), text=True, **streams) as process:
        try:
            yield process
        finally:
            process.terminate()


def run(*arguments, **variables):
    command = [COMMAND, *map(str, arguments)]
    return subprocess.run(command, env=environment(**variables), capture_output=True, text=True)


def output_of(*arguments, **variables):
    result = run(*arguments, **variables)
    assert result.returncode == 0, result.stderr
    return result.stdout


def refusal_of(*arguments, **variables):
    """The one line with which the command fails."""
    result = run(*arguments, **variables)
    assert (result.returncode, result.stdout) == (1, ""), result.stderr
    (line,) = result.stderr.splitlines()
    assert line.startswith("replaymesh")
    return line


@contextlib.contextmanager
def serving(*arguments, **variables):
    """`replaymesh serve`, with the address that it printed as `.address`."""
    with started("serve", *arguments, **variables) as process:
        process.address = process.stdout.readline().strip()
        assert process.address, process.stderr.read()
        yield process


def free_ports(count):
    return [free_port() for _ in range(count)]


def eventually(check, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return result


def whole_scrape(port):
    """A busy shard answers with its last snapshot, which may be from before its first request."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def scrape():
        text = direct.open(f"http://127.0.0.1:{port}/metrics").read().decode()
        return "operation=" in text and text

    return eventually(scrape)
