"""Steps whose bytes follow from their stream and number, so that any item can be checked."""

import dataclasses

import numpy as np

#: Each item's entry in the index, or its state and arrival in an archive, takes at most this.
INDEX_BYTES = {"fifo": 80, "other": 160}
FACTOR = 1.15
_NOISE = np.random.default_rng(0).integers(0, 256, (1 << 20) + (1 << 16), np.uint8)


@dataclasses.dataclass(frozen=True)
class Streams:
    """A step is `tag`, which names its stream and number, and `obs`, which does not compress."""

    obs_bytes: int
    stack: int = 1
    has_next: bool = False
    length: int = 1
    stride: int = 1

    @property
    def step_bytes(self):
        return self.obs_bytes + 8

    @property
    def reach(self):
        """How many steps an item needs."""
        return self.length + self.stack - 1 + self.has_next

    def settings(self):
        settings = {"fields": {"obs": {"stack": self.stack}}} if self.stack > 1 else {}
        if self.length > 1:
            settings |= {"item": "sequence", "length": self.length, "stride": self.stride}
        return settings

    def obs(self, tags):
        windows = np.lib.stride_tricks.sliding_window_view(_NOISE, self.obs_bytes)
        return windows[tags * 40_503 % 65_521]

    def steps(self, streams, begin, end):
        """[time, stream]"""
        tags = (np.asarray(streams, np.int64) << 32) + np.arange(begin, end)[:, None]
        steps = {"tag": tags, "obs": self.obs(tags)}
        return steps | ({"next_obs": self.obs(tags + 1)} if self.has_next else {})

    def first_tags(self, buffer):
        """Of every item's first step, oldest item first within each shard."""
        batches = buffer.scan(4096, fields=["tag"])
        return np.concatenate([b["tag"].reshape(len(b.ids), -1)[:, 0] for b in batches])

    def check_items(self, buffer):
        item_bytes = self.obs_bytes * self.length * self.stack * (1 + self.has_next)
        for batch in buffer.scan(max(1, (4 << 20) // item_bytes)):
            tags = batch["tag"].reshape(len(batch.ids), -1)
            assert (tags == tags[:, :1] + np.arange(self.length)).all()
            for name, ahead in [("obs", 0), ("next_obs", 1)][: 1 + self.has_next]:
                frames = tags[..., None] + ahead + np.arange(1 - self.stack, 1)
                frames = np.maximum(frames, (tags >> 32 << 32)[..., None])
                assert np.array_equal(batch[name].ravel(), self.obs(frames).ravel())

    def needed_bytes(self, first_tags):
        """Of the distinct steps that these items show."""
        tags = first_tags[:, None] + np.arange(1 - self.stack, self.length + self.has_next)
        return len(np.unique(np.maximum(tags, (first_tags >> 32 << 32)[:, None]))) * self.step_bytes
