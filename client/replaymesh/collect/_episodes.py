"""What a collector returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from replaymesh.collect._nested import joined, rows


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Episodes:
    """Whole episodes laid end to end: worker 0's in the order played, then worker 1's, etc."""

    #: One row per step: `obs`, `action`, `reward`, `next_obs`, `terminated`, `truncated`, and any
    #: `info` and extra fields of the policy.
    data: dict[str, Any]
    #: The steps in each episode.
    lengths: np.ndarray
    #: The worker that played each episode.
    workers: np.ndarray
    #: The version of the parameters that played them all, or 0 if none were set.
    version: int

    def __len__(self) -> int:
        """The number of episodes."""
        return len(self.lengths)

    def __getitem__(self, field: str) -> Any:
        if field not in self.data:
            raise KeyError(
                f"the episodes have no field {field!r}, only {list(self.data)}. For single"
                " episodes, use list(episodes)"
            )
        return self.data[field]

    def __contains__(self, field: object) -> bool:
        return field in self.data

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Each episode's part of `data`, as views."""
        for end, length in zip(np.cumsum(self.lengths), self.lengths, strict=True):
            yield rows(self.data, slice(end - length, end))

    @property
    def returns(self) -> np.ndarray:
        """Each episode's undiscounted sum of rewards."""
        starts = np.cumsum(self.lengths) - self.lengths
        return np.add.reduceat(self.data["reward"], starts, dtype=np.float64)

    @property
    def last_obs(self) -> Any:
        """The observation after each episode's last step; never that of the following reset."""
        return rows(self.data["next_obs"], np.cumsum(self.lengths) - 1)


def assemble(played: list[list[dict[str, Any]]], version: int) -> Episodes:
    """Join each worker's episodes, in which `obs` has one more row and stands in for `next_obs`."""
    episodes = [episode for by_worker in played for episode in by_worker]
    lengths = [len(episode["reward"]) for episode in episodes]
    observations = joined([each["obs"] for each in episodes], [n + 1 for n in lengths], ("obs",))
    before = np.arange(sum(lengths)) + np.repeat(np.arange(len(episodes)), lengths)
    steps = joined([{**episode, "obs": None} for episode in episodes], lengths)
    return Episodes(
        data=steps
        | {"obs": rows(observations, before), "next_obs": rows(observations, before + 1)},
        lengths=np.array(lengths),
        workers=np.repeat(np.arange(len(played)), [len(by_worker) for by_worker in played]),
        version=version,
    )
