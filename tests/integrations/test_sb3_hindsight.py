"""Stable-Baselines3, unmodified, with our hindsight buffer in place of its own."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats
from stable_baselines3 import DQN, SAC, her
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import VecNormalize

import replaymesh as rm
from replaymesh.integrations.gymnasium import RecordSteps
from replaymesh.integrations.sb3 import HerReplayBuffer, ReplayBuffer
from tests.integrations import her_comparison
from tests.integrations.her_comparison import FUTURE
from tests.integrations.test_sb3 import distinct_rows

pytestmark = pytest.mark.filterwarnings("error::replaymesh.DataWarning")
TABLE = {"capacity": 1000, "sampler": "uniform", "fields": FUTURE}
ALL_BUT_THE_GOAL = {"obs": {"future": True}, "obs.achieved_goal": {"future": False}}


class Clock(gym.Env):
    """What it achieves is [a number for the episode, its steps so far]."""

    observation_space = spaces.Dict(
        {key: spaces.Box(-1, 1e7, (2,)) for key in ("observation", "achieved_goal", "desired_goal")}
    )
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, length=6, **info):
        self.length, self.info = length, info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.now = np.array([self.np_random.integers(10**6), 0], np.float32)
        return self.observe(), {}

    def observe(self):
        goal = np.full(2, -1, np.float32)
        return {"observation": self.now, "achieved_goal": self.now, "desired_goal": goal}

    def step(self, action):
        self.now = self.now + np.array([0, 1], np.float32)
        ends, is_odd = self.now[1] == self.length, self.now[0] % 2 == 1
        info = self.info | ({"bonus": np.float32(100)} if self.now[1] == 2 else {})
        return self.observe(), -7.0, bool(ends and is_odd), bool(ends and not is_odd), info

    def compute_reward(self, achieved, goal, infos):
        return goal[:, 1] - achieved[:, 1] + np.array([info.get("bonus", 0) for info in infos])


def small(env=None, algorithm=SAC, kind=HerReplayBuffer, model=None, **options):
    settings = {"batch_size": 5, "learning_starts": 1000, "buffer_size": 1000, **(model or {})}
    return algorithm(
        "MultiInputPolicy",
        env or Clock(),
        seed=0,
        policy_kwargs={"net_arch": [4]},
        replay_buffer_class=kind,
        replay_buffer_kwargs=options,
        **settings,
    )


def relabelled(buffer, size=20_000):
    """For the rows with a new goal: the step's number in its episode, from 1, and the goal's."""
    obs = buffer.sample(size).next_observations
    now, goal = obs["achieved_goal"].numpy(), obs["desired_goal"].numpy()
    is_new = goal[:, 0] >= 0
    np.testing.assert_array_equal(goal[is_new, 0], now[is_new, 0], "a goal of another episode")
    return now[is_new, 1].astype(int), goal[is_new, 1].astype(int)


def pairs(buffer):
    return set(zip(*relabelled(buffer, 2000), strict=True))


def up_to(length):
    return {(now, goal) for goal in range(1, length + 1) for now in range(1, goal + 1)}


def bits(**kind):
    return lambda: BitFlippingEnv(4, max_steps=4, **kind)


@pytest.mark.filterwarnings("ignore:The last trajectory")
@pytest.mark.parametrize(
    ("algorithm", "make", "shards", "options", "normalize"),
    [
        (SAC, Clock, 0, {}, False),
        (SAC, Clock, 3, {"copy_info_dict": True}, True),
        (SAC, Clock, 3, {"goal_selection_strategy": "FINAL"}, False),
        (SAC, Clock, 0, {"handle_timeout_termination": False, "n_sampled_goal": 1}, False),
        (DQN, bits(), 0, {"goal_selection_strategy": her.GoalSelectionStrategy.FINAL}, False),
        (DQN, bits(discrete_obs_space=True), 0, {"copy_info_dict": True}, False),
        (SAC, bits(continuous=True, image_obs_space=True, channel_first=False), 0, {}, False),
    ],
)
def test_it_gives_the_transitions_that_the_own_buffer_gives(
    buffer_on, algorithm, make, shards, options, normalize
):
    def transitions(kind, **located):
        env = make_vec_env(make, 3, seed=0)
        env = VecNormalize(env) if normalize else env
        model = small(env, algorithm, kind, **options, **located).learn(24)
        assert model.replay_buffer.size() == 8
        model.replay_buffer.truncate_last_trajectory()
        return distinct_rows(model.replay_buffer.sample(2000, model.get_vec_normalize_env()))

    own_rows, own_types = transitions(her.HerReplayBuffer)
    located = {"buffer": buffer_on(shards, **TABLE)} if shards else {}
    rows, types = transitions(HerReplayBuffer, **located)
    assert types == own_types
    np.testing.assert_array_equal(rows, own_rows)


@pytest.mark.parametrize(("n_sampled_goal", "new_goals"), [(4, 16_000), (1, 10_000)])
def test_steps_and_their_goals_are_uniform(any_buffer, n_sampled_goal, new_goals):
    env = make_vec_env(Clock, 2, seed=0)
    model = small(env, buffer=any_buffer(**TABLE), n_sampled_goal=n_sampled_goal).learn(124)
    now, goal = relabelled(model.replay_buffer)
    assert len(now) == new_goals
    cells = sorted(up_to(6))
    counts = [np.sum((now == a) & (goal == b)) for a, b in cells]
    assert stats.chisquare(counts, [new_goals / 6 / (7 - a) for a, _ in cells]).pvalue > 1e-5


def test_no_new_goals_may_be_asked_for():
    assert pairs(small(n_sampled_goal=0).learn(6).replay_buffer) == set()


def test_no_goal_comes_from_beyond_a_new_learn_call():
    model = small().learn(3).learn(2)
    assert pairs(model.replay_buffer) == up_to(3)
    assert not model.replay_buffer.sample(100).dones.any()


def test_it_collects_on_until_an_episode_has_ended():
    model = small(model={"learning_starts": 2})
    with pytest.warns(rm.DataWarning, match="until an episode has ended.*learning_starts of 2"):
        model.learn(8)
    assert (model._n_updates, model.learning_starts) == (3, 2)


def test_an_episode_without_an_end_is_cut_at_the_buffers_size():
    model = small(Clock(length=-1), model={"buffer_size": 4})
    with pytest.warns(rm.DataWarning, match="time limit"):
        model.learn(5)
    assert pairs(model.replay_buffer) == up_to(4)


def record(buffer, length):
    env = RecordSteps(Clock(length), buffer)
    env.reset(seed=5)
    for _ in range(length):
        env.step(env.action_space.sample())
    env.close()


def test_it_trains_on_what_other_actors_record(any_buffer):
    buffer = any_buffer(**TABLE)
    model = small(buffer=buffer).learn(6)
    record(buffer, 9)
    assert pairs(model.replay_buffer) == up_to(9)


@pytest.mark.parametrize("option", [{"goal_selection_strategy": "final"}, {"copy_info_dict": True}])
def test_options_that_need_more_than_other_actors_record_are_refused(any_buffer, option):
    buffer, cause = any_buffer(**TABLE), f"lack it: leave {next(iter(option))}"
    model = small(buffer=buffer, **option)
    record(buffer, 9)
    with pytest.raises(rm.InvalidInput, match=cause):
        model.replay_buffer.sample(5)
    with pytest.raises(rm.InvalidInput, match=cause):
        model.learn(6)
    assert len(buffer) == 9


def test_a_final_goal_that_some_steps_may_lack_is_refused():
    fields = {"final_goal": {"optional": True, "dtype": "float32", "shape": [2]}}
    model = small(buffer=rm.Buffer(capacity=9, fields=fields), goal_selection_strategy="final")
    with pytest.raises(rm.InvalidInput, match=r"'final_goal' in every step.*may lack it"):
        model.learn(6)


@pytest.mark.parametrize("pattern", ["*_next", "next.*"])
def test_it_follows_the_tables_roles(pattern):
    buffer = rm.Buffer(**TABLE, roles={"reward": "rew", "next": pattern})
    assert pairs(small(buffer=buffer).learn(6).replay_buffer) == up_to(6)


def test_goals_stay_right_while_the_table_evicts():
    buffer = small(model={"buffer_size": 10}).learn(60).replay_buffer
    assert (buffer.size(), pairs(buffer)) == (10, up_to(6))


@pytest.mark.parametrize("shards", [0, 3])
@pytest.mark.parametrize("truncate", [True, False])
def test_saving_cuts_no_episode_short_and_loading_does_if_asked(
    buffer_on, shards, truncate, tmp_path
):
    table = buffer_on(shards, **TABLE)
    first = small(**{"buffer": table} if shards else {}).learn(4)
    first.save(tmp_path / "model")
    first.save_replay_buffer(tmp_path / "buffer")

    model = SAC.load(tmp_path / "model", first.get_env(), force_reset=False)
    model.load_replay_buffer(tmp_path / "buffer", truncate_last_traj=truncate)
    assert (model.replay_buffer.size(), len(model.replay_buffer.buffer)) == (4, 4 * truncate)
    model.learn(2, reset_num_timesteps=False)
    cut = up_to(4) | {(5, 5), (5, 6), (6, 6)}
    assert pairs(model.replay_buffer) == (cut if truncate else up_to(6))
    assert len(table) == (6 if shards else 0)


def test_a_file_adds_no_open_episode_to_a_table_that_has_gone_on(buffer_on, tmp_path):
    model = small(buffer=buffer_on(1, **TABLE)).learn(4)
    model.save_replay_buffer(tmp_path / "buffer")
    assert pairs(model.learn(2, reset_num_timesteps=False).replay_buffer) == up_to(6)
    with pytest.warns(rm.DataWarning, match="already holds 6"):
        model.load_replay_buffer(tmp_path / "buffer")
    assert model.replay_buffer.size() == 6


def test_a_saved_buffer_goes_to_a_model_with_other_environments(tmp_path):
    small(copy_info_dict=True).learn(9).save_replay_buffer(tmp_path / "buffer")
    model = small(make_vec_env(Clock, 2, seed=7), model={"learning_starts": 0})
    model.load_replay_buffer(tmp_path / "buffer", truncate_last_traj=False)
    assert model.learn(12)._n_updates == 6
    assert (len(model.replay_buffer.buffer), pairs(model.replay_buffer)) == (21, up_to(6))
    model.learn(2).replay_buffer.reset()
    assert model.replay_buffer.size() == 0


def test_calls_by_hand():
    env = make_vec_env(Clock, 1, seed=0)
    buffer = HerReplayBuffer(100, env.observation_space, env.action_space, env, copy_info_dict=True)
    obs, action = env.reset(), np.zeros((1, 1))
    next_obs, reward, done, infos = env.step(action)
    with pytest.raises(rm.InvalidInput, match=r"copy_info_dict.*'simulator'"):
        buffer.add(obs, next_obs, action, reward, done, [{"simulator": object()}])
    buffer.add(obs, next_obs, action, reward, done, infos)
    with pytest.raises(rm.InvalidInput, match="until an episode has ended"):
        buffer.sample(5)
    with pytest.warns(rm.DataWarning, match="obs differs"):
        buffer.add(obs, next_obs, action, reward, done, infos)
    assert (buffer.size(), pairs(buffer)) == (2, up_to(1))

    copy = pickle.loads(pickle.dumps(buffer))
    with pytest.raises(rm.InvalidInput, match="set_env"):
        copy.sample(5)
    copy.set_env(env)
    assert pairs(copy) == up_to(1)


class Rewardless(gym.Env):
    observation_space, action_space = Clock.observation_space, Clock.action_space


class OneAtATime(Clock):
    def compute_reward(self, achieved, goal, infos):
        return -float(np.linalg.norm(achieved - goal) > 0.05)


def with_goal(**parts):
    env = Clock()
    env.observation_space = spaces.Dict(parts)
    return env


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"goal_selection_strategy": "episode"}, "'episode' is not supported"),
        ({"goal_selection_strategy": "futur"}, "'future' or 'final', got 'futur'"),
        ({"n_sampled_goal": -1}, "n_sampled_goal"),
        ({"online_sampling": True}, "online_sampling"),
        ({"n_steps": 3}, "n_steps"),
        ({"model": {"n_steps": 3}}, "n_steps is 3"),
        ({"buffer": lambda: rm.Buffer(capacity=9)}, "give it fields=.*obs.achieved_goal"),
        ({"buffer": lambda: rm.Buffer(capacity=9, fields=ALL_BUT_THE_GOAL)}, "no future goals"),
        ({"buffer": lambda: rm.Buffer(**TABLE, n_step=3)}, "leave nStep out"),
        ({"buffer": lambda: rm.Buffer(**TABLE), "kind": ReplayBuffer}, "take HerReplayBuffer"),
        ({"env": Rewardless()}, "compute_reward"),
        ({"env": with_goal(position=spaces.Discrete(2))}, "achieved_goal"),
        (
            {"env": with_goal(achieved_goal=spaces.Discrete(2), desired_goal=Clock.action_space)},
            "one shape",
        ),
    ],
)
def test_what_cannot_be_right_is_refused_by_name(options, cause):
    with pytest.raises(rm.InvalidInput, match=cause):
        small(**options)


def test_one_reward_for_many_goals_is_refused():
    with pytest.raises(rm.InvalidInput, match="a reward for each"):
        small(OneAtATime()).learn(6).replay_buffer.sample(10)


def test_dqn_flips_bits_with_hindsight_and_not_without():
    task = {"seed": 0, "bits": 10, "steps": 4000}
    own, ours = her_comparison.with_its_own(**task), her_comparison.on_shards(**task)
    assert ours.solved >= max(0.9, own.solved - 0.05)
    assert her_comparison.train(**task).solved < 0.2
