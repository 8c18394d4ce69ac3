"""What goes in comes back exactly, nested as it was written."""

import collections
import copy
import enum

import ml_dtypes
import numpy as np
import pytest

import replaymesh as rm
from tests.contract.helpers import assert_same_array, column, only_batch

DTYPES = [
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128", ml_dtypes.bfloat16),
]


def any_bytes(dtype, shape):
    random = np.random.default_rng(0)
    if dtype == "bool":
        return random.random(shape) < 0.5
    count = np.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer(random.bytes(count), dtype).reshape(shape)


@pytest.mark.parametrize("shape", [(), (3,), (0,), (2, 0), (40, 30), (5, 6, 7, 3)], ids=str)
def test_arrays_keep_their_type_and_bytes(new_buffer, shape):
    buffer = new_buffer(capacity=10)
    steps = {np.dtype(dtype).name: any_bytes(dtype, (4, *shape)) for dtype in DTYPES}
    for time in range(2):
        buffer.add({name: values[time] for name, values in steps.items()})
    buffer.extend({name: values[2:] for name, values in steps.items()})
    batch = only_batch(buffer)
    for name, values in steps.items():
        assert_same_array(batch[name], values)


def test_python_numbers_are_float32_and_int64(new_buffer):
    buffer = new_buffer(capacity=10)
    buffer.add({"f": 0.1, "i": 2**53 + 1, "b": True, "floats": [0.5, 1], "wide": np.float64(0.1)})
    batch = only_batch(buffer)
    assert_same_array(batch["f"], np.float32([0.1]))
    assert_same_array(batch["i"], np.int64([2**53 + 1]))
    assert_same_array(batch["b"], [True])
    assert_same_array(batch["floats"], np.float32([[0.5, 1]]))
    assert_same_array(batch["wide"], [0.1])


def test_a_first_reward_of_zero_does_not_make_rewards_integers(new_buffer):
    buffer = new_buffer(capacity=10)
    buffer.add({"reward": 0})
    buffer.add({"reward": 0.5})
    assert_same_array(only_batch(buffer)["reward"], np.float32([0, 0.5]))


def test_the_layout_of_an_array_in_memory_does_not_matter(new_buffer):
    base = np.arange(36, dtype=np.int32).reshape(6, 6)
    unaligned = np.frombuffer(b"\0" + base[:3, :3].tobytes(), np.int32, offset=1).reshape(3, 3)
    values = [
        base[:3, :3].T.astype(">i4"),
        base[::2, ::2],
        base[::-2, ::-2],
        np.asfortranarray(base[3:, 3:]),
        np.broadcast_to(np.int32(7), (3, 3)),
        unaligned,
    ]
    buffer = new_buffer(capacity=10)
    for value in values:
        buffer.add({"x": value})
    assert_same_array(only_batch(buffer)["x"], np.array(values, np.int32))


@pytest.mark.parametrize("size", [1, 200_000])
def test_an_array_may_be_overwritten_right_after_add(new_buffer, size):
    buffer, obs = new_buffer(capacity=10), np.zeros(size, np.uint8)
    with buffer.writer() as writer:
        for value in range(5):
            obs[:] = value
            writer.add({"obs": obs})
            obs[:] = 255
    assert (only_batch(buffer)["obs"] == np.arange(5)[:, None]).all()


@pytest.mark.parametrize("shape", [(3,), (300, 300)], ids=str)
def test_a_batch_is_the_callers_to_keep_and_to_change(new_buffer, shape):
    buffer = new_buffer(capacity=2)
    buffer.add({"obs": np.ones(shape, np.float32)})
    batches = buffer.batches(4)
    changed, kept_view = next(batches), next(batches)["obs"][1:]
    for array in (changed["obs"], changed.ids, changed.weights, changed.probabilities):
        assert type(array) is np.ndarray
        assert array.flags.c_contiguous and array.flags.writeable and array.flags.aligned
    changed["obs"][:] = -1
    assert (buffer.sample(4)["obs"] == 1).all()

    buffer.extend({"obs": np.zeros((2, *shape), np.float32)})
    for _ in range(20):
        next(batches)
    buffer.close()
    assert (changed["obs"] == -1).all() and (kept_view == 1).all()


def test_nested_dicts_and_tuples_keep_their_keys_and_shapes(new_buffer):
    buffer = new_buffer(capacity=10)
    state = {"image": np.ones((1, 4), np.uint8), "pair": (1, {"deep": (0.5,)}), "none": {}}
    buffer.add(
        {
            "state": state,
            "action": {"a": [[2]]},
            "next_state": copy.deepcopy(state),
            "index": 3,
            "no": (),
        }
    )
    batch = buffer.sample(2)
    assert list(batch.data) == ["state", "action", "next_state", "index", "no"]
    for name in ("state", "next_state"):
        assert list(batch[name]) == ["image", "pair", "none"]
        assert batch[name]["image"].shape == (2, 1, 4)
        assert type(batch[name]["pair"]) is tuple
        assert batch[name]["pair"][1]["deep"][0].tolist() == [0.5, 0.5]
    assert (batch["action"]["a"].shape, batch["state"]["none"], batch["no"]) == ((2, 1, 1), {}, ())


def test_fields_chooses_what_comes_back(new_buffer):
    buffer = new_buffer(capacity=10, n_step=1)
    state = {"a": 1, "b": np.ones(500)}
    buffer.add({"state": state, "next_state": copy.deepcopy(state), "index": 3, "reward": 1})
    assert list(buffer.sample(1, fields=["index"]).data) == ["index"]
    chosen = buffer.sample(1, fields=["next_state.b", "discount", "state"]).data
    assert set(chosen) == {"state", "next_state", "discount"}
    assert (list(chosen["state"]), list(chosen["next_state"])) == (["a", "b"], ["b"])
    assert chosen["next_state"]["b"].sum() == 500
    nothing = buffer.sample(3, fields=[])
    assert (nothing.data, len(nothing.ids)) == ({}, 3)
    with pytest.raises(rm.InvalidInput, match=r"'indx'.*index"):
        buffer.sample(1, fields=["indx"])
    with pytest.raises(rm.InvalidInput, match="list"):
        buffer.sample(1, fields="index")


def test_keys_may_be_any_text(new_buffer):
    buffer = new_buffer(capacity=10, fields={"a.b": {"dtype": "int8"}})
    buffer.add({"a.b": 1, "": 2, "温度 {x}\n": 3, "0": {"0": 4}})
    batch = only_batch(buffer)
    assert (batch["a.b"].dtype, batch[""], batch["温度 {x}\n"], batch["0"]["0"]) == (
        "int8",
        2,
        3,
        4,
    )
    assert list(buffer.sample(1, fields=["a.b"]).data) == ["a.b"]


def test_keys_may_come_in_any_order_and_any_mapping(new_buffer):
    class Key(enum.StrEnum):
        A = "a"

    pair = collections.namedtuple("pair", "left right")
    buffer = new_buffer(capacity=10)
    buffer.add({Key.A: 1, "b": pair(2, 3)})
    buffer.add(collections.OrderedDict(b=(5, 6), a=4))
    buffer.add(collections.ChainMap({"a": 7}, {"b": (8, 9)}))
    batch = only_batch(buffer)
    assert np.array([batch["a"], *batch["b"]]).T.tolist() == [[1, 2, 3], [4, 5, 6], [7, 8, 9]]


def test_an_optional_field_is_zeros_where_it_is_absent(new_buffer):
    buffer = new_buffer(capacity=10, fields={"info.key": {"optional": True}})
    for info in ({"info": {"key": [1, 2]}}, {"info": {}}, {}, {"info": {"key": None}}):
        buffer.add({"x": 0} | info)
    assert only_batch(buffer)["info"]["key"].tolist() == [[1, 2], [0, 0], [0, 0], [0, 0]]


def test_the_first_step_may_lack_an_optional_field_whose_type_is_declared(new_buffer):
    fields = {
        "info.key": {"optional": True, "dtype": "int16", "shape": [2]},
        "note": {"optional": True, "dtype": "str"},
        "tokens": {"optional": True, "dtype": "int32", "ragged": True},
    }
    buffer = new_buffer(capacity=10, fields=fields)
    buffer.add({"x": 0, "info": {}})
    buffer.add({"x": 1, "info": {"key": [3, 4]}, "note": "hi", "tokens": [5]})
    batch = only_batch(buffer)
    assert_same_array(batch["info"]["key"], np.int16([[0, 0], [3, 4]]))
    assert (batch["note"].tolist(), batch["tokens"].lengths.tolist()) == (["", "hi"], [0, 1])


def test_ragged_arrays_come_back_exactly(new_buffer):
    buffer = new_buffer(capacity=10, fields={"tokens": {"ragged": True}})
    rows = [np.arange(length, dtype=np.int32) + 1 for length in (0, 15, 300)]
    for row in rows:
        buffer.add({"tokens": row})
    tokens = only_batch(buffer)["tokens"]
    assert isinstance(tokens, rm.Ragged)
    assert tokens.lengths.tolist() == [0, 15, 300]
    assert_same_array(tokens.values, np.concatenate(rows))
    assert_same_array(tokens[-2], rows[1])
    assert_same_array(tokens.padded(), [np.pad(row, (0, 300 - len(row))) for row in rows])


@pytest.mark.parametrize(
    "rows", [slice(1, None), slice(0), [2, 0, 2], np.array([True, False, True])]
)
def test_rows_can_be_chosen_from_a_ragged(rows):
    ragged = rm.Ragged(np.arange(10).reshape(5, 2), [2, 0, 3])
    expected = [ragged[row].tolist() for row in np.arange(3)[rows]]
    assert [row.tolist() for row in ragged[rows]] == expected


def test_a_batch_reads_like_a_dict_of_its_fields():
    buffer = rm.Buffer(capacity=1)
    buffer.add({"x": 1, "y": 2})
    batch = buffer.sample(1)
    assert {**batch} == dict(batch.items()) == dict(zip(batch, batch.values(), strict=True))
    assert (batch.get("x"), batch.get("z", 5), "y" in batch, "z" in batch) == (1, 5, True, False)
    with pytest.raises(KeyError):
        batch["z"]


def test_ragged_arrays_are_stored_without_padding(new_buffer):
    buffer = new_buffer(capacity=100_000, fields={"tokens": {"ragged": True}})
    rows = [np.ones(length, np.int32) for length in (0, 15, 300)] * 1000
    buffer.extend({"tokens": rows})
    assert buffer.stats().bytes < 1.5 * sum(row.nbytes for row in rows)


def test_ragged_steps_may_be_lists_arrays_or_a_ragged(new_buffer):
    buffer = new_buffer(capacity=20, fields={"t": {"ragged": True}})
    buffer.extend({"t": [[], [1, 2]]})
    buffer.extend({"t": np.array([[3], [4]])})
    buffer.extend({"t": rm.Ragged([5, 6, 7], [3, 0])})
    with buffer.writer(num_envs=2) as writer:
        buffer.flush()
        writer.extend({"t": [[[8], []], [np.array([9], np.uint8), [10, 11]]]})
    rows = only_batch(buffer)["t"]
    expected = [[], [1, 2], [3], [4], [5, 6, 7], [], [8], [], [9], [10, 11]]
    assert ([row.tolist() for row in rows], rows.values.dtype) == (expected, np.int64)


def test_an_empty_list_does_not_decide_a_ragged_fields_type(new_buffer):
    buffer = new_buffer(capacity=10, fields={"tokens": {"ragged": True}})
    with pytest.raises(rm.InvalidInput, match=r"'tokens'.*dtype"):
        buffer.add({"tokens": []})
    buffer.add({"tokens": [2**24 + 1]})
    buffer.add({"tokens": []})
    assert only_batch(buffer)["tokens"].values.tolist() == [2**24 + 1]


def test_text_and_bytes_come_back_as_object_arrays(new_buffer):
    texts = ["", "plain", "nul\0", "𝛌\udc80", "x" * 100_000]
    blobs = [b"", b"\0", b"\xff\0\0", b"a", bytes(range(256))]
    buffer = new_buffer(capacity=10)
    buffer.add({"text": texts[0], "blob": blobs[0]})
    buffer.extend({"text": texts[1:], "blob": blobs[1:]})
    buffer.extend({"text": np.array(["from numpy"]), "blob": np.array([b"too"])})
    assert only_batch(buffer)["text"].dtype == only_batch(buffer)["blob"].dtype == object
    assert column(buffer, "text") == [*texts, "from numpy"]
    assert column(buffer, "blob") == [*blobs, b"too"]


def test_bfloat16_takes_part_in_casts_and_returns(new_buffer):
    half = ml_dtypes.bfloat16
    buffer = new_buffer(capacity=10, n_step=2, gamma=0.5)
    buffer.add({"obs": np.float32(1), "next_obs": half(2), "reward": half(1)})
    buffer.add({"obs": half(2), "next_obs": 3, "reward": 0.5})
    buffer.end_episode()
    batch = only_batch(buffer)
    assert_same_array(batch["obs"], np.float32([1, 2]))
    assert_same_array(batch["next_obs"], np.array([3, 3], half))
    assert_same_array(batch["reward"], np.array([1.25, 0.5], half))


@pytest.mark.parametrize("compress", ["auto", True, False])
def test_compression_loses_nothing_and_saves_room(any_buffer, compress):
    random = np.random.default_rng(0)
    frames = np.zeros((300, 84, 84), np.uint8)
    frames[np.arange(300), random.integers(84, size=300)] = 200
    frames[100:103] = random.integers(256, size=(3, 84, 84))
    buffer = any_buffer(capacity=3000, fields={"obs": {"compress": compress}})
    buffer.extend({"obs": frames, "time": np.arange(300)})
    batch = buffer.sample(600)
    assert_same_array(batch["obs"], frames[batch["time"]])
    assert (buffer.stats().bytes < frames.nbytes / 5) == bool(compress)


@pytest.mark.parametrize("lengths", [[2, 1, 1], [2, 1, 3], [6, -1, 0], [5], [2**62, 2**62, 5]])
def test_a_ragged_whose_lengths_were_spoilt_is_refused(new_buffer, lengths):
    buffer = new_buffer(capacity=10, fields={"tokens": {"ragged": True}})
    tokens = rm.Ragged(np.arange(5), [2, 1, 2])
    buffer.extend({"x": np.arange(3), "tokens": tokens})
    tokens = rm.Ragged._unchecked(tokens.values, np.array(lengths))
    with pytest.raises(rm.InvalidInput, match="tokens"):
        buffer.extend({"x": np.arange(3), "tokens": tokens})
    assert len(buffer) == 3


def test_a_list_of_dicts_is_refused_with_its_cure():
    with pytest.raises(rm.InvalidInput, match="declare dtype: json"):
        rm.Buffer(capacity=9).add({"chat": [{"role": "user"}]})


def test_json_does_not_make_an_integer_of_a_time():
    buffer = rm.Buffer(capacity=9, fields={"at": {"dtype": "json"}})
    with pytest.raises(rm.InvalidInput, match="JSON cannot hold"):
        buffer.add({"at": np.datetime64("2020-01-01", "ns")})


def test_a_missing_cell_of_a_table_does_not_become_nan():
    import pyarrow as pa

    buffer = rm.Buffer(capacity=9)
    with pytest.raises(rm.InvalidInput, match=r"'x'.*missing values"):
        buffer.extend({"x": pa.table({"a": [1.0, None], "b": [3.0, 4.0]})})
    buffer.extend({"x": pa.table({"a": [1.0, 2.0], "b": [3.0, 4.0]})})
    assert next(buffer.scan())["x"].tolist() == [[1, 3], [2, 4]]
