"""The process's limit of file descriptors.

It has to be looked for: at the limit ZeroMQ retries a connection in silence, or aborts the process
if it cannot start its threads, and the resolver reports an unknown name.
"""

from __future__ import annotations

import contextlib
import errno
import os
import resource
import time
from collections.abc import Iterator

from replaymesh.model.errors import Error

#: A channel's selector, and the pair of sockets that wakes it.
PER_CHANNEL = 3
#: A ZeroMQ socket's mailbox, and its TCP connection.
PER_CONNECTION = 2
#: ZeroMQ's threads, once in each process.
PER_CONTEXT = 5
#: ZeroMQ gives a closed socket's descriptors back a little later, on a thread of its own.
_CLOSING_SECONDS = 0.05


def is_shortage(error: OSError) -> bool:
    return error.errno in (errno.EMFILE, errno.ENFILE)


def explain(error: OSError) -> str:
    """Its cause, and for a shortage of descriptors the cure."""
    if error.errno == errno.ENFILE:
        return "this machine has too many open files: close some, or raise the kernel's limit"
    if error.errno == errno.EMFILE:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return (
            f"this process has too many open files for its limit of {limit} file descriptors:"
            " raise it with ulimit -n, or close the files and buffers that it no longer uses"
        )
    return error.strerror or str(error)


def shortage(count: int) -> str | None:
    """Why this many more descriptors cannot be opened now, if they cannot."""
    opened: list[int] = []
    try:
        while len(opened) < count:
            opened.append(os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        return explain(error) if is_shortage(error) else None
    finally:
        for descriptor in opened:
            os.close(descriptor)
    return None


@contextlib.contextmanager
def needing(count: int, purpose: str) -> Iterator[None]:
    """Refuses beforehand if there are fewer, and turns the system's errors into ours."""
    if shortage(count):
        time.sleep(_CLOSING_SECONDS)
        if lack := shortage(count):
            raise Error(f"cannot {purpose}: {lack}")
    try:
        yield
    except Error:
        raise
    except OSError as error:
        where = f"{error.filename}: " if error.filename and not is_shortage(error) else ""
        raise Error(f"cannot {purpose}: {where}{explain(error)}") from None
