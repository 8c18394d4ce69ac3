"""Which of a file's columns is which field of a table, and what an empty table's fields are."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec.structs import asdict, replace
from numpy.typing import NDArray

from replaymesh._parquet.format import EPISODE, STEP, TERMINATIONS, column_names, hides_terminations
from replaymesh._parquet.source import Source
from replaymesh._parquet.values import check_type, example_of, to_values
from replaymesh.model.arrays import dtype_named
from replaymesh.model.errors import InvalidInput
from replaymesh.model.inference import declared, holds_json, infer_schema
from replaymesh.model.layout import TableLayout
from replaymesh.model.outline import Outline
from replaymesh.model.paths import Path, dotted, prefixes
from replaymesh.model.schema import TEXT_TYPES, FieldSpec, Schema
from replaymesh.model.settings.declaration import suggestion
from replaymesh.model.settings.roles import role_paths
from replaymesh.model.settings.table import Table, has_episodes, needs_episode_ends


@dataclasses.dataclass(frozen=True)
class Choices:
    """Columns by name. None asks for the usual one if the file has it, and "" for none."""

    episode: str | None = None
    step: str | None = None
    #: A struct's name stands for all its parts.
    skipped: tuple[str, ...] = ()


@contextlib.contextmanager
def _about(name: str) -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        raise InvalidInput(f"column {name!r}: {error}") from None


class Matching:
    """Making one checks the columns' names and kinds. `live` is None for an empty table."""

    def __init__(self, source: Source, table: Table, live: TableLayout | None, choices: Choices):
        self._source, self._table = source, table
        self._exported = {} if source.exported is None else source.exported.fields
        known = [*source.columns, *self._exported]
        self._skipped = {name for given in choices.skipped for name in _under(given, known)}
        self.episode = self._key(choices.episode, EPISODE)
        self.step = self._key(choices.step, STEP)
        self._terminations = None if source.exported is None else source.exported.terminations
        #: The column that says how many stages each row had finished.
        self.stages = None if source.exported is None else source.exported.stages
        ours = () if source.exported is None else (EPISODE, STEP, self._terminations, self.stages)
        self._offered = [name for name in source.columns if name not in (*self._skipped, *ours)]
        self._check_columns(live)

        self.layout = live or TableLayout(table, self._infer())
        if source.exported is None and self._has_rewritten_terminations(live is not None):
            self._terminations = TERMINATIONS
            self._offered.remove(TERMINATIONS)
            self.layout = live or TableLayout(table, self._infer())
        #: By field: its column, or None for an optional field that the file lacks.
        self._columns = self._match(self.layout.schema)
        self.names = [name for name in self._columns if name is not None]
        #: The columns of which a group has one value.
        self.shared = [
            name
            for field, name in zip(self.layout.schema.fields, self._columns, strict=True)
            if name is not None and field.first_only and table.item == "group"
        ]
        if self._terminations in self._skipped or not has_episodes(table):
            self._terminations = None
        if (column := self._terminations) is not None:
            if column not in source.columns or source.columns[column].type != pa.bool_():
                raise InvalidInput(
                    f"it has no column {column!r} of bools, which it was exported with"
                )
            self.names.append(column)
        #: How many stages it took to write all the columns that are imported.
        self._stages_needed = max(
            (spec.stage for name, spec in self._exported.items() if name in self.names), default=0
        )
        column = None if self.stages in self._skipped else self.stages
        if column in source.columns and pa.types.is_integer(source.columns[column].type):
            self.names.append(column)
        else:
            self.stages = None
        self._check_table(choices)

    def _check_table(self, choices: Choices) -> None:
        """The file must have what the table's settings depend on."""
        table = self._table
        if table.max_policy_lag is not None and not self.layout.has_policy_version:
            raise InvalidInput(f"it has no policy_version for the maxPolicyLag of {table.name!r}")
        if table.item == "group" and not self.episode and choices.episode is None:
            raise InvalidInput(
                f"it has no column {EPISODE!r} to tell the groups of table {table.name!r} apart."
                " Name one with --episode, or pass --episode '' if it is all one group"
            )
        has_ends = self.episode or self.layout.marks.flags or choices.episode is not None
        if needs_episode_ends(table) and not has_ends:
            raise InvalidInput(
                f"it has no column {EPISODE!r} and no flag that ends an episode, and the items of"
                f" table {table.name!r} depend on those ends. Name a column with --episode, or"
                " flags in the table's roles, or pass --episode '' if it is all one episode"
            )

    def _check_columns(self, live: TableLayout | None) -> None:
        paths = {name: spec.path for name, spec in self._exported.items()}
        of_json = set()
        if live is not None:
            for name, field in zip(column_names(live.schema), live.schema.fields, strict=True):
                paths.setdefault(name, field.path)
                of_json |= {name} if field.dtype == "json" else set()
        names = [name for name in self._offered if name not in (self.episode, self.step)]
        tuples = {} if live is None else live.schema.tuple_names()
        given = {n: declared(self._table, paths.get(n, tuple(n.split("."))), tuples) for n in names}
        if staged := [name for name in names if given[name].stage]:
            raise InvalidInput(
                f"column {staged[0]!r} is written at stage {given[staged[0]].stage!r} of table"
                f" {self._table.name!r}, and imported items begin at the first stage. Pass"
                f" {' '.join(f'--skip {name}' for name in staged)}, or to keep such values, use"
                " save and load or a table without stages"
            )
        for name in names:
            with _about(name):
                is_json = name in of_json or given[name].dtype == "json"
                check_type(self._source.columns[name].type, is_json)

    def _has_rewritten_terminations(self, is_live: bool) -> bool:
        """Other programs keep that column of an exported file, but not the note that names it."""
        is_field = TERMINATIONS in (
            column_names(self.layout.schema) if is_live else self._table.fields
        )
        return (
            TERMINATIONS in self._offered
            and self._source.columns[TERMINATIONS].type == pa.bool_()
            and hides_terminations(self.layout)
            and not is_field
        )

    def _key(self, given: str | None, usual: str) -> str | None:
        columns = self._source.columns
        is_expected = usual in columns or self._source.exported is not None
        name = usual if given is None and is_expected and usual not in self._skipped else given
        if name and name not in columns:
            raise InvalidInput(
                f"it has no column {name!r} for --{usual}: {suggestion(name, list(columns))}"
            )
        return name or None

    # --- An empty table ---

    def _infer(self) -> Schema:
        """As the first step would, with what an exported file says of its fields."""
        table, exported = self._table, self._source.exported
        nesting = Schema(()) if exported is None else exported.schema
        saved = {name: spec for name, spec in self._exported.items() if name not in self._skipped}
        for name in saved.keys() - self._offered:
            raise InvalidInput(
                f"it has no column {name!r}, which it was exported with. To import it without"
                f" that field, pass --skip {name}"
            )
        wanted = {*table.fields, *role_paths(table.roles).values()}
        keys = {self.episode, self.step} - wanted
        others = [name for name in self._offered if name not in saved and name not in keys]
        examples = [(spec.path, self._blank(spec, nesting)) for spec in saved.values()]
        examples += self._examples(others)
        if not examples:
            raise InvalidInput("it has no columns that could be a step's fields")
        schema = infer_schema(table, Outline(nesting.nest(examples), 0, is_json=holds_json(table)))
        if exported is None:
            return schema
        by_path = {spec.path: spec for spec in saved.values()}
        fields = tuple(
            self._as_saved(spec, by_path.get(spec.path), schema) for spec in schema.fields
        )
        return replace(schema, fields=fields, end_rule=exported.schema.end_rule)

    def _blank(self, spec: FieldSpec, schema: Schema) -> Any:
        if spec.dtype in TEXT_TYPES:
            text = b"" if spec.dtype == "bytes" else ""
            return [text] if spec.ragged else text
        is_ragged = spec.ragged and declared(self._table, spec.path, schema.tuple_names()).ragged
        shape = (1, *spec.shape) if is_ragged else spec.shape
        return np.broadcast_to(np.zeros((), dtype_named(spec.dtype)), shape)

    def _as_saved(self, spec: FieldSpec, saved: FieldSpec | None, schema: Schema) -> FieldSpec:
        """A field stays ragged and optional, unless the table gives it a fixed size."""
        if saved is None:
            return spec
        settings: dict[str, Any] = asdict(spec) | {"optional": spec.optional or saved.optional}
        given = declared(self._table, spec.path, schema.tuple_names())
        if saved.dtype == "json" and given.dtype is None:
            settings["dtype"] = "json"
        elif saved.ragged and not (spec.varies or spec.stack or spec.is_jpeg or given.shape):
            settings |= {"ragged": True, "compress": False}
        return FieldSpec(**settings)

    def _examples(self, names: list[str]) -> list[tuple[Path, Any]]:
        source, found, paths = self._source, dict.fromkeys(names), self._paths(names)
        given = {name: declared(self._table, path, {}) for name, path in paths.items()}
        for chunk in source.chunks(names, source.chunk_rows(names)) if names else ():
            for name in [name for name in names if found[name] is None]:
                with _about(name):
                    found[name] = example_of(chunk.column(name), source.columns[name], given[name])
            if all(example is not None for example in found.values()):
                break
        for name, example in found.items():
            if example is None and not given[name].dtype:
                raise InvalidInput(
                    f"column {name!r} has only nulls or empty lists: leave it out with --skip, or"
                    " declare the field's dtype"
                )
        return [(paths[name], example) for name, example in found.items()]

    def _paths(self, names: list[str]) -> dict[str, Path]:
        """A name with dots is one key, unless a setting or a role is for a part of some name."""
        whole: dict[str, Path] = {name: self._source.columns[name].path for name in names}
        nested = {name: _nested(name, self._offered) for name in names}
        named = {*self._table.fields, *role_paths(self._table.roles).values()}
        is_needed = any(
            named.intersection(prefixes(nested[name], {})).difference(prefixes(whole[name], {}))
            for name in names
        )
        return nested if is_needed else whole

    # --- Any table ---

    def _match(self, schema: Schema) -> list[str | None]:
        table, left = f"table {self._table.name!r}", list(self._offered)
        by_path = {spec.path: name for name, spec in self._exported.items()}
        columns: list[str | None] = []
        for field, usual in zip(schema.fields, column_names(schema), strict=True):
            name = schema.name_of(field.path)
            spellings = (by_path.get(field.path), usual, name, dotted(field.path))
            offered = () if field.stage else left
            columns.append(column := next((each for each in spellings if each in offered), None))
            if column is not None:
                left.remove(column)
            elif not (field.optional or field.stage):
                raise InvalidInput(
                    f"it has no column {name!r}, which {table} needs as {field.describe()}:"
                    f" {suggestion(name, self._offered)}"
                )
        for name in left:
            if name not in (self.episode, self.step):
                raise InvalidInput(
                    f"it has a column {name!r}, and {table} has no such field: leave it out with"
                    f" --skip {name}"
                )
        if not any(columns):
            raise InvalidInput(f"none of its columns is a field of {table}")
        return columns

    def values(self, chunk: pa.RecordBatch) -> list[Any]:
        """For each field, what a writer takes for these rows."""
        values: list[Any] = []
        for field, name in zip(self.layout.schema.fields, self._columns, strict=True):
            if name is None:
                values.append(None)
                continue
            with _about(name):
                values.append(to_values(chunk.column(name), self._source.columns[name], field))
        return values

    def count_unfinished(self, chunk: pa.RecordBatch) -> int:
        """The rows in which a column only stands in for what a stage was yet to write."""
        if self.stages is None:
            return 0
        return int(np.count_nonzero(np.asarray(chunk.column(self.stages)) < self._stages_needed))

    def terminations(self, chunk: pa.RecordBatch) -> NDArray[np.bool_]:
        """The rows that terminate their episodes although their flags may not show it."""
        if self._terminations is None:
            return np.zeros(chunk.num_rows, bool)
        return np.asarray(chunk.column(self._terminations).fill_null(False))


def _nested(name: str, columns: list[str]) -> Path:
    """Split at each dot, but not after another column's name, as a field has no parts."""
    first, *rest = name.split(".")
    path = [first]
    for key in rest:
        if ".".join(path) in columns:
            path[-1] += f".{key}"
        else:
            path.append(key)
    return tuple(path)


def _under(given: str, names: list[str]) -> list[str]:
    if found := [name for name in names if name == given or name.startswith(f"{given}.")]:
        return found
    raise InvalidInput(f"it has no column {given!r} for --skip: {suggestion(given, names)}")
