"""`dtype: json`, and lists of text."""

import numpy as np
import pytest

import replaymesh as rm
from tests.contract.helpers import column, only_batch

JSON = {"chat": {"dtype": "json"}}
VALUES = [
    [{"role": "user", "content": "é\0 \ud800"}, {"role": "tool", "calls": [1, 2.5, None]}],
    {"a": {}},
    [],
    "",
    2**80,
    False,
    None,
]


@pytest.mark.parametrize("first", range(len(VALUES)))
@pytest.mark.parametrize("at_once", [False, True])
def test_any_json_value_comes_back(first, at_once):
    buffer, values = rm.Buffer(capacity=99, fields=JSON), VALUES[first:] + VALUES[:first]
    for value in [] if at_once else values:
        buffer.add({"chat": value})
    if at_once:
        buffer.extend({"chat": values})
    assert repr(column(buffer, "chat")) == repr(values)


def test_json_in_groups_sequences_and_vector_writers(any_buffer):
    buffer = any_buffer(
        capacity=9, item="group", fields={"chat": {"dtype": "json", "shared": True}}
    )
    buffer.extend({"chat": [{"a": np.arange(2), "b": np.float32(0.5)}] * 2, "n": [0, 1]})
    assert buffer.sample(1)["chat"].tolist() == [[{"a": [0, 1], "b": 0.5}] * 2]
    buffer = any_buffer(capacity=9, item="sequence", length=2, fields=JSON)
    with buffer.writer(num_envs=2) as writer:
        writer.add({"chat": [[1, 2], [3, 4]]})
    assert sorted(column(buffer, "chat"), key=str) == [[[1, 2], None], [[3, 4], None]]


def nested(depth):
    return [nested(depth - 1)] if depth else 0


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ({"chat": {1: "a"}}, "key of JSON must be text"),
        ({"chat": [float("nan")]}, "not JSON"),
        ({"chat": {"a": b"bytes"}}, "JSON cannot hold"),
        ({"chat": {"a": {1, 2}}}, "JSON cannot hold"),
        ({"chat": nested(101)}, "more than 100 deep"),
        ({}, "'chat' is missing"),
    ],
)
def test_what_json_would_change_is_refused(step, cause):
    buffer = rm.Buffer(capacity=9, fields=JSON)
    buffer.add({"chat": nested(100), "x": 0})
    with pytest.raises(rm.InvalidInput, match=cause):
        buffer.add(step | {"x": 1})
    assert len(buffer) == 1


@pytest.mark.parametrize("rows", [[["a", "", "é\0"], [], ["b"]], [[b"\xff"], [b"", b"a\0"], []]])
@pytest.mark.parametrize("at_once", [False, True])
def test_a_list_of_text_is_a_ragged_field(new_buffer, rows, at_once):
    buffer, copy = new_buffer(capacity=9), new_buffer(capacity=9)
    for row in [] if at_once else rows:
        buffer.add({"turns": row})
    if at_once:
        buffer.extend({"turns": rows})
    turns = only_batch(buffer)["turns"]
    assert isinstance(turns, rm.Ragged) and [row.tolist() for row in turns] == rows
    copy.extend({"turns": turns})
    assert [row.tolist() for row in only_batch(copy)["turns"]] == rows


def test_a_list_of_text_may_be_declared_and_takes_arrays():
    buffer = rm.Buffer(capacity=9, fields={"turns": {"dtype": "str", "ragged": True}})
    buffer.add({"turns": []})
    buffer.extend({"turns": np.array([["a", "b"], ["c", "d"]])})
    assert only_batch(buffer)["turns"].padded("").tolist() == [["", ""], ["a", "b"], ["c", "d"]]
    for bad in ("ab", ["a", 1], [b"a"], [["a"]]):
        with pytest.raises(rm.InvalidInput, match="list of str"):
            buffer.add({"turns": bad})


def test_lists_of_lists_are_pointed_to_json():
    with pytest.raises(rm.InvalidInput, match="dtype: json"):
        rm.Buffer(capacity=9).add({"turns": [["a"], ["b"]]})


@pytest.mark.parametrize(
    "mistake",
    [
        lambda _: rm.Table(capacity=1, fields=JSON | {"chat.a": {"dtype": "int8"}}),
        lambda _: rm.Table(capacity=1, fields=JSON | {"chat.a.b": {"optional": True}}),
        lambda _: rm.Table(capacity=1, fields=JSON, roles={"reward": "chat.a"}),
        lambda _: rm.Buffer(capacity=1, fields=JSON).add({"chat.a": 1}),
        lambda buffer: buffer.add({"chat.a": 1}),
        lambda buffer: buffer.sample(1, fields=["chat.a"]),
    ],
)
def test_a_key_inside_json_is_no_field(mistake):
    buffer = rm.Buffer(capacity=1, fields=JSON)
    buffer.add({"chat": {"a": 1}})
    with pytest.raises(
        rm.InvalidInput, match=r"'chat.a.*' is inside 'chat', which has dtype: json"
    ):
        mistake(buffer)
