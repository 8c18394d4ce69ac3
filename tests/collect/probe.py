"""An environment and a policy that show what they were given, and misbehave on request."""

import os
import signal
import time
from pathlib import Path

import numpy as np


class Probe:
    """By default, an episode lasts 1 or 9 steps with equal chance."""

    def __init__(self):
        self.task = {}

    def set_task(self, task):
        self.task = task

    def reset(self, *, seed=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.left = self.task.get("length") or self.rng.choice([1, 9])
        self.frame = np.zeros(self.task.get("frame_size", 2), np.uint8)  # Reused for every step.
        return self.observe(), {}

    def observe(self):
        return {"frame": self.frame, "pair": (self.rng.random(), f"{self.left} left")}

    def step(self, action):
        time.sleep(self.task.get("step_seconds", 0))
        self.frame += 1
        self.left -= 1
        return self.observe(), 0.5, self.left == 0, False, {"goal": self.task.get("goal", -1)}


class Mirror:
    """Its action is the parameter `value`."""

    def __init__(self, seed):
        self.seed, self.parameters = seed, {"value": 0}

    def set_parameters(self, parameters):
        self.parameters = parameters

    def reset(self):
        self.steps = 0

    def act(self, obs):
        self.steps += 1
        if "raise" in self.parameters:
            raise KeyError(self.parameters["raise"])
        if "quit" in self.parameters:
            raise SystemExit(self.parameters["quit"])
        if "exit" in self.parameters:
            os._exit(self.parameters["exit"])
        if "signal_once" in self.parameters and self.steps == 2:
            marker, name = self.parameters["signal_once"]
            if not Path(marker).exists():
                Path(marker).write_text(str(os.getpid()))
                os.kill(os.getpid(), signal.Signals[name])
        return self.parameters["value"]

    def extras(self):
        return {"seed": self.seed, "pid": os.getpid(), "t": self.steps, "draw": np.random.random()}


def factory(seed):
    return Probe(), Mirror(seed)


def by_worker(episodes, field):
    """The one value that each worker's steps have in this field."""
    workers = np.repeat(episodes.workers, episodes.lengths)
    return [np.unique(episodes[field][workers == i]).item() for i in np.unique(workers)]
