"""Makes one batch of several tables' batches, copying each value once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaymesh.model.batch import Batch, Ragged
from replaymesh.model.schema import FieldSpec

#: For each part: where its rows go.
_Places = Sequence[NDArray[np.int64]]


def difference(first: dict[Any, Any], second: dict[Any, Any], item: str) -> str | None:
    """Why two trees of `FieldSpec`s cannot make one batch. It speaks of "the first" and so on."""
    once = "shared: true" if item == "group" else "at: first"
    ours, theirs = dict(_leaves(first, (), once)), dict(_leaves(second, (), once))
    only = [
        sorted(_dotted(path) for path in some if path not in others)
        for some, others in ((ours, theirs), (theirs, ours))
    ]
    if alike := sorted(set(only[0]) & set(only[1])):
        return f"{alike[0]!r} is in another kind of container, or at another place in it"
    found = [
        f"only the {which} has {', '.join(map(repr, names))}"
        for which, names in zip(("first", "second"), only, strict=True)
        if names
    ]
    found += [
        f"{_dotted(path)!r} is {form} in the first and {theirs[path]} in the second"
        for path, form in ours.items()
        if theirs.get(path, form) != form
    ]
    return "; ".join(found) or None


def _leaves(tree: Any, path: tuple[Any, ...], once: str) -> Iterator[tuple[tuple[Any, ...], str]]:
    """A place in a tuple is a pair of its index and its name, so it equals no key of a dict."""
    if isinstance(tree, FieldSpec):
        form = tree.describe((tree.stack,) if tree.stack else ())
        yield path, f"{form} with {once}" if tree.first_only else form
    elif path and not tree:
        yield path, "an empty dict" if isinstance(tree, dict) else "an empty tuple"
    elif isinstance(tree, dict):
        for key, branch in tree.items():
            yield from _leaves(branch, (*path, key), once)
    else:
        names = getattr(tree, "_fields", range(len(tree)))
        for place, branch in zip(enumerate(names), tree, strict=True):
            yield from _leaves(branch, (*path, place), once)


def _dotted(path: tuple[Any, ...]) -> str:
    return ".".join(str(key[1] if isinstance(key, tuple) else key) for key in path)


def merge(parts: Sequence[Batch], specs: dict[Any, Any], order: NDArray[np.int64]) -> Batch:
    """The parts' items, taken end to end, go to the rows in `order`. Each part has a `sources`."""
    places = _cut(order, [len(part) for part in parts])

    def by_item(name: str) -> Any:
        arrays = [getattr(part, name) for part in parts]
        return None if arrays[0] is None else _scatter(arrays, places)

    mask, lengths = by_item("mask"), by_item("lengths")
    # Episodes lie end to end. So do the steps of sequences, but only in a ragged field.
    step_places = ragged_places = places
    if mask is not None:
        length = mask.shape[1]
        ragged_places = [(rows[:, None] * length + np.arange(length)).ravel() for rows in places]
    elif lengths is not None:
        step_places = ragged_places = _spread(places, lengths)

    def merged(spec: Any, values: list[Any]) -> Any:
        if isinstance(spec, dict):
            return {key: merged(spec[key], [each[key] for each in values]) for key in spec}
        if isinstance(spec, tuple):
            items = [merged(branch, [each[n] for each in values]) for n, branch in enumerate(spec)]
            return type(spec)(*items) if hasattr(spec, "_fields") else tuple(items)
        if not spec.ragged:
            return _scatter(values, places if spec.first_only else step_places)
        rows = places if spec.first_only else ragged_places
        sizes = _scatter([each.lengths for each in values], rows)
        return Ragged(_scatter([each.values for each in values], _spread(rows, sizes)), sizes)

    stages = None
    if any(part.stages is not None for part in parts):
        each = [np.zeros(len(p), np.int64) if p.stages is None else p.stages for p in parts]
        stages = _scatter(each, places)
    return Batch(
        data=merged(specs, [part.data for part in parts]),
        ids=by_item("ids"),
        weights=by_item("weights"),
        probabilities=by_item("probabilities"),
        priorities=by_item("priorities"),
        table_size=sum(part.table_size for part in parts),
        mask=mask,
        lengths=lengths,
        missing_shards=tuple(sorted({shard for part in parts for shard in part.missing_shards})),
        sources=by_item("sources"),
        stages=stages,
        _shared=parts[0]._shared,
    )


def _cut(array: NDArray[np.int64], sizes: list[int]) -> _Places:
    pieces, start = [], 0
    for size in sizes:
        pieces.append(array[start : start + size])
        start += size
    return pieces


def _scatter(arrays: Sequence[NDArray[Any]], places: _Places) -> NDArray[Any]:
    merged = np.empty((sum(map(len, places)), *arrays[0].shape[1:]), arrays[0].dtype)
    for array, rows in zip(arrays, places, strict=True):
        merged[rows] = array
    return merged


def _spread(places: _Places, lengths: NDArray[np.int64]) -> _Places:
    """Where the rows' elements go, if the merged rows have these lengths and lie end to end."""
    ends, spread = np.cumsum(lengths), []
    for rows in places:
        shifts = np.repeat(ends[rows] - np.cumsum(lengths[rows]), lengths[rows])
        spread.append(shifts + np.arange(len(shifts)))
    return spread
