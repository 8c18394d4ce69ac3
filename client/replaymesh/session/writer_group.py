"""All the writers of one buffer, among them each thread's own. Methods need the session's lock."""

from __future__ import annotations

import threading
import weakref

from replaymesh.model.errors import Error
from replaymesh.protocol.calls import Wait
from replaymesh.session.table_handle import TableHandle
from replaymesh.session.writer import Delivery, Writer


class ThisThread(threading.local):
    writer: Writer | None = None


class WriterGroup:
    def __init__(self, table: TableHandle) -> None:
        #: May be read without the lock.
        self.this_thread = ThisThread()
        self.has_had_writers = False
        self._table = table
        self._all: weakref.WeakSet[Writer] = weakref.WeakSet()
        self._by_thread: dict[threading.Thread, Writer] = {}

    def new(self, num_envs: int | None, shard: int | None, timeout: float | None) -> Writer:
        writer = Writer(self._table, num_envs, shard, timeout)
        self._all.add(writer)
        self.has_had_writers = True
        return writer

    def give_to_this_thread(self, writer: Writer) -> None:
        """The writers of threads that have ended are closed on this occasion."""
        for thread, old in list(self._by_thread.items()):
            if not thread.is_alive() and not old._finish():
                del self._by_thread[thread]
        self.this_thread.writer = self._by_thread[threading.current_thread()] = writer

    def catch_up_this_thread(self, wait: Wait) -> None:
        if (writer := self.this_thread.writer) is not None:
            writer._catch_up(wait)

    def flush_threads(self, wait: Wait) -> None:
        for writer in list(self._by_thread.values()):
            writer._flush(wait)

    def finish_all(self) -> None:
        for writer in list(self._all):
            writer._finish()

    def deliver_all(self, wait: Wait) -> None:
        # Not by writer: one that has been dropped may still have items on their way.
        for task in self._table.session.tasks():
            if isinstance(task, Delivery):
                task.wait_until(task.outbox.is_empty, wait)

    def disown_all(self, refusal: Error) -> None:
        for writer in self._all:
            writer._disown(refusal)
