"""Removing tables. The API server's rules cannot read annotations, so the check is made here."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping

from replaymesh.model.config import BufferConfig
from replaymesh.model.errors import InvalidInput
from replaymesh.model.membership import Membership
from replaymesh.model.report import ShardReport
from replaymesh.model.settings.resource import BufferSpec
from replaymesh.model.settings.table import fixed_differences
from replaymesh_operator import names
from replaymesh_operator.observed import Observed
from replaymesh_operator.problem import Problem

#: A shard that was away while more tables than this were removed cannot start again.
_KEPT_REMOVALS = 256


@dataclasses.dataclass(frozen=True)
class TablePlan:
    #: With the earlier tables, while a removal is held back.
    spec: BufferSpec
    #: As in the config.
    removed: tuple[tuple[str, int], ...]
    problem: Problem | None = None


def plan_tables(
    observed: Observed,
    spec: BufferSpec,
    last: BufferConfig | None,
    membership: Membership,
    reports: Mapping[int, ShardReport],
) -> TablePlan:
    """Raises InvalidInput if tables must be kept whose settings are no longer known."""
    recorded = {each["name"]: each["epoch"] for each in observed.status.get("removedTables", ())}
    removed = dict(last.removed if last else ()) | recorded
    leaving = _leaving(observed, spec, last, removed)
    problem = _why_held_back(observed, spec, leaving, membership, reports) if leaving else None
    if problem is None:
        epoch = 1 + max([membership.epoch, *(report.epoch for report in reports.values())])
        removed |= dict.fromkeys(leaving, epoch)
    elif last is None:
        raise InvalidInput(f"table {leaving[0]!r} is missing from tables. {problem.message[:-1]}")
    else:
        tables = tuple(t for t in last.tables if removed.get(t.name, 0) <= last.epoch)
        default = last.default_table if last.default_table in [t.name for t in tables] else None
        capped = (dataclasses.replace(t, capacity=max(t.capacity, spec.shards)) for t in tables)
        spec = dataclasses.replace(spec, tables=tuple(capped), default_table=default)
    latest = sorted(removed.items(), key=lambda item: item[::-1])[-_KEPT_REMOVALS:]
    return TablePlan(spec, tuple(latest), problem)


def _leaving(
    observed: Observed, spec: BufferSpec, last: BufferConfig | None, removed: Mapping[str, int]
) -> list[str]:
    """A table that was taken out and put back with other fixed settings is another table."""
    wanted = {table.name: table for table in spec.tables}
    if last is None:
        return [t["name"] for t in observed.status.get("tables", ()) if t["name"] not in wanted]
    return [
        old.name
        for old in last.tables
        if removed.get(old.name, 0) <= last.epoch
        and (old.name not in wanted or fixed_differences(old, wanted[old.name]))
    ]


def _why_held_back(
    observed: Observed,
    spec: BufferSpec,
    leaving: list[str],
    membership: Membership,
    reports: Mapping[int, ShardReport],
) -> Problem | None:
    approved = re.split(r"[\s,]+", observed.annotation(names.REMOVE_TABLES))
    if not set(leaving) <= set(approved):
        approval = observed.annotating(f"{names.REMOVE_TABLES}={','.join(leaving)}")
        return Problem(
            "RemovalNeedsApproval",
            f"The edit would destroy the items of {', '.join(leaving)}, so all tables stay as they"
            f" were. Undo it, or allow that: `{approval}`.",
        )
    if spec.suspend and not observed.pods:
        return None  # They resume on the operator's image.
    for ordinal in range(membership.members):
        name, report = f"{observed.name}-{ordinal}", reports.get(ordinal)
        if report is None or report.restoring is not None:
            message = f"Waiting for pod {name}, as removing a table needs every shard."
            return Problem("Updating", message, passing=True)
        if report.volume_id is None:
            return too_old(observed, name, "cannot remove a table")
    return None


def too_old(observed: Observed, pod_name: str, lack: str) -> Problem:
    restart = observed.annotating(f"{names.RESTART}=upgrade-{observed.generation}")
    return Problem(
        "ShardsTooOld",
        f"Pod {pod_name} runs a release that {lack}. To restart the shards on the operator's"
        f" image: `{restart}`.",
        # A restart that is under way cures it.
        passing=bool(observed.outdated_pods()),
    )
