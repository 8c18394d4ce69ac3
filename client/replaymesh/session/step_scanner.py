"""Reads every stored step of a table once, for `steps` and `replaymesh export`."""

from __future__ import annotations

from collections.abc import Iterator

from replaymesh.model import _store
from replaymesh.model.as_written import WrittenLayout
from replaymesh.model.batch import StepBatch
from replaymesh.model.layout import Projection
from replaymesh.protocol.calls import Wait
from replaymesh.session.notices import Cause
from replaymesh.session.sampler import Fields
from replaymesh.session.scanner import Piece, Scanner
from replaymesh.session.table_handle import TableHandle

#: A batch ends early once its steps take this much as they are stored, with all their fields.
MAX_HELD_BYTES = 256 << 20


class StepScanner:
    """Goes through the steps of the items that exist when it starts, stream by stream."""

    def __init__(self, table: TableHandle, wait: Wait) -> None:
        self._table, self._session = table, table.session
        self._scanner = Scanner(table, wait)
        self.layout = self._scanner.layout
        #: Fewer are read in the end if some leave meanwhile.
        self.total_items = self._scanner.total
        self.items_read = 0
        statuses = self._session.statuses[table.name].values()
        if unfinished := sum(s.waiting + s.claimed for status in statuses for s in status.stages):
            self._session.notices.add(
                Cause.UNFINISHED_STEPS,
                table.name,
                f"{unfinished} items of table {table.name!r} are not through all stages, so their"
                " steps have zeros or empty values in the later fields: scan tells them apart, by"
                " batch.stages",
            )

    def batches(self, size: int, fields: Fields, timeout: float | None) -> Iterator[StepBatch]:
        if self.layout is None:
            return iter(())
        return self.projected(WrittenLayout(self.layout).project(fields), size, timeout)

    def projected(
        self,
        projection: Projection,
        size: int,
        timeout: float | None,
        max_bytes: int = MAX_HELD_BYTES,
    ) -> Iterator[StepBatch]:
        """For a projection of a WrittenLayout. It takes the session's lock for each piece."""
        assert self.layout is not None
        # None stands for all shards of release 0.1.0. Their pieces are in no order of stream, so
        # they take no part in the merge of the others.
        for shards in (self._scanner.streaming_shards(), [None]):
            merge = _store.StepMerge(self.layout.store, len(shards))
            while True:
                while (source := merge.gather(size, max_bytes)) is not None:
                    if (piece := self._next_piece(shards[source], timeout)) is None:
                        merge.end(source)
                    else:
                        merge.feed(source, piece.batch, piece.provenance)
                excerpt, episodes, indices = merge.take(projection.columns)
                if merge.has_guessed:
                    self._warn_of_guesses()
                self._session.notices.issue()  # also of items that were dropped as damaged
                if not len(episodes):
                    break
                replies = _store.Replies(projection.store, [excerpt], [1.0], b"")
                data = projection.finish(replies.next_batch(len(episodes)), 0.0, 0).data
                yield StepBatch(data, episodes, indices)

    def _next_piece(self, shard: int | None, timeout: float | None) -> Piece | None:
        with self._session.lock:
            scanner, wait = self._scanner, self._session.begin_wait(timeout)
            piece = (
                scanner.next_piece(wait) if shard is None else scanner.next_piece_of(shard, wait)
            )
        self.items_read += piece.items if piece else 0
        return piece

    def _warn_of_guesses(self) -> None:
        settings, notices = self._table.settings, self._session.notices
        overlap = (settings.length or settings.n_step or 1) - settings.stride
        left_out = f", and up to {overlap:,} steps at the end of one may be left out"
        with self._session.lock:
            notices.add(
                Cause.UNPLACED_STEPS,
                settings.name,
                f"table {settings.name!r} has items from a client, shard or archive of release"
                " 0.1.0, which did not record their places in their episodes. Such an episode may"
                " come in several parts, each with a number of its own and indices from 0"
                f"{left_out * (overlap > 0)}. Steps that this release writes have true places",
            )
