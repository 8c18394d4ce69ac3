"""What a table's steps consist of. The first step and the `fields` setting decide it, once."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import msgspec
import numpy as np

from replaymesh.model.arrays import describe, is_float, to_host
from replaymesh.model.batch import Batch, Ragged
from replaymesh.model.errors import InvalidInput, ProtocolError
from replaymesh.model.settings.declaration import suggestion
from replaymesh.model.settings.table import (
    DTYPES,
    MAX_AXES,
    MAX_FIELDS,
    MAX_PATH_LENGTH,
    Field,
    Table,
)

MAX_DEPTH = 32
MAX_VALUE_BYTES = 2**29
TEXT_TYPES = ("str", "bytes")

#: Dict keys and tuple positions, from the step down to a field.
Path = tuple[str | int, ...]

#: What NumPy makes of Python's numbers, and what a table makes of them.
_PYTHON_NUMBERS = {"float64": "float32", "uint64": "int64"}
_SMALLEST_IMAGE_BYTES = 1024
_SMALLEST_COMPRESSIBLE_BYTES = 64


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


class FieldSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    """One array, str or bytes in a step."""

    path: Path
    dtype: str
    #: For a ragged field, without the varying axis.
    shape: tuple[Annotated[int, msgspec.Meta(ge=0)], ...]
    stack: Annotated[int, msgspec.Meta(ge=0, le=1024)] = 0
    ragged: bool = False
    optional: bool = False
    first_only: bool = False
    compress: bool = False

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise InvalidInput(f"the type {self.dtype} cannot be stored")
        if len(self.shape) > MAX_AXES or self.bytes > MAX_VALUE_BYTES:
            raise InvalidInput(f"a value may have at most {MAX_AXES} axes and 512 MiB")
        if self.varies and (self.stack or self.compress or self.bytes == 0):
            raise InvalidInput(
                "a ragged, str or bytes field cannot have stack, compress: true or an empty axis"
            )

    @property
    def varies(self) -> bool:
        return self.ragged or self.dtype in TEXT_TYPES

    @property
    def element_bytes(self) -> int:
        if self.dtype in TEXT_TYPES:
            return 1
        return 2 if self.dtype == "bfloat16" else np.dtype(self.dtype).itemsize

    @property
    def bytes(self) -> int:
        """Of one value, or if its size varies, of each of its rows."""
        return self.element_bytes * math.prod(self.shape)

    def describe(self, leading: tuple[int, ...] = ()) -> str:
        axes = [*map(str, leading), *(["any"] if self.ragged else []), *map(str, self.shape)]
        return f"{self.dtype}[{', '.join(axes)}]" if axes else f"one {self.dtype}"


class Schema(msgspec.Struct, frozen=True):
    fields: tuple[FieldSpec, ...]
    #: Dicts and tuples with nothing inside, as (path, whether it is a dict).
    empty: tuple[tuple[Path, bool], ...] = ()
    #: The fields' numbers in the order in which the first step had them, which batches keep.
    order: tuple[int, ...] = ()

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()

    @staticmethod
    def from_json(text: str) -> Schema:
        try:
            schema = msgspec.json.decode(text, type=Schema)
            if not 0 < len(schema.fields) <= MAX_FIELDS:
                raise InvalidInput("it has no fields, or too many")
            if sorted(schema.order) != list(range(len(schema.fields))):
                raise InvalidInput("its order does not list its fields")
            schema.tree()
        except (ValueError, RecursionError) as error:
            raise ProtocolError(f"not a table's schema: {error}") from None
        return schema

    def fingerprint(self) -> int:
        """The same for schemas whose steps are stored alike. Never 0, which stands for none."""
        stored = msgspec.json.encode((self.fields, self.empty))
        return int.from_bytes(hashlib.sha256(stored).digest()[:7]) + 1

    def difference_from(self, other: Schema) -> str | None:
        mine, theirs = ({dotted(f.path): f for f in each.fields} for each in (self, other))
        for name in sorted(mine.keys() ^ theirs.keys()):
            return f"only one has {name!r}"
        for name, field in mine.items():
            if field.describe() != theirs[name].describe():
                return f"{name!r} is {field.describe()} against {theirs[name].describe()}"
            if field != theirs[name]:
                return f"{name!r} has other settings under fields"
        return None if self.fingerprint() == other.fingerprint() else "they are nested differently"

    def tree(self) -> dict[str, Any]:
        """The step's nesting, with each field's number in its place."""
        leaves: list[tuple[Path, Any]] = [(f.path, n) for n, f in enumerate(self.fields)]
        return nest(leaves + [(path, {} if is_dict else ()) for path, is_dict in self.empty])


def nest(leaves: list[tuple[Path, Any]]) -> dict[str, Any]:
    """Dicts and tuples with these values at these paths. A tuple closes up over missing places."""
    if any(not 0 < len(path) <= MAX_DEPTH or isinstance(path[0], int) for path, _ in leaves):
        raise InvalidInput("a field's path is invalid")
    tree: dict[str, Any] = _nest(leaves, 0)
    return tree


def _nest(leaves: list[tuple[Path, Any]], depth: int) -> Any:
    if len(leaves) == 1 and len(leaves[0][0]) == depth:
        return leaves[0][1]
    branches: dict[Any, list[tuple[Path, Any]]] = {}
    for path, value in leaves:
        if len(path) == depth or type(path[depth]) is not type(leaves[0][0][depth]):
            raise InvalidInput(f"{dotted(path[:depth])!r} is both a field and the parent of one")
        branches.setdefault(path[depth], []).append((path, value))
    if branches and all(isinstance(key, int) for key in branches):
        return tuple(_nest(branches[key], depth + 1) for key in sorted(branches))
    return {key: _nest(branch, depth + 1) for key, branch in branches.items()}


def walk(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every field of a step, and every empty dict or tuple."""
    if not path and not isinstance(value, Mapping):
        cure = ": pass batch.data" if isinstance(value, Batch) else ""
        raise InvalidInput(f"a step must be a dict, got {describe(value)}{cure}")
    if len(path) > MAX_DEPTH:
        raise InvalidInput(f"{path[0]!r} is nested more than {MAX_DEPTH} deep")
    if not isinstance(value, Mapping | tuple) or (path and not value):
        yield path, value
    elif isinstance(value, tuple):
        for position, child in enumerate(value):
            yield from walk(child, (*path, position))
    else:
        for key, child in value.items():
            if not isinstance(key, str) or len(key) > MAX_PATH_LENGTH or not _is_unicode(key):
                raise InvalidInput(
                    f"keys must be text of at most {MAX_PATH_LENGTH} characters,"
                    f" got {describe(key)} in {dotted(path) or 'the step'}"
                )
            yield from walk(child, (*path, str.__str__(key)))


def _is_unicode(text: str) -> bool:
    return text.isascii() or not any("\ud800" <= character <= "\udfff" for character in text)


def twin_of(path: Path) -> Path | None:
    """For a path under `next_<x>`, the same path under `<x>`."""
    name = str(path[0])
    return (name.removeprefix("next_"), *path[1:]) if name.startswith("next_") else None


def declarations_for(table: Table, path: Path) -> list[str]:
    """The keys of `fields` that apply to a path, least specific first. `next_<x>` follows `<x>`."""
    candidates = [twin_of(path) or (), path]
    prefixes = (dotted(each[:depth]) for each in candidates for depth in range(1, len(each) + 1))
    return [prefix for prefix in prefixes if prefix in table.fields]


def declared(table: Table, path: Path) -> Field:
    settings: dict[str, Any] = {}
    for key in declarations_for(table, path):
        given = vars(table.fields[key])
        settings |= {name: v for name, v in given.items() if v != getattr(Field, name)}
    return Field(**settings)


def check_declarations(table: Table, schema: Schema) -> None:
    """Refuse a schema from elsewhere that contradicts what the table declares."""
    paths = [spec.path for spec in schema.fields]
    for key in _unused_declarations(table, paths, [path for path, _ in schema.empty]):
        raise InvalidInput(f"it has no field {key!r}, which table {table.name!r} declares")
    for spec in schema.fields:
        field = declared(table, spec.path)
        actual: dict[str, object] = {"dtype": spec.dtype, "shape": spec.shape, "stack": spec.stack}
        actual |= {"ragged": spec.ragged, "optional": spec.optional}
        actual["at"] = spec.first_only and "first"
        for name, value in actual.items():
            if getattr(field, name) not in (getattr(Field, name), value):
                raise InvalidInput(
                    f"field {dotted(spec.path)!r} has another {name} than table {table.name!r}"
                    f" declares: {value or None} against {getattr(field, name)}"
                )


def infer_schema(table: Table, step: Any, leading_axes: int) -> Schema:
    """The schema that a first step implies. Its values have `leading_axes` of time and env."""
    values: dict[Path, Any] = {}
    empty: dict[Path, bool] = {}
    for path, value in walk(step):
        if isinstance(value, Mapping | tuple):
            empty[path] = isinstance(value, Mapping)
        else:
            values[path] = value
        if len(values) + len(empty) > MAX_FIELDS:
            raise InvalidInput(f"a step may have at most {MAX_FIELDS} fields")
    for path in _absent_declared_paths(table, [*values], [*empty]):
        values[path] = None
        empty = {parent: kind for parent, kind in empty.items() if path[: len(parent)] != parent}
    if not values:
        raise InvalidInput("a step needs at least one field")

    specs = {}
    for path, value in values.items():
        try:
            specs[path] = _infer_field(table, path, value, leading_axes)
        except InvalidInput as error:
            raise InvalidInput(f"field {dotted(path)!r}: {error}") from None
    # Sorted, so that the same fields are stored alike whatever order their keys came in.
    numbers = {path: number for number, path in enumerate(sorted(specs, key=repr))}
    fields = tuple(specs[path] for path in numbers)
    schema = Schema(
        fields, tuple(sorted(empty.items(), key=repr)), tuple(map(numbers.__getitem__, specs))
    )
    schema.tree()
    return schema


def _unused_declarations(table: Table, present: list[Path], empty: list[Path]) -> list[str]:
    used = {key for path in present for key in declarations_for(table, path)}
    used |= set(map(dotted, empty))
    parents = {key[:end] for key in table.fields for end, mark in enumerate(key) if mark == "."}
    return [key for key in table.fields if key not in used and key not in parents]


def _absent_declared_paths(table: Table, present: list[Path], empty: list[Path]) -> list[Path]:
    absent: list[Path] = []
    for key in _unused_declarations(table, present, empty):
        path = tuple(key.split("."))
        if not declared(table, path).optional:
            known = suggestion(key, map(dotted, present))
            raise InvalidInput(f"fields names {key!r}, which the step lacks: {known}")
        absent.append(path)
    return absent


def _infer_field(table: Table, path: Path, value: Any, leading_axes: int) -> FieldSpec:
    field = declared(table, path)
    dtype: str
    shape: tuple[int, ...]
    if value is not None:
        dtype, shape = _observe(value, leading_axes, field)
    elif not field.optional:
        raise InvalidInput("it is None; declare it with optional: true to store zeros")
    elif field.dtype is None:
        raise InvalidInput("the first step lacks it, so declare its dtype, and shape if it has one")
    else:
        dtype, shape = field.dtype, ()
    dtype = field.dtype or _reserved_dtype(table, path, dtype)
    shape = shape if field.shape is None else field.shape

    size = FieldSpec(path, dtype, shape).bytes
    if field.compress == "auto":
        compress = len(shape) >= 2 and size >= _SMALLEST_IMAGE_BYTES and not field.ragged
    else:
        is_fixed = not field.ragged and dtype not in TEXT_TYPES
        compress = bool(field.compress) and is_fixed and size >= _SMALLEST_COMPRESSIBLE_BYTES
    if dtype in TEXT_TYPES and (field.ragged or shape):
        raise InvalidInput(f"a step holds one {dtype} here, with no shape and not ragged")
    is_first_only = field.at == "first"
    stack = field.stack or 0
    return FieldSpec(
        path, dtype, shape, stack, field.ragged, field.optional, is_first_only, compress
    )


def _reserved_dtype(table: Table, path: Path, observed: str) -> str:
    if path in (("terminated",), ("truncated",)):
        return "bool"
    is_value = table.td_lambda is not None and path in (("value",), ("next_value",))
    if (path == ("reward",) or is_value) and not is_float(observed):
        return "float32"
    return observed


def _observe(value: Any, leading_axes: int, field: Field) -> tuple[str, tuple[int, ...]]:
    """The dtype and shape that one step's value has."""
    ragged = field.ragged
    if isinstance(value, Ragged):
        if not ragged:
            raise InvalidInput("a Ragged needs the setting ragged: true")
        return value.values.dtype.name, value.values.shape[1:]
    first = value
    for _ in range(leading_axes):
        is_listed = isinstance(first, list) or getattr(first, "dtype", None) == np.dtype(object)
        if is_listed and len(first):
            # An empty list says nothing of its type, so prefer a row that has something in it.
            first = next((row for row in first if not isinstance(row, list) or row), first[0])
    if isinstance(first, str | bytes):
        return ("str" if isinstance(first, str) else "bytes"), ()
    if isinstance(first, np.ndarray) and first.dtype.kind in "UST":
        return ("bytes" if first.dtype.kind == "S" else "str"), first.shape[leading_axes:]

    one_step = ragged and first is not value
    array = to_host(first if one_step else value)
    skipped_axes = (0 if one_step else leading_axes) + ragged
    if array.ndim < skipped_axes:
        each = "an array, since it is ragged," if ragged else "one value"
        per = "each environment and time in the call" if leading_axes else "the step"
        raise InvalidInput(f"expected {each} for {per}, got {describe(value)}")
    shape = array.shape[skipped_axes:]
    while isinstance(first, list) and first:
        first = first[0]
    if hasattr(first, "dtype"):
        return array.dtype.name, shape
    if isinstance(first, list) and 0 not in shape and field.dtype is None:
        raise InvalidInput("an empty list has no type: pass an array, or declare its dtype")
    return _PYTHON_NUMBERS.get(array.dtype.name, array.dtype.name), shape
