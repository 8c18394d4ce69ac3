"""The columns of an exported file, and the note in it that says which field each one is."""

from __future__ import annotations

import msgspec
import pyarrow as pa

from replaymesh.model.errors import InvalidInput, ProtocolError
from replaymesh.model.layout import TableLayout
from replaymesh.model.schema import FieldSpec, Schema

EPISODE, STEP, TERMINATIONS, STAGES = "episode", "step", "episode_terminated", "stages"
VERSION = 1
_NOTE_KEY = b"replaymesh"
#: Types that Parquet or some of its readers lack, as types that hold them exactly. A complex
#: number is a last axis of 2.
WIDER = {
    "float16": "float32",
    "bfloat16": "float32",
    "complex64": "float32",
    "complex128": "float64",
}
TEXT_COLUMNS = {"str": pa.string(), "bytes": pa.binary(), "json": pa.string()}


class _Note(msgspec.Struct):
    version: int
    schema: str = ""
    #: For each of the schema's fields.
    columns: list[str] = []
    terminations: str | None = None
    stages: str | None = None


class Exported:
    """What a file's note says of the table that it came from."""

    def __init__(self, schema: Schema, note: _Note) -> None:
        self.schema = schema
        #: The column that is true where an episode terminated, if the flags do not show that.
        self.terminations = note.terminations
        #: The column that says how many stages each row had finished, if the table had any.
        self.stages = note.stages
        #: By column, in the order of the first step.
        self.fields = {note.columns[number]: schema.fields[number] for number in schema.order}

    def difference_from(self, other: Exported) -> str | None:
        """Why the two files' columns cannot be read alike. Item settings make no difference."""
        for name, spec in self.fields.items():
            theirs = other.fields.get(name, spec)
            if (spec.path, spec.describe()) != (theirs.path, theirs.describe()):
                return f"field {name!r} is {spec.describe()} against {theirs.describe()}"
        if self.schema.end_rule != other.schema.end_rule:
            return "only one of them reads end flags as release 0.1.0 did"
        return None


def column_names(schema: Schema) -> list[str]:
    """Dotted paths, with `_` added to one that is taken. SQL does not tell cases apart."""
    wanted = [schema.name_of(field.path) for field in schema.fields]
    reserved = {name.casefold() for name in wanted}
    taken, names = {EPISODE, STEP}, []
    for name in wanted:
        column = name
        while column.casefold() in taken or (column != name and column.casefold() in reserved):
            column += "_"
        taken.add(column.casefold())
        names.append(column)
    return names


def axes_of(field: FieldSpec) -> tuple[int, ...]:
    """The lengths of its column's lists, outermost first, without a ragged field's first."""
    return (*field.shape, 2) if "complex" in field.dtype else field.shape


def list_of(element: pa.DataType, length: int | None) -> pa.DataType:
    """Parquet's readers do not take a fixed length of 0."""
    return pa.list_(pa.field("element", element, nullable=False), length or -1)


def _type_of(field: FieldSpec) -> pa.DataType:
    if field.is_jpeg:
        return pa.binary()
    kind = TEXT_COLUMNS.get(field.dtype) or pa.from_numpy_dtype(WIDER.get(field.dtype, field.dtype))
    for length in reversed(axes_of(field)):
        kind = list_of(kind, length)
    return list_of(kind, None) if field.ragged else kind


def hides_terminations(layout: TableLayout) -> bool:
    """An agent that never appears holds no episode open, but is stored like one that goes on."""
    flags = [field for fields in layout.marks.flags.values() for field in fields]
    return any(field.optional and field not in layout.roles.computed.values() for field in flags)


def file_schema(layout: TableLayout | None) -> pa.Schema:
    """`episode`, `step`, the fields in the order of the first step, and what they do not show."""
    columns = [(EPISODE, pa.int64()), (STEP, pa.int64())]
    if layout is None:
        return pa.schema(columns)
    schema, names = layout.schema, column_names(layout.schema)
    columns += [(names[number], _type_of(schema.fields[number])) for number in schema.order]
    note = _Note(VERSION, schema.to_json(), names)
    if hides_terminations(layout):
        note.terminations = _unused(TERMINATIONS, names)
        columns.append((note.terminations, pa.bool_()))
    if layout.roles.table.stages:
        note.stages = _unused(STAGES, names)
        columns.append((note.stages, pa.int64()))
    return pa.schema(columns, {_NOTE_KEY: msgspec.json.encode(note)})


def _unused(name: str, names: list[str]) -> str:
    while name in map(str.casefold, names):
        name += "_"
    return name


def read_note(metadata: dict[bytes, bytes] | None) -> Exported | None:
    """None for another program's file."""
    if not metadata or _NOTE_KEY not in metadata:
        return None
    try:
        note = msgspec.json.decode(metadata[_NOTE_KEY], type=_Note)
        if note.version != VERSION:
            raise InvalidInput(
                f"it was exported in format version {note.version}, and this release reads"
                f" version {VERSION}"
            )
        schema = Schema.from_json(note.schema)
        if not len(set(note.columns)) == len(note.columns) == len(schema.fields):
            raise ProtocolError("it has not one column for each field")
    except (msgspec.DecodeError, UnicodeError, RecursionError, ProtocolError) as error:
        raise InvalidInput(f"its metadata {_NOTE_KEY.decode()!r} is damaged: {error}") from None
    return Exported(schema, note)
