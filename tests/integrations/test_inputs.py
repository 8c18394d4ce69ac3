"""Steps, ids, settings and published values in the containers of other libraries."""

import asyncio
import collections
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from omegaconf import OmegaConf
from tensordict import TensorDict, lazy_stack, tensorclass

import replaymesh as rm
from tests.contract.helpers import assert_same_array, column, only_batch, told

pytestmark = pytest.mark.filterwarnings("error::replaymesh.DataWarning")


def test_ids_that_jax_has_cut_down_are_refused(new_buffer):
    buffer = new_buffer(capacity=10)
    buffer.extend({"x": [1, 2]}, [1, 1])
    ids = only_batch(buffer).ids
    cut = jax.jit(lambda ids: ids)(ids)
    calls = (lambda ids: buffer.update_priorities(ids, [5, 5]), buffer.get, buffer.delete)
    for call in calls:
        for form in (cut, np.asarray(cut), jnp.uint32(cut), torch.tensor(ids).int(), list(cut)):
            with pytest.raises(rm.InvalidInput, match="jax_enable_x64"):
                call(form)
    # Made wide again, they are negative or small.
    with pytest.raises(rm.InvalidInput, match=r"negative.*jax\.jit"):
        buffer.update_priorities(np.int64(cut) | -(2**31), np.ones(2))
    with told(r"name no item.*jax\.jit"):
        buffer.update_priorities(np.int64(cut) % 2**31, np.ones(2))
    assert only_batch(buffer).priorities.tolist() == [1, 1]


@pytest.mark.parametrize("form", [torch.tensor, pd.Series, pd.array, pa.array, tuple, list])
def test_ids_and_priorities_in_any_container(new_buffer, form):
    buffer = new_buffer(capacity=10)
    buffer.extend({"x": [1, 2]}, form([1.0, 2.0]))
    ids = form(only_batch(buffer).ids.tolist())
    buffer.update_priorities(ids, form([3.0, 4.0]))
    buffer.flush()
    assert buffer.get(ids).priorities.tolist() == [3, 4]
    assert buffer.delete(ids) == 2


def test_timestamps_in_an_undeclared_field_are_told(new_buffer):
    times = [1798212000.00, 1798212000.02, 1798212000.04]
    buffer = new_buffer(capacity=10)
    with told("'time'.*1798211968.*dtype: float64"):
        for time in times:
            buffer.add({"time": time})
    buffer = new_buffer(capacity=10, fields={"time": {"dtype": "float64"}})
    buffer.extend({"time": times})
    assert column(buffer, "time") == times


async def play(add, number):
    for time in range(3):
        result = add({"obs": 10 * number + time, "terminated": time == 2})
        await (result or asyncio.sleep(0))


def test_asyncio_tasks_that_share_a_stream_are_told(new_buffer):
    async def together(new_add):
        await asyncio.gather(*(play(new_add(), number) for number in range(3)))

    async def in_turn(add):
        for number in range(3):
            await asyncio.create_task(play(add, number))

    def episodes():
        return new_buffer(capacity=10, item="episode")

    for add in (episodes().add, episodes().writer().add):
        with told(r"asyncio tasks.*buffer\.writer\(\)"):
            asyncio.run(together(lambda: add))  # noqa: B023 - called at once

    async def through_a_pool(buffer):
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2, "asyncio"))
        await asyncio.to_thread(buffer.extend, {"obs": [0, 1], "terminated": [False, True]})
        await asyncio.to_thread(buffer.extend, {"obs": [0, 1], "terminated": [False, True]})
        with told("thread pool"):
            for _ in range(3):
                await asyncio.to_thread(buffer.add, {"obs": 0, "terminated": False})

    asyncio.run(through_a_pool(new_buffer(capacity=10, item="sequence", length=2)))

    one, other, plain = episodes(), episodes(), new_buffer(capacity=10)
    writers = [one.writer() for _ in range(3)]
    asyncio.run(together((writer.add for writer in writers).__next__))
    for writer in writers:
        writer.close()
    asyncio.run(in_turn(other.add))
    asyncio.run(together(lambda: plain.add))
    for buffer in (one, other):
        assert sorted(only_batch(buffer).padded()["obs"].tolist()) == [
            [0, 1, 2],
            [10, 11, 12],
            [20, 21, 22],
        ]


def test_a_tuple_from_zip_is_told(new_buffer):
    obs, rewards = zip(*[(np.float32([n, n, n]), 1.0) for n in range(3)], strict=True)
    with told(r"'obs'.*3 nested fields.*zip.*pass a list"):
        new_buffer(capacity=10).extend({"obs": obs, "reward": np.array(rewards)})


Arm = collections.namedtuple("Arm", "joints grip")


@dataclasses.dataclass
class Reading:
    joints: object
    grip: object


@tensorclass
class TensorReading:
    joints: torch.Tensor
    grip: torch.Tensor


@pytest.mark.parametrize(
    "record",
    [Arm, Reading, TensorReading, TensorDict],
)
def test_records_keep_their_names(new_buffer, record):
    buffer = new_buffer(capacity=10, fields={"obs.grip": {"dtype": "uint8"}})
    buffer.add({"obs": record(joints=torch.ones(2), grip=torch.tensor(3))})
    buffer.extend({"obs": record(joints=torch.zeros(1, 2), grip=torch.tensor([4]))})
    assert_same_array(only_batch(buffer)["obs"]["joints"], np.float32([[1, 1], [0, 0]]))
    assert_same_array(next(buffer.scan(fields=["obs.grip"]))["obs"]["grip"], np.uint8([3, 4]))


def test_a_nested_tensordict_with_text_and_integer_keys_beside_it(new_buffer):
    steps = TensorDict({"obs": {"arm": {"x": torch.arange(3)}, "empty": {}}}, [3])
    steps["task"] = "fold"
    buffer = new_buffer(capacity=10)
    buffer.add(steps[0])
    buffer.extend(steps[1:], priorities=torch.ones(2))
    batch = next(buffer.scan(fields=[("obs", "arm"), "task"]))
    assert batch["obs"]["arm"]["x"].tolist() == [0, 1, 2]
    assert batch["task"].tolist() == ["fold"] * 3

    buffer = new_buffer(capacity=10)
    buffer.add({"agents": {0: steps[0]["obs"], 1: steps[1]["obs"]}})
    assert buffer.sample(1, fields=["agents.1"])["agents"][1]["arm"]["x"] == 1


def test_a_batch_of_named_tuples_goes_through_jit():
    buffer = rm.Buffer(capacity=10)
    buffer.add({"obs": Arm(jnp.ones(2), 2.0)})
    obs = jax.jit(lambda obs: obs._replace(grip=obs.grip * 2))(buffer.sample(1)["obs"])
    assert obs.grip.tolist() == [4]


CONFIG = """
steps: 3
replay:
  capacity: 1e3
  n_step: ${steps}
  min_size: null
  roles: {reward: rew, next: "*_next"}
  fields:
    obs: {dtype: uint8, shape: [2, 2], stack: 4}
    cost: {n_step: sum}
"""


def test_an_omegaconf_config_is_a_tables_settings():
    config = OmegaConf.create(CONFIG).replay
    fields = {"obs": rm.Field(dtype=torch.uint8, shape=torch.Size([2, 2]), stack=4)}
    fields["cost"] = rm.Field(n_step="sum")
    roles = {"reward": "rew", "next": "*_next"}
    expected = rm.Table(capacity=1000, n_step=3, roles=roles, fields=fields)
    assert rm.Table(**config) == rm.Buffer(**config).settings == expected
    assert rm.Buffer(config).settings == expected
    config.fields.obs.stack = "???"
    with pytest.raises(rm.InvalidInput, match=r"'obs'.*replay\.fields\.obs\.stack"):
        rm.Buffer(config)
    assert rm.Field(dtype=jnp.bfloat16).dtype == "bfloat16"
    assert rm.Table(capacity=torch.tensor(5), gamma=jnp.float32(0.5), fields=None) == rm.Table(
        capacity=5, gamma=0.5
    )


ROWS = [[1, 2, 3], [], [4]]


def arrow_rows(kind=pa.list_):
    return pa.array(ROWS, kind(pa.int32()))


def torch_rows(layout):
    return torch.nested.nested_tensor(
        [torch.tensor(r, dtype=torch.int32) for r in ROWS], layout=layout
    )


LIST_COLUMNS = {
    "arrow": arrow_rows,
    "arrow-large": lambda: arrow_rows(pa.large_list),
    "arrow-chunks": lambda: pa.chunked_array([arrow_rows()[:1], arrow_rows()[1:]]),
    "pandas": lambda: arrow_rows().to_pandas().set_axis([7, 5, 6]),
    "pandas-arrow": lambda: pd.Series(arrow_rows(), dtype=pd.ArrowDtype(pa.list_(pa.int32()))),
    "polars": lambda: pl.Series(arrow_rows()),
    "jagged": lambda: torch_rows(torch.jagged),
    "nested": lambda: torch_rows(torch.strided),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("kind", LIST_COLUMNS)
def test_list_columns_are_ragged_fields(new_buffer, kind):
    tokens, buffer = LIST_COLUMNS[kind](), new_buffer(capacity=10, fields=None)
    with pytest.raises(rm.InvalidInput, match=r"'tokens'.*ragged: true"):
        buffer.extend({"tokens": tokens})
    buffer = new_buffer(capacity=10, fields={"tokens": {"ragged": True}})
    buffer.extend({"tokens": tokens})
    with buffer.writer(num_envs=3) as writer:
        writer.add({"tokens": tokens})
    stored = only_batch(buffer)["tokens"]
    assert [row.tolist() for row in stored] == ROWS * 2 and stored.values.dtype == np.int32


def arrow_table():
    return pa.table(
        {
            "image": pa.array([[[1, 2], [3, 4]], [[5, 6], [7, 8]]], pa.list_(pa.list_(pa.uint8()))),
            "state": pa.array([[0.5, 1], [2, 3]], pa.list_(pa.float32(), 2)),
            "time": [1798212000.02, 1798212000.04],
            "task": pa.array(["fold", "fold"]).dictionary_encode(),
            "info": [{"lives": 3}, {"lives": 2}],
            "done": [False, True],
        }
    )


TABLES = {
    "table": lambda table: table,
    "batch": lambda table: table.to_batches()[0],
    "polars": pl.DataFrame,
    "frame": lambda table: table.to_pandas(),
}


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_of_steps_keeps_its_types(new_buffer, kind):
    buffer = new_buffer(capacity=10)
    buffer.extend(TABLES[kind](arrow_table()))
    buffer.add({name: arrow_table()[name][0] for name in arrow_table().column_names})
    buffer.add(arrow_table().to_pandas().iloc[1])
    batch = only_batch(buffer)
    assert_same_array(
        batch["image"], np.tile(np.arange(1, 9, dtype=np.uint8).reshape(2, 2, 2), (2, 1, 1))
    )
    assert_same_array(batch["state"], np.float32([[0.5, 1], [2, 3]] * 2))
    assert batch["time"].tolist() == [1798212000.02, 1798212000.04] * 2
    assert (batch["task"].tolist(), batch["info"]["lives"].tolist()) == (["fold"] * 4, [3, 2] * 2)


@pytest.mark.parametrize(
    "gappy",
    [
        pa.array([1.5, None]),
        pl.Series([1.5, None]),
        pa.chunked_array([[1.5], [None]], pa.float32()),
        pd.Series([1.5, None], dtype="Float64"),
    ],
)
def test_a_missing_value_never_becomes_nan(gappy):
    with pytest.raises(rm.InvalidInput, match=r"'x'.*optional: true"):
        rm.Buffer(capacity=10).extend({"x": gappy})
    buffer = rm.Buffer(capacity=10, fields={"x": {"optional": True}})
    buffer.extend({"x": gappy})
    assert column(buffer, "x") == [1.5, 0]


def test_a_null_inside_a_list_is_refused():
    inner = pa.array([[1.5, None]])
    for lists in (inner, pl.Series(inner), pd.Series(inner, dtype=pd.ArrowDtype(inner.type))):
        with pytest.raises(rm.InvalidInput, match="'x'"):
            rm.Buffer(capacity=10).extend({"x": lists})


def test_an_arrow_column_of_tensors_keeps_their_shape():
    frames, buffer = np.arange(8).reshape(2, 2, 2), rm.Buffer(capacity=10)
    buffer.extend(pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(frames)}))
    assert_same_array(only_batch(buffer)["x"], frames)


def test_a_lazy_stack_loses_no_key():
    rows, buffer = [TensorDict(x=0), TensorDict(x=1, y=2)], rm.Buffer(capacity=10)
    with pytest.raises(rm.InvalidInput, match=r"'y'.*optional"):
        buffer.extend(lazy_stack(rows))
    buffer.extend(lazy_stack(rows[1:] * 2))
    assert column(buffer, "y") == [2, 2]


def test_ids_that_have_been_floats_are_told():
    buffer = rm.Buffer(capacity=10)
    buffer.extend({"x": [1, 2]})
    rounded = torch.Tensor(only_batch(buffer).ids).long().numpy()
    with told("rounded to float32"):
        buffer.update_priorities(rounded, np.ones(2))


@pytest.mark.parametrize(
    "value",
    [
        lambda: jax.random.key(0),
        lambda: torch.empty(2, device="meta"),
        lambda: torch.nn.Linear(1, 1),
        lambda: pd.Timestamp(0),
        lambda: pa.array([pd.Timestamp(0)]),
        lambda: pd.NA,
        lambda: (n for n in range(2)),
        lambda: gym.spaces.Discrete(2),
    ],
)
def test_what_cannot_be_stored_is_refused_with_its_path(value):
    filled = rm.Buffer(capacity=10)
    filled.add({"x": [1.0, 2.0]})
    for buffer in (rm.Buffer(capacity=10), filled):
        for call in (buffer.add, buffer.extend, lambda step, b=buffer: b.publish("topic", step)):
            with pytest.raises(rm.InvalidInput, match="'x"):
                call({"x": value()})
    assert len(filled) == 1


def test_float8_is_for_topics_and_is_refused_in_steps():
    filled = rm.Buffer(capacity=10)
    filled.add({"x": [1.0, 2.0]})
    for buffer in (rm.Buffer(capacity=10), filled):
        for call in (buffer.add, buffer.extend):
            with pytest.raises(rm.InvalidInput, match="'x"):
                call({"x": torch.zeros(2, dtype=torch.float8_e4m3fn)})
    assert len(filled) == 1


def test_an_hdf5_file_is_a_table_of_steps(tmp_path):
    buffer = rm.Buffer(capacity=10)
    with h5py.File(tmp_path / "steps.hdf5", "w") as file:
        file["infos/qpos"], file["task"] = np.eye(2), ["fold", "wipe"]
        buffer.extend(file)
    assert_same_array(only_batch(buffer)["infos"]["qpos"], np.eye(2))
    assert column(buffer, "task") == [b"fold", b"wipe"]


def test_a_ragged_takes_tensors_and_explains_rows():
    ragged = rm.Ragged(torch.ones(3, requires_grad=True), torch.tensor([1, 2]))
    assert ragged[1].tolist() == [1, 1]
    with pytest.raises(rm.InvalidInput, match="end to end"):
        rm.Ragged([[1], [2, 3]], [1, 2])


def test_a_step_written_inside_jit_is_refused():
    buffer = rm.Buffer(capacity=10)
    with pytest.raises(rm.InvalidInput, match=r"'x'.*[Tt]race"):
        jax.jit(lambda x: buffer.add({"x": x}))(1.0)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_published_values_in_any_container(new_buffer, topic):
    buffer, config = new_buffer(capacity=10), OmegaConf.create({"layers": ["a", {"n": 2}]})
    value = {
        "weights": TensorDict({"layer": {"w": torch.ones(2, 3)}}, [2]),
        "state": Arm(jnp.zeros(1), Reading(1, torch.eye(2))),
        "config": config,
        "rows": torch_rows(torch.jagged),
        "table": arrow_table().select(["task", "time"]),
    }
    buffer.publish(topic, value)
    got = buffer.fetch(topic).value
    assert_same_array(got["weights"]["layer"]["w"], np.ones((2, 3), np.float32))
    assert_same_array(got["state"].grip["grip"], np.eye(2, dtype=np.float32))
    assert got["config"] == {"layers": ["a", {"n": 2}]}
    assert [row.tolist() for row in got["rows"]] == ROWS
    assert list(got["table"]["task"]) == ["fold", "fold"]


def test_a_time_limit_key_that_the_first_step_lacks_is_stored(new_buffer):
    name = "info.TimeLimit.truncated"
    buffer = new_buffer(capacity=10, fields={name: {"dtype": "bool", "optional": True}})
    buffer.add({"obs": 0, "info": {}})
    buffer.add({"obs": 1, "info": {"TimeLimit.truncated": True}})
    buffer.add({"obs": 2, "info": {"TimeLimit": {"truncated": True}}})
    assert only_batch(buffer)["info"]["TimeLimit.truncated"].tolist() == [False, True, True]


def test_the_cures_for_a_late_info_key_and_for_a_vector_step_work(new_buffer):
    buffer = new_buffer(capacity=10)
    steps = [{"obs": 0, "info": {}}, {"obs": 1, "info": {"episode": {"r": 2.0}}}]
    buffer.add(steps[0])
    cure = r"fields: \{info.episode.r: \{optional: true, dtype: float32, shape: \[\]\}\}"
    with pytest.raises(rm.InvalidInput, match=cure):
        buffer.add(steps[1])
    buffer = new_buffer(
        capacity=10, fields={"info.episode.r": {"optional": True, "dtype": "float32"}}
    )
    for step in steps:
        buffer.add(step)
    assert only_batch(buffer)["info"]["episode"]["r"].tolist() == [0, 2]

    envs, buffer = gym.make_vec("CartPole-v1", 4), new_buffer(capacity=10)
    envs.reset(seed=0)
    obs, reward, terminated, _, _ = envs.step(envs.action_space.sample())
    step = {"obs": obs, "reward": reward, "terminated": terminated}
    for _ in ("as the first step", "and as a later one"):
        with pytest.raises(rm.InvalidInput, match=r"num_envs=4"):
            buffer.add(step)
        buffer.add({name: value[0] for name, value in step.items()})
