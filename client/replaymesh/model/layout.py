"""From a table's schema and settings to how the store keeps its steps and shows its items.

The stored form of a step follows from the rules here, so changing one changes every format.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from replaymesh.model import _store
from replaymesh.model.arrays import describe, dtype_named, is_float
from replaymesh.model.batch import Batch, Ragged, map_leaves
from replaymesh.model.errors import InvalidInput
from replaymesh.model.schema import TEXT_TYPES, FieldSpec, Path, Schema, dotted, twin_of
from replaymesh.model.settings.declaration import suggestion
from replaymesh.model.settings.table import Table

#: A larger value is kept outside its row, so that a draw copies it only if it is wanted.
_MAX_INLINE_BYTES = 256
_END_FLAGS = ("terminated", "truncated")


def _number_type(field: FieldSpec) -> dict[str, Any]:
    kinds = {"b": "unsigned", "u": "unsigned", "i": "signed", "f": "float"}
    if field.dtype == "bfloat16":
        kind = "bfloat"
    else:
        kind = kinds.get(np.dtype(field.dtype).kind, "opaque")
    return {"number": kind, "number_bytes": field.element_bytes}


class TableLayout:
    """Raises InvalidInput if the settings need something that the schema lacks."""

    def __init__(self, table: Table, schema: Schema) -> None:
        self.schema = schema
        self.fingerprint = schema.fingerprint()
        self._table = table
        self._numbers = {field.path: number for number, field in enumerate(schema.fields)}
        self._projections: dict[tuple[str, ...] | None, Projection] = {}
        self._computed = self._computed_fields()
        #: What a batch can hold: the written fields, then the generated ones.
        self.outputs = [*schema.fields, *self._generated_fields()]
        self.store = self._build()

    def _reserved(self, name: str, needed_by: str | None = None) -> FieldSpec | None:
        number = self._numbers.get((name,))
        if number is None and needed_by:
            raise InvalidInput(f"{needed_by} needs a field {name!r} at the top of each step")
        return None if number is None else self.schema.fields[number]

    def _computed_fields(self) -> dict[str, FieldSpec]:
        """The reserved fields whose values the store itself reads."""
        table = self._table
        needs: dict[str, str | None] = dict.fromkeys(_END_FLAGS)
        if not any(map(self._reserved, _END_FLAGS)):
            needs["done"] = None
        if table.n_step:
            needs["reward"] = "nStep"
            if not any(twin_of(path) for path in self._numbers):
                raise InvalidInput("nStep needs a next_ field, such as next_obs")
        if table.td_lambda is not None:
            needs |= {"reward": "tdLambda", "value": "tdLambda", "next_value": None}
        needs["policy_version"] = None
        found = {name: f for name, by in needs.items() if (f := self._reserved(name, by))}

        for name, field in found.items():
            if name in ("reward", "value", "next_value"):
                rule, holds = "floats", is_float(field.dtype) and field.bytes > 0
            elif name == "policy_version":
                rule, holds = "one integer", "int" in field.dtype and math.prod(field.shape) == 1
            else:
                is_flag = field.dtype == "bool" or (name == "done" and "complex" not in field.dtype)
                rule, holds = "one bool", is_flag and math.prod(field.shape) == 1
            if not holds or field.varies or field.stack:
                raise InvalidInput(
                    f"field {name!r} is reserved: it must be {rule} in each step, with no stack"
                    f" and not ragged; got {field.describe()}"
                )
        reward = self._reserved("reward")
        if reward and not is_float(reward.dtype):
            raise InvalidInput(f"field 'reward' must be a float, not {reward.dtype}")
        sizes = {math.prod(found[n].shape) for n in ("reward", "value", "next_value") if n in found}
        if len(sizes) > 1:
            raise InvalidInput("tdLambda needs reward, value and next_value of the same shape")
        return found

    def _generated_fields(self) -> list[FieldSpec]:
        computed = self._computed
        dtypes = {computed[name].dtype for name in ("reward", "value") if name in computed}
        dtype = "float64" if "float64" in dtypes else "float32"
        if self._table.n_step:
            generated = FieldSpec(("discount",), dtype, ())
        elif self._table.td_lambda is not None:
            generated = FieldSpec(("lambda_return",), dtype, computed["value"].shape)
        else:
            return []
        if any(field.path[0] == generated.path[0] for field in self.schema.fields):
            raise InvalidInput(f"field {generated.path[0]!r} is one that this table generates")
        return [generated]

    def _stored_twin(self, field: FieldSpec) -> Path | None:
        """The `<x>` whose following step holds this `next_<x>`, if they can share a cell."""
        path = twin_of(field.path)
        twin = self.schema.fields[self._numbers[path]] if path in self._numbers else None
        can_share = (
            twin is not None
            and (twin.dtype, twin.shape, twin.ragged) == (field.dtype, field.shape, field.ragged)
            and self._storage(twin) != "flag"
            and self._stored_twin(twin) is None
        )
        if twin and field.stack and not can_share:
            raise InvalidInput(
                f"field {dotted(field.path)!r}: with stack it must be {twin.describe()}"
                f" like {dotted(twin.path)!r}, got {field.describe()}"
            )
        return path if can_share else None

    def _storage(self, field: FieldSpec) -> str:
        if field in self._computed.values():
            return "flag" if field.dtype == "bool" else "inline"
        if field.varies:
            return "variable"
        if field.compress:
            return "compressed"
        return "blob" if field.bytes > _MAX_INLINE_BYTES else "inline"

    def _cell(self, field: FieldSpec) -> _store.Cell:
        # Channels may come before the rows and columns of an image, or after them.
        channels_last = len(field.shape) >= 3 and field.shape[-1] <= 4
        image_row = math.prod(field.shape[-2:] if channels_last else field.shape[-1:])
        return _store.Cell(
            storage=self._storage(field),
            bytes=field.bytes,
            is_truncated=field.path == ("truncated",),
            image_row_bytes=max(1, image_row if len(field.shape) > 1 else 1) * field.element_bytes,
            **_number_type(field),
        )

    def _build(self) -> _store.Layout:
        table = self._table
        twins = {field.path: self._stored_twin(field) for field in self.schema.fields}
        stored = [field for field in self.schema.fields if twins[field.path] is None]
        cell_of = {field.path: number for number, field in enumerate(stored)}
        columns = []
        for field in self.outputs:
            name = str(field.path[0])
            is_generated = field.path not in twins
            is_summed = table.n_step and field.path == ("reward",)
            is_about_the_end = twin_of(field.path) or (name in (*_END_FLAGS, "done"))
            column = _store.Column(
                role=name if is_generated else "reward_sum" if is_summed else "copy",
                cell=cell_of[("reward",) if is_generated else twins[field.path] or field.path],
                reads_following_row=twins.get(field.path) is not None,
                from_last_step=bool(table.n_step and is_about_the_end),
                first_step_only=field.first_only,
                stack=field.stack or 1,
                **_number_type(field),
            )
            columns.append(column)

        numbers = {name: self._numbers[field.path] for name, field in self._computed.items()}
        rules = _store.ItemRules(
            item=table.item,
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
            done=numbers.get("done"),
        )
        return _store.Layout([self._cell(field) for field in stored], columns, rules)

    @property
    def has_policy_version(self) -> bool:
        return "policy_version" in self._computed

    def project(self, fields: tuple[str, ...] | None) -> Projection:
        """The outputs at or under these dotted paths, or all of them."""
        projection = self._projections.get(fields)
        if projection is None:
            if len(self._projections) > 256:
                self._projections.clear()
            projection = self._projections[fields] = Projection(self, fields, self._table.length)
        return projection


def field_names(fields: Iterable[str] | None) -> tuple[str, ...] | None:
    """Check a `fields=` argument."""
    if fields is None:
        return None
    names = tuple(fields) if np.iterable(fields) and not isinstance(fields, str) else None
    if names is None or not all(isinstance(name, str) for name in names):
        raise InvalidInput(f"fields must be a list of dotted paths, got {describe(fields)}")
    return names


class Projection:
    """Some of a table's outputs, and how their arrays make a Batch."""

    def __init__(self, layout: TableLayout, names: tuple[str, ...] | None, length: int | None):
        def prefixes(path: Path) -> set[str]:
            return {dotted(path[:depth]) for depth in range(1, len(path) + 1)}

        def is_wanted(path: Path) -> bool:
            return names is None or not prefixes(path).isdisjoint(names)

        paths = [field.path for field in layout.outputs] + [path for path, _ in layout.schema.empty]
        known = sorted(set().union(*map(prefixes, paths)))
        for name in names or ():
            if name not in known:
                raise InvalidInput(f"the table has no field {name!r}: {suggestion(name, known)}")

        order = [*layout.schema.order, *range(len(layout.schema.fields), len(layout.outputs))]
        numbers = [number for number in order if is_wanted(layout.outputs[number].path)]
        self._fields = [layout.outputs[number] for number in numbers]
        self._length = length
        self._varying = [place for place, field in enumerate(self._fields) if field.varies]
        empty = tuple(entry for entry in layout.schema.empty if is_wanted(entry[0]))
        self._tree = Schema(tuple(self._fields), empty).tree()
        is_flat = list(self._tree.values()) == list(range(len(numbers)))
        self._flat_keys = tuple(self._tree) if is_flat else None

        self.fingerprint = layout.fingerprint
        #: The columns, as a shard is asked for them.
        self.columns = np.array(numbers, "<u4").tobytes()
        self.store = _store.Projection(
            layout.store,
            [
                (
                    number,
                    dtype_named("uint8" if field.dtype in TEXT_TYPES else field.dtype),
                    (field.stack, *field.shape) if field.stack else field.shape,
                )
                for number, field in zip(numbers, self._fields, strict=True)
            ],
        )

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
        return Batch(data, ids, weights, probabilities, priorities, table_size, mask, lengths)

    def _varying_column(self, field: FieldSpec, values: Any, lengths: Any) -> Any:
        if field.ragged:
            return Ragged(values, lengths)
        objects = np.empty(len(lengths), object)
        objects[:] = _store.split_values(values, lengths, field.dtype == "str")
        is_sequence = self._length and not field.first_only
        return objects.reshape(-1, self._length or 1) if is_sequence else objects
