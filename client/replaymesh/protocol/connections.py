"""Calls to shards: matching answers to requests, skipping silent shards, following the membership.

Nothing here waits or knows of threads. `Session` adds both.
"""

from __future__ import annotations

import itertools
import logging
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Protocol

from replaymesh.model.budget import MAX_TRANSIT_BYTES
from replaymesh.model.config import BufferConfig
from replaymesh.model.errors import ProtocolError
from replaymesh.protocol import envelopes, wire
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Call, FailureKind, unavailable
from replaymesh.protocol.channel import Channel, Counters, Traffic
from replaymesh.protocol.credit import Credit
from replaymesh.protocol.liveness import Link, Liveness
from replaymesh.protocol.watchdog import CHECK_SECONDS as CHECK_SECONDS
from replaymesh.protocol.watchdog import Watchdog

log = logging.getLogger("replaymesh")

#: For a shard's own work on a large message.
_SECONDS_PER_BYTE = 1e-8
_RECONNECT_SECONDS = 3.0
REPLACED = "has been replaced by another process"


class ConfigFollower(Protocol):
    def follow_config(self) -> None: ...


class Connections:
    def __init__(self, channel: Channel, config: BufferConfig, max_message_bytes: int) -> None:
        self.channel = channel
        self.now = channel.now
        self.config = config
        self.max_message_bytes = max_message_bytes
        self.is_closed = False
        #: A shard's own calls carry the operator's credential, and their trouble is not logged.
        self.is_between_shards = False
        #: Set while calls are made for nobody who waits.
        self.is_in_background = False
        #: The shards that are answering, those that are leaving included.
        self.reachable: list[int] = []
        #: By table and shard: the latest status, and a time no later than when it arrived.
        self.statuses: defaultdict[str, dict[int, m.TableStatus]] = defaultdict(dict)
        self.status_times: defaultdict[str, dict[int, float]] = defaultdict(dict)

        self.config_followers: weakref.WeakSet[ConfigFollower] = weakref.WeakSet()
        self._restart_hooks: list[weakref.WeakMethod[Callable[[int], None]]] = []
        self.links: list[Link] = []
        self.liveness = Liveness(channel.traffic or Traffic())
        self._call_numbers = itertools.count(1)
        self._config_call: Call | None = None
        self._received_at = self.now()
        self.watchdog = Watchdog(self._received_at)
        #: Whether someone is blocked in the channel.
        self._is_polling = False
        #: By event loop: what watches the channel's descriptor there, and is called with all news.
        self.listeners: dict[object, Callable[[], None]] = {}
        self.route()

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
        if self._received_at - self.watchdog.checked_at >= CHECK_SECONDS:
            self.watchdog.check(self, self._received_at)
        for link in self.links:
            if link.has_backlog:
                self._send_backlog(link)

    # --- Membership ---

    def adopt(self, config: BufferConfig) -> None:
        if config.epoch <= self.config.epoch:
            return
        self.config = config
        for follower in list(self.config_followers):
            follower.follow_config()
        self.route()
        self.statuses.clear()
        self.status_times.clear()
        for shard, link in enumerate(self.links):
            if link.answerer in config.replaced:
                self.lose(shard, REPLACED)

    def route(self) -> None:
        channel, count = self.channel, len(self.config.endpoints)
        for shard in range(count, len(self.links)):
            self.lose(shard, "has been removed")
        delay = min((link.delay for link in self.links), default=channel.round_trip_seconds)
        self.links = self.links[:count] + [Link(delay) for _ in range(len(self.links), count)]
        was_relayed = channel.is_relayed
        channel.route(self.config)
        if channel.is_relayed != was_relayed:
            for shard in range(count):
                self.disconnect(shard, "is reached another way now")
                self.set_trouble(shard, None)
        self._list_reachable()

    def _list_reachable(self) -> None:
        self.reachable = [shard for shard, link in enumerate(self.links) if not link.trouble]

    def revision(self, shard: int) -> int:
        """As the shard last said, or 0."""
        return self.links[shard].revision if shard < len(self.links) else 0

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

    # --- Explaining ---

    def trouble(self, shard: int) -> str | None:
        """Why a member is being skipped, if it is. A relay may hold a reply of one that left."""
        return self.links[shard].trouble if shard < len(self.links) else None

    def describe_trouble(self, shards: Iterable[int] | None = None) -> str:
        """Which of these shards, or of all, are not answering."""
        members = range(len(self.links))
        shards = [shard for shard in (members if shards is None else shards) if shard in members]
        troubled = [shard for shard in shards if self.links[shard].trouble]
        return "; ".join(
            f"shard {shard} {self.channel.describe_way(self.config.endpoints[shard])} "
            + (self.links[shard].trouble or self.obstacle(shard) or "has not answered yet")
            for shard in (troubled or shards)[:4]
        )

    def obstacle(self, shard: int) -> str | None:
        obstacle = self.channel.obstacle(shard)
        return obstacle and f"cannot be reached, as {obstacle}"

    def is_link_slow(self) -> bool:
        """Whether messages have lately been a noticeable time on their way."""
        return self.liveness.is_slow(self.now())

    def is_far(self) -> bool:
        """Whether one more round trip would be felt."""
        return self.is_link_slow() or min(link.delay for link in self.links) > CHECK_SECONDS

    def blame_link(self, why: str) -> str:
        """Why something waits, with the link's rate if that is a cause."""
        return f"{self.liveness.describe()}; {why}" if self.is_link_slow() else why

    # --- Sending ---

    def post(
        self, shard: int, request: m.Request, payload: m.Payload = b"", reply_bytes: int = 0
    ) -> Call:
        """Send a request without waiting for its answer."""
        extra_seconds = (len(payload) + reply_bytes) * _SECONDS_PER_BYTE
        call = Call(shard, request, payload, extra_seconds, self.now(), next(self._call_numbers))
        if shard >= len(self.links) or self.is_closed:
            call.answer = unavailable("has been removed")
            return call
        link = self.links[shard]
        if not link.has_backlog:
            self._send(link, call)
        link.calls[call.number] = call
        # Sending can consume the socket event that a polling thread is waiting for.
        if self._is_polling or self.listeners or self.channel.answers_at_once:
            self._receive()
        return call

    def credit_bytes(self, shard: int) -> int:
        """How large a payload `post_upload` may send now, with no Reserve."""
        return self.links[shard].credit.free_bytes(self.now())

    def post_upload(
        self, shard: int, request: m.Request, payload: m.Payload, is_reserved: bool
    ) -> Call:
        """`post`, for what takes room on the shard. It also keeps up the connection's credit."""
        call, size = self.post(shard, request, payload), len(payload)
        if call.answer is not None:
            return call
        link = self.links[shard]
        credit, is_large = link.credit, size > self.channel.free_bytes
        if is_large and not is_reserved:
            credit.use(call)
        may_ask = (is_large or not credit.was_asked_for) and link.revision
        may_ask = may_ask and not self.is_between_shards
        if may_ask and (asking := credit.request_for(size, call.posted_at)):
            self.when_ended(self.post(shard, asking), credit.take_answer)
        return call

    def _send(self, link: Link, call: Call) -> None:
        channel, shard = self.channel, call.shard
        request, payload = call.request, call.request_payload
        if len(payload) >= m.ANNOUNCED_BYTES and (link.revision or channel.is_relayed):
            channel.send(shard, m.NOTICE, m.Announce(shard, getattr(request, "lane", 0)), b"")
        if channel.is_relayed:
            request = envelopes.wrap(shard, request)
        if channel.send(shard, call.number, request, payload):
            call.was_sent, call.request_payload = True, b""
        else:
            link.has_backlog = True

    def _send_backlog(self, link: Link) -> None:
        for call in link.calls.values():
            if not call.was_sent:
                self._send(link, call)
                if not call.was_sent:
                    return
                link.note_life(self._received_at)  # the handshake has ended
        link.has_backlog = False

    def is_mid_exchange(self) -> bool:
        """Whether a write is held up by a connection or a grant that is about to come."""
        calls = (call for link in self.links if not link.trouble for call in link.calls.values())
        return any(
            not call.was_sent or (isinstance(call.request, m.Reserve) and not call.request.waits)
            for call in calls
        )

    def has_calls(self) -> bool:
        """Whether anything but a wait on the shard's side is unsent or unanswered."""
        calls = (call for link in self.links if not link.trouble for call in link.calls.values())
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
            del self.links[call.shard].calls[call.number]
            self._finish(call, unavailable("was not reached"), b"")

    def _finish(self, call: Call, answer: m.Answer, payload: m.Payload) -> None:
        call.request_payload, call.reply_payload, call.answer = b"", payload, answer
        call.assembly = None
        if call.on_end is not None:
            action, call.on_end = call.on_end, None
            action(call)

    # --- Receiving ---

    def _receive(self) -> None:
        arrivals = self.channel.receive()
        previous_receive, self._received_at = self._received_at, self.now()
        for shard, number, reply, payload in arrivals:
            if shard >= len(self.links):
                continue
            if reply is None and self.channel.is_relayed:
                # That was the relay, and the next connection may find another.
                self.disconnect(shard, "has closed the connection")
            elif reply is None:
                self._note_closed(shard)
            elif reply.incarnation in self.config.replaced:
                relay = "has a relay that " if self.channel.is_relayed else ""
                self.lose(shard, relay + REPLACED)
            elif number == m.NOTICE or type(reply.answer) is m.Progress:
                self._take_notice(shard, number, reply.answer)
            elif self.channel.is_relayed:
                self._accept_relayed(shard, number, reply, payload, previous_receive)
            else:
                self._accept(shard, number, reply, payload, previous_receive)
        if arrivals:
            self.notify()

    def _take_notice(self, shard: int, number: int, notice: m.Answer) -> None:
        link = self.links[shard]
        if type(notice) is m.Failure:
            self.skip(shard, notice.message)
            link.is_silent = False
            return
        if call := link.calls.get(number):
            call.passed_at = None
        self.note_progress(shard, notice.bytes if type(notice) is m.Progress else 0)

    def note_progress(self, shard: int, count: int) -> None:
        link = self.links[shard]
        self.liveness.note_progress(link, self.links, count, self._received_at)
        if link.is_silent:
            self._take_back(shard)

    def _accept_relayed(
        self, shard: int, number: int, reply: m.Reply, payload: m.Payload, not_before: float
    ) -> None:
        call, answer = self.links[shard].calls.get(number), reply.answer
        offset = answer.offset if type(answer) is m.Piece else 0
        try:
            if type(answer) is m.Enclosed:
                reply = wire.decode_enclosed(answer.reply)
                if len(payload) != answer.payload_bytes and call and call.assembly is None:
                    call.assembly = envelopes.Assembly(
                        reply, answer.payload_bytes, MAX_TRANSIT_BYTES
                    )
            elif not reply.revision:
                raise ProtocolError("its relay is of release 0.1.0")
            if type(answer) is m.Piece or (type(answer) is m.Enclosed and call and call.assembly):
                if not (call and call.assembly and call.assembly.add(offset, payload)):
                    return self._take_notice(shard, number, answer)
                reply, payload = call.assembly.reply, call.assembly.payload
        except ProtocolError as error:
            return self.lose(shard, f"cannot be reached, as {error}")
        if reply.incarnation in self.config.replaced:
            return self.lose(shard, REPLACED)
        return self._accept(shard, number, reply, payload, not_before)

    def _accept(
        self, shard: int, number: int, reply: m.Reply, payload: m.Payload, not_before: float
    ) -> None:
        link, answer = self.links[shard], reply.answer
        failure = answer if type(answer) is m.Failure else None
        if failure and failure.kind == FailureKind.ELSEWHERE.value:
            self.channel.reconsider()
            return self.lose(shard, f"is not there: {failure.message}")
        call = link.calls.pop(number, None)
        link.note_answer(call, reply, not_before, self._received_at)
        if failure and failure.kind == FailureKind.UNAVAILABLE.value:
            self.set_trouble(shard, failure.message)
            link.is_silent = False
        elif link.trouble:
            self._take_back(shard)
        if type(answer) is m.Welcome:
            self.max_message_bytes = answer.max_message_bytes
            if reply.epoch > self.config.epoch:
                self.adopt(BufferConfig.from_json(answer.config))
        if call is not None:
            if (status := reply.status) is not None and shard < len(self.links):
                table: str = call.request.table  # type: ignore[union-attr, assignment]
                call.status = self.statuses[table][shard] = status
                posted_at = call.posted_at
                self.status_times[table][shard] = (
                    not_before if not_before > posted_at else posted_at
                )
                is_short = status.is_out_of_room or status.evicted_for_room or status.exhausted
                if is_short or status.lost or status.damaged or status.storage_problem:
                    self.note_shortfall(table, shard)
            self._finish(call, answer, payload)
        if failure:
            return None
        # A shard that is restoring takes no config, and would answer each offer with its old epoch.
        if reply.epoch != self.config.epoch and not (call and call.is_restoring()):
            self._compare_epochs(shard, reply.epoch)
        if reply.incarnation != link.incarnation:
            has_restarted, link.incarnation = link.incarnation is not None, reply.incarnation
            if has_restarted:
                link.credit = Credit()  # behind a relay, the connection has lasted
                for method in filter(None, [hook() for hook in self._restart_hooks]):
                    method(shard)
        return None

    # --- Trouble. The watchdog finds that of silence. ---

    def set_trouble(self, shard: int, trouble: str | None, may_report: bool = True) -> None:
        link = self.links[shard]
        if bool(trouble) != bool(link.trouble):
            link.reconnect_at = self._received_at + _RECONNECT_SECONDS + 4 * link.delay
        if bool(trouble) != link.is_reported and may_report and not self.is_between_shards:
            link.is_reported = bool(trouble)
            level = logging.WARNING if trouble and shard < self.config.shards else logging.INFO
            log.log(level, "shard %d %s", shard, trouble or "is back")
        link.trouble, link.is_silent = trouble, bool(trouble)
        self._list_reachable()
        self.notify()

    def all_silent(self) -> list[int]:
        """The silent shards, if no shard answers."""
        return [] if self.reachable else [s for s, link in enumerate(self.links) if link.is_silent]

    def _take_back(self, shard: int) -> None:
        """If all were silent, that was probably the link. Using only the first biases draws."""
        for each in dict.fromkeys([shard, *self.all_silent()]):
            link = self.links[each]
            link.note_life(self._received_at)
            for call in link.calls.values():
                call.is_overdue = False
            self.set_trouble(each, None)

    def skip(self, shard: int, trouble: str, may_report: bool = True) -> None:
        for call in self.links[shard].calls.values():
            call.is_overdue = True
        self.set_trouble(shard, trouble, may_report)

    def _note_closed(self, shard: int) -> None:
        """A scale-down may have removed it. Shard 0 knows, so the report waits for its answer."""
        link, trouble = self.links[shard], "has closed the connection"
        may_ask = shard > 0 and 0 in self.reachable and not self.is_between_shards
        is_in_doubt = may_ask and shard < self.config.shards and not link.is_reported
        self.set_trouble(shard, trouble, may_report=not is_in_doubt)
        self.disconnect(shard, trouble)
        if is_in_doubt:
            link.inquiry = self.post(0, m.Hello())

    def lose(self, shard: int, trouble: str) -> None:
        self.set_trouble(shard, trouble)
        self.disconnect(shard, trouble)

    def disconnect(self, shard: int, why: str) -> None:
        link = self.links[shard]
        self.channel.reset(shard)
        link.reconnect_at = self._received_at + _RECONNECT_SECONDS + 4 * link.delay
        link.revision, link.answerer, link.counters, link.credit = 0, None, Counters(), Credit()
        self.end_calls(link, why)

    def end_calls(self, link: Link, why: str) -> None:
        calls, link.calls, link.has_backlog = link.calls, {}, False
        link.excused_seconds, link.excused_bytes = 0.0, 0
        for call in calls.values():
            self._finish(call, unavailable(why), b"")
