"""Writing a table's steps to a Parquet file, while the table stays in use."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from replaymesh._archive.file import Progress
from replaymesh._parquet.format import (
    TEXT_COLUMNS,
    WIDER,
    axes_of,
    file_schema,
    hides_terminations,
    list_of,
)
from replaymesh._places import Place, replacing
from replaymesh.model import _store
from replaymesh.model.as_written import TERMINATES, WrittenLayout
from replaymesh.model.batch import Batch, Ragged, StepBatch, map_leaves
from replaymesh.model.layout import Projection
from replaymesh.model.schema import FieldSpec, Schema
from replaymesh.model.settings.table import MAX_STAGES
from replaymesh.model.texts import decode_json, json_text
from replaymesh.session.step_scanner import StepScanner
from replaymesh.session.table_handle import TableHandle

#: The size of a row group's values. Parquet's writer needs several times as much for lists.
GROUP_BYTES = 16 << 20
_GROUP_ROWS = 1 << 17
#: No step has this key, since it is not valid Unicode.
_STAGES = "\udc01"


@dataclasses.dataclass
class Export:
    steps: int = 0
    episodes: int = 0
    bytes: int = 0
    warnings: list[str] = dataclasses.field(default_factory=list)


def export(
    place: Place,
    table: TableHandle,
    timeout: float | None,
    progress: Progress | None = None,
) -> Export:
    """An earlier file is replaced only once the new one is whole and stored."""
    result, last_episode = Export(), None
    with replacing(place, "export", timeout) as file:
        with table.session.lock:
            scanner = StepScanner(table, table.session.begin_wait(timeout))
        columns, escaped = file_schema(scanner.layout), set[str]()
        with pq.ParquetWriter(
            file,
            columns,
            compression="zstd",
            use_dictionary=_integer_leaves(columns),
            write_statistics=[each.name for each in columns if pa.types.is_primitive(each.type)],
            write_page_checksum=True,
        ) as writer:
            for batch, arrays in _row_groups(scanner, timeout, escaped):
                writer.write_batch(pa.record_batch(arrays, columns))
                result.steps += len(batch)
                result.episodes += int(np.count_nonzero(np.diff(batch.episodes)))
                result.episodes += int(batch.episodes[0]) != last_episode
                last_episode = int(batch.episodes[-1])
                if progress is not None:
                    progress(scanner.items_read, scanner.total_items)
        result.bytes = file.tell()
    if (left := scanner.total_items - scanner.items_read) > 0:
        result.warnings.append(
            f"{left:,} of the items of table {table.name!r} left it during the export, and their"
            " steps may be missing: to export them all, pause whatever evicts, consumes or deletes"
            " items"
        )
    result.warnings += [
        f"field {name!r} has text with lone surrogates, which Parquet cannot hold. They are written"
        " as escapes such as \\udc80: to keep such text exactly, store it as bytes"
        for name in sorted(escaped)
    ]
    return result


def _integer_leaves(columns: pa.Schema) -> list[str]:
    """Without a dictionary, Parquet gives each pixel 4 bytes. With one, text hides its size."""
    leaves = []
    for column in columns:
        path, kind = column.name, column.type
        while kind.num_fields:
            path, kind = f"{path}.list.element", kind.value_type
        if pa.types.is_integer(kind):
            leaves.append(path)
    return leaves


class _WithStages(Projection):
    """A `StepBatch` has only the fields, so the finished stages go among those."""

    def finish(self, job: _store.BatchJob, beta: float, table_size: int) -> Batch:
        batch = super().finish(job, beta, table_size)
        if batch.stages is not None:
            batch.data[_STAGES] = batch.stages
        return batch


def _row_groups(
    scanner: StepScanner, timeout: float | None, escaped: set[str]
) -> Iterator[tuple[StepBatch, list[pa.Array]]]:
    """Adds the names of fields whose text had to be changed to `escaped`."""
    if (layout := scanner.layout) is None:
        return
    fixed = [field for field in layout.schema.fields if not (field.varies or field.is_jpeg)]
    rows = min(_GROUP_ROWS, 1 + GROUP_BYTES // max(1, sum(field.bytes for field in fixed)))
    written = WrittenLayout(layout, hides_terminations(layout))
    projection = _WithStages(written, None, None, decodes=False, stage=MAX_STAGES)
    for batch in scanner.projected(projection, rows, timeout, GROUP_BYTES):
        last = [pa.array(batch.data.pop(key)) for key in (TERMINATES, _STAGES) if key in batch]
        yield batch, _arrays(batch, layout.schema, escaped) + last


def _arrays(batch: StepBatch, schema: Schema, escaped: set[str]) -> list[pa.Array]:
    numbers: list[int] = []
    values: list[Any] = []
    map_leaves(numbers.append, schema.nest([(schema.fields[n].path, n) for n in schema.order]))
    map_leaves(values.append, batch.data)
    by_number = dict(zip(numbers, values, strict=True))
    arrays = [pa.array(batch.episodes), pa.array(batch.indices)]
    for number in schema.order:
        field, value = schema.fields[number], by_number[number]
        flat = value.values if isinstance(value, Ragged) else value
        if field.is_jpeg:
            array = pa.array(flat, pa.binary())
        elif field.dtype in TEXT_COLUMNS:
            array, is_exact = _texts(field, flat)
            escaped.update([] if is_exact else [schema.name_of(field.path)])
        else:
            array = _nested(field, flat)
        arrays.append(_lists(array, value.lengths) if isinstance(value, Ragged) else array)
    return arrays


def _texts(field: FieldSpec, values: NDArray[Any]) -> tuple[pa.Array, bool]:
    """With whether an import gives the same values."""
    is_json, kind = field.dtype == "json", TEXT_COLUMNS[field.dtype]
    texts = list(map(json_text, values)) if is_json else values
    try:
        return pa.array(texts, kind), True
    except UnicodeEncodeError:
        changed = [text.encode(errors="backslashreplace").decode() for text in texts]
        # JSON has those escapes too, but reads two that make a pair as one character.
        is_exact = is_json and list(map(decode_json, changed)) == values.tolist()
        return pa.array(changed, kind), is_exact


def _nested(field: FieldSpec, values: NDArray[Any]) -> pa.Array:
    flat, axes = values.reshape(-1), axes_of(field)
    if wider := WIDER.get(field.dtype):
        flat = flat.view(wider) if "complex" in field.dtype else flat.astype(wider)
    array = pa.array(flat)
    for depth, length in reversed(list(enumerate(axes))):
        if length:
            array = pa.FixedSizeListArray.from_arrays(array, type=list_of(array.type, length))
        else:
            array = _lists(array, np.zeros(len(values) * math.prod(axes[:depth]), np.int64))
    return array


def _lists(elements: pa.Array, lengths: NDArray[np.int64]) -> pa.Array:
    offsets = pa.array(np.concatenate([[0], np.cumsum(lengths)]), pa.int32())
    return pa.ListArray.from_arrays(offsets, elements, list_of(elements.type, None))
