"""Archives: tables' items in one portable file, written atomically and read a piece at a time."""

from replaymesh._archive.file import VERSION
from replaymesh._archive.loading import LoadResult, load, read
from replaymesh._archive.saving import describe_left, save, write

__all__ = ["VERSION", "LoadResult", "describe_left", "load", "read", "save", "write"]
