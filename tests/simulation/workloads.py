"""Tables and their data. Every value follows from its step's number, so any row can be checked."""

import dataclasses

import numpy as np

import replaymesh as rm

EPISODE_STEPS = 6
_FRAME_BYTES = 1024
_STACK = {"obs": {"stack": 3, "compress": True}}


def episode_numbers(writer, episode, envs):
    """[time, env]. A number's last digit is its step's place in the episode."""
    episodes = (writer * 1000 + episode) * 10 + np.arange(envs)
    return episodes * 10 + np.arange(EPISODE_STEPS)[:, None]


def _frames(numbers):
    """An episode's frames are nearly alike, so they are stored as differences."""
    frames = np.empty((*numbers.shape, _FRAME_BYTES), np.uint8)
    frames[...] = (numbers // 10 % 251)[..., None]
    frames[..., :8] = np.ascontiguousarray(numbers[..., None]).view(np.uint8)
    return frames


def _stacks(numbers):
    return _frames(np.maximum(numbers[..., None] + [-2, -1, 0], (numbers // 10 * 10)[..., None]))


def latents(numbers, items, version):
    """Two mutable fields, one of them large. They name their step, and the update that set them."""
    tag = np.stack(np.broadcast_arrays(numbers, items, version), -1)
    return {"tag": tag, "latent": np.tile(tag, 20)}


def _check_latents(batch):
    """An item shows an update of itself in every step that no later one has changed, or in none."""
    numbers, tag = batch["number"], batch["tag"]
    assert (batch["latent"] == np.tile(tag, 20)).all() and (tag[..., 0] == numbers).all()
    for items, versions, first in zip(tag[..., 1], tag[..., 2], numbers[:, 0], strict=True):
        if len(own := set(versions[items == first])):
            assert len(own) == 1 and versions.all(), f"a torn update: {items}, {versions}"


@dataclasses.dataclass(frozen=True)
class Workload:
    table: rm.Table
    #: Steps of this many bytes are large enough for a write to need a reservation.
    padding_bytes: int = 8
    #: How many items to write before anything goes wrong.
    prefill: int = 0
    #: Whether more is written than the table holds.
    evicts: bool = False

    def spilling(self):
        """With values that are large enough for that."""
        fields = dict(self.table.fields)
        if "obs" in fields:
            fields["obs"] = dataclasses.replace(fields["obs"], compress=False)
        table = dataclasses.replace(self.table, spill=True, fields=fields)
        padding_bytes = max(self.padding_bytes, 300 if self.prefill else 1500)
        return dataclasses.replace(self, table=table, padding_bytes=padding_bytes)

    def steps(self, numbers):
        steps = {
            "number": numbers,
            "padding": (numbers[..., None] % 256).astype(np.uint8).repeat(self.padding_bytes, -1),
            "reward": np.ones(numbers.shape, np.float32),
            "terminated": numbers % 10 == EPISODE_STEPS - 1,
        }
        for name in {"obs", "goal"} & set(self.table.fields):
            steps |= {name: _frames(numbers), f"next_{name}": _frames(numbers + 1)}
        if "latent" in self.table.fields:
            steps |= latents(numbers, 0, 0)
        return dict(sorted(steps.items()))

    def items(self, numbers):
        """The numbers of the steps at which these episodes' items start."""
        length = {"step": 1, "sequence": self.table.length, "episode": EPISODE_STEPS}
        return numbers[: EPISODE_STEPS + 1 - length[self.table.item]].ravel().tolist()

    def check(self, batch):
        """Check every value, and return the items."""
        table, numbers = self.table, batch["number"]
        assert (batch["padding"] == numbers[..., None] % 256).all()
        ahead = np.minimum(table.n_step or 1, EPISODE_STEPS - numbers % 10)
        assert (batch["reward"] == ahead).all()
        assert (batch["terminated"] == (numbers % 10 + ahead == EPISODE_STEPS)).all()
        if "goal" in table.fields:
            future = numbers + batch["future_steps"]
            assert (future >= numbers).all() and (future % 10 < EPISODE_STEPS).all()
            assert (batch["future_goal"] == _frames(future + 1)).all()
        if "latent" in table.fields:
            _check_latents(batch)
        if "obs" in table.fields:
            assert (batch["obs"] == _stacks(numbers)).all()
            assert (batch["next_obs"] == _stacks(numbers + ahead)).all()
        if table.item == "step":
            return numbers.tolist()
        rows = numbers.reshape(len(batch.ids), -1)
        assert (np.diff(rows) == 1).all()
        return rows[:, 0].tolist()


_ROOMY = 100_000
WORKLOADS = {
    "steps": Workload(rm.Table(capacity=_ROOMY, min_size=20)),
    "large": Workload(rm.Table(capacity=_ROOMY, sampler="uniform"), padding_bytes=3000),
    "stacks": Workload(rm.Table(capacity=_ROOMY, n_step=3, gamma=1, fields=_STACK)),
    "sequences": Workload(
        rm.Table(capacity=_ROOMY, item="sequence", length=4, boundary="drop", fields=_STACK)
    ),
    "episodes": Workload(rm.Table(capacity=_ROOMY, item="episode")),
    "queue": Workload(
        rm.Table(capacity=48, sampler="fifo", max_times_sampled=1, when_full="block")
    ),
    "reuse": Workload(rm.Table(capacity=_ROOMY, max_times_sampled=2)),
    "ratio": Workload(rm.Table(capacity=_ROOMY, min_size=12, samples_per_insert=1, tolerance=16)),
    "nearly-full": Workload(rm.Table(capacity=2000), prefill=1800),
    "evicting": Workload(
        rm.Table(
            capacity=60, n_step=3, gamma=1, remover="lowest", priority_decay=0.9, fields=_STACK
        ),
        evicts=True,
    ),
}
_LATENTS = {"latent": {"mutable": True}, "tag": {"mutable": True}, **_STACK}
_SEQUENCES = {"item": "sequence", "length": 4, "boundary": "drop", "fields": _LATENTS}
_GOALS = {"n_step": 3, "gamma": 1, "fields": {"goal": {"future": True}, **_STACK}}
WORLD_MODEL_WORKLOADS = {
    "latents": Workload(rm.Table(capacity=_ROOMY, **_SEQUENCES)),
    "evicted latents": Workload(rm.Table(capacity=40, remover="lowest", **_SEQUENCES), evicts=True),
    "goals": Workload(rm.Table(capacity=_ROOMY, **_GOALS)),
    "evicted goals": Workload(rm.Table(capacity=60, remover="lowest", **_GOALS), evicts=True),
}
