"""Which Parquet files a path or a URL stands for, and how they are opened."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple, cast

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.fs

from replaymesh._objects import Download, Missing, Store, Url
from replaymesh._places import Place
from replaymesh.model.errors import InvalidInput
from replaymesh.transport import descriptors

_SUFFIXES = (".parquet", ".parq", ".pq")
#: Such names are those of programs' own notes, and of files that are being written.
_HIDDEN = (".", "_")


class Files(NamedTuple):
    #: By path within the folder, in order: the values that its folders' names give to a file's
    #: rows, as in `episode=3/`. A lone file has the path "".
    partitions: dict[str, dict[str, Any]]
    #: Also gives what would differ if the file were changed or replaced.
    open: Callable[[str], tuple[BinaryIO, object]]

    @property
    def is_folder(self) -> bool:
        return "" not in self.partitions


def files_at(place: Place, timeout: float | None) -> Files:
    return _objects_at(place, timeout) if isinstance(place, Url) else _files_at(place)


def _files_at(root: str) -> Files:
    def open_file(name: str) -> tuple[BinaryIO, object]:
        path = os.path.join(root, name) if name else root
        if os.path.exists(path) and not os.path.isfile(path):
            raise InvalidInput(f"{name or 'it'} is not a file, and Parquet is read from its end")
        stream = open(path, "rb")  # noqa: SIM115 - the caller closes it
        status = os.fstat(stream.fileno())
        return stream, (status.st_size, status.st_mtime_ns)

    return Files(_partitions(_walk(root)) if os.path.isdir(root) else {"": {}}, open_file)


def _objects_at(root: Url, timeout: float | None) -> Files:
    store = Store(root, timeout)

    def open_object(name: str) -> tuple[BinaryIO, object]:
        download = Download(store, root / name if name else root)
        return cast(BinaryIO, download), download.version

    if store.is_object(root):
        return Files({"": {}}, open_object)
    if not (names := store.names_in(root, deep=True)):
        raise Missing("there is no such object, and no folder of that name")
    return Files(_partitions(names), open_object)


def _walk(folder: str) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise InvalidInput(f"{error.filename}: {descriptors.explain(error)}")

    folder, seen = os.path.abspath(folder), set[str]()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:  # through a link such as `latest`
            folders.clear()
            continue
        seen.add(real)
        folders[:] = [name for name in folders if not name.startswith(_HIDDEN)]
        folders.sort(key=lambda name: os.path.islink(os.path.join(parent, name)))
        yield from (os.path.relpath(os.path.join(parent, name), folder) for name in names)


def _partitions(names: Iterable[str]) -> dict[str, dict[str, Any]]:
    paths = [
        name
        for name in names
        if name.lower().endswith(_SUFFIXES)
        and not any(part.startswith(_HIDDEN) for part in name.split("/"))
    ]
    if not paths:
        raise InvalidInput("the folder has no file whose name ends in .parquet")
    paths.sort(key=_in_natural_order)
    try:
        # Asked to inspect no file, Arrow looks only at the names.
        options = ds.FileSystemFactoryOptions(partitioning=ds.HivePartitioning.discover())
        factory = ds.FileSystemDatasetFactory(
            pyarrow.fs.LocalFileSystem(), paths, ds.ParquetFileFormat(), options
        )
        found = factory.finish(factory.inspect(fragments=0)).get_fragments()
    except (OSError, pa.ArrowException) as error:
        raise InvalidInput(" ".join(str(error).split())) from None
    keys = {each.path: ds.get_partition_keys(each.partition_expression) for each in found}
    return {path: keys[path] for path in paths}


def _in_natural_order(path: str) -> list[str | int]:
    """`part-2` comes before `part-10`."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"([0-9]+)", path))]
