"""Each example runs as a user would run it, and learns."""

import re
import runpy

import numpy as np
import pytest

from tests.integrations.learning_curves import ROOT, run_example


def learnt(name):
    """The progress lines, and the figure that the last line ends with."""
    process, progress = run_example(name, "--seed", 0)
    assert process.returncode == 0, process.stdout + process.stderr
    assert "Traceback" not in process.stderr
    return progress, float(re.findall(r"-?\d+\.\d+", process.stdout.splitlines()[-1])[-1])


def test_apex_balances_the_pole_at_its_replay_ratio():
    progress, score = learnt("apex_cartpole")
    assert score >= 400
    # 8 draws for each step after the first 2,000, give or take tolerance and what is in flight.
    last = progress[-1]
    assert last["replayed"] == pytest.approx(8 * (last["steps"] - 2000), abs=15_000)


def test_ddpg_learns_from_the_populations_steps():
    progress, score = learnt("erl_pendulum")
    assert progress[0]["ddpg"] < -800
    assert score > -400
    # Six workers store one episode each. Test episodes are not stored.
    assert all(row["steps"] == 6 * 200 * row["generation"] for row in progress)


def test_recurrent_replay_learns_what_one_step_replay_cannot():
    progress, _ = learnt("recurrent_recall")
    assert progress[-1]["recurrent"] >= 0.95
    assert max(row["one-step"] for row in progress) < 0.6


def test_the_recurrent_learner_writes_each_state_back_to_its_own_step():
    example = runpy.run_path(str(ROOT / "examples" / "recurrent_recall.py"))

    def states_around_an_update(change):
        agent = example["Agent"](0, remembers=True)
        agent.collect()
        (before,) = agent.buffer.steps(1000)
        agent.network = {name: change * weights for name, weights in agent.network.items()}
        agent.update()
        (after,) = agent.buffer.steps(1000)
        return np.abs(after["state"] - before["state"]).max(axis=1)

    # The actor's own weights give the actor's states again, unless they land on other steps.
    assert states_around_an_update(change=1).max() < 1e-5
    assert np.mean(states_around_an_update(change=2) > 1e-3) > 0.2


def test_grpo_rises_from_chance_on_fresh_groups():
    progress, score = learnt("async_grpo")
    assert progress[0]["reward"] < 0.2
    assert score >= 0.8
    # The table holds 4 batches, of which one is being trained on.
    assert 0 < progress[-1]["mean-lag"] <= 4


def test_an_example_that_has_not_learnt_fails():
    process, _ = run_example("apex_cartpole", "--max-updates", 10)
    assert process.returncode == 1
    assert "did not reach 400" in process.stdout
