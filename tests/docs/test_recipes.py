"""What the recipes' own assertions cannot show: their distributions, and their arithmetic."""

import gymnasium as gym
import numpy as np
import pytest
from scipy import stats

import replaymesh as rm
from tests.docs.pages import blocks

pytestmark = pytest.mark.filterwarnings("error::replaymesh.DataWarning")


def run(*markers):
    """The names that the blocks with these texts define."""
    preamble, *recipes = blocks("recipes", "python")
    exec(preamble, names := {})
    for marker in markers:
        (recipe,) = [code for code in recipes if marker in code]
        exec(recipe, names)
    return names


class Noise(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (84, 84), np.uint8)
    action_space = gym.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, False, False, {}


def stacked_steps():
    env = gym.wrappers.FrameStackObservation(gym.wrappers.TimeLimit(Noise(), 6), 4)
    for _ in range(2):
        stack, _ = env.reset()
        for _ in range(6):
            next_stack, reward, terminated, truncated, _ = env.step(0)
            yield stack, 0, reward, next_stack, terminated, truncated
            stack = next_stack


def test_the_atari_recipe_gives_back_the_stacks_of_the_wrapper():
    recipe, steps = run("(84, 84), np.uint8", "def add_newest_frames"), list(stacked_steps())
    buffer = recipe["buffer"]
    buffer.clear()
    for step in steps:
        recipe["add_newest_frames"](*step)
    batch = next(buffer.scan())
    np.testing.assert_array_equal(batch["obs"], [step[0] for step in steps])
    three_on = [steps[min(t + 2, t // 6 * 6 + 5)][3] for t in range(12)]
    np.testing.assert_array_equal(batch["next_obs"], three_on)


def test_whole_stacks_are_stacked_again_or_take_four_times_the_room():
    recipe = run("(84, 84), np.uint8")
    frames, stacks = (recipe["episode"](200, s, np.uint8) for s in [(84, 84), (4, 84, 84)])
    single, again = (rm.Buffer(recipe["buffer"].settings) for _ in range(2))
    whole = rm.Buffer(recipe["buffer"].settings, fields={})
    for buffer, steps in [(single, frames), (again, stacks), (whole, stacks)]:
        buffer.extend(steps)
    assert again.sample(2)["obs"].shape == (2, 4, 4, 84, 84)
    assert whole.stats().bytes / single.stats().bytes == pytest.approx(4, rel=0.1)


def test_the_dreamer_recipe_writes_back_to_all_steps_but_each_sequences_first():
    recipe = run('"deter": latent')
    (steps,) = recipe["buffer"].steps()
    place = {image.tobytes(): t for t, image in enumerate(steps["image"])}
    trained = {place[image.tobytes()] for row in recipe["batch"]["image"] for image in row[1:]}
    for name in ("deter", "stoch"):
        assert {t for t, state in enumerate(steps[name]) if state.all()} == trained


@pytest.mark.parametrize(("dtype", "states"), [(None, 41_000), ("float16", 20_500)])
def test_the_room_that_dreamers_states_take(dtype, states):
    recipe = run('"deter": latent')
    latent, (steps,) = recipe["latent"] | {"dtype": dtype}, recipe["buffer"].steps()
    buffer = rm.Buffer(recipe["buffer"].settings, fields={"deter": latent, "stoch": latent})
    deter, stoch = np.ones((200, 8192), np.float32), np.ones((200, 32, 64), np.float32)
    buffer.extend(steps.data | {"deter": deter, "stoch": stoch})
    assert buffer.stats().bytes / 200 == pytest.approx(states + 12_300, rel=0.03)
    assert buffer.update(buffer.sample(1).ids, {"deter": deter[None, :64]}, start=1) == 1


def test_the_hindsight_recipe_draws_steps_and_not_episodes():
    """With as many episodes of 5 steps as of 100, the short ones have 4.8% of the steps."""
    recipe, size = run("def hindsight_batch"), 100_000
    buffer = rm.Buffer(recipe["table"], seed=0)
    for length in [5, 100] * 10:
        buffer.extend(recipe["goal_episode"](length) | {"length": np.full(length, length)})
    batch = recipe["hindsight_batch"](buffer, size)

    short = int((batch["length"] == 5).sum())
    assert stats.binomtest(short, size, 5 / 105).pvalue > 1e-3
    has_new_goal = (batch["goal"] == batch["future_achieved_goal"]).all(axis=1)
    assert stats.binomtest(int(has_new_goal.sum()), size, 0.8).pvalue > 1e-3
    np.testing.assert_array_equal(batch["reward"] == 0, has_new_goal & (batch["future_steps"] == 0))


def test_the_muzero_recipe_has_n_step_targets_that_end_with_the_game():
    recipe = run('boundary="overhang"')
    batch, gamma, steps = recipe["batch"], recipe["GAMMA"], recipe["TD_STEPS"]
    rewards = recipe["game"]["reward"]
    assert not batch.mask.all()
    for row, targets in enumerate(recipe["targets"]):
        start = rewards.tolist().index(batch["reward"][row, 0])
        for k, target in enumerate(targets):
            ahead = rewards[start + k : start + k + steps]
            wanted = sum(gamma**i * reward for i, reward in enumerate(ahead))
            if start + k + steps < len(rewards):
                wanted += gamma**steps * recipe["root_value"][row, k + steps]
            assert np.isclose(target, wanted)


def test_the_muzero_recipe_keeps_what_reanalysis_found():
    recipe = run('boundary="overhang"')
    batch, (steps,) = recipe["batch"], recipe["buffer"].steps()
    for reward, value, policy in zip(
        steps["reward"], steps["root_value"], steps["policy"], strict=True
    ):
        # Several drawn sequences may hold a step, and one of them counts.
        found = batch["reward"] == reward
        results = zip(recipe["root_value"][found], recipe["policy"][found].tolist(), strict=True)
        assert (value, policy.tolist()) in (list(results) or [(0, [0.25] * 4)])


def test_the_td_mpc2_recipe_unrolls_within_one_episode():
    recipe = run('boundary="drop"')
    buffer = recipe["buffer"]
    for length in (2, 3, 5):
        buffer.extend(recipe["episode"](length))
    batch = next(buffer.scan())
    assert len(batch) == 98 + 0 + 1 + 3
    assert batch.mask.all() and not batch["terminated"][:, :-1].any()
    np.testing.assert_array_equal(batch["obs"][:, 1:], batch["next_obs"][:, :-1])


def test_an_agent_that_has_left_comes_back_as_zeros():
    batch = run('"present"')["batch"]
    assert batch["next_obs"]["red"][:, 0].tolist() == [1, 2, 3, 0, 0]
    assert batch["next_obs"]["blue"][:, 0].tolist() == [1, 2, 3, 4, 5]
    assert batch["reward"]["red"].tolist() == [1, 1, 1, 0, 0]
