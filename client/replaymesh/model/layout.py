"""From a table's schema and settings to how the store keeps its steps and shows its items.

The stored form of a step follows from the rules here, so changing one changes every format.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from msgspec.structs import replace

from replaymesh.model import _store, texts
from replaymesh.model.arrays import describe, dtype_named
from replaymesh.model.batch import Batch, Ragged, map_leaves
from replaymesh.model.episode_ends import end_rules, flag_fields
from replaymesh.model.errors import InvalidInput
from replaymesh.model.futures import FUTURE_STEPS, future_fields, with_future_containers
from replaymesh.model.inference import declared
from replaymesh.model.jpeg import Format
from replaymesh.model.jpeg_decoding import Decoding
from replaymesh.model.marks import Marks
from replaymesh.model.paths import Path, dotted, dotted_key, prefixes, twin_of
from replaymesh.model.roles import END_FLAGS, Roles
from replaymesh.model.schema import TEXT_TYPES, FieldSpec, Schema
from replaymesh.model.settings.declaration import suggestion
from replaymesh.model.settings.table import (
    MAX_STAGES,
    Table,
    declarations,
    has_episodes,
    next_pattern,
)

#: A larger value is kept outside its row, so that a draw copies it only if it is wanted.
MAX_INLINE_BYTES = 256


def _number_type(field: FieldSpec) -> dict[str, Any]:
    kinds = {"b": "unsigned", "u": "unsigned", "i": "signed", "f": "float"}
    if field.dtype in ("bfloat16", *TEXT_TYPES):
        kind = "bfloat" if field.dtype == "bfloat16" else "opaque"
    else:
        kind = kinds.get(np.dtype(field.dtype).kind, "opaque")
    return {"number": kind, "number_bytes": field.element_bytes}


class TableLayout:
    """Raises InvalidInput if the settings need something that the schema lacks."""

    def __init__(self, table: Table, schema: Schema, is_whole: bool = True) -> None:
        self.schema = schema
        self.fingerprint = schema.fingerprint()
        self._table = table
        self._numbers = {field.path: number for number, field in enumerate(schema.fields)}
        self._projections: dict[object, Projection] = {}
        self._of_stages: dict[int, TableLayout] = {}
        self.roles = Roles(table, schema, is_whole)
        self._computed = self.roles.computed
        self.mutable_paths = {field.path for field in schema.fields if self._is_mutable(field)}
        twins = {field.path: self._stored_twin(field) for field in schema.fields}
        self._futures = future_fields(self.roles, {twin for twin in twins.values() if twin})
        #: What a batch can hold: the written fields, then the generated ones.
        self.outputs = [*schema.fields, *self._generated_fields()]
        #: The schema with the containers of generated fields too.
        self.containers = with_future_containers(schema) if self._futures else schema
        absent = {
            twins[field.path] or field.path
            for field in schema.fields
            if field.optional or field.stage
        }
        #: The fields that may show an absent value: a `next_<x>` also shows those of its `<x>`.
        self.optional_paths = {path for path, twin in twins.items() if (twin or path) in absent}
        self.optional_paths |= {each.path for each, of in self._futures.items() if of in absent}
        stored = [field for field in schema.fields if twins[field.path] is None]
        cells = {field.path: number for number, field in enumerate(stored)}
        paired = [(f, cells[twin]) for f in schema.fields if (twin := twins[f.path]) is not None]
        self.marks = Marks(self.roles, flag_fields(self.roles), paired)
        #: Two layouts of one schema can exchange items if all of these are equal. Each is under
        #: the setting that it follows from.
        self.stored_form = {
            "mutable": self.mutable_paths,
            "future": bool(self._futures),
            "nStep: sum": [(field.path, self._storage(field)) for field in stored],
        }
        self.store = _store.Layout(
            [self._cell(field) for field in stored],
            [self._column(field, twins, cells) for field in self.outputs],
            self._rules(),
        )

    def _generated_fields(self) -> list[FieldSpec]:
        computed = self._computed
        dtypes = {field.dtype for field in self.roles.under("reward")}
        dtypes |= {computed["value"].dtype} if "value" in computed else set()
        dtype = "float64" if "float64" in dtypes else "float32"
        generated = []
        if self._table.n_step:
            generated = [FieldSpec(("discount",), dtype, ())]
        elif self._table.td_lambda is not None:
            generated = [FieldSpec(("lambda_return",), dtype, computed["value"].shape)]
        if self._futures:
            generated += [*self._futures, FUTURE_STEPS]
        written = {field.path[0] for field in self.schema.fields}
        for name in written.intersection(field.path[0] for field in generated):
            raise InvalidInput(
                f"field {name!r} is one that this table generates: give yours another name"
            )
        return generated

    def _is_mutable(self, field: FieldSpec) -> bool:
        if not declared(self._table, field.path, self.schema.tuple_names()).mutable:
            return False
        if field.varies or field.compress or field.stack:
            raise InvalidInput(
                f"field {self.schema.name_of(field.path)!r} cannot be mutable: it is"
                f" {field.describe()}, and only plain values of one size can be"
            )
        return True

    def _stored_twin(self, field: FieldSpec) -> Path | None:
        """The `<x>` whose following step holds this `next_<x>`, if they can share a cell."""
        path = twin_of(field.path, next_pattern(self._table))
        twin = self.schema.fields[self._numbers[path]] if path in self._numbers else None
        can_share = (
            twin is not None
            and has_episodes(self._table)
            and (twin.dtype, twin.shape, twin.ragged) == (field.dtype, field.shape, field.ragged)
            and twin.is_jpeg == field.is_jpeg
            and self._storage(twin) != "flag"
            and self.mutable_paths.isdisjoint((field.path, twin.path))
            and (not self._is_read(field) or field == self._computed.get("next_value"))
            and self._stored_twin(twin) is None
        )
        if twin and field.stack and twin.is_jpeg != field.is_jpeg:
            raise InvalidInput(
                f"field {dotted(field.path)!r}: with stack, both it and {dotted(twin.path)!r} must"
                " have compress: jpeg, or neither"
            )
        if twin and field.stack and not can_share:
            raise InvalidInput(
                f"field {dotted(field.path)!r}: with stack it must be {twin.describe()}"
                f" like {dotted(twin.path)!r}, got {field.describe()}"
            )
        return path if can_share else None

    def _is_read(self, field: FieldSpec) -> bool:
        """Whether the store computes with the stored value."""
        return field in self._computed.values() or self.roles.n_step[field.path] == "sum"

    def _storage(self, field: FieldSpec) -> str:
        if self._is_read(field):
            return "flag" if field.dtype == "bool" else "inline"
        if field.varies or field.is_jpeg:
            return "variable"
        if field.compress:
            return "compressed"
        return "blob" if field.bytes > MAX_INLINE_BYTES else "inline"

    def _cell(self, field: FieldSpec) -> _store.Cell:
        # Channels may come before the rows and columns of an image, or after them.
        channels_last = len(field.shape) >= 3 and field.shape[-1] <= 4
        image_row = math.prod(field.shape[-2:] if channels_last else field.shape[-1:])
        return _store.Cell(
            storage=self._storage(field),
            bytes=1 if field.is_jpeg else field.bytes,
            flag=next((role for role in END_FLAGS if self._computed.get(role) == field), ""),
            image_row_bytes=max(1, image_row if len(field.shape) > 1 else 1) * field.element_bytes,
            is_mutable=field.path in self.mutable_paths,
            is_shared=field.first_only and self._table.item == "group",
            stage=field.stage,
            **_number_type(field),
        )

    def _column(
        self, field: FieldSpec, twins: dict[Path, Path | None], cells: dict[Path, int]
    ) -> _store.Column:
        twin, n_step = twins.get(field.path), self.roles.n_step.get(field.path)
        if field.path in twins:
            role, cell = "sum" if n_step == "sum" else "copy", cells[twin or field.path]
        elif field in self._futures:
            role, cell = "future", cells[twin := self._futures[field]]
        elif field == FUTURE_STEPS:
            role, cell = "future_steps", cells[next(iter(self._futures.values()))]
        else:
            role, cell = str(field.path[0]), cells[self.roles.under("reward")[0].path]
        return _store.Column(
            role=role,
            cell=cell,
            reads_following_row=twin is not None,
            from_last_step=n_step == "last",
            first_step_only=field.first_only,
            stack=field.stack or 1,
            **_number_type(field),
        )

    def _rules(self) -> _store.ItemRules:
        table = self._table
        numbers = {name: self._numbers[field.path] for name, field in self._computed.items()}
        return _store.ItemRules(
            item="episode" if table.item == "group" else table.item,
            span=table.length or table.n_step or 1,
            stride=table.stride,
            boundary=table.boundary,
            gamma=table.gamma,
            td_lambda=table.td_lambda or 0.0,
            advantage_priority=table.default_priority == "advantage",
            reward=numbers.get("reward"),
            value=numbers.get("value"),
            next_value=numbers.get("next_value"),
            policy_version=numbers.get("policy_version"),
            ends=end_rules(self.roles, self.marks),
        )

    @property
    def has_policy_version(self) -> bool:
        return "policy_version" in self._computed

    def of_stage(self, stage: int) -> TableLayout:
        """That of a table with only the fields that this stage adds."""
        if (layout := self._of_stages.get(stage)) is None:
            own = [replace(f, stage=0) for f in self.schema.fields if f.stage == stage + 1]
            if not own:
                raise InvalidInput(f"table {self._table.name!r} has no field at that stage")
            schema = replace(self.schema, fields=tuple(own), empty=(), order=tuple(range(len(own))))
            layout = self._of_stages[stage] = TableLayout(self._table, schema, is_whole=False)
        return layout

    def project(
        self, fields: tuple[str, ...] | None, decodes: bool = True, stage: int = MAX_STAGES
    ) -> Projection:
        """The outputs at or under these dotted paths, or all of them, that items have at `stage`.

        Without `decodes`, a field with compress: jpeg needs no codec and is an array of objects:
        each frame's stored `bytes` in place of its axes, and None for padding or an absent frame.
        """
        key = fields if decodes and stage == MAX_STAGES else (fields, decodes, stage)
        projection = self._projections.get(key)
        if projection is None:
            if len(self._projections) > 256:
                self._projections.clear()
            projection = Projection(self, fields, self._table.length, decodes, stage)
            self._projections[key] = projection
        return projection


def field_names(fields: Iterable[str] | None) -> tuple[str, ...] | None:
    """Check a `fields=` argument."""
    if fields is None:
        return None
    names: tuple[Any, ...] = (None,)
    if np.iterable(fields) and not isinstance(fields, str):
        names = tuple(name if type(name) is str else dotted_key(name) for name in fields)
    if None in names:
        raise InvalidInput(f"fields must be a list of dotted paths, got {describe(fields)}")
    return names


class Projection:
    """Some of a table's outputs, and how their arrays make a Batch."""

    def __init__(
        self,
        layout: TableLayout,
        names: tuple[str, ...] | None,
        length: int | None,
        decodes: bool,
        stage: int,
    ) -> None:
        table = layout.roles.table
        tuple_names = layout.containers.tuple_names()

        def is_wanted(path: Path) -> bool:
            return names is None or not set(prefixes(path, tuple_names)).isdisjoint(names)

        paths = [field.path for field in layout.outputs] + [path for path, _ in layout.schema.empty]
        known = sorted({name for path in paths for name in prefixes(path, tuple_names)})
        for name in names or ():
            if name not in known:
                declarations(table).refuse_inside_json(name)
                raise InvalidInput(f"the table has no field {name!r}: {suggestion(name, known)}")

        order = [*layout.schema.order, *range(len(layout.schema.fields), len(layout.outputs))]
        numbers = [number for number in order if is_wanted(layout.outputs[number].path)]
        later = [
            layout.outputs[number] for number in numbers if layout.outputs[number].stage > stage
        ]
        for field in later:
            if (name := layout.schema.name_of(field.path)) in (names or ()):
                raise InvalidInput(f"field {name!r} has no value yet at that stage")
        numbers = [number for number in numbers if layout.outputs[number] not in later]
        self._fields = [layout.outputs[number] for number in numbers]
        self._has_stages = bool(table.stages)
        is_shared = [f.first_only and table.item == "group" for f in self._fields]
        self._length = length
        self._varying = [place for place, field in enumerate(self._fields) if field.varies]
        empty = tuple(entry for entry in layout.schema.empty if is_wanted(entry[0]))
        self._tree = layout.containers.nest(
            [(f.path, n) for n, f in enumerate(self._fields)], empty
        )
        #: Nested as a batch is, with each field's `FieldSpec` in its place.
        self.specs = map_leaves(self._fields.__getitem__, self._tree)
        self._shared = map_leaves(is_shared.__getitem__, self._tree) if any(is_shared) else None
        is_flat = list(self._tree.values()) == list(range(len(numbers)))
        self._flat_keys = tuple(self._tree) if is_flat else None

        self.fingerprint = layout.fingerprint
        #: The columns, as a shard is asked for them.
        self.columns = np.array(numbers, "<u4").tobytes()
        columns, jpeg_columns, formats = [], {}, {}
        for number, field in zip(numbers, self._fields, strict=True):
            dtype = dtype_named("uint8" if field.dtype in TEXT_TYPES else field.dtype)
            shape = field.shape if decodes or not field.is_jpeg else ()
            columns.append((number, dtype, (field.stack, *shape) if field.stack else shape))
            if field.is_jpeg:
                format = Format(field.shape)
                formats[number] = (layout.containers.name_of(field.path), format)
                may_be_absent = field.path in layout.optional_paths
                jpeg_columns[number] = (field.bytes, format.is_planar, may_be_absent)
        decoding = functools.partial(Decoding, formats) if decodes else None
        self.store = _store.Projection(layout.store, columns, jpeg_columns, decoding)

    def finish(self, job: _store.BatchJob, beta: float, table_size: int) -> Batch:
        arrays, ids, weights, probabilities, priorities, lengths = job.finish(beta)
        for place in self._varying:
            arrays[place] = self._varying_column(self._fields[place], *arrays[place])
        if self._flat_keys is not None:
            data = dict(zip(self._flat_keys, arrays))  # noqa: B905 - strict= costs time per batch
        else:
            data = map_leaves(arrays.__getitem__, self._tree)
        mask = None
        if self._length and lengths is not None:
            mask = np.arange(self._length) < lengths[:, None]
        batch = Batch(data, ids, weights, probabilities, priorities, table_size, mask, lengths)
        if self._has_stages or self._shared:
            batch.stages, batch._shared = job.stages() if self._has_stages else None, self._shared
        return batch

    def _varying_column(self, field: FieldSpec, values: Any, lengths: Any) -> Any:
        if field.dtype not in TEXT_TYPES:
            return Ragged._unchecked(values, lengths)
        stored = _store.split_values(values, lengths, field.dtype != "bytes" and not field.ragged)
        if field.ragged:
            return texts.decode_lists(stored, field.dtype == "str")
        is_json = field.dtype == "json"
        objects = texts.object_array(list(map(texts.decode_json, stored)) if is_json else stored)
        is_sequence = self._length and not field.first_only
        return objects.reshape(-1, self._length or 1) if is_sequence else objects
