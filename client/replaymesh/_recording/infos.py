"""Entries of `info` as columns with a row for each environment, and zeros where one is absent."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaymesh._recording.cautions import Cautions
from replaymesh._recording.destination import Destination, found_at
from replaymesh._recording.results import flags, numbers
from replaymesh.model.arrays import describe, dtype_named
from replaymesh.model.batch import map_leaves
from replaymesh.model.errors import InvalidInput
from replaymesh.model.paths import dotted
from replaymesh.model.schema import FieldSpec
from replaymesh.model.settings.field import Field

#: One of `info_keys`, and then the keys of the dicts inside that entry.
Keys = tuple[Any, ...]
#: What Gymnasium's RecordEpisodeStatistics and Stable-Baselines3's Monitor add at episodes' ends.
_STATISTICS = {"r": np.float64(0), "l": np.int64(0), "t": np.float64(0)}


class Column(NamedTuple):
    #: An array of numbers, or a list of anything. Rows that are not present mean nothing.
    values: Any
    present: NDArray[np.bool_]


Columns = dict[Keys, Column]


def checked_keys(info_keys: Any) -> tuple[str, ...]:
    keys = tuple(info_keys) if isinstance(info_keys, Iterable) else None
    if info_keys is None:
        return ()
    if keys is None or isinstance(info_keys, str) or not all(isinstance(key, str) for key in keys):
        raise InvalidInput(f"info_keys must be a list of str, got {info_keys!r}")
    return keys


def selected(info: Any, keys: Sequence[str]) -> dict[str, Any]:
    """From one environment's info."""
    if info is not None and not isinstance(info, Mapping):
        raise InvalidInput(f"info must be a dict, got {describe(info)}")
    return {key: value for key in keys if (value := found_at(info, key)) is not None}


def leaves(value: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield from leaves(part, (*keys, key))
    elif value is not None:
        yield keys, value


def read_columns(info: Any, keys: Sequence[str], wanted: NDArray[np.bool_]) -> Columns:
    """From a vector's info: a dict of batches, with or without masks, or a dict for each one."""
    if info is None or not wanted.any():
        return {}
    if not isinstance(info, Mapping):
        return _from_rows(
            [selected(row, keys) for row in rows_of("info", info, len(wanted))], wanted
        )
    columns: Columns = {}
    for key in keys:
        columns |= _from_entry(info, key, (key,), wanted)
    return columns


def rows_of(name: str, value: Any, count: int) -> list[Any]:
    is_listed = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim)
    if not is_listed or len(value) != count:
        raise InvalidInput(
            f"{name} needs an entry for each of {count} environments, got {describe(value)}"
        )
    return list(value)


def mask_of(info: Mapping[Any, Any], key: Any, wanted: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The wanted environments that gave an entry, by Gymnasium's mask beside it if there is one."""
    mask = info.get(f"_{key}")
    return wanted if mask is None else wanted & flags(f"info._{key}", mask, len(wanted)).ravel()


def _from_entry(info: Any, key: Any, keys: Keys, wanted: NDArray[np.bool_]) -> Columns:
    count, name = len(wanted), f"info.{dotted(keys)}"
    if key not in info:
        parent, _, rest = key.partition(".")
        inner, wanted = info.get(parent), mask_of(info, parent, wanted)
        if not rest or inner is None:
            return {}
        if isinstance(inner, Mapping):
            return _from_entry(inner, rest, keys, wanted)
        return _from_rows(
            [{keys[0]: found_at(row, rest)} for row in rows_of(name, inner, count)], wanted
        )
    value, wanted = info[key], mask_of(info, key, wanted)
    if value is None or not wanted.any():
        return {}
    if isinstance(value, Mapping):
        columns: Columns = {}
        for inner in value:
            if not str(inner).startswith("_"):
                columns |= _from_entry(value, inner, (*keys, inner), wanted)
        return columns
    if isinstance(value, str | bytes):
        return {keys: Column([value] * count, wanted)}
    if isinstance(value, list | tuple) or (
        isinstance(value, np.ndarray) and value.dtype.kind in "OSUT"
    ):
        return _from_rows(rows_of(name, value, count), wanted, keys)
    array = numbers(name, value)
    if array.ndim == 0:  # One value for the whole vector.
        array = np.full(count, array)
    if len(array) != count:
        raise InvalidInput(
            f"{name} needs a row for each of {count} environments, got {describe(value)}"
        )
    return {keys: Column(array, wanted)}


def _from_rows(rows: list[Any], wanted: NDArray[np.bool_], prefix: Keys = ()) -> Columns:
    columns: Columns = {}
    for index in wanted.nonzero()[0].tolist():
        for keys, value in leaves(rows[index], prefix):
            if keys not in columns:
                columns[keys] = Column([None] * len(rows), np.zeros(len(rows), bool))
            columns[keys].values[index], columns[keys].present[index] = value, True
    return columns


def merged(first: Column, second: Column) -> Column:
    """`first` where it is present, and otherwise `second`."""
    (ours, chosen), theirs = first, second.values
    values: Any
    if (
        isinstance(ours, np.ndarray)
        and isinstance(theirs, np.ndarray)
        and ours.shape == theirs.shape
    ):
        values = np.where(chosen.reshape(-1, *[1] * (ours.ndim - 1)), ours, theirs)
    else:
        values = [a if is_ours else b for a, b, is_ours in zip(ours, theirs, chosen, strict=True)]
    return Column(values, chosen | second.present)


class InfoFields:
    """Gives every step the same fields under `info`, whichever entries it has."""

    def __init__(
        self, keys: Sequence[str], destination: Destination | None, statistics: Iterable[str] = ()
    ) -> None:
        """`statistics` are more keys that hold what "episode" usually does."""
        self.keys, self._destination = keys, destination
        self._statistics = {"episode", *statistics}
        #: By dotted name: where a field goes, and what a step without it stores.
        self._blanks: dict[str, tuple[Keys, Any]] = {}
        self._is_settled = False
        #: Keys of which nothing was known at the first step, so that they count as one number.
        self._guessed: set[str] = set()
        #: Keys that no step has had, and that the table neither has nor declares.
        self._unseen: set[str] = set()

    def completed(self, columns: Columns, count: int) -> dict[str, Any]:
        """The value of the field `info`, for `count` rows."""
        if not self._is_settled:
            self._settle(columns)
            self._is_settled = True
        given = {dotted(keys): (keys, column) for keys, column in columns.items()}
        info: dict[str, Any] = {}
        for name, (keys, (values, present)) in given.items():
            self._unseen.discard(keys[0])
            if keys[0] in self._guessed:
                _check_guess(keys, values, present)
            if name not in self._blanks:
                self._blanks[name] = keys, _blank_like(name, values, present)
            keys, blank = self._blanks[name]
            _put(info, keys, values if present.all() else _filled(values, present, blank))
        for name, (keys, blank) in self._blanks.items():
            if name not in given:
                _put(info, keys, _repeated(blank, count))
        return info

    def report_unseen(self, cautions: Cautions, seen_before: Iterable[str] = ()) -> None:
        for key in sorted(self._unseen.difference(seen_before)):
            cautions.add(
                f"info.{key}",
                f"no step's info has had the key {key!r} of info_keys, so nothing is recorded for"
                f" it: check its spelling, or if it is rare, declare the dtype of 'info.{key}' in"
                " the table's fields",
            )

    def _settle(self, columns: Columns) -> None:
        """The first step decides a table's fields, so it needs those that only later ones have."""
        schema = self._destination.schema() if self._destination else None
        if schema is not None:
            for spec in schema.fields:
                keys = spec.path[1:]
                is_named = spec.path[0] == "info" and all(type(key) is str for key in keys)
                if is_named and any(_is_under(dotted(keys), key) for key in self.keys):
                    self._blanks[dotted(keys)] = keys, _blank_of(keys, spec.dtype, spec)
            self._unseen = {k for k in self.keys if not any(_is_under(n, k) for n in self._blanks)}
            return
        declared = self._destination.buffer.settings.fields if self._destination else {}
        for key in self.keys:
            prefix = f"info.{key}"
            paths = [path for path in declared if _is_under(path, prefix)]
            for path in paths:
                field, keys = declared[path], (key, *path[len(prefix) :].split(".")[1:])
                is_parent = any(other.startswith(f"{path}.") for other in paths) or any(
                    dotted(seen).startswith(f"{dotted(keys)}.") for seen in columns
                )
                is_parent |= key in self._statistics and path == prefix
                if field.dtype == "json" or (field.dtype and not is_parent):
                    self._blanks[dotted(keys)] = keys, _blank_of(keys, field.dtype, field)
            if not any(seen[0] == key for seen in columns):
                self._unseen |= set() if paths else {key}
                self._guess(
                    key,
                    {path[len(prefix) + 1 :] for path in paths} - {""},
                    declared.get(prefix, Field()),
                )

    def _guess(self, key: str, inner: set[str], field: Field) -> None:
        if key in self._statistics and inner <= _STATISTICS.keys():
            for name, blank in _STATISTICS.items():
                self._blanks.setdefault(f"{key}.{name}", ((key, name), blank))
        elif inner:
            for name in inner:
                if not any(other.startswith(f"{name}.") for other in inner):
                    self._blanks.setdefault(
                        f"{key}.{name}", ((key, *name.split(".")), np.float64(0))
                    )
        elif key not in self._blanks:
            self._blanks[key] = (key,), _blank_of((key,), "float64", field)
            if not field.shape and not field.ragged:
                self._guessed.add(key)


def _is_under(path: str, parent: str) -> bool:
    return path == parent or path.startswith(f"{parent}.")


def _check_guess(keys: Keys, values: Any, present: NDArray[np.bool_]) -> None:
    value = values if isinstance(values, tuple) else values[int(present.argmax())]
    is_one_number = not isinstance(value, str | bytes | tuple | list) and np.ndim(value) == 0
    if len(keys) > 1 or not is_one_number:
        raise InvalidInput(
            f"the first step's info lacked {keys[0]!r}, so the table has one number there, and now"
            f" {dotted(keys)!r} is {describe(value)}: declare the dtype and shape of"
            f" 'info.{dotted(keys)}', and of what comes with it, in the table's fields"
        )


def _blank_of(keys: Keys, dtype: str, field: Field | FieldSpec) -> Any:
    if dtype == "json":
        # Vectors and the collector take an entry's dicts apart, and lose their nulls and types.
        raise InvalidInput(
            f"field 'info.{dotted(keys)}' has dtype: json, which info_keys cannot record: have the"
            " environment give that entry as json.dumps(value), and declare it with dtype: str"
        )
    if dtype in ("str", "bytes"):
        return [] if field.ragged else "" if dtype == "str" else b""
    return np.zeros((0,) * field.ragged + (field.shape or ()), dtype_named(dtype))


def _blank_like(name: str, values: Any, present: NDArray[np.bool_]) -> Any:
    def blank(leaf: Any) -> Any:
        if isinstance(leaf, str | bytes):
            return leaf[:0]
        if isinstance(leaf, list) and leaf and isinstance(leaf[0], str | bytes):
            return []
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OSUT":
            return np.full_like(leaf, "")
        return (
            type(leaf)()
            if type(leaf) in (int, float)
            else np.zeros_like(numbers(f"info.{name}", leaf))
        )

    return None if isinstance(values, tuple) else map_leaves(blank, values[int(present.argmax())])


def _filled(values: Any, present: NDArray[np.bool_], blank: Any) -> Any:
    if isinstance(values, list):
        return [value if has else blank for value, has in zip(values, present, strict=True)]
    filled = values.copy()
    filled[~present] = 0
    return filled


def _repeated(blank: Any, count: int) -> Any:
    if isinstance(blank, np.ndarray | np.generic):
        return np.zeros((count, *blank.shape), blank.dtype)
    return np.full(count, blank, object) if isinstance(blank, str | bytes) else [blank] * count


def _put(info: dict[Any, Any], keys: Keys, value: Any) -> None:
    for key in keys[:-1]:
        info = info.setdefault(key, {})
        if not isinstance(info, dict):
            break
    if not isinstance(info, dict) or keys[-1] in info:
        raise InvalidInput(
            f"info entry {keys[0]!r} is a dict in some steps and not in others: give it one form"
        )
    info[keys[-1]] = value
