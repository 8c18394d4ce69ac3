"""A Parquet file, or a folder of them, as one table of flat columns that is read in pieces."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import itertools
import re
from collections.abc import Collection, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from replaymesh._parquet.files import files_at
from replaymesh._parquet.format import Exported, read_note
from replaymesh._places import Place
from replaymesh.model.errors import Error, InvalidInput
from replaymesh.model.paths import dotted
from replaymesh.model.schema import MAX_DEPTH
from replaymesh.transport import descriptors

#: About how much is read at a time.
CHUNK_BYTES = 16 << 20
_CHUNK_ROWS = 1 << 16
#: Parquet's reader holds an element of a list as 4 bytes or more, and two levels of 2 bytes.
_BYTES_PER_ELEMENT = 8
_SAMPLE_ROWS = 64
TEXTS = {pa.large_string(): "str", pa.large_binary(): "bytes"}
#: What pandas stores of an index that has no name.
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")


@dataclasses.dataclass(frozen=True)
class Column:
    """A column, or one part of a struct column."""

    path: tuple[str, ...]
    type: pa.DataType
    #: For Arrow's tensor type, whose values are stored as flat lists.
    tensor: pa.FixedShapeTensorType | None = None


@dataclasses.dataclass
class _File:
    #: Within the folder.
    path: str
    #: Values that its folders' names give to all its rows, as in `episode=3/`.
    partition: dict[str, Any]
    columns: dict[str, Column]
    rows: int
    #: By top-level column: about the most that a row takes in memory.
    row_bytes: dict[str, float]
    exported: Exported | None


class Source:
    """Columns are known by their dotted paths."""

    def __init__(self, place: Place, timeout: float | None = None) -> None:
        files = files_at(place, timeout)
        self._open, self._is_folder = files.open, files.is_folder
        self._files: list[_File] = []
        #: By path: what would differ if the file were changed or replaced.
        self._versions: dict[str, object] = {}
        for file, partition in files.partitions.items():
            with self._opened(file) as parquet:
                self._files.append(_describe(file, partition, parquet))
        # Programs that write a file for each worker leave some empty, and with odd types.
        self._files = [file for file in self._files if file.rows] or self._files[:1]
        #: For each file: the row after its last, counted over all files.
        self.file_ends = list(itertools.accumulate(file.rows for file in self._files))
        self.rows = self.file_ends[-1]
        self.columns = self._common_columns()
        self.exported = self._common_note()

    def _common_note(self) -> Exported | None:
        noted = [(file.path, file.exported) for file in self._files if file.exported]
        for (name, note), (other, theirs) in itertools.pairwise(noted):
            if difference := note.difference_from(theirs):
                raise InvalidInput(
                    f"{name} and {other} were exported from tables that differ, as {difference}:"
                    " import them one by one"
                )
        return noted[0][1] if noted else None

    def describe_row(self, row: int) -> str:
        number = bisect.bisect_right(self.file_ends, row)
        file = self._files[number]
        where = f" of {file.path}" * self._is_folder
        return f"row {row - self.file_ends[number] + file.rows}{where}"

    def _common_columns(self) -> dict[str, Column]:
        first = self._files[0]
        columns = dict(first.columns)
        for file in self._files[1:]:
            both = f"{first.path} and {file.path}"
            for name in sorted(columns.keys() ^ file.columns.keys()):
                raise InvalidInput(
                    f"only one of {both} has the column {name!r}: give a folder whose files all"
                    " hold steps with the same columns"
                )
            for name, column in file.columns.items():
                known = columns[name]
                if known.tensor != column.tensor or not (kind := _unified(known.type, column.type)):
                    raise InvalidInput(
                        f"column {name!r} is {known.tensor or known.type} in one of {both}, and"
                        f" {column.tensor or column.type} in the other"
                    )
                columns[name] = dataclasses.replace(known, type=kind)
        return columns

    def chunk_rows(self, names: Collection[str], least_row_bytes: int = 1) -> int:
        """How many rows of these columns take about CHUNK_BYTES."""
        tops = {self.columns[name].path[0] for name in names}
        sizes = [sum(file.row_bytes.get(top, 8) for top in tops) for file in self._files]
        return max(1, min(_CHUNK_ROWS, int(CHUNK_BYTES / max(1, least_row_bytes, *sizes))))

    def chunks(self, names: Collection[str], rows: int) -> Iterator[pa.RecordBatch]:
        """These columns, file by file, in at most this many rows at a time."""
        tops = list(dict.fromkeys(self.columns[name].path[0] for name in names))
        for file in self._files:
            with self._opened(file.path) as parquet:
                stored = [top for top in tops if top not in file.partition]
                for batch in parquet.iter_batches(rows, columns=stored):
                    arrays = [self._array(batch, name, file) for name in names]
                    yield pa.record_batch(arrays, list(names))

    def _array(self, batch: pa.RecordBatch, name: str, file: _File) -> pa.Array:
        column = self.columns[name]
        top, *keys = column.path
        if top in file.partition:
            return pa.repeat(pa.scalar(file.partition[top], column.type), batch.num_rows)
        array = batch.column(top)
        for key in keys:
            array = _part(array, key)
        if _is_image(array.type):
            array, paths = _part(array, "bytes"), _part(array, "path")
            for path in paths.filter(array.is_null()).drop_null()[:1].to_pylist():
                raise InvalidInput(
                    f"column {name!r} has only the path of {path!r}, and not its bytes: embed the"
                    " files, or leave the column out with --skip"
                )
        if isinstance(array, pa.ExtensionArray):
            array = array.storage
        try:
            return array if array.type == column.type else array.cast(column.type)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise InvalidInput(f"column {name!r}: {error}") from None

    @contextlib.contextmanager
    def _opened(self, file: str) -> Iterator[pq.ParquetFile]:
        subject = file if self._is_folder else "it"
        try:
            stream, version = self._open(file)
            with stream:
                if self._versions.setdefault(file, version) != version:
                    raise Error(f"{subject} has changed since the import began")
                yield pq.ParquetFile(
                    stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
                )
        except (Error, MemoryError):
            raise
        except (OSError, pa.ArrowException, UnicodeError) as error:
            if isinstance(error, OSError) and error.errno:
                kind = Error if descriptors.is_shortage(error) else InvalidInput
                where = f"{subject}: " * self._is_folder
                raise kind(f"{where}{descriptors.explain(error)}") from None
            cause = " ".join(str(error).split())
            raise InvalidInput(f"{subject} is not Parquet, or is damaged: {cause}") from None


def _describe(path: str, partition: dict[str, Any], parquet: pq.ParquetFile) -> _File:
    fields, metadata = parquet.schema_arrow, parquet.metadata
    partition = {key: value for key, value in partition.items() if key not in fields.names}
    columns: dict[str, Column] = {}
    stored = [(field.name, field.type) for field in fields]
    for name, kind in [*stored, *((key, pa.scalar(v).type) for key, v in partition.items())]:
        for column in () if _UNNAMED_INDEX.fullmatch(name) else _flattened((name,), kind):
            if columns.setdefault(dotted(column.path), column) is not column:
                raise InvalidInput(f"it has two columns named {dotted(column.path)!r}")
    tops = [keys[0] for keys in parquet.reader.column_paths]
    row_bytes = dict.fromkeys(tops, 0.0)
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        sizes = dict.fromkeys(tops, 0)
        for top, chunk in zip(tops, map(group.column, range(len(tops))), strict=True):
            sizes[top] += max(chunk.total_uncompressed_size, chunk.num_values * _BYTES_PER_ELEMENT)
        for top, size in sizes.items():
            row_bytes[top] = max(row_bytes[top], size / max(1, group.num_rows))
    # A dictionary holds a repeated value once, so the sizes above can be far too low for text.
    texts = {column.path[0] for column in columns.values() if column.type in TEXTS} & {*tops}
    if texts and metadata.num_rows:
        rows = 1 + min(
            _SAMPLE_ROWS, int(CHUNK_BYTES / (1 + sum(map(row_bytes.__getitem__, texts))))
        )
        sample = next(parquet.iter_batches(rows, columns=list(texts)))
        for top, array in zip(sample.column_names, sample.columns, strict=True):
            row_bytes[top] = max(row_bytes[top], array.nbytes / len(array))
    return _File(
        path, partition, columns, metadata.num_rows, row_bytes, read_note(metadata.metadata)
    )


def _flattened(path: tuple[str, ...], kind: pa.DataType) -> Iterator[Column]:
    if len(path) > MAX_DEPTH:
        raise InvalidInput(f"column {path[0]!r} is nested more than {MAX_DEPTH} deep")
    if _is_image(kind):
        yield Column(path, pa.large_binary())
    elif pa.types.is_struct(kind):
        for part in kind:
            yield from _flattened((*path, part.name), part.type)
    else:
        tensor = kind if isinstance(kind, pa.FixedShapeTensorType) else None
        yield Column(path, plain_type(kind), tensor)


def _is_image(kind: pa.DataType) -> bool:
    """An encoded image, as Hugging Face's datasets and LeRobot store it."""
    return bool(
        pa.types.is_struct(kind)
        and sorted(part.name for part in kind) == ["bytes", "path"]
        and plain_type(kind.field("bytes").type) in (pa.large_binary(), pa.null())
    )


def _part(struct: pa.StructArray, key: str) -> pa.Array:
    """Null also where the whole struct is."""
    return struct.flatten()[struct.type.get_field_index(key)]


def plain_type(kind: pa.DataType) -> pa.DataType:
    """One type for the several in which Arrow can hold the same values."""
    is_a = pa.types
    if isinstance(kind, pa.BaseExtensionType):
        return plain_type(kind.storage_type)
    if is_a.is_dictionary(kind):
        return plain_type(kind.value_type)
    if kind in (pa.string(), pa.string_view()):
        return pa.large_string()
    if kind in (pa.binary(), pa.binary_view()) or is_a.is_fixed_size_binary(kind):
        return pa.large_binary()
    if is_a.is_decimal(kind):
        return pa.float64() if kind.scale else pa.int64()
    return kind


def _unified(one: pa.DataType, other: pa.DataType) -> pa.DataType | None:
    if one == other:
        return one
    schemas = [pa.schema([("", kind)]) for kind in (one, other)]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive")[0].type
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        return None
