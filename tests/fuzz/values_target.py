"""A topic's value or manifest. It is refused, or its two readers give the same value."""

import collections
import contextlib

import numpy as np

import replaymesh as rm
from replaymesh.model import values
from replaymesh.model.errors import InvalidInput, ProtocolError
from replaymesh.model.unpacking import Unpacking
from tests.fuzz import samples

_Pair = collections.namedtuple("_Pair", "left right")


def _weights():
    return {"layer": _Pair(np.ones((2, 3), np.float32), np.arange(4)), 7: [np.zeros(0, bool)]}


def seeds():
    ragged = rm.Ragged(np.arange(5), np.array([2, 3]))
    plain = {"step": 7, "rate": 0.5, "notes": [None, True, "é", b"\xff"]}
    others = (np.float16(2), ragged, np.array([["a"], ["b"]]), ((), _Pair(1, _Pair(2, 3))))
    encoded = [values.encode_value(value) for value in (_weights(), plain, others)]
    # Only a value of megabytes would repeat its texts.
    encoded.append(values.encode_value({"w": np.ones(2)}) + values.TEXTS_FOLLOW + b"w")
    encoded.append(values.encode_manifest(values.Manifest(1000, 300, [0, 1])))
    for payload in encoded:
        end = 4 + int.from_bytes(payload[:4], "little")
        yield samples.join([(payload[4:end], payload[end:])])
    yield encoded[0]


def check(data):
    outline, rest = samples.split(data)[0]
    payload = data if outline == data else len(outline).to_bytes(4, "little") + outline + rest
    with contextlib.suppress(ProtocolError):
        values.manifest_in(payload)
    with contextlib.suppress(ProtocolError, InvalidInput):
        Unpacking.of_whole(payload, _weights()).finish()
    whole = unpacked = None
    with contextlib.suppress(ProtocolError):
        whole = repr(values.decode_value(payload))
    with contextlib.suppress(ProtocolError):
        unpacked = repr(Unpacking.of_whole(payload, None).finish())
    # Texts that are repeated may differ, and each reader looks at one copy.
    if whole and unpacked and values.TEXTS_FOLLOW not in payload:
        assert whole == unpacked
