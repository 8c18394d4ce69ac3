"""What `update` was given for a stage: which stage that is, and each item's rows of it."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaymesh.model.arrays import describe
from replaymesh.model.batch import Ragged, map_leaves
from replaymesh.model.containers import unwrapped
from replaymesh.model.errors import InvalidInput
from replaymesh.model.layout import TableLayout
from replaymesh.model.steps import Flattener


class StageValues:
    """Raises InvalidInput unless they are all the fields of one stage."""

    def __init__(self, layout: TableLayout, values: Any) -> None:
        schema, stages = layout.schema, layout.roles.table.stages or ()
        found = Flattener(schema).find(values, 1)
        given = {schema.fields[n]: value for n, value in found.items() if value is not None}
        if not given:
            raise InvalidInput("an update needs the fields of one stage")
        first = max(given, key=lambda field: field.stage)
        for field in given:
            name = schema.name_of(field.path)
            if not field.stage:
                raise InvalidInput(f"field {name!r} is of no stage, and so is written only once")
            if field.stage != first.stage:
                raise InvalidInput(
                    f"field {name!r} is of stage {stages[field.stage - 1]!r}, and"
                    f" {schema.name_of(first.path)!r} of {stages[first.stage - 1]!r}: an update"
                    " finishes one stage"
                )
        self.stage, self._has_groups = first.stage - 1, layout.roles.table.item == "group"
        self.layout = layout.of_stage(self.stage)
        by_path = {field.path: unwrapped(value) for field, value in given.items()}
        self._values = [by_path.get(field.path) for field in self.layout.schema.fields]
        self._tree = self.layout.schema.tree()
        for field, value in zip(self.layout.schema.fields, self._values, strict=True):
            if value is None and not field.optional:
                raise InvalidInput(
                    f"stage {stages[self.stage]!r} needs field {schema.name_of(field.path)!r} too"
                )

    def count_rows(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """Check each field against the items' rows, of which an item that has left may show 0."""
        schema, unknown = self.layout.schema, np.flatnonzero(rows == 0)
        for field, value in zip(schema.fields, self._values, strict=True):
            if value is None:
                continue
            length = _length_of(value)
            if len(unknown) and not field.first_only:
                if len(unknown) > 1:
                    raise InvalidInput(
                        f"the groups at positions {unknown[0]} and {unknown[1]} have left, so"
                        " rows that lie end to end cannot be told apart: update them one by one"
                    )
                rows = np.where(rows == 0, max(1, length - rows.sum()), rows)
                unknown = unknown[:0]
            if length != (wanted := len(rows) if field.first_only else rows.sum()):
                each = "group" if field.first_only else "row of the items, end to end"
                cure = ""
                if length < 0:
                    cure = f": repeat it, as with np.full({wanted}, value)"
                elif length == len(rows):
                    cure = ": if they are [groups, rows, ...], join those two axes"
                raise InvalidInput(
                    f"field {schema.name_of(field.path)!r}: expected {wanted} values, one for each"
                    f" {each}, got {describe(value) if length < 0 else length}{cure}"
                )
        return np.maximum(rows, 1)

    def of_items(self, first: int, end: int, rows: NDArray[np.int64]) -> tuple[Any, NDArray[Any]]:
        """Their rows, nested as steps are; and for each whether it is the last of a group."""
        begin, counts = int(rows[:first].sum()), rows[first:end]
        ends = np.zeros(total := int(counts.sum()), bool)
        ends[counts.cumsum() - 1] = self._has_groups
        chosen = []
        for field, value in zip(self.layout.schema.fields, self._values, strict=True):
            if value is not None and field.first_only:
                value = [value[item] for item in np.arange(first, end).repeat(counts).tolist()]
            elif isinstance(value, Ragged):
                value = value._view(begin, begin + total)
            elif value is not None:
                value = value[begin : begin + total]
            chosen.append(value)
        return map_leaves(chosen.__getitem__, self._tree), ends


def _length_of(value: Any) -> int:
    """Negative if it has no rows."""
    has_rows = isinstance(value, list | Ragged) or len(getattr(value, "shape", ())) > 0
    return len(value) if has_rows else -1
