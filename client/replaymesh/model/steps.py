"""The slow path of `add`: steps whose structure or types are not exactly the schema's.

The C++ reader calls this only when it must. It converts what can be, and explains what cannot.
"""

from __future__ import annotations

import difflib
import math
from collections.abc import Callable
from typing import Any

from replaymesh.model import _store
from replaymesh.model.arrays import describe, dtype_named, to_host
from replaymesh.model.containers import parts_of, transposed, unwrapped
from replaymesh.model.conversion import ROUNDED_FROM, Converter
from replaymesh.model.errors import InvalidInput
from replaymesh.model.inference import about_stage, declared
from replaymesh.model.jpeg_encoding import EncodedFrames, JpegEncoder
from replaymesh.model.layout import TableLayout
from replaymesh.model.outline import check_depth, key_names, top_level
from replaymesh.model.paths import Path, dotted
from replaymesh.model.schema import TEXT_TYPES, FieldSpec, Schema
from replaymesh.model.settings.combinations import about_inside_json


class Flattener:
    """Finds each field's value in a step, whatever containers hold it."""

    def __init__(self, schema: Schema, stages: tuple[str, ...] = ()) -> None:
        self._schema, self._stages = schema, stages
        self._columns = {field.path: column for column, field in enumerate(schema.fields)}
        paths = [*self._columns, *(path for path, _ in schema.empty)]
        self._parents = {path[:depth] for path in paths for depth in range(1, len(path))}
        self._parents |= {path for path, _ in schema.empty}
        self._tuples = {
            path[:n] for path in paths for n, key in enumerate(path) if isinstance(key, int)
        }
        self._names = schema.tuple_names()
        #: `a.b` may be one key or two, and a named tuple's part has a name and a position.
        self._by_name = {dotted(path): path for path in [*self._parents, *self._columns]}
        for path, names in self._names.items():
            self._by_name |= {dotted((*path, name)): (*path, n) for n, name in enumerate(names)}

    def flatten(self, step: Any, leading_axes: int) -> list[Any]:
        """By column, with None for an optional field that is absent."""
        found = self.find(step, leading_axes)
        values = [found.get(column) for column in range(len(self._columns))]
        for column, field in enumerate(self._schema.fields):
            if field.stage and values[column] is not None:
                why = about_stage(self._stages[field.stage - 1])
                raise InvalidInput(f"field {self._schema.name_of(field.path)!r}: {why}")
            is_null = field.dtype == "json" and column in found
            if values[column] is None and not (field.optional or field.stage or is_null):
                raise InvalidInput(
                    f"field {self._schema.name_of(field.path)!r} is missing: expected"
                    f" {field.describe()}. A table can declare it with optional: true"
                )
        return values

    def find(self, step: Any, leading_axes: int) -> dict[int, Any]:
        """By column, those that it has."""
        found: dict[int, Any] = {}
        self._collect_parts((), top_level(step), leading_axes, found)
        return found

    def _collect_parts(
        self, path: Path, parts: dict[Any, Any], axes: int, found: dict[int, Any]
    ) -> None:
        for name, key in key_names(parts, path).items():
            self._collect((*path, name), parts[key], axes, found)

    def _collect(self, path: Path, value: Any, axes: int, found: dict[int, Any]) -> None:
        if path not in self._columns and path not in self._parents:
            check_depth(path)
            path = self._by_name.get(dotted(path), path)
        if (column := self._columns.get(path)) is not None:
            if column in found:
                raise InvalidInput(f"the step has {self._schema.name_of(path)!r} twice")
            found[column] = value
            return
        is_parent = path in self._parents
        if path in self._tuples and not axes and isinstance(items := unwrapped(value), list):
            is_named = path in self._names and hasattr(value, "_fields")
            value = value if is_named else tuple(items)
        elif path in self._tuples and path not in self._names and isinstance(value, tuple):
            value = tuple(value)
        parts = parts_of(value)
        if parts is None:
            parts = transposed(value, axes, tuples_too=is_parent)
        if parts or (is_parent and parts is not None):
            self._collect_parts(path, parts, axes, found)
        elif not (is_parent and value is None):
            raise InvalidInput(self._explain_stranger(path, value, axes))

    def _explain_stranger(self, path: Path, value: Any, leading_axes: int) -> str:
        name = self._schema.name_of(path)
        if path in self._parents:
            return f"field {name!r}: expected nested fields, got {describe(value)}"
        known = [self._schema.name_of(field.path) for field in self._schema.fields]
        for field, key in zip(self._schema.fields, known, strict=True):
            if field.dtype == "json" and name.startswith(f"{key}."):
                return about_inside_json(name, key)
        nearest = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
        declaration = "optional: true"
        try:
            array = to_host(value)
            dtype = (
                array.dtype.name
                if hasattr(value, "dtype")
                else array.dtype.name.replace("float64", "float32")
            )
            declaration += f", dtype: {dtype}, shape: {list(array.shape[leading_axes:])}"
        except InvalidInput:
            declaration += ", dtype: ..."
        return (
            f"field {name!r} is not in the table, whose first step set its fields"
            + (f": did you mean {nearest[0]!r}? " if nearest else ". ")
            + f"Leave it out, or if only some steps have it, declare it in a new table, as"
            f" fields: {{{name}: {{{declaration}}}}}"
        )


class StepReader:
    """The C++ reader of one writer, with its Python half."""

    def __init__(
        self, layout: TableLayout, on_rounding: Callable[[str, float], None], frames: EncodedFrames
    ) -> None:
        schema, roles = layout.schema, layout.roles

        def may_be_misread(field: FieldSpec) -> bool:
            # Only the relative precision of these matters.
            is_estimate = roles.has_role(field, "reward", "value") or field == roles.computed.get(
                "next_value"
            )
            is_declared = declared(roles.table, field.path, schema.tuple_names()).dtype is not None
            return field.dtype == "float32" and not is_declared and not is_estimate

        converters = self._converters = [
            Converter(
                field, schema.name_of(field.path), on_rounding if may_be_misread(field) else None
            )
            for field in schema.fields
        ]
        leaves = [
            None
            if field.dtype in TEXT_TYPES or field.is_jpeg
            else (
                dtype_named(field.dtype),
                field.shape,
                field.ragged,
                ROUNDED_FROM if converter.on_rounding else math.inf,
            )
            for field, converter in zip(schema.fields, converters, strict=True)
        ]

        def convert(column: int, value: Any, leading: tuple[int, ...]) -> Any:
            return converters[column].convert(value, leading)

        encoder = JpegEncoder(layout, converters, frames)
        flatten = Flattener(schema, roles.table.stages or ()).flatten
        self.store = _store.StepReader(
            schema.written_tree(), leaves, flatten, convert, encoder.columns, encoder.encode
        )

    def allow_rounding(self) -> None:
        for converter in self._converters:
            converter.on_rounding = None
