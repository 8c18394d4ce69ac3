"""Paths that users hand in."""

from __future__ import annotations

import os

from replaymesh.model.arrays import describe
from replaymesh.model.errors import InvalidInput


def checked_path(path: object) -> str:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise InvalidInput(f"expected a path, got {describe(path)}")
    return os.fsdecode(path)
