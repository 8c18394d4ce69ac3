"""Environments that do not follow Gymnasium to the letter, against what they themselves saw."""

import enum
import types

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode

import replaymesh as rm
from replaymesh.integrations.gymnasium import RecordSteps, RecordVectorSteps
from tests.integrations.walkers import Quirky, Walker, everything, run, seen_by, stored_in, walkers

pytestmark = pytest.mark.filterwarnings("error::replaymesh.DataWarning")

FORMS = {
    "torch": torch.tensor,
    "gradients": lambda array: torch.tensor(array, dtype=torch.float64, requires_grad=True),
    "jax": jnp.asarray,
    "lists": np.ndarray.tolist,
    "tuples of tensors": lambda array: tuple(torch.tensor(array)),
    "bytes as flags": lambda array: array * np.uint8(255) if array.dtype == bool else array,
    "columns": lambda array: array.reshape(len(array), -1).astype(np.float32),
}


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("form", FORMS)
def test_any_kind_of_array_is_recorded(any_buffer, form, mode):
    def change(*result):
        return *map(FORMS[form], result[:4]), result[4]

    buffer, inner = any_buffer(capacity=1000), walkers(mode)
    envs = RecordVectorSteps(Quirky(inner, change, {"autoreset_mode": mode}), buffer)
    envs.reset()
    for _ in range(14):
        envs.step(FORMS[form](np.array([0, 1, 2])))
        ended = np.array([env.count % 10 == env.length for env in inner.envs])
        if mode == AutoresetMode.DISABLED and ended.any():
            envs.reset(options={"reset_mask": ended})
    envs.close()
    assert stored_in(buffer) == seen_by(inner)
    batch = everything(buffer)
    assert batch["action"].ravel().tolist() == [
        {2: 0, 3: 1, 5: 2}[n] for n in batch["obs"][:, 0] // 1000
    ]


def test_gymnasiums_own_conversions_to_torch_are_recorded(any_buffer):
    buffer, inner = any_buffer(capacity=1000), walkers("NextStep", info=lambda n, _: {"at": n})
    envs = RecordVectorSteps(gym.wrappers.vector.NumpyToTorch(inner), buffer, info_keys=["at"])
    run(envs, action=torch.zeros(3, dtype=torch.int64))
    walker = Walker(7, info=lambda n, _: {"at": n})
    env = RecordSteps(gym.wrappers.NumpyToTorch(walker), buffer, info_keys=["at"])
    env.reset()
    for _ in range(7):
        env.step(torch.tensor(1))
    env.close()
    assert stored_in(buffer) == seen_by(inner) + walker.seen
    batch = everything(buffer)
    assert batch["info"]["at"].tolist() == batch["next_obs"][:, 0].tolist()


def test_a_vector_that_overwrites_its_tensors_is_recorded():
    kept = [
        torch.zeros(3, 2),
        torch.zeros(3),
        torch.zeros(3, dtype=bool),
        torch.zeros(3, dtype=bool),
    ]

    def change(*result):
        log_prob.fill_(-1)
        return *(own.copy_(torch.tensor(new)) for own, new in zip(kept, result, strict=False)), {}

    buffer, inner, log_prob = rm.Buffer(capacity=100), walkers("NextStep"), torch.zeros(3)
    envs = RecordVectorSteps(Quirky(inner, change), buffer, autoreset_mode="NextStep")
    envs.reset()
    for _ in range(14):
        envs.annotate(log_prob=log_prob.fill_(0.5))
        envs.step([0, 0, 0])
    assert stored_in(buffer) == seen_by(inner)
    assert set(everything(buffer)["log_prob"]) == {0.5}


@pytest.mark.parametrize(
    ("real", "declared"),
    [
        ("NextStep", "NextStep"),
        ("NextStep", "next_step"),
        ("SameStep", "SAME_STEP"),
        ("SameStep", "same-step"),
        ("SameStep", "AutoresetMode.SAME_STEP"),
        ("SameStep", enum.Enum("Own", "SAME_STEP").SAME_STEP),
        ("SameStep", None),
    ],
)
def test_the_mode_is_read_in_any_spelling_or_from_the_final_obs(real, declared):
    buffer, inner = rm.Buffer(capacity=100), walkers(real)
    run(RecordVectorSteps(Quirky(inner, metadata={"autoreset_mode": declared}), buffer))
    assert stored_in(buffer) == seen_by(inner)


def test_a_wrapper_that_changes_the_mode_is_believed():
    class SameStep(gym.vector.VectorWrapper):
        def step(self, actions):
            obs, reward, terminated, truncated, info = self.env.step(actions)
            if (ended := terminated | truncated).any():
                info = {"final_obs": obs}
                obs, _ = self.env.reset(options={"reset_mask": ended})
            return obs, reward, terminated, truncated, info

    buffer, inner = rm.Buffer(capacity=100), walkers("Disabled")
    outer = SameStep(inner)
    outer.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
    run(RecordVectorSteps(outer, buffer))
    assert stored_in(buffer) == seen_by(inner)


def test_a_mode_that_has_to_be_assumed_is_told_once():
    buffer, inner = rm.Buffer(capacity=100), walkers("NextStep")
    with pytest.warns(rm.DataWarning, match="no autoreset_mode.*pass autoreset_mode") as told:
        run(RecordVectorSteps(Quirky(inner), buffer))
    assert [warning.filename.endswith("walkers.py") for warning in told] == [True]
    assert stored_in(buffer) == seen_by(inner)


@pytest.mark.parametrize(
    ("change", "sign"),
    [
        (lambda *result: result, "another final observation"),
        (lambda *result: (*result[:4], {}), "has a reward"),
    ],
)
def test_a_mode_that_is_declared_wrongly_is_told(change, sign):
    envs = Quirky(walkers("SameStep"), change, {"autoreset_mode": "NextStep"})
    with pytest.warns(rm.DataWarning, match=f"{sign}.*pass autoreset_mode"):
        run(RecordVectorSteps(envs, rm.Buffer(capacity=100)))


def test_the_argument_overrides_a_wrong_mode():
    buffer, inner = rm.Buffer(capacity=100), walkers("SameStep")
    envs = Quirky(inner, metadata={"autoreset_mode": "NextStep"})
    run(RecordVectorSteps(envs, buffer, autoreset_mode=AutoresetMode.SAME_STEP))
    assert stored_in(buffer) == seen_by(inner)


def dense(rows):
    return np.stack([np.full(2, np.nan, np.float32) if row is None else row for row in rows])


FINALS = {
    "Gymnasium 0.29": lambda rows: {"final_observation": rows},
    "a list": lambda rows: {"final_obs": list(rows)},
    "a whole tensor": lambda rows: {"final_observation": torch.tensor(dense(rows))},
    "only those that ended": lambda rows: {"final_obs": dense([r for r in rows if r is not None])},
    "a dict for each": lambda rows: [
        {} if row is None else {"terminal_observation": row} for row in rows
    ],
}


@pytest.mark.parametrize("form", FINALS)
def test_the_final_obs_is_found_in_any_form(form):
    def change(*result):
        return *result[:4], FINALS[form](result[4]["final_obs"]) if result[4] else {}

    buffer, inner = rm.Buffer(capacity=100), walkers("SameStep")
    run(RecordVectorSteps(Quirky(inner, change), buffer))
    assert stored_in(buffer) == seen_by(inner)


def test_without_a_final_obs_no_step_bootstraps_from_a_reset(any_buffer):
    buffer = any_buffer(capacity=100, n_step=3, gamma=0.5)
    envs = Quirky(walkers("SameStep", [3]), lambda *result: (*result[:4], {}))
    with pytest.warns(rm.DataWarning, match="truncated one is left out"):
        run(RecordVectorSteps(envs, buffer, autoreset_mode="SameStep"), steps=6)
    batch = everything(buffer)
    assert batch["obs"][:, 0].tolist() == [3010, 3011, 3020, 3021, 3022]
    assert batch["next_obs"][:, 0].tolist() == [3012, 3012, 3022, 3022, 3022]
    assert batch["reward"].tolist() == [2, 2, 2.75, 3.5, 3]
    assert batch["discount"].tolist() == [0.25, 0.5, 0, 0, 0]


def test_a_final_obs_that_the_reset_overwrote_is_told():
    class Thrifty(Walker):
        array = np.zeros(2, np.float32)

        def observe(self):
            self.array[:] = self.count
            return self.array

    with pytest.warns(rm.DataWarning, match="return copies"):
        run(RecordVectorSteps(walkers("SameStep", [3], Thrifty), rm.Buffer(capacity=100)))


@pytest.mark.filterwarnings("ignore:.*missing `autoreset_mode`")
def test_a_final_obs_that_a_wrapper_did_not_change_is_told():
    inner = Quirky(walkers("SameStep"))
    inner.observation_space = inner.inner.observation_space
    envs = gym.wrappers.vector.TransformObservation(inner, np.negative)
    with pytest.warns(rm.DataWarning, match="wrap each environment"):
        run(RecordVectorSteps(envs, rm.Buffer(capacity=100)))


def episodes_in(buffer):
    (batch,) = buffer.scan()
    return sorted(map(list, np.split(batch["obs"][:, 0], np.cumsum(batch.lengths)[:-1])))


@pytest.mark.parametrize(
    "options",
    [
        {"reset_mask": torch.tensor([False, True])},
        {"reset_mask": [0, 1]},
        {"env_idx": torch.tensor([1])},
        {"env_ids": [1]},
    ],
)
def test_a_partial_reset_ends_only_those_episodes(options):
    class Partial(Quirky):
        def reset(self, *, seed=None, options=None):
            return super().reset(options=options and {"reset_mask": np.array([False, True])})

    buffer = rm.Buffer(capacity=100, item="episode")
    envs = RecordVectorSteps(Partial(walkers("Disabled", [3, 5])), buffer)
    envs.reset()
    envs.step([0, 0])
    envs.reset(options=options)
    envs.step([0, 0])
    envs.step([0, 0])
    assert episodes_in(buffer) == [[3010, 3011, 3012], [5010]]


def test_a_vector_that_ignores_the_mask_crosses_no_episodes():
    buffer = rm.Buffer(capacity=100, item="episode")
    envs = RecordVectorSteps(gym.make_vec("CartPole-v1", 3, "vector_entry_point"), buffer)
    envs.reset(seed=0)
    envs.step(np.array([0, 1, 0]))
    with pytest.warns(rm.DataWarning, match="ignore the mask"):
        envs.reset(options={"reset_mask": np.array([True, False, False])})
    assert next(buffer.scan()).lengths.tolist() == [1, 1, 1]


def test_a_vector_without_the_base_class_is_recorded():
    buffer, inner = rm.Buffer(capacity=100), walkers("SameStep")
    names = (
        "num_envs",
        "single_observation_space",
        "single_action_space",
        "reset",
        "step",
        "close",
    )
    plain = types.SimpleNamespace(**{name: getattr(inner, name) for name in names})
    run(RecordVectorSteps(plain, buffer))
    assert stored_in(buffer) == seen_by(inner)
    assert inner.closed


@pytest.mark.parametrize(
    ("place", "value", "cause"),
    [
        (0, np.zeros((2, 2)), "obs needs a row for each of 1 "),
        (0, [[0, 1], [2]], "obs: .* is not an array"),
        (0, None, "obs: NoneType"),
        (0, np.zeros((1, 3)), "next_obs.*shapes differ"),
        (1, 1.0, "reward needs a row"),
        (1, [None], "reward: "),
        (1, {"agent": [1.0]}, "several agents"),
        (2, [0.5], "terminated must be true or false"),
        (2, [np.nan], "terminated must be true or false"),
        (3, [False, False], "truncated needs one flag for each of 1 "),
        (slice(3, 4), [], "got 4 values.*shimmy"),
    ],
)
def test_a_bad_step_is_refused_and_no_return_reaches_across_it(place, value, cause):
    def change(*result):
        result = list(result)
        if result[1][0] == 3:
            result[place] = value
        return result

    buffer = rm.Buffer(capacity=100, n_step=5, gamma=1)
    envs = RecordVectorSteps(Quirky(walkers("NextStep", [9]), change), buffer)
    with pytest.raises(rm.InvalidInput, match=cause):
        run(envs)
    assert everything(buffer)["reward"].tolist() == [3, 2]
    run(envs, steps=1)
    assert everything(buffer)["reward"].tolist() == [3, 2, 1]


def test_the_wrong_wrapper_or_argument_is_refused():
    buffer = rm.Buffer(capacity=10)
    for call, cure in [
        (lambda: RecordSteps(walkers("NextStep"), buffer), "use RecordVectorSteps"),
        (lambda: RecordVectorSteps(Walker(), buffer), "use RecordSteps"),
        (lambda: RecordSteps(Walker(), "127.0.0.1:7450"), "rm.connect"),
        (lambda: RecordSteps(Walker(), buffer, autoreset_mode="later"), "NextStep"),
        (lambda: RecordSteps(Walker(), buffer, info_keys=3), "list of str"),
    ]:
        with pytest.raises(rm.InvalidInput, match=cure):
            call()


class Restarting(gym.Wrapper):
    """One environment that resets itself, and says so nowhere."""

    def __init__(self, env, mode):
        super().__init__(env)
        self.mode, self.ended = mode, False

    def step(self, action):
        if self.ended:
            self.ended = False
            return self.env.reset()[0], 0, False, False, {}
        obs, reward, terminated, truncated, info = self.env.step(action)
        if (terminated or truncated) and self.mode == "SameStep":
            info = {"final_observation": obs, "final_info": info, "at": -1}
            obs, _ = self.env.reset()
        self.ended = (terminated or truncated) and self.mode == "NextStep"
        return obs, reward, terminated, truncated, info


def run_one(env):
    env.reset()
    for _ in range(12):
        env.step(0)
    env.close()


@pytest.mark.parametrize(("real", "given"), [("SameStep", None), ("NextStep", "NextStep")])
def test_one_environment_that_resets_itself_is_recorded(any_buffer, real, given):
    buffer, walker = any_buffer(capacity=100), Walker(info=lambda n, _: {"at": n})
    run_one(RecordSteps(Restarting(walker, real), buffer, info_keys=["at"], autoreset_mode=given))
    assert stored_in(buffer) == walker.seen
    assert everything(buffer)["info"]["at"].tolist() == [step[1] for step in walker.seen]


def test_a_step_after_the_end_without_a_reset_is_told():
    with pytest.warns(rm.DataWarning, match=r"without reset\(\).*autoreset_mode"):
        run_one(RecordSteps(Restarting(Walker(), "NextStep"), rm.Buffer(capacity=100)))


class Interrupted(Walker):
    """The longest is interrupted once, in its first episode's second step."""

    is_due = True

    def step(self, action):
        if self.count == 5011 and self.is_due:
            self.is_due = False
            raise KeyboardInterrupt
        return super().step(action)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_step_after_ctrl_c_is_not_stored_with_a_stale_observation(mode):
    buffer, inner = rm.Buffer(capacity=100), walkers(mode, kind=Interrupted)
    envs, action = RecordVectorSteps(inner, buffer), np.zeros(3, int)
    envs.reset()
    envs.step(action)
    with pytest.raises(KeyboardInterrupt):
        envs.step(action)
    with pytest.warns(rm.DataWarning, match="interrupted.*not stored"):
        envs.step(action)
    for _ in range(6):
        envs.step(action)
    envs.close()
    # The interrupted step, which the first two took, and the one after it. A next-step vector that
    # is interrupted forgets to reset the first.
    left_out = {2011, 3011} | {2020 if mode == "SameStep" else 2012, 3012, 5011}
    assert stored_in(buffer) == [step for step in seen_by(inner) if step[0] not in left_out]


def test_a_reset_after_ctrl_c_loses_no_further_step():
    buffer, walker = rm.Buffer(capacity=100), Interrupted(5)
    env = RecordSteps(walker, buffer)
    env.reset()
    env.step(0)
    with pytest.raises(KeyboardInterrupt):
        env.step(0)
    env.reset()
    env.step(0)
    env.close()
    assert stored_in(buffer) == walker.seen


def test_a_list_of_annotated_arrays_may_be_reused():
    buffer, state = rm.Buffer(capacity=100), [np.zeros(2), np.zeros(2)]
    env = RecordSteps(Walker(), buffer)
    env.reset()
    env.annotate(state=state)
    state[0] += 1
    env.step(0)
    env.close()
    assert not everything(buffer)["state"].any()
