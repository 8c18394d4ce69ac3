"""Stable-Baselines3, unmodified, with our buffer in place of its own."""

import contextlib

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

import replaymesh as rm
from replaymesh.integrations.sb3 import ReplayBuffer
from tests.integrations.sac_comparison import sac_return_on_shards

OURS = {"replay_buffer_class": ReplayBuffer}


def cartpole():
    """Some episodes fall, and others run out of time."""
    return gym.make("CartPole-v1", max_episode_steps=15)


def pendulum():
    return gym.make("Pendulum-v1", max_episode_steps=7)


def lake():
    return gym.make("FrozenLake-v1", max_episode_steps=5)


def cartpole_as_dict():
    space = spaces.Dict(cart=spaces.Box(-9, 9, (4,)), side=spaces.Discrete(2))
    return gym.wrappers.TransformObservation(
        cartpole(), lambda obs: {"cart": obs, "side": int(obs[0] > 0)}, space
    )


def distinct_rows(samples):
    """The set of transitions, and each tensor's type and shape."""
    tensors = [
        tensor
        for part in samples
        if part is not None
        for tensor in ([part[key] for key in sorted(part)] if isinstance(part, dict) else [part])
    ]
    rows = np.unique(torch.cat([t.flatten(1).double() for t in tensors], 1).numpy(), axis=0)
    return rows, [(t.dtype, t.shape) for t in tensors]


@contextlib.contextmanager
def options_for(where):
    if where == "in-process":
        yield {}
        return
    table = rm.Table(capacity=50_000, sampler="uniform")
    with rm.serve([table], shards=2) as server, rm.connect(server.address, seed=0) as buffer:
        yield {"buffer": buffer}


@pytest.mark.parametrize(
    ("algorithm", "make", "where", "options", "normalize"),
    [
        (DQN, cartpole, "in-process", {}, False),
        (DQN, cartpole, "shards", {}, True),
        (DQN, cartpole, "in-process", {"handle_timeout_termination": False}, False),
        (DQN, lake, "in-process", {}, False),
        (DQN, cartpole_as_dict, "in-process", {}, False),
        (SAC, pendulum, "shards", {}, False),
    ],
)
def test_it_gives_the_transitions_that_the_own_buffer_gives(
    algorithm, make, where, options, normalize
):
    def transitions(**buffer_options):
        env = make_vec_env(make, 3, seed=0)
        env = VecNormalize(env) if normalize else env
        policy = "MultiInputPolicy" if make is cartpole_as_dict else "MlpPolicy"
        model = algorithm(policy, env, seed=0, learning_starts=1000, **buffer_options).learn(240)
        assert model.replay_buffer.size() == 80
        return distinct_rows(model.replay_buffer.sample(20_000, model.get_vec_normalize_env()))

    own_rows, own_types = transitions(replay_buffer_kwargs=options)
    with options_for(where) as located:
        rows, types = transitions(**OURS, replay_buffer_kwargs={**options, **located})
    assert types == own_types
    np.testing.assert_array_equal(rows, own_rows)


def test_n_step_returns_stop_at_time_limits_and_at_a_new_learn_call():
    options = {"n_steps": 3, "gamma": 0.5}
    env = gym.wrappers.TransformReward(pendulum(), lambda _: 1.0)
    model = SAC(
        "MlpPolicy", env, gamma=0.5, learning_starts=1000, **OURS, replay_buffer_kwargs=options
    )
    model.learn(4).learn(7)
    samples = model.replay_buffer.sample(2000)
    columns = torch.cat([samples.rewards, samples.discounts, samples.observations], 1)
    found = sorted(map(tuple, columns.unique(dim=0)[:, :2].tolist()))
    assert found == [(1, 0.5)] * 2 + [(1.5, 0.25)] * 2 + [(1.75, 0.125)] * 7
    assert not samples.dones.any()


@pytest.mark.parametrize("where", ["in-process", "shards"])
def test_dqn_learns_cartpole(where):
    with options_for(where) as located:
        model = DQN(
            "MlpPolicy",
            make_vec_env("CartPole-v1", 4, seed=0),
            learning_rate=2e-3,
            batch_size=64,
            train_freq=1,
            target_update_interval=200,
            exploration_fraction=1,
            seed=0,
            **OURS,
            replay_buffer_kwargs=located,
        )
        test_env, best = make_vec_env("CartPole-v1", 10, seed=1), 0
        while best < 100 and model.num_timesteps < 30_000:  # A random policy scores about 22.
            model.learn(2000, reset_num_timesteps=False)
            best = max(best, evaluate_policy(model, test_env)[0])
    assert best >= 100


def test_sac_learns_pendulum_from_shards():
    assert sac_return_on_shards(seed=0) > -250


def test_a_saved_model_and_buffer_train_on(tmp_path):
    model = SAC("MlpPolicy", pendulum(), learning_starts=20, batch_size=8, **OURS).learn(25)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    model = SAC.load(tmp_path / "model", pendulum())
    assert model.replay_buffer.size() == 0
    model.load_replay_buffer(tmp_path / "buffer")
    model.learn(5, reset_num_timesteps=False)
    assert model.replay_buffer.size() == 30
    model.replay_buffer.reset()
    assert model.replay_buffer.size() == 0


def test_a_table_of_sequences_is_refused():
    options = {"buffer": lambda: rm.Buffer(capacity=10, item="sequence", length=2)}
    with pytest.raises(rm.InvalidInput, match="item: step"):
        DQN("MlpPolicy", "CartPole-v1", **OURS, replay_buffer_kwargs=options)
