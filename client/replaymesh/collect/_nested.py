"""Steps and episodes as nested dicts and tuples of arrays, each with a row for every step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import replaymesh as rm
from replaymesh.model.arrays import as_array, describe
from replaymesh.model.batch import map_leaves
from replaymesh.model.containers import as_mapping
from replaymesh.model.conversion import MAX_ROUNDING
from replaymesh.model.paths import dotted

Path = tuple[Any, ...]


def snapshot(value: Any, path: Path = ()) -> Any:
    """A copy as one row, typed as a table would, since environments reuse their own arrays."""
    if isinstance(value, tuple):
        return _like(value, [snapshot(part, (*path, n)) for n, part in enumerate(value)])
    if (parts := as_mapping(value)) is not None:
        return {key: snapshot(part, (*path, key)) for key, part in parts.items()}
    if isinstance(value, str | bytes):
        return np.array([value], object)
    if type(value) is float:
        with np.errstate(over="ignore"):
            narrow = np.array([value], np.float32)
        # A timestamp, for one, would lose what tells it from the next.
        return np.array([value]) if abs(narrow.item() - value) > MAX_ROUNDING else narrow
    try:
        return as_array(value)[None].copy()
    except (ValueError, TypeError, RuntimeError) as error:
        raise rm.InvalidInput(
            f"{dotted(path)}: {describe(value)} is not an array: {error}"
        ) from None


def joined(parts: Sequence[Any], counts: Sequence[int], path: Path = ()) -> Any:
    """Parts with these numbers of rows, end to end. Rows of varying length make a `Ragged`."""
    parts = [None if _is_absent(part) else part for part in parts]
    given = [part for part in parts if part is not None]
    if not given:
        return np.full(sum(counts), None, object)
    kinds = {
        dict if isinstance(p, dict) else len(p) if isinstance(p, tuple) else None for p in given
    }
    if kinds == {dict}:
        return _joined_dicts(parts, counts, path)
    if kinds == {None}:
        return _joined_arrays(parts, counts, path)
    if len(kinds) == 1:
        columns = [[part and part[n] for part in parts] for n in range(len(given[0]))]
        return _like(given[0], [joined(each, counts, (*path, n)) for n, each in enumerate(columns)])
    if not any(isinstance(part, tuple) for part in given):
        raise _unlike(path, "a dict in some steps and an array in others")
    # Tuples of varying length, as a Sequence space has them.
    return joined([_as_array(p, path) if isinstance(p, tuple) else p for p in parts], counts, path)


def _joined_dicts(parts: list[Any], counts: Sequence[int], path: Path) -> dict[Any, Any]:
    given = [part for part in parts if part is not None]
    result = {}
    for key in dict.fromkeys(key for part in given for key in part):
        if not _is_info(path) and not all(key in part for part in given):
            raise rm.InvalidInput(f"only some steps have {dotted((*path, key))!r}: give it in all")
        value = joined([part.get(key) if part else None for part in parts], counts, (*path, key))
        if not (_is_info(path) and _is_absent(value)):
            result[key] = value
    return result


def _joined_arrays(parts: list[Any], counts: Sequence[int], path: Path) -> Any:
    given = [part for part in parts if part is not None]
    if len({getattr(part, "shape", (0, None))[1:] for part in given}) == 1 and not any(
        isinstance(part, rm.Ragged) for part in given
    ):
        like = given[0]
        if len(given) == len(parts):
            return np.concatenate(parts)
        is_text = like.size and isinstance(like.flat[0], str | bytes)
        # A list of text is a ragged field, so an absent one is empty.
        if _is_info(path) and not (is_text and like.ndim > 1):
            blank = np.full_like(like[:1], like.flat[0][:0] if is_text else 0)
            pairs = zip(parts, counts, strict=True)
            return np.concatenate([blank.repeat(n, 0) if p is None else p for p, n in pairs])

    values, lengths = [], []
    for part, count in zip(parts, counts, strict=True):
        if isinstance(part, rm.Ragged):
            values.append(part.values)
            lengths.append(part.lengths)
        elif part is not None and part.ndim == 1:
            raise _unlike(path, "one value in some steps, and an array or None in others")
        else:
            lengths.append(np.full(count, 0 if part is None else part.shape[1]))
            if part is not None:
                values.append(part.reshape(count * part.shape[1], *part.shape[2:]))
    # An empty list has neither the type nor the axes of the others.
    values = [each for each in values if len(each)] or values[:1]
    if len(shapes := {each.shape[1:] for each in values}) > 1:
        raise _unlike(path, f"made of rows with the shapes {sorted(map(list, shapes))}")
    return rm.Ragged(np.concatenate(values), np.concatenate(lengths))


def _as_array(elements: Sequence[Any], path: Path) -> Any:
    """The columns of a tuple's places, as one with an axis for those."""
    if not elements:
        return None
    first = elements[0]
    if all(isinstance(each, dict) and each.keys() == first.keys() for each in elements):
        return {key: _as_array([each[key] for each in elements], path) for key in first}
    if all(isinstance(each, np.ndarray) and each.shape == first.shape for each in elements):
        return np.stack(elements, axis=1)
    raise _unlike(path, "a tuple of varying length, whose elements are not like arrays")


def _unlike(path: Path, what: str) -> rm.InvalidInput:
    return rm.InvalidInput(
        f"{dotted(path)!r} is {what}: give it as an array of which only the first axis varies"
    )


def _is_info(path: Path) -> bool:
    return path[:1] == ("info",)


def _is_absent(part: Any) -> bool:
    is_objects = isinstance(part, np.ndarray) and part.dtype == object and part.ndim == 1
    return part is None or (is_objects and all(each is None for each in part))


def _like(example: tuple[Any, ...], parts: list[Any]) -> tuple[Any, ...]:
    return type(example)(*parts) if hasattr(example, "_fields") else tuple(parts)


def rows(value: Any, index: Any) -> Any:
    return map_leaves(lambda leaf: leaf[index], value)


def ragged_paths(value: Any, path: Path = ()) -> Iterator[str]:
    if isinstance(value, rm.Ragged):
        yield dotted(path)
    elif isinstance(value, dict | tuple):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from ragged_paths(part, (*path, key))
