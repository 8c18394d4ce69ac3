"""One table as a client knows it: its settings, its schema, and the updates not yet sent."""

from __future__ import annotations

import random
from typing import Any

import numpy as np

from replaymesh.model import _store
from replaymesh.model.arrays import cast, flat_ids, to_host
from replaymesh.model.errors import InvalidInput
from replaymesh.model.layout import TableLayout
from replaymesh.model.schema import Schema
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Call, Wait
from replaymesh.protocol.remote_table import RemoteTable
from replaymesh.session.session import Session

#: Updates wait this long for a draw to ride along with.
_UPDATE_DELAY_SECONDS = 0.02
_MAX_QUEUED_UPDATES = 1 << 16
_UPDATE_MESSAGE_BYTES = 1 << 20


class TableHandle(RemoteTable):
    """All methods need the session's lock."""

    def __init__(self, session: Session, name: str | None, unique: random.Random) -> None:
        super().__init__(session, name, unique)
        self.session = session
        self.layout: TableLayout | None = None
        self.updates = _store.UpdateQueue()
        self._updates_since = 0.0
        #: By shard: the last call that carried updates.
        self.update_calls: dict[int, Call] = {}
        session.on_restart(self.teach_schema)

    def before_write(self) -> None:
        # The default priority of new items must follow from the updates made before them.
        if self.updates:
            self.send_updates()

    # --- The schema ---

    def find_layout(self, wait: Wait) -> TableLayout | None:
        """Ask the shards. None means that the table has never been written to."""
        for call in self.session.ask_reachable(m.ProposeSchema(self.name), wait).values():
            if call.answer.schema is not None:
                return self._adopt(call.answer.schema)
        return self.layout

    def agree_on_layout(self, schema: Schema, wait: Wait) -> TableLayout:
        """Propose a schema to shard 0, which keeps the first that it gets, and tell the others."""
        request = m.ProposeSchema(self.name, schema.to_json())
        layout = self._adopt(self.session.ask_each({0: (request, b"")}, wait)[0].answer.schema)
        for shard in self.session.reachable[1:]:
            self.teach_schema(shard)
        return layout

    def teach_schema(self, shard: int) -> None:
        if self.layout is not None:
            self.session.post(shard, m.ProposeSchema(self.name, self.layout.schema.to_json()))

    def _adopt(self, text: str) -> TableLayout:
        schema = Schema.from_json(text)
        if self.layout is None or self.layout.schema != schema:
            self.layout = TableLayout(self.settings, schema)
        return self.layout

    # --- Priority updates ---

    def queue_updates(self, ids: Any, priorities: Any) -> None:
        if not self.updates:
            self._updates_since = self.session.now()
        queued = self.updates.add(ids, priorities)
        if queued is None:
            queued = self.updates.add(*_matched(ids, priorities)) or 0
        # Where sending takes no time they can wait for the next call, unless a sampler needs them.
        if not self.session.channel.answers_at_once or self.session.has_waiters():
            self.session.schedule(self)
        if queued > _MAX_QUEUED_UPDATES:
            # The only wait that `update_priorities` has: it keeps what is under way bounded.
            earlier = list(self.update_calls.values())
            self.session.wait(
                lambda: all(call.answer is not None or call.is_overdue for call in earlier),
                self.session.begin_wait(None),
            )
            self.send_updates()

    def send_updates(self) -> None:
        """Those for a shard that is down are dropped: it would be long before they applied."""
        session = self.session
        for owner in self.updates.shards():
            updates = memoryview(self.updates.take(owner))
            # Any shard can count the updates for one that is gone as stale.
            shard = owner if owner < len(session.config.endpoints) else 0
            for start in range(0, len(updates), _UPDATE_MESSAGE_BYTES):
                if shard in session.reachable:
                    piece = updates[start : start + _UPDATE_MESSAGE_BYTES]
                    self.update_calls[shard] = session.post(shard, m.Update(self.name), piece)

    def flush_updates(self, wait: Wait) -> None:
        self.send_updates()
        self.session.await_answers(list(self.update_calls.values()), wait)

    def advance(self) -> bool:
        if self.updates and self.session.now() - self._updates_since >= _UPDATE_DELAY_SECONDS:
            self.send_updates()
        unsent = (call for call in self.update_calls.values() if not call.was_sent)
        return bool(self.updates) or any(call.answer is None for call in unsent)


def _matched(ids: Any, priorities: Any) -> tuple[Any, Any]:
    flat = flat_ids(ids)
    try:
        values = cast(to_host(priorities), np.dtype(np.float64))
    except InvalidInput as error:
        raise InvalidInput(f"priorities: {error}") from None
    if values.ndim == 0:
        return flat, np.full(len(flat), values)
    if values.size != len(flat):
        raise InvalidInput(f"{len(flat)} ids need as many priorities, got {list(values.shape)}")
    return flat, values.reshape(-1)
