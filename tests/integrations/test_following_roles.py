"""The integrations on tables whose `roles` give the reserved meanings to other paths."""

import collections

import numpy as np
import pytest

import replaymesh as rm
from replaymesh.integrations.gymnasium import RecordSteps, RecordVectorSteps
from replaymesh.integrations.torch import ReplayDataset, ReplayLoader
from tests.integrations.test_gymnasium_fields import Sampling
from tests.integrations.test_sb3_settings import returns_of, small
from tests.integrations.walkers import Walker, everything, run, walkers

pytestmark = pytest.mark.filterwarnings("error::replaymesh.DataWarning")
NESTED = {name: f"next.{name}" for name in ("reward", "terminated", "truncated")}
#: The roles, and where a batch then has the reward and the next observation.
LAYOUTS = {
    "TorchRL": ({**NESTED, "next": "next.*"}, lambda b: (b["next"]["reward"], b["next"]["obs"])),
    "Tianshou": ({"reward": "rew", "next": "*_next"}, lambda b: (b["rew"], b["obs_next"])),
    "D4RL": (
        {"reward": "rewards", "terminated": "terminals", "truncated": "timeouts"},
        lambda b: (b["rewards"], b["next_obs"]),
    ),
    "old Gym": (
        {"done": "dones", "truncated": "info.TimeLimit.truncated"},
        lambda b: (b["reward"], b["next_obs"]),
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_wrappers_follow_them(any_buffer, layout):
    roles, pick = LAYOUTS[layout]
    buffer = any_buffer(capacity=100, n_step=3, gamma=0.5, roles=roles)
    run(RecordVectorSteps(walkers("SameStep", [2]), buffer), steps=4)
    batch = everything(buffer)
    reward, next_obs = pick(batch)
    assert reward.tolist() == [2, 2, 2, 2]
    assert next_obs[:, 0].tolist() == [2012, 2012, 2022, 2022]
    assert batch["discount"].tolist() == [0.25, 0.5, 0, 0]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_stable_baselines3_follows_them(any_buffer, layout):
    buffer = any_buffer(capacity=100, n_step=3, gamma=0.9, roles=LAYOUTS[layout][0])
    model = small(model={"gamma": 0.9, "learning_starts": 5}, buffer=buffer).learn(7)
    assert returns_of(model) == {(2.71, 0.729), (1.9, 0.81), (1, 0.9)}
    assert not model.replay_buffer.sample(100).dones.any()


def test_ragged_fields_follow_the_pattern():
    buffer, inner = rm.Buffer(capacity=100, roles={"next": "next.*"}), Sampling(3)
    env = RecordSteps(inner, buffer)
    env.reset()
    env.step({"say": "", "pick": ()})
    assert buffer.sample(1)["next"]["obs"]["sequence"][0].tolist() == list(
        inner.shown[3011]["sequence"]
    )


def test_the_reward_may_be_another_field_but_an_end_flag_may_not():
    def record(**roles):
        buffer = rm.Buffer(capacity=100, n_step=2, gamma=1, roles=roles)
        env = RecordSteps(Walker(2), buffer)
        env.reset()
        for _ in range(2):
            env.annotate(own=10.0)
            env.step(0)
        return everything(buffer)

    batch = record(reward="own")
    assert (batch["own"].tolist(), batch["reward"].tolist()) == ([20, 10], [1, 2])
    with pytest.raises(rm.InvalidInput, match=r"terminated at 'own'.*change roles"):
        record(terminated="own")


def test_named_tuples_and_integer_keys_reach_the_learner_as_tensors(buffer_on):
    pose, buffer = collections.namedtuple("Pose", "x y"), buffer_on(1, capacity=10, item="episode")
    buffer.add({"obs": pose(np.ones(2), {7: 2.0}), "terminated": True})
    buffer.flush()
    (batch,) = ReplayLoader(ReplayDataset(buffer, 1, batches=1), num_workers=1, device="cpu")
    obs = batch.padded()["obs"]
    assert (obs.x.tolist(), obs.y[7].tolist()) == ([[[1, 1]]], [[2]])
