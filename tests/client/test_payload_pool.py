"""A payload's memory is used again only once nothing can read it."""

import numpy as np
import pytest
import zmq

from replaymesh.session.payload_pool import PayloadPool

SIZE = 200_000


def address(payload):
    return np.frombuffer(payload, np.uint8).ctypes.data


def filled(pool, byte, size=SIZE):
    return pool.join(b"head", memoryview(bytes([byte]) * size))


@pytest.mark.parametrize("size", [0, 100, SIZE, 10 << 20])
def test_payloads_that_are_held_together_keep_their_bytes(size):
    pool = PayloadPool()
    payloads = [filled(pool, byte, size) for byte in range(5)]
    assert list(map(bytes, payloads)) == [b"head" + bytes([byte]) * size for byte in range(5)]


def test_memory_that_is_let_go_is_used_again():
    pool = PayloadPool()
    first = address(filled(pool, 1))
    assert address(filled(pool, 2, 2 * SIZE)) == first


@pytest.mark.parametrize(
    "keep",
    [
        lambda payload: payload[:],
        lambda payload: np.frombuffer(payload, np.uint8),
        lambda payload: zmq.Frame(payload, copy=False),
    ],
    ids=["slice", "array", "frame"],
)
def test_what_is_made_from_a_payload_keeps_it(keep):
    pool = PayloadPool()
    kept = keep(filled(pool, 1))
    filled(pool, 2)
    assert bytes(kept) == b"head" + b"\1" * SIZE
