"""Python's own containers, in steps, settings and published values."""

import argparse
import collections
import dataclasses
import enum
import pickle
import types

import numpy as np
import pytest

import replaymesh as rm
from tests.contract.helpers import assert_same_array, column, only_batch, told

pytestmark = pytest.mark.filterwarnings("error::replaymesh.DataWarning")

Pair = collections.namedtuple("Pair", "x y")
Swapped = collections.namedtuple("Swapped", "y x")


@dataclasses.dataclass
class Record:
    x: object
    y: object


def ducked(**parts):
    """No Mapping, as Tianshou's Batch and ml_collections' ConfigDict are none."""
    methods = {
        "__getattr__": lambda _, name: getattr(parts, name),
        "__getitem__": lambda _, key: parts[key],
        "__array__": lambda *_, **__: np.array(None),
    }
    return type("Ducked", (), methods)()


RECORDS = [
    dict,
    Pair,
    Swapped,
    Record,
    ducked,
    types.SimpleNamespace,
    argparse.Namespace,
    lambda **parts: types.MappingProxyType(parts),
    lambda **parts: collections.ChainMap(parts),
]


@pytest.mark.parametrize("first", RECORDS)
def test_any_record_may_hold_a_step_or_a_part_of_one(first):
    buffer = rm.Buffer(capacity=100, fields={"y.x": {"dtype": "int8"}})
    for make in [first, *RECORDS]:
        buffer.add(make(x=1, y=make(x=2, y=3.0)))
        buffer.add({"x": 1, "y": make(x=2, y=3.0)})
        buffer.extend(make(x=[1], y=make(x=[2], y=[3.0])))
        buffer.extend({"x": [1], "y": [make(x=2, y=3.0)]})
    batch = only_batch(buffer)
    assert_same_array(batch["x"], np.full(40, 1))
    assert_same_array(batch["y"]["x"], np.full(40, 2, np.int8))
    assert_same_array(batch["y"]["y"], np.full(40, 3, np.float32))
    assert buffer.sample(1, fields=["y.y"])["y"]["y"] == 3


def test_a_named_tuple_comes_back_as_one_and_is_still_a_tuple(new_buffer):
    buffer = new_buffer(capacity=10, item="episode", roles={"terminated": "flags.y"})
    buffer.add({"obs": Pair(1, 2), "flags": Pair(0, False)})
    buffer.add({"obs": (3, 4), "flags": [0, True]})
    for batch in (only_batch(buffer), pickle.loads(pickle.dumps(only_batch(buffer)))):
        x, y = batch["obs"]
        assert x is batch["obs"].x is batch["obs"][0] and y.tolist() == [2, 4]
        assert batch.padded()["obs"].x.tolist() == [[1, 3]]
    for name in ("obs.y", "obs.1"):
        assert buffer.sample(1, fields=[name])["obs"]._fields == ("y",)


def test_integer_keys_come_back(new_buffer):
    buffer = new_buffer(capacity=10, fields={"obs.1": {"dtype": "int8"}, 5: {"dtype": "uint8"}})
    buffer.add({"obs": {0: 1, 1: 2, "all": 3}, 5: 4})
    buffer.add({"obs": {np.int64(1): 6, np.int64(0): 5, "all": 7}, 5: 8})
    batch = only_batch(buffer)
    assert list(batch["obs"]) == [0, 1, "all"] and "5" in repr(batch)
    assert_same_array(batch["obs"][1], np.int8([2, 6]))
    assert_same_array(batch[5], np.uint8([4, 8]))
    some = buffer.sample(1, fields=["obs.0", 5])
    assert (list(some), list(some["obs"])) == (["obs", 5], [0])
    with pytest.raises(rm.InvalidInput, match="both the keys 5 and '5'"):
        buffer.add({"obs": {0: 1, 1: 2, "all": 3}, 5: 4, "5": 4})


def objects(rows):
    return np.fromiter(rows, object, len(rows))


@pytest.mark.parametrize("listed", [list, collections.deque, collections.UserList, objects])
def test_any_sequence_may_hold_a_fields_steps(listed):
    buffer = rm.Buffer(capacity=10, fields={"tokens": {"ragged": True}})
    steps = {"x": [np.float64([1, 2]), np.float64([3, 4])], "n": [1, 2], "note": ["a", "bc"]}
    steps |= {"tokens": [listed([]), listed([5, 6])], "info": [{"a": 1}, {"a": 2}]}
    buffer.extend({name: listed(rows) for name, rows in steps.items()}, listed([1, 2]))
    buffer.extend({name: tuple(rows) for name, rows in steps.items()} | {"info": {"a": range(2)}})
    batch = only_batch(buffer)
    assert_same_array(batch["x"], np.float64([[1, 2], [3, 4]] * 2))
    assert (batch["note"].tolist(), batch["info"]["a"].tolist()) == (["a", "bc"] * 2, [1, 2, 0, 1])
    assert [row.tolist() for row in batch["tokens"]] == [[], [5, 6]] * 2
    assert buffer.delete(listed(batch.ids[:2].tolist())) == 2


def test_ids_may_be_a_dicts_keys_or_for_delete_a_set():
    buffer = rm.Buffer(capacity=10)
    buffer.extend({"x": [1, 2]})
    errors = dict(zip(only_batch(buffer).ids.tolist(), [3, 4], strict=True))
    buffer.update_priorities(errors.keys(), errors.values())
    with pytest.raises(rm.InvalidInput, match="pass a list"):
        buffer.update_priorities(set(errors), [5, 6])
    assert only_batch(buffer).priorities.tolist() == [3, 4]
    assert buffer.delete(set(errors)) == 2


def test_a_masked_row_in_a_list_is_refused():
    with pytest.raises(rm.InvalidInput, match=r"'x'.*masked"):
        rm.Buffer(capacity=10).extend({"x": [np.ma.masked_array([1, 2], [False, True])]})


def test_a_structured_array_is_a_table_of_steps():
    steps, buffer = (
        np.array([(1, [2, 3]), (4, [5, 6])], [("a", "i1"), ("b", "f8", 2)]),
        rm.Buffer(capacity=9),
    )
    buffer.extend(steps)
    buffer.add(steps[0])
    assert_same_array(only_batch(buffer)["b"], steps["b"][[0, 1, 0]])


def test_none_for_an_optional_value_stores_zeros(new_buffer):
    optional = {"optional": True}
    fields = {"x": optional, "note": optional, "info": optional, "row": optional | {"ragged": True}}
    buffer = new_buffer(capacity=10, fields=fields)
    first = {"x": [None, np.int8([1, 2])], "note": [None, "a"], "row": [None, [1.5]]}
    buffer.extend(first | {"info": [{}, {"lives": 3}], "n": [0, 1]})
    buffer.add({"x": None, "note": None, "row": None, "info": None, "n": 2})
    with buffer.writer(num_envs=2) as writer:
        writer.extend({"x": [[[3, 4], None]], "info": [[None, {"lives": 1}]], "n": [[3, 4]]})
    batch = only_batch(buffer)
    assert_same_array(batch["x"], np.int8([[0, 0], [1, 2], [0, 0], [3, 4], [0, 0]]))
    assert batch["note"].tolist() == ["", "a", "", "", ""]
    assert batch["row"].lengths.tolist() == [0, 1, 0, 0, 0]
    assert batch["info"]["lives"].tolist() == [0, 3, 0, 0, 1]
    with pytest.raises(rm.InvalidInput, match=r"'n'.*optional: true"):
        buffer.extend({"n": [1, None]})
    with pytest.raises(rm.InvalidInput, match=r"'n'.*optional: true"):
        rm.Buffer(capacity=10).extend({"n": [1, None]})


def test_an_absent_key_with_a_dot_comes_back_like_its_siblings():
    fields = {"observation.images.wrist": {"dtype": "uint8", "optional": True}}
    buffer = rm.Buffer(capacity=10, fields=fields)
    buffer.add({"observation.images.top": 1})
    buffer.add({"observation.images.top": 2, "observation.images.wrist": 3})
    assert column(buffer, "observation.images.wrist") == [0, 3]


GOOD = {
    "x": np.zeros((3, 2)),
    "listed": [1, 2, 3],
    "note": ["a", "b", "c"],
    "row": [[1], [], [1, 2]],
    "packed": rm.Ragged([1, 2], [1, 0, 1]),
    "nested": [{"a": 1}, {"a": 2}, {"a": 3}],
}


@pytest.mark.parametrize("is_first", [True, False], ids=["first-call", "later-call"])
@pytest.mark.parametrize("name", GOOD)
def test_fields_that_disagree_in_length_are_refused_whole(name, is_first):
    def with_length(value, count):
        rows = [n % 3 for n in range(count)]
        return (
            value[rows] if isinstance(value, np.ndarray | rm.Ragged) else [value[n] for n in rows]
        )

    ragged = {"ragged": True}
    buffer = rm.Buffer(capacity=99, fields={"row": ragged, "packed": ragged})
    if not is_first:
        buffer.extend(GOOD)
    others = {key: value for key, value in GOOD.items() if key != name}
    for count in (0, 1, 2, 4, 6):
        odd = {name: with_length(GOOD[name], count)}
        for steps in (odd | others, others | odd):
            for call in (buffer.extend, buffer.writer(num_envs=3).add):
                with pytest.raises(rm.InvalidInput):
                    call(steps)
    assert len(buffer) == 3 * (not is_first)


def test_priorities_of_another_shape_than_their_ids_are_refused():
    buffer = rm.Buffer(capacity=10)
    buffer.extend({"x": np.arange(6)})
    ids, priorities = only_batch(buffer).ids.reshape(2, 3), np.arange(6.0).reshape(2, 3)
    with pytest.raises(rm.InvalidInput, match=r"\[2, 3\].*\[3, 2\]"):
        buffer.update_priorities(ids, priorities.T)
    buffer.update_priorities(ids, priorities[..., None])
    assert only_batch(buffer).priorities.tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("count", [2, 3, 2000])
def test_tuples_from_zip_are_never_misread_in_silence(count):
    rows, rewards = zip(*[(np.float32([n, n, n]), 1.0) for n in range(count)], strict=True)
    for steps in ({"obs": rows, "r": rewards}, {"obs": rows, "r": list(rewards)}, {"obs": rows}):
        buffer = rm.Buffer(capacity=5000)
        with pytest.raises((rm.InvalidInput, rm.DataWarning), match=r"'obs'.*zip.*a list"):
            buffer.extend(steps)
        # Once the table has its fields, a tuple can mean only one thing.
        buffer.extend({name: list(values) for name, values in steps.items()})
        buffer.extend(steps)
        assert_same_array(next(buffer.scan(5000))["obs"], np.stack(rows * 2))


def test_a_tuple_of_rows_of_different_types_is_told():
    with told("zip"):
        rm.Buffer(capacity=10).extend({"obs": ([0, 0], np.ones(2)), "n": [0, 1]})


def test_a_dataclass_that_is_a_sequence_is_one_field():
    class Point(Record):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return (self.x, self.y)[index]

    buffer = rm.Buffer(capacity=10)
    buffer.add({"at": Point(1, 2)})
    assert column(buffer, "at") == [[1, 2]]


def test_a_tuple_that_is_meant_as_fields_is_stored_so():
    pair = (np.int8([1, 2]), np.int8([3, 4]))
    for fields, obs in (({"obs.0": {}}, pair), ({}, Pair(*pair)), ({}, (pair[0], np.ones((2, 3))))):
        buffer = rm.Buffer(capacity=10, fields=fields)
        buffer.extend({"obs": obs, "n": [0, 1]})
        assert only_batch(buffer)["obs"][0].tolist() == [1, 2]


TIME = 1798212000.02


@pytest.mark.parametrize("later", [TIME, np.float64(TIME), np.array(TIME), 2**24 + 1, 500000.015])
def test_a_number_that_float32_changes_by_much_is_told_once(later):
    for write in (lambda b, x: b.add({"t": x}), lambda b, x: b.extend({"t": [x]})):
        buffer = rm.Buffer(capacity=10)
        for harmless in (0.1, 12345.678, 1e9, -1e20, -np.inf, np.nan, 300000.501):
            write(buffer, harmless)
        with told("'t'.*dtype: float64"):
            write(buffer, later)
            write(buffer, later)
        assert len(buffer) == 9
    rm.Buffer(capacity=10, fields={"t": {"dtype": "float32"}}).add({"t": later})
    rm.Buffer(capacity=10).add({"reward": later})
    with told("'t'"):
        rm.Buffer(capacity=10, fields={"t": {"ragged": True}}).extend({"t": [[0.5], [later]]})


class Sampler(enum.Enum):
    UNIFORM = "uniform"


@pytest.mark.parametrize("mapping", [dict, ducked, types.SimpleNamespace])
def test_settings_in_any_container_give_the_same_table(mapping):
    obs = mapping(shape=np.array([2, 3]), optional=np.True_, compress=np.False_, stack=None)
    given = mapping(
        capacity=np.array(10),
        sampler=Sampler.UNIFORM,
        nStep=np.int8(2),
        min_size=None,
        fields=mapping(obs=obs, action=None),
        roles=mapping(reward=("next", "reward"), value=None),
    )
    fields = {"obs": rm.Field(shape=(2, 3), optional=True, compress=False), "action": rm.Field()}
    assert rm.Buffer(given, alpha=1).settings == rm.Table(
        capacity=10,
        sampler="uniform",
        n_step=2,
        alpha=1,
        fields=fields,
        roles={"reward": "next.reward"},
    )


def test_none_does_not_reset_a_live_setting():
    buffer = rm.Buffer(capacity=10, alpha=1, samples_per_insert=2)
    for name in ("alpha", "capacity"):
        with pytest.raises(rm.InvalidInput, match=f"{name} cannot be unset"):
            buffer.configure(**{name: None})
    buffer.configure(samples_per_insert=None)
    assert buffer.settings == rm.Table(capacity=10, alpha=1)


def test_a_published_value_keeps_its_names(new_buffer, topic):
    buffer = new_buffer(capacity=10)
    state = ((), Pair(Swapped(1, (2,)), objects([Pair(3, 4)])), Record(5, collections.deque(["a"])))
    buffer.publish(topic, {np.int64(7): state}, version=np.array(3))
    message = buffer.fetch(topic)
    empty, pair, record = message.value[7]
    assert (message.version, empty, record) == (3, (), {"x": 5, "y": ["a"]})
    assert (pair.x.y, pair.x.x, pair.y[0].y) == (1, (2,), 4)
    assert type(pair.x.x) is tuple and type(pair).__name__ == "Pair"
