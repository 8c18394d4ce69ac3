"""Builds a ReplayBuffer's status, and the Events that tell of changes in it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping

from replaymesh.model.membership import Membership
from replaymesh.model.report import ShardReport
from replaymesh.model.settings.resource import BufferSpec
from replaymesh_operator import names
from replaymesh_operator.backups import backup_failed
from replaymesh_operator.exposure import external_address
from replaymesh_operator.flow import Flow
from replaymesh_operator.initialization import LOADED, SKIPPED
from replaymesh_operator.losses import data_lost
from replaymesh_operator.membership import address, endpoints
from replaymesh_operator.names import Json
from replaymesh_operator.observed import Observed, dig, is_ready, timestamp
from replaymesh_operator.problem import Problem

#: The API server's limit for an Event.
MAX_MESSAGE_LENGTH = 1024
#: For each condition: its status, reason and message while nothing is wrong.
_ALL_WELL = {
    "Ready": ("True", "Serving", "Every shard is serving."),
    "Settled": ("True", "AsSpecified", "Everything in the spec is in effect."),
    "Degraded": ("False", "Healthy", "No shard has reported trouble."),
    "Reconciling": ("False", "NotReconciling", "No change is under way."),
    "Stalled": ("False", "NotStalled", "Nothing waits for a person."),
    "Flowing": ("True", "Flowing", "No client waits on a table that stands still."),
}
#: States that the user asked for, and needs no warning of.
_REQUESTED = ("Suspended", "Paused")
#: Their Events come from `news`, so that each loss and each failure has its own.
_TOLD_APART = ("DataLost", "BackupFailed")
_COUNTS = ("size", "bytes", "insertsPerSecond", "samplesPerSecond", "items")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Verdict:
    """For each condition, the problem that it reports, if any."""

    ready: Problem | None
    settled: Problem | None
    degraded: Problem | None = None
    #: None while it is not known. The condition then stays as it is.
    flow: Flow | None = None

    def told(self) -> dict[str, Problem | None]:
        """The conditions whose changes are Events."""
        return {"Ready": self.ready, "Settled": self.settled, "Degraded": self.degraded}

    def by_condition(self) -> dict[str, Problem | None]:
        obstacle = None if self.settled and self.settled.reason in _REQUESTED else self.settled
        is_passing = obstacle is not None and obstacle.passing
        return self.told() | {
            "Reconciling": obstacle if is_passing else None,
            "Stalled": None if is_passing else obstacle,
            "Flowing": self.flow.problem if self.flow else None,
        }


def figures(
    observed: Observed,
    spec: BufferSpec,
    membership: Membership,
    reports: Mapping[int, ShardReport],
    flow: Flow | None = None,
) -> Json:
    """The part of the status that describes the shards and tables. None removes a field."""
    members = range(membership.members)
    known = {table["name"]: table for table in observed.status.get("tables", ())}
    # A count that lacks a shard would suggest lost data, so the last complete one is kept.
    counted = all(o in reports and reports[o].restoring is None for o in members)
    tables = []
    for table in spec.tables:
        entry = {"name": table.name, "size": 0, "bytes": 0} | known.get(table.name, {})
        if counted:
            parts = [r.tables[table.name] for r in reports.values() if table.name in r.tables]
            entry |= {"size": sum(p.size for p in parts), "bytes": sum(p.bytes for p in parts)}
        rates = (entry.get("insertsPerSecond", 0), entry.get("samplesPerSecond", 0))
        inserts, samples = flow.rates.get(table.name, (0, 0)) if flow else rates
        entry |= {"insertsPerSecond": inserts, "samplesPerSecond": samples}
        tables.append(entry | {"capacity": table.capacity})
    return {
        "address": address(observed),
        "externalAddress": external_address(observed),
        "endpoints": list(endpoints(observed, membership)),
        "shards": membership.members,
        "readyShards": sum(is_ready(observed.pods.get(ordinal)) for ordinal in members),
        "selector": names.selector_text(observed.name),
        "image": _image(observed),
        "items": sum(table["size"] for table in tables),
        "tables": tables,
    }


def _image(observed: Observed) -> str | None:
    """While a restart is under way, that of the shard that is restarted last."""
    template = dig(observed.children.get(names.SHARDS), "spec", "template")
    pod = observed.pods[min(observed.pods)] if observed.pods else template
    containers = dig(pod, "spec", "containers") or ()
    return next((each["image"] for each in containers if each["name"] == names.CONTAINER), None)


def conditions(observed: Observed, verdict: Verdict, now: float) -> Json:
    """The part of the status that judges the present generation."""
    generation, before = observed.generation, _conditions_by_type(observed)
    entries = []
    for kind, problem in verdict.by_condition().items():
        status, reason, message = _ALL_WELL[kind]
        old = before.get(kind, {})
        if problem is not None:
            status = "False" if status == "True" else "True"
            reason, message = problem.reason, problem.message[:MAX_MESSAGE_LENGTH]
        elif kind == "Flowing" and verdict.flow is None and old:
            status, reason, message = old["status"], old["reason"], old["message"]
        since = old["lastTransitionTime"] if old.get("status") == status else timestamp(now)
        entries.append(
            {
                "type": kind,
                "status": status,
                "reason": reason,
                "message": message,
                "observedGeneration": generation,
                "lastTransitionTime": since,
            }
        )
    return {"conditions": entries, "observedGeneration": generation}


def without_counts(status: Json) -> Json:
    """What is left when all is taken out that changes by itself in a busy buffer."""

    def fixed(entry: Json) -> Json:
        return {key: value for key, value in entry.items() if key not in _COUNTS}

    return fixed(status) | {
        "tables": [fixed(table) for table in status.get("tables", ())],
        "holdings": [fixed(holding) for holding in status.get("holdings", ())],
        "conditions": [c for c in status.get("conditions", ()) if c["type"] != "Flowing"],
    }


def events(observed: Observed, verdict: Verdict, now: float) -> list[Json]:
    """An Event for each reason that the status does not give yet."""
    before = _conditions_by_type(observed)
    told = {condition["reason"] for condition in before.values()} | {"Healthy", *_TOLD_APART}
    found = []
    for kind, problem in verdict.told().items():
        change = problem or Problem(*_ALL_WELL[kind][1:], passing=True)
        if change.reason not in told:
            told.add(change.reason)
            found.append(event(observed, change, now))
    return found


def news(observed: Observed, old: Json, new: Json) -> Iterator[Problem]:
    """What has happened between two versions of the status."""
    if losses := [each for each in new.get("dataLoss", ()) if each not in old.get("dataLoss", ())]:
        yield data_lost(observed, losses)
    failure, backup, load = (new.get(key) for key in ("backupFailure", "lastBackup", "initFrom"))
    if failure and failure["job"] != dig(old, "backupFailure", "job"):
        yield backup_failed(observed, failure)
    if backup and backup != old.get("lastBackup"):
        yield _archived("BackedUp", "saved to", backup)
    phase = load and load["phase"] != dig(old, "initFrom", "phase") and load["phase"]
    if load and phase == LOADED:
        yield _archived("Initialized", "loaded from", load)
    elif phase == SKIPPED:
        message = "initFrom is not loaded, as it was removed or the buffer has data from before."
        yield Problem("InitFromSkipped", message, passing=True)
    for table in new.get("removedTables", ()):
        if table not in old.get("removedTables", ()):
            yield Problem("TableRemoved", f"Table {table['name']} is removed.", passing=True)


def _archived(reason: str, verb: str, result: Json) -> Problem:
    message = (
        f"{result.get('items')} items and {result.get('topics')} topics were {verb}"
        f" {result.get('location')}. {result.get('warning', '')}"
    )
    return Problem(reason, message.strip(), passing="warning" not in result)


def event(observed: Observed, problem: Problem, now: float) -> Json:
    return {
        "metadata": {"generateName": f"{observed.name}."},
        "involvedObject": observed.owner_reference() | {"namespace": observed.namespace},
        "type": "Normal" if problem.passing or problem.reason in _REQUESTED else "Warning",
        "reason": problem.reason,
        "message": problem.message[:MAX_MESSAGE_LENGTH],
        "source": {"component": names.MANAGER},
        "firstTimestamp": timestamp(now),
        "lastTimestamp": timestamp(now),
        "count": 1,
    }


def _conditions_by_type(observed: Observed) -> dict[str, Json]:
    return {c["type"]: c for c in observed.status.get("conditions", ())}
