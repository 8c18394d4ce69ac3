"""Holds Ctrl-C back for the few microseconds in which it could leave a message half handled.

Otherwise, interrupting a training loop in a notebook could store a write twice or lose its answer.
Waits are never inside such a stretch, so Ctrl-C still ends them at once.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enums, at ten times the cost
import threading


class Uninterrupted:
    """A re-entrant context manager, for use under one lock."""

    def __init__(self) -> None:
        self._depth = 0
        self._is_holding = self._was_interrupted = False

    def __enter__(self) -> None:
        # A handler of the program's own is left alone. Only the main thread is ever interrupted.
        if (
            not self._depth
            and _signal.getsignal(_signal.SIGINT) is _signal.default_int_handler
            and threading.get_ident() == threading.main_thread().ident
        ):
            _signal.signal(_signal.SIGINT, self._note)
            self._is_holding = True
        self._depth += 1

    def _note(self, *_: object) -> None:
        self._was_interrupted = True

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if self._is_holding and not self._depth:
            self._is_holding = False
            try:
                _signal.signal(_signal.SIGINT, _signal.default_int_handler)
                if self._was_interrupted:
                    raise KeyboardInterrupt
            finally:
                self._was_interrupted = False
