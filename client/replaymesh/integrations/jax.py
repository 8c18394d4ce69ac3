"""Importing this makes pytrees of `Batch`, `StepBatch` and `Ragged`.

JAX cuts int64 to int32, so ids travel as two uint32 halves. Nothing that differs between batches
is in a tree's structure, since `jit` would compile again for each.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

import replaymesh as rm
from replaymesh._recording.cautions import Cautions
from replaymesh.model.arrays import describe, to_host, whole_number
from replaymesh.model.batch import blank_for
from replaymesh.model.containers import as_mapping
from replaymesh.model.extras import needs_extra
from replaymesh.model.paths import dotted_key

with needs_extra("jax"):
    import jax
    from jax.tree_util import GetAttrKey

__all__ = ["Ids", "Padded", "pad"]

_MAX_LENGTH = 1 << 30
_cautions = Cautions()


class Ids:
    """int64 ids as a pytree of two uint32 arrays, `high` and `low`, each in the ids' shape.

    Every call that takes ids takes these, and `np.asarray` gives the int64 back.
    """

    __slots__ = ("high", "low")

    def __init__(self, ids: Any) -> None:
        array = to_host(ids)
        if array.dtype != np.int64:
            raise rm.InvalidInput(
                f"Ids takes the int64 of batch.ids, before JAX has them; got {describe(array)}"
            )
        self.high: Any = (array >> 32).astype(np.uint32)
        self.low: Any = array.astype(np.uint32)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.low.shape)

    def __len__(self) -> int:
        return len(self.low)

    def __getitem__(self, rows: Any) -> Ids:
        return _ids_of((self.high[rows], self.low[rows]))

    def __iter__(self) -> Iterator[Any]:
        # JAX clamps an index that is too large, so iterating by `__getitem__` would never end.
        return iter(np.asarray(self))

    def __eq__(self, other: object) -> Any:
        theirs = other if isinstance(other, Ids) else Ids(other)
        return (self.high == theirs.high) & (self.low == theirs.low)

    def __ne__(self, other: object) -> Any:
        return ~(self == other)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        high, low = np.asarray(self.high), np.asarray(self.low)
        if not high.dtype == low.dtype == np.uint32 or high.shape != low.shape:
            raise rm.InvalidInput(
                f"the ids' halves have become {describe(high)} and {describe(low)}, and name no"
                " item: map functions that change values over batch.data, not over the batch"
            )
        return np.asarray(high.astype(np.int64) << 32 | low, dtype)

    def __repr__(self) -> str:
        return f"Ids(high={self.high!r}, low={self.low!r})"


class Padded(NamedTuple):
    """A ragged field in a fixed shape."""

    #: The batch's axes, then the longest row allowed, then the field's shape. Padding is zero.
    values: Any
    #: The same without the field's shape, and false on padding.
    mask: Any


def pad(
    batch: rm.Batch, *, steps: int | None = None, ragged: int | Mapping[str, int] | None = None
) -> rm.Batch:
    """The batch in shapes that are the same for every batch, so that `jit` compiles once.

    Episodes and groups become `[batch, steps, ...]` with a `mask`, but for shared fields, and each
    `Ragged` becomes a `Padded`.
    `ragged` is the length of their rows: one for all, or by dotted path. Anything longer is
    refused. A length that is not given is the next power of two, so it takes few values.
    """
    if not isinstance(batch, rm.Batch | rm.StepBatch):
        raise rm.InvalidInput(f"pad takes a batch from a buffer, got {describe(batch)}")
    by_path = {dotted_key(key): length for key, length in (as_mapping(ragged) or {}).items()}
    unused, for_all = set(by_path), ragged if as_mapping(ragged) is None else None
    mask, lengths = getattr(batch, "mask", None), getattr(batch, "lengths", None)
    episodes = _mask_of(lengths, steps, "steps") if lengths is not None and mask is None else None
    if steps is not None and episodes is None:
        raise rm.InvalidInput("steps is for a batch of episodes or groups that is not yet padded")

    shared: dict[str, bool] = {}
    _map_fields(shared.__setitem__, getattr(batch, "_shared", None) or {})

    def pad_field(path: str, field: Any) -> Any:
        if not isinstance(field, rm.Ragged):
            return field if episodes is None or shared.get(path) else _spread(field, episodes)
        unused.discard(path)
        places = _mask_of(field.lengths, by_path.get(path, for_all), f"ragged for {path!r}")
        parts = _spread(field.values, places), places
        if shared.get(path):
            return Padded(*parts)
        if episodes is not None:
            return Padded(*(_spread(part, episodes) for part in parts))
        # With `at: first`, a sequence has one row.
        axes = mask.shape if mask is not None and len(field) == mask.size else (len(field),)
        return Padded(*(part.reshape(*axes, *part.shape[1:]) for part in parts))

    data = _map_fields(pad_field, batch.data)
    if unused:
        raise rm.InvalidInput(f"ragged names {unused.pop()!r}, which is no ragged field here")
    padded = dataclasses.replace(batch, data=data)
    return padded if episodes is None else dataclasses.replace(padded, mask=episodes)


def _mask_of(lengths: Any, width: Any, name: str) -> NDArray[np.bool_]:
    lengths = np.asarray(lengths)
    longest = int(lengths.max(initial=1))
    if width is None:
        width = 2 ** math.ceil(math.log2(longest))
    elif (width := whole_number(name, width, 1, _MAX_LENGTH)) < longest:
        raise rm.InvalidInput(f"{name} is {width}, and this batch needs {longest}: raise it")
    mask: NDArray[np.bool_] = np.arange(width) < lengths[:, None]
    return mask


def _spread(values: Any, mask: NDArray[np.bool_]) -> NDArray[Any]:
    values = np.asarray(values)
    padded = np.zeros(mask.shape + values.shape[1:], values.dtype)
    if values.dtype == object:
        padded.fill(blank_for(values))
    padded[mask] = values
    return padded


def _map_fields(function: Callable[[str, Any], Any], tree: Any, path: str = "") -> Any:
    """`map_leaves`, with each field's dotted path."""
    if isinstance(tree, dict):
        return {key: _map_fields(function, part, f"{path}{key}.") for key, part in tree.items()}
    if isinstance(tree, tuple):
        names = getattr(tree, "_fields", range(len(tree)))
        pairs = zip(names, tree, strict=True)
        parts = [_map_fields(function, part, f"{path}{name}.") for name, part in pairs]
        return type(tree)(*parts) if hasattr(tree, "_fields") else tuple(parts)
    return function(path[:-1], tree)


# --- The trees ---
# JAX also builds trees of placeholders, so building checks nothing, and taking apart converts
# only what a buffer has made.


class _LeftBehind:
    """Stands for `missing_shards`. As a leaf or as structure, its length would cause compiling."""

    def _refuse(self, *_: object) -> NoReturn:
        raise rm.InvalidInput(
            "missing_shards does not pass through JAX: read it from the batch as it was drawn"
        )

    __bool__ = __len__ = __iter__ = __contains__ = __getitem__ = __eq__ = _refuse

    def __repr__(self) -> str:
        return "<missing_shards does not pass through JAX>"


def _ids_of(halves: Iterable[Any], _: None = None) -> Ids:
    ids = Ids.__new__(Ids)
    ids.high, ids.low = halves
    return ids


def _ragged_of(parts: Iterable[Any], _: None) -> rm.Ragged:
    return rm.Ragged._unchecked(*parts)


def _is_int64(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype == np.int64


def _doubt_width(path: str, field: Any) -> None:
    array = field.values if isinstance(field, rm.Ragged) else field
    if type(array) is np.ndarray and array.dtype.kind in "iu" and array.itemsize == 8:
        is_cut = array != array.astype(f"{array.dtype.kind}4")
        if is_cut.any() and not jax.config.jax_enable_x64:
            _cautions.add(
                path,
                f"field {path!r} holds {array[is_cut][0]}, and JAX cuts it to 32 bits: set"
                " jax_enable_x64, leave the field out with fields=, or wrap it in Ids",
            )


def _check_widths(data: Any) -> None:
    _map_fields(_doubt_width, data)
    _cautions.issue()


_BATCH = tuple(
    f.name for f in dataclasses.fields(rm.Batch) if f.name not in ("missing_shards", "_shared")
)


def _batch_parts(batch: rm.Batch) -> tuple[Any, ...]:
    parts = {name: getattr(batch, name) for name in _BATCH}
    _check_widths(batch.data)
    if _is_int64(batch.ids):
        parts["ids"] = Ids(batch.ids)
        # One for each row, so that every leaf can be sliced, sharded and mapped along that axis.
        parts["table_size"] = np.full(batch.ids.shape, batch.table_size)
    return tuple(parts.values())


def _sharing_of(batch: rm.Batch) -> Any:
    """It is the same for all batches of a table, so it is structure, which must be hashable."""
    if batch._shared is None:
        return None
    flags, nesting = jax.tree_util.tree_flatten(batch._shared)
    return nesting, tuple(flags)


def _batch_of(parts: Iterable[Any], sharing: Any) -> rm.Batch:
    left_behind: Any = _LeftBehind()
    shared = None if sharing is None else jax.tree_util.tree_unflatten(*sharing)
    return rm.Batch(
        **dict(zip(_BATCH, parts, strict=True)), missing_shards=left_behind, _shared=shared
    )


def _step_parts(batch: rm.StepBatch) -> tuple[Any, ...]:
    _check_widths(batch.data)
    episodes = Ids(batch.episodes) if _is_int64(batch.episodes) else batch.episodes
    return batch.data, episodes, batch.indices


def _register(
    kind: type,
    names: tuple[str, ...],
    parts_of: Callable[[Any], tuple[Any, ...]],
    build: Callable[[Iterable[Any], Any], Any],
    structure_of: Callable[[Any], Any] = lambda _: None,
) -> None:
    keys = [GetAttrKey(name) for name in names]
    jax.tree_util.register_pytree_with_keys(
        kind,
        lambda value: (list(zip(keys, parts_of(value), strict=True)), structure_of(value)),
        lambda structure, parts: build(parts, structure),
        lambda value: (parts_of(value), structure_of(value)),
    )


_register(Ids, ("high", "low"), lambda ids: (ids.high, ids.low), _ids_of)
_register(rm.Ragged, ("values", "lengths"), lambda rows: (rows.values, rows.lengths), _ragged_of)
_register(rm.Batch, _BATCH, _batch_parts, _batch_of, _sharing_of)
_register(rm.StepBatch, ("data", "episodes", "indices"), _step_parts, lambda p, _: rm.StepBatch(*p))
