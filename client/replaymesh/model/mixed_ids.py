"""The ids of a mix. Two tables can have equal ids, so each of these also says which table.

An item's id has a shard's ordinal in its top bits, and these become `ordinal * tables + table`.
The result is multiplied by an odd key that follows from the tables, and gets the sign bit. So:

- Nothing is remembered, and any mix of the same tables can read an id, at any time.
- A plain buffer refuses the id, as it is negative.
- A rounded id, or one from another mix, is read as 63 random bits. Those name no item, and
  hardly ever a shard that exists, which gives them away.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaymesh.model import _store
from replaymesh.model.arrays import describe, to_host
from replaymesh.model.config import MAX_SHARDS
from replaymesh.model.errors import InvalidInput

_BITS = _store.ID_COUNTER_BITS
_COUNTER = (1 << _BITS) - 1
_SIGN = np.int64(-(2**63))
_Ids = NDArray[np.int64]


class MixedIds:
    def __init__(self, identities: Sequence[str]) -> None:
        self._tables = len(identities)
        self.max_shards = MAX_SHARDS // self._tables
        key = int.from_bytes(hashlib.sha256(repr(list(identities)).encode()).digest()[:8]) >> 1 | 1
        self._key, self._inverse = np.int64(key), np.int64(pow(key, -1, 2**63))

    def join(self, sources: _Ids, ids: _Ids) -> _Ids:
        places = (ids >> _BITS) * self._tables + sources
        return (places << _BITS | ids & _COUNTER) * self._key | _SIGN

    def split(self, mixed: Any) -> tuple[_Ids, _Ids]:
        """Each id's table and its id there, in the shape that they came in."""
        given = _checked(mixed)
        plain = given.reshape(-1) * self._inverse & ~_SIGN
        ordinals, sources = np.divmod(plain >> _BITS, self._tables)
        ids = ordinals << _BITS | plain & _COUNTER
        return sources.reshape(given.shape), ids.reshape(given.shape)


def _checked(ids: Any) -> _Ids:
    try:
        array = to_host(ids)
    except InvalidInput as error:
        raise InvalidInput(f"ids: {error}") from None
    if array.size and (array.dtype.kind != "i" or array.dtype.itemsize != 8):
        raise InvalidInput(
            f"ids: expected the int64 of batch.ids, got {describe(array)}. torch.Tensor(ids) and"
            " JAX cut them to 32 bits: pass batch.ids as it came, or import"
            " replaymesh.integrations.jax and give JAX the whole batch"
        )
    if array.size and array.max() >= 0:
        raise InvalidInput(
            f"the id at position {np.argmax(array >= 0)} is not from a mix, and does not say which"
            " table it belongs to: give ids to the buffer or mix that drew them, unchanged"
        )
    return array.astype(np.int64, copy=False)
