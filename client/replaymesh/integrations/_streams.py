"""Streams for trajectories that arrive in pieces, interleaved and in any number."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import replaymesh as rm
from replaymesh.model.batch import map_leaves

#: A writer is given a grid of steps with a mask, so one that is too wide copies much in vain.
_MAX_WIDTH = 64
_GRID_BYTES = 32 << 20
#: A trajectory may never go on, as after a collector's reset. The stalest beyond this many, or
#: beyond `CALLS_KEPT` times the most that one call has left open, are truncated.
LEAST_KEPT, CALLS_KEPT = 1024, 16

_Places = NDArray[np.intp]


class Piece(NamedTuple):
    """Consecutive steps of one trajectory."""

    trajectory: int
    #: Where they are among the steps of the call.
    places: _Places
    #: Stand for what the first step starts from, and for what the last leads to.
    origin: int
    destination: int
    #: Whether the flags of the last step end its episode.
    has_ended: bool


@dataclasses.dataclass
class Plan:
    #: By trajectory, the stalest first: its stream, and what its last step led to.
    open: dict[int, tuple[int, int]]
    free: list[int]
    count: int
    #: By stream: runs of steps. Each but the last is followed by a truncation.
    runs: dict[int, list[list[_Places]]] = dataclasses.field(default_factory=dict)
    #: Whether a trajectory went on from elsewhere than where it was left.
    has_jumped: bool = False

    def place(self, piece: Piece) -> None:
        if (known := self.open.pop(piece.trajectory, None)) is not None:
            stream, destination = known
            if piece.origin != destination:
                self.has_jumped = True
                self.truncate(stream)
        elif self.free:
            stream = self.free.pop()
        else:
            stream, self.count = self.count, self.count + 1
        self.runs.setdefault(stream, [[]])[-1].append(piece.places)
        if piece.has_ended:
            self.free.append(stream)
        else:
            self.open[piece.trajectory] = stream, piece.destination

    def truncate(self, stream: int) -> None:
        self.runs.setdefault(stream, [[]]).append([])

    def keep_open(self, most: int) -> None:
        for trajectory in list(self.open)[: max(0, len(self.open) - most)]:
            stream, _ = self.open.pop(trajectory)
            self.truncate(stream)
            self.free.append(stream)


class Streams:
    """For one thread at a time."""

    def __init__(self, buffer: rm.Buffer, timeout: float | None) -> None:
        self._buffer, self._timeout = buffer, timeout
        #: Each with the streams that are its environments.
        self._writers: dict[rm.Writer, range] = {}
        self._width = 0
        self._state = Plan({}, [], 0)
        self._kept = LEAST_KEPT
        self._checker: rm.Writer | None = None

    def check(self, steps: Any) -> None:
        """Raise what writing them would, since that may take several writes and truncations."""
        self._checker = self._checker or self._buffer.writer(timeout=self._timeout)
        self._checker.extend(steps, mask=False)

    def plan(self, pieces: Iterable[Piece]) -> Plan:
        """Writes nothing yet."""
        plan = Plan(dict(self._state.open), list(self._state.free), self._state.count)
        for piece in pieces:
            plan.place(piece)
        left_open = sum(stream in plan.runs for stream, _ in plan.open.values())
        self._kept = max(self._kept, CALLS_KEPT * left_open)
        plan.keep_open(self._kept)
        return plan

    def write(self, plan: Plan, steps: Any, priorities: Any, step_bytes: int) -> None:
        """Returns once later reads see the items, unless the table holds them back for a read."""
        while self._width < plan.count:
            streams = range(self._width, min(self._width + _MAX_WIDTH, plan.count))
            writer = self._buffer.writer(num_envs=len(streams), timeout=self._timeout)
            self._writers[writer], self._width = streams, streams.stop
        try:
            for writer, streams in self._writers.items():
                runs = [plan.runs.get(stream, []) for stream in streams]
                for turn in range(max(map(len, runs))):
                    places = [each[turn] if turn < len(each) else [] for each in runs]
                    self._write_grid(writer, places, steps, priorities, step_bytes)
                    if any(cuts := [turn + 1 < len(each) for each in runs]):
                        writer.end_episode(cuts)
        except BaseException:
            # After Ctrl-C, for one, no stream is known to be where its trajectory is.
            with contextlib.suppress(rm.Error):
                self._truncate_all()
            raise
        self._state = Plan(plan.open, plan.free, plan.count)
        self._catch_up()

    def _write_grid(
        self, writer: rm.Writer, places: list[Any], steps: Any, priorities: Any, step_bytes: int
    ) -> None:
        columns = {n: np.concatenate(each) for n, each in enumerate(places) if each}
        grid = np.full((max(map(len, columns.values()), default=0), len(places)), -1)
        for number, column in columns.items():
            grid[: len(column), number] = column
        height = max(1, _GRID_BYTES // (max(1, step_bytes) * len(places)))
        for top in range(0, len(grid), height):
            part = grid[top : top + height]
            pick = functools.partial(np.take, indices=part, axis=0)
            values = map_leaves(pick, steps)
            writer.extend(values, None if priorities is None else pick(priorities), part >= 0)

    def end_all(self) -> None:
        """Truncate every open trajectory."""
        self._truncate_all()
        self._catch_up()

    def _truncate_all(self) -> None:
        self._state = Plan({}, list(reversed(range(self._width))), self._width)
        for writer in self._writers:
            writer.end_episode()

    def _catch_up(self) -> None:
        session = self._buffer._session
        with session.lock:
            wait = session.begin_wait(self._timeout)
            for writer in self._writers:
                writer._catch_up(wait)

    def close(self, timeout: float | None) -> None:
        """Later steps get new writers."""
        writers, self._writers, self._width = self._writers, {}, 0
        self._state = Plan({}, [], 0)
        with contextlib.ExitStack() as stack:
            for writer in writers:
                stack.callback(writer.close, timeout)
