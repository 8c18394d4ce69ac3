"""The C++ store. cpp/store documents each part; packed arguments are little-endian arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_Bytes = bytes | memoryview

NO_ROOM: int
ID_COUNTER_BITS: int

class Cell:
    def __init__(
        self,
        storage: str,
        bytes: int,
        number: str,
        number_bytes: int,
        is_truncated: bool,
        image_row_bytes: int,
    ) -> None: ...

class Column:
    def __init__(
        self,
        role: str,
        cell: int,
        reads_following_row: bool,
        from_last_step: bool,
        first_step_only: bool,
        stack: int,
        number: str,
        number_bytes: int,
    ) -> None: ...

class ItemRules:
    def __init__(
        self,
        item: str,
        span: int,
        stride: int,
        boundary: str,
        gamma: float,
        td_lambda: float,
        advantage_priority: bool,
        reward: int | None,
        value: int | None,
        next_value: int | None,
        policy_version: int | None,
        done: int | None,
    ) -> None: ...

class Layout:
    def __init__(self, cells: list[Cell], columns: list[Column], rules: ItemRules, /) -> None: ...

class StepReader:
    def __init__(
        self,
        tree: Any,
        leaves: list[tuple[np.dtype[Any], tuple[int, ...], bool] | None],
        flatten: Callable[[Any], list[Any]],
        convert: Callable[[int, Any, tuple[int, ...]], Any],
        /,
    ) -> None: ...

class WriteQueue:
    def __init__(
        self, layout: Layout, reader: StepReader, num_envs: int | None, max_item_bytes: int, /
    ) -> None: ...
    def add(self, step: Any, priorities: Any, mask: Any, times: int, /) -> int:
        """0 if the steps are queued, 1 if their items are also due to be sent, or NO_ROOM."""
    def end_episodes(self, mask: NDArray[np.bool_] | None, /) -> None: ...
    def pack(
        self, max_items: int, max_bytes: int, block_items: int, block_bytes: int, /
    ) -> tuple[memoryview, int, bytes]: ...
    def forget_blocks(self) -> None: ...
    def acknowledge(self, count: int, /) -> None: ...
    def held(self) -> tuple[int, int, bool]:
        """Items, their bytes, and whether `add` would answer NO_ROOM."""
    def limit(self, max_items: int, max_bytes: int, /) -> None: ...
    def remind_after(self, more_bytes: int, /) -> bool:
        """Say when `add` next answers that items are due, and return whether any item is held."""

class IdCounter:
    next: int
    def __init__(self, next: int, /) -> None: ...

class Table:
    def __init__(
        self,
        layout: Layout,
        sampler: str,
        remover: str,
        max_times_sampled: int,
        ids: IdCounter,
        seed: int,
        /,
    ) -> None: ...
    def configure(
        self,
        capacity: int,
        alpha: float,
        epsilon: float,
        priority_decay: float,
        lowest_version: int,
        highest_version: int,
    ) -> None: ...
    def insert(
        self, batch: _Bytes, lane: int, skip: int, max_items: int, closes: bool, now: float, /
    ) -> int | None: ...
    def update(self, updates: _Bytes, /) -> None: ...
    def erase(self, ids: _Bytes, /) -> int: ...
    def shrink_to(self, max_bytes: int, may_evict: bool, /) -> None: ...
    def close_lane(self, lane: int, /) -> None: ...
    def close_blocks(self) -> None: ...
    def draw(
        self, count: int, seed: int, columns: bytes, max_bytes: int, now: float, /
    ) -> tuple[memoryview | None, bytes]:
        """An excerpt, or None if it would be too large; and the ids that are now leased."""
    def end_lease(self, ids: _Bytes, delivered: bool, /) -> None: ...
    def first_missing(self, ids: _Bytes, /) -> int | None: ...
    def get(self, ids: _Bytes, columns: bytes, max_bytes: int, /) -> memoryview | None: ...
    def ids_in_order(self, begin: int, end: int, max_items: int, /) -> bytes: ...
    def export(
        self,
        begin: int,
        end: int,
        max_items: int,
        max_bytes: int,
        block_items: int,
        block_bytes: int,
        skip_leased: bool,
        /,
    ) -> tuple[memoryview, bytes]:
        """A write batch that stands alone, and the ids of its items."""
    def measure(self) -> tuple[int, int, float, int, int]:
        """Items, those that could be drawn, their mass, bytes, and open blocks."""
    def next_id(self) -> int: ...
    def pinned_bytes(self) -> int: ...
    def take_counters(self) -> tuple[int, int, int, int, int, float]:
        """Evictions for capacity, memory and policy lag; stale updates; draws and their ages."""
    def record_changes(self) -> None: ...
    def take_changes(self) -> tuple[bytes, bytes, float]:
        """Runs of added ids, runs of removed ids, and the default priority that was used."""
    def take_unsaved(self, slot_count: int, /) -> tuple[bytes, bool]: ...
    def states_of(self, ids: _Bytes, /) -> bytes: ...
    def replay_insert(
        self,
        batch: _Bytes,
        lane: int,
        skip: int,
        count: int,
        closes: bool,
        now: float,
        id_runs: bytes,
        default_priority: float,
        /,
    ) -> None: ...
    def replay_export(self, batch: _Bytes, now: float, /) -> None: ...
    def replay_states(self, states: _Bytes, /) -> None: ...
    def replay_removal(self, id_runs: _Bytes, /) -> None: ...

class Projection:
    def __init__(
        self, layout: Layout, columns: list[tuple[int, np.dtype[Any], tuple[int, ...]]], /
    ) -> None: ...

class BatchJob:
    @property
    def bytes(self) -> int: ...
    def start(self) -> None:
        """Begin filling a large batch on another thread."""
    def finish(
        self, beta: float, /
    ) -> tuple[
        list[Any],
        NDArray[np.int64],
        NDArray[np.float32],
        NDArray[np.float64],
        NDArray[np.float64],
        NDArray[np.int64] | None,
    ]:
        """Columns, ids, weights, probabilities, priorities, and each item's number of steps."""

class Replies:
    def __init__(
        self, projection: Projection, excerpts: list[_Bytes], scales: list[float], owners: bytes, /
    ) -> None: ...
    def next_batch(self, count: int, /) -> BatchJob: ...

class UpdateQueue:
    def add(self, ids: Any, priorities: Any, /) -> int | None:
        """The new length, or None if the arguments must be converted first."""
    def take(self, shard: int, /) -> bytes: ...
    def shards(self) -> list[int]: ...
    def __len__(self) -> int: ...

def draw_batch(
    table: Table, updates: UpdateQueue, projection: Projection, count: int, seed: int, now: float, /
) -> BatchJob | None:
    """Apply shard 0's updates and draw, with no lease. None if nothing can be drawn."""

def deal_rows(
    shares: Sequence[float], batch_size: int, batches: int, seed: int, /
) -> tuple[bytes, list[int]]: ...
def split_values(values: Any, lengths: NDArray[np.int64], as_text: bool, /) -> list[Any]: ...
def release_idle_arrays() -> None: ...
