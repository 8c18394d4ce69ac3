"""Standard output and input as an archive's place."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from typing import BinaryIO, TextIO

from replaymesh._archive.file import START_BYTES, check_start
from replaymesh.model.errors import Error, InvalidInput


def refuse_terminal(stream: TextIO | None, name: str) -> None:
    if stream is None or stream.isatty():
        raise InvalidInput(
            f"standard {name} is {'closed' if stream is None else 'a terminal'}, and an archive is"
            " binary: use a pipe or a file, or write ./- for a file of that name"
        )


@contextlib.contextmanager
def output() -> Iterator[BinaryIO]:
    """A reader that goes away is a failure, since it has only a part."""
    try:
        with open(sys.stdout.fileno(), "wb", closefd=False) as file:
            yield file
    except Error:
        raise
    except OSError as error:
        raise Error(f"cannot save to standard output: {error.strerror}") from None


@contextlib.contextmanager
def whole_input() -> Iterator[BinaryIO]:
    """It is checked before it is loaded, so a pipe is copied to a file that has no name."""
    stream = sys.stdin.buffer
    if stat.S_ISREG(os.fstat(stream.fileno()).st_mode) and stream.tell() == 0:
        yield stream
        return
    check_start(start := stream.read(START_BYTES))
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(tempfile.TemporaryFile(buffering=0))
            with open(file.fileno(), "wb", closefd=False) as copy:
                copy.write(start)
                shutil.copyfileobj(stream, copy, 1 << 20)
        except OSError as error:
            raise InvalidInput(
                f"it cannot be copied to a temporary file ({error.strerror}): set TMPDIR to a"
                " folder with room for the archive"
            ) from None
        yield stack.enter_context(open(file.fileno(), "rb", closefd=False))
