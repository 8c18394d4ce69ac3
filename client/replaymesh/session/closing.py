"""The end of a session: deliver what it holds, and say exactly what could not be delivered."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable

from replaymesh.model import _store
from replaymesh.model.errors import Error, Timeout
from replaymesh.protocol.calls import Wait
from replaymesh.session.leases import Leases
from replaymesh.session.notices import warn
from replaymesh.session.session import Session
from replaymesh.session.table_handle import TableHandle
from replaymesh.session.writer import Delivery

#: For calls that carry no data of the user's, such as refunds.
_COURTESY_SECONDS = 0.5


@dataclasses.dataclass(frozen=True)
class Loss:
    message: str
    #: The error to raise, or None if no written items were dropped.
    kind: type[Error] | None


class Ending:
    """All methods need the session's lock."""

    def __init__(self, session: Session) -> None:
        self._session = session
        # By task and not by writer: a writer that was dropped may still have items on their way.
        tasks = session.tasks()
        self._deliveries = [task for task in tasks if isinstance(task, Delivery)]
        self._tables = [task for task in tasks if isinstance(task, TableHandle)]
        self._leases = [task for task in tasks if isinstance(task, Leases)]
        for table in self._tables:
            table.begin_counting_drops()
        for leases in self._leases:
            leases.begin_ending()

    def deliver(self, wait: Wait) -> None:
        """Wait for all items and priority updates. `conclude` then says how that went."""
        try:
            self._deliver(wait)
        except SystemExit:
            # From a signal handler. An exit delivers what is held, so this wait goes on.
            self._deliver(wait)
            raise

    def _deliver(self, wait: Wait) -> None:
        session = self._session
        for table in self._tables:
            table.send_updates()
        for delivery in self._deliveries:
            delivery.resume()
        with contextlib.suppress(Timeout):
            for delivery in self._deliveries:
                session.wait(delivery.has_ended, wait)
            for leases in self._leases:
                session.wait(leases.has_ended, wait)
            for table in self._tables:
                session.wait(table.has_ended, wait)
            brief = Wait(min(wait.deadline, session.now() + _COURTESY_SECONDS), math.inf, wait.why)
            session.wait(lambda: not session.has_work() and not session.has_calls(), brief)

    def conclude(self) -> Loss | None:
        """What is lost if the session ends now."""
        tasks = self._session.tasks()
        outboxes = [task.outbox for task in tasks if isinstance(task, Delivery)]
        stuck = [outbox for outbox in outboxes if outbox.held_items()]
        counts = {
            "item": sum(outbox.held_items() for outbox in stuck),
            "priority update": sum(table.end_counting_drops() for table in self._tables),
        }
        what = " and ".join(f"{n} {name}{'s' * (n > 1)}" for name, n in counts.items() if n)
        why = stuck[0].why_waiting() if stuck else self._session.describe_trouble()
        why = self._session.blame_link(why)
        losses = [f"{what} that no shard had confirmed: {why}"] if what else []
        losses += [
            f"up to {count} drawn items that it could not give back: {leases.why_held()}"
            for leases in self._leases
            if (count := leases.held_items())
        ]
        kind = type(stuck[0].error or Timeout()) if stuck else None
        return Loss(f"dropped {'; and '.join(losses)}", kind) if losses else None


def close(
    table: TableHandle,
    stop_using: Callable[[], None],
    timeout: float | None,
    delivers: bool,
    may_raise: bool,
) -> None:
    """Close the table's session, whose lock this takes. A loss is raised, or else is a warning."""
    session, loss, during = table.session, None, f"closing table {table.name!r}"
    try:
        with session.lock:
            if session.is_closed or session.closer is not None:
                return
            wait, ending = session.begin_wait(timeout), None
            try:
                stop_using()
                if delivers:
                    session.end_other_waits()
                    ending = Ending(session)
                    ending.deliver(wait)
            finally:
                loss = ending.conclude() if ending else None
                session.close()
                _store.release_idle_arrays()
    except BaseException:
        if loss is not None:
            warn(f"{during} {loss.message}")
        raise
    if loss is not None:
        if may_raise and loss.kind is not None:
            raise loss.kind(f"{during} {loss.message}")
        warn(f"{during} {loss.message}")
    session.notices.issue()
