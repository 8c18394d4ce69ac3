"""The programs in the manual's pages on these extras run as they stand."""

import re
import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.vec_env import StackedObservations

from tests.integrations.learning_curves import ROOT

PROGRAMS = {
    f"{page}-{number}": code
    for page in ("collector", "integrations", "jax", "torchrl")
    for number, code in enumerate(
        re.findall(r"```python\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text(), re.DOTALL)
    )
}
PRINTS = {
    "collector-0": "200.0 (1200, 4) 1200\n",
    "integrations-0": "(32, 4)\n",
    "integrations-1": "",
    "integrations-2": "",
    "jax-0": "[1. 2.]\n",
    "jax-1": "(4, 10) (4, 10, 16) 16\n",
    "torchrl-0": "torch.Size([64, 4]) 200\n",
    "integrations-3": "",
}


@pytest.mark.parametrize("name", sorted(PROGRAMS.keys() | PRINTS.keys()))
def test_a_program_runs(name, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAMS[name])
    done = subprocess.run([sys.executable, tmp_path / "program.py"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, PRINTS[name]), done.stderr


def test_the_atari_recipe_describes_the_stacks_of_vec_frame_stack():
    stacker = StackedObservations(1, 4, spaces.Box(0, 255, (84, 84, 1), np.uint8))
    (stack,) = stacker.reset(np.ones((1, 84, 84, 1), np.uint8))
    assert stack[..., -1].all() and not stack[..., :-1].any()
