"""A group's shared fields. A writer repeats their values for each row, and they are stored once."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from replaymesh.model.batch import Ragged
from replaymesh.model.containers import as_mapping, unwrapped
from replaymesh.model.errors import InvalidInput
from replaymesh.model.outline import top_level
from replaymesh.model.settings.field import Field
from replaymesh.model.settings.table import Table

_LEFT_OUT = object()


class SharedFields:
    def __init__(self, table: Table) -> None:
        self.names = {key for key, field in table.fields.items() if field.shared}
        self._fields = table.fields
        self._prefixes = tuple(f"{name}." for name in self.names)

    def spread(
        self, group: Any, count_rows: Callable[[Any], int], is_first: bool
    ) -> tuple[Any, int]:
        """The group with a value of each field for each row, and its number of rows."""
        own = self._mapped(top_level(group), "", lambda *_: _LEFT_OUT) if self.names else group
        if self.names and not own:
            raise InvalidInput(
                "a group needs a field that is not shared, to give its number of rows: such as"
                ' "n": np.arange(8)'
            )
        if (rows := count_rows(own)) == 0:
            raise InvalidInput("a group needs at least one row")
        if not self.names:
            return group, rows

        def repeat(name: str, value: Any) -> Any:
            once = list(value) if isinstance(value, Ragged) else value
            if is_first and _looks_repeated(self._fields.get(name), once, rows):
                raise InvalidInput(
                    f"field {name!r} is shared, and has the same value for each of the {rows} rows:"
                    " give it once. If all that is one value, declare its shape"
                )
            return None if once is None else [once] * rows

        return self._mapped(top_level(group), "", repeat), rows

    def _mapped(
        self, parts: dict[Any, Any], parent: str, change: Callable[[str, Any], Any]
    ) -> dict[Any, Any]:
        mapped = {}
        for key, value in parts.items():
            name = f"{parent}{key}"
            if name in self.names or name.startswith(self._prefixes):
                value = change(name, value)
            elif any(each.startswith(f"{name}.") for each in self.names) and (
                inner := as_mapping(value)
            ):
                value = self._mapped(inner, f"{name}.", change) or _LEFT_OUT
            if value is not _LEFT_OUT:
                mapped[key] = value
        return mapped


def _looks_repeated(field: Field | None, value: Any, rows: int) -> bool:
    """A table's first group would make the rows a part of this field's shape."""
    parts = unwrapped(value)
    has_rows = isinstance(parts, list) or len(getattr(parts, "shape", ())) > 0
    if not has_rows or rows < 2 or len(parts) != rows:
        return False
    if field is not None and (field.shape is not None or field.dtype == "json"):
        return False
    if field is not None and field.ragged and not hasattr(parts[0], "__len__"):
        return False
    with contextlib.suppress(ValueError, TypeError, RuntimeError):  # conversion says what is wrong
        return all(np.array_equal(parts[0], part) for part in parts[1:])
    return False
