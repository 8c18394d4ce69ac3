"""The files of one shard, which one process at a time may use."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import logging
import os
import re
import secrets
from pathlib import Path

from replaymesh.model.errors import Error
from replaymesh_shard.storage.records import FORMAT_VERSION, Header, SegmentReader

_SEGMENT_NAME = re.compile(r"([0-9]{12})\.log")
_logger = logging.getLogger("replaymesh.storage")


class UnusableDirectory(Error):
    """A shard cannot start on this directory. Nothing in its log has been changed."""


def sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Directory:
    def __init__(self, path: Path, owner: Header, *, only_reads: bool = False) -> None:
        self.path = path
        self.owner = owner
        self._has_reserve = False
        self._space = (0, 0)
        lock = path / "lock"
        try:
            if only_reads:
                # With no lock file, no shard is running here, and none is made.
                self._lock = os.open(lock if lock.exists() else path, os.O_RDONLY)
            else:
                path.mkdir(parents=True, exist_ok=True)
                if not os.access(path, os.R_OK | os.W_OK | os.X_OK):
                    raise UnusableDirectory(f"{path} is not writable by user {os.geteuid()}")
                self._lock = os.open(lock, os.O_RDWR | os.O_CREAT, 0o660)
        except OSError as error:
            raise UnusableDirectory(f"{path} is not writable: {error.strerror}") from None
        try:
            self._claim()
        except BaseException:
            self.close()
            raise

    def _claim(self) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for number in self.segments():
                with self.segment(number).open("rb") as file:
                    if header := SegmentReader(file).header:
                        self.check_owner(header)
        except BlockingIOError:
            raise UnusableDirectory(f"{self.path} is in use by a running shard") from None
        except OSError as error:
            raise UnusableDirectory(f"{self.path} cannot be read: {error}") from None

    def check_owner(self, found: Header) -> None:
        if found.version > FORMAT_VERSION:
            raise UnusableDirectory(
                f"{self.path} has a log of format {found.version}, and this release reads only"
                f" up to format {FORMAT_VERSION}: run the later release that wrote it"
            )
        if (found.uid, found.ordinal) != (self.owner.uid, self.owner.ordinal):
            raise UnusableDirectory(
                f"{self.path} holds the data of shard {found.ordinal} of buffer {found.uid!r}, and"
                f" this is shard {self.owner.ordinal} of buffer {self.owner.uid!r}: use another"
                " directory or volume, or empty this one"
            )

    def identify(self, *, is_new: bool) -> str:
        """A name for this log, by which the operator tells that a volume was emptied.

        It is a file's name, since a file with no content can be made on a full disk.
        """
        marks = sorted(self.path.glob("id-*"))
        if is_new or not marks:
            for mark in marks:
                mark.unlink()
            marks = [self.path / f"id-{secrets.token_hex(8)}"]
            with contextlib.suppress(OSError):
                marks[0].touch()
                self.sync()
        return marks[0].name.removeprefix("id-")

    def segments(self) -> list[int]:
        matches = map(_SEGMENT_NAME.fullmatch, os.listdir(self.path))
        return sorted(int(match[1]) for match in matches if match)

    def segment(self, number: int) -> Path:
        return self.path / f"{number:012}.log"

    def set_aside(self, number: int) -> None:
        """Take a damaged segment out of the log, and keep it unless it has been deleted."""
        source = self.segment(number)
        if not source.exists():
            return
        names = (source.with_suffix(f".damaged-{copy}") for copy in itertools.count(1))
        target = source.rename(next(name for name in names if not name.exists()))
        _logger.warning("%s is set aside, and may be deleted: the log no longer needs it", target)

    def sync(self, number: int | None = None) -> None:
        """Make one segment durable, or for None the names in the directory."""
        sync_path(self.path if number is None else self.segment(number))

    def space(self) -> tuple[int, int]:
        """The file system's size and its free bytes, as last known. A size of 0 is unknown."""
        # A failing disk may fail this too, just when a write is to be refused.
        with contextlib.suppress(OSError):
            stats = os.fstatvfs(self._lock)
            self._space = (stats.f_blocks * stats.f_frsize, stats.f_bavail * stats.f_frsize)
        return self._space

    def hold_reserve(self, size_bytes: int) -> None:
        """Keep some room from other programs, if the file system can. The lock file holds it."""
        if not self._has_reserve and hasattr(os, "posix_fallocate"):
            self._has_reserve = True
            with contextlib.suppress(OSError):
                os.posix_fallocate(self._lock, 0, size_bytes)

    def release_reserve(self) -> None:
        self._has_reserve = False
        with contextlib.suppress(OSError):
            os.ftruncate(self._lock, 0)

    def close(self) -> None:
        os.close(self._lock)
