"""Builds a ReplayBuffer's status, and the Events that tell of changes in it."""

from __future__ import annotations

import dataclasses
import datetime
from collections.abc import Mapping

from replaymesh.model.membership import Membership
from replaymesh.model.report import ShardReport
from replaymesh.model.settings.resource import BufferSpec
from replaymesh_operator import names
from replaymesh_operator.children import owner_reference
from replaymesh_operator.exposure import external_address
from replaymesh_operator.membership import address, endpoints
from replaymesh_operator.names import Json
from replaymesh_operator.observed import Observed, dig, is_ready
from replaymesh_operator.problem import Problem

#: The API server's limit for an Event.
MAX_MESSAGE_LENGTH = 1024
#: For each condition: its status, reason and message while nothing is wrong.
_ALL_WELL = {
    "Ready": ("True", "Serving", "Every shard is serving."),
    "Settled": ("True", "AsSpecified", "Everything in the spec is in effect."),
    "Degraded": ("False", "Healthy", "No shard has reported trouble."),
}
#: States that the user asked for, and needs no warning of.
_REQUESTED = ("Suspended", "Paused")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Verdict:
    """For each condition, the problem that it reports, if any."""

    ready: Problem | None
    settled: Problem | None
    degraded: Problem | None = None

    def by_condition(self) -> dict[str, Problem | None]:
        return {"Ready": self.ready, "Settled": self.settled, "Degraded": self.degraded}


def figures(
    observed: Observed, spec: BufferSpec, membership: Membership, reports: Mapping[int, ShardReport]
) -> Json:
    """The part of the status that describes the shards and tables. None removes a field."""
    members = range(membership.members)
    known = {t["name"]: t for t in dig(observed.buffer, "status", "tables") or ()}
    # A count that lacks a shard would suggest lost data, so the last complete one is kept.
    counted = all(o in reports and reports[o].restoring is None for o in members)
    tables = []
    for table in spec.tables:
        entry = {"name": table.name, "size": 0, "bytes": 0} | known.get(table.name, {})
        if counted:
            parts = [r.tables[table.name] for r in reports.values() if table.name in r.tables]
            entry |= {"size": sum(p.size for p in parts), "bytes": sum(p.bytes for p in parts)}
        tables.append(entry | {"capacity": table.capacity})
    return {
        "address": address(observed),
        "externalAddress": external_address(observed),
        "endpoints": list(endpoints(observed, membership)),
        "shards": membership.members,
        "readyShards": sum(is_ready(observed.pods.get(ordinal)) for ordinal in members),
        "selector": names.selector_text(observed.name),
        "items": sum(table["size"] for table in tables),
        "tables": tables,
    }


def conditions(observed: Observed, verdict: Verdict, now: float) -> Json:
    """The part of the status that judges the present generation."""
    generation = observed.buffer["metadata"]["generation"]
    before = _conditions_by_type(observed)
    entries = []
    for kind, problem in verdict.by_condition().items():
        status, reason, message = _ALL_WELL[kind]
        if problem is not None:
            status = "False" if status == "True" else "True"
            reason, message = problem.reason, problem.message[:MAX_MESSAGE_LENGTH]
        old = before.get(kind, {})
        since = old["lastTransitionTime"] if old.get("status") == status else _timestamp(now)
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


def events(observed: Observed, verdict: Verdict, now: float) -> list[Json]:
    """An Event for each reason that the status does not give yet."""
    before = _conditions_by_type(observed)
    told = {condition["reason"] for condition in before.values()} | {"Healthy"}
    found = []
    for kind, problem in verdict.by_condition().items():
        news = problem or Problem(*_ALL_WELL[kind][1:], passing=True)
        if news.reason in told:
            continue
        told.add(news.reason)
        found.append(
            {
                "metadata": {"generateName": f"{observed.name}."},
                "involvedObject": owner_reference(observed) | {"namespace": observed.namespace},
                "type": "Normal" if news.passing or news.reason in _REQUESTED else "Warning",
                "reason": news.reason,
                "message": news.message[:MAX_MESSAGE_LENGTH],
                "source": {"component": names.MANAGER},
                "firstTimestamp": _timestamp(now),
                "lastTimestamp": _timestamp(now),
                "count": 1,
            }
        )
    return found


def _conditions_by_type(observed: Observed) -> dict[str, Json]:
    return {c["type"]: c for c in dig(observed.buffer, "status", "conditions") or ()}


def _timestamp(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
