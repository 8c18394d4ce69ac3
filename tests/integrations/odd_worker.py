"""A collector's worker whose environment has the quirk that its task names."""

import collections
import dataclasses

import numpy as np
from gymnasium import spaces

Pose = collections.namedtuple("Pose", "x y")


@dataclasses.dataclass
class State:
    pose: Pose
    by_id: dict


def tensor(value, **options):
    import torch  # Only for the tasks that need it, since it is slow to import.

    return torch.tensor(value, **options)


def graph(t):
    links = np.zeros((t, 2), np.int32) if t else None
    return spaces.GraphInstance(np.full((t + 1, 2), t), np.full(t, t) if t else None, links)


OBSERVATIONS = {
    "tensors": lambda t, _: tensor([t, 0.5], requires_grad=True),
    "records": lambda t, _: State(Pose(t, -t), {7: t}),
    "list": lambda t, _: [t] * t,
    "tuple": lambda t, _: (t,) * t,
    "tuple by episode": lambda t, length: ({"at": t},) * length,
    "graph": lambda t, _: graph(t),
    "square": lambda t, _: np.zeros((t, t)),
    "one of": lambda t, _: (t % 2, np.zeros(2) if t % 2 else 0),
    "keys": lambda t, _: {f"key {t}": 0},
}


class Odd:
    """Episodes have 2 and 3 steps in turn. The observation and the reward are the step's number."""

    def set_task(self, task):
        self.task, self.length = task, 3

    def reset(self, *, seed=None):
        self.t, self.length = 0, 5 - self.length
        return self.observe() if self.task == "old reset" else (self.observe(), {})

    def observe(self):
        return OBSERVATIONS.get(self.task, lambda t, _: t)(self.t, self.length)

    def step(self, action):
        self.t += 1
        obs, ended, info = self.observe(), self.t == self.length, {"time": 1798212000 + self.t / 50}
        if self.t == 3:
            info |= {"cost": 0.5, "goal": {"name": "door", "at": np.ones(2)}}
        match self.task:
            case "tensors":
                return (
                    obs,
                    tensor(self.t * 1.0, requires_grad=True),
                    tensor([ended]),
                    tensor(0),
                    info,
                )
            case "restarts" if ended:
                return 0, self.t, True, False, {"final_obs": obs, "final_info": info, "cost": 9}
            case "quiet":
                info = {}
            case "old step":
                return obs, self.t, ended, info
            case "vector":
                return obs, np.ones(2), np.array([ended] * 2), np.zeros(2, bool), info
        return obs, self.t, ended, False, info


class Still:
    def act(self, obs):
        return 0


def factory(seed):
    return Odd(), Still()
