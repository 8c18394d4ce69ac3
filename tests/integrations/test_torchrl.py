"""The TorchRL buffer by itself: what goes in and what comes out."""

import copy
import pickle

import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack
from torchrl.data import RandomSampler
from torchrl.data.postprocs import MultiStep
from torchrl.data.replay_buffers.scheduler import LinearScheduler
from torchrl.envs.transforms import ExcludeTransform, RewardScaling

import replaymesh as rm
from replaymesh.integrations import _streams
from replaymesh.integrations.torchrl import ROLES, ReplayBuffer
from tests.contract.helpers import assert_frequencies, in_thread, priorities_by, told

pytestmark = pytest.mark.filterwarnings("error::replaymesh.DataWarning")

SLICES = {"item": "sequence", "length": 3, "boundary": "drop"}


def walk(x, done=False, ids=None):
    """Steps from each `x` to `x + 1`, which are equal only within an episode."""
    x = torch.as_tensor(x)
    done = torch.as_tensor(done).expand(x.shape)[..., None].clone()
    after = {"x": x + 1, "reward": torch.ones(done.shape), "done": done, "terminated": done}
    data = TensorDict({"x": x, "next": after | {"truncated": torch.zeros_like(done)}}, x.shape)
    if ids is not None:
        data["collector", "traj_ids"] = torch.as_tensor(ids).expand(x.shape)
    return data


def held(replay):
    return sorted(replay[:]["x"].tolist())


def windows(*episodes):
    return sorted(list(each[n : n + 3]) for each in episodes for n in range(len(each) - 2))


def test_a_tensordict_comes_back_as_it_was_written(any_buffer):
    data = walk(torch.arange(12).view(3, 4))
    data["pixels"] = torch.randint(256, (3, 4, 3, 32, 32), dtype=torch.uint8)
    data["half"] = torch.randn(3, 4, 2, requires_grad=True).bfloat16()
    data["agents"] = TensorDict({"action": torch.randn(3, 4, 5, 2)}, [3, 4, 5])
    before = data.clone()
    buffer = any_buffer(capacity=300, roles=ROLES)
    ReplayBuffer(buffer).extend(data.lock_())
    batch = ReplayBuffer(buffer, batch_size=32).sample()
    assert (data == before).all() and batch.batch_size == (32,)
    assert batch["agents"].batch_size == (32, 5) and batch["half"].dtype == torch.bfloat16
    assert batch.pop("priority_weight").tolist() == [1] * 32
    assert np.array_equal(buffer.get(batch.pop("index"))["x"], batch["x"])
    assert (batch == data.reshape(-1)[batch["x"]]).all()


def test_text_and_lazy_stacks_go_in():
    replay = ReplayBuffer(capacity=10)
    replay.extend(lazy_stack([walk(x).set_non_tensor("task", "ab"[x]) for x in (0, 1)]))
    replay.add(walk(2).set_non_tensor("task", "c"))
    assert list(replay[:]["task"]) == ["a", "b", "c"]


def test_draws_follow_priorities_and_weights_undo_them(any_buffer):
    replay = ReplayBuffer(any_buffer(capacity=300, alpha=1, epsilon=0, roles=ROLES), beta=1)
    replay.extend(walk([0, 1, 2]).set("td_error", torch.tensor([[1.0, 0], [0, 2], [5, 5]])))
    batch, info = replay.sample(10_000, return_info=True)
    assert_frequencies(batch["x"].bincount(), [1, 2, 5])
    assert torch.allclose(info["priority_weight"], torch.tensor([1, 0.5, 0.2])[batch["x"]])
    replay.update_tensordict_priority(batch.set("td_error", 3.0 - batch["x"][:, None]))
    replay.buffer.flush()
    assert priorities_by(replay.buffer) == {0: 3, 1: 2, 2: 1}
    replay.update_priority(batch["index"], batch["x"] + 7)
    replay.buffer.flush()
    assert priorities_by(replay.buffer) == {0: 7, 1: 8, 2: 9}
    replay.extend(batch[:2])
    assert len(replay) == 5


def test_a_batch_without_priorities_is_told_unless_the_table_needs_none():
    replay, uniform = ReplayBuffer(capacity=10), ReplayBuffer(capacity=10, sampler="uniform")
    for each in (replay, uniform):
        each.extend(walk([0]))
    with told("no entry 'td_error'"):
        replay.update_tensordict_priority(replay.sample(2))
    uniform.update_tensordict_priority(batch := uniform.sample(2))
    assert "priority_weight" not in batch


def test_torchrls_schedulers_set_the_exponents():
    replay = ReplayBuffer(capacity=10, batch_size=100, alpha=0.5, epsilon=0, beta=0, seed=0)
    replay.extend(walk([0, 1]).set("td_error", torch.tensor([1.0, 4])))
    batches = iter(replay)
    assert next(batches)["priority_weight"].min() == 1
    for name in ("alpha", "beta"):
        LinearScheduler(replay.sampler, name, 1.0, num_steps=1).step()
    assert next(batches)["priority_weight"].min() == 0.25


GRID = torch.arange(4) * 100 + torch.arange(10)[:, None]  # [time, env]
LAYOUTS = {
    "[env, time]": lambda x: walk(x.T),
    "[time, env], named": lambda x: walk(x).refine_names("time", None),
    "[time, env], with ids": lambda x: walk(x, ids=x // 100),
    "flat, with ids": lambda x: walk(x.T, ids=x.T // 100).reshape(-1),
    "[2, 2, time]": lambda x: walk(x.T.reshape(2, 2, -1)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_slices_follow_each_environment_from_call_to_call(any_buffer, layout):
    replay = ReplayBuffer(any_buffer(capacity=300, roles=ROLES, **SLICES))
    for part in GRID.split([1, 2, 7]):
        replay.extend(LAYOUTS[layout](part))
    assert held(replay) == windows(*GRID.T.tolist())


def test_add_takes_a_step_of_each_environment():
    replay = ReplayBuffer(capacity=100, **SLICES)
    for x in GRID:
        replay.add(walk(x))
    assert held(replay) == windows(*GRID.T.tolist())


@pytest.mark.parametrize("seed", range(3))
def test_trajectories_in_any_interleaving_give_their_own_slices(seed, monkeypatch):
    monkeypatch.setattr(_streams, "_GRID_BYTES", 4000)
    random = np.random.default_rng(seed)
    lengths = random.integers(1, 12, 150)
    ids = random.permutation(np.repeat(np.arange(150), lengths))
    places = np.array([(ids[:n] == id).sum() for n, id in enumerate(ids)])
    data = walk(ids * 100 + places, places == lengths[ids] - 1, ids)
    replay = ReplayBuffer(capacity=10_000, **SLICES)
    for part in np.split(np.arange(len(ids)), np.sort(random.integers(len(ids), size=12))):
        replay.extend(data[torch.from_numpy(part)])
    assert held(replay) == windows(*(range(100 * n, 100 * n + k) for n, k in enumerate(lengths)))


def test_a_table_of_steps_knows_its_episodes_too():
    replay = ReplayBuffer(capacity=100)
    for part in GRID.split(5):
        replay.extend(walk(part.T))
    (steps,) = replay.buffer.steps()
    assert np.array_equal(steps.indices, steps["x"] % 100) and len(set(steps.episodes)) == 4


@pytest.mark.parametrize("ids", [None, 0])
def test_a_reset_without_a_flag_ends_the_episode_and_is_told(ids):
    replay = ReplayBuffer(capacity=100, **SLICES)
    with told("does not start from the last one's 'next'"):
        replay.extend(walk([0, 1, 2, 3, 10, 11, 12], ids=ids))
        replay.extend(walk([20, 21, 22], ids=ids))
    assert held(replay) == windows(range(4), range(10, 13), range(20, 23))


def test_trajectories_that_never_go_on_are_truncated_in_the_end():
    replay, count = ReplayBuffer(capacity=10_000, n_step=2), _streams.LEAST_KEPT + 64
    for ids in torch.arange(count).split(32):
        replay.extend(walk(ids * 10, ids=ids))
    assert held(replay) == list(range(0, 640, 10))
    replay.shutdown()
    assert len(replay) == count


def test_padding_is_not_stored():
    replay = ReplayBuffer(capacity=100)
    data = walk([[1, 2, 0], [5, 0, 0]], ids=[[0, 0, 0], [1, 0, 0]])
    replay.extend(data.set(("collector", "mask"), data["x"] > 0))
    replay.extend(walk([3, 0], ids=[0, -1]))
    assert held(replay) == [1, 2, 3, 5]


def test_missing_flags_follow_from_done():
    replay = ReplayBuffer(capacity=100, **SLICES)
    data = walk([0, 1, 2, 10, 11, 12], np.ones(6) == [0, 0, 1, 0, 0, 0])
    replay.extend(data.exclude(("next", "terminated"), ("next", "truncated")))
    assert replay[:]["next", "terminated"][:, -1, 0].tolist() == [True, False]
    assert not replay[:]["next", "truncated"].any()


def test_slices_are_masked_and_get_their_largest_error():
    replay = ReplayBuffer(capacity=100, item="sequence", length=3, stride=3, seed=0)
    data = walk([0, 1, 2, 3], [False] * 3 + [True])
    replay.extend(data.set("is_init", data["x"][:, None] == 0))
    batch = replay.sample(60)
    assert (batch.batch_size, batch.names) == ((20, 3), [None, "time"])
    is_short, mask = batch["x"][:, 0] == 3, batch["collector", "mask"]
    assert mask.sum(1).tolist() == torch.where(is_short, 1, 3).tolist()
    assert torch.equal(batch["collector", "slice_end"][..., 0], batch["x"] >= 2)
    assert batch["is_init"][..., 0].tolist() == [[True, False, False]] * 20
    errors = torch.where(mask, torch.tensor([2.0, 5, 3, 4])[batch["x"]], 99)
    replay.update_tensordict_priority(batch.set("td_error", errors[..., None]).reshape(-1))
    assert next(replay.buffer.scan()).priorities.tolist() == [5, 4]
    with pytest.raises(rm.InvalidInput, match=r"finite|NaN"):
        replay.update_tensordict_priority(batch.set("td_error", errors * torch.nan))
    with pytest.raises(rm.InvalidInput, match="for 4 slices, ask for 12"):
        replay.sample(4)


def test_episodes_come_padded():
    replay = ReplayBuffer(capacity=10, item="episode")
    replay.extend(walk([1, 2, 3, 7], [False, False, True, True]))
    assert replay[:]["x"].tolist() == [[1, 2, 3], [7, 0, 0]]
    assert torch.equal(replay[:]["collector", "mask"], replay[:]["x"] > 0)
    assert len(replay.sample(5)) == 5 and replay.write_count == 4


def test_n_step_items_are_those_of_multistep():
    data = walk(torch.arange(6), [False] * 5 + [True])
    data["next"].update({"truncated": data["next", "done"], "terminated": torch.zeros(6, 1) > 0})
    data["next", "reward"] = torch.rand(6, 1)
    replay, theirs = ReplayBuffer(capacity=10, n_step=3, gamma=0.9), MultiStep(0.9, 3)(data)
    replay.extend(data)
    for key in ("steps_to_next_obs", ("next", "x"), ("next", "reward")):
        torch.testing.assert_close(replay[:][key], theirs[key])
    torch.testing.assert_close(replay[:]["discount"], theirs["gamma"][:, None])
    with pytest.raises(rm.InvalidInput, match="MultiStep"):
        replay.extend(theirs)


def test_transforms_apply_on_the_way_in_and_out():
    replay = ReplayBuffer(capacity=10, transform=ExcludeTransform("junk", inverse=True))
    replay.append_transform(RewardScaling(1, 2, in_keys=[("next", "reward")]))
    replay.append_transform(lambda batch: batch.set("y", batch["x"] * 2))
    replay.extend(walk([4]).set("junk", torch.ones(1)))
    batch = replay.sample(1)
    assert "junk" not in batch and (batch["next", "reward"].item(), batch["y"].item()) == (3, 8)


def test_batches_go_to_the_device():
    replay = ReplayBuffer(capacity=10, device="meta")
    replay.extend(walk([0]))
    assert replay.sample(2)["next", "x"].is_meta


def test_entries_that_only_some_steps_have_are_told():
    replay = ReplayBuffer(capacity=10)
    with told("'loc' is left out", "'scale' is left out"):
        replay.extend(lazy_stack([walk(0), walk(1).set("loc", torch.ones(2))]))
        replay.extend(walk([2]).set("scale", torch.ones(1)))
    assert held(replay) == [0, 1, 2]


def test_a_refused_call_stores_nothing_and_ends_no_episode():
    replay = ReplayBuffer(capacity=100, **SLICES)
    replay.extend(walk([0, 1]))
    jagged = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged)
    for data, message in [
        (walk([2, 3]).exclude("x"), "'x'"),
        (walk([2, 3]).set(("next", "reward"), torch.ones(2, 3)), "next.reward"),
        (walk([2, 50]).set("x", torch.tensor([2, 50.5])), "50.5 does not fit"),
        (walk([2, 3]).set("td_error", torch.tensor([1, torch.nan])), "must be finite"),
        (walk([2, 3]).set(("collector", "traj_ids"), torch.ones(2)), "one integer"),
        (walk([2, 3]).set("tokens", jagged), "'tokens' is not a plain tensor"),
        (walk(2), "use add"),
        ({"x": [2, 3]}, "takes a TensorDict"),
    ]:
        with pytest.raises(rm.InvalidInput, match=message):
            replay.extend(data)
    replay.extend(walk([2]))
    assert held(replay) == [[0, 1, 2]]


def test_what_cannot_work_is_refused_by_name():
    replay = ReplayBuffer(capacity=10, timeout=0.01)
    for call, message in [
        (lambda: ReplayBuffer(storage=object()), "capacity="),
        (lambda: ReplayBuffer(1000), "must be an rm.Buffer"),
        (lambda: ReplayBuffer(replay.buffer, alpha=1), "alpha is no argument"),
        (lambda: ReplayBuffer(rm.Buffer(capacity=10, **SLICES)), "give it the roles"),
        (lambda: ReplayBuffer(capacity=10, fields={"x": {"ragged": True}}), "'x' has ragged"),
        (replay.sample, "give batch_size"),
        (replay.share, "use rm.serve"),
        (lambda: replay[:5], "no positions"),
        (lambda: replay.load_state_dict({"_storage": {}}), "not the state"),
        (lambda: replay.update_tensordict_priority(walk([0]).set("td_error", [1.0])), "'index'"),
    ]:
        with pytest.raises(rm.InvalidInput, match=message):
            call()
    with pytest.raises(rm.Timeout):
        replay.sample(1)
    assert len(replay[:]) == 0


def test_saved_items_replace_the_tables(any_buffer, tmp_path):
    replay = ReplayBuffer(any_buffer(capacity=300, roles=ROLES, n_step=2), beta=0.7)
    replay.extend(walk([0, 1, 2]).set("td_error", torch.tensor([3.0, 4, 5])))
    torch.save(replay.state_dict(), tmp_path / "state")
    replay.dumps(tmp_path / "dump")
    for restore in (
        lambda other: other.loads(tmp_path / "dump"),
        lambda other: other.load_state_dict(torch.load(tmp_path / "state", weights_only=True)),
    ):
        other = ReplayBuffer(capacity=10, n_step=2)
        other.extend(walk([50, 51]))
        restore(other)
        other.shutdown()
        assert priorities_by(other.buffer) == {0: 3, 1: 4}
    assert (other.write_count, other.sampler.beta) == (3, 0.7)
    replay.empty(empty_write_count=False)
    assert (len(replay), replay.write_count) == (0, 3)
    replay.empty()
    replay.extend(walk([3, 4]))
    assert (held(replay), replay.write_count) == ([3], 2)


def test_a_copy_goes_on_by_itself():
    replay = ReplayBuffer(capacity=10, batch_size=2)
    replay.extend(walk([0]))
    for other in (pickle.loads(pickle.dumps(replay)), copy.deepcopy(replay)):
        other.extend(walk([1]))
        other.sampler.alpha = 1
        assert held(other) == [0, 1] and other.buffer.settings.alpha == 1
    assert held(replay) == [0] and replay.sampler.alpha == 0.6


def test_threads_may_write_at_once():
    replay = ReplayBuffer(capacity=1000, **SLICES)

    def write(id):
        for x in range(100 * id, 100 * id + 30):
            replay.add(walk(x, ids=id))

    for future in [in_thread(write, id) for id in range(4)]:
        future.result()
    assert held(replay) == windows(*(range(100 * id, 100 * id + 30) for id in range(4)))


def test_one_thread_can_write_to_a_queue_that_is_full(new_buffer):
    settings = {"sampler": "fifo", "max_times_sampled": 1, "when_full": "block"}
    replay = ReplayBuffer(new_buffer(capacity=4, roles=ROLES, **settings), batch_size=4)
    replay.extend(walk(torch.arange(8)))
    assert [replay.sample()["x"].tolist() for _ in range(2)] == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_a_directory_means_what_it_would_in_a_shell(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    saved, loaded = (ReplayBuffer(rm.Buffer(capacity=9)) for _ in range(2))
    saved.extend(TensorDict(x=torch.arange(3), batch_size=[3]))
    saved.dumps("~/run")
    loaded.loads("~/run")
    assert len(loaded) == 3
    with pytest.raises(rm.InvalidInput, match="is a URL"):
        saved.dumps("s3://bucket/run")
    assert [each.name for each in tmp_path.iterdir()] == ["home"]


def test_habits_from_torchrls_own_buffers_are_refused_with_the_cure():
    with pytest.raises(rm.InvalidInput, match=r"RandomSampler is for TorchRL.*sampler='uniform'"):
        ReplayBuffer(capacity=10, sampler=RandomSampler())
    with pytest.raises(rm.InvalidInput, match=r"no positions, so there is no \[-1\]"):
        ReplayBuffer(capacity=10)[-1]
