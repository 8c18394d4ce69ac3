"""The actor's end: steps go into the C++ write queue, and an outbox sends its items."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NoReturn, Self

import numpy as np

from replaymesh.model import _store
from replaymesh.model.arrays import one_per_step, whole_number
from replaymesh.model.errors import Closed, Error, InvalidInput, Timeout
from replaymesh.model.groups import SharedFields
from replaymesh.model.inference import holds_json, infer_schema
from replaymesh.model.jpeg_encoding import EncodedFrames
from replaymesh.model.layout import TableLayout
from replaymesh.model.leading_axes import time_length, usual_time_length
from replaymesh.model.outline import Outline
from replaymesh.model.settings.table import holds_writers_back, ratio_tolerance, spans_steps
from replaymesh.protocol.calls import Wait, check_timeout
from replaymesh.protocol.outbox import Outbox, WriteInFlight
from replaymesh.session.doubts import Doubts
from replaymesh.session.notices import Cause
from replaymesh.session.table_handle import TableHandle

MAX_ENVS = 1 << 20
#: `add` waits while the writer holds back this much. One call may go beyond it.
MAX_HELD_BYTES = 16 << 20
#: A minute of two cameras at 30 Hz, for a robot whose link has gone.
MAX_HELD_BYTES_IN_CONTROL_LOOP = 512 << 20
MAX_HELD_ITEMS = 1 << 18
#: A busy actor begins to send from its own thread at this many bytes. Fewer wait for a `flush`,
#: which then takes one round trip.
_FIRST_SEND_BYTES = 17 << 16
#: Once steps have left with no `flush`, it sends after each so many more. They are then still in
#: the processor's cache, and no one write holds up the shard's learners for long.
_NEXT_SEND_BYTES = 128 << 10
#: A shard in this process stores them during the call, so no backlog adds to that.
_NEXT_IN_PROCESS_SEND_BYTES = 256 << 10
_NO_TIME_AXIS = -1
_NOT_QUEUED = -1
_NOTHING_QUEUED = (_NOT_QUEUED, _store.NO_ROOM, _store.IN_DOUBT)
#: How long the end of a `with` waits for the shards after an exception, and after Ctrl-C.
CLOSE_SECONDS, INTERRUPTED_CLOSE_SECONDS = 10, 0.25


def _not_queued(*_: object) -> int:
    return _NOT_QUEUED


def _describe_unfinished(queue: _store.WriteQueue, table: str) -> str | None:
    """What is lost if the queue gets no more steps."""
    if not (count := queue.unfinished_steps()):
        return None
    return (
        f"dropped the last {count} step{'s' * (count > 1)} of open episodes in table {table!r}: "
        "to store such steps, call end_episode() before the writer ends"
    )


class Writer:
    """Writes one stream of steps for each environment. Get one from `Buffer.writer`."""

    def __init__(
        self, table: TableHandle, num_envs: int | None, shard: int | None, timeout: float | None
    ) -> None:
        if num_envs is not None:
            num_envs = whole_number("num_envs", num_envs, 1, MAX_ENVS)
        if shard is not None:
            shard = whole_number("shard", shard, 0, table.session.config.shards - 1)
        self._timeout = None if timeout is None else check_timeout(timeout)
        self._table, self._session = table, table.session
        self._num_envs, self._shard = num_envs, shard
        self._env_axis = () if num_envs is None else (num_envs,)
        self._shared = SharedFields(table.settings) if table.settings.item == "group" else None
        self._delivery: Delivery | None = None
        self._frames = EncodedFrames(num_envs or 1)
        #: The write queue's `add` while all is well, so that the usual step costs one call.
        self._queue_steps: Callable[[Any, Any, Any, int], int] = _not_queued
        self._refusal: Error | None = None
        #: Whether it serves `Buffer.add`, so that `Buffer.flush` waits for it.
        self._is_implicit = self._is_tasks_own = False
        #: Calls off the report of a writer that ends without `close`.
        self._cancel_report: Callable[[], object] = lambda: None

    def add(self, step: Any, priority: Any = None, mask: Any = None) -> None:
        """Store a copy of one step, or with `num_envs` one for each environment."""
        if priority is not None and (self._env_axis or not isinstance(priority, float)):
            priority = one_per_step("priority", priority, np.float64, self._env_axis)
        if mask is not None:
            mask = one_per_step("mask", mask, np.bool_, self._env_axis)
        if outcome := self._queue_steps(step, priority, mask, _NO_TIME_AXIS):
            self._attend(outcome, step, priority, mask, _NO_TIME_AXIS)

    def extend(self, steps: Any, priorities: Any = None, mask: Any = None) -> None:
        """Store consecutive steps: values are [time, ...], or with `num_envs` [time, env, ...].

        With `item: group` they are one group, whose shared fields have no time axis.
        """
        shared, envs = self._shared, self._env_axis
        times = 0 if shared and shared.names else usual_time_length(steps, bool(envs))
        if not times and shared:
            is_first = self._table.layout is None and not envs
            steps, times = shared.spread(steps, self._time_length, is_first)
        elif not times and not (times := self._time_length(steps)):
            return self._check_usable()  # the schema cannot be inferred from no steps
        if priorities is not None:
            priorities = one_per_step("priorities", priorities, np.float64, (times, *envs))
        if mask is not None:
            mask = one_per_step("mask", mask, np.bool_, (times, *envs))
        if outcome := self._queue_steps(steps, priorities, mask, times):
            self._attend(outcome, steps, priorities, mask, times)
        self._frames.of_last_call = None

    def end_episode(self, mask: Any = None) -> None:
        """Truncate the open episodes after their last step: all, or those where `mask` is true."""
        if mask is not None:
            mask = one_per_step("mask", mask, np.bool_, self._env_axis)
        self._check_usable()
        with self._session.lock:
            if self._delivery is not None:
                self._delivery.queue.end_episodes(mask)
                self._session.schedule(self._delivery)

    def flush(self, timeout: float | None = 60) -> None:
        """Return once the shards hold every complete item. This ends no episode."""
        session = self._session
        self._check_usable()
        with session.lock:
            self._flush(session.begin_wait(timeout, None, True))
            if session.notices.pending:
                session.issue_warnings()

    def close(self, timeout: float | None = 60) -> None:
        """End the open episodes, or in an episode table drop them with a warning, and flush."""
        self._close(timeout, warns=True)

    def _close(self, timeout: float | None, warns: bool) -> None:
        session = self._session
        with session.lock:
            if self._finish() and not session.is_closed:
                self._flush(session.begin_wait(timeout, warns=warns))
            if warns:
                session.issue_warnings()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            return self.close()
        # A second error must not hide the first. What is left stays on its way, and the buffer
        # reports it if it is dropped in the end.
        is_impatient = issubclass(kind, KeyboardInterrupt | Timeout)
        with contextlib.suppress(Error):
            self._close(INTERRUPTED_CLOSE_SECONDS if is_impatient else CLOSE_SECONDS, warns=False)

    def __reduce__(self) -> NoReturn:
        raise InvalidInput(
            "a writer cannot be pickled: pickle its buffer, and get a writer from it"
        )

    # --- For the buffer, with the session's lock ---

    def _refuse_from_now(self, error: Error) -> None:
        self._refusal = error
        self._queue_steps = _not_queued

    def _disown(self, error: Error) -> None:
        """In the child of a fork: what is queued is the parent's to deliver."""
        self._refuse_from_now(error)
        self._delivery = None

    def _finish(self, table_remains: bool = True) -> bool:
        """Take no more steps, and return whether any are still on their way."""
        delivery = self._delivery
        if self._refusal is None:
            self._refuse_from_now(Closed("the writer is closed"))
            if delivery is not None and not self._session.is_closed:
                if self._table.settings.item != "episode":
                    delivery.queue.end_episodes(None)
                self._cancel_report()
                name = self._table.name
                if table_remains and (loss := _describe_unfinished(delivery.queue, name)):
                    self._session.notices.add(Cause.OPEN_EPISODES_DROPPED, name, f"closing {loss}")
                delivery.outbox.expect_no_more()
                self._session.schedule(delivery)
                self._session.notify()
        return delivery is not None and not delivery.outbox.is_empty()

    def _flush(self, wait: Wait) -> None:
        if self._delivery is not None:
            self._delivery.wait_until(None, wait)

    def _catch_up(self, wait: Wait) -> None:
        """Let the caller's next read see its writes, unless they wait for that very read."""
        delivery = self._delivery
        if delivery is not None and delivery.queue.held()[0]:
            delivery.wait_until(
                lambda: not delivery.queue.held()[0] or delivery.outbox.is_held_by_table(), wait
            )

    def _send_all(self) -> WriteInFlight | None:
        """Returns the write that has all its items, if they fit one and it can leave at once."""
        delivery = self._delivery
        if delivery is None or not delivery.queue.held()[0]:
            return None
        delivery.send_now()
        return delivery.outbox.final_write()

    # --- Off the fast path ---

    def _check_usable(self) -> None:
        if self._refusal is not None:
            raise type(self._refusal)(*self._refusal.args)

    def _time_length(self, steps: Any) -> int:
        if length := usual_time_length(steps, bool(self._env_axis)):
            return length
        table = self._table
        if table.layout is None:
            self._check_usable()
            with self._session.lock:
                table.find_layout(self._session.begin_wait(self._timeout))
        return time_length(steps, self._num_envs, table.settings, table.layout)

    def _attend(self, outcome: int, *steps: Any) -> None:
        session = self._session
        if outcome == _NOT_QUEUED:
            self._check_usable()
        with session.lock:
            if outcome in _NOTHING_QUEUED or session.is_closed or session.closer is not None:
                self._queue_slowly(outcome, *steps)
            delivery = self._delivery
            assert delivery is not None
            if delivery.doubts.noted:
                delivery.doubts.review(delivery.queue)
            session.schedule(delivery)
            # The background thread gathers small amounts into one message. A large amount is sent
            # from here, which saves a thread switch.
            if delivery.queue.held()[1] >= delivery.send_bytes:
                delivery.send_bytes = delivery.next_send_bytes
                session.try_to_advance()
            delivery.queue.remind_after(delivery.send_bytes)
            if self._refusal is None:
                # A pending warning takes the next `add` off the fast path, so that it can issue it.
                self._queue_steps = _not_queued if session.notices.pending else delivery.add

    def _queue_slowly(self, outcome: int, *steps: Any) -> None:
        session = self._session
        # An `add` that raises must have stored nothing, so it warns only before it queues.
        wait = session.begin_wait(self._timeout, warns=outcome in _NOTHING_QUEUED)
        if self._delivery is None:
            outcome = self._queue_first(wait, *steps)
        delivery = self._delivery
        assert delivery is not None
        while outcome in _NOTHING_QUEUED:
            delivery.doubts.review(delivery.queue)
            session.issue_warnings()
            delivery.wait_until(lambda: self._refusal or not delivery.queue.held()[2], wait)
            self._check_usable()
            outcome = delivery.add(*steps)

    def _queue_first(self, wait: Wait, step: Any, priorities: Any, mask: Any, times: int) -> int:
        table = self._table
        layout = table.layout or table.find_layout(wait)
        if layout is None:
            proposal = self._try_first(step, priorities, mask, times)
            self._session.issue_warnings()
            layout = table.agree_on_layout(proposal.schema, wait)
        self._check_usable()
        if self._delivery is None:
            queue, doubts = self._new_queue(layout)
            doubts.review_twins(step, len(self._env_axis) + (times != _NO_TIME_AXIS))
            # With `num_envs`, tasks may share a writer by writing to different environments.
            if self._num_envs is None and spans_steps(table.settings) and not self._is_tasks_own:
                doubts.watch_tasks(queue, self._is_implicit)
            outbox = Outbox(table, layout, queue, streams=self._num_envs or 1, pinned=self._shard)
            self._delivery = Delivery(table, queue, doubts, outbox, self._is_implicit)
            if (report_at_end := self._session.report_at_end) is not None:
                describe = functools.partial(_describe_unfinished, queue, table.name)
                self._cancel_report = report_at_end(self, describe)
        return _NOT_QUEUED

    def _try_first(self, step: Any, priorities: Any, mask: Any, times: int) -> TableLayout:
        """A bad first step must not decide the schema, so it is tried out on a queue of its own."""
        settings = self._table.settings
        leading = self._env_axis if times == _NO_TIME_AXIS else (times, *self._env_axis)
        if self._shared is not None and times == _NO_TIME_AXIS:
            self._shared.own_fields(step)
        outline = Outline(step, len(leading), is_json=holds_json(settings))
        try:
            proposal = TableLayout(settings, infer_schema(settings, outline))
            if settings.max_policy_lag is not None and not proposal.has_policy_version:
                raise InvalidInput(
                    "maxPolicyLag needs a field 'policy_version' in each step, or its path in roles"
                )
            queue, doubts = self._new_queue(proposal)
            while queue.add(step, priorities, mask, times) == _store.IN_DOUBT:
                doubts.review(queue)
        except InvalidInput as error:
            raise InvalidInput(outline.with_tuples(str(error))) from None
        doubts.review(queue)
        if leading:
            doubts.review_first_step(outline, leading[0])
        return proposal

    def _new_queue(
        self, layout: TableLayout, by_calls: bool = True
    ) -> tuple[_store.WriteQueue, Doubts]:
        """Without `by_calls`, a group goes on until `end_episodes`."""
        # An item's write batch is a little larger than its values.
        max_item_bytes = self._session.max_message_bytes * 3 // 4
        doubts = Doubts(layout, self._session.notices, self._frames)
        queue = _store.WriteQueue(
            layout.store,
            doubts.reader.store,
            self._num_envs,
            max_item_bytes,
            self._table.new_key(),
            doubts.noted,
            by_calls and self._shared is not None,
        )
        return queue, doubts


class Delivery:
    """A write queue with its outbox, as a task of the session. It outlives a dropped writer."""

    def __init__(
        self,
        table: TableHandle,
        queue: _store.WriteQueue,
        doubts: Doubts,
        outbox: Outbox,
        is_implicit: bool,
    ) -> None:
        self.queue, self.outbox, self.is_implicit = queue, outbox, is_implicit
        self.add, self.doubts = queue.add, doubts
        self.send_bytes = _FIRST_SEND_BYTES
        is_in_process = table.session.channel.answers_at_once
        self.next_send_bytes = _NEXT_IN_PROCESS_SEND_BYTES if is_in_process else _NEXT_SEND_BYTES
        self._table = table
        self._limited_for: object = None
        self._limit()

    def _limit(self) -> None:
        settings = self._limited_for = self._table.settings
        items: float = MAX_HELD_ITEMS
        if holds_writers_back(settings):
            # The table's limits do not count items held here, so about as many may be held.
            items = min(4096, settings.capacity)
            if ratio := settings.samples_per_insert:
                items = min(items, ratio_tolerance(settings) / ratio)
        self._holds_more = self._table.session.serves_control_loop
        max_bytes = MAX_HELD_BYTES_IN_CONTROL_LOOP if self._holds_more else MAX_HELD_BYTES
        self.queue.limit(max(64, int(items)), max_bytes)

    def advance(self) -> bool:
        table = self._table
        if (
            self._limited_for is not table.settings
            or self._holds_more != table.session.serves_control_loop
        ):
            self._limit()
        if table.session.is_in_background:
            self.send_bytes = self.next_send_bytes
        is_busy = self.outbox.advance()
        if not is_busy and self.outbox.error is not None:
            self.queue.limit(0, 0)  # so that the next `add` comes off the fast path, and raises
            return True  # as a task, its items are counted when the session ends
        return self.queue.remind_after(self.send_bytes) or is_busy

    def send_now(self) -> None:
        """Writers that had items before this one go first, as in any pass over the tasks."""
        session, self.send_bytes = self._table.session, _FIRST_SEND_BYTES
        session.schedule(self)
        for task in session.tasks():
            if type(task) is Delivery:
                task.advance()
                if task is self:
                    return

    def has_ended(self) -> bool:
        return self.outbox.has_ended()

    def resume(self) -> None:
        self.outbox.resume()
        if self.outbox.error is None:
            self._limit()

    def wait_until(self, is_done: Callable[[], object] | None, wait: Wait) -> None:
        """By default, until it is empty. An error of the outbox is raised, and it tries again."""
        session, outbox = self._table.session, self.outbox
        self.send_now()  # first, so that the rest is done while the write is on its way
        has_ended = outbox.has_ended if is_done is None else lambda: outbox.error or is_done()
        session.wait(has_ended, wait, 0.0, outbox.why_waiting)
        if error := outbox.error:
            self.resume()
            raise type(error)(*error.args)
