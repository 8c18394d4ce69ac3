"""Episodes in the layouts of other libraries give the right items, or the program is told."""

import collections
import itertools
import re

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.test import parallel_api_test
from torchrl.envs import GymWrapper, SerialEnv

import replaymesh as rm
from tests.contract.helpers import assert_same_array, column, only_batch, told
from tests.docs.pages import text_of

pytestmark = pytest.mark.filterwarnings("error::replaymesh.DataWarning")

TORCHRL = {
    "reward": "next.reward",
    "terminated": "next.terminated",
    "truncated": "next.truncated",
    "next": "next.*",
}


def cartpole():
    return gym.make("CartPole-v1", max_episode_steps=20)


def rollout(count=300):
    env = GymWrapper(cartpole(), categorical_action_encoding=True)
    env.set_seed(0)
    torch.manual_seed(0)
    return env.rollout(count, break_when_any_done=False)


Step = collections.namedtuple("Step", "obs action reward next_obs terminated truncated")


@pytest.fixture(scope="module")
def played():
    """One real rollout: as TorchRL gives it, and as plain steps."""
    native = rollout()
    after = native["next"]
    columns = (native["observation"], native["action"], after["reward"][:, 0], after["observation"])
    # Gym before 0.26 cannot say that a step is both.
    after["truncated"] &= ~after["terminated"]
    columns += (after["terminated"][:, 0], after["truncated"][:, 0])
    steps = [Step(*row) for row in zip(*(each.numpy() for each in columns), strict=True)]
    assert any(step.terminated for step in steps) and any(step.truncated for step in steps)
    return native, steps


def write_gymnasium(buffer, native, steps):
    for step in steps:
        buffer.add(step._asdict())


def write_old_gym(buffer, native, steps):
    for obs, action, reward, next_obs, terminated, truncated in steps:
        step = {"obs": obs, "action": action, "reward": float(reward), "next_obs": next_obs}
        info = {"TimeLimit.truncated": True} if truncated else {}
        buffer.add(step | {"done": bool(terminated or truncated), "info": info})


def write_torchrl(buffer, native, steps):
    buffer.add(native[0])
    buffer.extend(native[1:])


def write_tianshou(buffer, native, steps):
    for obs, act, rew, obs_next, terminated, truncated in steps:
        flags = {"terminated": terminated, "truncated": truncated, "done": terminated | truncated}
        step = {"obs": obs, "act": act, "rew": np.float64(rew), "obs_next": obs_next}
        buffer.add(step | flags | {"info": {"env_id": 0}, "policy": {}})


def write_d4rl(buffer, native, steps):
    names = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    buffer.extend(dict(zip(names, map(np.array, zip(*steps, strict=True)), strict=True)))


def write_lerobot(buffer, native, steps):
    for obs, action, reward, next_obs, terminated, truncated in steps:
        state, next_state = ({"observation.state": torch.tensor(x)} for x in (obs, next_obs))
        step = {"state": state, "action": torch.tensor(action), "reward": float(reward)}
        step |= {"next_state": next_state, "done": bool(terminated or truncated)}
        buffer.add(step | {"truncated": bool(truncated), "complementary_info": {}})


#: How it is written, and where its batches have obs, next_obs and the reward.
LAYOUTS = {
    "Gymnasium": (write_gymnasium, lambda b: (b["obs"], b["next_obs"], b["reward"])),
    "Gym before 0.26": (write_old_gym, lambda b: (b["obs"], b["next_obs"], b["reward"])),
    "TorchRL": (
        write_torchrl,
        lambda b: (b["observation"], b["next"]["observation"], b["next"]["reward"][:, 0]),
    ),
    "Tianshou": (write_tianshou, lambda b: (b["obs"], b["obs_next"], np.float32(b["rew"]))),
    "D4RL": (write_d4rl, lambda b: (b["observations"], b["next_observations"], b["rewards"])),
    "LeRobot transitions": (
        write_lerobot,
        lambda b: (*(b[k]["observation.state"] for k in ("state", "next_state")), b["reward"]),
    ),
}


def roles_in_the_manual(layout):
    (cell,) = re.findall(rf"^\| {layout} \|.*\| (.*) \|$", text_of("layouts"), re.MULTILINE)
    pairs = re.findall(r'(\w+): "?([\w.*]+)', cell)
    return dict(pairs) or None


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_same_episodes_give_equal_n_step_batches(new_buffer, played, layout):
    (write, read), (_, steps) = LAYOUTS[layout], played
    buffer = new_buffer(capacity=1000, n_step=3, gamma=0.5, roles=roles_in_the_manual(layout))
    write(buffer, *played)
    buffer.end_episode()

    expected = []
    for first in range(len(steps)):
        covered = steps[first : first + 3]
        ends = [n for n, step in enumerate(covered) if step.terminated or step.truncated]
        covered = covered[: ends[0] + 1] if ends else covered
        reward = sum(0.5**n * step.reward for n, step in enumerate(covered))
        discount = 0 if covered[-1].terminated else 0.5 ** len(covered)
        expected.append((covered[0].obs, covered[-1].next_obs, reward, discount))
    batch = only_batch(buffer)
    actual = (*read(batch), np.float32(batch["discount"]))
    for got, wanted in zip(actual, zip(*expected, strict=True), strict=True):
        assert_same_array(got, np.float32(wanted))


def test_lerobots_dataset_frames_give_sequences_within_episodes(new_buffer):
    frames = pd.DataFrame({"episode_index": [0, 0, 0, 1, 1], "frame_index": [0, 1, 2, 0, 1]})
    frames["observation.state"] = list(np.float32([[n, n] for n in range(5)]))
    frames["next.reward"], frames["next.done"] = 1.0, [False, False, True, False, True]
    settings = {"capacity": 10, "item": "sequence", "length": 2}
    with told(r"'next.done'.*roles: \{done: next.done\}"):
        new_buffer(**settings).extend(frames)
    buffer = new_buffer(**settings, roles=roles_in_the_manual("LeRobot datasets"))
    buffer.extend(frames)
    assert column(buffer, "frame_index") == [[0, 1], [1, 2], [0, 1]]


N_STEP = {"capacity": 100, "n_step": 3, "gamma": 1}
RIGHT = [2, 1, 20, 10]


def two_episodes(buffer, flags, ends_by_call=False):
    for time, reward in enumerate([1.0, 1.0, 10.0, 10.0]):
        is_last = time % 2 == 1
        buffer.add({"obs": time, "next_obs": time + 1, "reward": reward} | flags(is_last))
        if is_last and ends_by_call:
            buffer.end_episode()
    return only_batch(buffer)


def test_done_beside_a_false_truncated_is_a_termination(new_buffer):
    batch = two_episodes(new_buffer(**N_STEP), lambda end: {"done": end, "truncated": False})
    assert (batch["reward"].tolist(), batch["discount"].tolist()) == (RIGHT, [0] * 4)
    assert batch["done"].all() and not batch["truncated"].any()


def test_a_flag_called_terminals(new_buffer):
    def flags(end):
        return {"terminals": end}

    with told(r"'terminals'.*roles: \{terminated: terminals\}"):
        two_episodes(new_buffer(**N_STEP), flags)
    assert two_episodes(new_buffer(**N_STEP), flags, True)["reward"].tolist() == RIGHT
    batch = two_episodes(new_buffer(**N_STEP, roles={"terminated": "terminals"}), flags)
    assert (batch["reward"].tolist(), batch["discount"].tolist()) == (RIGHT, [0] * 4)


def test_done_with_a_time_limit_in_info(new_buffer):
    def flags(end):
        return {"done": end, "info": {"TimeLimit.truncated": end}}

    with told(r"time limit.*roles: \{truncated: info.TimeLimit.truncated\}"):
        two_episodes(new_buffer(**N_STEP), flags)
    buffer = new_buffer(**N_STEP, roles={"truncated": "info.TimeLimit.truncated"})
    batch = two_episodes(buffer, flags)
    assert (batch["reward"].tolist(), batch["discount"].tolist()) == (RIGHT, [1] * 4)


class Relay(ParallelEnv):
    """Episodes of two steps that pay 1, and then 10. Agent a may leave after the first."""

    metadata = {"name": "relay"}  # noqa: RUF012 - as PettingZoo declares it
    possible_agents = ["a", "b"]  # noqa: RUF012
    _space = spaces.Discrete(9)

    def __init__(self, a_leaves):
        self._a_leaves, self._pay = a_leaves, itertools.cycle([1, 10])

    def observation_space(self, agent):
        return self._space

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.agents, self._time, self._reward = ["a", "b"], 0, next(self._pay)
        return dict.fromkeys(self.agents, 0), {agent: {} for agent in self.agents}

    def step(self, actions):
        self._time += 1
        agents = self.agents
        ended = {agent: self._time == 2 or (agent == "a" and self._a_leaves) for agent in agents}
        self.agents = [agent for agent in agents if not ended[agent]]
        each = [dict.fromkeys(agents, value) for value in (self._time, self._reward, False)]
        return each[0], each[1], ended, each[2], {agent: {} for agent in agents}


@pytest.mark.parametrize("a_leaves", [False, True])
@pytest.mark.parametrize("is_shared", [False, True], ids=["rewards-by-agent", "one-reward"])
def test_pettingzoo(new_buffer, a_leaves, is_shared):
    parallel_api_test(Relay(a_leaves), 5)
    names = ("obs", "reward", "terminated", "truncated")
    fields = {name: {"optional": True} for name in names if a_leaves}
    env, buffer = Relay(a_leaves), new_buffer(**N_STEP, fields=fields)
    for _ in range(2):
        obs, _ = env.reset()
        while env.agents:
            after, rewards, terminated, truncated, info = env.step(dict.fromkeys(env.agents, 0))
            step = {"obs": obs, "reward": rewards["b"] if is_shared else rewards, "next_obs": after}
            buffer.add(step | {"terminated": terminated, "truncated": truncated, "info": info})
            obs = after
    batch = only_batch(buffer)
    assert (batch["reward"] if is_shared else batch["reward"]["b"]).tolist() == RIGHT
    assert batch["discount"].tolist() == [0] * 4 and batch["terminated"]["b"].all()
    if not is_shared:
        assert batch["reward"]["a"].tolist() == ([1, 0, 10, 0] if a_leaves else RIGHT)


def test_a_torchrl_rollout_gives_no_sequence_across_episodes(new_buffer, played):
    native, settings = played[0], {"capacity": 1000, "item": "sequence", "length": 8}
    with told(r"roles: \{terminated: next.terminated, truncated: next.truncated\}"):
        new_buffer(**settings).extend(native)
    buffer = new_buffer(**settings, roles=TORCHRL)
    buffer.extend(native)
    ends = only_batch(buffer)["next"]["done"][..., 0]
    assert len(ends) > 100 and ends[:, -1].any() and not ends[:, :-1].any()


def test_a_torchrl_rollout_of_several_environments_is_not_read_across_them():
    env = SerialEnv(3, lambda: GymWrapper(cartpole(), categorical_action_encoding=True))
    native, buffer = env.rollout(3), rm.Buffer(capacity=100, n_step=3, roles=TORCHRL)
    with buffer.writer(num_envs=3) as writer:
        with pytest.raises(rm.InvalidInput, match=r"transpose\(0, 1\)"):
            writer.extend(native)
        writer.extend(native.transpose(0, 1))
        batch = only_batch(buffer)
    assert_same_array(batch["observation"], native["observation"][:, 0].numpy())
    assert_same_array(batch["next"]["observation"], native["next", "observation"][:, 2].numpy())
