"""Moves a session's writes and updates along while none of the user's threads does."""

from __future__ import annotations

import logging
import threading
import time

from replaymesh.model.errors import Error
from replaymesh.session.session import Session

log = logging.getLogger("replaymesh")

#: Long enough to gather several steps into a message. With an actor that never lets go of the GIL
#: it takes up to 30 ms more to send them.
_TICK_SECONDS = 0.015
_QUICK_TICK_SECONDS = 0.003
_IDLE_SECONDS = 1.0
#: At exit, what is still on its way gets this long.
_LAST_CHANCE_SECONDS = 5.0


class Background:
    """A thread that exists only while there is work. It is no daemon, so that exit waits for it."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._is_running = False
        #: Clear while a waiting thread of the user's drives the session.
        self._is_needed = threading.Event()
        session.on_work = self._start

    def _start(self) -> None:
        if not self._is_needed.is_set():
            self._is_needed.set()
        if not self._is_running:
            try:
                threading.Thread(target=self._run, name="replaymesh-io", daemon=False).start()
            except RuntimeError:
                return  # the interpreter is shutting down
            self._is_running = True

    def _run(self) -> None:
        session = self._session
        worked_at = main_seen_at = time.monotonic()
        pause = _TICK_SECONDS
        while True:
            self._is_needed.wait(_IDLE_SECONDS / 2)
            time.sleep(pause)
            now = time.monotonic()
            if threading.main_thread().is_alive():
                main_seen_at = now
            with session.lock:
                if session.has_work() and now < main_seen_at + _LAST_CHANCE_SECONDS:
                    worked_at = now
                    pause = self._advance()
                elif now > worked_at + _IDLE_SECONDS or now > main_seen_at or session.is_closed:
                    if session.has_work() and not _others_live():
                        log.warning(
                            "exiting with items undelivered: %s", session.describe_trouble()
                        )
                    elif session.has_work():
                        main_seen_at = now
                        continue
                    self._is_running = False
                    return

    def _advance(self) -> float:
        """Returns how long to pause."""
        session = self._session
        if session.has_waiters():
            self._is_needed.clear()
            return _TICK_SECONDS
        try:
            session.advance()
        except Error as error:
            log.error("%s", error)
            return _IDLE_SECONDS
        return _QUICK_TICK_SECONDS if session.is_mid_exchange() else _TICK_SECONDS


def _others_live() -> bool:
    """Whether the program goes on in other threads, after its main thread has ended."""
    return any(
        thread.is_alive() and not thread.daemon and thread.name != "replaymesh-io"
        for thread in threading.enumerate()
    )
