"""A group's shared fields. A writer repeats their values for each row, and they are stored once."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from replaymesh.model.batch import Ragged
from replaymesh.model.containers import as_mapping, named_tuple, parts_of, transposed, unwrapped
from replaymesh.model.errors import InvalidInput
from replaymesh.model.outline import check_depth, top_level
from replaymesh.model.paths import Path, dotted, with_names
from replaymesh.model.settings.combinations import Declarations
from replaymesh.model.settings.table import MAX_FIELDS, Table, declarations

_LEFT_OUT = object()
_Settings = dict[str, Any]
#: The items of a `TupleNames`, which can be hashed.
_Names = tuple[tuple[Path, tuple[str, ...]], ...]
_Change = Callable[[Path, _Settings, Any], Any]


class SharedFields:
    def __init__(self, table: Table) -> None:
        self.names = {key for key, field in table.fields.items() if field.shared}
        self._settings_at = functools.lru_cache(MAX_FIELDS)(
            functools.partial(_settings_at, declarations(table))
        )

    def own_fields(self, group: Any) -> Any:
        """The group without its shared fields. It must have others."""
        if not self.names:
            return group
        if own := self._mapped(top_level(group), (), (), lambda *_: _LEFT_OUT):
            return own
        raise InvalidInput(
            "a group needs a field that is not shared, to give its number of rows: such as"
            ' "n": np.arange(8) in extend'
        )

    def spread(
        self, group: Any, count_rows: Callable[[Any], int], is_first: bool
    ) -> tuple[Any, int]:
        """The group with a value of each field for each row, and its number of rows."""
        if (rows := count_rows(self.own_fields(group))) == 0:
            raise InvalidInput("a group needs at least one row")
        if not self.names:
            return group, rows

        def repeat(path: Path, settings: _Settings, value: Any) -> Any:
            once = list(value) if isinstance(value, Ragged) else value
            if is_first and _looks_repeated(settings, once, rows):
                raise InvalidInput(
                    f"field {dotted(path)!r} is shared, and has the same value for each of the"
                    f" {rows} rows: give it once. If all that is one value, declare its shape"
                )
            if is_first and isinstance(value, Ragged):
                raise InvalidInput(
                    f"field {dotted(path)!r} is shared, and a Ragged has rows: give the group's one"
                    " value, such as ragged[0]"
                )
            return None if once is None else [once] * rows

        return self._mapped(top_level(group), (), (), repeat), rows

    def _mapped(
        self, parts: dict[Any, Any], parent: Path, names: _Names, change: _Change
    ) -> dict[Any, Any]:
        """The parts, with `change` applied to each shared value inside them."""
        check_depth(parent)
        mapped = {}
        for key, value in parts.items():
            settings, has_keys_under = self._settings_at(path := (*parent, key), names)
            is_shared = settings.get("shared")
            if is_shared or has_keys_under:
                # Unless keys name its parts, a shared plain tuple is one value, as a list is.
                inner = parts_of(value) if has_keys_under else as_mapping(value)
                if inner is not None and settings.get("dtype") != "json":
                    value = self._mapped_inside(value, inner, path, names, change)
                elif is_shared:
                    value = change(with_names(path, dict(names)), settings, value)
                elif inner is None:
                    self._refuse_rows_of_records(dotted(with_names(path, dict(names))), value)
            if value is not _LEFT_OUT:
                mapped[key] = value
        return mapped

    def _refuse_rows_of_records(self, parent: str, value: Any) -> None:
        """Of a shared field inside them, only the first row's value would be kept."""
        inside = sorted(name for name in self.names if name.startswith(f"{parent}."))
        if inside and transposed(value, 1, tuples_too=True):
            raise InvalidInput(
                f"field {inside[0]!r} is shared, and {parent!r} is a list with an entry for each"
                " row: give one dict, with the shared value once and the others as lists"
            )

    def _mapped_inside(
        self, container: Any, parts: dict[Any, Any], path: Path, names: _Names, change: _Change
    ) -> Any:
        is_tuple, fields = isinstance(container, tuple), tuple(parts)
        if is_named := is_tuple and hasattr(container, "_fields"):
            parts, names = dict(enumerate(container)), (*names, (path, fields))
        mapped = self._mapped(parts, path, names, change)
        if len(mapped) < len(parts):
            return mapped or _LEFT_OUT
        if is_named:
            return named_tuple(type(container).__name__, fields, mapped.values())
        return tuple(mapped.values()) if is_tuple else mapped


def _settings_at(given: Declarations, path: Path, names: _Names) -> tuple[_Settings, bool]:
    """And whether `fields` has keys under the path."""
    spellings = {dotted(path), dotted(with_names(path, dict(names)))}
    return given.settings_at(path, dict(names)), not spellings.isdisjoint(given.parents)


def _looks_repeated(settings: _Settings, value: Any, rows: int) -> bool:
    """A table's first group would make the rows a part of this field's shape."""
    parts = unwrapped(value)
    has_rows = isinstance(parts, list) or len(getattr(parts, "shape", ())) > 0
    if not has_rows or rows < 2 or len(parts) != rows:
        return False
    if "shape" in settings or settings.get("dtype") == "json":
        return False
    if settings.get("ragged") and not hasattr(parts[0], "__len__"):
        return False
    with contextlib.suppress(ValueError, TypeError, RuntimeError):  # conversion says what is wrong
        return all(np.array_equal(parts[0], part) for part in parts[1:])
    return False
