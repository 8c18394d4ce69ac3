"""Stable-Baselines3 models whose settings differ from the table's, or that share it."""

import threading
import time

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import replaymesh as rm
from replaymesh.integrations.gymnasium import RecordSteps, RecordVectorSteps
from replaymesh.integrations.sb3 import ReplayBuffer
from tests.integrations.test_sb3 import cartpole, cartpole_as_dict, distinct_rows, pendulum

pytestmark = pytest.mark.filterwarnings("error::replaymesh.DataWarning")


def small(env=None, algorithm=SAC, policy="MlpPolicy", model=None, **options):
    """A model that is quick to train. `options` are for its buffer."""
    settings = {"batch_size": 4, "learning_starts": 1000, "train_freq": 1, **(model or {})}
    return algorithm(
        policy,
        env or gym.wrappers.TransformReward(pendulum(), lambda _: 1.0),
        seed=0,
        policy_kwargs={"net_arch": [4]},
        replay_buffer_class=ReplayBuffer,
        replay_buffer_kwargs=options,
        **settings,
    )


def returns_of(model):
    samples = model.replay_buffer.sample(500)
    pairs = zip(samples.rewards.ravel().tolist(), samples.discounts.ravel().tolist(), strict=True)
    return {(round(reward, 4), round(discount, 4)) for reward, discount in pairs}


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")
@pytest.mark.parametrize(("of_model", "of_buffer"), [({}, {"n_steps": 3}), ({"n_steps": 3}, {})])
def test_n_step_returns_use_the_models_gamma(of_model, of_buffer):
    model = small(model={"gamma": 0.9, **of_model}, **of_buffer).learn(7)
    assert returns_of(model) == {(2.71, 0.729), (1.9, 0.81), (1, 0.9)}


def test_a_table_that_agrees_with_the_model_is_not_questioned(any_buffer):
    buffer = any_buffer(capacity=100, n_step=3, gamma=0.9)
    model = small(model={"gamma": 0.9, "learning_starts": 5}, buffer=buffer, n_steps=3).learn(7)
    assert returns_of(model) == {(2.71, 0.729), (1.9, 0.81), (1, 0.9)}
    assert model._n_updates == 2


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")
def test_another_gamma_or_n_steps_is_told(any_buffer):
    with pytest.warns(rm.DataWarning, match=r"gamma is 0\.9, .* gamma 0\.99 of table"):
        small(model={"gamma": 0.9}, buffer=any_buffer(capacity=100, n_step=3))
    with pytest.warns(rm.DataWarning, match=r"gamma is 0\.9, .* gamma 0\.99 of table"):
        small(model={"gamma": 0.9}, n_steps=3, gamma=0.99)
    with pytest.warns(rm.DataWarning, match=r"n_steps is 3.*set nStep"):
        small(model={"n_steps": 3}, buffer=any_buffer(capacity=100))
    with pytest.raises(rm.InvalidInput, match=r"n_steps is 3.*set nStep"):
        small(n_steps=3, buffer=any_buffer(capacity=100, n_step=2))

    model = small(model={"learning_starts": 5}, n_steps=3).learn(7)
    model.gamma = 0.5
    with pytest.warns(rm.DataWarning, match=r"gamma is 0\.5") as told:
        model.learn(4, reset_num_timesteps=False)
    assert len(told) == 1


def test_normalized_n_step_returns_are_those_of_the_own_buffer():
    def transitions(**options):
        env = VecNormalize(make_vec_env(pendulum, 2, seed=0), clip_reward=1e3)
        model = SAC("MlpPolicy", env, seed=0, gamma=0.9, learning_starts=1000, **options).learn(28)
        return distinct_rows(model.replay_buffer.sample(2000, env))

    own_rows, own_types = transitions(n_steps=3)
    rows, types = transitions(replay_buffer_class=ReplayBuffer, replay_buffer_kwargs={"n_steps": 3})
    assert types == own_types
    np.testing.assert_allclose(rows, own_rows, rtol=1e-5)


def test_a_sum_is_not_clipped_as_one_reward():
    env = VecNormalize(make_vec_env(cartpole, 1, seed=0), clip_reward=1.5, training=False)
    model = small(env, DQN, model={"gamma": 0.5}, n_steps=3).learn(3)
    with pytest.warns(rm.DataWarning, match="raise clip_reward"):
        assert model.replay_buffer.sample(1, env).rewards.item() == pytest.approx(1.75)


@pytest.mark.parametrize(
    ("algorithm", "policy", "make"),
    [(SAC, "MlpPolicy", pendulum), (DQN, "MultiInputPolicy", cartpole_as_dict)],
)
def test_it_trains_from_the_first_step_with_n_step_returns(any_buffer, algorithm, policy, make):
    buffer = any_buffer(capacity=100, n_step=3)
    model = small(make(), algorithm, policy, {"learning_starts": 0}, buffer=buffer, timeout=5)
    assert model.learn(6)._n_updates == 6
    discounts = np.concatenate([batch["discount"] for batch in buffer.scan()])
    np.testing.assert_allclose(np.sort(discounts), [0.99**3] * 3 + [0.99])


@pytest.mark.parametrize("n_step", [None, 3])
def test_it_collects_on_until_the_table_has_min_size(any_buffer, n_step):
    buffer = any_buffer(capacity=100, min_size=20, n_step=n_step)
    model = small(model={"learning_starts": 5}, buffer=buffer, timeout=5)
    with pytest.warns(rm.DataWarning, match=r"20 items.*learning_starts of 5.*minSize") as told:
        model.learn(25)
    assert (len(told), model._n_updates, model.learning_starts) == (1, 6, 5)


def fill(buffer, steps, env=None):
    env = RecordSteps(gym.wrappers.Autoreset(env or cartpole()), buffer)
    env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(steps):
        env.step(env.action_space.sample())
    env.close()


def test_it_waits_for_min_size_while_others_write(buffer_on):
    buffer = buffer_on(1, capacity=100, min_size=30)

    def act():
        for _ in range(8):
            time.sleep(0.2)
            fill(buffer, 5)

    model = small(cartpole(), DQN, model={"learning_starts": 0}, buffer=buffer)
    actor = threading.Thread(target=act)
    actor.start()
    model.learn(3)
    actor.join()
    assert model._n_updates == 3


def test_a_wait_that_only_the_model_could_end_says_so():
    buffer = rm.Buffer(capacity=100, max_times_sampled=1)
    model = small(model={"learning_starts": 4}, buffer=buffer, timeout=0.1)
    with pytest.raises(rm.Timeout, match=r"in turns.*maxTimesSampled"):
        model.learn(10)


def test_what_other_writers_get_wrong_is_told(any_buffer):
    def train(buffer, env=None, algorithm=SAC):
        small(env, algorithm, model={"batch_size": 64}, buffer=buffer).learn(0).train(1, 64)

    fill(buffer := any_buffer(capacity=100), 20, pendulum())
    with pytest.warns(rm.DataWarning, match=r"scaled to \[-1, 1\]"):
        train(buffer)
    with pytest.raises(rm.InvalidInput, match=r"needs obs in the shape \[64, 4\]"):
        train(buffer, cartpole(), DQN)

    fill(buffer := any_buffer(capacity=100), 20)
    ids = next(buffer.scan()).ids
    buffer.update_priorities(ids, np.arange(len(ids)) + 2)
    with pytest.warns(rm.DataWarning, match="unequal priorities"):
        train(buffer, cartpole(), DQN)

    (buffer := any_buffer(capacity=100)).add({"obs": np.zeros(3), "act": 0.0})
    with pytest.raises(rm.InvalidInput, match=r"no field 'action'.*RecordSteps"):
        train(buffer)
    with pytest.warns(rm.DataWarning, match="the same batch"):
        small(buffer=any_buffer(capacity=100, sampler="fifo"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"n_sampled_goal": 4, "goal_selection_strategy": "future"}, "n_sampled.*use HerReplay"),
        ({"alpha": 0.6}, "alpha.*table"),
        ({"buffer": "127.0.0.1:7450"}, "rm.connect"),
        ({"buffer": lambda: None}, "must return one"),
        ({"n_steps": 0}, "n_steps"),
    ],
)
def test_arguments_that_cannot_be_right_are_refused_by_name(options, cause):
    with pytest.raises(rm.InvalidInput, match=cause):
        small(**options)


def test_calls_by_hand_are_checked_and_store_nothing_when_refused():
    env = pendulum()
    buffer = ReplayBuffer(10, env.observation_space, env.action_space, n_steps=3, gamma=0.5)
    step = [np.zeros(3), np.ones(3), np.zeros(1), 2.0, False, [{}]]
    for place, value, cause in [
        (0, np.zeros(4), r"obs in the shape \[1, 3\]"),
        (2, "left", "action: "),
        (4, [False, True], "done needs one flag"),
        (5, {"lives": 3}, "infos must be a list"),
    ]:
        with pytest.raises(rm.InvalidInput, match=cause):
            buffer.add(*step[:place], value, *step[place + 1 :])
    buffer.add(*step)
    samples = buffer.sample(1)
    assert (samples.rewards.item(), samples.discounts.item(), buffer.size()) == (2, 0.5, 1)


def test_a_vec_env_is_not_taken_for_gymnasiums():
    with pytest.raises(rm.InvalidInput, match="each wrapped in RecordSteps"):
        RecordVectorSteps(make_vec_env(cartpole, 2), rm.Buffer(capacity=10))
