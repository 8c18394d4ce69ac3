"""All the writers of one buffer, among them each thread's and task's own.

Methods need the session's lock.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from contextvars import ContextVar

from replaymesh.model.errors import Error
from replaymesh.protocol.calls import Wait
from replaymesh.session.table_handle import TableHandle
from replaymesh.session.writer import Delivery, Writer

_MAX_IDLE_WRITERS = 64
#: Within a call of `buffer.aio`: the writer of the task that has made it, if that has one.
task_writer: ContextVar[Writer | None] = ContextVar("task_writer", default=None)


class _ThreadEnd:
    """Python frees a thread's locals when it ends, so no scan is needed to find ended threads."""

    def __init__(self, writer: Writer, ended: deque[Writer]) -> None:
        self._writer, self._ended = writer, ended

    def __del__(self) -> None:
        self._ended.append(self._writer)


class ThisThread(threading.local):
    writer: Writer | None = None
    end: _ThreadEnd | None = None


class WriterGroup:
    def __init__(self, table: TableHandle) -> None:
        #: May be read without the lock.
        self.this_thread = ThisThread()
        self.of_tasks: dict[object, Writer] = {}
        self._idle: list[Writer] = []
        self._table = table
        self._all: weakref.WeakSet[Writer] = weakref.WeakSet()
        self._of_ended_threads: deque[Writer] = deque()

    def new(self, num_envs: int | None, shard: int | None, timeout: float | None) -> Writer:
        writer = Writer(self._table, num_envs, shard, timeout)
        self._all.add(writer)
        return writer

    def of_this_thread(self) -> Writer:
        """The writers of threads that have ended are closed on this occasion."""
        while self._of_ended_threads:
            self._of_ended_threads.popleft()._finish()
        if (writer := self.this_thread.writer) is None:
            writer = self.this_thread.writer = self.new(None, None, None)
            writer._is_implicit = True
            self.this_thread.end = _ThreadEnd(writer, self._of_ended_threads)
        return writer

    def begin_task(self, task: object) -> Writer:
        writer = self.of_tasks[task] = (
            self._idle.pop() if self._idle else self.new(None, None, None)
        )
        writer._is_implicit = writer._is_tasks_own = True
        return writer

    def end_task(self, task: object, has_stream: bool) -> None:
        """It takes the lock. Without a stream to end, the writer can serve another task."""
        with self._table.session.lock:
            if (writer := self.of_tasks.pop(task, None)) and has_stream:
                writer._finish()
            elif writer and len(self._idle) < _MAX_IDLE_WRITERS:
                self._idle.append(writer)

    def hold_items(self) -> bool:
        """False only if none does: a writer that holds items is a task."""
        return Delivery in map(type, self._table.session.tasks())

    def catch_up_this_thread(self, wait: Wait) -> None:
        if (writer := task_writer.get() or self.this_thread.writer) is not None:
            writer._catch_up(wait)

    def flush_threads(self, wait: Wait) -> None:
        if (writer := task_writer.get() or self.this_thread.writer) is not None:
            writer._flush(wait)
        for task in self._table.session.tasks():
            if isinstance(task, Delivery) and task.is_implicit:
                task.wait_until(None, wait)

    def finish_all(self, table_remains: bool) -> None:
        for writer in list(self._all):
            writer._finish(table_remains)

    def disown_all(self, refusal: Error) -> None:
        for writer in self._all:
            writer._disown(refusal)
