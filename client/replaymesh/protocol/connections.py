"""Calls to shards: matching answers to requests, noticing silence, and following the membership.

Nothing here waits or knows of threads. `Session` adds both.
"""

from __future__ import annotations

import dataclasses
import itertools
import logging
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable

from replaymesh.model.config import BufferConfig
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Call, FailureKind, unavailable
from replaymesh.protocol.channel import Channel

log = logging.getLogger("replaymesh")

#: A shard that leaves a call unanswered this long is skipped until it answers again.
PATIENCE_SECONDS = 1.25
#: How often that is checked.
CHECK_SECONDS = 0.05
#: Large messages are given this much longer; ten times more before they are given up for lost.
_SECONDS_PER_BYTE = 1e-8
_GIVE_UP_SECONDS = 5.0
_PROBE_SECONDS = 0.25
_NEWS_SECONDS = 1.0


@dataclasses.dataclass(slots=True, eq=False)
class _Link:
    #: Why the shard is being skipped, or None.
    trouble: str | None = None
    calls: dict[int, Call] = dataclasses.field(default_factory=dict)
    has_backlog: bool = False
    incarnation: int | None = None
    heard_at: float = -math.inf
    probe_at: float = 0.0


class Connections:
    def __init__(self, channel: Channel, config: BufferConfig, max_message_bytes: int) -> None:
        self.channel = channel
        self.now = channel.now
        self.config = config
        self.max_message_bytes = max_message_bytes
        self.is_closed = False
        #: A shard's own calls carry the operator's credential, and their trouble is not logged.
        self.is_between_shards = False
        #: The shards that are answering, those that are leaving included.
        self.reachable: list[int] = []
        #: By table and shard: the latest status, and a time no later than when it was true.
        self.statuses: defaultdict[str, dict[int, m.TableStatus]] = defaultdict(dict)
        self.status_times: defaultdict[str, dict[int, float]] = defaultdict(dict)

        self._restart_hooks: list[weakref.WeakMethod[Callable[[int], None]]] = []
        self._links: list[_Link] = []
        self._call_numbers = itertools.count(1)
        self._config_call: Call | None = None
        self._received_at = self._checked_at = self.now()
        #: Whether someone is blocked in the channel.
        self._is_polling = False
        self._route()

    def notify(self) -> None:
        """Called when an answer has come, or a shard has gone or returned."""

    def note_shortfall(self, table: str, shard: int) -> None:
        """Called when a shard's status says that it lacks memory, or has lost items."""

    def note_obstacle(self, shard: int, trouble: str) -> None:
        """Called when a shard is skipped for a cause that lies in this process."""

    def on_restart(self, method: Callable[[int], None]) -> None:
        """Call it with each shard that restarts, for as long as its object lives."""
        self._restart_hooks.append(weakref.WeakMethod(method))

    def exchange(self) -> None:
        """Take what has arrived, notice what has not, and send what is left to send."""
        self._receive()
        if self._received_at - self._checked_at >= CHECK_SECONDS:
            self._check_links(self._received_at)
        for link in self._links:
            if link.has_backlog:
                self._send_backlog(link)

    # --- Membership ---

    def adopt(self, config: BufferConfig) -> None:
        if config.epoch <= self.config.epoch:
            return
        self.config = config
        self._route()
        self.statuses.clear()
        self.status_times.clear()

    def _route(self) -> None:
        count = len(self.config.endpoints)
        for shard in range(count, len(self._links)):
            self._lose(shard, "has been removed")
        self._links = self._links[:count] + [_Link() for _ in range(len(self._links), count)]
        self.channel.route(self.config)
        self._list_reachable()

    def _list_reachable(self) -> None:
        self.reachable = [shard for shard, link in enumerate(self._links) if not link.trouble]

    def describe_trouble(self, shards: Iterable[int] | None = None) -> str:
        """Which of these shards, or of all, are not answering."""
        members = range(len(self._links))
        shards = [shard for shard in (members if shards is None else shards) if shard in members]
        troubled = [shard for shard in shards if self._links[shard].trouble]
        return "; ".join(
            f"shard {shard} at {self.config.endpoints[shard]} "
            + (self._links[shard].trouble or self._obstacle(shard) or "has not answered yet")
            for shard in (troubled or shards)[:4]
        )

    def _obstacle(self, shard: int) -> str | None:
        obstacle = self.channel.obstacle(shard)
        return obstacle and f"cannot be reached, as {obstacle}"

    def _compare_epochs(self, shard: int, epoch: int) -> None:
        pending = self._config_call
        if pending is not None and pending.answer is None and not pending.is_overdue:
            return
        if epoch > self.config.epoch:
            self._config_call = self.post(shard, m.Hello())
        elif (self.is_between_shards or not self.config.managed) and not (
            pending and pending.error()
        ):
            # The shard has an older config. Under an operator, only shards may pass one on.
            self._config_call = self.post(shard, m.Configure(self.config.to_json()))

    # --- Calls ---

    def post(
        self, shard: int, request: m.Request, payload: m.Payload = b"", reply_bytes: int = 0
    ) -> Call:
        """Send a request without waiting for its answer."""
        extra_seconds = (len(payload) + reply_bytes) * _SECONDS_PER_BYTE
        due_at = self.now() + PATIENCE_SECONDS + extra_seconds
        call = Call(shard, request, payload, extra_seconds, due_at, next(self._call_numbers))
        if shard >= len(self._links) or self.is_closed:
            call.answer = unavailable("has been removed")
            return call
        link = self._links[shard]
        if not link.has_backlog:
            self._send(link, call)
        link.calls[call.number] = call
        # Sending can consume the socket event that a polling thread is waiting for.
        if self._is_polling or self.channel.answers_at_once:
            self._receive()
        return call

    def _send(self, link: _Link, call: Call) -> None:
        if self.channel.send(call.shard, call.number, call.request, call.request_payload):
            call.was_sent, call.request_payload = True, b""
        else:
            link.has_backlog = True

    def _send_backlog(self, link: _Link) -> None:
        for call in link.calls.values():
            if not call.was_sent:
                self._send(link, call)
                if not call.was_sent:
                    return
        link.has_backlog = False

    def is_mid_exchange(self) -> bool:
        """Whether a write is held up by a connection or a grant that is about to come."""
        calls = (call for link in self._links if not link.trouble for call in link.calls.values())
        return any(
            not call.was_sent or (isinstance(call.request, m.Reserve) and not call.request.waits)
            for call in calls
        )

    def has_calls(self) -> bool:
        """Whether anything but a wait on the shard's side is unsent or unanswered."""
        calls = (call for link in self._links if not link.trouble for call in link.calls.values())
        return any(
            not isinstance(call.request, m.GetStatus | m.Fetch | m.Reserve) for call in calls
        )

    def when_ended(self, call: Call, action: Callable[[Call], None]) -> None:
        """Run `action` once the call is answered or lost, which may be now."""
        if call.answer is None:
            call.on_end = action
        else:
            action(call)

    def withdraw(self, call: Call) -> None:
        """Make sure that a call which has not been sent never is."""
        if not call.was_sent and call.answer is None:
            del self._links[call.shard].calls[call.number]
            self._finish(call, unavailable("was not reached"), b"")

    def _finish(self, call: Call, answer: m.Answer, payload: m.Payload) -> None:
        call.request_payload, call.reply_payload, call.answer = b"", payload, answer
        if call.on_end is not None:
            action, call.on_end = call.on_end, None
            action(call)

    def _receive(self) -> None:
        arrivals = self.channel.receive()
        previous_receive, self._received_at = self._received_at, self.now()
        for shard, number, reply, payload in arrivals:
            if shard >= len(self._links):
                continue
            if reply is None:
                self._lose(shard, "has closed the connection")
            else:
                self._accept(shard, number, reply, payload, previous_receive)
        if arrivals:
            self.notify()

    def _accept(
        self, shard: int, number: int, reply: m.Reply, payload: m.Payload, not_before: float
    ) -> None:
        link, answer = self._links[shard], reply.answer
        if type(answer) is m.Failure and answer.kind == FailureKind.ELSEWHERE.value:
            return self._lose(shard, f"is not there: {answer.message}")
        call = link.calls.pop(number, None)
        link.heard_at = self._received_at
        if type(answer) is m.Failure and answer.kind == FailureKind.UNAVAILABLE.value:
            self._set_trouble(shard, answer.message)
        elif link.trouble:
            self._set_trouble(shard, None)
        if type(answer) is m.Welcome:
            self.max_message_bytes = answer.max_message_bytes
            if reply.epoch > self.config.epoch:
                self.adopt(BufferConfig.from_json(answer.config))
        if call is not None:
            if (status := reply.status) is not None and shard < len(self._links):
                table: str = call.request.table  # type: ignore[union-attr, assignment]
                asked_at = call.due_at - PATIENCE_SECONDS - call.extra_seconds
                call.status = self.statuses[table][shard] = status
                self.status_times[table][shard] = max(asked_at, not_before)
                if status.is_memory_bound or status.needed_memory_bytes or status.lost:
                    self.note_shortfall(table, shard)
            self._finish(call, answer, payload)
        if type(answer) is m.Failure:
            return None
        if reply.epoch != self.config.epoch:
            self._compare_epochs(shard, reply.epoch)
        if reply.incarnation != link.incarnation:
            has_restarted, link.incarnation = link.incarnation is not None, reply.incarnation
            for hook in self._restart_hooks if has_restarted else ():
                if method := hook():
                    method(shard)
        return None

    # --- Silence ---

    def _set_trouble(self, shard: int, trouble: str | None) -> None:
        link = self._links[shard]
        if not self.is_between_shards and bool(trouble) != bool(link.trouble):
            level = logging.WARNING if trouble and shard < self.config.shards else logging.INFO
            log.log(level, "shard %d %s", shard, trouble or "is back")
        link.trouble = trouble
        self._list_reachable()
        self.notify()

    def _lose(self, shard: int, trouble: str) -> None:
        link = self._links[shard]
        self._set_trouble(shard, trouble)
        self.channel.reset(shard)
        calls, link.calls, link.has_backlog = link.calls, {}, False
        for call in calls.values():
            self._finish(call, unavailable(trouble), b"")

    def _has_been_away(self, now: float) -> bool:
        return now - self._checked_at > PATIENCE_SECONDS / 2

    def _check_links(self, now: float) -> None:
        # After a pause of this process, answers may still be on their way up from the kernel.
        has_been_away = self._has_been_away(now)
        self._checked_at = now
        for shard, link in enumerate(self._links):
            overdue = [call for call in link.calls.values() if call.due_at < now]
            if overdue and not has_been_away and self.channel.can_fail:
                self._handle_overdue(shard, link, overdue, now)
            if link.trouble and now >= link.probe_at and not link.calls:
                link.probe_at = now + _PROBE_SECONDS
                self.post(shard, m.Hello())
        if len(self.reachable) < len(self._links):
            self._ask_about_members(now)

    def _ask_about_members(self, now: float) -> None:
        """A silent shard may have been removed, which only another one can tell."""
        links = [self._links[shard] for shard in self.reachable]
        if links and all(not link.calls and link.heard_at < now - _NEWS_SECONDS for link in links):
            self.post(self.reachable[0], m.Hello())

    def _handle_overdue(self, shard: int, link: _Link, overdue: list[Call], now: float) -> None:
        oldest = overdue[0]
        patience = _GIVE_UP_SECONDS + 10 * max(call.extra_seconds for call in overdue)
        # A shard answers everything within PARK_SECONDS of reading it. So if it has long been
        # answering other calls but not this one, then this one was lost on the way.
        was_passed_over = link.heard_at > oldest.due_at + PATIENCE_SECONDS + patience / 5
        if not oldest.was_sent:
            if trouble := self._obstacle(shard):
                self.note_obstacle(shard, trouble)
            self._lose(shard, trouble or "cannot be reached")
        elif now > oldest.due_at + patience or was_passed_over:
            self._lose(shard, "does not answer")
        elif not all(call.is_overdue for call in overdue):
            for call in overdue:
                call.is_overdue = True
            self._set_trouble(shard, link.trouble or "does not answer")
