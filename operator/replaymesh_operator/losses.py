"""Notices that a shard has started without its data.

Such a shard knows nothing of what it had, so the status keeps each one's last count.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from replaymesh.model.report import ShardReport
from replaymesh_operator.names import Json
from replaymesh_operator.observed import Observed, dig, seconds_of, timestamp
from replaymesh_operator.problem import Problem

REPORTED_SECONDS = 3600
#: How many of the latest losses the status lists. It is as many as a buffer can have shards.
_KEPT = 256


@dataclasses.dataclass(frozen=True)
class Accounts:
    """As in the status."""

    holdings: list[Json]
    losses: list[Json]


def recorded_accounts(observed: Observed) -> Accounts:
    status = observed.status
    return Accounts(status.get("holdings", []), status.get("dataLoss", []))


def updated_accounts(
    observed: Observed, members: int, reports: Mapping[int, ShardReport], now: float
) -> Accounts:
    recorded = recorded_accounts(observed)
    earlier = {holding["shard"]: holding for holding in recorded.holdings}
    serving = {o: report for o, report in reports.items() if report.restoring is None}
    holdings, losses = [], []
    for ordinal in sorted(earlier.keys() | serving.keys()):
        old, report = earlier.get(ordinal), serving.get(ordinal)
        new = report and _holding(observed, ordinal, report)
        loss = {"shard": ordinal, "time": timestamp(now)}
        if old and (not _has_same_data(old, new) if new else ordinal >= members):
            # The second is a scale-down that went on without a shard that had no data left.
            losses.append(loss | {"items": old["items"], "process": old["process"]})
        elif old and new and new["lost"] > old["lost"]:
            losses.append(loss | {"items": new["lost"] - old["lost"]})
        if ordinal < members:
            holdings.append(new or earlier[ordinal])
    return Accounts(holdings, [*recorded.losses, *losses][-_KEPT:])


def _holding(observed: Observed, ordinal: int, report: ShardReport) -> Json:
    holding = {
        "shard": ordinal,
        # As text, since many tools would round so large a number.
        "process": str(report.incarnation),
        "claim": dig(observed.claims.get(ordinal), "metadata", "uid"),
        "volume": report.volume_id or None,
        "items": sum(table.size for table in report.tables.values()),
        "lost": sum(table.lost for table in report.tables.values()),
    }
    return {key: value for key, value in holding.items() if value is not None}


def _has_same_data(old: Json, new: Json) -> bool:
    if old["process"] == new["process"]:
        return True
    # Shards of 0.1.0 do not name their volume.
    shared = [key for key in ("volume", "claim") if key in old and key in new]
    return bool(shared) and old[shared[0]] == new[shared[0]]


def why_data_is_lost(observed: Observed, losses: list[Json], now: float) -> Problem | None:
    recent = [loss for loss in losses if now - seconds_of(loss["time"]) < REPORTED_SECONDS]
    return data_lost(observed, recent) if recent else None


def data_lost(observed: Observed, losses: list[Json]) -> Problem:
    pods = list(dict.fromkeys(f"{observed.name}-{loss['shard']}" for loss in losses))
    has_storage = "storage" in observed.buffer.get("spec", {})
    return Problem(
        "DataLost",
        f"{sum(loss['items'] for loss in losses)} items were lost, as last counted, and any that"
        f" were written after that count: {', '.join(pods[:8])}{', ...' * (len(pods) > 8)} started"
        f" without {'its' if len(pods) == 1 else 'their'} data, at {losses[-1]['time']}."
        + ("" if has_storage else " A buffer without storage loses a shard's items at a restart."),
    )
