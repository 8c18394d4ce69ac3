"""The schema that a table's first step and its `fields` setting imply."""

from __future__ import annotations

from collections.abc import Callable, Sized
from typing import Any, Literal

import numpy as np

from replaymesh.model import jpeg
from replaymesh.model.arrays import describe, is_float, to_host
from replaymesh.model.batch import Ragged
from replaymesh.model.containers import listed_values, map_listed, unwrapped
from replaymesh.model.errors import InvalidInput, sentences
from replaymesh.model.outline import Outline
from replaymesh.model.paths import Path, TupleNames, dotted, prefixes, twin_of, with_names
from replaymesh.model.schema import END_RULE, TEXT_TYPES, FieldSpec, Schema
from replaymesh.model.settings.combinations import TIME_LIMIT_KEY
from replaymesh.model.settings.declaration import suggestion
from replaymesh.model.settings.field import MAX_AXES, Field
from replaymesh.model.settings.table import Table, declarations, next_pattern

#: What NumPy makes of Python's numbers, and what a table makes of them.
_PYTHON_NUMBERS = {"float64": "float32", "uint64": "int64"}
_SMALLEST_IMAGE_BYTES = 1024
_SMALLEST_COMPRESSIBLE_BYTES = 64


# --- Declarations ---


def declared(table: Table, path: Path, names: TupleNames) -> Field:
    """A field's settings, with those that it inherits."""
    return declarations(table).field_at(path, names)


def holds_json(table: Table) -> Callable[[Path], bool]:
    """Whether what is at a path is one value, whatever containers it has."""
    if all(field.dtype != "json" for field in table.fields.values()):
        return lambda _: False
    return lambda path: declarations(table).settings_at(path, {}).get("dtype") == "json"


def _stage_number(table: Table, field: Field) -> int:
    return (table.stages or ()).index(field.stage) + 1 if field.stage else 0


def check_declarations(table: Table, schema: Schema) -> None:
    """Refuse a schema from elsewhere that contradicts what the table declares."""
    paths, names = [spec.path for spec in schema.fields], schema.tuple_names()
    for key in _unused_declarations(table, paths, [path for path, _ in schema.empty], names):
        raise InvalidInput(f"it has no field {key!r}, which table {table.name!r} declares")
    for spec in schema.fields:
        field = declared(table, spec.path, names)
        if spec.is_jpeg != (field.compress == "jpeg"):
            raise InvalidInput(
                f"field {dotted(spec.path)!r} has compress: jpeg in only one of it and table"
                f" {table.name!r}. Frames are loaded as they were stored, so declare it alike"
            )
        is_shared = spec.first_only and table.item == "group"
        if (spec.stage, is_shared) != (_stage_number(table, field), bool(field.shared)):
            raise InvalidInput(
                f"field {dotted(spec.path)!r} has another stage in it than in table"
                f" {table.name!r}, or is shared in only one"
            )
        actual: dict[str, object] = {"dtype": spec.dtype, "shape": spec.shape, "stack": spec.stack}
        actual |= {"ragged": spec.ragged, "optional": spec.optional}
        actual["at"] = spec.first_only and "first"
        for name, value in actual.items():
            if getattr(field, name) not in (getattr(Field, name), value):
                raise InvalidInput(
                    f"field {dotted(spec.path)!r} has another {name} than table {table.name!r}"
                    f" declares: {value or None} against {getattr(field, name)}"
                )


def _unused_declarations(
    table: Table, present: list[Path], empty: list[Path], names: TupleNames
) -> list[str]:
    given = declarations(table)
    used: set[str] = set()
    for path in present:
        of_twin, own = given.keys_for(path, names)
        used.update(own)
        # A stage does not pass to `next_<x>`, so that is no sign of `<x>`.
        if not any(given.by_key[key].stage for key in of_twin if key in given.by_key):
            used.update(of_twin)
    used |= {dotted(each) for path in empty for each in (path, with_names(path, names))}
    return [key for key in given.by_key if key not in used and key not in given.parents]


def _absent_declared_paths(table: Table, outline: Outline) -> list[Path]:
    present, empty, names = list(outline.values), list(outline.empty), outline.tuple_names()
    absent: list[Path] = []
    for key in _unused_declarations(table, present, empty, names):
        path = _path_of_absent(key, present + empty, names)
        if not ((field := declared(table, path, names)).optional or field.stage):
            spelled = [dotted(with_names(path, names)) for path in present]
            for name in spelled:
                if name.startswith(f"{key}."):
                    declarations(table).refuse_inside_json(name)
            cause = f"fields names {key!r}, which the step lacks: {suggestion(key, spelled)}"
            cure = "If only some steps have it, declare it with optional: true"
            raise InvalidInput(sentences(cause, cure))
        absent.append(path)
    return absent


def _path_of_absent(key: str, others: list[Path], names: TupleNames) -> Path:
    """A dot may separate two keys or be part of one. Steps may have either; batches have this."""
    parent: Path = ()
    rest = key
    for other in others:
        for spelling in (other, with_names(other, names)):
            for depth in range(len(parent) + 1, len(other) + 1):
                if key.startswith(start := f"{dotted(spelling[:depth])}."):
                    parent, rest = other[:depth], key[len(start) :]
    siblings = [path[len(parent)] for path in others if path[:-1][: len(parent)] == parent]
    is_one_key = rest == TIME_LIMIT_KEY or any(
        str(sibling).startswith(rest.partition(".")[0] + ".") for sibling in siblings
    )
    return (*parent, rest) if is_one_key else (*parent, *rest.split("."))


# --- The first step ---


def infer_schema(table: Table, outline: Outline) -> Schema:
    values, empty, names = dict(outline.values), outline.empty, outline.tuple_names()
    for path in _absent_declared_paths(table, outline):
        values = {p: v for p, v in values.items() if v is not None or path[: len(p)] != p}
        values[path] = None
        empty = {parent: kind for parent, kind in empty.items() if path[: len(parent)] != parent}
    if not values:
        raise InvalidInput("a step needs at least one field")

    specs = {}
    for path, value in values.items():
        field = declared(table, path, names)
        try:
            specs[path] = _infer_field(table, field, path, names, value, outline.leading_axes)
        except InvalidInput as error:
            raise InvalidInput(f"field {dotted(with_names(path, names))!r}: {error}") from None
    # Sorted, so that the same fields are stored alike whatever order their keys came in.
    numbers = {path: number for number, path in enumerate(sorted(specs, key=repr))}
    schema = Schema(
        fields=tuple(specs[path] for path in numbers),
        empty=tuple(sorted(empty.items(), key=repr)),
        order=tuple(map(numbers.__getitem__, specs)),
        named_tuples=tuple(outline.named_tuples),
        integer_keys=tuple(outline.integer_keys),
        end_rule=END_RULE,
    )
    schema.tree()
    return schema


def _infer_field(
    table: Table, field: Field, path: Path, names: TupleNames, value: Any, leading_axes: int
) -> FieldSpec:
    reserved = _reserved_dtype(table, path, names, field)
    is_done = dotted(with_names(path, names)) == declarations(table).role_paths.get("done")
    given = [each for each in listed_values(value, leading_axes) if each is not None]
    dtype: str
    shape: tuple[int, ...]
    is_ragged = field.ragged
    if given and field.stage:
        raise InvalidInput(about_stage(field.stage))
    if field.dtype == "json":
        dtype, shape = "json", ()
    elif given and field.compress == "jpeg":
        dtype, shape = "uint8", _frame_shape(value, given, leading_axes, field)
    elif given:
        dtype, shape = _observe(value, given, leading_axes, field)
        if dtype in TEXT_TYPES and len(shape) == 1:
            is_ragged, shape = True, ()
    elif not (field.optional or field.stage):
        raise InvalidInput("it is None; declare it with optional: true to store zeros")
    elif field.compress == "jpeg" and field.shape is None:
        raise InvalidInput("the first step lacks it, so declare its shape")
    elif (known := field.dtype or reserved or ("bool" if is_done else None)) is None:
        raise InvalidInput("the first step lacks it, so declare its dtype, and shape if it has one")
    else:
        dtype, shape = known, ()
    if reserved == "bool" or (reserved and not is_float(dtype)):
        dtype = reserved
    dtype = field.dtype or dtype
    shape = shape if field.shape is None else field.shape

    size = FieldSpec(path, dtype, shape).bytes
    compress: bool | Literal["jpeg"]
    if field.compress == "jpeg":
        compress = "jpeg"
    elif field.compress == "auto":
        is_image = len(shape) >= 2 and size >= _SMALLEST_IMAGE_BYTES
        compress = is_image and not (field.ragged or field.mutable)
    else:
        is_fixed = not field.ragged and dtype not in TEXT_TYPES
        compress = bool(field.compress) and is_fixed and size >= _SMALLEST_COMPRESSIBLE_BYTES
    if dtype in TEXT_TYPES and shape:
        raise InvalidInput(
            f"a step holds one {dtype} here, or a flat list of them: for more, declare dtype: json"
        )
    is_first_only = field.at == "first" or bool(field.shared)
    stack, stage = field.stack or 0, _stage_number(table, field)
    return FieldSpec(
        path, dtype, shape, stack, is_ragged, field.optional, is_first_only, compress, stage
    )


def about_stage(stage: str) -> str:
    return f"it is written at stage {stage!r}: leave it out here, and pass it to update"


def _reserved_dtype(table: Table, path: Path, names: TupleNames, field: Field) -> str | None:
    """What a field's role needs. Any float will do where this says float32."""
    roles = declarations(table).role_paths
    own = {dotted(path), dotted(with_names(path, names))}
    if roles.get("terminated") in own or roles.get("truncated") in own:
        return "bool"
    rewards = prefixes(path, names) if table.n_step else own
    values = own | {dotted(twin_of(path, next_pattern(table)) or ())}
    is_value = table.td_lambda is not None and roles.get("value") in values
    return (
        "float32" if roles.get("reward") in rewards or is_value or field.n_step == "sum" else None
    )


def _observe(
    value: Any, given: list[Any], leading_axes: int, field: Field
) -> tuple[str, tuple[int, ...]]:
    """The dtype and shape of one step's value. `given` has the values inside its lists."""
    ragged = field.ragged
    if (text := _text_in(value, given, leading_axes, field)) is not None:
        return text
    if isinstance(value, Ragged):
        if not ragged:
            raise InvalidInput("a Ragged needs the setting ragged: true")
        return value.values.dtype.name, value.values.shape[1:]
    # An empty list says nothing of its type, so prefer a row that has something in it.
    first = next((row for row in given if not isinstance(row, list) or row), given[0])
    if ragged:
        array, skipped_axes = to_host(first), _unlisted_axes(value, leading_axes) + 1
    else:
        filled = map_listed(lambda row: first if row is None else row, value, leading_axes)
        array, skipped_axes = _to_host_or_advise(filled, leading_axes), leading_axes
    if array.ndim < skipped_axes:
        each = "an array, since it is ragged," if ragged else "one value"
        per = "each environment and time in the call" if leading_axes else "the step"
        raise InvalidInput(f"expected {each} for {per}, got {describe(value)}")
    shape = array.shape[skipped_axes:]
    for _ in range(MAX_AXES + 1):
        first = unwrapped(first[0]) if isinstance(first, list) and first else first
    if hasattr(first, "dtype"):
        return array.dtype.name, shape
    if isinstance(first, list) and 0 not in shape and field.dtype is None:
        raise InvalidInput("an empty list has no type: pass an array, or declare its dtype")
    return _PYTHON_NUMBERS.get(array.dtype.name, array.dtype.name), shape


def _text_in(
    value: Any, given: list[Any], leading_axes: int, field: Field
) -> tuple[str, tuple[int, ...]] | None:
    """The same for text. The shape has an axis for each level of lists."""
    first = next((row for row in given if not isinstance(row, list) or row), given[0])
    shape: tuple[int, ...] = ()
    if isinstance(first, Ragged):
        first = unwrapped(first.values)
        if isinstance(first, np.ndarray):
            first = first[:1].tolist()
    elif isinstance(first, np.ndarray) and first.dtype.kind in "UST":
        shape = first.shape[_unlisted_axes(value, leading_axes) :]
        return ("bytes" if first.dtype.kind == "S" else "str"), shape
    while isinstance(first, list) and len(shape) <= MAX_AXES:
        shape, first = (*shape, len(first)), unwrapped(first[0]) if first else None
    if isinstance(first, str | bytes):
        return ("str" if isinstance(first, str) else "bytes"), shape
    return (field.dtype, shape) if first is None and field.dtype in TEXT_TYPES else None


def _frame_shape(value: Any, given: list[Any], leading_axes: int, field: Field) -> tuple[int, ...]:
    """Of a field with compress: jpeg, whose frames may be arrays or JPEG already."""
    if field.shape is not None:
        return field.shape
    for frame in given:
        if isinstance(frame, np.ndarray) and frame.dtype.kind == "S":
            frame = max(frame.flat, key=len, default=b"")
        if isinstance(frame, jpeg.ENCODED_TYPES) and len(frame):
            return jpeg.shape_in_header(bytes(frame))
    dtype, shape = _observe(value, given, leading_axes, field)
    # The writer checks each frame's type. Here that would refuse lists of Python's integers.
    jpeg.check_field("uint8" if "int" in dtype else dtype, shape, ragged=False)
    return shape


def _to_host_or_advise(value: Any, leading_axes: int) -> Any:
    try:
        return to_host(value)
    except InvalidInput as error:
        rows = listed_values(value, leading_axes)
        if any(isinstance(each, dict) for each in listed_values(rows[:1], 2)):
            raise InvalidInput(f"{error}: for a list of dicts, declare dtype: json") from None
        if len({len(row) for row in rows if isinstance(row, Sized) and np.iterable(row)}) > 1:
            raise InvalidInput("its rows differ in length: declare it with ragged: true") from None
        raise


def _unlisted_axes(value: Any, leading_axes: int) -> int:
    """How many of the leading axes are those of an array, inside the lists."""
    while leading_axes and isinstance(value := unwrapped(value), list) and value:
        value = next((row for row in value if row is not None), None)
        leading_axes -= 1
    return leading_axes
