"""Draws batches from all shards as if they were one table.

A round asks each shard for its share of the rows, by the masses last heard. A row's probability is
that share times the item's part of its shard's mass as it was at the draw, so it is exact even if
the shares were old. If any shard refuses or fails, or the masses prove to be far off, the whole
round is undone and drawn again.
"""

from __future__ import annotations

import operator
import random
from collections.abc import Callable

from replaymesh.model import _store
from replaymesh.model.batch import Batch
from replaymesh.model.errors import InvalidInput
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Wait
from replaymesh.protocol.outbox import WriteInFlight
from replaymesh.protocol.reasons import Reason
from replaymesh.session import arrival_order
from replaymesh.session.arrival_order import Arrivals
from replaymesh.session.charges import Charges
from replaymesh.session.dealing import deal, deal_by_age, seed_for
from replaymesh.session.explanations import Obstacle, check_batch_fits, explain_wait
from replaymesh.session.leases import Leases, Rows, Taken
from replaymesh.session.mass_checks import FRESH_SECONDS, MassChecks, masses_in
from replaymesh.session.parts import Parts, rows_in, spread_over_parts
from replaymesh.session.round import Drawn as Drawn
from replaymesh.session.round import Round
from replaymesh.session.session import EXCHANGE_GRACE_SECONDS
from replaymesh.session.status_notices import proven_size
from replaymesh.session.status_watch import StatusWatch
from replaymesh.session.table_handle import TableHandle

#: On a slow link, a new status would come only after the batches that are on their way.
_OLD_SECONDS = 30.0
#: A batch is split before its learner's last write is stored, if that is this small for its shard.
_FOLLOWED_SHARE = 0.01
_CANDIDATES, _EXCERPT, _SCALE = map(operator.attrgetter, ("candidates", "excerpt", "scale"))

Fields = tuple[str, ...] | None
#: What a shard in this process offers: see `LocalChannel.draw_in_place`.
DrawInPlace = Callable[
    [m.Draw, _store.UpdateQueue, _store.Projection], tuple[_store.BatchJob, int] | None
]
_Statuses = dict[int, m.TableStatus]


class Sampler:
    """All methods but `finish` and `put_back` need the session's lock."""

    def __init__(
        self, table: TableHandle, draws: random.Random, in_place: DrawInPlace | None = None
    ) -> None:
        self.table = table
        self.draws = draws
        #: Rises when this client clears or deletes, which outdates what it has prefetched.
        self.generation = 0
        self._session = table.session
        self._in_place = in_place
        #: A draw that is refused in place, behind a write or by a busy shard leaves its seed to the
        #: next, so that waiting changes no batch.
        self._unused_seed = 0
        self.leases = Leases(table)
        self._watch = StatusWatch(table)
        self._reply_bytes_per_row = 0
        #: Whether the last round came in parts.
        self.draws_in_parts = False
        self._masses = MassChecks(table)
        #: Whether the statuses for the next round were taken without asking, though they were old.
        self._has_old_statuses = False
        self._charges = Charges(table)

    def draw_in_place(self, size: int, fields: Fields) -> Drawn | None:
        """Have a shard in this process draw, with no round and no encoding. None if it cannot."""
        table, known = self.table, self._session.statuses[self.table.name]
        settings, layout = table.settings, table.layout
        # A lease needs its Commit.
        if not (self._in_place and layout and known) or settings.max_times_sampled:
            return None
        projection, seed = layout.project(fields), self._unused_seed or self.draws.getrandbits(62)
        charge, clears = size if settings.samples_per_insert else 0, known[0].clears
        # By position, which is faster.
        draw = m.Draw(
            table.name, layout.fingerprint, size, seed_for(0, seed), b"", 0.0, charge, 0, clears, 0
        )
        drawn = self._in_place(draw, table.updates, projection.store)
        self._unused_seed = 0 if drawn else seed
        return drawn and (projection, drawn[0], drawn[1], None, ())

    def draw_one(self, size: int, fields: Fields, wait: Wait, is_for_user: bool = False) -> Drawn:
        """Draw a batch in lock-step."""
        if self._in_place and (drawn := self.draw_in_place(size, fields)):
            return drawn
        if self._in_place and self._unused_seed:
            self._ask_statuses([0], wait)  # a draw in place was refused, and it brings no status
        while True:
            round = self.start(size, 1, fields, wait, is_for_user)
            if replies := self.conclude(round, size, wait):
                return round.drawn(replies.next_batch(size))
            if any(call.answer == m.Refused(Reason.BUSY) for call in round.calls):
                self._unused_seed = round.seed

    def draw_after(
        self, write: WriteInFlight, size: int, fields: Fields, wait: Wait
    ) -> Drawn | None:
        """`draw_one`, behind a write that is still on its way. None if it must wait for that."""
        session = self._session
        status = session.statuses[self.table.name].get(write.shard)
        if status is None or not session.revision(write.shard):
            return None
        if len(session.config.endpoints) > 1 and not (
            write.items <= status.candidates * _FOLLOWED_SHARE and self._masses.are_possible()
        ):
            return None
        round = self.try_start(size, 1, fields, wait, follows=write)
        if type(round) is not Round:
            return None
        if replies := self.conclude(round, size, wait):
            return round.drawn(replies.next_batch(size))
        self._unused_seed = round.seed
        return None

    def reseed(self) -> None:
        self.draws, self._unused_seed = random.Random(), 0

    def finish(self, drawn: Drawn, beta: float) -> Batch:
        projection, job, size, _, missing_shards = drawn
        batch = projection.finish(job, 0.0 if self.table.is_ordered else beta, size)
        if missing_shards:
            batch.missing_shards = missing_shards
        if batch.lengths is not None:
            self.table.step_counts.note(batch)
        return batch

    def put_back(self, taken: Taken | Round | None) -> None:
        """For a batch that an exception has kept from the learner."""
        if taken is not None:
            with self._session.lock:
                if isinstance(taken, Round):
                    taken.undo(self._session)
                else:
                    self.leases.put_back(taken)

    # --- Starting a round ---

    def start(
        self, size: int, batches: int, fields: Fields, wait: Wait, is_for_user: bool = False
    ) -> Round:
        """Wait until the table can give a batch, and ask for it."""
        settings = self.table.settings
        if size > settings.capacity and self.table.draws_distinct:
            raise InvalidInput(
                f"table {settings.name!r} gives distinct items,"
                f" so a batch of {size} is more than its capacity of {settings.capacity}"
            )
        asked = (size, batches, fields, wait, False, is_for_user)
        if isinstance(round := self.try_start(*asked), Round):
            return round
        # The statuses may be out of date, so ask once however short the timeout is.
        self._ask_statuses(self._session.reachable, wait)
        while isinstance(round := self.try_start(*asked), Obstacle):
            self._await_change(round, size, wait)
        return round

    def try_start(
        self,
        size: int,
        batches: int,
        fields: Fields,
        wait: Wait,
        is_ahead: bool = False,
        is_for_user: bool = False,
        follows: WriteInFlight | None = None,
    ) -> Round | Obstacle:
        """`is_ahead` says that a batch is ready, and should not be kept waiting for this."""
        arrivals: Arrivals = {}
        if self.table.settings.sampler == "fifo" and len(self._session.config.endpoints) > 1:
            self.table.send_updates()
            arrivals = arrival_order.ask_arrivals(self.table, size, None, wait)
        statuses = self._fresh_statuses(wait, is_ahead)
        layout = self.table.layout
        for status in statuses.values():
            if status.schema and (layout is None or layout.fingerprint != status.schema):
                layout = self.table.find_layout(wait)
                statuses = self._fresh_statuses(wait)
                break
        projection = None if layout is None else layout.project(fields)
        if projection and self.leases.spare and not is_for_user:
            size -= min(size, self.leases.spare_rows(projection))
        proven = proven_size(self._session.statuses[self.table.name].values())
        obstacle = self._find_obstacle(statuses, proven, size)
        if obstacle or projection is None:
            return obstacle or Obstacle.TOO_FEW_ITEMS
        if arrivals:
            arrivals = _oldest_offered(arrivals, statuses, size)
        if follows and follows.shard not in statuses:
            return Obstacle.NO_SHARD
        round = Round(projection, batches, [], [], b"", {}, len(self._session.config.endpoints))
        round.arrivals, round.is_for_user = arrivals, is_for_user
        # A shard keeps the size that it is told, and an old one may be from before a `clear`.
        self._ask(round, statuses, 0 if self._has_old_statuses else proven, size, follows)
        return round

    def _fresh_statuses(self, wait: Wait, is_ahead: bool = False) -> _Statuses:
        session, name = self._session, self.table.name
        while True:
            self._has_old_statuses = False
            known, times = session.statuses[name], session.status_times[name]
            # With one shard there is no split to make, and the shard checks the table's rules.
            if len(session.config.endpoints) == 1 and known and session.reachable:
                return known
            takes_old = is_ahead and session.is_far()
            fresh_since = session.now() - (_OLD_SECONDS if takes_old else FRESH_SECONDS)
            stale = [s for s in session.reachable if times.get(s, fresh_since) <= fresh_since]
            if self._masses.may_be_old and stale and self._masses.are_possible():
                self._has_old_statuses = any(shard in known for shard in stale)
                stale = [shard for shard in stale if shard not in known]
            if stale:
                masses = masses_in(known, session.reachable)
                self._ask_statuses(stale, wait)
                if len(masses) == len(session.reachable):
                    self._masses.compare(masses, session.statuses[name])
            known = session.statuses[name]
            # A new config clears the statuses, so some may have to be asked for again.
            if all(shard in known for shard in session.reachable):
                return {shard: known[shard] for shard in session.reachable}
            session.time_left(wait, grace=1.0)

    def _ask_statuses(self, shards: list[int], wait: Wait) -> None:
        self.table.send_updates()
        calls = [self._session.post(shard, m.GetStatus(self.table.name)) for shard in shards]
        self._session.await_answers(calls, wait)
        for call in calls:
            call.succeeded()

    def _find_obstacle(self, statuses: _Statuses, proven: int, size: int) -> Obstacle | None:
        settings = self.table.settings
        if not statuses:
            return Obstacle.NO_SHARD
        if proven < settings.min_size:
            return Obstacle.MIN_SIZE
        if sum(map(_CANDIDATES, statuses.values())) < (size if self.table.draws_distinct else 1):
            return Obstacle.TOO_FEW_ITEMS
        if settings.samples_per_insert and size and self._charges.creditor(statuses) is None:
            return Obstacle.RATIO
        return None

    def _ask(
        self,
        round: Round,
        statuses: _Statuses,
        proven: int,
        size: int,
        follows: WriteInFlight | None,
    ) -> None:
        session, table, settings = self._session, self.table, self.table.settings
        projection, batches = round.projection, round.batches
        seed = round.seed = self._unused_seed or self.draws.getrandbits(62)
        self._unused_seed = 0
        if round.arrivals:
            rows, round.shares, round.owners = deal_by_age(statuses, round.arrivals)
        else:
            rows, round.shares, round.owners = deal(
                statuses, size, batches, seed, table.draws_distinct
            )
        for shard, status in statuses.items():
            round.sizes[shard] = status.size
        if len(statuses) < round.members or settings.max_times_sampled or settings.spill:
            offering = {shard for shard, status in statuses.items() if not status.storage_problem}
            round.missing_shards = tuple(s for s in range(round.members) if s not in offering)
        creditor = (
            self._charges.creditor(statuses) if settings.samples_per_insert and size else None
        )
        if creditor is not None:
            rows.setdefault(creditor, 0)
            self._charges.note(creditor, statuses[creditor], size * batches)
        assumed_masses = {}
        if len(statuses) > 1:
            is_old = self._has_old_statuses
            assumed_masses = self._masses.plan(round, statuses, size, follows, is_old)
        for shard in round.watched:
            rows.setdefault(shard, 0)
        if follows:
            rows.setdefault(follows.shard, 0)

        lease = table.new_key() if settings.max_times_sampled else 0
        whole_bytes = self.leases.whole_bytes(projection) if lease and not round.is_for_user else 0
        for shard, count in rows.items():
            status = statuses[shard]
            charge = size * batches if shard == creditor else 0
            draw = m.Draw(
                table.name, projection.fingerprint, count, seed_for(shard, seed),
                projection.columns, assumed_masses.get(shard, 0.0), charge, proven, status.clears,
                lease and lease + shard, whole_bytes, narrows=True, in_parts=True,
            )  # fmt: skip
            if follows and follows.shard == shard:
                draw.follows = (follows.lane, follows.number, follows.items)
            updates = table.updates.take(shard)
            call = session.post(shard, draw, updates, count * self._reply_bytes_per_row)
            round.calls.append(call)
            if updates:
                table.note_carrier(call, updates)
        if lease:
            self.leases.keep_alive(round.calls)
        elif self.draws_in_parts and not self.table.draws_distinct:
            self._ask_for_parts(round)

    def _ask_for_parts(self, round: Round) -> Parts:
        """Have the rest of the rows asked for as answers come, by whichever thread sees them."""
        if round.parts is None:
            settings = self.table.settings
            is_in_order = self.table.draws_distinct or settings.priority_decay != 1
            early = None
            if round.batches == 1 and not settings.max_times_sampled:
                counts = [c.request.count for c in round.calls if isinstance(c.request, m.Draw)]
                early = _store.EarlyArrays(round.projection.store, sum(counts))
            parts = round.parts = Parts(self.table, round.calls, is_in_order, round.owners, early)
            self._session.schedule(parts)
            if settings.max_times_sampled:
                self.leases.keep_alive(parts.calls, parts.advance)
        return round.parts

    # --- Ending a round ---

    def conclude(self, round: Round, size: int, wait: Wait) -> _store.Replies | None:
        """Wait for the round's answers. None means that it was undone, and must be repeated."""
        try:
            self._session.await_answers(round.calls, wait)
            self.draws_in_parts = round.is_cut()
            if self.draws_in_parts or round.parts:
                parts = self._ask_for_parts(round)
                self._session.wait(lambda: not parts.advance(), wait, EXCHANGE_GRACE_SECONDS)
            # A warning may be raised, and a draw that decays priorities cannot be undone.
            if (
                self._session.notices.pending
                and wait.warns
                and self.table.settings.priority_decay == 1
            ):
                self._session.issue_warnings()
            rows = self._rows_of(round)
        except BaseException:
            round.undo(self._session)
            raise
        self._masses.was_refused = rows is None
        if rows is None:
            round.undo(self._session)
            self._session.time_left(wait, grace=1.0)
            return None
        round.table_size = sum(round.sizes.values())
        if round.is_for_user or not self.table.settings.max_times_sampled:
            excerpts, scales = list(map(_EXCERPT, rows)), list(map(_SCALE, rows))
            wanted = round.projection.store
            if round.parts is None:
                return _store.Replies(wanted, excerpts, scales, round.owners)
            owners = spread_over_parts(round.owners, [each.count for each in rows])
            return _store.Replies(wanted, excerpts, scales, owners, True, round.parts.early)
        round.taken = self.leases.commit(rows, round.projection, size, self.draws)
        if round.taken is None:
            round.refund_charge(self._session, size - self.leases.spare_rows(round.projection))
            return None
        return round.taken.replies

    def _rows_of(self, round: Round) -> list[Rows] | None:
        if round.members != len(self._session.config.endpoints):
            return None
        masses_hold = not (round.watched or round.old_masses) or self._masses.confirm(round)
        rows = []
        for place, call in enumerate(round.calls):
            draw: m.Draw = call.request  # type: ignore[assignment]
            status = call.status
            is_served = type(call.answer) is m.Drawn or (
                call.succeeded() and type(call.answer) is not m.Refused
            )
            if not is_served or status is None:
                if draw.count or draw.charge or draw.follows:
                    return None
                continue
            round.sizes[call.shard] = status.size
            if not draw.count:
                continue
            ages = round.arrivals.get(call.shard)
            for part in round.parts.calls_of(place) if round.parts else (call,):
                if (part is call or part.succeeded()) and (count := rows_in(part)):
                    excerpt, answer = part.reply_payload, part.answer
                    lease: int = part.request.lease  # type: ignore[union-attr]
                    scale = round.shares[place] / answer.mass
                    rows.append(Rows(call.shard, lease, excerpt, count, scale, answer.sidecar))
                    if ages is not None:
                        rows[-1].arrivals, ages = ages[:count], ages[count:]
                    self._reply_bytes_per_row = (
                        round.parts.bytes_per_row(place) if round.parts else len(excerpt) // count
                    )
        return rows if masses_hold and not (round.parts and round.parts.has_failed) else None

    # --- Waiting ---

    def _await_change(self, obstacle: Obstacle, size: int, wait: Wait) -> None:
        session, spare = self._session, len(self.leases.spare)
        self.table.send_updates()
        has_news = self._watch.begin(lacks_items=obstacle is not Obstacle.RATIO)
        if obstacle is Obstacle.TOO_FEW_ITEMS:
            check_batch_fits(self.table, size)
        if wait.warns:
            session.issue_warnings()
        wait.why = lambda: explain_wait(self.table, obstacle, size)
        session.time_left(wait)
        session.wait(lambda: len(self.leases.spare) != spare or has_news(), wait)


def _oldest_offered(arrivals: Arrivals, statuses: _Statuses, size: int) -> Arrivals:
    """None, unless every shard that has items has told of enough of them."""
    offered = {shard: min(size, status.candidates) for shard, status in statuses.items()}
    if any(len(arrivals.get(shard, ())) < count for shard, count in offered.items()):
        return {}
    return arrival_order.oldest({s: arrivals[s][:n] for s, n in offered.items() if n}, size)
