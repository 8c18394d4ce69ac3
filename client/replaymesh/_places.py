"""Files and objects, alike: opened to be read, or written so that no part of them ever shows."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, cast

from replaymesh._objects import Download, Missing, Store, StoreError, Url, uploading
from replaymesh.model.errors import Error, InvalidInput
from replaymesh.session.notices import warn
from replaymesh.transport import descriptors

#: A path on this machine, or a URL.
Place = str | Url
#: What `replacing` leaves if it is killed. The group is the start of the file's name.
PARTIAL_NAME = re.compile(r"\.(.*)\.[0-9a-f]{8}\.partial")


class Unfinished(Error):
    """Reading has failed after something was changed."""


def opened(place: Place, timeout: float | None) -> BinaryIO:
    if isinstance(place, Url):
        return cast(BinaryIO, Download(Store(place, timeout), place))
    return open(place, "rb")


@contextlib.contextmanager
def naming(action: str) -> Iterator[None]:
    """For reading: an error of a file, of an object or of their content says what it stops."""
    try:
        yield
    except (InvalidInput, StoreError, Unfinished) as error:
        kind = InvalidInput if isinstance(error, InvalidInput) else Error
        named = kind(f"cannot {action}: {error}")
        named.__notes__ = getattr(error, "__notes__", [])
        raise named from None
    except Error:
        raise
    except OSError as error:
        kind = Error if descriptors.is_shortage(error) else InvalidInput
        raise kind(f"cannot {action}: {descriptors.explain(error)}") from None


@contextlib.contextmanager
def replacing(place: Place, verb: str, timeout: float | None) -> Iterator[BinaryIO]:
    """What is written takes the place once it is whole and stored."""
    try:
        if not isinstance(place, Url):
            writing = _replacing_file(place, verb)
        elif place.is_on_web:
            raise InvalidInput(f"cannot {verb} to {place}: use s3://, gs:// or az://")
        elif place.is_folder:
            raise InvalidInput(f"cannot {verb} to {place}: it is a folder, so add a name")
        else:
            writing = uploading(Store(place, timeout), place)
        with writing as file:
            yield file
    except Missing as error:
        raise Error(f"cannot {verb} to {place}: the store has lost the upload: {error}") from None
    except StoreError as error:
        raise Error(f"cannot {verb} to {place}: {error}") from None
    except Error:
        raise
    except OSError as error:
        raise Error(f"cannot {verb} to {place}: {descriptors.explain(error)}") from None


@contextlib.contextmanager
def _replacing_file(path: str, verb: str) -> Iterator[BinaryIO]:
    target = Path(os.path.realpath(path))
    # A name may have 255 bytes, and on macOS no part of a character.
    start = os.fsencode(target.name)[:200].decode(errors="ignore")
    partial = target.parent / f".{start}.{secrets.token_hex(4)}.partial"
    try:
        if target.exists() and not target.is_file():
            raise InvalidInput(f"cannot {verb} to {path}: it is not a file")
        if os.fspath(path).endswith("/"):
            warn(f"the path {path!r} ends with /, and is written as the file {target}: add a name")
        with open(partial, "xb") as file:
            # A private file stays private. There may be none yet, or no modes on its file system.
            with contextlib.suppress(OSError):
                os.fchmod(file.fileno(), target.stat().st_mode & 0o777)
            # The lock tells `is_being_written`. Not every file system has locks.
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield file
            file.flush()
            os.fsync(file.fileno())
            os.replace(partial, target)
        directory = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def is_being_written(partial: str) -> bool:
    try:
        with open(partial, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
