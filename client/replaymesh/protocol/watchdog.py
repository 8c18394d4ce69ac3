"""Looks for silent shards, and has them skipped and probed. `liveness` has the rules."""

from __future__ import annotations

from typing import TYPE_CHECKING

from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Call
from replaymesh.protocol.liveness import PATIENCE_SECONDS, Link

if TYPE_CHECKING:
    from replaymesh.protocol.connections import Connections

CHECK_SECONDS = 0.05
#: And ten times a shard's own work on a large message, before its calls count as lost.
_GIVE_UP_SECONDS = 5.0
_PROBE_SECONDS = 0.25
_NEWS_SECONDS = 1.0
#: No request waits this long on a shard, so the silence is the shard's or the link's.
_SUSPICION_SECONDS = m.PARK_SECONDS + 0.1
#: A witness that is silent this long does not show that the link works.
_WITNESS_SECONDS = 0.3
_PASSED_OVER_SECONDS = 2.0


class Watchdog:
    """It keeps no reference to its connections, so that they are freed without a collection."""

    def __init__(self, now: float) -> None:
        self.checked_at = now
        self._ping: Call | None = None

    def has_been_away(self, now: float) -> bool:
        return now - self.checked_at > PATIENCE_SECONDS / 2

    def check(self, connections: Connections, now: float) -> None:
        # After a pause of this process, answers may still be on their way up from the kernel.
        may_judge = connections.channel.can_fail and not self.has_been_away(now)
        checked_at, self.checked_at = self.checked_at, now
        if connections.channel.has_new_route():
            connections.route()
        connections.liveness.note_neighbours(connections.links, now)
        for shard, link in enumerate(connections.links):
            if link.calls or link.heard_at > checked_at:
                self._read_counters(connections, shard, link)
        connections.liveness.congestion.end_reading(now)
        for shard, link in enumerate(connections.links):
            if link.inquiry is not None and link.inquiry.answer is not None:
                link.inquiry = None
                if link.trouble and not link.is_reported:
                    connections.set_trouble(shard, link.trouble)
            if link.calls and may_judge:
                self._judge(connections, shard, link, now)
            if link.trouble and not link.calls and now >= link.probe_at:
                # Anew, the name may lead to another address, and the contact to another relay.
                if now >= link.reconnect_at and (link.is_silent or connections.channel.is_relayed):
                    connections.disconnect(shard, link.trouble)
                link.probe_at = now + _PROBE_SECONDS
                connections.post(shard, m.Hello())
        if len(connections.reachable) < len(connections.links):
            self._ask_about_members(connections, now)

    def _read_counters(self, connections: Connections, shard: int, link: Link) -> None:
        earlier, later = link.counters, connections.channel.counters(shard)
        count = later.received_bytes - earlier.received_bytes
        # What a silent connection sends again says nothing of the link: its shard may be cut off.
        if not count and later.out_of_order == earlier.out_of_order:
            return
        link.counters = later
        if later.received_bytes and not link.trouble:
            connections.liveness.congestion.add(earlier, later)
        if later.received_bytes and link.calls:
            connections.note_progress(shard, count)

    def _judge(self, connections: Connections, shard: int, link: Link, now: float) -> None:
        if _was_passed_over(link, now):
            return connections.lose(shard, "does not answer")
        if (silence := link.silence(now)) < _SUSPICION_SECONDS:
            return None
        excess = silence - connections.liveness.patience(link, connections.links, now)
        calls = link.calls.values()
        if not (is_connected := next(iter(calls)).was_sent):
            connections.channel.reconsider()
        if excess < 0:
            if not link.trouble:
                self._ask_witnesses(connections, shard, now)
        elif not is_connected:
            if trouble := connections.obstacle(shard):
                connections.note_obstacle(shard, trouble)
            # The connection stays, since its handshake may only be slow.
            connections.set_trouble(shard, trouble or "cannot be reached")
            connections.end_calls(link, trouble or "cannot be reached")
        elif excess > _GIVE_UP_SECONDS + 10 * max(call.extra_seconds for call in calls):
            # Behind one address, the others' connections are likely to end at the same relay.
            for each in connections.all_silent() if connections.channel.is_relayed else ():
                connections.lose(each, "does not answer")
            connections.lose(shard, "does not answer")
        elif not all(call.is_overdue for call in calls):
            self._skip_for_silence(connections, shard, now)
        return None

    def _ask_witnesses(self, connections: Connections, suspect: int, now: float) -> None:
        """How soon another shard answers tells whether the link is to blame."""
        others = [shard for shard in connections.reachable if shard != suspect]
        if (ping := self._ping) and ping.answer is None and not ping.is_overdue:
            # The first witness may have failed together with the suspect.
            for shard in others if now > ping.posted_at + 2 * CHECK_SECONDS else ():
                if all(
                    m.may_wait(call.request) for call in connections.links[shard].calls.values()
                ):
                    connections.post(shard, m.PING)
        elif others:
            self._ping = connections.post(
                max(others, key=lambda s: connections.links[s].heard_at), m.PING
            )

    def _ask_about_members(self, connections: Connections, now: float) -> None:
        """A silent shard may have been removed, which only another one can tell."""
        links = [connections.links[shard] for shard in connections.reachable]
        if links and all(not link.calls and link.heard_at < now - _NEWS_SECONDS for link in links):
            connections.post(connections.reachable[0], m.Hello())

    def _skip_for_silence(self, connections: Connections, shard: int, now: float) -> None:
        """If the others are silent too, they go with it: then calls wait, and no draw is biased.

        That may only be a queue on the way, so it is not reported until the calls are given up.
        """
        others = [each for each in connections.reachable if each != shard]
        is_all = all(connections.links[each].silence(now) >= _WITNESS_SECONDS for each in others)
        for each in [shard, *others] if is_all else [shard]:
            connections.skip(each, connections.links[each].trouble or "does not answer", not is_all)


def _was_passed_over(link: Link, now: float) -> bool:
    """Whether the oldest call was lost on the way.

    A shard reads calls in order, and answers each within PARK_SECONDS. So once it has answered a
    later call it has read this one, and must answer it before any that is posted long after.
    """
    oldest = next(iter(link.calls.values()))
    if oldest.passed_at is None:
        if link.answered_number > oldest.number:
            oldest.passed_at = now
        return False
    return link.answered_posted_at > oldest.passed_at + _PASSED_OVER_SECONDS
