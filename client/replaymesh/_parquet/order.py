"""Puts a file's rows in order: episode by episode as they first appear, and step by step.

Rows are described by runs, which are neighbouring rows with consecutive steps of one episode. So a
file that is in order costs memory for each episode, and not for each row.
"""

from __future__ import annotations

import collections
import tempfile
from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from replaymesh._parquet.source import Source
from replaymesh.model.errors import Error, InvalidInput
from replaymesh.transport import descriptors

_Numbers = NDArray[np.int64]
#: Rows that are out of order are sorted this many chunks at a time.
_CHUNKS_PER_BUCKET = 8
_MAX_STEP = 2**62


class Order:
    """`episode` and `step` are columns. With no `episode`, all rows are one stream."""

    def __init__(self, source: Source, episode: str | None, step: str | None) -> None:
        self._source, self._episode, self._step = source, episode, step
        ids, steps, rows = self._runs()
        lengths = np.diff(rows, append=source.rows)
        episodes = _numbered(ids)
        order = np.lexsort((steps, episodes))
        episodes, steps, lengths = episodes[order], steps[order], lengths[order]
        ends = np.cumsum(lengths)
        #: By run, in the file's order: its first row, and how far it must move.
        self._rows, self._shifts = rows, np.empty_like(rows)
        self._shifts[order] = ends - lengths - rows[order]

        goes_on = episodes[1:] == episodes[:-1]
        skipped = steps[1:] - (steps + lengths)[:-1] if step else np.zeros(len(goes_on), np.int64)
        for run in np.flatnonzero(goes_on & (skipped < 0))[:1] + 1:
            raise InvalidInput(self._explain_twins(ids[int(order[run])].as_py(), steps[run]))
        is_cut = ~goes_on | (skipped > 0)
        #: Once in order, the row after each stretch of an episode's consecutive steps.
        self.cuts: _Numbers = ends[np.append(is_cut, True)]
        is_first = np.append(True, ~goes_on)
        self.episodes = int(is_first.sum())
        #: How many episodes begin at another step than 0, and how many gaps there are in all.
        self.late_starts = int(np.count_nonzero(steps[is_first])) if step else 0
        self.gaps = len(self.cuts) - self.episodes
        is_apart = goes_on & (np.diff(self._shifts[order]) != 0)
        #: How many episodes are put together from rows that are not in order, or not neighbours.
        self.scattered = len(np.unique(episodes[1:][is_apart]))

    def row_at(self, place: int) -> int:
        """The file's row that comes at this place once they are in order."""
        firsts = self._rows + self._shifts
        return place - int(self._shifts[np.argmax(np.where(firsts <= place, firsts, -1))])

    def _runs(self) -> tuple[pa.Array, _Numbers, _Numbers]:
        """Each one's episode, first step and first row."""
        names = list(dict.fromkeys(name for name in (self._episode, self._step) if name))
        if not names:
            return pa.array([0]), np.zeros(1, np.int64), np.zeros(1, np.int64)
        found, row = [], 0
        for chunk in self._source.chunks(names, self._source.chunk_rows(names)):
            count = chunk.num_rows
            ids = _ids(chunk, self._episode) if self._episode else pa.repeat(0, count)
            steps = _steps(chunk, self._step) if self._step else np.arange(row, row + count)
            breaks = (np.diff(_numbered(ids)) != 0) | (np.diff(steps) != 1)
            starts = np.flatnonzero(np.append(True, breaks))
            found.append((ids.take(starts), steps[starts], starts + row))
            row += count
        all_ids, all_steps, all_rows = zip(*found, strict=True)
        return pa.concat_arrays(all_ids), np.concatenate(all_steps), np.concatenate(all_rows)

    def _explain_twins(self, episode: object, step: int) -> str:
        if self._episode is None:
            return (
                f"two rows have the {self._step!r} {step}, and there is no column 'episode': name"
                " the one that tells episodes apart with --episode, or if the rows are in order and"
                " have end flags, pass --step ''"
            )
        return (
            f"two rows have the {self._episode!r} {episode!r} and the {self._step!r} {step}: remove"
            " one, or if they are of different episodes, give each episode an id of its own"
        )

    def chunks(self, names: Collection[str], rows: int) -> Iterator[pa.RecordBatch]:
        chunks = self._source.chunks(names, rows)
        if not self._shifts.any():
            return chunks
        return self._sorted(chunks, rows)

    def _sorted(self, chunks: Iterator[pa.RecordBatch], rows: int) -> Iterator[pa.RecordBatch]:
        """Deals the rows out to buckets in a temporary file, and then sorts each in memory."""
        try:
            with tempfile.TemporaryFile() as spool:
                parts: dict[int, list[tuple[int, int]]] = collections.defaultdict(list)
                for bucket, part in self._dealt(chunks, rows * _CHUNKS_PER_BUCKET):
                    schema = part.schema
                    parts[bucket].append((spool.tell(), spool.write(part.serialize())))
                for bucket in sorted(parts):
                    batches = []
                    for offset, size in parts.pop(bucket):
                        spool.seek(offset)
                        batches.append(pa.ipc.read_record_batch(spool.read(size), schema))
                    whole = pa.concat_batches(batches)
                    del batches
                    last = whole.num_columns - 1
                    order, whole = np.argsort(whole.column(last)), whole.remove_column(last)
                    for start in range(0, len(order), rows):
                        yield whole.take(order[start : start + rows])
        except OSError as error:
            raise Error(
                f"its rows are out of order, and sorting them in {tempfile.gettempdir()} failed:"
                f" {descriptors.explain(error)}. Set TMPDIR to a folder with room for its values"
            ) from None

    def _dealt(
        self, chunks: Iterator[pa.RecordBatch], bucket_rows: int
    ) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Rows by bucket, with their places in a last column."""
        row = 0
        for chunk in chunks:
            rows = np.arange(row, row := row + chunk.num_rows)
            places = rows + self._shifts[self._rows.searchsorted(rows, "right") - 1]
            order = np.argsort(places)
            chunk = chunk.append_column("", pa.array(places))
            buckets, starts = np.unique(places[order] // bucket_rows, return_index=True)
            for bucket, members in zip(buckets.tolist(), np.split(order, starts[1:]), strict=True):
                yield bucket, chunk.take(members)


def _numbered(ids: pa.Array) -> _Numbers:
    """From 0, in the order in which they first appear."""
    return np.asarray(ids.dictionary_encode().indices, np.int64)


def _ids(chunk: pa.RecordBatch, name: str) -> pa.Array:
    ids = chunk.column(name)
    if pa.types.is_nested(ids.type):
        raise InvalidInput(
            f"column {name!r} must have one number or text for each row's episode, not {ids.type}"
        )
    if pc.any(ids.is_null(nan_is_null=True)).as_py():
        raise InvalidInput(f"column {name!r} has nulls, so some rows are of no episode")
    return ids


def _steps(chunk: pa.RecordBatch, name: str) -> _Numbers:
    steps = chunk.column(name)
    why = "it has nulls" if steps.null_count else f"it is {steps.type}"
    if not steps.null_count and (
        pa.types.is_integer(steps.type) or pa.types.is_floating(steps.type)
    ):
        numbers = steps.to_numpy()
        is_odd = ~(
            (numbers >= -_MAX_STEP) & (numbers <= _MAX_STEP) & (np.round(numbers) == numbers)
        )
        if not is_odd.any():
            return np.asarray(numbers, np.int64)
        why = f"it has {numbers[is_odd][0]}"
    raise InvalidInput(
        f"column {name!r} must count each episode's steps in whole numbers, but {why}. To take the"
        " rows in the file's order, pass --step ''"
    )
