"""An object in a forked process, which spares that process its imports."""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any


class Child(contextlib.AbstractContextManager["Child"]):
    """An error ends the process with a traceback, and the call with an EOFError."""

    def __init__(self, make: Callable[..., object]) -> None:
        self._pipe, far_end = multiprocessing.Pipe()
        fork = multiprocessing.get_context("fork")
        self._process = fork.Process(target=self._serve, args=(make, far_end))
        gc.freeze()  # Or the child's collector would walk, and so copy, all that was imported.
        self._process.start()
        far_end.close()
        assert self._process.pid
        self.pid = self._process.pid

    def _serve(self, make: Callable[..., object], pipe: Connection) -> None:
        self._pipe.close()  # So that this process ends when its parent has gone.
        target = make(*pipe.recv())
        while True:
            method, arguments = pipe.recv()
            pipe.send(getattr(target, method)(*arguments))

    def begin(self, *arguments: object) -> None:
        """Have the object made from these."""
        self._pipe.send(arguments)

    def call(self, method: str, *arguments: object) -> Any:
        self._pipe.send((method, arguments))
        return self._pipe.recv()

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()
