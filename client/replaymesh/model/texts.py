"""Values that are stored as bytes and come back as objects: JSON, and lists of str or bytes."""

from __future__ import annotations

import json
import operator
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from replaymesh.model.arrays import describe
from replaymesh.model.batch import Ragged
from replaymesh.model.containers import as_mapping, unwrapped
from replaymesh.model.errors import InvalidInput, ProtocolError

MAX_JSON_DEPTH = 100
to_utf8 = operator.methodcaller("encode", "utf-8", "surrogatepass")
_SCALARS = frozenset((str, int, float, bool, type(None)))
_TIMES = ("m", "M")
json_text = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode
_decode_list = msgspec.msgpack.Decoder(list[bytes]).decode


def encode_json(value: Any) -> bytes:
    try:
        data: bytes = to_utf8(json_text(_plain(value, 0)))
    except InvalidInput:
        raise
    except ValueError as error:
        raise InvalidInput(f"it is not JSON: {error}") from None
    return data


def _plain(value: Any, depth: int) -> Any:
    """The encoder would turn a key into text without a word, and knows nothing of NumPy."""
    if type(value) in _SCALARS:
        return value
    if depth == MAX_JSON_DEPTH:
        raise InvalidInput(f"it is nested more than {MAX_JSON_DEPTH} deep")
    if (parts := as_mapping(value)) is not None:
        for key in parts:
            if not isinstance(key, str):
                raise InvalidInput(f"a key of JSON must be text, got {describe(key)}")
        return {key: _plain(part, depth + 1) for key, part in parts.items()}
    if isinstance(rows := unwrapped(value), list):
        return [_plain(row, depth + 1) for row in rows]
    # NumPy's times would become integers in an unstated unit.
    if hasattr(rows, "tolist") and getattr(getattr(rows, "dtype", None), "kind", "") not in _TIMES:
        return _plain(rows.tolist(), depth + 1)
    if isinstance(rows, str | int | float):
        return rows
    raise InvalidInput(f"JSON cannot hold {describe(value)}")


def decode_json(text: str) -> Any:
    """An absent value has no bytes."""
    try:
        return json.loads(text) if text else None
    except (ValueError, RecursionError) as error:
        raise ProtocolError(f"a stored value is not JSON: {error}") from None


def encode_list(value: Any, kind: type) -> bytes:
    rows = value.tolist() if isinstance(value, np.ndarray) else unwrapped(value)
    if not isinstance(rows, list) or not all(isinstance(row, kind) for row in rows):
        raise InvalidInput(f"every value must be a list of {kind.__name__}")
    return msgspec.msgpack.encode(list(map(to_utf8 if kind is str else bytes, rows)))


def decode_lists(stored: list[bytes], as_text: bool) -> Ragged:
    try:
        lists = [_decode_list(each) if each else [] for each in stored]
        values: list[Any] = [value for each in lists for value in each]
        if as_text:
            values = [value.decode("utf-8", "surrogatepass") for value in values]
    except (ValueError, msgspec.DecodeError) as error:
        raise ProtocolError(f"a stored value is no list of text: {error}") from None
    return Ragged(object_array(values), np.fromiter(map(len, lists), np.int64, len(lists)))


def object_array(values: list[Any]) -> NDArray[Any]:
    """One element each, also for those that are lists."""
    return np.fromiter(values, object, len(values))
