"""Archives: items and topics in one file, written atomically and read a piece at a time."""

from replaymesh._archive.file import VERSION
from replaymesh._archive.loading import Load, LoadResult, load, read
from replaymesh._archive.saving import describe_left, save, write, write_all

__all__ = [
    "VERSION",
    "Load",
    "LoadResult",
    "describe_left",
    "load",
    "read",
    "save",
    "write",
    "write_all",
]
