"""Parameters, tasks and episodes arrive as they were sent."""

import ml_dtypes
import numpy as np
import pytest

import replaymesh as rm
from replaymesh.collect._values import decode, encode


@pytest.mark.parametrize(
    "value",
    [
        {"a": [1, 2.5, None, True], 7: ("é", b"\0", ())},
        np.float64(0.1),
        np.array(2**53 + 1),
        np.arange(6, dtype=np.float16).reshape(2, 3).T,
        np.zeros((0, 3), bool),
        np.array([1.5], ml_dtypes.bfloat16),
        np.array([["a", b"b"]], object),
    ],
)
def test_a_value_survives_the_trip(value):
    back = decode(encode(value))
    assert (type(back), repr(back)) == (type(value), repr(value))
    assert not isinstance(back, np.ndarray) or back.flags.writeable


def circular():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("value", "cause"),
    [({"f": print}, "builtin_function"), ({(1,): 2}, "keys"), (circular(), "deep"), (2**70, "int")],
)
def test_what_is_not_data_is_refused(value, cause):
    with pytest.raises(rm.InvalidInput, match=cause):
        encode(value)
