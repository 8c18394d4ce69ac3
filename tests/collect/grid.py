"""A 4x4 grid with holes and a table policy, whose episodes are known. Worker pods import it too."""

import time

import numpy as np

POLICY = [2, 2, 1, 0, 3, 1, 1, 1, 2, 2, 1, 1, 1, 2, 2, 1]
HOLES, GOAL = {5, 7, 11, 12}, 15
MOVES = [(0, -1), (1, 0), (0, 1), (-1, 0)]


class Grid:
    step_seconds = 0

    def set_task(self, task):
        self.step_seconds = task["step_seconds"]

    def reset(self, *, seed=None):
        self.state = 0
        return self.state, {}

    def step(self, action):
        if self.step_seconds:
            print("stepping slowly", flush=True)
            time.sleep(self.step_seconds)
        row, column = np.clip(np.add(divmod(self.state, 4), MOVES[action]), 0, 3)
        self.state = int(4 * row + column)
        ended = self.state in HOLES or self.state == GOAL
        return self.state, int(self.state == GOAL), ended, False, {}


class TablePolicy:
    def set_parameters(self, table):
        self.table = table

    def act(self, obs):
        return self.table[obs]


def factory(seed):
    return Grid(), TablePolicy()


def assert_walked_to_the_goal(episodes, count):
    assert episodes.lengths.tolist() == [6] * count
    assert episodes["obs"].tolist() == [0, 1, 2, 6, 10, 14] * count
    assert episodes["action"].tolist() == [2, 2, 1, 1, 1, 2] * count
    assert episodes["reward"].tolist() == [0, 0, 0, 0, 0, 1] * count
    assert episodes["next_obs"].tolist() == [1, 2, 6, 10, 14, 15] * count
    assert episodes["terminated"].tolist() == ([False] * 5 + [True]) * count
    assert not episodes["truncated"].any()
    assert episodes.last_obs.tolist() == [15] * count
    assert episodes.returns.tolist() == [1] * count
