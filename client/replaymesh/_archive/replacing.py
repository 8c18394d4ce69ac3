"""Writing a file so that its path never shows a part of it."""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from replaymesh._paths import path_to_write
from replaymesh.model.errors import Error, InvalidInput
from replaymesh.transport import descriptors


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], verb: str) -> Iterator[BinaryIO]:
    """A hidden file, which takes the path's place once it is whole and on disk."""
    path = path_to_write(path)
    target = Path(os.path.realpath(path))
    partial = target.parent / (f".{target.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        if target.exists() and not target.is_file():
            raise InvalidInput(f"cannot {verb} to {path}: it is not a file")
        with open(partial, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
        directory = os.open(target.parent, os.O_RDONLY)
        os.fsync(directory)
        os.close(directory)
    except Error:
        raise
    except OSError as error:
        raise Error(f"cannot {verb} to {path}: {descriptors.explain(error)}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
