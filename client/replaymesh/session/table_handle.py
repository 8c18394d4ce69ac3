"""One table as a client knows it: its settings, its schema, and the updates not yet sent."""

from __future__ import annotations

import random
from collections import defaultdict, deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaymesh.model import _store
from replaymesh.model.arrays import doubt_about_ids, flat_ids
from replaymesh.model.layout import TableLayout
from replaymesh.model.priorities import are_for_steps, one_for_each, read_priorities, reduced
from replaymesh.model.schema import Schema
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Call, Wait
from replaymesh.protocol.remote_table import RemoteTable
from replaymesh.session.holdings import Holdings
from replaymesh.session.notices import Cause
from replaymesh.session.session import EXCHANGE_GRACE_SECONDS, Session
from replaymesh.session.step_counts import UNKNOWN, StepCounts

#: Updates wait this long for a draw or a write to ride along with.
_UPDATE_DELAY_SECONDS = 0.02
_MAX_QUEUED_UPDATES = 1 << 16
_UPDATE_MESSAGE_BYTES = 1 << 20
_BYTES_PER_UPDATE = 16


class TableHandle(RemoteTable):
    """All methods need the session's lock."""

    def __init__(self, session: Session, name: str | None, unique: random.Random) -> None:
        super().__init__(session, name, unique)
        self.session = session
        self.layout: TableLayout | None = None
        self.updates = _store.UpdateQueue()
        self.step_counts = StepCounts(self.settings, session)
        self.holdings = Holdings(self.name, self.new_key(), session)
        #: By shard: the lanes that no upload is using, each with its last number.
        self.idle_lanes: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        #: While the session ends: the updates that were dropped, to be reported as one total.
        self._final_drops: int | None = None
        self._updates_since = 0.0
        #: By shard: the unanswered calls that carry updates, each with those.
        self._carriers: defaultdict[int, deque[tuple[Call, m.Payload]]] = defaultdict(deque)
        session.on_restart(self.teach_schema)

    def post_write(self, shard: int, write: m.Write, batch: m.Payload, is_reserved: bool) -> Call:
        """The default priority of new items must follow from the updates made before them."""
        session = self.session
        if not self.updates or not (updates := self.updates.take(shard)):
            return session.post_upload(shard, write, batch, is_reserved)
        if len(updates) > m.FREE_MESSAGE_BYTES or not session.revision(shard):
            self._send_to(shard, updates)
            return session.post_upload(shard, write, batch, is_reserved)
        write.updates = updates
        try:
            call = session.post_upload(shard, write, batch, is_reserved)
        except BaseException:
            self._send_to(shard, updates)
            raise
        self.note_carrier(call, updates)
        return call

    # --- The schema ---

    def find_layout(self, wait: Wait) -> TableLayout | None:
        """Ask the shards. None means that the table has never been written to."""
        for call in self.session.ask_reachable(m.ProposeSchema(self.name), wait).values():
            if call.answer.schema is not None:
                return self._adopt(call.answer.schema)
        return self.layout

    def agree_on_layout(self, schema: Schema, wait: Wait) -> TableLayout:
        """Propose a schema to shard 0, which keeps the first that it gets, and tell the others."""
        request = self.proposal(schema)
        layout = self._adopt(self.session.ask_each({0: (request, b"")}, wait)[0].answer.schema)
        for shard in self.session.reachable[1:]:
            self.teach_schema(shard)
        return layout

    def teach_schema(self, shard: int) -> None:
        if self.layout is not None:
            self.session.post(shard, self.proposal(self.layout.schema))

    def _adopt(self, text: str) -> TableLayout:
        schema = Schema.from_json(text)
        if self.layout is None or self.layout.schema != schema:
            self.layout = TableLayout(self.settings, schema)
        return self.layout

    # --- Priority updates ---

    def queue_updates(self, ids: Any, priorities: Any) -> None:
        # Where sending takes no time they can wait for the next call, unless a sampler needs them.
        is_due_soon = not self.session.channel.answers_at_once or self.session.has_waiters()
        if is_due_soon and not self.updates:
            self._updates_since = self.session.now()
        queued = self.updates.add(ids, priorities, False)
        if queued is None:
            flat, values = self.matched(ids, priorities)
            self.doubt_ids(flat)
            queued = self.updates.add(flat, values, True) or 0
        if is_due_soon:
            self.session.schedule(self)
        if queued > _MAX_QUEUED_UPDATES:
            # The only wait that `update_priorities` has: it keeps what is under way bounded.
            earlier = self._last_carriers()
            self.session.wait(
                lambda: all(call.answer is not None or call.is_overdue for call in earlier),
                self.session.begin_wait(None),
            )
            self.send_updates()

    def matched(self, ids: Any, priorities: Any) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """Flat ids, and a priority for each. Those whose steps cannot be counted are dropped."""
        flat, values = flat_ids(ids), read_priorities(priorities)
        if not are_for_steps(self.settings, len(flat), values):
            return flat, one_for_each(ids, len(flat), values)
        lengths = self.step_counts.of(flat, self.session.begin_wait(60), skips_shards=True)
        values, is_known = reduced(self.settings, values, lengths.clip(0)), lengths != UNKNOWN
        if not is_known.all():
            self._note_dropped(flat[~is_known][0] >> _store.ID_COUNTER_BITS, int(np.sum(~is_known)))
        return flat[is_known], values[is_known]

    def doubt_ids(self, ids: Any) -> None:
        if (message := doubt_about_ids(ids)) is not None:
            self.session.notices.add(Cause.NOT_IDS, self.name, message)
            self.session.issue_warnings()

    def send_updates(self) -> None:
        """Those for a shard that is down are dropped: it would be long before they applied."""
        for owner in self.updates.shards():
            # Updates for a removed shard go to shard 0, which counts them as stale.
            shard = owner if owner < len(self.session.config.endpoints) else 0
            self._send_to(shard, self.updates.take(owner))

    def _send_to(self, shard: int, updates: bytes) -> None:
        for start in range(0, len(updates), _UPDATE_MESSAGE_BYTES):
            piece = memoryview(updates)[start : start + _UPDATE_MESSAGE_BYTES]
            if shard in self.session.reachable:
                self.note_carrier(self.session.post(shard, m.Update(self.name), piece), piece)
            else:
                self._note_dropped(shard, len(piece) // _BYTES_PER_UPDATE)

    def note_carrier(self, call: Call, updates: m.Payload) -> None:
        """`call` has been posted with these updates."""
        self._carriers[call.shard].append((call, updates))
        if call.answer is not None:
            self._forget_ended_carriers()

    def _forget_ended_carriers(self) -> bool:
        """Returns whether any are left."""
        are_any_left = False
        for shard, carriers in self._carriers.items():
            while carriers and (call := carriers[0][0]).answer is not None:
                has_failed = type(call.answer) is m.Failure
                if shard in self.session.reachable and (
                    call.is_lost()
                    if has_failed
                    # A shard that was rolled back to 0.1.0 meanwhile ignores a write's updates.
                    else type(call.request) is m.Write and not self.session.revision(shard)
                ):
                    self._send_again(shard, carriers)
                    break
                updates = carriers.popleft()[1]
                if has_failed:
                    self._note_dropped(shard, len(updates) // _BYTES_PER_UPDATE)
            if carriers:
                are_any_left = True
        return are_any_left

    def _send_again(self, shard: int, carriers: deque[tuple[Call, m.Payload]]) -> None:
        """The first have not been applied. The later ones follow it, so that the newest stand."""
        for _ in range(len(carriers)):
            updates = carriers.popleft()[1]
            carriers.append((self.session.post(shard, m.Update(self.name), updates), updates))

    def _last_carriers(self) -> list[Call]:
        return [carriers[-1][0] for carriers in self._carriers.values() if carriers]

    def _note_dropped(self, shard: int, count: int) -> None:
        session = self.session
        if self._final_drops is not None:
            self._final_drops += count
        elif session.notices.is_new(Cause.UPDATES_DROPPED, self.name):
            session.notices.add(
                Cause.UPDATES_DROPPED,
                self.name,
                f"dropped {count} priority updates of table {self.name!r}, as shard {shard} did not"
                " confirm them. Updates are dropped while a shard is down: its items keep their"
                " priorities until they are updated again",
            )

    def begin_counting_drops(self) -> None:
        self._final_drops = 0

    def end_counting_drops(self) -> int:
        """The updates that were dropped meanwhile, or that no shard has confirmed."""
        self._forget_ended_carriers()
        carriers = [each for of_shard in self._carriers.values() for each in of_shard]
        carried = sum(len(updates) for _, updates in carriers) // _BYTES_PER_UPDATE
        dropped, self._final_drops = self._final_drops or 0, None
        return dropped + carried + len(self.updates)

    def flush_updates(self, wait: Wait) -> None:
        if self.has_ended() and not self.session.awaits_config():
            return
        self.send_updates()
        while True:
            self.session.await_answers(calls := self._last_carriers(), wait)
            self._forget_ended_carriers()
            if not any(call.is_lost() and call.shard in self.session.reachable for call in calls):
                return
            self.session.time_left(wait, EXCHANGE_GRACE_SECONDS)

    def has_ended(self) -> bool:
        """Whether every update is confirmed or dropped."""
        return not self._forget_ended_carriers() and not self.updates

    def advance(self) -> bool:
        if self.updates and self.session.now() - self._updates_since >= _UPDATE_DELAY_SECONDS:
            self.send_updates()
        return self._forget_ended_carriers() or bool(self.updates)
