"""Gets an import's items to the shards, and knows how far it came if it has to stop."""

from __future__ import annotations

import contextlib
import threading

from replaymesh.model import _store
from replaymesh.model.errors import Error
from replaymesh.model.layout import TableLayout
from replaymesh.protocol.outbox import Outbox
from replaymesh.session.table_handle import TableHandle

#: How long an interrupted import waits for the answer to the write that is under way.
_ANSWER_SECONDS = 3.0


class ImportOutbox(Outbox):
    """Of a queue that will be given `total` items. All methods need the session's lock."""

    def __init__(
        self, table: TableHandle, layout: TableLayout, queue: _store.WriteQueue, total: int
    ) -> None:
        self._session, self._total = table.session, total
        stopped = self._stopped = threading.Event()
        #: The items that shards have acknowledged.
        self.stored = 0
        # As a load, which adds nothing to the debt of samplesPerInsert.
        super().__init__(
            table, layout, queue, origin="load", before_write=lambda _: not stopped.is_set()
        )

    def send_queued(self, timeout: float | None) -> None:
        session, queued = self._session, self.stored + self.held_items()
        if queued == self._total:
            self.expect_no_more()
        try:
            session.wait(lambda: not self.advance(), session.begin_wait(timeout, self.why_waiting))
        except KeyboardInterrupt:
            self._stopped.set()
            with contextlib.suppress(Error):
                session.wait(
                    lambda: not (self.advance() and self.unanswered_items()),
                    session.begin_wait(_ANSWER_SECONDS),
                )
            raise
        finally:
            self.stored = queued - self.held_items()
        if self.error is not None:
            raise self.error
