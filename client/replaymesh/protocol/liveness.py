"""Tells a slow link from a dead shard.

A shard is alive while bytes come from it, or reach it. One that is silent is judged against the
others, since it shares their link: it gets more time while they are slow too, fill that link, or
find it congested.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from replaymesh.protocol.calls import Call
from replaymesh.protocol.channel import Counters, Traffic
from replaymesh.protocol.congestion import Congestion
from replaymesh.protocol.credit import Credit
from replaymesh.protocol.messages import CAN_WAIT, Reply, may_wait

#: On a fast link, a shard that owes an answer and is silent this long is skipped.
PATIENCE_SECONDS = 1.25
#: As a multiple of the link's delay: a handshake takes four round trips, a lost packet two.
_DELAYS = 4
_DELAY_DECAY = 0.75
#: TCP doubles its pause each time that it loses the same packet, while other connections carry on.
#: This covers six pauses from 0.3 s up.
BACK_OFF_SECONDS = 20.0
#: No queue on a path holds more, so an answer cannot be behind more of the others' bytes.
_MAX_QUEUED_BYTES = 16 << 20
#: Less than a packet is a small message, and no part of a large one.
_PACKET_BYTES = 1024
#: A longer gap between the parts of a message says nothing of the link's rate.
_MAX_GAP_SECONDS = 1.0
#: The link counts as slow once messages have been crossing it this long, and until it has rested.
_SLOW_SECONDS, _REST_SECONDS = 0.2, 2.0


@dataclasses.dataclass(slots=True, eq=False)
class Link:
    """What is known of one shard, and of the way to it."""

    #: How long the shard has lately taken to give a sign of life. It rises at once, and decays.
    delay: float
    #: Why the shard is being skipped, or None.
    trouble: str | None = None
    #: Whether that is for lack of an answer, and not because of one.
    is_silent: bool = False
    is_reported: bool = False
    #: Asks shard 0 whether this one, which has closed its connection, is still a member.
    inquiry: Call | None = None
    #: Oldest first.
    calls: dict[int, Call] = dataclasses.field(default_factory=dict)
    has_backlog: bool = False
    incarnation: int | None = None
    #: The incarnation that has answered on the present connection.
    answerer: int | None = None
    revision: int = 0
    heard_at: float = -math.inf
    #: Of the answered calls, the one that was posted last.
    answered_number: int = 0
    answered_posted_at: float = -math.inf
    #: When a part of the message that is under way was last seen to move.
    moved_at: float | None = None
    #: The channel's, as last read.
    counters: Counters = dataclasses.field(default_factory=Counters)
    #: What the other shards' messages have taken of the link during the present silence.
    excused_seconds: float = 0.0
    excused_bytes: int = 0
    credit: Credit = dataclasses.field(default_factory=Credit)
    probe_at: float = 0.0
    reconnect_at: float = 0.0

    def silence(self, now: float) -> float:
        """For how long the shard has owed an answer, and given no sign of life."""
        for oldest in self.calls.values():
            return now - max(self.heard_at, oldest.posted_at)
        return 0.0

    def note_life(self, now: float) -> None:
        self.heard_at, self.excused_seconds, self.excused_bytes = now, 0.0, 0

    def note_answer(self, call: Call | None, reply: Reply, not_before: float, now: float) -> None:
        """It has arrived between these two times. Without builtins, as it runs for each reply."""
        if call is not None:
            posted_at = call.posted_at
            if type(call.request) not in CAN_WAIT or not may_wait(call.request):
                seconds = not_before - (self.heard_at if self.heard_at > posted_at else posted_at)
                decayed = self.delay * _DELAY_DECAY
                self.delay = seconds if seconds > decayed else decayed
            if call.number > self.answered_number:
                self.answered_number, self.answered_posted_at = call.number, posted_at
        self.heard_at, self.excused_seconds, self.excused_bytes = now, 0.0, 0
        self.moved_at, self.revision, self.answerer = None, reply.revision, reply.incarnation


class Liveness:
    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        self.congestion = Congestion()
        #: How much of that has been taken into account, and when.
        self._seen_seconds, self._seen_bytes, self._seen_at = 0.0, 0, -math.inf
        #: While messages were on their way for longer than a moment: the time, and the bytes.
        self._busy_seconds, self._busy_bytes, self._busy_until = 0.0, 0, -math.inf

    def note_progress(self, link: Link, links: Sequence[Link], count: int, now: float) -> None:
        """`count` more bytes have crossed the link, in either direction."""
        link.note_life(now)
        if count < _PACKET_BYTES:
            return
        moved_at, link.moved_at = link.moved_at, now
        if moved_at is None or now - moved_at > _MAX_GAP_SECONDS:
            return
        seconds = max(0.0, now - max(moved_at, self._traffic.moved_at))
        self._traffic.add(seconds, count, now)
        self._seen_seconds += seconds
        self._seen_bytes += count
        self._note_busy(link, links, seconds, count, now)

    def note_neighbours(self, links: Sequence[Link], now: float) -> None:
        """Take in what this process's other sessions have had of the link since the last call."""
        seconds, count = self._traffic.seconds, self._traffic.bytes
        if count > self._seen_bytes and now < self._seen_at + _MAX_GAP_SECONDS:
            more_seconds = max(0.0, seconds - self._seen_seconds)
            self._note_busy(None, links, more_seconds, count - self._seen_bytes, now)
        self._seen_seconds, self._seen_bytes, self._seen_at = seconds, count, now

    def _note_busy(
        self, link: Link | None, links: Sequence[Link], seconds: float, count: int, now: float
    ) -> None:
        if now > self._busy_until + _REST_SECONDS:
            self._busy_seconds, self._busy_bytes = 0.0, 0
        self._busy_until = now
        self._busy_seconds += seconds
        self._busy_bytes += count
        for other in links:
            if other.calls and other is not link and other.excused_bytes < _MAX_QUEUED_BYTES:
                other.excused_seconds += seconds
                other.excused_bytes += count

    def patience(self, link: Link, links: Sequence[Link], now: float) -> float:
        """How long a silence is put down to the link."""
        since = now - link.silence(now)
        delays = [
            max(other.delay, other.silence(now))
            for other in links
            if other is not link and not other.trouble and (other.calls or other.heard_at > since)
        ]
        # If all are silent, only a delay that some answer has shown counts.
        delay = min(min(delays, default=link.delay), max(each.delay for each in links))
        # TCP backs off, so a connection that was crowded out may rest as long again.
        crowding = 2 * link.excused_seconds
        work = max((call.extra_seconds for call in link.calls.values()), default=0.0)
        back_off = BACK_OFF_SECONDS if self._may_be_backing_off(link, links, since) else 0.0
        return PATIENCE_SECONDS + _DELAYS * delay + max(crowding, back_off) + work

    def _may_be_backing_off(self, link: Link, links: Sequence[Link], since: float) -> bool:
        """Not if all are silent, which biases no draw, nor if the shard is already known to be."""
        return (
            self.congestion.was_seen_around(since)
            and not link.is_reported
            and any(other.heard_at > since for other in links)
        )

    def is_slow(self, now: float) -> bool:
        return self._busy_seconds >= _SLOW_SECONDS and now <= self._busy_until + _REST_SECONDS

    def describe(self) -> str:
        megabits = 8e-6 * self._busy_bytes / self._busy_seconds
        return (
            f"the link is slow: it has carried {self._busy_bytes / 1e6:,.1f} MB"
            f" at {megabits:,.{1 if megabits < 10 else 0}f} Mbit/s"
        )
