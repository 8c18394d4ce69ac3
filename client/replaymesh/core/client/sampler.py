"""Draws batches from all shards as if they were one table.

A round asks each shard for its share of the rows, by the masses last heard. A row's probability is
that share times the item's part of its shard's mass as it was at the draw, so it is exact even if
the shares were old. If any shard refuses or fails, the whole round is undone and drawn again.
"""

from __future__ import annotations

import dataclasses
import random

import numpy as np

from replaymesh.core import _store
from replaymesh.core import messages as m
from replaymesh.core.batch import Batch
from replaymesh.core.client.calls import Call, Wait
from replaymesh.core.client.leases import Leases, Rows
from replaymesh.core.client.table_handle import TableHandle
from replaymesh.core.errors import InvalidInput
from replaymesh.core.layout import Projection
from replaymesh.core.settings import draws_distinct, is_ordered, ratio_tolerance

_FRESH_SECONDS = 0.1
#: A round is undone if a shard that was asked for nothing turns out to have this much of the mass.
_UNSEEN_SHARE = 0.05

Fields = tuple[str, ...] | None
_Statuses = dict[int, m.TableStatus]


@dataclasses.dataclass(slots=True, eq=False)
class Round:
    projection: Projection
    batches: int
    #: Those that were asked for rows come first.
    calls: list[Call]
    #: For each of those: its part of the total mass.
    shares: list[float]
    #: For each row: which of those it comes from. Empty if there is only one.
    owners: bytes
    #: By which the rows were split, or 0 if it is not to be checked.
    total_mass: float
    members: int
    #: Known once the shards have answered.
    table_size: int = 0


class Sampler:
    """All methods but `finish` need the session's lock."""

    def __init__(self, table: TableHandle, draws: random.Random) -> None:
        self.table = table
        self.draws = draws
        #: Rises when this client clears or deletes, which outdates what it has prefetched.
        self.generation = 0
        self._session = table.session
        self._leases = Leases(table)
        self._looks: dict[int, Call] = {}
        self._reply_bytes_per_row = 0
        self._checks_mass = True
        self._obstacle = ""

    def draw_one(
        self, size: int, fields: Fields, wait: Wait
    ) -> tuple[Projection, _store.Replies, int]:
        """Draw a batch in lock-step. Returns it undecoded, with the table's size."""
        while True:
            round = self.start(size, 1, fields, wait)
            if replies := self.conclude(round, size, wait):
                return round.projection, replies, round.table_size

    def finish(self, projection: Projection, job: _store.BatchJob, beta: float, size: int) -> Batch:
        return projection.finish(job, 0.0 if is_ordered(self.table.settings) else beta, size)

    # --- Starting a round ---

    def start(self, size: int, batches: int, fields: Fields, wait: Wait) -> Round:
        """Wait until the table can give a batch, and ask for it."""
        settings = self.table.settings
        if size > settings.capacity and draws_distinct(settings):
            raise InvalidInput(
                f"table {settings.name!r} gives distinct items,"
                f" so a batch of {size} is more than its capacity of {settings.capacity}"
            )
        if round := self.try_start(size, batches, fields, wait):
            return round
        # What stands in the way may be old news. However short the timeout, ask once.
        self._look(self._session.reachable, wait)
        while (round := self.try_start(size, batches, fields, wait)) is None:
            self._await_change(size, wait)
        return round

    def try_start(self, size: int, batches: int, fields: Fields, wait: Wait) -> Round | None:
        statuses = self._fresh_statuses(wait)
        layout = self.table.layout
        for status in statuses.values():
            if status.schema and (layout is None or layout.fingerprint != status.schema):
                layout = self.table.find_layout(wait)
                statuses = self._fresh_statuses(wait)
                break
        projection = None if layout is None else layout.project(fields)
        if projection and self._leases.spare:
            size -= min(size, self._leases.spare_rows(projection))
        self._obstacle = self._find_obstacle(statuses, size)
        if self._obstacle or projection is None:
            return None
        return self._ask(statuses, projection, size, batches)

    def _fresh_statuses(self, wait: Wait) -> _Statuses:
        session, name = self._session, self.table.name
        while True:
            known, times = session.statuses[name], session.status_times[name]
            # A lone shard gets all the rows whatever its mass, and refuses them if it must.
            if len(session.config.endpoints) == 1 and known and session.reachable:
                return known
            fresh_since = session.now() - _FRESH_SECONDS
            stale = [s for s in session.reachable if times.get(s, fresh_since) <= fresh_since]
            if stale:
                self._look(stale, wait)
            known = session.statuses[name]
            # A change of the membership meanwhile leaves some unknown.
            if all(shard in known for shard in session.reachable):
                return {shard: known[shard] for shard in session.reachable}
            session.time_left(wait, grace=1.0)

    def _look(self, shards: list[int], wait: Wait) -> None:
        self.table.send_updates()
        calls = [self._session.post(shard, m.Look(self.table.name)) for shard in shards]
        self._session.settle(calls, wait)
        for call in calls:
            call.succeeded()

    def _proven_size(self) -> int:
        known = self._session.statuses[self.table.name].values()
        return max(sum([s.peak_size for s in known]), *[s.proven_size for s in known], 0)

    def _find_obstacle(self, statuses: _Statuses, size: int) -> str:
        settings = self.table.settings
        if not statuses:
            return "shards"
        if self._proven_size() < settings.min_size:
            return "min_size"
        candidates = sum([status.candidates for status in statuses.values()])
        if candidates < (size if draws_distinct(settings) else 1):
            return "items"
        if settings.samples_per_insert is not None and size and self._creditor(statuses) is None:
            return "ratio"
        return ""

    def _creditor(self, statuses: _Statuses) -> int | None:
        """The shard whose replay debt a batch pays off: the one that has most."""
        lowest = -ratio_tolerance(self.table.settings) / self._session.config.shards
        willing = [
            (status.balance, shard)
            for shard, status in statuses.items()
            if status.schema and (status.balance >= lowest or status.blocks_writers)
        ]
        return max(willing)[1] if willing else None

    def _ask(self, statuses: _Statuses, projection: Projection, size: int, batches: int) -> Round:
        session, table, settings = self._session, self.table, self.table.settings
        givers = [shard for shard, status in statuses.items() if status.candidates]
        masses = [statuses[shard].mass for shard in givers]
        total = sum(masses)
        seed = self.draws.getrandbits(62)
        is_distinct = draws_distinct(settings)
        if len(givers) <= 1:
            owners, counts = b"", [size * batches] * len(givers)
        else:
            owners, counts = _store.deal_rows(masses, size, batches, seed)
            if is_distinct:
                owners, counts = _within(counts, [statuses[s].candidates for s in givers], seed)
        rows = {shard: count for shard, count in zip(givers, counts, strict=True) if count}
        shares = [mass / total for mass, count in zip(masses, counts, strict=True) if count]
        if owners and len(rows) < len(givers):
            places = np.cumsum(np.array(counts) > 0) - 1
            owners = owners.translate(places.astype(np.uint8).tobytes().ljust(256))

        creditor = None
        if settings.samples_per_insert is not None and size:
            creditor = self._creditor(statuses)
        if len(rows) < len(statuses):
            times, aging = session.status_times[table.name], session.now() - _FRESH_SECONDS / 2
            waiting = table.updates.shards()
            for shard, status in statuses.items():
                if shard == creditor or shard in waiting or not status.mass or times[shard] < aging:
                    rows.setdefault(shard, 0)

        checks_mass = self._checks_mass and len(statuses) > 1 and not is_distinct
        proven, lease = self._proven_size(), table.new_key() if settings.max_times_sampled else 0
        calls, members = [], len(session.config.endpoints)
        for shard, count in rows.items():
            status = statuses[shard]
            charge = size * batches if shard == creditor else 0
            status.balance -= charge
            draw = m.Draw(
                *(
                    table.name,
                    projection.fingerprint,
                    count,
                    seed_for(shard, seed),
                    projection.columns,
                ),
                *(status.mass if checks_mass else 0.0, charge, proven, status.clears),
                lease and lease + shard,
            )
            updates = table.updates.take(shard)
            calls.append(session.post(shard, draw, updates, count * self._reply_bytes_per_row))
            if updates:
                table.update_calls[shard] = calls[-1]
        checked_mass = total if checks_mass else 0.0
        return Round(projection, batches, calls, shares, owners, checked_mass, members)

    # --- Ending a round ---

    def conclude(self, round: Round, size: int, wait: Wait) -> _store.Replies | None:
        """Wait for the round's answers. None means that it was undone, and must be repeated."""
        try:
            self._session.settle(round.calls, wait)
            rows = self._rows_of(round)
        except BaseException:
            self.undo(round)
            raise
        # Masses that swing wildly would have every round refused. The next one's are fresh anyway.
        self._checks_mass = rows is not None
        if rows is None:
            self.undo(round)
            self._session.time_left(wait, grace=1.0)
            return None
        known = self._session.statuses[self.table.name]
        round.table_size = sum([known[s].size for s in self._session.reachable if s in known])
        if self.table.settings.max_times_sampled:
            return self._leases.commit(rows, round.projection, size, self.draws)
        excerpts, scales = [each.excerpt for each in rows], [each.scale for each in rows]
        return _store.Replies(round.projection.store, excerpts, scales, round.owners)

    def _rows_of(self, round: Round) -> list[Rows] | None:
        if round.members != len(self._session.config.endpoints):
            return None
        rows = []
        for place, call in enumerate(round.calls):
            draw: m.Draw = call.request  # type: ignore[assignment]
            status = call.status
            is_granted = call.succeeded() and type(call.answer) in (m.Drawn, m.Done)
            if not is_granted or status is None:
                if draw.count or draw.charge:
                    return None
            elif draw.count:
                scale = round.shares[place] / call.answer.mass
                rows.append(Rows(call.shard, draw.lease, call.payload, draw.count, scale))
                self._reply_bytes_per_row = len(call.payload) // draw.count
            elif (
                round.total_mass
                and status.mass - draw.assumed_mass > _UNSEEN_SHARE * round.total_mass
            ):
                return None
        return rows

    def undo(self, round: Round, batches_used: int = 0) -> None:
        """Give back what the round took, now or when its answers come."""
        unused = round.batches - batches_used
        unused_owners = round.owners[len(round.owners) // round.batches * batches_used :]

        def refund(call: Call) -> None:
            draw: m.Draw = call.request  # type: ignore[assignment]
            if type(call.answer) is m.Drawn:
                count = unused_owners.count(round.calls.index(call))
                if not round.owners:
                    count = draw.count // round.batches * unused
                charge = draw.charge // round.batches * unused
                self._session.post(call.shard, m.Refund(draw.table, count, charge, draw.lease))

        for call in round.calls:
            if call.answer is None:
                call.then = refund
            else:
                refund(call)
        self._session.schedule(_Unanswered(round.calls))

    # --- Waiting ---

    def _await_change(self, size: int, wait: Wait) -> None:
        session, name = self._session, self.table.name
        self.table.send_updates()
        lacks_items = self._obstacle != "ratio"
        asked = []
        for shard in session.reachable:
            look = self._looks.get(shard)
            status = session.statuses[name].get(shard)
            request = m.Look(name, status.changes if status else None, lacks_items)
            if look is None or look.answer is not None or look.request != request:
                look = self._looks[shard] = session.post(shard, request)
            asked.append(look)
        members, spare = session.reachable, len(self._leases.spare)

        def has_news() -> bool:
            if session.reachable is not members or len(self._leases.spare) != spare:
                return True
            return any(look.succeeded() for look in asked)

        wait.why = lambda: self._explain(size)
        session.time_left(wait)
        session.wait(has_news, wait)

    def _explain(self, size: int) -> str:
        session, settings = self._session, self.table.settings
        known = session.statuses[settings.name]
        statuses = [known[shard] for shard in session.reachable if shard in known]
        if not statuses:
            return session.describe_trouble()
        held, candidates = sum(s.size for s in statuses), sum(s.candidates for s in statuses)
        table = f"table {settings.name!r}"
        if self._obstacle == "ratio":
            why = (
                f"samplers of {table} are ahead of the writers by more than the tolerance of"
                f" {ratio_tolerance(settings):g} that samplesPerInsert allows"
            )
        elif self._obstacle == "min_size" and settings.min_size > 1:
            why = f"{table} holds {held} of the {settings.min_size} items that minSize asks for"
        elif not self._obstacle:
            why = f"the shards have not answered a draw from {table}"
        elif not held:
            why = f"{table} is empty"
        elif not candidates and not settings.max_times_sampled:
            why = f"all {held} items of {table} have priority 0 or have decayed, so their mass is 0"
        else:
            why = f"{table} can give {candidates} of the {size} distinct items asked for"
            if candidates < held:
                why += f" ({held - candidates} more have mass 0 or are leased to a sampler)"
        if not held and settings.item == "episode":
            why += "; an item is an episode that has ended (terminated, truncated or done)"
        elif not held and (span := settings.length or settings.n_step or 1) > 1:
            why += f"; an item needs {span} steps"
            why += ", or its episode's end" if settings.boundary == "pad" else ""
        if dropped := sum(status.evicted_for_lag for status in statuses):
            why += (
                f"; maxPolicyLag has dropped {dropped} items whose policy_version was too far from"
                f" the version of topic {settings.policy_topic!r}"
            )
        if len(session.reachable) < len(session.config.endpoints):
            why += f"; {session.describe_trouble()}"
        return why


@dataclasses.dataclass(eq=False)
class _Unanswered:
    """Keeps the session going until these calls have ended, so that their refunds are sent."""

    calls: list[Call]

    def advance(self) -> bool:
        return any(call.answer is None for call in self.calls)


def seed_for(shard: int, round_seed: int) -> int:
    """Differs from every other shard's, and from the seed by which the rows were dealt."""
    return round_seed + shard + 1


def _within(counts: list[int], limits: list[int], seed: int) -> tuple[bytes, list[int]]:
    """Move the rows that a shard cannot give to those that can."""
    random = np.random.default_rng(seed)
    capped = np.minimum(counts, limits)
    if excess := sum(counts) - int(capped.sum()):
        capped += random.multivariate_hypergeometric(np.minimum(limits - capped, 2**21), excess)
    owners = np.repeat(np.arange(len(counts), dtype=np.uint8), capped)
    return random.permutation(owners).tobytes(), capped.tolist()
