"""A group's shared fields. A writer repeats their values for each row, and they are stored once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from replaymesh.model.batch import Ragged
from replaymesh.model.containers import as_mapping
from replaymesh.model.errors import InvalidInput
from replaymesh.model.outline import top_level
from replaymesh.model.settings.table import Table

_LEFT_OUT = object()


class SharedFields:
    def __init__(self, table: Table) -> None:
        self._names = {key for key, field in table.fields.items() if field.shared}
        self._prefixes = tuple(f"{name}." for name in self._names)

    def spread(self, group: Any, count_rows: Callable[[Any], int]) -> tuple[Any, int]:
        """The group with a value of each field for each row, and its number of rows."""
        own = self._mapped(top_level(group), "", lambda _: _LEFT_OUT) if self._names else group
        if self._names and not own:
            raise InvalidInput(
                "a group needs a field that is not shared, to give its number of rows: such as"
                ' "n": np.arange(8)'
            )
        if (rows := count_rows(own)) == 0:
            raise InvalidInput("a group needs at least one row")
        if not self._names:
            return group, rows

        def repeat(value: Any) -> Any:
            once = list(value) if isinstance(value, Ragged) else value
            return None if once is None else [once] * rows

        return self._mapped(top_level(group), "", repeat), rows

    def _mapped(
        self, parts: dict[Any, Any], parent: str, change: Callable[[Any], Any]
    ) -> dict[Any, Any]:
        mapped = {}
        for key, value in parts.items():
            name = f"{parent}{key}"
            if name in self._names or name.startswith(self._prefixes):
                value = change(value)
            elif any(each.startswith(f"{name}.") for each in self._names) and (
                inner := as_mapping(value)
            ):
                value = self._mapped(inner, f"{name}.", change) or _LEFT_OUT
            if value is not _LEFT_OUT:
                mapped[key] = value
        return mapped
