"""The test's end of an agent: `side.rm` is that release's `replaymesh`."""

import contextlib
import importlib
import io
import operator
import os
import pickle
import socket
import subprocess
import sys
from multiprocessing.connection import Connection
from pathlib import Path

ROOT = Path(__file__).parents[2]
_LINES = Path(__file__).with_name("releases.txt").read_text().splitlines()
RELEASES = [line for line in _LINES if line and not line.startswith("#")]
WORKING_TREE = Path(sys.prefix)


def environment(**variables):
    dropped = ("REPLAYMESH_", "PYTHONPATH")
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(dropped)}
    return inherited | {"OMP_NUM_THREADS": "1"} | variables


class Raised(Exception):
    """An exception in an agent."""

    def __init__(self, kind, message, traceback):
        super().__init__(traceback)
        self.kind, self.message = kind, message


class Handle:
    """An object in an agent."""

    def __init__(self, side, number):
        self.side, self.number = side, number

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return self.side.run(getattr, self, name)

    def __call__(self, *arguments, **keywords):
        return self.side.run(operator.call, self, *arguments, **keywords)

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        # After a failure the agent may be in mid-call. Its end closes everything.
        if kind is None:
            self.close()


class _Pickler(pickle.Pickler):
    def persistent_id(self, value):
        return value.number if isinstance(value, Handle) else None


class Side:
    """A process that runs the release installed in `venv`."""

    def __init__(self, venv, **variables):
        self.venv, self.python = venv, venv / "bin" / "python"
        assert self.python.exists(), f"{venv} is missing: run `make test-compatibility`"
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [self.python, "-m", "tests.compatibility.agent", str(theirs.fileno())],
                cwd=ROOT,
                env=environment(**variables),
                pass_fds=[theirs.fileno()],
            )
        self._connection = Connection(ours.detach())

    @property
    def rm(self):
        return self.run(importlib.import_module, "replaymesh")

    def run(self, function, *arguments, **keywords):
        """Call a function that the agent can import, such as those of `actions`."""
        file = io.BytesIO()
        _Pickler(file).dump((function, arguments, keywords))
        self._connection.send_bytes(file.getvalue())
        unpickler = pickle.Unpickler(io.BytesIO(self._connection.recv_bytes()))
        unpickler.persistent_load = lambda number: Handle(self, number)
        error, result = unpickler.load()
        if error:
            raise Raised(*error)
        return result

    def command(self, *arguments, **variables):
        """The output of this release's `replaymesh` command, which must succeed."""
        command = [self.venv / "bin" / "replaymesh", *map(str, arguments)]
        result = subprocess.run(
            command, env=environment(**variables), capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        self._process.kill()
        self._process.wait()
