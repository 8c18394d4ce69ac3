"""The learner's half of `compress: jpeg`: a batch's frames are decoded on several threads.

The thread that wants a batch decodes too, and waits only for frames that a helper has begun. So
helpers are never needed. They end when they have nothing to do, which leaves no pool to shut down
at exit or to start again after a fork.
"""

from __future__ import annotations

import contextlib
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable, Mapping

from replaymesh.model import _store, jpeg
from replaymesh.model.errors import Error, InvalidInput, ProtocolError

THREADS_VARIABLE = "REPLAYMESH_DECODE_THREADS"
MAX_THREADS = 256
#: Two, so that one works while the learner waits for its GPU. Eight, as a learner seldom has a
#: large machine to itself.
_DEFAULT_THREADS = (2, 8)
#: About a millisecond of work, which is worth starting a thread for.
_FRAMES_AT_A_TIME = 8

Guard = Callable[[], contextlib.AbstractContextManager[object]]

_threads = 1
#: Keeps signal handlers out. An exception within `Thread.start` can leave the new thread blocked
#: for ever, and one within `is_alive` makes Python 3.11 take the main thread for ended.
_uninterrupted: Guard = contextlib.nullcontext
#: Oldest first. The references are weak, so that work on a dropped batch stops.
_unfinished: deque[weakref.ref[Decoding]] = deque()


def set_threads(variables: Mapping[str, str], cores: int, uninterrupted: Guard) -> None:
    """For the whole process, and counting the thread that wants the batch. Also for copying."""
    global _threads, _uninterrupted
    fewest, most = _DEFAULT_THREADS
    text = variables.get(THREADS_VARIABLE, "").strip() or str(max(fewest, min(cores, most)))
    if not (text.isdecimal() and len(text) < 9 and 1 <= int(text) <= MAX_THREADS):
        raise InvalidInput(
            f"{THREADS_VARIABLE} must be a whole number from 1 to {MAX_THREADS}, got {text!r}"
        )
    _threads, _uninterrupted = int(text), uninterrupted
    _store.set_fill_threads(min(_threads, cores))


class Decoding:
    """Of one batch. Helpers begin on it at once."""

    def __init__(self, formats: dict[int, tuple[str, jpeg.Format]], frames: _store.JpegFrames):
        """`formats` has each column's name too."""
        self._formats, self._frames = formats, frames
        #: Where each part that nobody has begun starts.
        self._parts = deque(range(0, len(frames), _FRAMES_AT_A_TIME))
        self._part_count = len(self._parts)
        #: One for each part.
        self._outcomes: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
        # Without a codec or a thread, `finish` does the work or raises the error.
        with _uninterrupted(), contextlib.suppress(Error, RuntimeError):
            if self._part_count > 1 and _threads > 1 and _exit_waits_for_threads():
                jpeg.codec()  # imported here, as a fork must not find a helper inside an import
                _unfinished.append(weakref.ref(self))
                _start_helpers(min(_threads - 1, self._part_count))

    def finish(self) -> None:
        """Return once every frame is in its places."""
        try:
            self._frames.zero_blanks()
            while self.decode_part():
                pass
            for _ in range(self._part_count):
                if (error := self._outcomes.get()) is not None:
                    raise error
        finally:
            self._parts.clear()
            error = None  # its traceback holds this frame

    def decode_part(self) -> bool:
        """Returns False if none was left to begin."""
        try:
            begin = self._parts.popleft()
        except IndexError:
            return False
        try:
            self._decode(begin, begin + _FRAMES_AT_A_TIME)
        except Exception as error:
            self._outcomes.put(error)
        else:
            self._outcomes.put(None)
        return True

    def _decode(self, begin: int, end: int) -> None:
        for data, place, column, item in self._frames.take(begin, end):
            name, format = self._formats[column]
            try:
                format.decode(data, place)
            except ValueError as error:
                if not item:  # a step, which has no id
                    raise ProtocolError(
                        f"field {name!r} has a damaged JPEG frame: {error}. buffer.scan() names"
                        " the items that show it"
                    ) from None
                raise ProtocolError(
                    f"field {name!r} of item {item} has a damaged JPEG frame: {error}."
                    f" buffer.delete([{item}]) removes the item"
                ) from None
        self._frames.spread(begin, end)


class _Helper(threading.Thread):
    def run(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                oldest = _unfinished[0]
                if not ((decoding := oldest()) and decoding.decode_part()):
                    with contextlib.suppress(ValueError):  # another helper was first
                        _unfinished.remove(oldest)
                del decoding


def _start_helpers(wanted: int) -> None:
    # One whose start was interrupted stays listed, with no ident.
    running = sum(type(each) is _Helper and bool(each.ident) for each in threading.enumerate())
    for _ in range(wanted - running):
        # No daemon: the interpreter would end it inside C++, which aborts the process.
        _Helper(name="replaymesh-decode", daemon=False).start()


def _exit_waits_for_threads() -> bool:
    """Not in an `atexit` function. And a daemon must not put the exit off with ever new helpers."""
    caller = threading.current_thread()
    return (not caller.daemon and caller.is_alive()) or threading.main_thread().is_alive()
