"""The data that every contender stores, and the checks of what comes back.

A workload is a recording that writers go round and round. Each step carries its own place in the
recording, so a sampled row can be compared with the original, byte for byte.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Step = dict[str, Any]

ALPHA = 0.6
BETA = 0.4
STACK = 4
SEQUENCE_LENGTH = 80
WORK_DIRECTORY = Path(__file__).resolve().parent.parent / "build" / "bench"
CAMERA_RECORDINGS = WORK_DIRECTORY / "cameras"
CAMERA_SIDES = (128, 224)
EPISODE_LENGTHS = (50, 1000)
_SEQUENCES = {"item": "sequence", "length": SEQUENCE_LENGTH, "stride": 40, "boundary": "drop"}


class WrongData(Exception):
    """A contender returned something other than what was written."""


def expect(name: str, got: Array, wanted: Array) -> None:
    if got.dtype != wanted.dtype or not np.array_equal(got, wanted):
        raise WrongData(f"{name} is not what was written (got {got.dtype}{list(got.shape)})")


class Workload:
    """`length` steps, which end with an episode."""

    length: int
    capacity: int
    #: The settings of a ReplayMesh table for it, as in a manifest.
    table: Mapping[str, Any] = {}
    _columns: Mapping[str, Array]

    def written(self, places: Array) -> Step:
        """The steps at these places, as columns."""
        return {name: column[places] for name, column in self._columns.items()}

    def places(self, batch: Mapping[str, Any]) -> Array:
        """Where in the recording the batch's rows say they come from."""
        return np.asarray(batch["action"], np.int64)

    def sampled(self, places: Array) -> Step:
        return self.written(places)

    def chunks(self, size: int) -> list[Step]:
        """The recording as columns of at most this many steps."""
        return [self.written(places) for places in np.arange(self.length).reshape(-1, size)]

    def steps(self) -> list[Step]:
        """One at a time, with scalars as an environment returns them."""
        columns = self.written(np.arange(self.length))
        rows = (column.tolist() if column.ndim == 1 else column for column in columns.values())
        return [dict(zip(columns, row, strict=True)) for row in zip(*rows, strict=True)]

    def packed(self) -> Array:
        """Each step but its frames as one row of floats: the fastest layout for the peers."""
        return np.column_stack(list(self._columns.values())).astype(np.float32)

    def check(self, batch: Mapping[str, Any], rows: int) -> None:
        places = self.places(batch)
        if len(places) != rows or not 0 <= places.min() <= places.max() < self.length:
            raise WrongData(f"the batch does not hold {rows} rows of the recording")
        if len(np.unique(places)) < rows // 2:
            raise WrongData("most of the batch's rows are repeats")
        if places.ndim == 2:
            expect("the order of a sequence", places, places[:, :1] + np.arange(SEQUENCE_LENGTH))
        self.compare(batch, places)

    def compare(self, batch: Mapping[str, Any], places: Array) -> None:
        for name, wanted in self.sampled(places).items():
            expect(name, batch[name], wanted)


class Vector(Workload):
    """Continuous control: 17 observations and 6 actions, in episodes of 1,000 steps."""

    length = 16_000
    capacity = 1_000_000

    def __init__(self) -> None:
        random = np.random.default_rng(0)
        states = random.standard_normal((self.length // 1000, 1001, 17), np.float32)
        action = random.standard_normal((self.length, 6), np.float32)
        action[:, 0] = np.arange(self.length)
        self._columns = {
            "obs": states[:, :-1].reshape(-1, 17),
            "next_obs": states[:, 1:].reshape(-1, 17),
            "action": action,
            "reward": random.standard_normal(self.length, np.float32),
            "terminated": np.arange(self.length) % 1000 == 999,
        }

    def places(self, batch: Mapping[str, Any]) -> Array:
        return np.asarray(batch["action"][..., 0], np.int64)

    @staticmethod
    def unpack(rows: Array) -> Step:
        return {
            "obs": rows[:, :17],
            "next_obs": rows[:, 17:34],
            "action": rows[:, 34:40],
            "reward": rows[:, 40],
            "terminated": rows[:, 41] != 0,
        }


class VectorSequences(Vector):
    capacity = 24_000
    table = _SEQUENCES


class Goals(Vector):
    """Vector steps with a goal of 3 numbers, in episodes of this length."""

    def __init__(self, episode_length: int, has_future: bool) -> None:
        super().__init__()
        self.table = {"fields": {"goal": {"future": True}}} if has_future else {}
        columns = self._columns
        self._left = (-1 - np.arange(self.length)) % episode_length
        goals = {"goal": columns["obs"][:, :3] + 1, "next_goal": columns["next_obs"][:, :3] + 1}
        self._columns = {**columns, **goals, "terminated": self._left == 0}

    def compare(self, batch: Mapping[str, Any], places: Array) -> None:
        super().compare(batch, places)
        if self.table:
            ahead = batch["future_steps"]
            if not ahead.any() or (ahead > self._left[places]).any():
                raise WrongData("the future steps are not those of the rows' episodes")
            expect("future_goal", batch["future_goal"], self._columns["next_goal"][places + ahead])


class Dreamer(Workload):
    """DreamerV3's step: an image of noise, and a latent state that the learner writes back."""

    length = 1000
    capacity = 20_000
    table: Mapping[str, Any] = {
        "item": "sequence",
        "length": 65,
        "boundary": "cross",
        "sampler": "uniform",
        "fields": {"latent": {"mutable": True}},
    }

    def __init__(self) -> None:
        random = np.random.default_rng(0)
        self._columns = {
            "image": random.integers(256, size=(self.length, 64, 64, 3), dtype=np.uint8),
            "latent": random.standard_normal((self.length, 10_240), np.float32),
            "action": np.arange(self.length),
            "terminated": np.arange(self.length) % 500 == 499,
        }

    def check(self, batch: Mapping[str, Any], rows: int) -> None:
        """The learner changes the first number of a latent state, and writes all of it back."""
        places = self.places(batch)
        expect("the order of a sequence", places, (places[:, :1] + np.arange(65)) % self.length)
        expect("image", batch["image"], self._columns["image"][places])
        expect("latent", batch["latent"][..., 1:], self._columns["latent"][places, 1:])


class Atari(Workload):
    """Real frames with still backgrounds. A sampled item has `obs` and `next_obs` as stacks."""

    recording = WORK_DIRECTORY / "atari.npz"
    length = capacity = 60_000
    table: Mapping[str, Any] = {"fields": {"obs": {"stack": STACK}}}

    def __init__(self) -> None:
        with np.load(self.recording) as recording:
            self.frames = recording["frames"]
            self.frame = recording["frame"]
            self.episode_start = recording["episode_start"]
            self._columns = {
                "action": np.arange(self.length),
                **{name: recording[name] for name in ("reward", "terminated", "truncated")},
            }

    def scalars(self, places: Array) -> Step:
        return super().written(places)

    def written(self, places: Array) -> Step:
        frame = self.frame[places]
        return {
            "obs": self.frames[frame],
            "next_obs": self.frames[frame + 1],
            **self.scalars(places),
        }

    def steps(self) -> list[Step]:
        # Views, so that a step's `next_obs` is the following step's `obs`, as it is for an actor.
        scalars = {name: column.tolist() for name, column in self._columns.items()}
        return [
            {"obs": self.frames[frame], "next_obs": self.frames[frame + 1]}
            | {name: values[place] for name, values in scalars.items()}
            for place, frame in enumerate(self.frame)
        ]

    def sampled(self, places: Array) -> Step:
        span = self.frame[places, None] + np.arange(1 - STACK, 2)
        frames = self.frames[np.maximum(span, self.episode_start[places, None])]
        return {"obs": frames[:, :-1], "next_obs": frames[:, 1:], **self.scalars(places)}

    @staticmethod
    def unpack(rows: Array) -> Step:
        return {
            "action": rows[:, 0].astype(np.int64),
            "reward": rows[:, 1],
            "terminated": rows[:, 2] != 0,
            "truncated": rows[:, 3] != 0,
        }


class ScrollingAtari(Atari):
    """River Raid, in which the whole picture moves."""

    recording = WORK_DIRECTORY / "scrolling.npz"
    length = capacity = 20_000


class AtariSequences(Atari):
    """As R2D2 stores them: single frames, and no `next_obs`."""

    capacity = 1_200
    table = _SEQUENCES

    def written(self, places: Array) -> Step:
        return {"obs": self.frames[self.frame[places]], **self.scalars(places)}

    def sampled(self, places: Array) -> Step:
        return self.written(places)


class Tokens(Workload):
    """A language model's completions: 16 to 2,048 tokens, each with its log-probability."""

    length = 2_000
    capacity = 20_000
    table: Mapping[str, Any] = {
        "fields": {"tokens": {"ragged": True}, "log_probs": {"ragged": True}}
    }

    def __init__(self) -> None:
        random = np.random.default_rng(0)
        self._steps: list[Step] = [
            {
                "tokens": random.integers(0, 128_000, size, np.int32),
                "log_probs": -random.random(size, np.float32),
                "action": place,
                "terminated": True,
            }
            for place, size in enumerate(random.integers(16, 2049, self.length))
        ]

    def steps(self) -> list[Step]:
        return self._steps

    def compare(self, batch: Mapping[str, Any], places: Array) -> None:
        for name in ("tokens", "log_probs"):
            for row, place in enumerate(places):
                expect(name, batch[name][row], self._steps[place][name])


class Cameras(Workload):
    """A robot's two cameras, each with its `next_` frame, so that an item shows four frames."""

    names = ("front", "wrist")
    length = capacity = 2_000
    episode_length = 200
    #: Of one camera. Each episode has one frame more than steps.
    frame_count = length + length // episode_length

    def __init__(self, side: int) -> None:
        # Mapped, so that the contenders share one copy.
        self.frames = np.asarray(np.load(CAMERA_RECORDINGS / f"{side}.npy", mmap_mode="r"))
        places = np.arange(self.length)
        #: Each step's own frame. Its next one follows.
        self.frame = places + places // self.episode_length
        self._columns = {
            "action": places,
            "reward": np.random.default_rng(0).standard_normal(self.length, np.float32),
            "terminated": (places + 1) % self.episode_length == 0,
        }

    def _views(self, own: Any, following: Any) -> Step:
        cameras = dict(zip(self.names, self.frames, strict=True))
        return {name: frames[own] for name, frames in cameras.items()} | {
            f"next_{name}": frames[following] for name, frames in cameras.items()
        }

    def chunks(self, size: int) -> list[Step]:
        episodes = np.arange(self.length).reshape(-1, self.episode_length)
        return [
            self._views(slice(first, last + 1), slice(first + 1, last + 2)) | self.written(places)
            for places, (first, last) in zip(
                episodes, self.frame[episodes[:, [0, -1]]], strict=True
            )
        ]

    def steps(self) -> list[Step]:
        pairs = zip(self.frame, super().steps(), strict=True)
        return [self._views(frame, frame + 1) | scalars for frame, scalars in pairs]

    def shown(self, camera: int, frame: int) -> Array:
        """What a batch should hold of this frame."""
        return np.asarray(self.frames[camera, frame])

    def compare(self, batch: Mapping[str, Any], places: Array) -> None:
        super().compare(batch, places)
        for camera, name in enumerate(self.names):
            for row, frame in enumerate(self.frame[places]):
                expect(name, batch[name][row], self.shown(camera, frame))
                expect(f"next_{name}", batch[f"next_{name}"][row], self.shown(camera, frame + 1))

    @staticmethod
    def unpack(rows: Array) -> Step:
        return {
            "action": rows[:, 0].astype(np.int64),
            "reward": rows[:, 1],
            "terminated": rows[:, 2] != 0,
        }


class JpegCameras(Cameras):
    """A batch must hold exactly what the bare library decodes from its own encoding."""

    table: Mapping[str, Any] = {"fields": {name: {"compress": "jpeg"} for name in Cameras.names}}

    def __init__(self, side: int) -> None:
        import simplejpeg  # the peers' environments lack it

        super().__init__(side)
        self.codec = simplejpeg
        # About 300 MB.
        self.capacity = 30_000 if side == 128 else 14_000

    @cached_property
    def encoded(self) -> list[list[bytes]]:
        """By camera and frame."""
        encode = partial(self.codec.encode_jpeg, quality=90, colorsubsampling="420")
        return [list(map(encode, camera)) for camera in self.frames]

    def shown(self, camera: int, frame: int) -> Array:
        return np.asarray(self.codec.decode_jpeg(self.encoded[camera][frame]))


WORKLOADS: Mapping[str, Callable[[], Workload]] = {
    "vector": Vector,
    "vector sequences": VectorSequences,
    **{f"goals {length}": partial(Goals, length, False) for length in EPISODE_LENGTHS},
    **{f"hindsight {length}": partial(Goals, length, True) for length in EPISODE_LENGTHS},
    "dreamer": Dreamer,
    "atari": Atari,
    "scrolling atari": ScrollingAtari,
    "atari sequences": AtariSequences,
    "tokens": Tokens,
    **{f"cameras {side} raw": partial(Cameras, side) for side in CAMERA_SIDES},
    **{f"cameras {side} JPEG": partial(JpegCameras, side) for side in CAMERA_SIDES},
}
