"""How a round notices that the masses by which it was split are far off, so that it is redrawn.

Whether a round stands must not depend on how its rows were dealt, or the draws would be biased.
So only a shard that is sure to get rows may refuse. The others are watched from here, if there is
a reason to ask them anyway.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from replaymesh.protocol.messages import TableStatus
from replaymesh.protocol.outbox import WriteInFlight
from replaymesh.session.round import Round
from replaymesh.session.table_handle import TableHandle

FRESH_SECONDS = 0.1
_WATCHED_SHARE = 0.05
#: A split by old masses stands if no more than this share of its rows belongs to other shards.
_MISPLACED_SHARE = 0.01

_Statuses = dict[int, TableStatus]


def masses_in(statuses: _Statuses, shards: Iterable[int]) -> dict[int, float]:
    return {shard: statuses[shard].mass for shard in shards if shard in statuses}


class MassChecks:
    """All methods need the session's lock."""

    def __init__(self, table: TableHandle) -> None:
        #: Whether old masses would have served the last time that there were no fresh ones.
        self.may_be_old = True
        #: Of the last round. The next is not checked: its masses are fresh, and masses that change
        #: quickly would otherwise have every round refused.
        self.was_refused = False
        self._table = table

    def are_possible(self) -> bool:
        table = self._table
        # A draw that decays priorities cannot be undone.
        if self.was_refused or table.draws_distinct or table.settings.priority_decay != 1:
            return False
        # On a slow link, drawing again would cost more than masses that are one round old.
        return not table.session.is_link_slow()

    def plan(
        self,
        round: Round,
        statuses: _Statuses,
        size: int,
        follows: WriteInFlight | None,
        is_old: bool,
    ) -> dict[int, float]:
        """Returns the masses that shards check themselves."""
        table, checks = self._table, self.are_possible()
        total = sum([status.mass for status in statuses.values()])
        times, now = table.session.status_times[table.name], table.session.now()
        aging, changed = now - FRESH_SECONDS / 2, table.updates.shards()
        if follows:
            changed.append(follows.shard)
        if is_old:
            round.old_masses = masses_in(statuses, statuses)
        assumed = {}
        for shard, status in statuses.items():
            if status.mass and status.mass * size >= total:
                assumed[shard] = status.mass
            elif is_old or not status.mass or shard in changed or times[shard] < aging:
                round.watched[shard] = status.mass
        round.mass_slack = _WATCHED_SHARE * total if checks else math.inf
        return assumed if checks else {}

    def confirm(self, round: Round) -> bool:
        answered = {call.shard: call.status for call in round.calls if call.status}
        if round.old_masses and not self.compare(round.old_masses, answered):
            return False
        present = masses_in(answered, round.watched)
        return all(abs(mass - round.watched[s]) <= round.mass_slack for s, mass in present.items())

    def compare(self, masses: dict[int, float], statuses: _Statuses) -> bool:
        """Whether these masses split a batch about as the statuses would."""
        present = masses_in(statuses, masses)
        then, now = sum(masses.values()), sum(present.values())
        self.may_be_old = (
            len(present) == len(masses)
            and bool(then and now)
            and sum([abs(mass / then - present[s] / now) for s, mass in masses.items()]) / 2
            <= _MISPLACED_SHARE
        )
        return self.may_be_old
