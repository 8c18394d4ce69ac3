"""Appends spilled values to a file for each table, and has a second thread sync them."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from replaymesh.engine.volume import FILE_ADDRESSES
from replaymesh.protocol.messages import Payload
from replaymesh_shard.storage.directory import sync_path
from replaymesh_shard.storage.log import SYNC_BYTES, SYNC_SECONDS, write_some
from replaymesh_shard.storage.value_files import ValueFile, new_file


@dataclasses.dataclass(slots=True)
class _Open:
    file: ValueFile
    descriptor: int
    bytes: int = 0

    def is_intact(self) -> bool:
        """False if another program has deleted it or cut it short, or if that cannot be told."""
        try:
            found = os.fstat(self.descriptor)
        except OSError:  # as NFS answers for a file that is deleted
            return False
        return found.st_nlink > 0 and found.st_size == self.bytes


class ValueWriter:
    def __init__(self, folder: Path, next_number: int) -> None:
        #: By table: the file that is being written.
        self.open: dict[str, _Open] = {}
        self.written = self.synced = 0
        self.sync_error: OSError | None = None
        self._folder, self._next_number = folder, next_number
        #: Descriptors with unsynced bytes, and those that are to be closed after their sync.
        self._dirty: set[int] = set()
        self._finished: list[int] = []
        self._has_new_file = False
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="replaymesh-sync-values")
        self._sync: Future[None] | None = None
        self._sync_at = 0.0

    def file_for(self, table: str, max_bytes: int) -> ValueFile:
        """The one that the table's next values go to."""
        if table in self.open and self.open[table].bytes >= max_bytes:
            self.finish(table)
        if table not in self.open:
            self._folder.mkdir(exist_ok=True)
            file = new_file(self._folder, self._next_number)
            self._next_number += 1
            descriptor = os.open(file.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o660)
            self.open[table], self._has_new_file = _Open(file, descriptor), True
        return self.open[table].file

    def append(self, table: str, values: Sequence[Payload]) -> int:
        """To the table's file. Returns their address. After an OSError, that file is finished."""
        target, buffers, count = self.open[table], list(values), 0
        self._dirty.add(target.descriptor)
        try:
            while buffers:
                count += write_some(target.descriptor, buffers)
        except OSError:
            with contextlib.suppress(OSError):
                os.ftruncate(target.descriptor, target.bytes)
            self.finish(table)
            raise
        self.written, target.bytes = self.written + count, target.bytes + count
        return target.file.number * FILE_ADDRESSES + target.bytes - count

    def finish(self, table: str) -> None:
        self._finished.append(self.open.pop(table).descriptor)

    def sync_in_background(self, now: float) -> None:
        if self._sync is not None and self._sync.done():
            self._finish_sync()
        is_urgent = self.written - self.synced >= SYNC_BYTES and self.sync_error is None
        has_work = self._dirty or self._finished or self.sync_error
        if self._sync is None and has_work and (is_urgent or now >= self._sync_at):
            self._sync_at = now + SYNC_SECONDS
            self._start_sync()

    def close(self) -> None:
        for table in list(self.open):
            self.finish(table)
        self._finish_sync()
        self._start_sync()
        self._finish_sync()
        self._thread.shutdown()

    def _start_sync(self) -> None:
        work = (self.written, self._dirty, self._finished, self._has_new_file)
        self._dirty, self._finished, self._has_new_file = set(), [], False
        self._sync = self._thread.submit(self._make_durable, *work)

    def _finish_sync(self) -> None:
        sync, self._sync = self._sync, None
        if sync is not None:
            try:
                sync.result()
                self.sync_error = None
            except OSError as error:
                self.sync_error, self._has_new_file = error, True

    def _make_durable(
        self, position: int, dirty: set[int], finished: list[int], has_new_file: bool
    ) -> None:
        """Runs on the second thread."""
        with contextlib.ExitStack() as closing:
            for descriptor in finished:
                closing.callback(os.close, descriptor)
            # These run first, and each even if another fails, as none is synced again.
            for descriptor in dirty:
                closing.callback(os.fsync, descriptor)
        if has_new_file:
            sync_path(self._folder)
            sync_path(self._folder.parent)
        self.synced = position
