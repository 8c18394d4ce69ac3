"""`buffer.update`, which overwrites mutable fields."""

import threading

import numpy as np
import pytest

import replaymesh as rm
from tests.contract.helpers import assert_same_array, column, ids_by, in_thread, only_batch

MUTABLE = {"state": {"mutable": True}}


def write(buffer, *lengths, width=2, **others):
    """Episodes whose steps have the numbers x = 0, 1, ..., and a state of zeros."""
    x = np.arange(sum(lengths))
    steps = {"x": x, "state": np.zeros((len(x), width), np.float32), "reward": np.float32(x)}
    buffer.extend(steps | {"terminated": np.isin(x + 1, np.cumsum(lengths))} | others)
    buffer.flush()


def states(values, width=2):
    return np.float32(values)[..., None].repeat(width, -1)


def written_states(buffer):
    """By x."""
    return {
        x: state[0]
        for batch in buffer.steps()
        for x, state in zip(batch["x"].tolist(), batch["state"].tolist(), strict=True)
    }


@pytest.mark.parametrize("width", [2, 100, 20_000])
def test_an_update_changes_its_steps_and_nothing_else(any_buffer, width):
    buffer = any_buffer(capacity=100, fields=MUTABLE)
    write(buffer, 6, width=width)
    ids = ids_by(buffer)
    earlier = buffer.get([ids[4]])
    assert buffer.update([ids[4], ids[1]], {"state": states([40, 10], width)}) == 2
    batch = buffer.get([ids[x] for x in range(6)])
    assert_same_array(batch["state"], states([0, 10, 0, 0, 40, 0], width))
    assert batch["reward"].tolist() == batch["x"].tolist() == list(range(6))
    assert not earlier["state"].any()


def test_items_that_have_left_are_not_counted_and_the_last_of_a_repeated_id_stands(any_buffer):
    buffer = any_buffer(capacity=100, fields=MUTABLE)
    write(buffer, 3)
    ids = ids_by(buffer)
    buffer.delete([ids[1]])
    assert buffer.update([ids[0], ids[1], ids[0]], {"state": states([1, 2, 3])}) == 2
    assert written_states(buffer) == {0: 3, 2: 0}
    assert buffer.update([], {"state": states([])}) == 0


def test_sequences_that_share_a_step_show_its_update(new_buffer):
    buffer = new_buffer(capacity=100, item="sequence", length=3, boundary="drop", fields=MUTABLE)
    write(buffer, 6)
    ids = only_batch(buffer).ids
    assert buffer.update(ids[1:2], {"state": states([[7, 8]])}, start=1) == 1
    shown = only_batch(buffer)["state"][..., 0]
    assert shown.tolist() == [[0, 0, 7], [0, 7, 8], [7, 8, 0], [8, 0, 0]]


def test_a_sequence_that_is_written_later_shows_an_earlier_update(new_buffer):
    buffer = new_buffer(capacity=100, item="sequence", length=3, fields=MUTABLE)
    buffer.extend({"x": np.arange(3), "state": states([0, 0, 0])})
    buffer.update(only_batch(buffer).ids, {"state": states([[1, 2, 3]])})
    buffer.add({"x": 3, "state": states(4)})
    assert only_batch(buffer)["state"][..., 0].tolist() == [[1, 2, 3], [2, 3, 4]]


def test_values_for_padding_go_nowhere(any_buffer):
    buffer = any_buffer(capacity=100, item="sequence", length=3, stride=3, fields=MUTABLE)
    write(buffer, 4, 3)
    (id,) = [id for x, id in first_steps(buffer).items() if x == 3]
    assert buffer.update([id], {"state": states([[1, 2, 3]])}) == 1
    assert written_states(buffer) == {0: 0, 1: 0, 2: 0, 3: 1, 4: 0, 5: 0, 6: 0}
    assert buffer.get([id])["state"][0, :, 0].tolist() == [1, 0, 0]


def first_steps(buffer):
    return {x[0]: id for x, id in zip(column(buffer, "x"), all_ids(buffer), strict=True)}


def all_ids(buffer):
    return [id for batch in buffer.scan() for id in batch.ids.tolist()]


def test_a_field_at_first_takes_one_value_or_those_of_the_steps_behind_it(new_buffer):
    fields = {"state": {"mutable": True, "at": "first"}}
    buffer = new_buffer(capacity=100, item="sequence", length=3, boundary="drop", fields=fields)
    write(buffer, 5)
    ids = only_batch(buffer).ids
    buffer.update(ids[:1], {"state": states([9])})
    buffer.update(ids[:1], {"state": states([[1, 2]])}, start=1)
    assert_same_array(only_batch(buffer)["state"], states([9, 1, 2]))


@pytest.mark.parametrize("form", ["flat", "ragged", "list"])
def test_episodes_take_their_steps_as_a_batch_has_them(any_buffer, form):
    buffer = any_buffer(capacity=100, item="episode", fields=MUTABLE)
    write(buffer, 3, 1, 4)
    batch = buffer.get(all_ids(buffer))
    flat = states(batch["x"] + 100)
    values = {
        "flat": flat,
        "ragged": rm.Ragged(flat, batch.lengths),
        "list": np.split(flat, np.cumsum(batch.lengths)[:-1]),
    }
    assert buffer.update(batch.ids, {"state": values[form]}) == 3
    assert written_states(buffer) == {x: x + 100 for x in range(8)}


def test_steps_end_to_end_are_refused_if_an_episode_of_unknown_length_has_left(any_buffer):
    buffer = any_buffer(capacity=100, item="episode", fields=MUTABLE)
    write(buffer, 3, 2)
    ids = all_ids(buffer)
    buffer.delete(ids[:1])
    with pytest.raises(rm.InvalidInput, match=r"position 0 has left.*rm\.Ragged"):
        buffer.update(ids, {"state": states(np.ones(5))})
    assert not any(written_states(buffer).values())


def test_the_episodes_of_a_drawn_batch_can_be_updated_after_one_has_left(any_buffer):
    buffer = any_buffer(capacity=100, item="episode", sampler="fifo", fields=MUTABLE)
    write(buffer, 3, 2)
    batch = buffer.sample(2)
    buffer.delete(batch.ids[:1])
    assert buffer.update(batch.ids, {"state": states(batch["x"] + 100)}) == 1
    assert written_states(buffer) == {x: x + 100 for x in batch["x"][batch.lengths[0] :]}


def test_with_n_step_an_update_goes_to_the_step_that_the_batch_shows(new_buffer):
    fields = MUTABLE | {"legal": {"mutable": True, "n_step": "last"}, "obs": {"stack": 2}}
    buffer = new_buffer(capacity=100, n_step=3, gamma=1, fields=fields)
    write(buffer, 5, legal=np.zeros(5), obs=np.arange(5), next_obs=np.arange(1, 6))
    before = only_batch(buffer)
    buffer.update(before.ids[:1], {"state": states([5]), "legal": [6.0]})
    after = only_batch(buffer)
    assert after["state"][:, 0].tolist() == [5, 0, 0, 0, 0]
    assert after["legal"].tolist() == [6, 0, 0, 0, 0]
    assert next(buffer.steps())["legal"].tolist() == [0, 0, 6, 0, 0]
    for name in ("obs", "next_obs", "reward", "discount"):
        assert_same_array(after[name], before[name])


def test_returns_follow_an_updated_reward_or_value(new_buffer):
    fields = {"value": {"mutable": True}, "reward": {"mutable": True}}
    buffer = new_buffer(capacity=9, item="episode", td_lambda=0, gamma=1, fields=fields)
    buffer.extend({"reward": [1.0, 1], "value": [0.0, 0], "terminated": [False, True]})
    buffer.update(only_batch(buffer).ids, {"value": [[0.0, 5]], "reward": [[2.0, 3]]})
    assert only_batch(buffer)["lambda_return"].tolist() == [7, 3]


def test_nested_fields_are_updated_by_nesting_or_by_their_parent(any_buffer):
    buffer = any_buffer(capacity=9, fields={"dyn": {"mutable": True}})
    buffer.add({"dyn": {"deter": np.float32(0), "stoch": np.zeros(2, np.float16)}})
    ids = only_batch(buffer).ids
    buffer.update(ids, {"dyn": {"stoch": [[1.5, 2.5]]}})
    dyn = only_batch(buffer)["dyn"]
    assert_same_array(dyn["stoch"], np.float16([[1.5, 2.5]]))
    assert dyn["deter"].tolist() == [0]


def test_fields_beside_spilled_ones_are_updated(buffer_on):
    settings = {"item": "sequence", "length": 2, "stride": 2, "spill": True, "fields": MUTABLE}
    buffer = buffer_on(2, capacity=100, **settings)
    frames = np.random.default_rng(0).integers(256, size=(8, 5000), dtype=np.uint8)
    write(buffer, 8, width=2000, frame=frames)
    batch = buffer.get(all_ids(buffer))
    assert buffer.update(batch.ids, {"state": states(batch["x"], 2000)}) == 4
    batch = buffer.sample(8)
    assert_same_array(batch["state"], states(batch["x"], 2000))
    assert_same_array(batch["frame"], frames[batch["x"]])


def test_an_update_may_be_larger_than_a_message():
    table = rm.Table(capacity=1000, fields=MUTABLE)
    with rm.serve([table], memory="192Mi") as server, server.connect() as buffer:
        write(buffer, 400, width=25_000)
        ids = ids_by(buffer)
        assert buffer._session.max_message_bytes < 400 * 100_000
        assert buffer.update(list(ids.values()), {"state": states(list(ids), 25_000)}) == 400
        assert written_states(buffer) == {x: x for x in range(400)}


@pytest.mark.parametrize(
    ("values", "start", "cause"),
    [
        ({"x": np.ones((2, 3), int)}, 0, "field 'x': it is not mutable"),
        ({"other": np.ones((2, 3))}, 0, "'other'"),
        ({}, 0, "at least one field"),
        ({"tag": np.ones((2, 3, 1), int)}, 0, r"'tag': expected int64\[2, steps\], got"),
        ({"tag": np.ones((3, 2), int)}, 0, r"'tag': expected int64\[2, steps\], got"),
        ({"tag": np.ones(2, int)}, 0, r"'tag': expected int64\[2, steps\], got"),
        ({"tag": np.full((2, 3), 0.5)}, 0, "'tag'"),
        ({"tag": np.ones((2, 4), int)}, 0, "steps 0 to 3 go beyond the items"),
        ({"tag": np.ones((2, 2), int)}, 2, "steps 2 to 3 go beyond the items"),
        ({"tag": np.ones((2, 1), int)}, -1, "start"),
    ],
)
def test_a_refused_update_changes_nothing(any_buffer, values, start, cause):
    fields = MUTABLE | {"tag": {"mutable": True}}
    buffer = any_buffer(capacity=100, item="sequence", length=3, stride=3, fields=fields)
    write(buffer, 6, tag=np.zeros(6, int))
    good = {"state": states(np.ones((2, 1)))} if values else {}
    with pytest.raises(rm.InvalidInput, match=cause):
        buffer.update(all_ids(buffer), good | values, start)
    assert not np.any(column(buffer, "state")) and not np.any(column(buffer, "tag"))


def test_steps_beyond_one_episode_refuse_the_whole_call(any_buffer):
    buffer = any_buffer(capacity=100, item="episode", fields=MUTABLE)
    write(buffer, 3, 2, 3)
    with pytest.raises(rm.InvalidInput, match=r"beyond the episode at position \d, which has 2"):
        buffer.update(all_ids(buffer), {"state": states(np.ones((3, 3)))})
    assert not any(written_states(buffer).values())


@pytest.mark.parametrize(
    "field",
    [{"stack": 2}, {"ragged": True}, {"dtype": "str"}, {"compress": True}, {"compress": "jpeg"}],
)
def test_a_field_that_cannot_be_overwritten_in_place_is_refused_when_declared(field):
    with pytest.raises(rm.InvalidInput, match="mutable"):
        rm.Table(capacity=9, fields={"state": field | {"mutable": True}})


@pytest.mark.parametrize("name", ["policy_version", "terminated", "reward"])
def test_a_field_that_cannot_be_mutable_for_its_role_is_refused_when_declared(name):
    with pytest.raises(rm.InvalidInput, match=f"'{name}' cannot be mutable"):
        rm.Table(capacity=9, n_step=2, fields={name: {"mutable": True}})


def test_a_field_that_cannot_be_mutable_for_its_type_refuses_the_first_step():
    buffer = rm.Buffer(capacity=9, fields={"note": {"mutable": True}})
    with pytest.raises(rm.InvalidInput, match="'note' cannot be mutable"):
        buffer.add({"note": "text"})


def test_no_reader_sees_half_an_update(new_buffer):
    fields = MUTABLE | {"tag": {"mutable": True}}
    buffer = new_buffer(capacity=9, item="sequence", length=8, stride=8, fields=fields)
    write(buffer, 16, width=30_000, tag=np.zeros(16, np.float32))
    ids, is_over = all_ids(buffer), threading.Event()

    def update():
        version = 0
        while not is_over.is_set():
            tag = np.full((2, 8), version := version + 1, np.float32)
            buffer.update(ids, {"state": states(tag, 30_000), "tag": tag})

    updater, seen = in_thread(update), set()
    try:
        while len(seen) < 30 and not updater.done():
            batch = buffer.sample(2)
            versions = batch["tag"][:, :1]
            assert (batch["tag"] == versions).all()
            assert (batch["state"] == versions[..., None]).all()
            seen.update(versions.ravel().tolist())
    finally:
        is_over.set()
    updater.result()


def test_an_archive_has_the_updates_and_they_can_go_on(any_buffer, tmp_path):
    settings = {"capacity": 100, "item": "sequence", "length": 3, "fields": MUTABLE}
    buffer, copy = any_buffer(**settings), any_buffer(**settings)
    write(buffer, 20)
    for batch in buffer.scan():
        buffer.update(batch.ids, {"state": states(batch["x"])})
    buffer.save(tmp_path / "archive")
    copy.load(tmp_path / "archive")
    assert written_states(copy) == {x: x for x in range(20)}
    for batch in copy.scan():
        copy.update(batch.ids, {"state": states(-batch["x"])})
    assert written_states(copy) == {x: -x for x in range(20)}
    with pytest.raises(rm.InvalidInput, match=r"mutable fields.*export and import"):
        any_buffer(**settings | {"fields": {}}).load(tmp_path / "archive")


@pytest.mark.load
def test_few_steps_of_a_dreamer_table_are_held_twice(buffer_on):
    """Actors flush at every step here, as those of slow environments do."""
    fields = MUTABLE | {"image": {"compress": False}}
    settings = {"item": "sequence", "length": 65, "boundary": "cross", "fields": fields}
    buffer, envs, times = buffer_on(3, capacity=100_000, **settings), 4, 5000
    with buffer.writer(num_envs=envs) as writer:
        for time in range(times):
            x = np.arange(envs) * times + time
            image = np.zeros((envs, 300), np.uint8)
            writer.add({"x": x, "state": states(np.zeros(envs)), "image": image})
            writer.flush()
    assert all(shard.size > 0 for shard in buffer.stats().per_shard.values())
    # Each step is updated through one item.
    for batch in buffer.scan(fields=["x"]):
        chosen = batch["x"][:, 0] % times % 65 == 0
        buffer.update(batch.ids[chosen], {"state": states(np.ones((chosen.sum(), 65)))})
    stale = set()
    for batch in buffer.scan(fields=["x", "state"]):
        stale.update(batch["x"][batch["state"][..., 0] == 0].tolist())
    stale = [x for x in stale if x % times < times // 65 * 65]
    assert len(stale) < 0.05 * envs * times
