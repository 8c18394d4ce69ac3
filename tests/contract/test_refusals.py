"""Bad input gets an error that names its cause, and changes nothing."""

import ml_dtypes
import numpy as np
import pytest

import replaymesh as rm
from tests.contract.helpers import assert_same_array, column, only_batch

GOOD = {"obs": {"image": np.zeros((2, 3), np.uint8)}, "action": 1, "score": 0.5, "note": "fine"}


def nested(depth):
    return 0 if depth == 0 else {"in": nested(depth - 1)}


def test_every_error_is_an_rm_error_and_what_python_users_expect():
    assert issubclass(rm.InvalidInput, ValueError)
    assert issubclass(rm.Timeout, TimeoutError)
    errors = [getattr(rm, name) for name in rm.__all__]
    errors = [kind for kind in errors if isinstance(kind, type) and issubclass(kind, Exception)]
    errors.remove(rm.DataWarning)
    assert issubclass(rm.DataWarning, UserWarning)
    assert len(errors) > 3 and all(issubclass(kind, rm.Error) for kind in errors)


def test_a_bad_step_is_refused_whole_with_its_path_what_was_expected_and_what_came(new_buffer):
    changes = [
        ({"obs": {"image": np.zeros((3, 2), np.uint8)}}, r"'obs.image'.*uint8\[2, 3\].*\[3, 2\]"),
        ({"obs": {"image": np.zeros(6, np.uint8)}}, r"'obs.image'.*uint8\[2, 3\].*\[6\]"),
        ({"obs": {"image": np.full((2, 3), 300)}}, r"'obs.image'.*uint8.*int64.*300"),
        ({"obs": {"image": [[1, 2, 3], [4]]}}, "'obs.image'"),
        ({"obs": {}}, "'obs.image' is missing"),
        ({"obs": 3}, "'obs'.*nested"),
        ({"obs": (np.zeros((2, 3), np.uint8),)}, "'obs"),
        ({"action": 0.5}, r"'action'.*int64.*0\.5"),
        ({"action": [1]}, "'action'"),
        ({"action": {"a": 1}}, "'action'"),
        ({"action": {}}, "'action'"),
        ({"action": ()}, "'action'"),
        ({"action": None}, "'action' is missing"),
        ({"action": "1"}, "'action'"),
        ({"action": object()}, "'action'"),
        ({"score": np.ma.masked}, "'score'.*mask"),
        ({"note": b"bytes"}, "'note'.*str"),
        ({"note": 5}, "'note'.*str"),
        ({"scor": 1}, "'scor'.*score"),
        ({7: 1}, "'7' is not in the table"),
        ({7.5: 1}, "keys must be text"),
    ]
    buffer = new_buffer(capacity=10, fields={"action": {"stack": 2}})
    buffer.add(GOOD)
    for change, cause in changes:
        with pytest.raises(rm.InvalidInput, match=cause):
            buffer.add(GOOD | {"action": 9} | change)
    buffer.add(GOOD | {"action": 2})
    assert column(buffer, "action") == [[1, 1], [1, 2]]


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("uint8", 300),
        ("uint8", -1),
        ("uint8", np.int8(-1)),
        ("int8", np.uint8(200)),
        ("int32", 0.5),
        ("int32", np.nan),
        ("int32", np.inf),
        ("int32", np.float32(2**31)),
        ("int64", 2**63),
        ("int64", 2.0**63),
        ("int64", ml_dtypes.bfloat16(0.5)),
        ("uint64", -1),
        ("uint64", 2.0**64),
        ("bool", 2),
        ("bool", 0.5),
        ("float16", 1e6),
        ("float16", 100_000),
        ("float32", 1e39),
        ("float32", 1j),
        ("bfloat16", 1e39),
        ("complex64", 1e39j),
    ],
)
def test_a_value_that_would_change_is_refused(dtype, value):
    buffer = rm.Buffer(capacity=10, fields={"x": {"dtype": dtype}})
    for _ in ("as the first step", "and as a later one"):
        with pytest.raises(rm.InvalidInput, match=f"'x'.*{dtype}"):
            buffer.add({"x": value})
        with pytest.raises(rm.InvalidInput, match=f"'x'.*{dtype}"):
            buffer.extend({"x": np.array([value, value])})
        buffer.add({"x": 1})
    assert len(buffer) == 2


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("uint8", 255),
        ("uint8", 3.0),
        ("int8", -128),
        ("int8", True),
        ("int64", np.uint64(2**63 - 1)),
        ("int64", -(2.0**63)),
        ("int64", np.float16(60_000)),
        ("uint64", 2**64 - 1),
        ("bool", 1),
        ("bool", 0.0),
        ("float16", 0.1),
        ("float32", np.float64(0.1)),
        ("float32", 2**24 + 1),
        ("float32", 1e-60),
        ("float32", -np.inf),
        ("float32", np.nan),
        ("float32", True),
        ("complex64", 0.1),
    ],
)
def test_a_value_that_loses_at_most_float_precision_is_cast(dtype, value):
    buffer = rm.Buffer(capacity=10, fields={"x": {"dtype": dtype}})
    buffer.add({"x": value})
    buffer.add({"x": value})
    buffer.extend({"x": [value]})
    assert_same_array(only_batch(buffer)["x"], np.array([value] * 3).astype(dtype))


@pytest.mark.parametrize("values", [[2**53 + 1, 1.0], [np.uint64(2**53 + 1), 1]])
def test_a_list_of_mixed_numbers_is_not_rounded_on_its_way_into_integers(values):
    buffer = rm.Buffer(capacity=10, fields={"x": {"dtype": "int64"}})
    buffer.add({"x": values})
    assert column(buffer, "x") == [[2**53 + 1, 1]]


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ([1, 2], "must be a dict"),
        (None, "must be a dict"),
        ({}, "at least one field"),
        ({"x": None}, "'x'.*optional"),
        ({"x": object()}, "'x'"),
        ({"x": {1, 2}}, "'x'"),
        ({"x": 2**63}, "'x'.*int64"),
        ({"x": 2**200}, "'x'.*64 bits"),
        ({"x": np.datetime64("2020")}, "'x'"),
        ({"x": np.longdouble(1)}, "'x'"),
        ({"x": np.zeros(2, "i4,f4")}, "'x'"),
        ({"x": ["a", b"b"]}, "'x'"),
        ({"x": [[1], [1, 2]]}, "'x'"),
        ({"x": np.zeros((1,) * 17)}, "'x'.*16 axes"),
        ({"x": rm.Ragged([1], [1])}, "'x'.*ragged"),
        ({"reward": {"a": 1}, "terminated": "yes"}, "'terminated'"),
        (nested(33), "32 deep"),
        ({f"f{n}": 0 for n in range(1025)}, "1024 fields"),
    ],
)
def test_a_bad_first_step_decides_nothing(step, cause):
    buffer = rm.Buffer(capacity=10)
    with pytest.raises(rm.InvalidInput, match=cause):
        buffer.add(step)
    buffer.add({"y": 1})
    assert column(buffer, "y") == [1]


def test_the_deepest_and_widest_steps_are_taken(new_buffer):
    buffer = new_buffer(capacity=10)
    buffer.add(nested(32) | {f"f{n}": n for n in range(1023)})
    assert buffer.sample(1)["f1022"] == 1022


def test_a_step_that_contains_itself_is_refused():
    step = {"x": 1}
    step["self"] = step
    loop = []
    loop.append(loop)
    for bad in (step, {"x": loop}):
        with pytest.raises(rm.InvalidInput):
            rm.Buffer(capacity=10).add(bad)


@pytest.mark.parametrize(
    ("fields", "step", "cause"),
    [
        ({"ob": {"stack": 2}}, {"obs": 1}, "'ob'.*obs"),
        ({"x": {"shape": [3]}}, {"x": [1, 2]}, r"'x'.*\[3\]"),
        ({"x": {"ragged": True}}, {"x": 1}, "'x'"),
        ({"x": {"ragged": True}}, {"x": "text"}, "'x'"),
        ({"x": {"stack": 2}}, {"x": "text"}, "'x'.*stack"),
        ({"x": {"optional": True}}, {"y": 1}, "'x'.*dtype"),
        ({"reward": {"dtype": "int32"}}, {"reward": 1}, "'reward'.*float"),
        ({"terminated": {"dtype": "int8"}}, {"terminated": 1}, "'terminated'.*bool"),
        ({"x": {"stack": 2}}, {"x": [1], "next_x": [1, 2]}, "'next_x'"),
    ],
)
def test_a_first_step_must_agree_with_the_declared_fields(fields, step, cause):
    with pytest.raises(rm.InvalidInput, match=cause):
        rm.Buffer(capacity=10, fields=fields).add(step)


def test_steps_of_several_times_or_environments_must_line_up(new_buffer):
    buffer = new_buffer(capacity=10)
    writer = buffer.writer(num_envs=2)
    writer.add({"x": [1, 2], "y": ["a", "b"]})
    calls = [
        (lambda: writer.add({"x": [1, 2, 3], "y": ["a", "b"]}), "'x'"),
        (lambda: writer.add({"x": 1, "y": ["a", "b"]}), "'x'"),
        (lambda: writer.add({"x": [1, 2], "y": "ab"}), "'y'"),
        (lambda: writer.add({"x": [1, 2], "y": ["a", "b"]}, priority=[1, 2, 3]), "priority"),
        (lambda: writer.add({"x": [1, 2], "y": ["a", "b"]}, mask=[0, 2]), "mask"),
        (lambda: writer.extend({"x": [[1, 2]], "y": [["a", "b"]] * 2}), "'y'"),
        (lambda: writer.extend({"x": [[1, 2], [3, 0.5]], "y": [["a", "b"]] * 2}), "'x'"),
        (lambda: writer.end_episode([True]), "mask"),
        (lambda: buffer.extend({"x": 1, "y": "a"}), "time axis"),
        (lambda: buffer.extend({"x": {1}, "y": ["a"]}), "'x'"),
        (lambda: buffer.extend({"x": iter([1]), "y": ["a"]}), "'x'"),
    ]
    for call, cause in calls:
        with pytest.raises(rm.InvalidInput, match=cause):
            call()
    writer.close()
    assert column(buffer, "x") == [1, 2]


def test_the_likeliest_slips_are_told_their_cure():
    buffer = rm.Buffer(capacity=10)
    buffer.add({"x": 1, "tokens": [1, 2]})
    vector_writer = rm.Buffer(capacity=10).writer(num_envs=2)
    slips = [
        (lambda: buffer.extend([{"x": 1}, {"x": 2}]), "call add with each"),
        (lambda: buffer.extend(buffer.sample(1)), r"batch\.data"),
        (lambda: buffer.add({"x": 1, "tokens": [1, 2, 3]}), "ragged: true"),
        (lambda: buffer.add({"x": 0.5, "tokens": [1, 2]}), "declare the field's dtype"),
        (lambda: vector_writer.add({"x": [1, 2], "t": 3}), "'t'.*each environment"),
        (lambda: buffer.sample(1)["y"], "'y'.*'x', 'tokens'"),
    ]
    for slip, cure in slips:
        with pytest.raises(rm.InvalidInput, match=cure):
            slip()


def test_extending_by_no_steps_does_nothing(new_buffer):
    buffer = new_buffer(capacity=10)
    buffer.extend({"x": [], "y": np.zeros(0)})
    buffer.add({"x": 1, "note": "a"})
    buffer.extend({"x": [], "note": []}, [])
    assert column(buffer, "x") == [1]


def test_a_bad_argument_is_named(new_buffer):
    buffer = new_buffer(capacity=10)
    buffer.add({"x": 1})
    calls = [
        (lambda: buffer.sample(0), "batch size"),
        (lambda: buffer.sample(2.5), "batch size"),
        (lambda: buffer.sample(10**12), "batch size"),
        (lambda: buffer.sample(1, beta=-1), "beta"),
        (lambda: buffer.sample(1, beta=np.nan), "beta"),
        (lambda: buffer.sample(1, timeout=-1), "timeout"),
        (lambda: buffer.sample(1, timeout=np.nan), "timeout"),
        (lambda: buffer.sample(1, timeout="soon"), "timeout"),
        (lambda: buffer.batches(1, prefetch=-1), "prefetch"),
        (lambda: next(buffer.batches(1, beta=lambda _: None)), "beta"),
        (lambda: buffer.scan(0), "batch size"),
        (lambda: buffer.writer(num_envs=0), "num_envs"),
        (lambda: buffer.writer(shard=1), "shard"),
        (lambda: buffer.get(["a"]), "ids"),
        (lambda: buffer.delete([0.5]), "ids"),
        (lambda: buffer.fetch("policy", after=3), "after"),
        (lambda: buffer.publish("", 1), "topic"),
        (lambda: buffer.publish("policy", 1, version=1.5), "version"),
        (lambda: buffer.save(None), "path"),
        (lambda: buffer.load(3), "path"),
        (lambda: buffer.load("a\0b"), "path"),
    ]
    for call, cause in calls:
        with pytest.raises(rm.InvalidInput, match=cause):
            call()
    assert column(buffer, "x") == [1]


@pytest.mark.parametrize(
    ("values", "lengths"), [([1, 2], [1]), ([1], [2, -1]), ([1], [1.5]), (1, [1]), ([1], [[1]])]
)
def test_a_ragged_whose_lengths_do_not_fit_is_refused(values, lengths):
    with pytest.raises(rm.InvalidInput, match="lengths"):
        rm.Ragged(values, lengths)


def test_a_closed_buffer_or_writer_says_so(new_buffer):
    buffer = new_buffer(capacity=10)
    writer = buffer.writer()
    buffer.add({"x": 1})
    buffer.close()
    buffer.close()
    writer.close()
    calls = [lambda: writer.add({"x": 1}), lambda: buffer.add({"x": 1}), lambda: buffer.sample(1)]
    for call in [*calls, buffer.writer, buffer.stats, buffer.flush, buffer.clear]:
        with pytest.raises(rm.Closed):
            call()
