"""The axes of time and environment that come before a field's own, in `extend` or a vector step."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from replaymesh.model.arrays import describe, to_host
from replaymesh.model.batch import Ragged
from replaymesh.model.containers import unwrapped
from replaymesh.model.errors import InvalidInput
from replaymesh.model.inference import holds_json
from replaymesh.model.layout import TableLayout
from replaymesh.model.outline import Outline, about_tuple
from replaymesh.model.paths import Path, dotted
from replaymesh.model.settings.table import Table


def usual_time_length(steps: Any, has_envs: bool) -> int:
    """Without the cost of walking the steps, or else 0."""
    first = next(iter(steps.values()), None) if type(steps) is dict else None
    if type(first) is np.ndarray and first.ndim:
        return len(first)
    if type(first) is Ragged and not has_envs:
        return len(first.lengths)
    if has_envs or not (times := _rows_in(first)):
        return 0
    return times if {*map(_rows_in, steps.values())} == {times} else 0


def _rows_in(value: Any) -> int:
    if type(value) is Ragged:
        return len(value.lengths)
    return len(value) if type(value) is list or (type(value) is np.ndarray and value.ndim) else 0


def time_length(steps: Any, num_envs: int | None, table: Table, layout: TableLayout | None) -> int:
    """The length of the first axis of `extend`'s values."""
    if isinstance(steps, list | deque | Iterator) or type(steps) is tuple:
        raise InvalidInput(
            f"extend takes one dict whose values are [time, ...], got a {type(steps).__name__}:"
            " for a list of steps, call add with each"
        )
    _check_time_is_first(steps)
    fields = {field.path for field in layout.schema.fields} if layout else set()
    outline = Outline(steps, 1 + (num_envs is not None), fields, holds_json(table))
    try:
        lengths = _lengths(outline.values.items(), num_envs)
    except InvalidInput as error:
        raise InvalidInput(outline.with_tuples(str(error))) from None
    if not lengths:
        if outline.empty and not outline.values and not all(outline.empty.values()):
            return 0  # the empty tuples that zip makes of no steps
        raise InvalidInput("a step needs at least one field")
    (first, times), *rest = lengths.items()
    for path, length in rest:
        if length != times:
            raise InvalidInput(
                outline.with_tuples(
                    f"field {dotted(path)!r} has {length} steps and {dotted(first)!r} has {times}:"
                    " all fields of a call need the same"
                )
            )
    return times


def _lengths(values: Iterable[tuple[Path, Any]], num_envs: int | None) -> dict[Path, int]:
    lengths = {}
    for path, given in values:
        value = unwrapped(given)
        if isinstance(value, Ragged):
            lengths[path] = math.ceil(len(value) / (num_envs or 1))
        elif isinstance(value, list):
            lengths[path] = len(value)
        elif value is not None:
            shape = getattr(value, "shape", None)
            try:
                shape = to_host(value).shape if shape is None else shape
            except InvalidInput:
                shape = ()
            if not len(shape):
                raise InvalidInput(
                    f"field {dotted(path)!r}: extend takes a time axis first, got"
                    f" {describe(given)}. Give a list or an array, with a value for each step"
                )
            lengths[path] = int(shape[0])
    return lengths


def _check_time_is_first(steps: Any) -> None:
    """TorchRL names the time axis of a rollout, and puts it last."""
    names = getattr(steps, "names", None) if hasattr(type(steps), "batch_size") else None
    if names and "time" in names[1:]:
        raise InvalidInput(
            f"extend takes the time axis first, and this rollout has it as axis"
            f" {names.index('time')}: pass rollout.transpose(0, {names.index('time')}) to"
            " buffer.writer(num_envs=...)"
        )


def _shape_of(value: Any) -> tuple[int, ...] | None:
    try:
        return to_host(value).shape
    except InvalidInput:
        return None


def doubt_about_tuples(outline: Outline, first_axis: int) -> Iterable[tuple[Path, str]]:
    """Tuples that could as well be an axis, as those from `zip(*steps)` are."""
    tuples = outline.plain_tuples
    are_all_zipped = all(path[:1] in tuples for path in outline.values)
    are_all_zipped &= len({len(value) for path, value in tuples.items() if len(path) == 1}) == 1
    for path, value in tuples.items():
        if len(value) != first_axis and not (are_all_zipped and len(path) == 1):
            continue
        if len(set(map(_shape_of, value))) == 1:
            cure = f". If it is meant so, declare {dotted((*path, 0))!r} under fields"
            yield path, about_tuple(path, value) + cure
