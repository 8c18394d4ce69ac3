"""`fetch(into=...)`."""

import ml_dtypes
import numpy as np
import pytest

import replaymesh as rm
from tests.contract.helpers import assert_same_array

SIZES = pytest.mark.parametrize("rows", [3, 300_000], ids=["small", "in-ranges"])


def state(rows, fill=None):
    rng = np.random.default_rng(0)
    draw = rng.random if fill is None else lambda shape: np.full(shape, fill)
    return {
        "encoder": {"weight": draw((rows, 4)).astype(np.float32), "empty": np.zeros((0, 2))},
        "heads": [draw(5).astype(ml_dtypes.bfloat16), draw(7).astype(ml_dtypes.float8_e4m3fn)],
        "count": np.array(7 if fill is None else fill),
    }


@SIZES
def test_the_callers_arrays_are_written_and_the_rest_is_built(any_buffer, topic, rows):
    buffer, into = any_buffer(capacity=3), state(rows, 0)
    into["encoder"]["weight"] = np.asfortranarray(into["encoder"]["weight"])
    buffer.publish(topic, (sent := state(rows)) | {"name": "né", "step": 3, "loss": np.float32(2)})
    value = buffer.fetch(topic, into=into).value
    for path in (lambda v: v["encoder"]["weight"], lambda v: v["heads"][1], lambda v: v["count"]):
        assert path(value) is path(into)
        assert_same_array(path(into), path(sent))
    assert_same_array(into["heads"][0], sent["heads"][0])
    assert (value["name"], value["step"], value["loss"]) == ("né", 3, 2)


def test_a_value_that_is_mostly_text_is_written_too(any_buffer, topic):
    buffer, into = any_buffer(capacity=3), {"w": np.zeros(3)}
    buffer.publish(topic, {"vocabulary": "x" * (5 << 20), "w": np.arange(3.0)})
    assert buffer.fetch(topic, into=into).value["vocabulary"] == "x" * (5 << 20)
    assert into["w"].tolist() == [0, 1, 2]


def read_only(array):
    array.flags.writeable = False
    return array


@SIZES
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"count": np.zeros((), np.int32)}, r"'count' is int64\[\] in the value, and int32\[\]"),
        ({"count": np.zeros(2, int)}, r"int64\[2\] in into"),
        ({"count": 0}, "the value has 'count', and into has no"),
        ({"count": read_only(np.array(0))}, "'count' in into cannot be written: it is read-only"),
        ({"extra": np.zeros(1)}, "into has 'extra', and the value has no array there"),
    ],
)
def test_a_place_that_does_not_match_is_named_and_nothing_is_written(
    new_buffer, topic, rows, change, cause
):
    buffer, into = new_buffer(capacity=1), state(rows, 0) | change
    buffer.publish(topic, state(rows))
    with pytest.raises(rm.InvalidInput, match=cause):
        buffer.fetch(topic, into=into)
    assert not into["encoder"]["weight"].any()


@SIZES
def test_places_that_are_tied_must_get_equal_arrays(new_buffer, topic, rows):
    buffer, into = new_buffer(capacity=1), dict.fromkeys(["embed", "head"], np.zeros(rows))
    buffer.publish(topic, {"embed": np.ones(rows), "head": np.ones(rows)})
    assert buffer.fetch(topic, into=into).value["head"].all()
    buffer.publish(topic, {"embed": np.ones(rows), "head": np.arange(rows) / 3})
    with pytest.raises(rm.InvalidInput, match="'embed' and 'head' are tied in into and differ"):
        buffer.fetch(topic, into=into)
    buffer.publish(topic, {"embed": np.arange(rows) / 3, "head": np.arange(rows)[::-1] / 3})
    with pytest.raises(rm.InvalidInput, match="'embed' and 'head' are tied in into and differ"):
        buffer.fetch(topic, into=into)
    buffer.publish(topic, {"embed": np.arange(rows) / 7, "head": np.arange(rows) / 7})
    assert np.array_equal(buffer.fetch(topic, into=into).value["head"], np.arange(rows) / 7)
