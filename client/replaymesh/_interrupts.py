"""Routes the program's signal handlers through `session.lock`, which defers them during a call.

Swapping the handlers on each call would cost two system calls for each. Instead each is wrapped
once. `signal.signal` and `signal.getsignal` both go through the module `_signal`, whose two
functions are replaced so that later handlers are wrapped too, and the program sees only its own.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import ctypes
import functools
import os
import signal
from collections.abc import Callable
from types import FrameType
from typing import Any

from replaymesh.session import lock

_set_handler, _get_handler = _signal.signal, _signal.getsignal
#: More than any platform's `struct sigaction`.
_SIGACTION_BYTES = 512
_NOT_A_SIGNAL = 0


class _Deferring:
    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        lock.run_or_defer(number, functools.partial(self.handler, number, frame))


def _unwrapped(handler: Any) -> Any:
    return handler.handler if type(handler) is _Deferring else handler


@functools.wraps(_set_handler)
def _signal_wrapping(number: int, handler: Any, /) -> Any:
    return _unwrapped(_set_handler(number, _Deferring(handler) if callable(handler) else handler))


@functools.wraps(_get_handler)
def _getsignal_unwrapping(number: int, /) -> Any:
    return _unwrapped(_get_handler(number))


@functools.cache
def install() -> None:
    """Call before using a session. Only the first call does anything."""
    _signal.signal, _signal.getsignal = _signal_wrapping, _getsignal_unwrapping
    os.register_at_fork(after_in_child=_after_fork)
    # Only the main thread may set handlers. If this is another, that one does it in its first call.
    lock.run_or_defer(_NOT_A_SIGNAL, _wrap_existing_handlers)


def _after_fork() -> None:
    lock.forget_parent()
    lock.run_or_defer(_NOT_A_SIGNAL, _wrap_existing_handlers)


def _wrap_existing_handlers() -> None:
    for number in range(1, _signal.NSIG):
        handler = _get_handler(number)
        if callable(handler) and type(handler) is not _Deferring:
            # Setting a handler resets the kernel's side too: asyncio's SA_RESTART, or the C handler
            # that faulthandler has put in front.
            sigaction, saved = (
                ctypes.CDLL(None).sigaction,
                ctypes.create_string_buffer(_SIGACTION_BYTES),
            )
            sigaction(number, None, saved)
            _set_handler(number, _Deferring(handler))
            sigaction(number, saved, None)


def interrupt_on_signals() -> None:
    """For commands: the first signal raises KeyboardInterrupt. Cleanup ignores later ones."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)

    def interrupt(*_: object) -> None:
        for number in numbers:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    for number in numbers:
        signal.signal(number, interrupt)
