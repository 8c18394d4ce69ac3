"""The Gymnasium wrappers, against what the environments themselves saw."""

import runpy
import subprocess
import sys
import types

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import replaymesh as rm
from replaymesh.collect._episodes import assemble
from replaymesh.collect._player import Player
from replaymesh.integrations.gymnasium import RecordSteps, RecordVectorSteps


class Counter(gym.Env):
    """Shows 1000 * its number + 10 * episode + step, in one array that it keeps overwriting."""

    observation_space = spaces.Dict(
        box=spaces.Box(0, 1e4, (2,)),
        pair=spaces.Tuple([spaces.Discrete(10_000), spaces.MultiBinary(2)]),
    )
    action_space = spaces.Tuple([spaces.Discrete(5), spaces.Dict(push=spaces.Box(0, 9, (1,)))])

    def __init__(self, number, length):
        self.count, self.length, self.box = 1000 * number, length, np.zeros(2, np.float32)
        self.seen = []

    def observe(self):
        self.box[:] = self.count
        return {"box": self.box, "pair": (self.count, np.array([1, self.count % 2], np.int8))}

    def reset(self, *, seed=None, options=None):
        self.count += 10 - self.count % 10
        return self.observe(), {"at": -1, "more": {"at": -1}}

    def step(self, action):
        self.count += 1
        ended = self.count % 10 == self.length
        terminated = ended and self.count // 10 % 2 == 0
        truncated = ended and not terminated
        push = float(action[1]["push"][0])
        self.seen.append((self.count - 1, self.count, int(action[0]), push, terminated, truncated))
        obs, info = self.observe(), {"at": self.count, "more": {"at": self.count}}
        # Gymnasium keeps a final observation across the reset without copying it.
        obs["box"] = self.box.copy() if ended else self.box
        return obs, self.count / 2, terminated, truncated, info


def stored(buffer):
    (batch,) = buffer.scan(1000)
    for name in ("obs", "next_obs"):
        count = batch[name]["pair"][0]
        assert (batch[name]["box"] == count[:, None]).all()
        assert (batch[name]["pair"][1][:, 1] == count % 2).all()
    assert (batch["reward"] == count / 2).all()
    assert (batch["info"]["at"] == count).all()
    assert (batch["info"]["more"]["at"] == count).all()
    assert (batch["noted"] == batch["action"][0]).all()
    columns = (batch["obs"]["pair"][0], count, batch["action"][0], batch["action"][1]["push"][:, 0])
    return sorted(zip(*columns, batch["terminated"], batch["truncated"], strict=True))


@pytest.mark.parametrize("autoreset", [None, "inside", "outside"])
def test_a_single_environment_is_recorded(autoreset):
    buffer, counter = rm.Buffer(capacity=1000), Counter(1, length=3)
    env = gym.wrappers.Autoreset(counter) if autoreset == "inside" else counter
    env = recorder = RecordSteps(env, buffer, info_keys=["at", "more"])
    env = gym.wrappers.Autoreset(env) if autoreset == "outside" else env
    env.action_space.seed(0)
    env.reset()
    for step in range(30):
        action = env.action_space.sample()
        recorder.annotate(noted=action[0])
        _, _, terminated, truncated, _ = env.step(action)
        if step == 13 or (autoreset is None and (terminated or truncated)):
            env.reset()
    env.close()
    assert len(counter.seen) > 20
    assert stored(buffer) == counter.seen


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("vector", [SyncVectorEnv, AsyncVectorEnv])
def test_a_vector_environment_is_recorded_in_every_autoreset_mode(mode, vector):
    buffer = rm.Buffer(capacity=1000)
    makers = [lambda n=n: Counter(n, length=n) for n in (1, 2, 5)]
    inner = vector(makers, copy=False, autoreset_mode=mode)
    envs = RecordVectorSteps(inner, buffer, info_keys=["at", "more"])
    envs.action_space.seed(0)
    envs.reset()
    for step in range(30):
        actions = envs.action_space.sample()
        envs.annotate(noted=actions[0])
        _, _, terminated, truncated, _ = envs.step(actions)
        if mode == AutoresetMode.DISABLED and (terminated | truncated).any():
            envs.reset(options={"reset_mask": terminated | truncated})
        if step == 10:
            envs.reset()
        if step == 20:
            envs.reset(options={"reset_mask": np.array([True, False, True])})
    seen = sorted(step for steps in inner.get_attr("seen") for step in steps)
    envs.close()
    assert len(seen) > 60
    assert stored(buffer) == seen


@pytest.mark.parametrize(("mode", "steps"), [("NextStep", 3), ("SameStep", 4)])
def test_cartpole_cut_at_two_steps_keeps_its_final_observations(mode, steps):
    def make():
        return gym.make("CartPole-v1", max_episode_steps=2)

    buffer = rm.Buffer(capacity=100)
    envs = RecordVectorSteps(SyncVectorEnv([make] * 2, autoreset_mode=mode), buffer)
    envs.reset(seed=0)
    for _ in range(4):
        envs.step([1, 1])
    envs.flush()
    (batch,) = buffer.scan(100)
    assert len(batch.ids) == 2 * steps
    for seed in (0, 1):
        plain = make()
        plain.reset(seed=seed)
        before, final = plain.step(1)[0], plain.step(1)[0]
        (row,) = np.flatnonzero((batch["obs"] == before).all(axis=1))
        assert batch["truncated"][row]
        assert (batch["next_obs"][row] == final).all()


def test_a_reset_in_mid_episode_ends_only_those_episodes():
    buffer = rm.Buffer(capacity=100, item="episode")
    envs = RecordVectorSteps(SyncVectorEnv([lambda n=n: Counter(n, 5) for n in (1, 2)]), buffer)
    single = RecordSteps(Counter(3, 5), buffer)
    for env, options in ((envs, {"reset_mask": np.array([True, False])}), (single, None)):
        env.reset()
        for step in range(5):
            env.step(env.action_space.sample())
            if step == 1:
                env.reset(options=options)
    with pytest.warns(rm.DataWarning, match="of open episodes"):
        envs.close()
        single.close()
    (batch,) = buffer.scan(100)
    episodes = np.split(batch["obs"]["pair"][0], np.cumsum(batch.lengths)[:-1])
    assert sorted(map(list, episodes)) == [[1010, 1011], [*range(2010, 2015)], [3010, 3011]]


def test_what_cannot_be_recorded_is_refused():
    buffer = rm.Buffer(capacity=10)
    env = RecordSteps(gym.make("CartPole-v1"), buffer)
    with pytest.raises(rm.InvalidInput, match="reset"):
        env.step(0)
    env.reset()
    with pytest.raises(rm.InvalidInput, match=r"0\.5 does not fit"):
        env.step(0.5)
    with pytest.raises(rm.InvalidInput, match="reward"):
        env.annotate(reward=1)
    odd = Counter(1, 1)
    odd.observation_space = spaces.Dict(words=spaces.Sequence(spaces.Text(2)))
    with pytest.raises(rm.InvalidInput, match=r"obs\.words, a Text space inside a Sequence"):
        RecordSteps(odd, buffer)


class Tagged(gym.Wrapper):
    def __init__(self, *entries):
        super().__init__(gym.make("CartPole-v1"))
        self.entries = iter(entries)

    def step(self, action):
        return *self.env.step(action)[:4], {"tags": next(self.entries)}


@pytest.mark.parametrize(
    ("entries", "fields"),
    [([["a", "b"], None], {}), ([None, ["a"]], {"info.tags": {"dtype": "str", "ragged": True}})],
)
def test_a_list_of_text_is_empty_where_info_lacks_it(entries, fields):
    buffer = rm.Buffer(capacity=9, fields=fields)
    with RecordSteps(Tagged(*entries), buffer, info_keys=["tags"]) as env:
        env.reset()
        env.step(0)
        env.step(0)
    (steps,) = buffer.steps(9)
    assert [row.tolist() for row in steps["info"]["tags"]] == [each or [] for each in entries]


def test_the_collector_leaves_an_absent_list_of_text_empty():
    policy = types.SimpleNamespace(act=lambda obs: 0)
    player = Player(lambda seed: (Tagged(None, ["a", "b"], None, None), policy), 0)
    episodes = assemble([[player.play(2, ("tags",), bool) for _ in range(2)]], 0)
    assert [row.tolist() for row in episodes["info"]["tags"]] == [[], ["a", "b"], [], []]


@pytest.mark.parametrize("entry", [None, {"a": 1}, [1]])
def test_json_in_info_is_refused_with_the_cure(entry):
    buffer = rm.Buffer(capacity=9, fields={"info.tags": {"dtype": "json"}})
    env = RecordSteps(Tagged(entry), buffer, info_keys=["tags"])
    env.reset()
    with pytest.raises(rm.InvalidInput, match=r"'info.tags' has dtype: json.*json.dumps"):
        env.step(0)


def test_a_library_that_is_too_old_names_the_extra(monkeypatch):
    monkeypatch.delattr(gym.vector, "AutoresetMode")
    with pytest.raises(ImportError, match=r"AutoresetMode.*pip install 'replaymesh\[gymnasium\]'"):
        runpy.run_path(sys.modules[RecordSteps.__module__].__file__)


def test_a_missing_extra_names_the_command_that_installs_it():
    script = """
import importlib, sys
sys.modules.update(gymnasium=None, torch=None, stable_baselines3=None, jax=None)
import replaymesh.collect
for extra in ("gymnasium", "torch", "sb3", "torchrl", "jax"):
    try:
        importlib.import_module(f"replaymesh.integrations.{extra}")
    except ImportError as error:
        print(error)
"""
    said = subprocess.check_output([sys.executable, "-c", script], text=True)
    for extra in ("gymnasium", "torch", "sb3", "torchrl", "jax"):
        assert f"pip install 'replaymesh[{extra}]'" in said
