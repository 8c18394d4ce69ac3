"""A step taken apart without a schema: its values by path, and the containers round them."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Container
from typing import Any

from replaymesh.model.arrays import describe
from replaymesh.model.batch import Batch, StepBatch
from replaymesh.model.containers import as_columns, as_mapping, parts_of, transposed
from replaymesh.model.errors import InvalidInput, sentences
from replaymesh.model.paths import Path, TupleNames, dotted
from replaymesh.model.schema import MAX_DEPTH, NamedTupleSpec
from replaymesh.model.settings.table import MAX_FIELDS, MAX_PATH_LENGTH


class Outline:
    def __init__(
        self,
        step: Any,
        leading_axes: int,
        fields: Container[Path] = (),
        is_json: Callable[[Path], bool] = lambda _: False,
    ) -> None:
        """What is at a path in `fields` is one value even if it is a tuple, and JSON always is."""
        self._fields, self._is_json = fields, is_json
        self.values: dict[Path, Any] = {}
        #: Containers with nothing inside, and whether each is a dict.
        self.empty: dict[Path, bool] = {}
        self.named_tuples: list[NamedTupleSpec] = []
        self.integer_keys: list[Path] = []
        self.plain_tuples: dict[Path, tuple[Any, ...]] = {}
        #: How many axes of time and environment each value has before its own.
        self.leading_axes = leading_axes
        self._add_by_key((), top_level(step))

    def tuple_names(self) -> TupleNames:
        return {spec.path: spec.fields for spec in self.named_tuples}

    def with_tuples(self, refusal: str) -> str:
        """The refusal, with a note if a tuple may have been meant as a leading axis."""
        if not (self.leading_axes and self.plain_tuples):
            return refusal
        return sentences(refusal, about_tuple(*next(iter(self.plain_tuples.items()))))

    def _add(self, path: Path, value: Any) -> None:
        check_depth(path)
        if len(self.values) + len(self.empty) == MAX_FIELDS:
            raise InvalidInput(self.with_tuples(f"a step may have at most {MAX_FIELDS} fields"))
        is_field = self._is_json(path) or (path in self._fields and as_mapping(value) is None)
        parts = None if is_field else parts_of(value)
        if parts is None and not is_field:
            parts = transposed(value, self.leading_axes, tuples_too=False)
        if parts is None:
            self.values[path] = value
        elif not parts:
            self.empty[path] = not isinstance(value, tuple)
        elif isinstance(value, tuple):
            if as_mapping(value) is None:
                self.plain_tuples[path] = value
            else:
                self.named_tuples.append(NamedTupleSpec(path, type(value).__name__, tuple(parts)))
            for position, part in enumerate(value):
                self._add((*path, position), part)
        else:
            self._add_by_key(path, parts)

    def _add_by_key(self, path: Path, parts: dict[Any, Any]) -> None:
        for name, key in key_names(parts, path).items():
            if not isinstance(key, str):
                self.integer_keys.append((*path, name))
            self._add((*path, name), parts[key])


def about_tuple(path: Path, value: tuple[Any, ...]) -> str:
    return (
        f"The tuple {dotted(path)!r} counts as {len(value)} nested fields, and not as an axis: if"
        " it has a value for each step or environment, as from zip(*steps), pass a list or an array"
    )


def top_level(step: Any) -> dict[Any, Any]:
    parts = None if isinstance(step, Batch | StepBatch) else as_columns(step)
    if parts is None:
        cure = ": pass batch.data" if isinstance(step, Batch | StepBatch) else ""
        raise InvalidInput(
            f"a step must be a dict, or another container with names, got {describe(step)}{cure}"
        )
    return parts


def check_depth(path: Path) -> None:
    if len(path) > MAX_DEPTH:
        raise InvalidInput(f"{path[0]!r} is nested more than {MAX_DEPTH} deep")


def key_names(parts: dict[Any, Any], parent: Path) -> dict[str, Any]:
    """The keys, by the text that stands for each in a path."""
    names: dict[str, Any] = {}
    where = dotted(parent) or "the step"
    for key in parts:
        is_integer = isinstance(key, numbers.Integral) and not isinstance(key, bool)
        if is_integer and abs(int(key)) <= 2**64:
            name = str(int(key))
        elif isinstance(key, str) and len(key) <= MAX_PATH_LENGTH and _is_unicode(key):
            name = str.__str__(key)
        else:
            raise InvalidInput(
                f"keys must be text of at most {MAX_PATH_LENGTH} characters, or integers;"
                f" got {describe(key)} in {where}"
            )
        if names.setdefault(name, key) is not key:
            raise InvalidInput(f"{where} has both the keys {names[name]!r} and {key!r}")
    return names


def _is_unicode(text: str) -> bool:
    return text.isascii() or not any("\ud800" <= character <= "\udfff" for character in text)
