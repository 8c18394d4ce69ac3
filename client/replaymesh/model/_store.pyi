"""The C++ store. cpp/store documents each part; packed arguments are little-endian arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_Bytes = bytes | memoryview

NO_ROOM: int
IN_DOUBT: int
ID_COUNTER_BITS: int
#: What is smaller fits 32 bits, and is hardly an id.
SMALLEST_ID: int
#: An id that has been a float32 is a multiple of this.
ROUNDED_ID_STEP: int
#: Between the arrivals of one item of a write and the next.
ARRIVAL_STEP: int
#: The range of stream places, for `Table.export_streams`, that has every item.
ALL_STREAMS: bytes

#: A write batch that stands alone, its provenance, its items' ids, and the ranges that are left.
_Export = tuple[memoryview, bytes, bytes, bytes]
#: The size; evictions for capacity, memory and policy lag; runs of added and of removed ids, if
#: they are recorded; the default priority that was used; and evictions for the volume. All since
#: the last outcome.
_Outcome = tuple[int, int, int, int, bytes, bytes, float, int]
#: An excerpt, or None if it would be too large; ids; the sum of the items' ages; and a sidecar.
_Drawn = tuple[memoryview | None, bytes, float, bytes]

class Cell:
    def __init__(
        self,
        storage: str,
        bytes: int,
        number: str,
        number_bytes: int,
        flag: str,
        image_row_bytes: int,
        is_mutable: bool = False,
        is_shared: bool = False,
        stage: int = 0,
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

#: A column, and the index of one number in its value.
_Element = tuple[int, int]

#: Its three flags, and which of them it shares with all other agents.
_Agent = tuple[Sequence[_Element | None], Sequence[bool]]

class EndMark:
    def __init__(
        self,
        kind: str,
        is_inverted: bool,
        doubts_set_if_terminated: bool,
        doubts_unset_if_terminated: bool,
        doubts_set_if_truncated: bool,
        is_stale_if_set: bool,
        elements: Sequence[_Element],
    ) -> None: ...

class EndRules:
    def __init__(
        self,
        agents: Sequence[_Agent],
        whole: _Agent | None,
        done_ends_all: bool,
        marks: Sequence[EndMark],
        continuous_cell: int | None,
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
        ends: EndRules,
    ) -> None: ...

class Layout:
    #: About how many steps are held twice where a stream is cut.
    repeated_rows: int
    def __init__(self, cells: list[Cell], columns: list[Column], rules: ItemRules, /) -> None: ...

class StepReader:
    def __init__(
        self,
        tree: Any,
        leaves: list[tuple[np.dtype[Any], tuple[int, ...], bool, float] | None],
        flatten: Callable[[Any, int], list[Any]],
        convert: Callable[[int, Any, tuple[int, ...]], Any],
        jpeg_columns: list[int],
        encode: Callable[[list[Any], tuple[int, ...], Any], list[Any]],
        /,
    ) -> None: ...

class WriteQueue:
    def __init__(
        self,
        layout: Layout,
        reader: StepReader,
        num_envs: int | None,
        max_item_bytes: int,
        seed: int,
        doubts: list[tuple[str, Any]],
        makes_groups: bool,
        /,
    ) -> None: ...
    def add(self, step: Any, priorities: Any, mask: Any, times: int, /) -> int:
        """0 if the steps are queued, 1 if their items are also due to be sent.

        With NO_ROOM or IN_DOUBT nothing is queued. The latter lasts until `doubts` is emptied.
        """
    def add_groups(self, rows: Any, ends: Any, /) -> int:
        """The same for groups that lie end to end. `ends` is true for the last row of each."""
    def allow_rounding(self) -> None: ...
    def watch_context(self, watches: bool, each_entry: bool, /) -> None:
        """Raise a doubt at a call from another `contextvars` context, or after any change of it."""
    def in_episode(self) -> bool:
        """Whether the first stream's episode is open."""
    def end_episodes(self, mask: NDArray[np.bool_] | None, /) -> None: ...
    def terminate_episode(self) -> None:
        """As if the first stream's last step had done so. Call it before the next `pack`."""
    def unfinished_steps(self) -> int: ...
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
    def next_arrival(self, clock: float, /) -> int:
        """What an item would get at this Unix time. No item so far has a later one."""

class Holes:
    """A table that spills lists here where its values belong in what it gives out."""

    def take(self) -> bytes: ...

def large_values(layout: Layout, batch: _Bytes, /) -> bytes:
    """As holes without stubs."""

def make_lean(layout: Layout, batch: _Bytes, values: _Bytes, /) -> memoryview: ...
def values_near(table: Table, layout: Layout, batch: _Bytes, provenance: bytes, /) -> bytes: ...
def values_in_file(table: Table, file: int, /) -> bytes: ...
def spilled_by_file(table: Table, /) -> dict[int, int]: ...
def ids_needing(table: Table, address_ranges: list[tuple[int, int]], /) -> bytes: ...
def read_ranges(
    paths: list[bytes], ranges: _Bytes, into: memoryview, bypasses_cache: bool, /
) -> list[int]:
    """A range is u64 each: place in `into`, size, path and offset. Returns each path's errno."""

def overwrite(table: Table, request: _Bytes, clock: float, /) -> int:
    """Returns how many of its ids name an item."""

def unsaved_overwrites(table: Table, /) -> int: ...
def take_overwrites(table: Table, max_bytes: int, /) -> memoryview: ...
def take_overwrites_cut_by(
    table: Table, batch: _Bytes, provenance: bytes, max_bytes: int, /
) -> tuple[memoryview, bool]:
    """What must be in the log before this exported piece is, and whether that is all of it."""

def replay_overwrites(table: Table, saved: _Bytes, /) -> None: ...
def stage_counts(table: Table, /) -> tuple[list[tuple[int, int, int, int]], float]:
    """Items, candidates, leases and bytes of each stage and then the finished; the first expiry."""

def oldest_arrivals(table: Table, stage: int, count: int, /) -> bytes: ...
def grantable(
    table: Table, ids: _Bytes, stage: int | None, holder: int, until: float, is_new: bool, /
) -> bytes:
    """The leases that such a request makes: a u64 id, a u64 holder and an f64 end each."""

def grant(table: Table, leases: _Bytes, are_attempts: bool, /) -> None: ...
def leases_of(table: Table, ids: _Bytes, /) -> bytes: ...
def expire_leases(table: Table, clock: float, max_attempts: int, /) -> bytes:
    """Returns the ids of those that have had all their attempts."""

def acknowledge(table: Table, ids: _Bytes, /) -> bytes:
    """Returns the ids that count."""

def acknowledged_among(table: Table, ids: _Bytes, /) -> bytes: ...
def replay_acknowledgement(table: Table, states: _Bytes, /) -> None: ...
def advance(
    table: Table,
    of_stage: Layout,
    stage: int,
    ids: _Bytes,
    values: _Bytes,
    max_item_bytes: int,
    now: float,
    clock: float,
    /,
) -> tuple[bytes, int]:
    """Returns the ids that move on, and how many have not reached the stage."""

class Table:
    def __init__(
        self,
        layout: Layout,
        sampler: str,
        remover: str,
        max_times_sampled: int,
        ids: IdCounter,
        seed: int,
        spills: bool = False,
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
        self,
        batch: _Bytes,
        lane: int,
        skip: int,
        max_items: int,
        closes: bool,
        now: float,
        provenance: bytes = b"",
        clock: float = 0.0,
    ) -> int | None:
        """`now` is on the clock of draws, and `clock` is Unix time."""
    def write(
        self,
        batch: _Bytes,
        lane: int,
        skip: int,
        max_items: int,
        closes: bool,
        now: float,
        provenance: bytes,
        clock: float,
        max_bytes: int,
        may_evict: bool,
        max_spilled_bytes: int,
        /,
    ) -> tuple[int, int, _Outcome] | None:
        """`insert` and `shrink_to`. Returns the count, the first new arrival, and the outcome."""
    def update(self, updates: _Bytes, /) -> int:
        """Returns how many name no item."""
    def erase(self, ids: _Bytes, /) -> int: ...
    def shrink_to(self, max_bytes: int, may_evict: bool, max_spilled_bytes: int = ...) -> None: ...
    def close_lane(self, lane: int, /) -> None: ...
    def close_blocks(self) -> None: ...
    def draw(
        self,
        count: int,
        seed: int,
        columns: bytes,
        max_bytes: int,
        now: float,
        whole: bool = False,
        narrows: bool = False,
        holes: Holes | None = None,
    ) -> _Drawn:
        """The ids are the leased ones. If `whole`, the sidecar is for `batch_from_excerpt`.

        With `narrows`, an excerpt of some columns has the narrow form, unless it is `whole`."""
    def draw_part(
        self,
        count: int,
        seed: int,
        columns: bytes,
        max_bytes: int,
        now: float,
        whole: bool,
        narrows: bool,
        holes: Holes | None,
        part_bytes: int,
        uncut_bytes: int,
        excluded_ids: _Bytes,
        stage: int,
        /,
    ) -> _Drawn:
        """`draw`, cut as cpp/store/parts.hpp says. It always returns the ids."""
    def count_in_part(
        self, ids: _Bytes, columns: bytes, narrows: bool, part_bytes: int, uncut_bytes: int, /
    ) -> int: ...
    def end_lease(self, ids: _Bytes, delivered: bool, /) -> None: ...
    def step_counts(self, ids: _Bytes, /) -> bytes:
        """A u32 each, which is 0 for an id that is not here."""
    def first_missing(self, ids: _Bytes, /) -> int | None: ...
    def get(
        self,
        ids: _Bytes,
        columns: bytes,
        max_bytes: int,
        narrows: bool = False,
        holes: Holes | None = None,
    ) -> memoryview | None: ...
    def ids_in_order(self, begin: int, end: int, max_items: int, /) -> bytes:
        """In order of id. It sorts all the items in the range."""
    def has_any(self, begin_id: int, end_id: int, /) -> bool: ...
    def ids_by_age(self, begin_arrival: int, end_arrival: int, max_items: int, /) -> bytes: ...
    def arrivals_of(self, ids: _Bytes, /) -> bytes: ...
    def count_older(self, arrival: int, /) -> int: ...
    def highest_version(self) -> int | None: ...
    def export_items(self, ids: _Bytes, max_bytes: int, holes: Holes | None = None) -> _Export:
        """As many of the first of these items as fit, and at least one."""
    def export_streams(
        self,
        ranges: _Bytes,
        max_items: int,
        wanted_bytes: int,
        max_bytes: int,
        ids: tuple[int, int] = ...,
        arrivals: tuple[int, int] = ...,
        skip_leased: bool = False,
        holes: Holes | None = None,
        as_held: bool = False,
    ) -> _Export:
        """The first items in these ranges of stream places that pass the filters.

        With `as_held`, a table that spills gives a lean batch."""
    def stripes(self, rows: int, /) -> bytes:
        """Ranges of at most so many rows that cover all items, in the order to hand them over."""
    def measure(self) -> tuple[int, int, float, int, int, int, int]:
        """Items, candidates, their mass, bytes, open blocks, oldest arrival, and spilled bytes."""
    def pinned_bytes(self) -> int: ...
    def record_changes(self) -> None: ...
    def take_outcome(self) -> _Outcome: ...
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
        provenance: bytes = b"",
        first_arrival: int = 0,
        clock: float = 0.0,
    ) -> None: ...
    def replay_export(
        self, batch: _Bytes, now: float, provenance: bytes = b"", clock: float = 0.0
    ) -> None: ...
    def replay_states(self, states: _Bytes, /) -> None: ...
    def replay_removal(self, id_runs: _Bytes, /) -> None: ...

class BatchChain:
    def __init__(self, layout: Layout, /) -> None: ...
    def link(self, batch: _Bytes, provenance: bytes, /) -> tuple[memoryview, bytes]:
        """An export without the rows that the one before it had, for a lane that stays open."""

def as_written(layout: Layout, /) -> Layout:
    """The same rows, read as single steps: with no stack, sum or generated column.

    One more column says whether the writer took the step for a termination."""

class StepMerge:
    def __init__(self, layout: Layout, source_count: int, /) -> None: ...
    def gather(self, count: int, max_bytes: int, /) -> int | None:
        """The source whose next piece it needs, or None once the steps can be taken."""
    def feed(self, source: int, batch: _Bytes, provenance: bytes, /) -> None: ...
    def end(self, source: int, /) -> None: ...
    def take(self, columns: bytes, /) -> tuple[memoryview, NDArray[np.int64], NDArray[np.int64]]:
        """An excerpt for `as_written(layout)`, its steps' episodes, and their indices."""
    @property
    def has_guessed(self) -> bool: ...

def relabel(provenance: bytes, salt: int, arrivals: _Bytes, /) -> bytes:
    """The same provenance with other keys, which follow from `salt`, and these arrivals."""

class JpegFrames:
    """The distinct frames of one batch. It keeps the batch's arrays and the replies alive."""

    def __len__(self) -> int: ...
    def take(self, begin: int, end: int, /) -> list[tuple[bytes, NDArray[np.uint8], int, int]]:
        """For each frame: its JPEG, where to decode it, its column, and an item that shows it."""
    def spread(self, begin: int, end: int, /) -> None:
        """Copy these decoded frames to their other places, with their channels in order."""
    def zero_blanks(self) -> None: ...

class Projection:
    def __init__(
        self,
        layout: Layout,
        columns: list[tuple[int, np.dtype[Any], tuple[int, ...]]],
        jpeg_columns: dict[int, tuple[int, bool, bool]],
        make_decoding: Callable[[JpegFrames], Any] | None,
        /,
    ) -> None:
        """A JPEG column has a frame's bytes, whether it is planar, and whether it may be absent."""

class BatchJob:
    @property
    def bytes(self) -> int: ...
    def start(self) -> None:
        """Begin filling a large batch on another thread."""
    def stages(self) -> NDArray[np.int64]: ...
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

class EarlyArrays:
    def __init__(self, projection: Projection, count: int, /) -> None: ...
    def suits(self, excerpt: _Bytes, /) -> bool: ...
    def take(self, excerpt: _Bytes, places: Any, /) -> _Bytes:
        """Fills in the items' large values at these u32 places, and returns the excerpt's rest."""

class Replies:
    def __init__(
        self,
        projection: Projection,
        excerpts: list[_Bytes],
        scales: list[float],
        owners: bytes,
        are_wide: bool = False,
        early: EarlyArrays | None = None,
        /,
    ) -> None: ...
    def next_batch(self, count: int, /) -> BatchJob: ...

class UpdateQueue:
    def add(self, ids: Any, priorities: Any, are_checked: bool, /) -> int | None:
        """The new length, or None if the arguments must be converted or checked first."""
    def take(self, shard: int, /) -> bytes: ...
    def shards(self) -> list[int]: ...
    def __len__(self) -> int: ...

def draw_batch(
    table: Table, projection: Projection, count: int, seed: int, now: float, /
) -> tuple[BatchJob, float]:
    """A draw with no lease, and the sum of its items' ages."""

def batch_from_excerpt(
    layout: Layout, excerpt: _Bytes, sidecar: _Bytes, skip: int, max_times_sampled: int, /
) -> tuple[memoryview, bytes, int, bytes]:
    """Of a whole excerpt's items after `skip`, those that their delivery used up: a write batch,
    its provenance and its count. Last, the ids of the others."""

def deal_rows(
    shares: Sequence[float], batch_size: int, batches: int, seed: int, /
) -> tuple[bytes, list[int]]: ...
def set_fill_threads(count: int, /) -> None: ...
def split_values(values: Any, lengths: NDArray[np.int64], as_text: bool, /) -> list[Any]: ...
def release_idle_arrays() -> None: ...
