"""What the fixtures hold of the features of release 0.2.0. As with sample.py, only ever add."""

import dataclasses

import ml_dtypes
import numpy as np

import replaymesh as rm
from tests.release.sample import plain

_NUMBERS = np.arange(6)
#: Each is of one grey, which every version of the JPEG codec gives back exactly.
_FRAMES = np.full((7, 16, 16, 3), 32, np.uint8) * np.arange(7, dtype=np.uint8).reshape(7, 1, 1, 1)
_ENDS = _NUMBERS % 3 == 2

_CAMERAS = rm.Table(
    name="cameras",
    capacity=10,
    n_step=2,
    spill=True,
    roles={"reward": "rew", "next": "*_next"},
    fields={"obs": {"compress": "jpeg", "stack": 2}, "cost": {"n_step": "sum"}},
)
_LATENTS = rm.Table(
    name="latents",
    capacity=10,
    item="sequence",
    length=3,
    boundary="overhang",
    fields={"small": {"mutable": True}, "large": {"mutable": True}},
)
_GOALS = rm.Table(name="goals", capacity=10, fields={"goal": {"future": True}})
_ROLLOUTS = rm.Table(
    name="rollouts",
    capacity=10,
    item="group",
    sampler="fifo",
    max_times_sampled=2,
    stages=["generate", "score"],
    max_attempts=5,
    fields={
        "chat": {"dtype": "json", "shared": True},
        "tools": {"dtype": "str", "ragged": True},
        "tokens": {"dtype": "int32", "ragged": True, "stage": "generate"},
        "reward": {"dtype": "float32", "stage": "score"},
    },
)
TABLES = [_CAMERAS, _LATENTS, _GOALS, _ROLLOUTS]
TOPIC, VERSION = "model", 3
VALUE = {"wide": np.arange(3000, dtype=np.int32), "narrow": np.ones(4, ml_dtypes.bfloat16)}


def _fill_cameras(buffer):
    numbers = _NUMBERS.astype(np.float32)
    frames = {"obs": _FRAMES[:-1], "obs_next": _FRAMES[1:]}
    buffer.extend({**frames, "rew": numbers, "cost": numbers / 2, "done": _ENDS})


def _fill_latents(buffer):
    zeros = {"small": np.zeros(6, np.float32), "large": np.zeros((6, 100), np.float32)}
    buffer.extend({**zeros, "terminated": {"a": _ENDS, "b": _NUMBERS % 3 > 0}})
    values = {"small": np.full((1, 2), 7, np.float32), "large": np.ones((1, 2, 100), np.float32)}
    assert buffer.update(next(buffer.scan()).ids[:1], values, start=1) == 1


def _fill_goals(buffer):
    buffer.extend({"goal": _NUMBERS, "next_goal": _NUMBERS + 1, "terminated": _ENDS})


def _fill_rollouts(buffer):
    """Leaves a group that has been delivered once, a claimed one, and one at the first stage."""
    for number in range(3):
        buffer.extend({"chat": [{"role": "user", "n": number}], "tools": [["é", ""], ["b"]]})
    tokens = rm.Ragged(np.arange(10, dtype=np.int32), [1, 2, 3, 4])
    assert buffer.update(buffer.claim("generate", 2).ids, {"tokens": tokens}) == 2
    assert buffer.update(buffer.claim("score", 2, lease=0.5).ids[:1], {"reward": [0.5, 1]}) == 1
    assert buffer.ack(buffer.sample(1, lease=60).ids) == 1


_FILLS = {
    "cameras": _fill_cameras,
    "latents": _fill_latents,
    "goals": _fill_goals,
    "rollouts": _fill_rollouts,
}


def fill(buffer):
    _FILLS[buffer.settings.name](buffer)
    buffer.flush()


def in_memory(table):
    return dataclasses.replace(table, spill=None)


def items_in(buffer):
    """Without what is drawn at random."""
    (batch,) = buffer.scan()
    if "future_steps" in batch:
        assert (batch["future_goal"] == batch["next_goal"] + batch["future_steps"]).all()
    data = {name: value for name, value in batch.data.items() if not name.startswith("future_")}
    return plain((data, batch.lengths, batch.mask, batch.stages))


def episodes_in(steps):
    """Of a StepBatch. Their own order is not defined."""

    def rows(column, chosen):
        if isinstance(column, dict):
            return {name: rows(each, chosen) for name, each in column.items()}
        return plain(column[chosen])

    columns = {**steps.data, "index": steps.indices}
    places = [np.flatnonzero(steps.episodes == each) for each in np.unique(steps.episodes)]
    return sorted([rows(columns, chosen) for chosen in places], key=repr)


def steps_in(buffer):
    (steps,) = buffer.steps()
    return episodes_in(steps)
